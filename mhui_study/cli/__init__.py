"""The `mhui` command."""

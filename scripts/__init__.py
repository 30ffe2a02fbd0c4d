"""Maintainers' scripts, run as `python -m scripts.<name>`. They are not in the wheel."""

"""Backbones, the multi-head architecture (Eq. 2) and the adapter for any classifier."""

"""Data sets, and readers for image files, arrays and official downloads."""

"""`mhui detect`: score image files with a detector."""

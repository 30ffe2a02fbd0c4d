"""Data splits and the cached stages of a job."""

"""The cache, run directories, manifests and provenance."""

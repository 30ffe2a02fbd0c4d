"""Parameter files: their schema, loading and validation."""

"""Detection methods from the literature. Each is available as `Detector(method=...)`."""

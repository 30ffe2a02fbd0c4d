"""Time the project beside other libraries: `python -m benchmarks`."""

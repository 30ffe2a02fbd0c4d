"""Notebook execution, locally or on a Dask cluster."""

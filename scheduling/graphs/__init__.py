"""Dask arrays as sources and as results."""

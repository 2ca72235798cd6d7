"""Convert between NumPy, CuPy, tensor, dask and lazy arrays."""

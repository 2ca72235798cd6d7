"""xarray's chunk manager for lazy arrays. Only xarray imports this package."""

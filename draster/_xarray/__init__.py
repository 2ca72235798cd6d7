"""xarray on lazy arrays. Only xarray, or an array made while it is loaded, imports this."""

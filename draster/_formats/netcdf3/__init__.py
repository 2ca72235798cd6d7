"""NetCDF 3: the classic, 64-bit offset and 64-bit data formats."""

"""NetCDF 3: the classic, 64-bit offset and 64-bit data formats."""

from draster._formats.protocol import Format, lazy, starts_with

FORMAT = Format(
    "NetCDF", (), starts_with(rb"CDF[\x01\x02\x05]"), lazy("netcdf3.reader:open_netcdf3")
)

"""GRIB 1 and 2, read through xarray's cfgrib backend."""

from draster._formats.protocol import Format, lazy, starts_with

FORMAT = Format(
    "GRIB",
    (".grib", ".grib2", ".grb", ".grb2", ".grib1"),
    # Bulletins have a short heading before the first message.
    starts_with(rb"[\x00-\x7f]{0,128}?GRIB...[\x01\x02]"),
    lazy("grib.reader:open_grib"),
)

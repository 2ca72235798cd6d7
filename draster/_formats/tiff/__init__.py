"""TIFF, through tifffile. The other modules import tifffile, so they load on first use."""

from dataclasses import replace
from functools import partial

from draster._formats.protocol import Format, lazy, starts_with

_create = lazy("tiff.writer:TiffWriter", "tiff", "TIFF")
FORMAT = Format(
    "TIFF",
    (".tif", ".tiff"),
    starts_with(rb"II[*+]\0|MM\0[*+]"),
    lazy("tiff.contents:open_tiff", "tiff", "TIFF"),
    _create,
    options=("chunks", "compressor"),
    one_array=True,
    holds_levels=True,
)
OME = replace(
    FORMAT,
    name="OME-TIFF",
    suffixes=(".ome.tif", ".ome.tiff"),
    recognises=lambda folder, name, head: False,
    create=partial(_create, ome=True),
    only_images=True,
    family="TIFF",
)

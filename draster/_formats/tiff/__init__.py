"""TIFF, through tifffile. The other modules import tifffile, so they load on first use."""

from draster._formats.protocol import Format, lazy, starts_with

_open = lazy("tiff.contents:open_tiff", "tiff", "TIFF")
FORMAT = Format("TIFF", (".tif", ".tiff"), starts_with(rb"II[*+]\0|MM\0[*+]"), _open)

"""MRC and CCP4 maps. mrcfile reads the header, and the values are read by byte range."""

from draster._formats.protocol import Format, lazy, starts_with

FORMAT = Format(
    "MRC",
    (".mrc", ".mrcs"),
    starts_with(rb".{208}MAP[ \0][\x44\x11]"),
    lazy("mrc.reader:open_mrc", "mrc", "MRC"),
)

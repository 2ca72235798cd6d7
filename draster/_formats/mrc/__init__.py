"""MRC and CCP4 maps. mrcfile reads the header, and the values are read by byte range."""

from draster._formats.protocol import Format, lazy, starts_with

_SUFFIXES = (".mrc", ".mrcs")
_is_marked = starts_with(rb".{208}MAP[ \0][\x44\x11]")

FORMAT = Format(
    "MRC",
    _SUFFIXES,
    # By its name too, so that mrcfile can say what an old header lacks.
    lambda folder, name, head: _is_marked(folder, name, head) or name.endswith(_SUFFIXES),
    lazy("mrc.reader:open_mrc", "mrc", "MRC"),
)

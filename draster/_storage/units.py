"""Units of length and time, which formats spell in different ways."""

from __future__ import annotations

import re
from typing import NamedTuple


class Unit(NamedTuple):
    symbol: str  # as in OME-XML
    name: str  # as in OME-Zarr
    kind: str  # that of an axis in this unit
    size: float  # in metres or seconds


_PREFIXES = {
    "f": ("femto", 1e-15),
    "p": ("pico", 1e-12),
    "n": ("nano", 1e-9),
    "µ": ("micro", 1e-6),
    "m": ("milli", 1e-3),
    "c": ("centi", 1e-2),
    "d": ("deci", 1e-1),
    "": ("", 1.0),
    "k": ("kilo", 1e3),
}
_UNITS = [
    *(Unit(f"{s}m", f"{name}meter", "space", size) for s, (name, size) in _PREFIXES.items()),
    *(Unit(f"{s}s", f"{name}second", "time", size) for s, (name, size) in _PREFIXES.items()),
    Unit("Å", "angstrom", "space", 1e-10),
    Unit("in", "inch", "space", 0.0254),
    Unit("ft", "foot", "space", 0.3048),
    Unit("min", "minute", "time", 60.0),
    Unit("h", "hour", "time", 3600.0),
    Unit("d", "day", "time", 86400.0),
]
_BY_SPELLING = {spelling: unit for unit in _UNITS for spelling in (unit.symbol, unit.name)}
_OTHER_SPELLINGS = {"um": "µm", "micron": "µm", "us": "µs", "sec": "s", "msec": "ms", "A": "Å"}


def find_unit(text: str | None) -> Unit | None:
    """Return the unit with this symbol or name, or None if it is not known."""
    # ImageJ escapes what is not ASCII.
    text = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), str(text))
    text = text.replace("\N{GREEK SMALL LETTER MU}", "µ").replace("\N{ANGSTROM SIGN}", "Å")
    if len(text) > 3:
        text = text.lower().replace("metre", "meter").removesuffix("s")
    return _BY_SPELLING.get(_OTHER_SPELLINGS.get(text, text))

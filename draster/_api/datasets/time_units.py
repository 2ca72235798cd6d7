"""CF time units, such as "hours since 1900-01-01", and one unit that several can share."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from draster._extras import require

_UNIT_NANOSECONDS = {  # coarsest first
    "days": 86_400 * 10**9,
    "hours": 3_600 * 10**9,
    "minutes": 60 * 10**9,
    "seconds": 10**9,
    "milliseconds": 10**6,
    "microseconds": 10**3,
    "nanoseconds": 1,
}
_SPELLINGS = {
    **{spelling: name for name in _UNIT_NANOSECONDS for spelling in (name, name[:-1])},
    **dict.fromkeys(["hr", "hrs", "h"], "hours"),
    **dict.fromkeys(["min", "mins"], "minutes"),
    **dict.fromkeys(["sec", "secs", "s"], "seconds"),
    **dict.fromkeys(["msec", "msecs", "ms"], "milliseconds"),
    "d": "days",
}
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_FIRST_GREGORIAN_YEAR = 1583
_SINCE = re.compile(r"\s+since\s+", re.IGNORECASE)


def is_date(units: Any) -> bool:
    return isinstance(units, str) and _SINCE.search(units) is not None


def duration_nanoseconds(units: Any) -> int | None:
    """Return the length of a unit such as "hours", or None if it is no unit of time."""
    return _UNIT_NANOSECONDS.get(_SPELLINGS.get(str(units).strip().lower(), ""))


def calendar_name(calendar: Any) -> str:
    name = str(calendar or "standard").lower()
    return _CALENDARS.get(name, name)


def calendars_agree(units: Sequence[Any], calendars: Sequence[str]) -> bool:
    """The standard and proleptic calendars differ only before the Gregorian reform."""
    if set(calendars) != {"standard", "proleptic_gregorian"}:
        return len(set(calendars)) == 1
    years = [re.match(r"\d{4}\b", _SINCE.split(str(text))[-1]) for text in set(units)]
    return all(year and int(year[0]) >= _FIRST_GREGORIAN_YEAR for year in years)


def common_units(units: Sequence[Any], calendar: str) -> tuple[str, list[tuple[int, int]]] | None:
    """Return the coarsest units, from the first epoch, and a whole factor and shift for each.

    Returns None unless all are dates, or all durations, in units of a fixed length.
    """
    parts = {text: _SINCE.split(str(text).strip(), maxsplit=1) for text in dict.fromkeys(units)}
    names = {text: _SPELLINGS.get(part[0].lower(), "") for text, part in parts.items()}
    if not all(names.values()) or len(set(map(len, parts.values()))) > 1:
        return None
    steps = {text: _UNIT_NANOSECONDS[name] for text, name in names.items()}
    shifts = dict.fromkeys(parts, 0)
    epoch = parts[units[0]][1:]
    if epoch:
        cftime = require("cftime", "hdf5", "Joining files with different time units")
        try:
            dates = {
                text: cftime.num2date(0, f"seconds since {part[1]}", calendar)
                for text, part in parts.items()
            }
        except (ValueError, TypeError):
            return None
        tick = datetime.timedelta(microseconds=1)
        shifts = {text: 1000 * ((date - dates[units[0]]) // tick) for text, date in dates.items()}
    lengths = [*steps.values(), *shifts.values()]
    name, step = next(
        (name, step)
        for name, step in _UNIT_NANOSECONDS.items()
        if not any(n % step for n in lengths)
    )
    conversions = [(steps[text] // step, shifts[text] // step) for text in units]
    return " since ".join([name, *epoch]), conversions


def shown(value: Any, attrs: Mapping[str, Any]) -> str:
    """Spell a coordinate's value as users know it: a time as a date."""
    if not isinstance(value, int | float):
        return repr(str(value))
    units = attrs.get("units")
    if is_date(units) and math.isfinite(value):
        try:
            import cftime

            return str(cftime.num2date(value, str(units), attrs.get("calendar") or "standard"))
        except (ImportError, ValueError, OverflowError):
            return f"{value:.15g} {units}"
    return f"{value:.15g}"

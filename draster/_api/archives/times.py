"""Express new times in an archive's unit, or all of them in a unit that holds both."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import time_units
from draster._api.storing.missing import stated_fill
from draster._storage.marks import VALID_ATTRS, Marks
from draster._storage.metadata import Metadata

_NOT_A_TIME = np.iinfo(np.int64).min
_UNITS = ("days", "hours", "minutes", "seconds", "milliseconds", "microseconds", "nanoseconds")
_SECOND = 10**9

Nanoseconds = list[Fraction | None]  # from the archive's epoch; None where a time is missing


class Times(NamedTuple):
    """Stored numbers, with metadata that states their units even if they are inherited."""

    values: np.ndarray
    metadata: Metadata


def is_time(attrs: Mapping[str, Any]) -> bool:
    units = attrs.get("units")
    packed = "scale_factor" in attrs or "add_offset" in attrs
    return not packed and (time_units.is_date(units) or units in _UNITS)


def conversion(label: str, own: Mapping[str, Any], target: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the factor and shift, as fractions, that take times in `own` units to the target's."""
    ours, theirs = (" ".join(str(attrs.get("units")).split()) for attrs in (own, target))
    if "units" not in own:
        return 1, 0  # numbers that come with no units are taken to be stored ones
    calendars = [time_units.calendar_name(attrs.get("calendar")) for attrs in (own, target)]
    if time_units.is_date(ours) and not time_units.calendars_agree([ours], calendars):
        raise ValueError(
            f"{label} has the calendar {calendars[0]}, and the target's has {calendars[1]}: "
            "convert it first, as xarray's convert_calendar does"
        )
    if ours == theirs:
        return 1, 0
    if (
        calendars[1] in ("standard", "proleptic_gregorian")
        and (a := _plain(ours))
        and (b := _plain(theirs))
    ):
        return Fraction(a[0], b[0]), Fraction(a[1] - b[1], b[0])
    if (common := time_units.common_units([theirs, ours], calendars[1])) is None:
        raise ValueError(f"{label} has the units {ours!r}, and the target's has {theirs!r}")
    (unit, _), (factor, shift) = common[1]
    return Fraction(factor, unit), Fraction(shift, unit)


def _plain(units: str) -> tuple[int, int] | None:
    """Return the unit and epoch in nanoseconds, if they are simple enough to need no cftime."""
    found = re.fullmatch(r"(\w+) since (\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d)?)", units)
    if not found or found[2] < "1583" or not (length := _length(found[1])):
        return None
    return length, int(np.datetime64(found[2], "s").astype(np.int64)) * _SECOND


def converted(label: str, new: Times, dtype: np.dtype[Any], target: Metadata) -> np.ndarray | None:
    """Return the times as the target stores them, or None if they do not fit its unit and type."""
    same = conversion(label, new.metadata.attrs, target.attrs) == (1, 0)
    if same and np.can_cast(new.values.dtype, dtype, "equiv") and not _missing(new).any():
        return new.values.astype(dtype)
    times = _nanoseconds(label, new, target)
    return _stored(times, _unit(target), dtype, target, new.values.shape)


def widened(
    new: Mapping[str, Times], targets: Mapping[str, Metadata], read: Callable[[str], np.ndarray]
) -> dict[str, tuple[Times, np.ndarray]]:
    """Return the target's times and the new ones, in a unit and type that hold them all.

    The arrays are a coordinate, which comes first, and its bounds. `read` gives the target's.
    """
    old = {name: Times(read(name), target) for name, target in targets.items()}
    times = {
        name: [_nanoseconds(repr(name), part, target) for part in (old[name], new[name])]
        for name, target in targets.items()
    }
    first = next(iter(targets.values()))
    own, since, epoch = str(first.attrs["units"]).partition(" since ")
    finer = [unit for unit in _UNITS if (_length(unit) or 0) < (_length(own) or 0)]

    def attempt(unit: str, *, rounding: bool = False) -> dict[str, tuple[Times, np.ndarray]] | None:
        found = {}
        for name, (values, target) in old.items():
            dtype = np.dtype(np.float64 if rounding or values.dtype.kind == "f" else np.int64)
            kept = {
                k: v for k, v in target.attrs.items() if k not in (*VALID_ATTRS, "actual_range")
            }
            metadata = dataclasses.replace(target, attrs=kept | {"units": unit + since + epoch})
            shapes = values.shape, new[name].values.shape
            before, after = (
                _stored(part, _length(unit) or 1, dtype, metadata, shape, rounding=rounding)
                for part, shape in zip(times[name], shapes, strict=True)
            )
            if before is None or after is None:
                return None
            found[name] = Times(before, metadata), after
        return found

    found = next(filter(None, map(attempt, [own, *finer])), None) or attempt(own, rounding=True)
    if found is None:
        raise ValueError(f"the times of {next(iter(new))!r} would count as missing in the target")
    return found


def _length(unit: str) -> int | None:
    return time_units.duration_nanoseconds(unit)


def _unit(metadata: Metadata) -> int:
    """Return the nanoseconds in a unit. Months have no length, and any number serves for them."""
    return _length(str(metadata.attrs["units"]).split()[0]) or 1


def _missing(times: Times) -> np.ndarray:
    missing = Marks.of(times.metadata, times.values.dtype).missing(times.values)
    return missing | (times.values == _NOT_A_TIME) | np.isinf(times.values)


def _nanoseconds(label: str, times: Times, target: Metadata) -> Nanoseconds:
    factor, shift = (
        n * _unit(target) for n in conversion(label, times.metadata.attrs, target.attrs)
    )
    precision = 2.0**-51 if times.values.dtype.name == "float64" else 0

    def exact(value: Any) -> Fraction:
        time = Fraction(value) * factor + shift
        # 1/24 of a day has no exact float, but is an hour.
        second = round(time / _SECOND) * _SECOND
        return Fraction(second) if abs(second - time) <= precision * abs(value) * factor else time

    pairs = zip(times.values.ravel().tolist(), _missing(times).ravel().tolist(), strict=True)
    return [None if missing else exact(value) for value, missing in pairs]


def _stored(
    times: Nanoseconds,
    unit: int,
    dtype: np.dtype[Any],
    metadata: Metadata,
    shape: tuple[int, ...],
    *,
    rounding: bool = False,
) -> np.ndarray | None:
    fill = stated_fill(metadata, dtype)
    if fill is None:
        fill = np.nan if dtype.kind == "f" else _NOT_A_TIME
    numbers = [None if time is None else time / unit for time in times]
    plain = float if dtype.kind == "f" else int
    try:
        with np.errstate(over="ignore"):
            values = np.array([fill if n is None else plain(n) for n in numbers], dtype)
    except OverflowError:
        return None
    found = zip(numbers, values.tolist(), _missing(Times(values, metadata)).tolist(), strict=True)
    fits = all(n is None or (not missing and (rounding or n == v)) for n, v, missing in found)
    return values.reshape(shape) if fits else None

"""Select by the values of coordinates, as `--sel` does: xarray decodes them, and pandas looks."""

from __future__ import annotations

import dataclasses
import datetime
import posixpath
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import conventions, time_units
from draster._api.datasets.coverage import narrowed
from draster._api.datasets.editing import edited
from draster._api.datasets.group import Group
from draster._api.datasets.joining import listed
from draster._api.datasets.reconcile import RANGE_ATTRS
from draster._api.datasets.tolerance import rounding_error
from draster._api.lazy.array import Array
from draster._expr import build, ops
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._extras import require
from draster._storage.recoded import Packing

_TURN = 360
_MOST_RUNS = 8  # up to this many slices are joined; more are gathered by an index array
_DATE_RANGE = re.compile(r"^:|:$|:(?=\s*\d{4})")  # the colons within a time come before two digits
# With the year first or the month in words. pandas would guess what 01/02/2021 means.
_DATE = re.compile(
    r"(-?\d{4,5}([-/.]\d\d?){0,2}|\d{8,14})([T ]\d[\d:.+-]*)?|.*[A-Za-z]{3}.*\d{4}.*"
)


class _Choice(NamedTuple):
    positions: np.ndarray
    drops: bool = False  # one exact label takes its dimension away, as in xarray
    shifts: np.ndarray | None = None  # the degrees to add to each chosen longitude


def select_labels(x: Array | Group, labels: Mapping[str, Sequence[str]]) -> Array | Group:
    """Keep what each coordinate's labels and ranges of labels name, in every array along it."""
    arrays = {"": x._expr} if isinstance(x, Array) else {name: a._expr for name, a in x.items()}
    own = list(arrays)
    if len(arrays) == 1:
        arrays = _coordinates_beside(arrays[own[0]]) | arrays
    dropped: dict[str, int] = {}
    for label, texts in labels.items():
        variables = {name: expr.metadata for name, expr in arrays.items()}
        paths = _coordinates_called(arrays, label)
        for path in paths:
            dim, base = str(_dims(arrays[path])[0]), posixpath.basename(path)
            choice = _choose(arrays[path], f"--sel {label}", base, texts)
            for name in arrays:
                found = conventions.resolve(paths, name, base) if len(paths) > 1 else path
                for axis, other in enumerate(_dims(arrays[name]) if found == path else ()):
                    if other == dim:
                        arrays[name] = _taken(arrays[name], axis, choice.positions)
            if choice.shifts is not None:
                bounds = [n for n, of in conventions.bounded_by(variables).items() if of == path]
                arrays |= {n: _relabelled(arrays[n], dim, choice.shifts) for n in (path, *bounds)}
            if choice.drops:
                dropped[dim] = 0
    x = Array(arrays[""]) if isinstance(x, Array) else narrowed(x, {n: arrays[n] for n in own})
    return edited(x, (), dropped, None, {}) if dropped else x


def _dims(x: Expr) -> tuple[str | None, ...]:
    return x.metadata.dims or ()


def _coordinates_beside(x: Expr) -> dict[str, Expr]:
    """Return the coordinates of an array that was opened without them."""
    first, *others = sources(x)
    found = {}
    for dim, length in zip(_dims(x), x.shape, strict=False):
        source = x.metadata.encoding.get("coordinates", {}).get(dim)
        if dim and source is None and first.open_sibling and not others:
            source = first.open_sibling(dim)
        if dim and source and source.metadata.dims == (dim,) and source.shape == (length,):
            # Stacked files have one grid, but each has its own times.
            dated = time_units.is_date(source.metadata.attrs.get("units"))
            if not (dated and (others or first.members)):
                found[dim] = build.from_source(source)
    return found


def _coordinates_called(arrays: Mapping[str, Expr], label: str) -> list[str]:
    """Return the one-dimensional variables with this name, or else with this `standard_name`."""
    lines = [
        name
        for name, x in arrays.items()
        if name and any(_dims(x)[:1]) and (x.ndim == 1 or (x.ndim == 2 and x.dtype == "S1"))
    ]
    named = [name for name in arrays if label in (name, posixpath.basename(name))]
    standard = [n for n in lines if str(arrays[n].metadata.attrs.get("standard_name")) == label]
    if found := [name for name in named if name in lines] or (standard[:1] if not named else []):
        return found
    if named:
        why = f"has the dimensions {_dims(arrays[named[0]])}, and --sel needs a coordinate with one"
    elif any(label in _dims(x) for x in arrays.values()):
        why = "has no coordinate"
        axes = (axis for x in arrays.values() for axis in x.metadata.named_axes(x.ndim))
        if names := next((a.labels for a in axes if a.name == label and a.labels), None):
            why += f" (from 0, its labels are {listed(names)})"
    else:
        raise ValueError(f"--sel names {label!r}, but the coordinates are {listed(lines)}")
    raise ValueError(f"{label!r} {why}; --select takes positions along a dimension")


def _decoded(x: Expr) -> Any:
    """Return the coordinate as the pandas index that xarray would give it."""
    xr = require("xarray", "xarray", "--sel")
    attrs, stored = dict(x.metadata.attrs), materialize(x, "cpu")
    for key in ("coordinates", "bounds"):
        attrs.pop(key, None)
    coded = xr.Dataset({"labels": (("along", "letters")[: x.ndim], stored, attrs)})
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        try:
            values = xr.decode_cf(coded, decode_timedelta=False)["labels"].load()
        except ValueError:  # "months since 1960" names no dates, so its numbers are the labels
            values = xr.decode_cf(coded, decode_times=False)["labels"]
    if values.dtype.kind == "S":
        values = values.str.decode("utf-8", "replace").str.rstrip()
    index = values.variable.to_index()
    is_dated = time_units.is_date(attrs.get("units")) and index.dtype.kind != "f"
    if is_dated and x.dtype.kind == "f" and len(index):
        # 1/24 of a day is an hour, to rounding.
        is_cftime = isinstance(index, xr.CFTimeIndex)  # whose `round` stops at seconds
        rounded = xr.CFTimeIndex(list(map(_to_ms, index))) if is_cftime else index.round("ms")
        return rounded if rounded.is_unique else index
    return index


def _to_ms(date: Any) -> Any:
    return date + datetime.timedelta(microseconds=round(date.microsecond, -3) - date.microsecond)


def _choose(x: Expr, option: str, name: str, texts: Sequence[str]) -> _Choice:
    index = _decoded(x)
    choices = []
    for text in texts:
        try:
            if index.dtype.kind in "iuf":
                choice = _among_numbers(index, text, name, x)
            else:
                choice = _among_labels(index, text)
        except (KeyError, IndexError):
            choice = _Choice(np.empty(0, int))
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{option}={text}: {error}") from None
        if not choice.positions.size:
            held = f"runs from {index[0]} to {index[-1]}" if len(index) else "is empty"
            raise ValueError(f"{option}={text} takes nothing: {name!r} {held}")
        choices.append(choice)
    if len(choices) == 1:
        return choices[0]
    positions = np.concatenate([choice.positions for choice in choices])
    if all(choice.shifts is None for choice in choices):
        return _Choice(np.unique(positions))
    shifts = [np.zeros_like(c.positions) if c.shifts is None else c.shifts for c in choices]
    return _rising(np.asarray(index, float), positions, np.concatenate(shifts), 0)


def _among_labels(index: Any, text: str) -> _Choice:
    """Look among dates or strings. A part of a date, such as a month, stands for all of it."""
    is_text = index.inferred_type == "string"
    if is_text and text in index:
        ends = [text]
    else:
        ends = (re.split(":", text) if is_text else _DATE_RANGE.split(text))[:3]
        ends = [end.strip() if is_text else end.strip().removesuffix("Z") for end in ends]
    if len(ends) > 2:
        raise ValueError("a range has two ends; --select takes a step")
    if index.inferred_type.startswith("datetime") or hasattr(index, "calendar"):
        for end in filter(None, ends):
            if not _DATE.fullmatch(end):
                raise ValueError(f"{end!r} is not a date such as 2021-02-28; a range is FROM:TO")
    if is_text and len(ends) == 2:  # names have no order but the file's
        first, last = (np.flatnonzero(index == e) if e else [0, len(index) - 1] for e in ends)
        low, high = sorted([first[0], last[-1]])
        return _Choice(np.arange(low, high + 1))
    known = np.flatnonzero(index.notna())
    order = known[np.argsort(np.asarray(index)[known], kind="stable")]
    rising = index[order]
    if len(ends) == 1:
        found = rising.get_loc(ends[0])
        return _Choice(np.sort(np.ravel(order[found])), isinstance(found, int | np.integer))
    start, stop = (end or None for end in ends)
    positions = order[rising.slice_indexer(start, stop)]
    if start and stop:
        positions = np.union1d(positions, order[rising.slice_indexer(stop, start)])
    return _Choice(np.sort(positions))


def _number(text: str, units: Any) -> int | float:
    """Read a number in the coordinate's units, or a duration such as "36h" if it holds those."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    if not (unit_nanoseconds := time_units.duration_nanoseconds(units)):
        raise ValueError(f"{text!r} is not a number, as the values of this coordinate are")
    return float(require("pandas", "xarray", "--sel").Timedelta(text).value / unit_nanoseconds)


def _among_numbers(index: Any, text: str, name: str, x: Expr) -> _Choice:
    attrs, values = x.metadata.attrs, np.asarray(index)
    words = [word.strip() for word in text.split(":")]
    if len(words) > 2:
        raise ValueError("a range has two ends; --select takes a step")
    ends = [_number(word, attrs.get("units")) if word else None for word in words]
    error = rounding_error(values)
    values = values.astype(float) if values.dtype.kind == "f" else values
    low = -np.inf if ends[0] is None else ends[0]
    high = np.inf if ends[-1] is None else ends[-1]
    falls = len(values) > 1 and index.is_monotonic_decreasing
    wraps = conventions.is_longitude(name, attrs) and np.isfinite([low, high]).all()
    if (falls and low > high) or (low > high and not wraps):
        low, high = high, low
    elif low > high:  # eastward across the seam, in the range that has no label over 360
        high += _TURN * np.ceil((low - high) / _TURN)
        low, high = (low - _TURN, high - _TURN) if high > _TURN else (low, high)
    choice = _Choice(np.flatnonzero((values >= low - error) & (values <= high + error)))
    if wraps:
        degrees = values.astype(float)
        shifts = -_TURN * np.floor((degrees - low + error) / _TURN)
        positions = np.flatnonzero(degrees + shifts <= high + error)
        if len(positions) > len(choice.positions):
            choice = _rising(degrees, positions, shifts[positions].astype(int), error)
    if len(ends) == 1 and not choice.positions.size and np.isfinite(values).any():
        nearest = index[np.nanargmin(abs(values.astype(float) - low))]
        raise ValueError(f"{name!r} has no such value; the nearest is {nearest}")
    return choice._replace(drops=len(ends) == 1 and choice.positions.size == 1)


def _rising(
    degrees: np.ndarray, positions: np.ndarray, shifts: np.ndarray, error: float
) -> _Choice:
    """Order longitudes by their new labels. A meridian that is held as 0 and 360 comes once."""
    labels = degrees[positions] + shifts
    order = np.lexsort((abs(shifts), labels))
    order = order[np.diff(labels[order], prepend=-np.inf) > error]
    return _Choice(positions[order], shifts=shifts[order])


def _taken(x: Expr, axis: int, positions: np.ndarray) -> Expr:
    gathered = ops.take(x, positions, axis)
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    if len(runs) > _MOST_RUNS:
        return gathered
    parts = [build.narrow(x, axis, range(int(run[0]), int(run[-1]) + 1)) for run in runs]
    return parts[0] if len(runs) == 1 else build.join(parts, axis).with_metadata(gathered.metadata)


def _relabelled(x: Expr, dim: str, shifts: np.ndarray) -> Expr:
    """Add whole turns to longitudes or their bounds, which are stored unpacked."""
    stored, attrs = materialize(x, "cpu"), x.metadata.attrs
    shifts = shifts.reshape([-1 if other == dim else 1 for other in _dims(x)])
    packing, stale, fill = Packing.of(attrs, x.dtype), list(RANGE_ATTRS), x.metadata.fill_value
    dtype = x.dtype if x.dtype.kind == "f" else np.promote_types(x.dtype, np.int16)
    if packing[:2] != (1, 0):
        stored, dtype = stored * packing.scale + packing.offset, np.dtype(float)
        stale += ["scale_factor", "add_offset", "_FillValue", "missing_value"]
        fill = None
    attrs = {key: value for key, value in attrs.items() if key not in stale}
    metadata = dataclasses.replace(x.metadata, attrs=attrs, fill_value=fill)
    return build.from_array((stored + shifts).astype(dtype)).with_metadata(metadata)

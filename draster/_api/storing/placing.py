"""Checking that an array belongs where a region puts it: by dimension names, and by coordinates."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import conventions, time_units
from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr, Move
from draster._expr.tree import map_sources
from draster._regions.box import Box
from draster._storage.converted import ConvertedSource, cast
from draster._storage.joined import JoinedSource
from draster._storage.marks import Marks
from draster._storage.memory import MemorySource
from draster._storage.metadata import Metadata
from draster._storage.recoded import Packing, retime, unpack
from draster._storage.source import Source

Dims = Sequence[str | None]


def aligned(expr: Expr, dims: Dims | None) -> Expr:
    """Return `expr` with its axes in the order of `dims`. Raise ValueError if names conflict."""
    own = expr.metadata.dims
    if not own or not dims or len(own) != len(dims) or tuple(own) == tuple(dims):
        return expr
    if all(own) and len(set(own)) == len(own) and set(own) == set(dims):
        return build.permute(expr, [own.index(dim) for dim in dims])
    ours, theirs = ([dim and dim.casefold() for dim in names] for names in (own, dims))
    unlike = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    both = f"the array to store has the dimensions {tuple(own)}, and the target {tuple(dims)}"
    if any((a and a in theirs) or (b and b in ours) for a, b in unlike):
        raise ValueError(f"{both}; order and name them alike with dr.rearrange (--pattern)")
    if any(a and b for a, b in unlike):
        warnings.warn(f"{both}; they are matched by position", stacklevel=2)
    return expr


class Line(NamedTuple):
    """A coordinate's values. Numbers are unpacked float64, with NaN where none is known."""

    values: np.ndarray
    attrs: Mapping[str, Any]
    precision: float = 0  # relative, of the stored floats
    step: float = 0  # of the packing

    def shown(self, index: int) -> str:
        return time_units.shown(self.values[index], self.attrs)


def check_coordinates(expr: Expr, labelled: Any, target: Source, box: Box) -> None:
    """Raise ValueError if `expr`, or the DataArray that it came from, lies elsewhere than `box`."""
    for axis, dim in enumerate(target.metadata.dims or ()):
        if not dim or not expr.size:
            continue
        lines, places = own_lines(expr, labelled, dim)
        if not lines or (found := coordinate(target, dim)) is None:
            continue
        whole = read_line(found)
        positions = np.arange(box.start[axis], box.stop[axis])
        for number, line in enumerate(lines):
            chosen = places[:, 0] == number
            own, at = line._replace(values=line.values[places[chosen, 1]]), positions[chosen]
            if (wrong := np.flatnonzero(_differing(turned(dim, own, whole), whole, at))).size:
                raise ValueError(
                    f"the array to store has {dim} = {own.shown(wrong[0])} where the target, at "
                    f"position {at[wrong[0]]}, has {whole.shown(at[wrong[0]])}; correct the "
                    "region, or in Python store x * 1, which has no coordinates"
                )


def turned(dim: str, own: Line, whole: Line) -> Line:
    """Move longitudes by whole turns into the range of `whole`: 350 and -10 are one meridian."""
    numbers = own.values.dtype.kind == whole.values.dtype.kind == "f"
    if not numbers or not all(conventions.is_longitude(dim, x.attrs) for x in (own, whole)):
        return own
    known = whole.values[np.isfinite(whole.values)]
    middle = (known.min() + known.max()) / 2 if known.size else 0
    inside = abs(own.values - middle) <= 180.001  # both ends may be held, and rounded
    turns = np.where(inside, 0, np.round((own.values - middle) / 360))
    step = own.step + 720 * own.precision * bool(turns.any())
    return own._replace(values=own.values - 360 * turns, step=step)


def own_lines(expr: Expr, labelled: Any, dim: str) -> tuple[list[Line], np.ndarray]:
    """Return the coordinates that `expr` comes with, and for each position a line and a place."""
    if dim not in (expr.metadata.dims or ()):
        return [], np.empty((0, 2), int)
    return _lines_along(expr, dim) if labelled is None else _labels(labelled, dim)


def _labels(labelled: Any, dim: str) -> tuple[list[Line], np.ndarray]:
    import xarray as xr

    from draster._api.storing.xarray_group import group_from_dataset

    count = labelled.sizes.get(dim, 1)
    places = np.stack([np.zeros(count, int), np.arange(count)], axis=1)
    if dim not in labelled.coords:
        return [], places
    own = labelled.coords[dim].variable
    expr = group_from_dataset(xr.Dataset({"line": (dim, own.values.reshape(count), own.attrs)}))[
        "line"
    ]._expr
    source = MemorySource(materialize(expr, "cpu"))
    source.metadata = expr.metadata
    return [read_line(source)], places


def _lines_along(expr: Expr, dim: str) -> tuple[list[Line], np.ndarray]:
    """Return the sources' coordinates, and for each position along `dim` a line and a place in it.

    Each source is replaced by its own positions, so they go through every slice and join.
    """
    lines: list[Line] = []

    def positions(source: Source) -> Source:
        while isinstance(source, ConvertedSource) and source.function in (cast, unpack, retime):
            source = source.inner
        if isinstance(source, JoinedSource):
            return JoinedSource(list(map(positions, source.members)), stacked=source.stacked)
        codes, dims = np.array(-1, np.int64), source.metadata.dims or ()
        if dim in dims and (found := coordinate(source, dim)) is not None:
            axis = source.axes[dims.index(dim)] if source.axes else dims.index(dim)
            codes = np.arange(found.shape[0], dtype=np.int64) + (len(lines) << 32)
            codes = codes.reshape(-1, *[1] * (len(dims) - axis - 1))
            lines.append(read_line(found))
        return MemorySource(np.broadcast_to(codes, source.shape))

    axis = (expr.metadata.dims or ()).index(dim)
    edge = build.view(expr, (expr.shape[axis],), (0,) * expr.ndim, [Move(axis, 1)])
    placed = map_sources(edge, positions)
    if not lines:
        return [], np.empty((0, 2), int)
    return lines, np.stack(np.divmod(materialize(placed, "cpu"), 2**32), axis=1)


def coordinate(source: Source, dim: str) -> Source | None:
    found = source.metadata.encoding.get("coordinates", {}).get(dim)
    if found is None and source.open_sibling:
        # Keys may reach no further than the array itself.
        with contextlib.suppress(PermissionError, ValueError, TypeError):
            found = source.open_sibling(dim)
    dims = source.metadata.dims or ()
    shape = [source.shape[axis] for axis in source.axes] if source.axes else source.shape
    fits = found and found.metadata.dims == (dim,) and found.shape == (shape[dims.index(dim)],)
    return found if fits else None


def read_line(source: Source) -> Line:
    from draster._api.datasets.joining import read_box

    return line_of(read_box(source, Box.whole(source.shape)), source.metadata)


def line_of(stored: np.ndarray, metadata: Metadata) -> Line:
    if stored.dtype.kind == "M":
        seconds = (stored - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return Line(seconds, {"units": "seconds since 1970-01-01"})
    if stored.dtype.kind not in "iuf":
        return Line(
            np.strings.decode(stored, "latin-1") if stored.dtype.kind == "S" else stored, {}
        )
    packing, values = Packing.of(metadata.attrs, stored.dtype), np.empty(stored.shape)
    marks = Marks.of(dataclasses.replace(metadata, fill_value=None), stored.dtype)
    unpack(stored, values, packing, marks)
    # A coordinate repeats no value, so these have yet to be written.
    if np.count_nonzero(blank := stored == metadata.fill_value) > 1:
        values[blank] = np.nan
    precision = float(np.finfo(stored.dtype).eps) if stored.dtype.kind == "f" else 0
    return Line(values, metadata.attrs, precision, abs(packing.scale) * (packing.scale != 1))


def _differing(own: Line, whole: Line, at: np.ndarray) -> np.ndarray:
    """Tell where `own` differs by more than rounding from `whole` at the positions `at`."""
    if own.values.dtype.kind != "f" or whole.values.dtype.kind != "f":
        theirs = whole.values[at]
        comparable = own.values.dtype.kind == theirs.dtype.kind
        return (own.values != theirs) & (theirs != "") if comparable else np.zeros(len(at), bool)
    lines = (whole, own)
    units = [line.attrs.get("units") for line in lines]
    conversions = [(1, 0), (1, 0)]
    if dated := all(map(time_units.is_date, units)):
        calendars = [time_units.calendar_name(line.attrs.get("calendar")) for line in lines]
        if not time_units.calendars_agree(units, calendars):
            if set(calendars) != {"standard", "proleptic_gregorian"}:
                return np.ones(len(at), bool)
            if units[0] != units[1]:  # an epoch before 1582 is another day in each
                return np.zeros(len(at), bool)
    if units[0] != units[1]:
        if common := time_units.common_units(units, calendars[0] if dated else "standard"):
            conversions = list(common[1])
        elif any(map(time_units.is_date, units)):  # such as months, which have no fixed length
            return np.zeros(len(at), bool)

    (factor, _), (own_factor, shift) = conversions
    everywhere, ours = whole.values * float(factor), own.values * float(own_factor)
    theirs = everywhere[at]
    slack = (whole.precision + 2**-52) * abs(theirs) + (own.precision + 2**-52) * abs(ours)
    slack += (whole.step * factor + own.step * own_factor) / 2
    gaps = abs(np.diff(everywhere))
    if (gaps := gaps[gaps > 0]).size:
        slack = np.minimum(slack, gaps.min() / 2) + gaps.min() * (1e-6 if dated else 1e-3)
    elif not dated:
        slack += 1e-6 * abs(theirs)
    return abs(ours + float(shift) - theirs) > slack

"""Find new data in a target: by its coordinates' labels, and by comparing values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draster._api.archives import times
from draster._api.datasets import time_units
from draster._api.storing.placing import Line
from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr, Leaf
from draster._regions.box import Box, Grid, Shape, contiguous_cell
from draster._storage.marks import Marks, is_real
from draster.scheduling.planning.budget import default_memory

_COPIES = 12  # of a block, that a comparison holds at most, with those that reading it takes
_MOST_BLOCK_BYTES = 2**24


def in_units_of(dim: str, own: Line, whole: Line) -> Line:
    """Return `own` with its times in the units of `whole`, and its rounding as a `step`."""
    if own.values.dtype.kind != whole.values.dtype.kind:
        raise TypeError(f"the labels of {dim!r} are of another type than the target's")
    if own.values.dtype.kind != "f":
        return own
    factor, shift = 1, 0
    if times.is_time(own.attrs) or time_units.is_date(whole.attrs.get("units")):
        factor, shift = times.conversion(repr(dim), own.attrs, whole.attrs)
    precision = own.precision + 2**-52 * ((factor, shift) != (1, 0))
    step = (own.step + 2 * precision * np.nanmax(abs(own.values), initial=0)) * float(factor)
    return Line(own.values * float(factor) + float(shift), whole.attrs, 2**-52 * (shift != 0), step)


def positions(own: Line, whole: Line) -> np.ndarray:
    """Return where each label lies in `whole`, to within rounding, or -1. The units are alike."""
    if not whole.values.size:
        return np.full(own.values.shape, -1)
    order = np.argsort(whole.values, kind="stable")
    labels, ours = whole.values[order], own.values
    above = np.searchsorted(labels, ours).clip(max=len(labels) - 1)
    if labels.dtype.kind != "f":
        return np.where(labels[above] == ours, order[above], -1)
    below = (above - 1).clip(min=0)
    nearest = np.where(abs(labels[above] - ours) <= abs(labels[below] - ours), above, below)
    slack = (whole.precision + own.precision) * abs(ours) + (whole.step + own.step) / 2
    gaps = np.concatenate([np.diff(labels), abs(np.diff(ours))])
    if (gaps := gaps[gaps > 0]).size:
        inexact = (whole.precision or own.step) and not time_units.is_date(whole.attrs.get("units"))
        slack = np.minimum(slack, gaps.min() / 4) + gaps.min() * (1e-3 if inexact else 0)
    return np.where(abs(labels[nearest] - ours) <= slack, order[nearest], -1)


def differing(
    new: Expr, old: Expr, axis: int | None, memory: int | None, *, rounding: bool = False
) -> np.ndarray:
    """Tell for each position along `axis`, or for the whole, whether stored values differ.

    Missing values are equal however they are marked. With `rounding`, so are floats that are as
    near as single precision can tell.
    """
    found = np.zeros(1 if axis is None else new.shape[axis], bool)
    others = tuple([a for a in range(new.ndim) if a != axis])
    marks = Marks.of(old.metadata, old.dtype) if is_real(old.dtype) else Marks()
    for box in Grid(new.shape, _block(old, memory)).boxes() if new.size else ():
        ours, theirs = (read(x, box) for x in (new, old))
        if ours.tobytes() == theirs.tobytes():
            continue
        unequal: Any = ours != theirs
        if rounding and ours.dtype.kind == "f":
            largest = np.abs(theirs).max(
                initial=0, where=np.isfinite(theirs) & ~marks.missing(theirs)
            )
            unequal &= ~np.isclose(ours, theirs, rtol=0, atol=2**-22 * largest)
        unequal &= ~(marks.missing(ours) & marks.missing(theirs))
        found[slice(None) if axis is None else box.slices[axis]] |= np.any(unequal, others)
    return found


def read(expr: Expr, box: Box | None = None) -> np.ndarray:
    """Return the values of a box, by default the whole."""
    box = box or Box.whole(expr.shape)
    if isinstance(expr, Leaf) and expr.source.device == "cpu" and box.size:
        expr.source.read(box, out := np.empty(box.shape, expr.dtype))
        return out
    return materialize(build.crop(expr, box), "cpu")


def _block(old: Expr, memory: int | None) -> Shape:
    """Return a shape of whole chunks, or at least one, of which several fit in the budget."""
    if memory is None:
        memory = default_memory() if old.nbytes > 2**20 else _COPIES * 2**20
    items = min(memory // _COPIES, _MOST_BLOCK_BYTES) // old.dtype.itemsize
    chunk = old.metadata.chunks or (1,) * old.ndim
    counts = contiguous_cell(Grid(old.shape, chunk).counts, max(1, items // math.prod(chunk)))
    return tuple(map(int.__mul__, counts, chunk))

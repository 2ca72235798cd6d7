"""Compare the copies of an array in several files. Coordinates may differ by rounding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr, Leaf
from draster._regions.box import Box, Grid, contiguous_cell

_COMPARED_BYTES = 2**22
_SUMMED_ERROR = 1e-13  # relative: what float64 gathers when a grid is built by adding steps
_SINGLE_ERROR = 8 * float(np.finfo(np.float32).eps)  # the same for float32
_SHARE_OF_A_STEP = 0.01


def rounding_error(values: np.ndarray, *, dated: bool = False) -> float:
    """Return how far rounding may have moved these coordinates. Integers are exact.

    A grid may have been computed in float32 whatever its dtype, so that much is allowed where it
    is a small part of a step. Dates count from an arbitrary epoch, and get no such allowance.
    """
    if values.dtype.kind != "f" or not (finite := np.isfinite(values)).any():
        return 0
    largest = np.abs(values[finite]).max()
    error = _SUMMED_ERROR * float(largest)
    if dated:
        return error
    step = 0.0
    for axis in range(values.ndim):
        steps = np.abs(np.diff(np.where(finite, values, np.nan).astype(float), axis=axis))
        if (steps := steps[steps > 0]).size:
            step = max(step, float(steps.min() if values.ndim == 1 else np.median(steps)))
    coarse = min(_SINGLE_ERROR * float(largest), _SHARE_OF_A_STEP * step)
    stored = float(np.spacing(largest)) / 2
    return max(error, coarse, min(stored, step / 4) if step else stored)


def first_unequal(
    arrays: Sequence[Expr], *, rounded: bool = False, dated: bool = False, single: bool = False
) -> int:
    """Return the number of the first array that differs from the first of all, or else 0.

    `rounded` lets floats differ by rounding, and `single` says that some were stored as float32.
    """
    first = arrays[0]
    if odd := next((n for n, x in enumerate(arrays) if x.shape != first.shape), 0):
        return odd
    if not first.size:
        return 0
    unit = first.source.chunks if isinstance(first, Leaf) and not first.source.ranged else None
    cell = contiguous_cell(first.shape, max(1, _COMPARED_BYTES // max(1, first.dtype.itemsize)))
    for box in Grid(first.shape, tuple(map(max, cell, unit or cell))).boxes():
        a = _values(first, box)
        for number, other in enumerate(arrays[1:], 1):
            b = _values(other, box)
            if a.tobytes() == b.tobytes() or np.array_equal(a, b, equal_nan=a.dtype.kind in "fc"):
                continue
            if not rounded or a.dtype.kind != "f":
                return number
            error = rounding_error(a.astype("f4") if single and not dated else a, dated=dated)
            if not np.allclose(a, b, rtol=0, atol=error, equal_nan=True):
                return number
    return 0


def _values(x: Expr, box: Box) -> np.ndarray:
    if not isinstance(x, Leaf):
        return np.asarray(materialize(build.crop(x, box), "cpu"))
    x.source.read(box, out := np.empty(box.shape, x.dtype))
    return out

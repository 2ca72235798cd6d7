"""Apply NumPy's basic and advanced indexing to expressions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from draster._expr import build, ops
from draster._expr.nodes import STILL, Expr, Move


def index(x: Expr, key: Any) -> Expr:
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    indexed = sum(map(_axes_used, entries))
    if indexed > x.ndim:
        raise IndexError(f"too many indices: the array has {x.ndim} dimensions, not {indexed}")
    if not ellipses:
        entries.append(...)

    origin = [0] * x.ndim
    axes: list[tuple[int, Move]] = []  # of the view that the index arrays then act on
    arrays: list[np.ndarray] = []
    gathered: list[int] = []  # the axes of that view that they index
    # Beside an array, integers count as arrays when NumPy decides where the new axes go.
    advanced: list[int] = []
    place = axis = 0
    for number, entry in enumerate(entries):
        if isinstance(entry, int | np.ndarray):
            place = place if advanced else len(axes)
            advanced.append(number)
        if entry is None:
            axes.append((1, STILL))
        elif entry is ...:
            skipped = range(axis, axis + x.ndim - indexed)
            axes += [(x.shape[a], Move(a, 1)) for a in skipped]
            axis = skipped.stop
        elif isinstance(entry, slice):
            positions = range(x.shape[axis])[entry]
            origin[axis] = positions.start
            axes.append((len(positions), Move(axis, positions.step)))
        elif isinstance(entry, int):
            if not -x.shape[axis] <= entry < x.shape[axis]:
                raise IndexError(
                    f"index {entry} is out of bounds for axis {axis} with size {x.shape[axis]}"
                )
            origin[axis] = entry % x.shape[axis]
        elif entry.ndim == 0:  # True or False
            arrays.append(np.zeros(int(entry), np.int64))
            gathered.append(len(axes))
            axes.append((1, STILL))
        else:
            _check_mask(entry, x, axis)
            arrays.append(entry)
            for a in range(axis, axis + _axes_used(entry)):
                gathered.append(len(axes))
                axes.append((x.shape[a], Move(a, 1)))
        axis += _axes_used(entry)

    viewed = build.view(x, tuple([n for n, _ in axes]), tuple(origin), [m for _, m in axes])
    if not arrays:
        return viewed
    result = ops.gather(viewed, gathered, arrays)
    if advanced[-1] - advanced[0] >= len(advanced):  # apart, so the new axes stay in front
        return result
    added = result.ndim - viewed.ndim + len(gathered)
    return ops.moveaxis(result, range(added), range(place, place + added))


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    array = np.asarray(entry)
    if array.size == 0 and not hasattr(entry, "dtype"):
        array = array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(
            "only integers, slices, `...`, None and integer or boolean arrays are valid indices"
        )
    return operator.index(array) if array.ndim == 0 and array.dtype != bool else array


def _axes_used(entry: Any) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype == bool:
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def _check_mask(entry: np.ndarray, x: Expr, axis: int) -> None:
    if entry.dtype != bool:
        return
    shape = x.shape[axis : axis + entry.ndim]
    if any(mask not in (0, extent) for mask, extent in zip(entry.shape, shape, strict=True)):
        raise IndexError(f"a boolean index of shape {entry.shape} does not match axes {shape}")

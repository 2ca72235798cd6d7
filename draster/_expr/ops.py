"""Rearrange expressions, with NumPy's argument checks and error types."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from draster._expr import axis_metadata, build
from draster._expr.index_tables import Indices, as_range, index_table
from draster._expr.nodes import STILL, Expr, Leaf, Move, Overlay, Reshape, Take
from draster._expr.resident import viewed_array
from draster._regions.box import Shape
from draster._regions.region import NormalRegion, RegionAxis, covers_output
from draster._storage.axes import BLANK, Axis, picked
from draster._storage.metadata import Metadata

Axes = int | Sequence[int]


def as_shape(shape: Any) -> Shape:
    try:
        return (operator.index(shape),)
    except TypeError:
        return tuple(map(operator.index, shape))


def permute_dims(x: Expr, axes: Sequence[int]) -> Expr:
    axes = as_shape(axes)
    if len(axes) != x.ndim:
        raise ValueError(f"axes {axes} don't match an array of {x.ndim} dimensions")
    return build.permute(x, normalize_axis_tuple(axes, x.ndim))


def moveaxis(x: Expr, source: Axes, destination: Axes) -> Expr:
    source = normalize_axis_tuple(source, x.ndim, "source")
    destination = normalize_axis_tuple(destination, x.ndim, "destination")
    if len(source) != len(destination):
        raise ValueError("`source` and `destination` must have the same number of elements")
    order = [axis for axis in range(x.ndim) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return build.permute(x, order)


def matrix_transpose(x: Expr) -> Expr:
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs at least 2 dimensions, not {x.ndim}")
    return moveaxis(x, -1, -2)


def reshape(x: Expr, shape: Any) -> Expr:
    shape = asked = as_shape(shape)
    unknown = [axis for axis, extent in enumerate(shape) if extent < 0]
    if len(unknown) > 1:
        raise ValueError(f"can only specify one unknown dimension: {shape}")
    known = math.prod([extent for extent in shape if extent >= 0])
    if unknown and known:
        shape = tuple([x.size // known if extent < 0 else extent for extent in shape])
    if math.prod(shape) != x.size or (unknown and not known):
        raise ValueError(f"cannot reshape array of size {x.size} into shape {asked}")
    return build.reshape(x, shape)


def flip(x: Expr, axis: Axes | None) -> Expr:
    for a in range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim):
        x = build.narrow(x, a, range(x.shape[a])[::-1])
    return x


def expand_dims(x: Expr, axis: Axes) -> Expr:
    axis = as_shape(axis)
    shape, moves = list(x.shape), [Move(a, 1) for a in range(x.ndim)]
    for a in sorted(normalize_axis_tuple(axis, x.ndim + len(axis))):
        shape.insert(a, 1)
        moves.insert(a, STILL)
    return build.view(x, tuple(shape), (0,) * x.ndim, moves)


def squeeze(x: Expr, axis: Axes | None) -> Expr:
    if axis is None or (x.ndim == 0 and axis in (0, -1)):  # as in NumPy
        axis = [a for a, extent in enumerate(x.shape) if extent == 1]
    dropped = normalize_axis_tuple(axis, x.ndim)
    if any(x.shape[a] != 1 for a in dropped):
        raise ValueError(f"cannot squeeze axes {dropped} of shape {x.shape}: their size is not 1")
    return build.permute(x, [a for a in range(x.ndim) if a not in dropped])


def broadcast_to(x: Expr, shape: Any) -> Expr:
    shape = as_shape(shape)
    added = len(shape) - x.ndim
    pairs = list(zip(x.shape, shape[added:], strict=False))
    if added < 0 or any(old not in (1, new) for old, new in pairs):
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    moves = [Move(a, 1) if old == new else STILL for a, (old, new) in enumerate(pairs)]
    return build.view(x, shape, (0,) * x.ndim, [STILL] * added + moves)


def unstack(x: Expr, axis: int) -> list[Expr]:
    if x.ndim == 0:
        raise ValueError("cannot unstack an array of 0 dimensions")
    axis = normalize_axis_index(axis, x.ndim)
    return [squeeze(build.narrow(x, axis, range(i, i + 1)), axis) for i in range(x.shape[axis])]


def promoted(arrays: Sequence[Expr]) -> Sequence[Expr]:
    dtypes = {x.dtype for x in arrays}
    if len(dtypes) == 1:
        return arrays
    dtype = np.result_type(*dtypes)
    return [build.astype(x, dtype) for x in arrays]


def concat(arrays: Sequence[Expr], axis: int | None = 0) -> Expr:
    if not arrays:
        raise ValueError("need at least one array to concatenate")
    if axis is None:
        arrays, axis = [build.reshape(x, (x.size,)) for x in arrays], 0
    first = arrays[0].shape
    if not first:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, len(first))
    others = (len(first), first[:axis], first[axis + 1 :])
    for number, x in enumerate(arrays):
        if (x.ndim, x.shape[:axis], x.shape[axis + 1 :]) != others:
            raise ValueError(
                f"array {number} has shape {x.shape} and array 0 has {first}, "
                f"but they must match on every axis except {axis}"
            )
    return build.join(promoted(arrays), axis)


def stack(arrays: Sequence[Expr], axis: int = 0) -> Expr:
    if not arrays:
        raise ValueError("need at least one array to stack")
    first = arrays[0].shape
    for number, x in enumerate(arrays):
        if x.shape != first:
            raise ValueError(
                f"all arrays must have the same shape: array {number} has {x.shape} "
                f"and array 0 has {first}"
            )
    axis = normalize_axis_index(axis, len(first) + 1)
    return build.join(promoted(arrays), axis, stacked=True)


def block(nested: Any) -> Expr:
    """Assemble nested lists of expressions, as `numpy.block` does."""
    depth, item = 0, nested
    while isinstance(item, list) and item:
        depth, item = depth + 1, item[0]
    rank = max([depth, *(x.ndim for x in flattened(nested))])

    def assemble(item: Any, level: int) -> Expr:
        if isinstance(item, list) and not item:
            raise ValueError("a list of blocks cannot be empty")
        if isinstance(item, list) != (level > 0):
            raise ValueError("list depths are mismatched: all blocks must be nested equally deep")
        if level == 0:
            return expand_dims(item, range(rank - item.ndim))
        return concat([assemble(part, level - 1) for part in item], -level)

    return assemble(nested, depth)


def flattened(nested: Any) -> list[Any]:
    if isinstance(nested, tuple):
        raise TypeError("only lists can arrange blocks; a tuple is not accepted")
    if isinstance(nested, list):
        return [item for part in nested for item in flattened(part)]
    return [nested]


def roll(x: Expr, shift: Any, axis: Any) -> Expr:
    if axis is None:
        rolled = roll(build.reshape(x, (x.size,)), shift, 0)
        return build.reshape(rolled, x.shape).with_metadata(_without_axes(x))
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    pairs = np.broadcast(np.asarray(shift, object), np.asarray(axes, int))
    if pairs.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    shifts = [0] * x.ndim
    for distance, a in pairs:
        shifts[a] += int(distance)
    rolled = x
    for a, (distance, extent) in enumerate(zip(shifts, x.shape, strict=True)):
        if extent and distance % extent:
            rolled = cycle(rolled, a, -distance, extent)
    moved = rolled.metadata
    return rolled.with_metadata(
        dataclasses.replace(x.metadata, axes=moved.axes, dropped=moved.dropped)
    )


def _without_axes(x: Expr) -> Metadata:
    return dataclasses.replace(axis_metadata.changed(x.metadata, lambda *_: BLANK), axes=None)


def cycle(x: Expr, axis: int, start: int, length: int) -> Expr:
    """Repeat `x` without end along `axis`, and take `length` positions from `start`."""
    extent = x.shape[axis]
    head = range(extent)[start % extent :][:length]
    whole, tail = divmod(length - len(head), extent)
    parts = [build.narrow(x, axis, head), build.narrow(x, axis, range(tail))]
    if whole:
        parts.insert(1, _repeated(x, {axis: whole}, each=False))
    return build.join(parts, axis)


def tile(x: Expr, repetitions: Any) -> Expr:
    counts = as_shape(repetitions)
    x = expand_dims(x, range(len(counts) - x.ndim))
    return _repeated(x, dict(enumerate(counts, x.ndim - len(counts))), each=False)


def _along(x: Expr, axis: int | None) -> tuple[Expr, int]:
    if axis is None or x.ndim == 0:
        x = build.reshape(x, (x.size,))
    return x, normalize_axis_index(axis or 0, x.ndim)


def repeat(x: Expr, repeats: Any, axis: int | None) -> Expr:
    x, axis = _along(x, axis)
    counts = integers(repeats, "repeats")
    if counts.shape in ((), (1,)):
        return _repeated(x, {axis: counts.item()}, each=True)
    return take(x, np.repeat(np.arange(x.shape[axis]), counts), axis)


def _repeated(x: Expr, counts: dict[int, int], *, each: bool) -> Expr:
    """Repeat each element in place, or else the whole axis."""
    axes, shape = [], list(x.shape)
    for axis, extent in enumerate(x.shape):
        pair = [(counts.get(axis, 1), STILL), (extent, Move(axis, 1))]
        axes += [entry for entry in pair[:: -1 if each else 1] if entry[0] != 1]
        shape[axis] *= counts.get(axis, 1)
    spread = build.view(x, tuple([n for n, _ in axes]), (0,) * x.ndim, [move for _, move in axes])
    metadata = axis_metadata.repeated(x.metadata, counts, each=each)
    return build.reshape(spread, tuple(shape)).with_metadata(metadata)


def take(x: Expr, indices: Any, axis: int | None) -> Expr:
    x, axis = _along(x, axis)
    indices = _index_array(indices)
    return moveaxis(
        gather(x, [axis], [indices]), range(indices.ndim), range(axis, axis + indices.ndim)
    )


def gather(x: Expr, axes: Sequence[int], indices: Sequence[np.ndarray]) -> Expr:
    """Index `axes` by integer arrays and masks. Their common shape leads; other axes follow."""
    leading, table = index_table(indices, axes, x.shape, in_memory=viewed_array(x) is not None)
    taken = take_table(x, axes, table)
    return build.reshape(taken, leading + taken.shape[1:])


def take_table(x: Expr, axes: Sequence[int], table: Indices) -> Expr:
    """Replace `axes` by a first axis, with an entry for each row of `table`."""
    child = moveaxis(x, axes, range(len(axes)))
    rest = child.shape[len(axes) :]
    # The new axis inherits from the first indexed one.
    kept = [Move(0, 1), *[Move(a, 1) for a in range(len(axes), x.ndim)]]

    def indexed(number: int, axis: Axis) -> Axis:
        if number >= len(axes):
            return axis
        return (
            picked(axis, table[:][:, 0].tolist() if axis.labels else ())
            if len(axes) == 1
            else BLANK
        )

    metadata = axis_metadata.changed(child.metadata, indexed)
    metadata = build.viewed(metadata, (len(table), *rest), kept, (0,) * x.ndim)
    if len(axes) > 1 and metadata.dims:
        metadata = dataclasses.replace(metadata, dims=(None, *metadata.dims[1:]))
    if not len(table) or 0 in rest:
        return build.full((len(table), *rest), None, x.dtype, metadata, beside=[x])
    if positions := as_range(table):
        return build.narrow(child, 0, positions)
    return Take(child, table, metadata)


def integers(values: Any, what: str) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biu" and (array.size or isinstance(values, np.ndarray)):
        raise TypeError(f"{what} must be integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def _index_array(indices: Any) -> np.ndarray:
    """Do as `integers`, but leave a narrow array narrow, which saves a copy."""
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu" and indices.itemsize < 8:
        return np.asarray(indices)
    return integers(indices, "indices")


def take_along_axis(x: Expr, indices: Any, axis: int) -> Expr:
    indices = _index_array(indices)
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and the array must have the same number of dimensions")
    index: list[np.ndarray] = list(np.indices(x.shape, sparse=True))
    index[axis] = indices
    return gather(x, range(x.ndim), index)


def diagonal(x: Expr, offset: int, axis1: int, axis2: int) -> Expr:
    if x.ndim < 2:
        raise ValueError(f"a diagonal needs at least 2 dimensions, not {x.ndim}")
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    row, column = max(0, -offset), max(0, offset)
    length, start = max(0, min(rows - row, columns - column)), row * columns + column
    positions = range(start, start + length * (columns + 1), columns + 1)
    return build.narrow(build.reshape(x, (*batch, rows * columns)), len(batch), positions)


def sliding_window_view(x: Expr, window_shape: Any, axis: Axes | None) -> Expr:
    window = as_shape(window_shape)
    if min(window, default=0) < 0:
        raise ValueError("`window_shape` cannot contain negative values")
    named = range(x.ndim) if axis is None else axis
    axes = normalize_axis_tuple(named, x.ndim, allow_duplicate=True)
    if len(window) != len(axes):
        raise ValueError(f"`window_shape` {window} needs one entry for each of the axes {axes}")
    shape = list(x.shape)
    for a, extent in zip(axes, window, strict=True):
        if shape[a] < extent:
            raise ValueError(f"window shape {window} is larger than the array's {x.shape}")
        shape[a] -= extent - 1
    moves = [Move(a, 1) for a in (*range(x.ndim), *axes)]
    return build.view(x, (*shape, *window), (0,) * x.ndim, moves)


def overlay(
    sources: Sequence[Expr], copies: Sequence[NormalRegion], shape: Shape, fill: Expr
) -> Expr:
    """Copy the regions in order over a background of the 0-d `fill`."""
    size = math.prod(shape)
    if not size or not copies:
        return broadcast_to(fill, shape)
    # A chunked source keeps its axes, so that regions are read as boxes and not row by row.
    flat = [
        Reshape(x, (x.size,), build.NO_METADATA)
        if isinstance(x, Leaf) and x.source.locations and x.size > 1
        else build.reshape(x, (x.size,))
        for x in sources
    ]
    if not covers_output(copies, size):
        axes = (RegionAxis(1, 0, size),) if size > 1 else ()
        copies = [NormalRegion(len(flat), 0, 0, axes), *copies]
        flat.append(build.reshape(fill, (1,)))
    metadata = dataclasses.replace(_without_axes(sources[0]), dims=None, chunks=None, shards=None)
    return build.reshape(Overlay(flat, size, copies, metadata), shape)

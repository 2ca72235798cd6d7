"""Make nodes, merging each with its child where possible, and carry the metadata along.

The arguments must be valid; `ops.py` checks them as users write them.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._expr import axis_metadata
from draster._expr.nodes import STILL, Affine, Concat, Expr, Leaf, Move, Reshape, axis_groups
from draster._expr.tree import map_sources, sources
from draster._io.buffers import as_bytes
from draster._limits import MAX_ELEMENTS, MAX_RANK
from draster._regions.box import Box, Shape, c_strides
from draster._regions.divide import split_coordinate
from draster._regions.piece import Piece
from draster._storage.axis_attrs import with_axes_from_attrs, without_axis_attrs
from draster._storage.converted import ConvertedSource
from draster._storage.joined import JoinedSource
from draster._storage.memory import MemorySource, check_dtype
from draster._storage.metadata import Metadata
from draster._storage.source import Source

NO_METADATA = Metadata()


def from_source(source: Source) -> Expr:
    if source.axes is None:
        return Leaf(source, with_axes_from_attrs(source.metadata, source.shape))
    expr = permute(Leaf(source, NO_METADATA), source.axes)
    return expr.with_metadata(with_axes_from_attrs(source.metadata, expr.shape))


def from_array(array: Any) -> Expr:
    """Wrap a NumPy or CuPy array, which is read when the expression is evaluated."""
    return Leaf(MemorySource(array), NO_METADATA)


def full(
    shape: Shape,
    value: Any,
    dtype: np.dtype[Any],
    metadata: Metadata = NO_METADATA,
    *,
    beside: Sequence[Expr] = (),
) -> Expr:
    """Return a constant. It is on the GPU if any of `beside` is, so that results stay there."""
    check_shape(shape)
    item: Any = np.zeros((), dtype)
    if value is not None:
        item[...] = value
    cupy = sys.modules.get("cupy")
    if cupy and any(source.device == "cuda" for expr in beside for source in sources(expr)):
        item = cupy.ndarray((), dtype, cupy.asarray(as_bytes(item)).data)
    return Affine(from_array(item), shape, (), [STILL] * len(shape), metadata)


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} dimensions, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise ValueError(f"negative dimensions are not allowed: {shape}")
    if math.prod([extent or 1 for extent in shape]) > MAX_ELEMENTS:
        raise ValueError(f"an array of shape {shape} is too big")


def view(child: Expr, shape: Shape, origin: Shape, moves: Sequence[Move]) -> Expr:
    """Return the strided view whose index `i` is `origin + sum(i[k] * moves[k])` in `child`."""
    check_shape(shape)
    metadata = viewed(child.metadata, shape, moves, origin)
    if (
        "pixel_size" in metadata.attrs
        and not child.metadata.dims
        and any(abs(m.step) > 1 for m in moves)
    ):
        metadata = without_axis_attrs(metadata)
    return _folded_view(child, shape, origin, moves, metadata)


def permute(child: Expr, axes: Sequence[int]) -> Expr:
    shape = tuple([child.shape[axis] for axis in axes])
    return view(child, shape, (0,) * child.ndim, [Move(axis, 1) for axis in axes])


def crop(child: Expr, box: Box) -> Expr:
    return view(child, box.shape, box.start, [Move(axis, 1) for axis in range(child.ndim)])


def narrow(child: Expr, axis: int, positions: range) -> Expr:
    """Slice `child` at evenly spaced positions of one axis."""
    shape, origin = list(child.shape), [0] * child.ndim
    moves = [Move(a, 1) for a in range(child.ndim)]
    shape[axis], origin[axis] = len(positions), positions.start
    moves[axis] = Move(axis, positions.step)
    return view(child, tuple(shape), tuple(origin), moves)


def reshape(child: Expr, shape: Shape) -> Expr:
    check_shape(shape)
    if shape == child.shape:
        return child
    if 0 in shape:
        return view(child, shape, (0,) * child.ndim, [STILL] * len(shape))
    metadata = _reshaped(child.metadata, child.shape, shape)
    if isinstance(child, Reshape):
        child = child.children[0]
    if isinstance(child, Leaf) and (source := child.source.reshaped(shape)):
        return Leaf(source, metadata)
    # Splitting axes is a view, and so is merging those that step evenly through one axis.
    base, origin = child, (0,) * child.ndim
    old_moves = tuple(Move(axis, 1) for axis in range(child.ndim))
    if isinstance(child, Affine):
        base, origin, old_moves = child.children[0], child.origin, child.moves
    moves = []
    for old, new in axis_groups(child.shape, shape):
        axis, step = old_moves[old[-1]] if old else STILL
        old_strides = c_strides(child.shape[old.start : old.stop], step)
        for a, stride in zip(old, old_strides, strict=True):
            if child.shape[a] > 1 and old_moves[a] != (Move(axis, stride) if step else STILL):
                return Reshape(child, shape, metadata)
        moves += [Move(axis, stride) for stride in c_strides(shape[new.start : new.stop], step)]
    return _folded_view(base, shape, origin, moves, metadata)


def join(children: Sequence[Expr], axis: int, *, stacked: bool = False) -> Expr:
    """Concatenate or stack children of one dtype whose shapes fit."""
    first = children[0]
    length = len(children) if stacked else sum([child.shape[axis] for child in children])
    shape = (*first.shape[:axis], length, *first.shape[axis + (not stacked) :])
    check_shape(shape)
    moves = [Move(a, 1) for a in range(first.ndim)]
    if stacked:
        moves.insert(axis, STILL)
    # Constants, such as a pad's border, know nothing about the array.
    known = next((child.metadata for child in children if child.metadata is not NO_METADATA), None)
    metadata = known or NO_METADATA
    if metadata.axes:
        metadata = dataclasses.replace(metadata, axes=None)
    metadata = axis_metadata.joined(viewed(metadata, shape, moves), children, axis, stacked=stacked)
    if opened := {c.metadata.opened_files for c in children} - {metadata.opened_files, frozenset()}:
        metadata = dataclasses.replace(metadata, opened_files=metadata.opened_files.union(*opened))
    if 0 in shape:
        return full(shape, None, first.dtype, metadata, beside=children)

    parts: list[Expr] = []
    for child in children:
        if not stacked and isinstance(child, Concat) and child.axis == axis and not child.stacked:
            parts += child.children
        elif stacked or child.shape[axis]:
            parts.append(child)
    if len(parts) == 1:
        return _folded_view(parts[0], shape, (0,) * first.ndim, moves, metadata)
    leaves = [part.source for part in parts if isinstance(part, Leaf)]
    alike = len(leaves) == len(parts) and JoinedSource.accepts(leaves, stacked=stacked)
    if alike and (stacked or axis == 0):
        joined: Expr = Leaf(JoinedSource(leaves, stacked=stacked), NO_METADATA)
        axes = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
        return permute(joined, axes).with_metadata(metadata)
    return Concat(parts, axis, stacked, metadata)


def paste(base: Expr, start: Shape, patch: Expr) -> Expr:
    """Replace the box of `base` at `start` by `patch`, which has the same dtype and rank."""
    low, high = list(start), [a + n for a, n in zip(start, patch.shape, strict=True)]
    for axis in reversed(range(base.ndim)):
        before = Box(_set(low, axis, 0), _set(high, axis, low[axis]))
        after = Box(_set(low, axis, high[axis]), _set(high, axis, base.shape[axis]))
        patch = join([crop(base, before), patch, crop(base, after)], axis)
        low[axis], high[axis] = 0, base.shape[axis]
    return patch.with_metadata(base.metadata)


def astype(expr: Expr, dtype: np.dtype[Any]) -> Expr:
    """Cast at the sources, as they are read, since a cast commutes with moving values."""
    if dtype == expr.dtype:
        return expr
    check_dtype(dtype)
    metadata = expr.metadata
    if metadata.attrs or metadata.encoding or metadata.fill_value is not None:
        # The attributes go on describing the old numbers, until the array is stored.
        uncast = {"uncast": (expr.dtype, metadata.fill_value)}
        metadata = dataclasses.replace(metadata, encoding={**uncast, **metadata.encoding})
    if metadata.fill_value is not None:
        with np.errstate(all="ignore"):
            fill_value = np.asarray(metadata.fill_value, expr.dtype).astype(dtype)[()]
        metadata = dataclasses.replace(metadata, fill_value=fill_value)
    return map_sources(expr, lambda source: ConvertedSource(source, dtype)).with_metadata(metadata)


def _set(values: Sequence[int], index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])


def _folded_view(
    child: Expr, shape: Shape, origin: Shape, moves: Sequence[Move], metadata: Metadata
) -> Expr:
    if 0 in shape:
        return full(shape, None, child.dtype, metadata, beside=[child])
    moves = [move if n > 1 and move.step else STILL for n, move in zip(shape, moves, strict=True)]
    node = Affine(child, shape, origin, moves, metadata)
    while (deeper := _skipping_child(node)) is not None:
        node = deeper
    child = node.children[0]
    identity = all(move == (a, 1) for a, move in enumerate(node.moves) if shape[a] > 1)
    return child.with_metadata(metadata) if identity and shape == child.shape else node


def _skipping_child(node: Affine) -> Affine | None:
    """Return the same view taken directly of a grandchild, if there is one."""
    child = node.children[0]
    if not isinstance(child, Affine | Concat | Reshape):
        return None
    # With an axis's number as its destination stride, a loop tells which axis it came from.
    whole = Piece.covering(Box.whole(node.shape), range(node.ndim))
    piece = whole.mapped(node.linear, (0, *node.origin))
    if isinstance(child, Reshape):
        grandchild, piece = child.children[0], piece.mapped(child.flatten)
        for group, old_shape in reversed(list(enumerate(child.old_shapes, 1))):
            for extent in reversed(old_shape[1:]):
                piece = split_coordinate(piece, group, extent)
                low, high = piece.min_max_of_loops(group + 1)
                if low < 0 or high >= extent:
                    return None
    elif (
        isinstance(child, Concat)
        and len(child.spanned(*piece.min_max_of_loops(child.axis + 1))) > 1
    ):
        return None
    else:
        grandchild, piece = next(child.pull(piece, 1))
    moves = [STILL] * node.ndim
    for _, (axis, *steps) in piece.loops:
        moving = [Move(a, step) for a, step in enumerate(steps) if step]
        if len(moving) > 1:
            return None
        moves[axis] = moving[0] if moving else STILL
    return Affine(grandchild, node.shape, piece.origin[1:], moves, node.metadata)


def viewed(
    metadata: Metadata, shape: Shape, moves: Sequence[Move], origin: Shape | None = None
) -> Metadata:
    """Return a view's metadata. Names and chunks follow their axes; a split axis has no name."""
    if metadata.dims is None and metadata.chunks is None and metadata.axes is None:
        return metadata

    def extents(old: Shape | None) -> Shape | None:
        if old is None:
            return None
        pairs = zip(shape, moves, strict=True)
        return tuple(
            [max(1, min(n, old[axis] // abs(step))) if step else 1 for n, (axis, step) in pairs]
        )

    dims = metadata.dims
    if dims is not None:
        used = [axis for axis, step in moves if step]
        dims = tuple([dims[a] if step and used.count(a) == 1 else None for a, step in moves])
    new = dataclasses.replace(
        metadata, dims=dims, chunks=extents(metadata.chunks), shards=extents(metadata.shards)
    )
    return axis_metadata.viewed(metadata, new, shape, origin, moves)


def _reshaped(metadata: Metadata, old_shape: Shape, shape: Shape) -> Metadata:
    """Treat a reshape as merging each group of axes, then splitting it."""
    if metadata.dims is None and metadata.chunks is None and metadata.axes is None:
        return metadata
    groups = axis_groups(old_shape, shape)

    def merged(old: Shape | None) -> Shape | None:
        return old and tuple([math.prod(old[g.old.start : g.old.stop]) for g in groups])

    dims = metadata.dims
    flat = dataclasses.replace(
        metadata,
        dims=tuple([dims[g.old[0]] if len(g.old) == 1 else None for g in groups]) if dims else None,
        chunks=merged(metadata.chunks) or None,
        shards=merged(metadata.shards) or None,
    )
    moves = [
        Move(number, stride)
        for number, (_, new) in enumerate(groups)
        for stride in c_strides(shape[new.start : new.stop])
    ]
    flat = axis_metadata.merged(metadata, flat, old_shape, groups)
    return viewed(flat, shape, moves, (0,) * len(groups))

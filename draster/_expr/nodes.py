"""Define the six kinds of node that every lazy array is made of.

Nodes are immutable. A node's `pull` maps a piece (a strided set of its indices) to pieces of its
children. `build.py` makes nodes, simplified and with their metadata.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from draster._expr.index_tables import Indices, signature_of
from draster._regions.box import Shape, c_strides
from draster._regions.clip import clip
from draster._regions.divide import divide, unravel
from draster._regions.piece import Piece, table_of
from draster._regions.region import NormalRegion
from draster._storage.metadata import Metadata
from draster._storage.source import Source


class Expr:
    shape: Shape
    dtype: np.dtype[Any]
    children: tuple[Expr, ...] = ()
    height = 0  # exceeds every child's
    metadata: Metadata

    def __init__(self, children: Sequence[Expr], shape: Shape, metadata: Metadata) -> None:
        self.shape, self.metadata = shape, metadata
        self._adopt(children)

    def _adopt(self, children: Sequence[Expr]) -> None:
        self.children = tuple(children)
        self.dtype = children[0].dtype
        self.height = 1 + max([child.height for child in children])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_metadata(self, metadata: Metadata) -> Self:
        node = object.__new__(type(self))  # as `copy.copy` does, in a fifth of the time
        vars(node).update(vars(self), metadata=metadata)
        return node

    def with_children(self, children: Sequence[Expr]) -> Self:
        node = copy.copy(self)
        node._adopt(children)
        return node

    def pull(self, piece: Piece, max_rows: int) -> Iterator[Pulled | None]:
        """Yield each child with the indices that `piece` reads of it.

        What follows a None overwrites what precedes it.
        """
        raise NotImplementedError

    def signature(self) -> Any:
        """Return JSON data that identifies the node, given its class, children and shape."""
        return None


Pulled = tuple[Expr, Piece]


class Leaf(Expr):
    def __init__(self, source: Source, metadata: Metadata) -> None:
        self.source, self.metadata = source, metadata
        self.shape, self.dtype = source.shape, source.dtype


class Move(NamedTuple):
    """One step along an axis of an Affine is `step` along the child's `axis`."""

    axis: int
    step: int


STILL = Move(0, 0)


class Affine(Expr):
    """A strided view: transposes, slices, flips, splits, broadcasts and windows."""

    def __init__(
        self, child: Expr, shape: Shape, origin: Shape, moves: Sequence[Move], metadata: Metadata
    ) -> None:
        super().__init__([child], shape, metadata)
        self.origin, self.moves = origin, tuple(moves)

    def linear(self, point: Any) -> list[Any]:
        mapped = [point[0]] + [0] * len(self.origin)
        for value, (axis, step) in zip(point[1:], self.moves, strict=True):
            if step:
                mapped[axis + 1] = mapped[axis + 1] + value * step
        return mapped

    def pull(self, piece: Piece, max_rows: int) -> Iterator[Pulled]:
        yield self.children[0], piece.mapped(self.linear, (0, *self.origin))

    def signature(self) -> Any:
        return self.origin, self.moves


class AxisGroup(NamedTuple):
    """Pairs axes before and after a reshape that hold the same elements."""

    old: range
    new: range


def axis_groups(old: Shape, new: Shape) -> list[AxisGroup]:
    """Return the finest grouping, for a non-empty array. An unpaired axis of size 1 is a group."""
    groups = []
    i = j = 0
    while i < len(old) or j < len(new):
        old_one, new_one = old[i : i + 1] == (1,), new[j : j + 1] == (1,)
        if old_one != new_one:
            a, b = i + old_one, j + new_one
        else:
            a, b = i + 1, j + 1
            while (had := math.prod(old[i:a])) != (has := math.prod(new[j:b])):
                a, b = (a + 1, b) if had < has else (a, b + 1)
        groups.append(AxisGroup(range(i, a), range(j, b)))
        i, j = a, b
    return groups


class Reshape(Expr):
    def __init__(self, child: Expr, shape: Shape, metadata: Metadata) -> None:
        super().__init__([child], shape, metadata)
        groups = [group for group in axis_groups(child.shape, shape) if group.old]
        self.old_shapes = [child.shape[old.start : old.stop] for old, _ in groups]
        self._weights = [
            list(zip(new, c_strides(shape[new.start : new.stop]), strict=True)) for _, new in groups
        ]

    def flatten(self, point: Any) -> list[Any]:
        """Return one flat index for each group of axes."""
        flat = [sum([point[a + 1] * stride for a, stride in group]) for group in self._weights]
        return [point[0], *flat]

    def pull(self, piece: Piece, max_rows: int) -> Iterator[Pulled]:
        pieces: Iterator[Piece] = iter([piece.mapped(self.flatten).coalesced()])
        for group in reversed(range(len(self.old_shapes))):
            if len(self.old_shapes[group]) > 1:
                pieces = self._unravelled(pieces, group, max_rows)
        return zip(itertools.repeat(self.children[0]), pieces)

    def _unravelled(self, pieces: Iterator[Piece], group: int, max_rows: int) -> Iterator[Piece]:
        for piece in pieces:
            yield from unravel(piece, group + 1, self.old_shapes[group], max_rows)


class Concat(Expr):
    """Joins non-empty children along `axis`, which they lack if `stacked`."""

    def __init__(
        self, children: Sequence[Expr], axis: int, stacked: bool, metadata: Metadata
    ) -> None:
        lengths = [1 if stacked else child.shape[axis] for child in children]
        self.axis, self.stacked = axis, stacked
        self.edges = [0, *itertools.accumulate(lengths)]
        first = children[0].shape
        shape = (*first[:axis], self.edges[-1], *first[axis + (not stacked) :])
        super().__init__(children, shape, metadata)

    def spanned(self, low: int, high: int) -> range:
        """Return the children that hold positions `low` to `high`, both included."""
        return range(bisect.bisect(self.edges, low) - 1, bisect.bisect(self.edges, high))

    def pull_child(self, piece: Piece, number: int, max_rows: int) -> Iterator[Pulled]:
        coordinate = self.axis + 1
        start, stop = self.edges[number : number + 2]
        for part in clip(piece, coordinate, start, stop, max_rows):
            part = part.without(coordinate) if self.stacked else part.moved(coordinate, -start)
            yield self.children[number], part

    def pull(self, piece: Piece, max_rows: int) -> Iterator[Pulled]:
        numbers = self.spanned(*piece.min_max(self.axis + 1))
        if piece.shifts is None or len(numbers) <= 2:
            for number in numbers:
                yield from self.pull_child(piece, number, max_rows)
            return
        # Bisect, so that each row of the table is looked at log(children) times.
        middle = self.edges[numbers[len(numbers) // 2]]
        for start, stop in ((0, middle), (middle, self.edges[-1])):
            for half in clip(piece, self.axis + 1, start, stop, max_rows):
                yield from self.pull(half, max_rows)

    def signature(self) -> Any:
        return self.axis, self.stacked


class Take(Expr):
    """Entry `i` of the first axis is `child[tuple(indices[i])]`."""

    def __init__(self, child: Expr, indices: Indices, metadata: Metadata) -> None:
        super().__init__([child], (len(indices), *child.shape[indices.shape[1] :]), metadata)
        self.indices = indices

    def pull(self, piece: Piece, max_rows: int) -> Iterator[Pulled]:
        for index, loop in enumerate(piece.loops):
            if loop.step[1]:
                for part in piece.unrolled(index, max_rows):
                    yield from self.pull(part, max_rows)
                return
        zeros = [0] * self.indices.shape[1]
        pulled = piece._replace(shifts=None).mapped(lambda p: [p[0], *zeros, *p[2:]])
        if piece.shifts is None:
            entry = self.indices[piece.origin[1]].tolist()
            yield self.children[0], pulled.mapped(list, (0, *entry))
            return
        dst, entries, *rest = piece.shifts.T
        looked_up = self.indices[entries + piece.origin[1]].T
        shifts = table_of([dst, *looked_up, *rest], piece.rows)
        yield self.children[0], pulled._replace(shifts=shifts)

    def signature(self) -> Any:
        return signature_of(self.indices)


class Overlay(Expr):
    """Copies regions in order between flat arrays. The children are the regions' sources."""

    def __init__(
        self,
        children: Sequence[Expr],
        size: int,
        copies: Sequence[NormalRegion],
        metadata: Metadata,
    ) -> None:
        super().__init__(children, (size,), metadata)
        self.copies = [part for whole in copies for part in whole.nested()]
        self._starts = np.array([part.dst for part in self.copies], np.int64)
        self._stops = np.array([part.dst_stop for part in self.copies], np.int64)

    def pull(self, piece: Piece, max_rows: int) -> Iterator[Pulled | None]:
        piece = piece.coalesced()
        low, high = piece.min_max(1)
        written = range(0)  # holds all that was written since the last None
        for number in np.flatnonzero((self._starts <= high) & (self._stops > low)):
            part = self.copies[number]
            start, stop = part.dst, part.dst_stop
            if start < written.stop and written.start < stop:
                yield None
            elif written:
                start, stop = min(start, written.start), max(stop, written.stop)
            written = range(start, stop)
            weights = [axis.src_stride for axis in part.axes]

            def to_source(point: Any, weights: list[int] = weights) -> list[Any]:
                return [point[0], sum([i * w for i, w in zip(point[1:], weights, strict=False)])]

            for indexed in self._indices(piece.moved(1, -part.dst), part, 0, max_rows):
                yield self.children[part.origin], indexed.mapped(to_source, (0, part.src))

    def _indices(
        self, piece: Piece, part: NormalRegion, axis: int, max_rows: int
    ) -> Iterator[Piece]:
        """Invert the destination map: divide the last coordinate by each stride in turn."""
        reach = sum([(inner.size - 1) * inner.dst_stride for inner in part.axes[axis:]])
        for inside in clip(piece, axis + 1, 0, reach + 1, max_rows):
            if axis == len(part.axes):
                yield inside
                continue
            for divided in divide(inside, axis + 1, part.axes[axis].dst_stride, max_rows):
                yield from self._indices(divided, part, axis + 1, max_rows)

    def signature(self) -> Any:
        return self.copies

"""Define boxes (half-open N-d intervals) and the regular grids that cut arrays into them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def c_strides(shape: Sequence[int], item: int = 1) -> Shape:
    """Return row-major strides: in elements, or in bytes if `item` is the item size."""
    return tuple(itertools.accumulate(reversed(shape), operator.mul, initial=item))[-2::-1]


def contiguous_cell(shape: Sequence[int], items: int) -> Shape:
    """Return the largest shape of at most `items` elements that is contiguous in `shape`."""
    cell = []
    for extent in reversed(shape):
        cell.append(max(1, min(extent, items)))
        items //= cell[-1]
    return tuple(reversed(cell))


class Box(NamedTuple):
    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(map(operator.sub, self.stop, self.start))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def of(self, array: Any) -> Any:
        """Return this box of a NumPy or CuPy array as a view, at rank 0 too."""
        return array[(*self.slices, ...)]

    def intersect(self, other: Box) -> Box:
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def relative_to(self, origin: Shape) -> Box:
        return Box(
            tuple([a - o for a, o in zip(self.start, origin, strict=True)]),
            tuple([b - o for b, o in zip(self.stop, origin, strict=True)]),
        )


class Grid(NamedTuple):
    """Cuts an array of `shape` into cells of shape `cell`. The last on an axis may be shorter."""

    shape: Shape
    cell: Shape  # every extent is at least 1

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.cell))

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def box(self, position: Sequence[int]) -> Box:
        start = tuple([i * c for i, c in zip(position, self.cell, strict=True)])
        stop = [min(a + c, n) for a, c, n in zip(start, self.cell, self.shape, strict=True)]
        return Box(start, tuple(stop))

    def position(self, number: int) -> Shape:
        """Return the grid position of cell `number`, counting cells in row-major order."""
        position = []
        for count in reversed(self.counts):
            number, i = divmod(number, count)
            position.append(i)
        return tuple(reversed(position))

    def boxes(self) -> Iterator[Box]:
        """Yield the cells in row-major order, in constant memory."""
        return map(self.box, map(self.position, range(self.size)))

    def spans(self, box: Box) -> list[range]:
        """Return, for each axis, the cells that a non-empty `box` touches."""
        bounds = zip(box.start, box.stop, self.cell, strict=True)
        return [range(a // c, ceil_div(b, c)) for a, b, c in bounds]

    def touching(self, box: Box) -> Iterator[Shape]:
        """Yield the positions of the cells that a non-empty `box` touches, in row-major order."""
        return itertools.product(*self.spans(box))


def contiguous_boxes(shape: Shape, items: int) -> Iterator[Box]:
    """Yield consecutive contiguous boxes of a row-major array, of up to `items` elements."""
    return Grid(shape, contiguous_cell(shape, items)).boxes()

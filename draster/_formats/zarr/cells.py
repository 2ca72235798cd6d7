"""Walking the chunks of a box with little Python for each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from draster._regions.box import Box, Shape

_LISTED_CELLS = 64  # along one axis at a time, which bounds the memory that the lists take


class Cell(NamedTuple):
    """The part of a box that lies in one cell of a grid."""

    position: Shape
    start: Shape  # of the part, in the cell
    in_cell: tuple[slice, ...]
    in_box: tuple[Any, ...]  # an index that gives a view, at rank 0 too


def cells(box: Box, cell: Shape, origin: Shape | None = None) -> Iterator[Cell]:
    """`in_box` counts from `origin`, or else from the box's start."""
    if not cell:
        return iter([Cell((), (), (), (...,))])
    origin = box.start if origin is None else origin
    for axis, (start, stop, extent) in enumerate(zip(*box, cell, strict=True)):
        step = _LISTED_CELLS * extent
        if stop - start > step:
            return itertools.chain.from_iterable(
                cells(part, cell, origin) for part in _cut(box, axis, step)
            )
    axes = map(_parts, box.start, box.stop, cell, origin)
    return (Cell._make(zip(*parts, strict=True)) for parts in itertools.product(*axes))


def _cut(box: Box, axis: int, step: int) -> Iterator[Box]:
    start, stop = list(box.start), list(box.stop)
    for corner in range(start[axis] - start[axis] % step, stop[axis], step):
        start[axis], stop[axis] = max(corner, box.start[axis]), min(corner + step, box.stop[axis])
        yield Box(tuple(start), tuple(stop))


def _parts(start: int, stop: int, extent: int, origin: int) -> list[tuple[int, int, slice, slice]]:
    parts = []
    for corner in range(start - start % extent, stop, extent):
        a, b = max(corner, start), min(corner + extent, stop)
        in_cell, in_box = slice(a - corner, b - corner), slice(a - origin, b - origin)
        parts.append((corner // extent, int(a - corner), in_cell, in_box))
    return parts

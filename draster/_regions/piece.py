"""Define pieces: strided copies that are traced from an expression's result to its sources.

A piece visits the points `origin + sum(i[k] * loops[k].step)`. Coordinate 0 of a point is a byte
offset in the buffer being filled; the others index the array that the value comes from. Keeping
one coordinate an axis, where a Region has one flat offset, is what lets a piece be clipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._regions.box import Box

Point = tuple[int, ...]

# Handling one piece in Python costs about as much as this many rows of a `shifts` table.
ROWS_PER_PIECE = 400


class Loop(NamedTuple):
    size: int  # at least 2
    step: Point


class Piece(NamedTuple):
    origin: Point
    loops: tuple[Loop, ...]
    # A table of shape (rows, coordinates): the piece stands once at `origin + row` for each row.
    # It holds what strides cannot: index arrays, and reshapes that carry irregularly.
    shifts: np.ndarray | None = None

    @classmethod
    def covering(cls, box: Box, dst_strides: Sequence[int]) -> Piece:
        """Return the piece that copies `box` to a buffer of the same shape."""
        rank = len(box.start)
        loops = [
            Loop(size, (stride, *(0,) * axis, 1, *(0,) * (rank - axis - 1)))
            for axis, (size, stride) in enumerate(zip(box.shape, dst_strides, strict=True))
            if size > 1
        ]
        return cls((0, *box.start), tuple(loops))

    @property
    def rows(self) -> int:
        return 1 if self.shifts is None else len(self.shifts)

    @property
    def volume(self) -> int:
        return self.rows * math.prod([loop.size for loop in self.loops])

    def min_max_of_loops(self, coordinate: int) -> tuple[int, int]:
        """Return the lowest and highest value of one coordinate, ignoring `shifts`."""
        low = high = self.origin[coordinate]
        for size, step in self.loops:
            if step[coordinate] > 0:
                high += (size - 1) * step[coordinate]
            else:
                low += (size - 1) * step[coordinate]
        return low, high

    def min_max(self, coordinate: int) -> tuple[int, int]:
        """Return the lowest and highest value of one coordinate."""
        low, high = self.min_max_of_loops(coordinate)
        if self.shifts is None:
            return low, high
        column = self.shifts[:, coordinate]
        return low + int(column.min()), high + int(column.max())

    def narrowed(self, index: int, start: int, stop: int) -> Piece:
        """Keep only the iterations `start:stop` of loop `index`."""
        step = self.loops[index].step
        origin = tuple([o + start * s for o, s in zip(self.origin, step, strict=True)])
        kept = (Loop(stop - start, step),) if stop - start > 1 else ()
        return Piece(origin, self.loops[:index] + kept + self.loops[index + 1 :], self.shifts)

    def moved(self, coordinate: int, distance: int) -> Piece:
        origin = list(self.origin)
        origin[coordinate] += distance
        return Piece(tuple(origin), self.loops, self.shifts)

    def mapped(self, linear: Callable[[Any], list[Any]], offset: Sequence[int] = ()) -> Piece:
        """Apply the affine map `point -> linear(point) + offset` to every point.

        `linear` is given a sequence of coordinates, which are integers or table columns.
        """
        origin = linear(self.origin)
        for coordinate, distance in enumerate(offset):
            origin[coordinate] += distance
        loops = tuple([Loop(size, tuple(linear(step))) for size, step in self.loops])
        if self.shifts is None:
            return Piece(tuple(origin), loops)
        return Piece(tuple(origin), loops, table_of(linear(self.shifts.T), self.rows))

    def without(self, coordinate: int) -> Piece:
        return self.mapped(lambda point: [*point[:coordinate], *point[coordinate + 1 :]])

    def coalesced(self) -> Piece:
        """Merge each loop that continues another into it. The points stay the same."""
        loops: list[Loop] = []
        for loop in sorted(self.loops, key=lambda loop: abs(loop.step[0])):
            if loops and loop.step == tuple([loops[-1].size * s for s in loops[-1].step]):
                loops[-1] = Loop(loops[-1].size * loop.size, loops[-1].step)
            else:
                loops.append(loop)
        return Piece(self.origin, tuple(reversed(loops)), self.shifts)

    def unrolled(self, index: int, max_rows: int) -> Iterator[Piece]:
        """Move loop `index` into `shifts`, at most `max_rows` rows at a time."""
        size, step = self.loops[index]
        loops = self.loops[:index] + self.loops[index + 1 :]
        shifts = np.zeros((1, len(step)), np.int64) if self.shifts is None else self.shifts
        iterations = min(size, max_rows)
        rows = max_rows // iterations
        for row in range(0, len(shifts), rows):
            for start in range(0, size, iterations):
                along = np.arange(start, min(size, start + iterations))[:, None] * step
                table = shifts[row : row + rows, None] + along
                yield Piece(self.origin, loops, table.reshape(-1, len(step)))

    def regrouped(self, coordinate: int, keys: np.ndarray, max_rows: int) -> Iterator[Piece]:
        """Split a piece whose rows of `shifts` differ on one coordinate into simpler pieces.

        Either the rows are grouped by `keys`, so that each group can be treated as one piece,
        or the widest loop on that coordinate is unrolled, whichever is less work.
        """
        assert self.shifts is not None
        index = max(range(len(self.loops)), key=lambda i: abs(self.loops[i].step[coordinate]))
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order])) + 1
        if len(starts) * ROWS_PER_PIECE > self.rows * self.loops[index].size:
            yield from self.unrolled(index, max_rows)
        else:
            for rows in np.split(order, starts):
                yield self._replace(shifts=self.shifts[rows])


def table_of(columns: Sequence[Any], rows: int) -> np.ndarray:
    table = np.empty((len(columns), rows), np.int64)
    for out, column in zip(table, columns, strict=True):
        out[:] = column
    return table.T


def bounds(pieces: Iterable[Piece]) -> Box:
    """Return the smallest box that holds every source point of the pieces."""
    boxes = [[piece.min_max(c) for c in range(1, len(piece.origin))] for piece in pieces]
    axes = list(zip(*boxes, strict=True))
    return Box(
        tuple([min([low for low, _ in axis]) for axis in axes]),
        tuple([max([high for _, high in axis]) + 1 for axis in axes]),
    )

"""Restrict a piece to the points whose coordinate lies in an interval."""

from __future__ import annotations

from collections.abc import Iterator

from draster._regions.box import ceil_div
from draster._regions.piece import Piece


def clip(piece: Piece, coordinate: int, start: int, stop: int, max_rows: int) -> Iterator[Piece]:
    """Yield pieces that visit once each point with `start <= point[coordinate] < stop`.

    No table of shifts grows beyond `max_rows`.
    """
    low, high = piece.min_max_of_loops(coordinate)
    if piece.shifts is not None:
        column = piece.shifts[:, coordinate]
        first, last = int(column.min()), int(column.max())
        if first != last:
            yield from _clip_rows(piece, coordinate, start, stop, max_rows)
            return
        low, high = low + first, high + first
    if high < start or low >= stop:
        return
    if low >= start and high < stop:
        yield piece
        return

    # Iterations of one loop lie outside, inside or across an end of the interval. Those inside
    # stay one piece and each of those across is clipped alone, so pick the loop with fewest.
    choices = []
    for index, (size, step) in enumerate(piece.loops):
        if stride := step[coordinate]:
            span = (size - 1) * stride
            first_low, first_high = (low, high - span) if stride > 0 else (low - span, high)
            touching = _iterations(size, stride, start - first_high, stop - 1 - first_low)
            inside = _iterations(size, stride, start - first_low, stop - 1 - first_high)
            choices.append((len(touching) - len(inside), -abs(stride), index, touching, inside))
    _, _, index, touching, inside = min(choices)
    across = [touching]
    if inside:
        yield piece.narrowed(index, inside.start, inside.stop)
        across = [range(touching.start, inside.start), range(inside.stop, touching.stop)]
    for iterations in across:
        for i in iterations:
            yield from clip(piece.narrowed(index, i, i + 1), coordinate, start, stop, max_rows)


def _iterations(size: int, stride: int, low: int, high: int) -> range:
    """Return the range of `i` below `size` with `low <= i * stride <= high`."""
    if stride < 0:
        stride, low, high = -stride, -high, -low
    return range(max(0, ceil_div(low, stride)), min(size, high // stride + 1))


def _clip_rows(
    piece: Piece, coordinate: int, start: int, stop: int, max_rows: int
) -> Iterator[Piece]:
    assert piece.shifts is not None
    low, high = piece.min_max_of_loops(coordinate)
    column = piece.shifts[:, coordinate]
    inside = (column >= start - low) & (column < stop - high)
    if inside.all():
        yield piece
        return
    if inside.any():
        yield piece._replace(shifts=piece.shifts[inside])
    across = (column >= start - high) & (column < stop - low) & ~inside
    if across.any():
        rest = piece._replace(shifts=piece.shifts[across])
        for simpler in rest.regrouped(coordinate, column[across], max_rows):
            yield from clip(simpler, coordinate, start, stop, max_rows)

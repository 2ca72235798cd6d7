"""Split one coordinate of a piece into quotient and remainder: the core of a reshape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from draster._regions.clip import clip
from draster._regions.piece import ROWS_PER_PIECE, Loop, Piece, Point, table_of


def divide(piece: Piece, coordinate: int, divisor: int, max_rows: int) -> Iterator[Piece]:
    """Yield the points of `piece`, with `v = point[coordinate]` replaced by `divmod(v, divisor)`.

    A piece stays one piece as long as no remainder carries. For instance `5 + i` for `i < 20`,
    by 6, becomes three: (0, 5), then (1 + j, k) for `j < 3, k < 6`, then (4, 0).
    """
    if piece.shifts is not None:
        yield from _divide_rows(piece, coordinate, divisor, max_rows)
        return
    split = split_coordinate(piece, coordinate, divisor)
    remainder = coordinate + 1
    low, high = split.min_max_of_loops(remainder)
    if low >= 0 and high < divisor:
        yield split
        return

    moving = [(i, step[remainder]) for i, (_, step) in enumerate(split.loops) if step[remainder]]
    moving.sort(key=lambda entry: -abs(entry[1]))
    for index, residue in moving:
        if parts := _factored(piece, index, residue, split.origin[remainder], divisor):
            for part in parts:
                yield from divide(part, coordinate, divisor, max_rows)
            return

    carries = range(low // divisor, high // divisor + 1)
    expected = len(carries) * (2 * len(moving) - 1)
    if expected > 16 and expected * ROWS_PER_PIECE > piece.volume:
        for rows in piece.unrolled(moving[0][0], max_rows):
            yield from _divide_rows(rows, coordinate, divisor, max_rows)
        return
    for carry in carries:
        base = carry * divisor
        for part in clip(split, remainder, base, base + divisor, max_rows):
            yield part.moved(coordinate, carry).moved(remainder, -base)


def unravel(piece: Piece, coordinate: int, shape: Sequence[int], max_rows: int) -> Iterator[Piece]:
    """Replace a flat row-major index by one coordinate for each axis of `shape`."""
    if len(shape) == 1:
        yield piece
        return
    for part in divide(piece, coordinate, shape[-1], max_rows):
        yield from unravel(part, coordinate, shape[:-1], max_rows)


def split_coordinate(piece: Piece, coordinate: int, divisor: int) -> Piece:
    """Split into quotient and remainder without carrying: the remainder may leave its range."""

    def split(point: Point, remainder: int) -> Point:
        quotient = (point[coordinate] - remainder) // divisor
        return (*point[:coordinate], quotient, remainder, *point[coordinate + 1 :])

    start = piece.origin[coordinate] % divisor
    loops = []
    for size, step in piece.loops:
        residue = step[coordinate] % divisor
        # Of the two residues, take the one that does not carry, or else the one nearest zero.
        if start + (size - 1) * residue >= divisor and (
            2 * residue > divisor or start + (size - 1) * (residue - divisor) >= 0
        ):
            residue -= divisor
        loops.append(Loop(size, split(step, residue)))
    return Piece(split(piece.origin, start), tuple(loops))


def _factored(piece: Piece, index: int, residue: int, start: int, divisor: int) -> list[Piece]:
    """Cut a loop over which the remainder repeats into whole periods, a head and a tail."""
    size, step = piece.loops[index]
    period = divisor // math.gcd(divisor, residue)
    if size <= period:
        return []
    head = 0
    if divisor % residue == 0:  # then periods that begin at a carry hold none
        head = (-(start // residue) if residue > 0 else start // -residue + 1) % period
    periods = (size - head) // period
    end = head + periods * period
    parts = [piece.narrowed(index, a, b) for a, b in ((0, head), (end, size)) if a < b]
    if periods:
        body = piece.narrowed(index, head, head + period)
        outer = (Loop(periods, tuple([period * s for s in step])),) if periods > 1 else ()
        parts.append(body._replace(loops=outer + body.loops))
    return parts


def _divide_rows(piece: Piece, coordinate: int, divisor: int, max_rows: int) -> Iterator[Piece]:
    assert piece.shifts is not None
    values = piece.shifts[:, coordinate] + piece.origin[coordinate]
    quotients, remainders = divmod(values, divisor)
    columns = [*piece.shifts.T]
    first = int(remainders[0])
    template = Piece(piece.origin, piece.loops).moved(coordinate, first - piece.origin[coordinate])
    columns[coordinate : coordinate + 1] = [quotients, remainders - first]
    shifts = table_of(columns, piece.rows)

    if (remainders == first).all():  # every row carries alike
        for part in divide(template, coordinate, divisor, max_rows):
            if part.shifts is None:
                yield part._replace(shifts=shifts)
                continue
            rows = max(1, max_rows // part.rows)
            for row in range(0, len(shifts), rows):
                crossed = shifts[row : row + rows, None] + part.shifts
                yield part._replace(shifts=crossed.reshape(-1, shifts.shape[1]))
        return

    split = split_coordinate(template, coordinate, divisor)
    low, high = split.min_max_of_loops(coordinate + 1)
    fits = (remainders >= first - low) & (remainders < divisor + first - high)
    if fits.all():
        yield split._replace(shifts=shifts)
        return
    if fits.any():
        yield split._replace(shifts=shifts[fits])
    rest = piece._replace(shifts=piece.shifts[~fits])
    for simpler in rest.regrouped(coordinate, remainders[~fits], max_rows):
        yield from _divide_rows(simpler, coordinate, divisor, max_rows)

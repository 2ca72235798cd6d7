"""Say where the rows of a slab go in a gather's result, in the order that buckets keep them."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from draster._kernels import Int64s

Moves = Iterator[tuple[Int64s, Int64s]]  # positions in the result, each with its row of a slab

KEY_BYTES = 8  # for each row that is sorted
TEMPORARY_BYTES = 64  # of positions and addresses, for each row on its way


class Picks(Protocol):
    """Says which rows of the source go where in the result."""

    rows: int  # of the source
    extent: int  # of the axis that the rows are drawn from

    def moves(self, start: int, stop: int, work_bytes: int) -> Moves:
        """Yield where the rows `start:stop` go, by rising position. Rows count from `start`."""

    def most(self, rows: int) -> int:
        """Return the most positions that so many rows can fill."""

    def overhead_bytes(self, rows: int, work_bytes: int) -> int: ...


def batch_rows(work_bytes: int) -> int:
    return work_bytes // TEMPORARY_BYTES


def most_sorted_rows(length: int) -> int:
    """Return the most rows that `in_order` can take for a result of this length."""
    return 2 ** (63 - length.bit_length())


def in_order(moves: Moves, rows: int, work_bytes: int) -> Moves:
    """Sort by position the moves of `rows` rows, each of which moves once at most."""
    # Mapped directly, so that the pages go back before the next pass needs them.
    keys = np.frombuffer(mmap.mmap(-1, KEY_BYTES * rows, mmap.MAP_PRIVATE), np.int64)
    bits, used = (rows - 1).bit_length(), 0
    for positions, numbers in moves:
        np.bitwise_or(positions << bits, numbers, out=keys[used : used + len(numbers)])
        used += len(numbers)
    keys = keys[:used]
    keys.sort()
    for start in range(0, used, batch := batch_rows(work_bytes)):
        some = keys[start : start + batch]
        yield some >> bits, some & ((1 << bits) - 1)

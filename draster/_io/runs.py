"""Find the runs of adjacent bytes that hold a box in its file, and read or write them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from draster._regions.box import Box, Shape

# Python's own loop serves for few or long runs. Otherwise threads would fight over the GIL.
FEW_RUNS = 8
_LONG_RUN_BYTES = 2**19


class Runs(NamedTuple):
    """Equal runs of bytes at `offset + index @ strides`, for each index below `counts`."""

    offset: int
    run_bytes: int
    counts: Shape
    strides: Shape

    @property
    def number(self) -> int:
        return math.prod(self.counts)

    @property
    def total_bytes(self) -> int:
        return self.run_bytes * math.prod(self.counts)

    def offsets(self) -> Iterator[int]:
        for number in range(self.number):
            offset = self.offset
            for count, stride in zip(self.counts[::-1], self.strides[::-1], strict=True):
                number, index = divmod(number, count)
                offset += index * stride
            yield offset

    def rows(self) -> tuple[Runs, int, int]:
        """Return the first run of each evenly spaced row of runs, and a row's count and stride."""
        count, stride, axis = 1, 0, len(self.counts)
        for extent, step in zip(self.counts[::-1], self.strides[::-1], strict=True):
            if count == 1:
                stride = step
            elif extent > 1 and step != count * stride:
                break
            count, axis = count * extent, axis - 1
        firsts = Runs(self.offset, self.run_bytes, self.counts[:axis], self.strides[:axis])
        return firsts, count, stride


def find_runs(extents: Shape, strides: Shape, itemsize: int, offset: int, gap_bytes: int) -> Runs:
    """Return the runs that hold a box of `extents`, joined across gaps of up to `gap_bytes`.

    A (2, 3) box of bytes in rows of 10 is 2 runs of 3, or with gaps of 7 allowed, 1 run of 13.
    """
    run_bytes = itemsize
    for axis in reversed(range(len(extents))):
        if extents[axis] > 1 and strides[axis] - run_bytes > gap_bytes:
            return Runs(offset, run_bytes, extents[: axis + 1], strides[: axis + 1])
        run_bytes += (extents[axis] - 1) * strides[axis]
    return Runs(offset, run_bytes, (), ())


def byte_offset(box: Box, strides: Shape) -> int:
    return sum(map(int.__mul__, strides, map(int, box.start)))


def transfer(fd: int, runs: Runs, packed: np.ndarray, *, write: bool) -> bool:
    """Move `runs` between a file and the bytes `packed`. Return False if the file ends too soon."""
    number, size = runs.number, runs.run_bytes
    if packed.nbytes < number * size:
        raise ValueError(f"{number} runs of {size} bytes do not fit in {packed.nbytes} bytes")
    if not runs.counts:
        return _transfer_run(fd, runs.offset, packed.data[:size], write)
    rows, count, stride = runs.rows()
    for row, offset in enumerate(rows.offsets()):
        memory, done = packed[row * count * size :], 0
        if count > FEW_RUNS and size < _LONG_RUN_BYTES:
            from draster._io import syscalls

            done = syscalls.transfer(write, fd, memory.ctypes.data, offset, size, count, stride)
        # This also takes over where the native loop stopped, and so reports its error.
        for i in range(done, count):
            if not _transfer_run(fd, offset + i * stride, memory.data[i * size :][:size], write):
                return False
    return True


def _transfer_run(fd: int, offset: int, rest: memoryview, write: bool) -> bool:
    while rest:
        moved = os.pwrite(fd, rest, offset) if write else os.preadv(fd, [rest], offset)
        if not moved:
            return False
        rest, offset = rest[moved:], offset + moved
    return True

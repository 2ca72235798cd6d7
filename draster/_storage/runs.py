"""Where a box of a row-major array lies in its file, and moving those bytes in or out."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from draster._regions.box import Box, Shape

# Python's own loop serves for few or long runs. Otherwise threads would fight over the GIL.
_FEW_RUNS = 8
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
        steps = [range(0, n * s, s) for n, s in zip(self.counts, self.strides, strict=True)]
        return (self.offset + sum(index) for index in itertools.product(*steps))


def find_runs(extents: Shape, strides: Shape, itemsize: int, offset: int, gap_bytes: int) -> Runs:
    """The runs that hold a box of `extents`, joined across gaps of up to `gap_bytes`.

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


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-contiguous array of any dtype."""
    return array.reshape(-1).view(np.uint8)


def transfer(fd: int, runs: Runs, packed: np.ndarray, *, write: bool) -> bool:
    """Move `runs` between a file and the bytes `packed`. False if the file ends too soon."""
    number, size = runs.number, runs.run_bytes
    if packed.nbytes < number * size:
        raise ValueError(f"{number} runs of {size} bytes do not fit in {packed.nbytes} bytes")
    done = 0
    if number > _FEW_RUNS and size < _LONG_RUN_BYTES:
        from draster._storage.native import transfer_runs

        loops = np.array([runs.counts, runs.strides], np.int64)
        done = transfer_runs(fd, packed.ctypes.data, runs.offset, size, loops, write)
        if done == number:
            return True
    # This also takes over where the native loop stopped, and so reports its error.
    memory = packed.data
    for offset in itertools.islice(runs.offsets(), done, None):
        rest = memory[done * size : (done + 1) * size]
        while rest:
            moved = os.pwrite(fd, rest, offset) if write else os.preadv(fd, [rest], offset)
            if not moved:
                return False
            rest, offset = rest[moved:], offset + moved
        done += 1
    return True

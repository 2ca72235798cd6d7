"""Share a kernel's work between threads."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels.cores import borrowed_pool, usable_cores
from draster._kernels.cpu.layout import ARGUMENTS, ARRAY_DATA, CALL_WORDS, LINE_BYTES
from draster._kernels.cpu.native import library

THREAD_BYTES = 2**22  # the least work that pays for starting a thread
_POOL_BYTES = 2**19  # and for waking a pool
_BATCHES_A_THREAD = 6  # so that a thread that is slow or late holds the others up little
PLAIN_BATCHES = 24  # likewise, for a kernel that has no buffers to fill when a batch starts

_CALL_FORMATS = [f"{n}q{8 * (CALL_WORDS - n)}x" for n in range(ARGUMENTS, CALL_WORDS)]
_word_at = ctypes.c_int64.from_address


def address(array: np.ndarray) -> int:
    """Return the address of the first item, several times faster than `array.ctypes.data`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array, not {type(array).__name__}")
    return _word_at(id(array) + 8 * ARRAY_DATA).value


def thread_count(nbytes: int, threads: int | None) -> int:
    if threads != 1 and (pool := borrowed_pool.get()):
        if pool.parallel and nbytes >= _POOL_BYTES:
            return pool.threads
        threads = pool.threads
    if nbytes < 2 * THREAD_BYTES:
        return 1
    return max(1, min(nbytes // THREAD_BYTES, threads or usable_cores()))


def nest_of(shape: Sequence[int], *strides: Sequence[int]) -> np.ndarray:
    """List merged axes for `nests.rows_of`, ordered by the destination's (second) strides."""
    axes: list[list[int]] = []
    for size, *steps in sorted(zip(shape, *strides, strict=True), key=lambda axis: abs(axis[2])):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *steps])
    axes = axes or [[1, 0, 0, 0]]
    return np.array([len(axes), *itertools.chain(*axes)], np.int64)


def run_parallel(
    kernel: Any, count: int, arguments: Sequence[int], threads: int, scratch_bytes: int = 0
) -> int:
    """Run `kernel` on `count` pieces of work. On one thread, return its result."""
    start = room = 0
    pool = borrowed_pool.get() if threads > 1 else None
    if pool and pool.parallel:
        threads = pool.threads  # OpenMP would end those that a call leaves out
    if scratch_bytes:  # aligned for each thread, with a line of slack before it
        room = scratch_bytes + 2 * LINE_BYTES
        scratch = np.empty(room * threads, np.uint8)
        start = (address(scratch) + 2 * LINE_BYTES) & -LINE_BYTES
    call = struct.pack(_CALL_FORMATS[len(arguments)], 0, count, start, room, *arguments)
    if threads == 1 or count == 1:
        return kernel(call)
    batches = min(count, threads * (_BATCHES_A_THREAD if scratch_bytes else PLAIN_BATCHES))
    if pool and pool.parallel:
        return library().launch(kernel, call, batches, threads, pool.parallel, pool.own_number)
    return library().launch(kernel, call, batches, min(count, threads), 0, 0)

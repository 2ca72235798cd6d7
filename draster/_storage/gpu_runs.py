"""Move runs of files to the GPU and back, through little pinned memory. Importing needs a GPU."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from draster._io import syscalls
from draster._kernels.cuda import cupy, run_table
from draster._kernels.cuda.memory import DeviceBuffer, PinnedBuffer
from draster._limits import STAGING_BYTES
from draster._regions.box import Box, c_strides, contiguous_boxes

_HALF_BYTES = STAGING_BYTES // 2

Run = tuple[str, int, int, int]  # a path, where it starts, its size, and its offset on the GPU


class Uploader:
    """Reads into one half of a pinned buffer while the other is uploaded, on the current stream.

    The loop holds no GIL, which many readers would otherwise spend their time waiting for.
    """

    def __init__(self, pinned: PinnedBuffer) -> None:
        self.pinned = pinned
        self._events = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]

    def upload(self, runs: Sequence[Run], address: int, nbytes: int) -> bool:
        """Queue `nbytes` for `address`, with the runs at their rising offsets among them.

        Returns False if any step failed. The source's own `read` then says why.
        """
        self.pinned.reserve(STAGING_BYTES)
        host, stream = self.pinned.address, cupy.cuda.get_current_stream().ptr
        paths = {path for path, *_ in runs}
        names = {path: ctypes.create_string_buffer(os.fsencode(path)) for path in paths}
        reads: list[int] = []  # flat, which is several times as quick to turn into a table
        counts = [0] * -(-nbytes // _HALF_BYTES)
        for path, start, size, offset in runs:
            name, at, stop = ctypes.addressof(names[path]), offset, offset + size
            while at < stop:
                end = min(stop, at - at % _HALF_BYTES + _HALF_BYTES)
                reads += name, start + at - offset, end - at, host + at % STAGING_BYTES
                counts[at // _HALF_BYTES] += 1
                at = end
        table, steps = array.array("q", reads), []
        rows, (wait, copy, mark) = table.buffer_info()[0], _driver_functions()
        events = itertools.cycle([event.ptr for event in self._events])
        cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())  # gives this thread its context
        try:
            read, _, _, flags, errno = syscalls.reading_step(0, 0)
            for at, count, event in zip(itertools.count(0, _HALF_BYTES), counts, events):
                half, size = host + at % STAGING_BYTES, min(_HALF_BYTES, nbytes - at)
                steps += [wait, event, 0, 0, 0]
                steps += [read, rows, count, flags, errno]
                steps += [copy, address + at, half, size, stream]
                steps += [mark, event, stream, 0, 0]
                rows += count * 4 * table.itemsize
            results = syscalls.call_steps(steps).astype(np.int32).tolist()
        except OSError:
            return False
        self.pinned.mark_busy()
        del results[1::4]
        return not any(results) and table[2::4].tolist() == reads[2::4]


@functools.cache
def _driver_functions() -> list[Any]:
    driver = ctypes.CDLL("libcuda.so.1")
    found = driver.cuEventSynchronize, driver.cuMemcpyHtoDAsync_v2, driver.cuEventRecord
    return [ctypes.cast(function, ctypes.c_void_p).value for function in found]


def packed(
    values: Any, parts: Iterable[Box], pinned: PinnedBuffer, twin: DeviceBuffer
) -> Iterator[memoryview]:
    """Yield the bytes of one part of a GPU array after another. Each is valid until the next."""
    table: list[list[int]] = []
    itemsize, used = values.itemsize, 0
    pointer = twin.reserve(STAGING_BYTES)

    def download() -> memoryview:
        host = pinned.reserve(STAGING_BYTES)
        run_table(np.array(table, np.int64), itemsize)
        pinned.download(pointer, used)
        return host.data[:used]

    for part in parts:
        view = part.of(values)
        for box in contiguous_boxes(part.shape, STAGING_BYTES // itemsize):
            if used + box.size * itemsize > STAGING_BYTES:
                yield download()
                table, used = [], 0
            src = view.data.ptr + sum(map(int.__mul__, box.start, view.strides))
            strides = *view.strides, *c_strides(box.shape, itemsize)
            table.append([src, pointer.ptr + used, *box.shape, *strides])
            used += box.size * itemsize
    yield download()

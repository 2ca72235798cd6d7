"""Allocate GPU memory, and the pinned host memory through which data reaches it."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels.cuda.driver import cupy
from draster._regions.box import Shape


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    nbytes = math.prod(shape) * dtype.itemsize
    try:  # given its memory, CuPy takes any dtype, float8 too
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(nbytes))
    except MemoryError as error:
        raise MemoryError(
            f"the GPU has no room for an array of {nbytes:,} bytes. To "
            'stream it instead, use draster.store(x, path, device="cuda", device_memory=...)'
        ) from error


class Transfer:
    """Holds a pinned host buffer and an equal GPU buffer, for reuse on the current stream.

    CuPy's pool of pinned memory is quick, but rounds up to a power of two and keeps what it
    gets. A transfer that counts towards a budget is not `pooled`.
    """

    def __init__(self, *, pooled: bool) -> None:
        self._pooled = pooled
        self._idle = cupy.cuda.Event(block=True, disable_timing=True)
        self._host: Any = None
        self._device: Any = None
        self.capacity_bytes = 0

    def __del__(self) -> None:
        if self.capacity_bytes:
            self.wait()
            self._unpin()

    def _unpin(self) -> None:
        if self.capacity_bytes and not self._pooled:
            cupy.cuda.runtime.hostUnregister(self._host.ctypes.data)

    def resize(self, nbytes: int) -> None:
        self.wait()
        self._unpin()
        self._host = self._device = None  # first, so that the old and the new never count together
        self.capacity_bytes = 0
        if not self._pooled:
            release_cached_memory()
        if not nbytes:
            return
        try:
            self._device = cupy.cuda.alloc(nbytes)
        except MemoryError as error:
            raise MemoryError(
                f"the GPU ran out of memory for a buffer of {nbytes:,} bytes: lower device_memory "
                "(--device-memory), or free some of what else is on it"
            ) from error
        if self._pooled:
            self._host = np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
        else:
            self._host = _pinned_pages(nbytes)
        self.capacity_bytes = nbytes

    def on_host(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
        """Wait for the work queued before the last `release`, and return the host buffer."""
        self.wait()
        return np.ndarray(shape, dtype, self._host)

    def on_device(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return cupy.ndarray(shape, dtype, self._device)

    def upload(self, nbytes: int) -> None:
        self._device.copy_from_host_async(self._host.ctypes.data, nbytes)

    def download(self, nbytes: int) -> None:
        self._device.copy_to_host_async(self._host.ctypes.data, nbytes)

    def release(self) -> None:
        """Mark the end of the queued work that uses either side."""
        self._idle.record(cupy.cuda.get_current_stream())

    def wait(self) -> None:
        self._idle.synchronize()


def _pinned_pages(nbytes: int) -> np.ndarray:
    """Allocate and pin huge pages, which is three times as fast as CUDA's own allocator."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    array[:: mmap.PAGESIZE] = 0  # here, and not under the driver's lock
    cupy.cuda.runtime.hostRegister(array.ctypes.data, nbytes, 0)
    return array


def release_cached_memory() -> None:
    """Free what CuPy's pool caches for the current stream, which no other stream can use."""
    cupy.get_default_memory_pool().free_all_blocks(stream=cupy.cuda.get_current_stream())


def spare_bytes() -> int:
    """Return how many more bytes this process could allocate on the current GPU."""
    pool = cupy.get_default_memory_pool()
    spare = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return min(spare, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else spare

"""Allocate GPU memory, and the pinned host memory through which data reaches it."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from draster._kernels.cuda.driver import cupy
from draster._limits import STAGING_BYTES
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


def uploaded(array: np.ndarray) -> Any:
    """Do as `cupy.asarray` does, for any dtype."""
    return cupy.ndarray(array.shape, array.dtype, cupy.asarray(array.ravel().view(np.uint8)).data)


class DeviceBuffer:
    """GPU memory that is used again and again, on the current stream.

    CuPy's pool keeps what it gets, so a buffer that counts towards a budget is not `pooled`.
    """

    def __init__(self, least_bytes: int = 0, *, pooled: bool) -> None:
        self._least_bytes, self._pooled = least_bytes, pooled
        self._memory: Any = None
        self.nbytes = 0

    def reserve(self, nbytes: int) -> Any:
        """Return a pointer to `nbytes` or more. Growing loses the contents."""
        if self._memory is None or self.nbytes < nbytes:
            self.free()  # first, so that the old and the new never count together
            nbytes = max(nbytes, self._least_bytes)
            try:
                self._memory, self.nbytes = cupy.cuda.alloc(nbytes), nbytes
            except MemoryError as error:
                raise MemoryError(
                    f"the GPU ran out of memory for a buffer of {nbytes:,} bytes: lower "
                    "device_memory (--device-memory), or free some of what else is on it"
                ) from error
        return self._memory

    def array(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return cupy.ndarray(shape, dtype, self.reserve(math.prod(shape) * dtype.itemsize))

    def free(self) -> None:
        held, self._memory, self.nbytes = self.nbytes, None, 0
        if held and not self._pooled:
            release_cached_memory()


class PinnedBuffer:
    """Pinned host memory that is used again and again, for copies on the current stream.

    CuPy's pool of pinned memory is quick, but rounds up to a power of two and keeps what it
    gets. A buffer that counts towards a budget is not `pooled`, unless it has `STAGING_BYTES`:
    pinning those anew would take half of a short job's time.
    """

    def __init__(self, *, pooled: bool) -> None:
        self._pooled, self._registered = pooled, False
        self._idle = cupy.cuda.Event(block=True, disable_timing=True)
        self._host: Any = None
        self.address = self.nbytes = 0

    def __del__(self) -> None:
        self.free()

    def reserve(self, nbytes: int) -> np.ndarray:
        """Wait for the last copy, and return `nbytes` or more. Growing loses the contents."""
        if self._host is not None and nbytes <= self.nbytes:
            self._idle.synchronize()
            return self._host
        self.free()  # first, so that the old and the new never count together
        nbytes = max(nbytes, 1)
        self._registered = not (self._pooled or nbytes == STAGING_BYTES)
        if self._registered:
            self._host = _pinned_pages(nbytes)
        else:
            self._host = np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
        self.address, self.nbytes = self._host.ctypes.data, nbytes
        return self._host

    def array(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
        return np.ndarray(shape, dtype, self.reserve(math.prod(shape) * dtype.itemsize))

    def upload(self, pointer: Any, nbytes: int) -> None:
        pointer.copy_from_host_async(self.address, nbytes)
        self.mark_busy()

    def mark_busy(self) -> None:
        """Make the next `reserve` wait for the copies that are queued."""
        self._idle.record()

    def download(self, pointer: Any, nbytes: int) -> None:
        """Fill the start of the buffer, and wait for that."""
        pointer.copy_to_host_async(self.address, nbytes)
        self._idle.record()
        self._idle.synchronize()

    def free(self) -> None:
        if self.nbytes:
            self._idle.synchronize()
            if self._registered:
                cupy.cuda.runtime.hostUnregister(self.address)
        self._host, self.nbytes = None, 0


class SharedScratch:
    """GPU memory that tasks take turns with: nvCOMP wants over 1 GiB to encode any zstd."""

    def __init__(self, limit_bytes: int, *, pooled: bool) -> None:
        self.limit_bytes, self._pooled = limit_bytes, pooled
        self._gpu = cupy.cuda.Device()
        # CuPy's pool keeps memory by stream, and gives it back by stream.
        current = cupy.cuda.get_current_stream()
        self._stream = current if pooled else cupy.cuda.Stream(non_blocking=True)
        self._changed = threading.Condition()
        self._idle: list[DeviceBuffer] = []
        self._held_bytes = 0

    def __del__(self) -> None:
        if getattr(self, "_idle", None):
            with self._gpu, self._stream:
                for buffer in self._idle:
                    buffer.free()

    @contextlib.contextmanager
    def take(self, nbytes: int) -> Iterator[tuple[int, int]]:
        """Wait for up to `limit_bytes`, and yield an address and the size.

        The work that uses the memory must have ended before the context does.
        """
        with self._changed, self._stream:
            while not (fitting := [each for each in self._idle if each.nbytes >= nbytes]):
                if not self._held_bytes or self._held_bytes + nbytes <= self.limit_bytes:
                    (buffer := DeviceBuffer(pooled=self._pooled)).reserve(nbytes)
                    self._idle.append(buffer)
                    self._held_bytes += nbytes
                elif self._idle:
                    self._held_bytes -= self._idle[-1].nbytes
                    self._idle.pop().free()
                else:
                    self._changed.wait()
            self._idle.remove(buffer := min(fitting, key=lambda each: each.nbytes))
        try:
            yield buffer.reserve(nbytes).ptr, nbytes
        finally:
            with self._changed:
                self._idle.append(buffer)
                self._changed.notify_all()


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

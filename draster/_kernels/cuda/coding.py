"""Decode and encode batches of chunks that lie on the GPU, on the current stream."""

from __future__ import annotations

import bisect
import collections
import functools
from typing import Any

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda import nvcomp
from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.launching import kernel_of
from draster._kernels.cuda.memory import DeviceBuffer, PinnedBuffer, SharedScratch
from draster._kernels.cuda_plans.loops import Variant
from draster._regions.box import ceil_div

ALIGNMENT = 16  # of the chunks, and of the frames that are made
SLACK_BYTES = 8  # that the checks may read after a frame
HEADER_BYTES = {"lz4": 4}  # numcodecs puts the chunk's size before what nvCOMP makes and reads

_CHECKS = {"zstd": (4, 2, 16), "lz4": (1, 1, 1)}  # so many frames take these blocks and threads
_THREADS = 256


class Coder:
    """Holds the buffers that coding takes. nvCOMP's own comes from `scratch`."""

    def __init__(self, scratch: SharedScratch, batch_bytes: int, *, pooled: bool) -> None:
        self._scratch = scratch
        # Freeing memory waits for every stream, so a task's buffers start out at their full size.
        least_bytes = 0 if pooled else batch_bytes + batch_bytes // 8
        self.buffers: dict[str, DeviceBuffer] = collections.defaultdict(
            lambda: DeviceBuffer(least_bytes, pooled=pooled)
        )
        self._table = PinnedBuffer(pooled=True)  # a few words for each chunk
        self.buffers["table"] = DeviceBuffer(min(batch_bytes // 64, 2**19), pooled=pooled)
        self._shape = (0, 0)

    def fitting(self, name: str, count: int, chunk_bytes: int, *, encoding: bool) -> int:
        """Return how many of `count` chunks can be coded at once."""
        needed = functools.partial(_needed, name, chunk_bytes=chunk_bytes, encoding=encoding)
        if count and needed(count) > self._scratch.limit_bytes:
            return bisect.bisect(range(1, count), self._scratch.limit_bytes, key=needed)
        return count

    def check(self, name: str, frames: Int64s, lengths: Int64s, chunk_bytes: int) -> np.ndarray:
        """Return which frames are valid to the last bit."""
        (together, blocks, threads), count = _CHECKS[name], len(frames)
        *columns, refused = self._upload(frames, lengths, 0)
        arguments = *columns, np.int32(count), np.int32(chunk_bytes), refused
        _kernel(f"check_{name}")((blocks * ceil_div(count, together),), (threads,), arguments)
        return self._download()[2].view(np.uint32)[:count] == 0

    def decode(
        self, name: str, frames: Int64s, lengths: Int64s, chunks: Int64s, chunk_bytes: int
    ) -> np.ndarray:
        """Decode frames to the addresses `chunks`, and return for which of them that was done.

        nvCOMP trusts its input, so it is given only the frames that pass a full check.
        """
        done = self.check(name, frames, lengths, chunk_bytes)
        if count := int(done.sum()):
            header = HEADER_BYTES.get(name, 0)
            frames, lengths = frames[done] + header, lengths[done] - header
            columns = self._upload(frames, lengths, chunks[done], chunk_bytes, 0, -1)
            with self._scratch.take(_needed(name, count, chunk_bytes, False)) as scratch:
                nvcomp.decode(name, count, scratch, columns)
                *_, made, statuses = self._download()
            done[done] = (made == chunk_bytes) & (statuses.view(np.int32)[:count] == 0)
        return done

    def encode(
        self, name: str, chunks: Int64s, chunk_bytes: int, frames: Int64s, left_out: int | None
    ) -> Int64s:
        """Encode chunks to the addresses `frames`, and return their lengths.

        A chunk that equals the one at the address `left_out` has the length 0.
        """
        count = len(chunks)
        *columns, differs = self._upload(chunks, chunk_bytes, frames, 0, -1, -1)
        if left_out is not None:
            arguments = columns[0], left_out, np.int32(chunk_bytes), differs
            _kernel("differs")((count,), (_THREADS,), arguments)
        with self._scratch.take(_needed(name, count, chunk_bytes, True)) as scratch:
            nvcomp.encode(name, count, chunk_bytes, scratch, columns)
            *_, lengths, statuses, kept = self._download()
        if (status := statuses.view(np.int32)[:count]).any() or not lengths.all():
            raise RuntimeError(f"nvCOMP could not encode a chunk as {name}: status {status.max()}")
        return lengths * (kept.view(np.uint32)[:count] != 0)

    def pack(self, frames: Int64s, lengths: Int64s, destinations: Int64s) -> None:
        columns = self._upload(frames, lengths, destinations)
        _kernel("pack")((len(frames),), (_THREADS,), tuple(columns))

    def _upload(self, *columns: Int64s | int) -> list[int]:
        """Put columns of words on the GPU, in place of the last ones. Return their addresses."""
        self._shape = len(columns), np.size(columns[0])
        table = self._table.array(self._shape, np.dtype(np.int64))
        for row, column in zip(table, columns, strict=True):
            row[:] = column
        pointer = self.buffers["table"].reserve(table.nbytes)
        self._table.upload(pointer, table.nbytes)
        return list(range(pointer.ptr, pointer.ptr + table.nbytes, table.strides[0]))

    def _download(self) -> Int64s:
        table = self._table.array(self._shape, np.dtype(np.int64))
        self._table.download(self.buffers["table"].reserve(0), table.nbytes)
        return table


def _needed(name: str, count: int, chunk_bytes: int, encoding: bool) -> int:
    return nvcomp.scratch_bytes(name, count, chunk_bytes, encoding, cupy.cuda.runtime.getDevice())


def _kernel(name: str) -> Any:
    return kernel_of(Variant(name, ()))

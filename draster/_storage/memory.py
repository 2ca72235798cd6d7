"""Arrays that are already in memory, on the host or on a GPU."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from draster._io.buffers import as_bytes, copy
from draster._kernels import Device, kernels_for
from draster._regions.box import Box, Shape, contiguous_boxes
from draster._storage.source import Source, Traffic, digest

_HASH_BLOCK_BYTES = 2**20
_GPU_HASH_BLOCK_BYTES = 2**23  # journals hold the digest, which depends on this


def device_of(array: Any) -> Device:
    return "cpu" if isinstance(array, np.ndarray) else "cuda"


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds references; draster moves fixed-size items only")


class MemorySource(Source):
    """A NumPy or CuPy array. Kernels on its own device address it directly, without `read`."""

    label = "an array in memory"
    kind = "memory"
    ranged = True

    def __init__(self, array: Any) -> None:
        check_dtype(array.dtype)
        self.array = array
        self.device = device_of(array)
        self.shape = array.shape
        self.dtype = array.dtype
        self.chunks = tuple([extent or 1 for extent in array.shape])

    @property
    def locations(self) -> tuple[str, ...]:  # type: ignore[override]
        """Return the file, if the array is a view of a memory map."""
        owner = self.array
        while owner is not None and not isinstance(owner, mmap.mmap):
            if filename := getattr(owner, "filename", None):
                return (os.fspath(filename),)
            owner = getattr(owner, "base", None)
        return ()

    def read(self, box: Box, out: np.ndarray) -> None:
        part = box.of(self.array)
        if self.device == "cpu":
            copy(out, part)
        else:
            with part.device:  # a task's thread starts out on the first GPU
                kernels_for(self.device).contiguous(part).get(out=out)

    def fingerprint(self) -> str:
        # Nothing but the values identifies an array in memory.
        if self.device == "cpu":
            return self.fingerprint_on_host()
        from draster._kernels.cuda import values

        items = max(1, _GPU_HASH_BLOCK_BYTES // max(1, self.dtype.itemsize))
        with self.array.device:
            parts = (box.of(self.array) for box in contiguous_boxes(self.shape, items))
            return digest(self.shape, self.dtype, values.digest(parts))

    def first_fingerprint(self) -> str | None:
        return self.fingerprint_on_host() if self.device == "cuda" else None

    def fingerprint_on_host(self) -> str:
        """Return the fingerprint of a NumPy array, which early journals hold for CuPy's too."""
        import xxhash

        hashed = xxhash.xxh3_128(repr((self.shape, self.dtype)).encode())
        items = max(1, _HASH_BLOCK_BYTES // max(1, self.dtype.itemsize))
        for box in contiguous_boxes(self.shape, items):
            block = box.of(self.array)
            if self.device != "cpu" or not block.flags.c_contiguous:
                self.read(box, block := np.empty(box.shape, self.dtype))
            hashed.update(as_bytes(block).data)
        return hashed.hexdigest()

    def overhead_bytes(self, box_bytes: int) -> int:
        return 0

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, 0)

    def reshaped(self, shape: Shape) -> Source | None:
        return MemorySource(self.array.reshape(shape)) if self.array.flags.c_contiguous else None

"""An uncompressed array whose CRC-32 is checked as it is read, with no second read.

Each run of bytes that is read leaves its own CRC. Once the runs that one process has read make up
the whole array, in any order, their CRCs are combined and compared with the file's.
"""

from __future__ import annotations

import functools
import math
import threading
import zlib
from typing import Any

import numpy as np

from draster._errors import ChecksumError
from draster._io.buffers import as_bytes
from draster._io.folder import Stat
from draster._io.runs import byte_offset
from draster._regions.box import Box, Shape
from draster._storage.deflated import Stream
from draster._storage.raw import RawSource
from draster._storage.stored_file import StoredFile

_WAITING_RUNS = 1024
# CRC-32 computes with polynomials over bits. The highest bit is the constant term.
_MODULUS, _ONE = 0xEDB88320, 1 << 31


class CheckedSource(RawSource):
    """The array that fills a stored `stream` from `offset` to its end."""

    def __init__(
        self, file: StoredFile, stream: Stream, offset: int, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        start = stream.offset + offset
        super().__init__(file.folder, file.key, start, shape, dtype, size_bytes=file.size_bytes)
        self.opened, self._stream = Stat(file.size_bytes, file.version), stream
        self._runs = _Runs(math.prod(shape) * dtype.itemsize)  # shared with its copies

    def read(self, box: Box, out: np.ndarray) -> None:
        super().read(box, out)
        extents = zip(box.shape, self.strides, strict=True)
        if sum([(n - 1) * stride for n, stride in extents]) + out.itemsize != out.nbytes:
            return  # it is no one run
        own = zlib.crc32(as_bytes(out).data)
        crc = self._runs.add(byte_offset(box, self.strides), out.nbytes, own)
        if crc is None:
            return
        header = self.folder.read(self.key, self._stream.offset, self.offset) or b""
        crc = _combined(zlib.crc32(header), crc, self._runs.total_bytes)
        if crc != self._stream.crc and self.folder.require(self.key) == self.opened:
            raise ChecksumError(f"{self.label} is corrupt: its data does not match its CRC-32")

    def runs(self, box: Box) -> None:
        return None  # so that the bytes go through `read`


class _Runs:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes, self._lock = total_bytes, threading.Lock()
        self._stop = self._crc = 0  # of the runs that follow each other from the first byte on
        self._waiting: dict[int, tuple[int, int]] = {}  # the length and CRC of others, by start

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runs, (self.total_bytes,)

    def add(self, start: int, size_bytes: int, crc: int) -> int | None:
        """Note a run. Return the CRC of the whole, if this run completes it."""
        with self._lock:
            if not start:
                self._stop = self._crc = 0
            self._waiting[start] = size_bytes, crc
            while self._stop in self._waiting:
                size_bytes, crc = self._waiting.pop(self._stop)
                self._crc = _combined(self._crc, crc, size_bytes)
                self._stop += size_bytes
            if len(self._waiting) > _WAITING_RUNS:
                del self._waiting[next(iter(self._waiting))]
            if self._stop < self.total_bytes:
                return None
            crc, self._stop, self._crc = self._crc, 0, 0
            return crc


def _combined(first: int, second: int, second_bytes: int) -> int:
    """Return the CRC of two runs, one after the other. Python's zlib lacks `crc32_combine`."""
    return _product(first, _shift(second_bytes)) ^ second if first else second


@functools.lru_cache(256)
def _shift(size_bytes: int) -> int:
    """Return x to the power of the number of bits in so many bytes."""
    if size_bytes < 2:
        return _ONE >> 8 * size_bytes
    half = _shift(size_bytes // 2)
    return _product(_product(half, half), _shift(size_bytes % 2))


def _product(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        if a & _ONE >> bit:
            product ^= b
        b = b >> 1 ^ _MODULUS * (b & 1)
    return product

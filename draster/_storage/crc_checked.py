"""Check an uncompressed array's CRC-32 as it is read, with no second read.

Each run of bytes that is read leaves its own CRC. Once the runs that one process has read make up
the whole array, in any order, their CRCs are combined and compared with the file's.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import deflate
import numpy as np

from draster._errors import ChecksumError
from draster._storage.deflated import Stream
from draster._storage.stored_file import StoredFile

_WAITING_RUNS = 1024
# CRC-32 computes with polynomials over bits. The highest bit is the constant term.
_MODULUS, _ONE = 0xEDB88320, 1 << 31


class CrcCheck:
    """The `check` of a raw source that fills a stored `stream` from `header_bytes` to its end."""

    def __init__(self, file: StoredFile, stream: Stream, header_bytes: int) -> None:
        self._file, self._stream, self._header_bytes = file, stream, header_bytes
        self._lock = threading.Lock()
        self._stop = self._crc = 0  # of the runs that follow each other from the first byte on
        self._waiting: dict[int, tuple[int, int]] = {}  # the length and CRC of others, by start

    def __reduce__(self) -> tuple[Any, ...]:
        return CrcCheck, (self._file, self._stream, self._header_bytes)

    def __call__(self, offset: int, run: np.ndarray) -> None:
        """Note a run. Raise `ChecksumError` if it completes an array that is damaged."""
        file, stream, header_bytes = self._file, self._stream, self._header_bytes
        start, total_bytes = offset - stream.offset - header_bytes, stream.size_bytes - header_bytes
        if (crc := self._add(start, len(run), deflate.crc32(run.data), total_bytes)) is None:
            return
        if header_bytes:
            (header,) = file.read_ranges([(stream.offset, header_bytes)])
            crc = _combined(deflate.crc32(header), crc, total_bytes)
        # A file that was replaced meanwhile is reported as that.
        if crc != stream.crc and file.folder.require(file.key) == (file.size_bytes, file.version):
            raise ChecksumError(
                f"{file.location} is corrupt, or was edited in place: its bytes {stream.offset:,} "
                f"to {stream.offset + stream.size_bytes:,} do not match their CRC-32"
            )

    def _add(self, start: int, size_bytes: int, crc: int, total_bytes: int) -> int | None:
        """Return the CRC of the whole, if this run completes it."""
        if size_bytes == total_bytes:
            return crc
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
            if self._stop < total_bytes:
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

"""One file of a format that holds arrays at offsets, and the base of those arrays' sources."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from draster._io import ranges
from draster._io.folder import Folder, Span, Stat, not_found
from draster._io.opening import open_parent
from draster._regions.box import Shape
from draster._storage.metadata import Metadata
from draster._storage.raw import RawSource, checked_shape
from draster._storage.source import Source, StaleSourceError, digest

_REMOTE_BUFFER_BYTES = 2**16


class StoredFile(NamedTuple):
    """A file as it was when it was opened."""

    folder: Folder
    key: str
    size_bytes: int
    version: str

    @classmethod
    def of(cls, folder: Folder, key: str) -> StoredFile:
        return cls(folder, key, *folder.require(key))

    @classmethod
    def at(cls, path: str) -> StoredFile:
        return cls.of(*open_parent(path))

    @property
    def location(self) -> str:
        return self.folder.locate(self.key)

    def require_bytes(self, needed_bytes: int) -> None:
        if self.size_bytes < needed_bytes:
            raise ValueError(
                f"{self.location} is truncated: it has {self.size_bytes:,} bytes, "
                f"and its data ends at {needed_bytes:,}"
            )

    def check_unchanged(self) -> None:
        """Raise `StaleSourceError` if the file has changed, as its offsets may have too."""
        if self.folder.require(self.key) != (self.size_bytes, self.version):
            raise StaleSourceError(self.location)

    @contextlib.contextmanager
    def naming_errors(self, *kinds: type[Exception]) -> Iterator[None]:
        """Put the file's name in the message of a library's errors."""
        try:
            yield
        except kinds as error:
            if self.location in str(error) or isinstance(error, MemoryError | ImportError):
                raise
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(f"cannot read {self.location}: {error}") from error

    def stream(self) -> BinaryIO:
        return self.window(0, self.size_bytes) if self.folder.remote else open(self.location, "rb")

    def window(self, start: int, size_bytes: int) -> BinaryIO:
        """Return part of the file as a stream that holds nothing open."""
        buffer_bytes = _REMOTE_BUFFER_BYTES if self.folder.remote else 2**9
        return io.BufferedReader(_Window(self, start, size_bytes), buffer_bytes)

    def for_library(self) -> contextlib.AbstractContextManager[Any]:
        """Return what a library can open: the path, or a stream for a URL."""
        if not self.folder.remote:
            return contextlib.nullcontext(self.location)
        stream = self.stream()
        stream.read(1)  # fetches the head before the library takes a lock that others wait for
        stream.seek(0)
        return stream

    def raw(self, offset: int, shape: Shape, dtype: np.dtype[Any], metadata: Metadata) -> RawSource:
        source = RawSource(self.folder, self.key, offset, shape, dtype, size_bytes=self.size_bytes)
        source.metadata, source.opened = metadata, Stat(self.size_bytes, self.version)
        return source

    def read_ranges(self, wanted: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
        """Yield the bytes of each `(offset, length)`. Raises `ValueError` past the file's end."""

        def span(offset: int, length: int) -> Span:
            self.require_bytes(offset + length)
            return Span(self.key, offset, offset + length)

        wanted, sent = itertools.tee(wanted)
        answers = ranges.read_spans(self.folder, itertools.starmap(span, sent))
        for (_, length), data in zip(wanted, answers, strict=True):
            if data is None:
                raise not_found(self.location)
            if len(data) != length:
                raise ValueError(f"{self.location} is truncated: it ends before its data does")
            yield data


class _Window(io.RawIOBase):
    def __init__(self, file: StoredFile, start: int, size_bytes: int) -> None:
        self._file, self._start, self._size_bytes, self._position = file, start, size_bytes, 0
        self._head = b""  # libraries come back to it again and again

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size_bytes)[whence]) < 0:
            raise OSError(f"{self._file.location} is truncated or corrupt")
        self._position = position
        return position

    def readall(self) -> bytes:
        self._head = b""  # so that one request gets it all
        self.readinto(rest := bytearray(max(0, self._size_bytes - self._position)))
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        length = max(0, min(len(view), self._size_bytes - self._position))
        if self._position < len(self._head):
            length = min(length, len(self._head) - self._position)
            view[:length] = self._head[self._position : self._position + length]
        elif length:
            (view[:length],) = self._file.read_ranges([(self._start + self._position, length)])
            if not self._position:
                self._head = bytes(view[: min(length, _REMOTE_BUFFER_BYTES)])
        self._position += length
        return length


class FileSource(Source):
    """The array `name` of a file, and perhaps of others that the file refers to."""

    other_files: tuple[StoredFile, ...] = ()

    def __init__(
        self, file: StoredFile, name: str, shape: Shape, dtype: np.dtype[Any], metadata: Metadata
    ) -> None:
        self.file, self.name, self.dtype, self.metadata = file, name, dtype, metadata
        self.label = file.location
        self.locations = (self.label,)
        self.remote = file.folder.remote
        self.shape = checked_shape(shape, self.label)
        self.chunks = tuple([extent or 1 for extent in self.shape])

    def add_files(self, files: Iterable[StoredFile]) -> None:
        self.other_files = tuple(file for file in files if file.location != self.label)
        self.locations += tuple(file.location for file in self.other_files)

    def fingerprint(self) -> str:
        self.probe()
        files = [(f.location, f.size_bytes, f.version) for f in (self.file, *self.other_files)]
        return digest(files, self.name, self.shape, self.dtype)

    def check_current(self) -> None:
        for file in (self.file, *self.other_files):
            file.check_unchanged()

"""Zip archives whose members hold uncompressed or deflated arrays."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import deflate
import numpy as np

from draster._io.folder import Span
from draster._io.ranges import MAX_IN_FLIGHT, corrupt
from draster._limits import MAX_HEADER_BYTES
from draster._regions.box import Box, Shape
from draster._storage.crc_checked import CrcCheck
from draster._storage.deflated import DeflatedSource, Stream
from draster._storage.metadata import Metadata
from draster._storage.reference import LibrarySource
from draster._storage.source import Source
from draster._storage.stored_file import StoredFile

if TYPE_CHECKING:
    import zipfile

_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the lengths of the name and of the extra fields
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _DESCRIBED = 1, 8  # flags; with the second, a descriptor follows the data
_DESCRIPTOR_BYTES = (12, 16, 20, 24)
_HEADER_BYTES = _LOCAL_HEADER.size + 128  # without the name; enough to see its extra fields
_CHECKED_BYTES = 2**18


def first_name(head: bytes) -> bytes:
    """Return the name of an archive's first member, which a file that is cut short still has."""
    if len(head) < _LOCAL_HEADER.size or not head.startswith(_SIGNATURE):
        return b""
    return head[_LOCAL_HEADER.size :][: _LOCAL_HEADER.unpack_from(head)[1]]


def names_in(file: StoredFile) -> list[str] | None:
    """Return the names of the members, or None if the file does not end as an archive does."""
    with contextlib.suppress(ValueError):
        return list(Archive(file).members)
    return None


def why_unknown(file: StoredFile) -> str | None:
    """Describe a file that no format recognises, if it is a zip archive."""
    if (names := names_in(file)) is not None:
        held = ", ".join(map(repr, names[:3])) + ", ..." * (len(names) > 3)
        return f"a zip archive ({held}) in no format that draster reads: unpack it first"
    if first_name(file.folder.read(file.key, 0, 64) or b""):
        return "a zip archive that is truncated or corrupt"
    return None


class Archive:
    """The archive that is a whole file, or `size_bytes` of it from `start` on."""

    def __init__(self, file: StoredFile, start: int = 0, size_bytes: int | None = None) -> None:
        import zipfile

        self.file, self._start = file, start
        self._size_bytes = file.size_bytes - start if size_bytes is None else size_bytes
        file.require_bytes(start + self._size_bytes)
        self._offsets: dict[str, int] = {}
        with self._naming_errors():
            self._zip = zipfile.ZipFile(file.window(start, self._size_bytes))
        self.members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        edges = [*sorted(info.header_offset for info in self._zip.infolist()), self._zip.start_dir]
        self._next = dict(itertools.pairwise(edges))
        self.has_prefix = edges[0] != 0

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        import zipfile

        try:
            yield
        except (zipfile.BadZipFile, EOFError, zlib.error, RuntimeError, ValueError) as error:
            raise corrupt(self.file.location, f"its zip archive cannot be read ({error})") from None

    def why_unreadable(self, name: str) -> str | None:
        info = self.members[name]
        if info.flag_bits & _ENCRYPTED:
            return "it is encrypted"
        known = info.compress_type in (_STORED, _DEFLATED)
        return None if known else f"it is compressed by zip's method {info.compress_type}"

    def read(self, name: str, most_bytes: int | None = None) -> bytes:
        """Return the start of a member, or the whole of a small one, with its CRC checked."""
        info = self.members[name]
        if most_bytes is None and info.file_size > MAX_HEADER_BYTES:
            raise ValueError(
                f"{name!r} in {self.file.location} has {info.file_size:,} bytes; "
                f"the limit is {MAX_HEADER_BYTES >> 20} MiB"
            )
        size_bytes = min(info.file_size, most_bytes or info.file_size)
        if not info.CRC:  # PyTorch can be told to leave it out, which `zipfile` takes for damage
            return self.read_range(name, 0, size_bytes)
        with self._naming_errors(), self._zip.open(name) as member:
            return member.read(size_bytes)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Return part of a member. The CRC is checked if that is the whole."""
        info = self.members[name]
        if why := self.why_unreadable(name):
            raise ValueError(f"cannot read {name!r} in {self.file.location}: {why}")
        if info.compress_type != _STORED:
            with self._naming_errors(), self._zip.open(name) as member:
                member.seek(start)
                return member.read(max(0, stop - start))
        self.locate([name])
        (data,) = self.file.read_ranges([(self._offsets[name] + start, max(0, stop - start))])
        if len(data) == info.file_size and info.CRC not in (0, deflate.crc32(data)):
            raise corrupt(self.file.location, f"{name!r} does not match its CRC-32")
        return bytes(data)

    def locate(self, names: Sequence[str]) -> None:
        """Find where these members' data starts, with all the requests in flight together."""
        infos = [self.members[name] for name in names if name not in self._offsets]
        starts = [self._start + max(info.header_offset, 0) for info in infos]
        spans = [
            Span(self.file.key, start, start + _HEADER_BYTES + len(info.filename.encode()))
            for start, info in zip(starts, infos, strict=True)
        ]
        heads = self.file.folder.read_many(spans, MAX_IN_FLIGHT)
        for info, start, head in zip(infos, starts, heads, strict=True):
            self._offsets[info.filename] = start + self._header_bytes(info, head or b"")

    def _header_bytes(self, info: zipfile.ZipInfo, head: bytes) -> int:
        """Return the length of a member's header, if all that the archive says of it agrees."""
        name = first_name(head)
        if name and info.filename in (name.decode(errors="replace"), name.decode("cp437")):
            length = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(head)[1:])
            gap = self._next[info.header_offset] - info.header_offset - length - info.compress_size
            fits = gap == 0
            if info.flag_bits & _DESCRIBED:
                end = _LOCAL_HEADER.size + len(name)
                while end < length:  # each extra field is a tag, a length, and that many bytes
                    end += 4 + int.from_bytes(head[end + 2 : end + 4], "little")
                fits = gap in _DESCRIPTOR_BYTES and end == length
            sized = info.compress_type != _STORED or info.compress_size == info.file_size
            if fits and info.header_offset >= 0 and (sized or info.flag_bits & _ENCRYPTED):
                return length
        raise corrupt(self.file.location, f"{info.filename!r} is not where its zip directory says")

    def array(
        self,
        name: str,
        offset: int,
        shape: Shape,
        dtype: np.dtype[Any],
        metadata: Metadata,
        *,
        checked: bool = False,
    ) -> Source:
        """Return the row-major array that lies at `offset` of a member.

        If it is `checked`, reading all of it checks the member's CRC, even without `verify`.
        """
        info, nbytes = self.members[name], math.prod(shape) * dtype.itemsize
        if offset + nbytes > info.file_size:
            raise corrupt(self.file.location, f"{name!r} is too short for {dtype} of shape {shape}")
        if why := self.why_unreadable(name):
            raise ValueError(f"cannot read {name!r} in {self.file.location}: {why}")
        if name not in self._offsets:
            self.locate([name])
        stream = Stream(self._offsets[name], info.compress_size, info.file_size, info.CRC)
        if info.compress_type != _STORED:
            return DeflatedSource(self.file, stream, offset, shape, dtype, metadata)
        source = self.file.raw(stream.offset + offset, shape, dtype, metadata)
        if stream.crc:
            source.library = functools.partial(_with_crc, copy.copy(source), self.file, stream)
            if checked and nbytes and offset + nbytes == info.file_size:
                source.check = CrcCheck(self.file, stream, offset)
        return source


def _with_crc(ours: Source, file: StoredFile, stream: Stream) -> Source:
    """Return the reader for `verify`. A read by range alone cannot check the member's CRC."""
    read = functools.partial(_read_checked, ours, file, stream)
    return LibrarySource(ours, read, whole_boxes=True, library_bytes=2 * _CHECKED_BYTES)


def _read_checked(
    ours: Source, file: StoredFile, stream: Stream, box: Box, out: np.ndarray
) -> None:
    _check_crc(file, stream)
    ours.read(box, out)


@functools.lru_cache(1024)
def _check_crc(file: StoredFile, stream: Stream) -> None:
    crc, stop = 0, stream.offset + stream.size_bytes
    for start in range(stream.offset, stop, _CHECKED_BYTES):
        (data,) = file.read_ranges([(start, min(_CHECKED_BYTES, stop - start))])
        crc = deflate.crc32(data, crc)
    if crc != stream.crc:
        raise corrupt(file.location, "its data does not match its CRC-32")

"""A row-major array inside one deflate stream, which can only be decoded from the front.

The first read goes through the whole stream, to check its CRC. On the way it keeps copies of the
decoder's state, from which later reads start. A process keeps a bounded number of those.
"""

from __future__ import annotations

import collections
import math
import threading
import zlib
from typing import Any, NamedTuple

import numpy as np

from draster._io.buffers import as_bytes, copy
from draster._io.ranges import corrupt
from draster._regions.box import Box, Grid, Shape, c_strides, contiguous_cell
from draster._storage.metadata import Metadata
from draster._storage.stored_file import FileSource, StoredFile

_CHUNK_BYTES = 2**20
_STEP_BYTES = 2**17  # decoded at once
_FEED_BYTES = 2**14
_REMOTE_INPUT_BYTES = 2**21
_STATE_BYTES = 44 * 2**10 + _FEED_BYTES  # with zlib's window and tables
_STATES_OF_A_STREAM, _STATES = 48, 96


class Stream(NamedTuple):
    """Where raw deflate data lies in its file, and the size and CRC-32 of what it holds."""

    offset: int
    stored_bytes: int
    size_bytes: int
    crc: int


class _State(NamedTuple):
    decoder: Any
    taken_bytes: int
    lasting: bool  # False for the place where a read ended, which the next read moves on


_states: collections.OrderedDict[tuple[object, int], _State] = collections.OrderedDict()
_states_lock = threading.Lock()
# Threads that need one stream wait for the one that checks it.
_checking = [threading.Lock() for _ in range(61)]


class _Cursor:
    """Decodes forward from the nearest known state at or before `position`."""

    def __init__(self, file: StoredFile, stream: Stream, position: int) -> None:
        self.file, self.stream = file, stream
        self._key = file.location, file.version, stream
        self._decoder, self._taken_bytes, self.position = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0
        self._input = memoryview(b"")
        self.crc = 0  # of what this cursor has decoded
        with _states_lock:
            if known := [at for key, at in _states if key == self._key and at <= position]:
                self.position = max(known)
                state = _states.pop(place := (self._key, self.position))
                if state.lasting:
                    _states[place] = state
                self._decoder, self._taken_bytes = state.decoder.copy(), state.taken_bytes

    def keep(self, *, lasting: bool) -> None:
        if not 0 < self.position < self.stream.size_bytes:
            return
        with _states_lock:
            state = _State(self._decoder.copy(), self._taken_bytes, lasting)
            _states.setdefault((self._key, self.position), state)
            while len(_states) > _STATES:
                _states.popitem(last=False)

    def advance(self, stop: int, out: np.ndarray | None = None) -> None:
        """Decode up to `stop`, and put the bytes in `out`, if given."""
        start = self.position
        while self.position < stop:
            left_bytes = self.stream.stored_bytes - self._taken_bytes
            if not self._input and left_bytes:
                most_bytes = _REMOTE_INPUT_BYTES if self.file.folder.remote else _STEP_BYTES
                wanted = self.stream.offset + self._taken_bytes, min(left_bytes, most_bytes)
                (self._input,) = self.file.read_ranges([wanted])
            given = self._input[:_FEED_BYTES]  # a state holds on to what is left of this
            try:
                data = self._decoder.decompress(given, min(stop - self.position, _STEP_BYTES))
            except zlib.error as error:
                raise corrupt(self.file.location, error) from None
            if not data and (self._decoder.eof or not given):
                raise corrupt(self.file.location, "its deflated data ends too soon")
            used_bytes = len(given) - len(self._decoder.unconsumed_tail)
            self._input = self._input[used_bytes:]
            self._taken_bytes += used_bytes
            if out is not None:
                out.data[self.position - start :][: len(data)] = data
            self.position += len(data)
            self.crc = zlib.crc32(data, self.crc)


class DeflatedSource(FileSource):
    """The array at `offset` of the decoded stream. Its chunks are runs of about equal length."""

    compressed = True

    def __init__(
        self,
        file: StoredFile,
        stream: Stream,
        offset: int,
        shape: Shape,
        dtype: np.dtype[Any],
        metadata: Metadata,
    ) -> None:
        super().__init__(file, f"{stream} at {offset}", shape, dtype, metadata)
        self.stream, self.offset = stream, offset
        self.chunks = contiguous_cell(self.chunks, max(1, _CHUNK_BYTES // max(1, dtype.itemsize)))
        self._checked = [False]  # shared with its copies

    def read(self, box: Box, out: np.ndarray) -> None:
        if not self._checked[0]:
            with _checking[hash(self.stream) % len(_checking)]:
                if not self._checked[0]:
                    return self._read(box, out, check=True)
        return self._read(box, out, check=False)

    def _read(self, box: Box, out: np.ndarray, *, check: bool) -> None:
        grid, strides = Grid(self.shape, self.chunks), c_strides(self.shape, self.dtype.itemsize)
        spacing = max(_CHUNK_BYTES, -(-self.stream.size_bytes // _STATES_OF_A_STREAM))
        cursor = _Cursor(self.file, self.stream, 0) if check else None

        def skip_to(cursor: _Cursor, stop: int) -> None:
            while check and (mark := cursor.position // spacing * spacing + spacing) <= stop:
                cursor.advance(mark)
                cursor.keep(lasting=True)
            cursor.advance(stop)

        for position in grid.touching(box):
            chunk = grid.box(position)
            start = self.offset + sum(a * b for a, b in zip(chunk.start, strides, strict=True))
            if cursor is None or (not check and start - cursor.position > spacing):
                if cursor is not None:
                    cursor.keep(lasting=False)
                cursor = _Cursor(self.file, self.stream, start)
            skip_to(cursor, start)
            part = chunk.intersect(box)
            dst = part.relative_to(box.start).of(out)
            direct = part == chunk and dst.flags.c_contiguous
            values = dst if direct else np.empty(chunk.shape, self.dtype)
            cursor.advance(start + values.nbytes, as_bytes(values))
            if not direct:
                copy(dst, part.relative_to(chunk.start).of(values))
            del values
        assert cursor is not None
        cursor.keep(lasting=False)
        if check:
            skip_to(cursor, self.stream.size_bytes)
            if cursor.crc != self.stream.crc:
                raise corrupt(self.label, "its deflated data does not match its CRC-32")
            self._checked[0] = True

    def overhead_bytes(self, box_bytes: int) -> int:
        states = min(_STATES, self.stream.size_bytes // _CHUNK_BYTES) + 3
        input_bytes = 3 * _REMOTE_INPUT_BYTES if self.remote else 2 * _STEP_BYTES
        buffer_bytes = min(input_bytes, 3 * self.stream.stored_bytes) + 3 * _STEP_BYTES
        return math.prod(self.chunks) * self.dtype.itemsize + buffer_bytes + states * _STATE_BYTES

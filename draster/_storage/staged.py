"""Keep encoded chunks beside an HDF5 or TIFF file, until one process may put them into it.

Each box that is written becomes one file, named by its corners: its chunks in row-major order,
then the length of each as a little-endian int64.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from draster._io.folder import Folder, Span
from draster._io.ranges import MERGED_READ_BYTES
from draster._regions.box import Box, Grid, Shape, c_strides
from draster._storage.chunked import (
    Chunk,
    ChunkedSource,
    batch_encoding_bytes,
    cells,
    encode_batches,
)
from draster._storage.codecs import Codecs
from draster._storage.sink import Sink
from draster._storage.source import Traffic, digest

_LENGTH = np.dtype("<i8")
_KEY = re.compile(r"box(-\d+)*")


def _key(box: Box) -> str:
    return "-".join(["box", *map(str, box.start + box.stop)])


class StagedSink(Sink):
    def __init__(
        self, folder: Folder, shape: Shape, dtype: np.dtype[Any], chunks: Shape, codecs: Codecs
    ) -> None:
        self.folder, self.codecs, self.takes_full_size = folder, codecs, codecs.raw
        self.shape, self.dtype, self.unit = shape, dtype, chunks

    def write(self, box: Box, data: np.ndarray) -> None:
        self.folder.write(_key(box), self._encoded(data))

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        boxes = ((n, slabs.box(slabs.position(n))) for n in written)
        return {n for n, box in boxes if self.chunk_ends(box) is None}

    def chunk_ends(self, box: Box) -> np.ndarray | None:
        """Return where each chunk ends in a box's file, or None if that is absent or cut short."""
        table_bytes = math.prod(map(len, Grid(self.shape, self.unit).spans(box))) * _LENGTH.itemsize
        stat = self.folder.stat(_key(box))
        if stat is None or stat.size_bytes < table_bytes:
            return None
        ends = np.frombuffer(self.folder.read(_key(box), -table_bytes) or b"", _LENGTH).cumsum()
        return ends if int(ends[-1]) + table_bytes == stat.size_bytes else None

    def _encoded(self, data: np.ndarray) -> Iterator[bytes | memoryview]:
        lengths: list[int] = []
        for batch, parts in encode_batches(data, self.unit, self.codecs, np.zeros((), self.dtype)):
            nbytes = 0
            for part in parts or ():
                nbytes += len(part)
                yield part
            lengths += [nbytes] if batch is None else batch.tolist()
        yield np.array(lengths, _LENGTH).tobytes()

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = math.prod(self.unit) * self.dtype.itemsize
        batch_bytes = batch_encoding_bytes(self.unit, self.dtype.itemsize, self.codecs, box_bytes)
        return max(5 * chunk_bytes + 2**20, batch_bytes) + 48 * (box_bytes // chunk_bytes)

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, 1)


class StagedSource(ChunkedSource):
    """What a `StagedSink` has written so far."""

    def __init__(self, sink: StagedSink) -> None:
        self.sink, self.label = sink, sink.folder.location
        self.shape, self.dtype, self.chunks = sink.shape, sink.dtype, sink.unit
        self.folder, self.codecs = sink.folder, sink.codecs
        self._boxes: list[Box] = []

    def _list_boxes(self) -> list[Box]:
        rank, keys = len(self.shape), filter(_KEY.fullmatch, self.folder.keys())
        corners = (tuple(map(int, key.split("-")[1:])) for key in keys)
        return sorted(Box(both[:rank], both[rank:]) for both in corners)

    def locate(self, box: Box) -> Iterator[Chunk]:
        """Yield the chunks file by file. Raises `FileNotFoundError` if any is missing."""
        grid, boxes = Grid(self.shape, self.chunks), self._boxes
        if sum([written.intersect(box).size for written in boxes]) < box.size:
            boxes = self._boxes = self._list_boxes()
        first = [span.start for span in grid.spans(box)]
        found = np.zeros(list(map(len, grid.spans(box))), bool)
        for written in boxes:
            wanted = written.intersect(box)
            if not wanted.size or (ends := self.sink.chunk_ends(written)) is None:
                continue
            key, spans = _key(written), grid.spans(written)
            strides = c_strides(list(map(len, spans)))
            for cell in cells(wanted, self.chunks, box.start):
                n = sum(map(int.__mul__, map(range.index, spans, cell.position), strides))
                found[tuple(map(int.__sub__, cell.position, first))] = True
                yield Chunk(
                    cell, Span(key, int(ends[n - 1]) if n else 0, int(ends[n])), self.codecs
                )
        if not found.all():
            raise FileNotFoundError(f"chunks are missing from {self.label}")

    def places(self) -> tuple[list[str], np.ndarray]:
        """Return the files' keys, and each chunk's file, start and length in row-major order."""
        grid, boxes = Grid(self.shape, self.chunks), self._list_boxes()
        table = np.full((*grid.counts, 3), -1, np.int64)
        for number, box in enumerate(boxes):
            if (ends := self.sink.chunk_ends(box)) is not None:
                part = table[tuple([slice(span.start, span.stop) for span in grid.spans(box)])]
                lengths = np.diff(ends, prepend=0)
                rows = np.column_stack([np.full_like(ends, number), ends - lengths, lengths])
                part[...] = rows.reshape(part.shape)
        if (table < 0).any():
            raise FileNotFoundError(f"chunks are missing from {self.label}")
        return list(map(_key, boxes)), table.reshape(-1, 3)

    def fingerprint(self) -> str:
        return digest(self.label, self.shape, self.dtype)

    def overhead_bytes(self, box_bytes: int) -> int:
        return 3 * math.prod(self.chunks) * self.dtype.itemsize + MERGED_READ_BYTES

"""Chunks that wait, encoded, for the one process that may put them into an HDF5 file.

Each box that is written becomes one file, named by its corners: its chunks in row-major order,
then the length of each as a little-endian int64.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from draster._formats.hdf5 import filters
from draster._io.buffers import as_bytes, copy
from draster._io.folder import Folder, not_found
from draster._regions.box import Box, Grid, Shape
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic, digest
from draster._storage.stored_file import MERGED_READ_BYTES, StoredFile

_LENGTH = np.dtype("<i8")
_KEY = re.compile(r"box(-\d+)*")


def _key(box: Box) -> str:
    return "-".join(["box", *map(str, box.start + box.stop)])


class StagedSink(Sink):
    def __init__(
        self, folder: Folder, shape: Shape, dtype: np.dtype[Any], chunks: Shape, level: int | None
    ) -> None:
        self.folder, self.level = folder, level
        self.takes_full_size = level is None
        self.shape, self.dtype, self.unit = shape, dtype, chunks

    def write(self, box: Box, data: np.ndarray) -> None:
        self.folder.write(_key(box), self._encoded(box, data))

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        return {n for n in written if not self._is_whole(slabs.box(slabs.position(n)))}

    def _is_whole(self, box: Box) -> bool:
        """Whether the lengths at the end of a box's file add up to the rest of it."""
        table_bytes = math.prod(map(len, Grid(self.shape, self.unit).spans(box))) * _LENGTH.itemsize
        stat = self.folder.stat(_key(box))
        if stat is None or stat.size_bytes < table_bytes:
            return False
        table = self.folder.read(_key(box), -table_bytes) or b""
        return sum(np.frombuffer(table, _LENGTH).tolist()) + table_bytes == stat.size_bytes

    def _encoded(self, box: Box, data: np.ndarray) -> Iterator[bytes | memoryview]:
        grid, lengths = Grid(self.shape, self.unit), []
        chunk = np.empty(self.unit, self.dtype)
        for position in grid.touching(box):
            cell = grid.box(position)
            if cell.shape != self.unit:  # HDF5 stores a chunk at the edge whole
                as_bytes(chunk)[:] = 0
            copy(Box.whole(cell.shape).of(chunk), cell.relative_to(box.start).of(data))
            part = as_bytes(chunk).data if self.level is None else filters.encode(chunk, self.level)
            lengths.append(len(part))
            yield part
        yield np.array(lengths, _LENGTH).tobytes()

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = math.prod(self.unit) * self.dtype.itemsize
        return 5 * chunk_bytes + 48 * (box_bytes // chunk_bytes) + 2**20

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, 1)

    def staged(self) -> list[tuple[Box, str]]:
        """The boxes that are written so far, in order, and their files."""
        boxes, rank = [], len(self.shape)
        for key in filter(_KEY.fullmatch, self.folder.keys()):
            corners = tuple(map(int, key.split("-")[1:]))
            boxes.append((Box(corners[:rank], corners[rank:]), key))
        return sorted(boxes)

    def chunks_in(self, box: Box, key: str, wanted: Box) -> Iterator[tuple[Box, memoryview]]:
        """The encoded chunks of one staged box that touch `wanted`, a part of it."""
        grid, file = Grid(self.shape, self.unit), StoredFile.of(self.folder, key)
        spans = grid.spans(box)
        table_bytes = math.prod(map(len, spans)) * _LENGTH.itemsize
        (table,) = file.read_ranges([(file.size_bytes - table_bytes, table_bytes)])
        lengths = np.frombuffer(table, _LENGTH)
        ranges = np.stack([lengths.cumsum() - lengths, lengths], -1).reshape(*map(len, spans), 2)
        pairs = zip(grid.spans(wanted), spans, strict=True)
        ranges = ranges[tuple(slice(w.start - s.start, w.stop - s.start) for w, s in pairs)]
        stored = file.read_ranges((at, n) for at, n in ranges.reshape(-1, 2).tolist())
        return zip(map(grid.box, grid.touching(wanted)), stored, strict=True)

    def decoded(self, data: Any) -> np.ndarray:
        if self.level is not None:
            itemsize = self.dtype.itemsize
            pipeline = [filters.Filter(filters.SHUFFLE, ()), filters.Filter(filters.DEFLATE, ())]
            data = filters.decode(data, pipeline, 0, math.prod(self.unit) * itemsize, itemsize)
        return np.frombuffer(data, self.dtype).reshape(self.unit)


class StagedSource(Source):
    """What a `StagedSink` has written so far."""

    def __init__(self, sink: StagedSink) -> None:
        self.sink, self.label = sink, sink.folder.location
        self.shape, self.dtype, self.chunks = sink.shape, sink.dtype, sink.unit
        self._staged: list[tuple[Box, str]] = []

    def read(self, box: Box, out: np.ndarray) -> None:
        grid, known = Grid(self.shape, self.chunks), self._staged
        if sum([staged.intersect(box).size for staged, _ in known]) < box.size:
            known = self._staged = self.sink.staged()
        missing = set(grid.touching(box))
        for staged, key in known:
            if (wanted := staged.intersect(box)).size:
                missing.difference_update(grid.touching(wanted))
                for cell, data in self.sink.chunks_in(staged, key, wanted):
                    part = cell.intersect(box)
                    values = part.relative_to(cell.start).of(self.sink.decoded(data))
                    part.relative_to(box.start).of(out)[...] = values
        if missing:
            raise not_found(f"chunk {min(missing)} in {self.label}")

    def fingerprint(self) -> str:
        return digest(self.label, self.shape, self.dtype)

    def overhead_bytes(self, box_bytes: int) -> int:
        return 3 * math.prod(self.chunks) * self.dtype.itemsize + MERGED_READ_BYTES

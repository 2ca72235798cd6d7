"""Write whole chunks or shards of a Zarr array."""

from __future__ import annotations

import collections
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from draster._errors import UnreachableError
from draster._formats.zarr.layout import NO_CHUNK, Sharding, ZarrLayout
from draster._formats.zarr.source import ZarrSource
from draster._io import ranges
from draster._io.folder import Folder, Parts, Stat
from draster._regions.box import Box, Grid, Shape, c_strides
from draster._storage.chunked import (
    Cell,
    batch_encoding_bytes,
    cells,
    encode_batches,
    encode_chunks,
    encoding_buffer_bytes,
    holds_only,
)
from draster._storage.codecs import Codecs
from draster._storage.metadata import Metadata
from draster._storage.sink import ChunkEncoding, PackedChunks, Sink
from draster._storage.source import Traffic, digest

# The places of chunks in a shard's index, their lengths unless it is one chunk, and their bytes.
_Batch = tuple[Any, np.ndarray | None, Parts | None]


class ZarrSink(Sink):
    """In a `new` array, chunks that hold only the fill value are left out, as zarr-python does.

    There, a write returns the bytes stored. Others may write to an array that exists, so a write to
    one returns a number that changes with its files' versions.
    """

    def __init__(self, folder: Folder, layout: ZarrLayout, *, new: bool, name: str = "") -> None:
        self.folder, self.layout, self.new, self.name = folder, layout, new, name
        self.shape, self.dtype, self.unit = layout.shape, layout.dtype, layout.file_shape
        self.smallest = self.unit  # the cells that a box must be made of
        self.remote = folder.remote
        self.takes_full_size = layout.codecs.raw
        self._file_bytes = math.prod(self.unit) * self.dtype.itemsize
        if new and list(layout.order) == sorted(layout.order):
            unstored = None if layout.fill_value is None else layout.fill.tobytes()
            self.encoding = ChunkEncoding(layout.chunks, self.dtype, layout.codecs, unstored)

    def write(self, box: Box, data: np.ndarray) -> int:
        if not data.size:
            return 0
        for start, stop, unit, extent in zip(*box, self.smallest, self.shape, strict=True):
            if start % unit or (stop % unit and stop != extent):
                raise ValueError(f"{box} is not made of whole chunks of {self.smallest}")
        files = ((cell.position, parts) for cell, parts in self._files(box, data))
        return self._store(files, data.nbytes)

    def write_chunks(self, box: Box, chunks: Callable[[Box], Iterator[tuple[Any, Any]]]) -> int:
        layout, sharding = self.layout, self.layout.sharding

        def encoded(box: Box) -> Iterator[_Batch]:
            for position, data in chunks(box):
                if isinstance(data, PackedChunks):
                    yield position.T, data.lengths, [data.data]
                    continue
                parts: Parts | None = [data]
                if isinstance(data, np.ndarray):
                    _, parts = next(encode_chunks(layout.grid.box(position), data, *self._encoding))
                if parts is not None:
                    yield position, None, parts

        def shards(sharding: Sharding) -> Iterator[tuple[Shape, Parts]]:
            files, counts = Grid(self.shape, self.unit), sharding.counts
            numbers = np.arange(math.prod(counts)).reshape(counts)
            for position in files.touching(box):
                held = encoded(files.box(position))
                batches = ((numbers[tuple(map(operator.mod, p, counts))], n, x) for p, n, x in held)
                for first in itertools.islice(batches, 1):  # an empty shard is left out
                    yield position, _shard(itertools.chain([first], batches), sharding)

        files = shards(sharding) if sharding else ((p, parts) for p, _, parts in encoded(box))
        return self._store(files, box.size * self.dtype.itemsize)

    def _store(self, found: Iterable[tuple[Shape, Parts | None]], box_bytes: int) -> int:
        written: list[str] = []
        emptied: list[str] = []
        stored_bytes = 0

        def counted(parts: Parts) -> Parts:
            nonlocal stored_bytes
            for part in parts:
                stored_bytes += memoryview(part).nbytes
                yield part

        def files() -> Iterator[tuple[str, Parts]]:
            for position, parts in found:
                if parts is not None:
                    yield self.layout.key(position), counted(parts)
                if not self.new:
                    (emptied if parts is None else written).append(self.layout.key(position))

        try:
            self.folder.write_many(files(), self._ahead(box_bytes), self._file_bytes)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{self.name} holds text that is not UTF-8, such as {error.object!r:.60}, "
                "and Zarr's strings must be: store it as .h5, which keeps its bytes"
            ) from None
        self.folder.delete(emptied)
        return stored_bytes if self.new else sum(map(_stamp, self.folder.stat_many(written)))

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        return self.lost_in(Box.whole(self.shape), slabs, written)

    def lost_in(self, within: Box, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        """Do as `lost` for slabs that cut up a box of whole files."""
        found: collections.Counter[int] = collections.Counter()
        strides = c_strides(slabs.counts)
        for key, stat in self.folder.scan():
            position = tuple(map(int, re.findall(r"\d+", key)))[: len(self.shape)]
            if len(position) == len(self.shape) and key == self.layout.key(position):
                axes = zip(position, self.unit, *within, slabs.cell, strict=True)
                place = [(p * u - a) // c for p, u, a, b, c in axes if a <= p * u < b]
                if len(place) == len(position):
                    slab = sum(map(int.__mul__, place, strides))
                    found[slab] += stat.size_bytes if self.new else _stamp(stat)

        def is_whole(slab: int) -> bool:
            if written[slab] is not None:
                return found[slab] == written[slab]
            box = slabs.box(slabs.position(slab))
            return self._decodes(box.relative_to(tuple(-start for start in within.start)))

        return {slab for slab in written if not is_whole(slab)}

    def _decodes(self, box: Box) -> bool:
        """Tell whether every file of a box is there and can be read."""
        source = ZarrSource(self.folder, self.layout, Metadata(), None)
        try:
            for cell in cells(box, self.unit):
                self.folder.require(self.layout.key(cell.position))
            for chunk in map(self.layout.grid.box, self.layout.grid.touching(box)):
                source.read(chunk, np.empty(chunk.shape, self.dtype))
        except UnreachableError:
            raise
        except (OSError, ValueError):
            return False
        return True

    def _files(self, box: Box, data: np.ndarray) -> Iterator[tuple[Cell, Parts | None]]:
        """Yield the bytes of each chunk or shard, or None to leave it out."""
        if (sharding := self.layout.sharding) is None:
            yield from encode_chunks(box, data, *self._encoding)
            return
        for cell in cells(box, self.unit):
            src = data[cell.in_box]
            left_out = self._sparse and holds_only(src, self.layout.fill)
            yield cell, None if left_out else _shard(self._batches(src, sharding), sharding)

    def _batches(self, src: np.ndarray, sharding: Sharding) -> Iterator[_Batch]:
        numbers = np.arange(math.prod(sharding.counts)).reshape(sharding.counts)
        numbers = Box.whole(Grid(src.shape, self.layout.chunks).counts).of(numbers).ravel()
        for lengths, parts in encode_batches(src, *self._encoding):
            taken, numbers = np.split(numbers, [1 if lengths is None else len(lengths)])
            yield taken, lengths, parts

    @property
    def _encoding(self) -> tuple[Shape, Codecs, np.ndarray, Shape, bool]:
        layout = self.layout
        return layout.chunks, layout.codecs, layout.fill, layout.order, self._sparse

    @property
    def _sparse(self) -> bool:
        """Tell whether chunks that hold only the fill value need not be stored."""
        layout = self.layout
        if not self.new or layout.fill_value is None:
            return False
        return not layout.text or layout.fill[()] == layout.fill_value  # or it is too wide

    def _ahead(self, box_bytes: int) -> int:
        return ranges.requests_ahead(box_bytes, self._file_bytes)

    def overhead_bytes(self, box_bytes: int) -> int:
        layout, sharding = self.layout, self.layout.sharding
        items = math.prod(layout.chunks)
        total = encoding_buffer_bytes(layout.chunks, self.dtype.itemsize, layout.codecs)
        total += layout.codecs.overhead_bytes(layout.chunk_bytes, items, encoding=True)
        cut_bytes = box_bytes if sharding is None else min(box_bytes, self._file_bytes)
        total = max(
            total,
            batch_encoding_bytes(layout.chunks, self.dtype.itemsize, layout.codecs, cut_bytes),
        )
        if sharding is not None:
            total += 4 * sharding.index_bytes + sharding.index_first * self._file_bytes
        return total + self._ahead(box_bytes) * self.folder.write_overhead_bytes(self._file_bytes)

    def traffic(self, box: Box) -> Traffic:
        chunks = math.prod(map(len, self.layout.grid.spans(box)))
        files = math.prod(map(len, Grid(self.shape, self.unit).spans(box)))
        return Traffic(chunks * self.layout.chunk_bytes, files)


def _stamp(stat: Stat | None) -> int:
    return int(digest(stat)[:15], 16)


def _shard(batches: Iterable[_Batch], sharding: Sharding) -> Parts:
    index = np.zeros((math.prod(sharding.counts), 2), "<u8")

    def chunks(offset: int) -> Iterator[bytes | memoryview]:
        for numbers, lengths, parts in batches:
            start = offset
            for part in parts or ():
                offset += len(part)
                yield part
            if lengths is None:
                index[numbers] = start, offset - start
            else:
                index[numbers] = np.stack([start + lengths.cumsum() - lengths, lengths], 1)

    held = list(map(bytes, chunks(sharding.index_bytes))) if sharding.index_first else []
    if not sharding.index_first:
        yield from chunks(0)
    index[index[:, 1] == 0] = NO_CHUNK
    yield sharding.index_codecs.encode(index.reshape(*sharding.counts, 2)) or b""
    yield from held

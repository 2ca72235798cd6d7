"""Find the chunks of an HDF5 dataset, so that they can be read outside h5py's global lock."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import cachetools
import h5py
import numpy as np

from draster._formats.hdf5 import filters
from draster._formats.hdf5.handles import has_unfiltered_edges, lists_chunks_truly, opened
from draster._formats.hdf5.source import LIBRARY_BYTES, SMALL_CHUNK_BYTES, DatasetSource
from draster._formats.hdf5.text import encoded
from draster._io.folder import Span
from draster._io.ranges import MERGED_READ_BYTES, read_overhead_bytes
from draster._regions.box import Box, Grid
from draster._storage.chunk_tables import NOT_STORED, ChunkTable, grid_parts
from draster._storage.chunked import Chunk, ChunkedSource, cells
from draster._storage.source import Source
from draster._storage.stored_file import FileSource, StoredFile

_ENTRY = np.dtype([("offset", np.int64), ("nbytes", np.uint32), ("skipped", np.uint32)])
_MAX_ENTRY_BYTES = 2**32 - 1
_INDEX_CACHE_BYTES = 8 * 2**20
_MAX_INDEXED_CHUNKS = _INDEX_CACHE_BYTES // _ENTRY.itemsize
_SMALL_INDEX_CHUNKS = 32  # an index this small is kept in its source, which saves opening the file


class _Index(NamedTuple):
    entries: bytes  # one for each chunk; a chunk that was never written has no bytes
    fill: bytes  # what h5py reads from such a chunk


def reads_by_chunk(dataset: h5py.Dataset, source: DatasetSource) -> bool:
    """Tell whether to fetch and decode the chunks ourselves: it must be right, and faster."""
    grid, itemsize = Grid(source.shape, source.chunks), source.dtype.itemsize
    chunk_bytes = math.prod(grid.cell) * itemsize
    if grid.size > _MAX_INDEXED_CHUNKS or chunk_bytes > _MAX_ENTRY_BYTES:
        return False
    if not filters.can_decode(source.pipeline, itemsize):
        return False
    if has_unfiltered_edges(dataset) or not lists_chunks_truly(dataset):
        return False
    plugin = any(f.code in (filters.BLOSC, filters.ZSTD) for f in source.pipeline)
    return chunk_bytes >= SMALL_CHUNK_BYTES or grid.size <= _SMALL_INDEX_CHUNKS or plugin


class ChunkSource(FileSource, ChunkedSource):
    """A chunked dataset whose chunks we fetch and decode ourselves, on any number of threads."""

    has_tables = True

    def __init__(self, dataset: h5py.Dataset, library: DatasetSource) -> None:
        super().__init__(library.file, library.name, library.shape, library.dtype, library.metadata)
        self.library, self.chunks, self.pipeline = library, library.chunks, library.pipeline
        self.folder, self.codecs = self.file.folder, filters.codecs_of(self.pipeline)
        self.compressed = bool(self.pipeline)
        self.ranged = not self.pipeline
        grid = Grid(self.shape, self.chunks)
        self.small_index = _index_of(dataset, grid) if grid.size <= _SMALL_INDEX_CHUNKS else None

    def layout_token(self) -> object:
        if self.remote and self.small_index is None:
            return None  # some process may hold the index of the file as it was
        return self.name, self.shape, self.dtype, self.chunks, self.pipeline, self.small_index

    def reference(self) -> Source:
        return self if filters.lacking(f.code for f in self.pipeline) else self.library.reference()

    def _indexed_file(self) -> StoredFile:
        """Return the file whose index to use. A local one is checked anew, as that is cheap."""
        return self.file if self.remote or self.small_index else StoredFile.of(*self.file[:2])

    def read(self, box: Box, out: np.ndarray) -> None:
        with self.unchanged():
            super().read(box, out)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        file = self._indexed_file()
        yield
        if file is not self.file:
            file.check_unchanged()

    def _index(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the entry of each chunk, and what one holds that was never written."""
        grid = Grid(self.shape, self.chunks)
        index = self.small_index or _cached_index(self._indexed_file(), self.name, grid)
        entries = np.frombuffer(index.entries, _ENTRY).reshape(grid.counts)
        return entries, np.ndarray((), self.dtype, index.fill) if index.fill else None

    def tables(self, box: Box, rows: int) -> Iterator[ChunkTable]:
        index, fill = self._index()
        for part in grid_parts(box, self.chunks, rows):
            entries = index[part.slices].reshape(-1)
            starts, lengths = entries["offset"].copy(), entries["nbytes"].astype(np.int64)
            unwritten = lengths == 0
            lengths[entries["skipped"] != 0] = 0  # their codecs are not the source's
            starts[unwritten] = lengths[unwritten] = NOT_STORED
            yield ChunkTable.in_file(part, self.file.key, starts, lengths, fill)

    def locate(self, box: Box) -> Iterator[Chunk]:
        entries, fill = self._index()
        most_bytes = filters.stored_limit(math.prod(self.chunks) * self.dtype.itemsize)
        for cell in cells(box, self.chunks):
            offset, nbytes, skipped = entries.item(cell.position)
            span = Span(self.file.key, offset, offset + nbytes) if nbytes else None
            codecs = filters.codecs_of(self.pipeline, skipped) if skipped else self.codecs
            chunk = Chunk(cell, span, codecs, fill)
            if nbytes > most_bytes:
                raise self.corrupt(chunk, f"it takes {nbytes:,} bytes")
            yield chunk

    def corrupt(self, chunk: Chunk, cause: object) -> Exception:
        start = Grid(self.shape, self.chunks).box(chunk.cell.position).start
        return OSError(f"{self.label}: the chunk at {start} is corrupt: {cause}")

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        index_bytes = 0 if self.small_index else LIBRARY_BYTES
        if self.ranged:
            one_bytes = read_overhead_bytes(self.file.folder, box_bytes, self.dtype.itemsize)
        else:
            one_bytes = MERGED_READ_BYTES + (1 + len(self.pipeline)) * chunk_bytes
        batch_bytes = self.batch_overhead_bytes(box_bytes) + self.remote * MERGED_READ_BYTES
        return index_bytes + max(one_bytes, batch_bytes)


def _index_of(dataset: h5py.Dataset, grid: Grid) -> _Index:
    entries = np.zeros(grid.counts, _ENTRY)

    def note(chunk: Any) -> None:
        position = tuple([at // n for at, n in zip(chunk.chunk_offset, grid.cell, strict=True)])
        if all(map(int.__lt__, position, entries.shape)):  # room may be set aside for growth
            size_bytes = min(chunk.size, _MAX_ENTRY_BYTES)
            entries[position] = chunk.byte_offset, size_bytes, chunk.filter_mask

    dataset.id.chunk_iter(note)
    fill = b""
    if not entries["nbytes"].all():
        unwritten = np.unravel_index(entries["nbytes"].argmin(), entries.shape)
        item = np.zeros((1,) * len(grid.cell), dataset.dtype)
        start = grid.box(tuple(map(int, unwritten))).start
        dataset.read_direct(item, tuple(slice(at, at + 1) for at in start))
        fill = item.tobytes()
    return _Index(entries.tobytes(), fill)


@cachetools.cached(
    cachetools.LRUCache(_INDEX_CACHE_BYTES, getsizeof=lambda index: max(len(index.entries), 2048)),
    key=lambda file, name, grid: (file.location, file.version, name, grid),
    condition=threading.Condition(),
)
def _cached_index(file: StoredFile, name: str, grid: Grid) -> _Index:
    with opened(file) as hdf5:
        return _index_of(hdf5[encoded(name)], grid)

"""Reading HDF5 datasets: by chunk offset where that is faster, else through h5py."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import cachetools
import h5py
import numpy as np

from draster._regions.box import Box, Grid, Shape
from draster._storage.buffers import copy
from draster._storage.excerpts import grid_traffic, read_overhead_bytes
from draster._storage.hdf5 import filters
from draster._storage.metadata import Metadata
from draster._storage.source import Traffic
from draster._storage.stored_file import MERGED_READ_BYTES, FileSource, StoredFile

# h5py takes some KiB of bookkeeping for each chunk that one call touches.
_CHUNKS_PER_CALL = 512
_METADATA_CACHE_BYTES = 2**18  # as on disk: an index of chunks takes many times that in memory
_LIBRARY_BYTES = 8 * 2**20
_TEXT_ITEM_BYTES = 128  # a Python string, besides its characters

_ENTRY = np.dtype([("offset", np.int64), ("nbytes", np.uint32), ("skipped", np.uint32)])
_INDEX_CACHE_BYTES = 8 * 2**20
MAX_INDEXED_CHUNKS = _INDEX_CACHE_BYTES // _ENTRY.itemsize
CARRIED_CHUNKS = 32  # an index this small is kept in its source, which saves opening the file


@contextlib.contextmanager
def opened(file: StoredFile) -> Iterator[h5py.File]:
    """The file in h5py, with errors that name it."""
    with (
        file.naming_errors(OSError, KeyError, RuntimeError),
        file.for_library() as handle,
        h5py.File(handle, "r", rdcc_nbytes=2**20) as hdf5,
    ):
        cache = hdf5.id.get_mdc_config()
        cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE_BYTES
        hdf5.id.set_mdc_config(cache)
        yield hdf5


def call_boxes(shape: Shape, chunks: Shape, box: Box) -> Iterator[Box]:
    """`box`, cut so that no part touches more chunks than h5py handles well in one call."""
    cell, room = list(shape), _CHUNKS_PER_CALL
    spans = Grid(shape, chunks).spans(box)
    for axis in reversed(range(len(shape))):
        if len(spans[axis]) > room:
            cell[axis] = chunks[axis] * room
        room = max(1, room // len(spans[axis]))
    grid = Grid(shape, tuple(cell))
    return (grid.box(position).intersect(box) for position in grid.touching(box))


def decoded_text(values: Any) -> np.ndarray:
    return np.strings.decode(np.asarray(values, object).astype("S"), "utf-8", "replace")


class DatasetSource(FileSource):
    """Any dataset, read by h5py, one thread at a time.

    `shape` may exceed the stored one: a NetCDF variable that is shorter than its unlimited
    dimension ends in fill values.
    """

    def __init__(
        self,
        file: StoredFile,
        dataset: h5py.Dataset,
        name: str,
        shape: Shape,
        dtype: np.dtype[Any],
        metadata: Metadata,
        pipeline: tuple[filters.Filter, ...],
    ) -> None:
        super().__init__(file, name, shape, dtype, metadata)
        self.pipeline = pipeline
        stored_shape = dataset.shape or ()
        self.stored_shape = stored_shape + shape[len(stored_shape) :]
        self.ranged = dataset.chunks is None
        if dataset.chunks:
            self.chunks = dataset.chunks + shape[len(stored_shape) :]
        self.compressed = bool(pipeline)

    def probe(self) -> None:
        super().probe()
        if not filters.in_h5py(self.pipeline):
            try:
                import hdf5plugin  # noqa: F401  (registers more filters)
            except ImportError as error:
                raise ImportError(
                    f"{self.name!r} in {self.label} is stored with a filter that h5py lacks: "
                    "pip install hdf5plugin"
                ) from error

    def read(self, box: Box, out: np.ndarray) -> None:
        self.probe()
        stored = box.intersect(Box.whole(self.stored_shape))
        text = self.dtype.kind == "U"
        with opened(self.file) as hdf5:
            dataset = hdf5[self.name]
            if stored != box:
                out[...] = decoded_text(dataset.fillvalue or b"") if text else dataset.fillvalue
            if not stored.size:
                return
            for part in call_boxes(self.shape, self.chunks, stored):
                there = part.relative_to(box.start).slices
                if text:
                    out[there] = decoded_text(dataset[part.slices])
                elif dataset.dtype.subdtype:  # items that are arrays, which we show as more axes
                    items = dataset[part.slices[: dataset.ndim]]
                    out[there] = items[(..., *part.slices[dataset.ndim :])]
                elif part == box and box.shape:
                    dataset.read_direct(out, part.slices)
                else:
                    out[there] = dataset[part.slices]

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = 0 if self.ranged else math.prod(self.chunks) * self.dtype.itemsize
        strings = box_bytes // self.dtype.itemsize if self.dtype.kind == "U" else 0
        return _LIBRARY_BYTES + 3 * chunk_bytes + 2 * box_bytes + strings * _TEXT_ITEM_BYTES

    def traffic(self, box: Box) -> Traffic:
        if self.ranged:
            return Traffic(box.size * self.dtype.itemsize, math.prod(box.shape[:-1]))
        nbytes, count = super().traffic(box)
        return Traffic(nbytes, 1 + count // 16)  # a small chunk costs far less than a file


class ChunkSource(FileSource):
    """A chunked dataset whose chunks we fetch and decode ourselves, on any number of threads."""

    def __init__(
        self,
        file: StoredFile,
        dataset: h5py.Dataset,
        name: str,
        shape: Shape,
        dtype: np.dtype[Any],
        metadata: Metadata,
        pipeline: tuple[filters.Filter, ...],
    ) -> None:
        super().__init__(file, name, shape, dtype, metadata)
        self.chunks = dataset.chunks
        self.pipeline = pipeline
        self.compressed = bool(pipeline)
        self.ranged = not pipeline
        self.fill = np.asarray(dataset.fillvalue, dtype).tobytes()
        grid = Grid(shape, self.chunks)
        self.carried = _index_of(dataset, grid).tobytes() if grid.size <= CARRIED_CHUNKS else None

    def read(self, box: Box, out: np.ndarray) -> None:
        grid = Grid(self.shape, self.chunks)
        if self.carried is None:
            index = _cached_index(self.file, self.name, grid)
        else:
            index = np.frombuffer(self.carried, _ENTRY).reshape(grid.counts)
        entries = index[tuple(slice(span.start, span.stop) for span in grid.spans(box))].ravel()
        # Fetched as the loop asks for them, so never when chunks are read by range.
        stored = self.file.read_ranges([(at, n) for at, n, _ in entries.tolist() if n])
        by_range = []
        for position, (offset, nbytes, skipped) in zip(
            grid.touching(box), entries.tolist(), strict=True
        ):
            cell = grid.box(position)
            part = cell.intersect(box)
            here, there = part.relative_to(cell.start), out[part.relative_to(box.start).slices]
            if not nbytes:
                there[...] = np.frombuffer(self.fill, self.dtype)[0]
            elif self.ranged:
                by_range.append((offset, here, there))
            else:
                copy(there, self._decoded(next(stored), skipped, cell)[here.slices])
        self.file.read_boxes(self.chunks, by_range)

    def _decoded(self, data: memoryview, skipped: int, cell: Box) -> np.ndarray:
        itemsize = self.dtype.itemsize
        try:
            chunk = filters.decode(
                data, self.pipeline, skipped, math.prod(self.chunks) * itemsize, itemsize
            )
        except (RuntimeError, ValueError) as error:
            raise OSError(f"{self.label}: the chunk at {cell.start} is corrupt: {error}") from error
        return np.frombuffer(chunk, self.dtype).reshape(self.chunks)

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        index_bytes = 0 if self.carried else _LIBRARY_BYTES
        if self.ranged:
            itemsize = self.dtype.itemsize
            return index_bytes + read_overhead_bytes(self.file.folder, box_bytes, itemsize)
        return index_bytes + MERGED_READ_BYTES + (1 + len(self.pipeline)) * chunk_bytes

    def traffic(self, box: Box) -> Traffic:
        if self.ranged:
            return grid_traffic(self.file.folder, box, self.chunks, self.dtype.itemsize)
        return super().traffic(box)


def _index_of(dataset: h5py.Dataset, grid: Grid) -> np.ndarray:
    """Where each chunk lies. One that was never written has no bytes."""
    index = np.zeros(grid.counts, _ENTRY)

    def note(chunk: Any) -> None:
        position = tuple([at // n for at, n in zip(chunk.chunk_offset, grid.cell, strict=True)])
        index[position] = chunk.byte_offset, chunk.size, chunk.filter_mask

    dataset.id.chunk_iter(note)
    return index


@cachetools.cached(
    cachetools.LRUCache(_INDEX_CACHE_BYTES, getsizeof=lambda index: max(index.nbytes, 2048)),
    key=lambda file, name, grid: (file.location, file.version, name, grid),
    condition=threading.Condition(),
)
def _cached_index(file: StoredFile, name: str, grid: Grid) -> np.ndarray:
    with opened(file) as hdf5:
        return _index_of(hdf5[name], grid)

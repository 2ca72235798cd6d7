"""Read any HDF5 dataset through h5py."""

from __future__ import annotations

import copy
import math
import resource
import threading
from collections.abc import Iterator
from typing import Any

import cachetools
import h5py
import numpy as np
import psutil

from draster._formats.hdf5 import filters
from draster._formats.hdf5.handles import has_unfiltered_edges, opened
from draster._formats.hdf5.reach import Reach
from draster._formats.hdf5.text import encoded, read_text
from draster._io.buffers import as_bytes
from draster._regions.box import Box, Grid, Shape
from draster._storage.metadata import Metadata
from draster._storage.source import Source, StaleSourceError, Traffic
from draster._storage.stored_file import FileSource, StoredFile

LIBRARY_BYTES = 8 * 2**20
# Below this, h5py's C loop over the chunks beats ours on two threads.
SMALL_CHUNK_BYTES = 16 * 2**10

# h5py takes some KiB of bookkeeping for each chunk that one call touches.
_CHUNKS_PER_CALL = 512
_TEXT_ITEM_BYTES = 192  # a string as bytes and as str, besides its characters
_SPARE_FILES = 16


def call_boxes(shape: Shape, chunks: Shape, box: Box) -> Iterator[Box]:
    """Cut `box` so that no part touches more chunks than h5py handles well in one call."""
    cell, room = list(shape), _CHUNKS_PER_CALL
    spans = Grid(shape, chunks).spans(box)
    for axis in reversed(range(len(shape))):
        if len(spans[axis]) > room:
            cell[axis] = chunks[axis] * room
        room = max(1, room // len(spans[axis]))
    grid = Grid(shape, tuple(cell))
    return (grid.box(position).intersect(box) for position in grid.touching(box))


class DatasetSource(FileSource):
    """Any dataset, read by h5py, one thread at a time.

    `shape` may exceed the stored one: a NetCDF variable that is shorter than its unlimited
    dimension ends in `tail` values.
    """

    tail: Any = None
    needed_filters: frozenset[int] = frozenset()
    checks_chunks = True

    def __init__(
        self,
        file: StoredFile,
        dataset: h5py.Dataset,
        name: str,
        shape: Shape,
        dtype: np.dtype[Any],
        metadata: Metadata,
        reach: Reach,
    ) -> None:
        super().__init__(file, name, shape, dtype, metadata)
        self.pipeline = filters.pipeline_of(dataset)
        stored_shape = dataset.shape or ()
        self.stored_shape = stored_shape + shape[len(stored_shape) :]
        self.ranged = dataset.chunks is None
        if dataset.chunks:
            self.chunks = dataset.chunks + shape[len(stored_shape) :]
        self.compressed = bool(self.pipeline)
        self.found = reach.found
        others = {other.location: other for other in map(StoredFile.at, set(self.found.values()))}
        self.add_files(others[location] for location in sorted(others))

    def check_current(self) -> None:
        super().check_current()
        # Where HDF5 looks depends on the working directory and the environment.
        for search, path in self.found.items():
            if search.find() != path:
                raise StaleSourceError(f"the place of {search.name!r}, a part of {self.label},")

    def probe(self) -> None:
        super().probe()
        if filters.lacking(self.needed_filters):
            raise ImportError(
                f"{self.name!r} in {self.label} is stored with a filter that h5py lacks: "
                "pip install hdf5plugin"
            )

    def layout_token(self) -> object:
        shapes = self.shape, self.stored_shape, self.chunks
        return self.name, shapes, self.dtype, self.pipeline, repr(self.tail), self.other_files

    def reference(self) -> Source:
        """Return a copy that leaves the chunks to h5py alone: the job has checked them."""
        source = copy.copy(self)
        source.checks_chunks = False
        return source

    def read(self, box: Box, out: np.ndarray) -> None:
        self.probe()
        stored, text = box.intersect(Box.whole(self.stored_shape)), self.dtype.kind == "U"
        as_bytes(out)[:] = 0  # where there is no chunk and no fill, HDF5 leaves memory as it is
        if stored != box and self.tail is not None:
            out[...] = self.tail
        if not stored.size:
            return
        with opened(self.file) as hdf5:
            dataset = hdf5[encoded(self.name)]
            rank = dataset.ndim  # items that are arrays show as more axes
            if self.checks_chunks:
                check_chunks(self.file, self.name, dataset, Box(*(c[:rank] for c in stored)))
            for part in call_boxes(self.shape, self.chunks, stored):
                if part == box and rank == len(box.shape) > 0 and not text:
                    # The dataset's dtype says how its text or dates are stored.
                    dataset.read_direct(out.view(dataset.dtype), part.slices)
                    continue
                items = Box(part.start[:rank], part.stop[:rank])
                values: Any = read_text(dataset, items) if text else dataset[items.slices]
                if dataset.dtype.subdtype:
                    values = values[(..., *part.slices[rank:])]
                part.relative_to(box.start).of(out)[...] = values
            if self.found and dataset.is_virtual:
                _check_spare_files()

    def overhead_bytes(self, box_bytes: int) -> int:
        text = self.dtype.kind == "U"
        itemsize = filters.TEXT_ITEM_BYTES if text else self.dtype.itemsize
        chunk_bytes = 0 if self.ranged else math.prod(self.chunks) * itemsize
        strings = box_bytes // self.dtype.itemsize if text else 0
        return LIBRARY_BYTES + 3 * chunk_bytes + 2 * box_bytes + strings * _TEXT_ITEM_BYTES

    def traffic(self, box: Box) -> Traffic:
        if self.ranged:
            return Traffic(box.size * self.dtype.itemsize, math.prod(box.shape[:-1]))
        nbytes, count = super().traffic(box)
        return Traffic(nbytes, 1 + count // 16)  # a small chunk costs far less than a file


def _check_spare_files() -> None:
    """Raise `OSError` near the limit of open files, where HDF5 reads a virtual part as fill."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < psutil.Process().num_fds() + _SPARE_FILES:
        raise OSError(f"its parts need more than {limit} open files: raise `ulimit -n`")


def check_chunks(file: StoredFile, name: str, dataset: h5py.Dataset, box: Box) -> None:
    """Raise OSError for a chunk in `box` that h5py would read or inflate far past its size."""
    for part, inner in Reach(remote=False).parts(dataset, box) if dataset.is_virtual else ():
        if part.chunks or part.is_virtual:
            own = part.id.fileno == dataset.id.fileno
            _check_part(file if own else StoredFile.at(part.file.filename), part.name, part, inner)
    pipeline = filters.pipeline_of(dataset)
    if not pipeline:
        return
    nbytes = filters.chunk_bytes(dataset)
    # Deflate and LZF make at most 1,032 bytes of one, so a short chunk can do no harm.
    codes = filters.compressors_in(pipeline)
    bounded = codes in ([], [filters.DEFLATE], [filters.LZF])
    small = bounded and nbytes < SMALL_CHUNK_BYTES
    if small and _longest_chunk(file, name, dataset) <= SMALL_CHUNK_BYTES:
        return
    grid, buffer = Grid(dataset.shape, dataset.chunks), np.empty(filters.stored_limit(nbytes), "u1")
    raw_edges = has_unfiltered_edges(dataset)
    for cell in map(grid.box, grid.touching(box)):
        try:
            skipped, data = dataset.id.read_direct_chunk(cell.start, out=buffer)
        except (OSError, RuntimeError, ValueError):
            # Either it does not fit, or it was never written. Other faults are met in reading.
            if (most := _longest_chunk(file, name, dataset)) > buffer.size:
                raise OSError(f"it is corrupt: a chunk of {nbytes:,} bytes has {most:,}") from None
            continue
        try:
            if not (raw_edges and cell.shape != grid.cell):
                filters.check_inflation(data, pipeline, skipped, nbytes)
        except Exception as error:  # each codec has errors of its own
            raise OSError(f"the chunk at {cell.start} is corrupt: {error}") from error


# Many reads may lead to the same box of a part, where a mapping is not a plain shift.
_check_part = cachetools.cached(
    cachetools.LRUCache(1024),
    key=lambda file, name, _, box: (file.location, file.version, name, box),
    condition=threading.Condition(),
)(check_chunks)


@cachetools.cached(
    cachetools.LRUCache(1024),
    key=lambda file, name, _: (file.location, file.version, name),
    condition=threading.Condition(),
)
def _longest_chunk(file: StoredFile, name: str, dataset: h5py.Dataset) -> int:
    longest = 0

    def note(chunk: Any) -> None:
        nonlocal longest
        longest = max(longest, chunk.size)

    dataset.id.chunk_iter(note)
    return longest

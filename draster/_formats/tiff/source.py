"""Read TIFF images, by our own offsets or, to verify those, by tifffile's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tifffile

from draster._formats.tiff.segments import PageSource, segment_grid
from draster._io.ranges import MERGED_READ_BYTES
from draster._io.runs import byte_offset
from draster._regions.box import Box, Grid, Shape, c_strides, contiguous_boxes
from draster._storage.metadata import Metadata
from draster._storage.planes import PlanesSource, split_box
from draster._storage.reference import LibrarySource
from draster._storage.source import Source, Traffic, digest
from draster._storage.stored_file import FileSource, StoredFile

# We check for ourselves what it logs, and raise.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_TAG_BYTES = 200  # for each strip or tile: its offset and length, on the first page and one more
_ReadPage = Callable[[PageSource, Box, np.ndarray], None]


class Page(NamedTuple):
    file: StoredFile
    number: int
    offset: int  # of its directory of tags


@contextlib.contextmanager
def opened(file: StoredFile, **flags: Any) -> Iterator[tifffile.TiffFile]:
    """Open the file in tifffile, with errors that name it."""
    with (
        file.naming_errors(Exception),  # a corrupt file raises all kinds, from every codec
        file.for_library() as handle,
        tifffile.TiffFile(handle, **flags) as tiff,
    ):
        yield tiff
        if tiff.pages:
            _forget(tiff.pages.first)


def _forget(page: Any) -> None:
    """Free a page's tags. They can take megabytes, and tifffile's cycles would keep them long."""
    vars(page).clear()


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


class PlainSource(PlanesSource):
    """Pages that are each one uncompressed run, or a whole image that is one."""

    pages: Sequence[Page] = ()  # the one whose tags locate each of `offsets`

    def reference(self) -> Source:
        # ScanImage's pages past 2 GiB have no tags to read again.
        tagged = self.pages and all(page.offset for page in self.pages)
        return _reference(self, self._read_with_tifffile) if tagged else self

    def _read_with_tifffile(self, box: Box, out: np.ndarray) -> None:
        numbers, part = split_box(box, self.outer_shape)
        piece = next(contiguous_boxes(self.plane_shape, MERGED_READ_BYTES // self.dtype.itemsize))
        grid, strides = Grid(self.plane_shape, piece.shape), c_strides(self.plane_shape)
        with opened(self.file, is_scanimage=False) as tiff:
            for number, plane in zip(numbers, out.reshape(-1, *part.shape), strict=True):
                page = _load(tiff, self.pages[number])
                if not page.is_final or page.dtype != self.dtype:
                    raise ValueError(f"page {page.index} is stored unlike the others in its image")
                for cell in map(grid.box, grid.touching(part)):
                    skipped_bytes = byte_offset(cell, strides) * self.dtype.itemsize
                    tiff.filehandle.seek(page.dataoffsets[0] + skipped_bytes)
                    values = tiff.filehandle.read_array(tiff.byteorder + page.dtype.char, cell.size)
                    _place(values.reshape(cell.shape), cell, plane, part)


def _reference(source: Source, read: Callable[[Box, np.ndarray], None]) -> Source:
    return LibrarySource(source, read, whole_boxes=True, library_bytes=0)


def _place(values: np.ndarray, held: Box, out: np.ndarray, wanted: Box) -> None:
    both = held.intersect(wanted)
    out[both.relative_to(wanted.start).slices] = values[both.relative_to(held.start).slices]


class PagesSource(FileSource):
    """Pages of strips or tiles. Those can number millions, so each read loads the tags again."""

    def __init__(
        self,
        name: str,
        pages: Sequence[Page],
        outer_shape: Shape,
        page_shape: Shape,
        stored: Sequence[Any],
        metadata: Metadata,
    ) -> None:
        first = stored[0].keyframe
        assert first.dtype is not None
        super().__init__(pages[0].file, name, outer_shape + page_shape, first.dtype, metadata)
        self.add_files({page.file.location: page.file for page in pages}.values())
        self.pages, self.outer_shape, self.page_shape = pages, outer_shape, page_shape
        self.tags_digest = digest([_tags_digest(page) for page in stored])
        self.compressed = first.compression != 1
        grid = segment_grid(first)
        self.segment_bytes = math.prod(grid.cell) * self.dtype.itemsize
        self.tags_bytes = _TAG_BYTES * math.prod(grid.counts)
        # Pairs each axis of `page_shape` with tifffile's. Empty for a page stored in another
        # shape than it is given, which is then decoded whole.
        self.paired_axes: list[tuple[int, int]] = []
        ours, theirs = _long_axes(page_shape), _long_axes(first.shaped)
        if [page_shape[i] for i in ours] == [first.shaped[i] for i in theirs]:
            self.paired_axes = list(zip(ours, theirs, strict=True))
        cell = list(page_shape)
        for our, their in self.paired_axes:
            cell[our] = min(cell[our], grid.cell[their])
        self.chunks = (1,) * len(outer_shape) + tuple(cell)

    def read(self, box: Box, out: np.ndarray, read_page: _ReadPage = PageSource.read) -> None:
        numbers, part = split_box(box, self.outer_shape)
        planes = zip(map(self.pages.__getitem__, numbers), out.reshape(-1, part.size), strict=True)
        for file, run in itertools.groupby(planes, lambda plane: plane[0].file):
            with opened(file, is_scanimage=False) as tiff:
                for page, plane in run:
                    self._read_page(file, loaded := _load(tiff, page), part, plane, read_page)
                    if loaded is not tiff.pages.first:
                        _forget(loaded)

    def _read_page(
        self, file: StoredFile, page: Any, part: Box, out: np.ndarray, read_page: _ReadPage
    ) -> None:
        if page.dtype != self.dtype or page.size != math.prod(self.page_shape):
            raise ValueError(
                f"page {page.index} is {page.dtype} {page.shape}, unlike the others in its image"
            )
        start, stop = [0] * 5, list(page.shaped)
        if self.paired_axes:
            for our, their in self.paired_axes:
                start[their], stop[their] = part.start[our], part.stop[our]
            box = Box(tuple(start), tuple(stop))
            read_page(PageSource(file, page), box, out.reshape(box.shape))
        else:
            whole = np.empty(page.shaped, self.dtype)
            read_page(PageSource(file, page), Box.whole(page.shaped), whole)
            out.reshape(part.shape)[...] = whole.reshape(self.page_shape)[part.slices]

    def layout_token(self) -> object:
        pages = [(page.file.location, page.number, page.offset) for page in self.pages]
        return pages, self.outer_shape, self.page_shape, self.dtype, self.tags_digest

    def reference(self) -> Source:
        return _reference(self, functools.partial(self.read, read_page=_read_with_tifffile))

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        return 2 * MERGED_READ_BYTES + chunk_bytes + 3 * self.segment_bytes + self.tags_bytes

    def traffic(self, box: Box) -> Traffic:
        # Neighbouring strips are fetched together, so what costs is each page.
        return Traffic(super().traffic(box).nbytes, math.prod(box.shape[: len(self.outer_shape)]))


def _read_with_tifffile(source: PageSource, box: Box, out: np.ndarray) -> None:
    """Let tifffile fetch each strip or tile, and say where in the page it belongs."""
    out[...] = source.nodata
    for position in source.grid.touching(box):
        number = int(np.ravel_multi_index(position, source.grid.counts))
        offset, length = source.extent(number)
        for data, _ in source.page.parent.filehandle.read_segments([offset], [length]):
            if data is not None:
                values, start = source.decode(data, number)
                held = Box(start, tuple(map(operator.add, start, (1, *values.shape))))
                _place(values[None], held, out, box)


def _tags_digest(page: Any) -> str:
    key = page.keyframe
    return digest(
        (page.dataoffsets, page.databytecounts, page.jpegtables, page.parent.byteorder),
        (key.shaped, key.rowsperstrip, key.tiledepth, key.tilelength, key.tilewidth),
        (key.compression, key.predictor, key.fillorder, key.bitspersample, key.sampleformat),
        (key.photometric, key.extrasamples, key.subsampling, key.nodata),
    )


def _load(tiff: tifffile.TiffFile, page: Page) -> Any:
    # tifffile repairs these formats' tags as it opens them.
    if (tiff.is_lsm or tiff.is_ndpi) and (found := tiff.pages[page.number]).offset == page.offset:
        if isinstance(found, tifffile.TiffPage):
            return found
        repaired = found.aspage()
        repaired.dataoffsets, repaired.databytecounts = found.dataoffsets, found.databytecounts
        return repaired
    if page.offset == tiff.pages.first.offset:
        return tiff.pages.first
    tiff.filehandle.seek(page.offset)
    return tifffile.TiffPage(tiff, page.number)

"""TIFF pages that are compressed, tiled or spread over files, decoded strip by strip."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tifffile

from draster._regions.box import Box, Grid, Shape
from draster._storage.metadata import Metadata
from draster._storage.planes import split_box
from draster._storage.source import Traffic
from draster._storage.stored_file import MERGED_READ_BYTES, FileSource, StoredFile

# We check for ourselves what it logs, and raise.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Page(NamedTuple):
    file: StoredFile
    number: int
    offset: int  # of its directory of tags


@contextlib.contextmanager
def opened(file: StoredFile, **flags: Any) -> Iterator[tifffile.TiffFile]:
    """The file in tifffile, with errors that name it."""
    with (
        file.naming_errors(Exception),  # a corrupt file raises all kinds, from every codec
        file.for_library() as handle,
        tifffile.TiffFile(handle, **flags) as tiff,
    ):
        yield tiff


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


def _segment_grid(page: tifffile.TiffPage) -> Grid:
    """The strips or tiles, over tifffile's five axes: planar sample, z, y, x, pixel sample."""
    _, _, height, width, samples = page.shaped
    if page.is_tiled:
        return Grid(page.shaped, (1, page.tiledepth, page.tilelength, page.tilewidth, samples))
    return Grid(page.shaped, (1, 1, min(page.rowsperstrip, height) or height, width, samples))


class PagesSource(FileSource):
    """Holds where each page's tags are and reads them again, as strips can number millions."""

    def __init__(
        self,
        name: str,
        pages: Sequence[Page],
        outer_shape: Shape,
        page_shape: Shape,
        first: tifffile.TiffPage,
        metadata: Metadata,
    ) -> None:
        assert first.dtype is not None
        super().__init__(pages[0].file, name, outer_shape + page_shape, first.dtype, metadata)
        self.add_files({page.file.location: page.file for page in pages}.values())
        self.pages, self.outer_shape, self.page_shape = pages, outer_shape, page_shape
        self.compressed = first.compression != 1
        grid = _segment_grid(first)
        self.segment_bytes = math.prod(grid.cell) * self.dtype.itemsize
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

    def read(self, box: Box, out: np.ndarray) -> None:
        numbers, part = split_box(box, self.outer_shape)
        planes = zip(map(self.pages.__getitem__, numbers), out.reshape(-1, part.size), strict=True)
        for file, run in itertools.groupby(planes, lambda plane: plane[0].file):
            with opened(file, is_scanimage=False) as tiff:
                for page, plane in run:
                    self._read_page(file, _load(tiff, page), part, plane)

    def _read_page(
        self, file: StoredFile, page: tifffile.TiffPage, part: Box, out: np.ndarray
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
            _decode(file, page, box, out.reshape(box.shape))
        else:
            whole = np.empty(page.shaped, self.dtype)
            _decode(file, page, Box.whole(page.shaped), whole)
            out.reshape(part.shape)[...] = whole.reshape(self.page_shape)[part.slices]

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        return 2 * MERGED_READ_BYTES + chunk_bytes + 3 * self.segment_bytes

    def traffic(self, box: Box) -> Traffic:
        # Neighbouring strips are fetched together, so what costs is each page.
        return Traffic(super().traffic(box).nbytes, math.prod(box.shape[: len(self.outer_shape)]))


def _load(tiff: tifffile.TiffFile, page: Page) -> Any:
    if tiff.is_lsm or tiff.is_ndpi:  # tifffile repairs their tags as it opens them
        found = tiff.pages[page.number]
        if isinstance(found, tifffile.TiffPage):
            return found
        repaired = found.aspage()
        repaired.dataoffsets, repaired.databytecounts = found.dataoffsets, found.databytecounts
        return repaired
    if page.offset == tiff.pages.first.offset:
        return tiff.pages.first
    tiff.filehandle.seek(page.offset)
    return tifffile.TiffPage(tiff, page.number)


def _decode(file: StoredFile, page: tifffile.TiffPage, box: Box, out: np.ndarray) -> None:
    grid = _segment_grid(page)
    numbers = list(split_box(_cells(grid, box), grid.counts)[0])
    ranges = [(page.dataoffsets[i], page.databytecounts[i]) for i in numbers]
    stored = file.read_ranges(filter(all, ranges))
    for number, position, extent in zip(numbers, grid.touching(box), ranges, strict=True):
        cell = grid.box(position)
        part = cell.intersect(box)
        there = out[part.relative_to(box.start).slices]
        if not all(extent):  # a sparse file leaves out empty tiles
            there[...] = page.nodata
            continue
        data: Any = next(stored)
        segment = page.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        assert segment[0] is not None
        there[0] = segment[0][part.relative_to(cell.start).slices[1:]]


def _cells(grid: Grid, box: Box) -> Box:
    spans = grid.spans(box)
    return Box(tuple(span.start for span in spans), tuple(span.stop for span in spans))

"""Reading boxes of a Zarr array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from draster._regions.box import Box, Grid, c_strides
from draster._storage import buffers, excerpts
from draster._storage.folder import Folder, Span
from draster._storage.metadata import Metadata
from draster._storage.source import Source, StaleSourceError, Traffic, digest
from draster._storage.zarr.cells import Cell, cells
from draster._storage.zarr.layout import NO_CHUNK, Layout


class _Stored(NamedTuple):
    """Where a wanted chunk lies."""

    span: Span
    cell: Cell


class ZarrSource(Source):
    """`marker` is the metadata file. Without it, a missing chunk is lost, not left out."""

    def __init__(
        self, folder: Folder, layout: Layout, metadata: Metadata, marker: str | None
    ) -> None:
        self.folder, self.layout, self.metadata, self.marker = folder, layout, metadata, marker
        self.label, self.locations = folder.location, (folder.location,)
        self.shape, self.dtype, self.chunks = layout.shape, layout.dtype, layout.chunks
        self.remote = folder.remote
        self.ranged = layout.chain.raw
        self.compressed = not self.ranged

    def read(self, box: Box, out: np.ndarray) -> None:
        missing = False

        def fill(dst: np.ndarray) -> None:
            nonlocal missing
            missing = True
            dst[...] = self.layout.fill

        def present() -> Iterator[_Stored]:
            for span, cell in self._locate(box):
                if span is None:
                    fill(out[cell.in_box])
                else:
                    yield _Stored(span, cell)

        read = self._read_ranges if self.ranged else self._decode_chunks
        for dst in read(present(), out):
            fill(dst)
        if missing:
            self.probe()

    def _locate(self, box: Box) -> Iterator[tuple[Span | None, Cell]]:
        layout, sharding = self.layout, self.layout.sharding
        if sharding is None:
            for cell in cells(box, layout.chunks):
                yield Span(layout.key(cell.position)), cell
            return
        files = Grid(layout.shape, layout.file_shape)
        size = sharding.index_bytes
        bounds = (0, size) if sharding.index_first else (-size, None)
        spans = (Span(layout.key(position), *bounds) for position in files.touching(box))
        indexes = self.folder.read_many(
            spans, excerpts.requests_ahead(box.size * self.dtype.itemsize, size)
        )
        for position, data in zip(files.touching(box), indexes, strict=True):
            key = layout.key(position)
            index = np.full((*sharding.counts, 2), NO_CHUNK, "<u8")
            if data is not None:
                with _blaming(self.folder, key):
                    sharding.index_chain.decode(data, index)
            for cell in cells(files.box(position).intersect(box), layout.chunks, box.start):
                place = tuple(map(int.__mod__, cell.position, sharding.counts))
                start, length = index[place].tolist()
                yield None if start == NO_CHUNK else Span(key, start, start + length), cell

    def _read_ranges(self, chunks: Iterator[_Stored], out: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the views whose chunks are missing."""
        layout, chunk_bytes = self.layout, self.layout.chunk_bytes
        strides = c_strides(layout.in_stored_order(layout.chunks), self.dtype.itemsize)

        def excerpt(span: Span, cell: Cell) -> excerpts.Excerpt:
            start = layout.in_stored_order(cell.start)
            offset = span.start + sum(map(int.__mul__, start, strides))
            dst = out[cell.in_box].transpose(layout.order)
            if span.stop is None:
                return excerpts.Excerpt(span.key, offset, strides, dst, chunk_bytes)
            excerpts.check_size(self.folder.locate(span.key), span.stop - span.start, chunk_bytes)
            return excerpts.Excerpt(span.key, offset, strides, dst)

        for lost in excerpts.read_excerpts(
            self.folder, itertools.starmap(excerpt, chunks), out.nbytes
        ):
            self._check_unsharded(lost.key)
            yield lost.out

    def _decode_chunks(self, chunks: Iterator[_Stored], out: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the views whose chunks are missing."""
        layout = self.layout
        stored_shape = layout.in_stored_order(layout.chunks)
        buffer: Any = None
        for (span, cell), data in self._fetch(chunks, out.nbytes):
            dst = out[cell.in_box].transpose(layout.order)
            if data is None:
                self._check_unsharded(span.key)
                yield dst
                continue
            direct = dst.shape == stored_shape and dst.flags.c_contiguous
            if not direct and buffer is None:
                buffer = np.empty(stored_shape, self.dtype)
            with _blaming(self.folder, span.key):
                layout.chain.decode(data, dst if direct else buffer)
            del data  # before the next chunk's bytes are read
            if direct:
                continue
            src = buffer[tuple([cell.in_cell[axis] for axis in layout.order]) or ...]
            if self.dtype.hasobject:
                dst[...] = src
            else:
                buffers.copy(dst, src)

    def _fetch(
        self, chunks: Iterator[_Stored], box_bytes: int
    ) -> Iterator[tuple[_Stored, memoryview | None]]:
        """The bytes of each chunk. Neighbours in a shard share a request."""
        limit_bytes = self._request_bytes(box_bytes)
        wanted, sent = itertools.tee(_adjoining(chunks, limit_bytes))
        spans = (group[0].span._replace(stop=group[-1].span.stop) for group in sent)
        answers = self.folder.read_many(spans, excerpts.requests_ahead(box_bytes, limit_bytes))
        for group in wanted:
            data, first = next(answers), group[0].span.start
            for stored in group:
                _, start, stop = stored.span
                part = slice(start - first, stop and stop - first)
                yield stored, None if data is None else memoryview(data)[part]
            del data

    def _request_bytes(self, box_bytes: int) -> int:
        if self.layout.sharding is None:
            return self.layout.chunk_bytes
        return max(self.layout.chunk_bytes, min(box_bytes, 2**22 if self.remote else 2**18))

    def _check_unsharded(self, key: str) -> None:
        if self.layout.sharding is not None:
            raise OSError(f"{self.folder.locate(key)} was removed while it was being read")

    def probe(self) -> None:
        if self.marker is not None:
            self.folder.require(self.marker)

    def check_current(self) -> None:
        if self.marker and not self.layout.still_reads(self.folder.read(self.marker)):
            self.probe()  # says so if it is gone
            raise StaleSourceError(self.label)

    def fingerprint(self) -> str:
        marker = self.marker and self.folder.require(self.marker)
        self.check_current()
        # A sum does not depend on the order of the listing, which need not be held.
        files = (file for file in self.folder.scan() if not file[0].endswith(".DS_Store"))
        return digest(self.label, marker, sum(int(digest(file), 16) for file in files))

    def overhead_bytes(self, box_bytes: int) -> int:
        layout = self.layout
        total = 0 if layout.sharding is None else 4 * layout.sharding.index_bytes
        if self.ranged:
            return total + excerpts.read_overhead_bytes(self.folder, box_bytes, self.dtype.itemsize)
        items, chunk_bytes = math.prod(layout.chunks), layout.chunk_bytes
        total += chunk_bytes + layout.chain.overhead_bytes(chunk_bytes, items, encoding=False)
        request_bytes = self._request_bytes(box_bytes)
        if self.remote:
            ahead = excerpts.requests_ahead(box_bytes, request_bytes)
            return total + excerpts.REMOTE_COPIES * ahead * request_bytes
        return total + 2 * (request_bytes - chunk_bytes)

    def traffic(self, box: Box) -> Traffic:
        layout = self.layout
        if self.ranged:
            stored = Box(*map(layout.in_stored_order, box))
            cell = layout.in_stored_order(layout.chunks)
            return excerpts.grid_traffic(self.folder, stored, cell, self.dtype.itemsize)
        return super().traffic(box)


def _adjoining(chunks: Iterator[_Stored], limit_bytes: int) -> Iterator[list[_Stored]]:
    """Group the chunks that follow one another in a file, up to `limit_bytes` at a time."""
    group: list[_Stored] = []
    for stored in chunks:
        key, start, stop = stored.span
        if group:
            last = group[-1].span
            follows = key == last.key and start == last.stop
            if not follows or stop is None or stop - group[0].span.start > limit_bytes:
                yield group
                group = []
        group.append(stored)
    if group:
        yield group


class _blaming:
    """Names the file in whatever error a codec raises on bad bytes."""

    def __init__(self, folder: Folder, key: str) -> None:
        self.folder, self.key = folder, key

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            path = self.folder.locate(self.key)
            raise ValueError(f"{path} is truncated or corrupt: {error}") from error


def longest_string(source: ZarrSource) -> int:
    """The width that holds every string of a text array. Reads it, one chunk at a time."""
    grid, longest = source.layout.grid, 1
    for position in grid.touching(Box.whole(source.shape)):
        box = grid.box(position)
        strings = np.empty(box.shape, object)
        source.read(box, strings)
        longest = max(longest, *map(len, strings.flat))
    return longest

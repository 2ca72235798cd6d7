"""Reading boxes of a Zarr array."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from draster._formats.zarr.cells import Cell, cells
from draster._formats.zarr.layout import NO_CHUNK, Layout
from draster._formats.zarr.nodes import load_document
from draster._io import buffers, ranges
from draster._io.folder import Folder, Span
from draster._regions.box import Box, Grid, c_strides
from draster._storage.metadata import Metadata
from draster._storage.source import Source, StaleSourceError, Traffic, digest

_WIDE_TEXT_BYTES = 2**24  # a chunk of strings that would widen past this is taken in parts


class _Stored(NamedTuple):
    """Where a wanted chunk lies."""

    span: Span
    cell: Cell


class ZarrSource(Source):
    """`marker` is the metadata file. Without it, a missing chunk is lost, not left out."""

    def __init__(
        self,
        folder: Folder,
        layout: Layout,
        metadata: Metadata,
        marker: str | None,
        text_bytes: int | None = None,  # the most that the strings of one chunk take, if known
    ) -> None:
        self.folder, self.layout, self.metadata, self.marker = folder, layout, metadata, marker
        self.label, self.locations = folder.location, (folder.location,)
        self.shape, self.dtype, self.chunks = layout.shape, layout.dtype, layout.chunks
        self.remote = folder.remote
        self.compressed = not layout.chain.raw
        self.ranged = layout.chain.raw or (layout.text and layout.chunk_bytes > _WIDE_TEXT_BYTES)
        self._decoded_bytes = layout.chunk_bytes if text_bytes is None else text_bytes

    def read(self, box: Box, out: np.ndarray) -> None:
        missing = False

        def fill(dst: np.ndarray) -> None:
            nonlocal missing
            missing = True
            if self.layout.text:
                self._put_text(dst, np.array(self.layout.fill_value or "", object))
            else:
                dst[...] = self.layout.fill

        def present() -> Iterator[_Stored]:
            for span, cell in self._locate(box):
                if span is None:
                    fill(out[cell.in_box])
                else:
                    yield _Stored(span, cell)

        read = self._decode_chunks if self.compressed else self._read_ranges
        for dst in read(present(), out):
            fill(dst)
        if missing:
            self.probe()

    def _put_text(self, dst: np.ndarray, strings: np.ndarray) -> None:
        """Copy Python strings, which NumPy would cut to the width of `dst` without a word."""
        dst[...] = strings
        if dst.dtype.hasobject:
            return
        if max(map(len, strings.flat)) > dst.itemsize // 4:
            raise StaleSourceError(self.label)
        if any(string.endswith("\0") for string in strings.flat):
            raise ValueError(
                f"{self.label} holds a string that ends in NUL, which NumPy's strings cannot keep"
            )

    def _locate(self, box: Box) -> Iterator[tuple[Span | None, Cell]]:
        layout, sharding = self.layout, self.layout.sharding
        if sharding is None:
            for cell in cells(box, layout.chunks):
                yield Span(layout.key(cell.position)), cell
            return
        files = Grid(layout.shape, layout.file_shape)
        size, most_bytes = sharding.index_bytes, self._most_stored_bytes() or 2**62
        bounds = (0, size) if sharding.index_first else (-size, None)
        spans = (Span(layout.key(position), *bounds) for position in files.touching(box))
        indexes = self.folder.read_many(
            spans, ranges.requests_ahead(box.size * self.dtype.itemsize, size)
        )
        for position, data in zip(files.touching(box), indexes, strict=True):
            key = layout.key(position)
            index = np.full((*sharding.counts, 2), NO_CHUNK, "<u8")
            if data is not None:
                with add_path_to_errors(self.folder, key):
                    sharding.index_chain.decode(data, index)
            for cell in cells(files.box(position).intersect(box), layout.chunks, box.start):
                place = tuple(map(int.__mod__, cell.position, sharding.counts))
                start, length = index[place].tolist()
                if start == length == NO_CHUNK:
                    yield None, cell
                elif length > most_bytes or start > 2**62:
                    raise ValueError(
                        f"{self.folder.locate(key)} is truncated or corrupt: its index gives "
                        f"a chunk {length:,} bytes at offset {start:,}"
                    )
                else:
                    yield Span(key, start, start + length), cell

    def _most_stored_bytes(self) -> int | None:
        return self.layout.chain.most_stored_bytes(math.prod(self.chunks), self.dtype.itemsize)

    def _read_ranges(self, chunks: Iterator[_Stored], out: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the views whose chunks are missing."""
        layout, chunk_bytes = self.layout, self.layout.chunk_bytes
        strides = c_strides(layout.in_stored_order(layout.chunks), self.dtype.itemsize)

        def excerpt(span: Span, cell: Cell) -> ranges.RangeRead:
            start = layout.in_stored_order(cell.start)
            offset = span.start + sum(map(int.__mul__, start, strides))
            dst = out[cell.in_box].transpose(layout.order)
            if span.stop is None:
                return ranges.RangeRead(span.key, offset, strides, dst, chunk_bytes)
            ranges.check_size(self.folder.locate(span.key), span.stop - span.start, chunk_bytes)
            return ranges.RangeRead(span.key, offset, strides, dst)

        for lost in ranges.read_ranges(self.folder, itertools.starmap(excerpt, chunks), out.nbytes):
            self._check_unsharded(lost.key)
            yield lost.out

    def _decode_chunks(self, chunks: Iterator[_Stored], out: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the views whose chunks are missing."""
        layout = self.layout
        stored_shape = layout.in_stored_order(layout.chunks)
        buffer: Any = None
        most_bytes = self._most_stored_bytes()
        for (span, cell), data in self._fetch(chunks, out.nbytes, most_bytes):
            dst = out[cell.in_box].transpose(layout.order)
            if data is None:
                self._check_unsharded(span.key)
                yield dst
                continue
            direct = dst.shape == stored_shape and dst.flags.c_contiguous and not layout.text
            if not direct and buffer is None:
                buffer = np.empty(stored_shape, object if layout.text else self.dtype)
            with add_path_to_errors(self.folder, span.key):
                if most_bytes is not None and len(data) > most_bytes:
                    raise ValueError(f"it is too long for a chunk of {layout.chunk_bytes:,} bytes")
                layout.chain.decode(data, dst if direct else buffer)
            del data  # before the next chunk's bytes are read
            if direct:
                continue
            src = buffer[tuple([cell.in_cell[axis] for axis in layout.order]) or ...]
            if layout.text:
                self._put_text(dst, src)
            else:
                buffers.copy(dst, src)

    def _fetch(
        self, chunks: Iterator[_Stored], box_bytes: int, most_bytes: int | None
    ) -> Iterator[tuple[_Stored, memoryview | None]]:
        """The bytes of each chunk. Neighbours in a shard share a request.

        Of a file that is longer than `most_bytes`, only one byte more is read.
        """
        limit_bytes = self._request_bytes(box_bytes)
        wanted, sent = itertools.tee(_adjoining(chunks, limit_bytes))
        spans = (group[0].span._replace(stop=group[-1].span.stop) for group in sent)
        if self.layout.sharding is None and most_bytes is not None:
            spans = (span._replace(stop=most_bytes + 1) for span in spans)
        answers = self.folder.read_many(spans, ranges.requests_ahead(box_bytes, limit_bytes))
        for group in wanted:
            data, first = next(answers), group[0].span.start
            for stored in group:
                _, start, stop = stored.span
                part = slice(start - first, stop and stop - first)
                yield stored, None if data is None else memoryview(data)[part]
            del data

    def _request_bytes(self, box_bytes: int) -> int:
        if self.layout.sharding is None:
            return self._decoded_bytes
        return max(self._decoded_bytes, min(box_bytes, 2**22 if self.remote else 2**18))

    def _check_unsharded(self, key: str) -> None:
        if self.layout.sharding is not None:
            raise OSError(f"{self.folder.locate(key)} was removed while it was being read")

    def probe(self) -> None:
        if self.marker is not None:
            self.folder.require(self.marker)

    def check_current(self) -> None:
        if self.marker is None:
            return
        document = None
        with contextlib.suppress(ValueError):
            document = load_document(self.folder, self.marker)
        if document is None or not self.layout.still_reads(document):
            self.probe()  # says so if it is gone
            raise StaleSourceError(self.label)

    def reference(self) -> Source:
        from draster._formats.zarr.reference import through_zarr_python

        return self if self.marker is None else through_zarr_python(self, self.folder, self.layout)

    def fingerprint(self) -> str:
        marker = self.marker and self.folder.require(self.marker)
        self.check_current()
        # A sum does not depend on the order of the listing, which need not be held.
        files = (file for file in self.folder.scan() if not file[0].endswith(".DS_Store"))
        return digest(self.label, marker, sum(int(digest(file), 16) for file in files))

    def overhead_bytes(self, box_bytes: int) -> int:
        layout = self.layout
        total = 0 if layout.sharding is None else 4 * layout.sharding.index_bytes
        if not self.compressed:
            return total + ranges.read_overhead_bytes(self.folder, box_bytes, self.dtype.itemsize)
        items, chunk_bytes = math.prod(layout.chunks), self._decoded_bytes
        total += chunk_bytes + layout.chain.overhead_bytes(chunk_bytes, items, encoding=False)
        request_bytes = self._request_bytes(box_bytes)
        if self.remote:
            ahead = ranges.requests_ahead(box_bytes, request_bytes)
            return total + ranges.REMOTE_COPIES * ahead * request_bytes
        return total + 2 * (request_bytes - chunk_bytes)

    def traffic(self, box: Box) -> Traffic:
        layout = self.layout
        if not self.compressed:
            stored = Box(*map(layout.in_stored_order, box))
            cell = layout.in_stored_order(layout.chunks)
            return ranges.grid_traffic(self.folder, stored, cell, self.dtype.itemsize)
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


class add_path_to_errors:
    """Names the file in whatever error a codec raises on bad bytes."""

    def __init__(self, folder: Folder, key: str) -> None:
        self.folder, self.key = folder, key

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            path = self.folder.locate(self.key)
            raise ValueError(f"{path} is truncated or corrupt: {error}") from error


def measure_text(source: ZarrSource) -> tuple[int, int]:
    """Return the width that holds every string, and the most bytes that those of a chunk take.

    This reads the array, one chunk at a time.
    """
    longest, chunk_characters = 1, 0
    for box in source.layout.grid.boxes():
        strings = np.empty(box.shape, object)
        # As in any array, a damaged chunk is an error only for those who want its values.
        with contextlib.suppress(ValueError):
            source.read(box, strings)
            longest = max(longest, max(map(len, strings.flat)))
            chunk_characters = max(chunk_characters, sum(map(len, strings.flat)))
    return longest, 4 * (chunk_characters + math.prod(source.chunks))

"""Find the chunks of a Zarr array in its files and shards."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from draster._formats.zarr.layout import NO_CHUNK, Sharding, ZarrLayout
from draster._formats.zarr.nodes import load_document
from draster._io import buffers, ranges
from draster._io.folder import Folder, Span
from draster._regions.box import Box, Grid
from draster._storage.chunk_tables import ChunkTable, grid_parts
from draster._storage.chunked import Chunk, ChunkedSource, cells
from draster._storage.metadata import Metadata
from draster._storage.source import Source, StaleSourceError, digest

_WIDE_TEXT_BYTES = 2**24  # a chunk of strings that would widen past this is taken in parts


class ZarrSource(ChunkedSource):
    """A Zarr array. Its metadata file, `marker`, is None while the array is being written."""

    has_tables = True

    def __init__(
        self,
        folder: Folder,
        layout: ZarrLayout,
        metadata: Metadata,
        marker: str | None,
        text_bytes: int | None = None,  # the most that the strings of one chunk take, if known
    ) -> None:
        self.folder, self.layout, self.metadata, self.marker = folder, layout, metadata, marker
        self.label, self.locations = folder.location, (folder.location,)
        self.shape, self.dtype, self.chunks = layout.shape, layout.dtype, layout.chunks
        self.remote = folder.remote
        self.codecs, self.compressed = layout.codecs, not layout.codecs.raw
        self.order = layout.order if list(layout.order) != sorted(layout.order) else None
        self.ranged = layout.codecs.raw or (layout.text and layout.chunk_bytes > _WIDE_TEXT_BYTES)
        self._decoded_bytes = layout.chunk_bytes if text_bytes is None else text_bytes

    def read(self, box: Box, out: np.ndarray) -> None:
        if self.read_box(box, out):
            self.probe()  # chunks are also missing if the whole array has been deleted

    def tables(self, box: Box, rows: int) -> Iterator[ChunkTable]:
        layout, sharding = self.layout, self.layout.sharding
        if sharding is None:
            for part in grid_parts(box, self.chunks, rows):
                names = [list(map(str, range(*ends))) for ends in zip(*part, strict=True)]
                words = itertools.product(*[[word] for word in layout.key_prefix], *names)
                yield ChunkTable.of_files(
                    part, list(map(layout.separator.join, words)), layout.fill
                )
            return
        for key, inside, index in self._indexes(box, sharding):
            corner = [
                a // c // n * n
                for a, c, n in zip(inside.start, self.chunks, sharding.counts, strict=True)
            ]
            for part in grid_parts(inside, self.chunks, rows):
                # As a signed number, NO_CHUNK is the table's mark for a chunk that is not stored.
                entries = index[part.relative_to(tuple(corner)).slices].reshape(-1, 2).view("<i8")
                yield ChunkTable.in_file(part, key, entries[:, 0], entries[:, 1], layout.fill)

    def table(self, box: Box, rows: int) -> ChunkTable:
        from draster._formats.zarr.shard_table import shard_table

        return shard_table(self.folder, self.layout, box) or super().table(box, rows)

    def indexes(self, box: Box) -> int:
        if self.layout.sharding is None:
            return 0
        return math.prod(map(len, Grid(self.shape, self.layout.file_shape).spans(box)))

    def _indexes(self, box: Box, sharding: Sharding) -> Iterator[tuple[str, Box, np.ndarray]]:
        """Yield the key and index of each shard that `box` touches, with its part of `box`."""
        layout = self.layout
        files, size = Grid(layout.shape, layout.file_shape), sharding.index_bytes
        bounds = (0, size) if sharding.index_first else (-size, None)
        spans = (Span(layout.key(position), *bounds) for position in files.touching(box))
        indexes = self.folder.read_many(
            spans, ranges.requests_ahead(box.size * self.dtype.itemsize, size)
        )
        for position, data in zip(files.touching(box), indexes, strict=True):
            key = layout.key(position)
            index = np.full((*sharding.counts, 2), NO_CHUNK, "<u8")
            try:
                index = index if data is None else sharding.index_codecs.decode(data, index)
            except Exception as error:  # each codec has errors of its own
                raise ranges.corrupt(self.folder.locate(key), error) from error
            yield key, files.box(position).intersect(box), index

    def locate(self, box: Box) -> Iterator[Chunk]:
        layout, sharding = self.layout, self.layout.sharding
        fill = np.array(layout.fill_value or "", object) if layout.text else layout.fill
        if sharding is None:
            for cell in cells(box, layout.chunks):
                yield Chunk(cell, Span(layout.key(cell.position)), self.codecs, fill)
            return
        most_bytes = self.codecs.most_stored_bytes(math.prod(self.chunks), self.dtype.itemsize)
        for key, inside, index in self._indexes(box, sharding):
            for cell in cells(inside, layout.chunks, box.start):
                place = tuple(map(int.__mod__, cell.position, sharding.counts))
                start, length = index[place].tolist()
                if start == length == NO_CHUNK:
                    yield Chunk(cell, None, self.codecs, fill)
                elif length > (most_bytes or 2**62) or start > 2**62:
                    cause = f"its index gives a chunk {length:,} bytes at offset {start:,}"
                    raise ranges.corrupt(self.folder.locate(key), cause)
                else:
                    yield Chunk(cell, Span(key, start, start + length), self.codecs)

    def place(self, dst: np.ndarray, values: np.ndarray) -> None:
        if not self.layout.text:
            return buffers.copy(dst, values)
        dst[...] = values
        if dst.dtype.hasobject:
            return
        # NumPy silently cuts strings to the width of `dst`.
        if max(map(len, values.flat)) > dst.itemsize // 4:
            raise StaleSourceError(self.label)
        if any(string.endswith("\0") for string in values.flat):
            raise ValueError(
                f"{self.label} holds a string that ends in NUL, which NumPy's strings cannot keep"
            )

    def requests(self, box_bytes: int) -> tuple[int, int]:
        request_bytes = self._decoded_bytes
        if self.layout.sharding is not None:
            request_bytes = max(request_bytes, min(box_bytes, 2**22 if self.remote else 2**18))
        return request_bytes, ranges.requests_ahead(box_bytes, request_bytes)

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
        files = (file for file in self.folder.versions() if not file[0].endswith(".DS_Store"))
        return digest(self.label, marker, sum(int(digest(file), 16) for file in files))

    def overhead_bytes(self, box_bytes: int) -> int:
        layout = self.layout
        total = 0 if layout.sharding is None else 4 * layout.sharding.index_bytes
        batch_bytes = self.batch_overhead_bytes(box_bytes)
        if not self.compressed:
            ranged_bytes = ranges.read_overhead_bytes(self.folder, box_bytes, self.dtype.itemsize)
            return total + max(ranged_bytes, batch_bytes)
        items, chunk_bytes = math.prod(layout.chunks), self._decoded_bytes
        one_bytes = chunk_bytes + layout.codecs.overhead_bytes(chunk_bytes, items, encoding=False)
        request_bytes, ahead = self.requests(box_bytes)
        if self.remote:
            return (
                total + max(one_bytes, batch_bytes) + ranges.REMOTE_COPIES * ahead * request_bytes
            )
        return total + max(one_bytes + 2 * (request_bytes - chunk_bytes), batch_bytes)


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

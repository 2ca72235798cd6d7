"""Read and write the chunks of a box: the loops that every chunked format shares.

Chunks go in batches where their codecs allow it. The others, and any that fail in a batch, go one
at a time, which is where errors are raised.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from draster._io import buffers, ranges
from draster._io.folder import Folder, Parts, Span, not_found
from draster._regions.box import Box, Grid, Shape, c_strides, contiguous_boxes
from draster._storage import bands, batch_reading, batch_writing
from draster._storage.batch_codecs import BatchCodecs, batch_codecs
from draster._storage.chunk_tables import ChunkTable, joined, table_rows
from draster._storage.codecs import Codecs
from draster._storage.source import Source, Traffic

_LISTED_CELLS = 64  # along one axis at a time, which bounds the memory that the lists take
_LEAST_BATCHED_BYTES = 2**18  # of a box or a chunk; the smallest budgets have no room for batches
_MOST_BATCHED_RAW_BYTES = 2**16  # a larger raw chunk is quicker with no buffer in between


class Cell(NamedTuple):
    """The part of a box that lies in one cell of a grid."""

    position: Shape  # of the cell, in the grid
    start: Shape  # of the part, in the cell
    in_cell: tuple[Any, ...]  # both indexes give a view, at rank 0 too
    in_box: tuple[Any, ...]


class Chunk(NamedTuple):
    """Where one encoded chunk lies, and which part of it a box takes."""

    cell: Cell
    span: Span | None  # None if it is not stored; without a stop, a whole file that may be absent
    codecs: Codecs  # the source's, unless this chunk is an exception
    fill: Any = None  # what it holds if it is not stored, as an array of rank 0


class ChunkedSource(Source):
    """An array stored as encoded chunks in the files of `folder`. A format writes `locate`."""

    folder: Folder
    codecs: Codecs
    order: Shape | None = None  # the axes by which a chunk is transposed before it is encoded
    has_tables = False  # the format writes `tables` too

    @abstractmethod
    def locate(self, box: Box) -> Iterator[Chunk]:
        """Yield the chunks that a non-empty `box` touches, reading only indexes."""

    def tables(self, box: Box, rows: int) -> Iterator[ChunkTable]:
        """Do as `locate`, in tables of up to `rows` chunks."""
        raise NotImplementedError

    def table(self, box: Box, rows: int) -> ChunkTable:
        """Return one table for a `box` that touches no more than `rows` chunks."""
        (table,) = joined(self.tables(box, rows), rows)
        return table

    def indexes(self, box: Box) -> int:
        """Count the indexes that each call of `locate` reads anew."""
        return 0

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise at the end if the index that told where chunks lie has gone out of date."""
        yield

    def read(self, box: Box, out: np.ndarray) -> None:
        self.read_box(box, out)

    def read_box(self, box: Box, out: np.ndarray) -> bool:
        """Do as `read`. Return whether any chunk was not stored."""
        codecs = self.batched(box)
        if codecs is None or not codecs.works():
            return self.read_chunks(self.locate(box), out)
        missing, rows = False, table_rows(out.nbytes)
        reader = batch_reading.Reader(
            self.folder, codecs, self.chunks, self.order, self.requests(out.nbytes), box, out
        )
        for table in joined(self.tables(box, rows), rows):
            absent, failed = reader.read(table)
            missing |= absent
            if len(failed):
                missing |= self._read_singly(failed, box, out)
        return missing

    def _batch_codecs(self, box_bytes: int) -> BatchCodecs | None:
        if not self.has_tables or (self.remote and self.codecs.raw):
            return None
        return _batch_codecs(self.chunks, self.dtype.itemsize, self.codecs, box_bytes)

    def batched(self, box: Box) -> BatchCodecs | None:
        """Return the codecs by which `box` is read in batches, if it is. `out` may be any view."""
        codecs = self._batch_codecs(box_bytes := box.size * self.dtype.itemsize)
        if codecs and self.codecs.raw and 2 * box_bytes < self.parts(box) * codecs.nbytes:
            return None  # a batch reads whole chunks
        return codecs

    def _read_singly(self, positions: np.ndarray, box: Box, out: np.ndarray) -> bool:
        wanted, grid = set(map(tuple, positions.tolist())), Grid(self.shape, self.chunks)
        first, last = (grid.box(tuple(at.tolist())) for at in (positions.min(0), positions.max(0)))
        part = Box(first.start, last.stop).intersect(box)
        chunks = (chunk for chunk in self.locate(part) if chunk.cell.position in wanted)
        return self.read_chunks(chunks, part.relative_to(box.start).of(out))

    def batch_overhead_bytes(self, box_bytes: int) -> int:
        """Return the most that batches take, besides indexes and requests that are in flight."""
        codecs = self._batch_codecs(box_bytes)
        return codecs.overhead_bytes(box_bytes, len(self.shape), encoding=False) if codecs else 0

    def encoded_chunks(self, box: Box) -> Iterator[tuple[Chunk, memoryview]]:
        """Yield each stored chunk that `box` touches with its bytes, just as they are stored."""
        stored = (chunk for chunk in self.locate(box) if chunk.span is not None)
        fetched = self._fetch(stored, box.size * self.dtype.itemsize)
        return ((chunk, data) for chunk, data in fetched if data is not None)

    def read_chunks(self, chunks: Iterable[Chunk], out: np.ndarray) -> bool:
        """Put each chunk's part of a box into `out`. Return whether any was not stored."""
        missing = False

        def fill(dst: np.ndarray, value: np.ndarray) -> None:
            nonlocal missing
            missing = True
            self.place(dst, np.broadcast_to(value, dst.shape))

        def stored() -> Iterator[Chunk]:
            for chunk in chunks:
                if chunk.span is None:
                    fill(out[chunk.cell.in_box], chunk.fill)
                else:
                    yield chunk

        read = self._read_ranges if self.codecs.raw else self._decode
        for dst, value in read(stored(), out):
            fill(dst, value)
        return missing

    def _read_ranges(self, chunks: Iterator[Chunk], out: np.ndarray) -> Iterator[tuple[Any, Any]]:
        """Read only the wanted bytes. Yield the view and fill value of each absent chunk."""
        strides = c_strides(self._stored(self.chunks), self.dtype.itemsize)
        chunk_bytes, fill = math.prod(self.chunks) * self.dtype.itemsize, None

        def wanted() -> Iterator[ranges.RangeRead]:
            nonlocal fill
            for cell, span, _, fill in chunks:  # noqa: B007
                assert span is not None
                key, start, stop = span
                if stop is not None and stop - start != chunk_bytes:
                    ranges.check_size(self.folder.locate(key), stop - start, chunk_bytes)
                start += sum(map(operator.mul, self._stored(cell.start), strides))
                dst = out[cell.in_box].transpose(self.order) if self.order else out[cell.in_box]
                yield ranges.RangeRead(key, start, strides, dst, None if stop else chunk_bytes)

        for absent in ranges.read_ranges(self.folder, wanted(), out.nbytes):
            if absent.file_bytes is None:
                raise not_found(self.folder.locate(absent.key))
            yield absent.out, fill

    def _decode(self, chunks: Iterator[Chunk], out: np.ndarray) -> Iterator[tuple[Any, Any]]:
        """Decode whole chunks. Yield the view and fill value of each absent chunk."""
        shape, dtype = self._stored(self.chunks), object if self.codecs.text else self.dtype
        buffer: Any = None
        for chunk, data in self._fetch(chunks, out.nbytes):
            dst, in_cell = out[chunk.cell.in_box], chunk.cell.in_cell
            if data is None:
                yield dst, chunk.fill
                continue
            if self.order:
                dst, in_cell = dst.transpose(self.order), self._stored(in_cell)
            direct = dst.shape == shape and dst.flags.c_contiguous and dst.dtype == dtype
            if not direct and buffer is None:
                buffer = np.empty(shape, dtype)
            try:
                values = chunk.codecs.decode(data, dst if direct else buffer)
            except ImportError:
                raise
            except Exception as error:  # each codec has errors of its own
                raise self.corrupt(chunk, error) from error
            if values is not dst:
                self.place(dst, values[in_cell])
            del data, values  # before the next chunk's bytes are read

    def _fetch(
        self, chunks: Iterator[Chunk], box_bytes: int
    ) -> Iterator[tuple[Chunk, memoryview | None]]:
        """Yield each chunk with its bytes, or with None if it is a whole file that is absent."""
        most_bytes = self.codecs.most_stored_bytes(math.prod(self.chunks), self.dtype.itemsize)
        file_stop = most_bytes and most_bytes + 1  # enough to tell that a file is too long
        wanted: Any
        wanted, sent = itertools.tee(chunks)
        stored = (chunk.span for chunk in sent if chunk.span)
        spans = (
            Span(key, start, file_stop if stop is None else stop) for key, start, stop in stored
        )
        answers = ranges.read_spans(self.folder, spans, *self.requests(box_bytes))
        for chunk in wanted:
            data, (key, start, stop) = next(answers), chunk.span
            if stop is not None and data is None:
                raise not_found(self.folder.locate(key))
            if stop is not None and len(data or b"") != stop - start:
                raise self.corrupt(chunk, "it ends before its data does")
            yield chunk, data
            del data

    def _stored(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([values[axis] for axis in self.order]) if self.order else values

    def requests(self, box_bytes: int) -> tuple[int, int]:
        """Return the size up to which neighbours share a request, and how many to send at once."""
        return ranges.MERGED_READ_BYTES, 1

    def place(self, dst: np.ndarray, values: np.ndarray) -> None:
        buffers.copy(dst, values)

    def corrupt(self, chunk: Chunk, cause: object) -> Exception:
        """Return the error for a chunk that cannot be decoded."""
        return ranges.corrupt(
            self.folder.locate(chunk.span.key) if chunk.span else self.label, cause
        )

    def traffic(self, box: Box) -> Traffic:
        stored = Box(*map(self._stored, box)) if self.order else box
        chunks = self._stored(self.chunks)
        if self.codecs.raw:
            return ranges.grid_traffic(self.folder, stored, chunks, self.dtype.itemsize)
        whole, codecs = super().traffic(box), self.batched(box)
        if codecs and codecs.block_bytes and not self.remote and box.size and codecs.works():
            share = bands.share(stored, chunks, self.dtype.itemsize, codecs.block_bytes)
            return Traffic(round(whole.nbytes * share), whole.requests)
        return whole


def encode_chunks(
    box: Box,
    data: np.ndarray,
    chunks: Shape,
    codecs: Codecs,
    fill: np.ndarray,
    order: Shape | None = None,
    sparse: bool = False,
) -> Iterator[tuple[Cell, Parts | None]]:
    """Cut `data`, a box of whole chunks, and yield each chunk's bytes, or None to leave it out.

    Chunks at the array's edge are padded with `fill`. If `sparse`, those that hold nothing else
    are left out. Each part reuses the last one's memory.
    """
    places = cells(box, chunks)
    for lengths, parts in encode_batches(data, chunks, codecs, fill, order, sparse):
        if lengths is None:
            yield next(places), parts
            continue
        (packed,), start = parts or (), 0
        for length in lengths.tolist():
            yield next(places), [packed[start : start + length]] if length else None
            start += length


def encode_batches(
    data: np.ndarray,
    chunks: Shape,
    codecs: Codecs,
    fill: np.ndarray,
    order: Shape | None = None,
    sparse: bool = False,
) -> Iterator[tuple[np.ndarray | None, Parts | None]]:
    """Do as `encode_chunks`, but yield the lengths of several chunks with their bytes end to end.

    A chunk that is left out has no length. In place of the lengths, None stands for one chunk.
    """
    batched = _batch_codecs(chunks, data.itemsize, codecs, data.nbytes)
    if batched and batched.works():
        batches = batch_writing.encode(data, chunks, batched, fill, order, sparse)
        return ((lengths, [packed]) for lengths, packed in batches)
    return ((None, parts) for parts in _encode_singly(data, chunks, codecs, fill, order, sparse))


def _batch_codecs(
    chunks: Shape, itemsize: int, codecs: Codecs, box_bytes: int
) -> BatchCodecs | None:
    chunk_bytes = math.prod(chunks) * itemsize
    if not chunks or max(box_bytes, chunk_bytes) < _LEAST_BATCHED_BYTES:
        return None
    if codecs.raw and chunk_bytes > _MOST_BATCHED_RAW_BYTES:
        return None
    return batch_codecs(codecs, chunk_bytes, itemsize)


def _encode_singly(
    data: np.ndarray,
    chunks: Shape,
    codecs: Codecs,
    fill: np.ndarray,
    order: Shape | None,
    sparse: bool,
) -> Iterator[Parts | None]:
    shape = tuple([chunks[axis] for axis in order]) if order else chunks
    buffer = np.empty(encoding_buffer_bytes(chunks, data.itemsize, codecs), np.uint8)

    def padded(src: np.ndarray, block: Box) -> np.ndarray:
        dst, src = np.ndarray(block.shape, data.dtype, buffer), block.of(src)
        if src.shape != dst.shape:
            buffers.copy(dst, np.broadcast_to(fill, dst.shape))
        if src.size:
            buffers.copy(Box.whole(src.shape).of(dst), src)
        return dst

    def encode(src: np.ndarray) -> Parts | None:
        if codecs.raw and src.shape == shape:
            return buffers.packed([src], buffer)
        if codecs.raw:
            blocks = contiguous_boxes(shape, buffer.nbytes // src.itemsize)
            return (buffers.as_bytes(padded(src, block)).data for block in blocks)
        if src.shape != shape or not src.flags.c_contiguous:
            src = padded(src, Box.whole(shape))
        encoded = codecs.encode(src)
        return None if encoded is None else [encoded]

    for cell in cells(Box.whole(data.shape), chunks):
        src = data[cell.in_box]
        if sparse and holds_only(src, fill):
            yield None
        else:
            yield encode(src.transpose(order) if order else src)


def holds_only(src: np.ndarray, value: np.ndarray) -> bool:
    """Tell whether every item of a non-empty array has the bits of `value`."""
    bits = value.tobytes()
    if any(src[(corner,) * src.ndim + (...,)].tobytes() != bits for corner in (0, -1)):
        return False
    word = np.dtype(f"u{math.gcd(src.itemsize, 8)}")
    words, value_words = src[..., None].view(word), np.frombuffer(bits, word)
    blocks = contiguous_boxes(src.shape, max(2**16 // src.itemsize, 1))
    return all((words[block.slices] == value_words).all() for block in blocks)


def batch_encoding_bytes(chunks: Shape, itemsize: int, codecs: Codecs, box_bytes: int) -> int:
    """Return the most that `encode_chunks` takes for a box if it works in batches."""
    batched = _batch_codecs(chunks, itemsize, codecs, box_bytes)
    return batched.overhead_bytes(box_bytes, len(chunks), encoding=True) if batched else 0


def encoding_buffer_bytes(chunks: Shape, itemsize: int, codecs: Codecs) -> int:
    """Return the size of the buffer in `encode_chunks`. Raw chunks pass through it in parts."""
    chunk_bytes = math.prod(chunks) * itemsize
    return buffers.buffer_bytes(chunk_bytes, itemsize) if codecs.raw else chunk_bytes


def cells(box: Box, cell: Shape, origin: Shape | None = None) -> Iterator[Cell]:
    """Yield a box's parts in row-major order. `in_box` counts from `origin`, or the box's start."""
    if not cell:
        return iter([Cell((), (), (...,), (...,))])
    origin = box.start if origin is None else origin
    for axis, (start, stop, extent) in enumerate(zip(*box, cell, strict=True)):
        step = _LISTED_CELLS * extent
        if stop - start > step:
            # An earlier axis with several cells is cut first, to keep the order.
            for outer in range(axis):
                if box.start[outer] // cell[outer] < (box.stop[outer] - 1) // cell[outer]:
                    axis, step = outer, cell[outer]
                    break
            return itertools.chain.from_iterable(
                cells(part, cell, origin) for part in _cut(box, axis, step)
            )
    axes = map(_parts, box.start, box.stop, cell, origin)
    return (Cell._make(zip(*parts, strict=True)) for parts in itertools.product(*axes))


def _cut(box: Box, axis: int, step: int) -> Iterator[Box]:
    start, stop = list(box.start), list(box.stop)
    for corner in range(start[axis] - start[axis] % step, stop[axis], step):
        start[axis], stop[axis] = max(corner, box.start[axis]), min(corner + step, box.stop[axis])
        yield Box(tuple(start), tuple(stop))


def _parts(start: int, stop: int, extent: int, origin: int) -> list[tuple[int, int, slice, slice]]:
    parts = []
    for corner in range(start - start % extent, stop, extent):
        a, b = max(corner, start), min(corner + extent, stop)
        in_cell, in_box = slice(a - corner, b - corner), slice(a - origin, b - origin)
        parts.append((int(corner // extent), int(a - corner), in_cell, in_box))
    return parts

"""Move chunks between storage and the GPU while they are compressed. Importing this needs a GPU."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from draster._io import syscalls
from draster._kernels import Int64s
from draster._kernels.cuda import cupy, nvcomp, run_table
from draster._kernels.cuda.coding import ALIGNMENT, HEADER_BYTES, SLACK_BYTES, Coder
from draster._kernels.cuda.launching import copy_region, gather
from draster._kernels.cuda.memory import PinnedBuffer
from draster._limits import STAGING_BYTES
from draster._regions.box import Box, Grid, Shape, c_strides, ceil_div
from draster._storage import chunk_tables
from draster._storage.batch_codecs import call
from draster._storage.batch_reading import c_paths
from draster._storage.chunk_tables import NOT_STORED, ChunkTable
from draster._storage.chunked import ChunkedSource
from draster._storage.gpu_codecs import GpuCodecs
from draster._storage.gpu_runs import Uploader
from draster._storage.sink import ChunkEncoding, PackedChunks

_MAX_OFFSET = 2**62
_WINDOW_BYTES = 48 * 2**20  # a smaller one writes a little slower
_FEW_LEFT = 8  # with more than one in this many left for the CPU, it had better decode them all


def decode_box(
    source: ChunkedSource,
    box: Box,
    codecs: GpuCodecs,
    coder: Coder,
    uploader: Uploader,
) -> tuple[Any, Shape] | None:
    """Return the chunks that `box` touches as one array on the GPU, with its first index.

    A chunk that is unusual or damaged goes to the source's own `read`, which raises the error.
    Returns None if many are.
    """
    grid, dtype = Grid(source.shape, source.chunks), source.dtype
    spans = grid.spans(box)
    first, counts = np.array([s.start for s in spans]), tuple(map(len, spans))
    table = source.table(box, codecs.count)
    count, step = len(table.files), _aligned(codecs.chunk_bytes)
    slots = coder.buffers["chunks"].reserve(count * step).ptr
    chunks = slots + (table.positions - first) @ c_strides(counts, step)

    # The frames lie where the block will, once they are decoded.
    most = codecs.chunk_bytes + codecs.chunk_bytes // 128 + 192  # more than either codec makes
    pointer, pinned = coder.buffers["block"].reserve(count * most + SLACK_BYTES), uploader.pinned
    if table.lengths is None:
        rows, offsets, lengths, absent = _upload_files(source, table, most, pointer, pinned)
    else:
        absent = (table.starts == NOT_STORED) & (table.lengths == NOT_STORED)
        rows, offsets, lengths = _upload_runs(source, table, most, pointer, uploader)
    done = absent.copy()
    if len(rows):
        frames = pointer.ptr + offsets
        done[rows] = coder.decode(codecs.name, frames, lengths, chunks[rows], codecs.chunk_bytes)
    if (~done).sum() * _FEW_LEFT > count:
        return None

    if (unset := absent | ~done).any():  # replaced below, but compute-sanitizer would report them
        _fill(chunks[unset], (step,), (1,), b"\0")

    shape = tuple(np.multiply(counts, source.chunks).tolist())
    block = coder.buffers["block"].array(shape, dtype)
    steps = tuple(np.multiply(block.strides, source.chunks).tolist())
    size, targets = (*counts, *source.chunks), (*steps, *block.strides)
    unit = 1 if codecs.shuffled else dtype.itemsize
    strides = c_strides(counts, step) + chunk_tables.chunk_strides(
        source.chunks, source.order, unit
    )
    if codecs.shuffled:
        size, targets = (*size, dtype.itemsize), (*targets, 1)
        strides += (codecs.chunk_bytes // dtype.itemsize,)
    copy_region(size, strides, targets, unit, slots, block.data.ptr)

    places = block.data.ptr + (table.positions - first) @ steps
    if absent.any():
        assert table.fill is not None
        source.probe()  # chunks are also absent if the whole array has been deleted
        _fill(places[absent], source.chunks, block.strides, table.fill.tobytes())
    for position, place in zip(
        table.positions[~done].tolist(), places[~done].tolist(), strict=True
    ):
        part = grid.box(tuple(position))
        source.read(part, values := pinned.array(part.shape, dtype))
        pinned.upload(coder.buffers["chunks"].reserve(0), values.nbytes)
        copy_region(part.shape, values.strides, block.strides, dtype.itemsize, slots, place)
    return block, tuple((first * source.chunks).tolist())


def _upload_runs(
    source: ChunkedSource, table: ChunkTable, most: int, pointer: Any, uploader: Uploader
) -> tuple[Int64s, Int64s, Int64s]:
    """Return the rows whose bytes are on the GPU, with their offsets and lengths."""
    files, starts, lengths = table.files, table.starts, table.lengths
    assert lengths is not None
    rows = np.flatnonzero(
        (lengths > 0) & (lengths <= most) & (starts >= 0) & (starts < _MAX_OFFSET)
    )
    rows = rows[np.lexsort((starts[rows], files[rows]))]
    files, starts, lengths = files[rows], starts[rows], lengths[rows]
    edges, begins = np.append(0, lengths.cumsum()), np.ones(len(rows) + 1, bool)
    begins[1:-1] = (files[1:] != files[:-1]) | (starts[1:] != (starts + lengths)[:-1])
    firsts, offsets = begins[:-1], edges[begins]
    located = list(map(source.folder.locate, table.keys))
    paths = [located[file] for file in files[firsts].tolist()]
    columns = starts[firsts].tolist(), np.diff(offsets).tolist(), offsets[:-1].tolist()
    runs = list(zip(paths, *columns, strict=True))
    if not uploader.upload(runs, pointer.ptr, int(edges[-1]) + SLACK_BYTES):
        rows = rows[:0]
    return rows, edges[:-1], lengths


def _upload_files(
    source: ChunkedSource, table: ChunkTable, most: int, pointer: Any, pinned: PinnedBuffer
) -> tuple[Int64s, Int64s, Int64s, np.ndarray]:
    """Do as `_upload_runs` for chunks that are whole files, and also tell which are absent."""
    _names, paths = c_paths(source.folder, table)
    count, done_bytes = (STAGING_BYTES - SLACK_BYTES) // most, 0
    lengths, absent = np.zeros_like(paths), np.zeros(len(paths), bool)
    for start in range(0, len(paths), count):
        batch = slice(start, start + count)
        pinned.reserve(STAGING_BYTES)
        slots = pinned.address + np.arange(len(paths[batch])) * most
        try:
            got = syscalls.read_runs(paths[batch], table.starts[batch], most, slots)
        except OSError:  # compiled code cannot run
            break
        absent[batch] = got == -errno.ENOENT
        lengths[batch] = got = got * ((got > 0) & (got < most))
        call("memmove", pinned.address + got.cumsum() - got, slots, got)
        pinned.upload(pointer + done_bytes, int(got.sum()) + SLACK_BYTES)
        done_bytes += int(got.sum())
    rows = np.flatnonzero(lengths)
    return rows, (lengths.cumsum() - lengths)[rows], lengths[rows], absent


class EncodedSlab:
    """Hands out the encoded chunks of `box`, whose values `slab` holds on the GPU.

    They are made a batch at a time, in the order of the sink's files, which span `unit`.
    Pinning memory is slow, so a batch comes to the host through a window of one size.
    """

    def __init__(
        self,
        slab: Any,
        box: Box,
        unit: Shape,
        encoding: ChunkEncoding,
        codecs: GpuCodecs,
        coder: Coder,
        pinned: PinnedBuffer,
    ) -> None:
        self._slab, self._box, self._encoding = slab, box, encoding
        self._codecs, self._coder, self._pinned = codecs, coder, pinned
        self._first = np.floor_divide(box.start, encoding.chunks)
        self._counts = Grid(box.shape, encoding.chunks).counts
        places = chunk_tables.positions_in(Box.whole(self._counts))
        files = places // np.floor_divide(unit, encoding.chunks)
        order = np.lexsort(files.T[::-1])
        self._places, self._turns = places[order], order.argsort().reshape(self._counts)
        self._batch = self._window = range(0)
        self._sharded = unit != encoding.chunks
        self._edges, self._data = np.zeros(1, np.int64), memoryview(b"")

    def chunks(self, box: Box) -> Iterator[tuple[Any, Any]]:
        """Do as `Sink.write_chunks` asks, for whole files. Bytes are valid until the next are."""
        inside = box.intersect(self._box).relative_to(self._box.start)
        spans = Grid(self._box.shape, self._encoding.chunks).spans(inside)
        turns = self._turns[tuple([slice(s.start, s.stop) for s in spans])]
        start, stop = int(turns.min()), int(turns.max()) + 1
        while start < stop:
            if start not in self._batch:
                self._batch = self._window = range(0)
                self._edges = self._encode(self._places[start:][: self._codecs.count])
                self._batch = range(start, start + len(self._edges) - 1)
            first = self._batch.start
            if start not in self._window:
                self._window, self._data = range(0), memoryview(b"")  # so that the buffer can go
                count, self._data = self._download(self._edges[start - first :])
                self._window = range(start, start + count)
            end, offset = min(stop, self._window.stop), self._edges[self._window.start - first]
            edges = self._edges[start - first : end - first + 1] - offset
            positions, lengths = self._places[start:end] + self._first, np.diff(edges)
            if not self._sharded:
                for position, (a, b) in zip(
                    positions.tolist(), itertools.pairwise(edges.tolist()), strict=True
                ):
                    if a < b:
                        yield tuple(position), self._data[a:b]
            elif (stored := lengths > 0).any():
                data = self._data[edges[0] : edges[-1]]
                yield positions[stored], PackedChunks(lengths[stored], data)
            start = end

    def _encode(self, places: Int64s) -> Int64s:
        """Put chunks end to end on the GPU. Return where each starts and the last one ends."""
        name, _, chunk_bytes, _ = self._codecs
        coder, count = self._coder, len(places)
        chunks = self._cut(places)
        step = frame_bytes(self._codecs)
        frames = coder.buffers["frames"].reserve(count * step).ptr + np.arange(count) * step
        left_out = None if self._encoding.unstored is None else int(chunks[-1])
        lengths = coder.encode(name, chunks[:-1], chunk_bytes, frames, left_out)
        header, stored = HEADER_BYTES.get(name, 0), lengths > 0
        edges = np.append(0, (lengths + header * stored).cumsum())
        if nbytes := int(edges[-1]):
            packed = coder.buffers["chunks"].reserve(nbytes)
            coder.pack(frames, lengths, packed.ptr + header + edges[:-1])
        return edges

    def _download(self, edges: Int64s) -> tuple[int, memoryview]:
        """Return how many of the chunks between `edges` fit in the window, and their bytes."""
        room = max(min(_WINDOW_BYTES, self._slab.nbytes), int(np.diff(edges).max()))
        offset, count = int(edges[0]), int(edges.searchsorted(edges[0] + room, "right")) - 1
        edges, host = edges[: count + 1] - offset, self._pinned.reserve(room)
        if nbytes := int(edges[-1]):
            self._pinned.download(self._coder.buffers["chunks"].reserve(0) + offset, nbytes)
        name, _, chunk_bytes, _ = self._codecs
        if header := HEADER_BYTES.get(name, 0):
            starts = edges[:-1][np.diff(edges) > 0]
            for at, byte in enumerate(chunk_bytes.to_bytes(header, "little")):
                host[starts + at] = byte
        return count, host.data

    def _cut(self, places: Int64s) -> Int64s:
        """Return the address of each chunk, ready to compress, and of one that is all fill."""
        slab, (shape, dtype, _, unstored) = self._slab, self._encoding
        count, step = len(places) + 1, _aligned(self._codecs.chunk_bytes)
        chunks = self._coder.buffers["chunks"].reserve(count * step).ptr + np.arange(count) * step
        corners, strides = places * shape, c_strides(shape, dtype.itemsize)
        sizes = np.minimum(shape, slab.shape - corners)
        padded = np.append((sizes != shape).any(axis=1), True)
        _fill(chunks[padded], shape, strides, unstored or bytes(dtype.itemsize))
        steps = np.broadcast_to((*slab.strides, *strides), (len(places), 2 * slab.ndim))
        sources = slab.data.ptr + corners @ slab.strides
        run_table(np.column_stack([sources, chunks[:-1], sizes, steps]), dtype.itemsize)
        if not self._codecs.shuffled:
            return chunks
        start, src = self._coder.buffers["block"].reserve(count * step).ptr, int(chunks[0])
        size, items = dtype.itemsize, self._codecs.chunk_bytes // dtype.itemsize
        copy_region((count, items, size), (step, size, 1), (step, 1, items), 1, src, start)
        return chunks + (start - src)


def frame_bytes(codecs: GpuCodecs) -> int:
    """Return the room that nvCOMP wants for an encoded chunk."""
    return _aligned(nvcomp.most_encoded_bytes(codecs.name, codecs.chunk_bytes))


def _fill(addresses: Int64s, shape: Shape, strides: Shape, item: bytes) -> None:
    value = cupy.asarray(np.frombuffer(item, np.uint8))
    sources = np.full_like(addresses, value.data.ptr)
    gather(shape, (0,) * len(shape), strides, sources, addresses, len(item))


def _aligned(nbytes: Any) -> Any:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT

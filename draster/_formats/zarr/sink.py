"""Writing whole chunks or shards of a Zarr array."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from draster._errors import UnreachableError
from draster._formats.zarr.cells import cells
from draster._formats.zarr.layout import NO_CHUNK, Layout, Sharding
from draster._formats.zarr.source import ZarrSource
from draster._io import buffers, ranges
from draster._io.folder import Folder, Parts
from draster._regions.box import Box, Grid, c_strides, contiguous_boxes
from draster._storage.metadata import Metadata
from draster._storage.sink import Sink
from draster._storage.source import Traffic


class ZarrSink(Sink):
    """In a `new` array, chunks that hold only the fill value are left out, as zarr-python does."""

    def __init__(self, folder: Folder, layout: Layout, *, new: bool, name: str = "") -> None:
        self.folder, self.layout, self.new, self.name = folder, layout, new, name
        self.shape, self.dtype, self.unit = layout.shape, layout.dtype, layout.file_shape
        self.remote = folder.remote
        self.takes_full_size = layout.chain.raw
        self._file_bytes = math.prod(self.unit) * self.dtype.itemsize

    def write(self, box: Box, data: np.ndarray) -> int:
        if not data.size:
            return 0
        for start, stop, unit, extent in zip(*box, self.unit, self.shape, strict=True):
            if start % unit or (stop % unit and stop != extent):
                raise ValueError(f"{box} is not made of whole chunks of {self.unit}")
        emptied: list[str] = []
        stored_bytes = 0

        def counted(parts: Parts) -> Parts:
            nonlocal stored_bytes
            for part in parts:
                stored_bytes += memoryview(part).nbytes
                yield part

        files = ((key, counted(parts)) for key, parts in self._files(box, data, emptied))
        self.folder.write_many(files, self._ahead(data.nbytes), self._file_bytes)
        self.folder.delete(emptied)
        return stored_bytes

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        return self.lost_in(Box.whole(self.shape), slabs, written)

    def lost_in(self, within: Box, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        """Do as `lost` for slabs that cut up a box of whole files."""
        found: collections.Counter[int] = collections.Counter()
        strides = c_strides(slabs.counts)
        for key, stat in self.folder.scan():
            position = tuple(map(int, re.findall(r"\d+", key)))[: len(self.shape)]
            if len(position) == len(self.shape) and key == self.layout.key(position):
                axes = zip(position, self.unit, *within, slabs.cell, strict=True)
                place = [(p * u - a) // c for p, u, a, b, c in axes if a <= p * u < b]
                if len(place) == len(position):
                    found[sum(map(int.__mul__, place, strides))] += stat.size_bytes

        def is_whole(slab: int) -> bool:
            if written[slab] is not None:
                return found[slab] == written[slab]
            box = slabs.box(slabs.position(slab))
            return self._decodes(box.relative_to(tuple(-start for start in within.start)))

        return {slab for slab in written if not is_whole(slab)}

    def _decodes(self, box: Box) -> bool:
        """Whether every file of a box is there and can be read."""
        source = ZarrSource(self.folder, self.layout, Metadata(), None)
        try:
            for cell in cells(box, self.unit):
                self.folder.require(self.layout.key(cell.position))
            for chunk in map(self.layout.grid.box, self.layout.grid.touching(box)):
                source.read(chunk, np.empty(chunk.shape, self.dtype))
        except UnreachableError:
            raise
        except (OSError, ValueError):
            return False
        return True

    def _files(self, box: Box, data: np.ndarray, emptied: list[str]) -> Iterator[tuple[str, Parts]]:
        layout = self.layout
        buffer = np.empty(self._buffer_bytes(), np.uint8)
        for cell in cells(box, self.unit):
            key, src = layout.key(cell.position), data[cell.in_box]
            parts: Parts | None
            if layout.sharding is None:
                parts = self._chunk(src, buffer)
            else:
                parts = None if self._left_out(src) else self._shard(src, layout.sharding, buffer)
            if parts is not None:
                yield key, parts
            elif not self.new:
                emptied.append(key)

    def _shard(self, src: np.ndarray, sharding: Sharding, buffer: np.ndarray) -> Parts:
        index = np.full((*sharding.counts, 2), NO_CHUNK, "<u8")

        def chunks(offset: int) -> Iterator[bytes | memoryview]:
            for cell in cells(Box.whole(src.shape), self.layout.chunks):
                start = offset
                for part in self._chunk(src[cell.in_box], buffer) or ():
                    offset += len(part)
                    yield part
                if offset > start:
                    index[cell.position] = start, offset - start

        if sharding.index_first:
            held = list(map(bytes, chunks(sharding.index_bytes)))
            yield sharding.index_chain.encode(index)
            yield from held
        else:
            yield from chunks(0)
            yield sharding.index_chain.encode(index)

    def _chunk(self, src: np.ndarray, buffer: np.ndarray) -> Parts | None:
        """The stored bytes of one chunk, or None to leave it out."""
        if self._left_out(src):
            return None
        layout = self.layout
        src, shape = src.transpose(layout.order), layout.in_stored_order(layout.chunks)
        if layout.chain.raw:
            if src.shape == shape:
                return buffers.packed([src], buffer)
            blocks = contiguous_boxes(shape, buffer.nbytes // src.itemsize)
            return (self._padded(src, block, buffer).data for block in blocks)
        if src.shape != shape or not src.flags.c_contiguous:
            src = self._padded(src, Box.whole(shape), buffer).view(self.dtype).reshape(shape)
        try:
            encoded = layout.chain.encode(src)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{self.name} holds text that is not UTF-8, such as {error.object!r:.60}, "
                "and Zarr's strings must be: store it as .h5, which keeps its bytes"
            ) from None
        return None if encoded is None else [encoded]

    def _padded(self, src: np.ndarray, block: Box, buffer: np.ndarray) -> np.ndarray:
        """The bytes of a block of the chunk that starts with `src` and ends with fill."""
        dst = np.ndarray(block.shape, self.dtype, buffer)
        src = block.of(src)
        if src.shape != dst.shape:
            buffers.copy(dst, np.broadcast_to(self.layout.fill, dst.shape))
        if src.size:
            buffers.copy(Box.whole(src.shape).of(dst), src)
        return buffer[: dst.nbytes]

    def _left_out(self, src: np.ndarray) -> bool:
        if not self.new or self.layout.fill_value is None:
            return False
        if self.layout.text and self.layout.fill[()] != self.layout.fill_value:
            return False  # the fill value is wider than these strings
        fill = self.layout.fill.tobytes()
        if any(src[(corner,) * src.ndim + (...,)].tobytes() != fill for corner in (0, -1)):
            return False
        word = np.dtype(f"u{math.gcd(src.itemsize, 8)}")
        words, fill_words = src[..., None].view(word), np.frombuffer(fill, word)
        blocks = contiguous_boxes(src.shape, max(2**16 // src.itemsize, 1))
        return all((words[block.slices] == fill_words).all() for block in blocks)

    def _buffer_bytes(self) -> int:
        chunk_bytes = self.layout.chunk_bytes
        if self.layout.chain.raw:
            return buffers.buffer_bytes(chunk_bytes, self.dtype.itemsize)
        return chunk_bytes

    def _ahead(self, box_bytes: int) -> int:
        return ranges.requests_ahead(box_bytes, self._file_bytes)

    def overhead_bytes(self, box_bytes: int) -> int:
        layout, sharding = self.layout, self.layout.sharding
        items = math.prod(layout.chunks)
        total = self._buffer_bytes()
        total += layout.chain.overhead_bytes(layout.chunk_bytes, items, encoding=True)
        if sharding is not None:
            total += 3 * sharding.index_bytes + sharding.index_first * self._file_bytes
        return total + self._ahead(box_bytes) * self.folder.write_overhead_bytes(self._file_bytes)

    def traffic(self, box: Box) -> Traffic:
        chunks = math.prod(map(len, self.layout.grid.spans(box)))
        files = math.prod(map(len, Grid(self.shape, self.unit).spans(box)))
        return Traffic(chunks * self.layout.chunk_bytes, files)

"""Spill an array to scratch between two passes, as one file for each slab of the first.

A file holds its slab cut along the tiles that the second pass reads, one part after another in
row-major order, so that a tile takes one run from each file. A raw file needs no index. In a
compressed one, each part is a row of Blosc frames, and the offsets of all frames end the file.
"""

from __future__ import annotations

import array
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from draster._io import buffers, ranges
from draster._io.folder import Folder, Parts, Span, not_found
from draster._io.runs import byte_offset, find_runs
from draster._regions.box import Box, Grid, Shape, c_strides, ceil_div, contiguous_cell
from draster._storage.codecs import Codecs
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic, digest

FRAME_BYTES = 2**19  # the most in a frame; unfinished jobs hold files that were cut by it
_FRAME_COPIES = 5  # the values, the frame and the one before it, and Blosc's own two buffers
_REQUEST_BYTES = 2**22  # neighbouring frames in an object store share a request up to this size
_OFFSET = np.dtype("<u8")
# A network is slow enough to pay for the stronger one. A frame names its own codec.
_LOCAL_CODECS = Codecs(({"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},))
_REMOTE_CODECS = Codecs(({"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 2},))


def codecs_for(folder: Folder) -> Codecs:
    """Return the codecs of compressed scratch files in a folder."""
    return _REMOTE_CODECS if folder.remote else _LOCAL_CODECS


class Intermediate:
    """A scratch array, which one pass writes through `sink` and the next reads from `source`."""

    sink: Sink
    source: Source

    def __init__(
        self,
        folder: Folder,
        shape: Shape,
        dtype: np.dtype[Any],
        slab: Shape,
        tile: Shape,
        *,
        compressed: bool = False,
    ) -> None:
        self.tile, self.compressed = tile, compressed
        self.nbytes = math.prod(shape) * dtype.itemsize  # before compression
        self.folder = folder
        layout = folder, shape, dtype, slab, tile
        self.sink = (_CompressedSink if compressed else _ScratchSink)(*layout)
        self.source = (_CompressedSource if compressed else _ScratchSource)(*layout)

    def remove(self) -> None:
        self.folder.remove()


class _Files:
    def __init__(
        self, folder: Folder, shape: Shape, dtype: np.dtype[Any], slab: Shape, tile: Shape
    ) -> None:
        self.folder, self.shape, self.dtype = folder, shape, dtype
        self.remote = folder.remote
        self.slabs, self.tiles = Grid(shape, slab), Grid(shape, tile)

    def _files(self, box: Box) -> Iterator[tuple[str, Box]]:
        for position in self.slabs.touching(box):
            yield ".".join(map(str, position)) or "0", self.slabs.box(position)

    def _parts(self, slab: Box, box: Box) -> Iterator[Box]:
        """Yield the parts of the file of `slab` that `box` touches."""
        for position in self.tiles.touching(slab.intersect(box)):
            yield self.tiles.box(position).intersect(slab)


class _ScratchSink(_Files, Sink):
    packs = True

    @property
    def unit(self) -> Shape:  # type: ignore[override]
        return self.slabs.cell

    def write(self, box: Box, data: np.ndarray) -> int | None:
        buffer = np.empty(buffers.buffer_bytes(data.nbytes, data.itemsize), np.uint8)
        if data.nbytes:
            self.write_packed(
                box, lambda parts: buffers.packed((p.of(data) for p in parts), buffer)
            )
        return None

    def write_packed(self, box: Box, pack: Callable[[Iterator[Box]], Parts]) -> None:
        def parts(slab: Box) -> Iterator[Box]:
            return (part.relative_to(box.start) for part in self._parts(slab, slab))

        packed = ((key, pack(parts(slab))) for key, slab in self._files(box))
        self.folder.write_many(packed, file_bytes=box.size * self.dtype.itemsize)

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        sizes = {key: stat.size_bytes for key, stat in self.folder.scan()}
        files = enumerate(self._files(Box.whole(self.shape)))
        itemsize = self.dtype.itemsize
        return set(written) - {n for n, (key, s) in files if sizes.get(key, 0) == s.size * itemsize}

    def overhead_bytes(self, box_bytes: int) -> int:
        buffer_bytes = buffers.buffer_bytes(box_bytes, self.dtype.itemsize)
        return buffer_bytes + self.folder.write_overhead_bytes(box_bytes)

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, math.prod(map(len, self.slabs.spans(box))))


class _ScratchSource(_Files, Source):
    ranged = True

    @property
    def chunks(self) -> Shape:  # type: ignore[override]
        return self.slabs.cell

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.folder.location

    def read(self, box: Box, out: np.ndarray) -> None:
        ranges.read_all_ranges(self.folder, self._wanted(box, out), out.nbytes)

    def runs(self, box: Box) -> list[tuple[str, int, Box]] | None:
        if self.remote or self.compressed:
            return None
        found = []
        for key, offset, strides, wanted, _ in self._places(box):
            if find_runs(wanted.shape, strides, self.dtype.itemsize, 0, 0).counts:
                return None
            found.append((self.folder.locate(key), offset, wanted))
        return found

    def _wanted(self, box: Box, out: np.ndarray) -> Iterator[ranges.RangeRead]:
        for key, offset, strides, wanted, file_bytes in self._places(box):
            dst = wanted.relative_to(box.start).of(out)
            yield ranges.RangeRead(key, offset, strides, dst, file_bytes)

    def _places(self, box: Box) -> Iterator[tuple[str, int, Shape, Box, int]]:
        itemsize = self.dtype.itemsize
        for key, slab in self._files(box):
            for part in self._parts(slab, box):
                wanted = part.intersect(box)
                strides = c_strides(part.shape, itemsize)
                offset = _items_before(part, slab) * itemsize
                offset += byte_offset(wanted.relative_to(part.start), strides)
                yield key, offset, strides, wanted, slab.size * itemsize

    def fingerprint(self) -> str:
        return digest(self.label, self.dtype, self.slabs, self.tiles)

    def overhead_bytes(self, box_bytes: int) -> int:
        return ranges.read_overhead_bytes(self.folder, box_bytes, self.dtype.itemsize)

    def traffic(self, box: Box) -> Traffic:
        """Return the cost: exact for whole tiles, and otherwise as if whole rows were read."""
        requests = 1
        for start, stop, slab, tile in zip(*box, self.slabs.cell, self.tiles.cell, strict=True):
            # A part starts at each multiple of either extent.
            last, both = stop - 1, math.lcm(slab, tile)
            cuts = last // slab - start // slab + last // tile - start // tile
            requests *= 1 + cuts - (last // both - start // both)
        return Traffic(box.size * self.dtype.itemsize, requests)


class _Frames(_Files):
    """Cuts each tile into a grid of frames. A file holds what its slab takes of each."""

    @property
    def codecs(self) -> Codecs:
        return codecs_for(self.folder)

    @functools.cached_property
    def _frame(self) -> Shape:
        part = tuple(map(min, self.slabs.cell, self.tiles.cell))
        return contiguous_cell(part, max(1, FRAME_BYTES // self.dtype.itemsize))

    def _positions(self, box: Box) -> Box:
        """Return the frames that a non-empty box touches, counted across the whole array."""

        def position(index: int, tile: int, frame: int) -> int:
            return index // tile * ceil_div(tile, frame) + index % tile // frame

        axes = list(zip(*box, self.tiles.cell, self._frame, strict=True))
        return Box(
            tuple([position(start, tile, frame) for start, _, tile, frame in axes]),
            tuple([position(stop - 1, tile, frame) + 1 for _, stop, tile, frame in axes]),
        )

    def _frames(self, slab: Box, box: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number and the box of each frame in the file of `slab` that `box` touches."""
        in_file = self._positions(slab)
        for part in self._parts(slab, box):
            in_part = self._positions(part)
            first, strides = _items_before(in_part, in_file), c_strides(in_part.shape)
            axes = [
                _cuts(start, stop, start - start % tile, frame, low, high)
                for start, stop, tile, frame, low, high in zip(
                    *part, self.tiles.cell, self._frame, *box, strict=True
                )
            ]
            for cuts in itertools.product(*axes):
                steps, start, stop = zip(*cuts, strict=True) if cuts else ((), (), ())
                yield first + sum(map(operator.mul, steps, strides)), Box(start, stop)


class _CompressedSink(_Frames, _ScratchSink):
    takes_full_size = packs = False

    def write(self, box: Box, data: np.ndarray) -> int:
        buffer = np.empty(math.prod(self._frame), self.dtype)
        stored_bytes = 0

        def encoded(slab: Box) -> Parts:
            nonlocal stored_bytes
            offsets = array.array("Q", [0])
            for _, frame in self._frames(slab, slab):
                values = frame.relative_to(box.start).of(data)
                if not values.flags.c_contiguous:
                    values, strided = buffer[: frame.size].reshape(frame.shape), values
                    buffers.copy(values, strided)
                stored = self.codecs.encode(values) or b""
                offsets.append(offsets[-1] + len(stored))
                yield stored
            yield np.asarray(offsets, _OFFSET).tobytes()
            stored_bytes += offsets[-1] + len(offsets) * _OFFSET.itemsize

        if data.nbytes:
            files = ((key, encoded(slab)) for key, slab in self._files(box))
            self.folder.write_many(files, file_bytes=data.nbytes)
        return stored_bytes

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        sizes = {key: stat.size_bytes for key, stat in self.folder.scan()}
        files = enumerate(self._files(Box.whole(self.shape)))
        return {n for n, (key, _) in files if n in written and sizes.get(key, 0) != written[n]}

    def overhead_bytes(self, box_bytes: int) -> int:
        frame_bytes = min(box_bytes, max(FRAME_BYTES, self.dtype.itemsize))
        return _FRAME_COPIES * frame_bytes + super().overhead_bytes(box_bytes)


class _CompressedSource(_Frames, _ScratchSource):
    compressed = True

    def read(self, box: Box, out: np.ndarray) -> None:
        buffer = np.empty(math.prod(self._frame), self.dtype)
        part_bytes = math.prod(map(min, self.slabs.cell, self.tiles.cell)) * self.dtype.itemsize
        request_bytes = min(part_bytes, out.nbytes, _REQUEST_BYTES if self.remote else FRAME_BYTES)
        ahead = ranges.requests_ahead(out.nbytes, max(request_bytes, buffer.nbytes))
        wanted, sent = itertools.tee(self._located(box))
        answers = ranges.read_spans(self.folder, (span for _, span in sent), request_bytes, ahead)
        for (frame, span), data in zip(wanted, answers, strict=True):
            if data is None:
                raise not_found(self.folder.locate(span.key))
            taken = frame.intersect(box)
            dst = taken.relative_to(box.start).of(out)
            direct = taken == frame and dst.flags.c_contiguous
            try:
                into = dst if direct else buffer[: frame.size].reshape(frame.shape)
                values = self.codecs.decode(data, into)
            except (ValueError, RuntimeError) as error:
                raise ranges.corrupt(self.folder.locate(span.key), error) from error
            if values is not dst:
                buffers.copy(dst, taken.relative_to(frame.start).of(values))

    def _located(self, box: Box) -> Iterator[tuple[Box, Span]]:
        """Yield each frame that `box` touches with its place, reading the end of each index."""

        def tail(key: str, slab: Box) -> Span:
            first, _ = next(self._frames(slab, box))
            return Span(key, (first - self._positions(slab).size - 1) * _OFFSET.itemsize)

        most_bytes = self.codecs.most_stored_bytes(math.prod(self._frame), self.dtype.itemsize) or 0
        wanted, sent = itertools.tee(itertools.starmap(tail, self._files(box)))
        index_bytes = math.prod(map(ceil_div, self.slabs.cell, self._frame)) * _OFFSET.itemsize
        ahead = ranges.requests_ahead(FRAME_BYTES, index_bytes)
        indexes = self.folder.read_many(sent, ahead)
        for (key, slab), span, data in zip(self._files(box), wanted, indexes, strict=True):
            if data is None:
                raise not_found(self.folder.locate(key))
            if len(data) != -span.start:
                raise ranges.corrupt(self.folder.locate(key), "it is shorter than its index")
            offsets = np.frombuffer(data, _OFFSET)
            first = self._positions(slab).size + 1 - len(offsets)
            for number, frame in self._frames(slab, box):
                start, stop = offsets[number - first :][:2].tolist()
                if not 0 < stop - start <= most_bytes or stop > 2**62:
                    raise ranges.corrupt(self.folder.locate(key), "its index is damaged")
                yield frame, Span(key, start, stop)

    def overhead_bytes(self, box_bytes: int) -> int:
        # Whatever the tiles, since they are chosen later.
        slab_bytes = math.prod(self.slabs.cell) * self.dtype.itemsize
        frame_bytes = min(slab_bytes, max(FRAME_BYTES, self.dtype.itemsize))
        return _FRAME_COPIES * frame_bytes + super().overhead_bytes(max(box_bytes, frame_bytes))

    def traffic(self, box: Box) -> Traffic:
        """Return the cost of the whole frames that a box touches, and of each file's index."""
        items = 1
        cells = self.slabs.cell, self.tiles.cell, self._frame
        for start, stop, length, slab, tile, frame in zip(*box, self.shape, *cells, strict=True):
            last = stop - 1
            ends = last - last % slab + slab, last - last % tile + tile, length
            low = max(start - start % slab, start - start % tile % frame)
            items *= min(*ends, last - last % tile % frame + frame) - low
        return Traffic(items * self.dtype.itemsize, super().traffic(box).requests + self.parts(box))


def _cuts(
    start: int, stop: int, origin: int, step: int, low: int, high: int
) -> list[tuple[int, int, int]]:
    """Cut [start:stop] every `step` from `origin`, and return the pieces that touch [low:high].

    Each is its number, start and stop: [5:12] cut every 4 from 0 has (1, 8, 12) at [9:10].
    """
    first, low = start - (start - origin) % step, max(start, low)
    edges = range(low - (low - origin) % step, min(stop, high), step)
    return [((at - first) // step, max(at, start), min(at + step, stop)) for at in edges]


def _items_before(part: Box, slab: Box) -> int:
    """Return where a part starts in its file.

    The part [4:6, 3:5] of the slab [0:8, 0:10] follows 4 rows of 10, and 3 columns of 2: 46.
    """
    before, outer, inner = 0, 1, slab.size
    for start, stop, slab_start, slab_stop in zip(*part, *slab, strict=True):
        inner //= slab_stop - slab_start
        before += outer * (start - slab_start) * inner
        outer *= stop - start
    return before

"""The intermediate between two passes: one uncompressed file for each slab of the first.

A file holds its slab cut along the tiles that the second pass reads, one part after another in
row-major order, so that a tile takes one run from each file. Offsets need no index.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from draster._io import buffers, ranges
from draster._io.folder import Folder
from draster._io.runs import byte_offset
from draster._regions.box import Box, Grid, Shape, c_strides
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic, digest


class Intermediate:
    """A scratch array, which one pass writes through `sink` and the next reads from `source`."""

    def __init__(
        self, folder: Folder, shape: Shape, dtype: np.dtype[Any], slab: Shape, tile: Shape
    ) -> None:
        self.tile = tile
        self.sink = _ScratchSink(folder, shape, dtype, slab, tile)
        self.source = _ScratchSource(folder, shape, dtype, slab, tile)

    def remove(self) -> None:
        self.sink.folder.remove()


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
    @property
    def unit(self) -> Shape:  # type: ignore[override]
        return self.slabs.cell

    def write(self, box: Box, data: np.ndarray) -> None:
        buffer = np.empty(buffers.buffer_bytes(data.nbytes, data.itemsize), np.uint8)

        def views(slab: Box) -> Iterator[np.ndarray]:
            for part in self._parts(slab, slab):
                yield part.relative_to(box.start).of(data)

        if data.nbytes:
            files = self._files(box)
            packed = ((key, buffers.packed(views(s), buffer)) for key, s in files)
            self.folder.write_many(packed, file_bytes=data.nbytes)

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

    def _wanted(self, box: Box, out: np.ndarray) -> Iterator[ranges.RangeRead]:
        itemsize = self.dtype.itemsize
        for key, slab in self._files(box):
            for part in self._parts(slab, box):
                wanted = part.intersect(box)
                strides = c_strides(part.shape, itemsize)
                offset = _items_before(part, slab) * itemsize
                offset += byte_offset(wanted.relative_to(part.start), strides)
                dst = wanted.relative_to(box.start).of(out)
                yield ranges.RangeRead(key, offset, strides, dst, slab.size * itemsize)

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

"""Arrays that are no one run of a file: strided views, and arrays stored as several tiles."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from draster._io import buffers
from draster._io.runs import find_runs
from draster._regions.box import Box, Shape, c_strides
from draster._storage.metadata import Metadata
from draster._storage.source import Source, Traffic, digest
from draster._storage.stored_file import FileSource, StoredFile

_SPAN_BYTES = 2**22  # the most that is read at once, gaps included
_GAP_BYTES = 2**16


def span(shape: Shape, strides: Shape) -> int:
    """Return the number of items from the first of a view to its last."""
    return 0 if 0 in shape else 1 + sum([(n - 1) * s for n, s in zip(shape, strides, strict=True)])


def strided(
    file: StoredFile,
    run: Callable[[Shape], Source],
    shape: Shape,
    strides: Shape,
    *,
    permute: bool = True,
) -> Source:
    """Return the view with these strides. `run` gives the row-major array at its first item.

    With `permute`, the result may have `axes`.
    """
    order = list(range(len(shape)))
    moving = [axis for axis in order if shape[axis] > 1] if 0 not in shape else []
    if permute:
        for place, axis in zip(moving, sorted(moving, key=lambda a: -strides[a]), strict=True):
            order[place] = axis
    shape, strides = (tuple([values[axis] for axis in order]) for values in (shape, strides))
    dense = c_strides(shape)
    if all(strides[axis] == dense[axis] for axis in moving):
        source = run(shape)
    else:
        source = StridedSource(file, run((span(shape, strides),)), shape, strides)
    if order != sorted(order):
        source.axes = tuple(map(order.index, range(len(order))))
    return source


class StridedSource(FileSource):
    """A view of the one-dimensional `flat`, with gaps, repeats or overlaps. No stride is < 0."""

    ranged = True

    def __init__(self, file: StoredFile, flat: Source, shape: Shape, strides: Shape) -> None:
        super().__init__(file, f"{_place(flat)} by {strides}", shape, flat.dtype, flat.metadata)
        self.flat, self.compressed = flat, flat.compressed
        self.strides = tuple([s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)])

    def read(self, box: Box, out: np.ndarray) -> None:
        itemsize, most_bytes = self.dtype.itemsize, _buffer_bytes(out.nbytes)
        byte_strides = [stride * itemsize for stride in self.strides]
        pending = [box]
        while pending:
            part = pending.pop()
            items = span(part.shape, self.strides)
            if items * itemsize > most_bytes or self._is_sparse(part):
                pending += self._halves(part)
                continue
            first = sum([a * s for a, s in zip(part.start, self.strides, strict=True)])
            self.flat.read(Box((first,), (first + items,)), run := np.empty(items, self.dtype))
            view = np.ndarray(part.shape, self.dtype, run.view(np.uint8), 0, byte_strides)
            buffers.copy(part.relative_to(box.start).of(out), view)
            del run, view

    def _is_sparse(self, box: Box) -> bool:
        if self.remote or self.compressed:
            return False
        outer = max([s for n, s in zip(box.shape, self.strides, strict=True) if n > 1], default=0)
        inner = tuple(
            [1 if s == outer else n for n, s in zip(box.shape, self.strides, strict=True)]
        )
        return (outer - span(inner, self.strides)) * self.dtype.itemsize > _GAP_BYTES

    def _halves(self, box: Box) -> list[Box]:
        """Cut a box along its widest stride. The half that lies first in the file comes last."""
        axis = max((a for a, n in enumerate(box.shape) if n > 1), key=self.strides.__getitem__)
        middle = (box.start[axis] + box.stop[axis]) // 2
        start, stop = ((*end[:axis], middle, *end[axis + 1 :]) for end in box)
        return [Box(start, box.stop), Box(box.start, stop)]

    def reference(self) -> Source:
        twin = copy.copy(self)
        twin.flat = self.flat.reference()
        return twin

    def overhead_bytes(self, box_bytes: int) -> int:
        run_bytes = _buffer_bytes(box_bytes)
        return run_bytes + self.flat.overhead_bytes(run_bytes)

    def traffic(self, box: Box) -> Traffic:
        itemsize = self.dtype.itemsize
        axes = sorted(zip(self.strides, box.shape, strict=True), reverse=True)
        extents, strides = tuple([n for _, n in axes]), tuple([s * itemsize for s, _ in axes])
        gap_bytes = _SPAN_BYTES if self.remote or self.compressed else _GAP_BYTES
        runs = find_runs(extents, strides, itemsize, 0, gap_bytes)
        return Traffic(max(runs.total_bytes, box.size * itemsize), runs.number)


def _buffer_bytes(box_bytes: int) -> int:
    return min(max(box_bytes, buffers.MIN_BUFFER_BYTES), _SPAN_BYTES)


def _place(source: Source) -> object:
    return source.label, source.name if isinstance(source, FileSource) else source.layout_token()


class TiledSource(FileSource):
    """An array made of others, each with the box that it fills. `file` is the one that lists them.

    Raises `ValueError` unless the boxes cover the array exactly once.
    """

    ranged = True

    def __init__(
        self,
        file: StoredFile,
        shape: Shape,
        dtype: np.dtype[Any],
        tiles: Sequence[tuple[Box, Source]],
        metadata: Metadata,
    ) -> None:
        places = digest([(box, _place(tile)) for box, tile in tiles])
        super().__init__(file, places, shape, dtype, metadata)
        self.tiles = tiles
        self.compressed = any(tile.compressed for _, tile in tiles)
        ends = np.array([box for box, _ in tiles], np.int64).reshape(len(tiles), 2, len(shape))
        self._starts, self._stops = ends[:, 0], ends[:, 1]
        inside = (self._starts >= 0).all() and (self._stops <= np.array(shape, np.int64)).all()
        apart = all(len(list(self._touching(box))) == 1 for box, _ in tiles)
        if not (inside and apart and sum([box.size for box, _ in tiles]) == math.prod(shape)):
            raise ValueError("its parts do not cover it exactly once")

    def _touching(self, box: Box) -> Iterator[tuple[Source, Box, Box]]:
        """Yield each tile that holds part of `box`, with that part's place in both."""
        touched = ((self._starts < box.stop) & (self._stops > box.start)).all(axis=1)
        for number in np.flatnonzero(touched).tolist():
            place, tile = self.tiles[number]
            part = place.intersect(box)
            yield tile, part.relative_to(place.start), part.relative_to(box.start)

    def read(self, box: Box, out: np.ndarray) -> None:
        for tile, src, dst in self._touching(box):
            if (view := dst.of(out)).flags.c_contiguous:
                tile.read(src, view)
            else:
                tile.read(src, values := np.empty(src.shape, self.dtype))
                buffers.copy(view, values)
                del values

    def reference(self) -> Source:
        twin = copy.copy(self)
        twin.tiles = [(box, tile.reference()) for box, tile in self.tiles]
        return twin

    def overhead_bytes(self, box_bytes: int) -> int:
        return box_bytes + max([t.overhead_bytes(box_bytes) for _, t in self.tiles], default=0)

    def traffic(self, box: Box) -> Traffic:
        parts = [tile.traffic(src) for tile, src, _ in self._touching(box)]
        return Traffic(sum([p.nbytes for p in parts]), sum([p.requests for p in parts]))

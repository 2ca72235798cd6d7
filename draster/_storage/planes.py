"""Uncompressed planes at scattered offsets: NetCDF 3's records and TIFF's pages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from draster._io.ranges import (
    MERGED_READ_BYTES,
    RangeRead,
    read_all_ranges,
    read_overhead_bytes,
    read_traffic,
)
from draster._io.runs import byte_offset
from draster._regions.box import Box, Shape, c_strides
from draster._storage.metadata import Metadata
from draster._storage.source import Source, Traffic
from draster._storage.stored_file import FileSource, StoredFile

_SMALL_PLANE_BYTES = 8 * 2**10  # read whole, and together with their neighbours
_SWAP_ITEMS = 2**16


def split_box(box: Box, outer_shape: Shape) -> tuple[Iterator[int], Box]:
    """Return the row-major numbers of the planes that `box` touches, and its part of each."""
    rank = len(outer_shape)
    axes = zip(box.start, box.stop, c_strides(outer_shape), strict=False)
    steps = [range(start * stride, stop * stride, stride) for start, stop, stride in axes]
    return map(sum, itertools.product(*steps)), Box(box.start[rank:], box.stop[rank:])


class PlanesSource(FileSource):
    """An array of equal planes at `offsets`, whose values are read in native byte order."""

    ranged = True
    library: Callable[[], Source] | None = None  # opens the same array through the format's library

    def __init__(
        self,
        file: StoredFile,
        name: str,
        offsets: Sequence[int],
        outer_shape: Shape,
        plane_shape: Shape,
        stored_dtype: np.dtype[Any],
        metadata: Metadata,
    ) -> None:
        dtype = stored_dtype.newbyteorder("=")
        super().__init__(file, name, outer_shape + plane_shape, dtype, metadata)
        self.offsets, self.outer_shape, self.plane_shape = offsets, outer_shape, plane_shape
        self.swapped = not stored_dtype.isnative
        if offsets and self._plane_bytes:
            last = offsets[-1] if isinstance(offsets, range) else max(offsets)
            file.require_bytes(last + self._plane_bytes)

    @property
    def _plane_bytes(self) -> int:
        return math.prod(self.plane_shape) * self.dtype.itemsize

    def layout_token(self) -> object:
        return self.offsets, self.outer_shape, self.plane_shape, self.dtype, self.swapped

    def reference(self) -> Source:
        return self.library() if self.library else self

    def read(self, box: Box, out: np.ndarray) -> None:
        numbers, part = split_box(box, self.outer_shape)
        planes = out.reshape(-1, *part.shape)
        if self._plane_bytes <= _SMALL_PLANE_BYTES:
            ranges = ((self.offsets[number], self._plane_bytes) for number in numbers)
            for i, data in enumerate(self.file.read_ranges(ranges)):
                planes[i] = np.frombuffer(data, self.dtype).reshape(self.plane_shape)[part.slices]
        else:
            strides = c_strides(self.plane_shape, self.dtype.itemsize)
            skipped_bytes = byte_offset(part, strides)
            reads = (
                RangeRead(
                    self.file.key, self.offsets[number] + skipped_bytes, strides, planes[i, ...]
                )
                for i, number in enumerate(numbers)
            )
            read_all_ranges(self.file.folder, reads, out.nbytes)
        if self.swapped:
            # A cast is vectorised and lets go of the GIL, unlike `byteswap`.
            flat = out.reshape(-1)
            for start in range(0, flat.size, _SWAP_ITEMS):
                block = flat[start : start + _SWAP_ITEMS]
                block[...] = block.view(self.dtype.newbyteorder())

    def overhead_bytes(self, box_bytes: int) -> int:
        reading_bytes = read_overhead_bytes(self.file.folder, box_bytes, self.dtype.itemsize)
        return max(reading_bytes, 2 * MERGED_READ_BYTES)

    def traffic(self, box: Box) -> Traffic:
        rank = len(self.outer_shape)
        count = math.prod(box.shape[:rank])
        if self._plane_bytes <= _SMALL_PLANE_BYTES:
            return Traffic(count * self._plane_bytes, 1 + count // 16)
        strides = c_strides(self.plane_shape, self.dtype.itemsize)
        each = read_traffic(self.file.folder, box.shape[rank:], strides, self.dtype.itemsize)
        return Traffic(count * each.nbytes, count * each.requests)

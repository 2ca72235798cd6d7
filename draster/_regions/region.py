"""Define and validate the public Region: a strided copy between flattened row-major arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draster._limits import MAX_RANK


@dataclass(frozen=True, init=False)
class View:
    """Where a region lies in a flattened row-major array. Both fields count elements."""

    __module__ = "draster"

    offset: int
    strides: tuple[int, ...]

    def __init__(self, offset: int, strides: Sequence[int]) -> None:
        object.__setattr__(self, "offset", operator.index(offset))
        object.__setattr__(self, "strides", tuple(map(operator.index, strides)))


@dataclass(frozen=True, init=False)
class Region:
    """A strided copy out of source number `origin`.

    For every index `i` within `size`, the element at `src.offset + dot(i, src.strides)` goes to
    `dst.offset + dot(i, dst.strides)`.
    """

    __module__ = "draster"

    size: tuple[int, ...]
    src: View
    dst: View
    origin: int

    def __init__(self, size: Sequence[int], src: View, dst: View, origin: int = 0) -> None:
        object.__setattr__(self, "size", tuple(map(operator.index, size)))
        object.__setattr__(self, "src", src)
        object.__setattr__(self, "dst", dst)
        object.__setattr__(self, "origin", operator.index(origin))
        if not isinstance(src, View) or not isinstance(dst, View):
            raise TypeError("a region's src and dst must each be a draster.View")
        if not len(self.size) == len(src.strides) == len(dst.strides):
            raise ValueError(f"{self} needs one stride on each side for each axis of its size")
        if len(self.size) > MAX_RANK:
            raise ValueError(f"a region has at most {MAX_RANK} axes, not {len(self.size)}")
        if min(self.size, default=0) < 0:
            raise ValueError(f"{self} has a negative size")


class RegionAxis(NamedTuple):
    dst_stride: int
    src_stride: int
    size: int


class NormalRegion(NamedTuple):
    """Holds a valid, non-empty region: no axis of size 1, positive and falling `dst` strides."""

    origin: int
    src: int
    dst: int
    axes: tuple[RegionAxis, ...]

    @property
    def dst_stop(self) -> int:
        return self.dst + 1 + sum((axis.size - 1) * axis.dst_stride for axis in self.axes)

    @property
    def volume(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def interleaved_axis(self) -> int | None:
        """Return the innermost axis whose stride lies within the span of the axes inside it."""
        reach = 0
        for index in reversed(range(len(self.axes))):
            if self.axes[index].dst_stride <= reach:
                return index
            reach += (self.axes[index].size - 1) * self.axes[index].dst_stride
        return None

    def nested(self) -> Iterator[NormalRegion]:
        """Split into parts with no interleaved axis, so that `divmod` maps offsets to indices."""
        index = self.interleaved_axis()
        if index is None:
            yield self
            return
        index = min(range(index, len(self.axes)), key=lambda i: self.axes[i].size)
        dst_stride, src_stride, size = self.axes[index]
        rest = self.axes[:index] + self.axes[index + 1 :]
        for i in range(size):
            src, dst = self.src + i * src_stride, self.dst + i * dst_stride
            yield from NormalRegion(self.origin, src, dst, rest).nested()


def normalize_regions(
    regions: Sequence[Region], source_sizes: Sequence[int], size: int
) -> list[NormalRegion]:
    """Return the non-empty regions in order. Raises `ValueError` naming the first invalid one."""
    copies = []
    for number, region in enumerate(regions):
        if not isinstance(region, Region):
            raise TypeError(f"region {number} is a {type(region).__name__}, not a draster.Region")
        try:
            if not 0 <= region.origin < len(source_sizes):
                raise ValueError(f"reads source {region.origin} of {len(source_sizes)}")
            if 0 not in region.size:
                _check_bounds(region.size, region.src, source_sizes[region.origin], "source")
                _check_bounds(region.size, region.dst, size, "output")
                copies.append(_normal_form(region))
        except ValueError as error:
            raise ValueError(f"region {number} {error}: {region}") from None
    return copies


def covers_output(copies: Sequence[NormalRegion], size: int) -> bool:
    """Return whether the contiguous copies alone write every element of the output."""
    covered = 0
    for start, stop in sorted(
        (c.dst, c.dst_stop) for c in copies if c.dst_stop - c.dst == c.volume
    ):
        if start > covered:
            return False
        covered = max(covered, stop)
    return covered == size


def _check_bounds(size: Sequence[int], view: View, limit: int, side: str) -> None:
    spans = [(n - 1) * stride for n, stride in zip(size, view.strides, strict=True)]
    low = view.offset + sum(span for span in spans if span < 0)
    high = view.offset + sum(span for span in spans if span > 0)
    if low < 0 or high >= limit:
        index = low if low < 0 else high
        raise ValueError(f"reaches element {index} of its {side}, which has {limit}")


def _normal_form(region: Region) -> NormalRegion:
    src, dst, axes = region.src.offset, region.dst.offset, []
    for axis in map(RegionAxis, region.dst.strides, region.src.strides, region.size):
        if axis.size == 1:
            continue
        if axis.dst_stride < 0:
            src += (axis.size - 1) * axis.src_stride
            dst += (axis.size - 1) * axis.dst_stride
            axis = RegionAxis(-axis.dst_stride, -axis.src_stride, axis.size)
        axes.append(axis)
    copy = NormalRegion(region.origin, src, dst, tuple(sorted(axes, reverse=True)))
    if copy.interleaved_axis() is not None and _writes_twice(copy):
        raise ValueError("writes an element twice")
    return copy


def _writes_twice(copy: NormalRegion) -> bool:
    if copy.volume > copy.dst_stop - copy.dst:
        return True
    # NumPy solves this bounded Diophantine problem exactly, and never reads the view.
    strides, _, shape = zip(*copy.axes, strict=True)
    view = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), shape, strides)
    for _ in shape:
        if np.shares_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False

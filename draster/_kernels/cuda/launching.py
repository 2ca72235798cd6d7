"""Copy a region, at one address or at many, on the current device and stream."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda.driver import DEVICE_COUNT, cupy
from draster._kernels.cuda.memory import empty
from draster._kernels.cuda_plans import conversions
from draster._kernels.cuda_plans.conversions import Conversion
from draster._kernels.cuda_plans.launches import launches_for
from draster._kernels.cuda_plans.loops import (
    LISTED,
    MAX_LISTED,
    SECTOR_BYTES,
    VECTOR_BYTES,
    Variant,
)
from draster._kernels.cuda_plans.sources import options_of, source_of

_LOW_BITS = 15


def address(array: Any) -> int:
    if DEVICE_COUNT > 1:
        check_device(array)
    return array.data.ptr


def check_device(array: Any) -> None:
    current = cupy.cuda.runtime.getDevice()
    if array.data.device_id != current and array.nbytes:
        raise ValueError(
            f"an array is on GPU {array.data.device_id}, but the call runs on GPU {current}: "
            "copy its arrays to one GPU first"
        )


def copy(dst: Any, src: Any, threads: int | None = None) -> None:
    copy_region(src.shape, src.strides, dst.strides, src.itemsize, address(src), address(dst))


def contiguous(src: Any, threads: int | None = None) -> Any:
    shape = src.shape
    dst = empty(shape, src.dtype)
    copy_region(shape, src.strides, dst.strides, src.itemsize, address(src), dst.data.ptr)
    return dst


def copy_region(
    size: tuple[int, ...],
    src_strides: tuple[int, ...],
    dst_strides: tuple[int, ...],
    itemsize: int,
    src: int,
    dst: int,
) -> None:
    for launch in _prepare(
        size, src_strides, dst_strides, itemsize, src & _LOW_BITS, dst & _LOW_BITS
    ):
        launch(src, dst, 0, 0)


def cast_region(
    size: tuple[int, ...],
    src_strides: tuple[int, ...],
    dst_strides: tuple[int, ...],
    old: np.dtype[Any],
    new: np.dtype[Any],
    src: int,
    dst: int,
) -> None:
    """Do as `copy_region` for aligned items of two dtypes, which `conversions.cast` must take.

    casts.cuh says why the destination's addresses are scaled.
    """
    scaled, *strides = [n // new.itemsize * old.itemsize for n in (dst, *dst_strides)]
    # A widened vector is several. The kernels for unaligned rows store those closer together.
    narrowed = VECTOR_BYTES * old.itemsize // max(old.itemsize, new.itemsize)
    bits = src & _LOW_BITS, (scaled | narrowed) & _LOW_BITS
    cast = conversions.cast(old, new)
    for launch in _prepare(size, src_strides, tuple(strides), old.itemsize, *bits, cast=cast):
        launch(src, scaled, 0, 0)


def gather(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    src_addresses: Int64s,
    dst_addresses: Int64s,
    itemsize: int,
    threads: int | None = None,
) -> None:
    for start in range(0, len(src_addresses), MAX_LISTED):
        sources = src_addresses[start : start + MAX_LISTED]
        targets = dst_addresses[start : start + MAX_LISTED]
        src = Addresses.through(sources, span_bytes(size, src_strides, itemsize))
        dst = Addresses.through(targets)
        copy_at_each(len(sources), size, src_strides, dst_strides, itemsize, src, dst)


def span_bytes(size: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return itemsize + sum([(n - 1) * abs(stride) for n, stride in zip(size, strides, strict=True)])


class Addresses(NamedTuple):
    """Holds the addresses of a region's copies as one more axis: evenly spaced, or listed."""

    first: int
    stride: int
    bits: int  # the low bits set in some address that `stride` does not account for
    varied_bits: int = 0  # those in which listed addresses differ
    listed: Any = None

    @classmethod
    def even(cls, first: int, stride: int) -> Addresses:
        return cls(first, stride, first & _LOW_BITS)

    @classmethod
    def through(cls, addresses: Int64s, read_bytes: int | None = None) -> Addresses:
        """Take `read_bytes` for sources: tiles read across short gaps, which no array may hold."""
        first, last = int(addresses[0]), int(addresses[-1])
        stride, rest = divmod(last - first, max(1, len(addresses) - 1))
        bridged = read_bytes is not None and 0 < abs(stride) - read_bytes < SECTOR_BYTES
        if not (rest or bridged) and (addresses[1:] - addresses[:-1] == stride).all():
            return cls.even(first, stride)
        bits = int(np.bitwise_or.reduce(addresses)) & _LOW_BITS
        varied_bits = bits and bits & ~int(np.bitwise_and.reduce(addresses))
        return cls(0, LISTED, bits, varied_bits, cupy.asarray(addresses))

    @property
    def list_address(self) -> int:
        return 0 if self.listed is None else self.listed.data.ptr


def copy_at_each(
    count: int,
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    itemsize: int,
    src: Addresses,
    dst: Addresses,
) -> None:
    """Copy a region `count` times. CuPy reuses an address list only after these launches."""
    for launch in _prepare(
        (count, *map(int, size)),
        (src.stride, *map(int, src_strides)),
        (dst.stride, *map(int, dst_strides)),
        itemsize,
        src.bits,
        dst.bits,
        src.varied_bits,
    ):
        launch(src.first, dst.first, src.list_address, dst.list_address)


@functools.cache
def kernel_of(variant: Variant) -> Any:
    """Return the kernel, which CuPy compiles on its first launch and caches on disk."""
    return cupy.RawKernel(source_of(variant), variant.name, options_of(variant))


class _Prepared(NamedTuple):
    kernel: Any
    grid: tuple[int]
    block: tuple[int]
    shared_bytes: int
    plan: np.void
    src_offset: int
    dst_offset: int

    def __call__(self, src: int, dst: int, src_list: int, dst_list: int) -> None:
        kernel, grid, block, shared_bytes, plan, src_offset, dst_offset = self
        arguments = src + src_offset, dst + dst_offset, src_list, dst_list, plan
        kernel(grid, block, arguments, shared_mem=shared_bytes)


@functools.lru_cache(maxsize=1024)
def _prepare(*region: Any, cast: Conversion | None = None) -> list[_Prepared]:
    return [
        _Prepared(
            kernel_of(cast.fused(launch.variant) if cast else launch.variant),
            (launch.blocks,),
            (launch.threads,),
            launch.shared_bytes,
            np.void(launch.plan),
            launch.src_offset,
            launch.dst_offset,
        )
        for launch in launches_for(*region)
    ]

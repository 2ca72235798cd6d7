"""The kernels in plain NumPy: for small jobs, for `verify`, and where compiled code cannot run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from draster._kernels import Int64s

_SMALL_REGION_BYTES = 2**10  # smaller regions are gathered many at a time
_BATCH_BYTES = 2**15  # the most that is copied through a temporary
_MASKED_BYTES = 2**17  # likewise, of what a mask selects from

empty = np.empty


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def copy(dst: np.ndarray, src: np.ndarray, threads: int | None = None) -> None:
    if dst.shape != src.shape or dst.itemsize != src.itemsize:
        raise ValueError("expected two arrays of one shape and item size")
    _copy_region(address(src), address(dst), src.shape, src.strides, dst.strides, src.itemsize)


def contiguous(src: np.ndarray, threads: int | None = None) -> np.ndarray:
    dst = np.empty(src.shape, src.dtype)
    copy(dst, src)
    return dst


def join(arrays: Sequence[Any], axis: int, *, stack: bool) -> np.ndarray | None:
    if not arrays or any(type(a) is not np.ndarray or a.dtype != arrays[0].dtype for a in arrays):
        return None
    if arrays[0].dtype.hasobject:
        return None
    try:
        joined = (np.stack if stack else np.concatenate)(arrays, axis, dtype=arrays[0].dtype)
    except ValueError:
        return None
    return joined if joined.flags.c_contiguous else contiguous(joined)


def take(src: np.ndarray, indices: Int64s, axis: int) -> None:
    """Return None, so that the caller evaluates the expression instead."""


repeat = take


def convert(
    dst: np.ndarray, src: np.ndarray, threads: int | None = None, *, saturate: bool = False
) -> None:
    if saturate and dst.dtype.kind in "iu" and src.dtype.kind in "iu":
        old, new = np.iinfo(src.dtype), np.iinfo(dst.dtype)
        np.clip(src, max(old.min, new.min), min(old.max, new.max), out=dst, casting="unsafe")
        return
    np.copyto(dst, src, casting="unsafe")
    if saturate and dst.dtype.name == "float8_e4m3fn":  # whose NaN follows its largest value
        bits = dst.view(np.uint8)
        bits -= (bits | 0x80 == 0xFF) & (src == src)


def pick(dst: np.ndarray, src: np.ndarray, indices: Int64s, threads: int | None = None) -> bool:
    return False


def compress(
    dst: np.ndarray, src: np.ndarray, mask: np.ndarray, threads: int | None = None
) -> None:
    filled, step = 0, max(1, _MASKED_BYTES * len(src) // src.nbytes)
    for start in range(0, len(src), step):
        chosen = src[start : start + step].compress(mask[start : start + step], axis=0)
        dst[filled : (filled := filled + len(chosen))] = chosen


def triangle(src: np.ndarray, k: int, *, upper: bool) -> np.ndarray:
    dst = np.zeros(src.shape, src.dtype)
    *_, rows, columns = src.shape
    lower = np.tri(rows, columns, max(-rows, min(k - upper, columns)), bool)
    np.copyto(dst, src, where=~lower if upper else lower)
    return dst


def run_table(
    table: Int64s, itemsize: int, *, ordered: bool = False, threads: int | None = None
) -> None:
    rank = (table.shape[1] - 2) // 3
    for src, dst, *rest in map(np.ndarray.tolist, table):
        _copy_region(src, dst, rest[:rank], rest[rank : 2 * rank], rest[2 * rank :], itemsize)


def gather(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    src_addresses: Int64s,
    dst_addresses: Int64s,
    itemsize: int,
    threads: int | None = None,
) -> None:
    region_bytes = math.prod(size) * itemsize
    if not 0 < region_bytes < _SMALL_REGION_BYTES or len(size) >= 32:
        for src, dst in zip(src_addresses, dst_addresses, strict=True):
            _copy_region(src, dst, size, src_strides, dst_strides, itemsize)
        return

    def regions(addresses: Int64s, strides: Sequence[int]) -> tuple[np.ndarray, Int64s]:
        """Return a view with a region starting at every byte, and the indices of those wanted."""
        first, last = int(addresses.min()), int(addresses.max())
        return _view(first, (last - first + 1, *size), (1, *strides), itemsize), addresses - first

    step = _BATCH_BYTES // max(region_bytes, 16)
    for start in range(0, len(src_addresses), step):
        sources, src_indices = regions(src_addresses[start : start + step], src_strides)
        targets, dst_indices = regions(dst_addresses[start : start + step], dst_strides)
        targets[dst_indices] = sources[src_indices]


def _copy_region(
    src: int,
    dst: int,
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    itemsize: int,
) -> None:
    if itemsize and all(size):
        _view(dst, size, dst_strides, itemsize)[...] = _view(src, size, src_strides, itemsize)


def view_at(start: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> np.ndarray:
    """Return a view of the memory at an address, which the caller must keep alive."""
    return _view(start, shape, strides, dtype.itemsize).view(dtype)


def _view(start: int, size: Sequence[int], strides: Sequence[int], itemsize: int) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (int(start), False),
        "shape": tuple(size),
        "strides": tuple(strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

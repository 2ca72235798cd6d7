"""The plain twin of the fast kernels: one NumPy assignment a region, to test them against."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from draster._kernels import Int64s

empty = np.empty


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def copy(dst: np.ndarray, src: np.ndarray, threads: int | None = None) -> None:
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
    return contiguous(joined)


def take(src: np.ndarray, indices: Int64s, axis: int) -> None:
    """Left to the general route, as `repeat` is."""


repeat = take


def run_table(
    table: Int64s, itemsize: int, *, ordered: bool = False, threads: int | None = None
) -> None:
    rank = (table.shape[1] - 2) // 3
    for src, dst, *rest in table.tolist():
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
    for src, dst in zip(src_addresses.tolist(), dst_addresses.tolist(), strict=True):
        _copy_region(src, dst, size, src_strides, dst_strides, itemsize)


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


def _view(start: int, size: Sequence[int], strides: Sequence[int], itemsize: int) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (int(start), False),
        "shape": tuple(size),
        "strides": tuple(strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

"""The CPU back end.

A small region is copied by one compiled call (`direct`). A large one gets a `program`, which
`tiled` or `strips` runs on several threads. `dispatch` chooses, and `native` loads the code.
`casting` and `gathering` run the kernels that convert or select items.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s, host_kernels
from draster._kernels.cores import borrowed_pool
from draster._kernels.cpu import dispatch
from draster._kernels.cpu.casting import convert
from draster._kernels.cpu.dispatch import DIRECT_MOVES, spec_of
from draster._kernels.cpu.gathering import compress, pick, triangle
from draster._kernels.cpu.native import available, is_built, library
from draster._kernels.cpu.parallel import address
from draster._kernels.taking import repeat, take

__all__ = [
    "address",
    "available",
    "compress",
    "contiguous",
    "convert",
    "copy",
    "copy_padded",
    "empty",
    "gather",
    "is_built",
    "join",
    "pick",
    "repeat",
    "run_table",
    "take",
    "triangle",
]

_MOVES_BESIDE_POOL = DIRECT_MOVES // 8  # threads that are already running pay sooner

empty = np.empty


def copy(dst: np.ndarray, src: np.ndarray, threads: int | None = None) -> None:
    # Compiled code reads the array objects themselves, and checks nothing.
    if not (isinstance(dst, np.ndarray) and isinstance(src, np.ndarray)):
        raise TypeError("expected two NumPy arrays")
    if dst.shape != src.shape or dst.itemsize != src.itemsize:
        raise ValueError("expected two arrays of one shape and item size")
    moves = _MOVES_BESIDE_POOL if threads != 1 and borrowed_pool.get() else DIRECT_MOVES
    if need := library().copy_views(dst, src, src.itemsize, moves):
        _copy_large(dst, src, need, threads)


def contiguous(src: np.ndarray, threads: int | None = None) -> np.ndarray:
    if not isinstance(src, np.ndarray):
        raise TypeError(f"expected a NumPy array, not {type(src).__name__}")
    dst = np.empty(src.shape, src.dtype)
    if need := library().copy_views(dst, src, src.itemsize, DIRECT_MOVES):
        _copy_large(dst, src, need, threads)
    return dst


def _copy_large(dst: np.ndarray, src: np.ndarray, need: int, threads: int | None) -> None:
    spec = spec_of(src.shape, src.strides, dst.strides, src.itemsize)
    dispatch.copy_declined(spec, address(src), address(dst), need, threads)


def copy_padded(dst: np.ndarray, src: np.ndarray) -> None:
    """Copy a `src` that is shorter on the last axis, and fill the rest of `dst` with zeros.

    Both are written in one pass, which is faster than a copy and then a fill.
    """
    count, lanes = src.shape[-1], dst.shape[-1]
    if dst.shape[:-1] != src.shape[:-1] or dst.itemsize != src.itemsize or count > lanes:
        raise ValueError("expected a source that fits its destination")
    spec = spec_of(src.shape[:-1], src.strides[:-1], dst.strides[:-1], src.itemsize)
    step = dst.strides[-1]
    kernels = host_kernels(dst.nbytes)
    if kernels.copy is copy and dst.nbytes and step > 0 and spec.worth_planning(lanes):
        sources = np.zeros(lanes, np.int64)
        sources[:count] = address(src) + np.arange(count) * src.strides[-1]
        dispatch.copy_interleaved(spec, sources, address(dst), step, None)
    else:
        spare = dst[..., count:]
        kernels.copy(dst[..., :count], src)
        kernels.copy(spare, np.broadcast_to(np.zeros((), dst.dtype), spare.shape))


def join(arrays: Sequence[Any], axis: int, *, stack: bool) -> np.ndarray | None:
    arrays = tuple(arrays)
    if not arrays or type(first := arrays[0]) is not np.ndarray or first.dtype.hasobject:
        return None
    rank, count = first.ndim, len(arrays)
    if not -rank - stack <= axis < rank + stack:
        return None
    axis %= rank + stack
    table = np.empty((count, 2 + 3 * rank), np.int64)
    unlike = library().describe(arrays, count, address(table))
    if unlike < 0 or (unlike & 2 and any(array.dtype != first.dtype for array in arrays)):
        return None
    shape, sizes = list(first.shape), table[:, 2 : 2 + rank]
    if unlike & 1:
        misfits = sizes != sizes[0]
        if not stack:
            misfits[:, axis] = False
        if misfits.any():
            return None
    if stack:
        shape.insert(axis, count)
    else:
        shape[axis] = int(sizes[:, axis].sum()) if unlike & 1 else count * shape[axis]
    out = np.empty(shape, first.dtype)
    if not out.nbytes:
        return out
    strides, start = list(out.strides), address(out)
    step = strides.pop(axis) if stack else strides[axis]
    if unlike & 1:
        lengths = np.ones(count, np.int64) if stack else sizes[:, axis]
        table[:, 1] = start + (np.cumsum(lengths) - lengths) * step
        table[:, 2 + 2 * rank :] = strides
        dispatch.copy_disjoint(table, out.itemsize, None)
    else:
        step *= 1 if stack else first.shape[axis]
        targets = np.arange(start, start + count * step, step)
        each = spec_of(first.shape, first.strides, tuple(strides), out.itemsize)
        dispatch.copy_many(each, table[:, 0].copy(), targets, None)
    return out


def run_table(
    table: Int64s, itemsize: int, *, ordered: bool = False, threads: int | None = None
) -> None:
    table = np.ascontiguousarray(table, np.int64)
    if not (len(table) and itemsize):
        return
    if ordered or len(table) == 1:
        dispatch.copy_in_order(table, itemsize, threads)
    else:
        dispatch.copy_disjoint(table, itemsize, threads)


def gather(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    src_addresses: Int64s,
    dst_addresses: Int64s,
    itemsize: int,
    threads: int | None = None,
) -> None:
    sources = np.ascontiguousarray(src_addresses, np.int64).ravel()
    targets = np.ascontiguousarray(dst_addresses, np.int64).ravel()
    if len(sources) != len(targets):
        raise ValueError("expected as many source addresses as destination addresses")
    if len(sources) and itemsize and all(size):
        axes = (tuple(map(int, values)) for values in (size, src_strides, dst_strides))
        dispatch.copy_many(spec_of(*axes, itemsize), sources, targets, threads)

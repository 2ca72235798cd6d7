"""Select items by indices, by a mask, or by a matrix's diagonal, on several threads."""

from __future__ import annotations

import itertools

import numpy as np

from draster._kernels.cpu.layout import LINE_BYTES
from draster._kernels.cpu.native import library
from draster._kernels.cpu.parallel import address, nest_of, run_parallel, thread_count
from draster._kernels.taking import is_index

_INDEX_BYTES = 32  # are copied in the time that following an index takes
_MASK_BYTES = 8  # likewise for an element of a mask
_PARTS_A_THREAD = 4
_LONGEST_ITEM_BYTES = 2**16  # adjacent items are moved as one, but threads need several


def pick(dst: np.ndarray, src: np.ndarray, indices: np.ndarray, threads: int | None = None) -> bool:
    rank, columns = dst.ndim, indices.shape[-1]
    fits = src.shape[:rank] == dst.shape == indices.shape[:-1] and src.ndim == rank + columns
    if not fits or src.itemsize != dst.itemsize or not is_index(indices.dtype):
        raise ValueError("expected signed indices, and arrays whose shapes and item sizes fit")
    if not (dst.nbytes and (columns == 1 or indices.strides[-1] == indices.itemsize)):
        return False
    nest = nest_of(dst.shape, src.strides[:rank], dst.strides, indices.strides[:-1])
    axes, nbytes = nest[1:].reshape(-1, 4).tolist(), dst.itemsize
    if len(axes) > 1 and axes[0][1:] == [nbytes, nbytes, 0]:
        if axes[0][0] * nbytes <= _LONGEST_ITEM_BYTES:
            nbytes *= axes.pop(0)[0]
        else:
            return False
    if nbytes < LINE_BYTES and _transposes(axes, min(map(abs, src.strides[rank:]))):
        return False
    nest = np.array([len(axes), *itertools.chain(*axes)], np.int64)
    next_row = axes[1][1] if len(axes) > 1 else 0
    indexed = zip(src.shape[rank:], src.strides[rank:], strict=True)
    header = 0, nbytes, indices.itemsize, next_row, columns
    record = np.array([*header, *itertools.chain(*indexed)], np.int64)
    count = dst.nbytes // nbytes
    arguments = tuple(map(address, (nest, src, dst, indices, record)))
    threads = thread_count(dst.nbytes + count * _INDEX_BYTES, threads)
    run_parallel(library().pick_rows, count, arguments, threads)
    return not record[0]


def _transposes(axes: list[list[int]], indexed_stride: int) -> bool:
    """Tell whether an outer loop walks the source's cache lines, which regions do faster."""
    (_, src_step, _, index_step), *outer = axes
    step = abs(src_step) + (indexed_stride if index_step else 0)
    return step >= LINE_BYTES and any(
        not index and abs(src) < LINE_BYTES <= size * abs(src) for size, src, _, index in outer
    )


def compress(
    dst: np.ndarray, src: np.ndarray, mask: np.ndarray, threads: int | None = None
) -> None:
    if not all(array.flags.c_contiguous for array in (dst, src, mask)) or mask.dtype != bool:
        raise ValueError("expected contiguous arrays and a boolean mask")
    nbytes = src.nbytes // len(mask)
    threads = thread_count(dst.nbytes + len(mask) * _MASK_BYTES, threads)
    parts = threads * _PARTS_A_THREAD
    starts = [len(mask) * part // parts for part in range(parts + 1)]
    counts = [np.count_nonzero(mask[a:b]) for a, b in itertools.pairwise(starts)]
    if mask.shape != src.shape[:1] or sum(counts) * nbytes != dst.nbytes:
        raise ValueError("the mask does not fit the arrays")
    edges = np.column_stack([starts, address(dst) + np.cumsum([0, *counts]) * nbytes])
    arguments = address(src), address(mask), nbytes, address(edges)
    run_parallel(library().compress_parts, parts, arguments, threads)


def triangle(src: np.ndarray, k: int, *, upper: bool) -> np.ndarray:
    *_, rows, columns = src.shape
    dst, itemsize = np.empty(src.shape, src.dtype), src.itemsize
    edge = max(-rows, min(k + (not upper), columns)) * itemsize
    moves = (0,) * (src.ndim - 2) + (itemsize,)
    nest = nest_of(src.shape[:-1], src.strides[:-1], dst.strides[:-1], moves)
    if src.strides[-1] != itemsize:
        raise ValueError("expected contiguous rows")
    arguments = address(nest), address(src), address(dst), edge, columns * itemsize, int(upper)
    threads = thread_count(dst.nbytes, None)
    run_parallel(library().triangle_rows, dst.size // columns, arguments, threads)
    return dst

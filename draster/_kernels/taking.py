"""Take from arrays on the host: by the `pick` kernel if they are large, and else by NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from draster._kernels import Int64s, kernels_for
from draster._kernels.casting import is_real
from draster._limits import MAX_RANK

_LONG_RUN_BYTES = 1024
_SMALL_BYTES = 2**17  # copied sooner than regions are worked out
_LARGE_BYTES = 2**24  # from here on, threads make up for working them out
_KERNEL_BYTES = 2**21  # for less, NumPy is done as soon (`benchmarks.calls`)


def is_index(dtype: np.dtype[Any]) -> bool:
    """Tell whether `pick` reads indices of this dtype as they are."""
    return dtype.kind == "i" and dtype.isnative


def take(
    src: np.ndarray, indices: Int64s, axis: int, threads: int | None = None
) -> np.ndarray | None:
    flat, before, after = indices.ravel(), src.shape[:axis], src.shape[axis + 1 :]
    taken, nbytes = None, src.nbytes // src.shape[axis] * len(flat)
    turned = after and src.strides[-1] > src.itemsize
    if turned and _SMALL_BYTES < src.nbytes <= min(2 * nbytes, _KERNEL_BYTES):
        src = kernels_for("cpu").contiguous(src, threads)  # sooner than regions are worked out
    if nbytes >= _KERNEL_BYTES:
        along = flat.reshape(-1, *[1] * len(after))
        taken = _picked(src, along, axis, (*before, len(flat), *after), threads)
    try:
        if taken is None and src.ndim == 1 and not src.flags.c_contiguous:
            taken = src[flat]
        elif taken is None and _suits_numpy(src, axis, len(flat)):
            taken = src.take(flat, axis)
    except IndexError:
        return None
    return None if taken is None else taken.reshape((*before, *indices.shape, *after))


def take_along_axis(src: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray | None:
    """Do as NumPy's function does. Returns None where it would raise."""
    try:
        axis = normalize_axis_index(axis, src.ndim)
        if indices.ndim == src.ndim and max(src.size, indices.size) > 2**10:
            others = (*src.shape[:axis], 1, *src.shape[axis + 1 :])
            shape = np.broadcast_shapes(others, indices.shape)
            if (taken := _picked(src, indices, axis, shape, None)) is not None:
                return taken
        return np.ascontiguousarray(np.take_along_axis(src, indices, axis))
    except (IndexError, ValueError):
        return None


def _picked(
    src: np.ndarray, indices: Int64s, axis: int, shape: tuple[int, ...], threads: int | None
) -> np.ndarray | None:
    if src.ndim >= MAX_RANK:
        return None
    dst = np.empty(shape, src.dtype)
    return dst if pick_along(dst, src, indices, axis, threads) else None


def pick_along(
    dst: np.ndarray, src: np.ndarray, indices: Int64s, axis: int, threads: int | None
) -> bool:
    """Fill `dst` from `src` along an axis, by indices that broadcast to it, as `pick` does."""
    lines = np.broadcast_to(src[..., None].swapaxes(axis, -1), (*dst.shape, src.shape[axis]))
    indices = np.broadcast_to(indices, dst.shape)[..., None]
    return kernels_for("cpu").pick(dst, lines, indices, threads)


def triangle(src: np.ndarray, k: int, *, upper: bool) -> np.ndarray | None:
    """Return NumPy's `triu` or `tril` of a large array of numbers, or None for any other."""
    if src.ndim < 2 or src.nbytes < 2**14 or not (is_real(src.dtype) or src.dtype.kind == "c"):
        return None
    if not isinstance(k, int) or any(np.zeros(1).astype(src.dtype).tobytes()):
        return None  # as for float8_e8m0fnu, which has no zero
    kernels = kernels_for("cpu")
    rows = src if src.strides[-1] == src.itemsize else kernels.contiguous(src)
    return kernels.triangle(rows, k, upper=upper)


def repeat(src: np.ndarray, counts: Int64s, axis: int) -> np.ndarray | None:
    suits = src.ndim == 1 or _suits_numpy(src, axis, int(counts.sum()))
    return src.repeat(counts, axis) if suits else None


def _suits_numpy(src: np.ndarray, axis: int, count: int) -> bool:
    """Return whether NumPy is faster. It uses one thread, and copies a strided source first."""
    nbytes = src.nbytes // src.shape[axis] * count
    if not (src.flags.c_contiguous and src.flags.aligned) and src.nbytes > _SMALL_BYTES:
        return axis == src.ndim - 1 and src.strides[-1] == src.itemsize and 4 * nbytes > src.nbytes
    run_bytes = math.prod(src.shape[axis + 1 :]) * src.itemsize
    return run_bytes < _LONG_RUN_BYTES or nbytes < _LARGE_BYTES

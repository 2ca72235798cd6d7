"""Use NumPy for `take` and `repeat` of short runs, where it beats a list of addresses."""

from __future__ import annotations

import math

import numpy as np

from draster._kernels import Int64s

_LONG_RUN_BYTES = 1024
_SMALL_BYTES = 2**17  # copied sooner than regions are worked out
_LARGE_BYTES = 2**24  # from here on, threads make up for working them out


def take(src: np.ndarray, indices: Int64s, axis: int) -> np.ndarray | None:
    flat = indices.ravel()
    try:
        if src.ndim == 1 and not src.flags.c_contiguous:
            taken = src[flat]
        elif _suits_numpy(src, axis, len(flat)):
            taken = src.take(flat, axis)
        else:
            return None
    except IndexError:
        return None
    return taken.reshape((*src.shape[:axis], *indices.shape, *src.shape[axis + 1 :]))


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

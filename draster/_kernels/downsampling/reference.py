"""Reduce whole windows with NumPy. The compiled kernels give the same bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draster._regions.box import Shape, contiguous_boxes

_STEP_ITEMS = 2**14  # of the source, at a time
_ITEM_BYTES = 48  # the temporary arrays for each of those
_LOOPED_ITEMS = 64  # Python loops over windows of up to this size


def overhead_bytes(window_items: int, items: int) -> int:
    """Return the most memory that `reduce` uses for a source of `items` elements."""
    return min(items, max(window_items, _STEP_ITEMS)) * _ITEM_BYTES


def reduce(dst: np.ndarray, src: np.ndarray, window: Shape, method: str) -> None:
    """Fill `dst` with the mean or mode of each window of `src`."""
    count, wide = math.prod(window), [axis for axis, n in enumerate(window) if n > 1]
    strides = [stride * n for stride, n in zip(src.strides, window, strict=True)]
    windows: Any = np.lib.stride_tricks.as_strided(
        src.view(f"V{src.itemsize}"),
        (*[window[axis] for axis in wide], *dst.shape),
        (*[src.strides[axis] for axis in wide], *strides),
    ).view(src.dtype)
    for box in contiguous_boxes(dst.shape, max(1, _STEP_ITEMS // count)):
        values = windows[(..., *map(slice, *box))].reshape(count, -1)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        with np.errstate(all="ignore"):
            box.of(dst)[...] = (_mean if method == "mean" else _mode)(values).reshape(box.shape)


def _mean(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biu":
        return _integer_mean(values)
    # Floats are added in row-major order, so the result does not depend on how an array is cut.
    wide: Any = values.dtype if values.itemsize >= 4 else np.dtype(np.float32)
    if len(values) > _LOOPED_ITEMS:
        total = np.add.accumulate(values.astype(wide))[-1]
    else:
        total = values[0].astype(wide)
        for row in values[1:]:
            total += row
    parts = total.view(total.real.dtype)
    return (parts / parts.dtype.type(len(values))).view(wide)


def _integer_mean(values: np.ndarray) -> np.ndarray:
    """Round half to even. The halves of 64-bit values are added apart, so nothing overflows."""
    count, total_type = len(values), np.int64 if values.dtype.kind == "i" else np.uint64
    if values.itemsize < 8:
        mean, rest = np.divmod(values.sum(0, total_type), count)
    else:
        high, rest = np.divmod((values >> 32).sum(0), count)
        low, rest = np.divmod((rest << 32) + (values & 0xFFFFFFFF).sum(0), count)
        mean = (high << 32) + low
    return mean + (2 * rest + (mean & 1) > count)


def _mode(values: np.ndarray) -> np.ndarray:
    """Return the most frequent value of each column; of several, the smallest.

    No NaN equals another, and NaN is the largest. Of 0.0 and -0.0, the first stands for both.
    """
    if values.dtype.kind not in "biufc" or values.dtype.isbuiltin == 2:
        values = values.astype(np.float32)
    ordered = np.sort(values, axis=0, kind="stable")
    positions = np.arange(len(values))[:, None]
    starts = np.zeros(ordered.shape, np.intp)
    starts[1:] = np.where(ordered[1:] != ordered[:-1], positions[1:], 0)
    np.maximum.accumulate(starts, out=starts)
    columns = np.arange(values.shape[1])
    return ordered[starts[(positions - starts).argmax(0), columns], columns]

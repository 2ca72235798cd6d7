"""Concatenate and stack on the GPU, with little overhead for each input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.fields import describe
from draster._kernels.cuda.launching import (
    Addresses,
    copy_at_each,
    copy_region,
    kernel_of,
    span_bytes,
)
from draster._kernels.cuda.memory import empty
from draster._kernels.cuda.tables import FEW_REGIONS, run_table
from draster._kernels.cuda_plans.direct import joined_launch
from draster._kernels.cuda_plans.loops import MAX_LAUNCH_BYTES, MAX_LISTED, alignment

# A table's kernels are the faster, but making one takes as long as moving this many units, and
# this many more for each input.
TABLE_UNITS = 2**24
TABLE_UNITS_AN_INPUT = 2**16
# A few inputs smaller than this are copied sooner than a list of their addresses is uploaded.
LIST_BYTES = 2**18


def join(arrays: Sequence[Any], axis: int, *, stack: bool) -> Any | None:
    rows = describe(arrays)
    if rows is None:
        return None
    first, rank = arrays[0], arrays[0].ndim + stack
    if not -rank <= axis < rank:
        return None
    if 2 < len(rows) <= FEW_REGIONS and first.nbytes < LIST_BYTES:
        return _join_few(arrays, axis % rank, stack)
    if len(rows) <= MAX_LISTED and (rows[:, 1:] == rows[0, 1:]).all():
        return _join_alike(first, rows[:, 0], axis % rank, stack)
    if len(rows) <= FEW_REGIONS:
        return _join_few(arrays, axis % rank, stack)
    return _join_unlike(first, rows, axis % rank, stack)


def _join_alike(first: Any, addresses: Int64s, axis: int, stack: bool) -> Any:
    """Join inputs of equal shape and strides, as one region with an axis over the inputs."""
    count, size = len(addresses), first.shape
    length = 1 if stack else size[axis]
    joined = empty((*size[:axis], count * length, *size[axis + (not stack) :]), first.dtype)
    strides = joined.strides
    copy_at_each(
        count,
        size,
        first.strides,
        strides[:axis] + strides[axis + stack :],
        first.itemsize,
        Addresses.through(addresses, span_bytes(size, first.strides, first.itemsize)),
        Addresses.even(joined.data.ptr, length * strides[axis]),
    )
    return joined


def _join_few(arrays: Sequence[Any], axis: int, stack: bool) -> Any | None:
    """Join with one kernel launch for each input."""
    sizes = [x.shape for x in arrays]
    after = axis + (not stack)
    head, tail = sizes[0][:axis], sizes[0][after:]
    if any(size[:axis] != head or size[after:] != tail for size in sizes):
        return None
    lengths = [1 if stack else size[axis] for size in sizes]
    joined = empty((*head, sum(lengths), *tail), arrays[0].dtype)
    strides, dst = joined.strides, joined.data.ptr
    dst_strides = strides[:axis] + strides[axis + stack :]
    for x, size, length in zip(arrays, sizes, lengths, strict=True):
        copy_region(size, x.strides, dst_strides, x.itemsize, x.data.ptr, dst)
        dst += length * strides[axis]
    return joined


def _join_unlike(first: Any, rows: Int64s, axis: int, stack: bool) -> Any | None:
    rank, shape = first.ndim, list(first.shape)
    if any((rows[:, 1 + k] != shape[k]).any() for k in range(rank) if stack or k != axis):
        return None
    lengths = np.ones(len(rows), np.int64) if stack else rows[:, 1 + axis]
    ends = lengths.cumsum()
    shape[axis : axis + (not stack)] = [int(ends[-1])]
    joined = empty(shape, first.dtype)
    if not joined.nbytes or (not stack and _copy_contiguous(rows, ends, axis, joined)):
        return joined
    strides = joined.strides
    table = np.empty((len(rows), 2 + 3 * rank), np.int64)
    table[:, 0] = rows[:, 0]
    table[:, 1] = joined.data.ptr + (ends - lengths) * strides[axis]
    table[:, 2 : 2 + 2 * rank] = rows[:, 1:]
    table[:, 2 + 2 * rank :] = strides[:axis] + strides[axis + stack :]
    run_table(table, first.itemsize)
    return joined


def _copy_contiguous(rows: Int64s, ends: Int64s, axis: int, joined: Any) -> bool:
    """Concatenate in one launch that needs no table, if the inputs are contiguous and small."""
    count, rank, shape = len(rows), joined.ndim, joined.shape
    stride: Any = joined.itemsize
    for k in reversed(range(rank)):
        size = rows[:, 1 + k] if k == axis else shape[k]
        wrong = rows[:, 1 + rank + k] != stride
        # A stride means nothing on an axis of length 1, or in an empty input.
        if shape[k] > 1 and wrong.any() and (rows[wrong, 1 + axis] > (k == axis)).any():
            return False
        stride = stride * size
    words = np.zeros(2 * count + 1, np.int64)
    words[:count] = rows[:, 0]
    edges = np.multiply(ends, joined.strides[axis], out=words[count + 1 :])
    unit_bytes = alignment(int(np.bitwise_or.reduce(words)))
    units = joined.nbytes // unit_bytes
    if units > min(TABLE_UNITS + TABLE_UNITS_AN_INPUT * count, MAX_LAUNCH_BYTES):
        return False
    edges >>= unit_bytes.bit_length() - 1
    launch, uploaded = joined_launch(units, unit_bytes, count, int(edges[-1])), cupy.asarray(words)
    arguments = uploaded.data.ptr, joined.data.ptr, np.void(launch.plan)
    kernel_of(launch.variant)((launch.blocks,), (launch.threads,), arguments)
    return True

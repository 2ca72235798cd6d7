"""`concat` and `stack`, at a small cost for each input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda.fields import describe
from draster._kernels.cuda.launching import Steps, copy_steps
from draster._kernels.cuda.memory import empty
from draster._kernels.cuda.tables import run_table
from draster._kernels.cuda_plans.loops import MAX_LISTED


def join(arrays: Sequence[Any], axis: int, *, stack: bool) -> Any | None:
    rows = describe(arrays)
    if rows is None:
        return None
    first, rank = arrays[0], arrays[0].ndim + stack
    if not -rank <= axis < rank:
        return None
    if len(rows) <= MAX_LISTED and (rows[:, 1:] == rows[0, 1:]).all():
        return _join_alike(first, rows[:, 0], axis % rank, stack)
    return _join_unlike(first, rows, axis % rank, stack)


def _join_alike(first: Any, addresses: Int64s, axis: int, stack: bool) -> Any:
    """The inputs are one more axis of a single region."""
    count, size = len(addresses), first.shape
    length = 1 if stack else size[axis]
    joined = empty((*size[:axis], count * length, *size[axis + (not stack) :]), first.dtype)
    strides = joined.strides
    copy_steps(
        count,
        size,
        first.strides,
        strides[:axis] + strides[axis + stack :],
        first.itemsize,
        Steps.through(addresses),
        Steps.even(joined.data.ptr, length * strides[axis]),
    )
    return joined


def _join_unlike(first: Any, rows: Int64s, axis: int, stack: bool) -> Any | None:
    rank = first.ndim
    sizes = rows[:, 1 : 1 + rank]
    shared_sizes = sizes if stack else np.delete(sizes, axis, axis=1)
    if (shared_sizes != shared_sizes[0]).any():
        return None
    lengths = np.ones(len(rows), np.int64) if stack else sizes[:, axis]
    shape = shared_sizes[0].tolist()
    shape.insert(axis, int(lengths.sum()))
    joined = empty(shape, first.dtype)
    strides = joined.strides
    table = np.empty((len(rows), 2 + 3 * rank), np.int64)
    table[:, 0] = rows[:, 0]
    table[:, 1] = joined.data.ptr + (np.cumsum(lengths) - lengths) * strides[axis]
    table[:, 2 : 2 + 2 * rank] = rows[:, 1:]
    table[:, 2 + 2 * rank :] = strides[:axis] + strides[axis + stack :]
    run_table(table, first.itemsize)
    return joined

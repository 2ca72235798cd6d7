"""`concat` and `stack` of thousands of arrays, where the time goes on looking at each in Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels.cuda.driver import DEVICE_COUNT, cupy
from draster._kernels.cuda.launching import Steps, address, copy_steps
from draster._kernels.cuda.memory import empty
from draster._kernels.cuda.tables import run_table
from draster._kernels.cuda_plans.loops import MAX_LISTED


def join(arrays: Sequence[Any], axis: int, *, stack: bool) -> Any | None:
    if not arrays or type(arrays[0]) is not cupy.ndarray:
        return None
    rank = arrays[0].ndim + stack
    if not -rank <= axis < rank:
        return None
    addresses = _addresses_if_alike(arrays)
    if addresses is None:
        return _join_unlike(arrays, axis % rank, stack)
    return _join_alike(arrays[0], addresses, axis % rank, stack)


def _addresses_if_alike(arrays: Sequence[Any]) -> list[int] | None:
    """Their addresses, if all the arrays are C-contiguous and of one shape and dtype."""
    # `shape` and `flags` build an object on each use, and take three times as long as these twins.
    try:
        shape, dtype = arrays[0]._shape, arrays[0].dtype
        addresses = [
            x.data.ptr
            for x in arrays
            if x._shape == shape and (x.dtype is dtype or x.dtype == dtype) and x._c_contiguous
        ]
    except AttributeError:
        return None
    if DEVICE_COUNT > 1 and {x.data.device_id for x in arrays} != {cupy.cuda.runtime.getDevice()}:
        return None
    return addresses if len(addresses) == len(arrays) <= MAX_LISTED else None


def _join_alike(first: Any, addresses: list[int], axis: int, stack: bool) -> Any:
    count, size = len(addresses), first.shape
    length = 1 if stack else size[axis]
    after = size[axis + (not stack) :]
    joined = empty((*size[:axis], count * length, *after), first.dtype)
    strides = joined.strides
    copy_steps(
        count,
        size,
        first.strides,
        strides[:axis] + strides[axis + stack :],
        first.itemsize,
        Steps.through(np.fromiter(addresses, np.int64, count)),
        Steps.even(joined.data.ptr, length * strides[axis]),
    )
    return joined


def _join_unlike(arrays: Sequence[Any], axis: int, stack: bool) -> Any | None:
    dtype, rank = arrays[0].dtype, arrays[0].ndim
    if any(type(x) is not cupy.ndarray or x.dtype != dtype or x.ndim != rank for x in arrays):
        return None
    table = np.empty((len(arrays), 2 + 3 * rank), np.int64)
    table[:, : 2 + 2 * rank] = [(address(x), 0, *x.shape, *x.strides) for x in arrays]
    sizes = table[:, 2 : 2 + rank]
    shared_sizes = sizes if stack else np.delete(sizes, axis, axis=1)
    if (shared_sizes != shared_sizes[0]).any():
        return None
    lengths = np.ones(len(arrays), np.int64) if stack else sizes[:, axis]
    shape = shared_sizes[0].tolist()
    shape.insert(axis, int(lengths.sum()))
    joined = empty(shape, dtype)
    strides = joined.strides
    table[:, 1] = joined.data.ptr + (np.cumsum(lengths) - lengths) * strides[axis]
    table[:, 2 + 2 * rank :] = strides[:axis] + strides[axis + stack :]
    run_table(table, dtype.itemsize)
    return joined

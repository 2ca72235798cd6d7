"""`rechunk`, for dask arrays and lazy ones."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from draster._api.conversion.array_conversion import is_dask, to_expr
from draster._api.lazy.array import Array


def rechunk(x: Any, /, chunks: Any) -> Any:
    """Return `x` in other chunks: a dask array for a dask array, else a lazy `Array`.

    `chunks` is what dask's `rechunk` takes, and a dict may also name dimensions. An `Array`'s
    chunks are all alike, and no data moves until `store` writes them.
    """
    from draster.scheduling.graphs.arrays import normalized_chunks, to_dask

    if is_dask(x) and _has_chunks(x, chunks):
        return copy.copy(x)  # assigning to a dask array changes it in place
    expr = to_expr(x)
    if is_dask(x):
        return to_dask(expr, chunks, device=None)
    cell = tuple([max(1, *along) for along in normalized_chunks(expr, chunks)])
    return Array(expr.with_metadata(dataclasses.replace(expr.metadata, chunks=cell, shards=None)))


def _has_chunks(x: Any, chunks: Any) -> bool:
    """Tell whether plain `chunks` are those of a dask array, far sooner than by planning."""
    own = x.chunks
    if type(chunks) is dict:
        by_axis = dict(enumerate(own + own, -x.ndim))
        return all(axis in by_axis and _fits(by_axis[axis], chunks[axis]) for axis in chunks)
    each = [chunks] * x.ndim if type(chunks) is int else chunks
    return type(each) in (tuple, list) and len(each) == x.ndim and all(map(_fits, own, each))


def _fits(own: tuple[int, ...], asked: Any) -> bool:
    if type(asked) is not int:
        return asked is None or (type(asked) is tuple and asked == own)
    *whole, last = own
    return (asked == -1 and not whole) or (0 < last <= asked and set(whole) <= {asked})

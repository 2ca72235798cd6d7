"""`rechunk`, for dask arrays and lazy ones."""

from __future__ import annotations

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

    expr = to_expr(x)
    if is_dask(x):
        return to_dask(expr, chunks, device=None)
    cell = tuple([max(1, *along) for along in normalized_chunks(expr, chunks)])
    return Array(expr.with_metadata(dataclasses.replace(expr.metadata, chunks=cell, shards=None)))

"""Two things that xarray has no hook for. Importing this module adds them.

Each acts only on objects that hold a `draster.Array`, and leaves every other call as it was.
"""

from __future__ import annotations

import functools
from typing import Any

import xarray as xr
from xarray.core import indexing, nputils
from xarray.namedarray.parallelcompat import guess_chunkmanager

from draster._api.lazy.array import Array


def _keep_chunk_manager(kind: Any) -> None:
    """Left to itself, `chunk()` hands any array to dask, which takes the job from the planner."""
    original = kind.chunk

    @functools.wraps(original)
    def chunk(self: Any, *args: Any, **kwargs: Any) -> Any:
        variables = self.variables.values() if isinstance(self, xr.Dataset) else [self]
        held = any(isinstance(variable._data, Array) for variable in variables)
        if held and kwargs.get("chunked_array_type") is None:
            kwargs["chunked_array_type"] = "draster"
        elif held and isinstance(self, xr.Variable) and _is_dask(kwargs["chunked_array_type"]):
            self = self.copy(data=self.data.to_dask(self.data.chunks))
        return original(self, *args, **kwargs)

    kind.chunk = chunk


def _is_dask(manager: Any) -> bool:
    return guess_chunkmanager(manager) is guess_chunkmanager("dask")


def _allow_pointwise_indexing(adapter: Any) -> None:
    """xarray refuses it for all array API arrays, since older standards lack it."""
    original = adapter._vindex_get

    @functools.wraps(original)
    def vindex(self: Any, indexer: Any) -> Any:
        if isinstance(self.array, Array):
            return nputils.NumpyVIndexAdapter(self.array)[indexer.tuple]
        return original(self, indexer)

    adapter._vindex_get = vindex


_keep_chunk_manager(xr.Dataset)
_keep_chunk_manager(xr.Variable)
# These are internal to xarray, so a release without them costs this one feature, and no import.
if hasattr(getattr(indexing, "ArrayApiIndexingAdapter", None), "_vindex_get"):
    _allow_pointwise_indexing(indexing.ArrayApiIndexingAdapter)

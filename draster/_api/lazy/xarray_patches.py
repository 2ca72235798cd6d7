"""Patch xarray where it has no hook. Objects that hold no `draster.Array` behave as before."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

_installed = False


def install(array_type: type[Any]) -> None:
    """Patch xarray once, if it has been imported."""
    global _installed
    xr: Any = sys.modules.get("xarray")
    if _installed or not hasattr(xr, "Dataset"):
        return
    _keep_chunk_manager(xr.Dataset, array_type)
    _keep_chunk_manager(xr.Variable, array_type)
    _allow_pointwise_indexing(xr, array_type)
    _map_blocks_through_dask(xr, array_type)
    _installed = True


def _keep_chunk_manager(kind: Any, array_type: type[Any]) -> None:
    """Stop `chunk()` from handing the array to dask, which would take the job from the planner."""
    original = kind.chunk

    @functools.wraps(original)
    def chunk(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_dataset = hasattr(kind, "variables")
        variables = self.variables.values() if is_dataset else [self]
        # `data` would load a variable that is still in its file, but that one has no chunks.
        held = any(v.chunks is not None and isinstance(v.data, array_type) for v in variables)
        if held and kwargs.get("chunked_array_type") is None:
            kwargs["chunked_array_type"] = "draster"
        elif held and not is_dataset and _is_dask(kwargs["chunked_array_type"]):
            self = self.copy(data=self.data.to_dask(self.data.chunks))
        return original(self, *args, **kwargs)

    kind.chunk = chunk


def _is_dask(manager: Any) -> bool:
    from xarray.namedarray.parallelcompat import guess_chunkmanager

    return guess_chunkmanager(manager) is guess_chunkmanager("dask")


def _allow_pointwise_indexing(xr: Any, array_type: type[Any]) -> None:
    """Allow what xarray refuses for all array API arrays, since older standards lack it."""
    try:
        adapter, pointwise = (
            xr.core.indexing.ArrayApiIndexingAdapter,
            xr.core.nputils.NumpyVIndexAdapter,
        )
        original = adapter._vindex_get
    except AttributeError:  # these are private; without them, xarray raises its own TypeError
        return

    @functools.wraps(original)
    def vindex(self: Any, indexer: Any) -> Any:
        if isinstance(self.array, array_type):
            return pointwise(self.array)[indexer.tuple]
        return original(self, indexer)

    adapter._vindex_get = vindex


def _map_blocks_through_dask(xr: Any, array_type: type[Any]) -> None:
    """Make `map_blocks` go chunk by chunk. For all but dask's arrays, xarray passes the whole."""
    parallel: Any = sys.modules[xr.map_blocks.__module__]
    original = parallel.map_blocks

    def variables(obj: Any) -> list[Any]:
        if isinstance(obj, xr.DataArray):
            return [obj.variable, *obj.coords.variables.values()]
        return list(obj.variables.values()) if isinstance(obj, xr.Dataset) else []

    def holds(variable: Any) -> bool:
        return variable.chunks is not None and isinstance(variable.data, array_type)

    def with_dask(obj: Any) -> Any:
        obj = obj.copy(deep=False) if variables(obj) else obj
        for variable in filter(holds, variables(obj)):
            variable.data = variable.data.to_dask(variable.chunks)
        return obj

    @functools.wraps(original)
    def map_blocks(
        func: Any, obj: Any, args: Any = (), kwargs: Any = None, template: Any = None
    ) -> Any:
        given = [obj, template, *args] if isinstance(args, Sequence) else []
        if not any(holds(variable) for one in given for variable in variables(one)):
            return original(func, obj, args, kwargs, template)
        obj, template, *args = map(with_dask, given)
        result = original(func, obj, args, kwargs, template)
        manager = xr.namedarray.parallelcompat.guess_chunkmanager("draster")
        for variable in variables(result):
            if variable.chunks is not None:
                variable.data = manager.from_array(variable.data, variable.chunks)
        return result

    parallel.map_blocks = xr.map_blocks = map_blocks

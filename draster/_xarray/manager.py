"""The chunk manager that xarray finds under the name "draster".

xarray imports this module whoever its user is, so importing it must be quick and change nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

import draster
from draster._api.conversion import values
from draster._api.conversion.array_conversion import is_dask, is_lazy, to_expr
from draster._api.formulas import layout_of
from draster._api.lazy.array import Array
from draster._expr.nodes import Expr
from draster._extras import is_instance
from draster._regions.box import Shape


class DrasterManager(ChunkManagerEntrypoint[Any]):
    def __init__(self) -> None:
        self.array_cls = Array

    def chunks(self, data: Array) -> Any:
        return data.chunks

    def normalize_chunks(
        self,
        chunks: Any,
        shape: Any = None,
        limit: Any = None,
        dtype: Any = None,
        previous_chunks: Any = None,
    ) -> Any:
        from dask.array.core import normalize_chunks

        if shape is not None and 0 in shape:
            chunks = shape
        return normalize_chunks(chunks, shape, limit, dtype, previous_chunks)

    def get_auto_chunk_size(self) -> int:
        import dask

        return dask.utils.parse_bytes(dask.config.get("array.chunk-size"))

    def from_array(self, data: Any, chunks: Any, **kwargs: Any) -> Any:
        from draster._xarray.backends import unwrapped

        if data.dtype.hasobject:  # strings of any length and cftime's dates, which stay in memory
            return np.asarray(data)
        chunk_shape = self._chunk_shape(data, chunks)
        plain = is_lazy(data) or hasattr(data, "__dlpack_device__")
        return _chunked(to_expr(data) if plain else unwrapped(data, chunk_shape), chunk_shape)

    def rechunk(self, data: Array, chunks: Any, **kwargs: Any) -> Array:
        """Set the chunk shape that a writer will use. No data moves."""
        if isinstance(chunks, Mapping):
            by_axis = {axis % data.ndim: extents for axis, extents in chunks.items()}
            chunks = [by_axis.get(axis) for axis in range(data.ndim)]
        if isinstance(chunks, Sequence) and not isinstance(chunks, str):
            pairs = zip(chunks, data.chunks, strict=True)
            chunks = tuple([old if new is None else new for new, old in pairs])
        return _chunked(data._expr, self._chunk_shape(data, chunks, data.chunks))

    def _chunk_shape(self, data: Any, chunks: Any, previous: Any = None) -> Shape:
        """Return one chunk shape, the largest, since draster's chunks are regular."""
        extents = self.normalize_chunks(chunks, data.shape, None, data.dtype, previous)
        return tuple([max(1, *map(int, along)) for along in extents])

    def compute(self, *data: Any, **kwargs: Any) -> tuple[Any, ...]:
        if "memory" not in kwargs:
            nbytes = sum([x.nbytes for x in data if isinstance(x, Array) and x.device == "cpu"])
            values.check_fits(nbytes, "loading these variables")
        return tuple([x.compute(**kwargs) if isinstance(x, Array) else x for x in data])

    def persist(self, *data: Any, **kwargs: Any) -> tuple[Any, ...]:
        pairs = zip(data, self.compute(*data, **kwargs), strict=True)
        return tuple(
            self.from_array(new, old.chunks) if isinstance(old, Array) else old
            for old, new in pairs
        )

    def store(self, sources: Any, targets: Any, **kwargs: Any) -> Any:
        """Write into arrays that xarray has made. Other keywords are those of `draster.store`."""
        import dask

        from draster.scheduling.graphs.query_planning import as_graph_array

        kwargs.pop("flush", None)
        if not kwargs.pop("compute", True):
            return dask.delayed(lambda: self.store(sources, targets, **kwargs), name=None)()
        lock, regions = kwargs.pop("lock", None), kwargs.pop("regions", None)
        if isinstance(sources, Array):
            sources, targets, regions = [sources], [targets], [regions]
        regions = regions or [None] * len(sources)
        for source, target, region in zip(sources, targets, regions, strict=True):
            if source.size and _is_local_zarr(target):
                # xarray has encoded the values, and written the attributes that go with them.
                # It has also matched the dimensions, whose names it alone keeps up to date.
                layout = dataclasses.replace(layout_of(source._expr), dims=None)
                bare = Array(source._expr.with_metadata(layout))
                draster.store(bare, target, region=region or (slice(None),) * bare.ndim, **kwargs)
            elif source.size:
                blocks = as_graph_array(_to_dask(source))
                # For Zarr, xarray has checked that no two blocks share a chunk.
                needs_lock = not is_instance(target, "zarr", "Array")
                blocks.store(target, regions=region or None, lock=lock or needs_lock)
        return None

    @property
    def array_api(self) -> Any:
        def full(shape: Any, fill_value: Any, *, dtype: Any, chunks: Any, **kwargs: Any) -> Array:
            return self.rechunk(draster.full(shape, fill_value, dtype=dtype), chunks)

        public = {name: getattr(draster, name) for name in dir(draster)}
        return types.SimpleNamespace(**public | {"full": full})

    def shuffle(self, x: Array, indexer: list[list[int]], axis: int, chunks: Any) -> Array:
        return draster.take(x, np.concatenate(indexer), axis=axis)

    def unify_chunks(self, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], list[Array]]:
        pairs = list(zip(args[::2], args[1::2], strict=True))
        finest: dict[str, tuple[int, ...]] = {}
        for array, dims in pairs:
            for dim, along in zip(dims, array.chunks, strict=True):
                finest[dim] = max(finest.get(dim, along), along, key=len)
        return finest, [self.rechunk(x, [finest[dim] for dim in dims]) for x, dims in pairs]

    # The rest runs arbitrary functions on chunks, which is dask's job.

    def _through_dask(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        from xarray.namedarray.parallelcompat import guess_chunkmanager

        def back(result: Any) -> Any:
            if not is_dask(result):
                return result
            return result.compute() if result.dtype.hasobject else draster.asarray(result)

        result = getattr(guess_chunkmanager("dask"), method)(*map(_to_dask, args), **kwargs)
        return tuple(map(back, result)) if isinstance(result, tuple) else back(result)

    apply_gufunc: Any = functools.partialmethod(_through_dask, "apply_gufunc")
    map_blocks: Any = functools.partialmethod(_through_dask, "map_blocks")
    blockwise: Any = functools.partialmethod(_through_dask, "blockwise")
    reduction: Any = functools.partialmethod(_through_dask, "reduction")
    scan: Any = functools.partialmethod(_through_dask, "scan")


def _chunked(expr: Expr, chunk_shape: Shape) -> Array:
    return Array(
        expr.with_metadata(dataclasses.replace(expr.metadata, chunks=chunk_shape, shards=None))
    )


def _is_local_zarr(target: Any) -> bool:
    return (
        is_instance(target, "zarr", "Array")
        and is_instance(target.store, "zarr.storage", "LocalStore")
        and not target.dtype.hasobject
    )


def _to_dask(array: Any) -> Any:
    return array.to_dask(array.chunks) if isinstance(array, Array) else array

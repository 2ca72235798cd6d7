"""Convert dask arrays for the `array.query-planning` setting, which makes them expressions.

draster builds task graphs, so it keeps to `dask.array.core.Array`, which wraps a graph whatever the
setting. Both conversions use only dask's protocol for collections.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph


def as_graph_array(array: Any) -> Array:
    """Return a dask array of either class as one that wraps a graph."""
    if isinstance(array, Array):
        return array
    name = next(flatten(array.__dask_keys__()))[0]  # planning may rename the array
    graph = HighLevelGraph.from_collections(name, array.__dask_graph__())
    return Array(graph, name, array.chunks, meta=meta_from_array(array))


def as_user_array(array: Array) -> da.Array:
    """Return a dask array that wraps a graph as the class that `dask.array` works with."""
    if isinstance(array, da.Array):
        return array
    # Dask rebuilds an array from a graph that has its keys, as it does after `persist`.
    meta = meta_from_array(array)
    like = da.empty(array.shape, chunks=array.chunks, dtype=array.dtype)
    like = like.map_blocks(np.asarray, name=array.name, meta=meta)
    rebuild, arguments = like.__dask_postpersist__()
    keys = zip(flatten(like.__dask_keys__()), flatten(array.__dask_keys__()), strict=True)
    graph: Any = collections.UserDict({**dict(keys), **array.dask})
    graph.__dask_tokenize__ = functools.partial(str, array.name)  # or dask hashes all its data
    return rebuild(graph, *arguments)

"""Dask arrays in and out."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import dask
import dask.array as da
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from draster._expr import build
from draster._expr.dask_source import reads_dask, without_round_trips
from draster._expr.materialize import device_of, held_by
from draster._expr.nodes import Expr, Leaf
from draster._expr.tree import sources
from draster._regions.box import Shape, contiguous_cell
from draster._storage.converted import innermost
from draster._storage.source import Source
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.dependencies import DaskSource, as_blocks
from draster.scheduling.graphs.edges import Edges
from draster.scheduling.graphs.exchange import Exchange
from draster.scheduling.graphs.query_planning import as_user_array
from draster.scheduling.graphs.rounds import shared_by_tasks, stage
from draster.scheduling.planning.budget import choose_device, default_memory

_SMALL_BYTES = 2**20  # what a chunk may always grow to along an axis that is new
_MANY_CHUNKS = 512
_ALWAYS_SPARE_BYTES = 2**26

# For each array that `to_dask` made: its name, and the expression that it holds. The key is what
# its tasks share. `persist` drops that from the graph, so a persisted array is not computed again.
_origins: weakref.WeakKeyDictionary[Any, tuple[str, Expr]] = weakref.WeakKeyDictionary()


def from_dask(array: da.Array) -> Expr:
    source = DaskSource(array)
    if array.name.startswith("draster-rearrange-"):
        for name, origin in filter(None, map(_origins.get, shared_by_tasks(source.array))):
            if (name, origin.shape, origin.dtype) == (array.name, array.shape, array.dtype):
                source.origin = origin
    return build.from_source(source)


def to_dask(expr: Expr, chunks: Any, *, device: str | None) -> da.Array:
    chosen = choose_device(device, [expr])
    expr = held_by(chosen, expr)
    if isinstance(expr, Leaf) and isinstance(source := expr.source, DaskSource):
        same = _is_auto(chunks) or _normalized(expr, chunks) == source.array.chunks
        if same and source.device == chosen:
            return copy.copy(source.given)
    chunks = _normalized(expr, chunks)
    edges = groups = grids.from_chunks(chunks)
    origin = without_round_trips(expr)
    (ready,) = as_blocks([origin], memory=True)
    if expr.size:
        exchange = Exchange(chosen, _spare_bytes(expr))
        ready = exchange.untangled(ready, grids.largest_cell(edges))
        exchange.allow_forwarding(ready, edges)
        groups = exchange.grouped(ready, edges)
        ready = exchange.prepared(ready, groups)
    array = stage(ready, chunks, groups, chosen, "rearrange")
    result = as_user_array(array)
    if chosen == device_of(origin):
        _origins[next(shared_by_tasks(array))] = result.name, origin
    return result


def _is_auto(chunks: Any) -> bool:
    return isinstance(chunks, str) and chunks == "auto"


def _normalized(expr: Expr, chunks: Any) -> tuple[Shape, ...]:
    """Chunks as `rechunk` takes them. An axis that is left out, or None, keeps its own."""
    if reads_dask(expr) and expr.size:
        own = grids.to_chunks(inherited_edges(expr))
        if _is_auto(chunks):
            return own
    else:
        cell = expr.metadata.chunks
        own = grids.to_chunks(grids.regular(expr.shape, cell or expr.shape)) if expr.size else ()
        if _is_auto(chunks) and expr.nbytes <= _SMALL_BYTES:
            return tuple([(extent,) for extent in expr.shape])
    own = own or tuple([(extent,) for extent in expr.shape])
    if isinstance(chunks, Mapping):
        by_axis = {_axis(expr, key): extents for key, extents in chunks.items()}
        chunks = [by_axis.get(axis) for axis in range(expr.ndim)]
    if isinstance(chunks, Sequence) and not isinstance(chunks, str) and len(chunks) == expr.ndim:
        chunks = tuple([old if new is None else new for new, old in zip(chunks, own, strict=True)])
    if not expr.nbytes:  # there are no bytes to size chunks by
        whole = [-1 if isinstance(c, str) else c for c in chunks] if type(chunks) is tuple else None
        chunks = -1 if isinstance(chunks, str) else tuple(whole) if whole else chunks
    if expr.metadata.chunks is None:  # storage without chunks is best read in whole rows
        items = _limit_bytes() // max(1, expr.dtype.itemsize)
        own = contiguous_cell(expr.shape, items)  # type: ignore[assignment]
    result = normalize_chunks(chunks, expr.shape, dtype=expr.dtype, previous_chunks=own)
    if any(not extent >= 0 for along in result for extent in along):
        raise ValueError(f"chunks must have known lengths that are not negative, not {chunks!r}")
    return tuple([tuple(map(int, along)) for along in result])


def _axis(expr: Expr, key: Any) -> int:
    dims = expr.metadata.dims or ()
    if isinstance(key, str) and key in dims:
        return dims.index(key)
    if key not in range(-expr.ndim, expr.ndim):
        raise ValueError(f"chunks name the axis {key!r}, which an array of {expr.shape} lacks")
    return key % expr.ndim


def _limit_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def inherited_edges(expr: Expr) -> Edges:
    """The dask arrays' chunks, as they come through the expression."""
    fed = [s for s in map(innermost, sources(expr)) if isinstance(s, DaskSource)]
    itemsize = max(1, expr.dtype.itemsize)
    largest = max([math.prod(source.chunks) for source in fed])
    most_items = max(largest, _limit_bytes() // itemsize)
    most_chunks = max(_MANY_CHUNKS, 4 * sum([grids.count(source.edges) for source in fed]))

    def of_source(source: Source) -> Edges | None:
        return origin.edges if isinstance(origin := innermost(source), DaskSource) else None

    edges = grids.natural(expr, of_source, max(largest, _SMALL_BYTES // itemsize))
    edges = grids.coarsened(edges, most_items, grids.count, most_chunks)
    widths = tuple(map(grids.widest, edges))
    if math.prod(widths) <= 2 * most_items:
        return edges
    cell = contiguous_cell(widths, most_items)
    triples = zip(edges, widths, cell, strict=True)
    return tuple([e if c == width else grids.every(c, e[-1]) for e, width, c in triples])


def _spare_bytes(expr: Expr) -> float:
    """How much of a stored array an exchange may hold. It needs twice that."""
    if expr.nbytes <= _ALWAYS_SPARE_BYTES:
        return _ALWAYS_SPARE_BYTES
    if distributed := sys.modules.get("distributed"):
        with contextlib.suppress(ValueError):  # no client is active
            if nbytes := distributed.default_client().scheduler_info().get("total_memory"):
                return nbytes / 4
    return default_memory() / 2

"""Turn dask arrays into expressions, and expressions into dask arrays."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from draster._expr import build
from draster._expr.dask_source import reads_dask, without_round_trips
from draster._expr.materialize import device_of, held_by, on_gpu_of
from draster._expr.nodes import Expr, Leaf
from draster._expr.tree import sources
from draster._kernels import wait_for_stream
from draster._regions.box import Shape, contiguous_cell
from draster._storage.converted import innermost
from draster._storage.source import Source
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.dependencies import DaskSource, with_dask_sources
from draster.scheduling.graphs.downsampling import downsampled_by_dask
from draster.scheduling.graphs.query_planning import as_user_array
from draster.scheduling.graphs.rounds import shared_by_tasks
from draster.scheduling.graphs.shuffle import Shuffle
from draster.scheduling.graphs.views import as_views, viewer_of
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
        for name, origin in filter(None, map(_origins.get, _shared(source))):
            if (name, origin.shape, origin.dtype) == (array.name, array.shape, array.dtype):
                source.origin = origin
    return build.from_source(source)


def to_dask(expr: Expr, chunks: Any, *, device: str | None) -> da.Array:
    chosen = choose_device(device, [expr])
    if any(s.kind == "memory" and s.device == "cuda" for s in sources(expr)):
        with on_gpu_of([expr]):
            wait_for_stream()  # the tasks' threads know nothing of this one's stream
    (expr,) = with_downsampled_blocks([held_by(chosen, expr)], memory=True)
    if isinstance(expr, Leaf) and isinstance(source := expr.source, DaskSource):
        same = _is_auto(chunks) or normalized_chunks(expr, chunks) == source.array.chunks
        if same and source.device == chosen:
            return copy.copy(source.given)
    origin = without_round_trips(expr)
    (ready,) = with_dask_sources([origin], memory=True)
    exact, chunks = not _is_auto(chunks), normalized_chunks(expr, chunks)
    if (array := as_views(ready, chunks, chosen, exact=exact)) is not None:
        shared: Any = viewer_of(array)
    else:
        made = Shuffle(chosen, _spare_bytes(ready)).to_source(ready, chunks)
        array, shared = made.array, next(_shared(made))
    result = as_user_array(array)
    if chosen == device_of(origin):
        _origins[shared] = result.name, origin
    return result


def with_downsampled_blocks(exprs: Sequence[Expr], *, memory: bool) -> list[Expr]:
    """Let dask downsample dask arrays, and with `memory` arrays in memory, chunk by chunk."""
    kinds = ("dask", "memory") if memory else ("dask",)
    return downsampled_by_dask(exprs, kinds, lambda x, chunks: to_dask(x, chunks, device=None))


def _shared(source: DaskSource) -> Iterator[Any]:
    yield from shared_by_tasks(source)
    if viewer := viewer_of(source.array):
        yield viewer


def _is_auto(chunks: Any) -> bool:
    return isinstance(chunks, str) and chunks == "auto"


def normalized_chunks(expr: Expr, chunks: Any) -> tuple[Shape, ...]:
    """Spell out `chunks` as `rechunk` does. An axis that is left out, or None, keeps its own."""
    whole: tuple[Shape, ...] = tuple([(extent,) for extent in expr.shape])
    own = whole
    if inherits := reads_dask(expr) and expr.size:
        own = grids.to_chunks(_inherited_bounds(expr))
    elif expr.size:
        own = grids.to_chunks(grids.regular(expr.shape, expr.metadata.chunks or expr.shape))
    if _is_auto(chunks) and (inherits or expr.nbytes <= _SMALL_BYTES):
        return own if inherits else whole
    if isinstance(chunks, Mapping):
        by_axis = {_axis(expr, key): extents for key, extents in chunks.items()}
        chunks = [by_axis.get(axis) for axis in range(expr.ndim)]
    if isinstance(chunks, Sequence) and not isinstance(chunks, str) and len(chunks) == expr.ndim:
        chunks = tuple([old if new is None else new for new, old in zip(chunks, own, strict=True)])
    if not expr.nbytes:  # there are no bytes to size chunks by
        each = [-1 if isinstance(c, str) else c for c in chunks] if type(chunks) is tuple else None
        chunks = -1 if isinstance(chunks, str) else tuple(each) if each else chunks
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


def _inherited_bounds(expr: Expr) -> grids.Bounds:
    """Carry the dask arrays' chunks through the expression, merging or cutting extreme ones."""
    read = [s for s in map(innermost, sources(expr)) if isinstance(s, DaskSource)]
    itemsize = max(1, expr.dtype.itemsize)
    largest = max([math.prod(source.chunks) for source in read])
    most_items = max(largest, _limit_bytes() // itemsize)
    most_chunks = max(_MANY_CHUNKS, 4 * sum([grids.count(source.bounds) for source in read]))

    def of_source(source: Source) -> grids.Bounds | None:
        return origin.bounds if isinstance(origin := innermost(source), DaskSource) else None

    bounds = grids.inherited(expr, of_source, max(largest, _SMALL_BYTES // itemsize))
    bounds = grids.coarsened(bounds, most_items, grids.count, most_chunks)
    widths = tuple(map(grids.widest, bounds))
    if math.prod(widths) <= 2 * most_items:
        return bounds
    cell = contiguous_cell(widths, most_items)
    triples = zip(bounds, widths, cell, strict=True)
    return tuple([e if c == width else grids.every(c, e[-1]) for e, width, c in triples])


def _spare_bytes(expr: Expr) -> float:
    """Return how much of a stored array a shuffle may keep in memory. It needs twice that."""
    if expr.nbytes <= _ALWAYS_SPARE_BYTES or all(s.kind != "stored" for s in sources(expr)):
        return _ALWAYS_SPARE_BYTES
    if distributed := sys.modules.get("distributed"):
        with contextlib.suppress(ValueError):  # no client is active
            if nbytes := distributed.default_client().scheduler_info().get("total_memory"):
                return nbytes / 4
    return default_memory() / 2

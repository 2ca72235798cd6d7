"""Feeding tasks: arrays that reach them as dask blocks, and which blocks a box needs."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from draster._expr import build
from draster._expr.materialize import empty_on, materialize
from draster._expr.nodes import Expr
from draster._expr.tree import fingerprint, lower, map_sources, sources
from draster._extras import is_instance
from draster._formats.reached import files_behind
from draster._kernels import Device
from draster._regions.box import Box, c_strides, contiguous_cell
from draster._regions.piece import Piece
from draster._storage.converted import ConvertedSource, innermost, is_cast
from draster._storage.memory import MemorySource, check_dtype, device_of
from draster._storage.metadata import Metadata
from draster._storage.source import Source
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.edges import Edges
from draster.scheduling.graphs.query_planning import as_graph_array
from draster.scheduling.graphs.task_blocks import MAX_ROWS, BlockSource, StandIn

_INLINE_BYTES = 2**16  # arrays in memory travel in the plan while they are this small together
_CONSTANT_BYTES = 64
_BLOCK_BYTES = 16 * 2**20


class DaskSource(BlockSource):
    kind = "dask"

    def __init__(self, array: Array) -> None:
        check_dtype(array.dtype)
        if np.isnan(array.size):
            raise ValueError(
                f"the dask array has chunks of unknown size, and shape {array.shape}; "
                "call its compute_chunk_sizes() first"
            )
        meta = meta_from_array(array)
        on_gpu = is_instance(meta, "cupy", "ndarray")
        if isinstance(meta, np.ma.MaskedArray) or not (
            on_gpu or isinstance(meta, np.ndarray | np.generic)
        ):
            raise TypeError(f"dask chunks must be NumPy or CuPy arrays, not {type(meta).__name__}")
        super().__init__(grids.from_chunks(array.chunks), array.dtype, "cuda" if on_gpu else "cpu")
        self.given = copy.copy(array)  # assigning to a dask array changes it in place
        self.array = as_graph_array(self.given)
        self.origin: Expr | None = None  # the same values, if draster made the dask array
        self.metadata = Metadata(chunks=self.chunks)
        self._filled = [np.flatnonzero(along).tolist() for along in array.chunks]

    def keys(self, numbers: Sequence[int]) -> list[Any]:
        return [
            (self.array.name, *map(list.__getitem__, self._filled, position))
            for position in self.positions(numbers).tolist()
        ]

    def read(self, box: Box, out: np.ndarray) -> None:
        """For a few values. Whole expressions go through a `Feed`, which shares upstream work."""
        part = self.array[box.slices].compute()
        out[...] = part.get() if self.device == "cuda" else part

    def reached(self) -> tuple[str, ...]:
        return self._reached

    @functools.cached_property
    def _reached(self) -> tuple[str, ...]:
        return files_behind([self.array.dask, self.origin])

    def fingerprint(self) -> str:
        return f"{self.array.name} of {self.dtype!r} in {self.array.chunks}"


class MemoryBlocks(DaskSource):
    """An array in memory as blocks, which are views: it can be cut anew at no cost."""

    def __init__(self, whole: Any, token: str, edges: Edges) -> None:
        self.whole, self.token = whole, token
        name = f"draster-block-{tokenize(token, edges)}"
        graph = {}
        for position in grids.positions(edges):
            block = grids.box_at(edges, position).of(whole)
            graph[name, *position] = DataNode((name, *position), block)
        chunks = grids.to_chunks(edges)
        super().__init__(new_array(graph, name, chunks, whole.dtype, device_of(whole)))


def new_array(
    graph: Any,
    name: str,
    chunks: Any,
    dtype: np.dtype[Any],
    device: Device,
    inputs: Sequence[Any] = (),
) -> Array:
    meta = empty_on(device, (0,) * len(chunks), dtype)
    layers = HighLevelGraph.from_collections(name, graph, dependencies=inputs)
    return Array(layers, name, chunks, meta=meta)


def leaf_of(array: Array) -> Expr:
    return build.from_source(DaskSource(array))


def as_blocks(exprs: Sequence[Expr], *, memory: bool) -> list[Expr]:
    """With each cast of a dask array made a dask array; with `memory`, each array in memory too."""
    found = {id(source): source for expr in exprs for source in sources(expr)}
    inner = {id(origin): origin for origin in map(innermost, found.values())}
    made: dict[int, DaskSource] = {i: s for i, s in inner.items() if isinstance(s, DaskSource)}
    held = {i: s for i, s in inner.items() if memory and isinstance(s, MemorySource)}
    if sum([source.array.nbytes for source in held.values()]) > _INLINE_BYTES:
        for key, source in held.items():
            if source.array.nbytes > _CONSTANT_BYTES:
                cell = contiguous_cell(source.shape, _BLOCK_BYTES // source.dtype.itemsize)
                edges = grids.regular(source.shape, cell)
                made[key] = MemoryBlocks(source.array, _token(source), edges)
    new = {
        source: _converted(source, made[id(origin)])
        for source in found.values()
        if id(origin := innermost(source)) in made and not isinstance(source, DaskSource)
    }
    return [map_sources(expr, new.get) for expr in exprs]


def _converted(source: Source, origin: DaskSource) -> DaskSource:
    if not isinstance(source, ConvertedSource):
        return origin
    inner = _converted(source.inner, origin).array
    step = copy.copy(source)
    del step.inner  # each task carries it
    meta = empty_on(source.device, (0,) * inner.ndim, source.dtype)
    return DaskSource(inner.map_blocks(_convert, step, meta=meta, token="draster-cast"))


def _convert(block: Any, step: ConvertedSource) -> Any:
    if hasattr(block, "__cuda_array_interface__"):
        if is_cast(step):
            return block.astype(step.dtype)
        return materialize(build.from_array(_convert(block.get(), step)), "cuda")
    out = np.empty(np.shape(block), step.dtype)
    step.convert(np.asarray(block), out)
    return out


def _token(source: Source) -> str:
    """Tells sources apart for dask, without reading or listing what is stored."""
    if isinstance(source, DaskSource):
        return source.fingerprint()
    origin = innermost(source)
    if isinstance(origin, MemorySource):
        plain = origin.device == "cpu" and not origin.locations
        return source.fingerprint() if plain else uuid.uuid4().hex
    if not source.locations:
        return uuid.uuid4().hex
    files = [os.stat(path) for path in source.locations if os.path.exists(path)]
    return tokenize(source, [(file.st_ino, file.st_mtime_ns, file.st_size) for file in files])


def token_of(expr: Expr, *facts: Any) -> str:
    return tokenize(fingerprint(expr), list(map(_token, sources(expr))), repr(facts))


def needs(expr: Expr, box: Box) -> dict[DaskSource, set[int]]:
    """The blocks from which `box` of the expression is made."""
    found: dict[DaskSource, set[int]] = {}
    piece = Piece.covering(box, c_strides(box.shape))
    for source, pulled in filter(None, lower(expr, piece, MAX_ROWS)) if box.size else ():
        if isinstance(source, DaskSource):
            found.setdefault(source, set()).update(source.touched(pulled))
    return found


class Feed:
    """The dask arrays that some expressions read. Tasks get stand-ins, and blocks as arguments."""

    def __init__(self, exprs: Iterable[Expr]) -> None:
        found = dict.fromkeys(itertools.chain.from_iterable(map(sources, exprs)))
        fed = [source for source in found if isinstance(source, DaskSource)]
        self.arrays = [source.array for source in fed]
        self.stand_ins = [StandIn(s.edges, s.dtype, s.device) for s in fed]
        self._numbers = {source: number for number, source in enumerate(fed)}
        self._new: dict[Source, Source] = dict(zip(fed, self.stand_ins, strict=True))

    def stripped(self, expr: Expr) -> Expr:
        """Without the dask arrays' graphs."""
        return map_sources(expr, self._new.get)

    def graph(self, tasks: Mapping[Any, Task]) -> dict[Any, Any]:
        """The tasks, with all that they depend on, optimised as dask.array would."""
        names = {array.name for array in self.arrays}
        keys = list({k for task in tasks.values() for k in task.dependencies if k[0] in names})
        layers = HighLevelGraph.merge(*[array.dask for array in self.arrays])
        # The protocol for collections lets a class do without this method.
        optimize = getattr(Array, "__dask_optimize__", lambda graph, keys: graph.cull(set(keys)))
        return {**(optimize(layers, keys) if keys else {}), **tasks}

    def arguments(self, expr: Expr, box: Box) -> tuple[Any, ...]:
        """What a task for `box` passes to `holding`, after the stand-ins."""
        wanted = {s: sorted(found) for s, found in needs(expr, box).items()} if self.arrays else {}
        keys = [key for source, numbers in wanted.items() for key in source.keys(numbers)]
        return [(self._numbers[s], n) for s, n in wanted.items()], List(*map(TaskRef, keys))

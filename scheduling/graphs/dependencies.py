"""Read dask arrays as sources, and find the blocks on which each task depends."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from draster._expr.tree import lower, map_sources, sources
from draster._formats.reached import files_behind
from draster._kernels.casting import cast_array
from draster._regions.box import Box, c_strides, contiguous_cell
from draster._regions.piece import Piece
from draster._storage.converted import ConvertedSource, innermost, is_cast
from draster._storage.memory import MemorySource, check_dtype
from draster._storage.metadata import Metadata
from draster._storage.source import Source
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.query_planning import as_graph_array
from draster.scheduling.graphs.task_blocks import MAX_ROWS, BlockSource, Placeholder, block_device

_INLINE_BYTES = 2**16  # arrays in memory that total at most this are pickled with the expression
_CONSTANT_BYTES = 64
_BLOCK_BYTES = 16 * 2**20


class DaskSource(BlockSource):
    kind = "dask"
    holds_arrays = True  # and not bundles or fragment views, which only a round can read

    def __init__(self, array: Array) -> None:
        check_dtype(array.dtype)
        if math.isnan(array.size):
            raise ValueError(
                f"the dask array has chunks of unknown size, and shape {array.shape}; "
                "call its compute_chunk_sizes() first"
            )
        device = block_device(meta_from_array(array))
        super().__init__(grids.from_chunks(array.chunks), array.dtype, device)
        self.given = copy.copy(array)  # assigning to a dask array changes it in place
        self.array = as_graph_array(self.given)
        self.origin: Expr | None = None  # the same values, if draster made the dask array
        self.metadata = Metadata(chunks=self.chunks)
        self._filled = [[k for k, n in enumerate(along) if n] for along in array.chunks]

    def key(self, position: Sequence[int]) -> Any:
        return (self.array.name, *map(list.__getitem__, self._filled, position))

    def all_keys(self) -> Iterator[Any]:
        return itertools.product([self.array.name], *self._filled)

    def entries(self) -> list[Any]:
        """Return the array, future or task of each block, or none if the layer is still lazy."""
        layer = self.array.dask.layers.get(self.array.name)
        return list(map(layer.get, self.all_keys())) if layer and layer.is_materialized() else []

    def keys(self, numbers: Sequence[int]) -> list[Any]:
        return list(map(self.key, self.positions(numbers).tolist()))

    def read(self, box: Box, out: np.ndarray) -> None:
        """Compute a few values. For more, `DaskInputs` runs each upstream task only once."""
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
    """Wraps an array in memory as a dask array of views, so rechunking it costs nothing."""

    def __init__(self, whole: Any, token: str, bounds: grids.Bounds) -> None:
        self.whole, self.token = whole, token
        name = f"draster-block-{tokenize(token, bounds)}"
        graph = {}
        for position in grids.positions(bounds):
            block = grids.box_at(bounds, position).of(whole)
            graph[name, *position] = DataNode((name, *position), block)
        super().__init__(new_array(graph, name, grids.to_chunks(bounds), whole))


def new_array(graph: Any, name: str, chunks: Any, like: Any, inputs: Sequence[Any] = ()) -> Array:
    """Return a dask array whose chunks have the type and dtype of `like`."""
    layers = HighLevelGraph.from_collections(name, graph, dependencies=inputs)
    return Array(layers, name, chunks, meta=like)


def with_dask_sources(exprs: Sequence[Expr], *, memory: bool) -> list[Expr]:
    """Replace casts of dask arrays, and with `memory` arrays in memory, by dask arrays."""
    found = dict.fromkeys(source for expr in exprs for source in sources(expr))
    origins = list(dict.fromkeys(map(innermost, found)))
    made: dict[Source, DaskSource] = {s: s for s in origins if isinstance(s, DaskSource)}
    in_memory = [s for s in origins if memory and isinstance(s, MemorySource)]
    if sum([source.array.nbytes for source in in_memory]) > _INLINE_BYTES:
        for source in [s for s in in_memory if s.array.nbytes > _CONSTANT_BYTES]:
            cell = contiguous_cell(source.shape, _BLOCK_BYTES // source.dtype.itemsize)
            bounds = grids.regular(source.shape, cell)
            made[source] = MemoryBlocks(source.array, source_token(source), bounds)
    replaced = [s for s in found if innermost(s) in made and not isinstance(s, DaskSource)]
    new = {source: _converted(source, made[innermost(source)]) for source in replaced}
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
            return cast_array(block, step.dtype, copy=True)
        return materialize(build.from_array(_convert(block.get(), step)), "cuda")
    out = np.empty(np.shape(block), step.dtype)
    step.convert(np.asarray(block), out)
    return out


def source_token(source: Source) -> str:
    """Return a dask token for the source, without reading or listing what is stored.

    Journals hold names made of it, so a change to what a source pickles stops jobs resuming.
    """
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


def blocks_for(expr: Expr, box: Box) -> dict[DaskSource, set[int]]:
    """Return the numbers of the blocks from which `box` of the expression is made."""
    found: dict[DaskSource, set[int]] = {}
    piece = Piece.covering(box, c_strides(box.shape))
    for source, pulled in filter(None, lower(expr, piece, MAX_ROWS)) if box.size else ():
        if isinstance(source, DaskSource):
            found.setdefault(source, set()).update(source.touched(pulled))
    return found


class DaskInputs:
    """Gives tasks a placeholder for each dask array that they read, and its blocks as arguments."""

    def __init__(self, exprs: Iterable[Expr]) -> None:
        found = dict.fromkeys(source for expr in exprs for source in sources(expr))
        read = [source for source in found if isinstance(source, DaskSource)]
        self.arrays = [source.array for source in read]
        self.placeholders = [Placeholder(s.bounds, s.dtype, s.device) for s in read]
        self._numbers: dict[Source, int] = {source: n for n, source in enumerate(read)}

    def stripped(self, expr: Expr) -> Expr:
        """Replace the dask arrays by placeholders, so that their graphs are not sent to tasks."""
        return map_sources(expr, dict(zip(self._numbers, self.placeholders, strict=True)).get)

    def graph(self, tasks: Mapping[Any, Task]) -> dict[Any, Any]:
        """Return the tasks with all that they depend on, optimised as dask.array would."""
        names = {array.name for array in self.arrays}
        keys = list({k for task in tasks.values() for k in task.dependencies if k[0] in names})
        layers = HighLevelGraph.merge(*[array.dask for array in self.arrays])
        # The protocol for collections lets a class do without this method.
        optimize = getattr(Array, "__dask_optimize__", lambda graph, keys: graph.cull(set(keys)))
        return {**(optimize(layers, keys) if keys else {}), **tasks}

    def arguments(self, expr: Expr, box: Box) -> tuple[Any, ...]:
        """Return (placeholder number, block numbers) pairs for `box`, and those blocks' keys."""
        found = blocks_for(expr, box) if self.arrays else {}
        wanted = {source: sorted(numbers) for source, numbers in found.items()}
        keys = [key for source, numbers in wanted.items() for key in source.keys(numbers)]
        return [(self._numbers[s], n) for s, n in wanted.items()], List(*map(TaskRef, keys))

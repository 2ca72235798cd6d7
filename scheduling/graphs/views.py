"""Rearrange a dask array where no data moves between its chunks: mostly, as views of them.

Each task has one chunk as input, so dask fuses it with its neighbours, unless it only merges whole
chunks. A chunk that is data in the graph is not worth fusing: dask would run a second task to give
the result its name. So tasks that read such chunks also depend on their `Viewer`.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.array import chunk
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from draster._expr import build
from draster._expr.nodes import Affine, Concat, Expr, Leaf, Reshape, Take
from draster._expr.replay import replayed
from draster._expr.tree import fingerprint, lower, sources, walk
from draster._kernels import Device, on_gpu_holding
from draster._regions.box import Box, Shape, c_strides
from draster._regions.piece import Piece
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.dependencies import DaskSource, new_array, source_token
from draster.scheduling.graphs.task_blocks import MAX_ROWS, block_device, checked_block

_FEW_CHUNKS = 512
_LONG_RUN_BYTES = 1024  # NumPy joins these as fast as the kernels do
_INDEX_BYTES = 2**16  # every task carries the indices

Chunks = tuple[Shape, ...]
Step = tuple[Callable[[Any, Any], Any], Any]  # a function of a block, and its other argument
Recipe = tuple[Any, Shape, tuple[Step, ...]]  # the key and shape of a block, and what to do to it


@dataclass(eq=False)
class Viewer:
    """What the tasks of one array share."""

    dtype: np.dtype[Any]
    device: Device
    key: str | None = None  # in the graph, if tasks are to depend on it

    def task(self, key: Any, recipe: Recipe) -> Task | Alias:
        if self.key:
            return Task(key, _view, TaskRef(self.key), TaskRef(recipe[0]), *recipe[1:])
        if not recipe[2] and any(key[1:]):  # the first is checked, since it sets the result's dtype
            return Alias(key, recipe[0])
        return Task(key, _view, self, TaskRef(recipe[0]), *recipe[1:])

    def merging_task(self, key: Any, recipes: Sequence[Recipe], axis: int) -> Task:
        keys, shapes, _ = zip(*recipes, strict=True)
        return Task(key, _merge, self, List(*map(TaskRef, keys)), shapes, axis)


def _view(viewer: Viewer, block: Any, shape: Shape, steps: Sequence[Step]) -> Any:
    block = checked_block(block, shape, viewer.dtype, viewer.device)
    with on_gpu_holding([block]):
        for function, argument in steps:
            block = function(block, argument)
    return block


def _merge(viewer: Viewer, blocks: Sequence[Any], shapes: Sequence[Shape], axis: int) -> Any:
    pairs = zip(blocks, shapes, strict=True)
    checked = [checked_block(block, shape, viewer.dtype, "cpu") for block, shape in pairs]
    return np.concatenate(checked, axis, dtype=viewer.dtype)


def viewer_of(array: Array) -> Viewer | None:
    """Return what the tasks share, if the dask array is made by `as_views` and not persisted."""
    first = next(iter(array.dask.layers.get(array.name, {}).values()), None)
    return viewer if isinstance(first, DataNode) and isinstance(viewer := first(), Viewer) else None


def holds_data(array: Array) -> bool:
    """Tell whether the chunks are in the graph, as after `from_array`, or `persist` on threads."""
    layer = array.dask.layers.get(array.name)
    if layer is None or not layer.is_materialized():
        return False
    return isinstance(layer.get((array.name, *[0] * array.ndim)), np.ndarray | DataNode)


class _Views(NamedTuple):
    chunks: Chunks
    recipes: list[Recipe]  # in row-major order

    def numbers(self) -> np.ndarray:
        return np.arange(len(self.recipes)).reshape(tuple(map(len, self.chunks)))

    def then(
        self, chunks: Chunks, numbers: Any, function: Any, arguments: Iterable[Any] | None = None
    ) -> _Views:
        """Apply `function` to the chunks of these numbers; by default, with their new shapes."""
        arguments = itertools.product(*chunks) if arguments is None else arguments
        picked = map(self.recipes.__getitem__, np.ravel(numbers).tolist())
        pairs = zip(picked, arguments, strict=False)
        return _Views(chunks, [_with_step(recipe, function, a) for recipe, a in pairs])


def _with_step(recipe: Recipe, function: Any, argument: Any) -> Recipe:
    key, shape, steps = recipe
    if function is _reshape and steps and steps[-1][0] is _reshape:
        steps = steps[:-1]
        if not steps and argument == shape:
            return key, shape, ()
    return key, shape, (*steps, (function, argument))


def as_views(expr: Expr, chunks: Chunks, device: Device, *, exact: bool) -> Array | None:
    """Return the expression's dask array, or None if data must move between chunks.

    It has these `chunks` or, unless `exact`, others that are not far from them.
    """
    read = [s for s in sources(expr) if isinstance(s, DaskSource) and s.device == device]
    if not expr.size or len(read) < len(sources(expr)):
        return None
    made: dict[int, _Views] = {}
    nodes, most = walk(expr), max(_FEW_CHUNKS, 4 * math.prod(map(len, chunks)))
    tiled = {id(node.children[0]): grids.tiles(node) for node in nodes if isinstance(node, Reshape)}
    for node in nodes:
        below = [made[id(child)] for child in node.children]
        views = None
        if isinstance(node, Leaf) and isinstance(source := node.source, DaskSource):
            own, keys = grids.to_chunks(source.bounds), source.all_keys()
            views = _Views(own, list(zip(keys, itertools.product(*own), itertools.repeat(()))))
        elif isinstance(node, Affine):
            repeated = tiled.get(id(node), [])
            count = math.prod([node.shape[axis] for axis in repeated]) * len(below[0].recipes)
            if repeated and count > most:
                return None
            spread = [(1,) * n if a in repeated else (n,) for a, n in enumerate(node.shape)]
            views = _viewed(node, below[0], chunks if node is expr else spread)
        elif isinstance(node, Reshape):
            views = _reshaped(below[0], node.shape)
        elif isinstance(node, Concat):
            views = _joined(node, below)
        elif isinstance(node, Take):
            views = _taken(node, below[0])
        if views is None:
            return None
        made[id(node)] = views
    own, recipes = views = made[id(expr)]
    axis = _merged_axis(views, chunks, expr.dtype.itemsize) if exact and device == "cpu" else None
    small = math.prod(map(max, own)) <= 2 * math.prod(map(max, chunks))
    if axis is not None:
        own = chunks
    elif own != chunks and (exact or not small or len(recipes) > most):
        return None
    fusable = len(recipes) < 2 * len({key for key, _, _ in recipes})  # most chunks are used once
    held = fusable and all(holds_data(source.array) for source in read)
    # A job that reads this array is known by its name, so a new token would stop it resuming.
    token = tokenize(fingerprint(expr), list(map(source_token, read)), repr(own), "views")
    name, shared = f"draster-rearrange-{token}", f"draster-viewer-{token}"
    viewer = Viewer(expr.dtype, device, shared if held else None)
    graph: dict[Any, Any] = {shared: DataNode(shared, viewer)}
    places = itertools.product([name], *[range(len(along)) for along in own])
    if axis is None:
        graph |= {key: viewer.task(key, each) for key, each in zip(places, recipes, strict=True)}
    else:
        pairs = zip(places, _neighbours(views, chunks, axis), strict=True)
        graph |= {key: viewer.merging_task(key, group, axis) for key, group in pairs}
    like = meta_from_array(read[0].array, expr.ndim)
    return new_array(graph, name, own, like, [source.array for source in read])


def _merged_axis(views: _Views, chunks: Chunks, itemsize: int) -> int | None:
    """Return the axis along which `chunks` only join unchanged ones, if that copies long runs."""
    axes = [axis for axis, along in enumerate(chunks) if along != views.chunks[axis]]
    if len(axes) != 1 or any(steps for _, _, steps in views.recipes):
        return None
    old, new = views.chunks[axis := axes[0]], chunks[axis]
    whole = all(new) and set(itertools.accumulate(new)) <= set(itertools.accumulate(old))
    run_bytes = math.prod(map(max, views.chunks[axis:])) * itemsize
    return axis if whole and run_bytes >= _LONG_RUN_BYTES else None


def _neighbours(views: _Views, chunks: Chunks, axis: int) -> Iterator[list[Recipe]]:
    """Yield the recipes that make up each of `chunks`, in row-major order."""
    old, new = ([0, *itertools.accumulate(each[axis])] for each in (views.chunks, chunks))
    cells = [range(len(along)) for along in chunks]
    numbers, edges = views.numbers(), np.searchsorted(old, new).tolist()
    parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
    choices: list[Any] = [*cells[:axis], parts, *cells[axis + 1 :]]
    for key in itertools.product(*choices):
        yield [views.recipes[number] for number in numbers[key].tolist()]


def _viewed(node: Affine, views: _Views, chunks: Sequence[Shape]) -> _Views | None:
    """Slice, split, transpose and broadcast. `chunks` is for the axes that are broadcast."""
    taken, order = [], []  # `order` lists the node's axes as the child holds them
    for axis, start in enumerate(node.origin):
        order += (axes := grids.axes_along(node, axis))
        shape, step = [node.shape[a] for a in axes], node.moves[axes[-1]].step if axes else 1
        if [node.moves[a].step for a in axes] != [step * n for n in c_strides(shape)]:
            return None  # windows, or a split axis that is also cut
        taken.append(range(start, start + step * math.prod(shape), step))
    if taken != [range(sum(along)) for along in views.chunks]:
        cells, slices, lengths = zip(*map(_cut, taken, views.chunks), strict=True)
        numbers = views.numbers()[np.ix_(*cells)]
        views = views.then(lengths, numbers, chunk.getitem, itertools.product(*slices))
    for axis in sorted(set(range(node.ndim)) - set(order)):
        order.insert(axis, axis)
    split = _reshaped(views, tuple([node.shape[a] if node.moves[a].step else 1 for a in order]))
    if split is None:
        return None
    if order != sorted(order):
        axes = list(map(order.index, range(node.ndim)))
        turned = tuple([split.chunks[a] for a in axes])
        numbers = split.numbers().transpose(axes)
        split = split.then(turned, numbers, np.transpose, itertools.repeat(tuple(axes)))
    triples = zip(node.moves, split.chunks, chunks, strict=True)
    if (spread := tuple([own if m.step else c for m, own, c in triples])) == split.chunks:
        return split
    numbers = np.broadcast_to(split.numbers(), tuple(map(len, spread)))
    if list(map(set, spread)) == list(map(set, split.chunks)):  # chunks only repeat
        return _Views(spread, [split.recipes[number] for number in numbers.ravel().tolist()])
    return split.then(spread, numbers, np.broadcast_to)


def _cut(taken: range, lengths: Shape) -> tuple[Shape, tuple[slice, ...], Shape]:
    """Return the chunks of one axis that `taken` visits, with its slice and length in each."""
    edges, found = [0, *itertools.accumulate(lengths)], []
    while taken:
        cell = bisect.bisect(edges, taken.start) - 1
        count = grids.first_beyond(edges[cell + (taken.step > 0)], taken.start, taken.step)
        part, taken = taken[:count], taken[count:]
        start, stop = part.start - edges[cell], part.stop - edges[cell]
        found.append((cell, slice(start, stop if stop >= 0 else None, part.step), len(part)))
    return tuple(zip(*found, strict=True))  # type: ignore[return-value]


def _reshaped(views: _Views, shape: Shape) -> _Views | None:
    """Reshape each chunk, if that gives the chunks of the reshaped array."""
    if shape == tuple(map(sum, views.chunks)):
        return views
    new = grids.reshaped_cell_by_cell(grids.from_chunks(views.chunks), shape)
    return None if new is None else views.then(grids.to_chunks(new), views.numbers(), _reshape)


def _reshape(block: Any, shape: Shape) -> Any:
    if (device := block_device(block)) == "cpu":
        with contextlib.suppress(ValueError):
            return block.reshape(shape, copy=False)
    elif block.flags.c_contiguous:
        return block.reshape(shape)
    return replayed(lambda x: build.reshape(x, shape), ("reshape", shape), [block], device)


def _taken(node: Take, views: _Views) -> _Views | None:
    """Index each chunk, if it holds the whole axis."""
    if node.indices.shape[1] != 1 or len(views.chunks[0]) > 1 or 8 * node.shape[0] > _INDEX_BYTES:
        return None
    chunks = (node.shape[:1], *views.chunks[1:])
    return views.then(chunks, views.numbers(), _take, itertools.repeat(node.indices[:][:, 0]))


def _take(block: Any, indices: np.ndarray) -> Any:
    """Work in the order of the block's memory, which a transpose may have changed."""
    order = sorted(range(block.ndim), key=lambda axis: -abs(block.strides[axis]))
    taken = block.transpose(order).take(indices, order.index(0))
    return taken.transpose(list(map(order.index, range(block.ndim))))


def _joined(node: Concat, parts: list[_Views]) -> _Views | None:
    axis = node.axis
    if node.stacked:
        grown = [(*part.chunks[:axis], (1,), *part.chunks[axis:]) for part in parts]
        parts = [p.then(c, p.numbers(), _reshape) for p, c in zip(parts, grown, strict=True)]
    if len({part.chunks[:axis] + part.chunks[axis + 1 :] for part in parts}) > 1:
        return None
    recipes: list[Recipe] = []
    along: list[int] = []
    numbers, chunks = [], parts[0].chunks
    for part in parts:
        numbers.append(part.numbers() + len(recipes))
        recipes += part.recipes
        along += part.chunks[axis]
    order = np.concatenate(numbers, axis).ravel().tolist()
    return _Views((*chunks[:axis], tuple(along), *chunks[axis + 1 :]), [recipes[n] for n in order])


def part_of_block(expr: Expr, box: Box) -> Recipe | None:
    """Return how to take `box` from the one chunk that holds it as it is, if there is one."""
    whole = Piece.covering(box, c_strides(box.shape))
    pulled = lower(expr, whole, MAX_ROWS) if box.size else iter([])
    source, piece = next(pulled, None) or (None, whole)
    if not isinstance(source, DaskSource) or len(source.shape) != expr.ndim:
        return None
    if piece.shifts is not None or piece.loops != whole.loops or next(pulled, ()) != ():
        return None
    if not source.holds_arrays:
        return None
    part = Box(piece.origin[1:], tuple(map(operator.add, piece.origin[1:], box.shape)))
    position = [bisect.bisect(*pair) - 1 for pair in zip(source.bounds, part.start, strict=True)]
    block = grids.box_at(source.bounds, position)
    if any(map(operator.gt, part.stop, block.stop)):
        return None
    # Dask's `getitem` copies a small part, which would otherwise keep its whole block in memory.
    steps = () if part == block else ((chunk.getitem, part.relative_to(block.start).slices),)
    return source.key(position), block.shape, steps

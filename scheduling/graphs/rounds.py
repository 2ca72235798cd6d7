"""Build one round of dask tasks, each of which computes a group of neighbouring chunks."""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import DataNode, Task, TaskRef

from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator
from draster._expr.materialize import device_of, empty_on, evaluator_for, on_gpu_of
from draster._expr.nodes import STILL, Affine, Expr, Move
from draster._expr.stale_sources import checking_sources
from draster._expr.tree import fingerprint, sources, walk
from draster._kernels import Device, on_gpu_holding
from draster._regions.box import Box
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.bundles import new_bundle
from draster.scheduling.graphs.dependencies import (
    DaskInputs,
    DaskSource,
    blocks_for,
    new_array,
    source_token,
)
from draster.scheduling.graphs.placement import PlannedTask
from draster.scheduling.graphs.task_blocks import (
    FragmentView,
    Placeholder,
    arrays_in,
    using_blocks,
)
from draster.scheduling.graphs.views import Viewer, holds_data, part_of_block

_SERIES_BYTES = 2**24


@dataclass(eq=False)
class _Shared:
    """Holds what the tasks of a round share. Each worker receives it once."""

    token: str
    nodes: list[Expr]
    placeholders: list[Placeholder]
    device: Device
    views: bool  # whether the chunks are fragments of one dask array, only for the next round
    bundled: bool  # whether they are fragments on a GPU, which workers exchange as bundles

    def __dask_tokenize__(self) -> str:
        return self.token


_local = threading.local()


def _evaluator(device: Device) -> Evaluator:
    """Return an evaluator. Each thread keeps its GPU's, whose buffers are slow to allocate."""
    if device == "cpu":
        return evaluator_for(device, Limits())
    from draster._kernels.cuda import cupy

    kept, gpu = vars(_local), f"gpu{cupy.cuda.runtime.getDevice()}"
    if gpu not in kept:
        kept[gpu] = evaluator_for(device, Limits())
    return kept[gpu]


def _on_worker() -> bool:
    """Tell whether this is a distributed worker, whose memory accounting views would defeat."""
    try:
        return "distributed" in sys.modules and bool(sys.modules["distributed"].get_worker())
    except ValueError:
        return False


def _series(boxes: Sequence[Box], itemsize: int) -> Iterator[tuple[Box, int, Move]]:
    """Yield each series of evenly spaced boxes of one shape: the first, the count and the step.

    A series is made at once, in one allocation. That reads the source in long stretches, and gets
    huge pages: small ones cost more to touch for the first time than the copy does.
    """
    first, count, move = boxes[0], 1, STILL
    for box in boxes[1:]:
        steps = [Move(a, n) for a, n in enumerate(box.relative_to(first.start).start) if n]
        alike = box.shape == first.shape and len(steps) == 1 and box.size
        if alike and count * box.size * itemsize < _SERIES_BYTES:
            axis, step = steps[0]
            if count == 1 or (axis, step) == (move.axis, count * move.step):
                count, move = count + 1, Move(axis, step // count)
                continue
        yield first, count, move
        first, count, move = box, 1, STILL
    yield first, count, move


def make_chunks(shared: _Shared, boxes: Sequence[Box], wanted: Any, blocks: Any) -> list[Any]:
    if shared.views and not _on_worker() and not any(isinstance(b, FragmentView) for b in blocks):
        own = dict(zip(wanted[0][1], blocks, strict=True))
        return [FragmentView(shared.placeholders[0], own, box) for box in boxes]
    with on_gpu_of(shared.nodes[-1:]), on_gpu_holding(arrays_in(blocks)):
        chunks = _filled(shared, boxes, wanted, blocks)
    if shared.bundled and _on_worker():
        return [new_bundle({0: chunk}, shared.device) for chunk in chunks]
    return chunks


def _filled(shared: _Shared, boxes: Sequence[Box], wanted: Any, blocks: Any) -> list[Any]:
    expr, evaluator, chunks = shared.nodes[-1], _evaluator(shared.device), []
    with using_blocks(shared.placeholders, wanted, blocks), checking_sources([expr], boxes):
        for box, count, move in _series(boxes, expr.dtype.itemsize):
            if count == 1:
                chunks.append(evaluator.empty(box.shape, expr.dtype))
                evaluator.fill(expr, box, chunks[-1])
                continue
            moves = [move, *[Move(axis, 1) for axis in range(expr.ndim)]]
            series = Affine(expr, (count, *box.shape), box.start, moves, expr.metadata)
            out = evaluator.empty(series.shape, expr.dtype)
            evaluator.fill(series, Box.whole(series.shape), out)
            chunks += list(out)
    return chunks


def make_chunk(shared: _Shared, box: Box, wanted: Any, blocks: Any) -> Any:
    return make_chunks(shared, [box], wanted, blocks)[0]


def build_round(
    expr: Expr,
    chunks: Sequence[Sequence[int]],
    groups: grids.Bounds,
    device: Device,
    action: str,
    *,
    views: bool = False,
) -> DaskSource:
    """Build the expression's dask array. One task makes all the chunks in a cell of `groups`.

    With `views`, only other rounds will read it, so its chunks need not be arrays.
    """
    inputs, tokens = DaskInputs([expr]), list(map(source_token, sources(expr)))
    bundled = device == "cuda" and action == "split"
    token = tokenize(fingerprint(expr), tokens, repr((chunks, groups, device, views, bundled)))
    name, plan = f"draster-{action}-{token}", f"draster-plan-{token}"
    nodes = walk(inputs.stripped(expr))
    views = views and len(nodes) == len(inputs.arrays) == 1
    shared = _Shared(token, nodes, inputs.placeholders, device, views, bundled)
    graph: dict[Any, Any] = {plan: DataNode(plan, shared)}
    # Unlike `groups`, these repeat a bound where a chunk is empty.
    bounds = tuple([(0, *itertools.accumulate(map(int, along))) for along in chunks])
    members = [_members(along, coarse) for along, coarse in zip(bounds, groups, strict=True)]
    # Chunks that a pad or a join leaves as they are, or that are only cut, need no copy.
    passes_on = action == "rearrange" and expr.size > 0 and device_of(expr) == device
    samples = grids.sample_boxes(bounds) if passes_on else []
    passes_on = any(part_of_block(expr, box) for box in samples)
    viewer = Viewer(expr.dtype, device)
    if passes_on and all(map(holds_data, inputs.arrays)):
        viewer.key = f"draster-viewer-{token}"
        graph[viewer.key] = DataNode(viewer.key, viewer)
    held = _held_blocks(expr) if views and not bundled else []
    for group in grids.positions(groups):
        places = list(itertools.product(*map(operator.getitem, members, group)))
        boxes = [grids.box_at(bounds, place) for place in places]
        if passes_on and all(recipes := [part_of_block(expr, box) for box in boxes]):
            for place, recipe in zip(places, filter(None, recipes), strict=True):
                graph[name, *place] = viewer.task((name, *place), recipe)
            continue
        if held:  # their fragments are views, which need no task
            (numbers,) = blocks_for(expr, grids.box_at(groups, group)).values()
            own = {number: held[number] for number in numbers}
            for place, box in zip(places, boxes, strict=True):
                view = FragmentView(inputs.placeholders[0], own, box)
                graph[name, *place] = DataNode((name, *place), view)
            continue
        arguments = inputs.arguments(expr, grids.box_at(groups, group))
        if len(places) == 1:
            key = (name, *places[0])
            graph[key] = PlannedTask(key, make_chunk, TaskRef(plan), boxes[0], *arguments)
            continue
        together: Any = (f"draster-gather-{token}", *group)
        graph[together] = PlannedTask(together, make_chunks, TaskRef(plan), boxes, *arguments)
        for index, place in enumerate(places):
            graph[name, *place] = Task((name, *place), operator.getitem, TaskRef(together), index)
    like = empty_on(device, (0,) * expr.ndim, expr.dtype)
    made = DaskSource(new_array(graph, name, chunks, like, [] if held else inputs.arrays))
    made.holds_arrays = not (views or bundled)
    return made


def _held_blocks(leaf: Expr) -> list[np.ndarray]:
    """Return the blocks of a dask array that is persisted in this process, or else none."""
    (source,) = sources(leaf)
    entries = source.entries() if isinstance(source, DaskSource) else []
    return entries if all(isinstance(entry, np.ndarray) for entry in entries) else []


def shared_by_tasks(source: DaskSource) -> Iterator[_Shared]:
    """Yield what the tasks of each round share, for the rounds in the array's last layer."""
    for node in source.array.dask.layers.get(source.array.name, {}).values():
        if isinstance(node, DataNode) and isinstance(shared := node(), _Shared):
            yield shared


def _members(along: Sequence[int], coarse: Sequence[int]) -> list[range]:
    """Return the chunks of each group along one axis."""
    firsts = np.searchsorted(along, coarse[:-1]).tolist()
    return list(map(range, firsts, [*firsts[1:], len(along) - 1]))

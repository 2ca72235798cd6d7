"""One round of dask tasks: each evaluates a group of neighbouring chunks of an expression."""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator
from draster._expr.materialize import evaluator_for
from draster._expr.nodes import STILL, Affine, Expr, Move
from draster._expr.stale_sources import checking_sources
from draster._expr.tree import walk
from draster._kernels import Device
from draster._regions.box import Box
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.dependencies import Feed, new_array, token_of
from draster.scheduling.graphs.edges import Edges
from draster.scheduling.graphs.task_blocks import Forwarded, StandIn, Wanted, holding

_SERIES_BYTES = 2**24


@dataclass(eq=False)
class _Recipe:
    """What the tasks of a stage share. Each worker receives it once."""

    token: str
    nodes: list[Expr]
    stand_ins: list[StandIn]
    device: Device
    forwards: bool  # whether the chunks are parcels of one dask array, only for the next stage

    def __dask_tokenize__(self) -> str:
        return self.token


_local = threading.local()


def _evaluator(device: Device) -> Evaluator:
    """Kept for each thread, since a GPU's has buffers that are slow to make."""
    if device == "cpu":
        return evaluator_for(device, Limits())
    if not hasattr(_local, "evaluator"):
        _local.evaluator = evaluator_for(device, Limits())
    return _local.evaluator


def _on_worker() -> bool:
    """A worker must know what each result holds, to keep within its memory."""
    try:
        return "distributed" in sys.modules and bool(sys.modules["distributed"].get_worker())
    except ValueError:
        return False


def _series(boxes: Sequence[Box], itemsize: int) -> Iterator[tuple[Box, int, Move]]:
    """Like boxes in a row: the first, how many, and the step to the next.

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


def make_chunks(recipe: _Recipe, boxes: Sequence[Box], wanted: Wanted, blocks: Any) -> list[Any]:
    if recipe.forwards and not _on_worker() and not any(isinstance(b, Forwarded) for b in blocks):
        own = dict(zip(wanted[0][1], blocks, strict=True))
        return [Forwarded(recipe.stand_ins[0], own, box) for box in boxes]
    expr, evaluator, chunks = recipe.nodes[-1], _evaluator(recipe.device), []
    with holding(recipe.stand_ins, wanted, blocks), checking_sources(expr, boxes):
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


def make_chunk(recipe: _Recipe, box: Box, wanted: Wanted, blocks: Any) -> Any:
    return make_chunks(recipe, [box], wanted, blocks)[0]


def stage(
    expr: Expr,
    chunks: Sequence[Sequence[int]],
    groups: Edges,
    device: Device,
    action: str,
    *,
    forward: bool = False,
) -> da.Array:
    """The expression as a dask array. One task makes all the chunks in a cell of `groups`.

    With `forward`, only other stages will read it, so its chunks need not be arrays.
    """
    feed, token = Feed([expr]), token_of(expr, chunks, groups, device, forward)
    name, plan = f"draster-{action}-{token}", f"draster-plan-{token}"
    nodes = walk(feed.stripped(expr))
    forwards = forward and len(nodes) == len(feed.arrays) == 1
    recipe = _Recipe(token, nodes, feed.stand_ins, device, forwards)
    graph: dict[Any, Any] = {plan: DataNode(plan, recipe)}
    # Unlike `groups`, these repeat an edge where a chunk is empty.
    edges = tuple([(0, *itertools.accumulate(map(int, along))) for along in chunks])
    members = [_members(along, coarse) for along, coarse in zip(edges, groups, strict=True)]
    for group in grids.positions(groups):
        places = list(itertools.product(*map(operator.getitem, members, group)))
        boxes = [grids.box_at(edges, place) for place in places]
        inputs = feed.arguments(expr, grids.box_at(groups, group))
        if len(places) == 1:
            key = (name, *places[0])
            graph[key] = Task(key, make_chunk, TaskRef(plan), boxes[0], *inputs)
            continue
        together: Any = (f"draster-gather-{token}", *group)
        graph[together] = Task(together, make_chunks, TaskRef(plan), boxes, *inputs)
        for index, place in enumerate(places):
            graph[name, *place] = Task((name, *place), operator.getitem, TaskRef(together), index)
    return new_array(graph, name, chunks, expr.dtype, device, feed.arrays)


def shared_by_tasks(array: da.Array) -> Iterator[_Recipe]:
    """Yield what the tasks of each round share, for the rounds in the array's last layer."""
    for node in array.dask.layers.get(array.name, {}).values():
        if isinstance(node, DataNode) and isinstance(shared := node(), _Recipe):
            yield shared


def _members(along: Sequence[int], coarse: Sequence[int]) -> list[range]:
    """For each group along one axis, its chunks."""
    firsts = np.searchsorted(along, coarse[:-1]).tolist()
    return list(map(range, firsts, [*firsts[1:], len(along) - 1]))

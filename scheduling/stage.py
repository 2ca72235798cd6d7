"""One round of dask tasks: each evaluates a group of neighbouring chunks of an expression."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator
from draster._expr.materialize import evaluator_for
from draster._expr.nodes import Expr
from draster._expr.tree import walk
from draster._kernels import Device
from draster._regions.box import Box
from draster.scheduling import edges as grids
from draster.scheduling.edges import Edges
from draster.scheduling.feed import Feed, new_array, token_of
from draster.scheduling.held import StandIn, Wanted, holding


@dataclass(eq=False)
class _Recipe:
    """What the tasks of a stage share. Each worker receives it once."""

    token: str
    nodes: list[Expr]
    stand_ins: list[StandIn]
    device: Device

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


def make_chunks(recipe: _Recipe, boxes: Sequence[Box], wanted: Wanted, blocks: Any) -> list[Any]:
    expr, evaluator = recipe.nodes[-1], _evaluator(recipe.device)
    chunks = [evaluator.empty(box.shape, expr.dtype) for box in boxes]
    with holding(recipe.stand_ins, wanted, blocks):
        for box, chunk in zip(boxes, chunks, strict=True):
            evaluator.fill(expr, box, chunk)
    return chunks


def make_chunk(recipe: _Recipe, box: Box, wanted: Wanted, blocks: Any) -> Any:
    return make_chunks(recipe, [box], wanted, blocks)[0]


def stage(
    expr: Expr, chunks: Sequence[Sequence[int]], groups: Edges, device: Device, action: str
) -> da.Array:
    """The expression as a dask array. One task makes all the chunks in a cell of `groups`."""
    feed, token = Feed([expr]), token_of(expr, chunks, groups, device)
    name, plan = f"draster-{action}-{token}", f"draster-plan-{token}"
    recipe = _Recipe(token, walk(feed.stripped(expr)), feed.stand_ins, device)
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
        together = (f"draster-gather-{token}", *group)
        graph[together] = Task(together, make_chunks, TaskRef(plan), boxes, *inputs)
        for index, place in enumerate(places):
            graph[name, *place] = Task((name, *place), operator.getitem, TaskRef(together), index)
    return new_array(graph, name, chunks, expr.dtype, device, feed.arrays)


def _members(along: Sequence[int], coarse: Sequence[int]) -> list[range]:
    """For each group along one axis, its chunks."""
    firsts = np.searchsorted(along, coarse[:-1]).tolist()
    return list(map(range, firsts, [*firsts[1:], len(along) - 1]))

"""Passes: routes made concrete, with their intermediates in place and their memory counted."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from draster._expr.blocks import Limits
from draster._expr.estimate import estimate
from draster._expr.nodes import Expr, Leaf
from draster._expr.reference import through_libraries
from draster._expr.tree import map_sources, node_at, replace, sources, walk
from draster._io.folder import Folder
from draster._regions.box import Box, Grid, Shape
from draster._storage.scratch import Intermediate
from draster._storage.sink import Sink
from draster._storage.source import Source
from draster.scheduling.planning.budget import Budget, TaskMemory, page_cache_bytes, request_cost
from draster.scheduling.planning.route import Route, Router, UntiledIntermediate, footprint

_SAMPLED_SLABS = 16
# This many tasks at once saturate storage: smaller slabs for more would only add requests.
_MAX_WORKERS = 1024


class Output(NamedTuple):
    """One array of a job."""

    name: str
    expr: Expr
    sink: Sink
    box: Box  # where the sink lies in the stored array


@dataclass
class Pass:
    """One sweep: each slab of `expr` is evaluated by one task, and written to `sink`."""

    name: str  # of the output that it works towards
    nodes: list[Expr]  # the expression, flat so that it pickles at any depth
    sink: Sink
    slab: Shape
    intermediate: Intermediate | None = None  # what `sink` belongs to, if not to the target
    reader: int = 0  # then, how many passes later it is last read
    limits: Limits = Limits()  # noqa: RUF009
    task_bytes: int = 0
    written: Expr | None = None  # what `sink` holds, if it is to be verified

    @property
    def expr(self) -> Expr:
        return self.nodes[-1]

    @functools.cached_property
    def reference(self) -> Expr:
        """The same expression, with each source read by its format's own library."""
        return through_libraries(self.expr)

    @property
    def grid(self) -> Grid:
        return Grid(self.expr.shape, self.slab)

    @property
    def slab_bytes(self) -> int:
        return math.prod(self.slab) * self.expr.dtype.itemsize

    def box(self, number: int) -> Box:
        return self.grid.box(self.grid.position(number))

    def bytes_in(self, slabs: Iterable[int]) -> int:
        return sum([self.box(slab).size for slab in slabs]) * self.expr.dtype.itemsize

    def read_bytes(self) -> int:
        """Uncompressed. Judged by a sample if there are many slabs."""
        count = self.grid.size
        numbers: Any = range(count)
        if count > _SAMPLED_SLABS:  # multiples of the golden ratio spread over every axis
            numbers = {int(i * 0.6180339887 % 1 * count) for i in range(_SAMPLED_SLABS)}
        boxes = [self.box(number) for number in numbers]
        read = sum([estimate(self.expr, box, self.limits).read_bytes for box in boxes])
        return round(read * self.expr.size / max(1, sum([box.size for box in boxes])))


class Schedule(NamedTuple):
    routes: list[Route]  # one for each output
    passes: list[Pass]  # in order
    slots: int  # tasks at once in each process


def schedule(
    outputs: Sequence[Output],
    scratch: Folder,
    budget: Budget,
    *,
    verify: bool,
    routes: Sequence[Route] | None = None,
) -> Schedule:
    """Plan every output. Given the `routes` of an unfinished job, fit those to the budget."""
    cost = request_cost(sum([output.expr.nbytes for output in outputs]))
    slots, device = budget.threads, budget.device
    cause = "for the slabs that this job was begun with"
    if routes is None:
        cause = "to hold a source chunk and a target chunk or shard"
        needs = [
            TaskMemory(o.expr, o.sink, verify=verify, device=device).least_bytes() for o in outputs
        ]
        slots, task_bytes = budget.share(max(needs, default=0), cause)
        workers = min(slots * budget.processes, _MAX_WORKERS)
        cache_bytes = page_cache_bytes() if budget.local else 0
        router = Router(scratch, task_bytes, workers, cost, verify, device, cache_bytes)
        routes = [router.route(output.expr, output.sink) for output in outputs]

    passes: list[Pass] = []
    tiled = []
    for output, route in zip(outputs, routes, strict=True):
        own = _passes(output, route, scratch, len(passes))
        tiles = [p.intermediate.tile for p in own if p.intermediate]
        stops = [stop._replace(tile=tile) for stop, tile in zip(route.stops, tiles, strict=True)]
        tiled.append(Route(tuple(stops), route.slab))
        passes += own
    memories = [TaskMemory(p.expr, p.sink, verify=verify, device=device) for p in passes]
    needs = [memory.least_bytes(p.slab) for memory, p in zip(memories, passes, strict=True)]
    slots, task_bytes = budget.share(max(needs, default=0), cause)
    for memory, p in zip(memories, passes, strict=True):
        p.limits = memory.limits(task_bytes, cost, p.slab)
        p.task_bytes = memory.task_bytes(math.prod(p.slab), p.limits)
    return Schedule(tiled, passes, slots)


def _passes(output: Output, route: Route, scratch: Folder, first: int) -> list[Pass]:
    # A tile is what one slab of the reading pass needs, so every pass is laid out before any tile.
    expr = output.expr
    exprs: list[Expr] = []
    stand_ins: list[Source] = []
    for stop in route.stops:
        node = node_at(expr, stop.path)
        exprs.append(node)
        stand_ins.append(UntiledIntermediate(scratch, node, stop.slab))
        expr = replace(expr, node, Leaf(stand_ins[-1], node.metadata))
    exprs.append(expr)
    slabs = [*(stop.slab for stop in route.stops), route.slab]
    readers = {id(s): n for n, expr in enumerate(exprs) for s in sources(expr)} if stand_ins else {}

    passes = []
    real: dict[Source, Source] = {}
    for number, (expr, slab) in enumerate(zip(exprs, slabs, strict=True)):
        nodes = walk(map_sources(expr, real.get) if real else expr)
        if number == len(stand_ins):
            passes.append(Pass(output.name, nodes, output.sink, slab))
            break
        stand_in = stand_ins[number]
        reader = readers[id(stand_in)]
        tile = route.stops[number].tile or footprint(exprs[reader], slabs[reader], stand_in)
        folder = scratch.child(str(first + number))
        files = Intermediate(folder, expr.shape, expr.dtype, slab, tile)
        real[stand_in] = files.source
        passes.append(Pass(output.name, nodes, files.sink, slab, files, reader - number))
    return passes

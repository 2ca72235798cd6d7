"""Evaluating into the client's memory what dask tasks must make: on a cluster, or from blocks."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, Any, cast

from dask.task_spec import Task

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.dask_source import reads_dask
from draster._expr.materialize import empty_on, evaluator_for
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._kernels import Device
from draster._regions.box import Box
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.arrays import inherited_edges
from draster.scheduling.graphs.dependencies import Feed, as_blocks
from draster.scheduling.graphs.edges import Edges
from draster.scheduling.graphs.exchange import Exchange
from draster.scheduling.graphs.rounds import stage
from draster.scheduling.graphs.task_blocks import Wanted, holding
from draster.scheduling.planning.budget import Budget, TaskMemory, request_cost
from draster.scheduling.planning.slabs import SlabSearch
from draster.scheduling.running.gpu import wait_for_stream
from draster.scheduling.running.runners import Runner

if TYPE_CHECKING:
    from draster.scheduling.running.cluster import ClusterRunner

_SENT_BYTES = 2**25  # the most that a task sends to the client
_COPIES = 4  # of a slab on a worker: being made, waiting, and being sent


def collect(expr: Expr, runner: Runner, allowed: int, device: Device) -> Any:
    """A new array on `device`. It and the slabs that are on their way fit in `allowed` bytes."""
    held = Budget(allowed, 1, held_bytes=expr.nbytes if device == "cpu" else 0)
    _, spare_bytes = held.share(
        1, "to hold the result (`draster.store` writes one that does not fit)"
    )
    out = empty_on(device, expr.shape, expr.dtype)
    if not expr.nbytes:
        return out
    budget, exchange = runner.budget(None), Exchange(device)
    runner.probe(sources(expr), {})
    fed = reads_dask(expr)
    edges = inherited_edges(expr) if fed else _slabs(expr, budget, spare_bytes)
    (expr,) = as_blocks([expr], memory=runner.remote)
    expr = exchange.untangled(expr, grids.largest_cell(edges))
    if fed:
        edges = exchange.grouped(expr, edges)
    expr = exchange.prepared(expr, edges)
    if runner.remote:
        _fetch(expr, edges, out, cast("ClusterRunner", runner), budget, device)
    else:
        _fill_in_place(expr, edges, out, runner, budget, device)
    return out


def _slabs(expr: Expr, budget: Budget, spare_bytes: int) -> Edges:
    memory = TaskMemory(expr, None)
    _, task_bytes = budget.share(memory.least_bytes(), "to hold a source chunk")
    workers = budget.threads * budget.processes
    nbytes = min(task_bytes // _COPIES, _SENT_BYTES, max(2**20, spare_bytes // _COPIES // workers))
    limits = memory.limits(task_bytes, request_cost(expr.nbytes), memory.unit)
    items = max(1, nbytes // expr.dtype.itemsize)
    search = SlabSearch(expr, memory.unit, items, limits, workers, lambda box: 0)
    return grids.regular(expr.shape, search.best().slab)


def _fill_in_place(
    expr: Expr, edges: Edges, out: Any, runner: Runner, budget: Budget, device: Device
) -> None:
    feed, stop, local = Feed([expr]), threading.Event(), threading.local()
    stripped = feed.stripped(expr)

    def fill(box: Box, wanted: Wanted, blocks: Any) -> None:
        if not hasattr(local, "evaluator"):
            local.evaluator = evaluator_for(device, Limits())
            local.evaluator.stop = stop
        with holding(feed.stand_ins, wanted, blocks):
            local.evaluator.fill(stripped, box, box.of(out))
        if device == "cuda":
            wait_for_stream()

    if device == "cuda":
        wait_for_stream()  # the caller's is not the tasks'
    tasks = {}
    for position in grids.positions(edges):
        key, box = ("draster-fill", *position), grids.box_at(edges, position)
        tasks[key] = Task(key, fill, box, *feed.arguments(expr, box))
    runner.run(feed.graph(tasks), list(tasks), lambda *_: None, slots=budget.threads, stop=stop)


def _fetch(
    expr: Expr, edges: Edges, out: Any, runner: ClusterRunner, budget: Budget, device: Device
) -> None:
    array = stage(expr, grids.to_chunks(edges), edges, device, "compute")
    evaluator = evaluator_for(device, Limits())

    def place(key: Any, chunk: Any) -> None:
        view = grids.box_at(edges, key[1:]).of(out)
        evaluator.fill(build.from_array(chunk), Box.whole(view.shape), view)

    keys = [(array.name, *position) for position in grids.positions(edges)]
    run = functools.partial(runner.run, on_result=place, slots=0, stop=threading.Event())
    if Feed([expr]).arrays:  # in two graphs, the tasks upstream of both would run twice
        run(dict(array.__dask_optimize__(array.dask, keys)), keys)
        return
    # A few at a time, or finished slabs would pile up on the workers and be spilled.
    layer, at_once = array.dask.layers[array.name], 2 * budget.threads * budget.processes
    (plan,) = layer[keys[0]].dependencies
    kept = runner.keep(plan, layer[plan])
    for first in range(0, len(keys), at_once):
        batch = keys[first : first + at_once]
        run(kept | {key: layer[key] for key in batch}, batch)

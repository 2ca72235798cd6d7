"""Evaluating an expression into memory. The result is the buffer, so one pass always does."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.dask_source import reads_dask, without_round_trips
from draster._expr.materialize import (
    device_of,
    empty_on,
    evaluator_for,
    held_by,
    materialize,
    untangled,
)
from draster._expr.nodes import Expr
from draster._expr.stale_sources import checking_sources
from draster._expr.tree import sources
from draster._kernels import Device
from draster._regions.box import Box, Grid
from draster._sizes import parse_size
from draster._storage.memory import MemorySource
from draster._storage.source import Source
from draster.scheduling.planning.budget import (
    Budget,
    TaskMemory,
    choose_device,
    default_memory,
    request_cost,
)
from draster.scheduling.planning.slabs import SlabSearch
from draster.scheduling.running.gpu import gpu_budget, wait_for_stream
from draster.scheduling.running.runners import LocalRunner, runner_for

_SMALL_BYTES = 64 * 2**20  # a result for which the machine's free memory is not worth asking


def compute(expr: Expr, *, memory: int | str | None, scheduler: Any, device: str | None) -> Any:
    chosen = choose_device(device, [expr])
    expr = without_round_trips(expr)
    with checking_sources(expr):
        return _compute(expr, memory, scheduler, chosen)


def _compute(expr: Expr, memory: int | str | None, scheduler: Any, chosen: Device) -> Any:
    in_memory = all(isinstance(source, MemorySource) for source in sources(expr))
    unasked = memory is None and scheduler is None
    expr = held_by(chosen, expr)
    if chosen == "cuda" and in_memory and not any(map(_needs_upload, sources(expr))):
        return materialize(expr, chosen)
    if unasked and in_memory and expr.nbytes < _SMALL_BYTES:
        return materialize(expr, chosen)
    # A result in memory is what the user asks for, so it may take all that is free.
    allowed = 2 * default_memory() if memory is None else parse_size(memory, "memory")
    with runner_for("threads" if unasked and in_memory else scheduler) as runner:
        if not isinstance(runner, LocalRunner) or reads_dask(expr):
            from draster.scheduling.running.collect import collect

            return collect(expr, runner, allowed, chosen)
        if chosen == "cuda":  # the result takes none of `memory`
            budget = gpu_budget(runner.budget(allowed), None, None)
            simple = untangled(expr, lambda node, _: build.from_array(_fill(node, runner, budget)))
            return _fill(simple, runner, budget)
        budget = dataclasses.replace(runner.budget(allowed), held_bytes=expr.nbytes)
        left = allowed - expr.nbytes

        def settle(node: Expr, path: tuple[int, ...]) -> Expr:
            nonlocal budget
            budget = dataclasses.replace(budget, held_bytes=expr.nbytes + left // 2)
            return build.from_array(_fill(node, runner, budget))

        # Along a chain, the node being made and the one that it is made from are held together.
        simple = untangled(expr, settle, max_bytes=left // 4)
        return _fill(simple, runner, budget)


def _needs_upload(source: Source) -> bool:
    """Single values, such as what an array is padded with, do not count."""
    return getattr(source, "device", "cpu") == "cpu" and source.shape != ()


def _fill(expr: Expr, runner: LocalRunner, budget: Budget) -> Any:
    from dask.task_spec import Task

    memory = TaskMemory(expr, None, device=budget.device)
    slots, task_bytes = budget.share(
        memory.least_bytes(), "to hold the result (`draster.store` writes one that does not fit)"
    )
    limits = memory.limits(task_bytes, request_cost(expr.nbytes), memory.unit)
    out = empty_on(budget.device, expr.shape, expr.dtype)
    if "cuda" in (budget.device, device_of(expr)):
        wait_for_stream()  # the tasks work on streams of their own
    search = SlabSearch(expr, memory.unit, expr.size, limits, slots, lambda box: 0)
    grid = Grid(expr.shape, search.best().slab)
    stop, local = threading.Event(), threading.local()

    def fill_slab(box: Box) -> None:
        if not hasattr(local, "filler"):
            local.filler = _filler(budget, limits, stop)
        local.filler.fill(expr, box, box.of(out))

    graph = {
        ("draster-fill", number): Task(("draster-fill", number), fill_slab, box)
        for number, box in enumerate(grid.boxes())
    }
    runner.run(graph, list(graph), lambda key, result: None, slots=slots, stop=stop)
    return out


def _filler(budget: Budget, limits: Limits, stop: threading.Event) -> Any:
    if budget.device == "cuda":
        from draster._expr.evaluate_cuda import GpuStream

        return GpuStream(budget.gpu, limits, stop)
    evaluator = evaluator_for("cpu", limits)
    evaluator.stop = stop
    return evaluator

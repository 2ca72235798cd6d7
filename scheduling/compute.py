"""Evaluating an expression into memory. The result is the buffer, so one pass always does."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

import numpy as np

from draster._expr import build
from draster._expr.materialize import evaluator_for, materialize, untangled
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._regions.box import Box, Grid
from draster._storage.memory import MemorySource
from draster.scheduling.budget import (
    Budget,
    TaskMemory,
    choose_device,
    default_memory,
    parse_size,
    request_cost,
)
from draster.scheduling.runners import LocalRunner, runner_for
from draster.scheduling.slabs import SlabSearch

_SMALL_BYTES = 64 * 2**20  # a result for which the machine's free memory is not worth asking


def compute(expr: Expr, *, memory: int | str | None, scheduler: Any, device: str | None) -> Any:
    chosen = choose_device(device, [expr])
    in_memory = all(isinstance(source, MemorySource) for source in sources(expr))
    unasked = memory is None and scheduler is None
    if chosen == "cuda" or (unasked and in_memory and expr.nbytes < _SMALL_BYTES):
        return materialize(expr, chosen)
    # A result in memory is what the user asks for, so it may take all that is free.
    allowed = 2 * default_memory() if memory is None else parse_size(memory, "memory")
    with runner_for("threads" if unasked and in_memory else scheduler) as runner:
        if not isinstance(runner, LocalRunner):
            raise NotImplementedError
        budget = dataclasses.replace(runner.budget(allowed), held_bytes=expr.nbytes)
        left = allowed - expr.nbytes

        def settle(node: Expr, path: tuple[int, ...]) -> Expr:
            nonlocal budget
            budget = dataclasses.replace(budget, held_bytes=expr.nbytes + left // 2)
            return build.from_array(_fill(node, runner, budget))

        # Along a chain, the node being made and the one that it is made from are held together.
        simple = untangled(expr, settle, max_bytes=left // 4)
        return _fill(simple, runner, budget)


def _fill(expr: Expr, runner: LocalRunner, budget: Budget) -> np.ndarray:
    from dask.task_spec import Task

    memory = TaskMemory(expr, None)
    slots, task_bytes = budget.share(
        memory.least_bytes(), "to hold the result (`draster.store` writes one that does not fit)"
    )
    limits = memory.limits(task_bytes, request_cost(expr.nbytes), memory.unit)
    out = np.empty(expr.shape, expr.dtype)
    search = SlabSearch(expr, memory.unit, expr.size, limits, slots, lambda box: 0)
    grid = Grid(expr.shape, search.best().slab)
    stop, local = threading.Event(), threading.local()

    def fill_slab(box: Box) -> None:
        if not hasattr(local, "evaluator"):
            local.evaluator = evaluator_for("cpu", limits)
            local.evaluator.stop = stop
        local.evaluator.fill(expr, box, out[(*box.slices, ...)])

    graph = {
        ("draster-fill", number): Task(("draster-fill", number), fill_slab, box)
        for number, box in enumerate(grid.boxes())
    }
    runner.run(graph, list(graph), lambda key, result: None, slots=slots, stop=stop)
    return out

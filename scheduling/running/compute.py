"""Evaluate an expression into memory: one sweep whose sink is the result, with no journal."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.dask_source import without_round_trips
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
from draster._expr.tree import sources, walk
from draster._kernels import Device
from draster._regions.box import Box
from draster._sizes import parse_size
from draster._storage.memory import MemorySource
from draster._storage.memory_sink import MemorySink
from draster.scheduling.planning.budget import (
    Budget,
    Need,
    TaskMemory,
    choose_device,
    default_memory,
    request_cost,
)
from draster.scheduling.planning.passes import Pass, Sweep
from draster.scheduling.planning.slabs import SlabSearch
from draster.scheduling.running.gpu import gpu_budget, wait_for_stream
from draster.scheduling.running.schedulers import runner_for
from draster.scheduling.running.sweeps import run_sweeps
from draster.scheduling.running.task import TaskContext

_SMALL_BYTES = 64 * 2**20  # a result for which the machine's free memory is not worth asking
_SLAB_BYTES = 2**25  # the most for a task that sends its slab to the client, or holds dask's blocks
_COPIES = 4  # of a slab that is sent: being made, waiting, on its way, and received
_CAUSE = "to hold the result (`draster.store` writes one that does not fit)"


def compute(expr: Expr, *, memory: int | str | None, scheduler: Any, device: str | None) -> Any:
    chosen = choose_device(device, [expr])
    expr = without_round_trips(expr)
    with checking_sources(expr):
        in_memory = all(isinstance(source, MemorySource) for source in sources(expr))
        unasked = memory is None and scheduler is None
        expr = held_by(chosen, expr)
        # Single values, such as what an array is padded with, need no upload.
        on_gpu = chosen == "cuda" and all(s.device == "cuda" for s in sources(expr) if s.shape)
        if in_memory and (on_gpu or (unasked and expr.nbytes < _SMALL_BYTES)):
            return materialize(expr, chosen)
        scheduler = "threads" if unasked and in_memory else scheduler
        # A result in memory is what the user asks for, so it may take all that is free.
        allowed = 2 * default_memory() if memory is None else parse_size(memory, "memory")
        held_bytes = result_bytes = expr.nbytes if chosen == "cpu" else 0
        left = allowed - result_bytes

        def computed(node: Expr, path: tuple[int, ...]) -> Expr:
            nonlocal held_bytes
            held_bytes = result_bytes + left // 2 if chosen == "cpu" else 0
            return build.from_array(_fill(node, scheduler, allowed, held_bytes, chosen))

        # Along a chain, the node being made and the one that it is made from are held together.
        expr = untangled(expr, computed, max_bytes=left // 4 if chosen == "cpu" else math.inf)
        return _fill(expr, scheduler, allowed, held_bytes, chosen)


def _fill(expr: Expr, scheduler: Any, allowed: int, held_bytes: int, device: Device) -> Any:
    with runner_for(scheduler) as runner:
        budget = runner.budget(None if runner.remote else allowed)
        if not runner.remote:
            budget = dataclasses.replace(budget, held_bytes=held_bytes)
        if (device_of(expr) if runner.remote else device) == "cuda":
            budget = gpu_budget(budget, None, runner.client)
        memory = TaskMemory(expr, None, device=budget.device)
        cause = "to hold a source chunk" if runner.remote else _CAUSE
        slots, task_bytes = budget.share(memory.need(), cause)
        workers = slots * budget.processes
        fed = [math.prod(source.chunks) for source in sources(expr) if source.kind == "dask"]
        items = max([_SLAB_BYTES // max(1, expr.dtype.itemsize), *fed]) if fed else expr.size
        if runner.remote:
            _, spare_bytes = Budget(allowed, 1, held_bytes=held_bytes).share(Need(1, 1), _CAUSE)
            sent_bytes = min(task_bytes, max(_COPIES * 2**20, spare_bytes // workers)) // _COPIES
            items = max(1, min(sent_bytes, _SLAB_BYTES) // max(1, expr.dtype.itemsize))
            runner.max_tasks = 2 * workers  # more would pile up on the workers, and be spilled
        out = empty_on(device, expr.shape, expr.dtype)
        if not expr.nbytes:
            return out

        limits = memory.limits(task_bytes, request_cost(expr.nbytes), memory.unit)
        search = SlabSearch(expr, memory.unit, items, limits, workers, lambda box: 0)
        search.buffered = runner.remote or "cuda" in (device, budget.device)
        slab = search.best().slab
        pass_ = Pass("", walk(expr), MemorySink(out), slab, limits=limits)
        pass_.buffer_bytes = pass_.slab_bytes if runner.remote else 0

        def place(number: int, slab: int, values: Any) -> None:
            if values is not None:
                view, evaluator = pass_.box(slab).of(out), evaluator_for(device, Limits())
                evaluator.fill(build.from_array(values), Box.whole(view.shape), view)

        if not runner.remote and "cuda" in (device, device_of(expr)):
            wait_for_stream()  # the tasks work on streams of their own
        runner.probe(sources(expr), {})
        run_sweeps(runner, TaskContext([pass_], None, budget, slots), [Sweep((0,), pass_)], place)
        return out

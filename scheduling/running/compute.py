"""Evaluate expressions into memory: one sweep for each, whose sink is its result."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.dask_source import without_round_trips
from draster._expr.estimate import estimate
from draster._expr.gathers import check_indices, gather_nodes, take_of
from draster._expr.materialize import (
    empty_on,
    evaluator_for,
    held_by,
    held_bytes_of,
    is_resident,
    materialize,
    untangled,
)
from draster._expr.nodes import Expr
from draster._expr.stale_sources import checking_sources
from draster._expr.tree import fingerprint, replace, sources, walk
from draster._kernels import Device, checked_device, wait_for_stream
from draster._regions.box import Box, Grid, Shape, ceil_div
from draster._sizes import parse_size
from draster._storage.gpu_codecs import Spare, for_decoding
from draster._storage.memory import MemorySource
from draster._storage.memory_sink import MemorySink
from draster.scheduling.planning.budget import (
    Budget,
    Need,
    TaskMemory,
    choose_device,
    default_memory,
    memories_in_place,
    request_cost,
)
from draster.scheduling.planning.passes import Pass, Sweep
from draster.scheduling.planning.slabs import SlabSearch
from draster.scheduling.running.gpu import for_gpu_codecs, gpu_budget
from draster.scheduling.running.schedulers import runner_for
from draster.scheduling.running.sweeps import run_sweeps
from draster.scheduling.running.task import TaskContext

_SMALL_BYTES = 64 * 2**20  # a result for which the machine's free memory is not worth asking
_SLAB_BYTES = 2**25  # the most for a task that sends its slab to the client, or holds dask's blocks
_TASKS_EACH = 4  # for each worker, so that none waits long for the last
# For small arrays: how many tasks a worker gets, and their most bytes. With a GPU, Python's time
# for each task is what limits the speed.
_SHARING = {"cpu": (_TASKS_EACH, 60 * 2**20), "cuda": (2, 124 * 2**20)}
_BATCH_COST, _SHARD_COST = 2**29, 2**24  # of waiting for the GPU's decoder, and of an index
_LOAD_GAIN = 4  # loading takes memory, fresh pages and a second copy
_COPIES = 4  # of a slab that is sent: being made, waiting, on its way, and received
_CAUSE = "to hold the result (`draster.store` writes one that does not fit)"


def compute(expr: Expr, *, memory: int | str | None, scheduler: Any, device: str | None) -> Any:
    return compute_all([expr], memory=memory, scheduler=scheduler, device=device)[0]


def compute_all(
    exprs: Sequence[Expr], *, memory: int | str | None, scheduler: Any, device: str | None
) -> list[Any]:
    """Return a new array for each expression, on `device` or else where its data is."""
    checked_device(device)
    devices = [choose_device(device, [expr]) for expr in exprs]
    exprs = [without_round_trips(expr) for expr in exprs]
    check_indices(exprs)
    results: dict[int, Any] = {}
    with checking_sources(exprs):
        for chosen in sorted(set(devices), reverse=True):  # results on the host take `memory`
            own = {n: held_by(chosen, exprs[n]) for n, d in enumerate(devices) if d == chosen}
            for number, expr in own.items():
                if chosen == "cuda" and _is_on_gpu(expr):
                    results[number] = materialize(expr, chosen)
            left = {number: expr for number, expr in own.items() if number not in results}
            made = _compute_on(chosen, list(left.values()), memory, scheduler)
            results.update(zip(left, made, strict=True))
    return [results[number] for number in range(len(exprs))]


def _in_memory(expr: Expr) -> bool:
    return all(isinstance(source, MemorySource) for source in sources(expr))


def _is_on_gpu(expr: Expr) -> bool:
    # Single values, such as what an array is padded with, need no upload.
    return _in_memory(expr) and all(s.device == "cuda" for s in sources(expr) if s.shape)


def _compute_on(
    device: Device, exprs: list[Expr], memory: int | str | None, scheduler: Any
) -> list[Any]:
    nbytes = sum([expr.nbytes for expr in exprs])
    default = memory is None and scheduler is None
    plain = default and all(map(_in_memory, exprs))
    resident = default and device == "cpu" and all(map(is_resident, exprs))
    small = (plain or resident) and nbytes < _SMALL_BYTES
    if (
        not exprs
        or small
        or (resident and nbytes + max(map(held_bytes_of, exprs)) <= default_memory())
    ):
        return [materialize(expr, device) for expr in exprs]
    scheduler = "threads" if plain else scheduler
    # A result in memory is what the user asks for, so it may take all that is free.
    allowed = 2 * default_memory() if memory is None else parse_size(memory, "memory")
    held_bytes = result_bytes = nbytes if device == "cpu" else 0
    left = allowed - result_bytes

    def computed(node: Expr, path: tuple[int, ...]) -> Expr:
        nonlocal held_bytes
        held_bytes = result_bytes + left // 2 if device == "cpu" else 0
        return build.from_array(_fill([node], scheduler, allowed, held_bytes, device)[0])

    # Along a chain, the node being made and the one that it is made from are held together.
    shares = [left // 4 * expr.nbytes // max(1, nbytes) for expr in exprs]
    exprs = [
        untangled(expr, computed, max_bytes=share if device == "cpu" else math.inf)
        for expr, share in zip(exprs, shares, strict=True)
    ]
    if device == "cpu" and scheduler is None:
        exprs = [_loaded(expr, computed, share) for expr, share in zip(exprs, shares, strict=True)]
    return _fill(exprs, scheduler, allowed, held_bytes, device)


def _loaded(expr: Expr, load: Callable[[Expr, tuple[int, ...]], Expr], spare_bytes: int) -> Expr:
    """Load the source of a gather first if it fits, and would otherwise be read over and over."""
    for node in gather_nodes(expr)[-1:]:
        child = take_of(node).children[0]
        if child.nbytes <= spare_bytes and not _in_memory(child):
            whole = [
                estimate(x, Box.whole(x.shape), Limits()).cost for x in (node, child) if x.size
            ]
            if node.size and whole[0] > _LOAD_GAIN * whole[1]:
                return replace(expr, child, load(child, ()))
    return expr


def _fill(
    exprs: Sequence[Expr], scheduler: Any, allowed: int, held_bytes: int, device: Device
) -> list[Any]:
    with runner_for(scheduler) as runner:
        budget = runner.budget(None if runner.remote else allowed)
        if not runner.remote:
            budget = dataclasses.replace(budget, held_bytes=held_bytes)
        home = choose_device(None, exprs)
        if (home if runner.remote else device) == "cuda":
            budget = for_gpu_codecs(gpu_budget(budget, None, runner.client), exprs)
        memories = memories_in_place(exprs, budget.device)
        need = Need.of_all([memory.need() for memory in set(memories)])
        slots, task_bytes = budget.share(
            need, "to hold a source chunk" if runner.remote else _CAUSE
        )
        workers, sent_bytes = slots * budget.processes, None
        if runner.remote:
            _, spare_bytes = Budget(allowed, 1, held_bytes=held_bytes).share(Need(1, 1), _CAUSE)
            sent_bytes = min(task_bytes, max(_COPIES * 2**20, spare_bytes // workers)) // _COPIES
            runner.max_tasks = 2 * workers  # more would pile up on the workers, and be spilled
        outs = [empty_on(device, expr.shape, expr.dtype) for expr in exprs]
        if not (nbytes := sum([expr.nbytes for expr in exprs])):
            return outs

        spare = Spare((budget.device_memory or 0) // slots, slots)
        buffered = runner.remote or "cuda" in (device, budget.device)
        slabs = _Slabs(nbytes, workers, sent_bytes, spare, buffered)
        cost, passes = request_cost(nbytes), []

        @functools.cache
        def fitted(memory: TaskMemory) -> tuple[Limits, int]:
            limits = memory.limits(task_bytes, cost, memory.unit)
            return limits, memory.bytes_for(memory.unit, limits)

        for expr, memory, out in zip(exprs, memories, outs, strict=True):
            if expr.nbytes:
                limits, reading_bytes = fitted(memory)
                pass_ = Pass("", walk(expr), MemorySink(out), slabs.of(expr, limits), limits=limits)
                pass_.buffer_bytes = pass_.slab_bytes if runner.remote else 0
                pass_.task_bytes = reading_bytes + pass_.buffer_bytes
                passes.append(pass_)
        passes.sort(key=lambda pass_: -pass_.slab_bytes)  # so that the workers end together

        def place(number: int, slab: int, values: Any) -> None:
            if values is not None:
                view = passes[number].sink.view(passes[number].box(slab))
                evaluator = evaluator_for(device, Limits())
                evaluator.fill(build.from_array(values), Box.whole(view.shape), view)

        if not runner.remote and "cuda" in (device, home):
            wait_for_stream()  # the tasks work on streams of their own
        runner.probe(list(dict.fromkeys([s for expr in exprs for s in sources(expr)])), {})
        each, most_bytes = _SHARING[budget.device]
        shared_bytes = 0 if runner.remote else min(nbytes // each // workers, most_bytes)
        sweeps = list(_sweeps(passes, shared_bytes))
        run_sweeps(runner, TaskContext(passes, None, budget, slots), sweeps, place)
        return outs


class _Together(Sweep):
    """Whole arrays that one task fills, within the limits of the first."""

    def tasks(self, passes: Sequence[Pass]) -> Iterator[list[tuple[int, int]]]:
        yield [(number, 0) for number in self.numbers]


def _sweeps(passes: Sequence[Pass], task_bytes: int) -> Iterator[Sweep]:
    """Yield a sweep for each pass, but let small arrays share tasks of up to `task_bytes`."""
    # Dask hands a task the chunks of only one array.
    alone = any(source.kind == "dask" for pass_ in passes for source in sources(pass_.expr))
    room = 0 if alone else task_bytes
    batch: list[int] = []
    batch_bytes = 0
    for number, pass_ in enumerate(passes):
        if pass_.slab != pass_.expr.shape:
            yield Sweep((number,), pass_)
            continue
        if batch and (batch_bytes + pass_.slab_bytes > room or not _fits(pass_, passes[batch[0]])):
            yield _Together(tuple(batch), passes[batch[0]])
            batch, batch_bytes = [], 0
        batch.append(number)
        batch_bytes += pass_.slab_bytes
    if batch:
        yield _Together(tuple(batch), passes[batch[0]])


def _fits(pass_: Pass, first: Pass) -> bool:
    """Tell whether a pass can run within the limits of another, and in no more memory."""
    same_blocks = pass_.limits.block_bytes == first.limits.block_bytes
    return same_blocks and pass_.task_bytes <= first.task_bytes


@dataclasses.dataclass
class _Slabs:
    """Chooses the slabs of a job's arrays, with no search for the small or the repeated."""

    job_bytes: int
    workers: int
    sent_bytes: int | None  # the most for a slab, if it is sent to the client
    spare: Spare  # on the GPU, if the job runs there
    buffered: bool  # as for `SlabSearch`

    def __post_init__(self) -> None:
        self._found: dict[Hashable, Shape] = {}

    def of(self, expr: Expr, limits: Limits) -> Shape:
        items, itemsize = expr.size, expr.dtype.itemsize
        if self.sent_bytes is not None:
            items = max(1, min(self.sent_bytes, _SLAB_BYTES) // itemsize)
        elif fed := [math.prod(s.chunks) for s in sources(expr) if s.kind == "dask"]:
            items = max([_SLAB_BYTES // itemsize, *fed])
        if expr.size <= items and expr.nbytes * _TASKS_EACH * self.workers <= self.job_bytes:
            return expr.shape
        lone = expr.nbytes == self.job_bytes
        key = lone or (fingerprint(expr), *[(type(s), s.chunks) for s in sources(expr)], items)
        if key not in self._found:
            workers = ceil_div(self.workers * expr.nbytes, self.job_bytes)
            most = max(self.job_bytes // (_TASKS_EACH * self.workers), _SLAB_BYTES) // itemsize
            unit, items = (1,) * expr.ndim, items if lone or workers > 1 else min(items, most)
            extra_cost = self._extra_cost(expr, limits)
            # Starting from whole shards saves most of the search, during which the GPU idles.
            if extra_cost and expr.metadata.shards:
                shard = tuple(map(min, expr.metadata.shards, expr.shape))
                unit = shard if math.prod(shard) <= min(items, expr.size // workers) else unit
            search = SlabSearch(expr, unit, items, limits, workers, extra_cost or (lambda box: 0))
            search.buffered = self.buffered
            self._found[key] = search.best().slab
        return self._found[key]

    def _extra_cost(self, expr: Expr, limits: Limits) -> Callable[[Box], float] | None:
        """Price what the estimate leaves out of a slab, if the GPU decodes its chunks."""
        stored = [source for source in sources(expr) if self.spare.nbytes and source.compressed]
        found = (
            for_decoding(s, Box.whole(s.shape), self.spare, limits.block_bytes) for s in stored
        )
        if all(isinstance(codecs, str) for codecs in found):
            return None
        shards = Grid(expr.shape, expr.metadata.shards or expr.shape)
        return lambda box: _BATCH_COST + _SHARD_COST * math.prod(map(len, shards.spans(box)))

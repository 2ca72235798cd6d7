"""Run the sweeps of a plan as dask graphs. `store` and `compute` both come here."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from draster._expr.materialize import device_of
from draster._expr.tree import sources, walk
from draster._kernels import wait_for_stream
from draster._regions.box import ceil_div
from draster.scheduling.planning.passes import Pass, Sweep
from draster.scheduling.planning.small import BATCH_BYTES, SmallPass, group_of
from draster.scheduling.running.runners import Graph, Runner
from draster.scheduling.running.task import Slabs, TaskContext, run_slabs

_BATCH_ARRAYS = 256


def run_sweeps(
    runner: Runner,
    context: TaskContext,
    sweeps: Sequence[Sweep],
    on_slab: Callable[[int, int, Any], None],
    skipped: Mapping[int, Collection[int]] | None = None,
) -> None:
    """Run each slab that is not `skipped`, and call `on_slab(pass, slab, result)` for it."""
    passes, token = context.passes, uuid.uuid4().hex  # no scheduler may reuse an earlier result
    make_graph, max_tasks = _graph_maker(runner, context)

    def tasks_of(phase: Sequence[Sweep]) -> Iterator[tuple[Any, Slabs]]:
        small = []
        for sweep in phase:
            if isinstance(sweep.reading, SmallPass):
                if not (skipped or {}).get(sweep.numbers[0]):
                    small.append(sweep.numbers[0])
                continue
            name = f"draster-{'stage' if passes[sweep.numbers[0]].intermediate else 'store'}"
            for slabs in sweep.tasks(passes):
                if left := [
                    (n, slab) for n, slab in slabs if slab not in (skipped or {}).get(n, ())
                ]:
                    yield (f"{name}-{token}", *left[0]), left
        for shared in _batches(small, context, runner.remote):
            yield (f"draster-store-{token}", *shared[0]), shared

    def finished(key: Any, results: Sequence[Any]) -> None:
        for (number, slab), result in zip(batch[key], results, strict=True):
            on_slab(number, slab, result)

    for phase in _phases(sweeps, passes):
        tasks = tasks_of(phase)
        while batch := dict(itertools.islice(tasks, max_tasks)):
            graph = make_graph(batch)
            runner.run(graph, list(batch), finished, slots=context.slots, stop=context.stop)
        ended = {number for sweep in phase for number in sweep.numbers}
        for number, pass_ in enumerate(passes):
            if pass_.intermediate and number + pass_.reader in ended:
                pass_.intermediate.remove()


def _batches(numbers: Sequence[int], context: TaskContext, remote: bool) -> Iterator[Slabs]:
    """Yield the slabs of small arrays in groups, enough of them to keep every worker busy."""
    workers = context.slots * context.budget.processes
    most = min(_BATCH_ARRAYS, ceil_div(len(numbers), 2 * workers))
    batch: list[tuple[int, int]] = []
    batch_bytes = 0
    groups: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    sizes: dict[int, int] = collections.defaultdict(int)
    for number in numbers:
        key = group_of(pass_ := context.passes[number], ~number)
        groups[key].append((number, 0))
        sizes[key] += pass_.slab_bytes
    for group, nbytes in zip(groups.values(), sizes.values(), strict=True):
        if remote and any(s.kind != "stored" for s in sources(context.passes[group[0][0]].expr)):
            yield group[:1]  # dask hands its values to the task
            continue
        if len(batch) >= most or batch_bytes + nbytes > BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch += group
        batch_bytes += nbytes
    if batch:
        yield batch


def _phases(sweeps: Sequence[Sweep], passes: Sequence[Pass]) -> Iterator[Sequence[Sweep]]:
    """Yield the sweeps that can run together. Arrays that spill take turns, to share the disk."""
    names = {pass_.name for pass_ in passes if pass_.intermediate or pass_.borrows}
    spilling = {number for number, pass_ in enumerate(passes) if pass_.name in names}
    alone = [not spilling.isdisjoint(sweep.numbers) for sweep in sweeps]
    yield [sweep for sweep, spills in zip(sweeps, alone, strict=True) if not spills]
    yield from ([sweep] for sweep in itertools.compress(sweeps, alone))


def _graph_maker(
    runner: Runner, context: TaskContext
) -> tuple[Callable[[Mapping[Any, Slabs]], Graph], int | None]:
    """Return a function from tasks to their graph, and the most tasks to give it at once."""
    passes = context.passes
    # Single values, such as what an array is padded with, travel in the plan.
    kinds = {s.kind for p in passes for s in sources(p.expr) if s.shape or s.kind == "dask"}
    if not kinds & ({"dask", "memory"} if runner.remote else {"dask"}):
        task = runner.share(context)
        return lambda tasks: {k: task(k, run_slabs, v) for k, v in tasks.items()}, runner.max_tasks

    from draster.scheduling.graphs import grids
    from draster.scheduling.graphs.arrays import with_downsampled_blocks
    from draster.scheduling.graphs.dependencies import DaskInputs, with_dask_sources
    from draster.scheduling.graphs.shuffle import Shuffle

    # Each slab depends on the blocks that it needs, so dask computes and drops them in step.
    exprs = with_downsampled_blocks([pass_.expr for pass_ in passes], memory=runner.remote)
    exprs = with_dask_sources(exprs, memory=runner.remote)
    exprs = [
        Shuffle(device_of(x)).prepared(x, grids.regular(x.shape, pass_.slab)) if x.size else x
        for x, pass_ in zip(exprs, passes, strict=True)
    ]
    inputs = DaskInputs(exprs)
    stripped = [
        dataclasses.replace(pass_, nodes=walk(inputs.stripped(x)))
        for pass_, x in zip(passes, exprs, strict=True)
    ]
    shared = dataclasses.replace(context, passes=stripped, placeholders=inputs.placeholders)
    shared.stop = context.stop
    task = runner.share(shared)

    def with_blocks(key: Any, slabs: Slabs) -> Any:
        number, slab = slabs[0]  # the others are of stored arrays, or are made from this one
        arguments = inputs.arguments(exprs[number], passes[number].box(slab))
        return task(key, _run_with_blocks, slabs, *arguments)

    # All in one graph: in two, the tasks upstream of both would run twice.
    return lambda tasks: inputs.graph({k: with_blocks(k, v) for k, v in tasks.items()}), None


def _run_with_blocks(context: TaskContext, slabs: Slabs, wanted: Any, blocks: Any) -> list[Any]:
    from draster.scheduling.graphs.task_blocks import using_blocks

    if any(context.placeholders[source].device == "cuda" for source, _ in wanted):
        wait_for_stream()  # a workspace has a stream of its own
    with using_blocks(context.placeholders, wanted, blocks):
        return run_slabs(context, slabs)

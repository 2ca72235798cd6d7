"""The graphs of a job's slabs, where some of its sources reach the tasks as dask blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from draster._expr.materialize import device_of
from draster._expr.tree import walk
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.dependencies import Feed, as_blocks
from draster.scheduling.graphs.exchange import Exchange
from draster.scheduling.graphs.task_blocks import Wanted, holding
from draster.scheduling.running.gpu import wait_for_stream
from draster.scheduling.running.runners import Graph, Runner
from draster.scheduling.running.task import Outcome, Program, SlabGraphs, run_slab


class FedSlabGraphs(SlabGraphs):
    """Each slab depends on the blocks that it needs, so dask computes and drops them in step."""

    def __init__(self, program: Program, runner: Runner) -> None:
        passes = program.passes
        exprs = as_blocks([sweep.expr for sweep in passes], memory=runner.remote)
        self._exprs = [
            Exchange(device_of(expr)).prepared(expr, grids.regular(expr.shape, sweep.slab))
            if expr.size
            else expr
            for expr, sweep in zip(exprs, passes, strict=True)
        ]
        self._feed = feed = Feed(self._exprs)
        stripped = [
            dataclasses.replace(sweep, nodes=walk(feed.stripped(expr)))
            for sweep, expr in zip(passes, self._exprs, strict=True)
        ]
        program = dataclasses.replace(program, passes=stripped, stand_ins=feed.stand_ins)
        super().__init__(program, runner)
        self.max_tasks = None  # in two graphs, the tasks upstream of both would run twice

    def graph(self, keys: Sequence[tuple[str, int, int]]) -> Graph:
        tasks = {}
        for key in keys:
            _, number, slab = key
            inputs = self._feed.arguments(
                self._exprs[number], self.program.passes[number].box(slab)
            )
            tasks[key] = self._task(key, run_fed_slab, number, slab, *inputs)
        return self._feed.graph(tasks)


def run_fed_slab(program: Program, number: int, slab: int, wanted: Wanted, blocks: Any) -> Outcome:
    if any(program.stand_ins[source].device == "cuda" for source, _ in wanted):
        wait_for_stream()  # a workspace has a stream of its own
    with holding(program.stand_ins, wanted, blocks):
        return run_slab(program, number, slab)

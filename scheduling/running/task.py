"""What a worker does: fill one slab, write it, and record that it is done."""

from __future__ import annotations

import contextlib
import hashlib
import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from draster._expr.evaluate import Buffer, Evaluator
from draster._expr.materialize import evaluator_for
from draster._expr.nodes import Expr
from draster._io.buffers import as_bytes
from draster._kernels import reference_kernels
from draster._regions.box import Box
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.passes import Pass
from draster.scheduling.running.journal import Markers
from draster.scheduling.running.runners import Graph, Runner

if TYPE_CHECKING:
    from draster._expr.evaluate_cuda import GpuStream
    from draster.scheduling.graphs.task_blocks import StandIn


class Outcome(NamedTuple):
    nbytes: int
    written: bool  # False if the slab was done already


class Workspace:
    """The buffers of one running task, kept for the next."""

    def __init__(self, budget: Budget, stop: threading.Event) -> None:
        self._budget, self._stop = budget, stop
        self._slab = Buffer()
        self._current: tuple[Pass, Evaluator] | None = None

    def write(self, sweep: Pass, box: Box) -> int | None:
        data = self._buffer(sweep, box)
        self._evaluator(sweep).fill(sweep.expr, box, data)
        return sweep.sink.write(box, data)

    def matches(self, sweep: Pass, box: Box) -> bool:
        """Whether what was written equals the sources, as their own libraries read them."""
        assert sweep.written is not None
        data = self._buffer(sweep, box)
        self._current = None

        def digest(expr: Expr) -> bytes:  # so that one slab buffer serves for both
            with reference_kernels():
                Evaluator(sweep.limits).fill(expr, box, data)
            return hashlib.sha256(as_bytes(data).data).digest()

        return digest(sweep.reference) == digest(sweep.written)

    def _buffer(self, sweep: Pass, box: Box) -> np.ndarray:
        self._slab.trim(sweep.slab_bytes)
        return self._slab.array(box.shape, sweep.expr.dtype)

    def _evaluator(self, sweep: Pass) -> Evaluator:
        if self._current is None or self._current[0] is not sweep:
            self._current = sweep, evaluator_for(self._budget.device, sweep.limits)
            self._current[1].stop = self._stop
        return self._current[1]


class GpuWorkspace(Workspace):
    """The same, where slabs are put together on the GPU and come back in pinned memory."""

    _lane: tuple[Pass, GpuStream] | None = None

    def write(self, sweep: Pass, box: Box) -> int | None:
        return sweep.sink.write(box, self._lane_for(sweep).download(sweep.expr, box))

    def _buffer(self, sweep: Pass, box: Box) -> np.ndarray:
        return self._lane_for(sweep).scratch(box, sweep.expr.dtype)

    def _lane_for(self, sweep: Pass) -> GpuStream:
        from draster._expr.evaluate_cuda import GpuStream

        if self._lane is None or self._lane[0] is not sweep:
            self._lane = None  # first, so that the two never count together
            self._lane = (
                sweep,
                GpuStream(self._budget.gpu, sweep.limits, self._stop, sweep.slab_bytes),
            )
        return self._lane[1]


@dataclass
class Program:
    """All that the tasks of a job share. Each worker receives it once."""

    passes: list[Pass]
    markers: Markers
    budget: Budget
    slots: int
    stand_ins: Sequence[StandIn] = ()  # for the sources whose blocks tasks are given

    def __post_init__(self) -> None:
        self.stop = threading.Event()
        # A task waits for a workspace, so the budget holds however many threads a worker has.
        self._idle: queue.LifoQueue[Workspace] = queue.LifoQueue()
        kind = GpuWorkspace if self.budget.device == "cuda" else Workspace
        for _ in range(self.slots):
            self._idle.put(kind(self.budget, self.stop))

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.passes, self.markers, self.budget, self.slots, self.stand_ins)

    def release(self) -> None:
        """Free the buffers. No task may be running, or run after this."""
        self._idle = queue.LifoQueue()

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Workspace]:
        workspace = self._idle.get()
        try:
            yield workspace
        finally:
            self._idle.put(workspace)


class SlabGraphs:
    """Makes the graphs of a job. A key is a name, the number of a pass and that of a slab."""

    def __init__(self, program: Program, runner: Runner) -> None:
        self.program, self._task = program, runner.share(program)
        self.max_tasks: int | None = runner.max_tasks

    def graph(self, keys: Sequence[tuple[str, int, int]]) -> Graph:
        return {key: self._task(key, run_slab, *key[1:]) for key in keys}


def run_slab(program: Program, number: int, slab: int) -> Outcome:
    """Slab `slab` of pass `number`. Safe to run again, even while the first run is under way."""
    sweep, markers = program.passes[number], program.markers
    box = sweep.box(slab)
    needed = not markers.has(number, slab)
    with program.workspace() as workspace:
        stored_bytes = workspace.write(sweep, box) if needed else None
        if sweep.written is not None and not workspace.matches(sweep, box):
            markers.forget(number, [slab])
            where = ", ".join(f"{a}:{b}" for a, b in zip(*box, strict=True))
            raise OSError(
                f"verification failed: [{where}] of {sweep.name or 'the result'} differs from its "
                "sources. Nothing was published; running the job again rewrites that part"
            )
    if needed:
        markers.add(number, slab, stored_bytes)
    return Outcome(box.size * sweep.expr.dtype.itemsize, needed)

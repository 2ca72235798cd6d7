"""What a worker does: fill slabs from one read, write them, and record that they are done."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._expr.encoded import chunks_of
from draster._expr.evaluate import Buffer, Evaluator
from draster._expr.nodes import Expr
from draster._io.buffers import as_bytes
from draster._kernels import reference_kernels
from draster._regions.box import Box
from draster._storage.raw import copy_whole
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.passes import Pass
from draster.scheduling.planning.small import BATCH_BYTES, SmallPass, raw_copy
from draster.scheduling.running.checkpoints import Checkpoints
from draster.scheduling.running.gpu import GpuRoom
from draster.scheduling.running.journal import Markers

if TYPE_CHECKING:
    from draster._expr.evaluate_cuda import GpuStream

Slabs = Sequence[tuple[int, int]]  # the number of a pass, and that of one of its slabs


class Workspace:
    """The buffers of one running task, kept for the next."""

    def __init__(self, budget: Budget, stop: threading.Event, room: GpuRoom) -> None:
        self._budget, self._stop, self._room = budget, stop, room
        self._buffer = Buffer()
        self._evaluating: tuple[Pass, Evaluator | GpuStream] | None = None

    def write(self, parts: Sequence[tuple[Pass, Box]]) -> list[Any]:
        """Fill a box of each pass and write it to that pass's sink. Return what the sinks do."""
        first, box = parts[0]
        evaluator = self._evaluator(first)
        views = [(pass_.expr, box, pass_.sink.view(box)) for pass_, box in parts]
        if views[0][2] is not None:
            evaluator.fill_each(views)
            return [None] * len(views)
        if len(parts) == 1 and isinstance(evaluator, Evaluator) and first.copies_chunks:
            return [self._copy_chunks(first, box, evaluator)]
        if not isinstance(evaluator, Evaluator):
            return evaluator.write([(pass_.expr, box, pass_.sink) for pass_, box in parts])
        boxes = [(pass_.expr, box) for pass_, box in parts]
        edges = [0, *itertools.accumulate(box.size for _, box in parts)]
        evaluator.fill_all(boxes, filled := self._host_array(first, edges[-1]))
        return [
            pass_.sink.write(box, filled[start:stop].reshape(box.shape))
            for (pass_, box), start, stop in zip(parts, edges, edges[1:], strict=False)
        ]

    def write_small(self, parts: Sequence[tuple[Pass, Box]]) -> list[Any]:
        """Do as `write` for whole arrays that have nothing in common."""
        copies = [raw_copy(pass_) for pass_, _ in parts]
        if any(copies):
            self._evaluating = None  # so that its block buffer does not count too
            self._buffer.trim(BATCH_BYTES)
            buffer = self._buffer.array((BATCH_BYTES,), np.dtype(np.uint8))
            copy_whole([ends for ends in copies if ends], buffer)
        return [None if ends else self.write([p])[0] for p, ends in zip(parts, copies, strict=True)]

    def _copy_chunks(self, pass_: Pass, box: Box, evaluator: Evaluator) -> int:
        encoding = pass_.sink.encoding
        assert encoding is not None

        def evaluate(box: Box) -> np.ndarray:
            values = self._host_array(pass_, box.size).reshape(box.shape)
            evaluator.fill(pass_.expr, box, values)
            return values

        self._buffer.trim(0)  # the plan counts one chunk, not an earlier pass's slab
        return pass_.sink.write_chunks(box, lambda b: chunks_of(pass_.expr, b, encoding, evaluate))

    def matches(self, pass_: Pass, box: Box) -> bool:
        """Whether what was written equals the sources, as their own libraries read them."""
        assert pass_.written is not None
        data = self._host_array(pass_, box.size).reshape(box.shape)
        if self._budget.device == "cpu":
            self._evaluating = None  # so that its block buffer does not count twice

        def digest(expr: Expr) -> bytes:  # so that one slab buffer serves for both
            with reference_kernels():
                Evaluator(pass_.limits).fill(expr, box, data)
            return hashlib.sha256(as_bytes(data).data).digest()

        return digest(pass_.reference) == digest(pass_.written)

    def _host_array(self, pass_: Pass, items: int) -> np.ndarray:
        if not isinstance(evaluator := self._evaluator(pass_), Evaluator):
            return evaluator.on_host(items, pass_.expr.dtype)
        self._buffer.trim(pass_.buffer_bytes)
        return self._buffer.array((items,), pass_.expr.dtype)

    def _evaluator(self, pass_: Pass) -> Evaluator | GpuStream:
        if self._evaluating is None or self._evaluating[0] is not pass_:
            if self._budget.device == "cuda":  # pinning is slow, so one stream serves every pass
                last: Any = self._evaluating and self._evaluating[1]
                made: Evaluator | GpuStream = self._room.stream_for(pass_, last, self._stop)
            else:
                self._evaluating = None  # first, so that the two never count together
                made = Evaluator(pass_.limits)
                made.stop = self._stop
            self._evaluating = pass_, made
        return self._evaluating[1]


@dataclass
class TaskContext:
    """All that the tasks of a job share. Each worker receives it once."""

    passes: list[Pass]
    markers: Markers | None  # None if the job cannot be resumed
    budget: Budget
    slots: int
    placeholders: Sequence[Any] = ()  # for the sources whose blocks dask hands to the tasks
    checkpoints: Checkpoints | None = None  # not pickled: another process flushes for itself

    def __post_init__(self) -> None:
        self.stop = threading.Event()
        self._room = GpuRoom(self.passes, self.budget, self.slots)
        # A task waits for a workspace, so the budget holds however many threads a worker has.
        self._idle: queue.LifoQueue[Workspace | None] = queue.LifoQueue()
        for _ in range(self.slots):
            self._idle.put(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskContext, (self.passes, self.markers, self.budget, self.slots, self.placeholders)

    def release(self) -> None:
        """Free the buffers. No task may be running, or run after this."""
        self._idle = queue.LifoQueue()

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Workspace]:
        workspace = self._idle.get() or Workspace(self.budget, self.stop, self._room)
        try:
            yield workspace
        finally:
            self._idle.put(workspace)


def run_slabs(context: TaskContext, slabs: Slabs) -> list[Any]:
    """Write slabs, and return for each what its sink did, or False if it was done already.

    Safe to run again, even while the first run is under way.
    """
    if context.checkpoints is None:
        return _run_slabs(context, slabs)
    with context.checkpoints.task([s for s in slabs if not context.passes[s[0]].intermediate]):
        return _run_slabs(context, slabs)


def _run_slabs(context: TaskContext, slabs: Slabs) -> list[Any]:
    markers = context.markers
    parts = {(n, slab): (context.passes[n], context.passes[n].box(slab)) for n, slab in slabs}
    small = isinstance(context.passes[slabs[0][0]], SmallPass)
    has = markers and (markers.shares if small else markers.has)
    needed = [slab for slab in parts if not (has and has(*slab))]
    with context.workspace() as workspace:
        write = workspace.write_small if small else workspace.write
        written = write([parts[slab] for slab in needed]) if needed else []
        for (number, slab), (pass_, box) in parts.items():
            if markers and pass_.written is not None and not workspace.matches(pass_, box):
                markers.forget([(number, slab)])
                where = ", ".join(f"{a}:{b}" for a, b in zip(*box, strict=True))
                raise OSError(
                    f"verification failed: [{where}] of {pass_.name or 'the result'} differs from "
                    "its sources. Nothing was published; running the job again rewrites that part"
                )
    results = dict(zip(needed, written, strict=True))
    if markers and small and results:
        markers.add_shared(results)
    elif markers:
        for (number, slab), stored_bytes in results.items():
            markers.add(number, slab, stored_bytes)
    return [results.get(slab, False) for slab in parts]

"""What a worker does: fill slabs from one read, write them, and record that they are done."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import queue
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._expr.encoded import chunks_of
from draster._expr.evaluate import Buffer, Evaluator
from draster._io.buffers import as_bytes
from draster._kernels import reference_kernels
from draster._regions.box import Box
from draster._storage.buckets import Buckets
from draster._storage.raw import copy_whole
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.passes import Pass
from draster.scheduling.planning.small import BATCH_BYTES, SmallPass, group_of
from draster.scheduling.running.checkpoints import Checkpoints
from draster.scheduling.running.gpu import GpuRoom
from draster.scheduling.running.journal import Markers
from draster.scheduling.running.levels import LevelWriter, lower_levels

if TYPE_CHECKING:
    from draster._expr.evaluate_cuda import GpuStream

Slabs = Sequence[tuple[int, int]]  # the number of a pass, and that of one of its slabs


class Workspace:
    """The buffers of one running task, kept for the next."""

    def __init__(self, budget: Budget, stop: threading.Event, room: GpuRoom) -> None:
        self._budget, self._stop, self._room = budget, stop, room
        self._buffer = Buffer()
        self._levels = Buffer()  # for the lower resolutions of a slab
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

    def write_levels(self, parts: Sequence[tuple[Pass, Box]], needed: Collection[int]) -> list[Any]:
        """Fill the first box, downsample it into the others, and write those that are `needed`."""
        first, box = parts[0]
        writer = LevelWriter(parts, needed, self._levels)
        if not isinstance(evaluator := self._evaluator(first), Evaluator):
            evaluator.write([(first.expr, box, writer)])
        else:
            evaluator.fill(first.expr, box, data := self._slab(first, box))
            writer.write(box, data)
        return writer.results

    def write_small(self, parts: Sequence[tuple[Pass, Box]]) -> list[Any]:
        """Do as `write` for whole arrays. Only those of one group have anything in common."""
        copies = [pass_.raw_copy for pass_, _ in parts]
        if any(copies):
            self._levels.trim(0)
            self._evaluating = None  # so that its block buffer does not count too
            self._buffer.trim(BATCH_BYTES)
            buffer = self._buffer.array((BATCH_BYTES,), np.dtype(np.uint8))
            copy_whole([ends for ends in copies if ends], buffer)
        if all(copies):
            return [None] * len(parts)
        results: list[Any] = []
        for _, group in itertools.groupby(range(len(parts)), lambda n: group_of(parts[n][0], ~n)):
            numbers = list(group)
            results += [None] if copies[numbers[0]] else self.write([parts[n] for n in numbers])
        return results

    def _copy_chunks(self, pass_: Pass, box: Box, evaluator: Evaluator) -> int:
        encoding = pass_.sink.encoding
        assert encoding is not None

        def evaluate(box: Box) -> np.ndarray:
            values = self._slab(pass_, box)
            evaluator.fill(pass_.expr, box, values)
            return values

        self._buffer.trim(0)  # the plan counts one chunk, not an earlier pass's slab
        return pass_.sink.write_chunks(box, lambda b: chunks_of(pass_.expr, b, encoding, evaluate))

    def first_wrong(self, parts: Sequence[tuple[Pass, Box]]) -> int | None:
        """Return which of a slab and its lower levels differs from the sources, if any does.

        The sources are read by their own libraries.
        """
        first, box = parts[0]
        data = self._slab(first, box)
        if self._budget.device == "cpu":
            self._evaluating = None  # so that its block buffer does not count twice
        with reference_kernels():
            Evaluator(first.limits).fill(first.reference, box, data)
            if isinstance(first.intermediate, Buckets):
                return None if first.intermediate.holds(box, data) else 0
            for index, values in lower_levels(parts, data, self._levels):
                pass_, box = parts[index]
                assert pass_.written is not None
                expected = _digest(values)  # so that one buffer serves for both
                Evaluator(first.limits).fill(pass_.written, box, values)
                if _digest(values) != expected:
                    return index
        return None

    def _slab(self, pass_: Pass, box: Box) -> np.ndarray:
        return self._host_array(pass_, box.size).reshape(box.shape)

    def _host_array(self, pass_: Pass, items: int) -> np.ndarray:
        if not isinstance(evaluator := self._evaluator(pass_), Evaluator):
            return evaluator.on_host(items, pass_.expr.dtype)
        self._buffer.trim(pass_.buffer_bytes)
        return self._buffer.array((items,), pass_.expr.dtype)

    def _evaluator(self, pass_: Pass) -> Evaluator | GpuStream:
        if self._evaluating is None or self._evaluating[0] is not pass_:
            self._levels.trim(0)
            if self._budget.device == "cuda":  # pinning is slow, so one stream serves every pass
                last: Any = self._evaluating and self._evaluating[1]
                made: Evaluator | GpuStream = self._room.stream_for(pass_, last, self._stop)
            else:
                self._evaluating = None  # first, so that the two never count together
                made = Evaluator(pass_.limits)
                made.stop = self._stop
            self._evaluating = pass_, made
        return self._evaluating[1]


def _digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(as_bytes(values).data).digest()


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
    levels = len(slabs) > 1 and bool(context.passes[slabs[-1][0]].reductions)
    with context.workspace() as workspace:
        if not needed:
            written = []
        elif levels:
            written = workspace.write_levels(list(parts.values()), list(map(slabs.index, needed)))
        else:
            write = workspace.write_small if small else workspace.write
            written = write([parts[slab] for slab in needed])
        if markers and context.passes[slabs[0][0]].written is not None:
            for group in [slabs] if levels else [[slab] for slab in slabs]:
                if (wrong := workspace.first_wrong([parts[slab] for slab in group])) is not None:
                    markers.forget([group[wrong]])
                    raise _verification_error(*parts[group[wrong]])
    results = dict(zip(needed, written, strict=True))
    if markers and small and results:
        markers.add_shared(results)
    elif markers:
        # The first slab last: once it is done, a rerun may no longer have what it was read from.
        for (number, slab), stored_bytes in reversed(results.items()):
            markers.add(number, slab, stored_bytes)
    return [results.get(slab, False) for slab in parts]


def _verification_error(pass_: Pass, box: Box) -> OSError:
    where = ", ".join(f"{a}:{b}" for a, b in zip(*box, strict=True))
    return OSError(
        f"verification failed: [{where}] of {pass_.name or 'the result'} differs from "
        "its sources. Nothing was published; running the job again rewrites that part"
    )

"""What runs on the workers of a cluster: their checks, and the life of a plan there."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import psutil
from distributed import Worker, get_worker

from draster._errors import MemoryBudgetError
from draster._io.folder import Folder
from draster._sizes import format_size
from draster._storage.source import Source
from draster.scheduling.planning.budget import default_memory
from draster.scheduling.running.task import TaskContext

_SPILL_SHARE = 0.6  # of its limit, at which a worker starts to spill unless it is told otherwise
_PAUSE_SHARE = 0.8
_LEAST_SHARE = 0.1  # others' data can be spilled to make this much room


class Capacity(NamedTuple):
    threads: int
    room_bytes: int | None  # None if the worker has no limit
    host: str
    host_bytes: int  # what a job may take on the host, for all the workers there


def capacity(dask_worker: Worker) -> Capacity:
    threads = dask_worker.state.nthreads
    return Capacity(threads, _room_bytes(dask_worker), dask_worker.ip, default_memory())


def _room_bytes(worker: Worker, *, spilling: bool = False) -> int | None:
    """What the worker can take on before it spills, or else before it pauses."""
    memory = worker.memory_manager
    if not memory.memory_limit:
        return None
    shares = [_PAUSE_SHARE, memory.memory_pause_fraction]
    if not spilling:
        shares += [_SPILL_SHARE, memory.memory_target_fraction, memory.memory_spill_fraction]
    room = min(filter(None, shares)) * memory.memory_limit - psutil.Process().memory_info().rss
    return int(max(room, _LEAST_SHARE * memory.memory_limit))


def describe(worker: Worker) -> str:
    named = worker.name != worker.address
    return f"worker {worker.name} ({worker.address})" if named else f"worker {worker.address}"


@dataclasses.dataclass
class Places:
    """What every worker must see. Each folder holds a file named `token` while the job runs."""

    token: str
    sources: Sequence[Source]
    folders: dict[str, Folder]  # by what they are for

    def check_sources(self, worker: Worker) -> None:
        for source in self.sources:
            try:
                source.probe()
            except (OSError, ValueError) as error:
                raise OSError(
                    f"{describe(worker)} cannot read the source {source.label}: {error}. "
                    "Every worker needs it under the same path or URL"
                ) from None

    def check_folders(self, worker: Worker) -> None:
        for purpose, folder in self.folders.items():
            try:
                if folder.child("probe").stat(self.token) is not None:
                    folder.check_writable()
                    continue
                cause = "it does not see the files that the client writes there"
            except (OSError, ValueError) as error:
                cause = str(error)
            raise OSError(
                f"{describe(worker)} cannot use {purpose} at {folder.location}: {cause}. "
                "Every worker needs it under the same path or URL"
            )


async def check(payload: bytes, dask_worker: Worker) -> str | None:
    """What is wrong, if anything. Returned, to tell it from a worker that cannot be reached."""

    def problem() -> str | None:
        try:
            places = pickle.loads(payload)
            places.check_sources(dask_worker)
            places.check_folders(dask_worker)
        except OSError as error:
            return str(error)
        return None

    return await asyncio.to_thread(problem)


class _Run:
    """A job's state in one process."""

    def __init__(self) -> None:
        self.opened: tuple[Places, TaskContext] | None = None
        self.opening = threading.Lock()
        self.changed = threading.Condition()
        self.tasks = 0
        self.stop = threading.Event()


# Only pickled plans keep a run alive, so its buffers go when the scheduler drops the job, even if
# the client is killed.
_runs: weakref.WeakValueDictionary[str, _Run] = weakref.WeakValueDictionary()
_ended: collections.deque[str] = collections.deque(maxlen=1024)  # for tasks that are on their way
_lock = threading.Lock()


class PickledPlan:
    """A pickled plan. The scheduler can make it again, and all copies in a process share a run."""

    def __init__(self, token: str, payload: bytes) -> None:
        self.token, self.payload = token, payload
        with _lock:
            self.run = _runs.setdefault(token, _Run())

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledPlan, (self.token, self.payload)

    def __sizeof__(self) -> int:
        return len(self.payload)

    def opened(self, worker: Worker) -> tuple[Places, TaskContext]:
        """A worker that joined after the client's checks goes through them here."""
        with self.run.opening:
            if self.run.opened is None:
                places, context = pickle.loads(self.payload)
                places.check_sources(worker)
                context = dataclasses.replace(context, slots=_slots(context, worker))
                self.run.stop = context.stop
                self.run.opened = places, context
            return self.run.opened


def _slots(context: TaskContext, worker: Worker) -> int:
    """Fewer than planned on a worker that is smaller than those the plan was made for."""
    room = _room_bytes(worker)
    task_bytes = max([pass_.task_bytes for pass_ in context.passes], default=0)
    if room is None or room >= task_bytes * context.slots:
        return context.slots
    if task_bytes > (most := _room_bytes(worker, spilling=True) or 0):
        raise MemoryBudgetError(
            f"{describe(worker)} has room for {format_size(most)}, and a task of this job takes "
            f"{format_size(task_bytes)}: give it a higher memory limit, or leave it out"
        )
    return max(1, room // task_bytes)


def call(plan: PickledPlan, function: Callable[..., Any], *args: Any) -> Any:
    """`function(context, *args)`, unless the job has ended or this worker lacks its folders."""
    run, worker = plan.run, get_worker()
    with run.changed:
        run.tasks += 1
    try:
        places, context = plan.opened(worker)
        if plan.token in _ended:
            raise CancelledError
        # Each time: a mount can vanish, and a worker that was cut off can outlive the job.
        places.check_folders(worker)
        return function(context, *args)
    finally:
        with run.changed:
            run.tasks -= 1
            run.changed.notify_all()


async def end(token: str) -> None:
    """Stop the job's tasks, wait until none is running, and free its buffers."""
    _ended.append(token)
    if (run := _runs.get(token)) is None:
        return

    def drain() -> None:
        run.stop.set()
        with run.changed:
            run.changed.wait_for(lambda: not run.tasks)
        if run.opened is not None:
            run.opened[1].release()  # the traceback of a failed task may keep the context alive
        run.opened = None

    await asyncio.to_thread(drain)

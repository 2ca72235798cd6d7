"""Where graphs run: on dask's threads, or on a `distributed` cluster."""

from __future__ import annotations

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from draster._io.folder import Folder
from draster._kernels.cores import usable_cores
from draster._storage.source import Source
from draster.scheduling.planning.budget import Budget, default_memory

if TYPE_CHECKING:
    from draster.scheduling.running.task import Program

Graph = dict[Any, Any]
TaskMaker = Callable[..., Any]  # from (key, function, *args), a task for `function(program, *args)`

_DASK_LOCAL = {
    "threads": "threads",
    "threading": "threads",
    "sync": "synchronous",
    "synchronous": "synchronous",
    "single-threaded": "synchronous",
}


class Runner(ABC):
    max_tasks: int  # in one graph; a longer pass is run as several
    remote = False  # whether tasks run in other processes

    @abstractmethod
    def budget(self, memory: int | None) -> Budget: ...

    @abstractmethod
    def probe(self, sources: Sequence[Source], folders: Mapping[str, Folder]) -> None:
        """Raise unless every worker can read the sources and sees the same folders as we do."""

    @abstractmethod
    def share(self, program: Program) -> TaskMaker:
        """Send the program to each worker once."""

    @abstractmethod
    def run(
        self,
        graph: Graph,
        keys: Sequence[Any],
        on_result: Callable[[Any, Any], None],
        *,
        slots: int,
        stop: threading.Event,
    ) -> None:
        """Pass each key and its result to `on_result`. On an error, set `stop` and end the rest."""


class LocalRunner(Runner):
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.max_tasks = 512 * threads  # dask keeps a few KiB for each

    def budget(self, memory: int | None) -> Budget:
        return Budget(default_memory() if memory is None else memory, self.threads, local=True)

    def probe(self, sources: Sequence[Source], folders: Mapping[str, Folder]) -> None:
        """The workers are this process."""

    def share(self, program: Program) -> TaskMaker:
        from dask.task_spec import Task

        return lambda key, function, *args: Task(key, function, program, *args)

    def run(
        self,
        graph: Graph,
        keys: Sequence[Any],
        on_result: Callable[[Any, Any], None],
        *,
        slots: int,
        stop: threading.Event,
    ) -> None:
        import dask.local
        import dask.threaded

        wanted = set(keys)

        def finished(key: Any, result: Any, *_: Any) -> None:
            if key in wanted:
                on_result(key, result)

        def in_order(_: Graph, state: dict[str, Any]) -> None:
            # Dask would go by the keys' text, but neighbours share what is in the page cache.
            if wanted == set(state["ready"]):
                state["ready"][:] = reversed(keys)

        callbacks = [(None, in_order, None, finished, None)]
        if self.threads == 1:
            dask.local.get_sync(graph, list(keys), callbacks=callbacks)
            return
        # Our own pool, so that no task is still writing once this returns.
        with ThreadPoolExecutor(slots, "draster") as pool:
            try:
                dask.threaded.get(graph, list(keys), pool=pool, callbacks=callbacks)
            except BaseException:
                stop.set()
                raise


def _active_scheduler() -> Any:
    """A local one if dask is set to use it, else the active client, else threads."""
    dask, distributed = sys.modules.get("dask"), sys.modules.get("distributed")
    configured = dask and dask.config.get("scheduler", None)
    if isinstance(configured, str) and configured in _DASK_LOCAL:
        return configured
    if distributed is not None:
        with contextlib.suppress(ValueError):
            distributed.get_worker()
            return "threads"  # a task that waited for others could wait for ever
        if isinstance(configured, distributed.Client):
            return configured
        with contextlib.suppress(ValueError):
            return distributed.Client.current()
    return "threads"


@contextlib.contextmanager
def runner_for(scheduler: Any) -> Iterator[Runner]:
    """The runner for `scheduler` as users give it."""
    if scheduler is None:
        scheduler = _active_scheduler()
    if isinstance(scheduler, str) and scheduler in _DASK_LOCAL:
        yield LocalRunner(1 if _DASK_LOCAL[scheduler] == "synchronous" else usable_cores())
        return
    from draster.scheduling.running.cluster import connect

    with connect(scheduler) as runner:
        yield runner

"""Where graphs run: on dask's threads, or on a `distributed` cluster."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from draster._io.folder import Folder
from draster._storage.source import Source
from draster.scheduling.planning.budget import Budget, default_memory
from draster.scheduling.running.task import TaskContext

Graph = dict[Any, Any]
TaskMaker = Callable[..., Any]  # from (key, function, *args), a task for `function(context, *args)`


class Runner(ABC):
    max_tasks: int  # in one graph; a longer pass is run as several
    remote = False  # whether tasks run in other processes
    client: Any = None  # if so, the `distributed.Client`

    @abstractmethod
    def budget(self, memory: int | None) -> Budget: ...

    @abstractmethod
    def probe(self, sources: Sequence[Source], folders: Mapping[str, Folder]) -> None:
        """Raise unless every worker can read the sources and sees the same folders as we do."""

    @abstractmethod
    def share(self, context: TaskContext) -> TaskMaker:
        """Send the context to each worker once."""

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

    def share(self, context: TaskContext) -> TaskMaker:
        from dask.task_spec import Task

        return lambda key, function, *args: Task(key, function, context, *args)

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
            # Its queue is private: should that change, the slabs only run in another order.
            if isinstance(state.get("ready"), list) and wanted == set(state["ready"]):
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

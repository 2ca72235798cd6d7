"""Where graphs run: on dask's threads, or on a `distributed` cluster."""

from __future__ import annotations

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from draster._kernels.cores import usable_cores
from draster._storage.folder import Folder
from draster._storage.source import Source
from draster.scheduling.budget import Budget, default_memory

Graph = dict[Any, Any]


class Runner(ABC):
    max_tasks: int  # in one graph; a longer pass is run as several

    @abstractmethod
    def budget(self, memory: int | None) -> Budget: ...

    @abstractmethod
    def probe(self, sources: Sequence[Source], folders: Sequence[Folder]) -> None:
        """Raise unless every worker can read the sources and sees the same folders as we do."""

    @abstractmethod
    def share(self, value: Any, name: str) -> tuple[Any, Graph]:
        """A reference to `value` for use in tasks, and what a graph must hold to use it."""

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
        return Budget(default_memory() if memory is None else memory, self.threads)

    def probe(self, sources: Sequence[Source], folders: Sequence[Folder]) -> None:
        """The workers are this process."""

    def share(self, value: Any, name: str) -> tuple[Any, Graph]:
        from dask.task_spec import DataNode, TaskRef

        return TaskRef(name), {name: DataNode(name, value)}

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

        callbacks = [(None, None, None, finished, None)]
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


@contextlib.contextmanager
def runner_for(scheduler: Any) -> Iterator[Runner]:
    """The runner for `scheduler` as users give it."""
    distributed = sys.modules.get("distributed")
    if scheduler is None and distributed is not None:
        with contextlib.suppress(ValueError):
            scheduler = distributed.default_client()
    if scheduler in (None, "threads", "synchronous"):
        yield LocalRunner(1 if scheduler == "synchronous" else usable_cores())
        return
    from draster.scheduling.cluster import connect

    with connect(scheduler) as runner:
        yield runner

"""Running on a `distributed` cluster."""

from __future__ import annotations

import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import distributed

from draster._kernels.cores import usable_cores
from draster._storage.folder import Folder
from draster._storage.source import Source
from draster.scheduling.budget import Budget, default_memory
from draster.scheduling.runners import Graph, Runner


class ClusterRunner(Runner):
    max_tasks = 100_000

    def __init__(self, client: distributed.Client) -> None:
        self.client = client

    def budget(self, memory: int | None) -> Budget:
        self.client.wait_for_workers(1)
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        # A worker spills at 60% of its limit.
        limits = [w["memory_limit"] // 2 for w in workers if w["memory_limit"]]
        if memory is None:
            memory = min(limits) if limits else default_memory() // len(workers)
        return Budget(memory, max(w["nthreads"] for w in workers), len(workers))

    def probe(self, sources: Sequence[Source], folders: Sequence[Folder]) -> None:
        pass

    def share(self, value: Any, name: str) -> tuple[Any, Graph]:
        return self.client.submit(_same, value, key=f"{name}-{uuid.uuid4().hex}"), {}

    def run(
        self,
        graph: Graph,
        keys: Sequence[Any],
        on_result: Callable[[Any, Any], None],
        *,
        slots: int,
        stop: threading.Event,
    ) -> None:
        futures = set(self.client.get(graph, list(keys), sync=False))
        try:
            for future, result in distributed.as_completed(futures, with_results=True):
                on_result(future.key, result)
                futures.remove(future)
                future.release()
        finally:
            self.client.cancel(list(futures))


def _same(value: Any) -> Any:
    return value


@contextlib.contextmanager
def connect(scheduler: Any) -> Iterator[ClusterRunner]:
    if isinstance(scheduler, distributed.Client):
        yield ClusterRunner(scheduler)
    elif isinstance(scheduler, str) and ":" in scheduler:
        with distributed.Client(scheduler, set_as_default=False) as client:
            yield ClusterRunner(client)
    else:
        raise ValueError(
            f"scheduler must be 'threads', 'synchronous', a Client or its address, not {scheduler!r}"
        )


@contextlib.contextmanager
def local_cluster(workers: int, device: str | None = None) -> Iterator[distributed.Client]:
    """Worker processes on this machine, listening on loopback only."""
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=max(1, usable_cores() // workers),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client

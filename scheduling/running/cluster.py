"""Running on a `distributed` cluster: the client's side."""

from __future__ import annotations

import collections
import contextlib
import logging
import pickle
import signal
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from typing import Any

import cloudpickle
import distributed

from draster._io.folder import Folder
from draster._kernels.cores import usable_cores
from draster._storage.source import Source
from draster.scheduling.graphs.placement import PlannedTask
from draster.scheduling.planning.budget import Budget, default_memory
from draster.scheduling.running import worker
from draster.scheduling.running.gpu import gpu_cluster
from draster.scheduling.running.runners import Graph, Runner, TaskMaker
from draster.scheduling.running.task import TaskContext

_PATIENCE_SECONDS = 10
_LOOPBACK = "127.0.0.1"


class ClusterRunner(Runner):
    max_tasks = 100_000
    remote = True

    def __init__(self, client: distributed.Client) -> None:
        self.client = client
        self._places = worker.Places(uuid.uuid4().hex, [], {})
        self._sent_plan: distributed.Future[worker.PickledPlan] | None = None

    def budget(self, memory: int | None) -> Budget:
        while not (workers := list(self._ask_workers(worker.capacity).values())):
            self._wait_for_worker()
        on_host = collections.Counter(each.host for each in workers)
        limits = [each.room_bytes for each in workers if each.room_bytes is not None]
        if memory is None:
            memory = min([w.room_bytes or w.host_bytes // on_host[w.host] for w in workers])
        room = min(limits, default=memory)
        return Budget(
            min(memory, room),
            max([each.threads for each in workers]),
            len(workers),
            origin=" (what the smallest worker's limit leaves)"
            if limits and room <= memory
            else "",
        )

    def _wait_for_worker(self) -> None:
        """With a task, since an adaptive cluster starts no worker without one."""
        future = self.client.submit(int, key=f"draster-wait-{uuid.uuid4().hex}")
        try:
            future.result(timeout=_PATIENCE_SECONDS)
        except TimeoutError:
            logging.getLogger("draster").warning("Waiting for the cluster's first worker")
            future.result()

    def _ask_workers(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """The answers of those that are still there, by address."""
        answers = self.client.run(function, *args, on_error="return")
        for address, answer in answers.items():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                answer.add_note(f"The worker {address} needs the same draster as the client.")
                raise answer
        return {a: answer for a, answer in answers.items() if not isinstance(answer, Exception)}

    def probe(self, sources: Sequence[Source], folders: Mapping[str, Folder]) -> None:
        self._places.sources = [source for source in sources if source.kind == "stored"]
        self._places.folders = dict(folders)
        for folder in folders.values():
            folder.child("probe").remove()  # the tasks of a killed client then stop
            folder.child("probe").write(self._places.token, [])
        answers = self._ask_workers(worker.check, self._pickled(self._places))
        if problems := [problem for problem in answers.values() if problem]:
            others = f"; {len(problems) - 1} more of {len(answers)} workers fail too"
            raise OSError(problems[0] + others * (len(problems) > 1))

    def _pickled(self, value: Any) -> bytes:
        try:
            return cloudpickle.dumps(value)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"a source cannot be sent to the workers ({error}): open it by its path with "
                'draster.open, or use scheduler="threads"'
            ) from error

    def share(self, context: TaskContext) -> TaskMaker:
        token = self._places.token
        payload = self._pickled((self._places, context))
        # The result of a task, unlike scattered data, is made again if its worker is lost.
        with _large_graphs():
            sent_plan = self._sent_plan = self.client.submit(
                worker.PickledPlan, token, payload, key=f"draster-plan-{token}"
            )
        return lambda key, function, *args: PlannedTask(
            key, worker.call, sent_plan, function, *args
        )

    def run(
        self,
        graph: Graph,
        keys: Sequence[Any],
        on_result: Callable[[Any, Any], None],
        *,
        slots: int,
        stop: threading.Event,
    ) -> None:
        futures: set[distributed.Future[Any]] = set()
        try:
            with _large_graphs():
                futures.update(self.client.get(graph, list(keys), sync=False))
            for batch in distributed.as_completed(futures, loop=self.client.loop).batches():
                for future, result in zip(batch, self.client.gather(batch), strict=True):
                    on_result(future.key, result)
                    futures.remove(future)
                    future.release()
        except BaseException:
            stop.set()
            with contextlib.suppress(Exception):  # the scheduler may be what failed
                self.client.cancel(list(futures))
            self.close()
            raise

    def close(self) -> None:
        """Once this returns, no task of the job is running or will run."""
        # Without these files, a worker that we cannot reach starts no more tasks either.
        for folder in self._places.folders.values():
            with contextlib.suppress(OSError):
                folder.child("probe").delete([self._places.token])
        self._places.folders = {}
        sent_plan, self._sent_plan = self._sent_plan, None
        if sent_plan is not None and self.client.status == "running":
            with contextlib.suppress(OSError):
                self._ask_workers(worker.end, self._places.token)
                sent_plan.release()


@contextlib.contextmanager
def _large_graphs() -> Iterator[None]:
    """What is in a graph survives the loss of any worker, which is why we do not scatter it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


@contextlib.contextmanager
def connect(scheduler: Any) -> Iterator[ClusterRunner]:
    if isinstance(scheduler, distributed.deploy.Cluster):
        scheduler = scheduler.scheduler_address
    with contextlib.ExitStack() as stack:
        if isinstance(scheduler, str) and ":" in scheduler:
            scheduler = stack.enter_context(
                distributed.Client(scheduler.strip(), set_as_default=False)
            )
        if not isinstance(scheduler, distributed.Client):
            raise ValueError(
                "scheduler must be 'threads', 'synchronous', a distributed.Client or an address "
                f"such as 'tcp://host:8786', not {scheduler!r}"
            )
        if scheduler.status == "closed" or scheduler.asynchronous:
            raise ValueError("the distributed.Client must be open, and not asynchronous")
        runner = ClusterRunner(scheduler)
        stack.callback(runner.close)
        yield runner


@contextlib.contextmanager
def local_cluster(workers: int, device: str | None = None) -> Iterator[distributed.Client]:
    """Worker processes on this machine, listening on loopback only."""
    start = gpu_cluster if device == "cuda" else distributed.LocalCluster
    with contextlib.ExitStack() as stack:
        with _deaf_to_ctrl_c():
            cluster = stack.enter_context(
                start(
                    n_workers=workers,
                    threads_per_worker=max(1, usable_cores() // workers),
                    memory_limit=2 * default_memory() // workers,
                    host=_LOOPBACK,
                    dashboard_address=f"{_LOOPBACK}:0",
                    worker_dashboard_address=f"{_LOOPBACK}:0",
                    silence_logs=logging.CRITICAL,  # a task's error reaches the caller anyway
                )
            )
        yield stack.enter_context(distributed.Client(cluster, set_as_default=False))


@contextlib.contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Processes started within this never see it: a terminal sends it to all, and we stop them."""
    resource_tracker.ensure_running()  # starting it later would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

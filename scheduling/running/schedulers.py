"""Choose the runner for the `scheduler` argument."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from draster._kernels.cores import usable_cores
from draster.scheduling.running.runners import LocalRunner, Runner

_DASK_LOCAL = {
    "threads": "threads",
    "threading": "threads",
    "sync": "synchronous",
    "synchronous": "synchronous",
    "single-threaded": "synchronous",
}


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

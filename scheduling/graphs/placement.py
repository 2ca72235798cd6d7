"""Tell dask's scheduler which tasks may run on any worker."""

from __future__ import annotations

from dask.task_spec import Task


class PlannedTask(Task):
    """Depends on a shared plan, and perhaps on blocks.

    Dask starts a task where its dependencies are, so a few that need only the plan would all wait
    on the worker that made it. A producer of data goes to the least busy worker instead.
    """

    __slots__ = ()

    @property
    def data_producer(self) -> bool:
        return len(self.dependencies) == 1

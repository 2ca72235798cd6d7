"""Count the cores that this process may use."""

from __future__ import annotations

import contextvars
import functools
import os
from typing import NamedTuple

from draster._kernels.cgroups import cgroup_quotas


class OpenMP(NamedTuple):
    """Holds another library's number of threads, and the addresses of its pool's functions."""

    threads: int
    parallel: int = 0  # `GOMP_parallel`, or 0 if it has no pool to lend
    own_number: int = 0  # `omp_get_thread_num`


# A pool spins on every core for a while after its work, so threads of our own would get none.
borrowed_pool = contextvars.ContextVar[OpenMP | None]("borrowed_pool", default=None)


def usable_cores() -> int:
    """Return the number of cores in the affinity mask, or the cgroup's quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_own_quotas()])


@functools.cache
def _own_quotas() -> list[int]:
    return list(cgroup_quotas())

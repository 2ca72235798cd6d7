"""Count the cores that this process may use."""

from __future__ import annotations

import functools
import os

from draster._kernels.cgroups import cgroup_quotas


def usable_cores() -> int:
    """Return the number of cores in the affinity mask, or the cgroup's quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_own_quotas()])


@functools.cache
def _own_quotas() -> list[int]:
    return list(cgroup_quotas())

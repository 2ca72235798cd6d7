"""How many cores this process may use."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The cores in the affinity mask, or the cgroup's CPU quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_own_quotas()])


@functools.cache
def _own_quotas() -> list[int]:
    return list(cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The quota, in whole cores, of each cgroup in `membership` and of each above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            if controllers:
                folder = root / "cpu" / level
                text = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            else:
                text = _read(root / level / "cpu.max")
            fields = text.split()
            if len(fields) == 2 and fields[0].isdigit():  # "max" and "-1" mean no quota
                yield max(1, math.ceil(int(fields[0]) / int(fields[1])))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

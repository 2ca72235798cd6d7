"""Read the CPU and memory limits that Linux's cgroups (v1 or v2) set for this process."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.soft_limit_in_bytes"),
    2: ("memory.max", "memory.high"),
}


def cgroup_quotas(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> Iterator[int]:
    """Yield each CPU quota, rounded up to whole cores."""
    for version, folder in _groups("cpu", membership, root):
        if version == 1:
            text = f"{_read(folder, 'cpu.cfs_quota_us')} {_read(folder, 'cpu.cfs_period_us')}"
        else:
            text = _read(folder, "cpu.max")
        fields = text.split()
        if len(fields) == 2 and fields[0].isdigit():  # "max" and "-1" mean no quota
            yield max(1, math.ceil(int(fields[0]) / int(fields[1])))


def memory_limits(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> Iterator[int]:
    """Yield each limit in bytes, past which the process is throttled or killed."""
    for version, folder in _groups("memory", membership, root):
        texts = (_read(folder, name).strip() for name in _MEMORY_FILES[version])
        yield from map(int, filter(str.isdigit, texts))


def _groups(controller: str, membership: Path, root: Path) -> Iterator[tuple[int, str]]:
    """Yield the version and folder of each cgroup in `membership`, and of its ancestors."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, top = (1, f"{root}/{controller}") if controllers else (2, str(root))
            names = group.rstrip("/").split("/")
            for count in range(len(names), 0, -1):
                yield version, top + "/".join(names[:count])


def _read(*path: str | Path) -> str:
    """Every job asks anew, and `pathlib` would take several times as long."""
    try:
        with open(os.path.join(*path), "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""

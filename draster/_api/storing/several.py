"""Plan one job for a list of targets."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from draster.scheduling.running.job import Job
    from draster.scheduling.running.plan import Plan


class OneOfSeveral(NamedTuple):
    """Asks `plan` to prepare the job for `x`, and to hand it to `take` without scheduling it."""

    x: Any
    take: Callable[[Job], Any]


def plan_several(plan: Callable[..., Any], x: Any, target: Sequence[Any], **options: Any) -> Plan:
    """Prepare each target as `plan` does for one, with the same options, and schedule them all."""
    from draster.scheduling.running.joint import JointJob
    from draster.scheduling.running.plan import Plan

    if not isinstance(x, list | tuple):
        raise TypeError(
            f"a list of targets takes a list of arrays or groups, not one {type(x).__name__}"
        )
    if len(x) != len(target) or not target:
        raise ValueError(f"give one array or group for each target, not {len(x)} for {len(target)}")
    for one in target:
        if not isinstance(one, str | os.PathLike):
            raise TypeError(f"each of several targets is a path or a URL, not {type(one).__name__}")
    for option in ("region", "append"):
        if options.get(option) is not None:
            raise ValueError(f"{option} takes one target: make a call for each")
    jobs: list[Job] = []
    for item, location in zip(x, target, strict=True):
        plan(OneOfSeveral(item, jobs.append), location, **options)
    return Plan(JointJob.of(jobs) if len(jobs) > 1 else jobs[0])

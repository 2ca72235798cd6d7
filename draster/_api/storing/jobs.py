"""Make the job for one target or several, from the arguments of `store`, and plan it."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from draster._api.archives.destination import Destination
from draster._api.storing.new_target import NewTarget
from draster._errors import MemoryBudgetError
from draster._expr.dask_source import without_round_trips
from draster._expr.materialize import on_gpu_of
from draster._io.folder import Location
from draster._io.opening import open_folder
from draster._io.stores import as_location
from draster._sizes import parse_size
from draster.scheduling.planning.budget import choose_device
from draster.scheduling.running.gpu import for_gpu_codecs, gpu_budget
from draster.scheduling.running.job import Job
from draster.scheduling.running.plan import Plan
from draster.scheduling.running.schedulers import runner_for
from draster.scheduling.running.scratch import scratch_folder

Options = Mapping[str, Any]  # the keyword arguments of `store`, all of them

_DESTINATION = ("region", "append", "template", "overwrite", "sync", "storage_options")
_LAYOUT = (
    *("chunks", "shards", "compressor", "checksum", "keepbits", "zarr_format"),
    *("levels", "downsample", "dims", "pixel_size", "channels"),
)


def plan_job(x: Any, target: Any, **options: Any) -> Plan:
    if isinstance(target, list | tuple):
        return Plan(_joint_job(x, target, options))
    job, new = _job_for(x, target, options)
    try:
        return Plan(job)
    except MemoryBudgetError as error:
        if new is None or not job.writer.encodings():
            raise
        raise _lasting_advice(error, job, new) from None


def _job_for(x: Any, target: Any, options: Options) -> tuple[Job, NewTarget | None]:
    """Return the job for one target, and that target's layout unless it is changed in place."""
    place = Destination(_location_of(target), **{name: options[name] for name in _DESTINATION})
    exprs, group_attrs = place.contents(x)
    exprs = {name: without_round_trips(expr) for name, expr in exprs.items()}
    memory, device_memory = _size(options, "memory"), _size(options, "device_memory")
    layout = {name: options[name] for name in _LAYOUT}
    new: NewTarget | None = None
    overwrite, merges = options["overwrite"], False
    if place.in_place:
        change = place.change(x, exprs, group_attrs, layout, memory)
        writer, outputs, staging, overwrite, merges = change
    else:
        new = NewTarget(place, x, exprs, group_attrs, layout, memory)
        exprs, staging, writer = new.exprs, new.staging, new.writer(memory)
        outputs = new.outputs(writer)

    with runner_for(options["scheduler"]) as runner:
        if runner.remote and staging.work.in_this_process:
            raise ValueError(
                "what a cluster's workers write to a copy of a zarr-python store would be lost: "
                'use scheduler="threads", or give a URL or an obstore store'
            )
        budget = runner.budget(memory)
        if choose_device(options["device"], exprs.values()) == "cuda":
            with on_gpu_of(exprs.values()):
                budget = gpu_budget(budget, device_memory, runner.client)
            budget = for_gpu_codecs(budget, [o.expr for o in outputs], [o.sink for o in outputs])
    shared = options["scratch"]
    if shared is not None:
        shared = open_folder(
            shared, sync=options["sync"], storage_options=options["storage_options"]
        )
    job = Job(
        inputs=list(exprs.values()),
        outputs=outputs,
        writer=writer,
        staging=staging,
        scratch=scratch_folder(staging.work, shared),
        budget=budget,
        scheduler=options["scheduler"],
        overwrite=overwrite,
        verify=options["verify"],
        progress=options["progress"],
        again=lambda: plan_job(x, target, **options).run(),
        merges=merges,
    )
    return job, new


def _joint_job(x: Any, targets: Sequence[Any], options: Options) -> Job:
    from draster.scheduling.running.joint import JointJob

    if not isinstance(x, list | tuple):
        raise TypeError(
            f"a list of targets takes a list of arrays or groups, not one {type(x).__name__}"
        )
    if len(x) != len(targets) or not targets:
        raise ValueError(
            f"give one array or group for each target, not {len(x)} for {len(targets)}"
        )
    for one in targets:
        if not isinstance(one, str | os.PathLike):
            raise TypeError(f"each of several targets is a path or a URL, not {type(one).__name__}")
    for option in ("region", "append"):
        if options[option] is not None:
            raise ValueError(f"{option} takes one target: make a call for each")
    jobs = [_job_for(item, target, options)[0] for item, target in zip(x, targets, strict=True)]
    return JointJob.of(jobs) if len(jobs) > 1 else jobs[0]


def _lasting_advice(error: MemoryBudgetError, job: Job, new: NewTarget) -> MemoryBudgetError:
    """Return an error that names a budget which also holds the default chunks of that budget."""

    def named_bytes(error: MemoryBudgetError) -> int:
        found = re.match(r"a memory budget.* smallest that works is ([\d.]+ ?\w+)", str(error))
        return parse_size(found[1], "memory") if found else 0

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they have been given once
        while memory := named_bytes(error):
            try:
                writer = new.writer(memory)
                Plan(dataclasses.replace(job, writer=writer, outputs=new.outputs(writer)))
            except MemoryBudgetError as later:
                if named_bytes(later) > memory:
                    error = later
                    continue
            break
    return error


def _size(options: Options, name: str) -> int | None:
    return None if options[name] is None else parse_size(options[name], name)


def _location_of(target: Any) -> Location:
    if getattr(target, "read_only", False):
        raise TypeError(f"the target, a {type(target).__name__}, is read-only")
    if not isinstance(location := as_location(target), str | os.PathLike):
        raise TypeError(f"the target must be a path, a URL or a store, not {type(target).__name__}")
    return location

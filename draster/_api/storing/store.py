"""`store` and `plan`: from a user's arguments to a job."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from draster._api.storing.chunking import array_specs
from draster._api.storing.contents import contents_of
from draster._api.storing.missing import for_new_target
from draster._api.storing.region import region_array, region_target
from draster._extras import is_instance
from draster._io.folder import Location, StorageOptions
from draster._io.opening import open_folder
from draster._regions.box import Box
from draster._sizes import parse_size
from draster._storage.sink import WriteRequest

if TYPE_CHECKING:
    from draster.scheduling.running.job import Report
    from draster.scheduling.running.plan import Plan

_COMPRESSORS = ("zstd", "blosc", "gzip", "none")


def store(
    x: Any,
    target: Location,
    *,
    chunks: Any = None,
    shards: Any = None,
    compressor: str | None = None,
    zarr_format: int | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    device: str | None = None,
    device_memory: int | str | None = None,
    scratch: Location | None = None,
    region: Any = None,
    overwrite: bool = False,
    sync: bool = True,
    verify: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Write an array, a mapping of names to arrays or an xarray Dataset to `target`.

    The target's suffix gives its format. It appears only once it is whole, and the same call
    finishes a job that was stopped. The report has `seconds`, `tasks_run` and `tasks_skipped`.

    chunks, shards
        A tuple, or a dict by axis or dimension name; -1 is the whole axis.
    compressor
        "zstd", "blosc", "gzip" or "none". By default the source's, else "zstd" for Zarr.
    zarr_format
        2 or 3. By default the source's, else 3.
    memory
        The most that the job adds to each process that runs it, such as "512MiB".
    scheduler
        "threads", "synchronous", a `distributed.Client` or its address.
    device, device_memory
        "cpu" or "cuda", by default where the data is; and the budget on each GPU.
    scratch
        The folder or URL for intermediates. By default beside the target.
    region
        Slices, or a dict of them by dimension, of an existing Zarr array to write into.
    overwrite
        Replace a finished target, or another job's unfinished one.
    sync
        Publish nothing, and record nothing as done, before it is on disk.
    verify
        Read each slab back and compare it with the sources, using none of the kernels.
    progress
        Show a progress bar. By default on a terminal or in a notebook.
    storage_options
        The endpoint and credentials for a URL.
    """
    return plan(**locals()).run()


def plan(
    x: Any,
    target: Location,
    *,
    chunks: Any = None,
    shards: Any = None,
    compressor: str | None = None,
    zarr_format: int | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    device: str | None = None,
    device_memory: int | str | None = None,
    scratch: Location | None = None,
    region: Any = None,
    overwrite: bool = False,
    sync: bool = True,
    verify: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> Plan:
    """Plan what `store` would do with the same arguments. Write nothing until `.run()`."""
    from draster._expr.dask_source import without_round_trips
    from draster._formats.registry import open_staging, target_format
    from draster.scheduling.planning.budget import choose_device
    from draster.scheduling.planning.passes import Output
    from draster.scheduling.running.gpu import gpu_budget
    from draster.scheduling.running.job import Job, scratch_folder
    from draster.scheduling.running.plan import Plan
    from draster.scheduling.running.schedulers import runner_for

    exprs, group_attrs = contents_of(x)
    exprs = {name: without_round_trips(expr) for name, expr in exprs.items()}
    memory = None if memory is None else parse_size(memory, "memory")
    device_memory = None if device_memory is None else parse_size(device_memory, "device_memory")
    target = _location_of(target, region)
    layout = {
        "chunks": chunks,
        "shards": shards,
        "compressor": compressor,
        "zarr_format": zarr_format,
    }
    # A region's array must exist, so there `overwrite` speaks only of an unfinished job.
    staging = open_staging(
        target,
        overwrite=overwrite or region is not None,
        sync=sync,
        storage_options=storage_options,
    )
    if region is None:
        kind = target_format(target)
        exprs = {name: for_new_target(e, typed_attrs=kind.typed_attrs) for name, e in exprs.items()}
        # An index takes as `shards` a number of files, or the size of each.
        files = shards if kind.find_shards and isinstance(shards, int | str) else None
        shards = shards if files is None else None
        request = WriteRequest(
            staging.folder,
            staging.name,
            array_specs(exprs, chunks, shards, memory),
            group_attrs,
            chunks_given=chunks is not None,
            shards_given=shards is not None,
            compressor=_checked_compressor(compressor),
            zarr_format=zarr_format,
            shard_files=files,
        )
        writer = kind.writer(request)
        outputs = [Output(n, e, writer.sinks[n], Box.whole(e.shape)) for n, e in exprs.items()]
    elif given := [name for name, value in layout.items() if value is not None]:
        raise ValueError(f"{given[0]} cannot be given with region: the existing array decides it")
    else:
        exprs = {"": region_array(x, exprs)}
        folder = open_folder(target, sync=sync, storage_options=storage_options)
        writer, outputs = region_target(x, exprs[""], region, folder, staging.work)

    with runner_for(scheduler) as runner:
        budget = runner.budget(memory)
        if choose_device(device, exprs.values()) == "cuda":
            budget = gpu_budget(budget, device_memory, runner.client)
    shared = None
    if scratch is not None:
        shared = open_folder(scratch, sync=sync, storage_options=storage_options)
    return Plan(
        Job(
            inputs=list(exprs.values()),
            outputs=outputs,
            writer=writer,
            staging=staging,
            scratch=scratch_folder(staging, shared),
            budget=budget,
            scheduler=scheduler,
            overwrite=overwrite,
            verify=verify,
            progress=progress,
        )
    )


def _location_of(target: Any, region: Any) -> Location:
    if region is not None and is_instance(target, "zarr", "Array"):
        if is_instance(target.store, "zarr.storage", "LocalStore") and not target.read_only:
            return os.path.join(target.store.root, target.path)
        raise TypeError("a Zarr array as the target must be writable and local; or give its URL")
    if not isinstance(target, str | os.PathLike):
        raise TypeError(f"the target must be a path or a URL, not {type(target).__name__}")
    return target


def _checked_compressor(compressor: Any) -> str | None:
    name = None if compressor is None else str(compressor).strip().lower()
    if name not in (None, *_COMPRESSORS):
        raise ValueError(f"compressor must be one of {', '.join(_COMPRESSORS)}, not {name!r}")
    return name

"""`store` and `plan`: from a user's arguments to a job."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from draster._api.storing.chunking import array_specs
from draster._api.storing.compressors import with_codecs
from draster._api.storing.first_defaults import unfinished_writer
from draster._api.storing.infinite_marks import with_finite_marks
from draster._api.storing.missing import for_new_target
from draster._api.storing.rounding import with_kept_bits
from draster._api.storing.several import OneOfSeveral, plan_several
from draster._api.storing.text import check_text
from draster._collector import collector_paused
from draster._errors import MemoryBudgetError
from draster._expr.nodes import Expr
from draster._io.folder import Location, StorageOptions
from draster._io.opening import open_folder
from draster._io.stores import as_location
from draster._limits import MANY_ARRAYS
from draster._regions.box import Box
from draster._sizes import parse_size
from draster._storage.sink import ArraySpec, Writer, WriteRequest

if TYPE_CHECKING:
    from draster.scheduling.planning.passes import Output
    from draster.scheduling.running.job import Report
    from draster.scheduling.running.plan import Plan


def store(
    x: Any,
    target: Location | Sequence[Location],
    *,
    chunks: Any = None,
    shards: Any = None,
    compressor: Any = None,
    checksum: bool | Mapping[str, bool] | None = None,
    keepbits: int | Mapping[str, int] | None = None,
    zarr_format: int | None = None,
    levels: int | str | None = None,
    downsample: str | None = None,
    dims: Sequence[str] | None = None,
    pixel_size: Mapping[str, Any] | None = None,
    channels: Sequence[str] | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    device: str | None = None,
    device_memory: int | str | None = None,
    scratch: Location | None = None,
    region: Any = None,
    append: str | int | None = None,
    template: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    verify: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Write an array, a mapping of names to arrays or an xarray Dataset to `target`.

    The target's suffix gives its format. It appears only once it is whole, and the same call
    finishes a job that was stopped. The report has `seconds`, `tasks_run` and `tasks_skipped`.
    With a list of targets, `x` is a list too, and what its items share is read once.

    chunks, shards
        A tuple, or a dict by axis or dimension name; -1 is the whole axis.
    compressor
        "zstd", "blosc", "gzip" or "none", with settings as in "blosc:lz4:7:bitshuffle"; or codec
        objects; or a dict of these by array name or glob. By default the source's codecs, or the
        nearest that the target has, else "zstd" for Zarr.
    checksum
        Add crc32c in Zarr, or Fletcher-32 in HDF5. By default as in the source.
    keepbits
        The mantissa bits to keep in floating-point data, or a dict of them by name or glob.
    zarr_format
        2 or 3. By default the source's, else 3.
    levels, downsample
        An image's number of resolutions, or "auto"; and "mean", "mode" or "nearest" to make them.
        By default the source's, else "auto"; and "mean", or "mode" for labels.
    dims, pixel_size, channels
        The result's axis names, as in ("z", "y", "x"); its scales, as in {"z": "2um"}; and the
        names of its channels. By default the source's.
    memory
        The most that the job adds to each process that runs it, such as "512MiB".
    scheduler
        "threads", "synchronous", a `distributed.Client` or its address.
    device, device_memory
        "cpu" or "cuda", by default where the data is; and the budget on each GPU.
    scratch
        The folder or URL for intermediates. By default beside the target.
    region
        Slices, or a dict of them by dimension, of an existing Zarr array or group to write into.
        "auto" finds them by the coordinates. Several jobs may fill one target at once.
    append
        The dimension or axis along which to extend a Zarr array or group, which is made if it
        does not exist. Steps that it already holds are skipped.
    template
        Write only the metadata and the coordinates, for `region` jobs to fill.
    overwrite
        Replace a finished target, or another job's unfinished one. With `append`, replace only
        the steps that the target holds with other values.
    sync
        Publish nothing, and record nothing as done, before it is on disk.
    verify
        Read each slab back and compare it with the sources, using none of the kernels.
    progress
        Show a progress bar. By default on a terminal or in a notebook.
    storage_options
        The endpoint and credentials for a URL.
    """
    arguments = dict(locals())
    if not isinstance(x, Mapping) or len(x) < MANY_ARRAYS:
        return plan(**arguments).run()
    # The plan is many objects that live until the job ends, and copying bytes makes no garbage.
    with collector_paused():
        planned = [plan(**arguments)]
        if planned[0]._copies_bytes():
            return planned.pop().run()  # and so they are gone before the collector looks
    return planned[0].run()


def plan(
    x: Any,
    target: Location | Sequence[Location],
    *,
    chunks: Any = None,
    shards: Any = None,
    compressor: Any = None,
    checksum: bool | Mapping[str, bool] | None = None,
    keepbits: int | Mapping[str, int] | None = None,
    zarr_format: int | None = None,
    levels: int | str | None = None,
    downsample: str | None = None,
    dims: Sequence[str] | None = None,
    pixel_size: Mapping[str, Any] | None = None,
    channels: Sequence[str] | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    device: str | None = None,
    device_memory: int | str | None = None,
    scratch: Location | None = None,
    region: Any = None,
    append: str | int | None = None,
    template: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    verify: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> Plan:
    """Plan what `store` would do with the same arguments. Write nothing until `.run()`."""
    arguments = dict(locals())
    if isinstance(target, list | tuple):
        return plan_several(plan, **arguments)
    x, make_plan = x if isinstance(x, OneOfSeveral) else (x, None)

    from draster._api.archives.destination import Destination
    from draster._api.storing.images import ImageOptions, with_images
    from draster._expr.dask_source import without_round_trips
    from draster._expr.materialize import on_gpu_of
    from draster.scheduling.planning.budget import choose_device
    from draster.scheduling.running.gpu import gpu_budget
    from draster.scheduling.running.job import Job, scratch_folder
    from draster.scheduling.running.plan import Plan
    from draster.scheduling.running.schedulers import runner_for

    target = _location_of(target)
    place = Destination(target, region, append, template, overwrite, sync, storage_options)
    exprs, group_attrs = place.contents(x)
    exprs = {name: without_round_trips(expr) for name, expr in exprs.items()}
    memory = None if memory is None else parse_size(memory, "memory")
    device_memory = None if device_memory is None else parse_size(device_memory, "device_memory")
    layout = {
        "chunks": chunks,
        "shards": shards,
        "compressor": compressor,
        "checksum": checksum,
        "keepbits": keepbits,
        "zarr_format": zarr_format,
        "levels": levels,
        "downsample": downsample,
        "dims": dims,
        "pixel_size": pixel_size,
        "channels": channels,
    }
    merges = False
    if not place.in_place:
        kind, staging, zarr_format = place.format, place.staging(), place.zarr_format(zarr_format)
        check_text(exprs, kind)
        exprs = {name: for_new_target(e, typed_attrs=kind.typed_attrs) for name, e in exprs.items()}
        if not kind.typed_attrs:
            exprs = {name: with_finite_marks(name, expr) for name, expr in exprs.items()}
        exprs = with_kept_bits(exprs, group_attrs, keepbits)
        image = ImageOptions(levels, downsample, dims, pixel_size, channels, chunks, shards, memory)
        alone = place.is_member or template or append is not None
        exprs, group_attrs = with_images(exprs, group_attrs, kind, image, may_add=not alone)
        chunks, shards = image.chunks, image.shards
        exprs, group_attrs = place.prepared(x, exprs, group_attrs)
        # An index takes as `shards` a number of files, or the size of each.
        files = shards if kind.find_shards and isinstance(shards, int | str) else None
        shards = shards if files is None else None

        def specs_for(memory: int | None) -> dict[str, ArraySpec]:
            specs = place.specs(array_specs(exprs, chunks, shards, memory))
            return with_codecs(specs, exprs, compressor, checksum)

        @collector_paused()
        def writer_of(specs: Mapping[str, ArraySpec]) -> Writer:
            request = WriteRequest(
                staging.folder,
                staging.name,
                specs,
                group_attrs,
                chunks_given=chunks is not None,
                shards_given=shards is not None,
                zarr_format=zarr_format,
                shard_files=files,
            )
            return kind.writer(request)

        writer = writer_of(specs := specs_for(memory))
        if writer.encodings():
            asked = chunks, shards, memory
            writer = unfinished_writer(staging.work, exprs, specs, asked, writer_of) or writer
        outputs = _outputs(written := place.written(exprs, group_attrs), writer)
    else:
        change = place.change(x, exprs, group_attrs, layout, memory)
        writer, outputs, staging, overwrite, merges = change

    with runner_for(scheduler) as runner:
        if runner.remote and staging.work.in_this_process:
            raise ValueError(
                "what a cluster's workers write to a copy of a zarr-python store would be lost: "
                'use scheduler="threads", or give a URL or an obstore store'
            )
        budget = runner.budget(memory)
        if choose_device(device, exprs.values()) == "cuda":
            with on_gpu_of(exprs.values()):
                budget = gpu_budget(budget, device_memory, runner.client)
    shared = None
    if scratch is not None:
        shared = open_folder(scratch, sync=sync, storage_options=storage_options)
    job = Job(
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
        again=lambda: plan(**arguments).run(),
        merges=merges,
    )

    def plan_chunks_of(memory: int) -> None:
        other = writer_of(specs_for(memory))
        Plan(dataclasses.replace(job, writer=other, outputs=_outputs(written, other)))

    try:
        return (make_plan or Plan)(job)
    except MemoryBudgetError as error:
        if place.in_place or not writer.encodings():
            raise
        raise _lasting_advice(error, plan_chunks_of) from None


@collector_paused()
def _outputs(exprs: Mapping[str, Expr], writer: Writer) -> list[Output]:
    from draster.scheduling.planning.passes import Output

    return [Output(n, e, writer.sinks[n], Box.whole(e.shape)) for n, e in exprs.items()]


def _lasting_advice(
    error: MemoryBudgetError, plan_chunks_of: Callable[[int], None]
) -> MemoryBudgetError:
    """Return an error that names a budget which also holds the default chunks of that budget."""

    def named_bytes(error: MemoryBudgetError) -> int:
        found = re.match(r"a memory budget.* smallest that works is ([\d.]+ ?\w+)", str(error))
        return parse_size(found[1], "memory") if found else 0

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they have been given once
        while memory := named_bytes(error):
            try:
                plan_chunks_of(memory)
            except MemoryBudgetError as later:
                if named_bytes(later) > memory:
                    error = later
                    continue
            break
    return error


def _location_of(target: Any) -> Location:
    if getattr(target, "read_only", False):
        raise TypeError(f"the target, a {type(target).__name__}, is read-only")
    if not isinstance(location := as_location(target), str | os.PathLike):
        raise TypeError(f"the target must be a path, a URL or a store, not {type(target).__name__}")
    return location

"""`store` and `plan`, as users call them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from draster._collector import collector_paused
from draster._io.folder import Location, StorageOptions
from draster._limits import MANY_ARRAYS

if TYPE_CHECKING:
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
    from draster._api.storing.jobs import plan_job  # the planner is slow to import

    return plan_job(**arguments)

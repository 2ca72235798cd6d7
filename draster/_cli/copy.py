"""`draster copy`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

import click

import draster
from draster._api.archives.destination import Destination
from draster._api.datasets.copying import prepare_copy
from draster._api.datasets.files import read_files
from draster._cli.help import GroupedCommand
from draster._cli.parsing import (
    merging_option,
    parse_axis,
    parse_by_name,
    parse_chunks,
    parse_dtypes,
    parse_keepbits,
    parse_labels,
    parse_lengths,
    parse_region,
    parse_renaming,
    parse_selection,
    parse_shards,
    parse_sizes,
)
from draster._cli.sources import source_options, typed_sources
from draster._cli.target import check_not_a_part, check_not_a_source, check_suffix
from draster._cli.terminal import printable
from draster._io.publishing.staging import WORK_SUFFIX

_PLAN_FIGURES = ("passes", "tasks", "memory_bytes", "read_bytes", "written_bytes", "scratch_bytes")


@click.command(cls=GroupedCommand)
@click.argument("paths", metavar="SRC... DST", nargs=-1)
@click.option(
    "--target",
    metavar="DST",
    help="Name the target, so that every argument is a source. Safe after a shell glob.",
)
@merging_option("--pattern", help='An einops pattern, such as "t y x -> y x t".')
@merging_option(
    "--size",
    "sizes",
    type=parse_sizes,
    metavar="AXIS=N",
    help="The length of an axis of the pattern.",
)
@merging_option(
    "--sel",
    type=parse_labels,
    metavar="LABELS",
    help='What to take, by coordinate, ends included: "time=2021-02:2021-03,lat=30:60".',
)
@merging_option(
    "--select",
    type=parse_selection,
    metavar="SLICES",
    help='What to take, before the pattern: "0:100,::2" or "time=0:100".',
)
@click.option(
    "--shuffle",
    type=click.IntRange(min=0),
    metavar="SEED",
    help="Shuffle the first axis, after the pattern. The arrays of a group stay aligned.",
)
@click.option(
    "--apply-to",
    multiple=True,
    metavar="NAME",
    help="Change only these arrays, and copy the rest. May be repeated or hold wildcards.",
)
@click.option(
    "--drop",
    multiple=True,
    metavar="NAME",
    help="Leave these arrays out. May be repeated or hold wildcards.",
)
@merging_option(
    "--rename",
    type=parse_renaming,
    metavar="OLD=NEW",
    help="Rename arrays, as in 'module.*=*'. May be repeated.",
)
@source_options
@merging_option(
    "--chunks",
    type=parse_chunks,
    metavar="SHAPE",
    help="512,32,32 or time=-1,lat=32. -1 is a whole axis.",
)
@merging_option(
    "--shards",
    type=parse_shards,
    metavar="SHAPE",
    help="Like --chunks, for Zarr 3 shards. For a *.safetensors.index.json, 2 files or 5GB each.",
)
@merging_option(
    "--compressor",
    type=parse_by_name,
    metavar="[NAME=]CODEC",
    help="zstd, blosc, gzip or none, with settings as in zstd:9, gzip:6:shuffle or "
    "blosc:lz4:7:bitshuffle.  [default: the source's]",
)
@click.option(
    "--checksum/--no-checksum",
    default=None,
    help="crc32c in Zarr, Fletcher-32 in HDF5.  [default: as the source]",
)
@merging_option(
    "--keepbits",
    type=parse_keepbits,
    metavar="[NAME=]N",
    help="Round floating-point data to N mantissa bits, so that it compresses better.",
)
@merging_option(
    "--astype",
    type=parse_dtypes,
    metavar="[NAME=]TYPE",
    help="Cast the data: float32, or '*.weight=bfloat16'. A bare float type is for floats.",
)
@click.option("--zarr-format", type=int, metavar="2|3", help="[default: the source's, else 3]")
@click.option(
    "--levels",
    type=parse_axis,
    metavar="N|auto",
    help="An image's number of resolutions.  [default: the source's, else auto]",
)
@click.option(
    "--downsample",
    type=click.Choice(["mean", "mode", "nearest"], case_sensitive=False),
    help="How lower resolutions are made.  [default: mean; mode for labels]",
)
@merging_option("--dims", metavar="NAMES", help="Name the result's axes: z,y,x.")
@merging_option(
    "--pixel-size", type=parse_lengths, metavar="AXIS=SIZE", help="z=2um,y=0.4um,x=0.4um"
)
@merging_option("--channels", metavar="NAMES", help="Name an image's channels: DAPI,GFP.")
@click.option("--memory", metavar="SIZE", help="The budget of each process, such as 512MiB.")
@click.option(
    "--scheduler", metavar="NAME", help="threads, synchronous or a dask scheduler's address."
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start a local cluster of N processes.",
)
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"], case_sensitive=False), help="Where to rearrange."
)
@click.option("--device-memory", metavar="SIZE", help="The budget on each GPU.")
@click.option("--scratch", metavar="DIR", help="Where intermediates go.  [default: beside DST]")
@merging_option(
    "--region",
    type=parse_region,
    metavar="SLICES|auto",
    help="Write into this part of an existing Zarr array or group. auto goes by the coordinates.",
)
@merging_option(
    "--append",
    type=parse_axis,
    metavar="AXIS|DIM",
    help="Extend a Zarr array or group along this axis, skipping the steps that it holds.",
)
@click.option(
    "--template", is_flag=True, help="Write only metadata and coordinates, for --region to fill."
)
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace DST, or another job's unfinished work on it. With --append, only steps.",
)
@click.option(
    "--sync/--no-sync",
    default=True,
    help="Wait for the disk before counting anything as done.  [default: sync]",
)
@click.option(
    "--verify", is_flag=True, help="Read the result back and compare it with the sources."
)
@click.option(
    "--progress/--no-progress", default=None, help="Show a progress bar.  [default: on a terminal]"
)
@click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan or report as JSON.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing but errors.")
def copy(
    paths: Sequence[str],
    target: str | None,
    dtype: str | None,
    shape: tuple[int, ...] | None,
    offset: int,
    workers: int | None,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Copy SRC to DST, rearranged. DST's suffix gives its format.

    DST appears only once it is whole. If the job is stopped, the same command finishes it.
    """
    guessed = target is None
    paths = paths if target is None else [*paths, target]
    if len(paths) < 2:
        raise click.UsageError("give a source and a target, as in: draster copy in.zarr out.zarr")
    *sources, target = paths
    if workers and options["scheduler"]:
        raise click.UsageError("--workers starts a cluster, so it cannot go with --scheduler")
    if options["sizes"] and not options["pattern"]:
        raise click.UsageError("--size needs a --pattern")
    edits = options["pattern"] or options["select"] is not None or options["shuffle"] is not None
    if options["apply_to"] and not edits:
        raise click.UsageError("--apply-to needs a --pattern or a --select, or --shuffle")
    modes = ("region", "append", "template", "overwrite", "sync", "storage_options")
    place = Destination(target, **{name: options[name] for name in modes})
    in_place = place.in_place
    if guessed and in_place and place.append is not None:
        check_not_a_part(paths)
        guessed = False
    # Without either flag nothing is replaced, so a job that was killed as it published may end.
    guessed &= in_place or options["overwrite"] or not os.path.exists(target + WORK_SUFFIX)
    if guessed and (in_place or not options["overwrite"]):
        check_not_a_source(paths, place.storage_options)
    if not in_place and not place.is_member:
        check_suffix(paths)

    opened = read_files(typed_sources(sources), options["storage_options"], dtype, shape, offset)
    x, options = prepare_copy(opened, place, **options)
    if guessed:
        check_not_a_source(paths, place.storage_options, opened, None if in_place else x)
    if quiet:
        options["progress"] = False

    with contextlib.ExitStack() as stack:
        if workers:
            from draster.scheduling.running.cluster import local_cluster

            options["scheduler"] = stack.enter_context(local_cluster(workers, options["device"]))
        plan = draster.plan(x, target, **options)
        figures = {name: getattr(plan, name) for name in _PLAN_FIGURES if as_json}
        if dry_run:
            click.echo(json.dumps(figures) if as_json else plan)
            return
        report = plan.run()
    if as_json:
        click.echo(json.dumps(figures | dataclasses.asdict(report)))
    elif not quiet:
        resumed = f", after {report.tasks_skipped:,} of an earlier run" * bool(report.tasks_skipped)
        tasks = f"{report.tasks_run:,} task{'s' * (report.tasks_run != 1)}"
        summary = f"Wrote {plan._job.staging.target} in {report.seconds:.1f} s"
        click.echo(printable(f"{summary}: {tasks}{resumed}."))

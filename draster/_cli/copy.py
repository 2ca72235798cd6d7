"""`draster copy`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import click

import draster
from draster._api.opening import open_any
from draster._cli.sources import parse_axis, parse_extents, source_options, typed_sources
from draster._cli.terminal import printable

_PLAN_FIGURES = ("passes", "tasks", "memory_bytes", "read_bytes", "written_bytes", "scratch_bytes")


def _pairs(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise ValueError(f"{text!r} is not a list of NAME=VALUE")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _chunks(text: str) -> Any:
    if "=" in text:
        return {parse_axis(name): int(value) for name, value in _pairs(text).items()}
    return parse_extents(text)


def _index(text: str) -> Any:
    if text.strip() == "...":
        return ...
    if ":" not in text:
        return int(text)
    if text.count(":") > 2:
        raise ValueError(f"{text!r} is not a slice")
    return slice(*[int(part) if part.strip() else None for part in text.split(":")])


def _selection(text: str) -> Any:
    if "=" in text:
        return {name: _index(value) for name, value in _pairs(text).items()}
    return tuple(map(_index, text.strip(" []").split(",")))


@click.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.argument("target", metavar="DST")
@click.option("--pattern", help='An einops pattern, such as "t y x -> y x t".')
@click.option(
    "--size",
    "sizes",
    type=_pairs,
    multiple=True,
    metavar="AXIS=N",
    help="The length of an axis of the pattern.",
)
@click.option(
    "--select",
    type=_selection,
    metavar="SLICES",
    help='What to take, before the pattern: "0:100,::2" or "time=0:100".',
)
@source_options
@click.option(
    "--chunks",
    type=_chunks,
    metavar="SHAPE",
    help="512,32,32 or time=-1,lat=32. -1 is a whole axis.",
)
@click.option("--shards", type=_chunks, metavar="SHAPE", help="Like --chunks, for Zarr 3 shards.")
@click.option(
    "--compressor", metavar="NAME", help="zstd, blosc, gzip or none.  [default: the source's]"
)
@click.option("--zarr-format", type=int, metavar="2|3", help="[default: the source's, else 3]")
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
@click.option(
    "--region",
    type=_selection,
    metavar="SLICES",
    help="Write into this part of an existing Zarr array.",
)
@click.option(
    "--overwrite", is_flag=True, help="Replace DST, or another job's unfinished work on it."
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
@click.option(
    "--storage-options",
    type=json.loads,
    metavar="JSON",
    help="The endpoint and credentials for URLs.",
)
@click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan or report as JSON.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing but errors.")
def copy(
    sources: Sequence[str],
    target: str,
    pattern: str | None,
    sizes: Sequence[dict[str, str]],
    select: Any,
    names: Sequence[str],
    concat: int | str | None,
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
    if workers and options["scheduler"]:
        raise click.UsageError("--workers starts a cluster, so it cannot go with --scheduler")
    if sizes and not pattern:
        raise click.UsageError("--size needs a --pattern")
    x: Any = open_any(
        typed_sources(sources),
        names=names,
        concat=concat,
        storage_options=options["storage_options"],
        dtype=dtype,
        shape=shape,
        offset=offset,
    )
    if select is not None:
        x = x[select]
    if pattern:
        x = draster.rearrange(
            x, pattern, **{k: int(v) for pairs in sizes for k, v in pairs.items()}
        )
    if quiet:
        options["progress"] = False

    with contextlib.ExitStack() as stack:
        if workers:
            from draster.scheduling.cluster import local_cluster

            options["scheduler"] = stack.enter_context(local_cluster(workers, options["device"]))
        plan = draster.plan(x, target, **options)
        figures = {name: getattr(plan, name) for name in _PLAN_FIGURES}
        if dry_run:
            click.echo(json.dumps(figures) if as_json else plan)
            return
        report = plan.run()
    if as_json:
        click.echo(json.dumps(figures | dataclasses.asdict(report)))
    elif not quiet:
        resumed = f", after {report.tasks_skipped:,} of an earlier run" * bool(report.tasks_skipped)
        summary = f"Wrote {plan._job.staging.target} in {report.seconds:.1f} s"
        click.echo(printable(f"{summary}: {report.tasks_run:,} tasks{resumed}."))

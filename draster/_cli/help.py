"""The help of `draster copy`: its options by purpose, and examples."""

from __future__ import annotations

import click

# An option that is not listed here is shown last.
_SECTIONS = {
    "Choosing sources": "--name --drop --concat --dtype --shape --offset --storage-options",
    "Rearranging": "--sel --select --pattern --size --apply-to --shuffle --rename",
    "Chunks and encoding": (
        "--chunks --shards --compressor --checksum --keepbits --astype --zarr-format"
    ),
    "Images": "--levels --downsample --dims --pixel-size --channels",
    "The target": "--target --append --template --region --overwrite --sync --verify",
    "Memory and workers": "--memory --scratch --workers --scheduler --device --device-memory",
    "Output": "--dry-run --progress --json --quiet --traceback",
}
_EXAMPLES = {
    "Join NetCDF files, in chunks that suit time series": (
        "'era5_*.nc' era5.zarr --concat time --chunks time=-1,lat=32,lon=32"
    ),
    "Add a day to an archive": "today.nc archive.zarr --append time",
    "Cut out a summer over Europe": (
        "archive.zarr summer.nc --sel time=2021-06:2021-08,lat=35:70,lon=-10:40"
    ),
    "Make a pyramid of planes": "'planes/z{z}_c{c}.tif' volume.ome.zarr",
    "Shuffle rows in 2 GiB of memory": "tokens.npy shuffled.npy --shuffle 0 --memory 2GiB",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [one for one in self.get_params(ctx) if isinstance(one, click.Option)]
        records = {one.opts[0]: row for one in options if (row := one.get_help_record(ctx))}
        with formatter.section("Examples"):
            for job, arguments in _EXAMPLES.items():
                formatter.write(f"  # {job}\n  draster copy {arguments}\n")
        for title, flags in _SECTIONS.items():
            rows = [records.pop(flag) for flag in flags.split() if flag in records]
            with formatter.section(title):
                formatter.write_dl(rows + (list(records.values()) if title == "Output" else []))

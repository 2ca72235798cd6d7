"""`draster demo`: a corner turn of made-up data, several times larger than its budget."""

from __future__ import annotations

import contextlib
import math
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import numpy as np

import draster

MiB = 2**20
_SHAPE = (1024, 512, 512)  # 1 GiB of maps, one chunk each
_MEMORY_BYTES = 256 * MiB
_PATTERN, _CHUNKS = "t y x -> y x t", (32, 32, -1)


@click.command()
def demo() -> None:
    """Make 1 GiB of maps, turn them into time series in 256 MiB, check them and clean up."""
    import zarr

    steps, rows, columns = _SHAPE
    nbytes = math.prod(_SHAPE) * 4
    # Each value is its own position, so a misplaced one cannot go unnoticed.
    first_map = np.arange(rows * columns, dtype="uint32").reshape(rows, columns)
    offsets = np.arange(steps, dtype="uint32") * first_map.size
    with tempfile.TemporaryDirectory(prefix="draster-demo-") as folder:
        source, target = Path(folder, "maps.zarr"), Path(folder, "series.zarr")
        click.echo(f"Making {nbytes // MiB} MiB of maps, {_SHAPE}, in {folder}")
        maps = zarr.create_array(
            source, shape=_SHAPE, chunks=(1, rows, columns), dtype="uint32", compressors=None
        )
        for step in range(0, steps, 8):
            maps[step : step + 8] = offsets[step : step + 8, None, None] + first_map

        click.echo(f'Rearranging "{_PATTERN}" into chunks of {_CHUNKS}:')
        with peak_growth() as peak_bytes:
            series = draster.rearrange(draster.open(source), _PATTERN)
            plan = draster.plan(series, target, chunks=_CHUNKS, memory=_MEMORY_BYTES)
            click.echo(f"\n{plan}\n")
            report = plan.run()
        click.echo(f"Time: {report.seconds:.1f} s ({nbytes / MiB / report.seconds:.0f} MiB/s)")
        click.echo(f"Peak memory: {peak_bytes() // MiB} MiB of a {_MEMORY_BYTES // MiB} MiB budget")

        result = zarr.open_array(target, mode="r")
        for row in range(0, rows, _CHUNKS[0]):
            band = slice(row, row + _CHUNKS[0])
            if not np.array_equal(result[band], first_map[band, :, None] + offsets):
                raise click.ClickException(f"the result is wrong in rows {row} and on")
        click.echo("Checked with zarr-python: every value is right.")


@contextlib.contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Gives a function for the most that resident memory has grown, sampled every 2 ms."""
    import psutil

    process, finished = psutil.Process(), threading.Event()
    start = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: peak - start
    finally:
        finished.set()
        watcher.join()

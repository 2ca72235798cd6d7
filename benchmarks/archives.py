"""Append a year, a day at a time, beside xarray's `to_zarr(append_dim=...)`.

    python -m benchmarks.archives [--days 365] [--steps 1] [--folder DIR]

Both start from copies of one store and take turns, day by day. "synced" is our default, and
xarray followed by `os.sync()`; "unsynced" is `sync=False`, and xarray alone.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import xarray as xr

import draster as dr

GRID = (181, 360)
# In days. The tenth and the last append are timed as the median of five, so a chunk or shard of
# five days is equally full in both.
LAYOUTS = {
    "a chunk a day": (1, None),
    "chunks of 5 days": (5, None),
    "shards of 5 days": (1, 5),
    "shards of 30 days": (1, 30),
}


def day(number: int, steps: int) -> xr.Dataset:
    """Return two smooth maps with noise for each step."""
    rng = np.random.default_rng(number)
    lat, lon = np.linspace(90, -90, GRID[0]), np.arange(GRID[1], dtype=float)
    smooth = 280 + 20 * np.cos(np.radians(lat))[:, None] + np.sin(np.radians(lon))
    hours = 24 * number + np.arange(steps) * (24 // steps)
    maps = {
        name: (("time", "lat", "lon"), (smooth + rng.normal(size=(steps, *GRID))).astype("f4"))
        for name in ("t2m", "d2m")
    }
    times = np.datetime64("2021-01-01", "ns") + hours * np.timedelta64(1, "h")
    return xr.Dataset(maps, {"time": times, "lat": lat, "lon": lon})


def measure(folder: Path, days: int, steps: int, layout: str, sync: bool) -> list[list[float]]:
    """Return the seconds of each of our appends, and of each of xarray's."""
    chunk, shard = LAYOUTS[layout]
    ours, theirs = folder / "ours.zarr", folder / "theirs.zarr"
    shards = shard and {"time": shard * steps, "lat": -1, "lon": -1}
    chunks = {"time": chunk * steps, "lat": -1, "lon": -1}
    dr.store(day(0, steps), ours, append="time", chunks=chunks, shards=shards)
    shutil.copytree(ours, theirs)

    def with_xarray(new: xr.Dataset) -> None:
        new.to_zarr(theirs, append_dim="time")
        if sync:
            os.sync()

    appends = [lambda new: dr.store(new, ours, append="time", sync=sync), with_xarray]
    seconds: list[list[float]] = [[], []]
    os.sync()
    for number in range(1, days):
        new = day(number, steps)
        for append, taken in zip(appends, seconds, strict=True):
            started = time.perf_counter()
            append(new)
            taken.append(time.perf_counter() - started)
    expected = xr.concat([day(number, steps) for number in range(days)], "time")
    for store in (ours, theirs):
        xr.testing.assert_equal(xr.open_zarr(store, chunks=None), expected)
        shutil.rmtree(store)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=365, help="at least 20")
    parser.add_argument("--steps", type=int, default=1, choices=[1, 4, 24], help="in a day")
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--folder", help="where the stores go")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="zarr")
    print("| Layout | | A day, ms | xarray, ms | xarray / ours (≥ 2) | Last / tenth (≤ 1.5) |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for layout in options.layout or LAYOUTS:
            for sync in (True, False):
                ours, theirs = measure(Path(folder), options.days, options.steps, layout, sync)
                usual, peer = statistics.median(ours), statistics.median(theirs)
                growth = statistics.median(ours[-5:]) / statistics.median(ours[6:11])
                print(
                    f"| {layout} | {'synced' if sync else 'unsynced'} | {1000 * usual:.1f} | "
                    f"{1000 * peer:.1f} | {peer / usual:.2f} | {growth:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

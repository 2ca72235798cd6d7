"""Daily data for the tests of archives, in which no two values are equal."""

from pathlib import Path

import numpy as np
import xarray as xr

from tests.support import arange


def days(start, stop, steps=1):
    count = stop * steps
    time = np.datetime64("2021-01-01", "ns") + np.arange(count) * np.timedelta64(24 // steps, "h")
    variables = {
        "t2m": (("time", "lat", "lon"), arange(count, 4, 5, dtype="f4") + 1, {"units": "K"}),
        "rain": (("lon", "time"), arange(count, 5).T + 1),
        "height": (("lat", "lon"), arange(4, 5, dtype="f8")),
    }
    coords = {"time": time, "lat": [10.0, 10.1, 10.2, 10.3], "lon": np.arange(10, 15)}
    return xr.Dataset(variables, coords).isel(time=slice(start * steps, None))


def opened(store, **options):
    return xr.open_zarr(store, chunks=None, **options).load()


def files(folder):
    """Each file's content and time of change, by its path."""
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): (p.read_bytes(), p.stat().st_mtime_ns) for p in paths}

"""The climate and microscopy jobs, beside their codec floor and xarray with dask.

Each run is a new process. Its time leaves imports out and counts opening the files; its peak
memory counts everything that the process loads for the job.

    python -m benchmarks.real_files [JOB...] [--tools floor,draster] [--repeat 3]
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))
MEMORY = "512MiB"
CHECK_EVERY = 13  # planes; every chunk of a result is still decoded and compared in part


@functools.cache
def _smooth(shape):
    y, x = np.ogrid[: shape[0], : shape[1]]
    return (np.sin(y / 57) * np.cos(x / 83) + np.sin((x + 2 * y) / 211)).astype("f4")


def _field(shape, scale, number):
    """Drifting structure under fresh noise, so that it compresses about as measurements do."""
    noise = np.random.default_rng(number).standard_normal(shape, "f4")
    return scale * np.roll(_smooth(shape), number, 1) + noise


@dataclass
class Climate:
    """Hourly global maps of two variables, a file a day, into time series."""

    codec: str  # of the target; the sources are shuffled and deflated
    days: int = 11
    grid = (721, 1440)
    names = ("t2m", "d2m")
    chunks = (264, 32, 32)

    @property
    def nbytes(self):
        return self.days * 24 * len(self.names) * 4 * self.grid[0] * self.grid[1]

    def plane(self, name, hour):
        field = _field(self.grid, 60, hour + 1000 * self.names.index(name))
        return np.round(field * 32) / 256 + 280

    def write(self, folder, day):
        import netCDF4

        with netCDF4.Dataset(folder / f"{day}.nc", "w") as file:
            for dim, length in {"time": None, "lat": self.grid[0], "lon": self.grid[1]}.items():
                file.createDimension(dim, length)
                file.createVariable(dim, "f8", dim)[:] = np.arange(length or 24)
            file["time"][:] += 24 * day
            file["time"].units = "hours since 2020-01-01"
            for name in self.names:
                options = {"zlib": True, "complevel": 1, "chunksizes": (1, *self.grid)}
                variable = file.createVariable(name, "f4", ("time", "lat", "lon"), **options)
                for hour in range(24):
                    variable[hour] = self.plane(name, 24 * day + hour)

    def parts(self):
        return range(self.days)

    def command(self, folder):
        options = ["--concat", "time", "--chunks", "time=-1,lat=32,lon=32"]
        return [f"{folder}/*.nc", *options, *["--compressor", "zstd"] * (self.codec == "zstd")]

    def decoded(self, folder, day):
        import h5py
        import imagecodecs

        with h5py.File(folder / f"{day}.nc") as file:
            for name in self.names:
                for hour in range(24):
                    _, data = file[name].id.read_direct_chunk((hour, 0, 0))
                    planes = np.frombuffer(imagecodecs.deflate_decode(data), "u1").reshape(4, -1)
                    yield np.stack(planes, axis=1)

    def in_xarray(self, folder):
        import xarray as xr

        paths = [folder / f"{day}.nc" for day in self.parts()]
        options = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
        dataset = xr.open_mfdataset(
            paths, combine="nested", concat_dim="time", chunks={"time": 24}, **options
        )
        return dataset.drop_encoding().chunk(time=-1, lat=64, lon=-1)

    def check(self, target):
        import zarr

        for name in self.names:
            stored = zarr.open_array(Path(target, name))
            assert stored.chunks == self.chunks
            hours = range(0, 24 * self.days, CHECK_EVERY)
            for hour, plane in zip(hours, stored[::CHECK_EVERY], strict=True):
                assert np.array_equal(plane, self.plane(name, hour))


@dataclass
class Microscopy:
    """One TIFF a plane, into a volume for each time point."""

    compression: str | None  # of the sources; the target is zstd
    times: int = 7
    codec = "zstd"
    grid = (2048, 2048)
    names = ("scan",)
    chunks = (1, 40, 256, 256)

    @property
    def nbytes(self):
        return self.times * 40 * 2 * self.grid[0] * self.grid[1]

    def plane(self, number):
        return (_field(self.grid, 20, number) * 8 + 900).astype("u2")

    def write(self, folder, number):
        import tifffile

        tifffile.imwrite(folder / f"{number}.tif", self.plane(number), compression=self.compression)

    def parts(self):
        return range(self.times * 40)

    def command(self, folder):
        pattern = ["--pattern", "(t z) y x -> t z y x", "--size", "z=40"]
        return [f"{folder}/*.tif", *pattern, "--chunks", "1,40,256,256", "--compressor", "zstd"]

    def decoded(self, folder, number):
        import tifffile

        yield tifffile.imread(folder / f"{number}.tif", maxworkers=1)

    def in_xarray(self, folder):
        import dask
        import dask.array as da
        import tifffile
        import xarray as xr

        read = dask.delayed(functools.partial(tifffile.imread, maxworkers=1))
        planes = [da.from_delayed(read(folder / f"{n}.tif"), self.grid, "u2") for n in self.parts()]
        stack = da.stack(planes).reshape(self.times, 40, *self.grid).rechunk((1, 40, 256, -1))
        return xr.Dataset({"scan": (("t", "z", "y", "x"), stack)})

    def check(self, target):
        import zarr

        stored = zarr.open(target, mode="r")
        stored = stored["scan"] if isinstance(stored, zarr.Group) else stored
        assert stored.chunks == self.chunks
        for t in range(self.times):
            for z, plane in zip(range(t, 40, CHECK_EVERY), stored[t, t::CHECK_EVERY], strict=True):
                assert np.array_equal(plane, self.plane(40 * t + z))


JOBS = {
    "climate": Climate("gzip"),
    "climate-zstd": Climate("zstd"),
    "microscopy": Microscopy(None),
    "microscopy-deflate": Microscopy("zlib"),
}


def floor(job, folder, target):
    """One decode and one encode on every core, with the fastest codecs and no rearranging."""
    import h5py  # noqa: F401
    import imagecodecs
    import numcodecs
    import tifffile  # noqa: F401

    gzip = functools.partial(imagecodecs.deflate_encode, level=1)
    encode = gzip if job.codec == "gzip" else numcodecs.Zstd().encode

    def recode(part):
        for number, values in enumerate(job.decoded(folder, part)):
            Path(target, f"{part}-{number}").write_bytes(encode(values))

    def run():
        os.mkdir(target)
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(recode, job.parts()))

    return run


def draster(job, folder, target):
    from draster._cli import commands

    def copy(source, *options, target):
        arguments = [source, str(target), *options, "--memory", MEMORY, "--no-sync", "--quiet"]
        commands(["copy", *arguments], standalone_mode=False)

    with tempfile.TemporaryDirectory() as warm:  # loads the libraries and the kernels
        first = str(next(folder.glob("0.*")))
        copy(first, "--select", "0:1,0:8", target=Path(warm, "out.zarr"))
    return lambda: copy(*job.command(folder), target=target)


def xarray(job, folder, target):
    """With dask blocks of many whole chunks, and no limit on its memory."""
    import dask.array  # noqa: F401
    import netCDF4  # noqa: F401
    import xarray  # noqa: F401
    from zarr.codecs import GzipCodec, ZstdCodec

    codec = GzipCodec(level=1) if job.codec == "gzip" else ZstdCodec()
    encoding = {name: {"chunks": job.chunks, "compressors": codec} for name in job.names}
    return lambda: job.in_xarray(folder).to_zarr(target, encoding=encoding)


TOOLS = {tool.__name__: tool for tool in (floor, draster, xarray)}


def resident_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def child(name, tool, folder, target):
    before = resident_mib("VmRSS")
    run = TOOLS[tool](JOBS[name], Path(folder), target)
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "peak": resident_mib("VmHWM") - before}))


def measure(name, tool, sources, check):
    for path in sources.iterdir():  # into the page cache
        path.read_bytes()
    with tempfile.TemporaryDirectory(dir=sources.parent) as folder:
        target = Path(folder, "out.zarr")
        command = [sys.executable, "-m", __spec__.name, "--child", name, tool, sources, target]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        if check and tool != "floor":
            JOBS[name].check(target)
    os.sync()
    return result


def sources_of(job, folder):
    """The job's files, which are made once for each folder."""
    sources = folder / ("netcdf" if isinstance(job, Climate) else f"tiff-{job.compression}")
    if not sources.exists():
        making = sources.with_suffix(".unfinished")
        shutil.rmtree(making, ignore_errors=True)
        making.mkdir(parents=True)
        with ProcessPoolExecutor(CORES) as pool:
            list(pool.map(functools.partial(job.write, making), job.parts()))
        making.rename(sources)
        os.sync()
    return sources


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--repeat", type=int, default=3, help="runs of draster and the floor")
    parser.add_argument("--peer-repeat", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keeps the sources between runs")
    options = parser.parse_args()
    tools = options.tools.split(",")
    print(f"Seconds (peak resident growth, MiB); the best of the runs. Budget {MEMORY}.\n")
    print("| Job | GiB | " + " | ".join(tools) + " | draster / floor | xarray / draster |")
    print("|---" * (len(tools) + 4) + "|")
    for name in options.jobs:
        runs = {tool: [] for tool in tools}
        with tempfile.TemporaryDirectory() as folder:
            sources = sources_of(JOBS[name], options.folder or Path(folder))
            for turn in range(max(options.repeat, options.peer_repeat)):
                for tool in tools:
                    if turn < (
                        options.repeat if tool in ("floor", "draster") else options.peer_repeat
                    ):
                        runs[tool].append(measure(name, tool, sources, not turn))
        best = {tool: min(run["seconds"] for run in runs[tool]) for tool in tools if runs[tool]}
        cells = [f"{best[t]:.1f} ({max(run['peak'] for run in runs[t]):.0f})" for t in best]
        cells += [
            f"{best[a] / best[b]:.2f}" if a in best and b in best else ""
            for a, b in (("draster", "floor"), ("xarray", "draster"))
        ]
        print(
            f"| {name} | {JOBS[name].nbytes / 2**30:.2f} | " + " | ".join(cells) + " |", flush=True
        )


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()

"""The jobs that people run with default settings: their data, and each tool's way to do them.

A tool takes a case, a source and a target, imports what it needs, and returns the work to time.
"""

import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, ZstdCodec

MiB = 2**20
CORES = len(os.sched_getaffinity(0))
SIDE = 1024


def maps(start, stop, band=slice(None)):
    """Smooth float32 maps with noise, which Blosc's LZ4 shrinks to about three fifths."""
    y, x = np.ogrid[0 : 6 : SIDE * 1j, 0 : 9 : SIDE * 1j]
    smooth = (280 + 15 * np.sin(y) * np.cos(x)).astype("f4")[band]
    noise = np.random.default_rng(0).normal(0, 0.3, (SIDE, 2 * SIDE)).astype("f4")[band]
    out = np.empty((stop - start, *smooth.shape), "f4")
    for row, t in zip(out, range(start, stop), strict=True):
        np.add(smooth + np.float32(math.sin(t / 58)), noise[:, t * 7 % SIDE :][:, :SIDE], row)
    return out


def counts(start, stop, band=slice(None)):
    """The same as a camera's uint16."""
    return ((maps(start, stop, band) - 260) * 40).astype("u2")


@dataclass(frozen=True)
class Case:
    goal: str
    rivals: tuple
    steps: int = 256
    values: object = maps
    source: dict = field(default_factory=dict)  # arguments of zarr.create_array
    options: dict | None = None  # of draster.store; None to read into memory
    memory: int | None = 256 * MiB
    suffix: str = ".zarr"
    target_suffix: str = ".zarr"

    @property
    def shape(self):
        return (self.steps, SIDE, SIDE)

    @property
    def nbytes(self):
        return self.steps * self.values(0, 1).nbytes

    @property
    def chunks(self):
        """Those of the target."""
        chunks = self.options.get("chunks", self.source.get("chunks"))
        return tuple(n if c == -1 else c for c, n in zip(chunks, self.shape, strict=True))

    def make(self, path):
        dtype = self.values(0, 1).dtype
        array = zarr.create_array(path, shape=self.shape, dtype=dtype, **self.source)
        for start in range(0, self.steps, 32):
            array[start : start + 32] = self.values(start, min(start + 32, self.steps))

    def open(self, path):
        return zarr.open_array(path, mode="r")

    def check(self, result):
        """Compare every value or, of a long array, an eighth of the rows of chunks."""
        result = result if self.options is None else self.open(result)
        rows = 256 if self.steps <= 256 else 32
        starts = np.random.default_rng(0).permutation(range(0, SIDE, rows))[:4].tolist()
        for band in (slice(row, row + rows) for row in starts):
            if not np.array_equal(result[:, band], self.values(0, self.steps, band)):
                raise SystemExit(f"wrong values in rows {band}")


class NetcdfCase(Case):
    def make(self, path):
        import netCDF4

        with netCDF4.Dataset(path, "w") as file:
            for name, length in zip("tyx", self.shape, strict=True):
                file.createDimension(name, length)
            options = {"zlib": True, "complevel": 4, "shuffle": True, "chunksizes": (1, SIDE, SIDE)}
            file.createVariable("v", "f4", tuple("tyx"), **options)[:] = self.values(0, self.steps)

    def open(self, path):
        import h5py

        return zarr.open_array(f"{path}/v") if os.path.isdir(path) else h5py.File(path)["v"]


class TensorsCase(Case):
    """Tensors of 1 to 64 KiB."""

    def tensors(self):
        rng = np.random.default_rng(0)
        return {f"layer.{n}.weight": rng.random((1 << n % 7, 256), "f4") for n in range(self.steps)}

    @property
    def nbytes(self):
        return sum(1024 << n % 7 for n in range(self.steps))

    def make(self, path):
        from safetensors.numpy import save_file

        save_file(self.tensors(), path)

    def check(self, path):
        from safetensors.numpy import load_file

        found, expected = load_file(path), self.tensors()
        if found.keys() != expected.keys() or any((found[k] != expected[k]).any() for k in found):
            raise SystemExit("wrong tensors")


def draster(case, source, target):
    import draster as dr

    dr.permute_dims(np.zeros((8192, 4096), "f4"), (1, 0))  # small arrays would not load the kernels

    def job(source, target, **options):
        x = dr.open(source) if case.suffix == ".zarr" else dr.open_group(source)
        if case.options is None:
            return x.compute()
        dr.store(x, target, memory=case.memory, **options)

    job(f"{source}.small{case.suffix}", f"{target}.small{case.target_suffix}")  # loads libraries
    return lambda: job(source, target, **case.options or {})


def cp(case, source, target):
    def run():
        subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)
        os.sync()

    return run


def dask(case, source, target):
    """It has no budget, and holds the whole array."""
    import dask.array as da

    def run():
        old = zarr.open_array(source, mode="r")
        options = {"shape": old.shape, "dtype": old.dtype, "compressors": old.compressors}
        new = zarr.create_array(target, chunks=case.chunks, **options)
        x = da.from_zarr(old, chunks=(32, SIDE, SIDE)).rechunk((-1, 128, SIDE))
        da.store(x, new, lock=False)
        os.sync()

    return run


def _by_shards(case, read, write):
    """Copy a shard at a time on each core. Without `write`, read the whole array at once."""
    if write is None:
        return read(...)
    cell = case.options["shards"]
    corners = np.ndindex(*[-(-n // c) for n, c in zip(case.shape, cell, strict=True)])
    boxes = [
        tuple(
            slice(i * c, min((i + 1) * c, n)) for i, c, n in zip(at, cell, case.shape, strict=True)
        )
        for at in corners
    ]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda box: write(box, read(box)), boxes))


def _like(case, source, target):
    old = zarr.open_array(source, mode="r")
    options = {"shape": old.shape, "dtype": old.dtype, "compressors": old.compressors}
    return zarr.create_array(target, **options, **case.options)


def tensorstore(case, source, target):
    """It flushes each file, as draster does."""
    import tensorstore as ts

    def opened(path):
        return ts.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()

    def run():
        old, write = opened(source), None
        if case.options:
            _like(case, source, target)
            new = opened(target)
            write = lambda box, values: new[box].write(values).result()  # noqa: E731
        return _by_shards(case, lambda box: old[box].read().result(), write)

    return run


def zarrs(case, source, target):
    import zarrs  # noqa: F401

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})

    def run():
        new = case.options and _like(case, source, target)
        old = zarr.open_array(source, mode="r")
        values = _by_shards(case, old.__getitem__, case.options and new.__setitem__)
        if case.options:
            os.sync()
        return values

    return run


def nccopy(case, source, target):
    """To NetCDF, with a chunk cache that holds the array: it is far slower with less."""
    chunks = ",".join(f"{dim}/{n}" for dim, n in zip("tyx", case.chunks, strict=True))
    cache = ["-h", str(2 * case.nbytes), "-e", "10007", "-m", "64M"]

    def run():
        subprocess.run(["nccopy", *cache, "-c", chunks, source, target], check=True)
        os.sync()

    return run


def xarray(case, source, target):
    """With dask, and the source's shuffle and deflate."""
    import xarray as xr

    codecs = {"filters": [numcodecs.Shuffle(4)], "compressors": numcodecs.Zlib(4)}

    def run():
        dataset = xr.open_dataset(source, chunks={"t": 32}).chunk({"t": -1, "y": 128})
        dataset.v.encoding = {"chunks": case.chunks, **codecs}
        dataset.to_zarr(target, zarr_format=2)
        os.sync()

    return run


def safetensors(case, source, target):
    """Load and save, then wait for the disk as draster does."""
    from safetensors.numpy import load_file, save_file

    def run():
        save_file(load_file(source), target)
        os.sync()

    return run


_MAPS, _SERIES = {"chunks": (1, SIDE, SIDE)}, {"chunks": (-1, 32, 32)}
_RAW = {**_MAPS, "compressors": None}
_LZ4 = {**_MAPS, "compressors": BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")}
_TWO = {"chunks": (8, 256, 256), "zarr_format": 2, "compressors": numcodecs.Zstd(1)}
_SHARDED = {"shards": (32, SIDE, SIDE), "zarr_format": 3}
_TENSORS = {"suffix": ".safetensors", "target_suffix": ".safetensors", "options": {}}

CASES = {
    "D1": Case("1.25", (cp,), source=_RAW, options=_SERIES),
    "D1-20GiB": Case("1.25", (cp,), 5120, source=_RAW, options=_SERIES, memory=None),
    "D2": Case("0.5", (dask,), source=_LZ4, options=_SERIES),
    "D3": Case("1.3", (cp,), source=_TWO, options=_SHARDED),
    "netcdf": NetcdfCase("1", (nccopy, xarray), 64, options=_SERIES, suffix=".nc"),
    "tensors": TensorsCase("1.5", (safetensors,), 5000, **_TENSORS),
}
for _size, _old, _new in [
    ("4KiB", (2, 32, 32), (8, 16, 16)),
    ("32KiB", (4, 64, 64), (16, 32, 32)),
    ("256KiB", (8, 128, 128), (32, 64, 64)),
]:
    _source = {"chunks": _old, "shards": (32, 256, 256), "compressors": ZstdCodec(level=1)}
    for _name, _options in [
        ("read", None),
        ("rechunk", {"chunks": _new, "shards": (32, 256, 256)}),
    ]:
        CASES[f"D4-{_name}-{_size}"] = Case(
            "1", (tensorstore, zarrs), 96, counts, _source, _options
        )

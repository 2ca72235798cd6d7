"""A volume of uint16 to an OME-Zarr of four levels: draster beside its rivals and the codec alone.

Each run is a new process, with a warm cache. Times leave imports out. draster has 256 MiB and its
default chunks; the others get the same chunks, and all the memory that they want.

    python -m benchmarks.pyramids [--mib 2048] [--repeat 2] [--tenfold] [--tools ...] [--codecs ...]
"""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import BloscCodec, ZstdCodec

from benchmarks.default_cases import CORES, SIDE, MiB, counts
from benchmarks.out_of_core import files, resident_mib, set_cache, touch_free_memory

LEVELS, CHUNKS, DIMS = 4, (64, 128, 128), ("z", "y", "x")
CODECS = {
    "zstd": ZstdCodec(level=3),
    "lz4": BloscCodec(cname="lz4", clevel=5, shuffle="shuffle", typesize=2),
}
FACTORS = [dict.fromkeys(DIMS, 2**level) for level in range(1, LEVELS)]


def draster(source, target, codec):
    import draster as dr

    options = {"levels": LEVELS, "dims": DIMS, "compressor": CODECS[codec], "memory": 256 * MiB}
    # The wait for the disk is timed apart, in the same way for every tool.
    dr.store(np.load(source, "r")[:16, :], f"{target}.first.ome.zarr", sync=False, **options)
    return lambda: dr.store(dr.open(source), target, sync=False, **options)


def encoding(source, target, codec):
    """Only the codec, on every core, for chunks that already lie in memory."""
    import imagecodecs
    import numcodecs

    import draster as dr

    numcodecs.blosc.use_threads = False
    encode = {
        "zstd": lambda chunk: imagecodecs.zstd_encode(chunk, 3),  # the latest release of it
        "lz4": numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE).encode,
    }[codec]
    chunks, level = [], np.load(source, "r")
    for _ in range(LEVELS):
        for corner in itertools.product(*map(range, (0, 0, 0), level.shape, CHUNKS)):
            chunks.append(level[*map(slice, corner, np.add(corner, CHUNKS))].copy())
        level = dr.downsample(level, 2)
    return lambda: sum(ThreadPoolExecutor(CORES).map(lambda chunk: len(encode(chunk)), chunks))


def tensorstore(source, target, codec):
    import tensorstore as ts

    def run():
        level, writes = ts.array(np.load(source, "r"), copy=False), []
        for number in range(LEVELS):
            if number:
                level = ts.array(ts.downsample(level, [2] * 3, "mean").read().result(), copy=False)
            metadata = {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": CHUNKS}},
                "codecs": ["bytes", CODECS[codec].to_dict()],
            }
            spec = {
                "driver": "zarr3",
                "kvstore": f"file://{target}/{number}",
                "metadata": metadata,
                "context": {"file_io_sync": False, "file_io_locking": {"mode": "none"}},
            }
            array = ts.open(spec, create=True, dtype="uint16", shape=level.shape).result()
            writes.append(array.write(level, can_reference_source_data_indefinitely=True))
        for write in writes:
            write.result()

    return run


def acquire_zarr(source, target, codec):
    import acquire_zarr as aqz

    def run():
        data, space = np.load(source, "r"), aqz.DimensionType.SPACE
        compression = aqz.CompressionSettings(
            compressor=aqz.Compressor.ZSTD if codec == "zstd" else aqz.Compressor.BLOSC1,
            codec=aqz.CompressionCodec.ZSTD if codec == "zstd" else aqz.CompressionCodec.BLOSC_LZ4,
            level=3 if codec == "zstd" else 5,
            shuffle=int(codec == "lz4"),
        )
        dimensions = [
            aqz.Dimension(name=d, kind=space, array_size_px=n, chunk_size_px=c, shard_size_chunks=1)
            for d, n, c in zip(DIMS, data.shape, CHUNKS, strict=True)
        ]
        array = aqz.ArraySettings(
            dimensions=dimensions,
            data_type=np.uint16,
            compression=compression,
            downsampling_method=aqz.DownsamplingMethod.MEAN,
            max_levels=LEVELS - 1,
        )
        stream = aqz.ZarrStream(aqz.StreamSettings(store_path=target, arrays=[array]))
        stream.append(data)
        stream.close()

    return run


def _dask_array(source):
    import dask.array as da

    # Chunks of several of the target's, which suits both tools better than one.
    return da.from_array(np.load(source, "r"), (2 * CHUNKS[0], 2 * CHUNKS[1], 512), name=False)


def ngff_zarr(source, target, codec):
    import ngff_zarr as nz

    def run():
        image = nz.to_ngff_image(_dask_array(source), DIMS)
        method = nz.Methods.DASK_BIN_SHRINK  # its fastest mean
        levels = nz.to_multiscales(image, FACTORS, method, chunks=CHUNKS, cache=False)
        nz.to_ngff_zarr(target, levels, version="0.5", compressors=[CODECS[codec]])

    return run


def ome_zarr(source, target, codec):
    import ome_zarr.utils  # noqa: F401  (which it would import while it is timed)
    from ome_zarr.writer import write_image

    options = {"chunks": CHUNKS, "compressors": [CODECS[codec]]}
    return lambda: write_image(
        _dask_array(source),
        target,
        FACTORS,
        method="local_mean",
        axes="zyx",
        storage_options=options,
    )


TOOLS = {
    tool.__name__: tool
    for tool in (draster, encoding, tensorstore, acquire_zarr, ngff_zarr, ome_zarr)
}


def check(source, target, exact):
    """Compare a sample of each level with TensorStore's. Rivals may round in other ways."""
    import tensorstore as ts

    levels = [zarr.open_array(path.parent) for path in Path(target).rglob("zarr.json")
              if json.loads(path.read_text())["node_type"] == "array"]  # fmt: skip
    levels.sort(key=lambda level: -level.size)
    if len(levels) != LEVELS or levels[0].chunks != CHUNKS:
        raise SystemExit(f"{target} has {len(levels)} levels, in chunks of {levels[0].chunks}")
    data = np.load(source, "r")
    for start in sorted({0, len(data) // 128 * 64, len(data) - 64}):
        expected = data[start : start + 64]
        for number, level in enumerate(levels):
            if not exact and level.shape[0] != len(data) >> number:
                break  # acquire-zarr stops halving an axis that is one chunk long
            found = level[start >> number : start + 64 >> number]
            if np.abs(found - expected.astype("i4")).max() > (0 if exact else 2 * number):
                raise SystemExit(f"wrong values in level {number} of {target}")
            expected = ts.downsample(ts.array(expected), [2] * 3, "mean").read().result()


def child(tool, source, target, codec, checks):
    run = TOOLS[tool](source, target, codec)
    touch_free_memory(os.path.getsize(source) + 256 * MiB, Path(target).parent)
    set_cache(Path(source), cold=False)
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start, cpu = resident_mib("VmRSS"), time.perf_counter(), time.process_time()
    run()
    figures = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu}
    os.sync()
    figures |= {"synced": time.perf_counter() - start, "peak": resident_mib("VmHWM") - before}
    if checks == "True" and tool != "encoding":
        check(source, target, exact=tool in ("draster", "tensorstore"))
    stored_bytes = sum(file.stat().st_size for file in files(Path(target)))
    print(json.dumps({**figures, "size": stored_bytes / os.path.getsize(source)}))


def measure(tool, source, codec, checks):
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        words = map(str, [tool, source, f"{folder}/result.ome.zarr", codec, checks])
        command = [sys.executable, "-m", __spec__.name, "--child", *words]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(output.splitlines()[-1])


def made(folder, mib):
    """Return a .npy file of a camera's planes, of 2 MiB each."""
    if not (path := Path(folder, f"volume-{mib}.npy")).exists():
        data = np.lib.format.open_memmap(path, "w+", "u2", (mib // 2, SIDE, SIDE))
        for start in range(0, len(data), 32):
            data[start : start + 32] = counts(start, start + 32)
    return path


def report(label, runs, limit=None):
    best = {key: min(run[key] for run in runs) for key in ("seconds", "synced", "cpu")}
    ratio = f"{best['seconds'] / min(run['seconds'] for run in limit):.2f}" if limit else ""
    cells = [f"{best[key]:.2f}" for key in best]
    cells += [ratio, f"{max(run['peak'] for run in runs):.0f}", f"{runs[0]['size']:.2f}"]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size: a multiple of 128")
    parser.add_argument("--repeat", type=int, default=2)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    parser.add_argument("--tenfold", action="store_true", help="draster at ten times the size too")
    parser.add_argument("--folder", help="keep the sources here, for the next run")
    parser.add_argument("--no-check", dest="check", action="store_false")
    options = parser.parse_args()
    tools = [t for t in options.tools if t == "encoding" or importlib.util.find_spec(t)]
    for tool in sorted(set(options.tools) - set(tools)):
        print(f"Skipped: {tool} is not installed.")
    print("The best of the runs. The goal: at most 1.2 times the encoding, and ahead of all.\n")
    print("| Tool | Seconds | Until on disk | CPU seconds | Over encoding | Peak MiB | Size |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        source = made(options.folder or folder, options.mib)
        for codec in options.codecs:
            runs = {tool: [] for tool in tools}
            for turn, tool in itertools.product(range(options.repeat), tools):
                try:
                    runs[tool].append(measure(tool, source, codec, options.check and not turn))
                except subprocess.CalledProcessError:
                    if tool == "draster":
                        raise
                    print(f"| {tool}, {codec} | failed |")
            for tool in filter(runs.get, tools):
                report(f"{tool}, {codec}", runs[tool], runs.get("encoding"))
        if options.tenfold:
            source = made(options.folder or folder, 10 * options.mib)
            report("draster, lz4, tenfold", [measure("draster", source, "lz4", options.check)])


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()

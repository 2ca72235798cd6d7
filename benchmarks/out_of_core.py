"""Larger-than-budget jobs: draster beside the floor, dask and cubed.

Each run is a new process. Its time leaves imports out; its peak memory counts them.

    python -m benchmarks.out_of_core [WORKLOAD...] [--tools floor,draster] [--repeat 3]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import einops
import numcodecs
import numpy as np
import zarr

from benchmarks.workloads import WORKLOADS, MiB

CORES = len(os.sched_getaffinity(0))


def floor(workload, source, target):
    """`cp` of the same bytes; if they are compressed, one decode and one encode on every core."""
    if not workload.zstd:
        return lambda: subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)
    codec = numcodecs.Zstd()
    files = [path for path in Path(source, "c").rglob("*") if path.is_file()]

    def recode(numbers):
        chunk = np.empty(workload.chunks, workload.dtype)
        for number in numbers:
            codec.decode(files[number].read_bytes(), chunk)
            Path(target, str(number)).write_bytes(codec.encode(chunk))

    def run():
        os.mkdir(target)
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(recode, [range(i, len(files), CORES) for i in range(CORES)]))

    return run


def draster(workload, source, target, sync=False):
    import draster as dr

    dr.permute_dims(np.zeros((8192, 4096), "f4"), (1, 0))  # small arrays would not load the kernels

    def job(source, target, **options):
        x = dr.rearrange(dr.open(source), workload.pattern, **workload.sizes)
        dr.store(x, target, memory=workload.memory, sync=sync, progress=False, **options)

    with tempfile.TemporaryDirectory() as folder:  # loads the libraries and the kernels
        dr.store(workload.values(0, 2), Path(folder, "in" + workload.suffix))
        job(Path(folder, "in" + workload.suffix), Path(folder, "out" + workload.suffix))
    return lambda: job(source, target, chunks=workload.target_chunks)


def synced(workload, source, target):
    return draster(workload, source, target, sync=True)


def _rearranged(x, workload, xp):
    """The pattern as reshape, transpose, reshape, which is how dask and cubed can take it."""
    left, right = workload.pattern.split("->")
    names = [side.replace("(", " ").replace(")", " ").split() for side in (left, right)]
    stand_in = np.broadcast_to(np.uint8(0), workload.shape)
    split = einops.rearrange(stand_in, f"{left} -> {' '.join(names[0])}", **workload.sizes).shape
    x = x if split == x.shape else xp.reshape(x, split)
    if names[0] != names[1]:
        x = xp.permute_dims(x, tuple(map(names[0].index, names[1])))
    one = einops.rearrange(stand_in[:1], workload.pattern, **workload.sizes).shape
    return x if len(one) == x.ndim else xp.reshape(x, (one[0] * workload.shape[0], *one[1:]))


def _zarr_target(workload, target, shape):
    return zarr.create_array(
        target,
        shape=shape,
        dtype=workload.dtype,
        chunks=workload.target_chunks,
        compressors=workload.compressors,
    )


def dask(workload, source, target):
    """With the fastest blocks of those tried, from one chunk to 128 MiB: larger for a turn."""
    import array_api_compat.dask.array as xp
    import dask.array as da
    from dask import config

    def run():
        if not workload.chunks:
            x = da.from_array(np.load(source, "r"), chunks=(2048, 2048), name=False).T
            da.store(x, np.lib.format.open_memmap(target, "w+", x.dtype, x.shape), lock=False)
            return
        block_bytes = 24 * MiB if workload.sizes else 128 * MiB
        config.set({"array.chunk-size": block_bytes})
        rows = workload.parts(block_bytes, workload.chunks[0])
        x = _rearranged(
            da.from_zarr(source, chunks=(rows[0][1], *workload.shape[1:])), workload, xp
        )
        out = _zarr_target(workload, target, x.shape)
        blocks = da.core.normalize_chunks(
            "auto", x.shape, dtype=x.dtype, previous_chunks=out.chunks
        )
        whole = [c * max(1, b[0] // c) for b, c in zip(blocks, out.chunks, strict=True)]
        da.store(x.rechunk(whole), out, lock=False)

    return run


def cubed(workload, source, target):
    """Each task may take the whole budget: it uses about half, and is far slower with less."""
    import cubed
    import cubed.array_api as xp

    if not workload.chunks:
        return None  # it reads and writes only Zarr
    spec = cubed.Spec(
        work_dir=f"{target}-work",
        allowed_mem=workload.memory,
        reserved_mem=0,
        zarr_compressor=None,
    )

    def run():
        x = _rearranged(cubed.from_zarr(source, spec=spec), workload, xp)
        out = _zarr_target(workload, target, x.shape)
        cubed.store(x.rechunk(workload.target_chunks), out)

    return run


TOOLS = {tool.__name__: tool for tool in (floor, draster, synced, dask, cubed)}


def resident_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def touch_free_memory(nbytes, folder):
    """A virtual machine gives idle pages back to its host, and their next use is far slower.

    Without this, a tool that takes longer to import would pay for more of them.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        zeros = bytes(MiB)
        for _ in range(min(nbytes // MiB, 4096)):
            file.write(zeros)


def files(path):
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def set_cache(source, cold):
    """Drop the source from the page cache, or read it in."""
    for path in files(source):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(MiB):
                pass


def child(name, tool, source, target):
    before = resident_mib("VmRSS")
    run = TOOLS[tool](WORKLOADS[name], source, target)
    if run is not None:
        if "tenfold" not in name:  # which is meant to exceed the cache
            set_cache(Path(source), cold=False)  # some hosts evict what lies unread for a minute
        touch_free_memory(WORKLOADS[name].touched_bytes, Path(target).parent)
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "peak": resident_mib("VmHWM") - before}))


def measure(name, tool, source, folder, check):
    target = Path(folder, "out", "result" + WORKLOADS[name].suffix)
    target.parent.mkdir()
    command = [sys.executable, "-m", __spec__.name, "--child", name, tool, source, target]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            print(f"{tool} failed on {name}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
        if not done.stdout:
            return None
        if check and tool != "floor":
            WORKLOADS[name].check(target)
        return json.loads(done.stdout)
    finally:
        shutil.rmtree(target.parent)
        os.sync()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[n for n in WORKLOADS if "ten" not in n])
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--repeat", type=int, default=3, help="runs of draster and the floor")
    parser.add_argument("--peer-repeat", type=int, default=1)
    parser.add_argument("--folder", help="where the data goes; a temporary folder by default")
    options = parser.parse_args()
    tools = ["floor", *[tool for tool in options.tools.split(",") if tool != "floor"]]
    print("Time over the floor's (peak resident growth, MiB); the best of the runs.\n")
    print("| Workload | Budget | Goal | Floor, s | " + " | ".join(tools[1:]) + " |")
    print("|---" * (len(tools) + 3) + "|")
    for name in options.workloads:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source = Path(folder, "source" + workload.suffix)
            workload.make(source)
            os.sync()
            runs = {tool: [] for tool in tools}
            for turn in range(max(options.repeat, options.peer_repeat)):
                for tool in tools:
                    ours = tool in ("floor", "draster")
                    if turn < (options.repeat if ours else options.peer_repeat):
                        runs[tool] += filter(None, [measure(name, tool, source, folder, not turn)])
        best = {tool: min(r["seconds"] for r in runs[tool]) for tool in tools if runs[tool]}
        cells = [
            f"{best[tool] / best['floor']:.2f} ({max(r['peak'] for r in runs[tool]):.0f})"
            if runs[tool]
            else "-"
            for tool in tools[1:]
        ]
        row = [name, workload.memory // MiB, workload.goal, f"{best['floor']:.2f}", *cells]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()

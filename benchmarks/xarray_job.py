"""Maps into time series (W1z, transposed) as ordinary xarray code, on draster and on dask.

Each run is a new process, which has imported xarray, zarr and dask before it is measured.

    python -m benchmarks.xarray_job [--repeat 3]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask.array  # noqa: F401
import xarray as xr
import zarr

from benchmarks.out_of_core import floor, resident_mib, touch_free_memory
from benchmarks.workloads import WORKLOADS, MiB

WORKLOAD = WORKLOADS["W1z-turned"]
CHUNKS = dict(zip("yxt", WORKLOAD.target_chunks, strict=True))


def on_draster(source, target):
    data = xr.open_zarr(source, chunked_array_type="draster", consolidated=False)
    data.drop_encoding().transpose("y", "x", "t").chunk(CHUNKS).to_zarr(
        target,
        consolidated=False,
        chunkmanager_store_kwargs={"memory": WORKLOAD.memory, "sync": False, "progress": False},
    )


def on_dask(source, target):
    data = xr.open_zarr(source, consolidated=False)
    data.drop_encoding().transpose("y", "x", "t").chunk(CHUNKS).to_zarr(target, consolidated=False)


def on_tuned_dask(source, target):
    """Not the same code: it works in blocks of 64 MiB, each of many stored chunks."""
    data = xr.open_zarr(source, chunks={"t": 16}, consolidated=False)
    data.drop_encoding().transpose("y", "x", "t").chunk(y=32, x=-1, t=-1).to_zarr(
        target, consolidated=False, encoding={"v": {"chunks": WORKLOAD.target_chunks}}
    )


JOBS = {
    "floor": lambda source, target: floor(WORKLOAD, Path(source, "v"), target)(),
    "draster": on_draster,
    "dask": on_dask,
    "dask, tuned": on_tuned_dask,
}


def make(path):
    array = zarr.open_group(path, mode="w").create_array(
        "v",
        shape=WORKLOAD.shape,
        dtype=WORKLOAD.dtype,
        chunks=WORKLOAD.chunks,
        dimension_names=("t", "y", "x"),
    )
    for start, stop in WORKLOAD.parts(128 * MiB):
        array[start:stop] = WORKLOAD.values(start, stop)


def child(job, source, target):
    touch_free_memory(WORKLOAD.touched_bytes, Path(target).parent)
    before, start = resident_mib("VmRSS"), time.perf_counter()
    JOBS[job](source, target)
    print(json.dumps([time.perf_counter() - start, resident_mib("VmHWM") - before]))


def measure(job, source, target, check):
    command = [sys.executable, "-m", __spec__.name, "--child", job, source, target]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if check and job != "floor":
        WORKLOAD.check(target / "v")
    shutil.rmtree(target)
    os.sync()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--folder", help="where the data goes; a temporary folder by default")
    options = parser.parse_args()
    runs = {job: [] for job in ("floor", *options.jobs)}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        make(source := Path(folder, "in.zarr"))
        os.sync()
        for turn in range(options.repeat):
            for job, figures in runs.items():
                figures.append(measure(job, source, Path(folder, "out.zarr"), check=not turn))
    print(f"The best of {options.repeat} runs; the budget is {WORKLOAD.memory // MiB} MiB.\n")
    print("| Run on | Seconds | Over the floor | Peak resident growth, MiB |\n|---|---|---|---|")
    for job, figures in runs.items():
        seconds, peak = min(figures)[0], max(mib for _, mib in figures)
        print(f"| {job} | {seconds:.1f} | {seconds / min(runs['floor'])[0]:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()

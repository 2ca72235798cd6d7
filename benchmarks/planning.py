"""Planning large jobs, with no data: the time and memory from opening to a finished plan.

python -m benchmarks.planning [--peers]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from benchmarks.out_of_core import resident_mib

PEER_SECONDS = 60


def corner_turn(shape, chunks, target_chunks):
    def job(tool, folder):
        zarr.create_array(folder / "in.zarr", shape=shape, chunks=chunks, dtype="float32")
        return lambda: (tool.open(folder / "in.zarr"), target_chunks)

    return job


def stacked(tool, folder):
    """20,000 arrays, stacked and then transposed."""
    planes = [np.broadcast_to(np.float32(n), (512, 512)) for n in range(20_000)]

    def build():
        x = tool.xp.stack([tool.wrap(plane) for plane in planes])
        return tool.xp.permute_dims(x, (1, 2, 0)), (8, 8, 20_000)

    return build


def chained(tool, folder):
    """50 transposes, reshapes and slices of 64 GiB."""
    shape = (4096, 2048, 2048)
    zarr.create_array(folder / "in.zarr", shape=shape, chunks=(64, 256, 256), dtype="float32")

    def build():
        x, xp = tool.open(folder / "in.zarr"), tool.xp
        for _ in range(10):
            x = xp.permute_dims(x, (1, 2, 0))
            a, b, c = x.shape
            x = xp.permute_dims(xp.reshape(x, (a * b, c)), (1, 0))
            x = xp.reshape(x, (c, a, b))[1:, :, 1:]
        return x, (64, 256, 256)

    return build


def tangled(tool, folder):
    """50 transposes, reshapes and slices of 16 GiB, with reshapes that cut across every axis."""
    zarr.create_array(
        folder / "in.zarr", shape=(65537, 65521), chunks=(1024, 1024), dtype="float32"
    )

    def build():
        x, xp = tool.open(folder / "in.zarr"), tool.xp
        for _ in range(17):
            x = xp.reshape(xp.permute_dims(x, (1, 0)), x.shape)[1:, :]
        return x, (1024, 1024)

    return build


JOBS = {
    "P1": corner_turn((350640, 721, 1440), (1, 721, 1440), (350640, 7, 8)),
    "P2": stacked,
    "P3": chained,
    "P3-tangled": tangled,
    "1 PB": corner_turn((2**20, 2**14, 2**14), (1, 2048, 2048), (2**20, 4, 4)),
}


class Draster:
    def __init__(self, folder):
        import draster
        from draster._kernels.cores import usable_cores

        self.xp, self.open, self.wrap = draster, draster.open, draster.asarray
        self.memory = 2 * 10**9 * usable_cores()  # 2 GB a task
        zarr.create_array(folder / "first.zarr", shape=(4,), dtype="float32")
        self.plan(self.open(folder / "first.zarr"), (2,), folder)  # loads the libraries

    def plan(self, x, chunks, folder):
        plan = self.xp.plan(x, folder / "out.zarr", chunks=chunks, memory=self.memory)
        return f"{plan.tasks:,} tasks, {plan.passes} passes"


class Dask:
    def __init__(self, folder):
        import array_api_compat.dask.array
        import dask.array
        import distributed.shuffle  # noqa: F401

        self.xp, self.open = array_api_compat.dask.array, dask.array.from_zarr
        self.wrap = lambda array: dask.array.from_array(array, name=False)

    def plan(self, x, chunks, folder):
        import dask

        (x,) = dask.optimize(x.rechunk(chunks, method="p2p"))
        return f"{len(dict(x.dask)):,} tasks"


class Cubed:
    def __init__(self, folder):
        import cubed
        import cubed.array_api

        spec = cubed.Spec(work_dir=str(folder), allowed_mem="2GB")
        self.xp = cubed.array_api
        self.open = lambda path: cubed.from_zarr(str(path), spec=spec)
        self.wrap = lambda array: cubed.from_array(array, chunks=array.shape, spec=spec)

    def plan(self, x, chunks, folder):
        plan = x.rechunk(chunks).plan()
        return f"{plan.num_tasks:,} tasks, writes {plan.total_nbytes_written / x.nbytes:.0f} times"


TOOLS = {"draster": Draster, "dask": Dask, "cubed": Cubed}


def child(name, tool):
    with tempfile.TemporaryDirectory() as folder:
        tool = TOOLS[tool](Path(folder))
        build = JOBS[name](tool, Path(folder))
        before, start = resident_mib("VmRSS"), time.perf_counter()
        summary = tool.plan(*build(), Path(folder))
        seconds, peak = time.perf_counter() - start, resident_mib("VmHWM") - before
        print(json.dumps(f"{seconds:.2f} s, {peak:.0f} MiB; {summary}"))


def measure(name, tool):
    command = [sys.executable, "-m", __spec__.name, "--child", name, tool]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PEER_SECONDS)
    except subprocess.TimeoutExpired:
        return f"over {PEER_SECONDS} s"
    if done.returncode:
        return f"fails: {(done.stderr.splitlines() or ['killed'])[-1][:60]}"
    return json.loads(done.stdout)


def main():
    tools = list(TOOLS) if "--peers" in sys.argv else ["draster"]
    print("| Job | " + " | ".join(tools) + " |\n" + "|---" * (len(tools) + 1) + "|")
    for name in JOBS:
        print(
            "| " + " | ".join([name, *[measure(name, tool) for tool in tools]]) + " |", flush=True
        )


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()

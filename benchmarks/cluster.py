"""Clusters and dask arrays: a stored job on workers, corner turns, and a model of scaling.

python -m benchmarks.cluster [store] [turn] [turn-workers] [tasks] [model]
"""

import argparse
import contextlib
import dataclasses
import logging
import math
import os
import shutil
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import psutil
import zarr

import draster as dr
from benchmarks.workloads import WORKLOADS, MiB
from draster._expr.estimate import estimate
from draster._expr.tree import sources
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.slabs import samples
from draster.scheduling.running.plan import Plan

CORES = len(os.sched_getaffinity(0))
WORKERS = 2


@contextlib.contextmanager
def cluster(memory_limit):
    with (
        distributed.LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=max(1, CORES // WORKERS),
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as workers,
        distributed.Client(workers) as client,
    ):
        yield client


def worker_state(dask_worker):
    status = Path("/proc/self/status").read_text().splitlines()
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    spills = dask_worker.data.cumulative_metrics.get(("disk-write", "count"), 0)
    return os.getpid(), peak, spills


def store(options):
    """W1z on threads and on workers whose limits alone set the budget."""
    workload = WORKLOADS["W1z"]
    limit = 768 * MiB
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, cluster(limit) as client:
        source, target = Path(folder, "source.zarr"), Path(folder, "target.zarr")
        workload.make(source)
        os.sync()
        before = client.run(os.getpid)
        settings = {
            "threads": {"scheduler": "threads", "memory": workload.memory},
            "workers": {"scheduler": client},
        }
        seconds = {name: [] for name in settings}
        for turn in range(options.repeat):
            for name, setting in settings.items():
                shutil.rmtree(target, ignore_errors=True)
                start = time.perf_counter()
                x = dr.rearrange(dr.open(source), workload.pattern)
                dr.store(
                    x, target, chunks=workload.target_chunks, sync=False, progress=False, **setting
                )
                seconds[name].append(time.perf_counter() - start)
                if name == "workers" and not turn:
                    workload.check(target)
        states = client.run(worker_state)
    threads, workers = min(seconds["threads"]), min(seconds["workers"])
    restarts = len(set(before.values()) - {pid for pid, _, _ in states.values()})
    print("| Threads, s | Workers, s | Ratio | Peak of limit, MiB | Spills | Restarts |")
    print("|---" * 6 + "|")
    print(
        f"| {threads:.2f} | {workers:.2f} | {workers / threads:.2f} "
        f"| {max(peak for _, peak, _ in states.values()):.0f} of {limit // MiB} "
        f"| {sum(spills for _, _, spills in states.values()):.0f} | {restarts} |"
    )


# The shape, the source's chunks, the axes of the result and its chunks. All are float32.
TURNS = {
    "maps to series": ((256, 1024, 1024), (1, 1024, 1024), (0, 1, 2), (256, 32, 32)),
    "the same, transposed": ((256, 1024, 1024), (1, 1024, 1024), (1, 2, 0), (32, 32, 256)),
    "odd sizes": ((251, 1021, 1031), (3, 1021, 1031), (0, 1, 2), (251, 61, 67)),
    "odd sizes, transposed": ((251, 1021, 1031), (3, 1021, 1031), (1, 2, 0), (61, 67, 251)),
    "rows to columns": ((16384, 16384), (128, 16384), (0, 1), (16384, 128)),
    "few large chunks": ((256, 1024, 1024), (16, 1024, 1024), (0, 1, 2), (256, 256, 256)),
}
LAZY_TURN = "maps to series, not persisted"  # making the source is part of every tool's time
TURNS[LAZY_TURN] = TURNS["maps to series"]


def numbered(block_info=None):
    """Each element's flat index, as the bits of a float32."""
    info = block_info[None]
    values = np.zeros(info["chunk-shape"], "uint32")
    for axis, (start, stop) in enumerate(info["array-location"]):
        along = np.arange(start, stop, dtype="uint32") * math.prod(info["shape"][axis + 1 :])
        values += along.reshape(-1, *[1] * (values.ndim - axis - 1))
    return values.view("float32")


def numbered_array(shape, chunks):
    chunks = da.core.normalize_chunks(chunks, shape)
    return da.map_blocks(numbered, chunks=chunks, meta=np.empty([0] * len(shape), "float32"))


def same_bits(a, b):
    return np.full([1] * a.ndim, np.array_equal(a.view("uint32"), b.view("uint32")))


def timed_turn(make, expected, client):
    """From a persisted array to a persisted array, building the graph included."""
    start = time.perf_counter()
    result = make().persist()
    if client:
        distributed.wait(result)
    seconds = time.perf_counter() - start
    if expected is not None:
        ones = (1,) * result.ndim
        if not da.map_blocks(same_bits, result, expected, dtype=bool, chunks=ones).all().compute():
            raise SystemExit("a corner turn is wrong")
    del result
    while client and any("rechunk" in str(k) or "draster" in str(k) for k in client.who_has()):
        time.sleep(0.05)
    return seconds


def turn(options, client=None):
    """dask at the best of its methods and of the sizes of its intermediate blocks."""
    peers = {"tasks": {"method": "tasks"}}
    if client:  # larger intermediate blocks only slow it there
        peers["p2p"] = {"method": "p2p"}
    else:
        peers["tasks, 256 MiB"] = {"method": "tasks", "block_size_limit": 256 * MiB, "threshold": 1}
    names = " | ".join(f"dask {name}" for name in peers)
    print(f"| Turn | A plain copy, s | draster | {names} | Gain |")
    print("|---" * (len(peers) + 4) + "|")
    dr.asarray(da.ones((64, 64), chunks=8)).T.to_dask(4).compute()  # loads the kernels
    for name in options.turns:
        shape, chunks, axes, target = TURNS[name]
        x = numbered_array(shape, chunks)
        if name != LAZY_TURN:
            x = x.persist()
            if client:
                distributed.wait(x)
        back = tuple(target[axes.index(axis)] for axis in range(len(axes)))
        expected = numbered_array(shape, back).transpose(axes)

        def ours(x=x, axes=axes, target=target):
            return dr.permute_dims(dr.asarray(x), axes).to_dask(target)

        def theirs(settings, x=x, axes=axes, back=back):
            return lambda: x.rechunk(back, **settings).transpose(axes)

        def copied(x=x):
            return x.map_blocks(np.copy, token="draster-copy")

        runs = range(options.repeat)
        floor = min(timed_turn(copied, None, client) for _ in runs)
        best = min(timed_turn(ours, None if run else expected, client) for run in runs)
        others = [
            min(timed_turn(theirs(settings), None, client) for _ in range(options.peer_repeat))
            for settings in peers.values()
        ]
        cells = [f"{seconds:.2f}" for seconds in (floor, best, *others)]
        print(f"| {name} | {' | '.join(cells)} | {min(others) / best:.1f} |", flush=True)


def turn_on_workers(options):
    with cluster(psutil.virtual_memory().total // (WORKERS + 1)) as client:
        turn(options, client)


# The model's assumptions. Only the first two were measured, by `store` and `tasks`.
THREAD_BYTES_PER_SECOND = 60e6  # of the array, through one pass
SCHEDULER_SECONDS_PER_TASK = 0.0044
REQUEST_SECONDS = 0.001  # for each separate read or write on a shared file system
WORKER_BYTES_PER_SECOND = 1.25e9  # read and written together: 10 Gbit/s
STORAGE_BYTES_PER_SECOND = 100e9
WORKER_THREADS, TASK_BYTES = 4, 2 * 10**9


def pass_limits(sweep, workers, slots):
    """The seconds that one pass would take if each resource alone held it back."""
    tasks, box = sweep.grid.size, samples(sweep.grid)[0]
    (source,) = sources(sweep.expr)
    footprint = estimate(sweep.expr, box, sweep.limits).footprints[id(source)]
    requests = source.traffic(footprint).requests + sweep.sink.traffic(box).requests
    moved = sweep.read_bytes() + sweep.expr.nbytes
    task_seconds = sweep.slab_bytes / THREAD_BYTES_PER_SECOND + requests * REQUEST_SECONDS
    task_seconds += moved / tasks / (WORKER_BYTES_PER_SECOND / slots)
    return {
        "workers": math.ceil(tasks / (workers * slots)) * task_seconds,
        "scheduler": tasks * SCHEDULER_SECONDS_PER_TASK,
        "storage": moved / STORAGE_BYTES_PER_SECOND,
    }


def model(options):
    """P1, really planned for each size of cluster. The times are modelled."""
    print("| Workers | Passes | Tasks | Slabs | Read + written | Modelled time, s | Held back by |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, target = Path(folder, "source.zarr"), Path(folder, "target.zarr")
        zarr.create_array(source, shape=(350640, 721, 1440), chunks=(1, 721, 1440), dtype="f4")
        job = dr.plan(dr.open(source), target, chunks=(-1, 7, 8), memory=TASK_BYTES)._job
        for workers in (1, 10, 30, 100, 300, 1000):
            budget = Budget(WORKER_THREADS * TASK_BYTES, WORKER_THREADS, workers)
            plan = Plan(dataclasses.replace(job, budget=budget))
            passes, slots = plan._schedule.passes, plan._schedule.slots
            limits = [pass_limits(sweep, workers, slots) for sweep in passes]
            cells = [
                f"{workers:,}",
                str(plan.passes),
                f"{plan.tasks:,}",
                ", ".join(f"{sweep.slab_bytes / 1e6:,.0f} MB" for sweep in passes),
                f"{(plan.read_bytes + plan.written_bytes) / 1e12:.2f} TB",
                f"{sum(max(limit.values()) for limit in limits):,.0f}",
                ", ".join(dict.fromkeys(max(limit, key=limit.get) for limit in limits)),
            ]
            print(f"| {' | '.join(cells)} |")


def tasks(options):
    """What a task costs besides its data: a job of tiny slabs."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, cluster("auto") as client:
        x = dr.broadcast_to(dr.asarray(np.float32(1)), (4000, 4096))
        settings = {"chunks": (1, -1), "compressor": "none", "sync": False, "overwrite": True}
        target = Path(folder, "target.zarr")
        dr.store(x[:8], target, scheduler=client, **settings)
        plan = dr.plan(x, target, scheduler=client, memory="128KiB", **settings)
        start = time.process_time()
        plan.run()
        each = (time.process_time() - start) / plan.tasks
    print(f"{plan.tasks:,} tasks: {each * 1e3:.1f} ms of the scheduler's and client's time each")


SECTIONS = {
    "store": store,
    "turn": turn,
    "turn-workers": turn_on_workers,
    "tasks": tasks,
    "model": model,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS))
    parser.add_argument("--turns", nargs="+", default=list(TURNS), choices=list(TURNS))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--peer-repeat", type=int, default=2)
    parser.add_argument("--folder", help="where the data goes; a temporary folder by default")
    options = parser.parse_args()
    print(f"dask {dask.__version__}, {CORES} cores")
    for section in options.sections:
        print(f"\n## {section}\n")
        SECTIONS[section](options)


if __name__ == "__main__":
    main()

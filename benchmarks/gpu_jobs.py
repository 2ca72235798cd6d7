"""Arrays beyond the GPU's budget, and CuPy chunks between workers."""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

import cupy
import cupyx
import dask.array as da
import distributed
import numpy as np
import psutil

import draster as dr
from draster.scheduling.running.cluster import local_cluster

SIDE = 32_768  # of a square of 4-byte items: 4 GiB
MiB = 2**20


def numbered(xp, rows, columns):
    """Distinct values: each is its own position in the square."""
    return xp.arange(*rows, dtype="int32")[:, None] * SIDE + xp.arange(*columns, dtype="int32")


def seconds(function):
    start = time.perf_counter()
    function()
    cupy.cuda.Device().synchronize()
    return time.perf_counter() - start


@contextlib.contextmanager
def peaks():
    """How far the card's used memory and this process's resident memory grow, in MiB."""

    def used():
        return np.array([-cupy.cuda.runtime.memGetInfo()[0], psutil.Process().memory_info().rss])

    def watch():
        while not done.wait(0.005):
            np.maximum(grown, (used() - before) // MiB, out=grown)

    cupy.get_default_memory_pool().free_all_blocks()
    before, grown, done = used(), np.zeros(2, int), threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield grown
    finally:
        done.set()
        watcher.join()


def stream():
    pinned, device = cupyx.empty_pinned(512 * MiB, "uint8"), cupy.empty(512 * MiB, "uint8")
    for name, move in ("up", lambda: device.set(pinned)), ("down", lambda: device.get(out=pinned)):
        print(f"pinned transfer {name}: {512 * MiB / min(map(seconds, [move] * 3)) / 1e9:.1f} GB/s")

    x = numbered(np, (0, SIDE), (0, SIDE))
    expected = numbered(cupy, (0, SIDE), (0, SIDE)).T

    def report(name, function, rounds=2):
        with peaks() as grown:
            best = min(map(seconds, [function] * rounds))
        print(
            f"{name}: {best:.2f} s, {x.nbytes / best / 1e9:.1f} GB/s; "
            f"peak {grown[0]} MiB on the GPU, {grown[1]} MiB on the host"
        )

    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "out.npy")
        common = {"memory": "1GiB", "sync": False, "progress": False}

        def store(source, **options):
            dr.store(dr.asarray(source).T, target, **common, **options)

        for device in "cuda", "cpu":  # loads the libraries and the kernels
            store(x[:2048], device=device)
            target.unlink()
        for name, source, options in [
            ("host to .npy, device_memory=1GiB", x, {"device": "cuda", "device_memory": "1GiB"}),
            (
                "host to .npy, device_memory=128MiB",
                x,
                {"device": "cuda", "device_memory": "128MiB"},
            ),
            ("host to .npy on the CPU", x, {"device": "cpu"}),
            ("GPU to .npy, device_memory=1GiB", expected.T, {"device_memory": "1GiB"}),
        ]:
            report(name, lambda: store(source, **options), 1)  # noqa: B023
            if not (cupy.asarray(np.load(target)) == expected).all():
                raise SystemExit(f"a wrong result: {name}")
            target.unlink()

    if not (dr.asarray(x).T.compute(device="cuda") == expected).all():
        raise SystemExit("a wrong result of compute")
    report('host to GPU, compute(device="cuda")', lambda: dr.asarray(x).T.compute(device="cuda"))
    report("host to GPU, cupy.asarray(x).T.copy()", lambda: cupy.asarray(x).T.copy())
    report("host to host on the CPU, permute_dims", lambda: dr.permute_dims(x, (1, 0)))


def made(block_info=None):
    return numbered(cupy, *block_info[None]["array-location"])


def is_right(block, block_info=None):
    right = type(block) is cupy.ndarray and (block == made(block_info={None: block_info[0]})).all()
    return np.full((1, 1), bool(right))


TURNS = {
    "draster": lambda x, chunks: dr.asarray(x).to_dask(chunks),
    "dask, tasks": lambda x, chunks: x.rechunk(chunks, method="tasks"),
    "dask, tasks in one step": lambda x, chunks: x.rechunk(chunks, method="tasks", threshold=10**6),
    "dask, p2p": lambda x, chunks: x.rechunk(chunks, method="p2p"),
}


def turn(workers=2):
    with local_cluster(workers, "cuda") as started, distributed.Client(started.cluster) as client:
        # One step is only for few chunks: it has a task for each pair. P2P, which fails, is last.
        for count, names in (128, ["draster", "dask, tasks"]), (32, TURNS):
            width = SIDE // count
            chunks = ((width,) * count, (SIDE,))
            rows = client.persist(
                da.map_blocks(made, chunks=chunks, meta=cupy.empty((0, 0), "int32"))
            )
            distributed.wait(rows)
            for name in names:
                outcome = best_turn(client, TURNS[name], rows, (SIDE, width))
                print(f"{count} rows to columns on {workers} workers, {name}: {outcome}")


def best_turn(client, rechunk, rows, chunks):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        columns = client.persist(rechunk(rows, chunks))
        distributed.wait(columns)
        times.append(time.perf_counter() - start)
        checks = columns.map_blocks(is_right, chunks=(1, 1), meta=np.empty((0, 0), bool))
        try:
            if not checks.compute(scheduler=client).all():
                raise SystemExit("a wrong turn")
        except (TypeError, RuntimeError) as error:
            return f"fails with {type(error).__name__}"
        del columns, checks
        while any(key[0] != rows.name for key in client.who_has()):  # or the next run reuses them
            time.sleep(0.05)
    return f"{min(times):.2f} s"

"""Arrays beyond the GPU's budget."""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

import cupy
import cupyx
import numpy as np
import psutil

import draster as dr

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

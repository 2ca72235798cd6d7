"""Storage to the GPU and back, in GB/s of uncompressed data, from a warm page cache."""

import contextlib
import json
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import cupy
import cupyx
import numpy as np
import tensorstore

import draster as dr
from benchmarks.gpu_jobs import MiB, peaks, seconds
from draster._storage import gpu_codecs

LAYERS = 36
LAYER = {  # a transformer's, in 2-byte items
    "q": (2048, 2048),
    "k": (2048, 2048),
    "v": (2048, 2048),
    "o": (2048, 2048),
    "gate": (5632, 2048),
    "up": (5632, 2048),
    "down": (2048, 5632),
}
MAPS = (512, 1024, 1024)
CHUNKS = {64: (1, 128, 128), 256: (1, 256, 256), 1024: (1, 512, 512), 4096: (1, 1024, 1024)}
MEMORY = {"memory": "4GiB"}
STORING = {**MEMORY, "sync": False, "progress": False}
DEVICE_MEMORY = "40GiB"


def report(name, nbytes, function, check, before=lambda: None, rounds=5):
    """Print the best of some rounds, of which the first is watched for memory, and checked."""
    before()
    results = []
    with peaks() as grown:
        times = [seconds(lambda: results.append(function()))]
    if not check(results.pop()):
        raise SystemExit(f"a wrong result: {name}")
    for _ in range(rounds - 1):
        before()
        times.append(seconds(function))
    print(
        f"{name}: {nbytes / min(times) / 1e9:.1f} GB/s; "
        f"peak {grown[0]} MiB on the GPU, {grown[1]} MiB on the host"
    )


def load_by_hand(path):
    """Read into a pinned buffer in each of 16 threads, upload, and then transpose."""
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
        whole, own = cupy.empty(os.path.getsize(path) - start, "u1"), threading.local()

        def upload(offset):
            if not hasattr(own, "buffer"):
                own.buffer = cupyx.empty_pinned(16 * MiB, "u1")
                own.stream = cupy.cuda.Stream(non_blocking=True)
            count = os.preadv(file.fileno(), [own.buffer], start + offset)
            whole[offset : offset + count].set(own.buffer[:count], own.stream)
            own.stream.synchronize()

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(upload, range(0, whole.size, 16 * MiB)))
    return {
        name: whole[slice(*entry["data_offsets"])].view("i2").reshape(entry["shape"]).T.copy()
        for name, entry in header.items()
        if name != "__metadata__"
    }


def load_with_safetensors(path):
    from safetensors.torch import load_file

    return {name: x.T.contiguous() for name, x in load_file(path, device="cuda").items()}


def load_with_draster(path):
    return dr.compute(
        {name: x.T for name, x in dr.open_group(path).items()}, device="cuda", **MEMORY
    )


def weights():
    rng = cupy.random.default_rng(0)
    tensors = {
        f"{layer}.{name}": rng.integers(0, 2**15, shape, "int32").astype("int16")
        for layer in range(LAYERS)
        for name, shape in LAYER.items()
    }
    nbytes = sum(x.nbytes for x in tensors.values())

    def check(loaded):
        return all((cupy.asarray(loaded[name]) == x.T).all() for name, x in tensors.items())

    with tempfile.TemporaryDirectory() as folder:
        dr.store(tensors, path := Path(folder, "model.safetensors"), **STORING)
        for load in load_with_draster, load_by_hand, load_with_safetensors:
            name = f"{len(tensors)} tensors, {nbytes / 1e9:.1f} GB, {load.__name__}"
            report(name, nbytes, lambda: load(path), check)  # noqa: B023


def maps(dtype):
    """Return 2 GiB of smooth maps with noise: floats rounded to 11 bits, or counts."""
    shape = (MAPS[0] * 4 // np.dtype(dtype).itemsize, *MAPS[1:])
    t, y, x = (axis.astype("f4") for axis in cupy.ogrid[tuple(map(slice, shape))])
    values = cupy.random.default_rng(0).standard_normal(shape, "f4")
    values *= 0.5 if dtype == "float32" else 8
    values += 280 + 20 * cupy.sin(y / 90 + t / 50) * cupy.cos(x / 70)
    if dtype == "float32":
        values.view("u4")[...] = (values.view("u4") + 0x800) & 0xFFFFF000
    return values.astype(dtype, copy=False)


def cpu_codecs():
    return mock.patch.object(gpu_codecs, "has_nvcomp", lambda: False)


def chunked(x, kib, folder):
    """Time a sharded zstd store: to the GPU, back, and from maps to time series."""
    source, target = Path(folder, "maps.zarr"), Path(folder, "out.zarr")
    chunks = (4 // x.itemsize, *CHUNKS[kib][1:])
    layout = {"chunks": chunks, "shards": (8 * chunks[0], -1, -1), "compressor": "zstd"}
    side = chunks[1] // 16
    series = {"chunks": (-1, side // 2, side), "shards": (-1, 64, 128), "compressor": "zstd"}
    on_gpu = {"device": "cuda", "device_memory": DEVICE_MEMORY, **STORING}
    dr.store(x.get(), source, **layout, **STORING, overwrite=True)

    def clear():
        shutil.rmtree(target, ignore_errors=True)

    def loaded(result):
        return (result == x).all()

    def stored(_):
        array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{target}"}).result()
        return loaded(cupy.asarray(array.read().result()))

    jobs = {
        "to the GPU": (lambda: dr.open(source).compute(device="cuda", **MEMORY), loaded),
        "from the GPU": (lambda: dr.store(x, target, **layout, **on_gpu), stored),
        "to time series": (lambda: dr.store(dr.open(source), target, **series, **on_gpu), stored),
    }
    prefix = f"{x.dtype}, {kib} KiB"
    for name, job in jobs.items():
        for codecs in ["", ", CPU's codecs"] if name != "to time series" else [""]:
            with cpu_codecs() if codecs else contextlib.nullcontext():
                report(f"{prefix}, {name}{codecs}", x.nbytes, *job, clear, 1 if codecs else 3)
            if name == "from the GPU":
                print(f"    stored {sum(f.stat().st_size for f in target.rglob('*')) // MiB} MiB")
    if kib == 256 and x.itemsize == 4:

        def on_cpu():
            dr.store(dr.open(source), target, **series, **STORING)

        report(f"{prefix}, to time series on the CPU", x.nbytes, on_cpu, stored, clear, 1)


def codecs():
    with tempfile.TemporaryDirectory() as folder:
        for dtype, sizes in ("float32", CHUNKS), ("uint16", [256]):
            x = maps(dtype)
            for kib in sizes:
                chunked(x, kib, folder)

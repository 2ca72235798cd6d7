"""Jobs that stream through the GPU, on threads and on a dask-cuda cluster."""

import gc
import json
import re
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr.blocks import Limits
from draster._regions.box import Box
from draster._storage.gpu_codecs import Spare
from tests.chains import random_chain
from tests.support import arange, assert_same

pytestmark = pytest.mark.gpu


def smallest_device_memory(*args, **kwargs):
    with pytest.raises(dr.MemoryBudgetError, match="a device_memory of") as refusal:
        dr.plan(*args, device="cuda", device_memory=1, **kwargs)
    number, unit = re.search(r"smallest that works is (\d+)(\w+)", str(refusal.value)).groups()
    return int(number) * {"KiB": 2**10, "MiB": 2**20}[unit]


@pytest.mark.parametrize("kind", ["host", "gpu", "npy", "zarr"])
def test_stored_chains_in_tiny_budgets(cupy, tmp_path, kind):
    tasks = []
    for seed in range(12):
        array, chain, expected = random_chain(seed, extent=70, max_size=100_000)
        print(chain.description)
        if kind == "npy":
            np.save(path := tmp_path / f"in{seed}.npy", array)
        elif kind == "zarr":
            path, chunks = tmp_path / f"in{seed}.zarr", [1 + n // 3 for n in array.shape]
            zarr.create_array(path, data=array, chunks=chunks)
        else:
            path, source = None, cupy.asarray(array) if kind == "gpu" else array
        x = chain(dr.open(path) if path else dr.asarray(source))
        target = tmp_path / f"out{seed}.npy"
        budget = smallest_device_memory(x, target, verify=True) + x.nbytes // 4 + 4096
        report = dr.store(x, target, device="cuda", device_memory=budget, sync=False, verify=True)
        assert_same(np.load(target), expected)
        assert_same(x.compute(device="cuda", memory="64MiB").get(), expected)
        assert_same(x.to_dask(device="cuda").compute().get(), expected)
        assert_same(x.compute(device="cpu", memory="64MiB"), expected)
        tasks.append(report.tasks_run)
    assert max(tasks) > 3


@pytest.mark.parametrize("dtype", [">f4", "M8[s]", "S3", "i2,f8"])
def test_any_dtype_streams_through(tmp_path, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(600 * 700 * np.dtype(dtype).itemsize), dtype)
    x = x.reshape(600, 700)
    dr.store(dr.asarray(x).T, tmp_path / "out.npy", device="cuda", device_memory="1MiB")
    assert_same(np.load(tmp_path / "out.npy"), x.T)


def test_to_dask_waits_for_the_callers_stream(cupy, slowly_set):
    x = cupy.zeros((32, 32), "int32")
    for value in 1, 2:  # the first round compiles
        with cupy.cuda.Stream(non_blocking=True):
            slowly_set((1,), (1024,), (x, np.int32(value)))
            lazy = dr.asarray(x).T.to_dask((8, -1))
        assert_same(lazy.compute().get(), np.full((32, 32), value, "int32"))


def test_big_endian_data_arrives_in_native_order():
    x = arange(300, 200, dtype=">i4")
    for result in (
        dr.asarray(x).T.compute(device="cuda"),
        dr.asarray(x).T.to_dask(device="cuda").compute(),
    ):
        assert_same(result.get(), x.T.astype("=i4"))


def test_peak_is_inside_device_memory_and_all_is_given_back(cupy, tmp_path):
    x, budget = arange(4001, 4099), 16 * 2**20
    gc.collect()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before, held = pool.total_bytes(), []

    def allocate(nbytes):
        memory = pool.malloc(nbytes)
        held.append(pool.total_bytes() - before)
        return memory

    cupy.cuda.set_allocator(allocate)
    try:
        dr.store(
            dr.asarray(x).T,
            tmp_path / "out.zarr",
            chunks=(200, 300),
            device="cuda",
            device_memory=budget,
        )
    finally:
        cupy.cuda.set_allocator(pool.malloc)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x.T)
    assert 0 < max(held) <= budget
    assert pool.total_bytes() == before


def test_running_out_names_device_memory_and_publishes_nothing(cupy, tmp_path):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 1024)
    try:
        with pytest.raises(MemoryError, match="lower device_memory"):
            dr.store(arange(3000, 3000), tmp_path / "out.npy", device="cuda", device_memory="1GiB")
    finally:
        pool.set_limit(0)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("dask_cuda")
    from draster.scheduling.running.cluster import local_cluster

    with local_cluster(2, "cuda") as client:
        yield client


def test_a_job_is_spread_over_the_workers(cupy, client, tmp_path):
    import distributed

    x = arange(3001, 4099)
    np.save(tmp_path / "in.npy", x)
    with distributed.get_task_stream(client) as stream:
        turned = dr.open(tmp_path / "in.npy").T
        dr.store(
            turned, tmp_path / "out.npy", scheduler=client, device="cuda", device_memory="8MiB"
        )
    assert_same(np.load(tmp_path / "out.npy"), x.T)
    assert len({task["worker"] for task in stream.data if "store" in str(task["key"])}) == 2
    assert_same(turned.compute(scheduler=client, device="cuda").get(), x.T)
    dr.store(dr.asarray(cupy.asarray(x)).T, tmp_path / "from_gpu.npy", scheduler=client)
    assert_same(np.load(tmp_path / "from_gpu.npy"), x.T)


def test_cupy_chunks_stay_cupy_between_workers(cupy, client, tmp_path):
    x = arange(1200, 900)
    rows = client.persist(da.from_array(x, chunks=(25, -1)).map_blocks(cupy.asarray))
    for result, expected in [
        (dr.asarray(rows).to_dask((-1, 20)), x),
        (dr.permute_dims(rows, (1, 0)), x.T),
        (dr.reshape(dr.permute_dims(rows, (1, 0)), (27, 40_000)), x.T.reshape(27, 40_000)),
        (dr.pad(rows, 3), np.pad(x, 3)),
    ]:
        assert type(result._meta) is cupy.ndarray
        blocks = client.gather(client.compute(result.to_delayed().ravel().tolist()))
        assert {type(block) for block in blocks} == {cupy.ndarray}
        assert_same(result.compute(scheduler=client).get(), expected)
    dr.store(
        dr.permute_dims(rows, (1, 0)), tmp_path / "out.zarr", chunks=(64, -1), scheduler=client
    )
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x.T)


def test_the_command_line_starts_gpu_workers(tmp_path):
    pytest.importorskip("dask_cuda")
    x = arange(30, 200, 300)
    np.save(tmp_path / "in.npy", x)
    options = ["--pattern", "t y x -> y x t", "--device", "cuda", "--device-memory", "64MiB"]
    paths = [tmp_path / "in.npy", tmp_path / "out.zarr"]
    command = [
        sys.executable,
        "-m",
        "draster",
        "copy",
        *paths,
        *options,
        "--workers",
        "2",
        "--json",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["tasks_run"]
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x.transpose(1, 2, 0))


def test_many_arrays_arrive_in_one_job(cupy, tmp_path):
    shapes = [(1031, 2053), (700, 800), (3, 5), (0, 4), (), *[(1024, 1024)] * 40, (9000, 3001)]
    rng = np.random.default_rng(0)
    arrays = {str(n): np.asarray(rng.random(shape, "f4")) for n, shape in enumerate(shapes)}
    dr.store(arrays, path := tmp_path / "x.safetensors", sync=False)
    group = dr.open_group(path)
    for chain in (lambda x: x.T, lambda x: x[5:].astype("f2") if x.ndim else x):
        results = dr.compute({name: chain(group[name]) for name in arrays}, device="cuda")
        for name, x in arrays.items():
            assert_same(results[name].get(), chain(x))
    on_gpu, on_host = dr.compute([cupy.asarray(arrays["1"]), group["1"]])
    assert_same(on_gpu.get(), on_host)
    with open(path, "r+b") as file:
        file.truncate(path.stat().st_size // 2)
    with pytest.raises((OSError, ValueError), match=r"x\.safetensors"):
        dr.compute(group, device="cuda")


def test_a_task_streams_more_arrays_than_one_batch_holds(cupy, tmp_path):
    from draster._expr.evaluate_cuda import CudaEvaluator

    arrays = {str(n): arange(700 + 300 * (n % 5), 1001, dtype="i4") + n for n in range(12)}
    dr.store(arrays, path := tmp_path / "x.safetensors", sync=False)
    group = dr.open_group(path)
    exprs = [group[name].T._expr for name in arrays]
    parts = [(x, Box.whole(x.shape), cupy.zeros(x.shape, x.dtype)) for x in exprs]
    CudaEvaluator(Limits(), Spare(16 * 7 * 2**20)).fill_each(parts)  # the largest fits in none
    for (*_, out), x in zip(parts, arrays.values(), strict=True):
        assert_same(out.get(), x.T)

"""Workers exchange CuPy chunks through CUDA IPC handles, and stay right when that fails."""

import collections
import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from subprocess import PIPE

import cloudpickle
import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import zarr
from distributed.protocol import deserialize, serialize

import draster as dr
from draster.scheduling.graphs.bundles import new_bundle
from draster.scheduling.running.cluster import local_cluster
from tests.support import ROOT, arange, assert_same

pytestmark = pytest.mark.gpu

SIDE = 6001
LENDER = """
import pickle, sys, cupy
from draster._kernels.cuda import lending
lent, ticket = lending.lend(2**23, lambda out: out.fill(7))
print(pickle.dumps(ticket).hex(), flush=True)
input()
del lent
others = [lending.lend(2**23, lambda out: out.fill(9)) for _ in range(4)]
print(flush=True)
input()
"""


@pytest.fixture
def lender():
    command = [sys.executable, "-c", LENDER]
    with subprocess.Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True) as process:
        try:
            yield process, pickle.loads(bytes.fromhex(process.stdout.readline()))
        finally:
            process.kill()


def free_and_reuse(process):
    print(file=process.stdin, flush=True)
    process.stdout.readline()


def kill(process):
    process.kill()
    process.wait()


@pytest.mark.parametrize("end", [free_and_reuse, kill])
def test_a_ticket_is_refused_once_its_memory_is_gone(lender, end):
    from draster._kernels.cuda import lending

    process, ticket = lender
    assert_same(lending.fetch(ticket).get(), np.full(2**23, 7, "uint8"))
    with pytest.raises(OSError, match="freed before it was read"):
        lending.fetch(ticket._replace(seal=bytes(16)))
    end(process)
    with pytest.raises(OSError, match="another worker's GPU memory"):
        lending.fetch(ticket)


@pytest.mark.parametrize("end", [free_and_reuse, kill])
def test_open_memory_outlives_its_lender(cupy, lender, end, monkeypatch):
    from draster._kernels.cuda import lending

    process, ticket = lender
    open_handle, others = cupy.cuda.runtime.ipcOpenMemHandle, []

    def open_then_end(handle):
        start = open_handle(handle)
        end(process)
        others.extend(lending.lend(2**23, lambda out: out.fill(5)) for _ in range(4))
        return start

    monkeypatch.setattr(cupy.cuda.runtime, "ipcOpenMemHandle", open_then_end)
    assert_same(lending.fetch(ticket).get(), np.full(2**23, 7, "uint8"))


@pytest.mark.parametrize("serializer", ["dask", "cuda", "pickle"])
def test_a_bundle_is_spilled_or_sent_with_its_values(cupy, serializer):
    x = arange(900, 700)
    gpu = cupy.asarray(x)
    bundle = new_bundle({3: gpu[:, 5:500], 8: gpu[::-2].T}, "cuda")
    copied = deserialize(*serialize(bundle, [serializer], on_error="raise"))
    gpu.fill(0)
    assert bundle.lent is None
    assert_same(copied.fragment(3).get(), x[:, 5:500])
    assert_same(copied.fragment(8).get(), x[::-2].T)


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("dask_cuda")
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with local_cluster(2, "cuda") as client:
        yield client


def counted(client):
    """Return what the workers have lent and repeated since the last call."""

    def taken():
        from draster.scheduling.graphs.gpu_exchange import counts

        found = counts.copy()
        counts.clear()
        return found

    return sum(client.run(taken).values(), collections.Counter())


def rows_of(cupy, client, *, persist=True):
    def made(block_info=None):
        (start, stop), _ = block_info[None]["array-location"]
        return cupy.arange(start * SIDE, stop * SIDE, dtype="int32").reshape(-1, SIDE)

    chunks = da.core.normalize_chunks((130, -1), (SIDE, SIDE))
    name = f"rows-{uuid.uuid4().hex}"
    rows = da.map_blocks(made, chunks=chunks, meta=cupy.empty((0, 0), "int32"), name=name)
    if persist:
        rows = client.persist(rows)
        for future in distributed.futures_of(rows):
            assert future.exception() is None
    return rows


def check_turn(client, rows):
    columns = dr.asarray(rows).to_dask((-1, 130))
    assert_same(columns.compute(scheduler=client).get(), arange(SIDE, SIDE))


@pytest.mark.parametrize("persist", [True, False])
def test_chunks_go_from_gpu_to_gpu(cupy, client, persist, tmp_path):
    rows = rows_of(cupy, client, persist=persist)
    counted(client)
    check_turn(client, rows)
    counts = counted(client)
    assert counts["lent"] > counts["repeated"] == 0
    dr.store(rows, tmp_path / "out.zarr", chunks=(SIDE, 130), scheduler=client)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], arange(SIDE, SIDE))


def before_next_fetch(action):
    from draster._kernels.cuda import lending

    def fetch(ticket, real=lending.fetch):
        lending.fetch = real
        return real(action(ticket))

    lending.fetch = fetch


def test_a_bundle_out_of_reach_goes_through_the_host(cupy, client):
    rows = rows_of(cupy, client)
    counted(client)
    client.run(before_next_fetch, lambda ticket: ticket._replace(handle=bytes(64)))
    check_turn(client, rows)
    assert counted(client)["repeated"]


def test_a_worker_dies_after_it_has_lent(cupy, client):
    rows = rows_of(cupy, client)
    (_, doomed), (survivor, _) = client.run(os.getpid).items()

    def kill_lender(ticket):
        os.kill(doomed, signal.SIGKILL)
        while psutil.pid_exists(doomed):
            time.sleep(0.01)
        return ticket

    client.run(before_next_fetch, kill_lender, workers=[survivor])
    check_turn(client, rows)
    assert not psutil.pid_exists(doomed)

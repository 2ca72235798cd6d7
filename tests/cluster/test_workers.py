"""Jobs on worker processes."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.array as da
import distributed
import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr import estimate
from draster.scheduling.planning.gathers import GatherRouter
from draster.scheduling.running import cluster, task, worker
from tests.cluster.conftest import LIMIT
from tests.cluster.watch import logged, unwatch, wait_until, watch
from tests.support import arange, assert_same

VALUES = arange(48, 64, 64)
TURN = {"chunks": (48, 8, 8), "memory": "400KiB", "sync": False}  # takes two passes


@pytest.fixture
def client(workers):
    workers.wait_for_workers(2)
    yield workers
    workers.run(unwatch)


@pytest.fixture
def source(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=(1, 64, 64))
    return dr.open(tmp_path / "in.zarr")


def stored(path):
    return zarr.open_array(path, mode="r")[...]


def live_buffers():
    gc.collect()
    return sum(type(thing) is task.Workspace for thing in gc.get_objects())


def test_two_passes_by_address(client, source, tmp_path):
    target, address = tmp_path / "out.zarr", client.scheduler.address
    plan = dr.plan(source, target, scheduler=address, verify=True, **TURN)
    with distributed.get_task_stream(client) as stream:
        report = plan.run()
    assert plan.passes > 1 and (report.tasks_run, report.tasks_skipped) == (plan.tasks, 0)
    assert_same(stored(target), VALUES)
    assert sorted(os.listdir(tmp_path)) == ["in.zarr", "out.zarr"]
    names = {distributed.utils.key_split(record["key"]) for record in stream.data}
    assert names == {"draster-plan", "draster-stage", "draster-store"}
    assert not any(client.run(live_buffers).values())
    wait_until(lambda: not client.who_has())


def test_the_active_client_is_used(client, source, tmp_path):
    client.run(watch, tmp_path / "log")
    with distributed.Client(client.scheduler.address):
        dr.store(source, tmp_path / "out.npy", sync=False)
    assert {pid for pid, _ in logged(tmp_path / "log")} <= set(client.run(os.getpid).values())
    assert logged(tmp_path / "log")
    assert_same(np.load(tmp_path / "out.npy"), VALUES)


def test_budgets_come_from_the_workers(client, tmp_path):
    zarr.create_array(
        tmp_path / "a.zarr", shape=(4096, 1024, 1024), chunks=(1, 1024, 1024), dtype="f4"
    )
    x, target = dr.open(tmp_path / "a.zarr"), tmp_path / "b.zarr"
    for memory in (None, "64GiB"):
        plan = dr.plan(x, target, chunks=(-1, 32, 32), memory=memory, scheduler=client)
        assert 0.2 * LIMIT < plan.memory_bytes < 0.6 * LIMIT
    with pytest.raises(dr.MemoryBudgetError, match="smallest worker's limit"):
        dr.plan(x, target, chunks=(-1, 256, 256), memory="64GiB", scheduler=client)


def test_a_smaller_worker_runs_fewer_slabs_or_is_refused():
    def slots(limit, task_bytes):
        memory = SimpleNamespace(
            memory_limit=limit,
            memory_target_fraction=0.5,
            memory_spill_fraction=False,
            memory_pause_fraction=0.8,
        )
        small = SimpleNamespace(memory_manager=memory, name="small", address="there")
        program = SimpleNamespace(passes=[SimpleNamespace(task_bytes=task_bytes)], slots=4)
        return worker._slots(program, small)

    assert [slots(limit * 2**40, 2**40) for limit in (0, 9, 5, 1.5)] == [4, 4, 2, 1]
    with pytest.raises(dr.MemoryBudgetError, match="worker small"):
        slots(2**40, 2**40)


def count_unpickling(log):
    def loads(payload):
        value = pickle.loads(payload)
        if isinstance(value, tuple):
            with open(log, "a") as file:
                print(os.getpid(), len(payload), file=file)
        return value

    worker.pickle = type("Counting", (), {"loads": staticmethod(loads)})


@pytest.mark.parametrize("cast", [False, True])
def test_memory_goes_as_blocks_and_the_plan_goes_once(client, tmp_path, cast):
    client.run(count_unpickling, tmp_path / "log")
    x, expected = dr.asarray(VALUES).T, VALUES.T
    if cast:
        x, expected = x.astype("f8"), expected.astype("f8")
    report = dr.store(x, tmp_path / "out.zarr", scheduler=client, **TURN | {"chunks": (8, 8, 48)})
    assert_same(stored(tmp_path / "out.zarr"), expected)
    loads = logged(tmp_path / "log")
    assert report.tasks_run > 4 and len(loads) == len({pid for pid, _ in loads})
    assert max(int(size) for _, (size,) in loads) < VALUES.nbytes / 20


def test_compute(client, source):
    blocks = da.from_array(VALUES, (5, 64, 30))
    for x in (source, dr.asarray(VALUES), dr.asarray(blocks)):
        padded = dr.pad(x.T[::3], 1)
        assert_same(padded.compute(scheduler=client), np.pad(VALUES.T[::3], 1))
    assert source[3, 4, 5].compute(scheduler=client) == VALUES[3, 4, 5]
    assert source[:0].compute(scheduler=client).shape == (0, 64, 64)
    with pytest.raises(dr.MemoryBudgetError, match="to hold the result"):
        source.compute(scheduler=client, memory="100KiB")


def test_a_large_result_is_computed_in_several_graphs(client, tmp_path):
    values = arange(3000, 4001)
    np.save(tmp_path / "a.npy", values)
    x = dr.open(tmp_path / "a.npy").T
    assert_same(x.compute(scheduler=client, memory=values.nbytes + 2**23), values.T)


def test_dask_arrays(client, tmp_path):
    values = arange(64, 512, 256)
    x = client.persist(da.arange(values.size, chunks=512 * 256, dtype="i4").reshape(values.shape))
    turned = dr.asarray(x).T.to_dask((16, 32, 64))
    assert any(name.startswith("draster-split") for name in turned.dask.layers)
    assert_same(turned.compute(scheduler=client), values.T)
    dr.store(x + 1, tmp_path / "out.zarr", chunks=(64, 32, 32), memory="8MiB", scheduler=client)
    assert_same(stored(tmp_path / "out.zarr"), values + 1)


def test_an_error_stops_every_task(client, source, tmp_path):
    log, target = tmp_path / "log", tmp_path / "out.zarr"
    plan = dr.plan(source, target, scheduler=client, **TURN)
    client.run(watch, log, 0.3, plan._schedule.passes[0].box(3).start)
    with pytest.raises(OSError, match="on fire"):
        plan.run()
    assert_stopped(client, log, plan)
    assert not target.exists()


def test_ctrl_c_stops_every_task_and_the_job_resumes(client, source, tmp_path):
    log, target = tmp_path / "log", tmp_path / "out.zarr"
    plan = dr.plan(source, target, scheduler=client, **TURN)
    client.run(watch, log, 0.3)

    def interrupt():
        wait_until(lambda: logged(log))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt, match="Run it again"):
        plan.run()
    assert_stopped(client, log, plan)
    written = len(logged(log))
    client.run(unwatch)
    assert plan.run().tasks_skipped == written
    assert_same(stored(target), VALUES)


def assert_stopped(client, log, plan):
    written = logged(log)
    time.sleep(0.5)
    assert logged(log) == written and len(written) < plan.tasks
    assert not any(client.run(live_buffers).values())


@pytest.fixture
def private(client, tmp_path, monkeypatch):
    """A path that leads to the same folder for all but one worker, and that worker's address."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    blind = min(client.nthreads())
    (tmp_path / "elsewhere").mkdir()
    home = os.getcwd()
    monkeypatch.chdir(tmp_path)
    client.run(os.chdir, tmp_path)
    client.run(os.chdir, tmp_path / "elsewhere", workers=[blind])
    yield "/proc/self/cwd", blind
    client.run(os.chdir, home)


@pytest.mark.parametrize("hidden", ["source", "scratch"])
def test_a_worker_that_cannot_see_a_place_is_named(client, source, tmp_path, private, hidden):
    places = dict.fromkeys(["source", "scratch"], tmp_path) | {hidden: private[0]}
    x = dr.open(f"{places['source']}/in.zarr")
    with pytest.raises(OSError, match=f"worker .*{private[1]}.* cannot .* the {hidden}"):
        dr.store(x, tmp_path / "out.zarr", scratch=places["scratch"], scheduler=client, **TURN)
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "in.zarr"]
    assert not os.listdir(tmp_path / "elsewhere")


@pytest.mark.parametrize("hidden", ["source", "scratch"])
def test_a_worker_that_joins_later_is_checked(
    client, source, tmp_path, private, hidden, monkeypatch
):
    places = dict.fromkeys(["source", "scratch"], tmp_path) | {hidden: private[0]}
    x, ask = dr.open(f"{places['source']}/in.zarr"), cluster.ClusterRunner._ask_workers
    monkeypatch.setattr(
        cluster.ClusterRunner,
        "_ask_workers",
        lambda runner, function, *args: (
            {} if function is worker.check else ask(runner, function, *args)
        ),
    )
    client.run(watch, tmp_path / "log", 0.05)
    with pytest.raises(OSError, match=f"worker .*{private[1]}.* cannot .* the {hidden}"):
        dr.store(x, tmp_path / "out.zarr", scratch=places["scratch"], scheduler=client, **TURN)
    assert not os.listdir(tmp_path / "elsewhere") and not (tmp_path / "out.zarr").exists()


def test_a_source_that_cannot_travel_is_refused(client, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file, pytest.raises(TypeError, match="be sent"):
        dr.store(file.create_dataset("x", data=VALUES), tmp_path / "b.npy", scheduler=client)
    assert os.listdir(tmp_path) == ["a.h5"]


@pytest.mark.parametrize("scheduler", ["processes", 4, object()])
def test_other_schedulers_are_refused(source, tmp_path, scheduler):
    with pytest.raises(ValueError, match="scheduler must be"):
        dr.store(source, tmp_path / "out.zarr", scheduler=scheduler)


def test_the_plan_outlives_every_worker_that_holds_it(client, source, tmp_path):
    log, target = tmp_path / "log", tmp_path / "out.zarr"
    plan = dr.plan(source, target, scheduler=client, **TURN)
    client.run(watch, log, 0.2)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(plan.run)
        wait_until(lambda: logged(log))
        for pid in client.run(os.getpid).values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # its nanny starts another
        report = running.result()
    assert (report.tasks_run, report.tasks_skipped) == (plan.tasks, 0)
    assert_same(stored(target), VALUES)


def test_workers_cannot_write_to_a_copy_of_a_store(client):
    with pytest.raises(ValueError, match="would be lost"):
        dr.store(np.ones(3), zarr.storage.MemoryStore(), scheduler=client)


def test_shuffles_and_gathers_keep_their_order(client, source, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "_ROW_COST", 2**26)  # so that so small a job takes buckets
    monkeypatch.setattr(GatherRouter, "_enough_rows", lambda *_: 10)

    def arrays(x):
        y = dr.shuffle(x, seed=1)
        return {"train": y[:40], "valid": y[40:], "picked": x[np.arange(99) ** 2 % 47]}

    plan = dr.plan(arrays(dr.open(tmp_path / "in.zarr")), tmp_path / "out.zarr", scheduler=client)
    assert all(route.has_buckets for route in plan._schedule.routes)
    plan.run()
    for name, values in arrays(VALUES).items():
        assert_same(zarr.open_array(tmp_path / "out.zarr" / name)[...], values)

"""Appends that are killed while a reader polls, and many processes that fill one template.

`DRASTER_KILL_POINTS=200 pytest tests/safety/test_archives.py` kills 200 appends on disk and 20 on
S3, and starts 16 processes.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import threading
import types
import uuid
import warnings

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._formats.zarr import patching
from draster._io.remote import RemoteFolder
from tests import s3_server as server
from tests.archives import days, opened
from tests.support import arange, assert_same
from tests.test_faults import FORK, KILL_POINTS, run_until

pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore:.*fork:DeprecationWarning")

FULL = KILL_POINTS >= 200
PROCESSES = 16 if FULL else 4
WHOLE = days(0, 12)
LAYOUTS = [
    {"chunks": {"time": 3, "lat": 2}},
    {"chunks": {"time": 1, "lat": 2}, "shards": {"time": 8, "lat": 4}},
    {"chunks": {"time": 3, "lat": 2}, "zarr_format": 2},
    {"chunks": {"time": 2, "lon": 3}, "shards": {"time": 16, "lon": 6}},
]
# The third day of these falls between two of the archive's, so its times must be rewritten.
LATE = WHOLE.assign_coords(time=WHOLE.time + (np.arange(12) == 6) * np.timedelta64(1, "h"))
CHANGES = {}  # how many each kind of append makes to the disk


def look(store, *states, consolidated=True):
    """Return the state that zarr-python finds the group in, and fail if it is none of these."""
    group = zarr.open_group(store, mode="r", use_consolidated=consolidated)
    unit, _, epoch = group["time"].attrs["units"].partition(" since ")
    step = np.timedelta64(1, {"days": "D", "hours": "h"}[unit])
    seen = {name: group[name][...] for name in ("t2m", "rain", "time")}
    seen["time"] = np.datetime64(epoch) + seen["time"] * step
    found = [s for s in states if all(np.array_equal(seen[n], s.variables[n]) for n in seen)]
    assert found
    return found[0]


@contextlib.contextmanager
def polling(store, *states):
    errors, ended = [], threading.Event()

    def poll():
        try:
            while not ended.is_set():
                look(store, *states)
                alone = zarr.open_array(store, path="t2m", mode="r")[...]
                assert any(np.array_equal(alone, state.t2m) for state in states)
        except BaseException as error:
            errors.append(error)

    reader = threading.Thread(target=poll)
    reader.start()
    try:
        yield
    finally:
        ended.set()
        reader.join()
    assert not errors


def kill_and_rerun(seed, target, store, killed, **options):
    """`killed(x, share)` kills an append of `x` after that share of its changes."""
    rng, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    whole = LATE if seed % 3 == 0 and "zarr_format" not in layout else WHOLE
    old, new = whole.isel(time=slice(5)), whole.isel(time=slice(10))
    plan = functools.partial(dr.plan, target=target, append="time", **options)
    plan(old, **layout).run()
    other = new.assign(t2m=new.t2m.where(new.time <= old.time[-1], -new.t2m))
    first = other if seed % 2 else new  # whose values must never show unless it got to the end
    with polling(store, old, first):
        killed(first.isel(time=slice(4, None)), rng.random() ** 0.5)
    look(store, old, first)
    plan(old.isel(time=[4])).run()
    seen = look(store, old, first)
    look(store, seen, consolidated=False)
    if seen is old and seed % 4 < 2:
        plan(whole.isel(time=[5])).run()
        look(store, whole.isel(time=slice(6)))
    plan(whole.isel(time=slice(5, None)), overwrite=seen is other).run()
    look(store, whole)


@pytest.mark.parametrize("seed", range(KILL_POINTS if FULL else 4))
def test_a_killed_append_shows_the_old_archive_or_the_new(tmp_path, seed):
    target, sync = tmp_path / "a.zarr", seed % 5 == 0

    def killed(x, share):
        # With `verify`, even so small a job keeps a journal.
        options = {"append": "time", "sync": sync, "verify": seed % 7 < 2}
        if (kind := (seed % 12, options["verify"])) not in CHANGES:
            shutil.copytree(target, trial := tmp_path / "trial.zarr")
            CHANGES[kind] = run_until(dr.plan(x, trial, **options), float("inf"))
            shutil.rmtree(trial)
        run_until(dr.plan(x, target, **options), 1 + int(share * CHANGES[kind]))

    kill_and_rerun(seed, target, target, killed, sync=sync)
    assert os.listdir(tmp_path) == ["a.zarr"]
    assert not list(tmp_path.rglob("*draster*"))


def test_an_unlabelled_append_that_is_killed_is_made_once(tmp_path):
    for point in itertools.count(1, 1 if FULL else 6):
        target = tmp_path / f"{point}.zarr"
        dr.store(arange(3, 2), target, chunks=(2, 2), sync=False)
        plan = functools.partial(dr.plan, arange(7, 2)[3:], target, append=0, sync=False)
        if run_until(plan(), point) < point:
            break
        shown = zarr.open_array(target).shape == (7, 2)
        if not shown or list(tmp_path.glob("*-jobs/append-*")):  # else it had ended
            plan().run()
        assert_same(zarr.open_array(target)[...], arange(7, 2))


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_a_shards_old_index_still_reads_its_old_values(tmp_path, index_location):
    whole = np.random.default_rng(0).integers(0, 999, (12, 300), "i4")
    shards = {"shape": (12, 300), "index_location": index_location}
    array = zarr.create_array(tmp_path, data=whole[:1], chunks=(4, 100), shards=shards)
    codec = numcodecs.Zstd()
    for length in range(1, 12):
        data = (tmp_path / "c/0/0").read_bytes()
        index = np.frombuffer(data[:144] if index_location == "start" else data[-148:-4], "<u8")
        dr.store(whole[length : length + 1], tmp_path, append=0, sync=False)
        data = (tmp_path / "c/0/0").read_bytes()
        for (row, column), (start, size) in zip(
            np.ndindex(3, 3), index.reshape(9, 2).tolist(), strict=True
        ):
            if 4 * row < length < 11:
                values = np.frombuffer(codec.decode(data[start : start + size]), "i4").reshape(
                    4, 100
                )
                held = whole[:length][4 * row : 4 * row + 4, 100 * column : 100 * column + 100]
                assert_same(values[: len(held)], held)
    assert_same(zarr.open_array(tmp_path)[...], whole)
    array = zarr.create_array(tmp_path / "once", data=whole, chunks=(4, 100), shards=shards)
    assert len(data) <= (1.01 + patching._MOST_WASTE) * array.nbytes_stored()


def fill(target, options, start, stop, barrier):
    plan = dr.plan(days(start, stop), target, region="auto", **options)
    barrier.wait(120)
    plan.run()


def fill_together(context, target, **options):
    """Fork the processes that fill a template. With chunks of 3, neighbours share one."""
    barrier = context.Barrier(PROCESSES)
    jobs = [(target, options, 2 * n, 2 * n + 2, barrier) for n in range(PROCESSES)]
    children = [context.Process(target=fill, args=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * PROCESSES


@pytest.mark.parametrize("chunk", [2, 3])
def test_processes_fill_one_template(tmp_path, chunk):
    whole = days(0, 2 * PROCESSES)
    dr.store(whole, tmp_path / "a.zarr", template=True, chunks={"time": chunk})
    dr.plan(whole, tmp_path / "a.zarr", region="auto")  # so that the children import nothing
    fill_together(FORK, tmp_path / "a.zarr")
    xr.testing.assert_equal(opened(tmp_path / "a.zarr"), whole)
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.fixture
def bucket(port, no_cloud):
    """Its processes fork from one that has imported everything and sent no request."""
    prefix, context = uuid.uuid4().hex, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return types.SimpleNamespace(
        url=f"s3://{server.BUCKET}/{prefix}/a.zarr",
        store=zarr.storage.ObjectStore(server.reference_store(port, f"{prefix}/a.zarr")),
        options={"storage_options": server.storage_options(port)},
        names=lambda: {
            f["path"].split("/")[0] for f in server.reference_store(port, prefix).list().collect()
        },
        context=context,
    )


def die_at_a_request(point, x, target, options):
    """Kill an append as it sends the `point`th request that changes the bucket."""
    counter = itertools.count(1)

    def counted(method):
        def call(*args, **kwargs):
            if next(counter) >= point:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args, **kwargs)

        return call

    RemoteFolder._upload, RemoteFolder.delete = map(
        counted, (RemoteFolder._upload, RemoteFolder.delete)
    )
    with warnings.catch_warnings(action="ignore"):
        dr.store(x, target, append="time", **options)


@pytest.mark.parametrize("seed", range(20 if FULL else 1))
def test_a_killed_append_on_s3(bucket, seed):
    def killed(x, share):
        point = 1 + int(share * 26)
        child = bucket.context.Process(
            target=die_at_a_request, args=(point, x, bucket.url, bucket.options)
        )
        child.start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)

    kill_and_rerun(seed, bucket.url, bucket.store, killed, **bucket.options)
    assert bucket.names() == {"a.zarr"}


@pytest.mark.parametrize("chunk", [2, 3] if FULL else [3])
def test_processes_fill_one_template_on_s3(bucket, chunk):
    whole = days(0, 2 * PROCESSES)
    dr.store(whole, bucket.url, template=True, chunks={"time": chunk}, **bucket.options)
    fill_together(bucket.context, bucket.url, **bucket.options)
    dr.store(whole.t2m * 2, f"{bucket.url}/double", **bucket.options)
    xr.testing.assert_equal(
        opened(bucket.store, consolidated=True), whole.assign(double=whole.t2m * 2)
    )
    assert bucket.names() == {"a.zarr"}

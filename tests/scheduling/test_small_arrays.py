"""Many small arrays share tasks and markers."""

import gc
import os

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

import draster as dr
from draster._api.storing import store
from draster._expr import blocks, build, tree
from draster._storage.source import digest
from draster.scheduling.running import job
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same

DTYPES = ["u1", "f8", "i2", "f4"]
TENSORS = {f"t{n}": (arange(n % 5 + 1, 3) + n).astype(DTYPES[n % 4]) for n in range(40)}
TENSORS |= {"scalar": np.array(7, "i4"), "empty": np.zeros((0, 3), "f4")}


@pytest.fixture
def group(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "in.safetensors")
    return dr.open_group(tmp_path / "in.safetensors")


def check(path, expected):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            found = {name: file[name][...] for name in file}
    elif path.suffix == ".zarr":
        found = {name: np.asarray(x[...]) for name, x in zarr.open_group(path).arrays()}
    else:
        found = safetensors.numpy.load_file(path)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(found[name], values)


def stop_after_one_task(monkeypatch, plan):
    add, sizes = Markers.add_shared, []

    def add_and_stop(markers, slabs):
        add(markers, slabs)
        sizes.append(len(slabs))
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add_shared", add_and_stop)
        plan.run()
    return sizes[0]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("suffix", [".safetensors", ".zarr", ".h5"])
def test_a_stopped_job_goes_on_from_a_shared_marker(group, tmp_path, monkeypatch, suffix, verify):
    changes = {"t1": lambda x: x.mT, "t2": lambda x: x.astype("f4")[::-1]}
    group |= {name: change(group[name]) for name, change in changes.items()}
    group["held"] = arange(4, 4)
    target = tmp_path / f"out{suffix}"
    plan = dr.plan(group, target, scheduler="synchronous", sync=False, verify=verify)
    done = stop_after_one_task(monkeypatch, plan)
    assert done > 10 and len(list(tmp_path.glob("*work/done/*"))) == 1
    report = plan.run()
    assert (report.tasks_skipped, report.tasks_run) == (done, plan.tasks - done)
    changed = {name: change(TENSORS[name]) for name, change in changes.items()}
    check(target, TENSORS | changed | {"held": arange(4, 4)})


def test_digests_made_for_each_kind_equal_those_made_one_by_one(group):
    # The first two dtypes are equal, and are spelled differently; so are the last two.
    fields = [("a", "i4"), ("b", "i4")]
    dtypes = ["f4", np.dtype("f4").newbyteorder("<"), fields, np.dtype(fields, align=True)]
    exprs = [x._expr for x in group.values()]
    for dtype in dtypes:
        source = exprs[0].source.at(0, 10**6)
        source.dtype = np.dtype(dtype)
        facts = source.label, source.opened, 0, source.shape, source.dtype, None
        assert source.fingerprint() == digest(*facts)
        exprs.append(build.from_source(source))
    exprs += [x.T._expr for x in group.values()]
    assert tree.fingerprints(exprs) == list(map(tree.fingerprint, exprs))


def test_neighbours_are_one_read_and_one_write(tmp_path, monkeypatch):
    tensors = {f"t{n:03}": arange(2, 3) + n for n in range(200)}
    safetensors.numpy.save_file(tensors, tmp_path / "in.safetensors")
    group, calls = dr.open_group(tmp_path / "in.safetensors"), []
    for name in ("preadv", "pwrite"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, call=call: calls.append(call) or call(*args))
    dr.store(group, tmp_path / "out.safetensors", scheduler="synchronous")
    assert len(calls) == 5  # two tasks, and the header
    check(tmp_path / "out.safetensors", tensors)


@pytest.mark.parametrize(
    ("first", "second"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_rows_of_neighbours_are_copied_as_one(tmp_path, monkeypatch, first, second):
    monkeypatch.setattr(job, "MANY_ARRAYS", 10)
    monkeypatch.setattr(store, "MANY_ARRAYS", 10)
    tensors = {f"t{n:02}": (arange(n % 3, 3) + n).astype(DTYPES[n // 10]) for n in range(40)}
    safetensors.numpy.save_file(tensors, tmp_path / "in.safetensors")

    def made(group):
        kept = {name: x for name, x in group.items() if name != "t05"}
        return kept | {"t14": group["t14"].T, "t31": group["t32"], "again": group["t32"]}

    group, target = made(dr.open_group(tmp_path / "in.safetensors")), tmp_path / "out.safetensors"
    plan = dr.plan(group, target, scheduler="synchronous", verify=first)
    assert (plan.tasks < 15) != first
    add, added = Markers.add, []

    def add_and_stop(*args):
        added.append(add(*args))
        if len(added) == 3:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", add_and_stop)
        patch.setattr(Markers, "add_shared", lambda m, slabs: [m.add(*s, None) for s in slabs])
        plan.run()
    report = dr.store(group, target, verify=second)
    assert report.tasks_skipped == (0 if second and not first else 3)
    assert gc.isenabled()
    check(target, made(tensors))


def test_a_lost_chunk_costs_the_arrays_that_share_its_marker(group, tmp_path, monkeypatch):
    plan = dr.plan(group, tmp_path / "out.zarr", scheduler="synchronous", sync=False)
    stop_after_one_task(monkeypatch, plan)
    next(tmp_path.glob("*work/new/out.zarr/t*/c/0/0")).unlink()
    assert plan.run().tasks_skipped == 0
    check(tmp_path / "out.zarr", TENSORS)


def test_a_budget_too_small_to_share_tasks_resumes_beside_a_spill(group, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "DECODE_COST", 1000)
    large = arange(64, 256, 256)
    zarr.create_array(tmp_path / "large.zarr", data=large, chunks=(1, 256, 256))
    arrays = {**group, "large": dr.open(tmp_path / "large.zarr").mT, "last": group["t1"]}
    options = {"chunks": (-1, 16, 16), "scheduler": "synchronous", "sync": False}
    plan = dr.plan(arrays, tmp_path / "out.zarr", memory="4MiB", **options)
    assert plan.passes == 2
    add, added = Markers.add, []

    def add_and_stop(*args):
        added.append(add(*args))
        if len(added) == len(TENSORS) + 3:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", add_and_stop)
        plan.run()
    report = dr.store(arrays, tmp_path / "out.zarr", memory="64MiB", **options)
    assert (report.tasks_skipped, report.tasks_run) == (len(added), plan.tasks - len(added))
    check(tmp_path / "out.zarr", TENSORS | {"large": large.mT, "last": TENSORS["t1"]})


def test_ranges_of_rows_and_views_of_one_source(tmp_path):
    tensors = {f"t{n}": arange(6, 4) + 24 * n for n in range(8)}
    safetensors.numpy.save_file(tensors, tmp_path / "in.safetensors")

    def made(group, xp):
        a, b, c, d, e, f, g, h = (group[name] for name in tensors)
        joins = [xp.concat([a[1:3], b[4:]]), xp.stack([c[:2], d[2:4]]), xp.concat([e, f])]
        views = [g[:1], g[::-1], g[:, 1:], g.T, g, g[2], g[1:3, ::-1], h[:4], h[4:], h[5:]]
        return {f"r{n}": x for n, x in enumerate([*joins, *views, *[g[n % 6] for n in range(30)]])}

    dr.store(made(dr.open_group(tmp_path / "in.safetensors"), dr), tmp_path / "out.safetensors")
    check(tmp_path / "out.safetensors", made(tensors, np))

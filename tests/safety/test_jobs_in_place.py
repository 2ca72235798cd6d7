"""Jobs that change a store in place stay right when other jobs run during or between their runs."""

import contextlib

import numpy as np
import psutil
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._io.publishing.local import LocalStaging
from draster._io.store_folder import StoreFolder
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

DATA = arange(2, 64, 128, 256)
SMALL = {"memory": "4MiB", "sync": False, "scheduler": "synchronous"}


@contextlib.contextmanager
def after_slabs(monkeypatch, count, action):
    """Call `action` once, when a job within this has finished `count` slabs."""
    add, added = Markers.add, []

    def add_and_act(markers, *slab):
        add(markers, *slab)
        added.append(slab)
        if len(added) == count:
            action()

    with monkeypatch.context() as patch:
        patch.setattr(Markers, "add", add_and_act)
        yield
    assert len(added) >= count


def stop(*_):
    raise InterruptedError


def test_regions_that_share_a_scratch_folder_keep_apart(tmp_path, monkeypatch):
    for n, part in enumerate(DATA):
        zarr.create_array(tmp_path / f"{n}.zarr", data=part, chunks=(1, 128, 256))
    turned = DATA.transpose(0, 2, 3, 1)
    target = zarr.create_array(
        tmp_path / "out.zarr", shape=turned.shape, dtype=DATA.dtype, chunks=(1, 16, 16, 64)
    )

    def fill(n):
        x = dr.permute_dims(dr.open(tmp_path / f"{n}.zarr")[None], (0, 2, 3, 1))
        plan = dr.plan(x, target, region=slice(n, n + 1), scratch=tmp_path / "fast", **SMALL)
        assert plan.passes == 2
        plan.run()

    def fill_part_of_the_other():
        with after_slabs(monkeypatch, 3, stop), pytest.raises(InterruptedError):
            fill(1)

    with after_slabs(monkeypatch, 3, fill_part_of_the_other):
        fill(0)
    fill(1)
    assert_same(target[...], turned)
    assert not list((tmp_path / "fast").iterdir())


@pytest.mark.parametrize("stopped", ["midway", "at the end"])
@pytest.mark.parametrize("shards", [None, (8, 128, 256)], ids=str)
def test_a_rerun_writes_again_what_was_overwritten_since(tmp_path, monkeypatch, stopped, shards):
    data = DATA[0] + 1
    layout = {"chunks": (4, 128, 256), "shards": shards, "compressors": None}
    target = zarr.create_array(tmp_path / "a.zarr", shape=data.shape, dtype=data.dtype, **layout)
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        if stopped == "midway":
            stack.enter_context(after_slabs(patch, 3, stop))
        else:
            patch.setattr(LocalStaging, "finish", stop)
        with pytest.raises(InterruptedError):
            dr.store(data, target, region=(), **SMALL)
    target[1] = 7  # its file keeps its size
    report = dr.store(data, target, region=(), **SMALL)
    assert_same(target[...], data)
    assert report.tasks_skipped >= 2


def test_strings_that_arrive_after_the_plan_are_not_cut_short(tmp_path):
    target = zarr.create_array(tmp_path / "a.zarr", shape=(4,), dtype=str, chunks=(4,))
    plan = dr.plan(np.array(["a", "b"]), target, region=slice(0, 2))
    dr.store(np.array(["a long one", "another"]), target, region=slice(2, 4))
    plan.run()
    assert target[...].tolist() == ["a", "b", "a long one", "another"]


def test_an_append_that_widens_an_array_keeps_a_region_written_after_its_plan(tmp_path):
    def names(*values):
        return xr.Dataset({"name": ("t", np.array(values))})

    dr.store(names("a", "b"), path := tmp_path / "a.zarr")
    plan = dr.plan(names("longer"), path, append="t")
    dr.store(names("c"), path, region={"t": slice(1, 2)})
    plan.run()
    assert xr.open_zarr(path).name.values.tolist() == ["a", "c", "longer"]


def test_a_first_append_does_not_write_into_a_target_that_a_stopped_job_left(monkeypatch):
    store, data = zarr.storage.MemoryStore(), arange(4, 5) + 1
    dr.store(data, store)

    def clear_and_stop(folder, remove=StoreFolder.remove):
        remove(folder)
        if folder.path == "store.zarr":
            stop()

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(StoreFolder, "remove", clear_and_stop)
        dr.store(-data, store, overwrite=True)
    with pytest.raises(FileExistsError):
        dr.store(0 * data, store, append=0, overwrite=True)
    dr.store(0 * data, store, append=0, overwrite=True)
    assert_same(zarr.open_array(store)[...], np.concatenate([-data, 0 * data]))


def test_unsynced_scratch_for_an_object_store_is_not_trusted_after_a_restart(tmp_path, monkeypatch):
    store, turned = zarr.storage.MemoryStore(), DATA[0].transpose(1, 2, 0)
    zarr.create_array(tmp_path / "a.zarr", data=DATA[0], chunks=(1, 128, 256))
    x = dr.permute_dims(dr.open(tmp_path / "a.zarr"), (1, 2, 0))
    options = SMALL | {"chunks": (16, 16, -1), "scratch": tmp_path / "fast"}
    with after_slabs(monkeypatch, 3, stop), pytest.raises(InterruptedError):
        dr.store(x, store, **options)
    for path in (paths := list(tmp_path.glob("fast/*/0/*"))):
        path.write_bytes(bytes(path.stat().st_size))
    monkeypatch.setattr(psutil, "boot_time", lambda: 2.0**40)
    dr.store(x, store, **options)
    assert paths
    assert_same(zarr.open_array(store)[...], turned)

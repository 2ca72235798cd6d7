"""Jobs that change a store in place stay right when other jobs run during or between their runs."""

import contextlib
import functools
import os
import sys

import numpy as np
import psutil
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._api.archives import appending
from draster._io.local import Pending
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


def names(*values):
    return xr.Dataset({"name": ("t", np.array(values))})


def test_an_append_that_widens_an_array_keeps_a_region_written_after_its_plan(tmp_path):
    dr.store(names("a", "b"), path := tmp_path / "a.zarr")
    plan = dr.plan(names("longer"), path, append="t")
    dr.store(names("c"), path, region={"t": slice(1, 2)})
    plan.run()
    assert xr.open_zarr(path).name.values.tolist() == ["a", "c", "longer"]


def test_an_append_that_widens_an_array_keeps_a_region_written_as_it_reads(tmp_path, monkeypatch):
    def read_and_fill(*args, read=appending.materialize):
        values = read(*args)
        monkeypatch.setattr(appending, "materialize", read)
        dr.store(names("c"), path, region={"t": slice(1, 2)})
        return values

    dr.store(names("a", "b"), path := tmp_path / "a.zarr")
    monkeypatch.setattr(appending, "materialize", read_and_fill)
    dr.store(names("longer"), path, append="t")
    assert xr.open_zarr(path).name.values.tolist() == ["a", "c", "longer"]


@pytest.mark.parametrize("shards", [None, (8, 128, 256)], ids=str)
@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_a_region_of_a_lone_array_runs_beside_an_append(tmp_path, monkeypatch, stopped, shards):
    data, path = DATA[0] + 1, tmp_path / "a.zarr"
    zarr.create_array(path, data=data[:14], chunks=(4, 128, 256), shards=shards, compressors=None)
    options = SMALL | {"memory": "7MiB"} if shards else SMALL
    append = functools.partial(dr.store, data[14:].copy(), path, append=0, **options)

    def fill(step):
        data[step] = 7
        dr.store(data[step : step + 1], path, region=slice(step, step + 1), **options)

    if stopped:
        with after_slabs(monkeypatch, 3, stop), pytest.raises(InterruptedError):
            append()
        fill(13)  # in the chunk that the append has begun to fill
        append()
    else:
        with after_slabs(monkeypatch, 3, lambda: fill(1)):
            append()
    assert_same(zarr.open_array(path)[...], data)
    assert os.listdir(tmp_path) == ["a.zarr"]


OLD, NEW = arange(4, 6) + 1, -arange(6, 6) - 1


def make_group(store, zarr_format):
    """Make a store in which two groups list the array `g/x`."""
    root = zarr.create_group(store, zarr_format=zarr_format, overwrite=True)
    for name in ("g/x", "kept"):
        root.create_array(name, data=OLD, chunks=(2, 6))
    zarr.consolidate_metadata(store, "g")
    zarr.consolidate_metadata(store)


def listed(store):
    """Return what each listing shows of `g/x`, and fail if that is wrong."""
    found = []
    for group, name in [("", "g/x"), ("g", "x")]:
        try:
            values = zarr.open_consolidated(store, path=group, mode="r")[name][...]
        except (KeyError, ValueError, FileNotFoundError):
            found.append(None)
        else:
            found.append("old" if np.array_equal(values, OLD) else "new")
            assert_same(values, OLD if found[-1] == "old" else NEW)
    assert_same(zarr.open_consolidated(store, mode="r")["kept"][...], OLD)
    return found


@pytest.mark.parametrize("exchanged", [False, True])
@pytest.mark.parametrize(("zarr_format", "member"), [(2, "g"), (3, "g/x")])
def test_a_member_is_never_read_by_the_listing_of_the_one_it_replaces(
    tmp_path, monkeypatch, zarr_format, member, exchanged
):
    def publish_and_die(*args, publish=LocalStaging.publish):
        if exchanged:
            publish(*args)
        raise SystemExit

    make_group(path := tmp_path / "a.zarr", zarr_format)
    new = {"x": NEW} if member == "g" else NEW
    plan = functools.partial(dr.plan, new, path / member, chunks=(4, 3), overwrite=True, **SMALL)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LocalStaging, "publish", publish_and_die)
        plan().run()
    listed(path)
    plan().run()
    assert listed(path) == ["new", "new"]


@pytest.mark.parametrize(("zarr_format", "member"), [(2, "g/x"), (3, "g")])
def test_no_request_that_replaces_a_member_shows_wrong_values(monkeypatch, zarr_format, member):
    make_group(store := zarr.storage.MemoryStore(files := {}), zarr_format)
    states = []
    for name in ("set", "delete"):

        async def noting(*args, change=getattr(zarr.storage.MemoryStore, name), **options):  # noqa: B008
            await change(*args, **options)
            states.append({k: v for k, v in files.copy().items() if "draster" not in k})

        monkeypatch.setattr(zarr.storage.MemoryStore, name, noting)
    new = {"x": NEW} if member == "g" else NEW
    dr.store(new, zarr.storage.StorePath(store, member), chunks=(4, 3), overwrite=True, **SMALL)
    seen = [listed(zarr.storage.MemoryStore(state)) for state in states]
    assert len(seen) > 5 and seen[-1] == ["new", "new"]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_append_to_a_group_that_is_not_listed_spoils_no_listing(
    tmp_path, monkeypatch, zarr_format
):
    make_group(path := tmp_path / "a.zarr", zarr_format)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LocalStaging, "publish", lambda *_: sys.exit())
        dr.store({"x": NEW}, path / "g", overwrite=True, **SMALL)
    dr.store(NEW, path / "g/x", append=0)
    assert_same(zarr.open_consolidated(path, mode="r")["kept"][...], OLD)
    assert_same(zarr.open_consolidated(path / "g", mode="r")["x"][...], np.vstack([OLD, NEW]))


def test_a_stopped_append_does_not_list_a_member_that_is_being_replaced(tmp_path, monkeypatch):
    def place_and_die(pending, place=Pending.place):
        place(pending)
        if (tmp_path / "a.zarr.draster-jobs/commit.json").exists():
            raise SystemExit

    def fill_and_publish(*args, publish=LocalStaging.publish):
        dr.store(OLD[:1], path / "kept", region=slice(0, 1))  # which finishes any logged change
        publish(*args)
        listed(path)

    make_group(path := tmp_path / "a.zarr", 3)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Pending, "place", place_and_die)
        dr.store(NEW, path / "g/x", append=0)
    monkeypatch.setattr(LocalStaging, "publish", fill_and_publish)
    dr.store(NEW, path / "g/x", chunks=(4, 3), overwrite=True, **SMALL)
    assert listed(path) == ["new", "new"]


def test_a_member_that_cannot_be_replaced_stays_listed(tmp_path, monkeypatch):
    make_group(path := tmp_path / "a.zarr", 3)
    with after_slabs(monkeypatch, 1, (path / "g/x/notes.txt").touch):
        plan = dr.plan(NEW, path / "g/x", overwrite=True, **SMALL)
        with pytest.raises(FileExistsError, match="notes"):
            plan.run()
    assert listed(path) == ["old", "old"]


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

"""Stores of zarr-python, Icechunk and obstore, as sources and as targets."""

import gc
import os
import pickle
import tempfile

import dask.array as da
import icechunk
import numpy as np
import obstore.store
import pytest
import xarray as xr
import zarr
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

import draster as dr
from draster.scheduling.running.journal import Markers
from tests.archives import days
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

DATA = arange(12, 20, 30) + 1
DATASET = xr.Dataset({"v": (("t", "y", "x"), DATA, {"units": "K"})}, {"t": np.arange(12)})


def repository(path=None):
    storage = icechunk.local_filesystem_storage(str(path)) if path else icechunk.in_memory_storage()
    return icechunk.Repository.create(storage)


STORES = {
    "memory": MemoryStore,
    "wrapped": lambda: WrapperStore(MemoryStore()),
    "obstore": lambda: zarr.storage.ObjectStore(obstore.store.MemoryStore()),
    "icechunk": lambda: repository().writable_session("main").store,
}


@pytest.fixture(params=STORES)
def store(request):
    return STORES[request.param]()


def opened(store, **options):
    return xr.open_zarr(store, consolidated=False, **options).load()


@pytest.mark.parametrize(
    "layout", [{"chunks": (5, 8, 30), "compressor": "none"}, {"chunks": 4, "shards": 12}], ids=str
)
def test_an_array_goes_in_and_out(store, layout, tmp_path):
    dr.store(DATA, store, verify=True, **layout)
    assert_same(zarr.open_array(store)[...], DATA)
    assert_same(dr.open(store)[1:9, ::3].T.compute(), DATA[1:9, ::3].T)
    dr.store(dr.open(store), tmp_path / "a.zarr", sync=False)
    assert_same(zarr.open_array(tmp_path / "a.zarr")[...], DATA)


def test_a_group_is_replaced_only_when_asked(store, tmp_path):
    DATASET.rename(v="old").to_zarr(store, consolidated=False)
    DATASET.to_zarr(tmp_path / "a.zarr", zarr_format=2)
    with pytest.raises(FileExistsError):
        dr.store(DATASET, store)
    with pytest.raises(ValueError, match="sources are never changed"):
        dr.store(dr.open_group(store), store, overwrite=True)
    assert "old" in opened(store)
    dr.store(dr.open_group(tmp_path / "a.zarr"), store, overwrite=True)
    xr.testing.assert_identical(opened(store), DATASET)


@pytest.mark.parametrize("shards", [None, {"t": 8}], ids=str)
def test_appends_regions_and_new_members(store, shards):
    for start, stop in [(0, 3), (3, 4), (2, 11), (11, 12)]:
        part = DATASET.isel(t=slice(start, stop))
        dr.store(part, store, append="t", chunks={"t": 2, "y": 10}, shards=shards)
    xr.testing.assert_identical(opened(store), DATASET)
    dr.store(-DATASET.isel(t=slice(3, 5)), store, region="auto")
    dr.store(DATASET.v * 2, StorePath(store, "twice"))
    expected = DATASET.assign(twice=DATASET.v * 2).copy(deep=True)
    expected.v[3:5] *= -1
    xr.testing.assert_equal(opened(store), expected)


def test_a_job_that_fails_goes_on_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store, mark, calls = MemoryStore(), Markers.add, []

    def failing(self, *args, **options):
        calls.append(mark(self, *args, **options))
        if len(calls) == 2:
            raise OSError("stopped")

    x = dr.broadcast_to(dr.asarray(DATA), (200, *DATA.shape))
    options = {"chunks": (1, -1, -1, -1), "memory": "4MiB", "scheduler": "synchronous"}
    monkeypatch.setattr(Markers, "add", failing)
    with pytest.raises(OSError, match="stopped"):
        dr.store(x, store, **options)
    with pytest.raises(FileNotFoundError):
        zarr.open_array(store, mode="r")
    assert dr.store(x, store, **options).tasks_skipped
    assert_same(zarr.open_array(store, mode="r")[...], x.compute())
    del store
    gc.collect()
    assert not os.listdir(tmp_path)


def test_icechunk_shows_nothing_before_the_commit(tmp_path):
    repo = repository(tmp_path)
    session = repo.writable_session("main")
    with pytest.raises(ValueError, match="only Zarr 3"):
        dr.store(DATASET, session.store, zarr_format=2)
    dr.store(DATASET, session.store)
    with pytest.raises(FileNotFoundError):
        dr.open_group(repo.readonly_session("main").store)
    session.commit("first")
    snapshot = repo.readonly_session("main").store
    assert_same(pickle.loads(pickle.dumps(dr.open(snapshot, "v"))).compute(), DATA)
    with pytest.raises(TypeError, match="read-only"):
        dr.store(DATASET, snapshot, overwrite=True)
    with pytest.raises(ValueError, match="an Icechunk repository"):
        dr.open_group(tmp_path)


@pytest.mark.parametrize("opening", [dr.asarray, lambda array: dr.open(array.store)])
def test_only_the_chunks_that_are_needed_are_read(tmp_path, opening):
    reads = []

    class Counting(WrapperStore):
        async def get(self, key, *args, **options):
            reads.append(key)
            return await super().get(key, *args, **options)

    array = zarr.create_array(Counting(MemoryStore()), data=DATA, chunks=(1, 20, 30))
    reads.clear()
    dr.store(opening(array)[3:4], tmp_path / "a.zarr", sync=False)
    assert {key for key in reads if key.startswith("c/")} == {"c/3/0/0"}
    assert_same(zarr.open_array(tmp_path / "a.zarr")[...], DATA[3:4])


def test_local_stores_are_paths(tmp_path):
    dr.store(DATA, zarr.storage.LocalStore(tmp_path / "b.zarr"), sync=False)
    dr.store(DATA, zarr.storage.LocalStore(tmp_path / "no suffix"), sync=False)
    for name in ("b.zarr", "no suffix"):
        assert_same(dr.open(obstore.store.LocalStore(tmp_path / name)).compute(), DATA)


def test_an_fsspec_store_of_local_files_is_known_for_its_source(tmp_path):
    store = zarr.storage.FsspecStore.from_url((tmp_path / "a.zarr").as_uri())
    dr.store(DATA, store, sync=False)
    with pytest.raises(ValueError, match="sources are never changed"):
        dr.store(dr.open(tmp_path / "a.zarr")[::-1], store, overwrite=True)
    assert_same(dr.open(store).compute(), DATA)


def test_times_are_rewritten_in_any_store(store):
    whole = days(0, 2, steps=4).isel(time=[0, 4, 5, 6, 7])
    whole[["t2m"]].isel(time=[0, 1]).to_zarr(
        store, consolidated=False, encoding={"time": {"chunks": (1,)}}
    )
    for step in (2, 3, 4):
        dr.store(whole[["t2m"]].isel(time=[step]), store, append="time")
    xr.testing.assert_equal(opened(store), whole[["t2m"]])


def two_names(kind, path):
    """Return two objects or paths for one store."""
    if kind == "icechunk":
        session = repository().writable_session("main")
        return session.store, session.store
    memory, objects = MemoryStore(), obstore.store.MemoryStore()
    return {
        "read-only copy": lambda: (memory.with_read_only(True), memory),
        "wrapped memory": lambda: (WrapperStore(memory), memory),
        "wrapped source": lambda: (WrapperStore(LocalStore(path)), path),
        "wrapped target": lambda: (path, WrapperStore(LocalStore(path))),
        "fsspec": lambda: [FsspecStore.from_url(f"memory:/{path}") for _ in range(2)],
        "obstore": lambda: (zarr.storage.ObjectStore(objects), objects),
    }[kind]()


TWO_NAMES = ["icechunk", "read-only copy", "wrapped memory", "wrapped source", "wrapped target"]


@pytest.mark.parametrize("kind", [*TWO_NAMES, "fsspec", "obstore"])
def test_a_source_is_known_under_any_name_for_its_store(tmp_path, kind):
    source, target = two_names(kind, tmp_path / "a.zarr")
    dr.store(DATA, target, chunks=(1, -1, -1), sync=False)
    array = zarr.open_array(source, mode="r")
    for x in (dr.open(source), dr.asarray(array), da.from_zarr(array)):
        for options in ({"region": ()}, {"overwrite": True}):
            with pytest.raises(ValueError, match="sources are never changed"):
                dr.store(x[::-1], target, **options)
    assert_same(array[...], DATA)


def test_stores_with_equal_contents_are_not_taken_for_one(store):
    other = MemoryStore()
    for each in (store, other):
        dr.store(DATA, each)
    dr.store(dr.open(other)[::-1], store, region=())
    assert_same(zarr.open_array(store)[...], DATA[::-1])


def test_jobs_on_one_icechunk_session_see_each_other(monkeypatch):
    session, add = repository().writable_session("main"), Markers.add
    dr.store(DATA, session.store)

    def add_and_start_another(*args):
        monkeypatch.setattr(Markers, "add", add)
        with pytest.raises(BlockingIOError):
            dr.store(DATA, session.store, overwrite=True)

    monkeypatch.setattr(Markers, "add", add_and_start_another)
    dr.store(-DATA, session.store, region=(), verify=True)
    assert Markers.add is add
    assert_same(zarr.open_array(session.store)[...], -DATA)

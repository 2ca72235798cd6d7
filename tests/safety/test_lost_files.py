"""A rerun trusts no marker without its data, and no read trusts a header that has changed."""

import os
import random
import shutil

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from safetensors.numpy import load_file, save_file

import draster as dr
from draster._io.publishing.local import LocalStaging
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same

DATA = arange(24, 64, 64) + 1
TARGETS = {
    "zstd": ("o.zarr", {"chunks": (2, 32, 64)}),
    "raw": ("o.zarr", {"chunks": (2, 32, 64), "compressor": "none", "zarr_format": 2}),
    "shards": ("o.zarr", {"chunks": (1, 32, 64), "shards": (2, 64, 64)}),
    "npy": ("o.npy", {}),
    "hdf5": ("o.h5", {}),
    "gzip": ("o.h5", {"chunks": (2, 32, 64), "compressor": "gzip"}),
    "safetensors": ("o.safetensors", {}),
}
READERS = {
    ".zarr": lambda path: zarr.open_array(path)[...],
    ".npy": np.load,
    ".h5": lambda path: h5py.File(path)["data"][...],
    ".safetensors": lambda path: load_file(path)["data"],
}


def stop(*_):
    raise InterruptedError


def stopping_after(count):
    add, added = Markers.add, []

    def add_or_stop(*args):
        add(*args)
        added.append(args)
        if len(added) == count:
            stop()

    return add_or_stop


@pytest.mark.parametrize("harm", ["deleted", "cut", "all deleted", "cut, under bare markers"])
@pytest.mark.parametrize("when", ["midway", "sealed"])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_staged_file_that_is_lost_is_written_again(tmp_path, monkeypatch, kind, when, harm):
    name, options = TARGETS[kind]
    target, work = tmp_path / name, tmp_path / f"{name}.draster-work"
    np.save(tmp_path / "a.npy", DATA)
    dr.store(-DATA, target, **options, sync=False)
    x = dr.open(tmp_path / "a.npy").mT
    options = options | {"overwrite": True, "sync": False, "scheduler": "synchronous"}
    plan = dr.plan(x, target, memory="2MiB" if kind == "gzip" else "400KiB", **options)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        if when == "sealed":
            patch.setattr(LocalStaging, "publish", stop)
        else:
            patch.setattr(Markers, "add", stopping_after(min(2, plan.tasks)))
        plan.run()
    files = sorted(path for path in (work / "new").rglob("*") if path.is_file())
    file = random.Random(kind + when).choice(files)
    if harm == "deleted":
        file.unlink()
    elif harm == "all deleted":
        shutil.rmtree(work / "new")
    else:
        os.truncate(file, file.stat().st_size // 2)
    for marker in (work / "done").iterdir() if "bare" in harm else ():
        marker.write_bytes(b"")  # as the first release wrote them
    plan.run()
    assert_same(READERS[target.suffix](target), DATA.mT)
    assert not work.exists()


def test_a_chunk_that_is_purged_during_the_job_is_not_published(tmp_path, monkeypatch):
    add = Markers.add

    def add_and_purge(*args):
        add(*args)
        (tmp_path / "o.zarr.draster-work/new/o.zarr/c/0/0/0").unlink(missing_ok=True)

    plan = dr.plan(DATA, tmp_path / "o.zarr", chunks=(2, 64, 64), memory="400KiB", sync=False)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="nothing was published"):
        patch.setattr(Markers, "add", add_and_purge)
        plan.run()
    assert plan.run().tasks_run == 1
    assert_same(zarr.open_array(tmp_path / "o.zarr")[...], DATA)


def test_chunks_of_the_fill_value_are_not_taken_for_lost(tmp_path, monkeypatch):
    plan = dr.plan(DATA * 0, tmp_path / "o.zarr", chunks=(2, 64, 64), memory="400KiB", sync=False)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(LocalStaging, "publish", stop)
        plan.run()
    assert plan.run().tasks_run == 0


def test_a_change_in_a_dask_arrays_store_refuses_the_rerun(tmp_path, monkeypatch):
    source = zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(2, 64, 64))
    x = da.from_zarr(source, name="same") + 1
    options = {"chunks": (2, 64, 64), "memory": "400KiB", "scheduler": "synchronous"}
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", stopping_after(1))
        dr.store(x, tmp_path / "o.zarr", **options)
    source[...] = -DATA
    with pytest.raises(FileExistsError, match="sources have changed"):
        dr.store(x, tmp_path / "o.zarr", **options)


def fortran(path):
    np.save(path / "a.npy", DATA[0])
    yield dr.open(path / "a.npy")
    np.save(path / "a.npy", np.asfortranarray(DATA[0]))


def swapped(path):
    save_file({"b": DATA[0], "c": DATA[1]}, path / "a.safetensors")
    yield dr.open(path / "a.safetensors", "b")
    save_file({"a": DATA[1], "b": DATA[0]}, path / "a.safetensors")


def moved_records(path):
    with netCDF4.Dataset(path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("t", None), file.createDimension("x", 64)
        file.createVariable("u", "i4", ("t", "x"))[:] = DATA[1]
        file.createVariable("v", "i4", ("t", "x"))[:] = DATA[0]
    yield dr.open(path / "a.nc", "v")
    with netCDF4.Dataset(path / "a.nc", "a") as file:
        file.history = "one more attribute"


def moved_chunks(path):
    with h5py.File(path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.tile(DATA[0], (4, 4)), chunks=(128, 128), shuffle=True)
    yield dr.open(path / "a.h5")[:64, :64]
    with h5py.File(path / "a.h5", "w") as file:
        file["before"] = DATA
        file.create_dataset("x", data=np.tile(DATA[0], (4, 4)), chunks=(128, 128), shuffle=True)


def emptied(path):
    np.save(path / "a.npy", DATA[0])
    yield dr.open(path / "a.npy")
    (path / "a.npy").write_bytes(bytes(DATA.nbytes))


@pytest.mark.parametrize("change", [fortran, swapped, moved_records, moved_chunks, emptied])
@pytest.mark.parametrize(
    "read",
    [np.asarray, lambda x: x.to_dask((9, -1)).compute(), lambda x: (x + x[::-1] * 0).compute()],
)
def test_a_changed_file_is_not_read_through_its_old_header(tmp_path, change, read):
    (x,) = change(tmp_path)
    for file in tmp_path.iterdir():
        os.utime(file, (1, 1))  # whatever the clock's resolution
    with pytest.raises(OSError, match="has changed since it was opened"):
        read(x)

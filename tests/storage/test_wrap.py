import h5py
import numpy as np
import pytest
import tensorstore
import zarr

import draster as dr
from draster._formats.foreign import wrap_stored
from draster._formats.registry import open_contents
from draster._formats.registry import target_format as writer_for
from tests.storage.boxes import assert_reads, read
from tests.support import arange

DATA = arange(6, 50, 40)


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    return tmp_path / "a.npy"


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[2:5], lambda x: x.T, lambda x: x[1:].transpose(1, 2, 0)]
)
def test_a_memory_map_is_read_from_its_file(npy, view):
    source = wrap_stored(view(np.load(npy, mmap_mode="r")))
    assert source.locations == (str(npy),)
    assert_reads(source, view(DATA))


def test_a_memory_map_with_an_offset_sees_unflushed_writes(npy):
    mapped = np.memmap(npy, "u1", "r+", offset=9001, shape=(100,))
    mapped[:] = 7
    assert_reads(wrap_stored(mapped), np.full(100, 7, "u1"))


def test_a_memory_map_that_differs_from_its_file_stays_in_memory(npy):
    mapped = np.load(npy, mmap_mode="r")
    for array in (np.load(npy, mmap_mode="c"), mapped.copy(), mapped[:, ::2], mapped[::-1], DATA):
        assert wrap_stored(array) is None
    npy.unlink()
    np.save(npy, -DATA)
    assert wrap_stored(mapped) is None


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("kind", ["local", "memory"])
def test_zarr_arrays_in_any_store(tmp_path, kind, zarr_format):
    group = zarr.create_group(tmp_path if kind == "local" else {}, zarr_format=zarr_format)
    array = group.create_array("x", data=DATA, chunks=(4, 30, 30), attributes={"a": 1})
    source = wrap_stored(array)
    assert (source.chunks, source.metadata.attrs) == ((4, 30, 30), {"a": 1})
    assert_reads(source, DATA)
    before = source.fingerprint()
    array[0] = 1
    assert source.fingerprint() != before
    group.create_array("words", shape=(2,), dtype=str)[:] = ["a", "long"]
    assert_reads(wrap_stored(group["words"]), np.array(["a", "long"]))


def test_tensorstore_views(tmp_path):
    zarr.create_array(tmp_path, data=DATA, chunks=(4, 30, 30), dimension_names=["t", "y", "x"])
    array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}"}).result()
    source = wrap_stored(array[2:, 5:20].T)
    assert (source.locations, source.metadata.dims) == ((str(tmp_path),), ("x", "y", "t"))
    assert_reads(source, DATA[2:, 5:20].T)
    assert_reads(wrap_stored(tensorstore.array(DATA)), DATA)


def test_h5py_datasets(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=DATA, chunks=(2, 9, 9), compression="gzip")
        assert np.array_equal(read(wrap_stored(dataset)), DATA)
    with h5py.File(tmp_path / "a.h5") as file:
        source = wrap_stored(file["x"])
    assert_reads(source, DATA)


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    zarr.create_array(tmp_path / "données 1", data=DATA)
    with open(tmp_path / "no suffix", "wb") as file:
        np.save(file, DATA)
    for location in ("~/données 1/", (tmp_path / "données 1").as_uri(), "./no suffix"):
        assert_reads(open_contents(location).arrays[""], DATA, boxes=0)
    assert writer_for("OUT.ZARR/") is writer_for(tmp_path / "out.zarr")


def test_what_cannot_be_opened_says_why(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "notes.npy").write_text("some words")
    (tmp_path / "folder").mkdir()
    (tmp_path / "out.zarr.draster-work").mkdir()
    for name, kind, message in [
        ("absent", FileNotFoundError, "No such file"),
        ("empty", ValueError, "is empty"),
        ("notes.npy", ValueError, "none of the formats"),
        ("folder", ValueError, "no Zarr array"),
        ("out.zarr", FileNotFoundError, "unfinished"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            open_contents(tmp_path / name)
        assert name in str(caught.value)
    with pytest.raises(ValueError, match=r"out\.csv.*\.zarr, \.npy"):
        writer_for("out.csv")


def test_parts_of_one_store_have_different_fingerprints(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        for name in "ab":
            zarr.create_array(store, name=name, data=DATA)
    group = zarr.open_group(zarr.storage.ZipStore(tmp_path / "a.zip"), mode="r")
    zarr.create_array(tmp_path / "a.zarr", data=DATA)
    whole = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/a.zarr"}).result()
    for pair in (group["a"], group["b"]), (whole[:3], whole[3:]):
        assert wrap_stored(pair[0]).fingerprint() != wrap_stored(pair[1]).fingerprint()
        assert wrap_stored(pair[0]).fingerprint() == wrap_stored(pair[0]).fingerprint()


def test_a_dataset_with_unflushed_writes_is_stored(tmp_path):
    data = arange(4096, 1024)  # more than HDF5's cache holds, so that reading flushes it
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=data, chunks=(64, 256), compression="lzf")
        dr.store(dataset, tmp_path / "out.npy", memory="128MiB", sync=False)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), data)

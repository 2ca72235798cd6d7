"""Groups, lists and paths where an array is expected: the right result, or a clear refusal."""

from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.support import arange, assert_same

DATA = arange(4, 6)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def zarr_group():
    group = zarr.create_group("in.zarr", attributes={"title": "kept"})
    group.create_group("a", attributes={"level": 1}).create_array("b", data=DATA)
    return group


def h5py_group():
    with h5py.File("in.h5", "w") as file:
        file["a/b"], file.attrs["title"] = DATA, "kept"
        file["a"].attrs["level"] = 1
    return h5py.File("in.h5")


@pytest.mark.parametrize("make", [zarr_group, h5py_group])
def test_another_librarys_group_is_stored_whole_and_is_no_array(make):
    group = make()
    dr.store(group, "out.zarr")
    out = zarr.open_group("out.zarr")
    assert_same(out["a/b"][...], DATA)
    assert (dict(out.attrs), dict(out["a"].attrs)) == ({"title": "kept"}, {"level": 1})
    for call in (dr.asarray, dr.flip):
        with pytest.raises(TypeError, match="is a group and not an array"):
            call(group)


def test_edits_to_a_subgroup_reach_the_group():
    zarr_group()
    group = dr.open_group("in.zarr")
    group["a"]["turned"] = group["a"].pop("b").T
    group["a"].attrs["level"] = 2
    assert list(group) == ["a/turned"]
    dr.store(group, "out.zarr")
    dr.store(group["a"], "inner.zarr")
    for out in (zarr.open_group("out.zarr")["a"], zarr.open_group("inner.zarr")):
        assert_same(out["turned"][...], DATA.T)
        assert dict(out.attrs) == {"level": 2}


def test_a_list_of_stored_arrays_is_stacked_without_reading_it():
    planes = [zarr.create_array(f"{i}.zarr", data=DATA) for i in range(2)]
    np.save("plane.npy", DATA)
    mapped = np.load("plane.npy", mmap_mode="r+")
    stacked = dr.asarray([*planes, mapped])
    turned = dr.rearrange(planes, "n y x -> y x n")
    planes[1][...] = mapped[...] = -DATA
    assert_same(stacked.compute(), np.stack([DATA, -DATA, -DATA]))
    assert_same(turned.compute(), np.stack([DATA, -DATA], -1))


def test_rearranging_a_list_gives_the_kind_of_its_arrays():
    expected = np.stack([DATA, -DATA], -1)
    for kind, make in ((np.ndarray, np.asarray), (da.Array, da.from_array)):
        result = dr.rearrange([make(DATA), make(-DATA)], "n y x -> y x n")
        assert isinstance(result, kind)
        assert_same(result, expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dr.asarray(Path("in.zarr")), TypeError, "use draster.open"),
        (lambda: dr.open(DATA), TypeError, "draster.asarray"),
        (lambda: dr.open("in.zarr", ["a", "b"]), TypeError, "name of one array"),
        (lambda: dr.flip(xr.DataArray(da.from_array(DATA))), TypeError, "would be loaded"),
        (lambda: dr.rearrange([np.ma.array(DATA)], "n y x -> y x n"), TypeError, "masked"),
        (lambda: dr.store({"a/b": DATA, "a": {"b": DATA}}, "o.zarr"), ValueError, "named 'a/b'"),
    ],
)
def test_mistakes_are_explained(call, error, message, tmp_path):
    with pytest.raises(error, match=message):
        call()
    assert not list(tmp_path.iterdir())

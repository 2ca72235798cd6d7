"""Odd input is copied, or is refused before it can do harm."""

import zlib

import dask.array as da
import h5py
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr

import draster as dr
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("scale", ["n/a", np.zeros(0)])
def test_a_scale_that_is_no_number_does_not_stop_a_join(scale):
    for path in ("a.h5", "b.h5"):
        with h5py.File(path, "w") as file:
            file.create_dataset("v", data=[1.0, 2.0]).attrs["scale_factor"] = scale
    expected = np.array([1.0, 2.0, 1.0, 2.0])
    assert_same(dr.open("*.h5", concat=0).compute(), expected)
    assert_same(dr.concat([dr.open("a.h5"), dr.open("b.h5")]).compute(), expected)


def test_strings_that_zarr_cannot_hold_are_refused_by_the_plan():
    for path, last in (("a.h5", b"Chur"), ("b.h5", b"Z\xfcrich")):
        with h5py.File(path, "w") as file:
            file.create_dataset("v", data=[b"Bern", last], dtype=h5py.string_dtype())
    towns = dr.open("*.h5", concat=0)
    with pytest.raises(ValueError, match="towns holds text that is not UTF-8"):
        dr.plan({"towns": towns}, "all.zarr")
    dr.store(towns[:3], "some.zarr")
    assert zarr.open_array("some.zarr")[...].tolist() == ["Bern", "Chur", "Bern"]


@pytest.mark.parametrize("codec", [numcodecs.Zstd(), numcodecs.Zlib(6)])
def test_a_chunk_of_strings_is_not_inflated_without_limit(codec, tmp_path):
    zarr.create_array("a.zarr", shape=2, dtype=str, zarr_format=2, compressors=codec)[:] = "x"
    chunk = tmp_path / "a.zarr/0"
    chunk.write_bytes(codec.encode(bytes(codec.decode(chunk.read_bytes())) + bytes(80 * 2**20)))
    with pytest.raises(ValueError, match="corrupt"):
        dr.open("a.zarr").compute()


def test_a_chunk_in_a_part_of_a_virtual_dataset_is_checked():
    with h5py.File("part.h5", "w") as file:
        part = file.create_dataset("v", data=np.ones((2, 4096)), chunks=(1, 4096), compression=1)
        part.id.write_direct_chunk((1, 0), zlib.compress(bytes(2**22)))
        layout = h5py.VirtualLayout((2, 2, 4096), part.dtype)
        layout[1] = h5py.VirtualSource(part)
    with h5py.File("whole.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    assert_same(dr.open("whole.h5")[1, 0].compute(), np.ones(4096))
    with pytest.raises((OSError, ValueError), match=r"chunk at \(1, 0\) is corrupt"):
        dr.open("whole.h5")[1, 1].compute()


def test_a_virtual_scalar_is_read():
    with h5py.File("a.h5", "w") as file:
        layout = h5py.VirtualLayout((), "f8")
        layout[()] = h5py.VirtualSource(file.create_dataset("part", data=3.0))
        file.create_virtual_dataset("v", layout)
    assert dr.open("a.h5", "v").compute() == 3


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 300)])
def test_a_float8_sum_that_overflows_warns(wrap):
    ones = wrap(np.ones(1000, ml_dtypes.float8_e4m3fn))
    assert float(np.asarray(dr.sum(ones[:256]))) == 256
    with pytest.warns(RuntimeWarning, match="overflows float8_e4m3fn"):
        np.asarray(dr.sum(ones))

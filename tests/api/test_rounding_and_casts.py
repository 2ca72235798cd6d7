"""`keepbits` and `--astype`, for all arrays or by name."""

import h5py
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr

import draster as dr
from tests.api.encoded import (
    X,
    chain,
    copy,
    dataset,
    store,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
@pytest.mark.parametrize("bits", [0, 1, 5, 9])
def test_keepbits_rounds_as_numcodecs_does(dtype, bits):
    dtype = np.dtype(dtype)
    x = np.frombuffer(np.random.default_rng(0).bytes(2**19), dtype.newbyteorder("="))
    rounded = numcodecs.BitRound(bits).encode(x).view(x.dtype)
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isfinite(x) & np.isfinite(rounded), rounded, x).astype(dtype)
    store(x.astype(dtype), "o.npy", keepbits=bits, verify=True)
    assert np.load("o.npy").tobytes() == expected.tobytes()


def test_keepbits_keeps_what_is_missing_apart_from_what_is_not():
    x = np.array([-999.9, 1024, 1023.9, 1.3, 3000.1, 2999.9, np.nan], "f4")
    with h5py.File("a.h5", "w") as file:
        file["x"] = x
        marks = {"_FillValue": -999.9, "missing_value": 1024, "valid_max": 3000}
        file["x"].attrs.update({key: np.float32(value) for key, value in marks.items()})
    store(dr.open("a.h5"), keepbits=2)
    np.testing.assert_array_equal(values(), np.where(x == x[3], np.float32(1.25), x))


def test_options_by_name_on_the_command_line():
    (ds := dataset()).to_netcdf("a.nc")
    copy(
        "a.nc o.zarr --keepbits 4 --keepbits 'u = 9' --astype 'n=INT16, [th]*=float64' --checksum"
        " --compressor 'ZSTD: 7' --compressor 't,n=gzip:2; time=none' --chunks time=1"
    )
    out = xr.open_zarr("o.zarr")
    for name, bits, dtype in ("t", 4, "f8"), ("u", 9, "f4"):
        expected = numcodecs.BitRound(bits).encode(ds[name].values.astype(dtype)).view(dtype)
        np.testing.assert_array_equal(out[name].values, expected, strict=True)
    xr.testing.assert_identical(out.coords.to_dataset().compute(), ds.coords.to_dataset())
    assert (out.n.dtype, out.time.encoding["chunks"]) == ("i2", (24,))
    assert chain("o.zarr/n") == {"gzip": {"level": 2}, "crc32c": {}}
    assert (chain("o.zarr/u")["zstd"]["level"], list(chain("o.zarr/time"))) == (7, ["crc32c"])

    copy("a.nc o.nc --astype float32")
    with xr.open_dataset("o.nc") as out:
        assert [out[name].dtype for name in ("t", "n", "time", "height")] == [
            "f4",
            "i8",
            "f8",
            "f8",
        ]
    copy("a.nc o.npy --name n --astype n=f2")
    assert np.load("o.npy").dtype == "f2"
    for flags, message in [
        ("--keepbits 3 --keepbits 4", "given twice"),
        ("--keepbits t=", "NAME=VALUE"),
        ("--astype float33", "not a dtype"),
        ("--name n --astype float32", "name the arrays"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            copy(f"a.nc p.zarr {flags}")


def test_weights_are_cast_by_glob():
    safetensors.numpy.save_file({"a.weight": X, "a.bias": X[0]}, "a.safetensors")
    copy("a.safetensors o.safetensors --astype '*.weight=bfloat16'")
    out = safetensors.numpy.load_file("o.safetensors")
    assert out["a.weight"].tobytes() == X.astype(ml_dtypes.bfloat16).tobytes()
    assert out["a.bias"].dtype == "f4"

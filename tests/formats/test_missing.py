"""Stored after a cast or a join, the same values are missing, as netCDF4 and xarray see them."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*valid_(range|min|max)")
NAN = np.nan


def write(path, dtype, values, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", len(values))
        v = file.createVariable("v", dtype, ("x",), fill_value=attrs.pop("_FillValue", None))
        v.set_auto_maskandscale(False)
        typed = {k: np.array(a, dtype) for k, a in attrs.items() if k.startswith(("val", "mis"))}
        v.setncatts(attrs | typed)
        v[:] = np.array(values, dtype)
    return dr.open(path, "v")


def read(path):
    with netCDF4.Dataset(path) as file:
        return np.ma.masked_invalid(file["v"][:])


def assert_alike(got, want):
    assert np.ma.getmaskarray(got).tolist() == np.ma.getmaskarray(want).tolist()
    np.testing.assert_allclose(got.compressed().astype("f8"), want.compressed(), 1e-6)


CASES = [
    ("f4", [0, 1, NAN, 100], {"_FillValue": NAN}),
    ("f4", [0, 1, 2, 100], {"_FillValue": NAN}),
    ("f4", [0, -9999, NAN, 100], {"_FillValue": -9999}),
    ("f4", [0.4, 0, 1, 100], {"_FillValue": 0}),
    ("f8", [0, 1, 1e300, 100], {"_FillValue": 1e300}),
    ("f8", [0, 1, 1e20, 100], {"missing_value": 1e20}),
    ("f8", [0, 1, 9.969209968386869e36, 100], {}),
    ("f8", [0, 100.0000001, 100, 356], {"valid_max": 100}),
    ("i2", [0, 1, -32767, 100], {"_FillValue": -32767}),
    ("i2", [0, 1, -32767, 100], {}),
    ("i2", [0, 1, 300, 301], {"missing_value": [300, 301]}),
    ("i2", [0, 1, 1025, -255], {"valid_range": [0, 1000]}),
    ("i2", [0, 1, -255, 100], {"valid_min": 0, "scale_factor": 1.0}),
    ("i1", [0, 1, -1, 100], {"_Unsigned": "true", "_FillValue": -1}),
    (">i4", [0, 1, -2147483647, 100], {"_FillValue": -2147483647}),
]


@pytest.mark.filterwarnings("ignore:endian-ness")
@pytest.mark.parametrize(("dtype", "values", "attrs"), CASES)
def test_casts(tmp_path, dtype, values, attrs):
    x = write(tmp_path / "a.nc", dtype, values, **attrs)
    want = read(tmp_path / "a.nc")
    for new in ("i1", "u1", "i2", "u4", "i8", "f4", "f8"):
        with np.errstate(all="ignore"):
            assert_same(x.astype(new), np.array(values, dtype).astype(new))
            expected = want.astype(new)
        dr.store({"v": x.astype(new)}, tmp_path / f"{new}.nc", verify=True)
        assert_alike(read(tmp_path / f"{new}.nc"), expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("new", ["u1", "i2", "f2", "f4"])
@pytest.mark.parametrize("fill", [NAN, 1e300, -9999])
def test_casts_into_zarr(tmp_path, fill, new, zarr_format):
    x = write(tmp_path / "a.nc", "f8", [0, fill, 2, 255], _FillValue=fill)
    dr.store({"v": x.astype(new)}, tmp_path / "b.zarr", zarr_format=zarr_format)
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "b.zarr").v, [0, NAN, 2, 255])


def test_a_real_value_does_not_round_onto_the_fill(tmp_path):
    x = write(tmp_path / "a.nc", "f8", [-9999.0001, -9999], _FillValue=-9999)
    dr.store({"v": x.astype("f4")}, tmp_path / "b.nc")
    assert_alike(read(tmp_path / "b.nc"), read(tmp_path / "a.nc"))


@pytest.mark.parametrize("new", ["u1", "i2", "f4"])
def test_unsigned_bytes_keep_their_values(tmp_path, new):
    x = write(tmp_path / "a.nc", "i1", [-56, -1, 3], _FillValue=-1, _Unsigned="true")
    dr.store({"v": x.astype(new)}, tmp_path / "b.nc")
    assert read(tmp_path / "b.nc").tolist() == [200, None, 3]


def test_zarrs_own_fill_value(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", shape=4, chunks=2, dtype="f4", fill_value=NAN)
    array[:2] = [0, 1]
    dr.store(dr.open(tmp_path / "a.zarr").astype("i2"), tmp_path / "b.zarr")
    out = zarr.open_array(tmp_path / "b.zarr")
    assert (out[...] == out.fill_value).tolist() == [False, False, True, True]


def test_refusals_come_before_writing(tmp_path):
    x = write(tmp_path / "a.nc", "f4", [*range(256), NAN], _FillValue=NAN)
    assigned = x.astype("i2")
    assigned[assigned > 3] = 3
    for refused in (x.astype("u1"), x.astype(bool), assigned):
        with pytest.raises(ValueError, match="missing"):
            dr.store(refused, tmp_path / "b.zarr")
    assert [path.name for path in tmp_path.iterdir()] == ["a.nc"]
    dr.store({"v": x[:-1].astype("u1")}, tmp_path / "b.nc")
    assert read(tmp_path / "b.nc").tolist() == list(range(256))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("i2", {"valid_range": [0, 10]}), ("i2", {"valid_range": [0, 100]})),
        (("i2", {"valid_max": 10, "_FillValue": -1}), ("i2", {"_FillValue": -1})),
        (("f4", {}), ("f4", {"valid_max": 10})),
        (("i2", {}), ("i4", {})),
        (("i2", {}), ("f4", {})),
        (("i2", {"_FillValue": 1}), ("i2", {})),
    ],
)
def test_joins(tmp_path, first, second):
    paths = [tmp_path / "0.nc", tmp_path / "1.nc"]
    parts = [
        write(path, dtype, [1, 50, 500, -32767], **attrs)
        for path, (dtype, attrs) in zip(paths, (first, second), strict=True)
    ]
    want = np.ma.concatenate(list(map(read, paths)))
    for joined in (dr.open(paths, "v", concat="x"), dr.concat(parts)):
        dr.store({"v": joined}, tmp_path / "out.nc", overwrite=True)
        assert_alike(read(tmp_path / "out.nc"), want)


def test_a_region_takes_a_data_array_by_its_names_and_coordinates(tmp_path):
    time = np.arange("2000-01-01", "2000-01-05", dtype="M8[D]").astype("M8[ns]")
    v = xr.DataArray(np.arange(8.0).reshape(4, 2), {"time": time, "x": ["a", "b"]}, name="v")
    xr.zeros_like(v).to_zarr(tmp_path / "t.zarr", zarr_format=2)
    for wrong in (v[:2], v[2:, ::-1]):
        with pytest.raises(ValueError, match="where the target"):
            dr.store(wrong, tmp_path / "t.zarr/v", region={"time": slice(2, 4)})
    dr.store(v[2:].T, tmp_path / "t.zarr/v", region={"time": slice(2, 4)})
    assert_same(xr.open_zarr(tmp_path / "t.zarr").v.values[2:], v.values[2:])

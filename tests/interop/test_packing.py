"""Packing never changes what values mean: in an xarray encoding, or in files that are joined."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import draster as dr
from draster._api.storing import xarray_packing

PACKING = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -9999}
HOLDERS = {
    "memory": lambda ds: ds,
    "dask": lambda ds: ds.chunk(x=2),
    "draster": lambda ds: ds.chunk(x=2, chunked_array_type="draster"),
}


def packed(values, encoding):
    dataset = xr.Dataset({"v": ("x", np.array(values))})
    dataset.v.encoding = dict(encoding)
    return dataset


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("values", "encoding"),
    [
        ([1, 2, 400.0], PACKING),
        ([1, 2, -99.99], PACKING),
        ([1, 2, np.inf], PACKING),
        ([1, 2, np.nan], {"dtype": "i2", "scale_factor": 0.01}),
        ([1, 2, 300], {"dtype": "u1"}),
        ([1, 2, -3.0], {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}),
    ],
)
def test_values_that_do_not_fit_are_stored_unpacked(tmp_path, holder, values, encoding):
    with pytest.warns(UserWarning, match="do not fit"):
        dr.store(HOLDERS[holder](packed(values, encoding)), tmp_path / "a.zarr")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr").v, values)


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_encoding_that_fits_is_kept(tmp_path, holder):
    dr.store(HOLDERS[holder](packed([1.004, np.nan, 327.67], PACKING)), tmp_path / "a.zarr")
    assert dr.open(tmp_path / "a.zarr", "v").compute().tolist() == [100, -9999, 32767]


def test_an_untouched_variable_is_not_read_twice(tmp_path, monkeypatch):
    packed([1.0, 300], PACKING).to_netcdf(tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as dataset:
        with monkeypatch.context() as patch:
            patch.delattr(xarray_packing, "_all_fit")
            dr.store(dataset, tmp_path / "a.zarr")
        dataset.v.encoding["scale_factor"] = 0.001
        with pytest.warns(UserWarning, match="do not fit"):
            dr.plan(dataset, tmp_path / "b.zarr")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    "attrs",
    [{}, {"valid_range": [0, 100]}, {"valid_min": 2}, {"_Unsigned": "true", "valid_max": -2}],
)
def test_unpacking_a_join_masks_what_netcdf4_masks(tmp_path, attrs, file_format):
    parts = []
    for i in (1, 2):
        with netCDF4.Dataset(tmp_path / f"{i}.nc", "w", format=file_format) as file:
            file.createDimension("x", 5)
            v = file.createVariable("v", "i2", ("x",))
            v[:4] = [1, 2, 32000, -1]
            v.setncatts({k: a if k[0] == "_" else np.array(a, "i2") for k, a in attrs.items()})
            v.scale_factor = 0.5 * i
            parts.append(v[:].astype("f8").filled(np.nan))
    dr.store(dr.open_group(tmp_path / "?.nc", concat="x"), tmp_path / "out.nc")
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert file["v"].ncattrs() == ["_FillValue"]
        np.testing.assert_array_equal(file["v"][:].filled(np.nan), np.concatenate(parts))


@pytest.mark.parametrize("holder", ["memory", "dask"])
@pytest.mark.parametrize("last", ["2100-01-01", "NaT"])
def test_times_that_do_not_fit(tmp_path, holder, last):
    times = np.array(["2000-01-01", last], "M8[ns]")
    dataset = packed(times, {"units": "hours since 2000-01-01", "dtype": "i2"})
    with pytest.warns(UserWarning, match="do not fit"):
        dr.store(HOLDERS[holder](dataset), tmp_path / "a.zarr")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr").v, times)


@pytest.mark.parametrize(("last", "stored"), [("2000-01-02", 24), ("NaT", -1)])
def test_times_that_fit(tmp_path, last, stored):
    encoding = {"units": "hours since 2000-01-01", "dtype": "i2", "_FillValue": -1}
    dr.store(packed(np.array(["2000-01-01", last], "M8[ns]"), encoding), tmp_path / "a.zarr")
    x = dr.open(tmp_path / "a.zarr", "v")
    assert (x.dtype, x.tolist()) == ("i2", [0, stored])


def test_strings_are_not_cut_to_the_length_in_the_first_file(tmp_path):
    members = xr.Dataset(coords={"member": ["r1i1p1", "r10i1p1"]})
    members.member.encoding["dtype"] = np.dtype("U6")  # as open_mfdataset leaves it
    dr.store(members, tmp_path / "a.zarr")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr"), members)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_times_are_not_rounded_to_single_precision(tmp_path, calendar):
    attrs = {"units": "days since 1850-01-01", "calendar": calendar}
    numbers = np.sort(np.random.default_rng(0).uniform(0, 60000, 50)).astype("f4")
    read = xr.decode_cf(xr.Dataset(coords={"time": ("time", numbers, attrs)}))
    dr.store(read, tmp_path / "a.zarr")
    assert dr.open(tmp_path / "a.zarr", "time").dtype == "f4"

    hours = xr.date_range("2021", periods=5, freq="h", calendar=calendar)
    later = xr.Dataset(coords={"time": ("time", hours, {}, read.time.encoding)})
    with pytest.warns(UserWarning, match="do not fit the float32"):
        dr.store(later, tmp_path / "b.zarr")
    found = xr.open_zarr(tmp_path / "b.zarr").time
    assert found.dt.round("s").values.tolist() == later.time.values.tolist()

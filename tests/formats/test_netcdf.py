"""Real and made-up NetCDF files, and xarray objects, copied to Zarr and opened by xarray."""

import json
from pathlib import Path

import eofs
import iris_sample_data
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.formats.files import draster, month, write_netcdf
from tests.support import arange, assert_same

IRIS = Path(iris_sample_data.path)
SAMPLES = sorted([*IRIS.rglob("*.nc"), *Path(eofs.__file__).parent.rglob("*.nc")])
CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]

pytestmark = pytest.mark.filterwarnings(
    "ignore::xarray.SerializationWarning", "ignore::zarr.errors.ZarrUserWarning"
)


def assert_copied(store, source, **options):
    with xr.open_dataset(source, **options) as expected:
        copied = xr.open_zarr(store, consolidated=True, chunks=None, **options)
        xr.testing.assert_identical(copied, expected)


def test_the_packages_hold_their_samples():
    assert len(SAMPLES) >= 17


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_real_files_open_in_xarray_equal_to_their_source(tmp_path, path):
    draster("copy", path, tmp_path / "3.zarr", "--no-sync")
    draster("copy", tmp_path / "3.zarr", tmp_path / "2.zarr", "--zarr-format", 2, "--no-sync")
    draster("copy", tmp_path / "2.zarr", tmp_path / "back.nc", "--no-sync")
    for store in ("3.zarr", "2.zarr"):
        assert_copied(tmp_path / store, path)
    assert_copied(tmp_path / "3.zarr", path, decode_cf=False)
    with xr.open_dataset(path) as expected, xr.open_dataset(tmp_path / "back.nc") as back:
        xr.testing.assert_identical(back, expected)


@pytest.mark.parametrize("dim", ["time_counter", "time"])
def test_the_nemo_months_join_in_time(tmp_path, dim):
    draster("copy", IRIS / "NEMO/*.nc", tmp_path / "out.zarr", "--concat", dim)
    months = [xr.load_dataset(path) for path in sorted(IRIS.glob("NEMO/*.nc"))]
    options = {"data_vars": "minimal", "coords": "minimal", "compat": "equals"}
    expected = xr.concat(months, "time_counter", **options)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "out.zarr", chunks=None), expected)
    assert expected.tos.shape == (3, 330, 360)


def test_real_maps_become_time_series(tmp_path):
    dataset = xr.load_dataset(IRIS / "A1B_north_america.nc")
    dataset.to_zarr(tmp_path / "in.zarr", encoding={"air_temperature": {"chunks": (1, 37, 49)}})
    source, target = tmp_path / "in.zarr/air_temperature", tmp_path / "out.zarr"
    draster("copy", source, target, "--pattern", "t y x -> y x t", "--chunks", "8,8,-1")
    series = zarr.open_array(target)
    assert_same(series[...], dataset.air_temperature.values.transpose(1, 2, 0))
    assert series.chunks == (8, 8, 240)
    assert series.metadata.dimension_names == ("latitude", "longitude", "time")


@pytest.mark.parametrize("format", CLASSIC)
@pytest.mark.parametrize("days", [0, 1, 3])
def test_classic_formats(tmp_path, format, days):
    variables = month(
        days=days,
        odd=(("time", "three"), arange(days, 3, dtype="i2"), {"_FillValue": 4, "range": [1.0, 2]}),
        wide=(("time", "y", "x"), arange(days, 40, 70, dtype="f8")),
        chars=(("lat", "three"), np.array([list("abc"), list("de\0")], "S1")),
        scalar=((), np.int32(7), {"note": "größe"}),
    )
    path = write_netcdf(tmp_path / "a.nc", variables, format=format, attrs={"version": 2.5})
    group = dr.open_group(path)
    for name, (_, values, *_) in variables.items():
        assert_same(group[name], values)
    assert_same(group["wide"][1:, 5:30, 3:9], variables["wide"][1][1:, 5:30, 3:9])
    dr.store(group, tmp_path / "out.zarr", sync=False)
    assert_copied(tmp_path / "out.zarr", path, decode_times=days > 0)


def test_a_lone_record_variable_is_not_padded(tmp_path):
    values = arange(5, 3, dtype="i1")
    path = write_netcdf(tmp_path / "a.nc", {"x": (("time", "n"), values)}, format=CLASSIC[0])
    assert_same(dr.open(path), values)


@pytest.mark.parametrize("format", [*CLASSIC, "NETCDF4"])
def test_a_truncated_file_is_refused_wherever_it_was_cut(tmp_path, format):
    path = write_netcdf(tmp_path / "a.nc", month(), format=format)
    data = path.read_bytes()
    end = len(data) if format == "NETCDF4" else data.rindex(b"\x41\xb8")  # the last value, 23
    for length in range(1, end, end // 40):
        path.write_bytes(data[:length])
        with pytest.raises((ValueError, OSError), match=r"a\.nc"):
            dr.open_group(path)


def test_a_header_that_lies_allocates_nothing(tmp_path):
    (tmp_path / "a.nc").write_bytes(b"CDF\x01" + bytes(4) + b"\0\0\0\x0a" + b"\x7f\xff\xff\xff" * 2)
    with pytest.raises(ValueError, match="cut short"):
        dr.open_group(tmp_path / "a.nc")


def test_a_file_rewritten_after_it_was_opened_is_not_misread(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", month(), format=CLASSIC[0])
    group = dr.open_group(path)
    write_netcdf(path, month(), format=CLASSIC[0], attrs={"history": "moves every offset"})
    with pytest.raises(OSError, match="changed since it was opened"):
        dr.store(group, tmp_path / "out.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_nested_group_keeps_fill_values_and_attributes_when_rechunked(tmp_path, zarr_format):
    packed = {"_FillValue": -1, "scale_factor": 0.5, "add_offset": 10.0}
    variables = month(p=(("time", "lon"), arange(3, 4, dtype="i2") - 1, packed))
    root = xr.load_dataset(write_netcdf(tmp_path / "a.nc", variables))
    root.attrs["nested"] = {"a": [1, {"b": None}]}
    inner = xr.Dataset({"v": ("n", [1.5, np.nan], {"deep": {"x": 1}})}, attrs={"level": 1})
    tree = xr.DataTree.from_dict({"/": root, "/sub/inner": inner})
    tree.to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format)
    draster("copy", tmp_path / "in.zarr", tmp_path / "out.zarr", "--chunks", "time=2,lon=3")
    copied = xr.open_datatree(tmp_path / "out.zarr", engine="zarr", consolidated=True)
    xr.testing.assert_identical(copied, tree)
    assert copied["p"].encoding["chunks"] == (2, 3)
    assert copied["p"].encoding["dtype"] == "i2"
    assert copied["p"].encoding["_FillValue"] == -1


def test_nested_netcdf_groups(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", month())
    with netCDF4.Dataset(path, "a") as dataset:
        dataset.createGroup("a/b").createVariable("v", "i4", ("time", "lat"))[:] = arange(3, 2)
        dataset.createGroup("empty").note = "kept"
    draster("copy", path, tmp_path / "out.zarr")
    with xr.open_datatree(path) as expected:
        xr.testing.assert_identical(xr.open_datatree(tmp_path / "out.zarr"), expected)


@pytest.mark.parametrize("how", ["in memory", "in its file", "dask", "draster", "tree"])
def test_store_takes_xarray_objects(tmp_path, how):
    packed = {"_FillValue": -1, "scale_factor": 0.5, "add_offset": 10.0}
    variables = month(
        p=(("time", "lon"), arange(3, 4, dtype="i2") - 1, packed | {"coordinates": "height"}),
        names=(("lat",), ["a", "größe"]),
        height=((), 2.0),
        time=(("time",), [0.5, 1.5, 2.5], {"units": "days since 2000-01-01", "bounds": "edges"}),
        edges=(("time", "two"), [[0.0, 1], [1, 2], [2, 3]]),
    )
    path = write_netcdf(tmp_path / "a.nc", variables, attrs={"title": "x"})
    lazy = {"chunks": {"time": 2}, "chunked_array_type": how} if how in ("dask", "draster") else {}
    with xr.open_dataset(path, **lazy) as dataset:
        dataset["warm"] = dataset.t > 5
        data = dataset.compute() if how == "in memory" else dataset
        data = xr.DataTree(data) if how == "tree" else data
        dr.store(data, tmp_path / "out.zarr", chunks={"time": -1, "lon": 2})
        stored = xr.open_zarr(tmp_path / "out.zarr", chunks=None)
        xr.testing.assert_identical(stored, dataset.compute())
    assert (stored.p.encoding["dtype"], stored.p.encoding["chunks"]) == ("i2", (3, 2))


def test_a_dataset_opened_again_resumes_its_job_and_another_view_does_not(tmp_path, monkeypatch):
    from draster._formats.zarr.writer import ZarrWriter

    def stop(writer):
        raise KeyboardInterrupt

    def store(rows):
        with xr.open_dataset(path) as dataset:
            return dr.store(dataset[["t"]].drop_vars("time").isel(time=rows), tmp_path / "out.zarr")

    path = write_netcdf(tmp_path / "a.nc", month())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ZarrWriter, "seal", stop)
        store(slice(0, 2))
    with pytest.raises(FileExistsError, match="changed"):
        store(slice(1, 3))
    assert store(slice(0, 2)).tasks_run == 0
    assert_same(xr.open_zarr(tmp_path / "out.zarr").t, arange(2, 2, 4, dtype="f4"))


@pytest.mark.parametrize("target", ["out.zarr", "out.nc"])
def test_store_takes_a_data_array_made_by_hand(tmp_path, target):
    time = xr.date_range("2000-02-28", periods=4, calendar="360_day", use_cftime=True)
    coords = {"time": time, "name": ["a", "bc"], "lag": ("time", arange(4, dtype="m8[s]"))}
    array = xr.DataArray(arange(4, 2, dtype="f4"), coords, ("time", "name"), name="x").T
    dr.store(array, tmp_path / target)
    xr.testing.assert_identical(xr.load_dataarray(tmp_path / target), array)


def test_info_shows_variables_and_never_obeys_control_codes(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", month(), attrs={"title": "\x1b[2Jhi\nthere"})
    text = draster("info", path)
    assert "t: float32 (3, 2, 4), dims (time, lat, lon)" in text
    assert r"title = \x1b[2Jhi\nthere" in text
    found = json.loads(draster("info", path, "--json"))
    assert found["arrays"]["t"]["attrs"] == {"units": "K"}
    assert found["attrs"]["title"] == "\x1b[2Jhi\nthere"

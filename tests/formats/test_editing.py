"""--select, --pattern and --chunks across the variables of a group, and as people type them."""

import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.formats.files import draster, month, write_netcdf
from tests.support import arange, assert_same


@pytest.fixture
def source(tmp_path):
    time = ("time",), np.arange(6.0), {"units": "days since 2000-01-01", "bounds": "edges"}
    variables = month(days=6, time=time, edges=(("time", "two"), arange(6, 2, dtype="f8")))
    return write_netcdf(tmp_path / "in.nc", variables, attrs={"title": "kept"})


def copied(source, *options):
    draster("copy", source, source.with_name("out.zarr"), "--no-sync", *options)
    return xr.open_zarr(source.with_name("out.zarr"), chunks=None)


@pytest.mark.parametrize(
    ("typed", "selection"),
    [
        ("time=1:5,lon=::-2", {"time": slice(1, 5), "lon": slice(None, None, -2)}),
        ("time = 1:5  lon = 1:", {"time": slice(1, 5), "lon": slice(1, None)}),
        ("time=-1", {"time": -1}),
        ("1:5,0", {"time": slice(1, 5), "lat": 0}),
        ("[..., :2]", {"lon": slice(2)}),
        ("lat=0:0", {"lat": slice(0)}),
    ],
)
def test_a_selection_cuts_coordinates_with_their_data(source, typed, selection):
    expected = xr.load_dataset(source).isel(selection)
    xr.testing.assert_identical(copied(source, "--select", typed), expected)


@pytest.mark.parametrize(
    ("pattern", "order"),
    [
        ("time lat lon -> lon lat time", ("lon", "lat", "time", ...)),
        ("lon time lat -> lon lat time", ("lon", "lat", "time", ...)),
        ("t y x -> x y t", ("lon", "lat", "time", ...)),
        ("time ... -> ... time", (..., "time")),
        ("lat lon -> lon lat", (..., "lon", "lat")),
    ],
)
def test_a_pattern_transposes_every_variable(source, pattern, order):
    expected = xr.load_dataset(source, decode_times=False).transpose(*order)
    copied(source, "--pattern", pattern)
    result = xr.open_zarr(source.with_name("out.zarr"), chunks=None, decode_times=False)
    xr.testing.assert_identical(result, expected)


def test_a_pattern_splits_a_dimension_and_its_coordinate(source):
    result = copied(
        source, "--pattern", "(week day) lat lon -> week day lat lon", "--size", "day=3"
    )
    expected = xr.load_dataset(source).coarsen(time=3).construct(time=("week", "day"))
    xr.testing.assert_equal(result, expected)


def test_a_pattern_merges_dimensions(source):
    options = "--pattern", "time lat lon -> (lat lon) time", "--chunks", "lat_lon=3"
    result = copied(source, *options)
    assert (result.t.dims, result.land.dims) == (("lat_lon", "time"), ("lat_lon",))
    assert_same(result.t, arange(6, 8, dtype="f4").T)
    assert result.lon.values.tolist() == [0, 1, 2, 3]
    assert result.t.encoding["chunks"] == (3, 6)


def test_repeated_options_add_up(source):
    selects = "--select", "time=1:5", "--select", "lon=1:"
    result = copied(source, *selects, "--chunks", "time=2", "--chunks", "lon=1")
    xr.testing.assert_identical(
        result, xr.load_dataset(source).isel(time=slice(1, 5), lon=slice(1, 4))
    )
    assert result.t.encoding["chunks"] == (2, 2, 1)


def test_an_axis_number_joins_a_group_along_that_dimension_of_its_data(tmp_path):
    files = [write_netcdf(tmp_path / f"{day}.nc", month(day)) for day in (0, 3)]
    draster("copy", *files, tmp_path / "out.zarr", "--concat", "0")
    expected = xr.load_dataset(write_netcdf(tmp_path / "whole.nc", month(days=6)))
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "out.zarr", chunks=None), expected)


def test_chunks_can_name_the_axes_of_the_pattern(tmp_path):
    np.save(tmp_path / "in.npy", arange(4, 6))
    options = "--pattern", "t x -> x t", "--chunks", "x=2,t=-1"
    draster("copy", tmp_path / "in.npy", tmp_path / "out.zarr", *options)
    assert zarr.open_array(tmp_path / "out.zarr").chunks == (2, 4)


def test_one_variable_of_several_files_is_stacked(source):
    draster("copy", source, source, source.with_name("out.zarr"), "--name", "t")
    t = arange(6, 2, 4, dtype="f4")
    assert_same(zarr.open_array(source.with_name("out.zarr"))[...], np.stack([t, t]))


def test_one_variable_goes_to_npy(source):
    options = "--name", "t", "--select", "time=:2", "--pattern", "time lat lon -> lon lat time"
    draster("copy", source, source.with_name("t.npy"), *options)
    assert_same(np.load(source.with_name("t.npy")), arange(2, 2, 4, dtype="f4").T)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("o.zarr", ["--select", "day=1"], "names 'day', but the dimensions are 'time', 'lat'"),
        ("o.zarr", ["--select", "time=2000-01-02"], "'2000-01-02' is no position"),
        ("o.zarr", ["--select", "time=9"], "out of bounds"),
        ("o.zarr", ["--select", "time=1,time=2"], "'time' is given twice"),
        ("o.zarr", ["--select", "time=2000:2001"], "counts positions from 0"),
        ("o.zarr", ["--select", "lat=20:10"], "counts positions from 0"),
        ("o.zarr", ["--select", "0:2", "--select", "lat=1"], "given twice"),
        ("o.zarr", ["--select", "lat=::-1", "--apply-to", "t"], "would cut 't' and not"),
        ("o.zarr", ["--pattern", "t y x -> y x t", "--pattern", "a b c -> c b a"], "given twice"),
        ("o.zarr", ["--pattern", "t lon lat -> lon lat t"], "is time lat lon"),
        ("o.zarr", ["--pattern", ""], "needs exactly one '->'"),
        ("o.zarr", ["--size", "a=2", "--size", "a=3"], "'a' is given twice"),
        ("o.zarr", ["--chunks", "2"], "one entry for each axis"),
        ("o.zarr", ["--memory", "512", "MiB"], "MiB in: end its name in"),
        ("o.npy", ["--name", "t", "--pattern", "t lon lat -> lon lat t"], "is time lat lon"),
        ("o.zarr", ["--chunks", "day=1"], "the dimensions are time, lat, lon"),
        ("o.zarr", ["--chunks", "2,a"], "'2,a' is not a list of whole numbers"),
        ("o.zarr", ["--pattern", "a b c d -> d c b a"], "the left side has 4 axes"),
        ("o.zarr", ["--pattern", "t y x -> x y t", "--size", "q=2"], "no axis 'q'"),
        ("o.zarr", ["--name", "T"], "no array 'T'; it has 'time'"),
        ("o.npy", [], "--name"),
        ("o.npy", ["--name", "t", "--pattern", "lon lat time -> time lat lon"], "is time lat lon"),
    ],
)
def test_mistakes_are_explained(source, target, options, message):
    assert message in draster("copy", source, source.with_name(target), *options, fails=True)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("chunks", "memory"),
    [("2,3,-1", "512mb"), ("2x3x-1", "512 MiB"), ("(2, 3, 5)", "0.5G"), ("0=2 1=3", "1e9")],
)
def test_chunks_and_sizes_as_people_type_them(tmp_path, chunks, memory):
    np.save(tmp_path / "in.npy", arange(4, 6, 5))
    draster(
        "copy", tmp_path / "in.npy", f"{tmp_path}/OUT.ZARR/", "--chunks", chunks, "--memory", memory
    )
    assert zarr.open_array(tmp_path / "OUT.ZARR").chunks == (2, 3, 5)


@pytest.mark.parametrize(
    ("pattern", "size"),
    [
        ("(lat a) y x -> lat a y x", "a=2"),
        ("(a two) lat lon -> a two lat lon", "two=3"),
        ("time lat lon -> two time lat lon", "two=3"),
    ],
)
def test_a_new_dimension_cannot_take_the_name_of_another(source, pattern, size):
    target = source.with_name("out.zarr")
    error = draster("copy", source, target, "--pattern", pattern, "--size", size, fails=True)
    assert "another has that name already" in error
    assert not target.exists()


@pytest.mark.parametrize(
    ("pattern", "sizes", "dims"),
    [
        ("(y a) b c -> y a b c", {"a": 2}, ("y_2", "a", "y", "x")),
        ("t b c -> t b c x", {"x": 2}, ("time", "y", "x", "x_2")),
        ("(a b) (a_b c) x -> (a b) a_b c x", {"a": 2, "c": 1}, ("time", "a_b", "c", "x")),
        ("(b a) (a_b c) x -> (a b) a_b c x", {"a": 2, "c": 1}, ("a_b", "a_b_2", "c", "x")),
    ],
)
def test_a_lone_array_gets_distinct_dimension_names(tmp_path, pattern, sizes, dims):
    zarr.create_array(tmp_path / "a.zarr", data=arange(4, 3, 2), dimension_names=["time", "y", "x"])
    dr.store(dr.rearrange(dr.open(tmp_path / "a.zarr"), pattern, **sizes), tmp_path / "b.zarr")
    assert zarr.open_array(tmp_path / "b.zarr").metadata.dimension_names == dims


def test_names_may_be_listed_with_commas(source):
    assert set(copied(source, "--name", "land, lon").variables) == {"land", "lat", "lon"}

"""Files that are joined give the right values, or a refusal that names them and the way out."""

import h5py
import numpy as np
import pytest
import xarray as xr

import draster as dr
from tests.formats.files import draster, month, write_netcdf
from tests.support import arange, assert_same

CUBE = ("time", "lat", "lon")


def write(folder, *files, **options):
    return [write_netcdf(folder / f"m{n}.nc", file, **options) for n, file in enumerate(files, 9)]


def joined(folder, *options):
    draster("copy", folder / "*.nc", folder / "out.zarr", "--concat", "time", "--no-sync", *options)
    return xr.open_zarr(folder / "out.zarr", chunks=None)


def as_xarray_joins(paths):
    options = {"data_vars": "minimal", "coords": "minimal", "compat": "equals", "join": "exact"}
    return xr.concat([xr.load_dataset(path) for path in paths], "time", **options)


def times(values, units, dtype="i8", **attrs):
    return ("time",), np.array(values, dtype), {"units": units, **attrs}


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT_OFFSET"])
def test_a_static_variable_is_kept_once(tmp_path, format):
    paths = write(tmp_path, month(0), month(3, days=0), month(3, days=2), format=format)
    result = joined(tmp_path, "--chunks", "time=-1,lon=3")
    xr.testing.assert_identical(result, as_xarray_joins([paths[0], paths[2]]))
    assert result.land.dims == ("lat", "lon")
    assert result.t.encoding["chunks"][::2] == (5, 3)


def test_netcdf_3_and_4_join(tmp_path):
    old = write_netcdf(tmp_path / "1.nc", month(0), format="NETCDF3_CLASSIC")
    new = write_netcdf(tmp_path / "2.nc", month(3), zlib=True)
    xr.testing.assert_identical(joined(tmp_path), as_xarray_joins([old, new]))


@pytest.mark.parametrize("number", [np.float64, np.float32])
def test_files_packed_each_their_own_way_give_physical_values(tmp_path, number):
    def packed(scale, offset, fill):
        attrs = {"scale_factor": number(scale), "add_offset": number(offset), "_FillValue": fill}
        return CUBE, (arange(3, 2, 4, dtype="i2") - 3) * 1000, attrs | {"units": "K"}

    files = month(0, t=packed(0.001, 260, -3000)), month(3, t=packed(0.002, 287, -2000))
    paths = write(tmp_path, *files)
    result, expected = joined(tmp_path), as_xarray_joins(paths)
    xr.testing.assert_identical(result, expected)
    assert_same(result.t, expected.t)
    assert np.isnan(result.t).sum() == 2
    assert_same(dr.open(tmp_path / "*.nc", "t"), expected.t.values.reshape(2, 3, 2, 4))


def test_files_packed_alike_stay_packed(tmp_path):
    t = CUBE, arange(3, 2, 4, dtype="i2"), {"scale_factor": 0.5, "_FillValue": 3}
    paths = write(tmp_path, month(0, t=t), month(3, t=t))
    result = joined(tmp_path)
    xr.testing.assert_identical(result, as_xarray_joins(paths))
    assert result.t.encoding["dtype"] == "i2"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("f4", {"_FillValue": 1}), ("f4", {"_FillValue": 2})),
        (("f4", {"missing_value": np.float32(1)}), ("f4", {})),
        (("i2", {"scale_factor": 0.25}), ("f4", {})),
        (("i1", {"_Unsigned": "true"}), ("i1", {})),
        (("f4", {}), ("f8", {})),
        (("i2", {"_FillValue": 1}), ("i4", {"_FillValue": 1})),
    ],
    ids=str,
)
def test_differing_dtypes_and_fill_values_keep_their_values(tmp_path, first, second):
    files = [
        month(3 * n, t=(CUBE, arange(3, 2, 4, dtype=dtype) - 5, attrs))
        for n, (dtype, attrs) in enumerate([first, second])
    ]
    paths = write(tmp_path, *files)
    xr.testing.assert_equal(joined(tmp_path), as_xarray_joins(paths))


@pytest.mark.parametrize(
    "second",
    [
        times([0, 1, 2], "days since 2000-02-01"),
        times([0, 1, 2], "hours since 2000-02-01 06:30"),
        times([0.5, 1, 2], "days since 2000-02-01T00:00:00+01:00", "f4"),
        times([1, 2, 10**15 + 1], "nanoseconds since 2001-01-01"),
        times([10**9, 10**9 + 1, 10**9 + 2], "seconds since 1970-01-01", _FillValue=-1),
        times([0, 1, 2], "days since 2000-02-01", calendar="proleptic_gregorian"),
    ],
    ids=lambda time: time[2]["units"],
)
def test_differing_time_units_give_the_same_dates(tmp_path, second):
    first = times([0, 1, 2], "days since 2000-01-01", "i4")
    paths = write(tmp_path, month(time=first), month(3, time=second))
    xr.testing.assert_equal(joined(tmp_path), as_xarray_joins(paths))


def test_time_bounds_follow_their_coordinate_in_its_calendar(tmp_path):
    files = [
        month(
            time=times([0, 1, 2], f"days since 2000-0{n}-01", calendar="360_day", bounds="edges"),
            edges=(("time", "two"), [[0, 1], [1, 2], [2, 3]]),
        )
        for n in (2, 3)
    ]
    paths = write(tmp_path, *files)
    xr.testing.assert_identical(joined(tmp_path), as_xarray_joins(paths))


def test_files_are_put_in_order_of_time_whatever_their_names(tmp_path):
    for name, day in {"jan": 0, "feb": 3, "mar": 6}.items():
        write_netcdf(tmp_path / f"{name}.nc", month(day))
    assert_same(joined(tmp_path).t, arange(9, 2, 4, dtype="f4"))
    for concat in ("time", 0):
        assert_same(dr.open(tmp_path / "*.nc", "t", concat=concat), arange(9, 2, 4, dtype="f4"))


def test_strings_of_different_lengths(tmp_path):
    names = [["a", "b", "c"], ["longer", "", "é"]]
    write(tmp_path, *(month(3 * n, name=(("time",), words)) for n, words in enumerate(names)))
    assert joined(tmp_path).name.values.tolist() == names[0] + names[1]


def test_a_scalar_time_in_each_file_becomes_the_dimension(tmp_path):
    maps = arange(3, 2, 4, dtype="f4")
    files = [
        month(
            time=((), day, {"units": "days since 2000-01-01"}),
            t=(CUBE[1:], maps[day], {"coordinates": "time"}),
            land=None,
        )
        for day in (2, 0, 1)
    ]
    write(tmp_path, *files)
    result = joined(tmp_path)
    assert_same(result.t, maps)
    assert (result.t.dims, result.time.dt.day.values.tolist()) == (CUBE, [1, 2, 3])


def test_an_archive_with_one_variable_a_file(tmp_path):
    files = [month(day) for day in (0, 3)]
    files += [month(day, t=None, u=month(day)["t"]) for day in (0, 3)]
    write(tmp_path, *files)
    result = joined(tmp_path)
    assert_same(result.u, arange(6, 2, 4, dtype="f4"))
    assert_same(dr.open(tmp_path / "*.nc", "u", concat="time"), result.t)
    write_netcdf(tmp_path / "m12.nc", month(4, t=None, u=month()["t"]))
    with pytest.raises(ValueError, match=r"'time' differs.*m9\.nc.*m11\.nc.*separately"):
        dr.open_group(tmp_path / "*.nc", concat="time")


@pytest.mark.parametrize(
    ("second", "cause", "way_out"),
    [
        (month(2), "overlap along 'time', at time = 2.0 days", "leave one of them out"),
        (
            month(3, lat=(("lat",), [20.0, 10.0], {"units": "degrees_north"})),
            "'lat' differ",
            "grid",
        ),
        (month(3, land=(CUBE[1:], np.ones((2, 4), "i1"))), "values of 'land' differ", "--name"),
        (month(3, t=(CUBE, arange(3, 2, 4), {"units": "degC"})), "units of 't'", "dr.concat"),
        (month(3, t=(("time", "lon", "lat"), arange(3, 4, 2))), "dimensions of 't'", "dr.concat"),
        (month(3, lon=None, land=None, t=(CUBE, arange(3, 2, 5))), "shape of 't'", "one shape"),
        (month(3, t=(CUBE, arange(3, 2, 4, dtype="i8"), {"units": "K"})), "dtype", "dr.concat"),
        (month(3, u=month()["t"]), "has 'u' along 'time'", "--name"),
        (month(time=times([3, 4, 5], "months since 2000-01-01")), "units of 'time'", "dr.concat"),
        (
            month(time=times([3, 4, 5], "days since 2000-01-01", calendar="noleap")),
            "calendar of 'time'",
            "convert_calendar",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_disagree_are_refused(tmp_path, second, cause, way_out):
    write(tmp_path, month(0), second)
    target = tmp_path / "out.zarr"
    message = draster("copy", tmp_path / "*.nc", target, "--concat", "time", fails=True)
    for expected in ("m9.nc", "m10.nc", cause, way_out):
        assert expected in message
    assert len(list(tmp_path.iterdir())) == 2


def test_naming_a_variable_is_a_way_out_and_brings_its_coordinates(tmp_path):
    write(tmp_path, month(0), month(3, land=(CUBE[1:], np.ones((2, 4), "i1")), u=month()["t"]))
    result = joined(tmp_path, "--name", "t")
    assert set(result.variables) == {"t", "time", "lat", "lon"}
    assert_same(result.t, arange(6, 2, 4, dtype="f4"))


@pytest.mark.parametrize("concat", [None, 0, "time"])
def test_one_variable_is_not_joined_across_grids(tmp_path, concat):
    write(tmp_path, month(0), month(3, lon=(("lon",), [4.0, 5, 6, 7])))
    with pytest.raises(ValueError, match="values of 'lon' differ"):
        dr.open(tmp_path / "*.nc", "t", concat=concat)


def test_a_wrong_or_missing_dimension_is_explained(tmp_path):
    write(tmp_path, month(0), month(3))
    with pytest.raises(ValueError, match=r"no dimension 'Time'.*it has 'time', 'lat', 'lon'"):
        dr.open_group(tmp_path, concat="Time")
    with pytest.raises(ValueError, match=r"'time' differ.*--concat"):
        dr.open_group(tmp_path)


def test_another_dimension_joins_in_the_order_given(tmp_path):
    paths = write(tmp_path, *({"v": (("z",), z), "z": (("z",), z)} for z in ([5], [9, 1], [1])))
    assert_same(dr.open(paths[:2], "v", concat="z"), np.array([5, 9, 1]))
    with pytest.raises(ValueError, match="overlap along 'z'"):
        dr.open_group(paths, concat="z")


def test_plain_hdf5_files_join_by_axis_number(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.update({"a/x": arange(2, 3) + 6 * number, "version": 1})
    group = dr.open_group(tmp_path, concat=0)
    assert_same(group["a/x"], arange(4, 3))
    assert group["version"].shape == ()
    assert_same(dr.open(tmp_path, "/a/x"), arange(2, 2, 3))

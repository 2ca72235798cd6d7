"""A region write goes by dimension names and coordinates, and keeps missing data missing."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import draster as dr
from tests.support import assert_same

TIME = np.arange("2000-01-01", "2000-01-05", dtype="M8[D]").astype("M8[ns]")
WHOLE = xr.Dataset(
    {"v": (("time", "y", "x"), np.arange(36.0).reshape(4, 3, 3))},
    {"time": TIME, "y": [0.1, 0.2, 0.3], "x": [1, 2, 3]},
)
LATE = {"time": slice(2, 4)}


@pytest.fixture(params=[2, 3])
def target(tmp_path, request):
    xr.zeros_like(WHOLE).to_zarr(tmp_path / "t.zarr", zarr_format=request.param)
    return tmp_path / "t.zarr/v"


@pytest.fixture
def saved(tmp_path):
    def save(dataset, name="s.nc", **encoding):
        dataset.to_netcdf(tmp_path / name, encoding=encoding)
        return dr.open(tmp_path / name, "v")

    return save


def late(target):
    return xr.open_zarr(target.parent).v.values[2:]


def test_axes_are_matched_by_name_and_coordinates_to_within_rounding(target, saved):
    source = WHOLE.transpose("x", "time", "y")
    x = saved(source, time={"units": "hours since 1990-01-01"}, y={"dtype": "f4"})
    dr.store(x[:, 2:], target, region=LATE, verify=True)
    assert_same(late(target), WHOLE.v.values[2:])


def test_conflicting_names_are_refused_and_unrelated_ones_warn(target, saved):
    with pytest.raises(ValueError, match="dimensions"):
        dr.store(saved(WHOLE.rename(y="x", x="z"))[2:], target, region=LATE)
    with pytest.warns(UserWarning, match="by position"):
        dr.store(saved(WHOLE.rename(y="lat"), "other.nc")[2:], target, region=LATE)


def test_other_coordinates_are_refused(target, saved, tmp_path):
    x = saved(WHOLE)
    for day in range(4):
        saved(WHOLE.isel(time=[day]), f"day{day}.nc")
    joined = dr.open(tmp_path / "day?.nc", "v", concat="time")
    shifted = saved(WHOLE.assign_coords(y=WHOLE.y + 0.05), "shifted.nc")
    for wrong in (x[:2], x[2:, ::-1], x[[3, 2]], joined[1:3], shifted[2:], dr.open(target)[:2]):
        with pytest.raises(ValueError, match="where the target"):
            dr.store(wrong, target, region=LATE)
    assert not late(target).any()
    dr.store(joined[2:].astype("f4"), target, region=LATE)
    assert_same(late(target), WHOLE.v.values[2:])
    dr.store(x[:2] * 1, target, region=LATE)
    assert_same(late(target), WHOLE.v.values[:2])


def test_missing_values_take_the_targets_mark(target, tmp_path):
    with netCDF4.Dataset(tmp_path / "s.nc", "w") as file:
        for dim, length in {"time": 2, "y": 3, "x": 3}.items():
            file.createDimension(dim, length)
        v = file.createVariable("v", "i2", ("time", "y", "x"))
        v.valid_max = np.int16(7)
        v[0] = np.arange(9).reshape(3, 3)
        want = v[:].astype("f8").filled(np.nan)
    dr.store(dr.open(tmp_path / "s.nc"), target, region=LATE)
    np.testing.assert_array_equal(late(target), want)

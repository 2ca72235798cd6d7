"""`--sel` takes what xarray's `sel` does, whichever way an axis runs."""

import numpy as np
import pytest
import xarray as xr

from tests.formats.files import draster
from tests.support import arange, assert_same


def globe(calendar="standard", lon=None):
    time = xr.date_range("2021-01-28", periods=80, freq="12h", calendar=calendar)
    lon = np.arange(0.0, 360, 30) if lon is None else np.array(lon)
    coords = {
        "time": time,
        "level": [1000, 850, 500],
        "lat": np.float32([0.4, 0.3, 0.2, 0.1]),
        "lon": ("lon", lon, {"units": "degrees_east", "bounds": "edges", "valid_min": lon.min()}),
        "name": ("level", ["low", "mid", "high"]),
    }
    data = ("time", "level", "lat", "lon"), arange(80, 3, 4, len(lon), dtype="f4")
    return xr.Dataset({"t": data, "edges": (("lon", "two"), lon[:, None] + [-15.0, 15])}, coords)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "globe.nc"
    globe().to_netcdf(path, encoding={"time": {"units": "days since 1850-01-01", "dtype": "f8"}})
    return path


def selected(source, folder, labels):
    draster("copy", source, folder / "out.nc", "--sel", labels, "--no-sync")
    return xr.load_dataset(folder / "out.nc")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("time=2021-02:2021-03,lon=30:90", {"time": slice("2021-02", None), "lon": slice(30, 90)}),
        ("time=2021-02", {"time": "2021-02"}),
        ("time=2021-02-02:2021-02-01", {"time": slice("2021-02-01", "2021-02-02")}),
        ("time=2021-02-01T12:00:2021-02-02T00:00Z", {"time": ["2021-02-01T12", "2021-02-02T00"]}),
        ("time=:2021-01 level=850", {"time": slice(None, "2021-01"), "level": 850}),
        ("time=2021-02-01 : 2021-02-02", {"time": slice("2021-02-01", "2021-02-02")}),
        ("lat=0.1:0.3", {"lat": np.float32([0.3, 0.2, 0.1])}),
        ("level=500,1000,lat=0.2:", {"level": [1000, 500], "lat": np.float32([0.4, 0.3, 0.2])}),
        ("name=mid:high", {"level": [850, 500]}),
    ],
)
def test_labels(source, tmp_path, labels, expected):
    xr.testing.assert_identical(selected(source, tmp_path, labels), globe().sel(expected))


@pytest.mark.parametrize("text", ["02/03/2021", "02.03.2021", "2021-02-01/2021-02-03", "0:10"])
def test_dates_are_not_guessed(source, tmp_path, text):
    error = draster("copy", source, tmp_path / "out.nc", "--sel", f"time={text}", fails=True)
    assert "is not a date such as" in error


@pytest.mark.parametrize(("calendar", "days"), [("360_day", 30), ("noleap", 28)])
@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_other_calendars(tmp_path, calendar, days, dtype):
    units = "hours since 1850-01-01" if dtype == "i4" else "days since 1850-01-01"
    globe(calendar).to_netcdf(
        tmp_path / "in.nc", encoding={"time": {"units": units, "dtype": dtype}}
    )
    result = selected(tmp_path / "in.nc", tmp_path, f"time=2021-02:2021-02-{days}")
    xr.testing.assert_identical(result, globe(calendar).sel(time="2021-02"))
    assert result.sizes["time"] == 2 * days


@pytest.mark.parametrize(
    ("lon", "labels", "expected"),
    [
        (range(0, 360, 30), "-180:180", range(-180, 180, 30)),
        (range(0, 361, 30), "-40:40", [-30, 0, 30]),
        (range(0, 360, 30), "330:30", [-30, 0, 30]),
        (range(330, -1, -30), "-30:30", [-30, 0, 30]),
        (range(330, -1, -30), "60:30", [60, 30]),
        (range(-180, 180, 30), "150:-150", [150, 180, 210]),
        (range(-180, 180, 30), "0:360", range(0, 360, 30)),
    ],
)
def test_longitudes_cross_the_seam(tmp_path, lon, labels, expected):
    data = globe(lon=lon).isel(time=[0])
    data.to_netcdf(tmp_path / "in.nc")
    result = selected(tmp_path / "in.nc", tmp_path, f"lon={labels}")
    assert result.lon.values.tolist() == list(expected)
    assert_same(
        result.t,
        data.t.sel(lon=[n if n in lon else n % 360 + min(lon) * 2 * (n >= 180) for n in expected]),
    )
    assert_same(result.edges, result.lon.values[:, None] + [-15.0, 15])
    assert result.lon.attrs.get("valid_min", -180) <= min(expected)


def test_one_array_is_selected_by_the_coordinates_beside_it(source, tmp_path):
    globe().to_zarr(tmp_path / "in.zarr", zarr_format=2)
    expected = globe().t.sel(time="2021-02", level=500)
    for number, picked in enumerate([[source, "--name", "t"], [tmp_path / "in.zarr/t"]]):
        draster("copy", *picked, tmp_path / f"{number}.npy", "--sel", "time=2021-02,level=500")
        assert_same(np.load(tmp_path / f"{number}.npy"), expected)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("time=2030:2031", "takes nothing: 'time' runs from 2021-01-28"),
        ("time=soon:", "--sel time=soon:"),
        ("level=600", "the nearest is 500"),
        ("lat=north", "not a number"),
        ("lat=0:1:2", "--select takes a step"),
        ("two=0", "'two' has no coordinate"),
        ("depth=0", "the coordinates are 'time', 'level'"),
        ("2021", "NAME=VALUE"),
    ],
)
def test_bad_labels_are_explained(source, tmp_path, labels, cause):
    assert cause in draster("copy", source, tmp_path / "out.zarr", "--sel", labels, fails=True)
    assert not list(tmp_path.iterdir())


def test_months_since_a_date_are_selected_as_numbers(tmp_path):
    months = "time", [0.5, 1.5, 2.5], {"units": "months since 1960-01-01"}
    xr.Dataset({"v": ("time", [7, 8, 9])}, {"time": months}).to_netcdf(tmp_path / "in.nc")
    draster("copy", tmp_path / "in.nc", tmp_path / "out.nc", "--sel", "time=1:3")
    assert xr.load_dataset(tmp_path / "out.nc", decode_times=False).v.values.tolist() == [8, 9]

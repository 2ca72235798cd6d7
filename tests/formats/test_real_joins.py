"""Files as archives hold them join as in xarray, and each refusal's way out works."""

import itertools
import re
import warnings

import numpy as np
import pytest
import tifffile
import xarray as xr
from click.testing import CliRunner

import draster as dr
from draster._cli import commands
from tests.formats.files import draster, month, write_netcdf
from tests.formats.test_how_tos import follow
from tests.support import arange, assert_same

GRID = np.linspace(-80, 80, 7)


def save(folder, datasets, **options):
    """Write the files under names that say nothing of their order."""
    datasets = list(datasets)
    for number, dataset in zip(
        np.random.default_rng(0).permutation(len(datasets)), datasets, strict=True
    ):
        dataset.to_netcdf(folder / f"f{number}.nc", **options)


def copied(folder, *options, fails=False):
    target = folder / "out" / "out.nc"
    target.parent.mkdir(exist_ok=True)
    message = draster("copy", folder / "*.nc", target, "--no-sync", *options, fails=fails)
    return message if fails else xr.load_dataset(target, decode_timedelta=True)


def ensemble(name="tas", height=2.0):
    time = xr.date_range("2000-01-01", periods=4, freq="MS", calendar="noleap")
    data = ("member", "time", "lat"), arange(3, 4, 7, dtype="f4") + height
    return xr.Dataset(
        {name: data}, {"member": [1, 2, 3], "time": time, "lat": GRID, "height": height}
    )


@pytest.mark.parametrize(("scalar", "dims"), [(False, "time,member"), (True, "member,time")])
def test_members_that_are_cut_into_different_spans(tmp_path, scalar, dims):
    whole, cuts = ensemble(), [(0, 2, 4), (0, 4), (0, 1, 3, 4)]
    save(
        tmp_path,
        (
            whole.isel(member=m if scalar else [m], time=slice(*span))
            for m in range(3)
            for span in itertools.pairwise(cuts[m])
        ),
    )
    result = copied(tmp_path, *(f"--concat={dim}" for dim in dims.split(",")))
    xr.testing.assert_identical(result.sortby("member"), whole)
    assert_same(dr.open(tmp_path / "*.nc", "tas", concat=dims.split(",")), result.tas)


def test_tiles_of_a_falling_grid_with_rounding(tmp_path):
    y, x = np.arange(6)[::-1] * 0.1 + 50, np.arange(6) * 0.1
    whole = xr.Dataset({"v": (("y", "x"), arange(6, 6), {"grid_mapping": "crs"})}, {"y": y, "x": x})
    tiles = []
    for i, j in itertools.product((0, 2, 4), (0, 3)):
        tile = whole.isel(y=slice(i, i + 2), x=slice(j, j + 3))
        crs = (), 0, {"GeoTransform": f"{i} {j}"}
        tiles.append(tile.assign(crs=crs).assign_coords(y=tile.y + j * 1e-14, x=tile.x + i * 1e-9))
    save(tmp_path, tiles)
    result = copied(tmp_path, "--concat", "y", "--concat", "x")
    xr.testing.assert_allclose(result.drop_vars("crs"), whole)
    assert result.crs.GeoTransform == "0 0"
    (tmp_path / "f0.nc").unlink()
    with pytest.raises(ValueError, match=r"'x'.*add the files that are missing"):
        dr.open_group(tmp_path / "*.nc", concat=["y", "x"])


@pytest.mark.parametrize("steps", [[0, 1, 2], [[0], [1, 2]]], ids=str)
def test_forecasts_as_cfgrib_writes_them(tmp_path, steps):
    time, step = xr.date_range("2020-01-01", periods=2), np.array([0, 6, 24], "m8[h]")
    whole = xr.Dataset(
        {"t2m": (("time", "step", "x"), arange(2, 3, 2))},
        {"time": time, "step": step.astype("m8[ns]"), "number": 0},
    )
    whole.coords["valid_time"] = (whole.time + whole.step).assign_attrs(standard_name="time")
    save(tmp_path, (whole.isel(time=t, step=s) for t in (0, 1) for s in steps))
    result = copied(tmp_path, "--concat", "time,step")
    xr.testing.assert_identical(result, whole)
    assert_same(dr.open(tmp_path / "*.nc", concat=["time", "step"]), whole.t2m)


@pytest.mark.parametrize("lat", [GRID + 1e-13, GRID.astype("f4"), GRID.astype("f4").astype("f8")])
def test_a_rounded_grid_is_the_same(tmp_path, lat):
    whole = ensemble()
    save(tmp_path, [whole.isel(time=[0]), whole.isel(time=[1, 2, 3]).assign_coords(lat=lat)])
    xr.testing.assert_allclose(copied(tmp_path, "--concat", "time"), whole)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(GRID, GRID + 0.01), ([5e6, 5e6 + 10], [5e6 + 1, 5e6 + 11]), ([5e6], [5e6 + 0.1])],
)
def test_a_shifted_grid_is_not(tmp_path, ours, theirs):
    for day, y in enumerate([ours, theirs]):
        write_netcdf(tmp_path / f"{day}.nc", month(3 * day, y=(("y",), y)))
    with pytest.raises(ValueError, match="values of 'y' differ"):
        dr.open_group(tmp_path, concat="time")


def test_scalars_follow_their_files(tmp_path):
    whole = ensemble().isel(member=0, drop=True)
    whole.coords["expver"] = "time", ["0001", "0001", "0001", "00005"]
    whole["version"] = "time", [1, 1, 2, 3]
    first = whole.isel(time=[0, 1]).assign(version=1).assign_coords(expver="0001")
    save(tmp_path, [first, whole.isel(time=[2]).assign(version=2), whole.isel(time=3)])
    xr.testing.assert_identical(copied(tmp_path, "--concat", "time"), whole)


@pytest.mark.parametrize("concat", [[], ["--concat", "time"]])
def test_each_variable_keeps_its_own_height(tmp_path, concat):
    wholes = [ensemble(), ensemble("uas", 10.0)]
    files = [
        w.isel(time=span)
        for w in wholes
        for span in ([[0], [1, 2, 3]] if concat else [slice(None)])
    ]
    save(tmp_path, files)
    result = copied(tmp_path, *concat)
    for name, whole in zip(["tas", "uas"], wholes, strict=True):
        assert result[name].encoding["coordinates"] == f"height_{name}"
        assert result[f"height_{name}"] == whole.height
        assert_same(result[name], whole[name])


def test_character_arrays_widen(tmp_path):
    names = ["abc", "lmnopq", "z"]
    files = (
        xr.Dataset({"name": ("time", [s]), "run": s}, {"time": [n]}) for n, s in enumerate(names)
    )
    save(tmp_path, files, format="NETCDF4_CLASSIC")
    result = copied(tmp_path, "--concat", "time")
    assert result.name.values.tolist() == result.run.values.tolist() == names


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([[1, 0], [5, 4], [3, 2]], [5, 4, 3, 2, 1, 0]),
        ([[2, 3], [4], [0, 1]], [0, 1, 2, 3, 4]),
        ([[850], [500], [1000]], [500, 850, 1000]),
        ([[1000], [850], [500]], [1000, 850, 500]),
    ],
)
def test_parts_are_ordered_by_their_coordinate(tmp_path, parts, expected):
    paths = [
        write_netcdf(tmp_path / f"{z[0]}.nc", {"v": (("z",), z), "z": (("z",), z)}) for z in parts
    ]
    assert_same(dr.open_group(paths, concat="z")["v"], np.array(expected))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(dr.open(paths, "v", concat="z"), np.concatenate(parts))
    # A lone array has no labels by which to see that its files had been sorted.
    assert len(caught) == (np.concatenate(parts).tolist() != expected)


def test_parts_that_interleave_are_warned_of(tmp_path):
    paths = [write_netcdf(tmp_path / f"{z}.nc", {"z": (("z",), [z, z + 2.0])}) for z in (1, 0)]
    with pytest.warns(UserWarning, match="order given"):
        assert_same(dr.open(paths, concat="z"), np.array([1.0, 3, 0, 2]))


def banded(start):
    lat = np.array([start, start + 10])
    edges = ("lat", "two"), lat[:, None] + [-5, 5]
    return {"lat": (("lat",), lat, {"bounds": "edges"}), "edges": edges}


def listing(name):
    return {"t": (*month()["t"][:2], {"units": "K", "coordinates": name})}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (month(), month(3, land=(("lat", "lon"), np.ones((2, 4), "i1")))),
        (month(**banded(10.0)), month(3, **banded(11.0))),
        (month(), month(3, u=month()["t"])),
        (month(), month(3, expver=(("time",), ["1"] * 3), **listing("expver"))),
        (month(m=((), 1), **listing("m")), month(m=((), 2), **listing("m"))),
        (month(m=(("m",), [1])), month(m=(("m",), [2]), t=month(3)["t"])),
    ],
    ids=["mask", "grid", "variable", "coordinate", "scalar member", "member"],
)
def test_the_flags_that_a_refusal_names_work(tmp_path, first, second):
    for number, file in enumerate([first, second]):
        write_netcdf(tmp_path / f"{number}.nc", file)
    message = copied(tmp_path, "--concat", "time", fails=True)
    ways = re.findall(r"\((--[^)]*)\)", message)
    assert ways
    for way in ways:
        flags = [*way.split(), *["t"] * (way == "--name"), *["--concat=time"] * ("time" not in way)]
        assert copied(tmp_path, "--overwrite", *flags).t.size == 48


@pytest.mark.parametrize(
    ("t", "make_agree"),
    [
        (
            (("time", "lat", "lon"), arange(3, 2, 4, dtype="f4") - 273, {"units": "degC"}),
            lambda x: x + 273,
        ),
        ((("time", "lon", "lat"), arange(3, 2, 4, dtype="f4").mT, {"units": "K"}), lambda x: x.mT),
        (
            (("time", "lat", "lon"), arange(3, 2, 4, dtype="i8"), {"units": "K"}),
            lambda x: x.astype("f4"),
        ),
    ],
    ids=["units", "dimensions", "dtype"],
)
def test_joining_by_hand_works_where_a_refusal_says_so(tmp_path, t, make_agree):
    paths = [write_netcdf(tmp_path / f"{n}.nc", f) for n, f in enumerate([month(), month(3, t=t)])]
    with pytest.raises(ValueError, match=r"one by one.*dr\.concat"):
        dr.open_group(paths, concat="time")
    first, second = (dr.open(path, "t") for path in paths)
    assert_same(dr.concat([first, make_agree(second)]), np.tile(month()["t"][1], (2, 1, 1)))


def test_converting_the_calendar_works_where_a_refusal_says_so(tmp_path):
    whole = ensemble()
    late = whole.isel(time=[2, 3]).convert_calendar("standard")
    save(tmp_path, [whole.isel(time=[0, 1]), late])
    assert "convert_calendar" in copied(tmp_path, "--concat", "time", fails=True)
    save(tmp_path, [whole.isel(time=[0, 1]), late.convert_calendar("noleap")])
    xr.testing.assert_equal(copied(tmp_path, "--concat", "time"), whole)


def test_dropping_a_variable_drops_what_refers_to_it(tmp_path):
    attrs = {
        "coordinates": "height label",
        "grid_mapping": "crs: lat lon",
        "cell_measures": "area: land volume: elsewhere",
        "ancillary_variables": "flag",
    }
    scalars = dict.fromkeys(("height", "label", "crs", "flag"), ((), 0))
    path = write_netcdf(tmp_path / "a.nc", month(t=(*month()["t"][:2], attrs), **scalars))
    kept = dr.open_group(path, drop=["height", "crs", "la[n]d", "flag"])["t"]._expr.metadata.attrs
    assert kept == {"coordinates": "label", "cell_measures": "volume: elsewhere"}
    with pytest.raises(ValueError, match="leaves no array"):
        dr.open_group(path, drop="*")


def test_bounds_keep_the_units_of_a_coordinate_that_is_dropped(tmp_path):
    for day in (1, 2):
        time = ("time",), [0], {"units": f"days since 2000-01-0{day}", "bounds": "edges"}
        write_netcdf(tmp_path / f"{day}.nc", {"time": time, "edges": (("time", "two"), [[0, 1]])})
    group = dr.open_group(tmp_path, concat="time", drop="time")
    assert_same(group["edges"], np.array([[0, 1], [1, 2]]))


def test_dropping_the_variable_of_some_files_leaves_those_files_out(tmp_path):
    save(tmp_path, [ensemble(), ensemble("uas", 10.0).isel(time=[0])])
    xr.testing.assert_identical(copied(tmp_path, "--concat", "time", "--drop", "uas"), ensemble())


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    time = xr.date_range("2020", periods=24, freq="MS", calendar="360_day")
    grid = {"lat": [70.0, 50, 30], "lon": [0.0, 40, 180, 350]}
    data = ("member", "time", "lat", "lon"), arange(2, 24, 3, 4, dtype="f4")
    whole = xr.Dataset({"tas": data}, {"member": [1, 2], "time": time, **grid})
    for folder in ("runs", "planes"):
        (tmp_path / folder).mkdir()
    for member, year in itertools.product((1, 2), ("2020", "2021")):
        whole.sel(member=member, time=year).to_netcdf(f"runs/r{member}_{year}.nc")
    tifffile.imwrite("planes/z0_t0_c0.tif", arange(2, 3, dtype="u2"))
    follow("joins.md")

    spring = whole.isel(time=[14, 15, 16], lat=[1, 2], lon=[3, 0, 1])
    xr.testing.assert_identical(
        xr.load_dataset("spring.nc"), spring.assign_coords(lon=[-10.0, 0, 40])
    )
    assert_same(xr.open_zarr("numbered.zarr").tas.sel(run=2), whole.tas[1])
    assert dr.open("volume.zarr").shape == (1, 1, 1, 2, 3)


def test_the_dates_and_places_that_a_group_covers_stay_true(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for south in (0.0, 2.0):
        attrs = {"geospatial_lat_min": south, "geospatial_lat_max": south + 1}
        coords = {
            "time": np.array(["2021-01-01", "2021-01-02"], "M8[ns]"),
            "lat": [south, south + 1],
        }
        attrs |= {"time_coverage_end": "2021-01-02", "title": "kept"}
        xr.Dataset({"v": (("time", "lat"), np.ones((2, 2)))}, coords, attrs).to_netcdf(
            f"{south}.nc"
        )
    dr.store(dr.open_group("*.nc", concat="lat"), "all.zarr", sync=False)
    attrs = xr.open_zarr("all.zarr").attrs
    assert (attrs["geospatial_lat_min"], attrs["geospatial_lat_max"]) == (0, 3)
    cuts = {"time_coverage_end": "--sel=lat=1:2", "geospatial_lat_max": "--select=time=:1"}
    for kept, option in cuts.items():
        result = CliRunner().invoke(commands, ["copy", "all.zarr", f"{kept}.zarr", option])
        assert "a selection makes untrue" in result.stderr
        assert xr.open_zarr(f"{kept}.zarr").attrs.keys() & {*cuts, "title"} == {kept, "title"}

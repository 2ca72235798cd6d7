"""Appends equal xarray's concat, take the archive's encoding, and refuse what does not suit it.

`DRASTER_APPEND_DAYS=365 pytest tests/api/test_append.py` appends a year.
"""

import os
import warnings
from pathlib import Path

import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.archives import days, files, opened
from tests.formats.files import draster
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

DAYS = int(os.environ.get("DRASTER_APPEND_DAYS", "6"))
PACKED = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 100.0, "_FillValue": -32768}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append(x, target="a.zarr", **options):
    return dr.store(x, target, append=options.pop("append", "time"), sync=False, **options)


def assert_holds(expected, target="a.zarr"):
    xr.testing.assert_equal(opened(target, consolidated=True), expected)
    assert {name: x.shape for name, x in dr.open_group(target).items()} == {
        name: x.shape for name, x in expected.variables.items()
    }
    assert not list(Path().rglob("*draster*"))


def assert_refused(x, match, error=ValueError, **options):
    before = files("a.zarr")
    with pytest.raises(error, match=match):
        append(x, **options)
    assert files("a.zarr") == before
    assert not list(Path().rglob("*draster*"))


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": {"time": 5, "lat": 3}},
        {"chunks": {"time": 5}, "zarr_format": 2},
        {"chunks": {"time": 1, "lat": 2}, "shards": {"time": 7, "lat": 4}},
        {"chunks": {"time": 5, "lon": 2}, "shards": {"time": 10, "lon": -1}},
        {"chunks": {"time": 3, "lon": 2}, "shards": {"time": 6, "lon": 4}, "compressor": "none"},
    ],
    ids=str,
)
def test_daily_appends_equal_xarrays_concat(layout):
    parts = [days(day, day + 1, steps=2) for day in range(DAYS)]
    for number, part in enumerate(parts):
        append(part, verify=number % 4 == 3, **layout)
    assert_holds(xr.concat(parts, "time", data_vars="minimal"))


@pytest.mark.parametrize("encoding", [{}, {"t2m": {"chunks": (2, 2, 3), "shards": (4, 4, 3)}}])
def test_we_and_xarray_append_to_each_others_stores(encoding):
    days(0, 3).to_zarr("x.zarr", encoding=encoding)
    append(days(0, 3), "d.zarr", chunks={"time": 2}, shards={"time": 4} if encoding else None)
    for target in ("x.zarr", "d.zarr"):
        append(days(3, 5), target)
        days(5, 6).to_zarr(target, append_dim="time")
        append(days(4, 11).chunk(time=3), target)
        assert_holds(days(0, 11), target)


@pytest.mark.parametrize("shards", [None, {"time": 4}])
def test_held_steps_are_skipped_and_others_replaced_only_on_request(shards):
    append(days(0, 20), chunks={"time": 2}, shards=shards)
    before = files("a.zarr")
    assert append(days(0, 20)).tasks_run == append(days(3, 5)).tasks_run == 0
    assert files("a.zarr") == before

    changed = days(0, 23)
    changed.t2m[[3, 4, 9], 1] = -1
    assert_refused(changed, "already holds time = 2021-01-04 .* other values of 't2m'")
    append(changed.isel(time=[3, 4, 9, 19, 20, 21, 22]), overwrite=True)
    assert_holds(changed)
    assert files("a.zarr")["t2m/c/0/0/0"] == before["t2m/c/0/0/0"] or shards


def test_what_does_not_suit_the_archive_is_refused_before_anything_changes():
    days(0, 4).drop_isel(time=2).to_zarr("a.zarr", encoding={"t2m": PACKED})
    new = days(4, 6)
    for match, wrong in {
        "1000000.0, which does not fit": new.assign(t2m=new.t2m.where(new.lon > 10, 1e6)),
        "would count as missing": new.assign(t2m=new.t2m * 0 + 100 - 16384),
        "lat = 10.25 where the target": new.assign_coords(lat=new.lat + 0.25),
        "cannot be appended": new.isel(lat=[0, 1]),
        "lacks 'rain'": new.drop_vars("rain"),
        "has no array 'snow'": new.assign(snow=new.rain),
        "'height' differs": new.assign(height=new.height + 1),
        "units 'degC'": new.assign(t2m=new.t2m.assign_attrs(units="degC")),
        "no _FillValue": new.assign(rain=new.rain.where(new.rain < 0)),
        "twice": new.isel(time=[0, 0]),
        "cannot follow": new.isel(time=[1, 0]),
        "2021-01-03 00:00:00 cannot follow": days(2, 3),
        "calendar noleap": new.convert_calendar("noleap"),
    }.items():
        assert_refused(wrong, match, overwrite=True)
    assert_refused(new, "dimension 'day'", append="day")
    assert_refused(new, "cannot be given together", template=True)
    with pytest.raises(ValueError, match="append to their group"):
        append(new.t2m, "a.zarr/t2m")
    with pytest.raises(ValueError, match="needs a Zarr target"):
        append(new, "a.nc")
    assert_refused(dr.open_group("a.zarr"), "sources are never changed")


def test_files_take_the_archives_packing_and_time_unit():
    whole = days(0, 4)
    whole.t2m[2, 0, 0] = np.nan
    others = [PACKED, {}, PACKED | {"scale_factor": 0.25, "_FillValue": -9}, {"dtype": "f8"}]
    for day, packing in enumerate(others):
        part = whole.isel(time=[day]).transpose(*["lon", "time", "lat"] if day == 1 else [...])
        part.to_netcdf(
            f"{day}.nc", encoding={"t2m": packing, "lat": {"dtype": "f4"}} if day != 1 else {}
        )
    draster("copy", "0.nc", "a.zarr", "--append", "time", "--chunks", "time=3")
    for _ in range(2):
        for day in (1, 2, 3):
            draster("copy", f"{day}.nc", "a.zarr", "--append", "time", "--chunks", "time=3")
    assert zarr.open_array("a.zarr/t2m").dtype == "i2"
    xr.testing.assert_allclose(opened("a.zarr"), whole)
    np.testing.assert_array_equal(opened("a.zarr").t2m, whole.t2m)


@pytest.mark.parametrize(("zarr_format", "dtype"), [(3, "i2"), (2, "f4"), (3, "f8")])
def test_times_that_do_not_fit_are_rewritten_with_their_bounds(zarr_format, dtype):
    def steps(*times):
        time = np.array(times, "M8[ns]")
        bounds = np.stack([time, time + np.timedelta64(1, "D")], 1)
        variables = {"v": ("time", time.astype(float)), "time_bnds": (("time", "nv"), bounds)}
        part = xr.Dataset(variables, {"time": ("time", time, {"bounds": "time_bnds"})})
        part.time.encoding["units"] = f"seconds since {times[0][:4]}-01-01"
        return part

    parts = [steps("2000-01-01", "2000-01-02"), steps("2000-01-02T07"), steps("2100-01-01T00:01")]
    coding = {"units": "days since 2000-01-01", "dtype": dtype}
    parts[0].to_zarr(
        "a.zarr", zarr_format=zarr_format, encoding={"time": coding, "time_bnds": coding}
    )
    stale = zarr.open_array("a.zarr/time", mode="r")
    for count in (2, 3):
        with warnings.catch_warnings(action="ignore"):
            append(parts[count - 1])
        assert_holds(xr.concat(parts[:count], "time"))
        if zarr_format == 3:
            assert stale[...].tolist() == [0, 1]
        else:
            with pytest.raises((ValueError, RuntimeError)):
                stale[...]
    steps("2100-01-02").to_zarr("a.zarr", append_dim="time")
    assert append(xr.concat(parts, "time")).tasks_run == 0
    assert opened("a.zarr").time.values[-1] == np.datetime64("2100-01-02")


def test_a_gap_warns_but_months_do_not():
    append(days(0, 3))
    with pytest.warns(UserWarning, match="gap: it goes from 2021-01-03 .* to 2021-01-06"):
        append(days(5, 6))
    months = xr.Dataset(
        {"v": ("time", arange(6))}, {"time": xr.date_range("2021", periods=6, freq="MS")}
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        append(days(6, 7))
        for month in range(6):
            append(months.isel(time=month).assign(v=("x", [month])), "m.zarr")
    assert opened("m.zarr").v.values.tolist() == [[month] for month in range(6)]


@pytest.mark.parametrize("dtype", [object, str])
def test_strings_widen_and_label_an_axis(dtype):
    def stations(*names):
        values = [float(len(name)) for name in names]
        notes = np.array([name * 2 for name in names], dtype)
        return xr.Dataset(
            {"v": ("id", values), "note": ("id", notes)}, {"id": np.array(names, dtype)}
        )

    for part in (stations("b", "a"), stations("a", "longer"), stations("c")):
        append(part, append="id")
    assert_holds(stations("b", "a", "longer", "c"))


def test_xarray_appends_netcdf_strings_to_our_store():
    for day in range(3):
        days(day, day + 1).assign_coords(expver=("time", np.array(["0001"], object))).to_netcdf(
            f"{day}.nc"
        )
    append(dr.open_group("0.nc"))
    xr.load_dataset("1.nc").to_zarr("a.zarr", append_dim="time")
    append(dr.open_group("2.nc"))
    assert opened("a.zarr").expver.values.tolist() == ["0001"] * 3


@pytest.mark.parametrize("shards", [None, (4, 6)])
def test_a_lone_array_grows_along_any_axis(shards):
    whole = arange(7, 20)
    append(whole[:5, :4], append=0, chunks=(2, 3), shards=shards)
    append(whole[:5, 4:5].astype("i8"), append=-1)
    append(da.from_array(whole[:5, 5:], 4), append=1, memory="1MiB")
    append(whole[5:], append=0)
    append(whole[:0], append=0)
    assert_same(zarr.open_array("a.zarr")[...], whole)
    assert_refused(whole + 0.5, "0.5, which does not fit", append=0)


def test_rounded_bits_are_equal_on_a_rerun():
    noisy = days(0, 4).assign(t2m=lambda d: d.t2m / 7)
    append(noisy.isel(time=[0, 1]), keepbits=5)
    append(noisy, keepbits=5)
    dr.store(noisy, "b.zarr", keepbits=5)
    assert_holds(opened("b.zarr"))


def test_the_archives_filters_round_new_values_and_bound_them():
    noisy = days(0, 4).assign(t2m=lambda d: d.t2m / 7, rain=lambda d: d.rain / 7)
    scaled = numcodecs.FixedScaleOffset(0, 10, "f8", "u1")
    encoding = {"t2m": {"filters": [numcodecs.BitRound(4)]}, "rain": {"filters": [scaled]}}
    noisy.isel(time=[0, 1]).to_zarr("a.zarr", zarr_format=2, encoding=encoding)
    noisy.to_zarr("b.zarr", zarr_format=2, encoding=encoding)
    append(noisy)
    assert_holds(opened("b.zarr"))
    assert_refused(days(4, 6), "does not fit")


def test_an_append_runs_on_a_cluster():
    from distributed import Client

    append(days(0, 3), chunks={"time": 2}, shards={"time": 4})
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        append(days(2, 11).chunk(time=2), scheduler=client)
    assert_holds(days(0, 11))


def test_a_plan_that_has_gone_out_of_date_is_made_again():
    append(days(0, 3), chunks={"time": 4})
    late = dr.plan(days(3, 6), "a.zarr", append="time")
    region = dr.plan(days(2, 3), "a.zarr", region="auto")
    append(days(3, 4))
    late.run()
    region.run()
    assert_holds(days(0, 6))


def test_an_append_looks_at_none_of_the_older_files(monkeypatch):
    days(0, 24).to_zarr("a.zarr", encoding={name: {"chunks": 1} for name in ("time", "rain")})
    seen = []
    for name in ("open", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda path, *a, real=real, **k: seen.append(str(path)) or real(path, *a, **k)
        )
    append(days(24, 25))
    numbers = [int(path.split("/c/")[1].split("/")[0]) for path in seen if "/time/c/" in path]
    assert min(numbers) == 16
    assert not [path for path in seen if path.endswith("/c")]


def test_a_glob_with_no_target_is_never_written_to():
    for day in range(3):
        dr.store(days(day, day + 1), f"day{day}.zarr")
    for name, part in {"apr": days(3, 5), "aug": days(5, 7), "feb": days(0, 3)}.items():
        dr.store(part, f"{name}.zarr")
    before = files(".")
    for flags in (
        ["--append", "time"],
        ["--append", "time", "--overwrite"],
        ["--template", "--overwrite", "--concat", "time"],
    ):
        error = draster("copy", "day0.zarr", "day1.zarr", "day2.zarr", *flags, fails=True)
        assert "looks like one of the sources" in error
    for paths in (["day0.zarr", "day1.zarr"], ["apr.zarr", "aug.zarr", "feb.zarr"]):
        assert "looks like" in draster("copy", *paths, "--append", "time", fails=True)
    assert files(".") == before
    for last in (1, 2, 3):
        draster(
            "copy", *[f"day{day}.zarr" for day in range(last)], "whole.zarr", "--append", "time"
        )
    assert_holds(days(0, 3), "whole.zarr")


@pytest.mark.parametrize("dim", ["time", "step", "valid_time"])
def test_forecasts_with_scalar_times_are_appended_as_they_are_joined(dim):
    for number in range(2):
        one = days(0, 2)[["t2m"]].isel(time=0 if dim == "step" else number)
        step = np.timedelta64(6 if dim == "time" else 6 * number, "h")
        one = one.assign_coords(step=step, valid_time=one.time + step).assign(mean=number + 0.5)
        one.to_netcdf(f"{number}.nc")
    for number in (0, 1, 1):
        append(dr.open_group(f"{number}.nc"), append=dim)
    dr.store(dr.open_group("*.nc", concat=dim), "b.zarr", sync=False)
    assert_holds(opened("b.zarr"))


def test_dates_under_another_name_tell_a_rerun():
    whole = days(0, 4).rename_dims(time="Time").rename(time="XTIME").drop_indexes("XTIME")
    for steps in ([0, 1], [1, 2], [2, 3], [3]):
        append(whole.isel(Time=steps), append="Time")
    assert_holds(whole)


def test_an_empty_folder_or_group_is_refused_with_a_way_out():
    os.mkdir("a.zarr")
    with pytest.raises(FileExistsError, match="remove it"):
        append(days(0, 1), overwrite=True)
    zarr.create_group("a.zarr")
    with pytest.raises(ValueError, match=r"no arrays: remove it"):
        append(days(0, 1))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("group", ["", "inner"])
def test_the_dates_covered_stay_true(zarr_format, group):
    for day in (1, 2, 3):
        dates = dict.fromkeys(["time_coverage_start", "time_coverage_end"], f"2021-01-0{day}")
        days(day - 1, day).assign_attrs(dates).to_netcdf(f"{day}.nc")
    if group:
        dr.store(days(0, 1)[["height"]], "a.zarr", zarr_format=zarr_format, sync=False)
    for source in (["2.nc", "1.nc"], "3.nc", "2.nc"):
        append(dr.open_group(source, concat="time"), Path("a.zarr", group), zarr_format=zarr_format)
    for consolidated in (True, False):
        found = opened("a.zarr", group=group, consolidated=consolidated)
        assert found.attrs == {
            "time_coverage_start": "2021-01-01",
            "time_coverage_end": "2021-01-03",
        }
        xr.testing.assert_equal(found, days(0, 3))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "labels",
    [
        ["0001", "0001", "0005", "0005"],
        ["0001", ("time", ["0001", "0005"]), "0005", "late 5"],
        ["a", "bb", "ccc", "dddd", "eeeee"],
        np.array(["2021-01-01", "2021-01-01", "2021-01-05T06"], "M8[ns]"),
    ],
)
def test_a_label_that_changes_comes_to_lie_along_time(labels, zarr_format):
    parts = [days(2 * n, 2 * n + 2).assign_coords(run=label) for n, label in enumerate(labels)]
    with pytest.warns(UserWarning, match="'run' changes, so it now lies along time"):
        _ = [append(part, zarr_format=zarr_format) for part in [*parts, *parts]]
    assert_holds(xr.concat(parts, "time", "minimal", "different", "equals"))
    assert_refused(parts[0].assign_coords(run=labels[-1]), "other values of 'run'")
    dr.store(dr.open_group("a.zarr"), "b.zarr", sync=False)
    xr.testing.assert_identical(opened("b.zarr"), opened("a.zarr"))
    dr.store(parts[0], "a.zarr", overwrite=True, sync=False)  # its old chunks are not foreign


def test_another_height_is_refused():
    append(days(0, 1).assign_coords(level=2.0))
    assert_refused(days(1, 2).assign_coords(level=10.0), "'level' differs")


def test_strings_of_netcdf_3_widen_and_a_scalar_fills_its_region():
    tags = enumerate(["ab", "abcd", "a"])
    parts = [days(n, n + 1).assign(tag=("time", [t])).assign_coords(expver=t) for n, t in tags]
    for n, part in enumerate(parts):
        part.drop_vars("expver").to_netcdf(f"{n}.nc", format="NETCDF3_64BIT")
        append(dr.open_group(f"{n}.nc"))
    whole = xr.concat(parts, "time", "minimal", "different", "equals")
    xr.testing.assert_equal(opened("a.zarr"), whole.drop_vars("expver"))
    dr.store(whole, "b.zarr", template=True)
    for part in parts:
        dr.store(part, "b.zarr", region="auto", sync=False)
    assert_holds(whole, "b.zarr")


def test_dates_tell_steps_apart_where_a_counter_starts_anew_in_each_file():
    def month(n):
        dates = ("time", days(n, n + 1).time.values, {"standard_name": "time"})
        return days(n, n + 1).assign_coords(time=[0.0], time_centered=dates)

    for n in (0, 1, 1, 2):
        append(month(n), overwrite=True)
    assert_holds(xr.concat(map(month, range(3)), "time", "minimal"))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_without_a_coordinate_a_rerun_is_known_by_its_files(suffix, zarr_format):
    steps = [arange(2, 3), np.zeros_like(arange(2, 3)), np.zeros_like(arange(2, 3))]
    for n, values in enumerate(steps):
        dr.store(values if suffix == ".npy" else {"a": values, "b": values}, f"{n}{suffix}")
        for _ in range(2):
            draster("copy", f"{n}{suffix}", "a.zarr", "--append", 0, "--zarr-format", zarr_format)
    found = zarr.open("a.zarr" if suffix == ".npy" else "a.zarr/b", mode="r")
    assert_same(found[...], np.concatenate(steps))
    assert not (dr.open if suffix == ".npy" else dr.open_group)("a.zarr").attrs

"""Templates, regions of groups, jobs that share a store, and arrays that are added to a group."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._io.opening import open_folder
from draster._io.publishing import claims, lease
from draster._regions.box import Box
from tests.archives import days, files, opened
from tests.formats.files import draster
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

WHOLE = days(0, 8)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def template(**options):
    dr.store(WHOLE, "a.zarr", template=True, chunks={"time": 2}, sync=False, **options)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_template_has_coordinates_and_no_data_until_regions_fill_it(zarr_format):
    template(zarr_format=zarr_format)
    empty = opened("a.zarr")
    xr.testing.assert_identical(empty.coords.to_dataset(), WHOLE.coords.to_dataset())
    assert empty.t2m.isnull().all() and not [
        key for key in files("a.zarr") if key[:5] in ("t2m/c", "t2m/0")
    ]
    time = files("a.zarr/time")

    dr.store(days(0, 3).transpose("lon", "lat", "time"), "a.zarr", region="auto", verify=True)
    dr.store(WHOLE.isel(time=3), "a.zarr", region="auto")
    dr.store(days(4, 5), "a.zarr", region={"time": slice(4, 5)})
    days(5, 6).to_netcdf(
        "5.nc", encoding={"t2m": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    )
    draster("copy", "5.nc", "a.zarr", "--region", "auto")
    dr.store(days(6, 8).rain, "a.zarr", region={"time": "auto"})
    dr.store(days(6, 7).t2m, "a.zarr/t2m", region="auto")
    days(7, 8).to_netcdf("7.nc")
    draster("copy", "7.nc", "a.zarr/t2m", "--name", "t2m", "--region", "auto")
    xr.testing.assert_equal(opened("a.zarr"), WHOLE)
    assert files("a.zarr/time") == time
    assert not list(Path().rglob("*draster*"))


def test_a_region_that_does_not_suit_the_group_is_refused():
    template()
    before = files(".")
    for match, (x, region) in {
        "has no time = 2021-01-09": (days(7, 9), "auto"),
        "does not follow": (WHOLE.isel(time=[1, 3]), "auto"),
        "has no lat": (WHOLE.assign_coords(lat=WHOLE.lat + 0.05), "auto"),
        "where the target, at position 0": (days(2, 4), {"time": slice(0, 2)}),
        "has shape": (days(2, 4), {"time": slice(2, 5)}),
        "axis 'day'": (days(2, 4), {"day": slice(2, 4)}),
        "needs a coordinate": (WHOLE.drop_vars(WHOLE.coords), "auto"),
        "has no array 'snow'": (WHOLE.rename(rain="snow"), "auto"),
        "is a group": (WHOLE.t2m.values, "auto"),
    }.items():
        with pytest.raises(ValueError, match=match):
            dr.store(x, "a.zarr", region=region)
    with pytest.raises(FileExistsError):
        template()
    assert files(".") == before


def claim(parts):
    return claims.Claim(open_folder("a.zarr.draster-jobs"), parts, open_folder("other"))


def test_a_job_waits_only_for_those_that_share_a_chunk():
    template()
    with claim({"t2m": Box((2, 0, 0), (4, 4, 5))}).held():
        dr.store(days(0, 2), "a.zarr", region="auto")
        waiting = threading.Thread(target=dr.plan(days(3, 5).t2m, "a.zarr/t2m", region="auto").run)
        waiting.start()
        waiting.join(0.3)
        assert waiting.is_alive() and opened("a.zarr").t2m[2:].isnull().all()
        with pytest.raises(BlockingIOError, match="another job"):
            template(overwrite=True)
    waiting.join()
    assert_same(opened("a.zarr").t2m[3:5], WHOLE.t2m[3:5])


def test_a_claim_from_another_host_holds_while_it_beats(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(lease, "pid_space", lambda: None)
    template()
    with claim({"": None}).held(), pytest.raises(BlockingIOError):
        template(overwrite=True)
    claim({"": None})._announce()  # and then it dies
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    with pytest.raises(BlockingIOError, match="has stopped without ending") as raised:
        dr.store(WHOLE, "a.zarr", region="auto")
    Path(str(raised.value).rpartition("delete ")[2]).unlink()
    dr.store(WHOLE, "a.zarr", region="auto")
    xr.testing.assert_equal(opened("a.zarr"), WHOLE)
    assert not list(Path().rglob("*draster*"))


def test_a_claim_that_steps_back_and_returns_is_not_taken_for_dead(monkeypatch):
    monkeypatch.setattr(lease, "pid_space", lambda: None)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    watcher, rival = (
        claim({"": None}),
        claims.Claim(open_folder("a.zarr.draster-jobs"), {"": None}, open_folder("rival")),
    )
    for _ in range(3):
        rival._announce()
        assert watcher._rivals(())
        rival._withdraw()


def consolidated(store):
    path = Path(store, ".zmetadata")
    if path.exists():
        return json.loads(path.read_text())["metadata"]
    return json.loads(Path(store, "zarr.json").read_text())["consolidated_metadata"]["metadata"]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_new_path_in_a_group_adds_a_member(zarr_format):
    WHOLE.to_zarr("a.zarr", zarr_format=zarr_format)
    WHOLE.rename(t2m="dew").to_netcdf("dew.nc")
    dr.store(WHOLE.t2m * 2, "a.zarr/double")
    dr.store(WHOLE.t2m * 3, "a.zarr/double", overwrite=True)
    draster("copy", "dew.nc", "a.zarr/dew", "--name", "dew")
    dr.store(days(0, 2), "a.zarr/runs/first", append="time")
    dr.store(days(2, 3), "a.zarr/runs/first", append="time")
    dr.store(arange(3), "a.zarr/runs/extra/plain")
    dr.store(arange(3), "a.zarr/runs/extra/plain", append=0)
    xr.testing.assert_equal(
        opened("a.zarr", consolidated=True), WHOLE.assign(double=WHOLE.t2m * 3, dew=WHOLE.t2m)
    )
    xr.testing.assert_equal(opened("a.zarr", group="runs/first", consolidated=True), days(0, 3))
    group = zarr.open_consolidated("a.zarr", mode="r")
    assert group["runs/extra/plain"][...].tolist() == [0, 1, 2, 0, 1, 2]
    ours = consolidated("a.zarr")
    zarr.consolidate_metadata("a.zarr")
    assert ours.keys() == consolidated("a.zarr").keys()

    before = files(".")
    with pytest.raises(FileExistsError):
        dr.store(WHOLE.t2m, "a.zarr/double")
    for match, x in {
        "steps along 'time'": days(0, 3).t2m,
        "where the target": days(1, 9).t2m,
    }.items():
        with pytest.raises(ValueError, match=match):
            dr.store(x, "a.zarr/other")
    with pytest.raises(ValueError, match="cannot hold a member"):
        dr.store(np.ones(2), "a.zarr/other", zarr_format=5 - zarr_format)
    assert files(".") == before


def test_relabelled_longitudes_find_their_place():
    whole = days(0, 4)[["t2m"]].assign_coords(lon=np.arange(5) * np.float32(72.1))
    for step in range(4):
        whole.isel(time=[step]).to_netcdf(f"{step}.nc")
    recentre = "--sel", "lon=-180:180", "--no-sync"
    draster("copy", "*.nc", "a.zarr", "--concat", "time", "--template", *recentre)
    places = ("a.zarr", "auto"), ("a.zarr/t2m", "auto"), ("a.zarr/t2m", "2:3"), ("a.zarr", "3:4")
    for step, (target, region) in enumerate(places):
        draster("copy", f"{step}.nc", "--target", target, "--region", region, *recentre)
        draster("copy", f"{step}.nc", "--target", "b.zarr", "--append", "time", *recentre)
    for store in ("a.zarr", "b.zarr"):
        assert_same(opened(store).t2m.values, np.roll(whole.t2m.values, 2, axis=2))
    assert "lon = 0" in draster("copy", "2.nc", "a.zarr/t2m", "--region", "2:3", fails=True)


@pytest.mark.parametrize("member", ["", "/t2m"])
def test_a_plan_follows_labels_that_have_moved_since(tmp_path, member):
    target, units = f"{tmp_path}/a.zarr", {"units": "days since 2021-01-01"}

    def template(first):
        whole = days(first, first + 4)
        whole.time.encoding = units
        dr.store(whole, target, template=True, overwrite=True, sync=False)

    template(0)
    day = days(2, 3)
    plan = dr.plan(day.t2m if member else day, target + member, region="auto", sync=False)
    template(1)
    plan.run()
    xr.testing.assert_equal(opened(target).t2m.dropna("time"), day.t2m)

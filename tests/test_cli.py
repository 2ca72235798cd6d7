"""The command line, as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner

import draster as dr
from draster._cli import commands, demo
from tests.support import ROOT, arange, assert_same

DATA = arange(12, 20, 30)


@pytest.fixture
def draster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("in.zarr", data=DATA, chunks=(1, 20, 30), dimension_names=["time", "y", "x"])
    np.save("in.npy", DATA)
    return lambda *words: CliRunner().invoke(commands, words, catch_exceptions=False)


def test_the_main_job(draster):
    options = ["--pattern", "t y x -> y x t", "--chunks", "8,8,-1", "--memory", "512MiB"]
    result = draster("copy", "in.zarr", "out.zarr", *options)
    assert result.exit_code == 0
    assert "out.zarr" in result.stdout
    out = zarr.open_array("out.zarr")
    assert (out.chunks, out.metadata.dimension_names) == ((8, 8, 12), ("y", "x", "time"))
    assert_same(out[...], DATA.transpose(1, 2, 0))


def test_selection_sizes_and_a_json_report(draster):
    options = ["--select", "2:10,::-2", "--pattern", "(a b) y x -> b a (y x)", "--size", "b=4"]
    report = json.loads(draster("copy", "in.npy", "out.npy", *options, "--json").stdout)
    assert (report["tasks_run"], report["tasks_skipped"]) == (report["tasks"], 0)
    assert_same(np.load("out.npy"), DATA[2:10, ::-2].reshape(2, 4, -1).swapaxes(0, 1))


def test_a_dry_run_writes_nothing(draster, tmp_path):
    table = draster("copy", "in.zarr", "out.zarr", "--dry-run").stdout
    assert all(row in table for row in ("passes", "tasks", "memory", "read", "written", "scratch"))
    plan = json.loads(draster("copy", "in.zarr", "out.zarr", "--dry-run", "--json").stdout)
    assert (plan["passes"], plan["written_bytes"], plan["scratch_bytes"]) == (1, DATA.nbytes, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "in.zarr"]


def test_sizes_are_spelled_one_way(draster):
    assert "28.12 KiB" in draster("info", "in.zarr").stdout
    assert "28.12 KiB" in draster("copy", "in.zarr", "out.zarr", "--dry-run").stdout


def test_progress_and_quiet(draster):
    assert "B/s" in draster("copy", "in.zarr", "a.zarr", "--progress").stderr
    assert draster("copy", "in.zarr", "b.zarr", "--quiet").output == ""


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.zarr", "out.zarr"], "missing.zarr: No such file"),
        (["short.npy", "out.zarr"], "short.npy is truncated"),
        (["in.zarr", "out.zarr", "--pattern", "t y x -> y x"], "'t' is missing on the right"),
        (["in.zarr", "out.zarr", "--pattern", "t y -> y t"], "has 2 axes and the array has 3"),
        (["in.zarr", "out.zarr", "--chunks", "8,8"], "one entry for each axis"),
        (["in.zarr", "out.zarr", "--memory", "1KiB"], "the smallest that works is"),
        (["in.zarr", "out.zarr", "--select", "99"], "out of bounds"),
        (["in.zarr", "in.npy"], "exists already"),
        (["in.zarr", "in.zarr/", "--overwrite"], "is the source"),
        (["in.zarr", "in.zarr/inner.zarr"], "lies inside the source"),
        (["in.zarr", "in.zarr", "--dry-run"], "is the source"),
        (["in.zarr", "in.zarr/inner.zarr", "--dry-run"], "lies inside the source"),
        (["in.zarr", "out.zarr", "--scratch", "in.zarr/c", "--dry-run"], "lies inside"),
        (["in.zarr", "out.zarr", "--memory", "1", "GiB"], "put that option's value in quotes"),
        (["in.zarr", "out.zarr", "--chunks", "time=1,", "y=2"], "If 'y=2' belongs to an option"),
        (["in.npy", "out.zarr", "--dtype", "u16", "--shape", "-1"], "such as uint16"),
        (["in.zarr", "out.csv"], "end its name in"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_is_written(draster, tmp_path, words, cause):
    (tmp_path / "short.npy").write_bytes((tmp_path / "in.npy").read_bytes()[:-1])
    before = sorted(tmp_path.rglob("*"))
    result = draster("copy", *words)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert sorted(tmp_path.rglob("*")) == before


def test_a_missing_target_is_explained(draster):
    result = draster("copy", "in.zarr")
    assert result.exit_code == 2
    assert "give a source and a target" in result.stderr


def test_a_glob_without_a_target_is_not_told_to_overwrite_its_last_file(draster):
    for number in range(3):
        np.save(f"{number}.npy", DATA[number])
    result = draster("copy", "0.npy", "1.npy", "2.npy")
    assert result.exit_code == 1
    assert "2.npy exists already, and looks like one of the sources" in result.stderr
    draster("copy", "0.npy", "1.npy", "--target", "2.npy", "--overwrite")
    assert_same(np.load("2.npy"), DATA[:2])


@pytest.mark.parametrize("text", ["secret=hidden", "{'secret': 'hidden'}", '"hidden"'])
def test_storage_options_that_are_no_json_object_are_explained_and_not_shown(draster, text):
    result = draster("info", "in.zarr", "--storage-options", text)
    assert "must be a JSON object" in result.stderr
    assert "hidden" not in result.output


def test_a_local_cluster(draster, tmp_path):
    words = ["copy", tmp_path / "in.zarr", tmp_path / "out.zarr", "--workers", "2", "--quiet"]
    done = subprocess.run([sys.executable, "-m", "draster", *words], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert_same(zarr.open_array("out.zarr")[...], DATA)


def test_the_demo_checks_and_cleans_up(draster, tmp_path, monkeypatch):
    module = sys.modules[demo.callback.__module__]
    monkeypatch.setattr(module, "_SHAPE", (64, 64, 64))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = draster("demo")
    assert result.exit_code == 0
    assert all(
        words in result.stdout for words in ("Time:", "Peak memory:", "every value is right")
    )
    assert not list(tmp_path.glob("draster-demo-*"))


def test_the_help_lists_every_option_once(draster):
    lines = [line.split() for line in draster("copy", "--help").stdout.splitlines() if line]
    listed = [word.strip(",") for words in lines if words[0][0] == "-" for word in words[:2]]
    flags = [flag for one in commands.commands["copy"].params for flag in one.opts if "-" in flag]
    assert [listed.count(flag) for flag in flags] == [1] * len(flags)


def test_a_traceback_is_shown_only_when_asked_for(draster):
    assert "Traceback" not in draster("info", "absent.zarr").stderr
    result = draster("copy", "absent.zarr", "out.zarr", "--traceback")
    assert result.exit_code == 1
    assert result.stderr.startswith("Traceback") and "Error: " in result.stderr


@pytest.mark.parametrize("suffix", [".npy", ".nc", ".zarr"])
@pytest.mark.parametrize(
    ("names", "lengths"),
    [("a b c", (2, 2, 4)), ("jan feb dec", (3, 2, 3)), ("jan feb apr", (4, 2, 3))],
)
def test_a_last_source_is_kept_whatever_its_length_and_order(draster, suffix, names, lengths):
    paths, start = [name + suffix for name in names.split()], 0
    for path, length in zip(paths, lengths, strict=True):
        time = np.arange(start, start := start + length)
        values = np.outer(time, [1, 2, 0])
        group = xr.Dataset({"v": (("time", "x"), values)}, {"time": time})
        dr.store(values if suffix == ".npy" else group, path, sync=False)
    flags = ["--concat", "0" if suffix == ".npy" else "time", "--overwrite", "--no-sync"]
    assert "looks like one of the sources" in draster("copy", *paths, *flags).stderr
    assert_same(np.asarray(dr.open(paths[-1], None if suffix == ".npy" else "v")), values)
    for _ in range(2):  # an earlier result is known
        assert draster("copy", *paths[:2], f"whole{suffix}", *flags).exit_code == 0


@pytest.mark.parametrize("names", ["a b out", "apr aug out", "first more whole"])
def test_a_join_of_changed_sources_replaces_its_earlier_result(draster, names):
    *sources, target = paths = [f"{name}.npy" for name in names.split()]
    for turn in range(2):
        for number, path in enumerate(sources):
            np.save(path, DATA[2 * turn + number])
        assert draster("copy", *paths, "--concat", "0", "--overwrite", "--no-sync").exit_code == 0
        assert_same(np.load(target), np.concatenate(DATA[2 * turn : 2 * turn + 2]))
        os.utime(target, (1e9, 1e9))  # clocks tick too slowly for a test


def test_a_region_may_be_found_along_one_dimension_and_units_may_follow_a_space(draster):
    whole = xr.Dataset({"v": (("time", "x"), DATA[0] + 0.5)}, {"time": np.arange(20)})
    dr.store(whole, "out.zarr", template=True, sync=False)
    dr.store(whole.isel(time=[3], x=slice(5)), "part.zarr", sync=False)
    assert draster("copy", "part.zarr", "out.zarr", "--region", "time=auto,x=0:5").exit_code == 0
    assert_same(zarr.open_array("out.zarr/v")[3, :5], DATA[0, 3, :5] + 0.5)
    draster("copy", "in.zarr", "sized.ome.zarr", "--pixel-size", "y=2 µm, x=0.4 um", "--no-sync")
    assert [axis.scale for axis in dr.open("sized.ome.zarr").axes[1:]] == [2, 0.4]

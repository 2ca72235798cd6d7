"""Whatever slip a user makes, no file but the named target changes.

`DRASTER_SEEDS=2000 pytest tests/safety/test_slips.py` tries more slips than the default.
"""

import glob
import os
import random
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from click.testing import CliRunner

import draster as dr
from draster._cli import commands
from tests.support import arange, assert_same

SEEDS = int(os.environ.get("DRASTER_SEEDS", "75"))
SUFFIXES = [".npy", ".zarr", ".h5", ".nc", ".safetensors"]
DATA = arange(4, 6)

pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore:::xarray")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy(*words):
    return CliRunner().invoke(commands, ["copy", *map(str, words)], catch_exceptions=False)


def save(path, values=DATA):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dr.store(values, path, sync=False)
    return str(path)


def precious(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("precious")


def snapshot():
    found = {}
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            if path.is_symlink() or path.is_file():
                found[str(path)] = os.readlink(path) if path.is_symlink() else path.read_bytes()
    return found


# Each slip sets up its files, and returns the command's paths and the target that may change.


def forgotten_target(rng, suffix):
    names = rng.choice(
        [
            ["p0", "p1", "p2"],
            ["p1", "p10", "p2", "p9"],
            ["alpha", "beta", "gamma"],
            ["day1", "day2", "extra"],
            ["a/x", "b/x", "c/x"],
            ["z-1.5", "z0", "z0.5"],
        ]
    )
    return [save(name + suffix, DATA + n) for n, name in enumerate(names)], None


def forgotten_target_of_unlike_files(rng, suffix):
    names = rng.choice([["p0", "p1", "p2"], ["feb", "jan", "mar"]])
    paths = [save(name + suffix, arange(2 + 3 * n, 6)) for n, name in enumerate(names)]
    return paths, paths[-1] if names[0] == "feb" and suffix == ".zarr" else None


def source_as_target(rng, suffix):
    source = save(f"a{suffix}")
    os.symlink(source, f"link{suffix}")
    os.symlink(".", "here")
    return [source, rng.choice([source, f"./{source}", f"link{suffix}", f"here/{source}"])], None


def target_in_a_quoted_glob(rng, suffix):
    paths = [save(f"{name}{suffix}", {name: DATA} if suffix != ".npy" else DATA) for name in "ab"]
    return [f"*{suffix}", paths[1], *(["--name", "a"] if suffix != ".npy" else [])], None


def source_inside_the_target(rng, suffix):
    save("o.zarr")
    return [save(f"o.zarr/in/a{suffix}"), "o.zarr"], None


def target_inside_the_source(rng, suffix):
    return [save("a.zarr", {"x": DATA}), f"a.zarr/{rng.choice(['', 'x/'])}o{suffix}"], None


def source_links_into_the_target(rng, suffix):
    save("a.zarr"), save("o.zarr")
    inner = rng.choice(["c", "c/0/0"])
    os.rename(f"a.zarr/{inner}", "aside")
    os.symlink(os.path.abspath(f"o.zarr/{inner}"), "hop")
    os.symlink(os.path.abspath(rng.choice(["hop", f"o.zarr/{inner}"])), f"a.zarr/{inner}")
    return ["a.zarr", "o.zarr"], None


def target_links_into_the_source(rng, suffix):
    save("a.zarr"), save("o.zarr")
    os.rename("o.zarr/c", "aside")
    os.symlink("../a.zarr/c", "o.zarr/c")
    return ["a.zarr", "o.zarr", "--pattern", "a b -> a b", "--select", "::-1"], None


def source_reaches_the_target(rng, suffix):
    part = save("part.h5")
    with h5py.File("a.h5", "w") as file:
        file["own"] = DATA
        if rng.random() < 0.5:
            file["far"] = h5py.ExternalLink(part, "data")
        else:
            layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
            layout[...] = h5py.VirtualSource(part, "data", DATA.shape)
            file.create_virtual_dataset("far", layout)
    return ["a.h5", part, "--name", rng.choice(["own", "far"])], None


def foreign_file_in_the_target(rng, suffix):
    save("o.zarr", rng.choice([DATA, {"x": DATA}]))
    precious(f"o.zarr/{rng.choice(['README', 'notes/a.tex', 'c/0/a.txt', 'x/b.npy', '2024'])}")
    return [save(f"a{suffix}"), "o.zarr"], "o.zarr/c/0/0"


def folder_as_target(rng, suffix):
    precious(f"o{suffix}/thesis.tex")
    return [save("a.npy"), f"o{suffix}"], None


def work_folder_of_a_user(rng, suffix):
    work, inner = f"o{suffix}.draster-work", rng.choice(["a.tex", "new/a", "temp/a", "scratch/0/0"])
    precious(f"big/{inner}")
    rng.choice([os.symlink, os.rename])("big", work)
    return [save("a.npy"), f"o{suffix}"], None


def scratch_folder_of_a_user(rng, suffix):
    scratch = dr.plan(DATA, f"o{suffix}", scratch="big")._job.scratch.location
    precious(rng.choice([f"{scratch}/thesis.tex", f"{scratch}/0/a.tex", "big/0/0"]))
    return [save("a.npy"), f"o{suffix}", "--scratch", "big"], f"o{suffix}"


def shards_of_another_index(rng, suffix):
    dr.store({"a": DATA, "b": DATA}, "m.safetensors.index.json", shards=2)
    os.link("m.safetensors.index.json", "kept.safetensors.index.json")
    source = save("a.h5", {"a": -DATA, "b": -DATA})
    words = [source, "m.safetensors.index.json", "--shards", rng.choice("12")]
    return words, ("m.safetensors.index.json", "m-00001-of-00001")


SLIPS = [
    forgotten_target,
    forgotten_target_of_unlike_files,
    source_as_target,
    target_in_a_quoted_glob,
    source_inside_the_target,
    target_inside_the_source,
    source_links_into_the_target,
    target_links_into_the_source,
    source_reaches_the_target,
    foreign_file_in_the_target,
    folder_as_target,
    work_folder_of_a_user,
    scratch_folder_of_a_user,
    shards_of_another_index,
]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_slip_changes_no_file_but_the_named_target(seed):
    rng = random.Random(seed)
    words, target = SLIPS[seed % len(SLIPS)](rng, rng.choice(SUFFIXES))
    for chance, flags in [
        (0.8, ["--overwrite"]),
        (0.25, ["--region", rng.choice([":", "0:1", "0:4"])]),
        (0.2, ["--concat", "0"]),
        (0.2, ["--select", rng.choice(["0:0", "0:4", "0"])] * ("--select" not in words)),
        (0.2, ["--verify"]),
        (0.8, ["--no-sync"]),
    ]:
        words += flags * (rng.random() < chance)
    before = snapshot()
    result = copy(*words)
    after = snapshot()
    changed = {path for path in before | after if before.get(path) != after.get(path)}
    assert not {path for path in changed if not path.startswith(target or "/")}, words
    assert result.exit_code == 0 or (not changed and "Error: " in result.stderr), words


@pytest.mark.parametrize("names", [("a", "b", "out"), ("in1", "in2", "out"), ("1", "2", "all")])
@pytest.mark.parametrize("flags", [[], ["--concat", "0"]])
def test_a_rerun_may_overwrite_its_own_result(names, flags):
    *sources, target = [f"{name}.npy" for name in names]
    for path in sources:
        save(path)
    for _ in range(2):
        assert copy(*sources, target, "--overwrite", *flags).exit_code == 0
    assert np.load(target).size == 2 * DATA.size


def save_days(path, start, count):
    days = np.arange(start, start + count)
    xr.Dataset({"v": (("time", "x"), days[:, None] * DATA[0])}, {"time": days}).to_netcdf(path)


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        ("a b c out", (2, 2, 3)),
        ("tas_2020 tas_2021 tas_2022 tas_all", (1, 2, 3)),
        ("d_20200101 d_20200102 d_20200103 d_202001", (2, 2, 3)),
    ],
)
def test_a_rerun_with_more_sources_may_overwrite_its_own_result(names, counts):
    *sources, target = [f"{name}.nc" for name in names.split()]
    for number, path in enumerate(sources):
        save_days(path, 2 * number, 2)
    for count in counts:
        result = copy(*sources[:count], target, "--concat", "time", "--overwrite", "--no-sync")
        assert result.exit_code == 0, result.stderr
    assert xr.load_dataset(target).time.values.tolist() == list(range(6))


@pytest.mark.parametrize(
    "lengths", [{"apr": 30, "aug": 31, "feb": 28}, {"a": 2, "b": 2, "c": 2, "d": 4}]
)
def test_a_last_source_of_another_length_is_no_target(lengths):
    for number, (name, count) in enumerate(lengths.items()):
        save_days(f"{name}.nc", 40 * number, count)
    before = snapshot()
    assert "--target" in copy(*sorted(glob.glob("*.nc")), "--concat", "time", "--overwrite").stderr
    assert snapshot() == before


def test_a_target_that_looks_like_a_source_can_be_named():
    paths = [save(f"p{n}.npy", DATA + n) for n in range(3)]
    assert "--target p2.npy" in copy(*paths, "--overwrite").stderr
    assert copy(*paths[:2], "--target", paths[2], "--overwrite").exit_code == 0
    assert_same(np.load(paths[2]), np.stack([DATA, DATA + 1]))


def test_the_advice_to_overwrite_says_what_would_be_lost():
    assert "224 B in it would be lost" in copy(save("q0.npy"), save("q1.npy")).stderr


def test_litter_does_not_keep_a_store_from_being_overwritten():
    xr.Dataset({"v": (("y", "x"), DATA), "s": 1}).to_zarr("o.zarr", zarr_format=2)
    precious("o.zarr/v/.DS_Store")
    dr.store(DATA, "o.zarr", overwrite=True)
    assert_same(zarr.open_array("o.zarr")[...], DATA)


def delayed_load(path):
    return da.from_delayed(dask.delayed(np.load)(path), DATA.shape, DATA.dtype)


def in_tensorstore(path):
    array = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{os.path.abspath(path)}"})
    return tensorstore.concat([array.result()] * 2, 0)


READERS = {
    "from_zarr": (".zarr", lambda path: da.from_zarr(path).T + 1),
    "wrapped store": (
        ".zarr",
        lambda path: zarr.open_array(zarr.storage.WrapperStore(zarr.storage.LocalStore(path))),
    ),
    "tensorstore": (".zarr", in_tensorstore),
    "h5py": (".h5", lambda path: da.from_array(h5py.File(path)["data"], 2)),
    "xarray": (".nc", lambda path: xr.open_dataset(path, chunks={}) * 2),
    "xarray, unchunked": (".nc", lambda path: xr.open_dataset(path).isel(data_dim_0=[1, 0])),
    "xarray on draster": (
        ".nc",
        lambda path: xr.open_dataset(path, chunks={}, chunked_array_type="draster") * 2,
    ),
    "memmap": (".npy", lambda path: da.asarray(dr.asarray(np.load(path, "r")).to_dask())),
    "delayed": (".npy", delayed_load),
    "arithmetic": (".npy", lambda path: dr.open(path) + dr.open(path)[::-1]),
    "nothing of it": (".npy", lambda path: dr.open(path)[:0]),
    "cut from a join": (
        ".npy",
        lambda path: dr.concat([dr.open(save("b.npy")), dr.open(path)])[:2],
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_behind_a_lazy_array_is_no_target(reader):
    suffix, read = READERS[reader]
    x = read(path := save(f"a{suffix}"))
    before = snapshot()
    with pytest.raises(ValueError, match="is the source"):
        dr.store(x, path, overwrite=True)
    assert snapshot() == before


class Pipeline:
    def __init__(self, target):
        self.target, self.scale = target, 2

    def step(self, block):
        return block * self.scale


def with_settings(target):
    settings = {"target": target, "scale": 2}
    return lambda block: block * settings["scale"]


@pytest.mark.parametrize("make_step", [lambda path: Pipeline(path).step, with_settings])
def test_a_target_in_the_settings_of_a_task_may_be_replaced(make_step):
    x = da.from_array(DATA, 2).map_blocks(make_step(path := save("out.zarr")))
    with pytest.raises(ValueError, match="is the source"):  # the task might read it
        dr.store(x, path, region=())
    dr.store(x, path, overwrite=True)
    assert_same(zarr.open_array(path)[...], DATA * 2)


def test_one_variable_of_a_store_may_be_computed_into_another():
    xr.Dataset(dict.fromkeys("uv", (("y", "x"), DATA))).to_zarr("g.zarr")
    dr.store(xr.open_zarr("g.zarr").u.data * 2, "g.zarr/v", region=())
    assert_same(zarr.open_array("g.zarr/v")[...], DATA * 2)
    assert glob.glob("g.zarr/*work") == []

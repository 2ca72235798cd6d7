"""Levels that are stored together come from one read of the source, and resume."""

import collections
import itertools
import random
import shutil
import threading

import dask.array as da
import numpy as np
import psutil
import pytest
import tifffile
import zarr

import draster as dr
from draster._api.conversion.array_conversion import to_expr
from draster._expr.tree import sources
from draster._formats.zarr.source import ZarrSource
from draster._kernels.downsampling import compiled
from draster._regions.box import Grid
from draster.scheduling.running.journal import Markers
from tests.downsampling import by_tensorstore, sample
from tests.support import assert_same, smallest_budget

DATA = sample((35, 99, 139), "u2")
OPTIONS = {"chunks": (8, 32, 32), "memory": "3MiB", "sync": False}


def pyramid(x, factors=(2, 2, 2), method="mean", reduce=dr.downsample):
    levels = itertools.accumulate(factors, lambda x, f: reduce(x, f, method), initial=x)
    return {str(number): level for number, level in enumerate(levels)}


def check(target, data=DATA, *args):
    for name, values in pyramid(data, *args, reduce=by_tensorstore).items():
        assert_same(dr.open(target, name), values)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    zarr.create_array(folder / "cubes.zarr", data=DATA, chunks=(8, 64, 64))
    zarr.create_array(folder / "planes.zarr", data=DATA, chunks=(1, 99, 139))
    np.save(folder / "a.npy", DATA)
    for z, plane in enumerate(DATA):
        tifffile.imwrite(folder / f"z{z}.tif", plane, compression="zlib")
    return folder


@pytest.fixture
def reads(monkeypatch, folder):
    """How often each chunk of a Zarr source is read."""
    counts, read = collections.Counter(), ZarrSource.read

    def counting(source, box, out):
        if source.label.startswith(str(folder)):
            counts.update(Grid(source.shape, source.chunks).touching(box))
        read(source, box, out)

    monkeypatch.setattr(ZarrSource, "read", counting)
    return counts


@pytest.mark.parametrize("name", ["cubes.zarr", "planes.zarr"])
def test_each_chunk_is_read_once(folder, reads, tmp_path, name):
    dr.store(pyramid(dr.open(folder / name)), tmp_path / "p.zarr", **OPTIONS)
    assert set(reads.values()) == {1}
    assert_same(zarr.open_array(tmp_path / "p.zarr/2")[...], pyramid(DATA)["2"])
    check(tmp_path / "p.zarr")


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("a.npy", "p.zarr", {"chunks": (8, 16, 16), "shards": (16, 64, 64), "verify": True}),
        ("z*.tif", "p.zarr", {}),
        ("cubes.zarr", "p.h5", {"compressor": "gzip"}),
        ("cubes.zarr", "p.safetensors", {"chunks": None}),
    ],
)
def test_any_source_and_target(folder, tmp_path, name, target, options):
    plan = dr.plan(pyramid(dr.open(folder / name)), tmp_path / target, **OPTIONS | options)
    read = [source for sweep in plan._schedule.sweeps for source in sources(sweep.reading.expr)]
    assert len([source for source in read if source.locations]) == 1
    plan.run()
    check(tmp_path / target)


@pytest.mark.parametrize("seed", range(3))
def test_any_factors_chunks_and_order(folder, tmp_path, seed):
    rng = random.Random(seed)
    factors = [tuple(rng.choices([1, 2, 2, 3, 5], k=3)) for _ in range(rng.randint(1, 5))]
    method = rng.choice(["mean", "mode", "nearest"])
    x = dr.open(folder / rng.choice(["cubes.zarr", "planes.zarr"]))[3:40, ::-1].mT
    levels = list(pyramid(x, factors, method).items())
    rng.shuffle(levels)
    chunks = tuple([rng.randint(9, 40) for _ in range(3)])
    dr.store(dict(levels), tmp_path / "p.zarr", **OPTIONS | {"chunks": chunks})
    check(tmp_path / "p.zarr", DATA[3:40, ::-1].transpose(0, 2, 1), factors, method)


def test_levels_among_many_small_arrays(folder, reads, tmp_path):
    small = {f"s{n}": np.arange(n + 1) for n in range(40)}
    levels = pyramid(dr.open(folder / "cubes.zarr"))
    dr.store(small | levels, tmp_path / "p.zarr", memory="8MiB", sync=False)
    assert set(reads.values()) == {1}
    check(tmp_path / "p.zarr")


def test_each_dask_chunk_is_computed_once(tmp_path):
    calls = []

    def noted(block):
        calls.append(block.shape)
        return block

    x = da.from_array(DATA, (16, -1, -1)).map_blocks(noted, meta=DATA[:0, :0, :0])
    dr.store(pyramid(dr.asarray(x)), tmp_path / "p.zarr", **OPTIONS)
    assert len(calls) == x.npartitions
    check(tmp_path / "p.zarr")


def stop_after(count, monkeypatch, run):
    add, lock, added = Markers.add, threading.Lock(), []

    def add_or_stop(markers, *slab):
        with lock:
            if len(added) == count:
                raise InterruptedError
            add(markers, *slab)
            added.append(slab)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", add_or_stop)
        run()


@pytest.mark.parametrize("share", [0.2, 0.7, 0.99])
def test_a_stopped_job_resumes_under_another_budget(folder, tmp_path, monkeypatch, share):
    levels, target = pyramid(dr.open(folder / "planes.zarr")), tmp_path / "p.zarr"
    plan = dr.plan(levels, target, **OPTIONS)
    assert plan.scratch_bytes
    stop_after(done := int(share * plan.tasks), monkeypatch, plan.run)
    assert dr.store(levels, target, **OPTIONS | {"memory": "1GiB"}).tasks_skipped == done
    check(target)


@pytest.mark.parametrize("lost", ["new/p.zarr/0", "new/p.zarr/1", "power"])
def test_lost_files_are_made_again(folder, tmp_path, monkeypatch, lost):
    levels, target = pyramid(dr.open(folder / "planes.zarr")), tmp_path / "p.zarr"
    options = OPTIONS | {"sync": lost == "power"}
    monkeypatch.setattr("draster.scheduling.running.checkpoints.INTERVAL_SECONDS", 0.02)
    plan = dr.plan(levels, target, **options)
    stop_after(plan.tasks - 1, monkeypatch, plan.run)
    if lost == "power":
        monkeypatch.setattr(psutil, "boot_time", lambda: 2.0**40)
    shutil.rmtree(tmp_path / "p.zarr.draster-work" / lost.replace("power", "scratch"))
    dr.store(levels, target, **options)
    check(target)


def test_a_changed_source_is_noticed_by_a_level_alone(tmp_path):
    np.save(path := tmp_path / "a.npy", DATA)
    level = to_expr(pyramid(dr.open(path))["2"]).source
    before = level.fingerprint()
    np.save(path, DATA[::-1])
    assert to_expr(pyramid(dr.open(path))["2"]).source.fingerprint() != before


def test_verify_finds_a_wrong_level(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "reduce", lambda dst, *_: dst.fill(7) or True)
    with pytest.raises(OSError, match=r"verification failed: .* of 1 differs"):
        dr.store(pyramid(dr.open(folder / "a.npy")), tmp_path / "p.zarr", verify=True, **OPTIONS)


def test_a_terabyte_is_read_once_within_the_budget(tmp_path):
    shape = (4001, 12001, 12001)
    zarr.create_array(tmp_path / "a.zarr", shape=shape, chunks=(128,) * 3, dtype="u2")
    x = dr.open(tmp_path / "a.zarr")
    plan = dr.plan(pyramid(x, [2] * 7), tmp_path / "p.zarr", memory="256MiB")
    assert plan.read_bytes < 1.2 * x.nbytes
    assert plan.scratch_bytes < 0.15 * x.nbytes


@pytest.mark.parametrize("levels", [2, 3, 4])
def test_the_budget_that_an_error_names_holds_the_lower_levels(tmp_path, levels):
    for number in range(4):
        tifffile.imwrite(tmp_path / f"c{number}.tif", np.full((64, 64), number, "u2"))
    x, target = dr.open(f"{tmp_path}/c{{c}}.tif"), tmp_path / "out.ome.zarr"
    options = {"chunks": (1, 16, 16), "levels": levels, "scheduler": "synchronous"}
    dr.store(x, target, memory=smallest_budget(x, target, **options), **options)
    assert zarr.open_group(target)[str(levels - 1)][:, 0, 0].tolist() == [0, 1, 2, 3]


def test_a_slab_takes_the_room_of_the_block_buffer_to_spare_a_spill(tmp_path, monkeypatch):
    monkeypatch.setattr("draster.scheduling.planning.budget.Budget.share", lambda *_: (2, 96 << 20))
    x = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "u2", (512, 1024, 1024))
    options = {"chunks": (64, 128, 128), "compressor": "blosc:lz4", "memory": "256MiB"}
    plan = dr.plan(pyramid(dr.open(x.filename)), tmp_path / "p.zarr", **options)
    assert plan.scratch_bytes < x.nbytes / 32

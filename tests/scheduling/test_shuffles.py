"""Shuffles and large gathers that go through buckets."""

import math
import shutil
import threading

import dask.array as da
import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr import estimate, index_tables
from draster._storage import buckets
from draster._storage.raw import RawSource
from draster.scheduling.planning import gathers
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same
from tests.test_faults import KILL_POINTS, run_until

DATA = arange(6000, 6, 4, dtype="int64")  # too large to count as a small array
ORDER = dr.shuffle(np.arange(len(DATA)), seed=5)
SMALL = {"memory": "64MiB", "sync": False}
RANDOM = np.random.default_rng(0)
PICKS = RANDOM.integers(-6000, 6000, 9000)


@pytest.fixture
def forced(monkeypatch):
    """Make reading rows directly so dear that even these small arrays take buckets."""
    monkeypatch.setattr(estimate, "_ROW_COST", 2**20)
    monkeypatch.setattr(gathers.GatherRouter, "_enough_rows", lambda _, g, __: g.picks.rows // 7)


@pytest.fixture
def x(tmp_path, forced):
    np.save(tmp_path / "in.npy", DATA)
    return dr.open(tmp_path / "in.npy")


def with_levels(monkeypatch, levels):
    option = gathers.GatherRouter._option
    monkeypatch.setattr(gathers.GatherRouter, "_option", lambda *a: option(*a[:-1], levels))
    monkeypatch.setattr(gathers.GatherRouter, "_enough_rows", lambda *_: 250)


def bucket_passes(plan):
    return sum([isinstance(p.intermediate, buckets.Buckets) for p in plan._schedule.passes])


def mixed(x, axis=0):
    return dr.shuffle(x, seed=5, axis=axis)


CHAINS = {
    "plain": mixed,
    "sliced before": lambda x: mixed(x[100:5000:2, 1:]),
    "sliced after": lambda x: mixed(x)[77:5000],
    "strided after": lambda x: mixed(x)[5900:10:-3, ::2, 1],
    "transposed after": lambda x: dr.permute_dims(mixed(x), (2, 0, 1)),
    "last axis": lambda x: mixed(dr.permute_dims(x, (1, 2, 0)), -1),
    "single items": lambda x: mixed(dr.reshape(x, (-1,))),
    "batches": lambda x: dr.reshape(mixed(x)[:5984], (-1, 32, 24)),
    "joined and cast": lambda x: dr.astype(mixed(dr.concat([x, x[:50]])), np.float64),
    "padded": lambda x: dr.pad(mixed(x), 1),
    "twice": lambda x: mixed(dr.flip(mixed(x), axis=0)),
    "rolled": lambda x: dr.roll(mixed(x), 3000, axis=0),
    "repeated and missing rows": lambda x: x[PICKS],
    "one row over and over": lambda x: x[np.r_[np.full(7000, 17), ORDER]],
    "part of the source": lambda x: x[ORDER[ORDER > 4000].astype(np.uint16)][::2],
    "indices of two axes": lambda x: dr.take(x, PICKS.reshape(90, 100), axis=0),
    "two index arrays": lambda x: x[PICKS, PICKS % 6],
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_buckets_give_what_the_eager_call_does(x, tmp_path, chain):
    plan = dr.plan(chain(x), tmp_path / "out.npy", verify=True, **SMALL)
    assert bucket_passes(plan)
    plan.run()
    assert_same(np.load(tmp_path / "out.npy"), chain(DATA))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "out.npy"]


@pytest.mark.parametrize("memory", ["200KiB", "2MiB", None])
def test_the_order_is_the_same_from_any_budget(tmp_path, memory):
    np.save(tmp_path / "in.npy", DATA)
    dr.store(mixed(dr.open(tmp_path / "in.npy")), tmp_path / "out.npy", memory=memory, sync=False)
    assert_same(np.load(tmp_path / "out.npy"), DATA[ORDER])


@pytest.mark.parametrize(("levels", "columns"), [(1, (4, 3)), (2, (4, 3)), (3, (6, 4))])
def test_levels_and_cut_rows(tmp_path, monkeypatch, forced, levels, columns):
    with_levels(monkeypatch, levels)
    monkeypatch.setattr(gathers.GatherRouter, "_columns", lambda *_: [columns])
    zarr.create_array(tmp_path / "in.zarr", data=DATA[:2000], chunks=(250, *columns))
    y = mixed(dr.open(tmp_path / "in.zarr"))[:1900]
    options = {"chunks": (50, 6, 4), "verify": levels == 2, "memory": "64MiB", "sync": False}
    plan = dr.plan(y, tmp_path / "out.zarr", **options)
    assert bucket_passes(plan) == levels
    plan.run()
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], mixed(DATA[:2000])[:1900])


def test_a_dask_array_is_shuffled_through_scratch_or_in_its_graph(tmp_path, forced):
    lazy = da.from_array(DATA, chunks=(500, 6, 4))
    plan = dr.plan(mixed(dr.asarray(lazy)), tmp_path / "out.npy", **SMALL)
    assert bucket_passes(plan)
    plan.run()
    assert_same(np.load(tmp_path / "out.npy"), DATA[ORDER])
    assert_same(mixed(lazy).compute(), DATA[ORDER])


def test_indices_that_are_not_copied_take_buckets(x, tmp_path, monkeypatch):
    monkeypatch.setattr(index_tables, "TABLE_BYTES", 0)
    monkeypatch.setattr(index_tables, "COPIED_BYTES", 0)
    outer = np.ix_(PICKS[:3000], [5, 0, 0], [1, 3])
    for number, key in enumerate([ORDER, PICKS, ORDER % 3 > 0, outer]):
        plan = dr.plan(x[key][7:], tmp_path / f"{number}.npy", **SMALL)
        assert bucket_passes(plan)
        plan.run()
        assert_same(np.load(tmp_path / f"{number}.npy"), DATA[key][7:])


def test_compute_reads_the_source_of_a_shuffle_once(x, monkeypatch):
    read, items = RawSource.read, []
    monkeypatch.setattr(RawSource, "read", lambda *a: (items.append(a[1].size), read(*a)))
    assert_same(mixed(dr.reshape(x, (-1,))).compute(memory="16MiB"), mixed(DATA.ravel()))
    assert sum(items) == DATA.size


def splits(x):
    small = {f"small{n}": DATA[n] for n in range(33)}
    return {
        "train": mixed(x)[:5000],
        **small,
        "valid": mixed(x)[5000:5900],
        "test": mixed(x)[5900:].T,
    }


def check_splits(target):
    for name, values in splits(DATA).items():
        assert_same(zarr.open_array(target / name)[...], values)


def test_splits_share_one_read_and_one_first_pass(x, tmp_path):
    y = mixed(x)
    targets = [tmp_path / "train.npy", tmp_path / "valid.npy"]
    plan = dr.plan([y[:5500], y[5500:]], targets, verify=True, **SMALL)
    assert (bucket_passes(plan), plan.passes) == (1, 2)
    assert plan.read_bytes < 2.3 * DATA.nbytes
    plan.run()
    assert_same(np.concatenate([np.load(target) for target in targets]), DATA[ORDER])


def stop(monkeypatch, plan, number):
    """Run until two slabs of a pass are done, or the only one of it is about to be."""
    add, lock, added = Markers.add, threading.Lock(), []

    def add_or_stop(markers, *slab):
        with lock:
            if slab[0] == number and added.count(number) == min(2, slabs - 1):
                raise InterruptedError
            add(markers, *slab)
            added.append(slab[0])

    slabs = plan._schedule.passes[number].slab_count
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", add_or_stop)
        plan.run()
    return len(added)


@pytest.mark.parametrize("number", [0, 1, 2])
def test_each_pass_resumes_with_another_budget(x, tmp_path, monkeypatch, number):
    with monkeypatch.context() as patch:
        with_levels(patch, 2)
        done = stop(patch, dr.plan(mixed(x), tmp_path / "out.npy", **SMALL), number)
    assert dr.store(mixed(x), tmp_path / "out.npy", sync=False).tasks_skipped == done
    assert_same(np.load(tmp_path / "out.npy"), DATA[ORDER])


@pytest.mark.parametrize("lost", [None, "scratch", "train"])
def test_splits_resume_among_small_arrays(x, tmp_path, monkeypatch, lost):
    options = {"chunks": {0: 100}, **SMALL}
    plan = dr.plan(splits(x), target := tmp_path / "out.zarr", **options)
    assert bucket_passes(plan) == 1
    stop(monkeypatch, plan, [p.name for p in plan._schedule.passes].index("valid"))
    if lost:
        shutil.rmtree(next((tmp_path / "out.zarr.draster-work").rglob(lost)))
    assert dr.store(splits(x), target, **options).tasks_skipped
    check_splits(target)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_the_order_is_the_same_after_kills(x, tmp_path, monkeypatch):
    def plan(folder):
        y = mixed(x)
        return dr.plan([y[:5500], y[5500:]], [folder / "a.npy", folder / "b.npy"], **SMALL)

    with_levels(monkeypatch, 2)
    plan(tmp_path / "loads").run()
    steps = run_until(plan(tmp_path / "whole"), math.inf)
    for number, point in enumerate(RANDOM.integers(1, steps, max(3, KILL_POINTS // 7))):
        run_until(job := plan(folder := tmp_path / str(number)), point)
        if list(folder.glob("*.draster-work")) or not (folder / "a.npy").exists():
            job.run()
        assert_same(np.r_[np.load(folder / "a.npy"), np.load(folder / "b.npy")], DATA[ORDER])


def test_another_seed_does_not_resume(x, tmp_path, monkeypatch):
    stop(monkeypatch, dr.plan(mixed(x), tmp_path / "out.npy", **SMALL), 1)
    with pytest.raises(FileExistsError, match="the job has changed"):
        dr.store(dr.shuffle(x, seed=6), tmp_path / "out.npy", **SMALL)


@pytest.mark.parametrize(
    ("name", "at", "verify", "message"),
    [
        ("0", 50, True, "verification failed"),
        ("0", 3, False, "corrupt"),
        ("0.0", 7, False, "corrupt"),
    ],
)
def test_damaged_buckets_publish_nothing(x, tmp_path, monkeypatch, name, at, verify, message):
    plan = dr.plan(mixed(x), tmp_path / "out.npy", **SMALL)
    stop(monkeypatch, plan, 1)
    work = tmp_path / "out.npy.draster-work"
    for marker in work.glob("done/1.*"):
        marker.unlink()
    content = bytearray((path := work / "scratch" / "0" / name).read_bytes())
    content[at] ^= 0x40
    path.write_bytes(content)
    with pytest.raises((OSError, ValueError), match=message):
        dr.store(mixed(x), tmp_path / "out.npy", verify=verify, sync=False)
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.parametrize(
    ("nbytes", "row_bytes", "passes"), [(2**29, 2048, 2), (5 * 2**30, 16, 2), (2**40, 2048, 3)]
)
def test_plans_for_64_mib(tmp_path, nbytes, row_bytes, passes):
    with open(tmp_path / "in.bin", "wb") as file:
        file.truncate(nbytes)
    x = dr.open(tmp_path / "in.bin", dtype="u2", shape=(-1, row_bytes // 2))
    plan = dr.plan(mixed(x), tmp_path / "out.npy", memory="64MiB")
    assert plan.passes == passes
    assert plan.read_bytes <= (passes + 0.3) * nbytes


def test_rising_or_few_rows_are_read_directly(tmp_path):
    with open(tmp_path / "in.bin", "wb") as file:
        file.truncate(2**29)
    x = dr.open(tmp_path / "in.bin", dtype="u2", shape=(-1, 256))
    plan = dr.plan(x[RANDOM.random(len(x)) < 0.5], tmp_path / "out.npy", memory="64MiB")
    assert plan.passes == 1
    assert plan.read_bytes < 1.2 * x.nbytes
    assert dr.plan(mixed(x)[:100], tmp_path / "out.npy", memory="64MiB").read_bytes < 2**20

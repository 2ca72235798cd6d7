"""Several results from one array read what they share once."""

import collections
import random

import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr import blocks
from draster._formats.zarr.source import ZarrSource
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same

DATA = arange(512, 4096)


@pytest.fixture
def source(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(8, 4096))
    return tmp_path / "a.zarr"


@pytest.fixture
def reads(monkeypatch):
    """How often each chunk of the source is read."""
    counts, read = collections.Counter(), ZarrSource.read

    def counting(source, box, out):
        if source.label.endswith("a.zarr"):
            counts.update(range(box.start[0] // 8, -(-box.stop[0] // 8)))
        read(source, box, out)

    monkeypatch.setattr(ZarrSource, "read", counting)
    return counts


def columns(x):
    return {f"c{n}": x()[:, 1024 * n : 1024 * (n + 1)] for n in range(4)}


def check(target, expected):
    for name, values in expected.items():
        assert_same(zarr.open_array(target / name)[...], values)


@pytest.mark.parametrize("memory", [None, "8MiB"])
@pytest.mark.parametrize("how", ["plain", "transposed", "cast", "opened for each"])
def test_four_column_ranges_read_the_source_once(source, reads, tmp_path, memory, how):
    x = dr.open(source)
    change = {"transposed": lambda a: a.T, "cast": lambda a: a.astype("f8")}.get(how, lambda a: a)
    views = columns(lambda: dr.open(source) if how == "opened for each" else x)
    arrays = {name: change(view) for name, view in views.items()}
    plan = dr.plan(arrays, tmp_path / "o.zarr", chunks=(32, 32), memory=memory, sync=False)
    assert plan.run().tasks_run == plan.tasks
    assert reads == dict.fromkeys(range(64), 1) and plan.read_bytes == DATA.nbytes
    check(tmp_path / "o.zarr", {name: change(a) for name, a in columns(lambda: DATA).items()})


def test_corner_turns_share_their_first_pass(source, reads, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "DECODE_COST", 1000)
    x = dr.open(source)
    plan = dr.plan(columns(lambda: x), tmp_path / "o.zarr", chunks=(-1, 8), memory="3MiB")
    plan.run()
    assert (plan.passes, plan.scratch_bytes) == (2, DATA.nbytes)
    assert reads == dict.fromkeys(range(64), 1)
    check(tmp_path / "o.zarr", columns(lambda: DATA))


def test_a_shared_sweep_resumes_between_its_markers(source, tmp_path, monkeypatch):
    x, add, added = dr.open(source), Markers.add, []

    def add_or_stop(*args):
        if len(added) == 6:
            raise InterruptedError
        added.append(add(*args))

    options = {"chunks": (32, 256), "scheduler": "synchronous", "sync": False}
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", add_or_stop)
        dr.store(columns(lambda: x), tmp_path / "o.zarr", memory="8MiB", **options)
    report = dr.store(columns(lambda: x), tmp_path / "o.zarr", memory="4MiB", **options)
    assert report.tasks_skipped == 6
    check(tmp_path / "o.zarr", columns(lambda: DATA))


@pytest.mark.parametrize("seed", range(15))
def test_random_views_of_one_array(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "DECODE_COST", 1000)
    rng, data = random.Random(seed), arange(40, 24, 32)
    zarr.create_array(tmp_path / "a.zarr", data=data, chunks=(rng.choice([1, 3]), 24, 32))
    x, rows = (
        dr.open(tmp_path / "a.zarr"),
        rng.choice([slice(None), slice(38, 2, -1), slice(1, 39, 2)]),
    )
    arrays, expected = {}, {}
    for name in "abcd"[: rng.randint(2, 4)]:
        key = (
            rows,
            *(rng.choice([slice(None), slice(3, 20), slice(None, None, -2), 5]) for _ in "yx"),
        )
        order = rng.sample(range(data[key].ndim), data[key].ndim)
        arrays[name], expected[name] = x[key].transpose(order), np.transpose(data[key], order)
    options = {"chunks": rng.choice([4, 5, 8]), "memory": rng.choice(["200KiB", "400KiB", "9MiB"])}
    dr.store(arrays, tmp_path / "o.zarr", verify=seed % 3 == 0, sync=False, **options)
    check(tmp_path / "o.zarr", expected)

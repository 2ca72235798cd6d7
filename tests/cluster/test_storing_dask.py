"""Storing dask arrays on threads."""

import collections
import threading
import weakref

import dask.array as da
import numpy as np
import pytest
import zarr

import draster as dr
from tests.chains import random_chain
from tests.support import arange, assert_same


def stored(path):
    return zarr.open_array(path, mode="r")[...]


class Upstream:
    """A dask array that counts how often its blocks are made, and how many are alive at once."""

    def __init__(self, values, chunks):
        self.calls, self.alive, self.most, self.fail_at = collections.Counter(), 0, 0, None
        self.lock = threading.RLock()

        def make(block, block_id):
            if block_id == self.fail_at:
                raise RuntimeError("upstream failed")
            block = block.copy()
            with self.lock:
                self.calls[block_id] += 1
                self.alive += 1
                self.most = max(self.most, self.alive)
            weakref.finalize(block, self.freed)
            return block

        self.array = da.from_array(values, chunks).map_blocks(make, meta=values, name="upstream")

    def freed(self):
        with self.lock:
            self.alive -= 1


@pytest.mark.parametrize(
    ("chunks", "layout"),
    [
        ((5, 5), {"chunks": (20, 20)}),
        ((5, 5), {"chunks": (10, 10), "shards": (20, 20)}),
        ((1, 60), {"chunks": (30, 60)}),
        (((7, 0, 1, 52), (0, 33, 27, 0)), {"chunks": (9, 8), "verify": True}),
    ],
)
def test_any_chunks(tmp_path, chunks, layout):
    values = arange(60, 60)
    dr.store(da.from_array(values, chunks), tmp_path / "a.zarr", memory="150KiB", **layout)
    assert zarr.open_array(tmp_path / "a.zarr").chunks == layout["chunks"]
    assert_same(stored(tmp_path / "a.zarr"), values)


def test_a_region_with_seams(tmp_path):
    expected = -arange(80, 60)
    zarr.create_array(tmp_path / "a.zarr", data=expected, chunks=(10, 60))
    expected[7:67] = arange(60, 60)
    dr.store(da.from_array(arange(60, 60), (10, 60)), tmp_path / "a.zarr", region=slice(7, 67))
    assert_same(stored(tmp_path / "a.zarr"), expected)


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_chains(tmp_path, seed):
    source, chain, expected = random_chain(seed, extent=24)
    x = chain(dr.asarray(da.from_array(source, [-(-n // 3) for n in source.shape])))
    dr.store(x, tmp_path / "a.npy", memory="96KiB", sync=False, verify=seed % 2)
    assert_same(np.load(tmp_path / "a.npy"), expected)


@pytest.mark.parametrize("chunks", [(128, 8, 8), (3, 64, 64)])
def test_blocks_are_made_once_and_not_all_held(tmp_path, chunks):
    values = arange(128, 64, 64)
    upstream = Upstream(values, (1, 64, 64))
    dr.store(upstream.array, tmp_path / "a.zarr", chunks=chunks, memory="700KiB", sync=False)
    assert_same(stored(tmp_path / "a.zarr"), values)
    assert list(upstream.calls.values()) == [1] * 128
    assert upstream.most <= 40 and not upstream.alive


def test_a_thin_slice_does_not_hold_the_blocks_of_a_whole_slab(tmp_path):
    values = arange(128, 2**15)
    upstream = Upstream(values, (1, -1))
    dr.store(dr.asarray(upstream.array)[:, :5], tmp_path / "a.npy", scheduler="synchronous")
    assert_same(np.load(tmp_path / "a.npy"), values[:, :5])
    assert upstream.most <= 40


def test_a_rerun_computes_only_what_is_missing(tmp_path):
    values = arange(128, 64, 64)
    upstream = Upstream(values, (1, 64, 64))
    options = {"chunks": (4, 64, 64), "memory": "700KiB", "scheduler": "synchronous"}
    upstream.fail_at = (64, 0, 0)
    with pytest.raises(RuntimeError, match="upstream failed"):
        dr.store(upstream.array, tmp_path / "a.zarr", **options)
    assert not (tmp_path / "a.zarr").exists()
    upstream.fail_at = None
    upstream.calls.clear()
    assert dr.store(upstream.array, tmp_path / "a.zarr", **options).tasks_skipped
    assert len(upstream.calls) < 128
    assert_same(stored(tmp_path / "a.zarr"), values)


def test_a_group_shares_its_upstream(tmp_path):
    values = arange(20, 30)
    upstream = Upstream(values, (5, 30))
    x = upstream.array
    dr.store({"a": x + 1, "b": x.T, "c": x.sum(), "d": x[:0], "e": values}, tmp_path / "g.zarr")
    for name, expected in zip(
        "abcde", (values + 1, values.T, values.sum(), values[:0], values), strict=True
    ):
        assert_same(stored(tmp_path / "g.zarr" / name), expected)
    assert list(upstream.calls.values()) == [1] * 4


def test_a_round_trip_is_stored_from_its_source(tmp_path):
    np.save(tmp_path / "a.npy", arange(9, 8))
    x = dr.open(tmp_path / "a.npy").T.to_dask(2)
    with pytest.raises(ValueError, match="source"):
        dr.store(x, tmp_path / "a.npy", overwrite=True)
    dr.store(x, tmp_path / "b.zarr")
    assert zarr.open_array(tmp_path / "b.zarr").shape == (8, 9)
    assert_same(stored(tmp_path / "b.zarr"), arange(9, 8).T)


def test_one_value_broadcast_over_many_slabs(tmp_path):
    x = dr.broadcast_to(dr.asarray(np.float32(1)), (4000, 4096))
    plan = dr.plan(x, tmp_path / "a.zarr", chunks=(1, -1), compressor="none", memory="128KiB")
    assert plan.passes == 1 and plan.tasks > 100

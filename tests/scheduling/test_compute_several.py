"""`draster.compute`: several arrays from one job."""

import os

import dask.array as da
import numpy as np
import pytest
from safetensors.numpy import save_file

import draster as dr
from draster._storage.raw import RawSource
from draster._storage.source import StaleSourceError
from draster.scheduling.planning.budget import TaskMemory, memories_in_place
from draster.scheduling.running import compute
from tests.chains import random_chain
from tests.support import arange, assert_same


def test_chains_on_files_take_one_run(tmp_path, monkeypatch):
    lazy, expected, runs, run = {}, {}, [], compute.run_sweeps
    for seed in range(30):
        array, chain, expected[seed] = random_chain(seed, extent=20, max_size=5000)
        np.save(tmp_path / f"{seed}.npy", array)
        lazy[seed] = chain(dr.open(tmp_path / f"{seed}.npy"))
    monkeypatch.setattr(compute, "run_sweeps", lambda *given: runs.append(run(*given)))
    results = dr.compute(lazy)
    assert list(results) == list(lazy) and len(runs) == 1
    for seed, result in results.items():
        assert_same(result, expected[seed])


@pytest.mark.parametrize("options", [{}, {"memory": "128MiB"}, {"scheduler": "synchronous"}])
def test_a_list_of_any_arrays_gives_new_ones(options):
    x, large = arange(30, 40), arange(1500, 1400)
    turned = dr.asarray(large).T
    given = [turned, x, x[:0], np.float32(3), da.from_array(x, chunks=7), turned, turned[::2]]
    results = dr.compute(tuple(given), **options)
    assert type(results) is list and not np.shares_memory(results[1], x)
    for result, array in zip(results, given, strict=True):
        assert_same(result, np.asarray(array))
    assert dr.compute([], **options) == [] and dr.compute({}, **options) == {}


def test_dask_makes_a_shared_chunk_once():
    made = []
    x = da.ones((4, 6), chunks=2).map_blocks(lambda b: made.append(0) or b, meta=np.empty((0, 0)))
    made.clear()
    turned, flipped = dr.compute([dr.asarray(x).T, dr.asarray(x)[::-1]])
    assert (turned.shape, flipped.shape, len(made)) == ((6, 4), (4, 6), 6)


def test_memory_includes_every_result():
    x = dr.asarray(arange(1024, 1024, dtype="f4")).T
    dr.compute([x], memory="10MiB")
    with pytest.raises(dr.MemoryBudgetError, match="to hold the result"):
        dr.compute([x] * 3, memory="10MiB")


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="a list or a mapping of arrays, not ndarray"):
        dr.compute(arange(3, 4))
    with pytest.raises(ValueError, match="device must be"):
        dr.compute([], device="tpu")


def test_a_file_of_many_arrays_is_looked_at_once_and_a_change_to_any_is_found(
    tmp_path, monkeypatch
):
    arrays, path = {name: arange(6, 4) for name in "abcde"}, tmp_path / "x.safetensors"
    save_file(arrays, path)
    group, looks, check = dr.open_group(path), [], RawSource.check_current
    monkeypatch.setattr(RawSource, "check_current", lambda s: looks.append(s) or check(s))
    dr.compute(group)
    assert len(looks) == 1
    os.utime(path, (0, 0))
    assert_same(dr.compute(group)["c"], arrays["c"])
    save_file(arrays | {"c": arange(4, 6)}, path)
    with pytest.raises(StaleSourceError):
        dr.compute(group)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_arrays_that_need_the_same_memory_share_its_count(tmp_path, device):
    arrays = {"a": arange(300, 400, dtype="f8"), "b": arange(300, 400, dtype="f8") + 1}
    arrays |= {"narrow": arange(300, 400, dtype="i2"), "tall": arange(3000, 400, dtype="f8")}
    save_file(arrays, tmp_path / "x.safetensors")
    dr.store(arrays["a"], tmp_path / "x.zarr", sync=False)
    read = [*dr.open_group(tmp_path / "x.safetensors").values(), dr.open(tmp_path / "x.zarr")]
    steps = [
        lambda x: x,
        lambda x: x[:300].T,
        lambda x: x[:300].astype("f4"),
        lambda x: x[[5, 1, 2]],
    ]
    exprs = [step(x)._expr for x in read for step in steps]
    shared = memories_in_place(exprs, device)
    assert len(set(shared)) == len(exprs) - len(steps)
    for expr, memory in zip(exprs, shared, strict=True):
        own = TaskMemory(expr, None, device=device)
        assert (memory.need(), memory.limits(2**22, 1)) == (own.need(), own.limits(2**22, 1))

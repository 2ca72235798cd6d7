"""`draster.compute`: several arrays from one job."""

import dask.array as da
import numpy as np
import pytest

import draster as dr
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

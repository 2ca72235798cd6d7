"""Gathers, masks and triangles in memory go to kernels of their own, and give NumPy's values."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import draster as dr
from draster._expr import index_tables
from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator
from draster._expr.materialize import materialize_with
from draster._expr.nodes import Take
from draster._kernels import cpu, reference, reference_kernels, taking
from draster._kernels.cpu import dispatch, parallel
from draster.scheduling.running import compute
from tests.kernels.test_casts import scrambled
from tests.support import arange, assert_same

DTYPES = list(map(np.dtype, ["u1", "i2", "f4", "i8", "c16", "S3", "S70"]))


@pytest.fixture(autouse=True)
def small_work_counts_as_large(monkeypatch):
    monkeypatch.setattr(parallel, "THREAD_BYTES", 2**10)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 3)
    monkeypatch.setattr(taking, "_KERNEL_BYTES", 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_taking_in_any_layout(dtype):
    rng = np.random.default_rng(0)
    for shape in [(2000,), (50, 60), (500, 3), (7, 11, 19), (1, 1100)] * 2:
        view = scrambled(rng, shape, dtype)[0]
        for x, axis in itertools.product([view, view.copy()], range(len(shape))):
            indices = rng.integers(-shape[axis], shape[axis], (9, 11))
            expected = x.take(indices, axis)
            assert_same(dr.take(x, indices, axis=axis), expected)
            assert_same(dr.take(dr.asarray(x), indices, axis=axis).compute(), expected)
            others = [70 if a == axis else rng.choice([1, n]) for a, n in enumerate(shape)]
            indices = rng.integers(-shape[axis], shape[axis], others[::-1]).T
            expected = np.take_along_axis(x, indices, axis)
            assert_same(dr.take_along_axis(x, indices, axis=axis), expected)
            assert_same(dr.take_along_axis(dr.asarray(x), indices, axis=axis).compute(), expected)


@pytest.mark.parametrize("bad", [40, -41, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("function", [dr.take, dr.take_along_axis])
def test_an_index_out_of_bounds_raises(function, bad):
    indices = np.zeros((40, 40), np.int64)
    indices[33, 7] = bad
    for axis in 0, 1:
        with pytest.raises(IndexError, match=f"{bad} is out of bounds"):
            function(arange(40, 40), indices, axis=axis)


@pytest.mark.parametrize("index_dtype", ["i1", "i2", "i4", "i8", "u1", ">i2"])
def test_whole_batches_of_indices_of_any_width(monkeypatch, index_dtype):
    monkeypatch.setattr(index_tables, "TABLE_BYTES", 0)
    indices = np.random.default_rng(0).integers(100, size=(9, 203)).astype(index_dtype)
    indices[4, 70] -= 0 if index_dtype == "u1" else 100
    for dtype in DTYPES:
        x = arange(9, 100, dtype=dtype)
        for given in x, dr.asarray(x):
            assert_same(dr.take_along_axis(given, indices), np.take_along_axis(x, indices, 1))
        assert_same(dr.asarray(x.T)[indices].compute(), x.T[indices])
    indices[8, 127] = 100
    with pytest.raises(IndexError, match="100 is out of bounds"):
        dr.take_along_axis(x, indices)


def test_rows_of_a_transposed_array():
    x, order = arange(200, 301).T, np.random.default_rng(0).permutation(301)
    assert_same(dr.take(x, order, axis=0), x[order])


ROWS, COLUMNS = np.random.default_rng(0).integers(-90, 90, (2, 300))
CHAINS = [
    lambda x: x[ROWS],
    lambda x: x[:, COLUMNS][::-2, 5:],
    lambda x: x[ROWS, COLUMNS],
    lambda x: x[ROWS[:, None], COLUMNS],
    lambda x: x.reshape(90, 10, 10)[ROWS, :, COLUMNS % 10],
    lambda x: x[::-1][:, ROWS].reshape(-1)[7:],
    lambda x: np.concatenate([x[ROWS], x]),
    lambda x: x.astype("f4")[:, COLUMNS],
    lambda x: x[ROWS].astype(ml_dtypes.bfloat16),
]


@pytest.mark.parametrize("chain", CHAINS)
def test_chains_list_no_addresses(monkeypatch, chain):
    x = arange(90, 100, dtype="i2")
    with reference_kernels():
        assert_same(chain(dr.asarray(x)).compute(), chain(x))
    monkeypatch.delattr(cpu, "gather")
    monkeypatch.delattr(Take, "pull")
    assert_same(chain(dr.asarray(x)).compute(), chain(x))


MASK = np.random.default_rng(0).random((90, 100)) < 0.3
MASKED = [
    lambda x: x[MASK],
    lambda x: x.T[MASK.T],
    lambda x: x[::-1].astype("f4")[MASK],
    lambda x: x[MASK[:, 0]],
    lambda x: x.reshape(90, 20, 5)[MASK[:, :20]],
    lambda x: np.concatenate([x[0], x[MASK]]),
]
PARTS_OF_MASKED = [
    lambda x: x[MASK][5:],
    lambda x: x[MASK][::-1],
    lambda x: x[:, MASK[0]],
    lambda x: x[MASK[:, 0], 7:],
    lambda x: x[MASK[:, 0]].T,
    lambda x: x[ROWS.astype("i1")][3:],
]


@pytest.mark.parametrize("chain", [*CHAINS, *MASKED, *PARTS_OF_MASKED])
def test_indices_that_are_too_many_for_a_table(monkeypatch, chain):
    monkeypatch.setattr(index_tables, "TABLE_BYTES", 0)
    if chain in MASKED:
        monkeypatch.delattr(cpu, "pick")
        monkeypatch.delattr(Take, "pull")
    x = arange(90, 100, dtype="i2")
    expr = chain(dr.asarray(x))._expr
    for limits in Limits(), Limits(block_bytes=1000, max_rows=77):
        assert_same(materialize_with(Evaluator(limits, None), expr), chain(x))


def test_gathers_of_gathers_and_into_files(tmp_path):
    x = arange(90, 100)
    lazy, expected = dr.asarray(x)[ROWS][:, COLUMNS].T, x[ROWS][:, COLUMNS].T
    assert_same(lazy.compute(), expected)
    dr.store(dr.asarray(x).astype("f8")[:, COLUMNS], tmp_path / "y.zarr", chunks=(7, 70))
    assert_same(dr.open(tmp_path / "y.zarr"), x.astype("f8")[:, COLUMNS])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernels", [cpu, reference])
def test_compress_writes_only_what_is_selected(dtype, kernels):
    rng = np.random.default_rng(0)
    for length, share in itertools.product([1, 8, 9, 100, 5003], [0, 0.01, 0.5, 1]):
        x = scrambled(rng, (length,), dtype)[0].copy()
        mask = ((rng.random(length) < share) * rng.integers(1, 256, length)).astype("u1").view(bool)
        padded = np.zeros(np.count_nonzero(mask) + 9, dtype)
        kernels.compress(padded[:-9], x, mask)
        assert_same(padded, np.append(x[mask.view("u1") > 0], np.zeros(9, dtype)))


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "c16", "bfloat16", ">f8", "float8_e8m0fnu"])
def test_triangles(dtype):
    rng = np.random.default_rng(0)
    for shape in (70, 90), (5000, 1), (1, 5000), (300, 4, 4), (3, 2, 40, 30):
        x = rng.integers(1, 100, shape).astype(dtype)
        for view, k in itertools.product([x, x.mT, x[::-1]], [0, 1, -3, 35, -5001, 5001]):
            for name in "tril", "triu":
                expected = getattr(np, name)(view, k)
                assert_same(getattr(dr, name)(view, k=k).astype(expected.dtype), expected)
                with reference_kernels():
                    assert_same(getattr(dr, name)(view, k=k).astype(expected.dtype), expected)


def test_long_runs_are_copied_with_prefetching(monkeypatch):
    monkeypatch.setattr(dispatch, "_OWN_CACHE_BYTES", 0)
    monkeypatch.setattr(dispatch, "PLANNING_MOVES", 0)
    monkeypatch.setattr(cpu, "DIRECT_MOVES", 0)
    for width in 64, 65, 200, 20_001:
        x = np.random.default_rng(0).integers(256, size=(6, 5, width), dtype="u1")
        for view in x, x.swapaxes(0, 1), x[::-1, 1:]:
            assert_same(cpu.contiguous(view), view)
            assert_same(dr.concat([view, view], axis=2), np.concat([view, view], axis=2))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
def test_long_rows_are_reversed_with_prefetching(monkeypatch, dtype):
    monkeypatch.setattr(dispatch, "_OWN_CACHE_BYTES", 0)
    monkeypatch.setattr(cpu, "DIRECT_MOVES", 0)
    for shape in (2048,), (2, 2049), (70, 2100):
        x = np.random.default_rng(0).integers(250, size=shape).astype(dtype)
        for axis in -1, None:
            assert_same(dr.flip(x, axis=axis), np.flip(x, axis))


def test_a_large_array_in_memory_skips_the_planner(monkeypatch):
    monkeypatch.setattr(compute, "_SMALL_BYTES", 0)
    x = arange(90, 100)
    with monkeypatch.context() as patch:
        patch.delattr(compute, "_fill")
        assert_same(dr.asarray(x).T.compute(), x.T)
        assert_same(dr.asarray(x)[ROWS].astype("f2").compute(), x[ROWS].astype("f2"))
    with pytest.raises(dr.MemoryBudgetError):
        dr.broadcast_to(dr.asarray(x), (2**30, 90, 100)).compute()

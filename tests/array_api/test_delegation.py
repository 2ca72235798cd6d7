"""Where each of the standard's functions runs. array-api-tests checks them in depth."""

import inspect
import operator
import pickle
import subprocess
import sys
import tracemalloc

import array_api_compat.numpy as xp
import dask.array as da
import numpy as np
import pytest
import zarr

import draster as dr
from draster._api.delegation import STRATEGIES as ROUTES
from draster._api.delegation import Strategy as Route
from draster._expr.tree import sources
from tests.array_api.tiny_chunks import stored
from tests.support import ROOT, arange, assert_same

SQUARE = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.25], [0.5, 0.25, 2.0]]) / 5


def operands(name):
    """Arguments that the function accepts."""
    parameters = inspect.signature(operator.attrgetter(name)(dr)).parameters.values()
    count = sum(p.kind == p.POSITIONAL_ONLY for p in parameters)
    special = {
        "cumulative_prod": [SQUARE[0]],
        "cumulative_sum": [SQUARE[0]],
        "matmul": [arange(2, 3), arange(3, 4, dtype="int8")],
        "acosh": [SQUARE + 1],
        "where": [SQUARE > 0.1, SQUARE, -SQUARE],
        "clip": [SQUARE, 0.1, SQUARE[0]],
        "searchsorted": [np.sort(SQUARE[0]), SQUARE],
        "linalg.outer": [SQUARE[0], SQUARE[1]],
        "linalg.matrix_power": [SQUARE, 3],
    }
    first = arange(3, 3) if "bitwise" in name else SQUARE
    return special.get(name, [first, first[::-1]][:count])


@pytest.mark.parametrize("name", ROUTES)
def test_every_function_returns_the_kind_it_is_given(name):
    function, arguments = operator.attrgetter(name), operands(name)
    expected = function(xp)(*arguments)
    kinds = {
        np.asarray: (np.ndarray, np.generic),
        dr.asarray: dr.Array,
        stored: dr.Array,
        lambda a: da.from_array(a, 2): da.Array,
    }
    for make, kind in kinds.items():
        given = [make(a) if isinstance(a, np.ndarray) else a for a in arguments]
        result = function(dr)(*given)
        if make is stored and ROUTES[name] is not Route.LOADED:
            assert given[0]._expr.source.boxes_read == []
        several = isinstance(expected, tuple)
        assert getattr(result, "_fields", None) == getattr(expected, "_fields", None)
        for got, wanted in zip(result, expected, strict=True) if several else [(result, expected)]:
            assert isinstance(got, kind)
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(np.asarray(got), wanted, atol=1e-12)


@pytest.mark.parametrize("name", [name for name in ROUTES if len(operands(name)) == 2])
def test_stored_and_numpy_operands_mix(name):
    function, (first, second) = operator.attrgetter(name), operands(name)
    result = function(dr)(stored(first), second)
    np.testing.assert_allclose(np.asarray(result), function(xp)(first, second), atol=1e-12)
    if isinstance(second, np.ndarray):
        result = function(dr)(first, stored(second))
        np.testing.assert_allclose(np.asarray(result), function(xp)(first, second), atol=1e-12)


def test_arithmetic_in_memory_runs_at_once():
    array = arange(2, 3)
    doubled = dr.asarray(array).T * 2
    array[:] = 0
    assert_same(doubled, arange(2, 3).T * 2)


def test_a_formula_of_one_stored_array_stays_fused():
    def formula(xp, x):
        x = xp.pad(xp.astype(x, xp.float32).T, 1) / 4
        x = xp.where(x > 3, xp.nan, x)
        return xp.astype(xp.where(xp.isnan(x), -1.0, xp.round(x - 0.5)), xp.int8)[::-1]

    result = formula(dr, stored(arange(4, 6)))
    assert {source.label for source in sources(result._expr)} == {
        "tiny chunks",
        "an array in memory",
    }
    assert_same(result, formula(np, arange(4, 6)))


def test_long_loops_of_arithmetic_stay_cheap():
    x = stored(arange(5, dtype="float64"))
    for _ in range(40):
        x = (x + x) / 2
    for _ in range(1000):
        x = x + 1
    assert x.tolist() == [1000, 1001, 1002, 1003, 1004]


def test_a_formula_is_part_of_a_jobs_identity():
    x = stored(arange(4))
    prints = [
        y._expr.source.fingerprint() for y in (x + 1, x + 1, x + 2, x - 1, np.add(x, np.array(3)))
    ]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 4


def test_formulas_can_be_sent_to_workers():
    for name in (name for name, route in ROUTES.items() if route is Route.FUSED):
        first, *others = operands(name)
        result = getattr(dr, name)(stored(first), *[1] * len(others))
        assert_same(pickle.loads(pickle.dumps(result)), result)


def test_new_values_do_not_inherit_the_old_ones_units(tmp_path):
    attributes = {"units": "K"}
    zarr.create_array(
        tmp_path / "k.zarr", data=arange(4, 6), attributes=attributes, dimension_names=["y", "x"]
    )
    dr.store(dr.open(tmp_path / "k.zarr").T - 273, tmp_path / "c.zarr", sync=False)
    result = zarr.open_array(tmp_path / "c.zarr")
    assert (dict(result.attrs), result.metadata.dimension_names) == ({}, ("x", "y"))
    assert_same(result[:], arange(4, 6).T - 273)


def test_casting_while_copying_stays_inside_the_budget(tmp_path):
    np.save(tmp_path / "in.npy", array := arange(2048, 2048, dtype="uint8"))
    x = dr.astype(dr.open(tmp_path / "in.npy"), dr.float64).T / 255
    dr.store(x[:8], tmp_path / "warm.npy", sync=False)
    tracemalloc.start()
    try:
        dr.store(x, tmp_path / "out.npy", memory="8MiB", sync=False)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20 == x.nbytes // 4
    finally:
        tracemalloc.stop()
    assert_same(np.load(tmp_path / "out.npy"), array.T / 255)


def test_creation_functions_are_numpys():
    x = arange(2, 3)
    for call in [
        lambda xp, x: xp.zeros((2, 0, 3), dtype=xp.int8),
        lambda xp, x: xp.ones(3),
        lambda xp, x: xp.full((2, 2), True),
        lambda xp, x: xp.full_like(x, 7.9),
        lambda xp, x: xp.ones_like(x, dtype=xp.complex64),
        lambda xp, x: xp.arange(5, 1, -1.5),
        lambda xp, x: xp.linspace(0, 1, 4, endpoint=False),
        lambda xp, x: xp.eye(2, 3, k=1),
        lambda xp, x: xp.stack(xp.meshgrid(x[0], x[:, 0], x[1])),
        lambda xp, x: xp.stack(xp.meshgrid(x[0], x[:, 0], indexing="ij")),
        lambda xp, x: xp.fft.fftfreq(5, d=0.5),
        lambda xp, x: xp.fft.ifftshift(x),
        lambda xp, x: xp.linalg.trace(x, offset=1),
    ]:
        result = call(dr, stored(x))
        assert isinstance(result, dr.Array)
        assert_same(result, call(xp, x))


def test_importing_loads_no_heavy_library():
    script = "import sys, draster; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    heavy = {"array_api_compat", "dask", "ml_dtypes", "numba", "torch", "xarray", "zarr"}
    assert not heavy & set(done.stdout.decode().split())

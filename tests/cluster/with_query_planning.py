"""Tests that test_query_planning.py runs in a process with `array.query-planning` on."""

import operator

import array_api_compat.numpy as xp
import dask.array as da
import distributed
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._api.conversion import values
from draster._api.delegation import STRATEGIES, Strategy
from draster.scheduling.graphs import shuffle
from tests.array_api.test_delegation import operands
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same

VALUES = arange(12, 10, dtype="float32")


def test_the_setting_is_on():
    assert da.array_expr_enabled()


# All the elementwise functions take one way, and so do all that are loaded.
SAMPLE = ["abs", "add", "bitwise_and", "clip", "real", "round", "where", "sort", "fft.rfft"]
SAMPLE += [
    "nonzero",
    "linalg.qr",
    *[name for name in STRATEGIES if STRATEGIES[name] is Strategy.DASK],
]


@pytest.mark.parametrize("name", SAMPLE)
def test_arithmetic(name):
    function, arguments = operator.attrgetter(name), operands(name)
    expected = function(xp)(*arguments)
    given = [da.from_array(a, 2) if isinstance(a, np.ndarray) else a for a in arguments]
    result, several = function(dr)(*given), isinstance(expected, tuple)
    for got, wanted in zip(result, expected, strict=True) if several else [(result, expected)]:
        assert isinstance(got, da.Array)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got.compute(scheduler="sync"), wanted, atol=1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x: x * 2 + x[::-1],
        lambda xp, x: xp.where(x > 7, x[0], 1.5),
        lambda xp, x: xp.max(x - xp.min(x, axis=0), axis=1),
        lambda xp, x: xp.max(x[:2]) + xp.mean(x[:1]),
        lambda xp, x: np.nansum(np.add(x, VALUES), 0, keepdims=True),
    ],
)
def test_arithmetic_loads_nothing_and_keeps_dtypes(call, monkeypatch):
    monkeypatch.setattr(values, "fits", lambda nbytes: False)
    for x in (stored(VALUES), dr.asarray(da.from_array(VALUES, 5))):
        assert_same(call(dr, x).compute(memory="1GiB"), call(np, VALUES))


def test_what_dask_lacks_is_named_if_it_does_not_fit(monkeypatch):
    monkeypatch.setattr(values, "fits", lambda nbytes: False)
    with pytest.raises(dr.MemoryBudgetError, match=r"argmax, which dask lacks.*query-planning"):
        dr.argmax(da.from_array(VALUES, 5))


def test_round_trips_collapse():
    x = da.from_array(VALUES, 5)
    assert dr.asarray(x).to_dask().name == x.name
    result = taken = dr.take(x, [7, 1, 11], axis=0)
    for _ in range(5):
        result = dr.flip(result)
    assert result.name == dr.flip(taken).name


def test_an_array_that_wraps_a_graph_stays_lazy():
    x = dr.flip(da.core.from_array(VALUES, 5))
    assert isinstance(x, da.Array)
    assert_same(x.compute(), np.flip(VALUES))


def test_a_dask_arrays_own_files_are_protected(tmp_path):
    source = zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(5, 5))
    x = -da.from_array(source, 5)
    for lazy in (x, dr.flip(x), -dr.flip(x), -dr.open(tmp_path / "a.zarr").to_dask(3)):
        with pytest.raises(ValueError, match="source"):
            dr.store(lazy, tmp_path / "a.zarr", region=(slice(None), slice(None)))
    assert_same(source[...], VALUES)


def test_xarray(tmp_path):
    dataset = xr.Dataset({"a": (("y", "x"), da.from_array(VALUES, 5))})
    dataset.a.encoding = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
    dr.store(dataset, tmp_path / "a.zarr")
    assert_same(zarr.open_array(tmp_path / "a.zarr" / "a")[...], (2 * VALUES).astype("int16"))
    ours = xr.Dataset({"a": (("y", "x"), stored(VALUES))})
    ours.to_netcdf(tmp_path / "a.nc")
    assert_same(xr.load_dataset(tmp_path / "a.nc").a.values, VALUES)
    np.testing.assert_allclose(ours.a.mean("y").values, VALUES.mean(axis=0))


def test_a_persisted_corner_turn(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_GROUP_BYTES", (4096, 4096))
    cube = arange(23, 20, 22)
    x = workers.persist(da.from_array(cube, (1, 20, 22)))
    for future in distributed.futures_of(x):
        future.exception()  # waits
    turned = dr.asarray(x).to_dask((-1, 3, 5))
    assert any(key[0].startswith("draster-bundle") for key in turned.dask)
    assert_same(turned.compute(scheduler=workers), cube)
    assert_same(dr.asarray(x)[::-1].compute(scheduler=workers), cube[::-1])
    dr.store(x, tmp_path / "a.zarr", chunks=(-1, 3, 5), memory="128KiB", scheduler=workers)
    assert_same(zarr.open_array(tmp_path / "a.zarr")[...], cube)

"""Narrow floats are added up in float32, wherever the data is."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest

import draster as dr

NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
KINDS = {
    "eager": lambda x: x,
    "lazy": dr.asarray,
    "dask": lambda x: da.from_array(x, 3000),
    "stored": lambda x: dr.asarray(da.from_array(x, 3000)),
}
CALLS = {
    "sum": lambda xp, x: xp.sum(x, axis=0),
    "mean": lambda xp, x: xp.mean(x, axis=0),
    "var": lambda xp, x: xp.var(x, axis=0),
    "std": lambda xp, x: xp.std(x),
    "prod": lambda xp, x: xp.prod(x[:2], axis=0),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=0),
    "vector_norm": lambda xp, x: xp.linalg.vector_norm(x, axis=0),
    "matmul": lambda xp, x: xp.matmul(x.T, x),
    "vecdot": lambda xp, x: xp.vecdot(x, x, axis=0),
    "tensordot": lambda xp, x: xp.tensordot(x, x, axes=2),
    "trace": lambda xp, x: xp.linalg.trace(xp.broadcast_to(x[:600, :1], (600, 600))),
}


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("kind", KINDS)
def test_results_are_those_of_float32_rounded_once(dtype, kind):
    x = np.random.default_rng(0).choice([1 / 32, 1 / 16], (6000, 2)).astype(dtype)
    for name, function in CALLS.items():
        got = np.asarray(function(dr, KINDS[kind](x)))
        if name not in ("vector_norm", "matmul", "vecdot"):  # NumPy widens these for some dtypes
            assert got.dtype == dtype, name
        want = function(np, x.astype("f4")).astype(got.dtype)
        np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), 2e-3, err_msg=name)


def test_numpy_functions_on_lazy_arrays():
    x = dr.asarray(np.ones(4096, ml_dtypes.bfloat16))
    for total in (x.sum(), np.nansum(x), np.add.reduce(x), np.cumsum(x)[-1], np.dot(x, x)):
        assert (float(total), total.dtype) == (4096, x.dtype)
    assert np.sum(x, 0, np.float64).dtype == np.float64
    assert float(dr.sum(np.ones(4096, "f4"), dtype=x.dtype)) == 4096


def test_tensors_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    x = torch.ones(4096, 2, dtype=torch.bfloat16)
    assert torch.equal(dr.sum(x, axis=0), x.sum(0))
    assert torch.equal(dr.mean(x, axis=0), x.mean(0))

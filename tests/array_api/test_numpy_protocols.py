"""NumPy's own functions and habits on lazy arrays."""

import numpy as np
import pytest

import draster as dr
from draster._api.namespace.numpy_functions import MOVES
from draster._expr.tree import sources
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same

MOVING = """
x.T; x.mT; x.transpose(); x.transpose(1, 0, 2); x.transpose([2, 0, 1]); x.transpose(None)
x.reshape(6, -1); x.reshape((4, 6)); x.reshape(-1); x.reshape(4, 6, order="F"); x.ravel("F")
x.flatten(); x[:1].squeeze(); x.swapaxes(0, -1); x.astype("float32"); x.astype(str); x.copy()
x.real; x.imag; (x * 1j).imag; list(x); np.append(x, x, 1); np.append(x, 7)
np.array_split(x, 3, 2); np.array_split(x, [3, 1, 9], -1); np.split(x, 2); np.hsplit(x, 3)
np.vsplit(x, [1]); np.dsplit(x, 2); np.astype(x, "int8"); np.atleast_1d(x[0, 0, 0])
np.atleast_2d(x[0, 0], x); np.atleast_3d(x[0, 0], x[0], x[0, 0, 0]); np.block([[x, x], [x, x]])
np.broadcast_arrays(x, x[0]); np.broadcast_to(x, (2, 2, 3, 4)); np.column_stack([x[0], x[1, :, 0]])
np.concatenate([x, np.ones((1, 3, 4))]); np.concatenate((x, x), axis=-1, dtype="int64")
np.copy(x); np.delete(x, [0, -1], axis=2); np.delete(x, slice(1, None, 3)); np.diagonal(x, 1, 2, 0)
np.dstack([x[0], x[1]]); np.hstack([x, x]); np.hstack([x[0, 0], 7]); np.vstack([x[0], x[1, 1]])
np.expand_dims(x, (0, 2)); np.fft.fftshift(x); np.fft.ifftshift(x, axes=1); np.flip(x, 1)
np.fliplr(x); np.flipud(x); np.full_like(x, 2.5, float); np.full_like(x, [1, 2, 3, 4])
np.ones_like(x, shape=(2,)); np.zeros_like(x); np.empty_like(x)[:0]; np.matrix_transpose(x)
np.lib.stride_tricks.sliding_window_view(x, 2, axis=1); np.linalg.matrix_transpose(x)
np.moveaxis(x, 0, -1); np.pad(x, 2, "reflect"); np.pad(x, 1, constant_values=9); np.ravel(x)
np.repeat(x, 2, 1); np.reshape(x, (3, 8)); np.roll(x, 1, 2); np.rollaxis(x, 2); np.rollaxis(x, 0, 3)
np.rot90(x); np.rot90(x, -1, (2, 0)); np.squeeze(x[:1], 0); np.stack([x, x], 2)
np.swapaxes(x, 0, 1)
np.take(x, [5, 1], 2, mode="wrap"); np.take(x, [99, -1], mode="clip"); np.take(x, [3, 0])
np.take_along_axis(x, np.array([[[3, 0]]]), 2); np.tile(x, (2, 1)); np.transpose(x); np.unstack(x)
np.sqrt(x); np.round(x / 7, 2); np.clip(x, 3, 9); np.where(x > 4, x, -x); np.add(x, 1, dtype=float)
2 ** (x % 5); ~(x << 1); np.float32(2) * x
"""
COMPUTING = """
x.sum(); x.mean(1); x.max(axis=(0, 1)); x.min(); x.std(0, ddof=1); x.any(); x.all(keepdims=True)
np.nanmean(x, axis=0); np.cumsum(x, 1); np.median(x, 2); np.einsum("ijk->kj", x); np.unique(x // 2)
np.where(x > 20); np.divmod(x, 5); np.add.reduce(x, 1); np.multiply.outer(x[0, 0], x[1, 1])
x @ x.mT; np.ones((2, 3)) @ x; np.arange(4) + x; x - x[0]; np.dot(x[0], x[1].T); np.sort(-x, 1)
np.linalg.norm(x); np.fft.rfft(x); np.diff(x); np.pad(x, 2, "reflect", reflect_type="odd")
np.pad(x, 1, "mean"); np.histogram(x, 3); np.isin(x, [1, 5]); np.argwhere(x > 21)
np.percentile((x**3).ravel(), [10, 40]); np.gradient(x.ravel()); np.searchsorted(x.ravel(), 5)
"""


def calls(text):
    return [call for line in text.strip().splitlines() for call in line.split("; ")]


def results(call, x):
    result = eval(call, {"np": np, "x": x})
    return result if isinstance(result, list | tuple) else [result]


@pytest.mark.parametrize("call", calls(MOVING))
def test_moves_and_maps_stay_lazy_and_fused(call):
    array = arange(2, 3, 4)
    x = stored(array)
    made = results(call, x)
    assert x._expr.source.boxes_read == []
    for result, expected in zip(made, results(call, array), strict=True):
        assert not any("dask" in source.label for source in sources(result._expr))
        assert_same(result, expected)


def test_every_move_is_tried():
    facts = {
        "can_cast",
        "copyto",
        "iscomplexobj",
        "isrealobj",
        "ndim",
        "result_type",
        "shape",
        "size",
    }
    assert {f.__name__ for f in MOVES if f".{f.__name__}(" not in MOVING} == facts


@pytest.mark.parametrize("make", [dr.asarray, stored])
@pytest.mark.parametrize("call", calls(COMPUTING))
def test_other_functions_give_numpys_values(call, make):
    array = arange(2, 3, 4)
    for result, expected in zip(results(call, make(array)), results(call, array), strict=True):
        assert isinstance(result, dr.Array)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(np.asarray(result), expected)


def test_facts_read_nothing():
    x = stored(arange(2, 3, 4))
    assert (len(x), x.nbytes, x.itemsize) == (2, 96, 4)
    assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)) == ((2, 3, 4), 3, 24, 3)
    assert np.result_type(x, 1.0) == "float64"
    assert np.can_cast(x, "int64")
    assert np.isrealobj(x)
    assert not np.iscomplexobj(x)
    assert x._expr.source.boxes_read == []


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_outputs(make):
    array = arange(2, 3)
    x, total = make(array), np.ones((2, 3))
    total += x
    np.copyto(total, x * 10, where=array > 3)
    assert total.tolist() == [[1, 2, 3], [4, 40, 50]]
    assert np.negative(x, out=x, where=array > 3) is x
    assert x.tolist() == [[0, 1, 2], [3, -4, -5]]
    assert_same(array, arange(2, 3))


@pytest.mark.parametrize("make", [dr.asarray, stored])
@pytest.mark.parametrize(
    "call", ["np.put(x, [0], 9)", "np.fill_diagonal(x, 9)", "np.copyto(x, 9)", "np.add.at(x, 0, 9)"]
)
def test_functions_that_work_in_place_are_refused(call, make):
    array = arange(3, 3)
    with pytest.raises((TypeError, ValueError)):
        results(call, make(array))
    assert_same(array, arange(3, 3))


@pytest.mark.parametrize(
    "call",
    [
        "np.clip(x, 2, 5, x)",
        "np.cumsum(x, 1, None, x)",
        "np.take(x, [1, 9], 0, x, 'clip')",
        "np.nan_to_num(x, copy=False)",
    ],
)
def test_a_function_that_writes_in_place_changes_the_handle(call):
    array = np.array([[1, np.nan, 3], [4, 5, 6]])
    x = stored(array.copy())
    results(call, x)
    results(call, array)
    assert_same(x, array)

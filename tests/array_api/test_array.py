"""The array object: conversions, copies and how it shows itself."""

import copy
import operator
import pickle

import array_api_compat
import ml_dtypes
import numpy as np
import pytest
import zarr

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same


def test_the_namespace_is_found():
    x = dr.asarray([1, 2])
    assert array_api_compat.array_namespace(x, 2.0) is dr
    assert x.__array_namespace__(api_version=dr.__array_api_version__) is dr
    assert array_api_compat.device(x) == dr.__array_namespace_info__().default_device()
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.12")


@pytest.fixture
def huge(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**7, 10**7), chunks=(10**6, 10**3), dtype="f4")
    return dr.open(tmp_path / "a.zarr")


@pytest.mark.parametrize(
    "load",
    [np.asarray, np.array, np.from_dlpack, np.linalg.eigvals, dr.unique_values, dr.Array.tolist],
)
def test_an_accidental_load_is_refused_and_points_to_store(huge, load):
    for x in (huge.T, dr.ones(huge.shape)):
        with pytest.raises(dr.MemoryBudgetError, match=r"draster\.store"):
            load(x)


def test_a_huge_array_can_still_be_worked_on(huge):
    huge[5, :: 10**6] = 3
    assert (dr.astype(huge * 2 + dr.ones(huge.shape), dr.int8)[5, 0:1]).dtype == dr.int8
    assert (dr.zeros(huge.shape) + 2)[-1, :2].tolist() == [2, 2]


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_python_scalars(make):
    x = make(arange(2, 3))
    assert (int(x[1, 2]), float(x[0, 1]), complex(x[0, 2]), bool(x[0, 0])) == (
        5,
        1.0,
        2 + 0j,
        False,
    )
    assert (range(9)[x[1, 0]], x[1:, 1].item(), f"{x[1, 1] / 3:.2f}") == (3, 4, "1.33")
    assert (5 in x, 6 in x) == (True, False)
    for convert, error in [(bool, ValueError), (int, TypeError), (hash, TypeError)]:
        with pytest.raises(error):
            convert(x)
    for convert in (len, iter, lambda scalar: operator.index(scalar / 2)):
        with pytest.raises(TypeError):
            convert(x[0, 0])


def test_a_wrapped_array_is_read_late_unless_copied():
    array = arange(2, 3)
    late, early, cast = (
        dr.asarray(array),
        dr.asarray(array, copy=True),
        dr.asarray(array, dtype="f4"),
    )
    array[0, 0] = 9
    assert (late[0, 0].item(), early[0, 0].item(), cast[0, 0].item()) == (9, 0, 9)
    assert np.shares_memory(np.asarray(late.T[::-1], copy=False), array)
    assert not np.shares_memory(np.asarray(late), array)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dr.asarray([1], copy=False),
        lambda: dr.asarray(arange(2), dtype=dr.float32, copy=False),
        lambda: np.asarray(stored(arange(2)), copy=False),
    ],
)
def test_a_forbidden_copy_is_refused(call):
    with pytest.raises(ValueError, match="copy"):
        call()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_copies_are_independent(make, duplicate):
    x = dr.sqrt(make(arange(3) ** 2))
    x[0] = 7
    twin = duplicate(x)
    x[1] = 8
    twin += 1
    assert (x.tolist(), twin.tolist()) == ([7, 8, 2], [8, 2, 3])


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_in_place_operators_keep_the_shape_and_dtype(make):
    x = alias = make(arange(3, dtype="int16"))
    x += arange(3)
    assert_same(alias, arange(3, dtype="int16") * 2)
    with pytest.raises(TypeError, match="same_kind"):
        x /= 2
    with pytest.raises(ValueError, match="shape"):
        x += arange(2, 3)


def test_unknown_devices_are_refused():
    for call in (lambda: dr.zeros(2, device="tpu"), lambda: dr.zeros(2).to_device("gpu")):
        with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
            call()


def test_narrow_floats_are_floats():
    dtype = np.dtype(ml_dtypes.bfloat16)
    assert dr.isdtype(dtype, "real floating")
    assert not dr.isdtype(dtype, ("integral", dr.float32))
    assert dr.finfo(dr.ones(2, dtype=dtype)).eps == 2**-7


def test_repr(huge):
    assert repr(dr.asarray([1, 2])) == "draster.Array([1, 2], shape=(2,), dtype=int64)"
    for fact in ("(10000000, 10000000)", "float32", "chunks=(1000, 1000000)", "TiB", "a.zarr"):
        assert fact in repr(huge.T)


def test_the_notebook_view_reads_nothing_and_escapes_text():
    x = stored(arange(4, 6), (2, 2))
    x._expr.source.label = "<script>.zarr"
    page = x._repr_html_()
    assert "(2, 2): 6 of 16 B" in page
    assert "&lt;script&gt;.zarr" in page
    assert "<b>" not in dr.asarray(["<b>"])._repr_html_()
    assert x._expr.source.boxes_read == []

"""`downsample` gives TensorStore's values, whatever the array and the kernel."""

import dask.array as da
import numpy as np
import pytest
import zarr

import draster as dr
from draster._kernels import reference_kernels
from draster._kernels.downsampling import compiled, reference
from tests.downsampling import DTYPES, by_tensorstore, sample
from tests.support import assert_same

METHODS = ["mean", "mode", "nearest"]


@pytest.fixture
def vector_loops(monkeypatch):
    """Compile a loop for any array of 1,000 items, and fail if NumPy reduces one."""
    reduce = reference.reduce

    def small_only(dst, src, *args):
        assert src.size < 1000
        reduce(dst, src, *args)

    monkeypatch.setattr(compiled, "COMPILING_ITEMS", 1000)
    monkeypatch.setattr(reference, "reduce", small_only)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [*DTYPES, "c8"])
def test_numpy_equals_tensorstore(dtype, method):
    x = sample((5, 11, 29), dtype, method)
    for factors in 2, (1, 3, 2), (4, 1, 7), (5, 6, 40):
        with reference_kernels():
            assert_same(dr.downsample(x, factors, method), by_tensorstore(x, factors, method))


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_vector_loops_equal_tensorstore(dtype, method, vector_loops):
    x = sample((5, 5, 139), dtype, method)
    assert_same(dr.downsample(x, 2, method), by_tensorstore(x, 2, method))


@pytest.mark.parametrize(
    ("dtype", "method", "shape", "factors", "view"),
    [
        ("u1", "mean", (9, 75, 3), (2, 2, 1), np.s_[...]),
        ("i1", "mean", (7, 7, 50), (3, 3, 3), np.s_[...]),
        ("u8", "mean", (13, 100), (2, 3), np.s_[...]),
        ("u2", "mean", (2, 3, 9, 70), (1, 1, 2, 1), np.s_[::-1]),
        ("u4", "mode", (40, 90), (1, 2), np.s_[...]),
        ("f4", "mean", (41, 90), (2, 2), np.s_[:, ::-2]),
        ("c16", "mean", (21, 45), (2, 2), np.s_[...]),
    ],
)
def test_vector_loops_take_any_layout(dtype, method, shape, factors, view, vector_loops):
    x = sample(shape, dtype, method)[view]
    assert_same(dr.downsample(x, factors, method), by_tensorstore(x, factors, method))


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4"])
def test_both_kernels_agree_on_special_floats(dtype, method, monkeypatch):
    pool = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, 6e-8, 6e4]).astype(dtype)
    x = np.random.default_rng(0).choice(pool, (4, 4, 138))
    with reference_kernels():
        expected = dr.downsample(x, 2, method)
    monkeypatch.setattr(compiled, "COMPILING_ITEMS", 0)
    np.testing.assert_array_equal(dr.downsample(x, 2, method).astype("f8"), expected.astype("f8"))


def test_threads_share_a_large_array(monkeypatch):
    monkeypatch.setattr("draster._kernels.downsampling._THREAD_BYTES", 100)
    monkeypatch.setattr("draster._kernels.downsampling.usable_cores", lambda: 3)
    x = sample((3, 51, 9), "i2")
    assert_same(dr.downsample(x, 2), by_tensorstore(x, 2))


def test_odd_arrays():
    x = sample((7, 9), "i4")
    assert_same(dr.downsample(x.astype(">i4"), 2), by_tensorstore(x, 2).astype(">i4"))
    assert_same(dr.downsample(x.astype("U3"), 2, "nearest"), x.astype("U3")[::2, ::2])
    assert_same(dr.downsample(x[:0], 2), np.empty((0, 5), "i4"))
    assert_same(dr.downsample(np.array(3), 2), np.array(3))
    assert not np.shares_memory(dr.downsample(x, 1), x)


def test_a_tensor_gives_a_tensor():
    torch = pytest.importorskip("torch")
    x = sample((7, 9), "f4")
    assert torch.equal(dr.downsample(torch.from_numpy(x), 2), torch.tensor(by_tensorstore(x, 2)))


@pytest.mark.parametrize("method", ["mean", "nearest"])
def test_lazy_arrays(tmp_path, method):
    data = sample((7, 19, 21), "i2", method)
    zarr.create_array(tmp_path / "a.zarr", data=data, chunks=(3, 10, 16))
    x = dr.open(tmp_path / "a.zarr")
    result = dr.downsample(dr.downsample(x[1:].mT, (2, 3, 1), method)[:, ::-1], 2, method)
    expected = by_tensorstore(data[1:].transpose(0, 2, 1), (2, 3, 1), method)[:, ::-1]
    expected = by_tensorstore(expected, 2, method)
    assert_same(result.compute(), expected)
    assert_same(result.to_dask(chunks=4).compute(), expected)


def test_a_level_is_stored_alone(tmp_path):
    np.save(tmp_path / "a.npy", data := sample((31, 45), "u2"))
    result = dr.downsample(dr.downsample(dr.open(tmp_path / "a.npy"), 2), 3)
    dr.store(result, tmp_path / "b.npy", verify=True, sync=False)
    assert_same(np.load(tmp_path / "b.npy"), by_tensorstore(by_tensorstore(data, 2), 3))


def test_scales_and_offsets_follow(tmp_path):
    options = {"dims": ("y", "x"), "pixel_size": {"y": "2um", "x": "1um"}, "levels": 1}
    dr.store(sample((9, 9), "u1"), tmp_path / "a.ome.zarr", sync=False, **options)
    for method, offsets in ("mean", [2, 0.5]), ("nearest", [0, 0]):
        axes = dr.downsample(dr.open(tmp_path / "a.ome.zarr"), (3, 2), method).axes
        assert [axis.scale for axis in axes] == [6, 2]
        assert [axis.offset or 0 for axis in axes] == offsets


def test_casts_and_arithmetic_stay_on_their_side_of_the_mean(tmp_path):
    np.save(tmp_path / "a.npy", data := sample((9, 9), "u1"))
    x = dr.open(tmp_path / "a.npy")
    assert_same(dr.astype(dr.downsample(x, 2), "f4"), by_tensorstore(data, 2).astype("f4"))
    assert_same(dr.downsample(dr.astype(x, "f4"), 2), by_tensorstore(data.astype("f4"), 2))
    assert_same(dr.downsample(x, 2) * 7, by_tensorstore(data, 2) * 7)


@pytest.mark.parametrize("chunks", [(4, 6), (5, 1), ((0, 13), (20, 3))])
def test_a_dask_array_gives_a_dask_array(chunks):
    data = sample((13, 23), "u2")
    result = dr.downsample(dr.downsample(da.from_array(data, chunks), (2, 3)), 2)
    assert isinstance(result, da.Array)
    assert_same(result.compute(), by_tensorstore(by_tensorstore(data, (2, 3)), 2))


def test_a_mean_of_marked_missing_values_warns(tmp_path):
    attributes = {"missing_value": -99}
    zarr.create_array(tmp_path / "a.zarr", data=sample((4, 4), "i2"), attributes=attributes)
    with pytest.warns(UserWarning, match="counts -99"):
        dr.downsample(dr.open(tmp_path / "a.zarr"), 2)


@pytest.mark.parametrize(
    ("dtype", "factors", "method", "error", "message"),
    [
        ("u1", 0, "mean", ValueError, "at least 1"),
        ("u1", (2,), "mean", ValueError, "expected 2 factors"),
        ("u1", 1.5, "mean", TypeError, "must be an integer"),
        ("u1", 2, "median", ValueError, "'mean', 'mode' or 'nearest'"),
        ("U1", 2, "mean", TypeError, "use method='nearest'"),
    ],
)
def test_bad_arguments(dtype, factors, method, error, message):
    with pytest.raises(error, match=message):
        dr.downsample(np.zeros((4, 4), dtype), factors, method)

"""Casts of arrays that are on the GPU, which its copying kernels do, against NumPy and PyTorch."""

import random

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np
import pytest

import draster as dr
from draster._kernels.cuda_plans import launches
from tests.gpu.test_cuda_kernels import ALIGNED_SIZES, ODD_SIZES, random_layout, random_size
from tests.support import arange, assert_same

pytestmark = pytest.mark.gpu

PAIRS = [
    ("uint8", "float32"),
    ("float32", "bfloat16"),
    ("float16", "bfloat16"),
    ("float32", "float8_e4m3fn"),
    ("float8_e5m2", "float64"),
    ("float64", "float16"),
]


def put(x):
    from draster._kernels.cuda.memory import uploaded

    return uploaded(np.asarray(x))


@pytest.fixture
def fast_kernels_at_any_size(monkeypatch):
    from draster._kernels.cuda import launching

    monkeypatch.setattr(launches, "SMALL_UNITS", 2)
    launching._prepare.cache_clear()
    yield
    launching._prepare.cache_clear()


@pytest.mark.parametrize(("old", "new"), PAIRS)
def test_random_views_are_cast_as_they_move(cupy, fast_kernels_at_any_size, old, new):
    """The bytes around and between the items must stay, and some views are not aligned."""
    rng, values = random.Random(old + new), np.random.default_rng(0)
    old, new = np.dtype(old), np.dtype(new)
    for _ in range(40):
        size = random_size(rng, rng.choice([ALIGNED_SIZES, ODD_SIZES]), 60_000)
        host, gpu = [], []
        for dtype in old, new:
            strides, start, nbytes = random_layout(
                rng, size, dtype.itemsize, plain=rng.random() < 0.6, repeats=dtype == old
            )
            memory = values.integers(0, 256, nbytes, np.uint8)
            view = np.ndarray(size, dtype, memory, start, strides)
            view[...] = values.uniform(0, 255, size).astype(dtype)
            host += [view, memory]
            gpu += [cupy.ndarray(size, dtype, (twin := put(memory)).data + start, strides), twin]
        host[2][...] = host[0].astype(new)
        dr.copyto(gpu[2], gpu[0], casting="unsafe")
        assert_same(gpu[3].get(), host[3])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *PAIRS,
        ("float8_e4m3fn", "float8_e4m3fn"),
        ("float8_e4m3fn", "int32"),
        ("int64", "float8_e5m2"),
        ("float32", "complex64"),
        (">i4", "float32"),
    ],
)
def test_eager_and_lazy_casts(old, new):
    x = (arange(4, 6, 5) * 7 % 13).astype(old)
    assert_same(dr.astype(put(x).T, new).get(), x.T.astype(new))
    for chain in (
        lambda xp, a: a[::-1, 1:, ::2].T,
        lambda xp, a: xp.broadcast_to(a[1, 2, 3], (2, 3)),
        lambda xp, a: xp.roll(a, 1, axis=1),
        lambda xp, a: a[:0],
    ):
        result = chain(dr, dr.asarray(put(x))).astype(new)
        assert_same(result.compute().get(), chain(np, x).astype(new))


def test_subnormal_floats_survive():
    x = np.array([1e-40, -3e-45, 1e-38], "f4")
    assert_same(dr.astype(put(x), "f8").get(), x.astype("f8"))
    assert_same(dr.astype(put(x.astype("f8")), "f4").get(), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_copyto_broadcasts_and_takes_one_value(dtype):
    dst, row = put(np.zeros((3, 4), dtype)), arange(1, 1, 4, dtype="f4").astype("f2")
    for src, given in (row, put(row)), (2.5, 2.5), (3, np.float64(3)):
        dr.copyto(dst, given, casting="unsafe")
        assert_same(dst.get(), np.full((1, 3, 4), src).astype(dtype)[0])


def test_copyto_between_overlapping_views_and_its_refusals():
    x = arange(300, 300)
    dr.copyto((gpu := put(x)).view("f4"), gpu.T, casting="unsafe")
    assert_same(gpu.get().view("f4"), x.T.astype("f4"))
    with pytest.raises(TypeError, match="same_kind"):
        dr.copyto(gpu, put(x.astype("f4")))
    with pytest.raises(TypeError, match="on the host"):
        dr.copyto(gpu, x.astype("i2"))
    with pytest.raises(ValueError, match="broadcast"):
        dr.copyto(gpu, put(x[:2].astype("i2")))


def test_choosing_values_keeps_bfloat16():
    x = arange(4, 5).astype("bfloat16")
    assert_same(dr.tril(put(x)).get(), np.tril(x))
    assert_same(dr.where(put(x > 7), put(x), 0).get(), np.where(x > 7, x, 0))


@pytest.mark.parametrize(
    "call",
    [
        dr.tril,
        dr.sum,
        lambda x: dr.add(x, x),
        lambda x: dr.multiply(x, 2.5),
        lambda x: dr.where(dr.greater(x, 7), x, x[:1]),
        lambda x: (dr.asarray(x).T + 1).compute(),
    ],
)
def test_arithmetic_on_float8(call):
    x = arange(4, 5).astype("float8_e4m3fn")
    assert_same(call(put(x)).get(), np.asarray(call(x)))


def test_assignment_to_float8():
    x, row = arange(4, 5).astype("float8_e5m2"), arange(5, dtype="f4") / 3
    lazy = dr.asarray(put(x))
    for key, value, given in [(1, row, put(row)), ((..., 2), 9.5, 9.5), (x > 15, -1, -1)]:
        x[key], lazy[key] = value, given
    assert_same(lazy.compute().get(), x)


@pytest.mark.parametrize("old", ["uint8", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("new", ["float16", "bfloat16", "float8_e4m3fn"])
def test_large_tensors_get_pytorchs_values(monkeypatch, old, new):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    monkeypatch.setattr("draster._api.frameworks.torch_kernels.GPU_COPY_BYTES", 1)
    x = torch.linspace(0, 1000 if old == "float32" else 255, 400 * 401).view(400, 401)
    x, new = x.cuda().to(getattr(torch, old)).T, getattr(torch, new)
    dr.copyto(out := torch.empty(x.shape, dtype=new).cuda(), x, casting="unsafe")
    for result in dr.astype(x, new), out:
        assert result.is_contiguous()
        torch.testing.assert_close(
            result.float(), x.to(new).float(), rtol=0, atol=0, equal_nan=True
        )

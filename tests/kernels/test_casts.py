"""Casts in the kernels give NumPy's and ml_dtypes' bits, in any layout."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import draster as dr
from draster._kernels import cpu, reference
from draster._kernels.cpu import casting, dispatch, parallel
from tests.support import assert_same

FLOAT8 = [name for name in dir(ml_dtypes) if name.startswith("float8")]
FLOATS = ["float16", "bfloat16", "float32", "float64", *FLOAT8]
INTEGERS = ["uint8", "int8", "uint16", "int16", "int32"]


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def every_kind_of(name):
    """Every item of one or two bytes. Of wider ones, each tie and its neighbours, and NaNs."""
    dtype = np.dtype(name)
    if dtype.itemsize <= 2:
        return (np.arange(2**16) % 256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF])
    bits = (np.arange(2**16)[:, None] << 16 | low).astype("u4").ravel()
    if dtype.itemsize == 4:
        return bits.view(dtype)
    near = bits[::7].view("f4").astype("f8").view("u8")[:, None]
    ties = near + np.array([0, 2**28 - 1, 2**28, 2**28 + 1], "u8")
    return np.append(ties, np.arange(2**16, dtype="u8") << 48 | 1).view(dtype)


def converted(x, dtype, kernels=cpu, **options):
    kernels.convert(out := np.empty(x.shape, dtype), x, **options)
    return out


@pytest.mark.parametrize("old", INTEGERS + FLOATS)
def test_every_value(old):
    x = every_kind_of(old)
    for new in FLOATS:
        if old != new and np.can_cast(old, new, "unsafe"):
            assert_same(converted(x, new), x.astype(new))


@pytest.mark.parametrize("new", INTEGERS)
def test_floats_to_integers(new):
    x, limits = every_kind_of("f4"), np.iinfo(new)
    edges = np.array([limits.min - 1, limits.max + 1, np.nan], "f4")
    fitting = x[(x >= limits.min) & (x < edges[1])]
    for values in fitting, x, *[np.append(edge, fitting[-999:]) for edge in edges]:
        assert_same(converted(values, new), values.astype(new))


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_bytes_of_images(channels):
    for pixels in 272, 512, 513, 528, 529, 1100:
        image = np.random.default_rng(0).integers(256, size=(pixels, channels), dtype="u1")
        assert_same(converted(image.T, "f4"), image.T.astype("f4"))


def test_the_usual_casts_are_compiled():
    usual = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
    for old, new in itertools.product(["uint8", "int8", "uint16", "int16", *usual], usual):
        if old != new and ("float16" not in (old, new) or cpu.library().has_half):
            assert casting._cast_for(np.dtype(old), np.dtype(new), False), (old, new)


@pytest.mark.parametrize("old", ["uint8", "int16", "float32", "float16", "bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("kernels", [cpu, reference])
def test_saturating_gives_pytorchs_values(old, kernels):
    torch = pytest.importorskip("torch", reason="needs PyTorch", minversion="2.13")
    x = every_kind_of(old)
    tensor = torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, old))
    for new in "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz":
        expected = tensor.to(getattr(torch, new)).float().numpy()
        actual = converted(x, new, kernels, saturate=True).astype("f4")
        assert_same(np.isnan(actual), nan := np.isnan(expected))
        assert_same(actual[~nan], expected[~nan])  # its NaNs differ with the array's length


@pytest.mark.parametrize("new", ["i1", "i2", "i4"])
@pytest.mark.parametrize("kernels", [cpu, reference])
def test_saturating_integers(new, kernels):
    powers, limits = 2 ** np.arange(63), np.iinfo(new)
    x = np.add.outer(np.append(powers, -powers), np.arange(-3, 4))
    for view in x, x.T, x[::-1, ::2], np.tile(x, (9, 9)).T:
        expected = view.clip(limits.min, limits.max).astype(new)
        assert_same(converted(view, new, kernels, saturate=True), expected)
        assert_same(converted(view, new, kernels), view.astype(new))


def scrambled(rng, shape, dtype):
    """A view of random bytes with its axes permuted, reversed and strided, and its base."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, -1, 2], len(shape))
    stored = [shape[axis] * abs(steps[axis]) + rng.integers(2) for axis in order]
    base = np.frombuffer(bytearray(rng.bytes(np.prod(stored) * dtype.itemsize)), dtype)
    view = base.reshape(stored).transpose(np.argsort(order))
    return view[*[slice(None, None, step) for step in steps]][*map(slice, shape)], base


@pytest.mark.parametrize("tiles", [False, True])
def test_any_layout_on_any_threads(monkeypatch, tiles):
    monkeypatch.setattr(dispatch, "PLANNING_MOVES", 0 if tiles else 2**62)
    monkeypatch.setattr(parallel, "THREAD_BYTES", 2**10)
    pairs = "u1 f4,f4 f2,f8 f4,i2 f8,bfloat16 f4,f4 float8_e4m3fn,float8_e5m2 bfloat16,f2 bfloat16"
    shapes = [(3001,), (70, 131), (300, 3), (2, 900), (31, 40, 3), (5, 7, 9, 11), (3, 20, 64)]
    rng = np.random.default_rng(0)
    for pair, shape, turn in itertools.product(pairs.split(","), shapes, range(4)):
        monkeypatch.setattr(dispatch, "CACHE_BYTES", 0 if turn % 2 else 2**24)
        old, new = map(np.dtype, pair.split())
        (src, _), (dst, base) = scrambled(rng, shape, old), scrambled(rng, shape, new)
        if turn == 3:
            src = np.broadcast_to(src[..., :1] if rng.integers(2) else src[:1], shape)
        before = base.copy()
        dst[...] = src
        expected, base[...] = base.copy(), before
        cpu.convert(dst, src, threads=1 + turn)
        assert_same(base, expected)


def test_both_sides_reversed(monkeypatch):
    monkeypatch.setattr(dispatch, "PLANNING_MOVES", 0)
    for shape in (30_011,), (3001, 7):
        x, out = np.random.default_rng(0).normal(size=shape), np.empty(shape, "f4")
        cpu.convert(out[::-1], x[::-1])
        assert_same(out, x.astype("f4"))


def test_fields_of_records_and_other_byte_orders():
    records = np.zeros((600, 700), "u1,f4")
    records["f1"] = np.random.default_rng(0).normal(size=records.shape)
    for x in records["f1"].T, records["f1"].astype(">f4"):
        assert_same(converted(x, "f2"), x.astype("f2"))
    assert_same(converted(records["f1"], ">f2"), records["f1"].astype(">f2"))


@pytest.mark.parametrize(("old", "new", "huge"), [("f4", "f2", 65520), ("f8", "f4", 1e39)])
def test_overflow_is_reported_as_by_numpy(old, new, huge):
    x = np.resize(np.array([1, np.inf, np.nan, 65519], old), (800, 800))
    x[5, 5] = huge
    with np.errstate(over="raise"):
        converted(x[:, ::2].T, new)
        for view in x, x.T:
            with pytest.raises(FloatingPointError, match="overflow"):
                converted(view, new)


@pytest.mark.parametrize(("old", "new"), [("f4", "bfloat16"), ("u1", "f4"), ("f8", "i2")])
def test_astype_copyto_and_lazy_chains_use_the_kernels(monkeypatch, tmp_path, old, new):
    monkeypatch.setattr(parallel, "THREAD_BYTES", 2**10)
    calls, convert = [], cpu.convert
    monkeypatch.setattr(cpu, "convert", lambda *a, **k: calls.append(convert(*a, **k)))
    x = np.random.default_rng(0).uniform(0, 255, (300, 310, 3)).astype(old)
    np.save(tmp_path / "x.npy", x)
    out = np.zeros((2, *x.T.shape), new)
    for call in (
        lambda: dr.astype(x.T, new),
        lambda: dr.astype(x.T, new, copy=False),
        lambda: dr.copyto(out, x.T, casting="unsafe") or out[1],
        lambda: dr.concat([dr.asarray(x[:100]), x[100:]]).astype(new).T.compute(),
        lambda: dr.open(tmp_path / "x.npy").T.astype(new).compute(),
    ):
        calls.clear()
        assert_same(call(), x.T.astype(new))
        assert calls


def test_copyto_keeps_numpys_rules():
    x = np.arange(10_000, dtype="f4")
    with pytest.raises(TypeError, match="same_kind"):
        dr.copyto(np.empty(10_000, "i4"), x)
    with pytest.raises(ValueError, match="broadcast"):
        dr.copyto(np.empty(9_999, "f2"), x)
    expected = x.astype("f2")
    dr.copyto(overlapping := x.view("f2")[10_000:], x)
    assert_same(overlapping, expected)

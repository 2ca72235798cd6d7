"""Every rearranging function against NumPy's: values, shapes, dtypes and error types."""

import einops
import ml_dtypes
import numpy as np
import pytest

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same

KINDS = {"eager": lambda a: a, "wrapped": dr.asarray, "stored": stored}
SHAPES = [(), (0,), (1,), (5,), (3, 4), (3, 0, 2), (1, 4, 1), (2, 3, 4), (2, 1, 3, 2)]
DTYPES = [
    bool,
    "uint8",
    ">i2",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ">f8",
    "complex128",
    "datetime64[s]",
    "timedelta64[ms]",
    "S3",
    "U5",
    [("a", ">i4"), ("b", "u1"), ("c", "f8", (2,))],
]


class NumPy:
    """NumPy under the standard's signatures, where they differ."""

    sliding_window_view = staticmethod(np.lib.stride_tricks.sliding_window_view)

    def __getattr__(self, name):
        return getattr(np, name)


# Valid for some shapes and not for others, so each call also checks an error type.
CALLS = """
permute_dims(x, (1, 0)); permute_dims(x, (2, 0, 1)); permute_dims(x, (-1, 0, -2))
permute_dims(x, ()); permute_dims(x, (0, 0)); permute_dims(x, (0, 2)); permute_dims(x, (0.0, 1))
matrix_transpose(x); moveaxis(x, 0, -1); moveaxis(x, (0, 1), (-1, 0)); moveaxis(x, (0, 1), (0,))
moveaxis(x, (0, 0), (0, 1)); moveaxis(x, (), ())
flip(x); flip(x, axis=0); flip(x, axis=(-1, 0)); flip(x, axis=()); flip(x, axis=(0, 0))
reshape(x, (-1,)); reshape(x, (2, -1)); reshape(x, (4, 3)); reshape(x, ()); reshape(x, (0, 7))
reshape(x, (0, -1)); reshape(x, (-1, -1)); reshape(x, 12); reshape(x, (2.0, 6))
reshape(x, (1, -1, 1), copy=True); reshape(xp.flip(x), (-1, 2))
squeeze(x, axis=0); squeeze(x, axis=(0, -1)); squeeze(x, axis=1); squeeze(x); squeeze(x, axis=())
expand_dims(x, axis=0); expand_dims(x, axis=-1); expand_dims(x, axis=2)
expand_dims(x, axis=(0, -1)); expand_dims(x, axis=(1, 1))
broadcast_to(x, (2, 3, 4)); broadcast_to(x, (3, 4, 0)); broadcast_to(x, ()); broadcast_to(x, 5)
broadcast_to(x, (-1, 4)); broadcast_arrays(x, x[..., None]); broadcast_arrays(x)
concat([x, x]); concat([x, xp.flip(x), x], axis=-1); concat((x, x), axis=None); concat([x], axis=2)
concat([x, x[..., None]]); concat([x[..., :1], x], axis=-1); concat([x[..., :1], x], axis=0)
concat([]); concat(x)
stack([x, xp.flip(x)]); stack([x, x, x], axis=-1); stack([x], axis=2); stack([x, x[..., None]])
stack([]); unstack(x); unstack(x, axis=-1); unstack(x, axis=2)
roll(x, 1); roll(x, -7, axis=0); roll(x, (1, 2), axis=(0, -1)); roll(x, 2, axis=(0, 1))
roll(x, (1, 2), axis=0); roll(x, (1, 2)); roll(x, 0, axis=2); roll(x, (1, 2, 3), axis=(0, 1))
tile(x, (2,)); tile(x, (2, 1, 3)); tile(x, (0, 2)); tile(x, ()); tile(x, 3); tile(x, (-1,))
repeat(x, 2); repeat(x, 3, axis=0); repeat(x, 0, axis=-1); repeat(x, np.array([2, 0, 1]), axis=0)
repeat(x, [1, 0, 2, 3], axis=-1); repeat(x, np.array([2]), axis=1); repeat(x, -1)
repeat(x, np.array([1.0, 2.0, 3.0]), axis=0)
take(x, np.array([2, 0, 0, -1]), axis=0); take(x, [[0, 1], [1, 0]], axis=-1); take(x, [0, 3])
take(x, 0, axis=1); take(x, np.array([], int), axis=0); take(x, np.array([0.0]), axis=0)
take(x, np.array([1, 0], "uint8"), axis=-1); take(x, [-6], axis=0)
take_along_axis(x, np.array([[1, 0, 1]]), axis=-1); take_along_axis(x, np.array([-1, 0]), axis=0)
take_along_axis(x, np.array([[[0]], [[1]]]), axis=1)
pad(x, 1); pad(x, (2, 0), "edge"); pad(x, (1, 9), "wrap"); pad(x, 7, "reflect")
pad(x, (6, 11), "symmetric"); pad(x, ((0, 1), (2, 3))); pad(x, 0, "edge"); pad(x, -1); pad(x, 1.5)
pad(x, 1, "nonsense"); pad(x, 1, "edge", constant_values=1); pad(x, (1, 2), constant_values=(7, 8))
pad(x, 1, constant_values=((1, 2), (3, 4))); pad(x, ((1,), (2,)), "reflect"); pad(x, (1, 2, 3))
block([x, x]); block([[x, x], [x, x]]); block(x); block([[x], x]); block([]); block([x, (x,)])
block([[[x]], [[x]]])
sliding_window_view(x, 2, 0); sliding_window_view(x, (2, 3)); sliding_window_view(x, (2, 2), (0, 0))
sliding_window_view(x, 1, -1); sliding_window_view(x, 0, 0); sliding_window_view(x, -1, 0)
sliding_window_view(x, 9, 0); sliding_window_view(x, 3)
linalg.diagonal(x); linalg.diagonal(x, offset=1); linalg.diagonal(x, offset=-2)
linalg.diagonal(x, offset=9)
"""
CALLS = [call for line in CALLS.strip().splitlines() for call in line.split("; ")]


def outcome(call, xp, x):
    try:
        return eval(f"xp.{call}", {"xp": xp, "x": x, "np": np})
    except (ValueError, TypeError, IndexError) as error:
        return error


def check(call, array, kind):
    expected, actual = outcome(call, NumPy(), array), outcome(call, dr, KINDS[kind](array))
    context = f"{call} of {kind} {array.shape} {array.dtype}: {actual!r}, not {expected!r}"
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected)), context
        return
    assert not isinstance(actual, Exception), context
    assert isinstance(actual, tuple) == isinstance(expected, tuple), context
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for got, wanted in pairs:
        assert type(got) is (np.ndarray if kind == "eager" else dr.Array), context
        assert got.dtype == array.dtype, context
        # NumPy turns some results to the native byte order, and trims a string scalar.
        assert_same(got, np.asarray(wanted).astype(array.dtype))


@pytest.mark.parametrize("call", CALLS)
def test_values_shapes_and_errors_are_numpys(call):
    for shape in SHAPES:
        if 0 in shape and call in ("tile(x, (-1,))", "repeat(x, -1)"):
            continue  # NumPy overlooks the negative count
        for kind in KINDS:
            check(call, arange(*shape), kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(np.dtype(dtype)))
def test_every_fixed_size_dtype_moves_bit_for_bit(dtype, kind):
    array = arange(3, 4).astype(dtype)[::-1]
    for call in CALLS:
        if not isinstance(outcome(call, NumPy(), array), Exception):
            check(call, array, kind)


def test_nan_payloads_survive():
    bits = np.array([[0x7FC00001, 0x7F800001], [0xFFC12345, 0x80000000]], np.uint32)
    for make in KINDS.values():
        assert_same(
            dr.roll(dr.matrix_transpose(make(bits.view("f4"))), 1), np.roll(bits.T, 1).view("f4")
        )


VIEWS = ("reshape(x", "squeeze", "expand_dims", "broadcast", "sliding_window_view")


def test_only_the_documented_functions_return_views():
    array = arange(3, 4)
    for call in CALLS:
        result = outcome(call, dr, array)
        for part in result if isinstance(result, tuple) else [result]:
            if isinstance(part, np.ndarray) and part.size and "xp." not in call:
                viewed = call.startswith(VIEWS) and "copy=True" not in call
                assert np.shares_memory(part, array) == viewed, call
                assert viewed or (part.flags.c_contiguous and part.flags.writeable), call


def test_reshape_copies_only_when_it_must():
    array = arange(4, 6)
    assert np.shares_memory(dr.reshape(array[:, ::2], (2, 2, 3), copy=False), array)
    assert_same(dr.reshape(array.T, (24,)), array.T.reshape(24))
    with pytest.raises(ValueError, match="copy"):
        dr.reshape(array.T, (24,), copy=False)


@pytest.mark.parametrize(
    "array",
    [
        arange(3, 4).astype(object),
        np.ma.masked_less(arange(3, 4), 3),
        arange(3, 4).astype(np.dtypes.StringDType()),
    ],
    ids=["object", "masked", "variable strings"],
)
def test_arrays_that_are_more_than_their_bytes_are_refused(array):
    valid = [call for call in CALLS if not isinstance(outcome(call, dr, arange(3, 4)), Exception)]
    for call in [
        *valid,
        "asarray(x)",
        "concat([np.zeros((1, 4)), x])",
        "rearrange(x, 'a b -> b a')",
    ]:
        assert isinstance(outcome(call, dr, array), TypeError), call


@pytest.mark.parametrize("kind", KINDS)
def test_joining_promotes_as_numpy_does(kind):
    a, b = arange(2, 3, dtype="int8"), arange(2, 3, dtype="float32") / 2
    assert_same(dr.concat([KINDS[kind](a), b]), np.concatenate([a, b]))
    assert_same(dr.stack([b, KINDS[kind](a)], axis=1), np.stack([b, a], axis=1))
    assert_same(dr.block([KINDS[kind](a[0]), 7]), np.block([a[0], 7]))


def test_odd_reflection_is_refused_by_name():
    with pytest.raises(ValueError, match="reflect_type"):
        dr.pad(arange(5, 4), 2, "reflect", reflect_type="odd")


PATTERNS = [
    ("a b c -> c a b", {}),
    ("a b c -> (c a) b", {}),
    ("a (b p) c -> a b (c p)", {"p": 2}),
    ("(a p) (b q) c -> (a b) c p q", {"p": 2, "q": 3}),
    ("a ... -> ... a", {}),
    ("a ... -> a (...)", {}),
    ("... c -> c ...", {}),
    ("a b c ... -> c b a ...", {}),
    ("a b c -> 1 a () (b c)", {}),
    ("a b c -> a r b c", {"r": 3}),
    ("a b c -> (a 2) (r b) c", {"r": 2}),
    ("a b c -> a b c", {"b": 6}),
    ("a b c -> a b c", {"b": 5}),
    ("a b -> b a", {}),
    ("a (b p) c -> a b p c", {}),
    ("a (b p) c -> a b p c", {"p": 4}),
    ("a b c -> a b", {}),
    ("a a c -> a c", {}),
    ("a b c -> a b c r", {}),
    ("a b c -> ((a b) c)", {}),
    ("a b c -> ... a b c", {}),
    ("a b c -> a b c", {"z": 1}),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("pattern", "sizes"), PATTERNS)
def test_rearrange_is_einops(pattern, sizes, kind):
    array = arange(4, 6, 5)
    try:
        expected = einops.repeat(array, pattern, **sizes)
    except einops.EinopsError:
        with pytest.raises(ValueError, match="pattern"):
            dr.rearrange(KINDS[kind](array), pattern, **sizes)
    else:
        assert_same(dr.rearrange(KINDS[kind](array), pattern, **sizes), expected)

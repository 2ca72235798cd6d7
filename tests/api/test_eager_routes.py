"""The eager calls that skip working out regions, against NumPy. The GPU's tests share the checks.

`put` moves an array to the device, and `get` brings a result back.
"""

import itertools

import numpy as np
import pytest

import draster as dr
from draster._api.namespace import manipulation
from draster._expr import replay
from draster._kernels import cpu
from draster._kernels.cpu import dispatch, parallel
from tests.support import arange, assert_same


def check_repeated_calls(side, put, get):
    whole = arange(4, side, side + 1, dtype="float32")
    placed = put(whole)
    for number in 0, 1, 2, 3, 0:
        for view in lambda x: x, lambda x: x[::-1].T:
            for call in (
                lambda xp, x: xp.pad(x, 2, constant_values=0.0),
                lambda xp, x: xp.pad(x, 2, constant_values=-0.0),
                lambda xp, x: xp.pad(x, [(1, 0), (2, 3)], "reflect"),
                lambda xp, x, value=np.float32(number): xp.pad(x, 1, constant_values=value),  # noqa: B008
                lambda xp, x: xp.roll(x, 5),
                lambda xp, x, shift=np.int64(number): xp.roll(x, shift, axis=1),  # noqa: B008
                lambda xp, x: xp.tile(x, (2, 1)),
                lambda xp, x: xp.repeat(x, 2, axis=1),
                lambda xp, x: xp.concat([x[1:], x[0]], axis=None),
                lambda xp, x: xp.fft.fftshift(x),
                lambda xp, x: xp.fft.ifftshift(x),
            ):
                assert_same(get(call(dr, view(placed[number]))), call(np, view(whole[number])))


def check_repeated_blocks(put, get):
    rng, whole = np.random.default_rng(0), arange(9, 3, 4)
    placed = put(whole)
    for rows, columns in (1, 4), (2, 2), (4, 1), (5, 6), (1, 31), (6, 7):
        # The first call has one array in every place, and no later one may inherit that.
        for choices in 1, 1, 2, 2, 9, 9, 9:
            picks = rng.integers(choices, size=(rows, columns)).tolist()
            result = dr.block([[placed[n] for n in row] for row in picks])
            assert_same(get(result), np.block([[whole[n] for n in row] for row in picks]))
        for _ in range(3):
            whole = rng.integers(1000, size=(rows, columns, 3, 4))
            result = dr.block([[put(x.copy()) for x in row] for row in whole])
            assert_same(get(result), np.block([list(row) for row in whole]))
        whole = arange(9, 3, 4)


def check_takes_and_repeats(seed, put, put_indices, get):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        shape = rng.choice([1, 2, 5, 16, 70], rng.integers(1, 4)).tolist()
        whole = arange(*shape, dtype=rng.choice(["uint8", "int16", "float32", "complex128"]))
        key = tuple(slice(None, None, int(rng.choice([1, 1, 1, -1, 2]))) for _ in shape)
        order = rng.permutation(len(shape)).tolist() if rng.random() < 0.3 else range(len(shape))
        x, placed = whole[key].transpose(*order), put(whole)[key].transpose(*order)
        axis = None if rng.random() < 0.2 else int(rng.integers(-x.ndim, x.ndim))
        extent = x.size if axis is None else x.shape[axis]

        size = [(), (0,), (1,), (7,), (300,), (3, 4)][rng.integers(6)]
        indices = np.asarray(rng.integers(-extent, extent, size))
        indices = indices.astype(rng.choice(["int32", "int64"] + ["int8"] * (extent < 128)))
        taken = dr.take(placed, put_indices(indices).T, axis=axis)
        assert type(taken) is type(placed) and taken.flags.c_contiguous
        assert_same(get(taken), np.take(x, indices.T, axis))

        counts = rng.integers(rng.choice([1, 4, 4, 50_000 // x.size + 2]), size=extent)
        repeated = dr.repeat(placed, put_indices(counts), axis=axis)
        assert_same(get(repeated), np.repeat(x, counts, axis))


def check_refusals(put, put_indices, get):
    x = arange(5, 3)
    for bad in 5, -6, 2**40, -(2**63):
        with pytest.raises(
            IndexError, match=f"index {bad} is out of bounds for axis 0 with size 5"
        ):
            dr.take(put(x), put_indices([0, bad, 1]), axis=0)
        assert_same(get(dr.take(put(x), put_indices([4, -5]), axis=0)), x[[4, -5]])
    with pytest.raises(TypeError, match="indices must be integers, not float64"):
        dr.take(put(x), put_indices([0.0]), axis=0)
    with pytest.raises(TypeError, match="repeats must be integers, not float64"):
        dr.repeat(put(x), put_indices([1.0, 2.0, 1.0]), axis=1)
    with pytest.raises(ValueError, match="negative"):
        dr.repeat(put(x), put_indices([2, -1, 1]), axis=1)
    with pytest.raises(ValueError, match="broadcast"):
        dr.repeat(put(x), put_indices([2, 1]), axis=1)
    for call in dr.take, dr.repeat:
        with pytest.raises(np.exceptions.AxisError):
            call(put(x), put_indices([0, 1]), axis=2)
        with pytest.raises(np.exceptions.AxisError):
            call(put(x), put_indices([0, 1]), axis=-3)


@pytest.mark.parametrize("side", [6, 300])
def test_repeated_calls_follow_their_input_and_arguments(side):
    check_repeated_calls(side, np.asarray, np.asarray)


def test_regions_that_threads_share_in_parts(monkeypatch):
    monkeypatch.setattr(parallel, "THREAD_BYTES", 2**10)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 3)
    monkeypatch.setattr(manipulation, "_FEW_ARRAYS", 0)
    x = arange(7, 90, 101)
    for call in (
        lambda xp: xp.pad(x, 1, "wrap"),
        lambda xp: xp.roll(x, (2, 1), axis=(0, 2)),
        lambda xp: xp.concat([x, x[..., :0], x[..., ::-40], x], axis=2),
        lambda xp: xp.stack([x, x[::-1].copy()], axis=1),
    ):
        assert_same(call(dr), call(np))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8", "S3"])
def test_stacking_planes_on_the_last_axis(monkeypatch, dtype):
    monkeypatch.setattr(parallel, "THREAD_BYTES", 2**10)
    monkeypatch.setattr(dispatch, "PLANNING_MOVES", 0)
    for count, length in itertools.product([2, 3, 4, 5], [1, 16, 35, 1001]):
        planes = arange(count, length, 2, dtype=dtype)
        for given in list(planes), list(planes[:, ::-1]), list(planes[..., 0]):
            assert_same(cpu.join(given, -1, stack=True), np.stack(given, -1))
            assert_same(cpu.join(given, -1, stack=False), np.concat(given, axis=-1))


def test_repeated_blocks_follow_each_input():
    check_repeated_blocks(np.asarray, np.asarray)


def test_a_repeated_call_builds_no_expression(monkeypatch):
    x, y = arange(2, 5, 4)
    dr.tile(x, 2)
    monkeypatch.delattr(replay.build, "from_array")
    assert_same(dr.tile(y, 2), np.tile(y, 2))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_small_arrays_come_out_as_lazy_ones_do(mode):
    x = arange(4, 5, dtype=">i2").T
    for call in lambda x: dr.pad(x, (7, 2), mode), lambda x: dr.roll(x, (1, -7), axis=(0, 1)):
        assert call(x).flags.c_contiguous
        assert_same(call(x), call(dr.asarray(x)).compute())


def test_modes_that_compute_are_refused_for_small_arrays_too():
    with pytest.raises(ValueError, match="mode 'mean' is not supported"):
        dr.pad(arange(3), 1, "mean")


def test_an_empty_block_of_a_narrower_dtype_sets_no_dtype():
    blocks = [arange(0, dtype="int8"), arange(3)]
    for _ in range(2):
        assert_same(dr.block(blocks), np.block(blocks))


@pytest.mark.parametrize("seed", range(4))
def test_random_takes_and_repeats(seed):
    check_takes_and_repeats(seed, np.asarray, np.asarray, np.asarray)


@pytest.mark.parametrize("axis", [0, 1])
def test_large_sources_that_are_not_contiguous(axis):
    rng, whole = np.random.default_rng(0), arange(301, 301)
    for x in whole[1:, 1:], whole[1:, 1:].T:
        for indices in rng.integers(300, size=5), rng.integers(300, size=400):
            assert_same(dr.take(x, indices, axis=axis), x.take(indices, axis))
        counts = rng.integers(3, size=300)
        assert_same(dr.repeat(x, counts, axis=axis), x.repeat(counts, axis))


def test_bad_indices_and_counts():
    check_refusals(np.asarray, np.asarray, np.asarray)

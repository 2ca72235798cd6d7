"""Indexing and assignment against NumPy's."""

import random

import numpy as np
import pytest

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same


def random_key(rng, shape):
    def entry(extent):
        def position():
            return rng.randint(-extent, extent - (rng.random() < 0.95 and extent > 0))

        def end():
            return rng.choice([None, rng.randint(-extent - 2, extent + 2)])

        return rng.choice(
            [
                position,
                lambda: slice(None),
                lambda: slice(end(), end(), rng.choice([None, 1, 2, 3, -1, -2])),
                lambda: slice(end(), end()),
                lambda: [position() for _ in range(rng.choice([0, 1, 2, 2, 2]))],
                lambda: np.array([[position()], [position()]]),
                lambda: np.array([rng.random() < 0.5 for _ in range(extent)], bool),
            ]
        )()

    key = [entry(extent) for extent in shape[: rng.randint(0, len(shape))]]
    for extra in rng.sample([None, None, ..., ..., True, np.False_, 0], rng.choice([0, 0, 1, 2])):
        key.insert(rng.randint(0, len(key)), extra)
    return key[0] if len(key) == 1 else tuple(key)


def random_cases(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        shape = [rng.choice([0, 1, 2, 3, 4, 5, 5, 6, 7]) for _ in range(rng.randint(0, 4))]
        yield rng, arange(*shape), random_key(rng, shape)


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_random_keys(make):
    for _, array, key in random_cases(1, 500):
        try:
            expected = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                make(array)[key]
        else:
            assert_same(make(array)[key], expected)


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_random_assignments(make):
    for rng, array, key in random_cases(2, 300):
        x, expected = make(array), array.copy()
        before = x[...]
        try:
            shape = array[key].shape
        except IndexError:
            with pytest.raises(IndexError):
                x[key] = 0
            continue
        value = -1 - arange(*shape[rng.choice([0, 0, 1, 9]) :])
        expected[key] = value
        x[key] = rng.choice([np.asarray, dr.asarray, stored])(value)
        assert_same(x, expected)
        assert_same(before, arange(*array.shape))
        assert_same(array, arange(*array.shape))


@pytest.mark.parametrize("key", [1.0, "a", [0.5], (0, 0, 0), slice(0.5, 1), slice(0, 1, 0), 2**70])
def test_bad_keys_raise_numpys_error(key):
    with pytest.raises((IndexError, TypeError, ValueError)) as expected:
        arange(3, 4)[key]
    with pytest.raises(expected.type):
        stored(arange(3, 4))[key]


def test_an_integer_apart_from_an_array_moves_the_new_axis_first():
    array = arange(3, 5, 6)
    assert stored(array)[1, :, [4, 0]].shape == (2, 5)
    assert_same(stored(array)[1, :, [4, 0]], array[1, :, [4, 0]])


def test_lazy_arrays_are_keys():
    array = arange(4, 5)
    x = stored(array)
    assert_same(x[x % 3 == 0], array[array % 3 == 0])
    assert_same(x[dr.asarray([3, 0]), dr.asarray(1) :], array[[3, 0], 1:])
    assert_same(x[dr.asarray(2)], array[2])


def test_assigning_to_stored_data_reads_nothing():
    array = arange(6, 8)
    x = stored(array)
    source = x._expr.source
    for target in (x, array):
        target[1:4, ::3] = -1
        target[[5, 0, 5]] = arange(3, 1)
        target[2] = target[1, ::-1]
        target[target > 30] = 0
        target[:, -1] += 100
    assert source.boxes_read == []
    assert_same(x, array)


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_assignment_takes_the_value_as_it_is_now(make):
    x, row = make(arange(2, 3)), np.full(3, 7, "int32")
    x[0] = row
    row[:] = 0
    between = x[0]
    x[0, 1] = 8
    x[1] = x[0]
    assert_same(between, np.full(3, 7, "int32"))
    assert x.tolist() == [[7, 8, 7], [7, 8, 7]]


@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_a_value_that_does_not_fit_changes_nothing(make):
    x = make(arange(2, 3))
    with pytest.raises(ValueError, match="broadcast"):
        x[0] = [1, 2]
    assert_same(x, arange(2, 3))


def planned(x, tmp_path, **options):
    return dr.plan(x, tmp_path / "out.zarr", compressor="none", **options)


def empty_zarr(tmp_path, shape, chunks):
    import zarr

    zarr.create_array(tmp_path / "in.zarr", shape=shape, chunks=chunks, dtype="int32")
    return dr.open(tmp_path / "in.zarr")


def test_a_shuffle_of_rows_has_about_a_task_a_chunk(tmp_path):
    x = empty_zarr(tmp_path, (200_000, 64), (1000, 64))
    order = np.random.default_rng(0).permutation(len(x))
    for shuffled in (x[order], dr.take(x, order, axis=0)):
        assert planned(shuffled, tmp_path, memory="32MiB").tasks <= 2 * 200
        assert len(shuffled.to_dask((1000, 64)).dask) <= 3 * 200


def test_windows_have_about_a_task_a_chunk(tmp_path):
    windows = dr.sliding_window_view(empty_zarr(tmp_path, (300, 256, 256), (1, 256, 256)), 48, 0)
    assert planned(windows, tmp_path, memory="256MiB").tasks <= 2 * 300
    assert len(windows.to_dask().dask) <= 3 * 300


def test_shuffles_and_windows_are_stored_right(tmp_path):
    array = arange(2000, 16)
    order = np.random.default_rng(0).permutation(len(array))
    x = stored(array, (10, 16))
    dr.store(dr.take(x, order, axis=0), tmp_path / "rows.npy", memory="1MiB", sync=False)
    dr.store(dr.sliding_window_view(x, 48, 0), tmp_path / "windows.npy", memory="1MiB", sync=False)
    assert_same(np.load(tmp_path / "rows.npy"), array[order])
    assert_same(
        np.load(tmp_path / "windows.npy"), np.lib.stride_tricks.sliding_window_view(array, 48, 0)
    )

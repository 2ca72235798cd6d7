"""The order of `shuffle`: frozen, invertible, the same from both back ends, and random."""

import hashlib
import itertools
import math

import numpy as np
import pytest

import draster as dr
from draster._kernels import reference_kernels
from draster._kernels.permutation import Permutation

LENGTHS = [1, 2, 3, 4096, 4097, 2**13, 2**13 + 1, 10**6 + 3, 2**32 + 1, 2**62 - 1, 2**62]


def order(seed, length):
    return Permutation(seed, length).apply(np.arange(length))


def assert_uniform(counts, expected=None):
    """Pearson's statistic must lie within 4.5 standard deviations of its mean, on either side."""
    counts = np.ravel(counts)
    expected = counts.mean() if expected is None else np.ravel(expected)
    freedom = len(counts) - 1
    cube = (((counts - expected) ** 2 / expected).sum() / freedom) ** (1 / 3)  # nearly normal
    assert abs(cube - 1 + 2 / (9 * freedom)) < 4.5 * math.sqrt(2 / (9 * freedom))


def test_the_order_never_changes():
    """Data sets that users have shuffled depend on these values. Never edit them."""
    assert dr.shuffle(np.arange(10), seed=0).tolist() == [1, 0, 4, 8, 3, 2, 9, 6, 5, 7]
    assert dr.shuffle(np.arange(10**5), seed=42)[:4].tolist() == [79157, 98333, 51403, 36307]
    digest = hashlib.sha256()
    for seed, length in itertools.product([0, 1, 2**64, 2**200 + 1], LENGTHS):
        positions = np.r_[: min(length, 5000), length // 2, length - 1]
        digest.update(Permutation(seed, length).apply(positions).astype("<i8").tobytes())
    assert digest.hexdigest() == "f9a93907f9015f607c2cd2b618d525d33e98c9404ec51b344a580d5de21bfb14"


@pytest.mark.parametrize("length", LENGTHS)
def test_compiled_code_equals_numpy_and_inverts(length):
    permutation = Permutation(7, length)
    positions = np.r_[np.random.default_rng(0).integers(length, size=1001), 0, length - 1]
    values = permutation.apply(positions)
    assert 0 <= values.min() <= values.max() < length
    assert np.array_equal(permutation.apply(values, inverse=True), positions)
    with reference_kernels():
        assert np.array_equal(permutation.apply(positions), values)
        assert np.array_equal(permutation.apply(values, inverse=True), positions)


@pytest.mark.parametrize("length", [0, 5, 4097, 5000, 2**14, 99991])
def test_every_position_is_taken_once(length):
    assert np.array_equal(np.sort(order(3, length)), np.arange(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_few_items_are_equally_likely(length):
    counts = dict.fromkeys(itertools.permutations(range(length)), 0)
    for seed in range(2400):
        counts[tuple(order(seed, length))] += 1
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("length", [64, 4097, 6000])
def test_positions_pairs_and_parity_over_consecutive_seeds(length):
    orders = np.array([order(seed, length) for seed in range(200)])
    sizes = np.bincount(np.arange(length) * 32 // length)
    bins = np.broadcast_to(np.arange(length) * 32 // length, orders.shape)
    # Within one order, the margins are fixed, so take few positions of each.
    for taken in (np.s_[:, : length // 32], np.s_[:, ::32]):
        assert_uniform(
            np.bincount((orders[taken] * 32 // length).ravel()), sizes * orders[taken].size / length
        )
    table = np.bincount((bins * 32 + orders * 32 // length).ravel())
    assert_uniform(table, np.outer(sizes, sizes) * 200 / length)
    # A weak Feistel network keeps pairs together that share their low or their high part.
    for lag in (1, 2, 63) if length == 64 else (1, 2, 64, 128):
        gaps = (orders[:, lag:] - orders[:, :-lag]) % length
        assert_uniform(np.bincount(gaps.ravel(), minlength=length)[1:])
    assert abs((orders == np.arange(length)).sum() - 200) < 4.5 * math.sqrt(200)
    assert abs(sum(map(cycles, orders)) / 200 - math.log(length) - 0.577) < 4.5 * 3 / math.sqrt(200)
    assert 65 < sum([cycles(each) % 2 for each in orders]) < 135


def cycles(order):
    lowest = np.arange(len(order))
    for _ in range(len(order).bit_length()):
        lowest, order = np.minimum(lowest, lowest[order]), order[order]
    return int((lowest == np.arange(len(order))).sum())


@pytest.mark.parametrize("length", [10**6, 2**25, 10**12])
def test_neighbours_in_one_long_order_are_unrelated(length):
    values = Permutation(0, length).apply(np.arange(2**17))
    others = Permutation(1, length).apply(np.arange(2**17))
    for digit in (lambda v: v * 32 // length, lambda v: v % 32):
        assert_uniform(np.bincount(digit(values[::2]) * 32 + digit(values[1::2])))
        assert_uniform(np.bincount(digit(values) * 32 + digit(others)))

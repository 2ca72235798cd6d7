import random

import ml_dtypes
import numpy as np
import pytest

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same


def test_overlapping_views_copy_as_if_through_a_temporary():
    rng = random.Random(0)

    def window(extent):
        step = rng.choice([1, 1, 2, 3])
        start = rng.randint(0, 40 - 1 - (extent - 1) * step)
        return slice(start, start + (extent - 1) * step + 1, step)

    for _ in range(300):
        n, flip, turn = rng.randint(1, 13), rng.choice([1, -1]), rng.choice([(0, 1), (1, 0)])
        to, start = (window(n), window(n)), (window(n), window(n))
        actual, expected = arange(40, 40), arange(40, 40)
        dr.copyto(actual[to], actual[start][::flip].transpose(turn))
        expected[to] = expected[start][::flip].transpose(turn).copy()
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", ["uint8", ">i4", ml_dtypes.bfloat16, "U3", "datetime64[D]"])
@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (3, 4), (1, 1, 3, 4)])
def test_the_source_is_broadcast(dtype, shape):
    src = (arange(*shape) + np.int32(1)).astype(dtype)
    for given in (src, stored(src)):
        actual, expected = np.zeros((4, 3), dtype).T, np.zeros((4, 3), dtype).T
        dr.copyto(actual, given)
        np.copyto(expected, src)
        assert_same(actual, expected)


def test_other_dtypes_are_converted():
    dst = np.zeros(3, "float32")
    dr.copyto(dst, arange(3, dtype=">i2"))
    assert dst.tolist() == [0, 1, 2]
    dr.copyto(dst, 7)
    assert dst.tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("dst", "src", "error"),
    [
        (arange(3), arange(4), ValueError),
        (arange(3), arange(2, 3), ValueError),
        (arange(3), np.ones(3), TypeError),
        (np.broadcast_to(arange(3), (2, 3)), arange(3), ValueError),
        ([0, 1, 2], arange(3), TypeError),
        (dr.asarray(arange(3)), arange(3), TypeError),
        (arange(3).astype(object), arange(3).astype(object), TypeError),
        (arange(3), np.ma.masked_less(arange(3), 1), TypeError),
    ],
)
def test_refusals(dst, src, error):
    with pytest.raises(error):
        dr.copyto(dst, src)

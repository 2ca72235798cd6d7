"""Which CPU kernel a region of a few MiB gets, and how threads share it."""

import math

import numpy as np
import pytest

from draster._kernels import cpu
from draster._kernels.cpu import dispatch
from tests.support import assert_same


def swapped(*shape):
    """Return random items with the two middle axes swapped, and the region that copies them."""
    values = np.random.default_rng(0).integers(2**32, size=math.prod(shape), dtype="u4")
    view = values.reshape(shape).swapaxes(1, 2)
    return view, dispatch.spec_of(view.shape, view.strides, view.copy().strides, 4)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("shape", "by_tiles"),
    [
        ((2, 2**12, 9, 16), True),
        ((1, 263, 251, 21), True),
        ((3, 16, 1501, 17), False),
        ((19, 64, 17, 64), False),
    ],
)
def test_short_runs_go_by_tiles_if_many_lie_between_neighbours(shape, by_tiles, threads):
    view, spec = swapped(*shape)
    assert spec.splits_lines() == by_tiles
    assert_same(cpu.contiguous(view, threads), view.copy())


def test_threads_get_whole_rows_of_patches():
    view, spec = swapped(19, 64, 17, 64)
    starts = dispatch._split((spec,), 2)[:, 0, 1]
    assert len(set(starts)) == len(starts) > 2
    assert not (starts % view[0].nbytes).any()


def test_threads_share_tokens_and_not_heads():
    view, spec = swapped(2, 256, 16, 64)
    assert dispatch._split((spec,), 2)[:, 0, 1].max() < view[0, 0].nbytes

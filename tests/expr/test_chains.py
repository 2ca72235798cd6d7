"""Random chains against NumPy: eager, lazy, and box by box through a chunked source."""

import numpy as np
import pytest

import draster as dr
from draster._expr import build
from draster._expr.blocks import Limits, largest_block_bytes
from draster._expr.estimate import estimate
from draster._expr.evaluate import Evaluator
from draster._regions.box import Box, Grid
from draster._storage.source import Source
from tests.chains import random_chain
from tests.support import arange, assert_same


class Chunked(Source):
    """An array in memory that behaves as a stored one, and records what is read."""

    label = "test"

    def __init__(self, array, chunks, ranged=False):
        self.array, self.chunks, self.ranged = array, chunks, ranged
        self.shape, self.dtype = array.shape, array.dtype
        self.reads = []

    def read(self, box, out):
        self.reads.append(box)
        out[...] = self.array[box.slices]

    def fingerprint(self):
        return "test"

    def chunks_read(self):
        grid = Grid(self.shape, self.chunks)
        return sorted(position for box in self.reads for position in grid.touching(box))


def random_box(rng, shape):
    ends = [
        sorted(rng.integers(0, n, 2).tolist()) if rng.random() < 0.6 else (0, n - 1) for n in shape
    ]
    return Box(tuple(a for a, _ in ends), tuple(b + 1 for _, b in ends))


@pytest.mark.parametrize("batch", range(4))
def test_eager_and_lazy(batch):
    for seed in range(batch * 60, batch * 60 + 60):
        source, chain, expected = random_chain(seed)
        print(chain.description)
        assert_same(chain(source), expected)
        assert_same(chain(dr.asarray(source)).compute(), expected)


@pytest.mark.parametrize("batch", range(4))
def test_boxes_of_chunked_sources(batch):
    for seed in range(1000 + batch * 60, 1000 + batch * 60 + 60):
        rng = np.random.default_rng(seed)
        array, chain, expected = random_chain(seed, extent=int(rng.choice([12, 60])))
        print(chain.description)
        chunks = tuple(int(rng.integers(1 + n // 6, n + 2)) for n in array.shape)
        source = Chunked(array, chunks, ranged=rng.random() < 0.5)
        expr = chain(dr.Array(build.from_source(source)))._expr
        limits = Limits(
            block_bytes=int(rng.choice([512, 2**20])), max_rows=int(rng.choice([500, 2**16]))
        )
        box = random_box(rng, expr.shape)
        out = np.full(box.shape, -1, array.dtype)
        Evaluator(limits).fill(expr, box, out)
        assert_same(out, expected[box.slices])
        assert all(read.size * 4 <= largest_block_bytes(source, limits) for read in source.reads)
        assert estimate(expr, box, limits).cost > 0


@pytest.mark.parametrize(
    "chain",
    [
        lambda x: x[::17, 3:5],
        lambda x: x[5:, ::-11],
        lambda x: x[[50, 2, 31], :9],
        lambda x: x[[50, 2, 31], [1, 58, 30]],
        lambda x: dr.reshape(x, (-1,))[::61],
        lambda x: dr.reshape(x.T, (-1,))[55:70],
        lambda x: dr.concat([x[:4, :4], x[-4:, -4:]]),
        lambda x: dr.sliding_window_view(x[:20, :5], 7, 0),
    ],
)
def test_each_needed_chunk_is_read_once_and_no_other(chain):
    array = arange(60, 60)
    source = Chunked(array, (4, 5))
    expr = chain(dr.Array(build.from_source(source)))._expr
    out = np.empty(expr.shape, array.dtype)
    Evaluator(Limits()).fill(expr, Box.whole(expr.shape), out)
    assert_same(out, chain(array))
    rows, columns = np.divmod(out.ravel(), 60)
    assert source.chunks_read() == sorted({*zip(rows // 4, columns // 5, strict=True)})


def test_a_tangled_chain_is_cut_and_right():
    x = arange(1009, 613)
    lazy, expected = dr.asarray(x), x
    for _ in range(3):
        lazy, expected = dr.reshape(lazy.T, x.shape), expected.T.reshape(x.shape)
    assert_same(lazy.T.compute(), expected.T)


def test_a_very_deep_chain_pickles_and_computes():
    import pickle

    x = arange(3, 4)
    lazy, expected = dr.asarray(x), x
    for _ in range(1500):
        lazy, expected = dr.reshape(lazy.T, x.shape), expected.T.reshape(x.shape)
    assert_same(pickle.loads(pickle.dumps(lazy)).compute(), expected)

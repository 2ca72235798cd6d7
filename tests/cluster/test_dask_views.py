"""Where no data moves between chunks, a dask array's chunks are passed on, not copied."""

import gc

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback

import draster as dr
from draster.scheduling.graphs import arrays
from tests.support import arange, assert_same

X = arange(14, 6, 8)


def chunks_of(array):
    return dask.get(dict(array.dask), list(dask.core.flatten(array.__dask_keys__())))


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x: xp.permute_dims(x, (2, 0, 1)),
        lambda xp, x: xp.flip(x, axis=(0, 2)),
        lambda xp, x: xp.expand_dims(x, axis=1),
        lambda xp, x: xp.broadcast_to(x, (3, *x.shape)),
        lambda xp, x: xp.reshape(x, (-1, 8)),
        lambda xp, x: xp.reshape(x, (7, 2, 2, 3, 8)),
        lambda xp, x: xp.concat([x, xp.flip(x, axis=1)]),
        lambda xp, x: xp.stack([x, x], axis=2),
        lambda xp, x: xp.tile(x, (3, 1, 1)),
        lambda xp, x: xp.roll(x, 2, axis=0),
    ],
)
def test_chunks_are_views(call):
    x = da.from_array(X, (4, 6, 8)).persist()
    held = list(x.dask.values())
    result = call(dr, x)
    assert_same(result.compute(), call(np, X))
    assert all(any(np.shares_memory(a, b) for b in held) for a in chunks_of(result))


def test_a_pad_copies_only_the_chunks_at_the_ends():
    x = da.from_array(X, (4, 6, 8)).persist()
    result = dr.pad(x, ((1, 1), (0, 0), (0, 0)))
    assert_same(result.compute(), np.pad(X, ((1, 1), (0, 0), (0, 0))))
    kept = [any(a is b for b in x.dask.values()) for a in chunks_of(result)]
    assert kept == [False, True, True, False]


def test_a_tile_repeats_the_chunks_themselves():
    x = da.from_array(X, (4, 6, 8)).persist()
    held = list(map(id, chunks_of(x)))
    assert list(map(id, chunks_of(dr.tile(x, (3, 1, 1))))) == 3 * held


def test_a_pad_beside_many_chunks_copies_none():
    x = da.from_array(values := arange(40, 3), (4, 3)).persist()
    result = dr.pad(x, ((1, 1), (0, 0)))
    assert result.chunks == da.pad(x, ((1, 1), (0, 0))).chunks
    assert_same(result.compute(), np.pad(values, ((1, 1), (0, 0))))


@pytest.mark.parametrize("counts", [(2, 1, 1), (1, 3, 2), (2, 2, 1, 1), (1, 1, 10**6)])
def test_tiles_of_irregular_chunks(counts):
    x = da.from_array(X, ((4, 0, 9, 1), (1, 5), (8,)))
    part = dr.tile(x, counts)[..., :20]
    assert_same(part.compute(), np.tile(X, (*counts[:-1], min(counts[-1], 3)))[..., :20])


@pytest.mark.parametrize("chunks", [{0: (5, 9)}, {1: -1}, {0: (5, 0, 9)}, {0: (6, 8)}], ids=str)
def test_merging_whole_chunks(chunks):
    values = arange(14, 6, 300, dtype=">i4")
    x = da.from_array(values, ((4, 0, 1, 9), (1, 5), (290, 10)))
    result = dr.rechunk(x, chunks)
    assert all(result.chunks[axis] == x.rechunk(chunks).chunks[axis] for axis in chunks)
    expected = da.from_array(values, result.chunks)
    for ours, theirs in zip(chunks_of(result), chunks_of(expected), strict=True):
        assert_same(ours, theirs)


def test_views_still_fuse_and_are_forgotten_with_their_graph():
    x = da.from_array(X, (4, 6, 8))
    gc.collect()
    before = len(arrays._origins)
    turned = dr.permute_dims(x, (2, 1, 0))
    assert len(dr.permute_dims(turned, (1, 0, 2)).dask.layers) == 2
    del turned
    gc.collect()
    assert len(arrays._origins) == before


@pytest.mark.parametrize("chunks", [5, (-1, 2, 3), {1: 2}, ((1, 13), (6,), (3, 5))], ids=str)
def test_rechunk_gives_the_chunks_that_dask_gives(chunks):
    x = da.from_array(X, (4, 6, 8))
    result = dr.rechunk(x, chunks)
    assert result.chunks == x.rechunk(chunks).chunks
    assert_same(result.compute(), X)


@pytest.mark.parametrize("own", [(4, 6, 8), ((4, 10), 6, 3), ((4, 4, 2, 4), (6, 0), 8)], ids=str)
def test_a_rechunk_that_changes_nothing_adds_no_task(own):
    x = da.from_array(X, own)
    for chunks in x.chunks, 4, 8, [4, -1, 9], (4, 6, 3), {0: 4}, {-1: -1}, {0: 10, 1: 6}:
        result, expected = dr.rechunk(x, chunks), x.rechunk(chunks)
        assert [[n for n in along if n] for along in result.chunks] == [
            [n for n in along if n] for along in expected.chunks
        ]
        assert (result.name == x.name) == (result.chunks == x.chunks)
        result[0] = -1
        assert_same(x.compute(), X)


@pytest.mark.parametrize(
    "call", [lambda xp, x: xp.flip(x), lambda xp, x: xp.pad(x, ((1, 1), (0, 0), (0, 0)))]
)
def test_chunks_that_the_graph_holds_are_passed_on_by_one_task_each(call):
    lazy = da.from_array(X, (1, 6, 8)) + 1
    result, ran = call(dr, lazy.persist()), []
    with Callback(pretask=lambda key, *_: ran.append(key)):
        kept = result.persist(scheduler="sync")
    assert len(ran) == result.npartitions
    assert_same(kept.compute(), call(np, X + 1))
    assert result.name == call(dr, lazy).name
    assert len(dr.flip(result, axis=1).dask.layers) == 2


def test_a_lazy_array_is_stored_in_its_new_chunks(tmp_path):
    zarr.create_array(
        tmp_path / "a.zarr", data=X, chunks=(1, 6, 8), dimension_names=["t", "y", "x"]
    )
    lazy = dr.rechunk(dr.open(tmp_path / "a.zarr"), {"t": -1, "y": 4})
    assert isinstance(lazy, dr.Array)
    assert lazy.chunks == ((14,), (4, 2), (8,))
    dr.store(lazy, tmp_path / "b.zarr", sync=False)
    written = zarr.open_array(tmp_path / "b.zarr")
    assert written.chunks == (14, 4, 8)
    assert_same(written[...], X)

"""Dask arrays in and out, on dask's own schedulers."""

import collections
import itertools
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest

import draster as dr
from draster.scheduling.graphs import dependencies, shuffle
from tests.chains import random_chain
from tests.support import arange, assert_same


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def tiny_groups(monkeypatch):
    """Small arrays then take the routes of large ones, in several rounds."""
    monkeypatch.setattr(shuffle, "_GROUP_BYTES", (64, 256))
    monkeypatch.setattr(shuffle, "_RADIX", 3)
    monkeypatch.setattr(shuffle, "_VIEW_BYTES", 8)
    monkeypatch.setattr(dependencies, "_INLINE_BYTES", 0)


def random_chunks(rng, shape, most=4):
    """Irregular, and now and then of length zero."""
    cuts = [sorted(rng.integers(0, n + 1, rng.integers(0, most)).tolist()) for n in shape]
    pairs = zip(cuts, shape, strict=True)
    return tuple(tuple(np.diff([0, *along, n]).tolist()) for along, n in pairs)


def assert_blocks(array, expected):
    """Each chunk on its own: `compute` would hide one of the wrong shape."""
    assert isinstance(array, da.Array)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    places = list(np.ndindex(array.numblocks))
    blocks = dask.get(dict(array.dask), [(array.name, *place) for place in places])
    for block, where in zip(blocks, da.core.slices_from_chunks(array.chunks), strict=True):
        assert_same(block, expected[where])


def size_of(array):
    """The tasks that computing it takes, and the dependencies between them."""
    graph = dict(array.__dask_optimize__(array.dask, array.__dask_keys__()))
    return len(graph), sum(len(task.dependencies) for task in graph.values())


def unmade(array):
    """The same values, from tasks that are yet to run."""
    return array.map_blocks(np.copy, meta=array._meta)


def counted(values, chunks):
    calls = collections.Counter()

    def record(block, block_id):
        calls[block_id] += 1
        return block

    return da.from_array(values, chunks).map_blocks(record, meta=values), calls


@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed, tiny_groups):
    source, chain, expected = random_chain(seed, max_size=5000)
    rng = np.random.default_rng(seed)
    blocks = da.from_array(source, random_chunks(rng, source.shape, 6))
    x = dr.asarray(blocks)
    chunks = random_chunks(rng, expected.shape, 12 // max(2, expected.ndim))
    assert_blocks(chain(dr.asarray(unmade(blocks))).to_dask(chunks), expected)
    result = chain(x).to_dask(chunks)
    assert result.chunks == chunks
    assert_blocks(result, expected)
    assert_blocks(chain(x).to_dask(), expected)
    assert_same(chain(x).compute(), expected)
    assert_blocks(chain(dr.asarray(source)).to_dask(chunks), expected)


CALLS = {
    "permute_dims": lambda xp, x: xp.permute_dims(x, (2, 0, 1)),
    "matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "moveaxis": lambda xp, x: xp.moveaxis(x, 0, 2),
    "flip": lambda xp, x: xp.flip(x),
    "reshape": lambda xp, x: xp.reshape(x, (15, 16)),
    "squeeze": lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=1), axis=1),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (3, 10, 6, 4)),
    "broadcast_arrays": lambda xp, x: xp.broadcast_arrays(x[0], x)[0],
    "concat": lambda xp, x: xp.concat([x, arange(10, 6, 3), x.astype("i8")], axis=2),
    "stack": lambda xp, x: xp.stack([x, -x], axis=-1),
    "unstack": lambda xp, x: xp.unstack(x, axis=1)[4],
    "block": lambda xp, x: xp.block([[x, -x], [x + x, x]]),
    "roll": lambda xp, x: xp.roll(x, 7),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 3)),
    "repeat": lambda xp, x: xp.repeat(x, np.arange(6), axis=1),
    "take": lambda xp, x: xp.take(x, np.array([9, 0, 3, 3, -2]), axis=0),
    "take nothing": lambda xp, x: xp.take(x, np.zeros(0, int), axis=0),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, arange(10, 6, 4) * 7 % 6, axis=1),
    "pad": lambda xp, x: xp.pad(x, ((1, 19), (0, 2), (3, 0)), "wrap"),
    "one value": lambda xp, x: xp.reshape(x[3:4, 2:3, 1:2], ()),
    "from one value": lambda xp, x: xp.tile(xp.max(x), (2, 3)),
    "empty": lambda xp, x: xp.pad(xp.permute_dims(x[:0], (1, 0, 2)), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_functions_take_and_return_dask_arrays(name):
    values = arange(10, 6, 4)
    x = da.from_array(values, ((3, 3, 3, 1), (4, 2), (1, 3)))
    assert_blocks(CALLS[name](dr, x), CALLS[name](np, values))


def test_regions_patterns_and_packed_layouts():
    values = arange(2, 6, 4)
    x = da.from_array(values, (1, 4, 3))
    regions = [
        dr.Region((8, 6), dr.View(0, (1, 8)), dr.View(0, (6, 1))),
        dr.Region((5,), dr.View(40, (-3,)), dr.View(4, (2,))),
    ]
    for call in (
        lambda a: dr.raster([a], regions, shape=(10, 6), fill_value=-1),
        lambda a: dr.rearrange(a, "n (h p) w -> (n h) w p", p=3),
        lambda a: dr.mnn.pack(a),
    ):
        assert_blocks(call(x), call(values))


@pytest.mark.parametrize("dtype", [">f8", "M8[s]", "S3", [("a", "u1"), ("b", "<f4")], "?"])
def test_dtypes_move_bit_for_bit(dtype):
    values = arange(6, 7).astype(dtype)
    assert_blocks(dr.matrix_transpose(da.from_array(values, (4, 2))), values.T)


def test_chunks_follow_their_axes():
    x = da.zeros((10, 6, 4), chunks=((1, 5, 4), (4, 2), (4,)))
    assert dr.permute_dims(x, (1, 2, 0)).chunks == ((4, 2), (4,), (1, 5, 4))
    assert dr.flip(x, axis=0).chunks == ((4, 5, 1), (4, 2), (4,))
    assert dr.concat([x, x], axis=1).chunks == ((1, 5, 4), (4, 2, 4, 2), (4,))
    assert dr.stack([x, x]).chunks == ((1, 1), *x.chunks)
    assert dr.reshape(x, (10, 24)).chunks[0] == (1, 5, 4)
    assert dr.pad(x, ((1, 1), (0, 0), (0, 0))).chunks[0] == (2, 5, 5)
    assert dr.asarray(x).to_dask({1: -1}).chunks == ((1, 5, 4), (6,), (4,))
    rechunked = dr.asarray(x).to_dask((5, 3, 2))
    assert dr.matrix_transpose(rechunked).chunks == ((5, 5), (2, 2), (3, 3))


def test_a_wide_pad_keeps_chunks_small():
    x = da.zeros((3000, 3000), dtype="i4", chunks=500)
    assert dr.pad(x, ((0, 20_000), (0, 0)), "edge").chunksize == (500, 500)


def test_stored_arrays_follow_their_chunks(tmp_path):
    values = arange(64, 96, 96)
    dr.store(values, tmp_path / "a.zarr", chunks=(64, 8, 8))
    x = dr.open(tmp_path / "a.zarr")
    with dask.config.set({"array.chunk-size": "128KiB"}):
        result = x.to_dask()
    assert result.chunksize[0] == 64 and result.npartitions > 1
    assert not any(extent % 8 for extent in itertools.chain(*result.chunks))
    assert_blocks(result, values)


def test_a_stored_corner_turn_reads_each_chunk_once(tmp_path, tiny_groups, monkeypatch):
    values = arange(40, 16, 16)
    dr.store(values, tmp_path / "a.zarr", chunks=(1, 16, 16))
    x = dr.open(tmp_path / "a.zarr")
    kind, reads = type(x._expr.source), []
    read = kind.read
    monkeypatch.setattr(kind, "read", lambda s, box, out: (reads.append(box), read(s, box, out)))
    assert_blocks(x.to_dask((40, 2, 2)), values)
    assert sum(box.size for box in reads) == values.size


def test_upstream_tasks_run_once(tiny_groups):
    values = arange(24, 12, 12)
    x, calls = counted(values, (1, 12, 12))
    turned = dr.concat([dr.asarray(x), dr.flip(x)])
    for result in (turned.to_dask((48, 2, 3)), turned):
        calls.clear()
        assert_same(result.compute(), np.concat([values, np.flip(values)]))
        assert list(calls.values()) == [1] * 24


def splits_by_tasks(array):
    nodes = [node for key, node in array.dask.items() if key[0].startswith("draster-split")]
    assert nodes
    return any(node.dependencies for node in nodes)


@pytest.mark.parametrize("persisted", [False, True])
def test_fragments_survive_pickling(tiny_groups, persisted):
    values = arange(12, 8, 8)
    x = unmade(da.from_array(values, (1, 8, 8)))
    turned = dr.asarray(x.persist() if persisted else x).to_dask((12, 2, 2))
    assert any(name.startswith("draster-split") for name in turned.dask.layers)
    with ThreadPoolExecutor(1) as pool:  # the scheduler pickles every result all the same
        assert_same(turned.compute(scheduler="processes", pool=pool), values)


@pytest.mark.parametrize("persisted", [False, True])
def test_a_chunk_that_lies_in_one_fragment_is_an_array(monkeypatch, persisted):
    monkeypatch.setattr(shuffle, "_GROUP_BYTES", (2**16, 2**16))
    values = arange(80, 2**13)
    x = unmade(da.from_array(values, ((1,) * 64 + (16,), -1)))
    turned = dr.asarray(x.persist() if persisted else x).to_dask(((64, 16), 2**9))
    assert splits_by_tasks(turned) != persisted
    assert_blocks(turned, values)


def test_a_mapped_file_behind_a_corner_turn_is_no_target(tmp_path, tiny_groups):
    np.save(path := tmp_path / "a.npy", arange(12, 8, 8))
    x = da.stack([da.from_delayed(dask.delayed(m), m.shape, m.dtype) for m in np.load(path, "r")])
    turned = dr.asarray(x.persist()).to_dask((12, 2, 2))
    assert "stack" not in str(list(turned.dask.layers))
    with pytest.raises(ValueError, match="is the source"):
        dr.store(turned + 1, path, overwrite=True)


def test_blocks_that_a_stride_skips_are_not_computed():
    values = arange(100, 4)
    x, calls = counted(values, (2, 4))
    assert_same(dr.asarray(x)[::-25].to_dask(-1).compute(), values[::-25])
    assert sorted(calls) == [(12, 0), (24, 0), (37, 0), (49, 0)]


def test_a_corner_turn_is_not_quadratic():
    count = 400
    x = da.zeros((count, count * 2**15), chunks=(1, -1), dtype="f8")
    tasks, dependencies = size_of(dr.asarray(x).to_dask((-1, 2**15)))
    assert tasks < 80 * count and dependencies < 160 * count


def test_rows_in_a_random_order():
    values = arange(200_000, 64)
    order = np.random.default_rng(0).permutation(len(values))
    result = dr.take(da.from_array(values, (1000, 64)), order, axis=0)
    tasks, dependencies = size_of(result)
    assert result.chunksize == (1000, 64) and tasks < 4 * 200 and dependencies < 8 * 200
    assert_same(result.compute(), values[order])


def test_a_long_shuffle_takes_several_rounds(tiny_groups):
    values = arange(1600, 2)
    order = np.random.default_rng(0).integers(0, 1600, 2000)
    result = dr.take(da.from_array(values, (16, 2)), order, axis=0)
    assert sum(name.startswith("draster-split") for name in result.dask.layers) > 1
    assert size_of(result)[1] < 100 * 125 / 3
    assert_blocks(result, values[order])


def test_windows():
    x = da.zeros((300, 256, 256), dtype="i4", chunks=(1, 256, 256))
    assert size_of(dr.sliding_window_view(x, 48, axis=0))[0] < 2 * 300
    values = arange(30, 5)
    result = dr.sliding_window_view(da.from_array(values, (4, 5)), 9, axis=0)
    assert_blocks(result, np.lib.stride_tricks.sliding_window_view(values, 9, axis=0))


def test_a_tangle_becomes_a_round():
    values = arange(1009, 613)
    x = dr.asarray(da.from_array(values, (300, 300)))
    result = x.T.reshape(1009, 613).T.reshape(1009, 613).to_dask(300)
    assert any(name.startswith("draster-untangle") for name in result.dask.layers)
    assert_blocks(result, values.T.reshape(1009, 613).T.reshape(1009, 613))


def test_round_trips_collapse():
    x = da.from_array(arange(8, 9), (3, 4))
    assert dr.asarray(x).to_dask().name == dr.asarray(x).to_dask((3, 4)).name == x.name
    result = x
    for _ in range(11):
        result = dr.flip(dr.matrix_transpose(result))
    assert len(result.dask.layers) == len(x.dask.layers) + 1
    assert_blocks(result, np.flip(arange(8, 9).T))


def test_a_persisted_array_is_not_computed_again():
    x, calls = counted(arange(8, 9), (3, 4))
    kept = dr.flip(x).persist()
    calls.clear()
    assert_same(dr.flip(kept).compute(), arange(8, 9))
    assert not calls


def test_later_assignments_leave_the_wrapped_array_alone():
    x = da.from_array(arange(6), 2)
    wrapped = dr.asarray(x)
    x[0] = 9
    assert_same(wrapped[::-1].compute(), arange(6)[::-1])


def test_names_are_deterministic_and_tell_values_apart(tmp_path):
    x = da.from_array(arange(8, 8), 3)
    np.save(tmp_path / "a.npy", arange(8, 8))

    def names():
        return [
            dr.matrix_transpose(x).name,
            dr.flip(x).name,
            dr.pad(x, 1, constant_values=1).name,
            dr.pad(x, 1, constant_values=2).name,
            dr.take(x, [1, 5, 2], axis=0).name,
            dr.take(x, [1, 5, 3], axis=0).name,
            dr.asarray(x).to_dask(4).name,
            dr.asarray(x).astype("f4").to_dask(4).name,
            dr.asarray(x).astype("u4").to_dask(4).name,
            dr.asarray(arange(8, 8)).to_dask(4).name,
            dr.asarray(arange(8, 8) + 1).to_dask(4).name,
            (dr.open(tmp_path / "a.npy") + 1).to_dask(4).name,
            (dr.open(tmp_path / "a.npy") + 2).to_dask(4).name,
        ]

    first = names()
    assert first == names() and len(set(first)) == len(first)
    assert {dask.utils.key_split(name) for name in first} == {"draster-rearrange"}
    dr.store(arange(8, 8).T, tmp_path / "a.npy", overwrite=True)
    assert names()[-1] != first[-1]


def test_unknown_chunk_sizes_are_refused():
    x = da.arange(10, chunks=3)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dr.flip(x[x > 4])
    assert_blocks(dr.flip(x[x > 4].compute_chunk_sizes()), np.arange(9, 4, -1))


@pytest.mark.parametrize("chunks", [((3, 3), (4,)), (2, 2, 2), {2: 1}, (-2, 2), (np.nan, 2)])
def test_bad_chunks_are_refused(chunks):
    with pytest.raises(ValueError):
        dr.asarray(da.zeros((5, 4), chunks=2)).to_dask(chunks)


def test_chunks_that_belie_their_array_are_refused():
    x = da.from_array(arange(6, 6), 3)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), where"):
        dr.flip(x.map_blocks(lambda block: block[:2], dtype="i4")).compute()
    with pytest.raises(TypeError, match="holds float64"):
        dr.flip(x.map_blocks(lambda block: block / 2, meta=x._meta)).compute()
    with pytest.raises(TypeError, match="MaskedArray"):
        dr.flip(da.ma.masked_greater(x, 3))
    with pytest.raises(TypeError, match="references"):
        dr.flip(x.astype(object))


def test_a_graph_is_culled_if_dask_has_no_optimizer(monkeypatch):
    monkeypatch.delattr(da.Array, "__dask_optimize__")
    x, calls = counted(arange(8, 9), (2, 9))
    assert_same(dr.asarray(x)[:2, ::-1].compute(), arange(8, 9)[:2, ::-1])
    assert list(calls) == [(0, 0)]

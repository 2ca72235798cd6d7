"""Chunks that need no change are copied as they are encoded."""

import os
import random

import h5py
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr

import draster as dr
from draster._formats.zarr import sink
from draster._storage import chunked
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

DATA = arange(20, 30, 40) % 1000 + 1
CHUNKS = (4, 10, 16)
CODECS = [numcodecs.Zstd(1), numcodecs.Blosc("lz4", shuffle=-1), numcodecs.GZip(1)]


@pytest.fixture
def encoded(monkeypatch):
    """The number of items that are encoded anew."""
    sizes, encode = [], chunked.encode_batches
    for module in (chunked, sink):
        monkeypatch.setattr(
            module,
            "encode_batches",
            lambda data, *rest: sizes.append(data.size) or encode(data, *rest),
        )
    return lambda: sum(sizes)


def saved(path, data=DATA, chunks=CHUNKS, codec=CODECS[0], **options):
    zarr.create_array(path, data=data, chunks=chunks, zarr_format=2, compressors=codec, **options)
    return dr.open(path)


@pytest.mark.parametrize("codec", CODECS)
def test_into_shards_and_out_again(tmp_path, encoded, codec):
    x = saved(tmp_path / "a.zarr", codec=codec)
    dr.store(x, tmp_path / "b.zarr", chunks=CHUNKS, shards=(8, 30, 32), verify=True)
    opened = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/b.zarr"})
    assert_same(opened.result().read().result(), DATA)
    dr.store(dr.open(tmp_path / "b.zarr"), tmp_path / "c.zarr", zarr_format=2)
    assert (tmp_path / "c.zarr/4.2.2").read_bytes() == (tmp_path / "a.zarr/4.2.2").read_bytes()
    assert_same(zarr.open_array(tmp_path / "c.zarr")[...], DATA)
    assert encoded() == 0


def test_only_the_chunks_that_a_crop_cuts_are_encoded_and_hold_nothing_more(tmp_path, encoded):
    dr.store(saved(tmp_path / "a.zarr")[4:18, 10:], tmp_path / "b.zarr", chunks=CHUNKS)
    assert encoded() == 2 * 20 * 40
    result = zarr.open_array(tmp_path / "b.zarr")
    assert_same(result[...], DATA[4:18, 10:])
    result.resize((16, 20, 40))
    assert not result[14:].any()


def test_joins_and_stacks(tmp_path, encoded):
    parts = [saved(tmp_path / f"{n}.zarr", DATA + n) for n in range(3)]
    for name, chunks, axis in [("concat", CHUNKS, 0), ("concat", CHUNKS, 1), ("stack", None, 2)]:
        chunks, target = chunks or (4, 10, 1, 16), tmp_path / f"{name}{axis}.zarr"
        dr.store(getattr(dr, name)(parts, axis=axis), target, chunks=chunks)
        expected = getattr(np, name)([DATA + n for n in range(3)], axis=axis)
        assert_same(zarr.open_array(target)[...], expected)
    assert encoded() == 0


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_hdf5_chunks_into_zarr(tmp_path, encoded, zarr_format):
    data = arange(200, 128, 64)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=data, chunks=(32, 64, 64), compression="gzip", shuffle=True)
    dr.store(dr.open(tmp_path / "a.h5"), tmp_path / "b.zarr", zarr_format=zarr_format)
    assert_same(zarr.open_array(tmp_path / "b.zarr")[...], data)
    assert encoded() == 0


def test_a_shard_need_not_fit_the_budget(tmp_path):
    data = arange(64, 256, 256)
    x = saved(tmp_path / "a.zarr", data, (1, 64, 256))
    dr.store(x, tmp_path / "b.zarr", chunks=(1, 64, 256), shards=data.shape, memory="8MiB")
    assert_same(zarr.open_array(tmp_path / "b.zarr")[...], data)


@pytest.mark.parametrize("codec", CODECS)
def test_a_chunk_that_is_cut_short_is_not_copied(tmp_path, codec):
    x = saved(tmp_path / "a.zarr", codec=codec)
    os.truncate(path := tmp_path / "a.zarr/1.1.1", path.stat().st_size - 3)
    with pytest.raises(ValueError, match=r"1\.1\.1 is truncated or corrupt"):
        dr.store(x, tmp_path / "b.zarr")


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRASTER_SEEDS", "24"))))
def test_random_crops_joins_and_turns(tmp_path, seed):
    rng = random.Random(seed)
    chunks = [rng.choice([1, 2, 2, 3]) for _ in range(3)]
    shape, arrays, values = [rng.choice([2, 4, 6, 7]) for _ in range(3)], [], []
    for n in range(rng.randint(1, 3)):
        fill = rng.choice([0, 0, 7])
        values.append(arange(*shape) + 100 * n + 10)
        values[-1][: chunks[0], : chunks[1]] = fill  # which leaves chunks out
        arrays.append(saved(tmp_path / f"{n}.zarr", values[-1], chunks, fill_value=fill))
    axis, order = rng.randrange(3), rng.choice([(0, 1, 2), (0, 1, 2), rng.sample(range(3), 3)])
    steps = [rng.choice([1] * 8 + [2, -1]) for _ in range(3)]
    key = [
        slice(rng.choice([None, c, 1]), rng.choice([None, None, -1]), s)
        for c, s in zip(chunks, steps, strict=True)
    ]
    widths = [(rng.choice([0, c]), rng.choice([0, 1])) for c in chunks]
    x, expected = [
        xp.permute_dims(xp.pad(xp.concat(each, axis=axis)[tuple(key)], widths), order)
        for xp, each in [(dr, arrays), (np, values)]
    ]
    chunks = [chunks[a] for a in order]
    shards = rng.choice([None, [c * rng.randint(1, 3) for c in chunks]])
    dr.store(x, tmp_path / "o.zarr", chunks=chunks, shards=shards, sync=False)
    assert_same(zarr.open_array(tmp_path / "o.zarr")[...], expected)

"""Chunks that are unusual, far too large, or no longer what the opened metadata says."""

import gzip
import os
import struct
import tracemalloc

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import draster as dr
from draster._formats.registry import open_contents
from draster._regions.box import Box
from draster._storage.metadata import Metadata
from draster._storage.source import StaleSourceError
from tests.storage.boxes import assert_reads, batch_any_box, read, write
from tests.storage.seeded import served
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

DATA = arange(100)
DELTA = {"name": "numcodecs.delta", "configuration": {"dtype": "<i4"}}
SKIPPABLE = struct.pack("<II", 0x184D2A50, 3) + b"abc"
sized = numcodecs.Zstd().encode


@pytest.fixture(autouse=True)
def in_batches(monkeypatch):
    """A chunk that fails in a batch is read again on its own, so this covers both ways."""
    batch_any_box(monkeypatch)


def opened(path):
    return open_contents(path).arrays[""]


def unsized(data):
    """A zstd frame of one raw block that does not state its size, as a stream has."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_refused_in_little_memory(source):
    def refused():
        with pytest.raises(ValueError, match="0 is truncated or corrupt"):
            read(source)

    refused()  # imports take memory too
    assert peak_bytes(refused) < 2**22


STREAMS = {
    "two frames": ("zstd", lambda data: sized(data[:99]) + sized(data[99:])),
    "no size": ("zstd", unsized),
    "size, then none": ("zstd", lambda data: sized(data[:99]) + unsized(data[99:])),
    "skippable": ("zstd", lambda data: SKIPPABLE + sized(data) + SKIPPABLE),
    "empty frame": ("zstd", lambda data: sized(b"") + sized(data)),
    "two members": ("gzip", lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:])),
    "two of bz2": ("bz2", lambda data: b"".join(map(numcodecs.BZ2().encode, [data[:9], data[9:]]))),
}


@pytest.mark.parametrize("filters", [[], [numcodecs.Shuffle(1)]], ids=["alone", "filtered"])
@pytest.mark.parametrize(("name", "encode"), STREAMS.values(), ids=STREAMS)
def test_a_chunk_in_several_frames(tmp_path, name, encode, filters):
    options = {"zarr_format": 2, "filters": filters, "compressors": {"id": name}}
    array = zarr.create_array(tmp_path, data=DATA, **options)
    (tmp_path / "0").write_bytes(encode(DATA.tobytes()))
    assert_same(array[...], DATA)
    assert_reads(opened(tmp_path), DATA)
    for wrong in (arange(99), arange(101)):
        (tmp_path / "0").write_bytes(encode(wrong.tobytes()))
        with pytest.raises(ValueError, match="0 is truncated or corrupt"):
            read(opened(tmp_path))


@pytest.mark.parametrize("chain", ["alone", "checked", "left to zarr-python"])
@pytest.mark.parametrize("name", ["zstd", "gzip", "zlib", "bz2", "lzma", "lz4", "blosc"])
def test_a_chunk_is_not_inflated_far_past_its_size(tmp_path, name, chain):
    settings = {"preset": 0} if name == "lzma" else {}
    compressors = [{"name": f"numcodecs.{name}", "configuration": settings}]
    if chain == "checked":
        compressors.insert(0, {"name": "crc32c"})
    filters = [DELTA] * (chain == "left to zarr-python")
    zarr.create_array(tmp_path, data=DATA, filters=filters, compressors=compressors)
    (tmp_path / "c/0").write_bytes(
        numcodecs.get_codec({"id": name, **settings}).encode(bytes(2**23))
    )
    assert_refused_in_little_memory(opened(tmp_path))


@pytest.mark.parametrize("first", [sized, unsized])
def test_later_frames_count_towards_the_size(tmp_path, first):
    zarr.create_array(tmp_path, data=DATA)
    (tmp_path / "c/0").write_bytes(first(DATA.tobytes()) + sized(bytes(2**24)))
    assert_refused_in_little_memory(opened(tmp_path))


def test_a_chunk_in_a_nested_shard_is_not_inflated_far_past_its_size(tmp_path):
    for name, length in ("a", 100), ("b", 2**22):
        inner = codecs.ShardingCodec(
            chunk_shape=(length,), codecs=[codecs.BytesCodec(), codecs.ZstdCodec()]
        )
        serializer = codecs.ShardingCodec(chunk_shape=(length,), codecs=[inner])
        data = np.ones(length, "i4")
        zarr.create_array(
            tmp_path / name, data=data, chunks=(length,), serializer=serializer, compressors=None
        )
    os.replace(tmp_path / "b/c/0", tmp_path / "a/c/0")
    assert_refused_in_little_memory(opened(tmp_path / "a"))


@pytest.mark.parametrize("options", [{}, {"filters": [DELTA]}], ids=["ours", "theirs"])
def test_a_long_file_is_not_read_whole(tmp_path, no_cloud, options):
    zarr.create_array(tmp_path / "a.zarr", data=DATA, **options)
    os.truncate(tmp_path / "a.zarr/c/0", 2**26)
    assert_refused_in_little_memory(opened(tmp_path / "a.zarr"))
    with served(tmp_path) as url:
        assert_refused_in_little_memory(opened(f"{url}/a.zarr"))


@pytest.mark.parametrize("compressors", [[], [codecs.ZstdCodec()]], ids=["raw", "zstd"])
@pytest.mark.parametrize("entry", [(16, 2**26), (2**63, 400), (2**64 - 1, 400)])
def test_a_shard_index_is_not_believed(tmp_path, entry, compressors):
    serializer = codecs.ShardingCodec(
        chunk_shape=(100,),
        codecs=[codecs.BytesCodec(), *compressors],
        index_codecs=[codecs.BytesCodec()],
        index_location="start",
    )
    zarr.create_array(tmp_path, data=DATA, serializer=serializer, compressors=None)
    (tmp_path / "c/0").write_bytes(struct.pack("<2Q", *entry))
    os.truncate(tmp_path / "c/0", 2**27)
    assert_refused_in_little_memory(opened(tmp_path))


def text_array(path, words, **options):
    array = zarr.create_array(path, shape=(len(words),), dtype=str, **options)
    array[:] = words
    return array


def test_one_long_string_does_not_widen_its_whole_chunk(tmp_path):
    words = ["x" * 40_000] + ["ab"] * 999
    text_array(tmp_path / "a.zarr", words, chunks=(1000,))
    box = Box((0,), (10,))
    assert read(opened(tmp_path / "a.zarr"), box).tolist() == words[:10]
    assert peak_bytes(lambda: read(opened(tmp_path / "a.zarr"), box)) < 2**22
    dr.store(dr.open(tmp_path / "a.zarr"), tmp_path / "b.zarr", memory="128MiB", verify=True)
    assert zarr.open_array(tmp_path / "b.zarr")[:].tolist() == words


def test_strings_are_never_cut_short(tmp_path):
    array = text_array(tmp_path, ["a", "b"])
    source = opened(tmp_path)
    array[0] = "longer"
    with pytest.raises(StaleSourceError):
        read(source)
    array[0] = "a\0"
    with pytest.raises(ValueError, match="ends in NUL"):
        read(opened(tmp_path))


def test_strings_that_start_the_fill_value_are_stored(tmp_path):
    metadata = Metadata(fill_value="none", encoding={"text": True})
    path = write(tmp_path / "a.zarr", np.array(["n", "n"]), metadata=metadata)
    assert zarr.open_array(path)[:].tolist() == ["n", "n"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"chunks": (4, 2)}),
        ({}, {"shards": (4, 4)}),
        ({}, {"filters": [DELTA]}),
        ({"filters": [DELTA]}, {"filters": [DELTA, DELTA]}),
        ({}, {"filters": [codecs.TransposeCodec(order=(1, 0))]}),
        ({}, {"serializer": codecs.BytesCodec(endian="big")}),
        ({}, {"compressors": None}),
        ({}, {"data": arange(4, 4, dtype="f4")}),
        ({}, {"data": arange(2, 4)}),
        ({}, {"fill_value": 5}),
        ({}, {"chunk_key_encoding": {"name": "default", "separator": "."}}),
        ({"shards": (4, 4)}, {"shards": {"shape": (4, 4), "index_location": "start"}}),
        ({"zarr_format": 2}, {"zarr_format": 2, "order": "F"}),
        ({"zarr_format": 2}, {"zarr_format": 2, "filters": [numcodecs.Delta("<i4")]}),
    ],
)
def test_an_array_whose_metadata_has_changed_is_refused(tmp_path, before, after):
    common = {"data": arange(4, 4), "chunks": (2, 4), "overwrite": True}
    zarr.create_array(tmp_path, **common | before)
    x, source = dr.open(tmp_path), opened(tmp_path)
    zarr.create_array(tmp_path, **common | after)
    with pytest.raises(StaleSourceError):
        source.check_current()
    with pytest.raises(StaleSourceError):
        x.compute()


def test_the_reference_reads_a_chunk_at_a_time(tmp_path):
    data = np.random.default_rng(0).integers(256, size=(32, 2**20), dtype="u1")
    zarr.create_array(tmp_path, data=data, chunks=(1, 2**20), shards=(16, 2**20))
    reference, out = opened(tmp_path).reference(), np.empty_like(data)
    assert peak_bytes(lambda: reference.read(Box.whole(data.shape), out)) < 2**23
    assert_same(out, data)


def test_missing_times_with_no_fill_value_are_nat(tmp_path):
    zarr.create_array(tmp_path, shape=(2,), dtype="M8[s]", fill_value=None, zarr_format=2)
    assert np.isnat(read(opened(tmp_path))).all()


def test_a_type_that_zarr_python_lacks_is_its_own_reference(tmp_path):
    data = arange(4).astype(ml_dtypes.bfloat16)
    assert_reads(opened(write(tmp_path / "a.zarr", data)).reference(), data)

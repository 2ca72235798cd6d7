"""Arrays against zarr-python and TensorStore, in both directions."""

import json
import shutil

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
from zarr import codecs

import draster as dr
from draster._formats.registry import open_contents
from draster._formats.zarr.existing import Existing
from draster._formats.zarr.sink import ZarrSink
from draster._io.opening import open_folder
from draster._regions.box import Box
from draster._storage.codecs import Codecs
from draster._storage.metadata import Metadata
from tests.storage.boxes import assert_reads, make_writer, read, write
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

V2 = {"zarr_format": 2}
INNER = {"chunks": (4, 6, 4), "compressors": None}
LAYOUTS = {
    "default": {},
    "raw": {"compressors": None},
    "gzip": {"compressors": codecs.GzipCodec()},
    "blosc": {"compressors": codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")},
    "checksum": {"compressors": [codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()]},
    "transposed": {"filters": [codecs.TransposeCodec(order=(2, 0, 1))]},
    "transposed twice, raw": {
        "filters": [codecs.TransposeCodec(order=(2, 0, 1)), codecs.TransposeCodec(order=(0, 2, 1))],
        "compressors": None,
    },
    "sharded": {"shards": (4, 6, 8)},
    "sharded, raw": {"shards": (4, 6, 8), "compressors": None},
    "index first": {"shards": {"shape": (4, 6, 8), "index_location": "start"}},
    "sharded, transposed": {
        "shards": (4, 6, 8),
        "filters": [codecs.TransposeCodec(order=(1, 2, 0))],
    },
    "nested shards": {
        **INNER,
        "serializer": codecs.ShardingCodec(
            chunk_shape=(2, 6, 4), codecs=[codecs.ShardingCodec(chunk_shape=(1, 3, 2))]
        ),
    },
    "delta": {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "<i4"}}]},
    "lz4": {"compressors": [{"name": "numcodecs.lz4", "configuration": {}}]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v2": V2,
    "v2 raw F": {**V2, "compressors": None, "order": "F"},
    "v2 blosc F": {**V2, "compressors": numcodecs.Blosc(), "order": "F"},
    "v2 delta": {**V2, "filters": [numcodecs.Delta("<i4")], "compressors": numcodecs.Zlib()},
    "v2 nested": {**V2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}
DTYPES = ["?", "i1", "<u2", ">i4", "f2", ">f8", "c8", "M8[ns]", "m8[s]", "S5", "<U3", "i2,f8"]


def opened(path):
    return open_contents(path).arrays[""]


def saved(path, data, **options):
    options = {"chunks": (2, 3, 4), "fill_value": -1, **options}
    array = zarr.create_array(path, shape=data.shape, dtype=data.dtype, **options)
    array[...] = data
    return array


def with_holes():
    data = arange(7, 8, 9)
    data[:4, :6, :8] = data[6:, :3, :4] = -1
    return data


def sink_of(path):
    source = Existing(open_folder(path, sync=False)).arrays[""]
    return ZarrSink(source.folder, source.layout, new=False)


@pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
def test_reads_and_updates_what_zarr_python_wrote(tmp_path, options):
    data = with_holes()
    array = saved(tmp_path, data, **options)
    assert_reads(opened(tmp_path), data)

    sink = sink_of(tmp_path)
    for box, value in (Box(sink.unit, data.shape), 1000), (Box((0, 0, 0), sink.unit), 0):
        data[box.slices] = arange(*box.shape) + value
        sink.write(box, data[box.slices].copy())
    data[box.slices] = -1
    sink.write(box, data[box.slices].copy())
    assert_same(np.ascontiguousarray(array[...]), data)


@pytest.mark.parametrize("compressor", ["zstd", "blosc", "gzip", "none"])
@pytest.mark.parametrize("options", [{}, V2, {"shards": (4, 6, 8)}], ids=["v3", "v2", "sharded"])
def test_others_read_what_we_write(tmp_path, compressor, options):
    data, path = with_holes(), tmp_path / "a.zarr"
    metadata = Metadata(fill_value=-1)
    write(path, data, chunks=(2, 3, 4), metadata=metadata, compressor=compressor, **options)
    array = zarr.open_array(path)
    assert_same(array[...], data)
    assert (array.chunks, array.shards, array.fill_value) == ((2, 3, 4), options.get("shards"), -1)
    assert not (path / "c/0/0/0").exists() and not (path / "0.0.0").exists()
    spec = {"driver": "zarr" if options is V2 else "zarr3", "kvstore": f"file://{path}"}
    assert_same(tensorstore.open(spec).result().read().result(), data)
    names = [config["id"] for config in opened(path).metadata.compressor.configs]
    assert names == [compressor] * (compressor != "none")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(tmp_path, dtype, zarr_format):
    data = arange(5, 7).astype(dtype)
    for compressor in ("none", "blosc"):
        path = tmp_path / f"{compressor}.zarr"
        metadata = Metadata(fill_value=data[0, 3])
        write(path, data, metadata=metadata, zarr_format=zarr_format, compressor=compressor)
        array = zarr.open_array(path)
        assert_same(array[...].astype(dtype), data)
        assert array.fill_value == data[0, 3] == opened(path).metadata.fill_value
        assert_reads(opened(path), data, boxes=2)
    saved(tmp_path / "theirs", data, chunks=(2, 2), fill_value=None, zarr_format=zarr_format)
    assert_same(read(opened(tmp_path / "theirs")).astype(dtype), data)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_padded_and_big_endian_records_keep_their_values(tmp_path, zarr_format):
    data = arange(5, 7).astype(np.dtype([("a", "u1"), ("b", ">f8")], align=True))
    writer = make_writer(tmp_path / "a.zarr", data, chunks=(3, 4), zarr_format=zarr_format)
    writer.sinks[""].write(Box.whole(data.shape), data)
    writer.seal()
    assert read(writer.written()[""]).tolist() == data.tolist()
    assert zarr.open_array(tmp_path / "a.zarr")[...].tolist() == data.tolist()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_ml_dtypes_stay_themselves(tmp_path, name):
    data = (arange(4, 2) - 3).astype(getattr(ml_dtypes, name))
    path = write(tmp_path / "a.zarr", data, metadata=Metadata(zarr_format=2))
    assert_reads(opened(path), data)
    theirs = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()
    assert theirs.dtype.name == name
    assert np.array_equal(theirs.read().result().astype("f4"), data.astype("f4"))
    with pytest.raises(TypeError, match=f"Zarr 2 has no {name} type"):
        make_writer(path, data, zarr_format=2)


def test_a_type_that_zarr_lacks_is_refused(tmp_path):
    for dtype in (np.longdouble, [("w", ml_dtypes.bfloat16)], [("v", "f4", (3,))]):
        with pytest.raises(TypeError, match="Zarr 3 has no"):
            make_writer(tmp_path / "a.zarr", np.zeros(3, dtype))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressor", ["none", "zstd"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_arrays(tmp_path, shape, compressor, zarr_format):
    data = np.full(shape, 7, "i2")
    path = write(tmp_path / "a.zarr", data, zarr_format=zarr_format, compressor=compressor)
    assert_same(zarr.open_array(path)[...], data)
    assert_reads(opened(path), data)


@pytest.mark.parametrize("compressor", ["none", "zstd"])
def test_chunks_larger_than_the_buffer(tmp_path, compressor):
    data = arange(3, 500, 700)
    path = write(tmp_path / "a.zarr", data, chunks=(2, 400, 600), compressor=compressor)
    assert_same(zarr.open_array(path)[...], data)
    assert_reads(opened(path), data)


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (3, 2)},
        {"chunks": (3, 2), "shards": (3, 300)},
        {"chunks": (3, 2), "compressor": "none"},
        {"chunks": (1, 6), "compressor": "none"},
    ],
    ids=str,
)
def test_many_tiny_chunks_along_an_axis(tmp_path, options):
    data = arange(3, 401)
    data[:, 30:50] = data[:, -5:] = 0
    path = write(tmp_path / "a.zarr", data, **options)
    assert_same(zarr.open_array(path)[...], data)
    assert_reads(opened(path), data)


def test_only_the_very_bits_of_the_fill_value_are_left_out(tmp_path):
    data = np.array([0.0, -0.0, 0.0, 0.0, 0.0, 0.0], "f4")
    path = write(tmp_path / "a.zarr", data, chunks=(3,))
    assert [file.name for file in (path / "c").iterdir()] == ["0"]
    assert_same(zarr.open_array(path)[...], data)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_strings_of_varying_length(tmp_path, zarr_format):
    words = ["a", "", "café au lait", "?", "?"]
    options = {"chunks": (2,), "fill_value": "?", "zarr_format": zarr_format}
    zarr.create_array(tmp_path / "a", shape=(5,), dtype=str, **options)[:] = words
    source = opened(tmp_path / "a")
    assert_reads(source, np.array(words))
    path = tmp_path / "b.zarr"
    write(path, read(source), metadata=source.metadata, zarr_format=5 - zarr_format)
    array = zarr.open_array(path)
    assert array.dtype.kind == "T"
    assert array[...].tolist() == words


@pytest.mark.parametrize("target_format", [2, 3])
@pytest.mark.parametrize("source_format", [2, 3])
def test_metadata_carries_over(tmp_path, source_format, target_format):
    attrs = {"units": "K", "nested": {"a": [1, 2.5, None]}}
    options = {
        2: {
            "compressors": numcodecs.Blosc("lz4", 7, 2),
            "attributes": {**attrs, "_ARRAY_DIMENSIONS": ["t", "y", "x"]},
        },
        3: {
            "compressors": codecs.BloscCodec(cname="lz4", clevel=7, shuffle="bitshuffle"),
            "attributes": attrs,
            "dimension_names": ["t", "y", "x"],
        },
    }
    data = arange(4, 4, 4)
    saved(tmp_path / "a", data, zarr_format=source_format, **options[source_format])
    theirs = saved(tmp_path / "b", data, zarr_format=target_format, **options[target_format])
    metadata = opened(tmp_path / "a").metadata
    assert (metadata.dims, metadata.attrs) == (("t", "y", "x"), attrs)
    path = tmp_path / "c.zarr"
    write(path, data, chunks=(2, 3, 4), metadata=metadata, zarr_format=target_format)
    assert zarr.open_array(path).metadata.to_dict() == theirs.metadata.to_dict()


def test_a_compressor_without_a_version_3_name_carries_over(tmp_path):
    metadata = Metadata(compressor=Codecs(({"id": "zlib", "level": 3},)), zarr_format=3)
    path = write(tmp_path / "a.zarr", arange(9), metadata=metadata)
    assert_same(zarr.open_array(path)[...], arange(9))
    assert opened(path).metadata.compressor == metadata.compressor


@pytest.mark.parametrize("name", ["default", "raw", "gzip", "blosc", "sharded", "delta"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "another array's"])
def test_a_bad_chunk_is_an_error_that_names_it(tmp_path, name, damage):
    saved(tmp_path / "a", arange(7, 8, 9), **LAYOUTS[name])
    chunk = tmp_path / "a/c/1/0/1"
    if damage == "another array's":
        options = {**LAYOUTS[name], "chunks": (2, 3, 2), "shards": None}
        saved(tmp_path / "b", arange(7, 8, 9), **options)
        shutil.copy(tmp_path / "b/c/1/0/1", chunk)
    else:
        chunk.write_bytes(chunk.read_bytes()[: -3 if damage == "cut" else 0])
    with pytest.raises(ValueError, match="c/1/0/1 is truncated or corrupt"):
        read(opened(tmp_path / "a"))


def test_a_removed_array_is_not_read_as_fill(tmp_path):
    saved(tmp_path / "a", arange(4, 4, 4))
    source = opened(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(FileNotFoundError, match=r"zarr\.json"):
        read(source)


def test_the_fingerprint_follows_the_chunks(tmp_path):
    array = saved(tmp_path, arange(4, 4, 4), compressors=None)
    before = opened(tmp_path).fingerprint()
    assert opened(tmp_path).fingerprint() == before
    array[3, 3, 3] = 0
    assert opened(tmp_path).fingerprint() != before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [1] * 65}, "the limit is 64"),
        ({"shape": [2**40] * 3}, "the limit is"),
        ({"shape": [4, -4, 4]}, "not a shape"),
        ({"chunks": [0, 1, 1]}, "do not fit"),
        ({"dtype": "what"}, "Zarr metadata"),
        ({"compressor": {"id": "what"}}, "what"),
        ({"filters": [{"id": "pickle"}]}, "would run code"),
        ({"dimension_separator": "/../"}, "not a separator"),
    ],
)
def test_bad_metadata_is_refused_by_name(tmp_path, change, message):
    saved(tmp_path, arange(4, 4, 4), **V2)
    document = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps({**document, **change}))
    with pytest.raises(ValueError, match=message) as caught:
        opened(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_a_chunk_too_large_for_its_compressor_is_refused(tmp_path):
    data = np.broadcast_to(np.uint8(1), 2**31)
    with pytest.raises(ValueError, match="too large for blosc"):
        make_writer(tmp_path / "a.zarr", data, chunks=data.shape, compressor="blosc")


def test_a_frame_that_states_a_huge_size_allocates_nothing(tmp_path):
    saved(tmp_path, arange(2, 3, 4))
    (tmp_path / "c/0/0/0").write_bytes(b"\x28\xb5\x2f\xfd\xe0" + (2**50).to_bytes(8, "little"))
    with pytest.raises(ValueError, match=f"holds {2**50:,} bytes"):
        read(opened(tmp_path))


def test_oversized_metadata_is_not_read(tmp_path):
    with open(tmp_path / "zarr.json", "wb") as file:
        file.truncate(2**33)
    with pytest.raises(ValueError, match="the limit for metadata"):
        opened(tmp_path)


def test_a_region_needs_an_array_and_whole_chunks(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        sink_of(tmp_path / "absent")
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="is not one"):
        sink_of(tmp_path / "empty")
    saved(tmp_path / "a", arange(4, 4, 4))
    sink = sink_of(tmp_path / "a")
    with pytest.raises(ValueError, match="whole chunks"):
        sink.write(Box((0, 0, 0), (1, 3, 4)), arange(1, 3, 4))


@pytest.mark.parametrize("level", [-1, 0, 9])
def test_a_gzip_level_carries_over(tmp_path, level):
    data, compressor = arange(4000) % 7, {"id": "gzip", "level": level}
    zarr.create_array(tmp_path / "a.zarr", data=data, zarr_format=2, compressors=compressor)
    dr.store(dr.open(tmp_path / "a.zarr"), tmp_path / "b.zarr")
    assert_same(zarr.open_array(tmp_path / "b.zarr")[...], data)
    assert ((tmp_path / "b.zarr/0").stat().st_size > data.nbytes) == (level == 0)

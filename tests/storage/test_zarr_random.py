"""Random stores over zarr-python's range of options, in both directions."""

import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

import draster as dr
from draster._formats.registry import open_contents
from draster._regions.box import Box
from tests.storage.boxes import batch_any_box, random_box, read
from tests.storage.seeded import SEEDS, pick, random_values
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = [
    *["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"],
    *["M8[ns]", "M8[2D]", "m8[s]", "S3", "U2", "V3", "T", "T", "i2,f8", "u1,S2,>i4"],
]
COMPRESSORS = ["zstd", "gzip", "zlib", "bz2", "lzma", "lz4", "blosc"]
CHECKSUMS = ["crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"]


def named(name, **configuration):
    return {"name": name, "configuration": configuration}


def some(rng, make, most=2):
    return [make() for _ in range(rng.integers(most + 1))]


def byte_config(rng):
    name = pick(rng, COMPRESSORS * 2 + CHECKSUMS)
    settings = {
        "lzma": pick(rng, [{"preset": 0}, {"format": 2, "preset": 0}]),
        "blosc": {"cname": pick(rng, ["lz4", "zstd", "zlib"]), "shuffle": pick(rng, [-1, 0, 1, 2])},
        "zstd": {"checksum": pick(rng, [False, True])},
    }
    return {"id": name, **settings.get(name, {})}


def filter_configs(rng, dtype):
    choices = []
    if dtype.kind in "iu":
        choices += [{"id": "delta", "dtype": dtype.str}]
        choices += [{"id": "astype", "encode_dtype": "<i8", "decode_dtype": dtype.str}]
    if dtype.kind == "f" and dtype.isnative:
        choices += [{"id": "bitround", "keepbits": 5}]
        choices += [{"id": "quantize", "digits": 2, "dtype": dtype.str}]
        scale = {"offset": 1, "scale": 10, "dtype": dtype.str, "astype": "<i4"}
        choices += [{"id": "fixedscaleoffset", **scale}]
    if dtype.kind == "b":
        choices += [{"id": "packbits"}]
    return [pick(rng, choices)] if choices and rng.random() < 0.4 else []


def from_numcodecs(config):
    settings = {key: value for key, value in config.items() if key != "id"}
    return named(f"numcodecs.{config['id']}", **settings)


def byte_codec(rng):
    shuffle = pick(rng, ["noshuffle", "shuffle", "bitshuffle"])
    own = [
        named("zstd", level=1, checksum=pick(rng, [False, True])),
        named("gzip", level=pick(rng, [0, 5])),
        named("blosc", cname="lz4", clevel=3, shuffle=shuffle, typesize=2, blocksize=0),
        {"name": "crc32c"},
    ]
    return pick(rng, own) if rng.random() < 0.7 else from_numcodecs(byte_config(rng))


def version_3_codecs(rng, dtype, cells):
    """`cells` are the shapes of the shards within shards, and last of the chunks."""
    order = rng.permutation(len(cells[0])).tolist()
    if len(cells) == 1:
        codecs = some(rng, lambda: named("transpose", order=rng.permutation(order).tolist()))
        codecs += map(
            from_numcodecs,
            filter_configs(rng, dtype.newbyteorder("=")) if dtype.kind != "T" else [],
        )
        endian = pick(rng, ["little", "little", "big"])
        codecs.append(named("vlen-utf8") if dtype.kind == "T" else named("bytes", endian=endian))
        return codecs + some(rng, lambda: byte_codec(rng))
    index = [named("bytes", endian=pick(rng, ["little"] * 5 + ["big"]))]
    sharding = named(
        "sharding_indexed",
        chunk_shape=cells[1],
        codecs=version_3_codecs(rng, dtype, cells[1:]),
        index_codecs=index + some(rng, lambda: {"name": "crc32c"}, 1),
        index_location=pick(rng, ["start", "end"]),
    )
    return [sharding, byte_codec(rng)] if rng.random() < 0.15 else [sharding]


def random_array(rng, path):
    dtype = np.dtype(pick(rng, DTYPES))
    if dtype.kind != "T" and rng.random() < 0.3:
        dtype = dtype.newbyteorder(">")
    ndim = pick(rng, [0, 1, 1, 2, 2, 2, 3])
    shape = tuple(pick(rng, [0, *range(1, 7 - ndim)] + [3, 4, 5] * 3) for _ in range(ndim))
    cells = [rng.integers(1 + (ndim > 2), 4, ndim).tolist()]
    options = {"shape": shape, "dtype": dtype}
    if rng.random() < 0.7:
        fills = [random_values(rng, (), dtype)[()]]
        options["fill_value"] = pick(rng, fills + [np.nan, -np.inf, -0.0] * (dtype.kind in "fc"))
    separator = pick(rng, "./")
    if rng.random() < 0.4:
        configs = [{"id": "vlen-utf8"}] if dtype.kind == "T" else filter_configs(rng, dtype)
        extras = [byte_config(rng), {"id": "base64"}, {"id": "shuffle", "elementsize": 1}]
        configs += some(rng, lambda: pick(rng, extras), 1)
        return zarr.create_array(
            path,
            **{"fill_value": None} | options,
            zarr_format=2,
            chunks=cells[0],
            order=pick(rng, "CF"),
            filters=[numcodecs.get_codec(config) for config in configs],
            compressors=pick(rng, [None, *[numcodecs.get_codec(byte_config(rng))] * 3]),
            chunk_key_encoding={"name": "v2", "separator": separator},
        )
    for _ in range(pick(rng, [0, 0, 0, 1, 1, 2]) if ndim else 0):
        cells.insert(0, (cells[0] * rng.integers(1, 3, ndim)).tolist())
    return zarr.create(
        store=path,
        **options,
        chunk_shape=cells[0],
        codecs=version_3_codecs(rng, dtype, cells),
        chunk_key_encoding=(pick(rng, ["default", "v2"]), separator),
    )


def written_by_zarr_python(rng, path):
    """Draw until zarr-python can write a case and read it back."""
    for _ in range(20):
        try:
            array = random_array(rng, path)
            for box in [Box.whole(array.shape)] * pick(rng, [0, 1]) if array.size else []:
                array[...] = random_values(rng, box.shape, array.dtype)
            for _ in range(rng.integers(3) if array.size else 0):
                box = random_box(rng, array.shape)
                array[(*box.slices, ...)] = random_values(rng, box.shape, array.dtype)
            return values_of(path)
        except (ValueError, TypeError, KeyError, RuntimeError, NotImplementedError):
            shutil.rmtree(path, ignore_errors=True)
    pytest.fail("zarr-python refused every case")


def values_of(path):
    array = zarr.open_array(path, mode="r")
    values = array[...]
    return np.asarray(values, object if array.dtype.kind == "T" else array.dtype)


def assert_equal(actual, expected):
    """Equal bit for bit, but for the byte order and the width of strings that vary."""
    assert actual.shape == expected.shape
    if expected.dtype.hasobject:
        assert actual.tolist() == expected.tolist()
    else:
        little = (values.astype(values.dtype.newbyteorder("<")) for values in (actual, expected))
        assert_same(*little)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_stores_agree_with_zarr_python(tmp_path, seed, monkeypatch):
    batch_any_box(monkeypatch, seed % 3)
    rng, path = np.random.default_rng(seed), tmp_path / "a.zarr"
    expected = written_by_zarr_python(rng, path)
    source = open_contents(path).arrays[""]
    source.check_current()
    reference = source.reference()
    assert reference is not source or (source.dtype.kind == "V" and source.layout.zarr_format == 3)
    boxes = [random_box(rng, source.shape) for _ in range(3 if expected.size else 0)]
    for box in [Box.whole(source.shape), *boxes]:
        assert_equal(read(source, box), box.of(expected))
    assert_equal(read(reference, box), box.of(expected))

    options = {
        "zarr_format": pick(rng, [None, 2, 3]),
        "compressor": pick(rng, [None, None, "none", "zstd", "gzip", "blosc"]),
    }
    if expected.ndim and rng.random() < 0.5:
        options["chunks"] = tuple(rng.integers(2, 5, expected.ndim).tolist())
        # zarr-python cannot read shards of records, even its own.
        if options["zarr_format"] != 2 and expected.dtype.kind != "V" and rng.random() < 0.5:
            options["shards"] = tuple(2 * extent for extent in options["chunks"])
    target = tmp_path / "b.zarr"
    dr.store(dr.open(path), target, sync=False, **options)
    assert_equal(values_of(target), expected)
    for document in [*target.glob("zarr.json"), *target.glob(".z*")]:
        json.loads(document.read_bytes(), parse_constant=pytest.fail)

"""Codecs, checksums and chunks, as other libraries read them."""

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from zarr import codecs

import draster as dr
from tests.api.encoded import (
    X,
    by_tensorstore,
    chain,
    dataset,
    filters,
    store,
    stored_codecs,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("compressor", "name", "settings"),
    [
        ("zstd:9", "zstd", {"level": 9}),
        (" ZSTD : -3 ", "zstd", {"level": -3}),
        ("Blosc:7:BitShuffle:lz4", "blosc", {"cname": "lz4", "clevel": 7}),
        ("gzip:6:shuffle", "gzip", {"level": 6}),
        (codecs.GzipCodec(level=2), "gzip", {"level": 2}),
        ([codecs.BloscCodec(clevel=1), codecs.Crc32cCodec()], "blosc", {"clevel": 1}),
        ([numcodecs.Shuffle(), numcodecs.Zstd(4)], "zstd", {"level": 4}),
        ({"name": "gzip", "configuration": {"level": 1}}, "gzip", {"level": 1}),
        ({"*": "zstd:2"}, "zstd", {"level": 2}),
    ],
)
def test_compressors_with_settings(compressor, name, settings, zarr_format):
    store(X, compressor=compressor, zarr_format=zarr_format, checksum=True, verify=True)
    assert settings.items() <= chain()[name].items()
    assert list(chain())[-1] == "crc32c"
    np.testing.assert_array_equal(values(), X)


def test_a_sharded_chain_opens_in_tensorstore():
    store(X, compressor="blosc:lz4:7:bitshuffle", checksum=True, chunks=4, shards=8)
    assert (chain()["blosc"]["shuffle"], chain()["blosc"]["typesize"]) == ("bitshuffle", 4)
    np.testing.assert_array_equal(by_tensorstore("o.zarr/").result().read().result(), X)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("o.zarr", {"compressor": "zstd:23"}, "a level up to 22"),
        ("o.zarr", {"compressor": "gzip:bitshuffle"}, "no setting 'bitshuffle'"),
        ("o.zarr", {"compressor": "zstd:1:2"}, "two settings"),
        ("o.zarr", {"compressor": "none:1"}, "takes nothing"),
        ("o.zarr", {"compressor": "lz4"}, "blosc:lz4"),
        ("o.zarr", {"compressor": 5}, "must be text"),
        ("o.zarr", {"compressor": {"v": "zstd"}}, "no array 'v'"),
        ("o.zarr", {"compressor": numcodecs.BitRound(3)}, "use keepbits"),
        ("o.zarr", {"compressor": numcodecs.Delta("i8")}, "does not suit t"),
        ("o.zarr", {"checksum": "no"}, "True or False"),
        ("o.zarr", {"keepbits": 24}, "from 0 to 23"),
        ("o.zarr", {"keepbits": 2.5}, "whole number"),
        ("o.zarr", {"keepbits": {"time": 3}}, "not coordinates"),
        ("o.zarr", {"keepbits": {"n": 3}}, "floating-point"),
        ("o.nc", {"compressor": {"t": "blosc:lz4"}}, "plugin for blosc"),
        ("o.safetensors", {"checksum": True}, "has no checksum"),
        ("o.safetensors", {"compressor": {"t": "zstd"}}, "has no compressor"),
    ],
)
def test_refusals(tmp_path, target, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        store(dataset(), target, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"compressor": "gzip"}, (True, 4, False)),
        ({"compressor": "gzip:9:noshuffle", "checksum": True}, (False, 9, True)),
        ({"compressor": [numcodecs.Shuffle(), numcodecs.Zlib(2)]}, (True, 2, False)),
        ({"checksum": True}, (False, None, True)),
    ],
)
def test_hdf5_filters(options, expected, dtype):
    x = (X - 200).astype(dtype)
    store(x, "o.h5", chunks=(5, 7), verify=True, **options)
    assert filters() == (*expected, x.tolist())
    store(dr.open("o.h5").T, "p.nc")
    assert filters("p.nc") == (*expected, x.T.tolist())
    with netCDF4.Dataset("p.nc") as file:
        np.testing.assert_array_equal(file["data"][...], x.T)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_netcdf_filters_go_to_zarr(dtype, zarr_format):
    x = np.tile(X, (8, 1)).astype(dtype)
    encoding = {"zlib": True, "complevel": 3, "fletcher32": True, "chunksizes": (128, 40)}
    xr.Dataset({"t": (("y", "x"), x)}).to_netcdf("a.nc", encoding={"t": encoding})
    store(dr.open_group("a.nc"), chunks=(128, 40), zarr_format=zarr_format)
    np.testing.assert_array_equal(xr.open_zarr("o.zarr").t, x)
    if dtype == "f4":  # numcodecs cannot shuffle eight bytes at a time with a checksum among them
        assert stored_codecs("o.zarr", "t") == stored_codecs("a.nc", "t")
    store(dr.open_group("a.nc"), chunks=(192, 8))
    assert list(chain("o.zarr/t")) == ["blosc", "crc32c"]
    np.testing.assert_array_equal(by_tensorstore("o.zarr/t/").result().read().result(), x)
    store(dr.open_group("a.nc"), "o.nc", checksum=False)
    assert filters("o.nc", "t") == (True, 3, False, x.tolist())


@pytest.mark.parametrize(
    "compressor",
    [numcodecs.Zstd(3), numcodecs.Blosc("lz4", 5, -1), numcodecs.GZip(2), numcodecs.Zlib()],
)
def test_codecs_are_equal_in_both_versions(compressor):
    zarr.create_array("a.zarr", data=X, zarr_format=2, compressors=compressor)
    store(dr.open("a.zarr"), zarr_format=3)
    store(dr.open("o.zarr"), "p.zarr", zarr_format=2)
    assert stored_codecs("a.zarr") == stored_codecs("o.zarr") == stored_codecs("p.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("first", "dtype"),
    [
        (numcodecs.Delta("<i4"), "i4"),
        (numcodecs.FixedScaleOffset(0, 100, "<f8", "<i2"), "f8"),
        (numcodecs.BitRound(9), "f4"),
        (numcodecs.Quantize(1, "<f4"), "f4"),
    ],
    ids=str,
)
def test_filters_stay_while_they_are_true(first, dtype, zarr_format):
    shuffle = numcodecs.Shuffle(2)
    zarr.create_array("a.zarr", data=X.astype(dtype), zarr_format=2, filters=[first, shuffle])
    x, expected = dr.open("a.zarr"), values("a.zarr")
    store(x.T, chunks=(7, 5), zarr_format=zarr_format)
    assert [name.split(".")[-1] for name in chain()] == [first.codec_id, "shuffle", "zstd"]
    np.testing.assert_array_equal(values(), expected.T)
    for change in (lambda a: a / 7e-3, lambda a: np.pad(a, 1, constant_values=100_001.37)):
        store(change(x), zarr_format=zarr_format)
        np.testing.assert_array_equal(values(), change(expected))
    store(x.astype("u2"), zarr_format=zarr_format)
    assert [name.split(".")[-1] for name in chain()] == ["shuffle", "zstd"]


def test_filters_that_would_lose_missing_chunks_are_left_out():
    packing = numcodecs.FixedScaleOffset(0, 100, "<f8", "<i2")
    options = {"zarr_format": 2, "filters": packing, "compressors": None, "fill_value": np.nan}
    zarr.create_array("a.zarr", shape=(8,), chunks=(4,), dtype="f8", **options)[:4] = 1.5
    store(dr.open("a.zarr"), chunks=8)
    assert list(chain()) == ["zstd"]
    np.testing.assert_array_equal(values(), values("a.zarr"))


def test_an_unknown_compressor_gives_the_default():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=X, compression="lzf")
    tifffile.imwrite("a.tif", X, compression="lzw")
    shard = codecs.ShardingCodec(
        chunk_shape=(4, 4), codecs=[codecs.BytesCodec(), codecs.ZstdCodec()]
    )
    turn = codecs.TransposeCodec(order=(1, 0))
    zarr.create_array("a.zarr", data=X, filters=turn, serializer=shard, compressors=None)
    for source in ("a.h5", "a.tif", "a.zarr"):
        store(dr.open(source))
        store(dr.open(source), "o.h5")
        assert (list(chain()), filters()) == (["zstd"], (True, 4, False, X.tolist()))


def layout(path="o.zarr/t"):
    return (array := zarr.open_array(path)).chunks, array.shards


def test_arguments_win_over_chunk_and_that_over_the_encoding():
    ds = dataset()
    compressors = [codecs.BloscCodec(cname="lz4", clevel=9), codecs.Crc32cCodec()]
    ds.t.encoding = {"chunks": (4, 10), "shards": (12, 20), "compressors": compressors}
    ds.u.encoding = {"compressors": None}
    ds.to_zarr("a.zarr")
    store(ds)
    assert (layout(), chain("o.zarr/t"), chain("o.zarr/u")) == (
        layout("a.zarr/t"),
        chain("a.zarr/t"),
        {},
    )
    store(ds.chunk(time=6, x=5))
    assert layout() == ((6, 5), (12, 20))
    store(ds.chunk(time=6, x=5), chunks={"time": 5}, compressor="gzip")
    assert (layout(), list(chain("o.zarr/t"))) == (((5, 5), None), ["gzip", "crc32c"])
    store(xr.open_zarr("a.zarr", chunks=None).transpose("x", "time"))
    assert layout() == ((10, 4), (20, 12))
    for by_shard in xr.open_zarr("a.zarr"), ds.chunk(time=12, x=20):
        store(by_shard)
        assert layout() == ((4, 10), (12, 20))


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_netcdf_encoding_carries_over(engine):
    pytest.importorskip({"netcdf4": "netCDF4"}.get(engine, engine))
    encoding = {"zlib": True, "complevel": 7, "shuffle": False, "fletcher32": True}
    dataset().to_netcdf("a.nc", encoding={"t": {**encoding, "chunksizes": (3, 8)}})
    with xr.open_dataset("a.nc", engine=engine) as ds:
        store(ds, "o.nc")
        store(ds)
    assert filters("o.nc", "t") == (False, 7, True, X.tolist())
    assert filters("o.nc", "u") == (False, None, False, (-X).tolist())
    assert (layout(), chain("o.zarr/t")) == (((3, 8), None), {"gzip": {"level": 7}, "crc32c": {}})


def test_xarray_filters_are_left_out_once_values_may_overflow_them():
    packing = numcodecs.FixedScaleOffset(0, 100, "<f8", "<i2")
    encoding = {"t": {"filters": [packing], "_FillValue": None}}
    dataset().astype("f8").to_zarr("a.zarr", zarr_format=2, encoding=encoding)
    store(ds := xr.open_zarr("a.zarr"), zarr_format=2)
    assert "fixedscaleoffset" in chain("o.zarr/t")
    ds.load().t[0] = 1e6
    store(ds, zarr_format=2)
    np.testing.assert_array_equal(values("o.zarr/t"), ds.t)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shards": (24, 20)}, ((6, 10), (24, 20))),
        ({"shards": (8, -1)}, ((8, 10), (8, 40))),
        ({"chunks": (3, 5)}, ((3, 5), (12, 20))),
        ({"chunks": (5, 5)}, ((5, 5), None)),
    ],
)
def test_chunks_and_shards_keep_each_other(options, expected):
    zarr.create_array("a.zarr", data=X, chunks=(6, 10), shards=(12, 20))
    store(dr.open("a.zarr"), **options)
    assert layout("o.zarr") == expected


def test_the_plan_shows_the_encoding():
    plan = dr.plan(X, "o.zarr", chunks=4, shards=8, compressor="gzip:6:shuffle", checksum=True)
    assert "chunks   (4, 4)\nshards   (8, 8)\ncodecs   shuffle + gzip:6 + crc32c" in str(plan)
    plan = dr.plan({f"<{n}>": X for n in range(9)}, "o.h5", compressor={"<0>": "gzip"})
    assert "shuffle + zlib:4 for <0>; none for <1>, <2>, <3>, 5 more" in str(plan)
    assert "zlib:4 for &lt;0&gt;" in plan._repr_html_()


@pytest.mark.parametrize("target", ["o.zarr", "o.h5"])
@pytest.mark.parametrize("size", [265, 1000])
def test_the_named_budget_holds_its_own_default_chunks(target, size):
    zarr.create_array("a.zarr", shape=(size, size), chunks=(118, 38), dtype="i2")
    x = dr.open("a.zarr").T
    with pytest.raises(dr.MemoryBudgetError) as refusal:
        dr.plan(x, target, memory=1000)
    assert dr.plan(x, target, memory=str(refusal.value).rpartition(" is ")[2]).tasks


@pytest.mark.filterwarnings("ignore:.*JSON lacks")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "marks",
    [
        {"_FillValue": -9, "missing_value": [np.inf, -np.inf]},
        {"missing_value": [np.inf, -np.inf, -9]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*multiple fill values")
def test_infinite_missing_values_stay_missing(marks, zarr_format):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 4)
        variable = file.createVariable("t", "f4", ("x",), fill_value=marks.get("_FillValue"))
        variable[:] = [1, np.inf, -9, -np.inf]
        variable.missing_value = np.array(marks["missing_value"], "f4")
    store(dr.open_group("a.nc"), zarr_format=zarr_format)
    np.testing.assert_array_equal(xr.open_zarr("o.zarr").t, [1, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("target", ["o.h5", "o.zarr"])
def test_a_shuffle_follows_the_size_of_the_items(target):
    x = np.arange(60, dtype="i2").reshape(20, 3)
    with h5py.File("a.h5", "w") as file:
        options = {"chunks": (5,), "shuffle": True, "compression": "gzip"}
        file.create_dataset("x", (20,), np.dtype(("i2", (3,))), **options)[...] = x
    store(dr.open("a.h5"), target, chunks=(5, 3))
    assert (filters()[3] if target == "o.h5" else values().tolist()) == x.tolist()


def test_coordinates_get_the_codecs_of_rechunked_data():
    (ds := dataset()).to_netcdf("a.nc", encoding={name: {"zlib": True} for name in ("t", "time")})
    store(dr.open_group("a.nc"), chunks={"time": 2})
    assert list(chain("o.zarr/time")) == list(chain("o.zarr/t")) == ["blosc"]
    np.testing.assert_array_equal(values("o.zarr/time"), ds.time)

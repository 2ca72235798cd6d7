"""Odd text and attributes, and chunks that would break the budget, in HDF5 and NetCDF."""

import json
import sys
import tracemalloc
import zlib

import h5py
import imagecodecs
import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr

import draster as dr
from draster._formats.hdf5 import filters
from draster._formats.registry import open_contents
from tests.formats.files import month, write_netcdf
from tests.formats.hdf5_cases import assert_source_reads
from tests.support import arange, assert_same

LATIN = b"Z\xfcrich"
ESCAPED = LATIN.decode(errors="surrogateescape")
ZSTD, BLOSC = 32015, 32001


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("target", ["out.h5", "out.nc"])
def test_text_that_is_not_utf8_keeps_its_bytes(target):
    with h5py.File("a.h5", "w") as file:
        group = file.create_group(LATIN)
        x = group.create_dataset(LATIN + b"!", data=[LATIN, b"a"], dtype=h5py.string_dtype("ascii"))
        x.dims[0].label = LATIN + b"?"
        x.attrs[LATIN] = np.bytes_(LATIN)
        x.attrs["list"] = np.array([LATIN, b"b"], h5py.string_dtype("ascii"))
    dr.store(dr.open_group("a.h5"), target, verify=True)
    with h5py.File(target) as file:
        x = file[LATIN][LATIN + b"!"]
        assert x[...].tolist() == [LATIN, b"a"]
        assert (x.attrs[LATIN], x.attrs["list"].tolist()) == (LATIN, [ESCAPED, "b"])
    assert open_contents(target).arrays[f"{ESCAPED}/{ESCAPED}!"].metadata.dims == (ESCAPED + "?",)


def test_netcdf3_keeps_its_bytes_and_ends_names_at_a_nul(tmp_path):
    variables = {"yyy": (("n",), arange(2), {"place": "Z?rich"})}
    path = write_netcdf(tmp_path / "a.nc", variables, format="NETCDF3_CLASSIC")
    path.write_bytes(path.read_bytes().replace(b"Z?rich", LATIN).replace(b"yyy", b"y\0y"))
    dr.store(dr.open_group(path), "out.nc")
    with h5py.File("out.nc") as file:
        assert file["y"].attrs["place"] == LATIN


@pytest.mark.parametrize("absent", [[], ["netCDF4"], ["netCDF4", "scipy.io"]], ids=str)
def test_netcdf3_is_checked_by_the_library_that_is_installed(tmp_path, monkeypatch, absent):
    variables = month(scalar=((), np.int32(7)))
    contents = open_contents(write_netcdf(tmp_path / "a.nc", variables, format="NETCDF3_CLASSIC"))
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    for name, source in contents.arrays.items():
        assert (type(source.reference()) is type(source)) == (len(absent) == 2)
        assert_source_reads(np.random.default_rng(0), source, np.asarray(variables[name][1]))


@pytest.mark.parametrize("padding", ["NULLTERM", "NULLPAD", "SPACEPAD"])
def test_padded_text_in_attributes_is_read_as_h5py_reads_it(padding):
    texts = [b"exact", b"ab\0\0\0", b"ab\0cd", b"ab   ", b"\0junk", "Zür\0".encode()]
    with h5py.File("in.h5", "w") as file:
        x = file.create_dataset("x", data=[1])
        kind = h5py.h5t.C_S1.copy()
        kind.set_size(5)
        kind.set_cset(h5py.h5t.CSET_UTF8)
        kind.set_strpad(getattr(h5py.h5t, f"STR_{padding}"))
        for number, text in enumerate(texts):
            attr = h5py.h5a.create(x.id, b"%d" % number, kind, h5py.h5s.create(h5py.h5s.SCALAR))
            attr.write(np.array(text, "S5"), kind)
        expected = {name: value.decode() for name, value in x.attrs.items()}
    assert dr.open("in.h5").attrs == expected


def test_attributes_that_h5py_cannot_read_are_dropped_with_a_warning():
    with h5py.File("a.h5", "w") as file:
        x = file.create_dataset("x", data=arange(3))
        h5py.h5a.create(x.id, b"time", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple(()))
        x.attrs.update(kept=1, CLASS=[1, 2], DIMENSION_LIST=[1, 2], _FillValue="none")
    with pytest.warns(UserWarning) as caught:
        dr.store(dr.open_group("a.h5"), "out.h5")
    assert {str(w.message).split(" of ")[0] for w in caught} == {
        "dropped the attribute 'time'",
        "dropped the dimension names",
    }
    with h5py.File("out.h5") as file:
        assert (file["x"].attrs["kept"], file["x"].attrs["_FillValue"]) == (1, "none")


ODD = {
    "": 1,
    "a\0b": 1,
    "CLASS": "IMAGE",
    "NAME": 3,
    "DIMENSION_LIST": "x",
    "_Netcdf4Dimid": "x",
    "_FillValue": 1e30,
    "surrogate": "\ud800",
    "nul": ["a\0b", "c"],
    "huge": 2**70,
    "keys": {(1, 2): float("nan")},
    "complex": 1j,
    "half": np.float16(2),
    "long": np.longdouble(2),
    "table": [["a"], ["b"]],
    "date": np.datetime64("2020-01-01"),
    "record": np.zeros(2, "i1,f4"),
    "nothing": None,
    "no words": np.array([], str),
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("target", ["out.h5", "out.nc"])
def test_an_odd_attribute_is_kept_or_dropped_with_a_warning(recwarn, target, name):
    attrs = {name: ODD[name]}
    land, lat = (("lat", "lon"), arange(2, 4, dtype="i1"), attrs), ("lat", np.int8([1, 2]), attrs)
    dr.store(xr.Dataset({"land": land, "lat": lat}), target, sync=False)
    warned = " ".join(str(w.message) for w in recwarn)
    for key in ("land", "lat"):
        kept = open_contents(target).arrays[key].metadata.attrs
        assert (name in kept) != (
            f"{name!r} of '/{key}'" in warned or f"{name!r} of {key!r}" in warned
        )
        if name == "keys":
            assert json.loads(kept[name]) == {"(1, 2)": "NaN"}
    with netCDF4.Dataset(target) as dataset:
        assert dataset["land"].dimensions == ("lat", "lon")
        assert set(dataset["land"].__dict__) == set(dataset["land"].ncattrs())
        assert_same(dataset["land"][...].data, arange(2, 4, dtype="i1"))


def put_chunk(data, compression, shape=(64,), **options):
    with h5py.File("a.h5", "w", libver="latest") as file:
        options = {"chunks": (64,), "allow_unknown_filter": True, **options}
        x = file.create_dataset("x", shape, "u1", compression=compression, **options)
        x.id.write_direct_chunk((0,) * len(shape), data)
    return dr.open("a.h5")


@pytest.mark.parametrize(
    ("compression", "encode"),
    [
        ("gzip", zlib.compress),
        ("gzip", bytes),
        ("lzf", imagecodecs.lzf_encode),
        (ZSTD, imagecodecs.zstd_encode),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"shape": (64 * 40,)}, {"shape": (2**18,), "chunks": (2**18,)}], ids=str
)
def test_a_chunk_is_not_read_or_inflated_far_past_its_size(compression, encode, options):
    def refuse():
        with pytest.raises(OSError, match=r"a\.h5.*corrupt"):
            x.compute()

    x = put_chunk(encode(bytes(2**25)), compression, **options)
    refuse()
    assert peak_bytes(refuse) < 2**22


def test_a_chunk_that_h5py_would_inflate_is_checked_first():
    shape = (2, 2**17)
    x = put_chunk(zlib.compress(bytes(2**25)), "gzip", shape, chunks=shape, maxshape=(2, None))
    with pytest.raises(OSError, match=r"a\.h5.*corrupt"):
        x.compute()


def test_the_header_of_a_blosc_frame_is_not_believed():
    def decode(data, nbytes):
        return filters.codecs_of(pipeline).decode(data, np.empty(nbytes, "u1")).tobytes()

    pipeline, frame = [filters.Filter(BLOSC, ())], numcodecs.Blosc("zstd").encode(bytes(2**20))
    assert decode(frame, 2**20) == bytes(2**20)
    for data, nbytes in [(frame, 64), (frame[:-1], 2**20), (b"", 64)]:
        with pytest.raises(ValueError, match="claims"):
            decode(data, nbytes)


def test_zstd_in_several_frames():
    values = arange(64, dtype="u1")
    frames = b"".join(map(imagecodecs.zstd_encode, (values[:10], values[10:])))
    assert_same(put_chunk(frames, ZSTD), values)


@pytest.mark.parametrize("shape", [(3000,), (3, 1500), (700, 7)], ids=str)
def test_one_long_string_does_not_widen_the_others_at_once(shape):
    words = np.full(shape, b"ab", object)
    words.flat[7] = b"x" * 5000
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=words, dtype=h5py.string_dtype())
    dr.store(dr.open("a.h5")[:1], "first.h5")  # loads the modules
    assert peak_bytes(lambda: dr.store(dr.open("a.h5"), "out.h5", memory="32MiB")) < 2**25
    with h5py.File("out.h5") as file:
        assert file["data"][...].tolist() == words.tolist()


def test_wide_text_that_was_staged_in_full_units_is_resumed(monkeypatch):
    from draster._formats.hdf5 import writer

    def stop(writer):
        raise KeyboardInterrupt

    words = np.array(["x" * 100, *map(str, range(5000))])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "_TEXT_CHUNK_BYTES", 2**40)
        patch.setattr(writer.Hdf5Writer, "seal", stop)
        dr.store(words, "out.h5")
    assert dr.store(words, "out.h5").tasks_run == 0
    with h5py.File("out.h5") as file:
        assert file["data"].asstr()[...].tolist() == words.tolist()


@pytest.mark.parametrize("chunks", [None, (50,), (2,)])
def test_the_layout_token_changes_with_the_layout_alone(chunks):
    def token(**options):
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", data=arange(100, **options), chunks=chunks)
        return open_contents("a.h5").arrays["x"].layout_token()

    assert None is not token() == token() != token(dtype=">i4")

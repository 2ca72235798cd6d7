import pickle
import threading

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pytest
import xarray as xr

import draster as dr
from tests.formats.files import month, write_netcdf
from tests.support import arange, assert_same

DATA = arange(9, 130, 70)
CHUNKS = (2, 64, 64)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": CHUNKS},
        {"chunks": CHUNKS, "compression": "gzip"},
        {"chunks": CHUNKS, "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": CHUNKS, "compression": "lzf", "shuffle": True},
        {"chunks": CHUNKS, "scaleoffset": 0},
        {"chunks": (1, 64, 64), "compression": "gzip", "maxshape": (None, None, 70)},
        {"chunks": (1, 3, 2), "compression": "gzip"},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["<i4", ">i8"])
def test_every_layout_reads_as_in_h5py(tmp_path, options, dtype):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=DATA.astype(dtype), **options)
    x = pickle.loads(pickle.dumps(dr.open(tmp_path / "a.h5")))
    assert_same(x, DATA.astype(dtype))
    assert_same(x[1:8, 60:129, 3:66], DATA.astype(dtype)[1:8, 60:129, 3:66])


@pytest.mark.parametrize(
    "options",
    [{"zlib": True, "fletcher32": True}, {"compression": "zstd"}, {"compression": "blosc_lz4"}],
    ids=str,
)
def test_netcdf_filters(tmp_path, options):
    values = (DATA // 50).astype("f8")
    variables = {"x": (("a", "b", "c"), values)}
    try:
        write_netcdf(tmp_path / "a.nc", variables, chunksizes=CHUNKS, **options)
    except RuntimeError as error:
        pytest.skip(f"this build of netCDF4 cannot write the file: {error}")
    assert_same(dr.open(tmp_path / "a.nc"), values)


def test_chunks_are_decoded_while_another_thread_holds_the_lock_of_h5py(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=CHUNKS, compression="gzip", shuffle=True)
    x, results = dr.open(tmp_path / "a.h5"), []
    x.compute()
    reader = threading.Thread(target=lambda: results.append(x.compute()))
    with h5py._objects.phil:
        reader.start()
        reader.join(30)
        assert_same(results[0], DATA)


@pytest.mark.parametrize("chunks", [None, CHUNKS, (1, 2, 2)])
def test_what_was_never_written_is_the_fill_value(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", DATA.shape, "i4", chunks=chunks, fillvalue=-7)
        if chunks:
            x[3, :5] = 1
        expected = x[...]
    assert_same(dr.open(tmp_path / "a.h5"), expected)


def test_odd_datasets(tmp_path):
    record = np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", ">f8")])
    expected = {
        "scalar": np.float32(3),
        "empty": np.zeros((0, 3)),
        "record": record,
        "flags": np.array([True, False]),
        "complex": np.array([1 + 2j]),
        "a/b/bytes": np.array([b"ab", b"c"]),
    }
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.update(expected)
        file["text"] = ["größe", ""]
        file["word"] = "one"
        file["null"] = h5py.Empty("f4")
        file.create_dataset("vectors", (2,), "(3,)i4")[...] = arange(2, 3)
        file.create_dataset("zipped", data=DATA, chunks=CHUNKS, compression="gzip")
        file["a/loop"] = file["a"]
        file["dangling"] = h5py.SoftLink("/nowhere")
        file["a"].attrs["note"] = np.bytes_(b"hello")
    expected |= {"text": np.array(["größe", ""]), "word": np.array("one"), "zipped": DATA}
    expected |= {"null": np.zeros(0, "f4"), "vectors": arange(2, 3)}
    group = dr.open_group(tmp_path / "a.h5")
    assert set(group) == set(expected)
    for name, values in expected.items():
        assert_same(group[name], values)
    assert group["a"].attrs == {"note": "hello"}
    assert_same(group["a"]["b/bytes"], expected["a/b/bytes"])


def test_ragged_data_is_refused_by_name_and_the_rest_opens(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        file["x"] = [1, 2]
    with pytest.raises(TypeError, match=r"'ragged' in .*a\.h5.*--name"):
        dr.open_group(tmp_path / "a.h5")
    assert_same(dr.open(tmp_path / "a.h5", "x"), np.array([1, 2]))


def test_linked_and_virtual_datasets_need_their_files(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["x"] = DATA
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["before"] = np.zeros(1000)
        file["x"] = h5py.ExternalLink("part.h5", "x")
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
        layout[...] = h5py.VirtualSource("part.h5", "x", DATA.shape)
        file.create_virtual_dataset("x", layout)
    for name in ("linked.h5", "virtual.h5"):
        assert_same(dr.open(tmp_path / name, "x"), DATA)
    (tmp_path / "part.h5").unlink()
    for name in ("linked.h5", "virtual.h5"):
        with pytest.raises(OSError, match=r"part\.h5"):
            dr.open(tmp_path / name, "x")


def test_a_corrupt_chunk_and_a_truncated_file_are_named(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=DATA, chunks=CHUNKS, fletcher32=True)
        offset = x.id.get_chunk_info(1).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match=r"a\.h5.*corrupt.*checksum"):
        dr.open(path).compute()
    path.write_bytes(data[:-100])
    with pytest.raises(OSError, match=r"a\.h5.*truncated"):
        dr.open(path)


def test_a_variable_shorter_than_its_unlimited_dimension_ends_in_fill(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as dataset:
        dataset.createDimension("time", None)
        dataset.createVariable("long", "i4", ("time",))[:] = [1, 2, 3]
        dataset.createVariable("short", "i4", ("time",), fill_value=-1)[:1] = [5]
    assert_same(dr.open(tmp_path / "a.nc", "short"), np.int32([5, -1, -1]))


def test_a_million_items_in_tiny_chunks(tmp_path):
    values = arange(400, 2500, dtype="u1") + arange(400, 1, dtype="u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(4, 8), compression="gzip")
    dr.store(dr.open(tmp_path / "a.h5").T, tmp_path / "out.npy", memory="64MiB")
    assert_same(np.load(tmp_path / "out.npy"), values.T)


@pytest.mark.parametrize("compressor", ["none", "gzip"])
def test_a_job_stopped_while_sealing_is_finished_by_the_next(tmp_path, monkeypatch, compressor):
    from draster._formats.hdf5.writer import Hdf5Writer

    def seal_and_stop(writer):
        seal(writer)
        raise KeyboardInterrupt

    seal, arrays = Hdf5Writer.seal, {"x": DATA.T, "n": np.float64(2), "s": np.array(["a", "bc"])}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Hdf5Writer, "seal", seal_and_stop)
        dr.store(arrays, tmp_path / "out.h5", compressor=compressor)
    assert not (tmp_path / "out.h5").exists()
    assert dr.store(arrays, tmp_path / "out.h5", compressor=compressor).tasks_run == 0
    with h5py.File(tmp_path / "out.h5") as file:
        assert_same(file["x"][...], DATA.T)
        assert (file["n"][()], file["s"][...].tolist()) == (2, [b"a", b"bc"])


def test_an_open_dataset_is_wrapped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=DATA, chunks=CHUNKS, compression="gzip")
        assert_same(dr.asarray(x).T, DATA.T)
    with h5py.File(tmp_path / "a.h5") as file:
        wrapped = dr.asarray(file["x"])
    assert_same(wrapped, DATA)
    with h5py.File("memory", "w", driver="core", backing_store=False) as file:
        assert_same(dr.asarray(file.create_dataset("x", data=DATA))[2:], DATA[2:])


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (7, 50, 4)}, {"chunks": (7, 50, 4), "compressor": "gzip"}],
    ids=str,
)
def test_written_hdf5_opens_in_h5py(tmp_path, options):
    dr.store(dr.asarray(DATA).T, tmp_path / "out.h5", verify=True, **options)
    with h5py.File(tmp_path / "out.h5") as file:
        assert_same(file["data"][...], DATA.T)
        assert file["data"].chunks == options.get("chunks")
        assert file["data"].compression == options.get("compressor")
    assert [path.name for path in tmp_path.iterdir()] == ["out.h5"]


def test_several_processes_write_one_hdf5_file(tmp_path):
    from distributed import Client

    big = arange(256, 64, 256)
    np.save(tmp_path / "in.npy", big)
    x = dr.open(tmp_path / "in.npy").T
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(host="127.0.0.1", **options) as client:
        for name, more in {"plain.h5": {}, "zipped.h5": {"compressor": "gzip"}}.items():
            assert dr.store(x, tmp_path / name, scheduler=client, **more).tasks_run > 1
            with h5py.File(tmp_path / name) as file:
                assert_same(file["data"][...], big.T)


@pytest.mark.parametrize("target", ["out.nc", "out.h5"])
@pytest.mark.parametrize("options", [{}, {"compressor": "gzip"}], ids=str)
def test_written_groups_open_in_xarray(tmp_path, target, options):
    names = (("time",), ["a", "größe", ""])
    flag = (("lat",), np.int16([1, -9]), {"_FillValue": -9, "scale_factor": np.float32(0.5)})
    bnds = (("lat", "nv"), arange(2, 2))
    variables = month(names=names, flag=flag, bnds=bnds, nv=(("lon",), arange(4)), height=((), 2.0))
    source = write_netcdf(tmp_path / "in.nc", variables, attrs={"title": "é", "empty": ""})
    with netCDF4.Dataset(source, "a") as dataset:
        inner = dataset.createGroup("inner")
        inner.levels = [1, 2]
        inner.createDimension("lon", 3)
        inner.createVariable("v", "f4", ("lat", "lon"))[:] = arange(2, 3)
    dr.store(dr.open_group(source), tmp_path / target, verify=True, **options)
    for group in (None, "inner"):
        with (
            xr.open_dataset(source, group=group) as expected,
            xr.open_dataset(tmp_path / target, group=group, engine="netcdf4") as written,
        ):
            xr.testing.assert_identical(written, expected)
    assert list(dr.open_group(tmp_path / target)) == list(dr.open_group(source))


def test_nested_attributes_become_json(tmp_path):
    group = dr.open_group(write_netcdf(tmp_path / "in.nc", month()))
    group.attrs.update(nested={"a": [1, None]}, words=["a", "bc"], long="x" * 100_000)
    dr.store(group, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert file.attrs["nested"] == '{"a": [1, null]}'
    attrs = dr.open_group(tmp_path / "out.h5").attrs
    assert (attrs["words"], attrs["long"]) == (["a", "bc"], "x" * 100_000)


@pytest.mark.parametrize(
    ("dtype", "target", "options", "error", "message"),
    [
        (ml_dtypes.bfloat16, "out.h5", {}, TypeError, "HDF5 has no type for bfloat16"),
        (ml_dtypes.float8_e5m2, "out.h5", {}, TypeError, "HDF5 has no type for float8"),
        ("M8[s]", "out.h5", {}, TypeError, "HDF5 has no type for datetime64"),
        ("f2", "out.nc", {}, TypeError, "NetCDF has no type for float16"),
        ("f4", "out.h5", {"compressor": "zstd"}, ValueError, "plugin for zstd"),
        ("f4", "out.h5", {"chunks": (1,), "shards": (2,)}, ValueError, "no shards"),
    ],
)
def test_what_hdf5_cannot_hold_is_refused(tmp_path, dtype, target, options, error, message):
    with pytest.raises(error, match=message):
        dr.store(arange(4, dtype=dtype), tmp_path / target, **options)
    assert not list(tmp_path.iterdir())


def test_a_compressed_target_of_many_slabs_is_verified(tmp_path):
    data = arange(64, 128, 256)
    options = {"compressor": "gzip", "chunks": (1, 32, 64), "memory": "12MiB", "verify": True}
    assert dr.store(data, tmp_path / "out.h5", **options).tasks_run > 2
    with h5py.File(tmp_path / "out.h5") as file:
        assert_same(file["data"][...], data)


def test_a_new_axis_does_not_take_the_name_of_an_old_one(tmp_path):
    dr.store(arange(2, 3), tmp_path / "a.nc")
    dr.store(dr.stack([dr.open(tmp_path / "a.nc")] * 2), tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert file["data"].dimensions == ("data_dim_2", "data_dim_0", "data_dim_1")
        assert_same(file["data"][...].data, np.stack([arange(2, 3)] * 2))

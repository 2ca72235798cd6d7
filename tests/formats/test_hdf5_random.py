"""Seeded files from h5py and netCDF4, read by both sides. DRASTER_SEEDS sets how many."""

import h5py
import netCDF4
import numpy as np
import pytest

import draster as dr
from draster._formats.registry import open_contents
from tests.formats.hdf5_cases import (
    NUMBERS,
    SEEDS,
    add_random_dataset,
    as_text,
    assert_equal,
    assert_source_reads,
    pick,
    random_box,
    random_values,
)
from tests.storage.boxes import batch_any_box

NETCDF_FORMATS = [
    "NETCDF4",
    "NETCDF4_CLASSIC",
    "NETCDF3_CLASSIC",
    "NETCDF3_64BIT_OFFSET",
    "NETCDF3_64BIT_DATA",
]
CLASSIC_TYPES = ["S1", "i1", "i2", "i4", "f4", "f8"]
WIDER_TYPES = [*CLASSIC_TYPES, "u1", "u2", "u4", "i8", "u8"]


def read_h5py(dataset):
    values = np.zeros(dataset.shape, dataset.dtype)
    if values.size:
        everything = h5py.h5s.ALL
        dataset.id.read(everything, everything, values, h5py.h5t.py_create(dataset.dtype))
    return as_text(values) if values.dtype.kind == "O" else values


def random_file(rng, path):
    libver = pick(rng, ["earliest", "v108", "v110", "latest", "latest"])
    user_block = pick(rng, [None] * 6 + [512, 2**14])
    return h5py.File(path, "w", libver=(libver, "latest"), userblock_size=user_block)


@pytest.mark.parametrize("seed", SEEDS)
def test_hdf5_reads_as_in_h5py(tmp_path, seed, monkeypatch):
    batch_any_box(monkeypatch, seed % 3)
    rng = np.random.default_rng(seed)
    with (
        random_file(rng, tmp_path / "part.h5") as part,
        random_file(rng, tmp_path / "a.h5") as file,
    ):
        add_random_dataset(rng, file, "x", tmp_path)
        add_random_dataset(rng, file, "y", tmp_path)
        far = add_random_dataset(rng, part, "z", tmp_path)
        file["soft"], file["linked"] = h5py.SoftLink("/x"), h5py.ExternalLink("part.h5", "z")
        if far.dtype.kind in "iuf" and far.ndim and far.size:
            layout, box = h5py.VirtualLayout(far.shape, far.dtype), random_box(rng, far.shape)
            layout[box] = h5py.VirtualSource("part.h5", "z", far.shape)[box]
            file.create_virtual_dataset("virtual", layout, fillvalue=3)
    contents = open_contents(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        for name in file:
            try:
                expected = read_h5py(file[name])
            except OSError:  # HDF5 can write what it cannot read
                continue
            assert name not in contents.unreadable
            assert_source_reads(rng, contents.arrays[name], expected)
            if name == "x":
                assert_equal(np.asarray(dr.open(tmp_path / "a.h5", name)), expected)


def add_random_variable(rng, dataset, name, lengths):
    format, options = dataset.data_model, {}
    dims = [str(dim) for dim in rng.permutation(list(lengths))[: rng.integers(4)]]
    if format != "NETCDF4":
        dims.sort(key=lambda dim: not dataset.dimensions[dim].isunlimited())
    dtype = pick(rng, WIDER_TYPES if format in ("NETCDF4", "NETCDF3_64BIT_DATA") else CLASSIC_TYPES)
    text = format == "NETCDF4" and rng.random() < 0.15
    if format.startswith("NETCDF4") and not text:
        if dtype != "S1" and rng.random() < 0.3:
            dtype, options["endian"] = ">" + dtype, "big"
        if dims and rng.random() < 0.7:
            options["chunksizes"] = [int(rng.integers(1, lengths[dim] + 1)) for dim in dims]
            options["compression"] = pick(rng, [None, "zlib", "zlib", "zstd"])
            options |= {"shuffle": rng.random() < 0.5, "fletcher32": rng.random() < 0.3}
    if options.get("compression") == "zstd" and not dataset.has_zstd_filter():
        options["compression"] = None
    fill = None if text else pick(rng, [None, False, b"?" if dtype == "S1" else 7])
    variable = dataset.createVariable(
        name, str if text else dtype, dims, fill_value=fill, **options
    )
    variable.set_auto_maskandscale(False)
    variable.setncatts({"note": pick(rng, ["", "größe"]), "range": np.int16([1, 2])})
    shape = tuple(lengths[dim] for dim in dims)
    # With no fill, the library reads what was never written as it finds its memory.
    part = tuple(slice(0, n) for n in shape) if fill is False else random_box(rng, shape)
    if fill is False or rng.random() < 0.9:
        values = random_values(rng, np.empty(shape)[part].shape, "i4" if text else dtype)
        variable[part or ...] = values.astype(str).astype(object) if text else values


def read_netcdf4(variable):
    variable.set_auto_maskandscale(False)
    if variable.dtype is str and not variable.size:
        return np.empty(variable.shape, "U1")
    values = np.empty(variable.shape, object if variable.dtype is str else variable.dtype)
    # The library misplaces rows of a variable that is shorter than a later unlimited dimension.
    for index in np.ndindex(variable.shape[:-1]):
        values[(*index, ...)] = variable[(*index, ...)]
    return as_text(values) if variable.dtype is str else values


@pytest.mark.parametrize("seed", SEEDS)
def test_netcdf_reads_as_in_netcdf4(tmp_path, seed):
    rng, format = np.random.default_rng(seed), NETCDF_FORMATS[seed % 5]
    lengths = {dim: int(rng.integers(1, 6)) for dim in "tyx"}
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=format) as dataset:
        for dim, length in lengths.items():
            unlimited = (dim == "t" or format == "NETCDF4") and rng.random() < 0.5
            dataset.createDimension(dim, None if unlimited else length)
        for name in "abc"[: rng.integers(1, 4)]:
            add_random_variable(rng, dataset, name, lengths)
    contents = open_contents(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as dataset:
        expected = {
            name: (read_netcdf4(v), v.dimensions, v.note) for name, v in dataset.variables.items()
        }
    assert not contents.unreadable
    assert list(contents.arrays) == list(expected)
    for name, (values, dims, note) in expected.items():
        source = contents.arrays[name]
        assert (source.metadata.dims, source.metadata.attrs["note"]) == (dims, note)
        assert_source_reads(rng, source, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_targets_read_back_in_their_libraries(tmp_path, seed, monkeypatch):
    batch_any_box(monkeypatch, seed % 3)
    rng, netcdf = np.random.default_rng(seed), seed % 2
    dtypes = WIDER_TYPES if netcdf else [*NUMBERS, "?", "c8", "S4", "V3", "u1,>f8"]
    shape = tuple(int(n) for n in rng.integers(1, 7, rng.integers(4)))
    text = rng.random() < 0.2
    values = random_values(rng, shape, "O" if text else pick(rng, dtypes))
    if text:
        values = as_text(values.astype("S1") if netcdf else values)
    options = {"compressor": pick(rng, [None, "gzip"]), "sync": False}
    if shape and rng.random() < 0.5:
        options["chunks"] = tuple(int(rng.integers(1, n + 1)) for n in shape[::-1])
    path = tmp_path / ("out.nc" if netcdf else "out.h5")
    dr.store(dr.asarray(values).T, path, **options)
    with h5py.File(path) as file:
        assert_equal(read_h5py(file["data"]), values.T)
    if netcdf:
        with netCDF4.Dataset(path) as dataset:
            assert_equal(read_netcdf4(dataset["data"]), values.T)

"""Zipped Zarr, GRIB, and files that are only named."""

import bz2
import gzip
import io
import json
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore:Duplicate name")

DATA = arange(12, 20, 30) + 1
DATASET = xr.Dataset({"v": (("t", "y", "x"), DATA, {"units": "K"})}, {"t": np.arange(12)})


def zipped(folder, prefix="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path := f"{folder}.zip", "w", compression) as archive:
        for file in folder.rglob("*"):
            archive.write(file, f"{prefix}{file.relative_to(folder)}")
    return path


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    "layout", [{"zarr_format": 2}, {"shards": (6, 20, 30)}, {"compressors": None}], ids=str
)
def test_a_zipped_array(tmp_path, layout, compression):
    zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(2, 10, 30), **layout)
    x = dr.open(zipped(tmp_path / "a.zarr", "a.zarr/", compression))
    assert_same(pickle.loads(pickle.dumps(x))[3:9, 5:, ::7].compute(), DATA[3:9, 5:, ::7])
    dr.store(x, tmp_path / "b.zarr", sync=False, verify=True)
    assert_same(zarr.open_array(tmp_path / "b.zarr")[...], DATA)


def test_a_group_that_xarray_wrote_to_a_zip_store(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        DATASET.to_zarr(store)
    dr.store(dr.open_group(tmp_path / "a.zip"), tmp_path / "b.zarr", sync=False)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "b.zarr"), DATASET)


def test_a_zip_that_is_damaged_or_replaced_gives_no_values(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(2, 20, 30), compressors=None)
    x = dr.open(path := zipped(tmp_path / "a.zarr"))
    with open(path, "r+b") as file:
        file.seek(file.read().index(DATA[3].tobytes()))
        file.write(b"\xff")
    with pytest.raises(OSError, match="has changed"):
        x.compute()
    with pytest.raises(ValueError, match="CRC"):
        dr.open(path).compute()


def write_grib(path, fields):
    """Write one message for each (name, level type, level, step). Return their values."""
    import eccodes

    maps = []
    with open(path, "wb") as file:
        for number, (name, kind, level, step) in enumerate(fields):
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            for key, value in {"typeOfLevel": kind, "level": level, "shortName": name}.items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set(message, "step", step)
            maps.append(arange(31, 16, dtype="f4") + 1000 * number)
            eccodes.codes_set(message, "bitsPerValue", 16)
            eccodes.codes_set_values(message, maps[-1].ravel().astype("f8"))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return np.array(maps)


def test_grib_becomes_the_dataset_that_xarray_reads(tmp_path):
    fields = [("t", "isobaricInhPa", level, step) for step in (0, 6) for level in (850, 500)]
    maps = write_grib(tmp_path / "a.grib2", fields)
    dr.store(dr.open_group(tmp_path / "a.grib2"), tmp_path / "a.zarr", sync=False)
    assert sorted(os.listdir(tmp_path)) == ["a.grib2", "a.zarr"]
    written = xr.open_zarr(tmp_path / "a.zarr")
    xr.testing.assert_equal(written, xr.open_dataset(tmp_path / "a.grib2", indexpath=""))
    assert_same(written.t.values, maps.reshape(2, 2, 31, 16))
    assert_same(
        pickle.loads(pickle.dumps(dr.open(tmp_path / "a.grib2", "t")))[1, 0].compute(), maps[2]
    )


def test_grib_fields_on_different_levels_become_groups(tmp_path):
    fields = [("t", "isobaricInhPa", 850, 0), ("2t", "heightAboveGround", 2, 0)]
    maps = write_grib(tmp_path / "a.grb", [*fields, ("10u", "heightAboveGround", 10, 0)])
    group = dr.open_group(tmp_path / "a.grb")
    for name, expected in zip(("t", "t2m", "u10"), maps, strict=True):
        (path,) = [path for path in group if path.endswith(f"/{name}")]
        assert_same(group[path].compute(), expected)


def test_a_cut_grib_file_is_an_error(tmp_path):
    write_grib(path := tmp_path / "a.grib", [("t", "isobaricInhPa", 850, s) for s in (0, 6)])
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(ValueError, match=r"a\.grib"):
        dr.open_group(path)


def tar_bytes():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.npy"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("gzip", gzip.compress(b"CDF\x01", mtime=0)),
        ("bzip2", bz2.compress(b"CDF\x01")),
        ("tar", tar_bytes()),
        ("kerchunk", json.dumps({"version": 1, "refs": {".zgroup": "{}"}}).encode()),
        ("web page", b"\n<!DOCTYPE html><title>Sign in</title>"),
        ("HDF4", b"\x0e\x03\x13\x01" + bytes(60)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_of_another_format_is_named(tmp_path, name, data):
    (tmp_path / "a.nc").write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*does not read") as raised:
        dr.open(tmp_path / "a.nc")
    assert "corrupt" not in str(raised.value)

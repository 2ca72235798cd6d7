"""Results stay right whatever the import order, and if another library renames a private part."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._api.storing import xarray_group, xarray_packing
from draster._formats.reached import files_behind
from draster._xarray.backends import unwrapped

VALUES = np.arange(12.0).reshape(3, 4) / 2


@pytest.fixture
def netcdf(tmp_path):
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
    xr.Dataset({"v": (("y", "x"), VALUES)}).to_netcdf(tmp_path / "in.nc", encoding={"v": packing})
    return tmp_path / "in.nc"


@pytest.mark.parametrize("lines", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_chunk_keeps_the_array_whenever_xarray_is_imported(lines):
    setup = ["import xarray as xr", "import draster as dr", "x = dr.arange(6)"]
    check = "assert isinstance(xr.DataArray(x, dims='a').chunk(a=2).data, dr.Array)"
    subprocess.run(
        [sys.executable, "-c", "\n".join([*[setup[i] for i in lines], check])], check=True
    )


def test_variables_are_stored_without_their_private_fields(tmp_path, netcdf, monkeypatch):
    monkeypatch.setattr(xarray_packing, "_DATA_FIELD", "_renamed")
    monkeypatch.setattr(xarray_group, "_STORE_FIELDS", ("_renamed",))
    with xr.open_dataset(netcdf) as dataset:
        dataset["in_memory"] = dataset.v.dims, VALUES
        dr.store(dataset, tmp_path / "out.nc")
        source = xarray_group._VariableSource("v", dataset.v.variable, np.dtype("i2"))
        assert str(netcdf) in files_behind(source.array)
        before = source.fingerprint()
        monkeypatch.setattr(xarray_group, "_PROCESS", "a later run")
        assert source.fingerprint() != before
    stored = xr.load_dataset(tmp_path / "out.nc")
    np.testing.assert_array_equal(stored.v, VALUES)
    np.testing.assert_array_equal(stored.in_memory, VALUES)


def test_a_known_wrapper_with_other_fields_is_read_through_xarray():
    class LazilyIndexedArray:
        shape, dtype = VALUES.shape, VALUES.dtype

        def __getitem__(self, key):
            return VALUES[key]

    np.testing.assert_array_equal(dr.Array(unwrapped(LazilyIndexedArray(), (2, 2))), VALUES)


def test_a_file_manager_with_other_fields_still_shows_its_file(netcdf):
    manager = xr.backends.CachingFileManager(open, str(netcdf))
    manager._renamed = vars(manager).pop("_args")
    assert str(netcdf) in files_behind(manager)


def test_a_wrapped_store_shows_its_folder(tmp_path):
    store = zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path / "a.zarr"))
    array = zarr.create_array(store, data=VALUES)
    store._renamed = vars(store).pop("_store")
    assert files_behind(array) == (str(tmp_path / "a.zarr"),)

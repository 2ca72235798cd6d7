"""What NetCDF holds comes back from Zarr as it was, and xarray opens both."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from tests.formats.files import write_netcdf
from tests.support import assert_same

TYPED = {
    "scale_factor": np.float32(0.01),
    "valid_range": np.int16([0, 9000]),
    "flag_masks": np.uint8([1, 128]),
    "count": np.uint64(2**63 + 1),
    "ratio": np.float64(2),
    "version": np.int32(3),
}


def copy(folder, source, target, **options):
    dr.store(dr.open_group(folder / source), folder / target, sync=False, **options)
    return folder / target


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_attributes_keep_their_types(tmp_path, zarr_format):
    write_netcdf(tmp_path / "a.nc", {"v": (("x",), np.int16([1, 2]), TYPED)}, attrs=TYPED)
    store = copy(tmp_path, "a.nc", "a.zarr", zarr_format=zarr_format)
    assert xr.open_zarr(store, decode_cf=False).v.attrs.keys() == TYPED.keys()
    zarr.open_array(store / "v", mode="r+").attrs["version"] = 3.5
    with netCDF4.Dataset(copy(tmp_path, "a.zarr", "b.nc")) as file:
        for owner, expected in [(file, TYPED), (file["v"], TYPED | {"version": np.float64(3.5)})]:
            assert owner.__dict__.keys() == expected.keys()
            for key, value in expected.items():
                assert_same(owner.getncattr(key), value)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_attributes_of_a_lone_array_keep_their_types(tmp_path, zarr_format):
    write_netcdf(tmp_path / "a.nc", {"v": (("x",), np.int16([1, 2]), TYPED)})
    member = copy(tmp_path, "a.nc", "a.zarr", zarr_format=zarr_format) / "v"
    for target in ("b.zarr", "a.zarr/w"):
        dr.store(dr.open(member), tmp_path / target, sync=False)
    assert xr.open_zarr(tmp_path / "a.zarr", decode_cf=False).w.attrs.keys() == TYPED.keys()
    attrs = dr.open(tmp_path / "b.zarr").attrs
    assert attrs.keys() == TYPED.keys()
    for key, value in TYPED.items():
        assert_same(attrs[key], value)


@pytest.mark.parametrize(
    ("values", "fill"), [(np.array([b"a", b"b"]), b"b"), (["a", "none"], "none")]
)
def test_a_fill_value_of_text(tmp_path, values, fill):
    write_netcdf(tmp_path / "a.nc", {"v": (("x",), values, {"_FillValue": fill})})
    with pytest.warns(UserWarning, match="xarray cannot read"):
        store = copy(tmp_path, "a.nc", "a.zarr")
    assert xr.open_zarr(store, concat_characters=False).v.values.tolist() == list(values)
    with netCDF4.Dataset(copy(tmp_path, "a.zarr", "b.nc")) as file:
        assert file["v"].getncattr("_FillValue") == fill


@pytest.mark.parametrize("options", [{"compressor": "gzip"}, {"verify": True}], ids=str)
def test_booleans_are_written_as_xarray_does(tmp_path, options):
    data = xr.Dataset({"mask": ("x", [True, False, True]), "flag": True})
    dr.store(data, tmp_path / "a.nc", sync=False, **options)
    result = xr.load_dataset(tmp_path / "a.nc")
    xr.testing.assert_identical(result, data)
    assert result.mask.dtype == bool


@pytest.mark.parametrize("scales", [("0.5", "0.5"), ("0.5", "2")])
def test_packing_that_is_spelled_as_text(tmp_path, scales):
    for number, scale in enumerate(scales):
        v = ("time",), np.int16([-1, 10]), {"scale_factor": scale, "add_offset": "1"}
        with h5py.File(write_netcdf(tmp_path / f"{number}.nc", {"v": v}), "a") as file:
            file["v"].attrs["_FillValue"] = np.bytes_("-1")
    dr.store(dr.open_group(tmp_path, concat="time"), tmp_path / "a.zarr", sync=False)
    expected = [np.nan, 6, np.nan, 1 + 10 * float(scales[1])]
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr").v, expected)

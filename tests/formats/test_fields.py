"""Fields in file names become named axes."""

import itertools

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import draster as dr
from tests.formats.files import draster, month, write_netcdf
from tests.support import arange, assert_same


def planes(folder, name, **fields):
    """Save a plane for each combination of the fields' values, and return them all."""
    whole = arange(*map(len, fields.values()), 2, 3, dtype="u2")
    for index in np.ndindex(whole.shape[:-2]):
        path = folder / name.format(
            **{k: v[i] for (k, v), i in zip(fields.items(), index, strict=True)}
        )
        path.parent.mkdir(exist_ok=True)
        (tifffile.imwrite if path.suffix == ".tif" else np.save)(path, whole[index])
    return whole


def test_t_c_and_z_come_in_that_order(tmp_path):
    whole = planes(tmp_path, "z{z}_t{t:03}_c{c}.tif", t=[1, 2], c=[405, 488], z=range(8, 12))
    draster("copy", tmp_path / "z{z}_t{t}_c{c}.tif", tmp_path / "out.zarr", "--no-sync")
    result = zarr.open_array(tmp_path / "out.zarr")
    assert result.metadata.dimension_names == ("t", "c", "z", "y", "x")
    assert_same(result[...], whole)


@pytest.mark.parametrize(
    ("name", "pattern", "fields"),
    [
        ("{z}_{c}.npy", None, {"c": ["Alexa_488", "DAPI"], "z": [-1, 0, 1]}),
        ("t{t}/{well}_t{t:02}.npy", "t{t}/{well}_t{t}.npy", {"well": ["A2", "A10"], "t": [1, 2]}),
        ("{t:02}{z:03}.npy", "{t:02d}{z:03d}.npy", {"t": [9, 10], "z": [0, 1]}),
        ("z{z}_{z}x.npy", "z{z}_*.npy", {"z": [0.25, 0.5, 0.75]}),
        ("{t}.npy", None, {"t": [20200130, 20200131, 20200201]}),
        ("{z}.npy", "{z:s}.npy", {"z": [1, 2, 10]}),
        ("{z}.npy", None, {"z": [7]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kinds_of_name(tmp_path, name, pattern, fields):
    whole = planes(tmp_path, name, **fields)
    x = dr.open(tmp_path / (pattern or name))
    assert_same(x, whole)
    assert x._expr.metadata.dims == (*fields, None, None)


def test_a_field_that_the_files_have_as_an_axis_extends_it(tmp_path):
    whole = planes(tmp_path, "{x}_{y}.tif", y=[0, 1], x=[0, 1, 2])
    assert_same(dr.open(tmp_path / "{x}_{y}.tif"), np.block([list(row) for row in whole]))


@pytest.mark.parametrize("lost", [["t1_z09"], ["t0_z09", "t1_z09"]])
def test_a_missing_plane_is_named(tmp_path, lost):
    planes(tmp_path, "t{t}_z{z:02}.npy", t=[0, 1], z=[8, 9, 10, 11])
    for name in lost:
        (tmp_path / f"{name}.npy").unlink()
    message = draster("copy", tmp_path / "t{t}_z{z}.npy", tmp_path / "out.zarr", fails=True)
    assert f"{tmp_path}/{lost[0]}.npy: No such file" in message


def test_names_that_do_not_fit(tmp_path):
    whole = planes(tmp_path, "z{z}.npy", z=[0, 1, "max"])
    with pytest.warns(UserWarning, match=r"leaving out 1 file.*zmax"):
        assert_same(dr.open(tmp_path / "z{z}.npy"), whole[:2])
    np.save(tmp_path / "z01.npy", whole[0])
    with pytest.raises(ValueError, match="have the same z"):
        dr.open(tmp_path / "z{z:d}.npy")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        dr.open(tmp_path / "t{t}.npy")
    with pytest.raises(ValueError, match="only source"):
        dr.open([tmp_path / "z{z:d}.npy", tmp_path / "zmax.npy"])


def test_real_braces_are_no_fields(tmp_path):
    whole = planes(tmp_path, "{{id}}/{z}.npy", z=[0, 1])
    planes(tmp_path, "other/{z}.npy", z=[0, 1, "{z}"])
    for source in ("{id}", "{id}/*.npy", "{id}/{z}.npy"):
        assert_same(dr.open(tmp_path / source), whole)
    assert dr.open(tmp_path / "other/{z}.npy").shape == (2, 3)


def test_a_field_is_a_coordinate_of_a_data_set(tmp_path):
    members = ["r1i1", "r2i1", "r10i1"]
    for (number, member), day in itertools.product(enumerate(members), (0, 3)):
        dims, values, attrs = month(day)["t"]
        write_netcdf(tmp_path / f"{member}-{day}.nc", month(day, t=(dims, values + number, attrs)))
    draster(
        "copy",
        tmp_path / "{member}-*.nc",
        tmp_path / "out.zarr",
        "--concat",
        "time",
        "--name",
        "t",
        "--sel",
        "member=r2i1:",
        "--no-sync",
    )
    result = xr.open_zarr(tmp_path / "out.zarr")
    assert result.member.values.tolist() == members[1:]
    assert_same(result.t, arange(6, 2, 4, dtype="f4") + np.float32([1, 2]).reshape(2, 1, 1, 1))

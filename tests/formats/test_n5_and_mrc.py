"""The voxel sizes of N5 and MRC. The contract tests cover their values."""

import json

import mrcfile
import numpy as np
import pytest

import draster as dr
from tests.formats.files import write_n5
from tests.formats.ome_stores import read_image
from tests.support import arange, assert_same

VOLUME = arange(5, 6, 7, dtype="u2")
COSEM = {"axes": list("zyx"), "units": ["nm"] * 3, "scale": [40, 8, 4], "translate": [0, 0, 1]}


@pytest.mark.parametrize(
    ("group", "own", "offset"),
    [
        ({}, {"resolution": [4, 8, 40], "units": ["nm"] * 3, "axes": list("xyz")}, None),
        ({}, {"transform": COSEM}, 1),
        (
            {"pixelResolution": {"dimensions": [2, 4, 40], "unit": "nm"}},
            {"downsamplingFactors": [2, 2, 1]},
            1,
        ),
    ],
)
def test_n5(tmp_path, group, own, offset):
    write_n5(tmp_path / "a.n5/raw/s1", VOLUME, note="kept", **own)
    (tmp_path / "a.n5/raw/attributes.json").write_text(json.dumps(group))
    for x in (dr.open(tmp_path / "a.n5", "raw/s1"), dr.open(tmp_path / "a.n5/raw/s1")):
        assert_same(x, VOLUME)
        found = [(axis.name, axis.scale, axis.unit) for axis in x.axes]
        assert found == [("z", 40, "nm"), ("y", 8, "nm"), ("x", 4, "nm")]
        assert (x.axes[2].offset, x.attrs["note"]) == (offset, "kept")
    dr.store(x[..., ::2], tmp_path / "a.ome.zarr", levels=1)
    assert read_image(tmp_path / "a.ome.zarr")[0].scale == {"z": 40, "y": 8, "x": 8}


@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
def test_mrc(tmp_path, dtype):
    with mrcfile.new(tmp_path / "a.map", VOLUME.astype(dtype)) as mrc:
        mrc.voxel_size, mrc.header.origin = (1.1, 2, 3), (10, 0, 0)
        mrc.set_extended_header(np.zeros(100, "V1"))
    dr.store(dr.open(tmp_path / "a.map")[..., 2:], tmp_path / "a.ome.zarr", levels=1, verify=True)
    (level,) = read_image(tmp_path / "a.ome.zarr")
    np.testing.assert_array_equal(level.values, VOLUME[..., 2:])
    assert (level.scale, level.offset["x"]) == ({"z": 3, "y": 2, "x": 1.1}, 12.2)


SIZE = {"resolution": [4, 8, 40], "units": ["nm"] * 3}
HALVED = {"downsamplingFactors": [2, 2, 1]}


@pytest.mark.parametrize(
    ("group", "full", "lower"),
    [
        (SIZE, {}, HALVED),
        ({}, SIZE, SIZE | HALVED),
        ({}, SIZE, SIZE | HALVED | {"resolution": [8, 16, 40]}),
        (SIZE | {"downsamplingFactors": [[1, 1, 1], [2, 2, 1]]}, {}, {}),
        (SIZE | {"scales": [[1, 1, 1], [2, 2, 1]]}, {}, {}),
    ],
)
def test_an_n5_pyramid_is_one_image_with_true_levels(tmp_path, group, full, lower):
    write_n5(tmp_path / "a.n5/s0", VOLUME, **full)
    write_n5(tmp_path / "a.n5/s1", VOLUME[:, ::2, ::2], **lower)
    (tmp_path / "a.n5/attributes.json").write_text(json.dumps(group | {"offset": [0, 0, 80]}))
    axes = dr.open(tmp_path / "a.n5", "s1").axes
    assert ([axis.scale for axis in axes], axes[0].offset) == ([40, 16, 8], 80)
    dr.store(dr.open_group(tmp_path / "a.n5"), tmp_path / "a.ome.zarr")
    level = read_image(tmp_path / "a.ome.zarr")[0]
    assert_same(level.values, VOLUME)
    assert level.scale == {"z": 40, "y": 8, "x": 4}


def test_an_n5_level_without_factors_does_not_take_the_full_resolution(tmp_path):
    write_n5(tmp_path / "a.n5/s1", VOLUME)
    (tmp_path / "a.n5/attributes.json").write_text(json.dumps(SIZE))
    with pytest.warns(UserWarning, match="how much coarser"):
        assert dr.open(tmp_path / "a.n5/s1").axes[0].scale is None


@pytest.mark.parametrize(
    ("name", "mz", "size"), [("a.mrc", 5, 3), ("a.mrc", 1, None), ("a.mrcs", 5, None)]
)
def test_mrc_without_a_space_group_may_be_a_volume(tmp_path, name, mz, size):
    with mrcfile.new(tmp_path / name, VOLUME) as mrc:
        mrc.header.ispg, mrc.header.mz = 0, mz
        mrc.voxel_size, mrc.header.cellb = 3, (90, 90, 120)
    x = dr.open(tmp_path / name)
    assert (x.axes[0].scale, x.attrs["cell_angles"]) == (size, [90, 90, 120])


@pytest.mark.parametrize(
    ("flags", "version", "dtype", "offset"),
    [(0, 0, "u1", -10.1), (5, 0, "i1", 10.1), (1, 20140, "i1", 10.1)],
)
def test_imod_states_the_signs_of_its_bytes_and_origin(tmp_path, flags, version, dtype, offset):
    with mrcfile.new(tmp_path / "a.mrc", VOLUME.astype("i1")) as mrc:
        mrc.voxel_size, mrc.header.origin, mrc.header.nversion = 1, (10.1, 0, 0), version
    with open(tmp_path / "a.mrc", "r+b") as file:
        file.seek(152)
        file.write(b"IMOD" + bytes([flags, 0, 0, 0]))
    assert_same(x := dr.open(tmp_path / "a.mrc"), VOLUME.astype(dtype))
    assert x.axes[2].offset == offset


def test_an_old_mrc_header_is_refused_for_what_it_lacks(tmp_path):
    (tmp_path / "a.mrc").write_bytes(bytes(2048))
    with pytest.raises(ValueError, match=r"a\.mrc.*Map ID"):
        dr.open(tmp_path / "a.mrc")

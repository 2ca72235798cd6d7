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

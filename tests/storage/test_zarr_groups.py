"""Groups against xarray."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr

from draster._formats.registry import open_contents
from draster._formats.zarr.writer import ZarrWriter
from draster._io.opening import open_folder, open_parent
from draster._storage.metadata import Metadata
from draster._storage.sink import ArraySpec, WriteRequest
from tests.storage.boxes import assert_reads, fill, read
from tests.storage.seeded import served
from tests.support import arange

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")


def climate():
    warmth = arange(3, 4, dtype="f4")
    warmth[1, 1] = np.nan
    dataset = xr.Dataset(
        {
            "warmth": (("time", "site"), warmth, {"units": "K", "more": {"a": [1, 2]}}),
            "packed": (("time", "site"), warmth),
            "count": (("time", "site"), arange(3, 4)),
            "height": ((), 2.0),
        },
        coords={
            "time": np.arange(3).astype("M8[D]").astype("M8[ns]"),
            "site": np.array(["a", "bb", "", "Zürich"], object),
        },
        attrs={"title": "test"},
    )
    dataset.warmth.encoding = {"_FillValue": -999.0}
    dataset.packed.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    return xr.DataTree.from_dict({"/": dataset, "/a/b": dataset, "/c": xr.Dataset(attrs={"n": 1})})


@pytest.mark.parametrize("target_format", [2, 3])
@pytest.mark.parametrize("source_format", [2, 3])
def test_xarray_opens_a_copy_as_it_does_the_source(tmp_path, source_format, target_format):
    climate().to_zarr(tmp_path / "a.zarr", zarr_format=source_format)
    contents = open_contents(tmp_path / "a.zarr")
    specs = {
        name: ArraySpec(source.shape, source.dtype, source.metadata, (2,) * len(source.shape), None)
        for name, source in contents.arrays.items()
    }
    where = open_folder(tmp_path / "b.zarr", sync=False).split()
    writer = ZarrWriter(
        WriteRequest(*where, specs, contents.group_attrs, zarr_format=target_format)
    )
    for name, source in contents.arrays.items():
        fill(writer.sinks[name], read(source))
    with pytest.raises(FileNotFoundError):
        zarr.open(tmp_path / "b.zarr", mode="r")
    writer.seal()
    expected = xr.open_datatree(tmp_path / "a.zarr", engine="zarr")
    for consolidated in (True, False):
        copied = xr.open_datatree(tmp_path / "b.zarr", engine="zarr", consolidated=consolidated)
        xr.testing.assert_identical(copied, expected)
        assert copied["count"].dtype == "i4"
        assert copied["warmth"].encoding["_FillValue"] == -999


@pytest.mark.parametrize(
    "names", [["../x"], ["/x"], ["a/../../x"], ["a//b"], ["zarr.json"], ["a", "a/b"], ["", "a"]]
)
def test_names_cannot_leave_the_target_or_clash(tmp_path, names):
    specs = dict.fromkeys(names, ArraySpec((2,), np.dtype("i4"), Metadata(), (2,), None))
    with pytest.raises(ValueError, match="cannot"):
        ZarrWriter(WriteRequest(*open_parent(tmp_path / "a.zarr"), specs, {}))


def test_groups_nested_past_the_limit_are_refused(tmp_path):
    zarr.create_group(tmp_path)
    (tmp_path / "loop").symlink_to(".")
    with pytest.raises(ValueError, match="over 32 groups deep"):
        open_contents(tmp_path)


def test_one_unreadable_array_does_not_block_the_others(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("good", data=arange(3))
    group.create_array("blobs", shape=(2,), dtype="variable_length_bytes")
    changes = {
        "codec": {"codecs": [{"name": "bytes"}, {"name": "example.codec"}]},
        "dtype": {"data_type": "example.type"},
        "grid": {"chunk_grid": {"name": "rectilinear", "configuration": {}}},
        "keys": {"chunk_key_encoding": {"name": "example.keys"}},
        "field": {"example.field": {"must_understand": True}},
        "setting": {"codecs": [{"name": "bytes", "configuration": {"example.setting": 1}}]},
        "kind": {"node_type": "example.kind"},
    }
    for name, change in changes.items():
        group.create_array(name, data=arange(3))
        amend(tmp_path / name, change)
    group.create_array("cut", data=arange(3))
    (tmp_path / "cut/zarr.json").write_text("{")
    group.create_array("odd/inside", data=arange(3))
    amend(tmp_path / "odd", {"example.field": 1})

    contents = open_contents(tmp_path)
    assert list(contents.arrays) == ["good"]
    assert read(contents.arrays["good"]).tolist() == [0, 1, 2]
    assert contents.unreadable.keys() == {*changes, "blobs", "cut", "odd"}
    assert "blobs holds items of varying length" in contents.unreadable["blobs"]
    for name in changes:
        assert ("rectilinear" if name == "grid" else "example.") in contents.unreadable[name]


def amend(path, change):
    document = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(json.dumps(document | change))


@pytest.mark.parametrize("node", ["", "a"])
@pytest.mark.parametrize("field", ["example", "consolidated_metadata"])
def test_an_unknown_field_is_passed_over_only_if_it_says_so(tmp_path, node, field):
    zarr.create_group(tmp_path).create_array("a", data=arange(3))
    amend(tmp_path / node, {field: {"kind": "other", "must_understand": False}})
    assert read(open_contents(tmp_path).arrays["a"]).tolist() == [0, 1, 2]
    for value in ({"kind": "other", "must_understand": True}, {"kind": "other"}, 1):
        amend(tmp_path / node, {field: value})
        with pytest.raises(ValueError, match=f"'{field}' is unknown, and a reader must"):
            open_contents(tmp_path / node)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stale_consolidated_metadata_gives_only_names(tmp_path, no_cloud, zarr_format):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=zarr_format)
    for name in ("x", "gone", "sub/y"):
        group.create_array(name, data=arange(4), attributes={"scale_factor": 1})
    zarr.consolidate_metadata(tmp_path / "a.zarr")
    data = arange(6, dtype="f4")
    group.create_array("x", data=data, attributes={"scale_factor": 2}, overwrite=True)
    shutil.rmtree(tmp_path / "a.zarr/gone")
    with served(tmp_path) as url:
        arrays = open_contents(f"{url}/a.zarr").arrays
        assert arrays.keys() == {"x", "sub/y"}
        assert arrays["x"].metadata.attrs == {"scale_factor": 2}
        assert arrays["x"].reference() is not arrays["x"]
        for source in (arrays["x"], arrays["x"].reference()):
            assert_reads(source, data)

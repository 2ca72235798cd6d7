"""An OME-Zarr image, read and written: valid, and true to its values."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import draster as dr
from tests.formats.files import draster
from tests.formats.ome_stores import (
    SCALES,
    WINDOW,
    assert_levels,
    ome,
    pyramid,
    read_image,
    write_group,
    write_image,
)
from tests.support import assert_same

VALUES = np.random.default_rng(0).integers(0, 999, (2, 4, 15, 24), "u2")
YX = (1, 1, 2, 2)
pytestmark = pytest.mark.filterwarnings("error::UserWarning:draster")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def levels():
    return write_image("in.zarr", VALUES)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_open_gives_the_full_resolution_and_its_axes(version):
    levels = write_image("in.zarr", VALUES, version=version)
    x = dr.open("in.zarr")
    assert_same(x, VALUES)
    assert [axis.name for axis in x.axes] == list("czyx")
    assert x.axes[0].labels == ("DAPI", "GFP")
    assert (x.axes[3].scale, x.axes[3].unit) == (0.5, "micrometer")
    for level in (dr.open("in.zarr", "1"), dr.open_group("in.zarr")["1"], dr.open("in.zarr/1")):
        assert_same(level, levels[1])
        assert (level.axes[3].scale, level.axes[3].offset) == (1, 0.25)

    # A level that is picked by name is an array like any other.
    dr.store(dr.open("in.zarr", "1"), "level.zarr")
    assert_same(zarr.open_array("level.zarr")[...], levels[1])


@pytest.mark.parametrize(("old", "zarr_format"), [("0.4", 2), ("0.4", 3), ("0.5", 2)])
def test_a_copy_keeps_the_levels_in_the_version_of_its_format(old, zarr_format):
    levels = write_image("in.zarr", VALUES, version=old)
    draster("copy", "in.zarr", "out.zarr", "--zarr-format", zarr_format, "--chunks", "z=2")
    assert assert_levels("out.zarr", levels)[0].chunks[1] == 2
    attrs = zarr.open_group("out.zarr").attrs
    assert set(attrs) == ({"ome"} if zarr_format == 3 else {"multiscales", "omero"})
    assert ome("out.zarr")["omero"]["channels"] == ome("in.zarr")["omero"]["channels"]
    if zarr_format == 2:
        assert json.loads(Path("out.zarr/0/.zarray").read_text())["dimension_separator"] == "/"


@pytest.mark.parametrize(
    ("options", "change"),
    [
        (["--select", "c=1:2,z=::2"], lambda x, f: x[1:2, ::2]),
        (["--select", "z=1,y=4:,x=8:20"], lambda x, f: x[:, 1, 4 // f :, 8 // f : 20 // f]),
        (["--pattern", "c z y x -> c x y z"], lambda x, f: x.transpose(0, 3, 2, 1)),
        (["in.zarr", "--concat", "c"], lambda x, f: np.concatenate([x, x])),
        (["--pixel-size", "y,x=1um"], lambda x, f: x),
    ],
)
def test_levels_are_copied_when_they_can_be(levels, options, change):
    draster("copy", "in.zarr", *options, "--target", "out.zarr", "--verify")
    assert_levels("out.zarr", [change(x, 2**number) for number, x in enumerate(levels)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--select", "x=3:20"], pyramid(VALUES[..., 3:20], YX, YX)),
        (["--select", "y=::2", "--levels", 2], pyramid(VALUES[:, :, ::2], YX)),
        (["--downsample", "nearest"], pyramid(VALUES, YX, YX, method="stride")),
        (["--astype", "i4", "--select", "z=:2"], pyramid(VALUES[:, :2].astype("i4"), YX, YX)),
        (["in.zarr", "--concat", "y"], pyramid(np.concatenate([VALUES] * 2, 2), YX, YX)),
    ],
)
def test_levels_are_rebuilt_when_they_must_be(levels, options, expected):
    draster("copy", "in.zarr", *options, "--target", "out.zarr", "--verify")
    assert_levels("out.zarr", expected)


def test_every_level_tells_where_its_voxels_are():
    """A voxel holds its position along the axis that its channel stands for."""
    shape = (8, 32, 48)
    places = [np.arange(n) * SCALES[dim] for dim, n in zip("zyx", shape, strict=True)]
    write_image("in.zarr", np.stack(np.meshgrid(*places, indexing="ij")), method="mean")
    rng = np.random.default_rng(1)
    warnings.filterwarnings("ignore", "positions fall along")
    for case in range(int(os.environ.get("DRASTER_OME_CHAINS", "9"))):
        x = dr.open("in.zarr")
        for _ in range(3):
            axis, step = int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, 3, -1]))
            start = int(rng.choice([0, 1, 4])) % x.shape[axis]
            x = x[*[slice(None)] * axis, start:][*[slice(None)] * axis, ::step]
            x = x.transpose(0, *rng.permutation([1, 2, 3]).tolist())
        how = [{}, {"downsample": "nearest"}, {"zarr_format": 2}][case % 3]
        dr.store(x, target := f"{case}.zarr", **how)
        full, *_ = levels = read_image(target)
        assert len(levels) == 3
        for level in levels:
            for number, name in enumerate([axis.name for axis in x.axes[1:]]):
                held = np.moveaxis(level.values["zyx".index(name)], number, 0)[:, 0, 0]
                said = level.offset[name] + np.arange(len(held)) * level.scale[name]
                # A partial block at the edge is the mean of fewer voxels than its size says.
                whole = x.shape[number + 1] // round(level.scale[name] / full.scale[name])
                np.testing.assert_allclose(said[:whole], held[:whole], err_msg=str(case))
                slack = abs(level.scale[name] - full.scale[name]) / 2 * ("downsample" not in how)
                np.testing.assert_allclose(said, held, atol=slack, err_msg=str(case))


def test_a_flip_is_stated_where_most_readers_look(levels):
    flipped = dr.open("in.zarr")[..., ::-1]
    dr.store(flipped, "one.zarr", levels=1)
    (entry,) = ome("one.zarr")["multiscales"]
    assert "coordinateTransformations" not in entry
    with pytest.warns(UserWarning, match="positions fall along 'x'"):
        dr.store(flipped, "three.zarr")
    for level, *_ in map(read_image, ["one.zarr", "three.zarr"]):
        assert (level.scale["x"], level.offset["x"]) == (-0.5, 11.5)


def test_tables_go_with_the_pixels_that_they_describe(levels):
    zarr.open_group("in.zarr").create_group("tables").create_array("rois/X", data=np.eye(2))
    draster("copy", "in.zarr", "same.zarr", "--astype", "f8", "--select", "c=1:")
    assert_same(zarr.open_array("same.zarr/tables/rois/X")[...], np.eye(2))
    group = dr.open_group("in.zarr")
    with pytest.warns(UserWarning, match="leaving out 'tables'"):
        dr.store(group | {"0": group["0"][..., 4:]}, "out.zarr")
    assert not Path("out.zarr/tables").exists()
    draster("copy", "in.zarr", "tables.zarr", "--name", "tables/*")


@pytest.mark.parametrize("cut", ["x=13:22,z=1", "x=8:20"])
def test_each_level_has_its_own_coordinates(levels, cut):
    attrs = ome("in.zarr")
    for number, dataset in enumerate(attrs["multiscales"][0]["datasets"]):
        dataset["path"] = f"scale{number}/image"
    group = write_group("tree.zarr", "0.5", attrs)
    for number, level in enumerate(read_image("in.zarr")):
        own = group.create_group(f"scale{number}")
        own.create_array("image", data=level.values, dimension_names=list("czyx"))
        for dim, n in zip("zyx", level.values.shape[1:], strict=True):
            line = level.offset[dim] + np.arange(n) * level.scale[dim]
            own.create_array(dim, data=line, dimension_names=[dim])
    draster("copy", "tree.zarr", "out.zarr", "--select", cut)
    for number, level in enumerate(read_image("out.zarr")):
        found = xr.load_dataset("out.zarr", group=f"scale{number}", consolidated=False)
        for dim in "yx":
            said = level.offset[dim] + np.arange(found.sizes[dim]) * level.scale[dim]
            np.testing.assert_allclose(found[dim], said)
        assert found["z"].shape == (() if "z" in cut else (4,))


def test_axes_stay_true_under_append_and_region(levels):
    x = dr.open("in.zarr")
    plain = {"dims": "c,z,y,x", "pixel_size": {"z": "2um", "x": "1um"}}
    dr.store(VALUES, "a.zarr", channels="A,B", **plain)
    dr.store(a := VALUES[:1], "b.zarr", channels="C", **plain)
    dr.store(dr.open("b.zarr"), "a.zarr", append="c")
    dr.store(a, "a.zarr", append="c")
    assert zarr.open_array("a.zarr").attrs["axis_labels"] == {"c": ["A", "B", "C", None]}
    dr.store(dr.open("b.zarr")[..., 4:], "a.zarr", region={"c": slice(2, 3), "x": slice(4, 24)})
    with pytest.warns(UserWarning, match="differs in the labels of axis 'c'"):
        dr.store(dr.open("b.zarr"), "a.zarr", region={"c": slice(0, 1)})
    with pytest.warns(UserWarning, match="differs in the offset of axis 'x'"):
        dr.store(dr.open("b.zarr")[..., 4:], "a.zarr", region={"c": slice(2, 3), "x": slice(20)})
    dr.store(VALUES, "c.zarr", **plain)
    dr.store(VALUES, "d.zarr", **plain)
    with pytest.warns(UserWarning, match="dropping the scale of axis 'z'"):
        dr.store(dr.open("d.zarr")[:, ::2], "c.zarr", append="z")
    assert zarr.open_array("c.zarr").attrs["pixel_size"] == {"x": 1}
    dr.store(x, "one.zarr", levels=1)
    with pytest.raises(ValueError, match="list of channels out of date"):
        dr.store(a, "one.zarr/0", append="c")


def test_means_of_fill_values_are_no_secret():
    x = xr.DataArray(VALUES[0, 0], dims=("y", "x"), attrs={"_FillValue": 7})
    dr.store(x, "nearest.ome.zarr", levels=2, downsample="nearest")
    with pytest.warns(UserWarning, match="count the fill value 7"):
        dr.store(x, "mean.ome.zarr", levels=2)


def test_channels_keep_their_names_and_colours(levels):
    dr.store(dr.open("in.zarr")[[1, 0, 0]], "out.zarr")
    assert_levels("out.zarr", [level[[1, 0, 0]] for level in levels])
    channels = ome("out.zarr")["omero"]["channels"]
    found = [(channel["label"], channel["color"], channel["window"]) for channel in channels]
    assert found == [("GFP", "000003", WINDOW), *[("DAPI", "000004", WINDOW)] * 2]

    with pytest.warns(UserWarning, match="names and colours of the channels"):
        dr.store(dr.open("in.zarr")[1], "one.zarr")
    assert_levels("one.zarr", [level[1] for level in levels])
    assert "omero" not in ome("one.zarr")


def test_what_is_no_image_any_more_claims_to_be_none(levels):
    group = dr.open_group("in.zarr")
    group["0"] = group["0"].transpose(1, 2, 3, 0)
    with pytest.warns(UserWarning, match="leaving out the OME metadata"):
        dr.store(group, "out.zarr")
    assert not zarr.open_group("out.zarr").attrs
    assert_same(zarr.open_array("out.zarr/1")[...], levels[1].transpose(1, 2, 3, 0))
    with pytest.warns(UserWarning, match="storing a plain array"):
        dr.store(dr.open("in.zarr")[0, 0, 0], "row.zarr")
    assert zarr.open_array("row.zarr").attrs["pixel_size"] == {"x": 0.5}


def test_a_group_of_other_arrays(levels):
    dr.store(zarr.open_group("in.zarr", mode="r"), "wrapped.zarr", zarr_format=2)
    assert assert_levels("wrapped.zarr", levels)[2].scale["x"] == 2

    group = dr.open_group("in.zarr")
    dr.store(group | {"0": VALUES + 1}, "new.zarr")
    assert assert_levels("new.zarr", pyramid(VALUES + 1, YX, YX))[2].scale["x"] == 2
    dr.store(group | {"2": levels[2] + 1}, "own.zarr")
    assert_levels("own.zarr", [*levels[:2], levels[2] + 1])
    draster("copy", "in.zarr", "fewer.zarr", "--drop", "0")
    assert assert_levels("fewer.zarr", levels[1:])[0].scale["x"] == 1


def test_other_formats_take_an_image():
    levels = write_image("in.zarr", VALUES, version="0.4")
    draster("copy", "in.zarr", "out.npy", "--select", "c=1")
    assert_same(np.load("out.npy"), VALUES[1])
    draster("copy", "in.zarr", "out.nc", "--select", "3=4:")
    assert_same(xr.load_dataset("out.nc")["1"], levels[1][..., 2:])
    dr.store(dict(dr.open_group("in.zarr")), "levels.nc")
    assert_same(xr.load_dataset("levels.nc")["2"], levels[2])
    draster("copy", "in.zarr", "out.zarr", "--name", "1")
    assert_same(zarr.open_array("out.zarr")[...], levels[1])


def test_an_old_version_becomes_a_current_one():
    group = write_group("in.zarr", "0.4", {})
    group.attrs["multiscales"] = [{"version": "0.2", "datasets": [{"path": "0"}, {"path": "1"}]}]
    for number, level in enumerate(levels := pyramid(VALUES[None], (1, *YX), method="max")):
        group.create_array(str(number), data=level)
    draster("copy", "in.zarr", "out.zarr")
    assert assert_levels("out.zarr", levels)[1].scale["x"] == 2


@pytest.mark.parametrize("zarr_format", [None, 2])
def test_a_new_image_tends_to_cubes_and_ends_at_one_chunk(zarr_format):
    values = np.random.default_rng(0).integers(0, 255, (2, 12, 64, 61), "u1")
    sizes = {"z": "2um", "y": "400nm", "x": (0.4, "micrometer")}
    dr.store(
        values,
        "out.ome.zarr",
        dims=("c", "z", "y", "x"),
        pixel_size=sizes,
        channels=["DAPI", "<GFP>"],
        chunks=(1, 8, 8, 8),
        zarr_format=zarr_format,
    )
    last = assert_levels("out.ome.zarr", pyramid(values, YX, YX, (1, 2, 2, 2)))[-1]
    assert last.scale == pytest.approx({"c": 1, "z": 4, "y": 3200, "x": 3.2})
    assert last.offset == pytest.approx({"c": 0, "z": 1, "y": 1400, "x": 1.4})
    found = ome("out.ome.zarr")
    version = found["multiscales"][0]["version"] if zarr_format else found["version"]
    assert version == ("0.4" if zarr_format else "0.5")
    units = [axis.get("unit") for axis in found["multiscales"][0]["axes"]]
    assert units == [None, "micrometer", "nanometer", "micrometer"]
    assert [channel["label"] for channel in found["omero"]["channels"]] == ["DAPI", "<GFP>"]


@pytest.mark.parametrize(
    ("shape", "chunks", "count"),
    [((3, 2, 300, 700, 900), (1, 1, 64, 128, 128), 4), ((5000, 3000), (1024, 1024), 4)],
)
def test_default_chunks_suit_a_viewer(shape, chunks, count):
    encodings = dr.plan(dr.zeros(shape, dtype="u2"), "out.ome.zarr")._job.writer.encodings()
    assert (encodings["0"].chunks, len(encodings)) == (chunks, count)


def test_coordinates_become_scales_and_channel_names():
    x = ("x", 3 + np.arange(24) / 2, {"units": "um"})
    coords = {"c": ["a", "b"], "x": x, "z": [0, 1, 2, 9]}
    with pytest.warns(UserWarning, match="leaving out 'z':"):
        dr.store(xr.DataArray(VALUES, dims=list("czyx"), coords=coords), "out.ome.zarr")
    c, _, _, x = dr.open("out.ome.zarr").axes
    assert (c.labels, x.scale, x.offset, x.unit) == (("a", "b"), 0.5, 3, "micrometer")
    assert_levels("out.ome.zarr", [VALUES])


def test_no_level_is_left_out_of_date_in_silence(levels):
    for target in ("in.zarr", "in.zarr/0"):
        with pytest.raises(ValueError, match="other levels out of date"):
            dr.store(VALUES, target, append=1)
    with pytest.warns(UserWarning, match="other levels out of date"):
        dr.store(VALUES[:1] + 1, "in.zarr/0", region=(slice(0, 1),))
    assert_levels("in.zarr", [np.stack([VALUES[0] + 1, VALUES[1]]), *levels[1:]])


def test_colours_move_to_the_front():
    rgb = VALUES[0, :3].transpose(1, 2, 0).astype("u1")
    tifffile.imwrite("rgb.tif", rgb, photometric="rgb")
    with pytest.warns(UserWarning, match="in the order s, y, x"):
        dr.store(dr.open("rgb.tif"), "out.ome.zarr", chunks=(8, 12, 3), levels=2)
    expected = pyramid(rgb.transpose(2, 0, 1), (1, 2, 2))
    assert assert_levels("out.ome.zarr", expected)[0].chunks == (3, 8, 12)


def test_a_pattern_names_the_axes_of_a_mosaic():
    np.save("tiles.npy", VALUES[0])
    pattern = ["--pattern", "(r c) y x -> (r y) (c x)", "--size", "r=2"]
    draster("copy", "tiles.npy", "out.ome.zarr", *pattern, "--levels", 2)
    assert_levels("out.ome.zarr", pyramid(np.block([[*VALUES[0, :2]], [*VALUES[0, 2:]]]), (2, 2)))


@pytest.mark.parametrize(
    ("x", "target", "options", "message"),
    [
        (VALUES, "a.ome.zarr", {}, "each axis needs a name"),
        (VALUES[0, 0, 0], "a.ome.zarr", {}, "2 to 5 axes"),
        (VALUES, "a.ome.zarr", {"dims": "a,b,y,x"}, "at most one each"),
        (VALUES, "a.zarr", {"dims": "z,y,x"}, "one name for each axis"),
        (VALUES, "a.zarr", {"dims": "z,y,x,x"}, "twice"),
        (VALUES[0], "a.ome.zarr", {"levels": 0}, "levels must be"),
        (VALUES[0], "a.ome.zarr", {"levels": 9}, "at most 6 levels"),
        (VALUES[0], "a.npy", {"levels": 2}, "has no levels"),
        (VALUES[0], "a.ome.zarr", {"downsample": "max"}, "downsample must be"),
        (VALUES[0], "a.ome.zarr", {"pixel_size": {"w": 1}}, "names the axis 'w'"),
        (VALUES[0], "a.ome.zarr", {"pixel_size": {"x": "1 furlong"}}, "a unit of length"),
        (VALUES[0], "a.ome.zarr", {"pixel_size": {"x": 0}}, "positive"),
        (VALUES[0, 0], "a.ome.zarr", {"channels": ["a"]}, "an axis of channels"),
        (VALUES, "a.ome.zarr", {"channels": ["a"]}, "has 1 names, and the image has 2"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(x, target, options, message):
    with pytest.raises(ValueError, match=message):
        dr.store(x, target, **options)
    assert not list(Path().iterdir())

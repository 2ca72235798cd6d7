"""TIFF and OME-TIFF targets, and metadata that follows a TIFF's data. tifffile is the judge."""

import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import zarr

import draster as dr
from tests.formats.files import draster
from tests.formats.ome_stores import ome, read_image
from tests.support import arange, assert_same

CZYX = arange(2, 3, 40, 50, dtype="u2")
NAMES = ['<DAPI> & "co"', "GFP µ"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_ome(path="in.ome.tif"):
    planes = {"PositionX": [10.0] * 6, "PositionXUnit": ["µm"] * 6}
    channels = {"Name": ["DAPI", "GFP"], "Color": [65535, 16711935], "Fluor": ["a", "b"]}
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2}
    metadata = {"axes": "CZYX", "Channel": channels, "Plane": planes, **sizes}
    tifffile.imwrite(path, CZYX, metadata=metadata, photometric="minisblack")
    return dr.open(path)


def pixels(xml):
    return ElementTree.fromstring(xml.encode()).find("{*}Image/{*}Pixels")


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(
    ("shape", "dtype", "compressor"),
    [
        ((33, 70), "u1", None),
        ((16, 16), ">i2", "gzip"),
        ((3, 40, 7), "f4", "zstd"),
        ((40, 50, 3), "u1", "zstd:9"),
        ((2, 40, 50, 4), "u2", None),
        ((2, 3, 4, 20, 35), "c8", "gzip:1"),
    ],
)
def test_tifffile_reads_the_values_and_the_levels(name, shape, dtype, compressor):
    x = arange(*shape, dtype=dtype)
    plane = (-3, -2) if shape[-1] in (3, 4) else (-2, -1)
    options = {"compressor": compressor, "chunks": dict.fromkeys(plane, 16), "verify": True}
    dr.store(x, name, levels=3, downsample="nearest", **options)
    with tifffile.TiffFile(name) as tiff:
        assert tiff.is_ome == (name == "a.ome.tif") and tiff.pages.first.is_tiled
        (series,) = tiff.series
        assert len(series.levels) == 3
        expected = x
        for level in series.levels:
            np.testing.assert_array_equal(level.asarray().squeeze(), expected.squeeze())
            for axis in plane:
                expected = expected.take(range(0, expected.shape[axis], 2), axis)
    np.testing.assert_array_equal(np.asarray(dr.open(name)).squeeze(), x.squeeze())


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_sizes_and_names_come_back(name, monkeypatch):
    monkeypatch.setattr("draster._formats.tiff.writer._CLASSIC_BYTES", 1000)
    sizes = {"z": "2um", "y": "400nm", "x": "400nm"}
    dr.store(CZYX, name, dims="czyx", pixel_size=sizes, channels=NAMES, levels=2)
    c, z, _, x = dr.open(name).axes
    assert (c.labels, z.scale, z.unit, x.scale, x.unit) == (tuple(NAMES), 2, "µm", 400, "nm")
    with tifffile.TiffFile(name) as tiff:
        assert tiff.is_bigtiff and tiff.series[0].shape == CZYX.shape
        assert tiff.pages.first.resolution == pytest.approx((25000, 25000))
        assert_same(tiff.asarray(level=1), dr.downsample(CZYX, (1, 1, 2, 2)))
        if tiff.is_ome:
            assert [c.get("Name") for c in pixels(tiff.ome_metadata).findall("{*}Channel")] == NAMES


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(("shape", "dims"), [((3, 40, 1), "zyx"), ((40, 1, 1), "yxs")])
def test_an_image_one_pixel_wide_opens_without_its_levels(name, shape, dims):
    dr.store(x := arange(*shape), name, dims=dims, levels=3)
    assert_same(np.asarray(dr.open(name)).squeeze(), x.squeeze())


def test_named_channels_move_before_the_plane():
    with pytest.warns(UserWarning, match="channels before y and x"):
        dr.store(np.moveaxis(CZYX, 0, -1), "a.ome.tif", dims="zyxc", channels=NAMES)
    assert_same(tifffile.imread("a.ome.tif"), CZYX.swapaxes(0, 1))
    assert dr.open("a.ome.tif").axes[1].labels == tuple(NAMES)


def test_a_plain_tiff_keeps_any_names_and_attributes():
    attrs = {"note": "é <b>", "shape": "round"}
    zarr.create_array("a.zarr", data=CZYX[0], dimension_names=["day", "v", "u"], attributes=attrs)
    dr.store(dr.open("a.zarr"), "a.tif")
    x = dr.open("a.tif")
    assert [axis.name for axis in x.axes] == ["day", "v", "u"] and x.attrs["note"] == "é <b>"
    assert_same(x, CZYX[0])


@pytest.mark.parametrize(
    ("x", "name", "options", "words"),
    [
        (np.ones(5), "a.tif", {}, "planes of pixels"),
        (np.ones((5, 5), bool), "a.tif", {}, "cannot hold bool"),
        (np.ones((5, 5), "i8"), "a.ome.tif", {}, "cannot hold int64"),
        (np.ones((5,) * 6, "u1"), "a.ome.tif", {}, "at most three axes"),
        (np.ones((5, 5)), "a.tif", {"compressor": "blosc"}, "TIFF has no blosc"),
        (np.ones((5, 5)), "a.tif", {"levels": 9}, "at most 4 levels"),
        ({"a": CZYX, "b": CZYX}, "a.tif", {}, "one array, not 2"),
    ],
)
def test_what_tiff_cannot_hold_is_refused(tmp_path, x, name, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        dr.store(x, name, **options)
    assert not list(tmp_path.iterdir())


def test_ome_metadata_follows_the_data():
    x = write_ome()[1:, :, ::2, 4::4]
    with pytest.warns(UserWarning, match="Plane"):
        dr.store(x, "a.zarr")
        dr.store(x, "a.ome.zarr", levels=1)
        dr.store(x, "a.ome.tif")
    attrs = zarr.open_array("a.zarr").attrs
    assert attrs["pixel_size"] == {"z": 2, "y": 0.5, "x": 2}
    assert (attrs["pixel_offset"], attrs["axis_labels"]) == ({"x": 12}, {"c": ["GFP"]})
    for xml in (attrs["ome_xml"], tifffile.tiffcomment("a.ome.tif"), x.attrs["ome_xml"]):
        found = pixels(xml)
        assert [found.get(key) for key in ("SizeX", "SizeC", "PhysicalSizeX")] == ["12", "1", "2.0"]
        assert [(c.get("Name"), c.get("Fluor")) for c in found.findall("{*}Channel")] == [
            ("GFP", "b")
        ]
    assert dr.open("a.ome.tif").axes[-1].offset == 12
    (level,) = read_image("a.ome.zarr")
    assert (level.scale["x"], level.offset["x"]) == (2, 12)
    (channel,) = zarr.open_group("a.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert (channel["label"], channel["color"]) == ("GFP", "00FF00")


def test_a_transposed_plane_swaps_its_sizes_in_ome_xml():
    with warnings.catch_warnings(action="ignore"):
        dr.store(dr.permute_dims(write_ome(), (0, 1, 3, 2)), "a.ome.tif")
    found = pixels(tifffile.tiffcomment("a.ome.tif"))
    assert (found.get("SizeX"), found.get("PhysicalSizeX")) == ("40", "0.25")
    assert_same(tifffile.imread("a.ome.tif"), CZYX.swapaxes(2, 3))


def test_imagej_metadata_follows_the_data():
    metadata = {"axes": "ZCYX", "spacing": 3, "unit": "um", "xorigin": -4, "Labels": ["a", "b"] * 3}
    tifffile.imwrite(
        "in.tif", CZYX.swapaxes(0, 1), imagej=True, resolution=(2, 2), metadata=metadata
    )
    draster("copy", "in.tif", "a.zarr", "--select", "z=::2,c=1:2,x=2:")
    attrs = zarr.open_array("a.zarr").attrs
    assert (attrs["pixel_size"]["z"], attrs["pixel_offset"]) == (6, {"x": 3})
    assert attrs["axis_labels"] == {"c": ["b"]}
    assert not {"spacing", "slices", "Labels"} & attrs["imagej"].keys()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 9), {"photometric": "miniswhite", "extratags": [(274, "H", 1, 3, True)]}),
        ((8, 9), {"photometric": "palette", "colormap": arange(3, 256, dtype="u2")}),
        ((8, 9, 4), {"photometric": "rgb", "extrasamples": [1]}),
        ((8, 9, 4), {"photometric": "separated"}),
        ((3, 8, 9), {"photometric": "minisblack", "planarconfig": "separate"}),
        ((3, 8, 9), {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_tags_that_give_the_pixels_their_meaning_survive_zarr(shape, options):
    tifffile.imwrite("in.tif", arange(*shape, dtype="u1"), metadata=None, **options)
    draster("copy", "in.tif", "a.zarr", "--select", "x=1:")
    for name in ("out.tif", "out.ome.tif"):
        draster("copy", "a.zarr", name)
        with tifffile.TiffFile("in.tif") as old, tifffile.TiffFile(name) as new:
            a, b = old.pages.first, new.pages.first
            for key in ("photometric", "extrasamples", "planarconfig", "colormap"):
                np.testing.assert_array_equal(getattr(a, key), getattr(b, key))
            assert a.tags.valueof(274) == b.tags.valueof(274)
            assert_same(new.asarray(), np.delete(old.asarray(), 0, a.axes.index("X")))


def test_an_orientation_is_dropped_by_a_flip():
    tifffile.imwrite("in.tif", CZYX[0, 0], extratags=[(274, "H", 1, 4, True)])
    with pytest.warns(UserWarning, match="Orientation"):
        dr.store(dr.open("in.tif")[::-1], "a.zarr")
    assert "Orientation" not in zarr.open_array("a.zarr").attrs


def test_a_slide_has_its_pixel_size_and_no_thumbnail():
    rgb, options = arange(96, 96, 3, dtype="u1"), {"photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter("a.svs") as tiff:
        tiff.write(rgb, tile=(48, 48), description="Aperio v12\n96x96|MPP = 0.499", **options)
        tiff.write(rgb[::8, ::8], description="Aperio v12\n96x96 -> 12x12", **options)
    assert list(dr.open_group("a.svs")) == ["0"]
    assert dr.open("a.svs").axes[1].scale == 0.499


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_channels_of_colour_pixels_stay_planes(name):
    values = arange(2, 20, 30, 3, dtype="u1")
    tifffile.imwrite("in.ome.tif", values, metadata={"axes": "CYXS"})
    dr.store(dr.open("in.ome.tif"), name)
    with tifffile.TiffFile(name) as tiff:
        assert (tiff.series[0].axes, tiff.pages[0].photometric.name) == ("CYXS", "RGB")
        assert_same(tiff.asarray(), values)


def test_a_palette_takes_no_mean():
    values = arange(6, 8, dtype="u1")
    tifffile.imwrite("in.tif", values, colormap=arange(3, 256, dtype="u2"))
    dr.store(dr.open("in.tif"), "a.ome.zarr", levels=2)
    assert_same(read_image("a.ome.zarr")[1].values, values[::2, ::2])


@pytest.mark.filterwarnings("ignore:storing the axes", "ignore:leaving out ImageJ's Ranges")
def test_colours_follow_their_channels():
    tables = [np.outer(rgb, range(256)).astype("u1") for rgb in ([0, 1, 0], [1, 0, 1])]
    stated = {"axes": "CYX", "LUTs": tables, "Ranges": (1.0, 5.0, 2.0, 9.0)}
    tifffile.imwrite("in.tif", CZYX[:, 0], imagej=True, metadata=stated)
    dr.store(dr.open("in.tif")[::-1], "a.ome.zarr")
    read_image("a.ome.zarr")
    shown = [(c["color"], c["window"]["end"]) for c in ome("a.ome.zarr")["omero"]["channels"]]
    assert shown == [("FF00FF", 9), ("00FF00", 5)]
    dr.store(dr.open("a.ome.zarr"), "a.ome.tif")
    channels = pixels(tifffile.tiffcomment("a.ome.tif")).findall("{*}Channel")
    assert [int(c.get("Color")) % 2**32 for c in channels] == [0xFF00FFFF, 0x00FF00FF]

    tifffile.imwrite("rgb.tif", arange(20, 30, 3, dtype="u1"))
    dr.store(dr.open("rgb.tif")[..., 1:], "b.ome.zarr")
    assert [c["color"] for c in ome("b.ome.zarr")["omero"]["channels"]] == ["00FF00", "0000FF"]


@pytest.mark.filterwarnings("ignore:storing the axes")
def test_units_as_imagej_and_people_give_them():
    stated = {"axes": "TZYX", "unit": "\\u212B", "finterval": 0}
    tifffile.imwrite("in.tif", CZYX, imagej=True, metadata=stated)
    dr.store(dr.open("in.tif"), "a.ome.zarr", pixel_size={"z": 2})
    axes = ome("a.ome.zarr")["multiscales"][0]["axes"]
    assert [axis.get("unit") for axis in axes] == [None, *["angstrom"] * 3]
    with pytest.raises(ValueError, match="'x' is an axis of space"):
        dr.store(dr.open("in.tif"), "b.ome.zarr", pixel_size={"x": "2s"})
    tifffile.imwrite("photo.tif", CZYX[0, 0], resolution=(72, 72))
    with pytest.warns(UserWarning, match="keeps the source's inch"):
        dr.store(dr.open("photo.tif"), "b.ome.zarr", pixel_size={"x": 0.5})


def test_planes_keep_their_times():
    planes = {"DeltaT": [5, 6, 7, 35, 36, 37], "ExposureTime": [0.1] * 6}
    stated = {"axes": "TZYX", "TimeIncrement": 30, "Plane": planes}
    tifffile.imwrite("in.ome.tif", CZYX, metadata=stated, photometric="minisblack")
    dr.store(dr.open("in.ome.tif"), "a.ome.tif", compressor="zstd", levels=2)
    kept = pixels(tifffile.tiffcomment("a.ome.tif"))
    assert [child.tag.partition("}")[2] for child in kept[:3]] == ["Channel", "TiffData", "Plane"]
    for key, values in planes.items():
        assert [float(plane.get(key)) for plane in kept.findall("{*}Plane")] == values
    assert_same(tifffile.imread("a.ome.tif"), CZYX)
    with pytest.warns(UserWarning, match="the source's OME Plane"):
        dr.store(dr.open("in.ome.tif")[::-1][:1], "b.ome.tif")
    assert pixels(tifffile.tiffcomment("b.ome.tif")).find("{*}Plane").get("DeltaT") == "35.0"


@pytest.mark.filterwarnings("ignore:leaving out")
def test_one_channel_keeps_its_name():
    dr.store(write_ome()[1, :, 2:], "a.ome.tif")
    dr.store(write_ome()[1], "a.zarr")
    for xml in (tifffile.tiffcomment("a.ome.tif"), zarr.open_array("a.zarr").attrs["ome_xml"]):
        (channel,) = pixels(xml).findall("{*}Channel")
        assert (channel.get("Name"), channel.get("Fluor")) == ("GFP", "b")


def test_axes_named_as_in_tifffile():
    dr.store(CZYX, "a.ome.zarr", dims="CZYX", pixel_size={"X": "2um"}, chunks={"Y": 8}, levels=1)
    (level,) = read_image("a.ome.zarr")
    assert (level.scale, level.chunks[2]) == ({"c": 1, "z": 1, "y": 1, "x": 2}, 8)

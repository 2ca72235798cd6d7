import pickle
from pathlib import Path

import numpy as np
import pytest
import skimage
import tifffile
import zarr
from PIL import Image

import draster as dr
from tests.formats.files import draster
from tests.support import arange, assert_same

STACK = arange(5, 70, 90, dtype="u2")
GREY = {"photometric": "minisblack"}
SHIPPED = sorted(Path(skimage.__file__).parent.glob("data/*.tif*"))


def attrs_in_zarr(source, tmp_path):
    dr.store(dr.open(source), tmp_path / "out.zarr")
    stored = zarr.open_array(tmp_path / "out.zarr")
    return stored.metadata.dimension_names, dict(stored.attrs)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_tiffs_of_scikit_image_come_through_whole(tmp_path, path):
    draster("copy", path, tmp_path / "out.zarr")
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], tifffile.imread(path))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"bigtiff": True, "rowsperstrip": 16},
        {"metadata": None},
        {"imagej": True},
        {"imagej": True, "truncate": True, "byteorder": ">"},
        {"ome": True},
        {"ome": True, "compression": "zstd", "tile": (32, 48)},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 8, "byteorder": ">"},
        {"compression": "zlib", "metadata": None},
        {"compression": "packbits", "rowsperstrip": 1},
        {"compression": "png"},
        {"tile": (16, 16)},
        {"tile": (2, 32, 32), "volumetric": True, "compression": "zlib"},
        {"planarconfig": "separate", "compression": "zlib", "rowsperstrip": 32},
    ],
    ids=str,
)
def test_every_layout(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **GREY, **options)
    x = pickle.loads(pickle.dumps(dr.open(tmp_path / "a.tif")))
    assert_same(x, STACK)
    assert_same(x[1:4, 15:69, 33:], STACK[1:4, 15:69, 33:])


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("shape", [(7,), (1, 6, 1), (2, 1, 2, 6, 5), (2, 6, 5, 3), (6, 5, 1, 1)])
def test_odd_shapes(tmp_path, shape, compression):
    tifffile.imwrite(tmp_path / "a.tif", arange(*shape, dtype="u1"), compression=compression)
    assert_same(dr.open(tmp_path / "a.tif"), arange(*shape, dtype="u1"))


def test_jpeg_and_one_bit_pages(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", arange(40, 50, 3, dtype="u1"), compression="jpeg")
    tifffile.imwrite(tmp_path / "b.tif", arange(9, 13) % 3 == 0)
    for name in ("a.tif", "b.tif"):
        assert_same(dr.open(tmp_path / name), tifffile.imread(tmp_path / name))


@pytest.mark.parametrize("metadata", [{}, None], ids=["described", "bare"])
def test_planes_appended_one_by_one_all_come_through(tmp_path, metadata):
    planes = arange(12, 8, 8, dtype="u2")
    for number, plane in enumerate(planes):
        compression = "zlib" if number in (3, 4) else None
        options = {"append": True, "compression": compression, "metadata": metadata}
        tifffile.imwrite(tmp_path / "a.tif", plane, **options)
    assert_same(dr.open(tmp_path / "a.tif"), planes)


@pytest.mark.parametrize("later", [{}, None], ids=["described", "bare"])
def test_planes_appended_to_a_stack_come_through(tmp_path, later):
    tifffile.imwrite(tmp_path / "a.tif", STACK[:2], **GREY)
    tifffile.imwrite(tmp_path / "a.tif", STACK[2:], **GREY, append=True, metadata=later)
    assert_same(dr.open(tmp_path / "a.tif"), STACK)


def test_pages_written_by_pillow(tmp_path):
    first, *rest = map(Image.fromarray, STACK)
    for compression in ("raw", "tiff_lzw"):
        first.save(tmp_path / "a.tif", save_all=True, append_images=rest, compression=compression)
        assert_same(dr.open(tmp_path / "a.tif"), STACK)


def test_unlike_images_are_separate_arrays_and_thumbnails_are_none(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(STACK[0], metadata=None)
        tiff.write(STACK[0, ::10, ::10], metadata=None, subfiletype=1)
        tiff.write(STACK[1, ::2, ::2], metadata=None)
    with pytest.raises(ValueError, match=r"holds 2 arrays \('0', '1'\)"):
        dr.open(tmp_path / "a.tif")
    assert_same(dr.open(tmp_path / "a.tif", "1"), STACK[1, ::2, ::2])


def test_ome_axes_and_pixel_size(tmp_path):
    metadata = {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 900}
    metadata["PhysicalSizeZUnit"] = "nm"
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK, metadata=metadata, **GREY)
    dims, attrs = attrs_in_zarr(tmp_path / "a.ome.tif", tmp_path)
    assert dims == ("z", "y", "x")
    assert attrs["pixel_size"] == {"z": 900, "y": 0.5, "x": 0.25}
    assert attrs["pixel_unit"] == {"z": "nm", "y": "µm", "x": "µm"}
    assert attrs["ome_xml"] == tifffile.tiffcomment(tmp_path / "a.ome.tif")


def test_imagej_axes_and_pixel_size(tmp_path):
    metadata = {"axes": "ZYX", "spacing": 3.5, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True, resolution=(4, 2), metadata=metadata)
    dims, attrs = attrs_in_zarr(tmp_path / "a.tif", tmp_path)
    assert dims == ("z", "y", "x")
    assert attrs["pixel_size"] == {"z": 3.5, "y": 0.5, "x": 0.25}
    assert attrs["pixel_unit"] == dict.fromkeys("zyx", "um")


def test_planes_with_different_pixel_sizes_are_refused(tmp_path):
    for number in (1, 2):
        options = {"resolution": (number, number), "resolutionunit": "centimeter"}
        tifffile.imwrite(tmp_path / f"{number}.tif", STACK[0], **options)
    with pytest.raises(ValueError, match=r"pixel_size.*1\.tif.*2\.tif"):
        dr.open(tmp_path)


def write_ome_set(folder):
    files = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(5)
    )
    for z, plane in enumerate(STACK):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint16" '
            'DimensionOrder="XYZCT" SizeX="90" SizeY="70" SizeZ="5" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0" SamplesPerPixel="1"/>{files}</Pixels></Image></OME>'
        )
        tifffile.imwrite(folder / f"z{z}.ome.tif", plane, description=xml, metadata=None)


def test_an_ome_set_is_one_image_and_needs_all_its_files(tmp_path):
    write_ome_set(tmp_path)
    for source in (tmp_path, tmp_path / "*.tif", tmp_path / "z3.ome.tif"):
        assert_same(dr.open(source), STACK)
    (tmp_path / "z2.ome.tif").unlink()
    with pytest.raises(ValueError, match=r"z0\.ome\.tif.*1 of the 5 planes"):
        dr.open(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}]
    + [{"compression": "zlib", "metadata": metadata} for metadata in ({}, None)],
    ids=str,
)
def test_a_truncated_stack_is_refused_wherever_it_was_cut(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, **GREY, **options)
    data = path.read_bytes()
    for length in [*range(4, len(data) - 100, len(data) // 23), len(data) - 100]:
        path.write_bytes(data[:length])
        with pytest.raises((ValueError, OSError), match=r"a\.tif"):
            dr.open(path)


@pytest.mark.parametrize(
    ("odd", "message"),
    [(np.full((8, 8), 300, "u2"), "dtype.*uint8.*uint16"), (np.ones((1, 8), "u1"), r"\(1, 8\)")],
)
def test_a_plane_unlike_the_others_is_named(tmp_path, odd, message):
    for number in range(3):
        tifffile.imwrite(tmp_path / f"{number}.tif", odd if number == 1 else np.ones((8, 8), "u1"))
    with pytest.raises(ValueError, match=rf"{message} in .*/1\.tif"):
        dr.open(tmp_path / "*.tif")


def test_a_corrupt_plane_is_named_and_the_output_does_not_open(tmp_path):
    for number in range(2):
        tifffile.imwrite(tmp_path / f"{number}.tif", STACK[number], compression="zlib")
    data = (tmp_path / "1.tif").read_bytes()
    (tmp_path / "1.tif").write_bytes(data[:-500] + bytes(500))
    assert "1.tif" in draster("copy", tmp_path / "*.tif", tmp_path / "out.zarr", fails=True)
    with pytest.raises(FileNotFoundError):
        zarr.open(tmp_path / "out.zarr", mode="r")

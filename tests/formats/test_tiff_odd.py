"""TIFF files with hidden images, masks, odd tags and sizes that cannot be right."""

import shutil
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile

import draster as dr
from draster._formats.registry import open_contents
from draster._regions.box import Box
from tests.formats.test_tiff import GREY, STACK, write_ome_set
from tests.support import arange, assert_same

SMALL = arange(8, 9, dtype="u1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def whole(source):
    both = [np.empty(source.shape, source.dtype) for _ in range(2)]
    for reader, out in zip((source, source.reference()), both, strict=True):
        reader.read(Box.whole(source.shape), out)
    np.testing.assert_array_equal(*both)
    return both[0]


def assert_images(path, *expected):
    for source, values in zip(open_contents(path).arrays.values(), expected, strict=True):
        np.testing.assert_array_equal(whole(source), values, strict=True)


def attrs_of(path):
    return open_contents(path).arrays[""].metadata.attrs


def set_tag(path, page, name, value, **options):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[page].tags[name].overwrite(value, **options)


def test_the_image_behind_a_thumbnail_is_the_image(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(SMALL, subifds=1, subfiletype=1, metadata=None)
        tiff.write(STACK[0], metadata=None, compression="zlib")
    assert_images(path, STACK[0])


@pytest.mark.parametrize("kind", ["bare", "shaped", "ome"])
def test_full_size_images_in_subifds_are_kept_and_levels_are_not(path, kind):
    metadata = None if kind == "bare" else {}
    with tifffile.TiffWriter(path, ome=kind == "ome") as tiff:
        tiff.write(STACK[0], subifds=2, metadata=metadata)
        tiff.write(STACK[0, ::2, ::2], subfiletype=1, metadata=metadata)
        tiff.write(STACK[1].astype("f4"), metadata=metadata)
    assert_images(path, STACK[0], STACK[1].astype("f4"))


def test_a_subifd_that_is_only_chained_is_found_and_a_broken_one_is_told(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(SMALL, subifds=2, subfiletype=1, metadata=None)
        for plane in STACK[:2]:
            tiff.write(plane, metadata=None)
    with tifffile.TiffFile(path) as tiff:
        first, second = tiff.pages[0].subifds
        link = first + 2 + 12 * len(tiff.pages[0].pages[0].tags)
    with open(path, "r+b") as file:  # newer releases of tifffile write no chain
        file.seek(link)
        file.write(second.to_bytes(4, "little"))
    set_tag(path, 0, "SubIFDs", (first, 10**8))
    with pytest.warns(UserWarning, match="SubIFD of page 0"):
        assert_images(path, STACK[:2])


@pytest.mark.parametrize("options", [{}, {"imagej": True}], ids=str)
@pytest.mark.parametrize("metadata", [{}, None], ids=str)
def test_a_page_added_to_a_stack_without_tags_loses_neither(path, options, metadata):
    tifffile.imwrite(path, STACK, truncate=True, **GREY, **options)
    tifffile.imwrite(path, STACK[1], append="force", metadata=metadata)
    assert_images(path, STACK, STACK[1])


@pytest.mark.parametrize("kind", ["bare", "shaped", "ome"])
@pytest.mark.parametrize("other", [SMALL, STACK[1]], ids=["unlike", "alike"])
def test_one_unreadable_image_does_not_block_the_other(path, kind, other):
    with tifffile.TiffWriter(path, ome=kind == "ome") as tiff:
        for plane in (STACK[0], other):
            tiff.write(plane, compression="zlib", metadata=None if kind == "bare" else {})
    set_tag(path, 1, "Compression", 12345)
    assert_images(path, STACK[0])
    assert "12345" in open_contents(path).unreadable["1"]


def write_with_gdal(path, values, **options):
    rasterio = pytest.importorskip("rasterio")
    count, height, width = values.shape
    size = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    transform = rasterio.Affine(2, 0, 0, 0, -2, 9)
    with rasterio.open(path, "w", "GTiff", transform=transform, **size, **options) as file:
        file.write(values)
    with rasterio.open(path) as file:
        read = file.read()
    return read[0] if count == 1 else read if options.get("interleave") else np.moveaxis(read, 0, 2)


TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}


@pytest.mark.parametrize("compress", ["lerc", "lerc_deflate", "lerc_zstd"])
@pytest.mark.parametrize("layout", [{"blockysize": 3}, TILED, {"interleave": "band"}], ids=str)
@pytest.mark.parametrize(("dtype", "bands"), [("f4", 1), ("f8", 3), ("i2", 2), ("u1", 4)])
def test_lerc_reads_as_in_gdal(path, compress, layout, dtype, bands):
    values = arange(bands, 40, 35).astype(dtype)
    missing = np.nan if dtype[0] == "f" else 0
    values[:, :17] = values[0, 30, 5:] = missing
    if dtype == "u1":
        values[3] = 255 * (values[3] > 99)
        layout = {**layout, "photometric": "rgb", "alpha": "yes"}
    assert_images(path, write_with_gdal(path, values, compress=compress, **layout))


def test_masked_integers_become_nodata(path):
    values = arange(16, 16, dtype="i2")
    tile = imagecodecs.lerc_encode(values, masks=values % 3 > 0)
    options = {"tile": (16, 16), "compression": "lerc", "extratags": [(42113, "s", 0, "-99")]}
    tifffile.imwrite(path, iter([tile]), shape=(16, 16), dtype="i2", **options)
    assert_images(path, np.where(values % 3, values, -99))


@pytest.mark.parametrize("layout", [{}, TILED, {**TILED, "compress": "lzw"}], ids=str)
@pytest.mark.parametrize("empty_rows", [16, 32])
@pytest.mark.parametrize(
    ("dtype", "nodata"), [("i2", 32767), ("f4", float(np.finfo("f4").min)), ("f4", np.nan)]
)
def test_what_a_sparse_file_leaves_out_is_nodata(path, layout, empty_rows, dtype, nodata):
    values = arange(1, 32, 16, dtype=dtype)
    values[:, :empty_rows] = nodata
    write_with_gdal(path, values, nodata=nodata, sparse_ok=True, **layout)
    assert_images(path, values[0])


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "jpeg", "photometric": "ycbcr", **TILED},
        {"compress": "jpeg", "blockysize": 16},
        {"nbits": 7, "compress": "lzw"},
    ],
    ids=str,
)
def test_shared_jpeg_tables_and_packed_bits(path, options):
    write_with_gdal(path, arange(3, 40, 35, dtype="u1") % 100, **options)
    assert_images(path, tifffile.imread(path))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "group4"])
def test_fill_order(path, compression):
    from PIL import Image

    Image.fromarray(SMALL % 3 == 0).save(path, compression=compression, tiffinfo={266: 2})
    assert_images(path, tifffile.imread(path))


def test_a_tile_cut_short_is_not_taken_for_a_cropped_one(path):
    values = arange(32, 24, dtype="u2")
    tifffile.imwrite(path, values, tile=(16, 16))
    set_tag(path, 0, "TileByteCounts", (512, 256, 512, 512))
    with pytest.raises(ValueError, match=r"a\.tif.*tile 1 of page 0 is cut short"):
        assert_images(path, values)

    set_tag(path, 0, "TileByteCounts", (512, 256, 512, 256))
    with tifffile.TiffFile(path) as tiff, open(path, "r+b") as file:
        for offset, tile in zip(tiff.pages[0].dataoffsets[1::2], np.split(values, 2), strict=True):
            file.seek(offset)
            file.write(tile[:, 16:].tobytes())
    assert_images(path, values)


BOMBS = ["zlib", "zstd", "packbits", "png", "jpeg", "jpeg2000", "jpegxl", "jpegxr", "lerc"]


@pytest.mark.parametrize("codec", [*BOMBS, "lerc in deflate"])
def test_a_tile_is_not_inflated_far_past_its_size(path, codec):
    large, name = np.zeros((2000, 2000), "u1"), codec.split()[0]
    if name == codec:
        tile = getattr(imagecodecs, f"{name.replace('2000', '2k')}_encode")(large)
    else:
        tile = zlib.compress(large)
    tifffile.imwrite(
        path, iter([tile]), shape=(16, 16), dtype="u1", tile=(16, 16), compression=name
    )
    source = open_contents(path).arrays[""]
    for reader in (source, source.reference()):
        tracemalloc.start()
        with pytest.raises(ValueError, match=r"a\.tif"):
            reader.read(Box.whole((16, 16)), np.empty((16, 16), "u1"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < large.nbytes / 2


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_huge_byte_count_is_not_read(path, compression):
    tifffile.imwrite(path, SMALL, tile=(16, 16), compression=compression)
    with open(path, "ab") as file:
        file.truncate(2**25)
    set_tag(path, 0, "TileByteCounts", 2**24, dtype=4)
    tracemalloc.start()
    assert_images(path, SMALL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.parametrize("text", [b"5 \xb5m", b"\x81\x8d bytes", b"\xb5", "5 µm".encode()])
def test_text_keeps_its_bytes(path, text):
    tifffile.imwrite(path, SMALL, description=text, metadata=None, extratags=[(315, 2, 0, text)])
    attrs = attrs_of(path)
    for name in ("description", "Artist"):
        assert attrs[name].encode("utf-8", "surrogateescape") == text


def test_units_keep_their_bytes(path):
    tifffile.imwrite(path, SMALL, description=b"ImageJ=1.5\nunit=\xb5m\n", metadata=None)
    assert attrs_of(path)["pixel_unit"]["x"] == "\udcb5m"
    tifffile.imwrite(
        path, SMALL, ome=True, metadata={"PhysicalSizeX": 2, "PhysicalSizeXUnit": "nm"}
    )
    path.write_bytes(path.read_bytes().replace(b'"nm"', b'"\xb5m"'))
    assert attrs_of(path)["pixel_unit"]["x"] == "\udcb5m"


@pytest.mark.filterwarnings("ignore:.*a.tif")
@pytest.mark.parametrize(
    "description",
    [
        '{"shape": "round"}',
        '{"shape": [5, 70',
        '{"shape": [5, 70, 90], "axes": 3}',
        '{"shape": [5, 70, 90], "axes": [1, 2, 3]}',
        "shape=big",
        "ImageJ=1.5\nimages=many\n",
        "ImageJ=1.5\nimages=5\nslices=5\nspacing=wide\n",
        "ImageJ=1.5\nimages=2\nslices=2\n",
        "<?xml <OME></OME>",
        "<OME><Image><Pixels/></Image></OME>",
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_odd_description_does_not_stop_a_copy(path, description, compression):
    options = {"description": description, "metadata": None, "compression": compression}
    tifffile.imwrite(path, STACK, **GREY, **options)
    assert_same(dr.open(path), STACK)


def test_every_file_of_an_ome_set_counts(tmp_path):
    write_ome_set(tmp_path)
    index = tmp_path / "index.ome.tif"  # describes the set and holds none of it
    xml = tifffile.tiffcomment(tmp_path / "z0.ome.tif").replace('UUID="urn:uuid:0"', 'UUID="urn:i"')
    tifffile.imwrite(index, SMALL, description=xml, metadata=None, subfiletype=1)
    source = open_contents(index).arrays[""]
    assert_same(whole(source), STACK)
    assert sorted(source.locations) == sorted(map(str, tmp_path.iterdir()))
    tifffile.tiffcomment(index, xml.replace("Image:0", "Image:10"))
    with pytest.raises(OSError, match=r"index\.ome\.tif has changed"):
        source.fingerprint()


def test_a_companion_file_is_linked(path):
    xml = '<OME><BinaryOnly MetadataFile="a &amp; b.companion.ome" UUID="urn:uuid:0"/></OME>'
    tifffile.imwrite(path, SMALL, description=xml, metadata=None)
    assert open_contents(path).linked == (str(path.with_name("a & b.companion.ome")),)


def test_layouts_are_equal_only_if_the_values_are_found_alike(path):
    def layout():
        return open_contents(path).arrays[""].layout_token()

    tifffile.imwrite(path, STACK, **GREY, compression="zlib", predictor=True)
    before = layout()
    shutil.move(shutil.copy(path, path.with_name("copy")), path)
    assert layout() == before
    set_tag(path, 0, "Predictor", 1)
    assert layout() != before

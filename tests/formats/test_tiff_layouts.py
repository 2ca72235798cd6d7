"""Files of random layouts, read by draster and by tifffile. DRASTER_SEEDS sets how many."""

import gc
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import tifffile

from draster._formats.registry import open_contents
from draster._regions.box import Box

SEEDS = range(int(os.environ.get("DRASTER_SEEDS", "24")))
DTYPES = ["u1", "u1", "u2", "u2", "i1", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "?"]
CODECS = [None, None, None, "zlib", "deflate", "lzw", "zstd", "lzma", "packbits"]
IMAGE_CODECS = {
    "u1": ["jpeg", "jpeg", "png", "webp", "jpeg2000", "jpegxl", "jpegxr", "lerc"],
    "u2": ["png", "jpeg2000", "jpegxl", "jpegxr", "lerc"],
    **{dtype: ["lerc"] for dtype in ("i1", "i2", "u4", "i4", "f4", "f8")},
}


def random_image(rng, flavour):
    dtype = rng.choice(["u1", "u2", "f4"] if flavour == "imagej" else DTYPES)
    codec = rng.choice(rng.choice([CODECS, IMAGE_CODECS.get(dtype, CODECS)]))
    options = {"compression": codec, "photometric": "minisblack"}
    shape = [rng.randint(1, 40), rng.randint(1, 40)]
    if rng.random() < 0.4:
        options["tile"] = (rng.choice([16, 32]), rng.choice([16, 32]))
        shape = [rng.choice([extent, 16, 32]) for extent in shape]
    elif rng.random() < 0.7:
        options["rowsperstrip"] = rng.randint(1, 45)
    if flavour in ("shaped", "bare") and codec in CODECS and rng.random() < 0.2:
        options["volumetric"] = True
        shape.insert(0, rng.randint(2, 5))
        if "tile" in options:
            options["tile"] = (rng.randint(1, 3), *options["tile"])
    if samples := rng.choice([3, 4] if codec == "webp" else [0, 0, 0, 2, 3, 3, 4]):
        options["planarconfig"] = rng.choice(["contig", "separate"])
        options["photometric"] = "rgb" if samples > 2 else "minisblack"
        shape.insert(len(shape) if options["planarconfig"] == "contig" else 0, samples)
        if codec == "jpeg" and samples == 3 and options["planarconfig"] == "contig":
            options["subsampling"] = rng.choice([(1, 1), (2, 1), (2, 2), (4, 1)])
    shape = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 1, 2, 3]))] + shape
    top = 200
    if codec in CODECS and dtype[0] in "uif" and rng.random() < 0.4:
        options["predictor"] = rng.choice([True, 34894, 34895]) if dtype[0] == "f" else True
    elif codec is None and dtype in ("u1", "u2", "u4") and rng.random() < 0.4:
        options["bitspersample"] = 8 * int(dtype[1]) - rng.randint(1, 7)
        top = min(top, 2 ** options["bitspersample"])
    elif codec == "lerc":
        options["compressionargs"] = {"compression": rng.choice([None, "zstd", "deflate"])}
    elif codec is None and rng.random() < 0.2:
        options["truncate"] = True
    if flavour == "bare":
        options["metadata"] = None
        options.pop("truncate", None)
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, top, shape)
    return (values % 2 if dtype == "?" else values).astype(dtype), options


def write_random(path, rng):
    """Write a file that tifffile can read, and return its images as tifffile reads them."""
    while True:
        flavour = rng.choice(["shaped", "bare", "ome", "imagej"])
        flags = {"ome": flavour == "ome", "imagej": flavour == "imagej"}
        flags |= {
            "byteorder": rng.choice("<>"),
            "bigtiff": flavour != "imagej" and rng.random() < 0.3,
        }
        images = [random_image(rng, flavour) for _ in range(rng.choice([1, 1, 2]))]
        try:
            with tifffile.TiffWriter(path, **flags) as tiff:
                for values, options in images:
                    below = (
                        len(images) == 1 and "planarconfig" not in options and rng.random() < 0.2
                    )
                    tiff.write(values, subifds=int(below) or None, **options)
                    if below:
                        tiff.write(values[..., ::2, ::2], subfiletype=1, **options)
            with tifffile.TiffFile(path, is_uniform=False) as tiff:
                series = tiff.series
                # draster stacks like pages, however they were written.
                unlike = len({(s.keyframe.shaped, s.dtype) for s in series}) == len(images)
                if unlike and len(series) == len(images):
                    return [one.asarray() for one in series]
        except Exception:  # tifffile or a codec refuses many of the combinations
            continue


def read(source, box):
    out = np.empty(box.shape, source.dtype)
    source.read(box, out)
    return out


def check(path, expected, rng):
    contents = open_contents(path)
    assert not contents.unreadable
    for source, values in zip(contents.arrays.values(), expected, strict=True):
        assert (source.shape, source.dtype) == (values.shape, values.dtype)
        boxes = [Box.whole(values.shape)]
        for _ in range(3):
            start, stop = zip(
                *(sorted(rng.sample(range(n + 1), 2)) for n in values.shape), strict=True
            )
            boxes.append(Box(start, stop))
        for reader in pickle.loads(pickle.dumps((source, source.reference()))):
            for box in boxes:
                np.testing.assert_array_equal(read(reader, box), values[box.slices])


@pytest.mark.filterwarnings("ignore:.*tifffile.TiffWriter")
@pytest.mark.parametrize("seed", SEEDS)
def test_any_layout_reads_as_in_tifffile(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "a.tif"
    check(path, write_random(path, rng), rng)

    # Then one strip or tile gets a wrong length.
    with tifffile.TiffFile(path, mode="r+", is_uniform=False) as tiff:
        page = tiff.pages[rng.randrange(len(tiff.pages))]
        counts = list(page.databytecounts)
        number = rng.randrange(len(counts))
        length = counts[number]
        counts[number] = rng.choice([length // 2, length // 4, max(1, length - 2), length + 3]) or 1
        page.tags["TileByteCounts" if page.is_tiled else "StripByteCounts"].overwrite(
            counts, dtype=4
        )
    try:
        arrays = open_contents(path).arrays.values()
        found = [read(source, Box.whole(source.shape)) for source in arrays]
    except ValueError as error:
        assert str(path) in str(error)
        return
    with tifffile.TiffFile(path, is_uniform=False) as tiff:
        for name, values in zip(open_contents(path).arrays, found, strict=True):
            np.testing.assert_array_equal(values, tiff.series[int(name or 0)].asarray(maxworkers=1))


def test_reads_do_not_leave_the_tags_of_many_tiles_behind(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2, 1024, 1024), "u1"), tile=(16, 16))
    (source,) = open_contents(str(tmp_path / "a.tif")).arrays.values()
    box, out = Box((0, 0, 0), (2, 16, 16)), np.empty((2, 16, 16), "u1")
    source.read(box, out)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            source.read(box, out)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak_bytes < 2 * source.tags_bytes

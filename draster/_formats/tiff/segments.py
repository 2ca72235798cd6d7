"""Find the strips or tiles of a page, and let tifffile decode those of a plausible size."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import operator
import re
import struct
from collections.abc import Iterator
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from draster._formats.tiff.geo import read_nodata
from draster._io.folder import Span
from draster._io.ranges import MERGED_READ_BYTES
from draster._regions.box import Box, Grid, c_strides
from draster._storage.chunked import Chunk, ChunkedSource, cells
from draster._storage.codecs import LibraryCodecs
from draster._storage.decompress import ZSTD_MAGIC, decompress
from draster._storage.metadata import Metadata
from draster._storage.stored_file import FileSource, StoredFile

_JPEG = (6, 7, 33007, 34892)
_JPEG_2000 = (33003, 33004, 33005, 34712)
_EER = (65000, 65001, 65002)
_JETRAW, _LERC, _OLD_WEBP = 48124, 34887, 34927
# Codecs that take the size of their output from their own header.
_SELF_SIZED = {*tifffile.TIFF.IMAGE_COMPRESSIONS, _LERC, _OLD_WEBP} - {*_EER, _JETRAW}
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # those that a length follows


def segment_grid(page: tifffile.TiffPage) -> Grid:
    """Return the strips or tiles, over the axes planar sample, z, y, x and pixel sample."""
    _, _, height, width, samples = page.shaped
    if page.is_tiled:
        return Grid(page.shaped, (1, page.tiledepth, page.tilelength, page.tilewidth, samples))
    return Grid(page.shaped, (1, 1, min(page.rowsperstrip, height) or height, width, samples))


def why_undecodable(page: tifffile.TiffPage) -> str | None:
    """Say why tifffile cannot decode `page`, if its tags tell."""
    if page.dtype is None:
        return f"NumPy has no type for its {page.bitspersample}-bit samples"
    if page.compression == _JETRAW and not imagecodecs.JETRAW.available:
        return "imagecodecs was built without its compression, Jetraw"
    try:
        if page.size and not page.is_final:
            page.decode(None, 0)
    except Exception as error:  # odd tags raise all kinds
        return f"tifffile cannot decode it: {error}"
    return None


def _nodata(page: tifffile.TiffPage) -> Any:
    """Read GDAL's nodata. tifffile puts 0 for some that fit, such as 32767 in int16."""
    with contextlib.suppress(ValueError, AttributeError):
        return read_nodata(page).get("_FillValue", page.nodata)
    return page.nodata


class PageSource(FileSource, ChunkedSource):
    """One page of an open file, whose chunks are its strips or tiles.

    Each page of an image may have its own tile shape and compression.
    """

    def __init__(self, file: StoredFile, page: tifffile.TiffPage) -> None:
        assert page.dtype is not None
        super().__init__(file, "", page.shaped, page.dtype, Metadata())
        self.page, self.grid, self.nodata = page, segment_grid(page), _nodata(page)
        self.folder, self.chunks = file.folder, self.grid.cell
        self.limit_bytes = 2 * math.prod(self.chunks) * self.dtype.itemsize + MERGED_READ_BYTES
        # The hash covers every tag that decoding depends on, except the tables.
        self._configs = ({"id": "tifffile", "tags": page.hash, "tables": page.jpegtables},)

    @property
    def codecs(self) -> LibraryCodecs:  # type: ignore[override]
        return self._codecs(0)

    def _codecs(self, number: int) -> LibraryCodecs:
        """Return the codecs of one segment: tifffile needs its number to know its shape."""
        return LibraryCodecs(self._configs, decoder=functools.partial(self._values, number))

    def _values(self, number: int, data: Any, out: np.ndarray) -> np.ndarray:
        return self.decode(data, number)[0][None].astype(self.dtype, copy=False)

    def locate(self, box: Box) -> Iterator[Chunk]:
        strides, fill = c_strides(self.grid.counts), np.array(self.nodata).astype(self.dtype)
        for cell in cells(box, self.chunks):
            number = sum(map(operator.mul, cell.position, strides))
            offset, length = self.extent(number)
            span = Span(self.file.key, offset, offset + length) if offset and length else None
            yield Chunk(cell, span, self._codecs(number), fill)

    def extent(self, number: int) -> tuple[int, int]:
        """Return the offset and length to read. One is 0 if a sparse file leaves it out."""
        page = self.page
        offset, length = page.dataoffsets[number], page.databytecounts[number]
        if page.is_contiguous and not length:  # some writers leave a lone strip's length out
            length = page.nbytes
        if length > self.limit_bytes and page.compression in _SELF_SIZED:
            # JPEG would decode the first part of it without an error.
            raise self._too_large(number, f"is corrupt: it takes {length:,} bytes")
        return offset, min(length, self.limit_bytes)

    def decode(self, data: Any, number: int) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the values, over the grid's last four axes, and where in the page they start."""
        page = self.page
        if page.compression == _LERC:
            data = self._lerc(data, number)
            page = _as_uncompressed(page)
        elif page.compression in _SELF_SIZED and page.jpegheader is None:
            self._check_claim(data, number)
        if page.compression == 1 and page.predictor != 1:
            data = bytearray(data)  # the predictor is undone in place
        values, start, _ = page.decode(
            data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader
        )
        assert values is not None
        if self.page.compression == 1 and values.shape[2] < self.grid.cell[3]:
            self._check_cropped(number, values.shape[2])
        return values, start

    def _check_cropped(self, number: int, width: int) -> None:
        """Refuse a tile that was cut short, which tifffile takes for one cropped to the image."""
        page, columns = self.page, self.grid.counts[3]
        depth, length, _, samples = self.grid.cell[1:]
        cropped_bytes = depth * length * width * samples * self.dtype.itemsize
        if max(page.databytecounts[number % columns :: columns]) > cropped_bytes:
            raise ValueError(f"tile {number} of page {page.index} is cut short")

    def _too_large(self, number: int, claim: str) -> ValueError:
        kind = "tile" if self.page.is_tiled else "strip"
        return ValueError(
            f"{kind} {number} of page {self.page.index} {claim}, "
            f"but should hold {math.prod(self.grid.cell):,} values"
        )

    def _check_claim(self, data: Any, number: int) -> None:
        count = _claimed_values(self.page.compression, self.dtype, data)
        if count * self.dtype.itemsize > self.limit_bytes:
            raise self._too_large(number, f"claims {count:,} values")

    def _lerc(self, data: Any, number: int) -> bytes:
        """Return the uncompressed bytes with LERC's mask applied, which tifffile leaves out."""
        page, samples = self.page, self.grid.cell[-1]
        blob = imagecodecs.bitorder_decode(bytes(data)) if page.fillorder == 2 else bytes(data)
        if not blob.startswith((b"Lerc2 ", b"CntZImage")):
            name = "zstd" if blob.startswith(ZSTD_MAGIC) else "zlib"
            blob = bytes(decompress({"id": name}, blob, self.limit_bytes))
        if not blob.startswith((b"Lerc2 ", b"CntZImage")):
            raise ValueError(f"page {page.index} holds something other than LERC")
        self._check_claim(blob, number)
        values, valid = imagecodecs.lerc_decode(blob, masks=True)

        # The values are (bands, rows, columns, depth) less any bands or depth of 1.
        has_depth = blob.startswith(b"Lerc2 ") and blob[6] >= 4
        depth = struct.unpack_from("<i", blob, 22)[0] if has_depth else 1
        values = values if depth > 1 else values[..., None]
        if self.dtype == np.uint8 and depth == samples - 1 and page.extrasamples[-1:] == (2,):
            alpha = np.full(values.shape[:-1], 255, np.uint8)  # libtiff keeps it as the mask
            values = np.dstack([values, alpha if valid is None else alpha * valid])
        elif valid is not None:
            fill = np.nan if self.dtype.kind == "f" else self.nodata
            stored = np.array(fill, self.dtype.newbyteorder(page.parent.byteorder))
            np.copyto(values, stored.view(values.dtype), where=~valid[..., None])
        if depth == 1 and samples > 1 and values.shape[:-3] == (samples,):
            values = np.moveaxis(values, 0, -1)  # each sample is a band, with a mask of its own
        return values.tobytes()


def _as_uncompressed(page: tifffile.TiffPage) -> tifffile.TiffPage:
    plain = copy.copy(page)
    for cached in ("hash", "decode"):
        vars(plain).pop(cached, None)
    plain.compression = plain.fillorder = 1
    return plain


def _claimed_values(compression: int, dtype: np.dtype[Any], data: Any) -> int:
    """Return how many values an embedded image says that it holds, without decoding it."""
    # These two codecs take their memory before they look at `out`.
    if compression in _JPEG:
        position = 0
        while marker := _JPEG_MARKER.search(data, position):
            if marker[0][1] in _JPEG_FRAMES:
                return math.prod(struct.unpack_from(">3xHHB", data, marker.end()))
            position = marker.end() + struct.unpack_from(">H", data, marker.end())[0]
        return 0
    if compression in _JPEG_2000:
        if not (header := re.search(rb"\xff\x4f\xff\x51", data)):
            return 0
        right, bottom, left, top, samples = struct.unpack_from(">4x4I16xH", data, header.end())
        return (right - left) * (bottom - top) * samples
    # imagecodecs tells the shape only by refusing another, once the dtype is right.
    for tried in (dtype, *"BHf"):
        try:
            return tifffile.TIFF.DECOMPRESSORS[compression](data, out=np.empty(0, tried)).size
        except ValueError as error:
            if shape := re.search(r"[ ,]shape=\(([\d, ]+)\)", str(error)):
                return math.prod(map(int, re.findall(r"\d+", shape[1])))
            if "out.dtype" not in str(error):
                raise
    raise ValueError(f"a strip or tile does not hold {dtype} values")

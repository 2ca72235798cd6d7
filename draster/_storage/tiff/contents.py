"""What a TIFF file holds. Every full-size page ends up in some image, or the file is refused."""

from __future__ import annotations

import dataclasses
import math
import operator
import struct
from typing import Any, NamedTuple

import numpy as np
import tifffile

from draster._regions.box import Shape
from draster._storage.metadata import Compressor, Metadata
from draster._storage.planes import PlanesSource
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile
from draster._storage.tiff.attributes import image_attrs
from draster._storage.tiff.source import Page, PagesSource, opened

_DESCRIPTION = 270
_UNNAMED_AXES = "IQ"  # tifffile's "sequence" and "other"
_COMPRESSORS = {
    tifffile.COMPRESSION.ADOBE_DEFLATE: Compressor("gzip"),
    tifffile.COMPRESSION.DEFLATE: Compressor("gzip"),
    tifffile.COMPRESSION.ZSTD: Compressor("zstd"),
}


class _Image(NamedTuple):
    shape: Shape
    axes: str
    pages: list[Any]  # only the first, where `offset` is known
    offset: int | None  # of the whole image, if it is one uncompressed run
    kind: str
    number: int


def open_tiff(file: StoredFile) -> Contents:
    # tifffile calls a file uniform after looking at three pages, and misreads any that differs.
    with opened(file, is_uniform=False) as tiff:
        _check_last_page(tiff)
        images = _images(tiff)
        if not images:
            raise ValueError("it holds no image")
        names = [""] if len(images) == 1 else map(str, range(len(images)))
        arrays = {name: _source(file, tiff, name, i) for name, i in zip(names, images, strict=True)}
        return Contents("OME-TIFF" if images[0].kind == "ome" else "TIFF", arrays)


def _check_last_page(tiff: tifffile.TiffFile) -> None:
    """tifffile takes a broken link between pages for the end of the file."""
    count = len(tiff.pages)
    link = tiff.pages.next_page_offset
    if link is None or tiff.is_scanimage:
        return
    tiff.filehandle.seek(link)
    data = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(data) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, data)[0]:
        raise ValueError(f"it is truncated or corrupt after {count} pages")


def _check_description(tiff: tifffile.TiffFile) -> None:
    """tifffile skips a tag that is cut off, and OME's XML is often the last thing in a file."""
    first, layout = tiff.pages.first, tiff.tiff
    if _DESCRIPTION in first.tags:
        return
    tiff.filehandle.seek(first.offset)
    (count,) = struct.unpack(layout.tagnoformat, tiff.filehandle.read(layout.tagnosize))
    codes = np.frombuffer(tiff.filehandle.read(count * layout.tagsize), f"{tiff.byteorder}u2")
    if _DESCRIPTION in codes[:: layout.tagsize // 2]:
        raise ValueError("it is truncated or corrupt: its description is cut off")


def _images(tiff: tifffile.TiffFile) -> list[_Image]:
    if not tiff.pages:
        return []
    _check_description(tiff)
    series = tiff.series
    kind = series[0].kind if series else "generic"
    if kind == "generic":
        promised = (tiff.imagej_metadata or {}).get("images", 1)
        if promised > len(tiff.pages):
            raise ValueError(f"it is truncated: its header promises {promised} planes")
        return _images_by_page(tiff)

    images = [_image_of(one, number) for number, one in enumerate(series)]
    if kind in ("shaped", "imagej", "ome") and not any(
        s.is_multifile and _spread(s) for s in series
    ):
        covered = sum(len(level) for one in series for level in one.levels)
        if covered < len(tiff.pages) and covered < len(_full_size_pages(tiff)):
            return _images_by_page(tiff)  # pages were added that the description does not count
    first = images[0]
    if kind == "shaped" and len(images) > 1 and all(_alike(first, image) for image in images):
        # Written one call a plane, which makes each plane an image of its own.
        pages: list[Any] = [page for one in series for page in one]
        if len(pages) * pages[0].keyframe.size == len(images) * math.prod(first.shape):
            shape = (len(images), *first.shape)
            return [_Image(shape, "I" + first.axes, pages, None, kind, 0)]
    if kind == "shaped" and len(images) > 1 and all(map(_is_batch, series)):
        by_page = _images_by_page(tiff)
        if len(by_page) == 1:  # written a few planes at a time
            return by_page
    return images


def _is_batch(series: tifffile.TiffPageSeries) -> bool:
    return series.axes in (series.keyframe.axes, f"Q{series.keyframe.axes}") and not (
        series.is_truncated
    )


def _spread(series: tifffile.TiffPageSeries) -> bool:
    return any(page is None or page.parent is not series.parent for page in series)


def _alike(a: _Image, b: _Image) -> bool:
    return (a.shape, a.axes, a.pages[0].dtype) == (b.shape, b.axes, b.pages[0].dtype)


def _image_of(series: tifffile.TiffPageSeries, number: int) -> _Image:
    if series.transform is not None:
        raise ValueError(f"its {series.kind} pixels need scaling, which draster does not do")
    offset = None if series.is_multifile and _spread(series) else series.dataoffset
    pages = [series[0]] if offset is not None else list(series)
    if missing := sum(page is None for page in pages):
        raise ValueError(
            f"{missing} of the {len(pages)} planes that it describes are missing; "
            "a file of the set may have been lost or renamed"
        )
    return _Image(series.shape, series.axes, pages, offset, series.kind, number)


def _full_size_pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if page.shape]
    return [page for page in pages if not page.is_reduced] or pages


def _images_by_page(tiff: tifffile.TiffFile) -> list[_Image]:
    """Pages of one shape and dtype make an image, however each is compressed."""
    kinds: dict[Any, list[tifffile.TiffPage]] = {}
    for page in _full_size_pages(tiff):
        kinds.setdefault((page.shaped, page.dtype), []).append(page)
    images = []
    for number, pages in enumerate(kinds.values()):
        shape, axes = pages[0].shape, pages[0].axes
        if len(pages) > 1:
            shape, axes = (len(pages), *shape), "I" + axes
        images.append(_Image(shape, axes, pages, None, "generic", number))
    return images


def _source(file: StoredFile, tiff: tifffile.TiffFile, name: str, image: _Image) -> Source:
    first = image.pages[0].keyframe
    if first.dtype is None:
        raise ValueError(f"NumPy has no type for its {first.bitspersample}-bit samples")
    dims = tuple(
        None if axis in _UNNAMED_AXES or image.axes.count(axis) > 1 else axis.lower()
        for axis in image.axes
    )
    metadata = Metadata(
        dims=dims if any(dims) else None,
        attrs=image_attrs(tiff, first, image.kind, image.number),
        compressor=_COMPRESSORS.get(first.compression),
    )
    stored_dtype = np.dtype(first.dtype).newbyteorder(first.parent.byteorder)
    if not math.prod(image.shape):
        return PlanesSource(file, name, [0], (), image.shape, stored_dtype, metadata)

    files = {id(tiff): file}
    for page in image.pages:
        if id(page.parent) not in files:
            files[id(page.parent)] = StoredFile.at(page.parent.filehandle.path)
    if image.offset is not None:
        holder = files[id(first.parent)]
        return PlanesSource(holder, name, [image.offset], (), image.shape, stored_dtype, metadata)

    outer_shape, page_shape = _split_shape(image.shape, len(image.pages), first.size)
    if len(files) == 1 and all(_is_plain(page) for page in image.pages):
        offsets = [page.dataoffsets[0] for page in image.pages]
        return PlanesSource(file, name, offsets, outer_shape, page_shape, stored_dtype, metadata)
    pages = [Page(files[id(page.parent)], page.index, page.offset) for page in image.pages]
    for page, stored in zip(pages, image.pages, strict=True):
        page.file.require_bytes(max(map(operator.add, stored.dataoffsets, stored.databytecounts)))
    source = PagesSource(name, pages, outer_shape, page_shape, first, metadata)
    if first.is_tiled:
        source.metadata = dataclasses.replace(metadata, chunks=source.chunks)
    return source


def _is_plain(page: Any) -> bool:
    """Whether the page is one uncompressed run. A frame only borrows its keyframe's word."""
    offsets, counts = page.dataoffsets, page.databytecounts
    return (
        page.keyframe.is_final
        and sum(counts) == page.keyframe.nbytes
        and tuple(map(operator.add, offsets, counts))[:-1] == tuple(offsets[1:])
    )


def _split_shape(shape: Shape, pages: int, page_size: int) -> tuple[Shape, Shape]:
    """The axes that count pages, and those of each page."""
    for rank in range(len(shape) + 1):
        if math.prod(shape[:rank]) == pages and math.prod(shape[rank:]) == page_size:
            return shape[:rank], shape[rank:]
    raise ValueError(f"its {pages} pages do not fill the shape {shape} that it describes")

"""What a TIFF file holds: a source for each image, or the reason why there is none."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
from typing import Any

import numpy as np
import tifffile

from draster._formats.tiff.attributes import image_metadata
from draster._formats.tiff.images import Image, find_images, named_files, reopened
from draster._formats.tiff.segments import segment_grid
from draster._formats.tiff.source import Page, PagesSource, PlainSource, opened
from draster._regions.box import Shape
from draster._storage.chains import SHUFFLE
from draster._storage.codecs import Codecs
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.stored_file import FileSource, StoredFile

_COMPRESSORS: dict[int, str] = {
    tifffile.COMPRESSION.ADOBE_DEFLATE: "gzip",
    tifffile.COMPRESSION.DEFLATE: "gzip",
    tifffile.COMPRESSION.ZSTD: "zstd",
}


def open_tiff(file: StoredFile) -> Contents:
    # tifffile calls a file uniform after looking at three pages, and misreads any that differs.
    with opened(file, is_uniform=False) as tiff:
        images = find_images(tiff, file.location)
        names = [""] if len(images) == 1 else map(str, range(len(images)))
        arrays: dict[str, Source] = {}
        unreadable = {}
        for name, image in zip(names, images, strict=True):
            if image.kind == "svs" and tiff.series[image.number].name == "Thumbnail":
                continue  # the others keep their numbers
            try:
                arrays[name] = _source(file, tiff, name, image)
            except ValueError as error:
                unreadable[name] = str(error)
        if not arrays:
            raise ValueError(next(iter(unreadable.values()), "it holds no image"))
        held = {place for array in arrays.values() for place in array.locations}
        named = [_beside(file, tiff, name) for name in named_files(tiff)]
        linked = tuple(place for place in named if place not in held)
        kind = "OME-TIFF" if images[0].kind == "ome" else "TIFF"
        return Contents(kind, arrays, unreadable=unreadable, linked=linked, spans_files=True)


def _beside(file: StoredFile, tiff: tifffile.TiffFile, name: str) -> str:
    if file.folder.remote:
        return f"{file.location.rpartition('/')[0]}/{name}"
    return os.path.normpath(os.path.join(tiff.filehandle.dirname, name))


def _source(file: StoredFile, tiff: tifffile.TiffFile, name: str, image: Image) -> Source:
    if image.problem:
        raise ValueError(image.problem)
    files = {tiff: file}
    for page in image.pages:
        if page.parent not in files:
            files[page.parent] = StoredFile.at(page.parent.filehandle.path)
    with reopened(image.pages[0].parent):
        metadata = image_metadata(tiff, image, file.location)
        metadata = dataclasses.replace(metadata, compressor=_chain(image.pages[0].keyframe))
        source = _pixels(files, name, image, metadata)
    # The file that describes an image may hold none of its planes.
    read = [*source.other_files, file]
    if image.kind == "ndtiff":
        read.append(StoredFile.at(_beside(file, tiff, "NDTiff.index")))
    source.locations = (source.label,)
    source.add_files({one.location: one for one in read}.values())
    return source


def _chain(page: tifffile.TiffPage) -> Codecs | None:
    """Return the nearest codecs. A shuffle stands for a predictor, which other formats lack."""
    if page.compression == tifffile.COMPRESSION.NONE:
        return None
    name = _COMPRESSORS.get(page.compression, f"TIFF compression {int(page.compression)}")
    return Codecs((SHUFFLE, {"id": name}) if page.predictor > 1 else ({"id": name},))


def _pixels(
    files: dict[tifffile.TiffFile, StoredFile], name: str, image: Image, metadata: Metadata
) -> FileSource:
    first = image.pages[0].keyframe
    file = files[first.parent]
    stored_dtype = np.dtype(first.dtype).newbyteorder(first.parent.byteorder)
    if not math.prod(image.shape):
        return PlainSource(file, name, [0], (), image.shape, stored_dtype, metadata)

    pages = [Page(files[page.parent], page.index, page.offset) for page in image.pages]
    if image.offset is not None:
        plain = PlainSource(file, name, [image.offset], (), image.shape, stored_dtype, metadata)
        plain.pages = pages
        return plain

    outer_shape, page_shape = _split_shape(image.shape, len(image.pages), first.size)
    if len(files) == 1 and all(_is_plain(page) for page in image.pages):
        offsets = [page.dataoffsets[0] for page in image.pages]
        plain = PlainSource(file, name, offsets, outer_shape, page_shape, stored_dtype, metadata)
        plain.pages = pages
        return plain
    for page, stored in zip(pages, image.pages, strict=True):
        _check_segments(page.file, stored)
    source = PagesSource(name, pages, outer_shape, page_shape, image.pages, metadata)
    if first.is_tiled:
        source.metadata = dataclasses.replace(metadata, chunks=source.chunks)
    return source


def _check_segments(file: StoredFile, page: Any) -> None:
    offsets, counts = page.dataoffsets, page.databytecounts
    needed = math.prod(segment_grid(page.keyframe).counts)
    if (listed := min(len(offsets), len(counts))) < needed:
        raise ValueError(
            f"it is corrupt: page {page.index} lists {listed} of its {needed} strips or tiles"
        )
    file.require_bytes(max(map(operator.add, offsets, counts)))


def _is_plain(page: Any) -> bool:
    """Return whether the page is one uncompressed run. A frame only borrows its keyframe's word."""
    offsets, counts = page.dataoffsets, page.databytecounts
    return (
        page.keyframe.is_final
        and all(offsets)
        and sum(counts) == page.keyframe.nbytes
        and tuple(map(operator.add, offsets, counts))[:-1] == tuple(offsets[1:])
    )


def _split_shape(shape: Shape, pages: int, page_size: int) -> tuple[Shape, Shape]:
    """Return the axes that count pages, and those of each page."""
    for rank in range(len(shape) + 1):
        if math.prod(shape[:rank]) == pages and math.prod(shape[rank:]) == page_size:
            return shape[:rank], shape[rank:]
    raise ValueError(f"its {pages} pages do not fill the shape {shape} that it describes")

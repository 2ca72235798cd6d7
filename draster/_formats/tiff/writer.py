"""Write TIFF from many processes: tiles are encoded and staged, and `seal` puts them in order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tifffile

from draster._formats.tiff.tags import first_level_options, level_description, pixel_options
from draster._io.flushing import flush
from draster._io.folder import naming
from draster._regions.box import Shape, ceil_div
from draster._storage import chains
from draster._storage.codecs import Codecs
from draster._storage.pages import TILE_LENGTH, PageAxes, page_axes
from draster._storage.sink import ArraySpec, Encoding, Writer, WriteRequest, made_of
from draster._storage.source import Source, digest
from draster._storage.staged import StagedSink, StagedSource

_MULTIPLE = 16  # of a tile's length and width
_CLASSIC_BYTES = 2**32 - 2**25
_PAGE_BYTES = 512  # for the tags that every page has
_MAX_TILE_BYTES = 2**31
_INTERLEAVED_ITEMS = 4 * TILE_LENGTH**2
_NO_OME_TYPE = ("int64", "uint64", "float16")


class TiffWriter(Writer):
    """The request's arrays are the levels of one image, from the full resolution down."""

    sinks: dict[str, StagedSink]

    def __init__(self, request: WriteRequest, *, ome: bool = False) -> None:
        self.folder, self.name, self.entries = request.folder, request.name, (request.name,)
        full = next(iter(request.arrays.values()))
        dtype = full.dtype
        if not made_of(dtype, "iufc") or dtype.char in "gG" or (ome and dtype.name in _NO_OME_TYPE):
            raise TypeError(f"{self.name} cannot hold {dtype}: cast it (--astype), or use .zarr")
        self.page = page = page_axes(full.metadata.named_axes(len(full.shape)), full.shape)
        self.codecs, self.ome = _codecs(full, self.name), ome
        alone = len(request.arrays) == 1
        self.options = pixel_options(full, page)
        self.first_options = first_level_options(full, page, ome=ome, alone=alone)
        tile = _tile(full, page, given=request.chunks_given, nested=not alone)
        staged = self.folder.child(f"{self.name}.tiles")
        self.sinks = {
            name: StagedSink(staged.child(str(number)), spec.shape, dtype, tile, self.codecs)
            for number, (name, spec) in enumerate(request.arrays.items())
        }

    def signature(self) -> Any:
        layouts = [(sink.shape, sink.dtype, sink.unit) for sink in self.sinks.values()]
        return {"format": "tiff", "layout": digest(layouts, self.codecs.configs)}

    def encodings(self) -> Mapping[str, Encoding]:
        return {n: Encoding(sink.unit, None, self.codecs.configs) for n, sink in self.sinks.items()}

    def written(self) -> Mapping[str, Source]:
        return {name: StagedSource(sink) for name, sink in self.sinks.items()}

    def seal(self) -> None:
        """Write the whole file. The tiles are kept, so this can be repeated."""
        sinks, path = list(self.sinks.values()), self.folder.locate(self.name)
        tables = [StagedSource(sink).places() for sink in sinks]
        size_bytes = len(self.first_options["description"])
        page_bytes = _PAGE_BYTES + np.asarray(self.options.get("colormap", ())).nbytes
        page_bytes += sum(
            [8 * len(tag[3]) for tag in self.first_options["extratags"] if tag[1] in "ds"]
        )
        for sink, (_, table) in zip(sinks, tables, strict=True):
            size_bytes += int((table[:, 2] + _MULTIPLE).sum())
            size_bytes += page_bytes * math.prod(sink.shape[: self.page.rows])
        big = size_bytes > _CLASSIC_BYTES
        order: Any = sinks[0].dtype.str[0].replace("|", "<")
        with (
            naming(path),
            tifffile.TiffWriter(path, bigtiff=big, byteorder=order, ome=False) as tiff,
        ):
            for sink, (keys, table) in zip(sinks, tables, strict=True):
                stated = None if self.ome else level_description(sink.shape, self.first_options)
                options: dict[str, Any] = {"subfiletype": 1, "description": stated}
                if sink is sinks[0]:
                    options = self.first_options | {"subifds": len(sinks) - 1}
                shape = sink.shape
                if self.page.samples == len(shape) - 1 and shape[-1] == 1:
                    shape = shape[:-1]
                tiff.write(
                    _tiles(sink, keys, table),
                    shape=shape,
                    dtype=sink.dtype,
                    tile=(sink.unit[self.page.rows], sink.unit[self.page.columns]),
                    compression=next((config["id"] for config in self.codecs.configs), None),
                    metadata=None,
                    software="draster",
                    **self.options,
                    **options,
                )
        if self.folder.sync:
            flush([path])


def _tiles(sink: StagedSink, keys: list[str], table: np.ndarray) -> Iterator[bytes]:
    """Yield the encoded tiles. The row-major order of the chunks is that of TIFF's tiles."""
    for run in np.split(table, np.flatnonzero(np.diff(table[:, 0])) + 1):
        with open(sink.folder.locate(keys[run[0, 0]]), "rb", buffering=0) as file:
            for _, start, length in run:
                file.seek(start)
                if len(data := file.read(length)) != length:
                    raise OSError(f"{file.name} is cut short")
                yield data


def _tile(spec: ArraySpec, page: PageAxes, *, given: bool, nested: bool) -> Shape:
    """Return the chunks that are one tile each. With `nested`, levels have to share them."""
    tile, longest = [1] * len(spec.shape), TILE_LENGTH
    if page.samples == len(tile) - 1:
        tile[-1] = spec.shape[-1]
        while longest > _MULTIPLE and longest**2 * tile[-1] > _INTERLEAVED_ITEMS:
            longest //= 2
    for axis in (page.rows, page.columns):
        length = spec.shape[axis]
        if given:
            wanted = min(spec.chunks[axis], length)
        else:  # tiles of equal length need the least padding
            wanted = min(longest, length) if nested else ceil_div(length, ceil_div(length, longest))
        tile[axis] = ceil_div(wanted, _MULTIPLE) * _MULTIPLE
    if math.prod(tile) * spec.dtype.itemsize >= _MAX_TILE_BYTES:
        raise ValueError(f"tiles of {tuple(tile)} take 2 GiB or more; give smaller chunks")
    return tuple(tile)


def _codecs(spec: ArraySpec, target: str) -> Codecs:
    """Choose zstd or deflate. Deflate, which every reader has, stands in for any other."""
    asked, carried = spec.compressor, spec.metadata.compressor
    chain = asked.configs if asked else carried.configs if carried else ()
    if asked and (others := chains.without(chain, ["zstd", "gzip", "zlib"])):
        raise ValueError(
            f"TIFF has no {others[-1]['id']}; give {target} the compressor 'zstd', 'gzip' or 'none'"
        )
    if zstd := chains.among(chain, ["zstd"]):
        return Codecs(({"id": "zstd", "level": zstd[-1].get("level", 0), "checksum": False},))
    if not chains.without(chain, ["shuffle", "crc32c", "fletcher32"]):
        return Codecs()
    level = next((c["level"] for c in chains.among(chain, ["gzip", "zlib"]) if "level" in c), 4)
    return Codecs(({"id": "zlib", "level": level},))

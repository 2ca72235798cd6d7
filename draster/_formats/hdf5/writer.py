"""Writing HDF5 and NetCDF 4 from many processes, although the library allows only one.

A plain dataset has its room set aside and is filled by byte range. Chunks and text are staged
beside the file, and `seal` puts them in. The file's structure is written only by `seal`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from draster._formats.hdf5.attributes import warn_dropped
from draster._formats.hdf5.layout import LIBVER, Dataset, clashing_dimension, lay_out
from draster._formats.hdf5.text import encoded, encoded_items
from draster._io.flushing import flush
from draster._io.folder import Folder, checked_key, naming
from draster._regions.box import Box, Shape, contiguous_cell
from draster._storage import chains
from draster._storage.chains import Chain
from draster._storage.codecs import CHECKSUMS, Codecs
from draster._storage.decompress import Config
from draster._storage.marks import fitting_fill
from draster._storage.raw import RawSink, RawSource, allocate
from draster._storage.sink import (
    LONE_NAME,
    ArraySpec,
    Encoding,
    Sink,
    Writer,
    WriteRequest,
    made_of,
)
from draster._storage.source import Source, digest
from draster._storage.staged import StagedSink, StagedSource

_DEFAULT_LEVEL = 4
_DEFLATES = ("gzip", "zlib")
_MAX_CHUNK_BYTES = 2**32 - 1
_TEXT_CHUNK_ITEMS = 4096
_TEXT_CHUNK_BYTES = 2**20
_NETCDF_DTYPES = {"S1", "f4", "f8", *(f"{kind}{n}" for kind in "iu" for n in (1, 2, 4, 8))}


class Hdf5Writer(Writer):
    def __init__(self, request: WriteRequest, *, netcdf: bool = False) -> None:
        folder, name, arrays = request.folder, request.name, request.arrays
        self.folder, self.name, self.entries = folder, name, (name,)
        self.chunk_folder = folder.child(f"{name}.chunks")
        self.datasets = datasets = {
            checked_key(key or LONE_NAME): _dataset(key or LONE_NAME, spec, request, netcdf)
            for key, spec in arrays.items()
        }
        clash = clashing_dimension(datasets)
        if clash and netcdf:
            raise ValueError(f"NetCDF needs one length for the dimension {clash!r}; use .h5")
        # A data set whose axes all have names is worth making NetCDF, whatever the suffix.
        dims = [dim for dataset in datasets.values() for dim in dataset.dims]
        netcdf = netcdf or (bool(dims) and all(dims) and not clash and "" not in arrays)
        if netcdf and (bad := [dim for dim in dims if "/" in str(dim)]):
            raise ValueError(f"the dimension name {bad[0]!r} cannot hold a '/' in {name}")
        self.layout = lay_out(datasets, request.group_attrs, netcdf=netcdf)
        self.sinks = {key: self._sink(key or LONE_NAME, i) for i, key in enumerate(arrays)}

    def _sink(self, name: str, number: int) -> Sink:
        shape, dtype, *_, chunks, filters = self.datasets[name]
        if dtype.kind == "U":
            chunks = _text_chunks(self.chunk_folder.child(str(number)), shape, dtype.itemsize)
        if chunks is not None:
            staged = self.chunk_folder.child(str(number))
            return StagedSink(staged, shape, dtype, chunks, Codecs(filters))
        offset = self.layout.offsets[name]
        assert offset or 0 in shape, f"HDF5 set no room aside for {name}"
        return RawSink(self.folder, self.name, offset or 0, shape, dtype)

    def signature(self) -> Any:
        facts = [
            (name, d.shape, d.dtype, d.chunks, _stated(d.filters))
            for name, d in self.datasets.items()
        ]
        return {"format": "hdf5", "layout": digest(facts, self.layout.offsets)}

    def encodings(self) -> Mapping[str, Encoding]:
        datasets = zip(self.sinks, self.datasets.values(), strict=True)
        return {name: Encoding(d.chunks, None, d.filters) for name, d in datasets}

    def create(self) -> None:
        allocate(self.folder, self.name, self.layout.size_bytes)
        self._write([(0, bytes(8))])  # takes away the signature that a cut-off `seal` wrote

    def written(self) -> Mapping[str, Source]:
        sources: dict[str, Source] = {}
        for name, sink in self.sinks.items():
            if isinstance(sink, StagedSink):
                sources[name] = StagedSource(sink)
            elif isinstance(sink, RawSink):
                where = self.folder, self.name, sink.offset, sink.shape, sink.dtype
                sources[name] = RawSource(*where, size_bytes=self.layout.size_bytes)
        return sources

    def seal(self) -> None:
        """Write the structure and copy the chunks in. They are kept, so this can be repeated."""
        allocate(self.folder, self.name, self.layout.size_bytes)
        self._write(self.layout.writes)
        path = self.folder.locate(self.name)
        with naming(path), h5py.File(path, "r+", libver=LIBVER, locking=False) as hdf5:
            for name, sink in self.sinks.items():
                if isinstance(sink, StagedSink) and all(sink.shape):
                    _assemble(sink, hdf5[encoded(self.layout.paths[name or LONE_NAME])])
        if self.folder.sync:
            flush([path])

    def _write(self, writes: list[tuple[int, bytes]]) -> None:
        path = self.folder.locate(self.name)
        with naming(path), open(path, "r+b") as file:
            for offset, data in writes:
                file.seek(offset)
                file.write(data)


def _stated(filters: Chain) -> Any:
    """Return what stands for filters in a signature. Release 0.1 gave the level of deflate."""
    usual = [config["id"] for config in filters] == ["shuffle", "zlib"]
    return filters[1]["level"] if usual else filters or None


def _text_chunks(staged: Folder, shape: Shape, itemsize: int) -> Shape:
    """Return the unit in which text is staged, which is smaller for wide strings.

    Release 0.1 always staged the full unit. Its jobs go on with it, and its slabs fit either.
    """
    full = contiguous_cell(shape, _TEXT_CHUNK_ITEMS)
    full_length = (math.prod(full) * itemsize).to_bytes(8, "little")
    small = contiguous_cell(full, max(1, _TEXT_CHUNK_BYTES // itemsize))
    if small == full or any(staged.read(key, -8) == full_length for key in staged.keys()):  # noqa: SIM118
        return full
    return tuple(
        n if whole == extent else next(d for d in range(n, 0, -1) if whole % d == 0)
        for n, whole, extent in zip(small, full, shape, strict=True)
    )


def _dataset(name: str, spec: ArraySpec, request: WriteRequest, netcdf: bool) -> Dataset:
    metadata, dtype, attrs = spec.metadata, spec.dtype, dict(spec.metadata.attrs)
    if netcdf and dtype.kind == "b":  # as xarray writes booleans; the bytes are the same
        attrs["dtype"] = "bool"
    elif netcdf and dtype.kind != "U" and dtype.str[1:] not in _NETCDF_DTYPES:
        raise TypeError(f"NetCDF has no type for {dtype}, the dtype of {name!r}; use .zarr")
    if dtype.kind != "U" and not made_of(dtype, "biufcSV"):
        raise TypeError(f"HDF5 has no type for {dtype}, the dtype of {name!r}; use .zarr")
    stated_fill = attrs.get("_FillValue", None if netcdf else metadata.fill_value)
    fill_value = fitting_fill(stated_fill, dtype)
    if "_FillValue" in attrs and fill_value is not None and netcdf and dtype.kind == "b":
        attrs["_FillValue"] = np.int8(fill_value)
    elif "_FillValue" in attrs and fill_value is not None and dtype.kind in "iuf":
        attrs["_FillValue"] = fill_value
    elif isinstance(fill_value, str) and netcdf and dtype.kind == "U":
        attrs["_FillValue"] = [fill_value]  # a list is written as strings, the variable's type
    elif "_FillValue" in attrs and fill_value is None and netcdf:
        warn_dropped("_FillValue", name, f"{attrs.pop('_FillValue')!r:.80} is not one {dtype}")
    dims = metadata.dims or (None,) * len(spec.shape)
    if netcdf:
        dims = _named_dims(name.rpartition("/")[2], dims)

    filters, chunks = _filters(spec, request.name), None
    stated = metadata.encoding.get("stated_chunks") and spec.chunks != spec.shape
    chunked = filters or request.chunks_given or stated
    if chunked and spec.shape and all(spec.shape) and dtype.kind != "U":
        chunks = tuple(map(min, spec.chunks, spec.shape))
        if math.prod(chunks) * dtype.itemsize > _MAX_CHUNK_BYTES:
            raise ValueError(f"chunks of {chunks} for {name!r} exceed HDF5's limit of 4 GiB")
    return Dataset(spec.shape, dtype, dims, attrs, fill_value, chunks, filters if chunks else ())


def _filters(spec: ArraySpec, target: str) -> Chain:
    """Choose among the filters that every reader has: shuffle, deflate and Fletcher-32."""
    metadata, asked = spec.metadata, spec.compressor
    carried = metadata.compressor.configs if metadata.compressor else ()
    checked = chains.is_checked(carried + (asked.configs if asked else ()))
    checked = checked if spec.checksum is None else spec.checksum
    shuffle = {"id": "shuffle", "elementsize": spec.dtype.itemsize}
    native = [shuffle, {"id": "fletcher32"}, *[{"id": "zlib", "level": n} for n in range(10)]]
    as_they_are = spec.same_chunks and asked is None and not metadata.zarr_format
    if as_they_are and all(config in native for config in carried):
        return chains.with_checksum(carried, checked, "fletcher32")

    chain = carried if asked is None else asked.configs
    deflate = chains.among(carried if asked and asked.bare_name else chain, _DEFLATES)
    # Release 0.1 always shuffled, and took no level from Zarr's zlib.
    if (first_defaults := metadata.encoding.get("first_defaults")) and metadata.zarr_format:
        deflate = chains.among(deflate, ["gzip"])
    others = chains.without(chain, ["shuffle", *_DEFLATES, *CHECKSUMS])
    if asked and others:
        raise ValueError(
            f"HDF5 readers need a plugin for {others[-1]['id']}; "
            f"give {target} the compressor 'gzip' or 'none'"
        )
    filters: list[Config] = []
    if others or chains.among(chain, _DEFLATES):
        # Deflate needs the shuffle to come near what another compressor did.
        shuffled = asked.shuffle_open if asked else others or first_defaults
        if shuffled or chains.among(chain, ["shuffle"]):
            filters.append(shuffle)
        level = deflate[-1].get("level", _DEFAULT_LEVEL) if deflate else _DEFAULT_LEVEL
        least = 0 if asked and not asked.bare_name else 1
        filters.append({"id": "zlib", "level": min(max(level, least), 9)})
    return chains.with_checksum(tuple(filters), checked, "fletcher32")


def _named_dims(name: str, dims: tuple[str | None, ...]) -> tuple[str, ...]:
    """Axis `i` is `NAME_dim_i` if it has no name, unless another axis came with that one."""
    named = list(dims)
    for axis, dim in enumerate(dims):
        names = (f"{name}_dim_{number}" for number in itertools.count(axis))
        named[axis] = dim or next(spare for spare in names if spare not in named)
    return tuple(map(str, named))


def _assemble(sink: StagedSink, dataset: h5py.Dataset) -> None:
    for chunk, data in StagedSource(sink).encoded_chunks(Box.whole(sink.shape)):
        if sink.dtype.kind == "U":
            text = np.ndarray(sink.unit, sink.dtype, data)[chunk.cell.in_cell]
            dataset[chunk.cell.in_box] = encoded_items(text)
        else:
            dataset.id.write_direct_chunk([part.start for part in chunk.cell.in_box], data)

"""What an HDF5 file holds, with NetCDF 4's dimensions where it has them."""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from draster._regions.box import Box, Grid, Shape
from draster._storage.hdf5 import filters
from draster._storage.hdf5.attributes import read_attrs
from draster._storage.hdf5.source import (
    CARRIED_CHUNKS,
    MAX_INDEXED_CHUNKS,
    ChunkSource,
    DatasetSource,
    call_boxes,
    decoded_text,
    opened,
)
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile

# NetCDF 4 keeps a dimension with no coordinate as an empty dataset with this NAME, and prefixes
# a variable that has a dimension's name but is not its coordinate.
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
NOT_A_COORDINATE = "_nc4_non_coord_"

# Below this, h5py's C loop over the chunks beats ours on two threads.
_SMALL_CHUNK_BYTES = 16 * 2**10


def open_hdf5(file: StoredFile) -> Contents:
    with opened(file) as hdf5:
        nodes = dict(_walk(hdf5, "", ()))
        datasets = {path: node for path, node in nodes.items() if isinstance(node, h5py.Dataset)}
        dimensions = _Dimensions(datasets)
        netcdf = "_NCProperties" in hdf5.attrs or dimensions.netcdf
        arrays = {}
        for path, dataset in datasets.items():
            if path not in dimensions.bare:
                shape = dimensions.shape(path) if netcdf else None
                source = _source(file, dataset, path, shape, dimensions.names(path), netcdf)
                arrays[path.replace(NOT_A_COORDINATE, "") if netcdf else path] = source
        group_attrs = {
            path: read_attrs(node, netcdf=netcdf)
            for path, node in nodes.items()
            if isinstance(node, h5py.Group)
        }
    return Contents("NetCDF 4" if netcdf else "HDF5", arrays, group_attrs)


def dataset_source(dataset: h5py.Dataset, file: StoredFile) -> Source:
    """An open dataset of `file`, as a source that outlives the handle."""
    dims = _Dimensions({dataset.name: dataset}).names(dataset.name)
    netcdf = "_NCProperties" in dataset.file.attrs
    return _source(file, dataset, dataset.name, None, dims, netcdf)


def _walk(group: h5py.Group, path: str, parents: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    yield path, group
    parents += (group.id,)
    for name in group:
        child, child_path = group.get(name), posixpath.join(path, name)
        if child is None and isinstance(link := group.get(name, getlink=True), h5py.ExternalLink):
            raise OSError(f"{child_path!r} is a link into {link.filename}, which does not open")
        if isinstance(child, h5py.Dataset):
            yield child_path, child
        elif isinstance(child, h5py.Group) and child.id not in parents:
            yield from _walk(child, child_path, parents)


class _Dimensions:
    """Which dimension scale, by its path, lies along each axis of each dataset."""

    def __init__(self, datasets: dict[str, h5py.Dataset]) -> None:
        self._datasets = datasets
        scales = {path: d for path, d in datasets.items() if h5py.h5ds.is_scale(d.id)}
        self._by_id = {d.id: path for path, d in scales.items()}
        self._by_number = {
            int(np.ravel(d.attrs["_Netcdf4Dimid"])[0]): path
            for path, d in scales.items()
            if "_Netcdf4Dimid" in d.attrs
        }
        self.bare = {
            path
            for path, d in scales.items()
            if (h5py.h5ds.get_scale_name(d.id) or b"").startswith(BARE_DIMENSION.encode())
        }
        self.netcdf = bool(self._by_number or self.bare)
        self._scales = {path: self._scales_of(path, d) for path, d in datasets.items()}
        self._lengths: dict[str | None, int] = {}
        for path, dataset in datasets.items():
            for scale, length in zip(self._scales[path], dataset.shape or (), strict=True):
                self._lengths[scale] = max(length, self._lengths.get(scale, 0))

    def _scales_of(self, path: str, dataset: h5py.Dataset) -> tuple[str | None, ...]:
        attrs, is_scale = dataset.attrs, dataset.id in self._by_id
        if is_scale and dataset.ndim == 1:
            return (path,)
        if is_scale and "_Netcdf4Coordinates" in attrs:
            return tuple(self._by_number.get(int(n)) for n in attrs["_Netcdf4Coordinates"])
        if "DIMENSION_LIST" not in attrs:
            return (None,) * dataset.ndim
        scales = (
            h5py.h5r.dereference(references[-1], dataset.id) if len(references) else None
            for references in attrs["DIMENSION_LIST"]
        )
        return tuple(s and (self._by_id.get(s) or h5py.h5i.get_name(s).decode()) for s in scales)

    def names(self, path: str) -> tuple[str | None, ...] | None:
        dataset = self._datasets[path]
        names = [scale and posixpath.basename(scale) for scale in self._scales[path]]
        if "DIMENSION_LABELS" in dataset.attrs:
            names = [axis.label or name for axis, name in zip(dataset.dims, names, strict=True)]
        return tuple(names) if any(names) or dataset.shape == () else None

    def shape(self, path: str) -> Shape | None:
        """A NetCDF variable is as long as the longest along its unlimited dimensions."""
        dataset = self._datasets[path]
        if dataset.shape is None:
            return None
        axes = zip(self._scales[path], dataset.shape, strict=True)
        return tuple(self._lengths[scale] if scale else length for scale, length in axes)


def _source(
    file: StoredFile,
    dataset: h5py.Dataset,
    name: str,
    shape: Shape | None,
    dims: tuple[str | None, ...] | None,
    netcdf: bool,
) -> Source:
    if shape is None:
        shape = (0,) if dataset.shape is None else dataset.shape
    dtype, item_shape = dataset.dtype.subdtype or (dataset.dtype, ())
    text = dtype.kind == "O" and h5py.check_string_dtype(dtype) is not None
    if text:
        dtype = np.dtype((np.str_, _longest_text(dataset)))
    elif dtype.metadata:  # h5py's notes on enumerations and encodings
        dtype = np.dtype(dtype.str)

    creation = dataset.id.get_create_plist()
    stored_filters = map(creation.get_filter, range(creation.get_nfilters()))
    pipeline = tuple(filters.Filter(f[0], f[2]) for f in stored_filters)
    attrs = read_attrs(dataset, netcdf=netcdf)
    fill_value = attrs.get("_FillValue")
    if creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED and not netcdf:
        fill_value = None if text or item_shape else dataset.fillvalue
    chunks = dataset.chunks
    metadata = Metadata(
        dims=dims and dims + (None,) * len(item_shape) if dims or not item_shape else None,
        chunks=chunks and chunks + item_shape,
        attrs=attrs,
        fill_value=fill_value,
        compressor=filters.compressor_of(pipeline),
        encoding={"text": True} if text else {},
    )

    others = _other_files(file, dataset, creation)
    if math.prod(shape) and not (others or item_shape) and _lies_as_numpy(dataset, dtype):
        if chunks is None and (offset := dataset.id.get_offset()) is not None:
            return file.raw(offset, shape, dtype, metadata)
        if chunks and shape == dataset.shape and _by_chunk(Grid(shape, chunks), dtype, pipeline):
            return ChunkSource(file, dataset, name, shape, dtype, metadata, pipeline)
    source = DatasetSource(file, dataset, name, shape + item_shape, dtype, metadata, pipeline)
    source.add_files(others)
    return source


def _by_chunk(grid: Grid, dtype: np.dtype[Any], pipeline: tuple[filters.Filter, ...]) -> bool:
    """Whether to fetch and decode the chunks ourselves."""
    if grid.size > MAX_INDEXED_CHUNKS or not filters.can_decode(pipeline, dtype.itemsize):
        return False
    large = math.prod(grid.cell) * dtype.itemsize >= _SMALL_CHUNK_BYTES
    return large or grid.size <= CARRIED_CHUNKS or not filters.in_h5py(pipeline)


def _lies_as_numpy(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> bool:
    """Whether the stored bytes need no conversion, and their offsets can be trusted."""
    if dtype.hasobject or dtype.kind == "U":
        return False
    # HDF5 releases disagree on whether offsets count a user block.
    user_block_bytes = h5py.h5i.get_file_id(dataset.id).get_create_plist().get_userblock()
    return not user_block_bytes and dataset.id.get_type() == h5py.h5t.py_create(dtype)


def _other_files(file: StoredFile, dataset: h5py.Dataset, creation: Any) -> list[StoredFile]:
    """The files that hold a linked or virtual dataset. HDF5 would read a lost one as fill."""
    if file.folder.remote:
        return []
    holder = os.fsdecode(h5py.h5f.get_name(dataset.id))
    names = set() if os.path.abspath(holder) == file.location else {os.path.abspath(holder)}
    if creation.get_layout() == h5py.h5d.VIRTUAL:
        for part in dataset.virtual_sources():
            if part.file_name != ".":
                beside = os.path.join(os.path.dirname(holder), part.file_name)
                moved = os.path.join(os.path.dirname(holder), os.path.basename(part.file_name))
                names.add(next(filter(os.path.exists, (beside, moved, part.file_name)), beside))
    return [StoredFile.at(name) for name in sorted(names)]


def _longest_text(dataset: h5py.Dataset) -> int:
    longest = max(1, len(dataset.fillvalue or b""))
    if dataset.size:
        chunks = dataset.chunks or (*(1,) * (dataset.ndim - 1), 64)[: dataset.ndim]
        for part in call_boxes(dataset.shape, chunks, Box.whole(dataset.shape)):
            longest = max(
                longest, int(np.strings.str_len(decoded_text(dataset[part.slices])).max())
            )
    return longest

"""The groups, datasets, dimensions and attributes of a new HDF5 file, without its data."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from draster._formats.hdf5.attributes import write_attrs
from draster._formats.hdf5.dimensions import BARE_DIMENSION, NOT_A_COORDINATE
from draster._formats.hdf5.text import decoded, encoded
from draster._formats.json_values import is_utf8
from draster._regions.box import Shape
from draster._storage.chains import Chain

# Readable since 2008, and the first version in which an attribute can exceed 64 KiB.
LIBVER = ("v108", "v108")


class Dataset(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]  # of kind "U" for variable-length text
    dims: tuple[str | None, ...]
    attrs: Mapping[str, Any]
    fill_value: Any
    chunks: Shape | None
    filters: Chain  # of shuffle, zlib and fletcher32


class Layout(NamedTuple):
    """A file that holds only structure, as writes to replay. Plain datasets have their room."""

    writes: list[tuple[int, bytes]]
    size_bytes: int
    paths: dict[str, str]
    offsets: dict[str, int | None]


class _Recorder(io.RawIOBase):
    """A sparse file in memory."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size_bytes = self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size_bytes)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size_bytes = self._position if size is None else size
        return self.size_bytes

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self._position += len(data)
        self.size_bytes = max(self.size_bytes, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        found, start = bytearray(len(buffer)), self._position
        for offset, data in self.writes:
            low, high = max(start, offset), min(start + len(found), offset + len(data))
            if low < high:
                found[low - start : high - start] = data[low - offset : high - offset]
        memoryview(buffer)[:] = found
        self._position += len(found)
        return len(found)


def lay_out(
    datasets: Mapping[str, Dataset], group_attrs: Mapping[str, Mapping[str, Any]], *, netcdf: bool
) -> Layout:
    """Build the file's structure in memory. With `netcdf`, every axis must have a name."""
    paths = {name: _path(name, dataset, datasets, netcdf) for name, dataset in datasets.items()}
    recorder = _Recorder()
    with h5py.File(recorder, "w", libver=LIBVER, track_order=True) as hdf5:
        made = {name: _create(hdf5, paths[name], d, netcdf) for name, d in datasets.items()}
        for path, attrs in group_attrs.items():
            write_attrs(_group(hdf5, path), attrs, netcdf=netcdf)
        if netcdf:
            _attach_dimensions(hdf5, datasets, made)
        else:
            for name, dataset in datasets.items():
                for axis, dim in enumerate(dataset.dims):
                    if dim:
                        made[name].dims[axis].label = encoded(dim)
        offsets = {name: dataset.id.get_offset() for name, dataset in made.items()}
    return Layout(recorder.writes, recorder.size_bytes, paths, offsets)


def clashing_dimension(datasets: Mapping[str, Dataset]) -> str | None:
    """Return a name that stands for two lengths in one group."""
    lengths: dict[tuple[str, str | None], int] = {}
    for name, dataset in datasets.items():
        for dim, length in zip(dataset.dims, dataset.shape, strict=True):
            if dim and lengths.setdefault((posixpath.dirname(name), dim), length) != length:
                return dim
    return None


def _is_coordinate(name: str, dataset: Dataset) -> bool:
    return dataset.dims == (posixpath.basename(name),)


def _path(name: str, dataset: Dataset, datasets: Mapping[str, Dataset], netcdf: bool) -> str:
    group, base = posixpath.split(name)
    if netcdf and not _is_coordinate(name, dataset):
        neighbours = (d for path, d in datasets.items() if posixpath.dirname(path) == group)
        if any(base in neighbour.dims for neighbour in neighbours):
            return posixpath.join(group, NOT_A_COORDINATE + base)
    return name


def _group(hdf5: h5py.File, path: str) -> h5py.Group:
    group = hdf5
    for part in filter(None, encoded(path).split(b"/")):
        if group.id.links.exists(part):
            group = group[part]
        else:  # as text where it can be, for h5py then marks the name as UTF-8
            group = group.create_group(_link_name(part), track_order=True)
    return group


def _link_name(name: bytes) -> str | bytes:
    return decoded(name) if is_utf8(decoded(name)) else name


def _create(hdf5: h5py.File, path: str, dataset: Dataset, netcdf: bool) -> h5py.Dataset:
    """Create a dataset by low-level calls: h5py's own drop a scalar's creation properties."""
    text = dataset.dtype.kind == "U"
    if netcdf and dataset.dtype.kind == "b" and "dtype" in dataset.attrs:
        dataset = dataset._replace(dtype=np.dtype("i1"))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_obj_track_times(False)
    creation.set_attr_creation_order(h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED)
    if dataset.chunks is not None:
        creation.set_chunk(dataset.chunks)
        for config in dataset.filters:
            if config["id"] == "zlib":
                creation.set_deflate(config["level"])
            elif config["id"] == "shuffle":
                creation.set_shuffle()
            else:
                creation.set_fletcher32()
    elif not text:
        creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    if dataset.fill_value is not None and dataset.dtype.kind in "biufc":
        creation.set_fill_value(np.asarray(dataset.fill_value, dataset.dtype))
    group, name = posixpath.split(path)
    link = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    link.set_char_encoding(h5py.h5t.CSET_UTF8)
    kind = h5py.h5t.py_create(h5py.string_dtype() if text else dataset.dtype, logical=True)
    space = h5py.h5s.create_simple(dataset.shape)
    made = h5py.Dataset(
        h5py.h5d.create(_group(hdf5, group).id, encoded(name), kind, space, creation, lcpl=link)
    )
    write_attrs(made, dataset.attrs, netcdf=netcdf, scale=netcdf and _is_coordinate(path, dataset))
    return made


def _attach_dimensions(
    hdf5: h5py.File, datasets: Mapping[str, Dataset], made: Mapping[str, h5py.Dataset]
) -> None:
    """Give each axis a dimension scale: its own group's, or a parent's of that name and length."""
    scales: dict[tuple[str, str], h5py.Dataset] = {}

    def declare(group: str, dim: str, scale: h5py.Dataset, label: str) -> None:
        h5py.h5ds.set_scale(scale.id, encoded(label))
        scale.attrs["_Netcdf4Dimid"] = np.int32(len(scales))
        scales[group, dim] = scale

    def scale_for(group: str, dim: str, length: int, shadowed: bool) -> h5py.Dataset:
        parent = group
        while parent and (parent, dim) not in scales:
            parent = posixpath.dirname(parent)
        found = scales.get((parent, dim))
        if found is not None and len(found) == length and not (shadowed and parent != group):
            return found
        name = _link_name(encoded(dim))
        bare = _group(hdf5, group).create_dataset(name, (length,), ">f4", track_times=False)
        declare(group, dim, bare, f"{BARE_DIMENSION}{length:10d}")
        return bare

    others = []
    for name, dataset in datasets.items():
        if _is_coordinate(name, dataset):
            group, dim = posixpath.split(name)
            declare(group, dim, made[name], dim)
        else:
            others.append(name)
    for name in sorted(others, key=lambda name: name.count("/")):
        group, dataset = posixpath.dirname(name), datasets[name]
        for axis, (named, length) in enumerate(zip(dataset.dims, dataset.shape, strict=True)):
            shadowed = posixpath.join(group, str(named)) in datasets
            made[name].dims[axis].attach_scale(scale_for(group, str(named), length, shadowed))

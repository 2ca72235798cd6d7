"""What an HDF5 file holds, and which reader each dataset gets."""

from __future__ import annotations

import contextlib
import math
import posixpath
from typing import Any

import h5py
import numpy as np

from draster._errors import UnreachableError
from draster._formats.hdf5 import filters
from draster._formats.hdf5.attributes import read_attrs
from draster._formats.hdf5.chunks import ChunkSource, reads_by_chunk
from draster._formats.hdf5.dimensions import NOT_A_COORDINATE, Dimensions
from draster._formats.hdf5.handles import LIBRARY_ERRORS, opened
from draster._formats.hdf5.reach import DanglingError, Reach
from draster._formats.hdf5.source import DatasetSource, call_boxes, check_chunks
from draster._formats.hdf5.text import decoded, encoded, measure_text
from draster._formats.text_numbers import with_numbers
from draster._io.folder import local_path
from draster._regions.box import Box, Shape
from draster._storage.marks import DEFAULT_FILLS, fitting_fill
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile

_NETCDF_FILLS: dict[str, Any] = {"i1": -127, "u1": 255, **DEFAULT_FILLS}  # of unwritten items


def open_hdf5(file: StoredFile) -> Contents:
    with opened(file) as hdf5:
        tree = _Tree(hdf5, file.folder.remote)
        dimensions = Dimensions(tree.datasets)
        netcdf = "_NCProperties" in hdf5.attrs or dimensions.netcdf
        arrays, user_block = {}, bool(hdf5.userblock_size)
        for path, dataset in tree.datasets.items():
            if path not in dimensions.bare:
                name = path.replace(NOT_A_COORDINATE, "") if netcdf else path
                shape = dimensions.shape(path) if netcdf else None
                try:
                    reach = tree.reaches[path]
                    arrays[name] = _source(
                        file, dataset, path, shape, dimensions, netcdf, reach, user_block
                    )
                except LIBRARY_ERRORS as error:
                    tree.refuse(name, error)
        group_attrs = {path: read_attrs(node, netcdf=netcdf) for path, node in tree.groups.items()}
    reached = {path for r in tree.reaches.values() for path in (*r.found.values(), *r.lost)}
    read = {location for source in arrays.values() for location in source.locations}
    linked = tuple(sorted(set(map(local_path, reached)) - read - {file.location}))
    kind, encoding = ("NetCDF 4", {"netcdf": True}) if netcdf else ("HDF5", {})
    return Contents(kind, arrays, group_attrs, tree.unreadable, linked, encoding)


def dataset_source(dataset: h5py.Dataset, file: StoredFile) -> Source:
    """Return an open dataset of `file` as a source that outlives the handle."""
    name, reach = decoded(dataset.name), Reach(remote=False)
    with file.naming_errors(OSError):
        reach.check_storage(dataset)
        netcdf = "_NCProperties" in dataset.file.attrs
        dimensions, user_block = Dimensions({name: dataset}), bool(dataset.file.userblock_size)
        return _source(file, dataset, name, None, dimensions, netcdf, reach, user_block)


class _Tree:
    """The groups and datasets of a file by their paths, and the files that each leads to."""

    def __init__(self, hdf5: h5py.File, remote: bool) -> None:
        self.groups: dict[str, h5py.Group] = {}
        self.datasets: dict[str, h5py.Dataset] = {}
        self.reaches = {"": Reach(remote)}
        self.unreadable: dict[str, str] = {}
        self._walk(hdf5["/"], "", ())

    def _walk(self, group: h5py.Group, path: str, parents: tuple[Any, ...]) -> None:
        names = list(group)
        self.groups[path] = group
        parents, above = (*parents, group.id), self.reaches[path]
        for name in names:
            child_path = posixpath.join(path, decoded(name))
            reach = self.reaches[child_path] = Reach(above.remote, above.found)
            try:
                child = reach.follow(group, encoded(name))
                if isinstance(child, h5py.Dataset):
                    reach.check_storage(child)
                    self.datasets[child_path] = child
                elif isinstance(child, h5py.Group) and child.id not in parents:
                    self._walk(child, child_path, parents)
            except DanglingError:
                continue  # a soft link to nothing stands for no values, so none are lost
            except LIBRARY_ERRORS as error:
                self.refuse(child_path, error)

    def refuse(self, name: str, error: Exception) -> None:
        """Note why `name` cannot be read, unless the fault lies with the way to the file."""
        if isinstance(error, UnreachableError | PermissionError):
            raise error
        self.unreadable[name] = str(error).encode(errors="backslashreplace").decode()


def _source(
    file: StoredFile,
    dataset: h5py.Dataset,
    name: str,
    shape: Shape | None,
    dimensions: Dimensions,
    netcdf: bool,
    reach: Reach,
    user_block: bool,  # HDF5 releases disagree on whether offsets count one
) -> Source:
    if shape is None:
        shape = (0,) if dataset.shape is None else dataset.shape
    dtype, item_shape, as_numpy = _item_type(dataset)
    encoding = {}
    if text := dtype.kind == "U":
        width, utf8 = _measured(file, name, dataset)
        dtype = np.dtype((np.str_, width))
        encoding = {"text": True} if utf8 else {"text": True, "not_utf8": True}
    dims = dimensions.names(name)
    attrs = read_attrs(dataset, netcdf=netcdf, scale=name in dimensions.scale_paths)
    attrs = with_numbers(attrs, dtype) if netcdf else attrs
    fill_value = fitting_fill(attrs.get("_FillValue"), dtype)
    if not netcdf and (own_fill := _own_fill(dataset)) is not None:
        fill_value = None if text else own_fill
    chunks = dataset.chunks
    metadata = Metadata(
        dims=dims and dims + (None,) * len(item_shape) if dims or not item_shape else None,
        chunks=chunks and chunks + item_shape,
        attrs=attrs,
        fill_value=fill_value,
        compressor=filters.chain_of(filters.pipeline_of(dataset)),
        encoding=encoding,
    )
    library = DatasetSource(file, dataset, name, shape + item_shape, dtype, metadata, reach)
    if math.prod(shape) and shape != dataset.shape:
        default: Any = _NETCDF_FILLS.get(dtype.str[1:], np.zeros((), dtype)[()])
        tail = next(v for v in (_own_fill(dataset), fill_value, default) if v is not None)
        library.tail = decoded(tail) if text else tail
    elif math.prod(shape) and as_numpy and not (library.other_files or user_block):
        if (offset := _contiguous_offset(dataset)) is not None:
            raw = file.raw(offset, shape, dtype, metadata)
            raw.library = library.reference
            return raw
        if chunks and reads_by_chunk(dataset, library):
            return ChunkSource(dataset, library)
    library.needed_filters = frozenset(reach.filters | filters.require_in_h5py(dataset))
    return library


def _item_type(dataset: h5py.Dataset) -> tuple[np.dtype[Any], Shape, bool]:
    """Return the dtype, the shape of items that are arrays, and whether they lie as in NumPy.

    Raise if NumPy has no such type.
    """
    dtype = whole = dataset.dtype
    item_shape: Shape = ()
    while dtype.subdtype:
        dtype, item_shape = dtype.subdtype[0], item_shape + dtype.subdtype[1]
    if dtype.kind == "O" and h5py.check_string_dtype(dtype):
        return np.dtype(np.str_), item_shape, False
    if dtype.hasobject:
        raise TypeError("it holds references or lists of varying length, which draster cannot move")
    stored, wanted = dataset.id.get_type(), h5py.h5t.py_create(whole)
    if not (same := stored == wanted) and h5py.h5t.find(stored, wanted) is None:
        raise TypeError(f"h5py cannot convert its type to {dtype}")
    if dtype.metadata:  # h5py's notes on enumerations, encodings and opaque types
        dtype = np.dtype(dtype.descr if dtype.names else dtype.str)
    return dtype, item_shape, same and not whole.subdtype


def _measured(file: StoredFile, name: str, dataset: h5py.Dataset) -> tuple[int, bool]:
    """Return the width that holds every string, and whether all are UTF-8."""
    longest, utf8 = 0, True
    if dataset.size:
        whole = Box.whole(dataset.shape)
        filters.require_in_h5py(dataset)
        check_chunks(file, name, dataset, whole)
        boxes = call_boxes(dataset.shape, dataset.chunks or dataset.shape, whole)
        longest, utf8 = measure_text(dataset, boxes)
    return max(1, longest, len(_own_fill(dataset) or b"")), utf8


def _own_fill(dataset: h5py.Dataset) -> Any:
    """Return the fill value that the writer chose, if there is one that h5py can tell."""
    state = dataset.id.get_create_plist().fill_value_defined()
    if state == h5py.h5d.FILL_VALUE_USER_DEFINED and not dataset.dtype.subdtype:
        with contextlib.suppress(*LIBRARY_ERRORS):
            return dataset.fillvalue
    return None


def _contiguous_offset(dataset: h5py.Dataset) -> int | None:
    creation = dataset.id.get_create_plist()
    if creation.get_layout() != h5py.h5d.CONTIGUOUS or creation.get_external_count():
        return None
    return dataset.id.get_offset()

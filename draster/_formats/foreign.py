"""Sources for arrays that another library has opened: memory maps, Zarr, TensorStore, h5py."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import mmap
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._extras import is_instance
from draster._formats.reached import files_behind
from draster._io.buffers import as_bytes
from draster._io.folder import local_path
from draster._io.opening import open_folder, open_parent
from draster._io.stores import as_location
from draster._regions.box import Box, Grid, contiguous_cell
from draster._storage.memory import check_dtype
from draster._storage.metadata import Metadata
from draster._storage.raw import RawSource
from draster._storage.source import Source, Traffic, digest
from draster._storage.stored_file import StoredFile


def wrap_stored(obj: Any) -> Source | None:
    """Return a source for `obj`, or None if it is best treated as an array in memory."""
    if isinstance(obj, np.memmap):
        return _wrap_memmap(obj)
    if is_instance(obj, "zarr", "Array"):
        return _wrap_zarr(obj)
    if is_instance(obj, "tensorstore", "TensorStore"):
        return _wrap_tensorstore(obj)
    if is_instance(obj, "h5py", "Dataset"):
        return _wrap_h5py(obj)
    return None


def wrap_group(obj: Any) -> tuple[Mapping[Any, Any], Mapping[str, Any]] | None:
    """Return the members and attributes of a Zarr or h5py group, or None for anything else."""
    if is_instance(obj, "zarr", "Group"):
        return dict(obj.members()), dict(obj.attrs)
    if is_instance(obj, "h5py", "Group"):
        from draster._formats.hdf5.attributes import read_attrs

        return obj, read_attrs(obj, netcdf="_NCProperties" in obj.file.attrs)
    return None


def _wrap_memmap(array: np.memmap) -> Source | None:
    """Read the mapped file directly if possible, since mapped pages count as resident memory."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return None
    if root.mode == "c" or root.filename is None or array.dtype.hasobject:
        return None
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    stored = array.transpose(order)
    if not stored.flags.c_contiguous or not _still_mapped(root):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    axes = None if array.flags.c_contiguous else tuple(map(order.index, range(array.ndim)))
    shape = array.shape if axes is None else stored.shape
    return RawSource(*open_parent(root.filename), offset, shape, array.dtype, axes=axes)


def _still_mapped(root: Any) -> bool:
    """Return whether the path leads to the mapped file, which may have been deleted or replaced.

    Only Linux tells. Elsewhere the size has to do.
    """
    path = os.path.realpath(root.filename)
    if sys.platform != "linux":
        return os.path.isfile(path) and os.path.getsize(path) == root.base.size()
    start = root.ctypes.data - root.offset % mmap.ALLOCATIONGRANULARITY
    stop = start + len(root.base) + -len(root.base) % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{stop:x}") == path
    except OSError:
        return False


def _wrap_zarr(array: Any) -> Source:
    import zarr

    from draster._formats.zarr.reader import open_array, read_node

    if type(array.store) is zarr.storage.LocalStore:
        folder = open_folder(array.store.root).child(array.path)
        if (node := read_node(folder)) and node.is_array:
            source = open_array(folder, node, in_group=bool(array.path))
            is_text = array.dtype.kind in "OT"
            if source.shape == array.shape and (source.dtype == array.dtype or is_text):
                return source
    return _ZarrPythonSource(array)


def _wrap_h5py(dataset: Any) -> Source:
    from draster._formats.hdf5.attributes import read_attrs

    file = dataset.file
    if file.mode == "r" and file.driver == "sec2" and os.path.isfile(file.filename):
        with contextlib.suppress(ModuleNotFoundError):  # h5py alone is slower, but enough
            from draster._formats.hdf5.contents import dataset_source

            return dataset_source(dataset, StoredFile.at(file.filename))
    metadata = Metadata(chunks=dataset.chunks, attrs=read_attrs(dataset, netcdf=False))
    source = ForeignSource(dataset, f"{file.filename}:{dataset.name}", dataset.dtype, metadata)
    if os.path.isfile(file.filename):
        source.locations = (local_path(file.filename),)
    source.reached()  # raises if a part is lost
    return source


class ForeignSource(Source):
    """Reads an array that only its own library can, by indexing it."""

    part: Any = None  # which of the arrays at `locations` it is, where the label does not say

    def __init__(self, array: Any, label: str, dtype: np.dtype[Any], metadata: Metadata) -> None:
        check_dtype(dtype)
        self.array, self.label, self.dtype, self.metadata = array, label, dtype, metadata
        self.shape = tuple(array.shape)
        self.chunks = tuple([extent or 1 for extent in metadata.chunks or self.shape])
        self.ranged = metadata.chunks is None
        self.compressed = not self.ranged

    def _values(self, box: Box) -> Any:
        return np.asarray(self.array[box.slices])

    def reached(self) -> tuple[str, ...]:
        return tuple(path for path in files_behind(self.array) if path not in self.locations)

    def read(self, box: Box, out: np.ndarray) -> None:
        try:
            out[...] = self._values(box)
        except (ValueError, RuntimeError, OSError) as error:
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(f"cannot read {self.label}: {error}") from error

    def fingerprint(self) -> str:
        if is_instance(self.array, "h5py", "Dataset"):
            # Writes that wait in HDF5's cache would otherwise reach the file while it is read.
            self.array.file.flush()
        if not self.locations:
            return digest(self.label, self.shape, self.dtype, self._hash_values())
        stamps = [(os.path.isfile(path) and StoredFile.at(path)[2:]) for path in self.locations]
        files = [sorted(open_folder(path).scan()) for path in self.locations]
        return digest(self.label, self.part, self.shape, stamps, files)

    def _hash_values(self) -> str:
        """Hash all the values, for an array with no files to show whether it has changed."""
        hashed = hashlib.sha256()
        cell = contiguous_cell(self.shape, 2**16) if self.ranged else self.chunks
        for box in Grid(self.shape, cell).boxes():
            self.read(box, block := np.empty(box.shape, self.dtype))
            hashed.update(as_bytes(block).data)
        return hashed.hexdigest()

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, 1) if self.ranged else super().traffic(box)

    def overhead_bytes(self, box_bytes: int) -> int:
        chunk_bytes = 0 if self.ranged else math.prod(self.chunks) * self.dtype.itemsize
        return 4 * max(box_bytes, chunk_bytes)


class _ZarrPythonSource(ForeignSource):
    def __init__(self, array: Any) -> None:
        from zarr.buffer import default_buffer_prototype

        from draster._formats.zarr.layout import parse_layout
        from draster._formats.zarr.reader import Node, describe

        store = array.store
        label = f"a Zarr array in a {type(store).__name__}"
        files = array.metadata.to_buffer_dict(default_buffer_prototype())
        marker = "zarr.json" if "zarr.json" in files else ".zarray"
        node = Node(marker, json.loads(files[marker].to_bytes()), array.attrs.asdict())
        metadata = describe(parse_layout(node.document, label), node, in_group=bool(array.path))
        dtype = array.dtype
        if metadata.encoding.get("text"):
            boxes = Grid(array.shape, metadata.chunks or ()).boxes()
            strings = (np.asarray(array[box.slices], object).flat for box in boxes)
            dtype = np.dtype(f"<U{max((len(s) or 1 for part in strings for s in part), default=1)}")
        super().__init__(array, label, dtype, metadata)
        place = getattr(store, "root", None) or getattr(store, "path", None)
        if place and os.path.exists(place):
            self.locations, self.part = (local_path(place),), array.path
        self._folder = open_folder(as_location(array))
        self.locations = self.locations or (self._folder.location,)

    def fingerprint(self) -> str:
        if self.part is not None:
            return super().fingerprint()
        versions = sum([int(digest(version), 16) for version in self._folder.versions()])
        return digest(self.label, self.shape, self.dtype, versions)

    def first_fingerprint(self) -> str | None:
        hashed = None if self.part is not None else self._hash_values()
        return hashed and digest(self.label, self.shape, self.dtype, hashed)

    def _values(self, box: Box) -> Any:
        values = self.array[box.slices]
        return np.asarray(values, object) if self.metadata.encoding.get("text") else values


def _wrap_tensorstore(array: Any) -> Source:
    chunks = array.chunk_layout.read_chunk.shape
    fill = array.fill_value
    metadata = Metadata(
        dims=tuple(label or None for label in array.domain.labels),
        chunks=tuple(chunks) if chunks and all(chunks) else None,
        fill_value=fill.reshape(())[()] if fill is not None and fill.size == 1 else None,
    )
    files = array.kvstore
    while files is not None and files.base is not None:
        files = files.base
    local = files is not None and files.spec().to_json()["driver"] == "file"
    label = local_path(files.path) if local else "a TensorStore array"
    origin = array.translate_to[0] if array.rank else array
    source = ForeignSource(origin, label, array.dtype.numpy_dtype, metadata)
    if local:
        source.locations, source.part = (label,), array.spec().to_json()
    return source


def codec_config(codec: Any) -> dict[str, Any]:
    """Spell a codec object of numcodecs or zarr-python, or its JSON, as numcodecs does."""
    from draster._formats.zarr.extensions import named, numcodecs_config

    if hasattr(codec, "codec_id"):
        return dict(codec.get_config())
    document = codec.to_dict() if hasattr(codec, "to_dict") else codec
    if not isinstance(document, Mapping) or not document.keys() & {"id", "name"}:
        raise TypeError(
            f'a compressor must be text such as "zstd:9", or codec objects, not {codec!r:.80}'
        )
    if "id" in document:
        return dict(document)
    config = numcodecs_config(*named(document))
    # zarr-python's Blosc leaves a shuffle that was not given to depend on the dtype.
    if "shuffle" in getattr(codec, "_tunable_attrs", ()):
        config["shuffle"] = -1
    return config

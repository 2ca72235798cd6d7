"""Which format a source is in, by its first bytes, and which a target gets, by its suffix."""

from __future__ import annotations

import importlib
import re
from typing import Any, NamedTuple

from draster._extras import require
from draster._io.folder import Folder, Location, Span, StorageOptions, not_found, public_location
from draster._io.opening import open_parent
from draster._io.publishing import WORK_SUFFIX
from draster._storage.converted import innermost
from draster._storage.sink import Writer
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile

_HEAD_BYTES = 4096 + 8
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Format(NamedTuple):
    """Functions and classes are named as "module:name", and imported on first use."""

    name: str
    magic: bytes | None  # a pattern that the start of a file matches
    reader: str | None  # takes a `StoredFile` and returns its `Contents`
    suffixes: tuple[str, ...] = ()
    writer: str | None = None
    extra: str | None = None  # installs the library it needs


FORMATS = (
    Format("Zarr", None, None, (".zarr",), "zarr.writer:ZarrWriter"),
    Format(".npy", rb"\x93NUMPY", "npy:open_npy", (".npy",), "npy:NpyWriter"),
    Format(
        "HDF5",
        rb"(|.{512}|.{1024}|.{2048}|.{4096})" + _HDF5_SIGNATURE,
        "hdf5.contents:open_hdf5",
        (".h5", ".hdf5"),
        "hdf5.writer:Hdf5Writer",
        "hdf5",
    ),
    Format("NetCDF", None, None, (".nc", ".nc4"), "hdf5.writer:NetcdfWriter", "hdf5"),
    Format("NetCDF", rb"CDF[\x01\x02\x05]", "netcdf3.reader:open_netcdf3"),
    Format(
        "TIFF", rb"II[*+]\0|MM\0[*+]", "tiff.contents:open_tiff", (".tif", ".tiff"), extra="tiff"
    ),
    Format(
        "safetensors",
        rb"(\xef\xbb\xbf)?\s*\{\s*\"(metadata|weight_map)\"",
        "safetensors.contents:open_index",
        (".safetensors.index.json",),
        "safetensors.writer:SafetensorsWriter",
    ),
    Format(
        "safetensors",
        rb".{8}\{\s*[\"}]",
        "safetensors.contents:open_safetensors",
        (".safetensors",),
        "safetensors.writer:SafetensorsWriter",
    ),
)


def _load(row: Format, name: str) -> Any:
    module, _, attribute = name.partition(":")
    module = f"{__package__}.{module}"
    if row.extra is None:
        return getattr(importlib.import_module(module), attribute)
    return getattr(require(module, row.extra, row.name), attribute)


def open_contents(location: Location, *, storage_options: StorageOptions = None) -> Contents:
    parent, name = open_parent(location, storage_options=storage_options)
    # Some web servers answer for a folder as if it were a file.
    contents = _open_zarr(parent, name) if parent.remote and _is_named_zarr(name) else None
    if contents is None and name and (stat := parent.stat(name)):
        contents = open_file(StoredFile(parent, name, *stat))
    contents = contents or _open_zarr(parent, name)
    if contents is None:
        raise _unreadable(parent, name)
    return contents


def _is_named_zarr(name: str) -> bool:
    return name.lower().endswith(".zarr")


def _open_zarr(parent: Folder, name: str) -> Contents | None:
    from draster._formats.zarr.reader import open_zarr

    return open_zarr(parent.child(name))


def open_file(file: StoredFile) -> Contents | None:
    if not file.size_bytes:
        return None
    row = _sniff(file.folder, file.key)
    if not (row and row.reader):
        return None
    contents = _load(row, row.reader)(file)
    for name, source in contents.arrays.items():
        innermost(source).opened_as = name
    return contents


def _sniff(folder: Folder, key: str) -> Format | None:
    head = folder.read(key, 0, _HEAD_BYTES) or b""
    for row in FORMATS:
        if row.magic and re.match(row.magic, head, re.DOTALL):
            return row
    # HDF5 may follow a user block whose size is any power of two.
    size_bytes = folder.require(key).size_bytes if len(head) == _HEAD_BYTES else 0
    offsets = (2**power for power in range(13, (size_bytes - 1).bit_length()))
    spans = (Span(key, offset, offset + len(_HDF5_SIGNATURE)) for offset in offsets)
    if _HDF5_SIGNATURE in folder.read_many(spans):
        return next(row for row in FORMATS if row.name == "HDF5")
    return None


def format_of(folder: Folder, name: str) -> str | None:
    """For a file in a folder of arrays. One with a known suffix counts even if it is corrupt."""
    for row in FORMATS:
        if name.lower().endswith(row.suffixes):
            return row.name
    found = None if name.endswith(".json") else _sniff(folder, name)
    return found.name if found else None


def _unreadable(parent: Folder, name: str) -> Exception:
    location = parent.locate(name)
    if name and (stat := parent.stat(name)):
        if not stat.size_bytes:
            return ValueError(f"{location} is empty")
        known = ", ".join(dict.fromkeys(row.name for row in FORMATS))
        return ValueError(
            f"{location} is truncated, corrupt or in none of the formats {known}; "
            "for a raw binary file, give its dtype and shape"
        )
    if parent.child(name + WORK_SUFFIX).exists():
        return FileNotFoundError(f"{location} is unfinished: run its job again to finish it")
    if parent.child(name).exists():
        return ValueError(f"{location} is a folder with no Zarr array or group in it")
    return not_found(location)


def writer_for(location: Location) -> type[Writer]:
    path = public_location(location)
    for row in FORMATS:
        if row.writer and path.lower().endswith(row.suffixes):
            return _load(row, row.writer)
    suffixes = ", ".join(row.suffixes[0] for row in FORMATS if row.writer)
    raise ValueError(f"cannot tell which format to write {path} in: end its name in {suffixes}")

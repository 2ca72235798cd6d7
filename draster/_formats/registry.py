"""Find a source's format by its first bytes, and a target's by its suffix."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator

from draster._formats import (
    binary,
    grib,
    hdf5,
    mrc,
    n5,
    netcdf3,
    npy,
    npz,
    ome,
    safetensors,
    tiff,
    torch,
    unsupported,
    zarr,
    zips,
)
from draster._formats.protocol import Format
from draster._io.folder import (
    Folder,
    Location,
    StorageOptions,
    is_url,
    local_path,
    not_found,
    public_location,
)
from draster._io.object_folder import ObjectFolder
from draster._io.opening import open_folder, open_parent
from draster._io.publishing.staging import WORK_SUFFIX, Staging
from draster._io.stores import StoreLocation
from draster._storage.converted import innermost
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile

_HEAD_BYTES = 4096 + 8
# The first that fits is taken.
BUILT_IN = (
    ome.FORMAT,
    zarr.FORMAT,
    npy.FORMAT,
    hdf5.FORMAT,
    hdf5.NETCDF4,
    netcdf3.FORMAT,
    tiff.OME,
    tiff.FORMAT,
    mrc.FORMAT,
    n5.FORMAT,
    npz.FORMAT,
    torch.WEIGHTS,
    torch.FORMAT,
    torch.INDEX,
    torch.DISTRIBUTED,
    safetensors.INDEX,
    safetensors.FORMAT,
    zarr.ZIPPED,
    grib.FORMAT,
    hdf5.AFTER_LONG_USER_BLOCK,
    binary.FORMAT,
)


def formats() -> Iterator[Format]:
    """Yield every format. Other packages' come last, and are loaded only if they are reached."""
    yield from BUILT_IN
    yield from _plug_ins()


@functools.cache
def _plug_ins() -> list[Format]:
    from importlib.metadata import entry_points

    found = []
    for entry in sorted(entry_points(group="draster.formats"), key=lambda entry: entry.name):
        try:
            if not isinstance(loaded := entry.load(), Format):
                raise TypeError(f"{entry.value} was not made by draster.formats.file_format")
            found.append(loaded)
        except Exception as error:
            warnings.warn(f"cannot load the format plug-in {entry.name!r}: {error!r}", stacklevel=2)
    return found


def by_suffix(name: str) -> Format | None:
    return next((one for one in formats() if name.lower().endswith(one.suffixes)), None)


def by_content(folder: Folder, name: str) -> Format | None:
    """Return the format that recognises a file's first bytes."""
    head = folder.read(name, 0, _HEAD_BYTES) or b""
    of_files = (one for one in formats() if not one.folder_rules)
    return next((one for one in of_files if one.recognises(folder, name, head)), None)


def names_store(name: str) -> bool:
    """Return whether `name` has the suffix of a format that is a folder."""
    return bool((found := by_suffix(name)) and found.folder_rules)


def is_store(folder: Folder) -> bool:
    """Return whether a folder is one store, by its name or its files, and no folder of sources."""
    found = (one.recognises(folder, "", b"") for one in formats() if one.folder_rules)
    return names_store(folder.location) or any(found)


def store_format(name: str) -> Format:
    """Return the format that a folder of this name is taken to be in."""
    return found if (found := by_suffix(name)) and found.folder_rules else zarr.FORMAT


def target_format(location: Location) -> Format:
    """Return the format that a target's suffix names. Raise `ValueError` if none can write it."""
    path = public_location(location)
    for one in formats():
        if one.create and path.lower().endswith(one.suffixes):
            return one
    if isinstance(location, StoreLocation):
        return zarr.FORMAT
    suffixes = ", ".join(one.suffixes[0] for one in formats() if one.create)
    raise ValueError(f"cannot tell which format to write {path} in: end its name in {suffixes}")


def open_contents(location: Location, *, storage_options: StorageOptions = None) -> Contents:
    """Open a file or a store. Raise `FileNotFoundError` or `ValueError` if no format can."""
    parent, name = open_parent(location, storage_options)
    # Some web servers answer for a folder as if it were a file.
    contents = _open_store(parent.child(name)) if parent.remote and names_store(name) else None
    stat = parent.stat(name) if name and not contents else None
    contents = open_file(StoredFile(parent, name, *stat)) if stat else contents
    if contents := contents or _open_store(parent.child(name)):
        return contents

    location = parent.locate(name)
    if stat and not stat.size_bytes:
        raise ValueError(f"{location} is empty")
    if stat and (archive := zips.why_unknown(StoredFile(parent, name, *stat))):
        raise ValueError(f"{location} is {archive}")
    if stat and (other := unsupported.describe_file(parent.read(name, 0, _HEAD_BYTES) or b"")):
        raise ValueError(f"{location} is {other}")
    if stat:
        known = ", ".join(dict.fromkeys(one.name for one in formats() if one is not binary.FORMAT))
        raise ValueError(
            f"{location} is truncated, corrupt or in none of the formats {known}; "
            "for a raw binary file, give its dtype and shape"
        )
    if parent.child(name + WORK_SUFFIX).exists():
        raise FileNotFoundError(f"{location} is unfinished: run its job again to finish it")
    if parent.child(name).exists():
        kind = store_format(name).name
        raise ValueError(f"{location} is a folder with no {kind} array or group in it")
    raise not_found(location)


def _open_store(folder: Folder) -> Contents | None:
    return next(filter(None, (one.open(folder) for one in formats() if one.folder_rules)), None)


def open_file(file: StoredFile) -> Contents | None:
    """Open a file in the format that recognises it, or return None if there is none."""
    found = by_content(file.folder, file.key) if file.size_bytes else None
    contents = found.open(file) if found else None
    for name, source in contents.arrays.items() if contents else ():
        innermost(source).opened_as = name
    return contents


def open_staging(
    target: Location,
    *,
    overwrite: bool = False,
    sync: bool = True,
    storage_options: StorageOptions = None,
) -> Staging:
    """Return the staging that suits a path or URL, with its format's rules for publishing."""
    # Through any link, so that two names for one target share a lock and a file system.
    path = public_location(target) if is_url(target) else os.path.realpath(local_path(target))
    rules, named = store_format(path).folder_rules, by_suffix(path)
    assert rules
    if isinstance(folder := open_folder(target, storage_options=storage_options), ObjectFolder):
        from draster._io.publishing.remote import RemoteStaging

        return RemoteStaging(folder, overwrite, rules)
    from draster._io.publishing.local import LocalStaging

    return LocalStaging(path, overwrite, sync, rules, named.find_shards if named else None)

"""Take the stores that callers make with zarr-python, Icechunk or obstore as locations."""

from __future__ import annotations

import os
from typing import Any

from draster._extras import is_instance
from draster._io.folder import Folder


class StoreLocation(str):
    """Stands for a store where a path or URL is expected."""

    folder: Folder | None = None  # None for a local path

    @classmethod
    def of(cls, folder: Folder) -> StoreLocation:
        location = cls(folder.location)
        location.folder = folder
        return location


def as_location(given: Any) -> Any:
    """Return the `StoreLocation` of a store, or of an array or group in one.

    Anything else is returned as it is.
    """
    store, path = given, ""
    if is_instance(node := getattr(given, "store_path", given), "zarr.storage", "StorePath"):
        store, path = node.store, node.path
    if is_instance(store, "zarr.storage", "LocalStore"):
        return StoreLocation(os.path.join(store.root, path))
    if is_instance(store, "zarr.storage", "FsspecStore"):
        files = getattr(store.fs, "sync_fs", store.fs)
        if is_instance(files, "fsspec.implementations.local", "LocalFileSystem"):
            return StoreLocation(os.path.join(store.path, path))
    inner = store.store if is_instance(store, "zarr.storage", "ObjectStore") else store
    if is_instance(inner, "obstore.store", "LocalStore"):
        return StoreLocation(os.path.join(inner.prefix or "/", path))
    if type(inner).__module__.startswith("obstore"):
        from zarr.storage import ObjectStore

        from draster._io.connection import connection_of
        from draster._io.remote import RemoteFolder

        if found := connection_of(inner):
            return StoreLocation.of(RemoteFolder(*found).child(path))
        store = store if inner is not store else ObjectStore(inner)
    if is_instance(store, "zarr.abc.store", "Store"):
        from draster._io.icechunk_folder import IcechunkFolder
        from draster._io.store_folder import StoreFolder

        kind = IcechunkFolder if is_instance(store, "icechunk", "IcechunkStore") else StoreFolder
        return StoreLocation.of(kind(store).child(path))
    return given

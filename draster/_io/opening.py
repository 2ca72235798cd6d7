"""Choose the kind of folder that suits a path or URL."""

from __future__ import annotations

import os

from draster._io.folder import Folder, Location, StorageOptions, is_url, local_path
from draster._io.local import LocalFolder
from draster._io.stores import StoreLocation


def open_folder(
    location: Location, *, sync: bool = True, storage_options: StorageOptions = None
) -> Folder:
    """Return the folder at a path or URL. `storage_options` apply to URLs only."""
    if isinstance(location, StoreLocation) and location.folder:
        return location.folder
    if is_url(location):
        from draster._io.remote import RemoteFolder  # obstore is slow to import

        return RemoteFolder.at(os.fsdecode(location), storage_options)
    return LocalFolder(local_path(location), sync)


def open_parent(location: Location, storage_options: StorageOptions = None) -> tuple[Folder, str]:
    """Return the folder that holds a path or URL, and its name there."""
    return open_folder(location, storage_options=storage_options).split()

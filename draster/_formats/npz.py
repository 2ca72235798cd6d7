"""NumPy's `.npz` files: a zip archive of `.npy` files, stored or deflated."""

from __future__ import annotations

import functools

from draster._formats import npy, zips
from draster._formats.protocol import Format
from draster._io.folder import Folder
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile

_EMPTY_ARCHIVE = b"PK\x05\x06"


def _recognises(folder: Folder, name: str, head: bytes) -> bool:
    empty = head.startswith(_EMPTY_ARCHIVE) and name.lower().endswith(".npz")
    return empty or zips.first_name(head).endswith(b".npy")


def open_npz(file: StoredFile) -> Contents:
    archive = zips.Archive(file)
    archive.locate(list(archive.members))
    arrays: dict[str, Source] = {}
    unreadable = {}
    for member, info in archive.members.items():
        name = member.removesuffix(".npy")
        if why := "it is no .npy file" if name == member else archive.why_unreadable(member):
            unreadable[name] = why
            continue
        label, read = f"{member} in {file.location}", functools.partial(archive.read, member)
        try:
            offset, shape, dtype, axes = npy.read_layout(label, read, info.file_size)
        except TypeError as error:  # pickled objects
            unreadable[name] = str(error)
            continue
        arrays[name] = archive.array(member, offset, shape, dtype, Metadata(), checked=True)
        arrays[name].axes = axes
    return Contents("npz", arrays, {"": {}}, unreadable)


FORMAT = Format(".npz", (".npz",), _recognises, open_npz, precedence=2)

"""N5, read through TensorStore."""

import re

from draster._formats.protocol import Format, lazy
from draster._io.folder import Folder
from draster._io.publishing.staging import FolderRules

MARKER = "attributes.json"


def is_n5(folder: Folder, name: str = "", head: bytes = b"") -> bool:
    """Tell whether a folder is a container, a dataset, or a group inside a container."""
    folder = folder.child(name)
    if re.search(r"\.n5(/|$)", folder.location, re.IGNORECASE) and not folder.remote:
        return bool(folder.stat(MARKER) or (folder.exists() and folder.subfolders()))
    return re.search(rb'"(n5|blockSize)"\s*:', folder.read(MARKER, 0, 2**20) or b"") is not None


_open = lazy("n5.reader:open_n5")
FORMAT = Format(
    "N5",
    (".n5",),
    is_n5,
    lambda folder: _open(folder) if is_n5(folder) else None,
    folder_rules=FolderRules((MARKER,), (MARKER,), len, lambda *_: "is an N5 container"),
)

"""PyTorch's checkpoints, read by byte range without PyTorch. Nothing in them is ever run."""

from __future__ import annotations

import re
from dataclasses import replace

from draster._formats import zips
from draster._formats.protocol import Format, lazy
from draster._io.folder import Folder
from draster._io.publishing.staging import FolderRules
from draster._storage.stored_file import StoredFile

PICKLE = re.compile(r"[^/]+/data\.pkl")
METADATA = ".metadata"
FIRST_PART = "__0_0.distcp"
# Before the zip layout, a file began with this number, pickled.
_OLD_MAGIC = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", re.DOTALL
)
_INDEX = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{.*"weight_map"\s*:\s*\{\s*"[^"]*"\s*:\s*"[^"]*\.(bin|pth?)"', re.DOTALL
)


def is_old_layout(head: bytes) -> bool:
    return _OLD_MAGIC.match(head) is not None


def _is_file(folder: Folder, name: str, head: bytes) -> bool:
    if not (first := zips.first_name(head).decode(errors="replace")):
        return is_old_layout(head)
    if PICKLE.fullmatch(first):
        return True
    # PyTorch can put its other records first, and so can a tool that packs them again.
    return any(map(PICKLE.fullmatch, zips.names_in(StoredFile.of(folder, name)) or ()))


def is_distributed(folder: Folder, name: str, head: bytes) -> bool:
    folder = folder.child(name)
    if folder.stat(METADATA):
        return b"torch.distributed" in (folder.read(METADATA, 0, 128) or b"")
    return folder.stat(FIRST_PART) is not None


FORMAT = Format("PyTorch", (".pt", ".pth"), _is_file, lazy("torch.files:open_torch"), precedence=2)
# Beside a model's weights lie its optimizer and its settings, in the same format.
WEIGHTS = replace(
    FORMAT,
    suffixes=("pytorch_model.bin",),
    recognises=lambda folder, name, head: (
        name == "pytorch_model.bin" and _is_file(folder, name, head)
    ),
    precedence=1,
)
INDEX = replace(
    FORMAT,
    suffixes=(".bin.index.json",),
    recognises=lambda folder, name, head: _INDEX.match(head) is not None,
    open=lazy("torch.files:open_index"),
    precedence=1,
)
DISTRIBUTED = Format(
    "torch.distributed.checkpoint",
    (".dcp",),
    is_distributed,
    lazy("torch.distributed:open_distributed"),
    folder_rules=FolderRules((METADATA,), (METADATA,), len, lambda *_: "is a checkpoint"),
)

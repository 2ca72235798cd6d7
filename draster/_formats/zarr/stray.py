"""Find files in a Zarr store that are no part of it, which `overwrite` must not delete."""

from __future__ import annotations

import functools
import json
import posixpath
import re

from draster._formats.ome.versions import XML, XML_GROUP
from draster._formats.zarr import MARKERS, METADATA_NAMES
from draster._io.folder import Folder
from draster._io.publishing.ownership import LITTER

_METADATA = (*METADATA_NAMES, ".nczarr", ".nczgroup", ".nczarray", ".nczattr")
_CHUNK = re.compile(r"c([./]\d+)*|\d+([./]\d+)*")
_UNFINISHED = re.compile(rf"(.*/)?({_CHUNK.pattern})", re.DOTALL)
_LITTER = re.compile(LITTER, re.DOTALL)


def why_not_replaceable(store: Folder, unfinished: bool) -> str | None:
    """Return why `overwrite` may not delete a folder, or None if it holds only a Zarr store."""
    if not unfinished and not any(map(store.stat, MARKERS)):
        return "is a folder that holds no Zarr array or group" if any(store.scan()) else None
    found = _foreign_file(store, unfinished)
    return found and f"holds {found!r}, which is no part of a Zarr store"


def _foreign_file(store: Folder, unfinished: bool) -> str | None:
    """Return the key of a file that is neither metadata nor a chunk, or None if there is none.

    An `unfinished` store may lack its metadata, so there a chunk is known by its name alone.
    """

    @functools.lru_cache(maxsize=1024)
    def array_above(path: str) -> tuple[str, int | None] | None:
        """Return the outermost array at or above a folder, and its rank if that is legible."""
        if path and (outer := array_above(posixpath.dirname(path))):
            return outer
        text = store.read(posixpath.join(path, ".zarray"))
        text = text or store.read(posixpath.join(path, "zarr.json"))
        try:
            return None if text is None else (path, len(json.loads(text)["shape"]))
        except KeyError:
            return None
        except (ValueError, TypeError):
            return path, None

    for key, _ in store.scan():
        folder, name = posixpath.split(key)
        if _LITTER.fullmatch(key) or (unfinished and _UNFINISHED.fullmatch(key)):
            continue
        path, rank = array_above(folder) or (None, None)
        if path is None and (posixpath.basename(folder), name) == (XML_GROUP, XML):
            continue
        if name in _METADATA and (rank is None or path == folder):
            continue
        chunk = "" if path is None else key[len(path) :].lstrip("/")
        numbers = len(re.findall(r"\d+", chunk)) or 1  # an append makes a scalar, "c", a line
        if not _CHUNK.fullmatch(chunk) or (rank and numbers != rank):
            return key
    return None

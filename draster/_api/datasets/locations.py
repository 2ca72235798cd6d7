"""Expand a glob or a folder into the files that it stands for, in natural order."""

from __future__ import annotations

import collections
import errno
import fnmatch
import glob
import os
import posixpath
import re
import warnings
from collections.abc import Iterable

from draster._api.datasets.fields import FIELD, Fields, as_glob, read_fields
from draster._api.datasets.order import natural_order
from draster._formats import registry, unsupported
from draster._formats.protocol import Format
from draster._io.folder import Folder, Location, StorageOptions, is_url, local_path, public_location
from draster._io.opening import open_folder, open_parent
from draster._io.stores import StoreLocation

_WILDCARD = re.compile(r"[*?[]")
_SHARD = re.compile(r"-\d+(-of-(\d+)\.\w+)$")


def expand(location: Location, storage_options: StorageOptions, *, raw: bool) -> list[str]:
    """List the sources at a location. An existing name is never taken for a glob."""
    if not isinstance(location, str | bytes | os.PathLike):
        raise TypeError(
            f"cannot open this {type(location).__name__}: give a path, a URL, a store or a list of "
            "them, or wrap an array with draster.asarray"
        )
    if isinstance(location, StoreLocation):
        return [location]
    text = os.fsdecode(location)
    if is_url(text):
        if text.lower().startswith("http"):  # nothing lists these, and "?" starts a query
            return [text]
        if not _WILDCARD.search(text):
            parent, key = open_parent(text, storage_options=storage_options)
            is_file = registry.names_store(key) or (key and parent.stat(key))
            return [text] if is_file else _in_folder(text, storage_options, raw)
        found = _remote_glob(text.rstrip("/"), storage_options)
    else:
        path = local_path(text)
        if os.path.isdir(path):
            return _in_folder(text, None, raw)
        if os.path.lexists(path) or not (_WILDCARD.search(text) or FIELD.search(text)):
            return [text]
        found = _local_glob(path)
    if not found:
        raise FileNotFoundError(errno.ENOENT, "No file matches", public_location(text))
    return _in_order(found)


def find_fields(location: Location, storage_options: StorageOptions) -> Fields | None:
    """Find the files of a name with fields. Return None if its braces, if any, are real."""
    text = os.fsdecode(location) if isinstance(location, str | bytes | os.PathLike) else ""
    if not FIELD.search(text) or (is_url(text) and text.lower().startswith("http")):
        return None
    if is_url(text):
        text = text.rstrip("/")
        if not _WILDCARD.search(text):
            parent, key = open_parent(text, storage_options=storage_options)
            if parent.stat(key) or (
                registry.names_store(key) and registry.is_store(parent.child(key))
            ):
                return None
        root, pattern = "", text
        found = _remote_glob(as_glob(text), storage_options)
        if any(fnmatch.fnmatchcase(path, text) for path in found):
            return None
    else:
        path = local_path(text)
        root = os.path.join(_existing_folder(path), "")
        pattern = path[len(root) :]
        if os.path.lexists(path) or not FIELD.search(pattern) or _local_glob(path):
            return None
        found = _local_glob(root + as_glob(pattern))
    return read_fields(root, pattern, found)


def warn_of_missing_shards(paths: Iterable[str]) -> None:
    """Warn if names such as "model-00001-of-00005.safetensors" say that there are more."""
    matches = filter(None, map(_SHARD.search, paths))
    sets = collections.Counter((f"{m.string[: m.start()]}-*{m[1]}", int(m[2])) for m in matches)
    for (pattern, total), count in sets.items():
        if count < total:
            warnings.warn(
                f"the sources have only {count:,} of the {total:,} files {pattern}", stacklevel=2
            )


def _in_order(paths: Iterable[str]) -> list[str]:
    ordered, note = natural_order(paths)
    if note:
        warnings.warn(note, stacklevel=2)
    return ordered


def _any_case_suffix(pattern: str) -> str:
    """Make a suffix match in either case, so that "*.tif" does not miss "2.TIF"."""
    stem, dot, suffix = pattern.rpartition(".")
    if not (dot and suffix.isalnum()):
        return pattern
    return stem + dot + "".join(f"[{c.lower()}{c.upper()}]" for c in suffix)


def _existing_folder(pattern: str) -> str:
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):  # a folder that exists is meant as it is, brackets and all
        root = os.path.dirname(root)
    return root


def _local_glob(pattern: str) -> list[str]:
    root = _existing_folder(pattern)
    rest = _any_case_suffix(os.path.relpath(pattern, root))
    return [os.path.join(root, name) for name in glob.glob(rest, root_dir=root, recursive=True)]


def _remote_glob(pattern: str, storage_options: StorageOptions) -> list[str]:
    root = posixpath.dirname(_WILDCARD.split(pattern)[0])
    *parents, last = pattern[len(root) + 1 :].split("/")
    top = open_folder(root, storage_options=storage_options)
    prefixes = [""]
    for part in parents:
        prefixes = [
            posixpath.join(prefix, name)
            for prefix in prefixes
            for name in fnmatch.filter(top.child(prefix).subfolders(), part)
        ]
    stores = registry.names_store(last)
    return [
        posixpath.join(root, prefix, name)
        for prefix in prefixes
        for name in (top.child(prefix).subfolders() if stores else _files(top.child(prefix)))
        if fnmatch.fnmatchcase(name, _any_case_suffix(last))
    ]


def _files(folder: Folder) -> list[str]:
    """Return the files directly in `folder`, but for hidden ones such as macOS's "._1.tif"."""
    if folder.remote:
        names = [key for key, _ in folder.scan() if "/" not in key]
    else:
        with os.scandir(folder.location) as entries:
            names = [entry.name for entry in entries if not entry.is_dir()]
    return [name for name in names if not name.startswith(".")]


def _format_of(folder: Folder, name: str) -> Format | None:
    """Return a file's format. A known suffix counts even if the file is corrupt."""
    found = registry.by_suffix(name)
    if (found and not found.precedence) or name.endswith(".json"):  # it can start like a header
        return found
    return registry.by_content(folder, name) or found


def _in_folder(location: str, storage_options: StorageOptions, raw: bool) -> list[str]:
    folder = open_folder(location, storage_options=storage_options)
    if registry.is_store(folder):
        return [location]
    if other := unsupported.describe_folder(folder):
        raise ValueError(f"{folder.location} is {other}")
    names = _files(folder)
    if not raw:
        indexes = [name for name in names if (f := registry.by_suffix(name)) and f.find_shards]
        found = {name: one for name in indexes or names if (one := _format_of(folder, name))}
        first = min([one.precedence for one in found.values()], default=0)
        if first and any(map(registry.names_store, folder.subfolders())):
            first = 0
        kinds = {name: f.family or f.name for name, f in found.items() if f.precedence == first}
        names, examples = list(kinds), {kind: name for name, kind in kinds.items()}
        if len(examples) > 1:
            a, b, *_ = examples.values()
            raise ValueError(
                f"{folder.location} holds files of several formats, such as {a} and {b}; "
                f"pick some with a glob, such as '*{posixpath.splitext(a)[1]}'"
            )
        names = names or list(filter(registry.names_store, folder.subfolders()))
    elif len(suffixes := {posixpath.splitext(n)[1].rstrip("0123456789") for n in names}) > 1:
        warnings.warn(
            f"every file in {folder.location} is read as raw data, though they end in "
            f"{', '.join(map(repr, sorted(suffixes)))}; pick some with a glob",
            stacklevel=2,
        )
    if not names:
        raise ValueError(f"{folder.location} is no Zarr store, and holds no file of arrays")
    return _in_order(posixpath.join(location, name) for name in names)

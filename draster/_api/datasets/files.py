"""Reading the headers of the files that a user names."""

from __future__ import annotations

import copy
import fnmatch
import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from draster._api.datasets import conventions
from draster._api.datasets.fields import Fields
from draster._api.datasets.joining import File, listed
from draster._api.datasets.locations import expand, find_fields, warn_of_missing_shards
from draster._api.lazy.array import Array
from draster._collector import collector_paused
from draster._expr.nodes import Expr
from draster._expr.ops import as_shape
from draster._formats import binary
from draster._formats.registry import by_content, by_suffix, open_contents
from draster._io.folder import Location, StorageOptions, is_url, public_location
from draster._io.opening import open_parent
from draster._io.stores import as_location
from draster._storage.metadata import Metadata
from draster._storage.parallel_checks import overlapped
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile


class Opened(NamedTuple):
    files: list[File]
    stacked: bool  # a list, glob or folder has an axis of files, however few it holds
    locations: frozenset[str] = frozenset()  # every file that was named, or that one refers to
    fields: Fields | None = None  # what the files' names say
    as_given: bool = False  # the caller listed the files, and gets no coordinates to tell them by

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for file in self.files for name in file.names))

    def protect(self, expr: Expr) -> Array:
        """Return `expr` as an array that keeps every job away from these files, read or not."""
        return self.protect_all({"": expr})[""]

    @collector_paused()
    def protect_all(self, exprs: Mapping[str, Expr]) -> dict[str, Array]:
        """Do as `protect` for each. Arrays that share their metadata go on sharing it."""
        distinct = {id(expr.metadata): expr.metadata for expr in exprs.values()}
        new = {key: replace(old, opened_files=self.locations) for key, old in distinct.items()}
        return {name: Array(x.with_metadata(new[id(x.metadata)])) for name, x in exprs.items()}

    def without(self, patterns: Sequence[str]) -> Opened:
        """Return the same files without the arrays that these names or globs match."""
        if not patterns:
            return self
        dropped = set(matching(self.names, patterns, self.files[0].label))
        if dropped.issuperset(self.names):
            raise ValueError(f"drop (--drop) leaves no array of {self.files[0].label}")
        gone = dict.fromkeys(dropped)
        files = [_without(file, gone, patterns) for file in self.files]
        # A file whose data is all left out must not stop the others from being joined.
        data = [
            {*conventions.data_variables(f.variables), *f.contents.unreadable} for f in self.files
        ]
        useful = [f for f, names in zip(files, data, strict=True) if not names or names - dropped]
        return self._replace(files=useful or files)


def _without(file: File, gone: Mapping[str, None], patterns: Sequence[str]) -> File:
    """Leave out these arrays, the groups that `patterns` name, and references to them."""
    contents, arrays = file.contents, {}
    bounds = conventions.bounded_by(file.variables)
    for name in contents.arrays:
        if name not in gone:
            arrays[name] = source = contents.arrays[name]
            metadata = conventions.with_references(source.metadata, name, contents.arrays, gone)
            if bounds.get(name) in gone:  # they had their coordinate's units
                parent = contents.arrays[bounds[name]].metadata.attrs
                units = {key: parent[key] for key in ("units", "calendar") if key in parent}
                metadata = replace(metadata, attrs={**units, **metadata.attrs})
            if metadata is not source.metadata:
                arrays[name] = copy.copy(source)
                arrays[name].metadata = metadata
    unreadable = {name: why for name, why in contents.unreadable.items() if name not in gone}
    folders = tuple(f"{pattern.strip('/')}/" for pattern in patterns if pattern.strip("/"))
    groups = {
        path: conventions.with_references(
            Metadata(attrs=attrs), f"{path}/_", file.names, gone
        ).attrs
        for path, attrs in contents.group_attrs.items()
        if not f"{path}/".startswith(folders)
    }
    return File(
        file.label, replace(contents, arrays=arrays, unreadable=unreadable, group_attrs=groups)
    )


def read_files(
    source: Location | Iterable[Location],
    storage_options: StorageOptions = None,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int = 0,
) -> Opened:
    raw = dtype is not None or shape is not None or offset != 0
    if raw and (dtype is None or shape is None):
        raise ValueError(
            "a raw binary file needs both a dtype and a shape; no other file takes them "
            "(to cast, use --astype)"
        )
    source = as_location(source)
    single = isinstance(source, str | bytes | os.PathLike)
    listed = not single and isinstance(source, Iterable) and not hasattr(source, "shape")
    typed: list[Any] = list(map(as_location, source)) if listed else [source]  # type: ignore[arg-type]
    if not typed:
        raise ValueError("there are no files to open: the list is empty")
    fields, *more = (find_fields(one, storage_options) for one in typed)
    if more and (fields or any(more)):
        raise ValueError(
            "a name with fields must be the only source; make what differs a field too"
        )
    locations = (
        fields.paths
        if fields
        else [found for one in typed for found in expand(one, storage_options, raw=raw)]
    )

    def read(location: Location) -> Contents:
        if not raw:
            return open_contents(location, storage_options=storage_options)
        file = StoredFile.of(*open_parent(location, storage_options=storage_options))
        contents = binary.open_binary(file, dtype, as_shape(shape), operator.index(offset))
        named = None if offset else by_suffix(file.key)
        if named and named is not binary.FORMAT and by_content(file.folder, file.key):
            warnings.warn(
                f"{file.location} is in the {named.name} format, so with a dtype and a shape its "
                "header is read as data; leave them out",
                stacklevel=2,
            )
        return contents

    files: list[File] = []
    covered: set[str] = set()
    ahead: dict[int, Contents] = {}
    for number, location in enumerate(locations):
        label = public_location(location)
        if label in covered:  # part of a set, such as an OME-TIFF's, that an earlier file opened
            continue
        if number == 1 and not covered:  # each file of a set would open all the others
            urls = {n: one for n, one in enumerate(locations) if n and is_url(one)}
            ahead = dict(zip(urls, overlapped(read, list(urls.values()), remote=True), strict=True))
        contents = ahead.pop(number, None) or read(location)
        files.append(File(label, contents))
        if contents.spans_files:
            held = {place for array in contents.arrays.values() for place in array.locations}
            covered |= held - {label}
    one_set = len(files) == 1 and (covered or (single and locations == [os.fsdecode(typed[0])]))
    named = set(map(public_location, locations))
    for _, contents in files:
        named.update(contents.linked)
        if not contents.lazy:
            named.update(place for a in contents.arrays.values() for place in a.locations)
    if fields and covered and not one_set:
        raise ValueError(
            f"{files[0].label} is part of a set of files that has axes of its own; write * in "
            "place of the fields"
        )
    if not one_set and (single or len(files) > 1):
        warn_of_missing_shards([file.label for file in files])
    return Opened(files, not one_set, frozenset(named), None if one_set else fields)


def matching(available: Sequence[str], patterns: Sequence[str], label: str) -> list[str]:
    """The names that each pattern is, or matches with wildcards, is the group of, or lists."""
    found = set()
    for pattern in patterns:
        path = pattern if pattern in available else pattern.strip("/")
        matches = [name for name in available if name == path or name.startswith(f"{path}/")]
        matches = matches or [name for name in available if fnmatch.fnmatchcase(name, path)]
        if not matches and "," in pattern:
            matches = matching(available, [word.strip() for word in pattern.split(",")], label)
        if not matches:
            raise ValueError(f"{label} has no array {pattern!r}; it has {listed(available)}")
        found.update(matches)
    return [name for name in available if name in found]

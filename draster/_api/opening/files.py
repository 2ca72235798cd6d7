"""Reading the headers of the files that a user names."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from draster._api.opening.joining import File
from draster._api.opening.locations import expand
from draster._expr.ops import as_shape
from draster._storage.folder import Location, StorageOptions, open_parent, public_location
from draster._storage.formats import open_contents


class Opened(NamedTuple):
    files: list[File]
    stacked: bool  # a list, glob or folder has an axis of files, however few it holds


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
            "a raw binary file needs both a dtype and a shape; no other file takes them"
        )
    single = isinstance(source, str | bytes | os.PathLike)
    listed = not single and isinstance(source, Iterable) and not hasattr(source, "shape")
    typed: list[Any] = list(source) if listed else [source]  # type: ignore[arg-type]
    if not typed:
        raise ValueError("there are no files to open: the list is empty")
    locations = [found for one in typed for found in expand(one, storage_options, raw=raw)]

    files: list[File] = []
    covered: set[str] = set()
    for location in locations:
        label = public_location(location)
        if label in covered:  # part of a set, such as an OME-TIFF's, that an earlier file opened
            continue
        if raw:
            from draster._storage.binary import open_binary
            from draster._storage.stored_file import StoredFile

            file = StoredFile.of(*open_parent(location, storage_options=storage_options))
            contents = open_binary(file, dtype, as_shape(shape), operator.index(offset))
        else:
            contents = open_contents(location, storage_options=storage_options)
        files.append(File(label, contents))
        if contents.format.endswith("TIFF"):
            held = {place for array in contents.arrays.values() for place in array.locations}
            covered |= held - {label}
    one_set = len(files) == 1 and (covered or (single and locations == [os.fsdecode(typed[0])]))
    return Opened(files, not one_set)

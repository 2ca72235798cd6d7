"""Opening files: one, or many as one. The work is imported on first use."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from draster._api.datasets.group import Group
from draster._api.lazy.array import Array
from draster._io.folder import Location, StorageOptions

Sources = Location | Iterable[Location]
# An axis or dimension, several of them, or an axis for the arrays that each glob matches.
Concat = int | str | Sequence[int | str] | Mapping[str, int | str] | None


def open(
    source: Sources,
    name: str | None = None,
    *,
    concat: Concat = None,
    storage_options: StorageOptions = None,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int = 0,
) -> Array:
    """Open a path, URL, glob, folder of files or list of these as a lazy array.

    Several files are stacked on a new first axis, or joined along `concat`, an axis's number or
    a dimension's name. Globs and folders sort naturally: 2 comes before 10. `name` picks one array
    of a file that holds several. With `dtype` and `shape`, each file is read as bare row-major
    items that start at byte `offset`; one extent may be -1.
    """
    from draster._api.datasets.files import read_files
    from draster._api.datasets.picking import one_array

    if not isinstance(name, str | None):
        raise TypeError(f"name must be the name of one array, not {name!r}; see open_group")
    opened = read_files(source, storage_options, dtype, shape, offset)
    opened = opened._replace(as_given=not isinstance(source, str | bytes | os.PathLike))
    return opened.protect(one_array(opened, name, _checked_concat(concat)))


def open_group(
    source: Sources,
    *,
    concat: Concat = None,
    storage_options: StorageOptions = None,
    drop: str | Sequence[str] = (),
) -> Group:
    """Open every array of a file, or of several, as a mapping of names to lazy arrays.

    Arrays that lie along the dimension `concat` are joined along it, in order of its
    coordinate. Any other is kept once, and must be the same in each file that has it. `drop`
    leaves arrays out, by name or glob. A `concat` such as `{"*o_proj*": 1}` gives the axis by name.
    """
    from draster._api.datasets.files import read_files
    from draster._api.datasets.picking import whole_group

    opened = read_files(source, storage_options).without([drop] if isinstance(drop, str) else drop)
    for file in opened.files:
        if "" in file.contents.arrays:
            raise ValueError(f"{file.label} holds one array and no group; open it with dr.open")
    return whole_group(opened, _checked_concat(concat))


def _checked_concat(concat: Any) -> Concat:
    if concat is None or isinstance(concat, str | Mapping):
        return concat
    if not isinstance(concat, list | tuple):
        return operator.index(concat)
    axes = tuple(axis if isinstance(axis, str) else operator.index(axis) for axis in concat)
    return axes if len(axes) > 1 else next(iter(axes), None)

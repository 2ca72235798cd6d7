"""Opening files: one, or many as one."""

from __future__ import annotations

import fnmatch
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from draster._api.array import Array
from draster._api.group import Group
from draster._api.opening import conventions, joining, time_units
from draster._api.opening.joining import File, listed
from draster._api.opening.locations import expand
from draster._expr import build
from draster._expr.nodes import Expr
from draster._expr.ops import as_shape
from draster._storage.folder import Location, StorageOptions, open_parent, public_location
from draster._storage.formats import open_contents

Sources = Location | Iterable[Location]


class Opened(NamedTuple):
    files: list[File]
    stacked: bool  # a list, glob or folder has an axis of files, however few it holds


def open(
    source: Sources,
    name: str | None = None,
    *,
    concat: int | str | None = None,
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
    opened = read_files(source, storage_options, dtype, shape, offset)
    return Array(_one_array(opened, name, _checked_concat(concat)))


def open_group(
    source: Sources, *, concat: int | str | None = None, storage_options: StorageOptions = None
) -> Group:
    """Open every array of a file, or of several, as a mapping of names to lazy arrays.

    Arrays that lie along the dimension `concat` are joined along it, in order of time if it is
    one. Any other is kept once, and must be the same in each file that has it.
    """
    opened = read_files(source, storage_options)
    for file in opened.files:
        if "" in file.contents.arrays:
            raise ValueError(f"{file.label} holds one array and no group; open it with dr.open")
    return _group(opened.files, _checked_concat(concat))


def pick(
    opened: Opened, names: Sequence[str], concat: int | str | None, *, lone: bool = False
) -> Array | Group:
    """What the command line works on: a group if the files hold groups, unless `lone`.

    `names` may hold wildcards. A variable brings its coordinates with it.
    """
    files = opened.files
    if any("" in file.contents.arrays for file in files):
        return Array(_one_array(opened, names[0] if names else None, concat))
    chosen = matching(_names(files), names, files[0].label)
    if lone:
        if len(chosen) > 1:
            raise ValueError(f"the target holds one array, but --name picks {listed(chosen)}")
        return Array(_one_array(opened, chosen[0] if chosen else None, concat))
    if not names:
        return _group(files, concat)
    picked = [file.only(_with_coordinates(file, chosen)) for file in files]
    if len(chosen) == 1 and joining.parts_of(picked, chosen[0])[0].metadata.dims is None:
        array = Array(_one_array(opened, chosen[0], concat))
        return Group({chosen[0]: array}, joining.merged_group_attrs(picked))
    return _group(picked, concat)


def matching(available: Sequence[str], patterns: Sequence[str], label: str) -> list[str]:
    """The names that each pattern is, or matches with wildcards, or is the group of."""
    found = set()
    for pattern in patterns:
        path = pattern if pattern in available else pattern.strip("/")
        matches = [name for name in available if name == path or name.startswith(f"{path}/")]
        matches = matches or [name for name in available if fnmatch.fnmatchcase(name, path)]
        if not matches:
            raise ValueError(f"{label} has no array {pattern!r}; it has {listed(available)}")
        found.update(matches)
    return [name for name in available if name in found]


def read_files(
    source: Sources,
    storage_options: StorageOptions = None,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int = 0,
) -> Opened:
    raw = dtype is not None or shape is not None or offset != 0
    if raw and (dtype is None or shape is None):
        raise ValueError("a raw binary file needs both a dtype and a shape")
    single = isinstance(source, str | bytes | os.PathLike)
    if not single and not isinstance(source, Iterable):
        raise TypeError(f"cannot open a {type(source).__name__}: give a path, a URL or a list")
    typed: list[Any] = [source] if single else list(source)  # type: ignore[arg-type]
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
        if contents.format == "OME-TIFF":
            held = {place for array in contents.arrays.values() for place in array.locations}
            covered |= held - {label}
    one_set = len(files) == 1 and (covered or (single and locations == [os.fsdecode(typed[0])]))
    return Opened(files, not one_set)


def _checked_concat(concat: Any) -> int | str | None:
    return concat if concat is None or isinstance(concat, str) else operator.index(concat)


def _names(files: Sequence[File]) -> list[str]:
    return list(dict.fromkeys(name for file in files for name in file.contents.arrays))


def _with_coordinates(file: File, names: Sequence[str]) -> list[str]:
    held = [name for name in names if name in file.contents.arrays]
    return conventions.with_coordinates(file.variables, held)


def _check_types(files: Sequence[File]) -> None:
    for label, contents in files:
        for name, source in contents.arrays.items():
            if source.dtype.hasobject:
                raise TypeError(
                    f"{name!r} in {label} holds references or lists of varying length, which "
                    "draster cannot move; pick the other arrays with name (--name)"
                )


def _group(files: Sequence[File], concat: int | str | None) -> Group:
    _check_types(files)
    arrays = {name: Array(expr) for name, expr in joining.join_files(files, concat).items()}
    return Group(arrays, joining.merged_group_attrs(files))


def _only_name(file: File) -> str:
    names = list(file.contents.arrays)
    data = names if len(names) == 1 else conventions.data_variables(file.variables)
    if len(data) != 1:
        raise ValueError(
            f"{file.label} holds {len(names)} arrays ({listed(names)}); "
            "pick one with name (--name), or open them all with dr.open_group"
        )
    return data[0]


def _one_array(opened: Opened, name: str | None, concat: int | str | None) -> Expr:
    files = opened.files
    if name is None:
        name = _only_name(files[0])
        for file in files:
            if len(file.contents.arrays) > 1:
                _only_name(file)
    elif name not in files[0].contents.arrays:
        name = name if name in _names(files) else name.strip("/")
    holders = [file for file in files if name in file.contents.arrays]
    if not holders:
        held = _names(files)
        has = "holds one array, with no name" if held == [""] else f"has {listed(held)}"
        raise ValueError(f"{files[0].label} has no array {name!r}; it {has}")
    _check_types([file.only([name]) for file in holders])
    first = holders[0].contents.arrays[name]

    # Files that share no data are the parts of one data set, such as a checkpoint's shards.
    others = [file for file in files if name not in file.contents.arrays]
    variables = holders[0].variables if others else {}
    rank = len(first.metadata.dims or ())
    data = {
        n for n in conventions.data_variables(variables) if len(variables[n].dims or ()) >= rank
    }
    for file in others:
        if not name or "" in file.contents.arrays or data & file.contents.arrays.keys():
            wanted = f"the array {name!r}" if name else "a lone array"
            raise ValueError(f"{holders[0].label} holds {wanted}, but {file.label} does not")
    is_part = others or holders[0].contents.format.endswith("safetensors")
    if concat is None and len(holders) == 1 and (is_part or not opened.stacked):
        return build.from_source(first)

    dims = first.metadata.dims
    if name and dims is not None:
        if isinstance(concat, int):
            axis = joining.axis_number(joining.parts_of(holders[:1], name)[0], concat)
            concat = dims[axis] or axis
        if isinstance(concat, str):
            needed = [file.only(_placing(file, name, concat)) for file in holders]
            return joining.join_files(needed, concat)[name]
        _check_grid(holders, name)
    return joining.join_parts(name, joining.parts_of(holders, name), concat)


def _placing(file: File, name: str, dim: str) -> list[str]:
    """`name`, and the coordinates that say whether and in which order its files fit together."""
    variables = file.variables
    described = conventions.coordinates(variables, name)
    leading = joining.leading_coordinate(variables, described, dim)
    grid = [n for n in described if variables[n].dims and dim not in (variables[n].dims or ())]
    return [name, *grid, *([leading] if leading else [])]


def _check_grid(files: Sequence[File], name: str) -> None:
    variables = files[0].variables
    for coordinate in conventions.dimension_coordinates(variables, name):
        if coordinate != name and not time_units.is_date(variables[coordinate].attrs.get("units")):
            way_out = "put them on one grid, or join them along it with concat (--concat)"
            joining.kept_once(coordinate, joining.parts_of(files, coordinate), way_out)

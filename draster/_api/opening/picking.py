"""From opened files to the array or group that was asked for."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from draster._api.array import Array
from draster._api.group import Group
from draster._api.opening import conventions, joining, time_units
from draster._api.opening.files import Opened
from draster._api.opening.joining import File, listed
from draster._expr import build
from draster._expr.nodes import Expr


def pick(
    opened: Opened, names: Sequence[str], concat: int | str | None, *, lone: bool = False
) -> Array | Group:
    """What the command line works on: a group if the files hold groups, unless `lone`.

    `names` may hold wildcards. A variable brings its coordinates with it.
    """
    files = opened.files
    if any("" in file.contents.arrays for file in files):
        return Array(one_array(opened, names[0] if names else None, concat))
    chosen = matching(_names(files), names, files[0].label)
    if lone:
        if len(chosen) > 1:
            raise ValueError(f"the target holds one array, but --name picks {listed(chosen)}")
        return Array(one_array(opened, chosen[0] if chosen else None, concat))
    if not names:
        return whole_group(files, concat)
    picked = [file.only(_with_coordinates(file, chosen)) for file in files]
    parts = joining.parts_of(picked, chosen[0])
    stacks = concat is None and len(parts) > 1
    if len(chosen) == 1 and (stacks or parts[0].metadata.dims is None):
        array = Array(one_array(opened, chosen[0], concat))
        return Group({chosen[0]: array}, joining.merged_group_attrs(picked))
    return whole_group(picked, concat)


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


def whole_group(files: Sequence[File], concat: int | str | None) -> Group:
    _check_types(files)
    if isinstance(concat, int):
        # By position, every coordinate would be joined too, whatever its dimension.
        ranks = {name: len(source.shape) for name, source in files[0].contents.arrays.items()}
        if dims := conventions.main_dims(files[0].variables, ranks, "concat"):
            concat = dims[normalize_axis_index(concat, len(dims), f"cannot join {files[0].label}")]
    if isinstance(concat, str):
        concat = conventions.dimension_of(files[0].variables, concat)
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


def one_array(opened: Opened, name: str | None, concat: int | str | None) -> Expr:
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
        return build.from_source(holders[0].described(name))

    dims = first.metadata.dims
    if name and dims is not None:
        if isinstance(concat, int):
            axis = joining.axis_number(joining.parts_of(holders[:1], name)[0], concat)
            concat = dims[axis] or axis
        if isinstance(concat, str):
            concat = conventions.dimension_of(holders[0].variables, concat)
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

"""Pick the array or group that was asked for out of the opened files."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

from numpy.lib.array_utils import normalize_axis_index

from draster._api.datasets import conventions, joining, ranks, time_units
from draster._api.datasets.files import Opened, matching
from draster._api.datasets.group import Group
from draster._api.datasets.joining import File, listed
from draster._api.lazy.array import Array
from draster._errors import UnreadableArrayError
from draster._expr import build
from draster._expr.nodes import Expr


def pick(
    opened: Opened,
    names: Sequence[str],
    concat: Any,
    *,
    lone: bool = False,
    edit: Callable[[Any], Any] | None = None,
) -> Array | Group:
    """Return the named arrays: as a group if the files hold groups, unless `lone`.

    `names` may hold wildcards. A variable brings its coordinates with it. `edit` changes
    the result while it still has them.
    """
    files, concat = opened.files, ranks.resolved(opened, concat)
    if edit and lone and not any("" in file.names for file in files):
        chosen = matching(opened.names, names, files[0].label) or [_only_name(files[0])]
        if len(chosen) == 1:
            return cast("Array", edit(pick(opened, chosen, concat))[chosen[0]])
    if edit:
        return cast("Array | Group", edit(pick(opened, names, concat, lone=lone)))
    if any("" in file.names for file in files):
        return opened.protect(one_array(opened, names[0] if names else None, concat))
    chosen = matching(opened.names, names, files[0].label)
    if lone and len(names) == 1 and names[0].strip("/") in files[0].contents.images:
        return opened.protect(one_array(opened, names[0], concat))
    if lone:
        if len(chosen) > 1:
            raise ValueError(f"the target holds one array, but --name picks {listed(chosen)}")
        return opened.protect(one_array(opened, chosen[0] if chosen else None, concat))
    if not names:
        return whole_group(opened, concat)
    _check_readable(files, chosen)
    picked = [file.only(conventions.with_coordinates(file.variables, chosen)) for file in files]
    parts = joining.parts_of(picked, chosen[0])
    stacks = concat is None and len(parts) > 1
    plain = parts[0].metadata.dims is None and not isinstance(concat, ranks.Joins)
    if len(chosen) == 1 and (stacks or plain):
        array = opened.protect(one_array(opened, chosen[0], concat))
        return Group({chosen[0]: array}, joining.merged_group_attrs(picked))
    return whole_group(opened._replace(files=picked), concat)


def _check_readable(files: Sequence[File], names: Sequence[str] | None = None) -> None:
    """Raise if any array, or any of these, cannot be read. To leave it out would lose it."""
    for label, contents in files:
        for name, reason in contents.unreadable.items():
            if names is None or name in names:
                way_out = (
                    "; leave it out with drop (--drop), or pick the others with name (--name)"
                    * (names is None and bool(contents.arrays))
                )
                what = f"{name!r} in {label}" if name else label
                raise UnreadableArrayError(f"{what} cannot be read: {reason}{way_out}")


def whole_group(opened: Opened, concat: int | str | None) -> Group:
    files = opened.files
    _check_readable(files)
    if isinstance(joins := ranks.resolved(opened, concat), ranks.Joins):
        arrays = opened.protect_all(ranks.join_ranks(files, joins))
        return Group(arrays, joining.merged_group_attrs(files))
    if isinstance(concat, int):
        # By position, every coordinate would be joined too, whatever its dimension.
        ndims = {name: len(source.shape) for name, source in files[0].contents.arrays.items()}
        if dims := conventions.main_dims(files[0].variables, ndims, "concat"):
            concat = dims[normalize_axis_index(concat, len(dims), f"cannot join {files[0].label}")]
    if isinstance(concat, str):
        concat = conventions.dimension_of(files[0].variables, concat)
    arrays = opened.protect_all(joining.join_files(files, concat))
    return Group(arrays, joining.merged_group_attrs(files))


def _only_name(file: File) -> str:
    names, unreadable = file.names, file.contents.unreadable
    data = names if len(names) == 1 else [*conventions.data_variables(file.variables), *unreadable]
    if len(data) != 1:
        raise ValueError(
            f"{file.label} holds {len(names)} arrays ({listed(names)}); "
            "pick one with name (--name), or open them all with dr.open_group"
        )
    return data[0]


def one_array(opened: Opened, name: str | None, concat: int | str | None) -> Expr:
    files = opened.files
    full = files[0].contents.images.get((name or "").strip("/"))
    if full in opened.names and (name or len(files[0].names) > 1):
        x = one_array(opened, full, concat)
        encoding = {**x.metadata.encoding, "opened_as_image": True}
        return x.with_metadata(dataclasses.replace(x.metadata, encoding=encoding))
    if name is None:
        name = _only_name(files[0])
        for file in files:
            if len(file.names) > 1:
                _only_name(file)
    elif name not in files[0].contents.arrays:
        name = name if name in opened.names else name.strip("/")
    _check_readable(files, [name])
    holders = [file for file in files if name in file.contents.arrays]
    if not holders:
        held = opened.names
        has = "holds one array, with no name" if held == [""] else f"has {listed(held)}"
        raise ValueError(f"{files[0].label} has no array {name!r}; it {has}")
    if isinstance(joins := ranks.resolved(opened, concat), ranks.Joins):
        return ranks.join_one(files, name, joins)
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
    is_part = others or holders[0].contents.may_be_shard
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
    """Return `name`, and the coordinates that are needed to check and order its files."""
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

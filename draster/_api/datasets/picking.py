"""Pick the array or group that was asked for out of the opened files."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

from numpy.lib.array_utils import normalize_axis_index

from draster._api.datasets import conventions, joining, ranks, time_units
from draster._api.datasets.arranging import leading_coordinate
from draster._api.datasets.combining import combine
from draster._api.datasets.fields import Fields
from draster._api.datasets.files import Opened, matching
from draster._api.datasets.group import Group
from draster._api.datasets.joining import File, listed
from draster._api.lazy.array import Array
from draster._errors import UnreadableArrayError
from draster._expr import build
from draster._expr.nodes import Expr
from draster._storage.metadata import Metadata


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
    stacks = concat is None and len(parts) > 1 and not opened.fields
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


def whole_group(opened: Opened, concat: Any) -> Group:
    files = opened.files
    _check_readable(files)
    if isinstance(joins := ranks.resolved(opened, concat), ranks.Joins):
        arrays = ranks.join_ranks(files, joins)
    elif (dims := _named(opened, files[0].variables, concat, lambda: _main_dims(files[0]))) is None:
        arrays = _joined_by_position(files, concat)
    else:
        arrays = _combined(opened, files, dims)
        if opened.fields:
            arrays |= _field_coordinates(opened.fields, files, dims)
    return Group(opened.protect_all(arrays), joining.merged_group_attrs(files))


def _field_coordinates(
    fields: Fields, files: Sequence[File], dims: Sequence[str]
) -> dict[str, Expr]:
    """Return a coordinate for each field that makes a new dimension."""
    held = {n for f in files for name, m in f.variables.items() for n in (name, *(m.dims or ()))}
    return {
        name: build.from_array(fields.coordinate(name)).with_metadata(
            Metadata(dims=(name,), encoding={"text": True})
        )
        for name in fields.values
        if name in dims and name not in held
    }


def _main_dims(file: File) -> Sequence[str | None] | None:
    # By position, every coordinate would be joined too, whatever its dimension.
    ndims = {name: len(source.shape) for name, source in file.contents.arrays.items()}
    return conventions.main_dims(file.variables, ndims, "concat")


def _named(
    opened: Opened,
    variables: conventions.Variables,
    concat: Any,
    by_position: Callable[[], Sequence[str | None] | None],
) -> list[str] | None:
    """Return the dimensions to join along, fields first, or None for one axis with no name."""
    axes = concat if isinstance(concat, tuple) else () if concat is None else (concat,)
    label, fields, dims = (
        opened.files[0].label,
        list(opened.fields.values) if opened.fields else [],
        [],
    )
    for axis in axes:
        if isinstance(axis, int):
            known = by_position()
            dim = known and known[normalize_axis_index(axis, len(known), f"cannot join {label}")]
            if not dim and len(axes) == 1 and not fields:
                return None
            if not dim:
                raise ValueError(
                    f"axis {axis} of {label} has no name, and a join along several needs names; "
                    "open the parts one by one, and join them with dr.concat"
                )
            axis = dim
        dims.append(conventions.dimension_of(variables, axis))
    if len(set(dims)) < len(dims):
        raise ValueError(f"concat names a dimension twice: {listed(dims)}")
    return list(dict.fromkeys([*(conventions.dimension_of(variables, f) for f in fields), *dims]))


def _combined(opened: Opened, files: Sequence[File], dims: Sequence[str]) -> dict[str, Expr]:
    if not opened.fields:
        return combine(files, dims, {}, as_given=opened.as_given)
    # `dims` starts with the fields, under the names that the files have for them.
    arrays = combine(files, dims, dict(zip(dims, opened.fields.places.values(), strict=False)))
    if list(arrays) == [""]:
        x, words = arrays[""], opened.fields.values
        axes = list(x.metadata.named_axes(x.ndim))
        for number, axis in enumerate(axes):
            labels = words.get(axis.name or "", ())
            if len(labels) == x.shape[number] and labels and isinstance(labels[0], str):
                axes[number] = dataclasses.replace(axis, labels=axis.labels or tuple(labels))
        arrays[""] = x.with_metadata(x.metadata.with_axes(axes))
    return arrays


def _joined_by_position(files: Sequence[File], axis: int) -> dict[str, Expr]:
    """Join every array along the same axis. A scalar is kept once."""
    names = list(dict.fromkeys(name for file in files for name in file.contents.arrays))
    for name, file in itertools.product(names, files):
        if name not in file.contents.arrays:
            holder = next(other for other in files if name in other.contents.arrays)
            raise ValueError(
                f"{holder.label} has {name!r}, but {file.label} does not; leave it out with drop "
                f"(--drop {name}), or pick the arrays that every file has with name (--name)"
            )
    joined = {}
    for name in names:
        parts = joining.parts_of(files, name)
        if parts[0].shape:
            joined[name] = joining.join_parts(name, parts, axis)
        else:
            joined[name] = joining.kept_once(name, parts, f"leave it out with drop (--drop {name})")
    return joined


def _only_name(file: File) -> str:
    names, unreadable = file.names, file.contents.unreadable
    data = names if len(names) == 1 else [*conventions.data_variables(file.variables), *unreadable]
    if len(data) != 1:
        raise ValueError(
            f"{file.label} holds {len(names)} arrays ({listed(names)}); "
            "pick one with name (--name), or open them all with dr.open_group"
        )
    return data[0]


def one_array(opened: Opened, name: str | None, concat: Any) -> Expr:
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
    if (
        concat is None
        and not opened.fields
        and len(holders) == 1
        and (is_part or not opened.stacked)
    ):
        return build.from_source(holders[0].described(name))

    own = first.metadata.dims
    if opened.fields or isinstance(concat, tuple) or (name and own is not None):
        if dims := _named(opened, holders[0].variables, concat, lambda: own):
            needed = [file.only(_placing(file, name, dims)) for file in holders]
            return _combined(opened, needed, dims)[name]
        _check_grid(holders, name)
    return joining.join_parts(name, joining.parts_of(holders, name), concat)


def _placing(file: File, name: str, dims: Sequence[str]) -> list[str]:
    """Return `name`, and the coordinates that are needed to check and order its files."""
    variables = file.variables
    described = conventions.coordinates(variables, name)
    own = filter(None, (conventions.resolve(variables, name, dim) for dim in dims))
    own = filter(lambda path: len(variables[path].dims or ()) <= 1, own)
    leading = filter(None, (leading_coordinate(variables, described, dim) for dim in dims))
    grid = [n for n in described if (held := variables[n].dims) and {*dims}.isdisjoint(held)]
    return [name, *grid, *own, *leading]


def _check_grid(files: Sequence[File], name: str) -> None:
    variables = files[0].variables
    for coordinate in conventions.dimension_coordinates(variables, name):
        if coordinate != name and not time_units.is_date(variables[coordinate].attrs.get("units")):
            way_out = "put them on one grid, or join them along it with concat (--concat)"
            joining.kept_once(
                coordinate, joining.parts_of(files, coordinate), way_out, rounded=True
            )

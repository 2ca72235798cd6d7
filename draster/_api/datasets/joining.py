"""Joining the arrays of several files, and refusing those that do not belong together."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import itertools
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import conventions, time_units
from draster._api.datasets.reconcile import BY_HAND, Part, reconcile, require_same, same
from draster._collector import collector_paused
from draster._expr import build
from draster._expr.nodes import Expr
from draster._regions.box import Box, Grid, contiguous_cell
from draster._storage.axis_attrs import with_axes_of
from draster._storage.converted import ConvertedSource
from draster._storage.marks import marking_attrs
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source

_COMPARED_BYTES = 2**22


class File(NamedTuple):
    label: str
    contents: Contents

    @property
    def variables(self) -> dict[str, Metadata]:
        found = dict.fromkeys(self.contents.arrays, Metadata())
        for name in found:
            # An array that cannot be read fails when it is asked for, and not before.
            with contextlib.suppress(ValueError, TypeError):
                found[name] = self.contents.arrays[name].metadata
        return found

    @property
    def names(self) -> list[str]:
        """The names of all its arrays, the unreadable ones included."""
        return [*self.contents.arrays, *self.contents.unreadable]

    def described(self, name: str) -> Source:
        """Return the array, with what its file says of it: default fills, and coordinates."""
        arrays, source = self.contents.arrays, self.contents.arrays[name]
        facts: dict[str, Any] = dict(self.contents.encoding)
        if lines := conventions.coordinate_sources(arrays, name):
            facts["coordinates"] = lines
        if facts:
            source, metadata = copy.copy(source), source.metadata
            source.metadata = dataclasses.replace(metadata, encoding={**metadata.encoding, **facts})
        return source

    def only(self, names: Sequence[str]) -> File:
        arrays = {name: self.contents.arrays[name] for name in names}
        groups = {
            path: attrs
            for path, attrs in self.contents.group_attrs.items()
            if not path or any(name.startswith(f"{path}/") for name in names)
        }
        kept = dataclasses.replace(self.contents, arrays=arrays, group_attrs=groups, unreadable={})
        return File(self.label, kept)


def listed(names: Any, most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more if names else "none"


def parts_of(files: Sequence[File], name: str) -> list[Part]:
    holders = [file for file in files if name in file.contents.arrays]
    parent = name
    if len(holders) > 1:
        parent = conventions.bounded_by(holders[0].variables).get(name, name)
    parts = []
    for file in holders:
        source = file.described(name)
        inherited = file.contents.arrays.get(parent, source).metadata.attrs
        parts.append(Part(file.label, source, source.metadata, inherited))
    return parts


def join_parts(name: str, parts: Sequence[Part], concat: int | str | None) -> Expr:
    """Concatenate along an axis or a dimension, or with None stack on a new first axis."""
    of = f" of {name!r}" if name else ""
    named = [part for part in parts if part.metadata.dims is not None]
    if named:
        require_same(named, f"the dimensions{of}", lambda part: part.metadata.dims)
    axis = None if concat is None else axis_number(parts[0], concat)
    rest = [n if a != axis else None for a, n in enumerate(parts[0].shape)]
    for part in parts:
        if [n if a != axis else None for a, n in enumerate(part.shape)] != rest:
            way_out = "they must have one shape" + " on every other axis" * (axis is not None)
            require_same([parts[0], part], f"the shape{of}", lambda part: part.shape, way_out)

    leaves = [
        build.from_source(_sharing(part.source, part.metadata)).with_metadata(
            with_axes_of(own.metadata, part.metadata, part.shape)
        )
        for own, part in zip(parts, reconcile(name, parts), strict=True)
    ]
    return build.join(leaves, axis or 0, stacked=axis is None)


def _sharing(source: Source, metadata: Metadata) -> Source:
    """Return `source` with shared attributes, so that a plan pickles only one copy of them."""
    source = copy.copy(source)
    if isinstance(source, ConvertedSource):
        source.metadata, source.inner = metadata, _sharing(source.inner, metadata)
    else:
        # Each file still says which of its own values are missing, and where they lie.
        own = marking_attrs(source.metadata)
        attrs = metadata.attrs if same(own, marking_attrs(metadata)) else own
        source.metadata = dataclasses.replace(source.metadata, attrs=attrs)
    return source


def axis_number(part: Part, concat: int | str) -> int:
    dims, rank = part.metadata.dims or (), len(part.shape)
    if isinstance(concat, str):
        if concat not in dims:
            raise ValueError(
                f"{part.label} has no dimension {concat!r} to join along; "
                f"it has {listed(filter(None, dims))}, or give an axis's number"
            )
        return dims.index(concat)
    if not -rank <= concat < rank:
        raise np.exceptions.AxisError(concat, rank, f"cannot join {part.label}")
    return concat % rank


def join_files(files: Sequence[File], concat: int | str | None) -> dict[str, Expr]:
    """Join each array that lies along `concat`, and keep one copy of every other."""
    names = collections.Counter(name for file in files for name in file.contents.arrays)
    joined: dict[str, Expr] = {}
    if isinstance(concat, str):
        for family in _families(files, concat):
            for name, expr in _join_family(family, concat).items():
                if name in joined:
                    _require_same_join(name, joined[name], expr, files, family)
                joined.setdefault(name, expr)
    elif concat is not None:
        _require_everywhere(files, list(names))
        along = [name for name in names if files[0].contents.arrays[name].shape]
        joined = {name: join_parts(name, parts_of(files, name), concat) for name in along}

    way_out = (
        "to join them, give a dimension or an axis as concat (--concat); "
        "to stack one array of each file, give its name (--name)"
    )
    if concat is not None:
        way_out = (
            f"it does not lie along {concat!r}, so it must be the same in every file: put them on "
            f"one grid, or pick only the variables that agree with name (--name), or {BY_HAND}"
        )
    with collector_paused():
        joined |= {
            name: build.from_source(file.described(name))
            for file in files
            for name in file.contents.arrays
            if names[name] == 1 and name not in joined
        }
    return {
        name: joined[name] if name in joined else kept_once(name, parts_of(files, name), way_out)
        for name in names
    }


def merged_group_attrs(files: Sequence[File]) -> dict[str, dict[str, Any]]:
    """Merge the groups' attributes. Where files differ, the first wins."""
    merged: dict[str, dict[str, Any]] = {}
    for file in files:
        for path, attrs in file.contents.group_attrs.items():
            known = merged.setdefault(path, {})
            known |= {key: value for key, value in attrs.items() if key not in known}
    return merged


def kept_once(name: str, parts: Sequence[Part], way_out: str) -> Expr:
    if len(parts) > 1:
        require_same(parts, f"the shape of {name!r}", lambda part: part.shape, way_out)
        require_same(parts, f"the dimensions of {name!r}", lambda p: p.metadata.dims, way_out)
        if odd := _first_unequal(reconcile(name, parts)):
            raise ValueError(
                f"the values of {name!r} differ between {parts[0].label} and {odd.label}; {way_out}"
            )
    return build.from_source(parts[0].source)


def read_box(source: Source, box: Box) -> np.ndarray:
    out = np.empty(box.shape, source.dtype)
    if out.size:
        source.read(box, out)
    return out


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return True
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")


def _first_unequal(parts: Sequence[Part]) -> Part | None:
    first = parts[0].source
    if 0 in first.shape:
        return None
    unit = (1,) * len(first.shape) if first.ranged else first.chunks
    cell = contiguous_cell(first.shape, max(1, _COMPARED_BYTES // first.dtype.itemsize))
    grid = Grid(first.shape, tuple(map(max, cell, unit)))
    for box in grid.boxes():
        expected = read_box(first, box)
        for part in parts[1:]:
            if part.source.axes != first.axes or not _equal(read_box(part.source, box), expected):
                return part
    return None


def _along(file: File, dim: str) -> list[str]:
    """The variables that lie along `dim`, or that will if each file holds one value of it."""
    variables = file.variables
    names = [name for name, metadata in variables.items() if dim in (metadata.dims or ())]
    scalars = [n for n, m in variables.items() if posixpath.basename(n) == dim and m.dims == ()]
    if names or not scalars:
        return names
    bounds = [name for name, user in conventions.bounded_by(variables).items() if user in scalars]
    return [*scalars, *bounds, *conventions.data_variables(variables)]


def _families(files: Sequence[File], dim: str) -> list[list[File]]:
    """Group the files by their variables along `dim`: archives often have one in each file."""
    families: dict[frozenset[str], list[File]] = {}
    for file in files:
        families.setdefault(frozenset(_along(file, dim)), []).append(file)
    if list(families) == [frozenset()]:
        dims = (d for metadata in files[0].variables.values() for d in metadata.dims or () if d)
        raise ValueError(
            f"{files[0].label} has no dimension {dim!r} to join along; "
            f"it has {listed(dict.fromkeys(dims))}"
        )
    data = {
        names: names.intersection(conventions.data_variables(family[0].variables))
        for names, family in families.items()
    }
    for a, b in itertools.combinations(families, 2):
        odd_one = (not a and families[a]) or (not b and families[b])
        if data[a] & data[b] or (odd_one and (a | b) & odd_one[0].variables.keys()):
            pair = [families[a][0].only(sorted(a)), families[b][0].only(sorted(b))]
            _require_everywhere(pair, sorted(a ^ b), f" along {dim!r}")
    return [family for names, family in families.items() if names]


def _require_everywhere(files: Sequence[File], names: Sequence[str], how: str = "") -> None:
    for name, file in itertools.product(names, files):
        if name not in file.contents.arrays:
            holder = next(other for other in files if name in other.contents.arrays)
            raise ValueError(
                f"{holder.label} has {name!r}{how}, but {file.label} does not; "
                "pick the variables that every file has with name (--name)"
            )


def _join_family(files: Sequence[File], dim: str) -> dict[str, Expr]:
    names, variables = _along(files[0], dim), files[0].variables
    is_new = not any(dim in (variables[name].dims or ()) for name in names)
    files = _in_order(files, names, dim)
    joined = {}
    for name in dict.fromkeys(names):
        expr = join_parts(name, parts_of(files, name), None if is_new else dim)
        if is_new:
            dims = (dim, *(variables[name].dims or (None,) * (expr.ndim - 1)))
            expr = expr.with_metadata(dataclasses.replace(expr.metadata, dims=dims))
        joined[name] = expr
    return joined


def _require_same_join(
    name: str, a: Expr, b: Expr, files: Sequence[File], family: Sequence[File]
) -> None:
    from draster._api.lazy.array import Array

    same_units = a.metadata.attrs.get("units") == b.metadata.attrs.get("units")
    if not (same_units and _equal(np.asarray(Array(a)), np.asarray(Array(b)))):
        other = next(file for file in files if name in file.contents.arrays)
        raise ValueError(
            f"{name!r} differs between the files like {other.label} and those like "
            f"{family[0].label}, so their variables cannot share it; copy them separately"
        )


def leading_coordinate(variables: Mapping[str, Metadata], names: Sequence[str], dim: str) -> Any:
    """Return the variable that says where a file lies along `dim`: a time if there is one."""
    lines = [name for name in names if variables[name].dims in ((dim,), ())]
    own = [name for name in lines if posixpath.basename(name) == dim]
    others = [name for name in lines if variables[name].attrs.get("standard_name") == "time"]
    dated = [
        name for name in own + others if time_units.is_date(variables[name].attrs.get("units"))
    ]
    return next(iter(dated + own), None)


def _in_order(files: Sequence[File], names: Sequence[str], dim: str) -> Sequence[File]:
    """Sort the files if `dim` is time. Raise `ValueError` if two overlap along it."""
    name = leading_coordinate(files[0].variables, names, dim)
    if name is None or len(files) == 1:
        return files
    parts = parts_of(files, name)
    require_same(parts, f"the dimensions of {name!r}", lambda part: part.metadata.dims)
    parts = reconcile(name, parts)
    values = [read_box(part.source, Box.whole(part.shape)).ravel() for part in parts]
    held = [i for i, found in enumerate(values) if found.size]

    def overlap(i: int, j: int, value: Any) -> ValueError:
        units = f" {parts[i].attr('units')}" if parts[i].attr("units") else ""
        return ValueError(
            f"{files[i].label} and {files[j].label} overlap along {dim!r}, at {name} = "
            f"{value}{units}; leave one of them out, or open them one by one, cut the overlap "
            "away, and join them with dr.concat"
        )

    if not (time_units.is_date(parts[0].attr("units")) or parts[0].source.dtype.kind == "M"):
        owners: dict[Any, int] = {}
        for i in held:
            for value in values[i].tolist():
                if owners.setdefault(value, i) != i:
                    raise overlap(owners[value], i, value)
        return files
    held.sort(key=lambda i: values[i].min())
    for i, j in itertools.pairwise(held):
        if values[j].min() <= values[i].max():
            raise overlap(i, j, values[j].min())
    long = [values[i] for i in held if values[i].size > 1]
    if long and all(found[0] > found[-1] for found in long):
        held.reverse()
    empty = [i for i, found in enumerate(values) if not found.size]
    return [files[i] for i in held + empty]

"""Prepare a new target that later jobs will change: a template, an archive, or a group's member."""

from __future__ import annotations

import dataclasses
import posixpath
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._api.archives import times
from draster._api.archives.appending import axes_along
from draster._api.archives.incoming import index_of, with_axes
from draster._api.datasets import conventions
from draster._api.storing import placing
from draster._api.storing.by_name import data_arrays
from draster._api.storing.contents import GroupAttrs
from draster._api.storing.missing import stated_fill
from draster._expr import build
from draster._expr.nodes import Expr
from draster._expr.tree import fingerprints, sources
from draster._formats.in_place import LAST_APPEND
from draster._regions.box import Box
from draster._storage import converted
from draster._storage.marks import is_float, is_real
from draster._storage.memory import MemorySource
from draster._storage.sink import ArraySpec
from draster._storage.source import digest

if TYPE_CHECKING:
    from draster._formats.in_place import ExistingStore

# Readers load a coordinate whole, so it should not take a file for each append.
_COORDINATE_STEPS = 4096


def with_dimension(exprs: dict[str, Expr], group_attrs: GroupAttrs, append: Any) -> dict[str, Expr]:
    """Make a scalar coordinate the first axis of the data, if that is what is appended along."""
    if not isinstance(append, str) or append not in exprs or exprs[append].ndim:
        return exprs
    variables = {name: expr.metadata for name, expr in exprs.items()}
    moving = [append, *_times_that_follow(variables, append)]
    bounds = [name for name, user in conventions.bounded_by(variables).items() if user in moving]
    names = [*moving, *bounds, *data_arrays(exprs, group_attrs)]
    return exprs | {name: with_axes(exprs[name], [append], {append}) for name in names}


def _times_that_follow(variables: conventions.Variables, append: str) -> list[str]:
    """A forecast's valid time is its start plus its step, so it never changes alone."""
    timed = [n for n, m in variables.items() if times.is_time(m.attrs) and m.dims != (n,)]
    valid = [
        name
        for name in timed
        if name == "valid_time" or str(variables[name].attrs.get("standard_name")) == "time"
    ]
    return timed if append in valid else valid if append in timed else []


def origin(exprs: Mapping[str, Expr]) -> str | None:
    """Return a digest of the files that arrays are read from, and of how, if there are any."""
    files = [source for expr in exprs.values() for source in sources(expr) if source.locations]
    if not files:
        return None
    return digest(list(exprs), fingerprints(list(exprs.values())), converted.fingerprints(files))


def with_origin(
    exprs: dict[str, Expr], group_attrs: GroupAttrs, append: Any, given: Mapping[str, Expr]
) -> tuple[dict[str, Expr], GroupAttrs]:
    """Note where the first steps come from, unless a coordinate can tell a rerun."""
    variables = {name: expr.metadata for name, expr in exprs.items()}
    along = axes_along(append, variables, {name: expr.ndim for name, expr in exprs.items()})
    name, axis = next(iter(along.items()))
    dim = (variables[name].dims or [None] * exprs[name].ndim)[axis]
    if index_of(variables, dim) or not (files := origin(given)):
        return exprs, group_attrs
    if name:
        return exprs, {**group_attrs, "": {**group_attrs.get("", {}), LAST_APPEND: files}}
    attrs = {**variables[""].attrs, LAST_APPEND: files}
    return {"": exprs[""].with_metadata(dataclasses.replace(variables[""], attrs=attrs))}, {}


def with_room(specs: dict[str, ArraySpec], append: Any) -> dict[str, ArraySpec]:
    """Give the growing axis's coordinate a long chunk. Raise `ValueError` if there is no axis."""
    variables = {name: spec.metadata for name, spec in specs.items()}
    along = axes_along(append, variables, {name: len(spec.shape) for name, spec in specs.items()})
    return specs | {
        name: dataclasses.replace(spec, chunks=(max(spec.chunks[0], _COORDINATE_STEPS),))
        for name in along
        if (spec := specs[name]).metadata.dims == (posixpath.basename(name),) and not spec.shards
    }


def template_data(exprs: Mapping[str, Expr], group_attrs: GroupAttrs) -> list[str]:
    """Return the arrays that a template leaves empty. Scalars belong to no region."""
    return [name for name in data_arrays(exprs, group_attrs) if exprs[name].ndim]


def as_template(exprs: dict[str, Expr], group_attrs: GroupAttrs) -> dict[str, Expr]:
    """Make the data read as missing until it is written, where its dtype can say so."""
    exprs = dict(exprs)
    for name in template_data(exprs, group_attrs):
        expr, metadata = exprs[name], exprs[name].metadata
        fill = stated_fill(metadata, expr.dtype) if is_real(expr.dtype) else None
        if fill is None and is_float(expr.dtype):
            fill = np.nan
        if fill is not None:
            metadata = dataclasses.replace(metadata, fill_value=fill)
        if all(type(source) is MemorySource and not source.locations for source in sources(expr)):
            expr = build.full(expr.shape, None, expr.dtype)  # so that the job need not hash it
        exprs[name] = expr.with_metadata(metadata)
    return exprs


def as_member(expr: Expr, labelled: Any, store: ExistingStore) -> Expr:
    """Return a lone array as a variable of a group. Raise `ValueError` if it is on another grid."""
    dims, siblings = expr.metadata.dims or (), store.siblings()
    lengths = dict(zip(dims, expr.shape, strict=False))
    for name, other in siblings.items():
        for dim, length in zip(other.metadata.dims or (), other.shape, strict=False):
            if dim and lengths.get(dim, length) != length:
                raise ValueError(
                    f"the array to store has {lengths[dim]} steps along {dim!r}, and {name!r} in "
                    f"the same group has {length}: rename that dimension, or use another group"
                )
    grid = MemorySource(np.broadcast_to(np.int8(0), expr.shape))
    shared = {d: x for d, x in siblings.items() if d in dims and not x.dtype.hasobject}
    grid.metadata = dataclasses.replace(expr.metadata, encoding={"coordinates": shared})
    placing.check_coordinates(expr, labelled, grid, Box.whole(expr.shape))
    own = store.folder.split()[1]
    if labelled is not None and (lost := [c for c in labelled.coords if c not in (own, *siblings)]):
        warnings.warn(
            f"the group has no {', '.join(map(repr, lost))}, and only the array itself is added",
            stacklevel=2,
        )
    encoding = {**expr.metadata.encoding, "in_group": True}
    return expr.with_metadata(dataclasses.replace(expr.metadata, encoding=encoding))

"""The target's chunks and shards: as users ask for them, and chosen where they do not."""

from __future__ import annotations

import math
import operator
import posixpath
from collections.abc import Mapping
from typing import Any

from draster._api.datasets.conventions import data_variables
from draster._expr.nodes import Expr, Leaf
from draster._regions.box import Shape, ceil_div
from draster._storage.pyramid import kinds_of, pyramid_of
from draster._storage.sink import ArraySpec

_CHUNK_BYTES = 4 * 2**20
_SMALLEST_CARRIED_BYTES = 256 * 2**10  # chunks that slicing has made smaller are chosen afresh
_LARGEST_CARRIED_BYTES = 256 * 2**20
_CHUNKS_IN_BUDGET = 16
_VIEWED_BYTES = 2 * 2**20  # a viewer fetches whole chunks to show one plane

Asked = list[int | None]  # for each axis; -1 is the whole axis, None is left to us


def array_specs(
    exprs: Mapping[str, Expr],
    chunks: Any,
    shards: Any,
    memory: int | None,
    *,
    first_defaults: bool = False,
) -> dict[str, ArraySpec]:
    """Choose each array's chunks. `memory` is None unless given, so a rerun chooses the same.

    With `first_defaults`, choose as release 0.1 did: either option set both of the source's aside,
    and coordinates were chunked like data.
    """
    asked_chunks, asked_shards = (
        _by_array(exprs, chunks, "chunks"),
        _by_array(exprs, shards, "shards"),
    )
    most_bytes = _LARGEST_CARRIED_BYTES if memory is None else memory // _CHUNKS_IN_BUDGET
    dims = {name: x.metadata.dims for name, x in exprs.items() if x.metadata.dims}
    indexes = {name for name in dims if dims[name] == (posixpath.basename(name),)}
    specs = {}
    alike: dict[object, ArraySpec] = {}  # a checkpoint has thousands of arrays, of a few kinds
    for name, expr in exprs.items():
        asked = asked_chunks[name], asked_shards[name]
        if name in indexes and len(indexes) < len(exprs) and not first_defaults:
            # Readers load these whole, whenever they open the group.
            cell = max(1, min(expr.size, most_bytes // max(1, expr.dtype.itemsize)))
            specs[name] = ArraySpec(expr.shape, expr.dtype, expr.metadata, (cell,), None)
        else:
            kind = type(expr), expr.shape, id(expr.dtype), id(expr.metadata), repr(asked)
            if kind not in alike:
                alike[kind] = _spec(expr, *asked, most_bytes, keep=not first_defaults)
            specs[name] = alike[kind]
    return specs


def _by_array(exprs: Mapping[str, Expr], option: Any, what: str) -> dict[str, Asked | None]:
    """Apply an option to each array that it fits. Raise `ValueError` if it fits no data."""
    if option is None or (isinstance(option, str) and option == "auto"):
        return dict.fromkeys(exprs)
    if isinstance(option, Mapping):
        return _by_axis(exprs, option, what)
    if isinstance(option, str) or not hasattr(option, "__len__"):
        extent = _extent(option, what)
        return {name: [extent] * expr.ndim for name, expr in exprs.items()}
    extents = [_extent(value, what) for value in option]
    data = data_variables({name: expr.metadata for name, expr in exprs.items()}) or list(exprs)
    if data and all(exprs[name].ndim != len(extents) for name in data):
        shapes = ", ".join(dict.fromkeys([str(exprs[name].shape) for name in data[:5]]))
        raise ValueError(f"{what} {tuple(option)} needs one entry for each axis of shape {shapes}")
    return {name: extents if expr.ndim == len(extents) else None for name, expr in exprs.items()}


def _by_axis(
    exprs: Mapping[str, Expr], option: Mapping[Any, Any], what: str
) -> dict[str, Asked | None]:
    asked: dict[str, Asked] = {name: [None] * expr.ndim for name, expr in exprs.items()}
    for key, value in option.items():
        places = [
            (name, axis)
            for name, expr in exprs.items()
            for axis, dim in enumerate(expr.metadata.dims or [None] * expr.ndim)
            if key is not None and key in (axis, axis - expr.ndim, dim)
        ]
        if not places:
            dims = dict.fromkeys(d for e in exprs.values() for d in e.metadata.dims or () if d)
            known = f"the dimensions are {', '.join(dims)}" if dims else "no dimension has a name"
            raise ValueError(f"{what} names the axis {key!r}, which the result lacks; {known}")
        for name, axis in places:
            asked[name][axis] = _extent(value, what)
    return {name: extents if any(extents) else None for name, extents in asked.items()}


def _extent(value: Any, what: str) -> int | None:
    if value is None or (isinstance(value, str) and value == "auto"):
        return None
    if isinstance(value, tuple | list) and value:  # the lengths of an axis's chunks, as in dask
        if set(value[:-1]) - {value[0]} or value[-1] > value[0]:
            raise ValueError(f"{what} must be regular, but one axis has lengths {value}")
        value = value[0] or 1
    try:
        extent = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must hold integers, not {value!r}") from None
    if extent < 1 and extent != -1:
        raise ValueError(f"{what} must hold positive lengths, or -1 for a whole axis, not {extent}")
    return extent


def _spec(
    expr: Expr, chunks: Asked | None, shards: Asked | None, most_bytes: int, *, keep: bool
) -> ArraySpec:
    """With `keep`, the source's chunks or shards are kept where only the others are asked for."""
    lengths = [length or 1 for length in expr.shape]
    carried = _carried(expr, most_bytes)
    is_level = carried and isinstance(expr, Leaf) and pyramid_of(expr.source.metadata)
    if expr.metadata.encoding.get("image") and not is_level:
        carried = _for_viewers(expr, carried, most_bytes)
    kept = carried is not None and chunks is None and (keep or shards is None)
    if carried and kept:
        pairs = zip(carried, shards or [None] * expr.ndim, strict=True)
        cell = tuple([_divisor_near(s, c) if s and s > 0 else c for c, s in pairs])
    else:
        cell = _chosen(expr, chunks, shards, carried, most_bytes)
    outer = expr.metadata.shards if kept or (keep and chunks) else None
    if shards is not None:
        outer = _shards(shards, cell, lengths)
    elif outer and (
        any(map(operator.mod, outer, cell))
        or math.prod(outer) * max(1, expr.dtype.itemsize) > 4 * most_bytes
    ):
        outer = None
    return ArraySpec(expr.shape, expr.dtype, expr.metadata, cell, outer)


def _divisor_near(number: int, wanted: int) -> int:
    small = [n for n in range(1, math.isqrt(number) + 1) if not number % n]
    return min([*small, *[number // n for n in small]], key=lambda n: max(n / wanted, wanted / n))


def _chosen(
    expr: Expr, chunks: Asked | None, shards: Asked | None, carried: Shape | None, most_bytes: int
) -> Shape:
    """Return chunks of a good size, with the lengths that are asked for."""
    lengths = [length or 1 for length in expr.shape]
    wanted_items = max(1, min(_CHUNK_BYTES, most_bytes) // max(1, expr.dtype.itemsize))
    fixed = [
        n if c == -1 else c for c, n in zip(chunks or [None] * expr.ndim, lengths, strict=True)
    ]
    cell = [c or n for c, n in zip(fixed, carried or lengths, strict=True)]
    free = {axis: 1 for axis, c in enumerate(fixed) if c is None}
    for axis, shard in enumerate(shards or ()):
        if axis in free and shard and shard > 0:  # only its divisors will do
            cell[axis], free[axis] = shard, 2
    while math.prod(cell) > wanted_items:
        halvable = [a for a, multiple in free.items() if cell[a] > 1 and not cell[a] % multiple]
        if not halvable:
            break
        axis = max(halvable, key=cell.__getitem__)
        cell[axis] = ceil_div(cell[axis], 2)
    return tuple(cell)


def _carried(expr: Expr, most_bytes: int) -> Shape | None:
    """Return the source's chunks, permuted with the axes, unless they are too small or large."""
    chunks = expr.metadata.chunks
    if chunks is None:
        return None
    nbytes = math.prod(chunks) * expr.dtype.itemsize
    plain_zarr_copy = isinstance(expr, Leaf) and expr.metadata.zarr_format is not None
    meant = plain_zarr_copy or expr.metadata.encoding.get("stated_chunks")
    if nbytes > 2 * most_bytes or (nbytes < _SMALLEST_CARRIED_BYTES and not meant):
        return None
    return chunks


def _for_viewers(expr: Expr, carried: Shape | None, most_bytes: int) -> Shape:
    """Return chunks of one time point and one channel: the source's, or else about cubes."""
    space = [kind == "space" for kind in kinds_of(expr.metadata.named_axes(expr.ndim))]
    itemsize = max(1, expr.dtype.itemsize)
    if carried:
        kept = tuple([c if spatial else 1 for c, spatial in zip(carried, space, strict=True)])
        if _SMALLEST_CARRIED_BYTES <= math.prod(kept) * itemsize <= 4 * _CHUNK_BYTES:
            return kept
    lengths = [max(n, 1) if spatial else 1 for n, spatial in zip(expr.shape, space, strict=True)]
    # Powers of two, so that the chunks of one level nest in those of the next.
    cell = [1 << (n - 1).bit_length() for n in lengths]
    while math.prod(map(min, cell, lengths)) > max(1, min(_VIEWED_BYTES, most_bytes) // itemsize):
        cell[max(range(expr.ndim), key=cell.__getitem__)] //= 2
    return tuple(map(min, cell, lengths))


def _shards(asked: Asked, chunks: Shape, lengths: list[int]) -> Shape:
    shards = tuple(
        ceil_div(length, chunk) * chunk if shard == -1 else shard or chunk
        for shard, chunk, length in zip(asked, chunks, lengths, strict=True)
    )
    if any(map(operator.mod, shards, chunks)):
        raise ValueError(f"shards {shards} must be whole multiples of chunks {chunks}")
    return shards

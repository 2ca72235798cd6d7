"""Work out axes and shapes in plain Python, which `torch.compile` can follow.

An extent may be symbolic, so it is never converted to `int`. Errors here are terse, because
`namespace/lowering.py` replaces them with those that any other array would get.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from draster._api.conversion.tracking import constant
from draster._expr import patterns


class Moves(NamedTuple):
    """Reshape to `split`, permute by `order`, broadcast to `spread`, and reshape to `merged`.

    A step that would change nothing is None.
    """

    split: Any
    order: Any
    spread: Any
    merged: Any


def as_tuple(value: Any) -> tuple[Any, ...]:
    if type(value) is int:
        return (value,)
    if isinstance(value, (tuple, list, range)):
        return tuple(value)
    return tuple(value.tolist()) if getattr(value, "ndim", 0) else (value,)


def axis_index(axis: Any, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of bounds for an array of {ndim} dimensions")
    return operator.index(axis) % ndim


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def shifts_and_axes(shift: Any, axis: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    shifts, axes = as_tuple(shift), as_tuple(axis)
    if len(shifts) == 1:
        return shifts * len(axes), axes
    return shifts, axes * len(shifts) if len(axes) == 1 else axes


def repeating(shape: Sequence[Any], counts: Sequence[Any], *, each: bool) -> Moves:
    """Repeat each element in place, or else each whole axis, by that axis's count."""
    split: list[Any] = []
    spread: list[Any] = []
    for extent, count in zip(shape, counts, strict=True):
        if count < 0:
            raise ValueError("negative dimensions are not allowed")
        split += (extent, 1) if each else (1, extent)
        spread += (extent, count) if each else (count, extent)
    return Moves(split, None, spread, [n * count for n, count in zip(shape, counts, strict=True)])


def pairs(values: Any, ndim: int) -> list[tuple[Any, ...]]:
    """Return a (before, after) pair for each axis, as `numpy.pad` reads its arguments."""
    if type(values) is int:
        return [(values, values)] * ndim
    if isinstance(values, dict):
        by_axis = {axis_index(axis, ndim): value for axis, value in values.items()}
        values = [by_axis.get(axis, 0) for axis in range(ndim)]
        rows = [as_tuple(value) for value in values]
    else:
        items = as_tuple(values)
        nested = isinstance(items[0], (tuple, list)) or getattr(items[0], "ndim", 0) > 0
        rows = [as_tuple(item) for item in items] if nested else [items]
    rows = [row * 2 if len(row) == 1 else row for row in rows]
    if len(rows) not in (1, ndim) or any(len(row) != 2 for row in rows):
        raise ValueError(f"{values} does not give a pair for each of {ndim} axes")
    return rows * ndim if len(rows) == 1 else rows


def pattern_moves(pattern: str, shape: Sequence[Any], sizes: Sequence[tuple[str, Any]]) -> Moves:
    """Return the steps of an einops pattern."""
    left, right = _groups(pattern, len(shape))
    outputs = [factor for group in right for factor in group]
    lengths: dict[Any, Any] = dict(sizes)
    for name, size in sizes:
        if name not in outputs or isinstance(size, float) or size < 0:
            raise ValueError(f"pattern {pattern!r} cannot use the size {name}={size}")
    for group, extent in zip(left, shape, strict=True):
        unknown = [name for name in group if name not in lengths]
        known = math.prod([lengths[name] for name in group if name in lengths])
        if len(unknown) == 1 and len(group) == 1:
            lengths[unknown[0]] = extent
        elif len(unknown) == 1 and not (isinstance(extent, int) and extent % known):
            lengths[unknown[0]] = extent // known  # a tracer's remainder makes the reshape fail
        elif unknown or known != extent:
            raise ValueError(f"pattern {pattern!r} does not fit the shape {tuple(shape)}")
    for factor in outputs:
        if isinstance(factor, int):
            lengths[factor] = factor
        elif factor not in lengths:
            raise ValueError(f"{factor!r} is a new axis in {pattern!r}, so it needs a size")

    inputs = [name for group in left for name in group]
    new = [place for place, factor in enumerate(outputs) if factor not in inputs]
    order = [
        len(new) + inputs.index(factor) if factor in inputs else new.index(place)
        for place, factor in enumerate(outputs)
    ]
    split = (*[1] * len(new), *[lengths[name] for name in inputs])
    merged = tuple([math.prod([lengths[factor] for factor in group]) for group in right])
    return Moves(
        split if new or any(len(group) != 1 for group in left) else None,
        tuple(order),
        tuple([lengths[factor] for factor in outputs]) if new else None,
        merged if any(len(group) != 1 for group in right) else None,
    )


cached_pattern_moves = functools.lru_cache(maxsize=1024)(pattern_moves)


@constant
def _groups(pattern: str, ndim: int) -> Any:
    """Return the factors of each axis on both sides, with the ellipsis spelt out."""
    sides = patterns.parse(pattern)
    named = len(sides[0]) - (patterns.ELLIPSIS in sides[0])
    hidden = [f"{patterns.ELLIPSIS}{number}" for number in range(ndim - named)]
    return tuple([tuple(map(tuple, patterns._expanded(side, hidden))) for side in sides])

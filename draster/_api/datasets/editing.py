"""Select from and rearrange one array, or all the variables of a group together.

A dimension is changed in every variable that has it, so coordinates stay with their data.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from draster._api.datasets import conventions
from draster._api.datasets.coverage import narrowed
from draster._api.datasets.files import matching
from draster._api.datasets.group import Group
from draster._api.datasets.joining import listed
from draster._api.lazy.array import Array
from draster._expr import build, indexing
from draster._expr.levels import coarser_names
from draster._expr.nodes import Expr
from draster._expr.patterns import ELLIPSIS, Factor, Side, name_of, parse, rearrange
from draster._storage.pyramid import pyramid_of

Arrays = Mapping[str, Expr]
Axis = int | str


def edited(
    x: Array | Group,
    apply_to: Sequence[str],
    selection: Any,
    pattern: str | None,
    sizes: dict[str, int],
) -> Array | Group:
    """Select from `x` and then rearrange it: all of it, or the arrays that `apply_to` names."""
    whole = {"": x._expr} if isinstance(x, Array) else {name: a._expr for name, a in x.items()}
    arrays = whole
    if apply_to:
        if isinstance(x, Array):
            raise ValueError("--apply-to picks among several arrays, and this job has only one")
        arrays = {name: arrays[name] for name in matching(list(arrays), apply_to, "the source")}
    # An image's lower levels are made to follow its full resolution when it is stored.
    if following := coarser_names(arrays):
        arrays = {name: expr for name, expr in arrays.items() if name not in following}
        whole = {name: expr for name, expr in whole.items() if name not in following}
    if selection is not None:
        arrays = _selected(arrays, selection)
        _check_in_step(whole, arrays)
    if pattern is not None:
        arrays = _rearranged(arrays, pattern, sizes, every=bool(apply_to))
    if isinstance(x, Array):
        return Array(arrays[""])
    return narrowed(x, arrays)


def _selected(arrays: Arrays, selection: tuple[Any, ...] | Mapping[Axis, Any]) -> dict[str, Expr]:
    """`selection` is an index, or has one entry for each of some axes or dimensions."""
    if isinstance(selection, tuple):
        dims = _main_dims(arrays, lambda x: True, "--select")
        if dims is None or sum(entry is not ... for entry in selection) > len(dims):
            return _each(arrays, functools.partial(_indexed, index=selection))
        cut = selection.index(...) if ... in selection else len(selection)
        ends = zip(reversed(dims), reversed(selection[cut + 1 :]), strict=False)
        selection = dict([*zip(dims, selection[:cut], strict=False), *ends])

    if all(pyramid_of(x.metadata) for x in arrays.values()):  # numbers count an image's axes
        own = max(map(_dims, arrays.values()), key=len, default=())
        numbers = range(-len(own), len(own))
        selection = {
            (own[a] or a) if isinstance(a, int) and a in numbers else a: e
            for a, e in selection.items()
        }
    known = dict.fromkeys(dim for x in arrays.values() for dim in x.metadata.dims or () if dim)
    for axis in selection:
        if isinstance(axis, str) and axis not in known:
            raise ValueError(f"--select names {axis!r}, but the dimensions are {listed(known)}")
        if isinstance(axis, int) and len(arrays) > 1 and known:
            raise ValueError(f"--select must name the dimension of a group: {listed(known)}")

    def select(x: Expr) -> Expr:
        index = [selection.get(dim or "", slice(None)) for dim in _dims(x)]
        for axis, entry in selection.items():
            if isinstance(axis, int):
                if not -x.ndim <= axis < x.ndim:
                    raise ValueError(f"--select names axis {axis}, which shape {x.shape} lacks")
                index[axis] = entry
        if pyramid := pyramid_of(x.metadata):
            images = [pyramid.annotated.get(dim or "") for dim in _dims(x)]
            index = list(map(_on_labels, index, x.shape, images))
        whole = all(entry == slice(None) for entry in index)
        return x if whole else _indexed(x, tuple(index))

    return _keeping_coordinates(arrays, _each(arrays, select))


def _on_labels(entry: Any, length: int, image: tuple[int, float] | None) -> Any:
    """Convert positions in an image to those in its labels, which may be coarser."""
    if image is None or (image[1] == 1 and length > 1) or not isinstance(entry, int | slice):
        return entry
    positions, ratio = range(image[0])[entry], image[1] if length > 1 else math.inf
    if isinstance(positions, int):
        return min(int(positions / ratio), length - 1)
    if not positions:
        return slice(0, 0)
    low, high = sorted([min(int(i / ratio), length - 1) for i in (positions[0], positions[-1])])
    step = max(1, int(abs(positions.step) / ratio))
    if positions.step > 0:
        return slice(low, high + 1, step)
    return slice(high, low - 1 if low else None, -step)


def _indexed(x: Expr, index: tuple[Any, ...]) -> Expr:
    """Index `x`. Raise `ValueError` if nothing is left, as when years are taken for positions."""
    result = indexing.index(x, index)
    on_purpose = any(isinstance(s, slice) and (s.start or 0) == s.stop for s in index)
    if x.size and not result.size and not on_purpose:
        raise ValueError(
            f"--select takes nothing of shape {x.shape}: it counts positions from 0, "
            "not dates or coordinates"
        )
    return result


def _check_in_step(before: Arrays, after: Arrays) -> None:
    """Raise if arrays that were cut share a dimension with one that was left as it is."""
    cut = {
        dim: name
        for name, x in after.items()
        if x is not before[name]
        for dim in _dims(before[name])
    }
    for other in [name for name in before if name not in after]:
        for dim in filter(None, _dims(before[other])):
            if dim in cut:
                raise ValueError(
                    f"--select would cut {cut[dim]!r} and not {other!r}, though both lie along "
                    f"{dim!r}; leave out --apply-to, or pick the variables with --name"
                )


def _rearranged(
    arrays: Arrays, pattern: str, sizes: Mapping[str, int], *, every: bool
) -> dict[str, Expr]:
    """Arrays with no dimension names are skipped if their rank does not fit, unless `every`."""
    try:
        left, right = parse(pattern)
    except ValueError as error:
        raise ValueError(f"pattern {pattern!r}: {error}") from None
    groups = [group for group in left if group != ELLIPSIS]

    def fits(x: Expr) -> bool:
        return x.ndim >= len(groups) if ELLIPSIS in left else x.ndim == len(groups)

    known = {dim for x in arrays.values() for dim in x.metadata.dims or ()}
    by_name = bool(groups) and all(len(group) == 1 and group[0] in known for group in groups)
    if list(arrays) == [""]:
        (x,) = arrays.values()
        if fits(x):
            _check_order(pattern, _bound(left, [d or a for a, d in enumerate(_dims(x))]), _dims(x))
        return {"": rearrange(x, pattern, sizes)}

    if by_name:
        bound = {str(group[0]): tuple(group) for group in groups}
    elif dims := _main_dims(arrays, fits, "--pattern"):
        bound = _bound(left, dims)
        _check_order(pattern, bound, dims)
    else:
        every = every or not any(map(fits, arrays.values()))
        return _each(arrays, lambda x: rearrange(x, pattern, sizes) if every or fits(x) else x)
    if unknown := sizes.keys() - {factor for group in right for factor in group}:
        raise ValueError(f"pattern {pattern!r} has no axis {min(unknown)!r} to give a size")
    changed = _each(arrays, lambda x: _by_dims(x, bound, right, sizes))
    _check_lengths(arrays, changed)
    return _keeping_coordinates(arrays, changed)


def _check_lengths(before: Arrays, after: Arrays) -> None:
    """Raise if the pattern has given one name to dimensions of two lengths."""

    def ambiguous(arrays: Arrays) -> set[tuple[str, str]]:
        lengths: dict[tuple[str, str], set[int]] = {}
        for name, x in arrays.items():
            for dim, length in zip(_dims(x), x.shape, strict=True):
                if dim:
                    lengths.setdefault((posixpath.dirname(name), dim), set()).add(length)
        return {key for key, found in lengths.items() if len(found) > 1}

    if clashes := ambiguous(after) - ambiguous(before):
        raise _name_taken(min(clashes)[1])


def _name_taken(dim: str) -> ValueError:
    return ValueError(
        f"the pattern makes a dimension {dim!r}, and another has that name already: "
        "call it something else in the pattern"
    )


def _dims(x: Expr) -> tuple[str | None, ...]:
    return x.metadata.dims or (None,) * x.ndim


def _each(arrays: Arrays, change: Callable[[Expr], Expr]) -> dict[str, Expr]:
    changed = {}
    for name, x in arrays.items():
        try:
            changed[name] = change(x)
        except (ValueError, IndexError) as error:
            if not name:
                raise
            hint = "" if x.metadata.dims else "; --apply-to picks the arrays to change"
            raise ValueError(f"{name!r}: {error}{hint}") from None
    return changed


def _main_dims(arrays: Arrays, fits: Callable[[Expr], bool], option: str) -> Sequence[str] | None:
    variables = {name: x.metadata for name, x in arrays.items()}
    ranks = {name: x.ndim for name, x in arrays.items() if fits(x)}
    return conventions.main_dims(variables, ranks, option)


def _check_order(
    pattern: str, bound: Mapping[str, tuple[Factor, ...]], dims: Sequence[Any]
) -> None:
    """Raise `ValueError` if the pattern's left side has dimension names in the wrong order."""
    names = {factor for group in bound.values() for factor in group}
    all_named = all(len(group) == 1 and group[0] in dims for group in bound.values())
    for dim, group in bound.items():
        if len(group) == 1 and group[0] != dim and group[0] in dims and (all_named or dim in names):
            raise ValueError(
                f"pattern {pattern!r} names the dimensions in another order than they have, "
                f"which is {' '.join(dim or '?' for dim in dims)}"
            )


def _bound(left: Side, dims: Sequence[Any]) -> dict[str, tuple[Factor, ...]]:
    """Return the factors of each dimension, by position."""
    cut = left.index(ELLIPSIS) if ELLIPSIS in left else len(left)
    ends = zip(dims[len(dims) - len(left[cut + 1 :]) :], left[cut + 1 :], strict=True)
    return {dim: tuple(group) for dim, group in [*zip(dims, left[:cut], strict=False), *ends]}


def _by_dims(
    x: Expr, bound: Mapping[str, tuple[Factor, ...]], right: Side, sizes: Mapping[str, int]
) -> Expr:
    """Apply the part of the pattern that concerns the dimensions of `x`."""
    dims = _dims(x)
    named = [axis for axis, dim in enumerate(dims) if dim in bound]
    if not named:
        return x
    left = [bound.get(dim or "", (f"_axis{axis}",)) for axis, dim in enumerate(dims)]
    others = [left[axis] for axis in range(x.ndim) if axis not in named]
    own = {factor for group in left for factor in group}
    complete = len(named) == len(bound)  # only then does it gain the pattern's new axes

    result: list[tuple[Factor, ...]] = []
    for group in right:
        if group == ELLIPSIS:
            result += others
            continue
        factors = [
            f for factor in group for f in (sum(others, ()) if factor == ELLIPSIS else [factor])
        ]
        kept = tuple(factor for factor in factors if complete or factor in own)
        if kept or complete:
            result.append(kept)
    if not any(ELLIPSIS in group for group in right):
        result = others[: named[0]] + result + others[named[0] :]
    if sorted(result, key=str) == sorted(left, key=str) and len(set(left)) == len(left):
        return build.permute(x, [left.index(group) for group in result])
    # The variables could not agree on another name, since each has other dimensions.
    names = [dim for dim, group in zip(dims, left, strict=True) if dim and group in result]
    for name in filter(None, [name_of(group) for group in result if group not in left]):
        if name in names:
            raise _name_taken(name)
        names.append(name)

    def text(side: Sequence[tuple[Factor, ...]]) -> str:
        return " ".join(f"({' '.join(map(str, group))})" for group in side)

    used = {factor for group in result for factor in group}
    lengths = {name: length for name, length in sizes.items() if name in used}
    return rearrange(x, f"{text(left)} -> {text(result)}", lengths)


def _keeping_coordinates(before: Arrays, after: dict[str, Expr]) -> dict[str, Expr]:
    """List each coordinate whose dimension is gone in its data's `coordinates` attribute."""
    old = {name: x.metadata for name, x in before.items()}
    for name in conventions.data_variables(old):
        lost = [
            posixpath.basename(coordinate)
            for coordinate in conventions.dimension_coordinates(old, name)
            if posixpath.basename(coordinate) not in _dims(after[name])
        ]
        if lost:
            metadata = after[name].metadata
            words = [*str(metadata.attrs.get("coordinates", "")).split(), *lost]
            attrs = {**metadata.attrs, "coordinates": " ".join(dict.fromkeys(words))}
            after[name] = after[name].with_metadata(dataclasses.replace(metadata, attrs=attrs))
    return after

"""Parse and apply einops patterns, such as "t (h p) w -> (h w) t p"."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from draster._expr import build
from draster._expr.nodes import STILL, Expr, Move
from draster._limits import MAX_PATTERN_LENGTH

ELLIPSIS = "..."

Factor = str | int  # a name, the ellipsis, or the length of an anonymous axis
Side = tuple[tuple[Factor, ...] | str, ...]  # groups of factors, or a bare ellipsis


def rearrange(x: Expr, pattern: str, sizes: Mapping[str, int]) -> Expr:
    if not isinstance(pattern, str):
        raise TypeError(f"the pattern must be a string, not {type(pattern).__name__}")
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"a pattern has at most {MAX_PATTERN_LENGTH} characters")
    try:
        return _apply(x, *parse(pattern), sizes)
    except ValueError as error:
        hint = "; to read a file, use draster.open" * (not x.ndim and x.dtype.kind == "U")
        raise ValueError(f"pattern {pattern!r} on shape {x.shape}: {error}{hint}") from None


@functools.lru_cache(maxsize=256)
def parse(pattern: str) -> tuple[Side, Side]:
    sides = pattern.replace("…", ELLIPSIS).split("->")
    if len(sides) != 2:
        raise ValueError("it needs exactly one '->'")
    left, right = map(_parse_side, sides)
    before, after = _names(left), _names(right)
    if missing := [name for name in before if name not in after]:
        raise ValueError(f"{missing[0]!r} is missing on the right")
    if ELLIPSIS in after and ELLIPSIS not in before:
        raise ValueError("'...' is on the right but not on the left")
    for group in left:
        if group != ELLIPSIS and any(f == ELLIPSIS or isinstance(f, int) for f in group):
            raise ValueError("on the left, '...' cannot be in parentheses and only 1 is a number")
    return left, right


def _parse_side(text: str) -> Side:
    groups: list[tuple[Factor, ...] | str] = []
    group: list[Factor] | None = None
    for token in re.findall(r"\.\.\.|\w+|\S", text):
        factors: list[Factor] = []
        if token == "(" and group is None:
            group = []
            continue
        if token == ")" and group is not None:
            factors, group = group, None
        elif token in "()":
            raise ValueError("its parentheses are nested or unbalanced")
        elif token.isdecimal():
            factors = [int(token)] if int(token) != 1 else []
        elif token == ELLIPSIS or token.isidentifier():
            factors = [token]
        else:
            raise ValueError(f"{token!r} is not an axis name; separate names by spaces")
        if group is not None:
            group += factors
        else:
            groups.append(ELLIPSIS if token == ELLIPSIS else tuple(factors))
    if group is not None:
        raise ValueError("its parentheses are nested or unbalanced")
    for name, count in Counter(_names(tuple(groups))).items():
        if count > 1:
            raise ValueError(f"{name!r} appears twice on one side")
    return tuple(groups)


def _names(side: Side) -> list[str]:
    groups = [(group,) if isinstance(group, str) else group for group in side]
    return [factor for group in groups for factor in group if isinstance(factor, str)]


def _expanded(side: Side, hidden: list[str]) -> list[list[Factor]]:
    """Return the groups, with the ellipsis replaced by the axes that it stands for."""
    groups: list[list[Factor]] = []
    for group in side:
        if isinstance(group, str):
            groups += [[name] for name in hidden]
        else:
            groups.append([name for f in group for name in (hidden if f == ELLIPSIS else [f])])
    return groups


def _apply(x: Expr, before: Side, after: Side, sizes: Mapping[str, int]) -> Expr:
    named = len(before) - (ELLIPSIS in before)
    if named > x.ndim or (named < x.ndim and ELLIPSIS not in before):
        raise ValueError(f"the left side has {named} axes and the array has {x.ndim}")
    hidden = [f"{ELLIPSIS}{number}" for number in range(x.ndim - named)]
    left, right = _expanded(before, hidden), _expanded(after, hidden)
    lengths: dict[Factor, int] = {name: operator.index(size) for name, size in sizes.items()}
    for name, length in lengths.items():
        if name not in _names(after):
            raise ValueError(f"a size is given for {name!r}, which the pattern does not use")
        if length < 0:
            raise ValueError(f"the size of {name!r} is negative")

    for axis, (group, extent) in enumerate(zip(left, x.shape, strict=True)):
        unknown = [name for name in group if name not in lengths]
        known = math.prod([lengths[name] for name in group if name in lengths])
        if len(unknown) > 1:
            raise ValueError(f"give the size of all but one of {', '.join(map(str, unknown))}")
        if unknown and (not known or extent % known):
            raise ValueError(f"axis {axis} of length {extent} does not divide by {known}")
        if unknown:
            lengths[unknown[0]] = extent // known
        elif known != extent:
            raise ValueError(f"axis {axis} has length {extent}, not {known}")
    inputs = [name for group in left for name in group]
    outputs = [factor for group in right for factor in group]
    for factor in outputs:
        if isinstance(factor, int):
            lengths[factor] = factor
        elif factor not in lengths:
            raise ValueError(f"{factor!r} is a new axis, so it needs a size")

    split = build.reshape(x, tuple([lengths[name] for name in inputs]))
    moves = [Move(inputs.index(f), 1) if f in inputs else STILL for f in outputs]
    moved = build.view(split, tuple([lengths[f] for f in outputs]), (0,) * split.ndim, moves)
    result = build.reshape(moved, tuple([math.prod([lengths[f] for f in g]) for g in right]))
    if x.metadata.dims is None:
        return result
    # An axis that survives whole keeps its name; the pattern names the others.
    kept = {tuple(group): dim for group, dim in zip(left, x.metadata.dims, strict=True) if group}
    dims = [kept.get(tuple(group)) for group in right]
    for axis, group in enumerate(right):
        if not dims[axis] and (dim := name_of(group)):
            numbered = (f"{dim}_{number}" for number in itertools.count(2))
            dims[axis] = next(d for d in itertools.chain([dim], numbered) if d not in dims)
    return result.with_metadata(dataclasses.replace(result.metadata, dims=tuple(dims)))


def name_of(group: Sequence[Factor]) -> str | None:
    """Return the dimension name that a pattern gives an axis which it makes."""
    names = [f for f in group if isinstance(f, str) and not f.startswith(ELLIPSIS)]
    return "_".join(names) if names and len(names) == len(group) else None

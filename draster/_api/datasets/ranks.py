"""Join the ranks of a tensor-parallel checkpoint: each array along the axis that its name picks."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from draster._api.datasets import conventions, joining
from draster._api.datasets.files import Opened
from draster._api.datasets.joining import File
from draster._api.datasets.reconcile import reconcile
from draster._api.datasets.renaming import substituted
from draster._api.storing.by_name import by_name
from draster._expr import build
from draster._expr.nodes import Expr

_FUSED = re.compile(r"([-+]?\d+)(?::([1-9]\d*(?:\+[1-9]\d*)+)(?::(.+))?)?")


class Join(NamedTuple):
    """Each rank holds a part of every section of a fused array, in proportion to `shares`."""

    axis: int
    shares: tuple[int, ...] = (1,)
    names: tuple[str, ...] = ()  # of the sections, if they are to be arrays of their own


class Joins(dict[str, Join]):
    """How each array is joined, by its full name."""


def resolved(opened: Opened, concat: Any) -> Any:
    """Return `Joins` for a mapping from globs to axes, and any other `concat` as it is."""
    if not isinstance(concat, Mapping) or isinstance(concat, Joins):
        return concat
    if "" in opened.names:
        raise ValueError(f"{opened.files[0].label} holds one array, so concat takes only its axis")
    asked = {glob: _parsed(glob, value) for glob, value in concat.items()}
    globs = by_name({glob: glob for glob in asked}, opened.names, (), "concat")
    held = [file.contents.arrays for file in opened.files]
    ndims = {name: len(arrays[name].shape) for arrays in held for name in globs if name in arrays}
    joins = Joins()
    for name, glob in globs.items():
        join = asked[glob]
        # The bias of a projection that is cut by columns is whole in every rank.
        if name not in ndims or -ndims[name] <= join.axis < ndims[name]:
            joins[name] = join._replace(
                names=tuple([_named(name, glob, new) for new in join.names])
            )
    for glob in set(globs.values()) - {globs[name] for name in joins}:
        raise ValueError(f"concat: no array that {glob!r} matches has an axis {asked[glob].axis}")
    return joins


def _parsed(glob: str, value: Any) -> Join:
    if not isinstance(value, str):
        return Join(operator.index(value))
    if not (found := _FUSED.fullmatch(value.strip())):
        raise ValueError(
            f"concat: {value!r} for {glob!r} is not of the form AXIS, AXIS:SHARES or "
            "AXIS:SHARES:NAMES, such as 1, 0:3+1+1 or 0:1+1:*gate_proj*+*up_proj*"
        )
    shares = list(map(int, (found[2] or "1").split("+")))
    names = tuple(found[3].split("+")) if found[3] else ()
    if names and len(names) != len(shares):
        raise ValueError(f"concat: {value!r} has {len(shares)} shares and {len(names)} names")
    return Join(int(found[1]), tuple([share // math.gcd(*shares) for share in shares]), names)


def _named(name: str, glob: str, new: str) -> str:
    if not (found := substituted(name, glob, new)):
        raise ValueError(f"concat: to name its sections, {glob!r} must match {name!r} by * alone")
    return found


def join_ranks(files: Sequence[File], joins: Joins) -> dict[str, Expr]:
    """Join the arrays that `joins` names, and keep one copy of every other."""
    way_out = "give their axis by name, as in --concat 'NAME=0', or leave them out with --drop"
    arrays: dict[str, Expr] = {}
    bounded = conventions.bounded_by(files[0].variables)
    for name in dict.fromkeys(name for file in files for name in file.contents.arrays):
        # Looking at all of a file's arrays for each would take quadratic time.
        own = [_only(file, [name, bounded.get(name, name)]) for file in files]
        if name in joins:
            found = _joined(own, name, joins[name])
        else:
            found = [(name, joining.kept_once(name, joining.parts_of(own, name), way_out))]
        for new, expr in found:
            if new in arrays:
                raise ValueError(f"concat: two arrays would be named {new!r}")
            arrays[new] = expr
    return arrays


def join_one(files: Sequence[File], name: str, joins: Joins) -> Expr:
    if name in joins and joins[name].names:
        raise ValueError(f"concat makes several arrays of {name!r}, and one is asked for")
    return join_ranks([_only(file, [name]) for file in files], joins)[name]


def _only(file: File, names: Sequence[str]) -> File:
    held = file.contents.arrays
    arrays = {name: held[name] for name in names if name in held}
    return File(file.label, dataclasses.replace(file.contents, arrays=arrays))


def _joined(files: Sequence[File], name: str, join: Join) -> list[tuple[str, Expr]]:
    for file in files:
        if name not in file.contents.arrays:
            raise ValueError(f"{file.label} lacks {name!r}, so its ranks cannot be joined")
    parts = joining.parts_of(files, name)
    whole = joining.join_parts(name, parts, join.axis)
    if len(join.shares) == 1:
        return [(name, whole)]
    axis, edges = join.axis % whole.ndim, [0, *itertools.accumulate(join.shares)]
    sections: list[list[Expr]] = [[] for _ in join.shares]
    for part in reconcile(name, parts):
        unit, rest = divmod(part.shape[axis], edges[-1])
        if rest:
            raise ValueError(
                f"{name!r} in {part.label} has {part.shape[axis]} along axis {axis}, which cannot "
                f"be cut as {'+'.join(map(str, join.shares))}"
            )
        expr = build.from_source(part.source).with_metadata(part.metadata)
        for section, (start, stop) in zip(sections, itertools.pairwise(edges), strict=True):
            section.append(build.narrow(expr, axis, range(start * unit, stop * unit)))
    joined = [build.join(section, axis) for section in sections]
    if join.names:
        return list(zip(join.names, joined, strict=True))
    return [(name, build.join(joined, axis))]

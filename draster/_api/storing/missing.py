"""Keep missing values missing, and valid ones valid, in an array that is about to be stored.

A cast gives NumPy's values and a join takes its first array's attributes, which is all that
`compute` needs. But readers of a file mask values by `_FillValue`, `valid_range` and the like (the
*marks*), so each source's marks are compared here with the result's. If they cannot be shown to
agree, the values are read to find out.
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from draster._expr.nodes import Expr
from draster._expr.selection import held_values
from draster._expr.tree import map_sources, sources
from draster._storage import remarked
from draster._storage.converted import is_cast
from draster._storage.joined import JoinedSource
from draster._storage.marks import (
    DEFAULT_FILLS,
    FILL_ATTRS,
    VALID_ATTRS,
    Marks,
    held,
    is_float,
    is_real,
    marking_attrs,
    numbers_in,
)
from draster._storage.metadata import Metadata
from draster._storage.remarked import Cast, cast_by, refilled, round_apart, survey
from draster._storage.source import Source

Casts = dict[tuple[Source, tuple[np.dtype[Any], ...]], Cast]
_WAY_OUT = "choose a wider dtype, or replace the missing values with dr.where before the cast"


def for_new_target(expr: Expr, *, typed_attrs: bool = True) -> Expr:
    """Return `expr` with attributes that mark its missing values alone, or raise ValueError.

    `typed_attrs` says whether the target's attributes have dtypes, which JSON's do not.
    """
    if not _is_described(expr):
        return expr
    metadata = _followed(expr, typed_attrs)
    marks, casts = Marks.of(metadata, expr.dtype), _casts(expr)
    if all(_agrees(cast, marks) for cast in set(casts.values())):
        _check_not_cast_earlier(expr, marks, casts)
        return expr.with_metadata(metadata)
    doubtful = {cast for cast in casts.values() if not _agrees(cast, marks)}
    if len(doubtful) == 1 and _only_rounds(doubtful.pop(), marks):
        return map_sources(expr, lambda top: _rounded(top, casts, marks)).with_metadata(metadata)

    own = stated_fill(metadata, expr.dtype)
    candidates = _candidates(expr.dtype, casts.values())
    found = _survey(expr, casts, marks, candidates)
    if not found & (remarked.UNMASKED | remarked.MASKED):
        fill = None
    elif own is not None and not found & remarked.MASKED:
        fill = own
    else:
        free = [c for i, c in enumerate(candidates) if not found & (remarked.TAKEN << i)]
        if not free and found & remarked.MISSING:
            raise ValueError(
                f"{_label(expr)} has missing values, and as {expr.dtype} no number is left to "
                f"mark them with; {_WAY_OUT}"
            )
        fill = expr.dtype.type(free[0]) if free else None
        metadata = _filled_with(expr, metadata, fill)
    if fill is not None or found & remarked.RESIGNED:
        expr = _rebuilt(expr, casts, lambda source, cast: refilled(source, cast, fill))
    return expr.with_metadata(metadata)


def for_existing_target(expr: Expr, target: Metadata) -> Expr:
    """Return `expr` with its missing values marked as in `target`, or raise ValueError."""
    if not _is_described(expr):
        return expr
    marks = Marks.of(target, expr.dtype)
    # A target that marks nothing takes NetCDF's default fills as they are, as a copy does.
    casts = _casts(expr, defaults=bool(marking_attrs(target)))
    if all(_agrees(cast, marks) for cast in set(casts.values())):
        return expr
    found = _survey(expr, casts, marks, [])
    if found & remarked.MASKED:
        raise ValueError(
            f"{_label(expr)} has real values that would be missing under the target's "
            f"{marking_attrs(target)}; if that is meant, store x * 1, which drops the attributes"
        )
    if not found & (remarked.UNMASKED | remarked.RESIGNED):
        return expr
    fill = stated_fill(target, expr.dtype)
    if fill is None and is_float(expr.dtype):
        fill = np.nan
    if fill is None and found & remarked.UNMASKED:
        raise ValueError(
            f"{_label(expr)} has missing values, and the target has no _FillValue to mark them "
            "with; replace them with dr.where"
        )
    return _rebuilt(expr, casts, lambda source, cast: refilled(source, cast, fill))


def _is_described(expr: Expr) -> bool:
    """Return whether the attributes describe the values: not after arithmetic or xarray."""
    metadata = expr.metadata
    described = metadata.attrs or metadata.encoding or metadata.fill_value is not None
    real = bool(described) and is_real(expr.dtype) and is_real(_before_casts(expr)[0])
    return real and not metadata.encoding.get("encoded")


def _label(expr: Expr) -> str:
    return next((source.label for source in sources(expr) if source.locations), "the array")


def _before_casts(expr: Expr) -> tuple[np.dtype[Any], Metadata]:
    """Return the dtype that the attributes were written for, and the metadata as it was then."""
    metadata = expr.metadata
    dtype, fill_value = metadata.encoding.get("uncast", (expr.dtype, metadata.fill_value))
    return dtype, dataclasses.replace(metadata, fill_value=fill_value)


def _followed(expr: Expr, typed_attrs: bool) -> Metadata:
    """Return the metadata with the marks in the new dtype, less those that it cannot hold."""
    (old, before), new = _before_casts(expr), expr.dtype
    if old == new:
        return dataclasses.replace(expr.metadata, fill_value=before.fill_value)
    stated = marking_attrs(before)
    marks, attrs = Marks.stated(stated, old), dict(before.attrs)
    signed = marks.kind and new.kind == old.kind and new.itemsize <= old.itemsize
    meant = np.dtype(f"{marks.kind}{new.itemsize}") if signed else new
    if not signed and (marks.kind or new.kind != old.kind):
        attrs.pop("_Unsigned", None)

    fill_value = expr.metadata.fill_value
    for key in stated.keys() & {*FILL_ATTRS, *VALID_ATTRS}:
        if not (given := numbers_in(stated[key])):
            continue
        numbers = [marks.number(value, old) for value in given]
        if key in VALID_ATTRS:
            heeded = Marks.stated({key: stated[key]}, old) != Marks() and new.kind != "b"
            numbers = [_bound(value, meant) if heeded else None for value in numbers]
        numbers = [None if value is None else held(value, meant) for value in numbers]
        if None in numbers:
            attrs.pop(key, None)
            if key in VALID_ATTRS:
                warnings.warn(f"{key} is dropped: it has no meaning as {new}", stacklevel=2)
            elif key == "_FillValue":
                fill_value = None
            continue
        values = np.array(numbers, meant).astype(new)
        if key in attrs and (typed_attrs or values.tolist() != given):
            values = values if new.kind != "V" else values.astype(np.float32)
            attrs[key] = values if np.ndim(stated[key]) else values[0]
        if key == "_FillValue" and marks.kind:
            fill_value = values[0]
    return dataclasses.replace(expr.metadata, attrs=attrs, fill_value=fill_value)


def _bound(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind not in "iu":
        return value
    return int(min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max))


def _filled_with(expr: Expr, metadata: Metadata, fill: Any) -> Metadata:
    """Return the metadata with `fill` for its only mark."""
    if ranges := [key for key in VALID_ATTRS if key in metadata.attrs]:
        warnings.warn(
            f"{ranges[0]} of {_label(expr)} is dropped, as it does not tell the stored values "
            "apart; _FillValue marks those that are missing",
            stacklevel=2,
        )
    attrs = {k: v for k, v in metadata.attrs.items() if k not in (*FILL_ATTRS, *VALID_ATTRS)}
    if fill is not None:
        attrs["_FillValue"] = fill
        if "missing_value" in expr.metadata.attrs:
            attrs["missing_value"] = fill
    encoding = {key: value for key, value in metadata.encoding.items() if key != "plain_mask"}
    return dataclasses.replace(metadata, attrs=attrs, fill_value=fill, encoding=encoding)


def stated_fill(metadata: Metadata, dtype: np.dtype[Any]) -> Any:
    attrs = marking_attrs(metadata)
    marks = Marks.stated(attrs, dtype)
    numbers = (marks.number(v, dtype) for key in FILL_ATTRS for v in numbers_in(attrs.get(key)))
    return next((np.asarray(n).astype(dtype)[()] for n in numbers if n is not None), None)


def _candidates(dtype: np.dtype[Any], casts: Iterable[Cast]) -> list[Any]:
    """Return the numbers that could mark missing values, the most fitting first."""
    if dtype.kind not in "iu":
        return [np.nan] if is_float(dtype) else []
    old = itertools.islice((held(fill, dtype) for cast in casts for fill in cast.marks.fills), 2)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = [low, high, low + 1, high - 1] if low else [high, high - 1, high - 2, 0]
    wanted = [*old, DEFAULT_FILLS.get(dtype.str[1:]), *ends]
    return [number for number in dict.fromkeys(wanted) if number is not None]


def _under_casts(source: Source, later: tuple[Any, ...]) -> tuple[Source, tuple[Any, ...]]:
    """Return the source that was cast, and the dtypes that it goes through after its own."""
    while is_cast(source) and is_real(source.inner.dtype):
        source, later = source.inner, (source.dtype, *later)
    return source, later


def _casts(expr: Expr, *, defaults: bool = True) -> Casts:
    """Return each source's marks and casts, or nothing if no source marks missing values."""
    shared = _before_casts(expr)[1]
    casts: Casts = {}
    known: dict[Any, Cast] = {}  # the files of a join share their attributes
    marked = bool(marking_attrs(shared))
    pending = [(source, ()) for source in sources(expr)]
    while pending:
        source, later = _under_casts(*pending.pop())
        if isinstance(source, JoinedSource):
            pending += [(member, later) for member in source.members]  # type: ignore[misc]
            continue
        own = source.metadata
        netcdf = own.encoding.get("netcdf")
        key = id(own.attrs), netcdf, id(own.fill_value), source.dtype, later
        if key not in known:
            # Numbers that come with no attributes are taken to be stored ones.
            described = own if own.attrs or netcdf or marking_attrs(own) else shared
            if not defaults:
                described = dataclasses.replace(described, encoding={})
            marks = Marks.of(described, source.dtype)
            # A format's own fill value is a number like any other, unless the cast destroys it.
            fills = numbers_in(own.fill_value) if expr.dtype.kind in "iu" else []
            if later and fills and not marks.fills and held(fills[0], expr.dtype) is None:
                marks = marks._replace(fills=tuple([fill for fill in fills if fill == fill]))
                marked = True
            marked = marked or marks != Marks() or bool(marking_attrs(own))
            known[key] = Cast(marks, (source.dtype, *later))
        casts[source, later] = known[key]
    return casts if marked else {}


def _agrees(cast: Cast, marks: Marks) -> bool:
    """Tell whether the same values are missing before and after, whatever the source holds."""
    if cast.marks != marks:
        return False
    if marks == Marks() and all(map(is_float, cast.dtypes)):
        return True
    return all(
        np.can_cast(old, new)
        and not marks.kind
        and not (old.kind in "iu" and old.itemsize == 8 and is_float(new))
        for old, new in itertools.pairwise(cast.dtypes)
    )


def _only_rounds(cast: Cast, marks: Marks) -> bool:
    dtype, old = cast.dtypes[-1], cast.marks
    if len(cast.dtypes) != 2 or dtype.kind != "f" or dtype.itemsize < 4 or old.kind:
        return False
    low, high = (None if end is None else held(end, dtype) for end in (old.low, old.high))
    kept = (low is None, high is None) == (old.low is None, old.high is None)
    return kept and marks == (tuple([held(fill, dtype) for fill in old.fills]), low, high, "")


def _check_not_cast_earlier(expr: Expr, marks: Marks, casts: Casts) -> None:
    """Raise `ValueError` if a cast before an assignment may have changed what is missing."""
    old, before = _before_casts(expr)
    if old == expr.dtype or any(later for _, later in casts) or not marking_attrs(before):
        return
    cast = Cast(Marks.stated(marking_attrs(before), old), (old, expr.dtype))
    if not (_agrees(cast, marks) or _only_rounds(cast, marks)):
        raise ValueError(
            f"the cast of {_label(expr)} from {old} to {expr.dtype} may have changed which values "
            "are missing; cast last, or store x * 1, which drops the attributes"
        )


def _rebuilt(expr: Expr, casts: Casts, make: Callable[[Source, Cast], Source]) -> Expr:
    """Return `expr` with `make(source, cast)` in place of each source and the casts upon it."""

    def rebuild(top: Source, later: tuple[Any, ...] = ()) -> Source:
        source, later = _under_casts(top, later)
        if isinstance(source, JoinedSource):
            members = [rebuild(member, later) for member in source.members]
            return JoinedSource(members, stacked=source.stacked)
        return make(source, casts[source, later])

    return map_sources(expr, rebuild)


def _rounded(top: Source, casts: Casts, marks: Marks) -> Source:
    """Leave each cast where it is, so that the job's fingerprint is that of a plain cast."""
    if isinstance(top, JoinedSource):
        return JoinedSource([_rounded(m, casts, marks) for m in top.members], stacked=top.stacked)
    source, later = _under_casts(top, ())
    first = source
    while isinstance(first, JoinedSource):
        first = first.members[0]
    cast = casts.get((first, later))
    if cast is None or _agrees(cast, marks):
        return top
    return cast_by(source, cast.dtypes[-1], round_apart, cast, marks)


def _survey(expr: Expr, casts: Casts, marks: Marks, candidates: list[Any]) -> int:
    _check_not_cast_earlier(expr, marks, casts)
    dtype, found = np.dtype(np.uint16), 0
    flags = _rebuilt(expr, casts, lambda s, c: cast_by(s, dtype, survey, c, marks, candidates))
    for batch in held_values(flags):
        found |= int(np.bitwise_or.reduce(batch))
    return found

"""Keep values missing that an infinite `missing_value` marks, where attributes cannot hold one."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from typing import Any

import numpy as np

from draster._expr.nodes import Expr
from draster._expr.tree import map_sources
from draster._storage.converted import ConvertedSource
from draster._storage.marks import held, is_float, numbers_in


def with_finite_marks(name: str, expr: Expr) -> Expr:
    """Write the `_FillValue`, the one mark that may be infinite, in place of other infinities."""
    if "missing_value" not in expr.metadata.attrs:
        return expr
    attrs = dict(expr.metadata.attrs)
    marks = numbers_in(attrs["missing_value"])
    if not is_float(expr.dtype) or not (infinite := list(filter(math.isinf, marks))):
        return expr
    fills = [held(fill, expr.dtype) for fill in numbers_in(attrs.get("_FillValue"))]
    # Without a fill value of its own, the format gives that place to the first infinity.
    fill = fills[0] if len(fills) == 1 and fills[0] is not None else math.nan
    if not fills or (len(fills) == 1 and fills[0] is not None and math.isnan(fill)):
        fill = infinite[0]
    if not (lost := tuple(sorted(set(infinite) - {fill}))):
        return expr
    warnings.warn(
        f"the missing_value of {name or 'the array'} holds {lost[0]}, which JSON lacks, "
        f"so those values are stored as {fill}, which is missing too",
        stacklevel=2,
    )
    del attrs["missing_value"]
    if others := [mark for mark in marks if mark not in lost]:
        attrs["missing_value"] = np.array(others, expr.dtype)
    convert = functools.partial(
        ConvertedSource,
        dtype=expr.dtype,
        function=_replace,
        args=(lost, fill),
        signature=("replace", lost, fill),
        work_bytes=1,
    )
    return map_sources(expr, convert).with_metadata(dataclasses.replace(expr.metadata, attrs=attrs))


def _replace(values: np.ndarray, out: np.ndarray, lost: tuple[float, ...], fill: Any) -> None:
    out[...] = values
    for mark in lost:
        out[values == mark] = fill

"""Keep true what lies beside an image that has changed: its levels' coordinates, and tables."""

from __future__ import annotations

import posixpath
import warnings
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from draster._api.conversion.values import load
from draster._api.storing.axes import Arrays, axes_of
from draster._expr import build
from draster._expr.levels import coordinates_beside
from draster._expr.nodes import Expr
from draster._formats.ome.collections import Groups


def update_coordinates(arrays: Arrays, old: Collection[str], levels: Arrays) -> None:
    """Where each level has a group of its own, as xarray writes them, make its coordinates anew.

    `old` names the levels that there were, and `levels` holds those that there are.
    """
    (name, full), *lower = levels.items()
    home = posixpath.dirname(name)
    for level in [level for level in old if posixpath.dirname(level) != home]:
        for stale in coordinates_beside(arrays, level):
            del arrays[stale]
    lines = {posixpath.basename(n): arrays[n] for n in coordinates_beside(arrays, name)}
    for level, x in lower:
        for dim, line in lines.items() if (holder := posixpath.dirname(level)) != home else ():
            if (found := _coarser_line(line, dim, full, x)) is not None:
                arrays[posixpath.join(holder, dim)] = found
            else:
                what = f"the coordinate {dim!r} of the lower levels"
                warnings.warn(f"leaving out {what}: it has no values in between", stacklevel=2)


def _coarser_line(line: Expr, dim: str, full: Expr, level: Expr) -> Expr | None:
    if not line.ndim or dim not in (dims := full.metadata.dims or ()):
        return line
    number = dims.index(dim)
    fine, coarse, length = axes_of(full)[number], axes_of(level)[number], level.shape[number]
    if length == line.size:
        return line
    if line.dtype.kind not in "iuf" or line.size < 2 or not (fine.scale and coarse.scale):
        return None
    values = load(line, "reading a coordinate", "cpu").astype(float)
    at = ((coarse.offset or 0) - (fine.offset or 0) + np.arange(length) * coarse.scale) / fine.scale
    # The centre of a partial block lies beyond the last value.
    beyond = np.maximum(at - (line.size - 1), 0) * (values[-1] - values[-2])
    found = build.from_array(np.interp(at, np.arange(line.size), values) + beyond)
    return found.with_metadata(replace(found.metadata, dims=(dim,), attrs=line.metadata.attrs))


def drop_tables(arrays: Arrays, groups: Groups, image: str) -> None:
    """Leave out an image's tables, whose regions and measurements are those of the old pixels."""
    holder = posixpath.join(image, "tables")
    if holder not in groups or any(x.metadata.axes for n, x in arrays.items() if _in(n, holder)):
        return
    warnings.warn(
        f"leaving out {holder!r}, whose rows describe the image as it was; "
        f"--name '{holder}/*' copies them as they are",
        stacklevel=2,
    )
    for held in (arrays, groups):
        for name in [name for name in held if _in(name, holder)]:
            del held[name]


def _in(name: str, holder: str) -> bool:
    return f"{name}/".startswith(f"{holder}/")

"""Prepare an image for a file of pages, whose lower levels shrink only the planes."""

from __future__ import annotations

from dataclasses import replace

from draster._api.datasets.conventions import data_variables
from draster._api.storing.axes import Arrays, axes_of, with_axes
from draster._expr.levels import coarser_names, levels_of, usual_method
from draster._expr.nodes import Expr
from draster._storage.marks import Marks
from draster._storage.pages import SAMPLE_DIMS, TILE_LENGTH, page_axes


def only_image(exprs: Arrays, kind: str) -> Expr:
    """Return the one array that is neither a coordinate nor a lower level."""
    lower = coarser_names(exprs)
    names = [n for n in data_variables({n: x.metadata for n, x in exprs.items()}) if n not in lower]
    if len(names) != 1:
        raise ValueError(
            f"a {kind} file holds one array, not {len(names)}: pick one, or store them as .zarr"
        )
    return exprs[names[0]]


def names_its_samples(x: Expr) -> bool:
    """Tell whether the last axis holds named channels, which would become samples of a pixel."""
    axes = axes_of(x)
    is_last = page_axes(axes, x.shape).samples == x.ndim - 1
    return is_last and axes[-1].name not in SAMPLE_DIMS and any(axes[-1].labels or ())


def page_levels(x: Expr, levels: int | str | None, method: str | None) -> Arrays:
    """Return the levels by name. There is one, unless `levels` or `method` is given."""
    axes = list(axes_of(x))
    rows, columns, _ = page_axes(axes, x.shape)
    longest = max(x.shape[rows], x.shape[columns])
    most = 1 + (longest - 1).bit_length()
    if not isinstance(levels, int):
        levels = 1 + ((longest - 1) // TILE_LENGTH).bit_length() if levels or method else 1
    if levels > most:
        raise ValueError(f"an image of shape {x.shape} has at most {most} levels, not {levels}")
    if levels == 1:
        return {"": x}
    has_nodata = bool(Marks.of(x.metadata, x.dtype).fills)
    method = method or usual_method(x, "nearest" if has_nodata else "mean")
    halved = [
        replace(axis, scale=axis.scale or 1, factors=(2,) * levels)
        if number in (rows, columns)
        else replace(axis, factors=None)
        for number, axis in enumerate(axes)
    ]
    found = levels_of(with_axes(x, halved), levels, method, tuple)
    return {str(number): level for number, level in enumerate(found)}

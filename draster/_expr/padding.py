"""Pad as NumPy does, in the modes that only move values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._expr import axis_metadata, build, ops
from draster._expr.nodes import Expr
from draster._storage import axes

_OPTIONS = {
    "constant": {"constant_values"},
    "edge": set(),
    "reflect": {"reflect_type"},
    "symmetric": {"reflect_type"},
    "wrap": set(),
}


def check_mode(mode: str, options: Mapping[str, Any]) -> None:
    if not isinstance(mode, str) or mode not in _OPTIONS:
        raise ValueError(f"mode {mode!r} is not supported; use one of {', '.join(_OPTIONS)}")
    if unknown := options.keys() - _OPTIONS[mode]:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {unknown}")
    if options.get("reflect_type", "even") != "even":
        raise ValueError(
            f"reflect_type={options['reflect_type']!r} computes new values, and draster only "
            "moves them; use 'even'"
        )


def pad(x: Expr, pad_width: Any, mode: str, options: Mapping[str, Any]) -> Expr:
    check_mode(mode, options)
    values = _pairs(options.get("constant_values", 0), x.ndim)
    padded, widths = x, _widths(pad_width, x.ndim)
    for axis, (before, after) in enumerate(widths):
        if not before and not after:
            continue
        extent = padded.shape[axis]
        if mode != "constant" and not extent:
            raise ValueError(f"can't extend empty axis {axis} using mode {mode!r}")
        shapes = [(*padded.shape[:axis], n, *padded.shape[axis + 1 :]) for n in (before, after)]
        if mode == "constant":
            ends = [
                build.full(s, v, x.dtype, beside=[x])
                for s, v in zip(shapes, values[axis], strict=True)
            ]
        elif mode == "edge":
            edges = [build.narrow(padded, axis, range(i, i + 1)) for i in (0, extent - 1)]
            ends = list(map(ops.broadcast_to, edges, shapes))
        else:
            back = {"wrap": range(0), "reflect": range(extent - 2, 0, -1)}
            returning = build.narrow(padded, axis, back.get(mode, range(extent)[::-1]))
            period = build.join([padded, returning], axis)
            ends = [
                ops.cycle(period, axis, -before, before),
                ops.cycle(period, axis, extent, after),
            ]
        padded = build.join([ends[0], padded, ends[1]], axis)
    metadata = axis_metadata.changed(x.metadata, lambda a, axis: axes.padded(axis, *widths[a]))
    return padded.with_metadata(metadata)


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis: list[Any] = [(0, 0)] * ndim
        for axis, width in pad_width.items():
            by_axis[axis] = np.broadcast_to(width, 2)
        pad_width = by_axis
    if np.asarray(pad_width).dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type")
    widths = _pairs(pad_width, ndim)
    if (np.asarray(pad_width) < 0).any():
        raise ValueError("`pad_width` can't contain negative values")
    return widths.tolist()


def _pairs(values: Any, ndim: int) -> np.ndarray:
    """Return a (before, after) pair for each axis."""
    return np.broadcast_to(np.asarray(values), (max(ndim, 1), 2))[:ndim]

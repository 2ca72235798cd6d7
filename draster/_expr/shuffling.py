"""Shuffle an expression: a `Take` whose indices are computed from a seed."""

from __future__ import annotations

import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from draster._expr import ops
from draster._expr.index_tables import ShuffleTable
from draster._expr.nodes import Expr


def shuffle(x: Expr, seed: Any, axis: int) -> Expr:
    axis = normalize_axis_index(axis, x.ndim)
    return ops.moveaxis(ops.take_table(x, [axis], order(seed, x.shape[axis])), 0, axis)


def order(seed: Any, length: int) -> ShuffleTable:
    try:
        seed = operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer, not {type(seed).__name__}") from None
    if seed < 0:
        raise ValueError(f"seed must not be negative, and it is {seed}")
    return ShuffleTable(seed, length)

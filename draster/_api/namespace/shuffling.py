"""`shuffle`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from draster._api.conversion.tracking import constant
from draster._api.frameworks.shapes import axis_index
from draster._api.namespace.dispatch import apply
from draster._api.namespace.lowering import lowered
from draster._expr import shuffling


def _order(seed: int, length: int) -> np.ndarray:
    return np.asarray(shuffling.order(seed, length))[:, 0]


@constant
def _listed_order(seed: int, length: int) -> tuple[int, ...]:
    return tuple(_order(seed, length).tolist())


def _in_framework(xp: Any, x: Any, *, seed: int, axis: int = 0) -> Any:
    axis = axis_index(axis, x.ndim)
    length = operator.index(x.shape[axis])
    if xp.has_fixed_shape(x):
        return xp.take(x, _order(seed, length), axis=axis)
    # The order suits one length only, so a trace must fail on any other.
    x = x.reshape((*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return xp.take(x, [*_listed_order(operator.index(seed), length)], axis=axis)


@lowered(_in_framework)
def shuffle(x: Any, *, seed: int, axis: int = 0) -> Any:
    """Put the positions along an axis in a random order.

    The order depends only on `seed` and the axis's length, on any machine and in any release, so
    arrays of one length stay aligned.
    """
    if isinstance(x, list | tuple) and x and getattr(x[0], "ndim", 0) > 0:
        # As one array, only their order would change, and not that of their rows.
        raise TypeError(
            "shuffle takes one array: call it on each with the same seed, or stack them"
        )
    return apply(lambda e: shuffling.shuffle(e, seed, axis), x)

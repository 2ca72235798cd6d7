"""`shuffle`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from draster._api.namespace.dispatch import apply
from draster._api.namespace.lowering import lowered
from draster._expr import shuffling


def _in_framework(xp: Any, x: Any, *, seed: int, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    return xp.take(x, np.asarray(shuffling.order(seed, int(x.shape[axis])))[:, 0], axis=axis)


@lowered(_in_framework)
def shuffle(x: Any, *, seed: int, axis: int = 0) -> Any:
    """Put the positions along an axis in a random order.

    The order depends only on `seed` and the axis's length, on any machine and in any release, so
    arrays of one length stay aligned.
    """
    return apply(lambda e: shuffling.shuffle(e, seed, axis), x)

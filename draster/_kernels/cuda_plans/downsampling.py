"""Choose the variant of `downsample.cu`, and lay out its plan."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draster._kernels.cuda_plans.loops import Variant
from draster._kernels.downsampling.vector_code import KINDS, kind_of
from draster._regions.box import Shape

_MAX_AXES = 40  # of more than one element, which no GPU could hold
_MOST_ITEMS = {"mean": 2**16, "mode": 2**9}  # of a window, which one thread goes through


def variant_for(dtype: np.dtype[Any], factors: Shape, method: str) -> Variant | None:
    """Return the kernel, or None if the host should do the work."""
    if (kind := kind_of(dtype)) is None or math.prod(factors) > _MOST_ITEMS[method]:
        return None
    constants = ("UNIT", dtype.itemsize), ("KIND", KINDS.index(kind))
    return Variant("downsample", (*constants, ("MODE", int(method == "mode"))))


def plan_for(shape: Shape, factors: Shape) -> bytes:
    axes = [axis for axis in zip(shape, factors, strict=True) if axis[0] > 1]
    table = np.ones((2, _MAX_AXES), np.int64)
    table.T[: len(axes)] = axes[::-1]
    return np.int64(len(axes)).tobytes() + table.tobytes()

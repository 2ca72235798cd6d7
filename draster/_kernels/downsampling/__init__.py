"""Downsample an array in memory, with the values of `tensorstore.downsample`."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from draster._kernels import kernels_for
from draster._kernels.downsampling import reference
from draster._kernels.downsampling.reference import overhead_bytes
from draster._regions.box import Shape

__all__ = ["downsample", "overhead_bytes"]


def downsample(dst: Any, src: Any, factors: Shape, method: str, threads: int | None = 1) -> None:
    """Fill `dst` with one value for each window of `src`. The last on an axis may be partial."""
    kernels = kernels_for("cpu" if isinstance(src, np.ndarray) else "cuda")
    if method == "nearest" or math.prod(map(min, factors, src.shape)) <= 1:
        kernels.copy(dst, src[(*[slice(None, None, f) for f in factors], ...)], threads)
        return
    for parts in itertools.product(*map(_even_parts, src.shape, factors)):
        dst_index, src_index, window = zip(*parts, strict=True)
        reference.reduce(dst[dst_index], src[src_index], window, method)


def _even_parts(length: int, factor: int) -> list[tuple[slice, slice, int]]:
    """Cut an axis into its whole windows and its partial one: the result, source and window."""
    whole, rest = divmod(length, factor)
    parts = [(slice(whole), slice(whole * factor), factor)] if whole else []
    return parts + ([(slice(whole, None), slice(whole * factor, None), rest)] if rest else [])

"""Downsample an array in memory, with the values of `tensorstore.downsample`."""

from __future__ import annotations

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from draster._kernels import kernels_for
from draster._kernels import reference as numpy_kernels
from draster._kernels.cores import usable_cores
from draster._kernels.downsampling import compiled, reference
from draster._kernels.downsampling.reference import overhead_bytes
from draster._regions.box import Shape, ceil_div

__all__ = ["downsample", "overhead_bytes"]

_THREAD_BYTES = 2**22  # the least work that pays for starting a thread


def downsample(dst: Any, src: Any, factors: Shape, method: str, threads: int | None = 1) -> None:
    """Fill `dst` with one value for each window of `src`. The last on an axis may be partial.

    Both are NumPy arrays, or both CuPy arrays, of one dtype. `threads=None` means every core.
    """
    on_host = isinstance(src, np.ndarray)
    kernels = kernels_for("cpu" if on_host else "cuda")
    if dst.shape != tuple(map(ceil_div, src.shape, factors)) or dst.dtype != src.dtype:
        raise ValueError("expected a result with one value for each window")
    if method == "nearest" or math.prod(map(min, factors, src.shape)) <= 1:
        kernels.copy(dst, src[(*[slice(None, None, f) for f in factors], ...)], threads)
    elif not on_host:
        from draster._kernels.cuda import downsampling

        downsampling.downsample(dst, src, factors, method, on_host=downsample)
    elif (count := min(src.nbytes // _THREAD_BYTES, threads or usable_cores())) > 1:
        _in_threads(dst, src, factors, method, count)
    else:
        for parts in itertools.product(*map(_even_parts, src.shape, factors)):
            dst_index, src_index, window = zip(*parts, strict=True)
            arguments = dst[dst_index], src[src_index], window, method
            if math.prod(window) == 1:
                kernels.copy(*arguments[:2], 1)
            elif kernels is numpy_kernels or not compiled.reduce(*arguments):
                reference.reduce(*arguments)


def _even_parts(length: int, factor: int) -> list[tuple[slice, slice, int]]:
    """Cut an axis into its whole windows and its partial one: the result, source and window."""
    whole, rest = divmod(length, factor)
    parts = [(slice(whole), slice(whole * factor), factor)] if whole else []
    return parts + ([(slice(whole, None), slice(whole * factor, None), rest)] if rest else [])


def _in_threads(dst: np.ndarray, src: np.ndarray, factors: Shape, method: str, count: int) -> None:
    """Share out the first axis that divides about evenly."""
    axis = int(np.argmax(np.minimum(dst.shape, 8 * count)))
    step, before = ceil_div(dst.shape[axis], count), (slice(None),) * axis

    def share(start: int) -> None:
        windows = src[(*before, slice(start * factors[axis], (start + step) * factors[axis]))]
        downsample(dst[(*before, slice(start, start + step))], windows, factors, method)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(share, range(0, dst.shape[axis], step)))

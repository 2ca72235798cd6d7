"""Downsample a CuPy array on the current stream."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from draster._kernels.cuda.launching import address, contiguous, copy, kernel_of
from draster._kernels.cuda.memory import empty, uploaded
from draster._kernels.cuda_plans.downsampling import plan_for, variant_for
from draster._kernels.cuda_plans.loops import Variant
from draster._regions.box import Shape

_THREADS, _MAX_BLOCKS = 256, 2**16

OnHost = Callable[[np.ndarray, np.ndarray, Shape, str], None]


def downsample(dst: Any, src: Any, factors: Shape, method: str, on_host: OnHost) -> None:
    """Take the mean or mode of each window. `on_host` does what the kernel cannot."""
    if not src.flags.c_contiguous or address(src) % src.itemsize:
        src = contiguous(src)
    variant = variant_for(src.dtype, factors, method)
    if variant and _agrees(variant, src.dtype, method, on_host):
        out = dst if dst.flags.c_contiguous else empty(dst.shape, dst.dtype)
        _launch(variant, out, src, factors)
    else:
        on_host(result := np.empty(dst.shape, dst.dtype), src.get(), factors, method)
        out = uploaded(result)
    if out is not dst:
        copy(dst, out)


def _launch(variant: Variant, dst: Any, src: Any, factors: Shape) -> None:
    arguments = address(src), address(dst), dst.size, np.void(plan_for(src.shape, factors))
    kernel_of(variant)((min(dst.size // _THREADS + 1, _MAX_BLOCKS),), (_THREADS,), arguments)


@functools.cache
def _agrees(variant: Variant, dtype: np.dtype[Any], method: str, on_host: OnHost) -> bool:
    """Tell whether the kernel gives the host's values for a sample, and warn if not."""
    sample = (np.arange(5 * 7 * 9) ** 2 % 11 - 3).astype(dtype).reshape(5, 7, 9)
    on_host(expected := np.empty((3, 3, 5), dtype), sample, factors := (2, 3, 2), method)
    _launch(variant, out := empty(expected.shape, dtype), uploaded(sample), factors)
    if not (same := out.get().tobytes() == expected.tobytes()):
        message = f"the GPU's {method} of {dtype} differs from the CPU's, so the CPU is used"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return same

"""Cast CuPy arrays. CuPy's own casts lack float8, and flush subnormal floats to zero."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.launching import address, cast_region, contiguous, copy
from draster._kernels.cuda.memory import empty, uploaded
from draster._kernels.cuda_plans import conversions

_SINGLE = np.dtype(np.float32)


def convert(dst: Any, src: Any) -> None:
    """Do `dst[...] = src` for two views of one shape, which do not overlap."""
    if dst.dtype == src.dtype:
        copy(dst, src)
    elif conversions.cast(src.dtype, dst.dtype):
        out = dst if _is_aligned(dst) else empty(dst.shape, dst.dtype)
        src = src if _is_aligned(src) else contiguous(src)
        region = src.shape, src.strides, out.strides
        cast_region(*region, src.dtype, out.dtype, address(src), address(out))
        if out is not dst:
            copy(dst, out)
    elif _cupy_casts(src.dtype) and _cupy_casts(dst.dtype):
        cupy.copyto(dst, src, "unsafe")
    elif _cupy_casts(dst.dtype) and conversions.cast(src.dtype, _SINGLE):
        convert(dst, converted(src, _SINGLE))  # which holds every float8
    else:
        copy(dst, uploaded(contiguous(src).get().astype(dst.dtype)))


def converted(src: Any, dtype: np.dtype[Any]) -> Any:
    """Return a C-contiguous copy of `src` as `dtype`."""
    with src.device:
        convert(dst := empty(src.shape, dtype), src)
    return dst


def assign(dst: Any, src: Any, casting: Any) -> None:
    """Do as `numpy.copyto` does. `src` is on the GPU, or is one value."""
    if not isinstance(src, cupy.ndarray):
        if np.size(src) != 1:
            raise TypeError(
                "some of the arrays are on the GPU and some on the host; move them first"
            )
        np.copyto(item := np.empty((), dst.dtype), src, casting)
        if _cupy_casts(dst.dtype):
            cupy.copyto(dst, item)  # which uploads nothing
            return
        src = uploaded(item)
    np.copyto(np.empty(0, dst.dtype), np.empty(0, src.dtype), casting)  # raises if it is refused
    if cupy.may_share_memory(dst, src):
        src = contiguous(src)
    while src.ndim > dst.ndim and src.shape[0] == 1:
        src = src[0]
    convert(dst, cupy.broadcast_to(src, dst.shape))


def set_items(dst: Any, key: Any, value: Any) -> None:
    """Do `dst[key] = value`, which CuPy cannot for float8."""
    if not dst.dtype.name.startswith("float8"):
        dst[key] = value
    elif isinstance(value, cupy.ndarray):
        dst.view(np.uint8)[key] = converted(value, dst.dtype).view(np.uint8)
    else:
        dst.view(np.uint8)[key] = uploaded(np.array(value, dst.dtype).view(np.uint8))


def _is_aligned(array: Any) -> bool:
    return not array.nbytes or not math.gcd(address(array), *array.strides) % array.itemsize


def _cupy_casts(dtype: np.dtype[Any]) -> bool:
    return (
        dtype.name == "bfloat16"
        if dtype.isbuiltin == 2
        else dtype.isnative and dtype.kind in "biufc"
    )

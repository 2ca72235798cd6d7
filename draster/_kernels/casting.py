"""Cast whole arrays as NumPy does, by the kernels where that is quicker."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._kernels import kernels_for

_SMALL_ITEMS = 2**12  # NumPy casts these in the time that a kernel takes to start
_THREADS_BYTES = 2**23  # read and written
_VECTOR_TYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))


def is_real(dtype: np.dtype[Any]) -> bool:
    """Tell whether a dtype is boolean, an integer or a float: casts among those never fail."""
    return dtype.kind in "biuf" or (dtype.isbuiltin == 2 and "float" in dtype.name)


def casts_in_vectors(old: np.dtype[Any], new: np.dtype[Any]) -> bool:
    """Tell whether NumPy casts adjacent items about as fast as it copies them."""
    return old in _VECTOR_TYPES and new in _VECTOR_TYPES


def _suits_kernels(src: Any, dtype: np.dtype[Any], in_order: bool) -> bool:
    """With `in_order`, both sides are contiguous, and NumPy is as fast as one thread."""
    if not (isinstance(src, np.ndarray) and src.size > _SMALL_ITEMS):
        return False
    alone = src.size * (src.itemsize + dtype.itemsize) < _THREADS_BYTES
    if alone and in_order and casts_in_vectors(src.dtype, dtype):
        return False
    return is_real(src.dtype) and is_real(dtype)


def _suits_gpu_kernels(array: Any, dtype: np.dtype[Any]) -> bool:
    return not isinstance(array, np.ndarray) and all(
        is_real(each) or each.kind == "c" for each in (array.dtype, dtype)
    )


def cast_array(src: Any, dtype: np.dtype[Any], *, copy: bool) -> Any:
    """Cast a NumPy or CuPy array. With `copy`, the result is C-contiguous."""
    if _suits_gpu_kernels(src, dtype):
        from draster._kernels.cuda.casting import converted

        return converted(src, dtype) if copy or dtype != src.dtype else src
    order: Any = "C" if copy else "K"
    if not (_suits_kernels(src, dtype, src.flags.c_contiguous) and (copy or dtype != src.dtype)):
        return src.astype(dtype, order=order, copy=copy)
    if dtype == src.dtype:
        return kernels_for("cpu").contiguous(src)
    kernels_for("cpu").convert(dst := np.empty_like(src, dtype, order), src)
    return dst


def _in_order(dst: np.ndarray, src: Any) -> bool:
    alike = isinstance(src, np.ndarray) and src.shape == dst.shape and src.flags.forc
    return alike and dst.flags.forc and src.flags.c_contiguous == dst.flags.c_contiguous


def cast_into(dst: Any, src: Any, casting: Any) -> None:
    """Write a scalar, or an array of another dtype, into `dst`."""
    if (
        isinstance(dst, np.ndarray)
        and _suits_kernels(src, dst.dtype, _in_order(dst, src))
        and dst.size
        and src.ndim <= dst.ndim
        and np.can_cast(src.dtype, dst.dtype, casting)
        and not np.may_share_memory(dst, src)
    ):
        fitted = src if src.shape == dst.shape else np.broadcast_to(src, dst.shape)
        kernels_for("cpu").convert(dst, fitted)
    elif _suits_gpu_kernels(dst, getattr(src, "dtype", dst.dtype)):
        from draster._kernels.cuda.casting import assign

        assign(dst, src, casting)
    else:
        np.copyto(dst, src, casting=casting)

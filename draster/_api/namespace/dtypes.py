"""The standard's dtypes, which are NumPy's, and the functions that describe them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from draster._api.conversion.array_conversion import is_lazy, to_buffer, to_expr
from draster._api.conversion.dtypes import as_dtype
from draster._api.frameworks.lookup import framework_of
from draster._extras import is_instance

_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128"""
STANDARD = tuple(map(np.dtype, _NAMES.split()))


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype[Any]


def _dtype_of(item: Any) -> Any:
    """Return an array's dtype, or any other argument unchanged."""
    if is_lazy(item):
        return to_expr(item).dtype
    if isinstance(item, np.ndarray):
        return item.dtype
    if framework_of(item):
        return as_dtype(item.dtype)
    if isinstance(item, str) or is_instance(item, "torch", "dtype"):
        return as_dtype(item)
    foreign = hasattr(item, "__dlpack_device__") and not isinstance(item, type)
    return to_buffer(item).dtype if foreign else item


def can_cast(from_: Any, to: Any, /) -> bool:
    """Return whether every value of one dtype is also a value of the other."""
    return np.can_cast(_dtype_of(from_), as_dtype(to))


def finfo(type: Any, /) -> FloatInfo:
    """Return the limits of a floating-point dtype, bfloat16 and float8 included."""
    import ml_dtypes

    info = ml_dtypes.finfo(_dtype_of(type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make([info.bits, *limits, info.dtype])


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """Return the limits of an integer dtype."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Return whether `dtype` matches a dtype, a kind such as "integral", or a tuple of them."""
    if is_instance(dtype, "torch", "dtype"):
        dtype = as_dtype(dtype)
    if isinstance(dtype, np.dtype) and dtype.name.startswith(("bfloat16", "float8")):
        kinds = kind if isinstance(kind, tuple) else (kind,)
        return any(np.isdtype(np.float32, k) if isinstance(k, str) else dtype == k for k in kinds)
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """Return the dtype that arrays, dtypes and Python scalars promote to."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))

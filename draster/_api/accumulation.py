"""Accumulate floats of 16 bits or fewer in float32, since in bfloat16 256 + 1 is 256."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_TABLE = """
    add.accumulate add.reduce add.reduceat average cumprod cumsum cumulative_prod cumulative_sum
    dot einsum inner matmul matrix_norm mean multiply.accumulate multiply.reduce nancumprod
    nancumsum nanmean nanprod nanstd nansum nanvar norm prod std sum tensordot trace var vdot vecdot
    vector_norm"""
# These two add nothing up, but array-api-compat and dask lack them for bfloat16.
_ACCUMULATING = frozenset([*_TABLE.split(), "clip", "outer"])
# For bfloat16 and float8, NumPy itself works in a wider type here, and returns it.
_WIDENED_BY_NUMPY = {"matmul", "matrix_norm", "norm", "vecdot", "vector_norm"}


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= 2 and dtype.name.startswith(("float", "bfloat"))


def accumulates(name: str) -> bool:
    return _bare(name) in _ACCUMULATING


def narrow_result(
    name: str, library: str, dtypes: Sequence[np.dtype[Any]], options: Mapping[str, Any]
) -> np.dtype[Any] | None:
    """Return the dtype of the function's result, if it is too narrow to accumulate in."""
    asked = options.get("dtype")
    try:
        dtype = np.result_type(*dtypes) if asked is None else np.dtype(asked)
    except (TypeError, ValueError):  # the function itself has a rule, or an error, for these
        return None
    if asked is None and library == "numpy" and dtype != np.float16:
        return dtype if is_narrow(dtype) and _bare(name) not in _WIDENED_BY_NUMPY else None
    return dtype if is_narrow(dtype) else None


def widened(array: Any) -> Any:
    return array.astype(np.float32) if is_narrow(array.dtype) else array


def rounded(array: Any, dtype: np.dtype[Any]) -> Any:
    """Return `array` as `dtype`. Warn if it overflows, which float8's own cast keeps quiet."""
    if dtype.itemsize > 1:
        return array.astype(dtype)
    if hasattr(array, "map_blocks"):
        return array.map_blocks(rounded, dtype, dtype=dtype)
    result = array.astype(dtype)
    if (np.isfinite(array) & ~np.isfinite(result)).any():
        message = f"the result overflows {dtype}: cast the values to float32 first"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _bare(name: str) -> str:
    return name.removeprefix("numpy.").removeprefix("linalg.")

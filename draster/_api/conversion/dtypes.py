"""Read the name of a dtype, whichever library spells it."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._extras import is_instance


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Do as `numpy.dtype` does, but also for PyTorch's dtypes and for names such as "bfloat16"."""
    if is_instance(dtype, "torch", "dtype"):
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype.startswith(("bfloat16", "float8")):
        import ml_dtypes

        dtype = getattr(ml_dtypes, dtype, dtype)
    return np.dtype(dtype)


def optional_dtype(dtype: Any) -> np.dtype[Any] | None:
    return None if dtype is None else as_dtype(dtype)

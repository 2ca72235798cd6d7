"""Choose the kernel that converts items on the GPU, where one gives the same bits as the CPU."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._kernels.cuda_plans.loops import Variant

_UNSIGNED, _SIGNED, _FLOAT = 0, 16, 32
_ML_DTYPES = {"bfloat16": 48 + 2, "float8_e4m3fn": 64 + 1, "float8_e5m2": 80 + 1}
_LISTED = 4
_KEPT = struct.Struct(f"{2 + _LISTED}d")


class Conversion(NamedTuple):
    variant: Variant
    dropped: int = 0
    kept: bytes = bytes(_KEPT.size)

    def fused(self, copying: Variant) -> Variant:
        """Return the kernel that casts what it copies."""
        return Variant(copying.name, copying.constants + self.variant.constants)


@functools.lru_cache(maxsize=256)
def cast(old: np.dtype[Any], new: np.dtype[Any]) -> Conversion | None:
    """Return None for a float to an integer, whose overflow differs, and for the rarer types."""
    source, target = _type_of(old), _type_of(new)
    if source is None or target is None or old == new or source >= _FLOAT > target:
        return None
    if source < _FLOAT <= target and old.itemsize == 8:  # a double would round it once too often
        return None
    inexact = old.itemsize == 8 or (source < _FLOAT and old.itemsize == 4)
    if inexact and new.name in _ML_DTYPES:  # ml_dtypes may round once, not first to float32
        return None
    return Conversion(_variant(source, target, rounds=False))


def rounding(
    dtype: np.dtype[Any], dropped: int, listed: Sequence[Any], least: Any, most: Any
) -> Conversion | None:
    """Round away low bits, unless a value is or would become listed, or out of these bounds."""
    if (code := _type_of(dtype)) is None or dtype.itemsize == 1 or len(listed) > _LISTED:
        return None
    bounds = -math.inf if least is None else least, math.inf if most is None else most
    with np.errstate(all="ignore"):  # NumPy compares in the array's own type
        numbers = np.array([*bounds, *listed, *[math.nan] * (_LISTED - len(listed))]).astype(dtype)
    return Conversion(_variant(code, code, rounds=True), dropped, _KEPT.pack(*map(float, numbers)))


def _variant(source: int, target: int, *, rounds: bool) -> Variant:
    return Variant("convert", (("FROM", source), ("TO", target), ("ROUND", int(rounds))))


def _type_of(dtype: np.dtype[Any]) -> int | None:
    if dtype.isbuiltin == 2:  # a type from another package
        return _ML_DTYPES.get(dtype.name)
    kind = {"u": _UNSIGNED, "i": _SIGNED, "f": _FLOAT}.get(dtype.kind)
    return (
        kind + dtype.itemsize
        if kind is not None and dtype.isnative and dtype.itemsize <= 8
        else None
    )

"""Delegate the standard's searching, sorting, set and product functions, and `clip`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from draster._api.namespace.dispatch import binary, delegate, unary
from draster._api.namespace.lowering import lowered
from draster._kernels.taking import triangle


def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Limit each element to the range from `min` to `max`."""
    return delegate("clip", x, min, max)


@lowered()
def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    """Choose `x1` where `condition` holds, and `x2` elsewhere."""
    return delegate("where", condition, x1, x2)


def tensordot(x1: Any, x2: Any, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Any:
    """Return the sum of products over pairs of axes."""
    return delegate("tensordot", x1, x2, axes=axes)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Return the dot product of the vectors along an axis, the first conjugated."""
    return delegate("vecdot", x1, x2, axis=axis)


@lowered()
def tril(x: Any, /, *, k: int = 0) -> Any:
    """Return the matrices with zeros above diagonal `k`."""
    if type(x) is np.ndarray and (lower := triangle(x, k, upper=False)) is not None:
        return lower
    return delegate("tril", x, k=k)


@lowered()
def triu(x: Any, /, *, k: int = 0) -> Any:
    """Return the matrices with zeros below diagonal `k`."""
    if type(x) is np.ndarray and (upper := triangle(x, k, upper=True)) is not None:
        return upper
    return delegate("triu", x, k=k)


def searchsorted(
    x1: Any, x2: Any, /, *, side: Literal["left", "right"] = "left", sorter: Any = None
) -> Any:
    """Return where the elements of `x2` belong in the sorted `x1`."""
    return delegate("searchsorted", x1, x2, side=side, sorter=sorter)


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Return the indices that sort along an axis."""
    return delegate("argsort", x, axis=axis, descending=descending, stable=stable)


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    """Return the elements, sorted along an axis."""
    return delegate("sort", x, axis=axis, descending=descending, stable=stable)


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Any:
    """Return whether each element of `x1` occurs in `x2`."""
    return delegate("isin", x1, x2, invert=invert)


matmul = binary("matmul", "Return the matrix product.")
nonzero = unary("nonzero", "Return, for each axis, the indices of the elements that are not zero.")
unique_all = unary(
    "unique_all",
    "Return the distinct `values`, `indices`, `inverse_indices` and `counts`.",
)
unique_counts = unary("unique_counts", "Return the distinct `values`, with their `counts`.")
unique_inverse = unary(
    "unique_inverse", "Return the distinct `values`, with the `inverse_indices` that rebuild `x`."
)
unique_values = unary("unique_values", "Return the distinct values.")

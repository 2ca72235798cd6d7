"""The standard's searching, sorting and set functions."""

from __future__ import annotations

from typing import Any, Literal

from draster._api.namespace.dispatch import delegate, unary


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


nonzero = unary("nonzero", "Return, for each axis, the indices of the elements that are not zero.")
unique_all = unary(
    "unique_all",
    "Return the distinct `values`, with their `indices`, `inverse_indices` and `counts`.",
)
unique_counts = unary("unique_counts", "Return the distinct `values`, with their `counts`.")
unique_inverse = unary(
    "unique_inverse", "Return the distinct `values`, with the `inverse_indices` that rebuild `x`."
)
unique_values = unary("unique_values", "Return the distinct values.")

"""The standard's searching, sorting and set functions."""

from __future__ import annotations

from typing import Any, Literal

from draster._api.namespace.dispatch import delegate


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """Return the index of the first largest element."""
    return delegate("argmax", x, axis=axis, keepdims=keepdims)


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """Return the index of the first smallest element."""
    return delegate("argmin", x, axis=axis, keepdims=keepdims)


def nonzero(x: Any, /) -> tuple[Any, ...]:
    """Return, for each axis, the indices of the elements that are not zero."""
    return delegate("nonzero", x)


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


def unique_all(x: Any, /) -> Any:
    """Return the distinct `values`, with their `indices`, `inverse_indices` and `counts`."""
    return delegate("unique_all", x)


def unique_counts(x: Any, /) -> Any:
    """Return the distinct `values`, with their `counts`."""
    return delegate("unique_counts", x)


def unique_inverse(x: Any, /) -> Any:
    """Return the distinct `values`, with the `inverse_indices` that rebuild `x`."""
    return delegate("unique_inverse", x)


def unique_values(x: Any, /) -> Any:
    """Return the distinct values."""
    return delegate("unique_values", x)

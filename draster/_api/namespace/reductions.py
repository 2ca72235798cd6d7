"""The standard's statistical and utility functions.

A few also take NumPy's `dtype`, `ddof` or `out=None`, which xarray passes to any namespace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from draster._api.namespace.dispatch import delegate, published

Axes = int | tuple[int, ...]


def all(x: Any, /, *, axis: Axes | None = None, keepdims: bool = False, out: None = None) -> Any:
    """Return whether every element is true."""
    if out is not None:
        raise TypeError("`out` is not supported")
    return delegate("all", x, axis=axis, keepdims=keepdims)


def any(x: Any, /, *, axis: Axes | None = None, keepdims: bool = False, out: None = None) -> Any:
    """Return whether some element is true."""
    if out is not None:
        raise TypeError("`out` is not supported")
    return delegate("any", x, axis=axis, keepdims=keepdims)


def mean(x: Any, /, *, axis: Axes | None = None, keepdims: bool = False, dtype: Any = None) -> Any:
    """Return the arithmetic mean."""
    return delegate("mean", x, axis=axis, dtype=dtype, keepdims=keepdims)


def sum(x: Any, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """Return the sum of the elements."""
    return delegate("sum", x, axis=axis, dtype=dtype, keepdims=keepdims)


def prod(x: Any, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """Return the product of the elements."""
    return delegate("prod", x, axis=axis, dtype=dtype, keepdims=keepdims)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Return the running sums along an axis."""
    return delegate("cumulative_sum", x, axis=axis, dtype=dtype, include_initial=include_initial)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Return the running products along an axis."""
    return delegate("cumulative_prod", x, axis=axis, dtype=dtype, include_initial=include_initial)


def diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    """Return the differences between neighbours along an axis, taken `n` times."""
    ends = {"prepend": prepend, "append": append}
    given = {name: end for name, end in ends.items() if end is not None}
    return delegate("diff", x, axis=axis, n=n, **given)


def _spread(name: str, doc: str) -> Callable[..., Any]:
    def function(
        x: Any,
        /,
        *,
        axis: Axes | None = None,
        correction: float = 0.0,
        keepdims: bool = False,
        ddof: float | None = None,
        dtype: Any = None,
    ) -> Any:
        correction = ddof or correction
        return delegate(name, x, axis=axis, correction=correction, dtype=dtype, keepdims=keepdims)

    return published(function, name, doc)


def _reduction(name: str, doc: str) -> Callable[..., Any]:
    def function(x: Any, /, *, axis: Axes | None = None, keepdims: bool = False) -> Any:
        return delegate(name, x, axis=axis, keepdims=keepdims)

    return published(function, name, doc)


std = _spread("std", "Return the standard deviation. `ddof` is NumPy's name for `correction`.")
var = _spread("var", "Return the variance. `ddof` is NumPy's name for `correction`.")
count_nonzero = _reduction("count_nonzero", "Return how many elements are not zero.")
max = _reduction("max", "Return the largest element.")
min = _reduction("min", "Return the smallest element.")
argmax = _reduction("argmax", "Return the index of the first largest element.")
argmin = _reduction("argmin", "Return the index of the first smallest element.")

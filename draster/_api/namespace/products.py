"""The linear algebra of the standard's main namespace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from draster._api.namespace.dispatch import delegate


def matmul(x1: Any, x2: Any, /) -> Any:
    """Return the matrix product."""
    return delegate("matmul", x1, x2)


def tensordot(x1: Any, x2: Any, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Any:
    """Return the sum of products over pairs of axes."""
    return delegate("tensordot", x1, x2, axes=axes)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Return the dot product of the vectors along an axis, the first conjugated."""
    return delegate("vecdot", x1, x2, axis=axis)


def tril(x: Any, /, *, k: int = 0) -> Any:
    """Return the matrices with zeros above diagonal `k`."""
    return delegate("tril", x, k=k)


def triu(x: Any, /, *, k: int = 0) -> Any:
    """Return the matrices with zeros below diagonal `k`."""
    return delegate("triu", x, k=k)

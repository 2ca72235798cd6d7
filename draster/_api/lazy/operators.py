"""Make the array's operators, each of which calls one of the array API standard's functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from draster._api.conversion.array_conversion import is_lazy

A = TypeVar("A")
_PLAIN = int | float | complex | str | bytes | list | tuple | np.generic


def _defers_to(other: Any) -> bool:
    """Tell whether `other` must wrap the result itself, as xarray's objects do."""
    return not (isinstance(other, _PLAIN) or hasattr(other, "__dlpack_device__") or is_lazy(other))


def unary(name: str) -> Callable[[A], A]:
    def method(self: Any, /) -> Any:
        return self._call(name, self)

    return method


def binary(name: str) -> Callable[[A, Any], A]:
    def method(self: Any, other: Any, /) -> Any:
        return NotImplemented if _defers_to(other) else self._call(name, self, other)

    return method


def arithmetic(
    name: str,
) -> tuple[Callable[[A, Any], A], Callable[[A, Any], A], Callable[[A, Any], A]]:
    """Return an operator's plain, reflected and in-place methods."""

    def reflected(self: Any, other: Any, /) -> Any:
        return NotImplemented if _defers_to(other) else self._call(name, other, self)

    def in_place(self: Any, other: Any, /) -> Any:
        return NotImplemented if _defers_to(other) else self._become(self._call(name, self, other))

    return binary(name), reflected, in_place


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, axis: Any = None, **options: Any) -> Any:
        return function(self, axis, **options)

    return method

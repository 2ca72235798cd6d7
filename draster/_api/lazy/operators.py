"""Python's operators, each as one of the standard's functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

A = TypeVar("A")


def _apply(name: str, *operands: Any) -> Any:
    from draster._api.delegation import delegate

    return delegate(name, *operands)


def _defers_to(other: Any) -> bool:
    """Whether `other` is no plain array or scalar: xarray's objects, say, must wrap the result."""
    from draster._api.conversion.array_conversion import is_lazy

    plain = int | float | complex | str | bytes | list | tuple | np.generic
    return not (isinstance(other, plain) or hasattr(other, "__dlpack_device__") or is_lazy(other))


def _unary(name: str) -> Callable[[A], A]:
    def method(self: A, /) -> A:
        return _apply(name, self)

    return method


def _binary(name: str) -> Callable[[A, Any], A]:
    def method(self: A, other: Any, /) -> A:
        return NotImplemented if _defers_to(other) else _apply(name, self, other)

    return method


def _reflected(name: str) -> Callable[[A, Any], A]:
    def method(self: A, other: Any, /) -> A:
        return NotImplemented if _defers_to(other) else _apply(name, other, self)

    return method


def _in_place(name: str) -> Callable[[A, Any], A]:
    def method(self: Any, other: Any, /) -> Any:
        return NotImplemented if _defers_to(other) else self._become(_apply(name, self, other))

    return method


class Operators:
    """In-place operators need a `_become` method, which takes the result's values."""

    __abs__ = _unary("abs")
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __invert__ = _unary("bitwise_invert")

    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")

    __add__ = _binary("add")
    __sub__ = _binary("subtract")
    __mul__ = _binary("multiply")
    __truediv__ = _binary("divide")
    __floordiv__ = _binary("floor_divide")
    __mod__ = _binary("remainder")
    __pow__ = _binary("pow")
    __matmul__ = _binary("matmul")
    __and__ = _binary("bitwise_and")
    __or__ = _binary("bitwise_or")
    __xor__ = _binary("bitwise_xor")
    __lshift__ = _binary("bitwise_left_shift")
    __rshift__ = _binary("bitwise_right_shift")

    __radd__ = _reflected("add")
    __rsub__ = _reflected("subtract")
    __rmul__ = _reflected("multiply")
    __rtruediv__ = _reflected("divide")
    __rfloordiv__ = _reflected("floor_divide")
    __rmod__ = _reflected("remainder")
    __rpow__ = _reflected("pow")
    __rmatmul__ = _reflected("matmul")
    __rand__ = _reflected("bitwise_and")
    __ror__ = _reflected("bitwise_or")
    __rxor__ = _reflected("bitwise_xor")
    __rlshift__ = _reflected("bitwise_left_shift")
    __rrshift__ = _reflected("bitwise_right_shift")

    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("pow")
    __imatmul__ = _in_place("matmul")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__ = _in_place("bitwise_left_shift")
    __irshift__ = _in_place("bitwise_right_shift")

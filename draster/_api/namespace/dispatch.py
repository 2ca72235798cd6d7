"""Run a function eagerly or lazily, and return the kind of array that it was given."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from draster._api import delegation
from draster._api.conversion.array_conversion import (
    common_device,
    from_buffer,
    is_dask,
    is_lazy,
    to_buffer,
    to_expr,
)
from draster._api.conversion.dtypes import as_dtype
from draster._api.conversion.streams import on_callers_stream
from draster._api.conversion.tracking import uncompiled
from draster._api.frameworks.lookup import framework_of
from draster._api.lazy.array import Array
from draster._api.namespace.lowering import lowered
from draster._expr import build
from draster._expr.materialize import empty_on, materialize
from draster._expr.nodes import Expr
from draster._expr.replay import replayed
from draster._extras import is_instance
from draster._storage.memory import device_of

F = TypeVar("F", bound=Callable[..., Any])


def apply(operation: Callable[..., Expr], *arrays: Any, key: Any = None) -> Any:
    """Call `operation` on the arrays' expressions, and return the kind of array that came in.

    `key` names the operation, with all its other arguments, so that an eager call can be replayed.
    """
    if not any(map(is_lazy, arrays)):
        with on_callers_stream(arrays):
            buffers = [to_buffer(array) for array in arrays]
            device = common_device(buffers)
            if key is not None and buffers:
                return from_buffer(replayed(operation, key, buffers, device), arrays[0])
            result = materialize(operation(*map(build.from_array, buffers)), device)
            return from_buffer(result, arrays[0])
    return lazy_result(operation(*map(to_expr, arrays)), arrays)


def new_result(like: Any, buffer: Any, shape: Sequence[int]) -> tuple[Any, Callable[[], Any]]:
    """Return memory like `buffer` to fill, and a function that then gives it the kind of `like`.

    A tensor's memory is PyTorch's own.
    """
    if is_instance(like, "torch", "Tensor"):
        tensor = like.new_empty(shape)
        return to_buffer(tensor), lambda: tensor
    out = empty_on(device_of(buffer), tuple(shape), buffer.dtype)
    return out, lambda: from_buffer(out, like)


def lazy_result(expr: Expr, arrays: Sequence[Any]) -> Any:
    if any(map(is_dask, arrays)) and not any(isinstance(array, Array) for array in arrays):
        return Array(expr).to_dask()
    return Array(expr)


def delegate(name: str, *args: Any, **options: Any) -> Any:
    """Call the array API standard's function `name` in NumPy, CuPy, dask.array or traced JAX."""
    if options.get("dtype") is not None:
        options["dtype"] = as_dtype(options["dtype"])
    call = delegation.call_by_name
    if any(map(framework_of, args)):
        if any(is_instance(x, "jax.core", "Tracer") for x in args):
            given = {key: value for key, value in options.items() if value is not None}
            return operator.attrgetter(name)(sys.modules["jax.numpy"])(*args, **given)
        call = uncompiled(call)
    return call(Array, name, args, options)


def published(function: F, name: str, doc: str = "") -> F:
    """Give `function` a public name, such as "linalg.det". With no `doc`, it is elementwise."""
    function.__module__, _, function.__name__ = f"draster.{name}".rpartition(".")
    function.__qualname__ = function.__name__
    function.__doc__ = doc or f"Apply the array API standard's `{name}` to each element."
    return function


def unary(name: str, doc: str = "") -> Callable[[Any], Any]:
    def function(x: Any, /) -> Any:
        return delegate(name, x)

    published(function, name, doc)
    # These two are views, which autograd must know of.
    return lowered()(function) if name in ("real", "imag") else function


def binary(name: str, doc: str = "") -> Callable[[Any, Any], Any]:
    def function(x1: Any, x2: Any, /) -> Any:
        return delegate(name, x1, x2)

    return published(function, name, doc)

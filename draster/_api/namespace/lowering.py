"""Send calls on PyTorch and JAX arrays to `_api/frameworks`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from draster._api.conversion.dtypes import as_dtype
from draster._api.conversion.tracking import TrackedError
from draster._api.frameworks.lookup import framework_of, module_for
from draster._api.lazy.array import Array
from draster._expr import build
from draster._extras import is_instance

F = TypeVar("F", bound=Callable[..., Any])

_REFUSALS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def lowered(
    composition: Callable[..., Any] | None = None, *, lists: bool = False, writes: bool = False
) -> Callable[[F], F]:
    """Make a function call its namesake in the framework of its first argument.

    A `composition` is called instead, with the framework first. With `lists`, that argument may
    be a list of arrays; with `writes`, it is a destination. The function's own body serves other
    arrays, and untracked ones that the framework refuses, such as a dtype that it cannot flip.
    """

    def decorate(function: F) -> F:
        name = function.__name__

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if not args:  # an array that may be passed by name
                if (first := function.__code__.co_varnames[0]) in options and _by_name(function):
                    return call(options.pop(first), **options)
                return function(**options)
            x = args[0]
            while lists and isinstance(x, (list, tuple)) and x:
                x = x[0]
            module = "" if type(x) is np.ndarray else module_for(type(x))
            if not module:
                try:
                    return function(*args, **options)
                except TrackedError as error:
                    if is_instance(error.array, "torch.fx", "Proxy"):  # it has no shape yet
                        return error.array.tracer.create_proxy("call_function", call, args, options)
                    if writes:
                        raise
                    args = _joining(error, args, lists)
                return call(*args, **options)
            xp = sys.modules[module]
            try:
                if composition is None:
                    return xp.finished(getattr(xp, name)(*args, **options), x)
                return xp.finished(composition(xp, *args, **options), x)
            except _REFUSALS as error:
                if xp.is_final(error):
                    raise
                refusal = error
            try:
                return xp.adopted(_unlowered(function, refusal, args, options, writes), x)
            finally:
                del refusal  # whose traceback would keep the callers' tensors alive

        # torch.compile limits how often it compiles one code object.
        call.__code__ = call.__code__.replace(co_name=name)  # type: ignore[attr-defined]
        return cast(F, call)

    return decorate


def _by_name(function: Any) -> bool:
    return function.__code__.co_argcount > 0 and not function.__code__.co_posonlyargcount


def _joining(error: TrackedError, args: tuple[Any, ...], lists: bool) -> tuple[Any, ...]:
    """Hand the first argument to the framework that tracks a later one."""
    xp = framework_of(error.array)
    if lists:
        return _each(lambda x: xp.asarray(x, error.array), args[0]), *args[1:]
    return xp.asarray(args[0], error.array), *args[1:]


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value)


def _unlowered(function: Any, refusal: Exception, args: Any, options: Any, writes: bool) -> Any:
    """Raise the error that any other array would get, or do what the framework could not."""
    with contextlib.suppress(TrackedError, ImportError):  # a tensor on a GPU may lack CuPy
        return function(*args, **options)
    if not writes:
        try:
            stand_in = _each(_stand_in, args[0])
        except (TypeError, ValueError):
            raise refusal from None
        with contextlib.suppress(TrackedError, ImportError):
            function(stand_in, *args[1:], **options)
    raise refusal


def _stand_in(x: Any) -> Any:
    """Return a lazy array like `x`, which checks arguments and moves nothing."""
    if framework_of(x) is None:
        return x
    return Array(build.full(tuple(map(int, x.shape)), None, as_dtype(x.dtype)))

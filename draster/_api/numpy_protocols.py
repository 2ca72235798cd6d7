"""Run NumPy's functions on lazy arrays, through `__array_function__` and `__array_ufunc__`."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from draster._api.accumulation import accumulates
from draster._api.conversion.array_conversion import is_lazy, to_expr
from draster._api.delegation import Strategy, call
from draster._api.handle import Handle
from draster._expr import ops

# draster's own versions of NumPy's functions. They are built on the array class, which imports this
# module, so `namespace.numpy_functions` registers them, as NumPy's guide to the protocol does.
MOVES: dict[Any, Callable[..., Any]] = {}
# NumPy's functions that are elementwise, though they are not ufuncs.
_ELEMENTWISE = {np.around, np.clip, np.imag, np.isclose, np.nan_to_num, np.real, np.round, np.where}


def array_function(
    array_type: type[Handle],
    function: Callable[..., Any],
    types: Sequence[type],
    args: Any,
    kwargs: Mapping[str, Any],
) -> Any:
    if not all(map(_is_plain, types)):
        return NotImplemented
    names = _positional_names(function)
    args, kwargs = _by_keyword_from("out", names, args, kwargs)
    if function is np.nan_to_num and not kwargs.pop("copy", True):
        kwargs["out"] = args[0]
    if (out := kwargs.pop("out", None)) is not None:
        return _written(out, array_function(array_type, function, types, args, kwargs))
    if move := MOVES.get(function):
        return move(*args, **kwargs)
    if accumulates(function.__name__):
        args, kwargs = _by_keyword_from("dtype", names, args, kwargs)
    if function in _ELEMENTWISE and (function is not np.where or len(args) == 3):
        strategy = Strategy.FUSED
    else:
        # For a function that it lacks, dask would load the operands however large they are.
        strategy = Strategy.DASK if _in_dask(function) else Strategy.LOADED
    result = call(
        array_type, f"numpy.{function.__name__}", lambda library: function, strategy, args, kwargs
    )
    lone = function is np.gradient and isinstance(result, list | tuple) and len(result) == 1
    return result[0] if lone else result  # dask's is a list even for one axis


def array_ufunc(
    array_type: type[Handle], ufunc: np.ufunc, method: str, args: Any, kwargs: Mapping[str, Any]
) -> Any:
    kwargs = dict(kwargs)
    outs = kwargs.pop("out", None) or ()
    if not all(_is_plain(type(x)) for x in (*args, *outs) if hasattr(x, "__array_ufunc__")):
        return NotImplemented
    if method == "at":
        raise TypeError(f"{ufunc.__name__}.at cannot change a lazy array; use x[key] = value")
    mask = kwargs.pop("where", True) if outs and method == "__call__" else True
    if method != "__call__" or "where" in kwargs or (ufunc.signature and ufunc is not np.matmul):
        strategy = Strategy.LOADED
    else:
        strategy = Strategy.FUSED if ufunc.nout == 1 and not ufunc.signature else Strategy.DASK
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    result = call(array_type, f"numpy.{name}", lambda library: function, strategy, args, kwargs)
    if not outs:
        return result
    if len(outs) == 1:
        return _written(outs[0], result, mask)
    return tuple(
        r if o is None else _written(o, r, mask) for o, r in zip(outs, result, strict=True)
    )


def _by_keyword_from(
    first: str, names: list[str], args: Any, kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Turn the positional argument `first`, and those after it, into keywords."""
    place = names.index(first) if first in names else len(args)
    return args[:place], {**dict(zip(names[place:], args[place:], strict=False)), **kwargs}


def _is_plain(kind: type) -> bool:
    """Return whether this type is an operand, and not a wrapper with a protocol of its own."""
    return (
        issubclass(kind, Handle | np.generic | np.memmap)
        or kind is np.ndarray
        or kind.__module__.partition(".")[0] in ("cupy", "dask")
    )


@functools.cache
def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some that are written in C have no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@functools.cache
def _in_dask(function: Callable[..., Any]) -> bool:
    if function is np.percentile:  # dask's is an estimate
        return False
    return function.__module__ == "numpy" and hasattr(
        importlib.import_module("dask.array"), function.__name__
    )


def _written(out: Any, result: Any, mask: Any = True) -> Any:
    if isinstance(out, Handle):
        lazy: Any = out
        result = result if mask is True else np.where(mask, result, lazy)
        return lazy._become(Handle(ops.broadcast_to(to_expr(result), lazy.shape)))
    result, mask = (np.asarray(x) if is_lazy(x) else x for x in (result, mask))
    np.copyto(out, result, where=mask)
    return out

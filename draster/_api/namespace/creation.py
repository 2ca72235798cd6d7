"""Create and cast lazy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from draster._api.conversion import values
from draster._api.conversion.array_conversion import (
    check_is_array,
    from_buffer,
    is_dask,
    is_lazy,
    is_lazy_list,
    to_buffer,
    to_expr,
)
from draster._api.conversion.dtypes import as_dtype, optional_dtype
from draster._api.conversion.tracking import check_untracked
from draster._api.formulas import layout_of
from draster._api.frameworks import composed
from draster._api.frameworks.lookup import framework_of
from draster._api.lazy import casting
from draster._api.lazy.array import Array
from draster._api.namespace.dispatch import apply, published
from draster._api.namespace.lowering import lowered
from draster._expr import build, ops
from draster._expr.materialize import device_of
from draster._expr.nodes import Expr
from draster._extras import is_instance
from draster._kernels import checked_device
from draster._kernels.casting import cast_array

Extents = int | Sequence[int]


def asarray(
    obj: Any, /, *, dtype: Any = None, device: str | None = None, copy: bool | None = None
) -> Array:
    """Wrap an in-memory, memory-mapped, Zarr, h5py, TensorStore or dask array. Reads nothing.

    A wrapped array is read when the result is evaluated, so later changes to it show; with
    `copy=True`, one in memory is copied now. A list of stored arrays is stacked; scalars and other
    lists are converted as by NumPy.
    """
    dtype = optional_dtype(dtype)
    if is_instance(obj, "xarray", "DataArray"):
        obj = obj.data
    if not (is_lazy(obj) or is_lazy_list(obj) or hasattr(obj, "__dlpack_device__")):
        check_is_array(obj)
        check_untracked(obj)
        obj, copy = np.asarray(obj, dtype, copy=copy), None
    array = obj if isinstance(obj, Array) else Array(to_expr(obj))
    cast = dtype is not None and array.dtype != dtype
    if copy is False and (cast or checked_device(device) not in (None, array.device)):
        raise ValueError("another dtype or device needs a copy, and copy=False forbids one")
    if cast:
        array = astype(array, dtype)
    if copy:
        array = Array(values.snapshot(array._expr))
    return array if device is None else array.to_device(device)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """Wrap any array that has `__dlpack__`, sharing its memory."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"a {type(x).__name__} has no __dlpack__; try draster.asarray")
    if copy is False and checked_device(device) not in (None, asarray(x).device):
        raise BufferError("another device needs a copy, and copy=False forbids one")
    return asarray(x if isinstance(x, Array) else to_buffer(x), device=device, copy=copy)


@lowered()
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Any:
    """Cast to `dtype`. A lazy array is cast as each block is read."""
    dtype = as_dtype(dtype)
    if not is_lazy(x):
        buffer = to_buffer(x)
        if checked_device(device) is not None:
            buffer = values.load(
                build.from_array(buffer), "moving this array", checked_device(device)
            )
        return from_buffer(cast_array(buffer, np.dtype(dtype), copy=copy), x)
    result = casting.astype(Array, x, dtype, copy=copy)
    if is_dask(x):
        return result.to_dask()
    return result.to_device(device) if device else result


def _constant(shape: Extents, value: Any, dtype: Any, device: Any) -> Array:
    """Return one value, which takes no memory however large the shape."""
    dtype = as_dtype(dtype)
    item = np.zeros((), dtype) if value is None else np.full((), value, dtype)
    return Array(ops.broadcast_to(asarray(item, device=device)._expr, shape))


def full(shape: Extents, fill_value: Any, *, dtype: Any = None, device: str | None = None) -> Array:
    """Return one value, repeated. Like every constant array, it takes no memory."""
    dtype = np.asarray(fill_value).dtype if dtype is None else dtype
    return _constant(shape, fill_value, dtype, device)


def _constant_like(x: Any, value: Any, dtype: Any, device: Any) -> Any:
    def operation(expr: Expr) -> Expr:
        kind = expr.dtype if dtype is None else dtype
        constant = _constant(expr.shape, value, kind, device or device_of(expr))._expr
        return constant.with_metadata(layout_of(expr))

    return apply(operation, x)


@lowered()
def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: str | None = None) -> Any:
    """Return one value, with the shape, dtype and kind of `x`."""
    return _constant_like(x, fill_value, dtype, device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
) -> Array:
    """Return values from `start` up to `stop`, `step` apart, in memory."""
    return asarray(np.arange(start, stop, step, dtype=optional_dtype(dtype)), device=device)  # type: ignore[arg-type]


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    """Return `num` evenly spaced values from `start` to `stop`, in memory."""
    return asarray(
        np.linspace(start, stop, num, endpoint, dtype=optional_dtype(dtype)), device=device
    )


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: str | None = None,
) -> Array:
    """Return a matrix with ones on diagonal `k`, in memory."""
    return asarray(np.eye(n_rows, n_cols, k, as_dtype(dtype)), device=device)


@lowered(composed.meshgrid)
def meshgrid(*arrays: Any, indexing: Literal["xy", "ij"] = "xy") -> tuple[Any, ...]:
    """Return coordinate arrays from coordinate vectors. Each is of its vector's kind."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [to_expr(arrays[number]).size for number in axes]

    def spread(array: Any, axis: int) -> Any:
        upright = [n if a == axis else 1 for a, n in enumerate(shape)]
        return apply(lambda e: ops.broadcast_to(ops.reshape(e, upright), shape), array)

    return tuple(map(spread, arrays, axes))


def _filled(name: str, value: Any, doc: str) -> Callable[..., Array]:
    def function(shape: Extents, *, dtype: Any = None, device: str | None = None) -> Array:
        return _constant(shape, value, dtype, device)

    return published(function, name, doc)


def _filled_like(name: str, value: Any, doc: str) -> Callable[..., Any]:
    def function(x: Any, /, *, dtype: Any = None, device: str | None = None) -> Any:
        if framework_of(x):
            return full_like(x, value or 0, dtype=dtype, device=device)
        return _constant_like(x, value, dtype, device)

    return published(function, name, doc)


zeros = _filled("zeros", None, "Return zeros. Like every constant array, it takes no memory.")
ones = _filled("ones", 1, "Return ones. Like every constant array, it takes no memory.")
empty = _filled("empty", None, "Return an array whose values are not to be relied on.")
zeros_like = _filled_like(
    "zeros_like", None, "Return zeros, with the shape, dtype and kind of `x`."
)
ones_like = _filled_like("ones_like", 1, "Return ones, with the shape, dtype and kind of `x`.")
empty_like = _filled_like("empty_like", None, "Return arbitrary values, in an array like `x`.")

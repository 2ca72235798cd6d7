"""What goes in comes out: turning any kind of array into an expression, and results back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from draster._api.array import Array
from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr
from draster._storage.memory import check_dtype, device_of


def is_instance(obj: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: an object of a class implies that its module is loaded."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def is_dask(obj: Any) -> bool:
    return is_instance(obj, "dask.array", "Array")


def is_lazy(obj: Any) -> bool:
    """Whether rearranging `obj` gives a lazy result."""
    if isinstance(obj, np.ndarray):
        return False
    return (
        isinstance(obj, Array)
        or is_dask(obj)
        or is_instance(obj, "zarr", "Array")
        or is_instance(obj, "h5py", "Dataset")
        or is_instance(obj, "tensorstore", "TensorStore")
    )


def to_buffer(obj: Any) -> Any:
    """An eager array as a NumPy or CuPy array, sharing its memory."""
    if type(obj) is not np.ndarray and not is_instance(obj, "cupy", "ndarray"):
        if is_instance(obj, "numpy.ma", "MaskedArray"):
            raise TypeError("masked arrays are not supported: pass `.filled()`, or data and mask")
        obj = np.asarray(obj)
    check_dtype(obj.dtype)
    return obj


def from_buffer(result: Any, like: Any) -> Any:
    """A NumPy or CuPy result as the kind of array that `like` is."""
    return result


def to_expr(obj: Any) -> Expr:
    """Any array as an expression. Reads nothing."""
    if isinstance(obj, Array):
        return obj._expr
    if is_dask(obj):
        from draster.scheduling.arrays import from_dask

        return from_dask(obj)
    if isinstance(obj, np.memmap) or is_lazy(obj):
        from draster._storage.wrap import wrap_stored

        if (source := wrap_stored(obj)) is not None:
            return build.from_source(source)
    return build.from_array(to_buffer(obj))


def apply(operation: Callable[..., Expr], *arrays: Any) -> Any:
    """Call `operation` on the arrays' expressions, and return the kind of array that came in."""
    if not any(map(is_lazy, arrays)):
        buffers = [to_buffer(array) for array in arrays]
        device = common_device(buffers)
        result = materialize(operation(*map(build.from_array, buffers)), device)
        return from_buffer(result, arrays[0])
    return lazy_result(operation(*map(to_expr, arrays)), arrays)


def lazy_result(expr: Expr, arrays: Sequence[Any]) -> Any:
    if any(map(is_dask, arrays)) and not any(isinstance(array, Array) for array in arrays):
        return Array(expr).to_dask()
    return Array(expr)


def common_device(buffers: Sequence[Any]) -> Any:
    devices = set(map(device_of, buffers)) or {"cpu"}
    if len(devices) > 1:
        raise TypeError("some of the arrays are on the GPU and some on the host; move them first")
    return devices.pop()

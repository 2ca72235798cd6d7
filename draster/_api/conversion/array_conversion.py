"""Convert any kind of array to an expression or a buffer, and results back to that kind."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from draster._api.conversion import values
from draster._api.conversion.dlpack import export_array, import_array
from draster._api.conversion.tracking import check_untracked
from draster._api.datasets.attribute_checks import check_joinable
from draster._api.handle import Handle
from draster._expr import build, ops
from draster._expr.nodes import Expr
from draster._extras import is_instance
from draster._storage.memory import check_dtype, device_of


def is_dask(obj: Any) -> bool:
    # With dask's query planning on, these are two classes.
    return is_instance(obj, "dask.array", "Array") or is_instance(obj, "dask.array.core", "Array")


def is_lazy(obj: Any) -> bool:
    """Return whether rearranging `obj` gives a lazy result."""
    if isinstance(obj, np.ndarray) or type(obj).__module__ == "cupy":
        return False
    return (
        isinstance(obj, Handle)
        or is_dask(obj)
        or is_instance(obj, "zarr", "Array")
        or is_instance(obj, "h5py", "Dataset")
        or is_instance(obj, "tensorstore", "TensorStore")
    )


def is_lazy_list(obj: Any) -> bool:
    """Return whether `obj` lists stored arrays, all of which NumPy would load to convert it."""
    if not isinstance(obj, list | tuple):
        return False
    one_of_each = dict(zip(map(type, obj), obj, strict=True)).values()
    return any(is_lazy(item) or isinstance(item, np.memmap) for item in one_of_each)


def check_is_array(obj: Any) -> None:
    """Raise `TypeError` for what NumPy would convert wrongly, or only by loading it."""
    if isinstance(obj, os.PathLike):
        raise TypeError(f"{obj} is a path and not an array: use draster.open")
    if isinstance(obj, Mapping) or is_instance(obj, "zarr", "Group"):
        raise TypeError(f"this {type(obj).__name__} is a group and not an array: pick one by name")
    if type(obj).__module__.startswith("xarray") and getattr(obj, "chunks", None):
        raise TypeError("this xarray object is lazy, and would be loaded: pass its `.data`")


def to_buffer(obj: Any) -> Any:
    """Return an eager array as a NumPy or CuPy array that shares its memory."""
    if type(obj) is not np.ndarray and not is_instance(obj, "cupy", "ndarray"):
        if is_instance(obj, "numpy.ma", "MaskedArray"):
            raise TypeError("masked arrays are not supported: pass `.filled()`, or data and mask")
        if _is_foreign(obj):
            obj = import_array(obj)
        else:
            check_untracked(obj)
            check_is_array(obj)
            obj = np.asarray(obj)
    check_dtype(obj.dtype)
    return obj


def from_buffer(result: Any, like: Any) -> Any:
    """Convert a NumPy or CuPy result to the type of `like`."""
    return export_array(result, like) if _is_foreign(like) else result


def _is_foreign(obj: Any) -> bool:
    """Return whether `obj` is another library's array, to be reached through DLPack."""
    return (
        not isinstance(obj, (np.ndarray, Handle))
        and hasattr(obj, "__dlpack_device__")
        and not is_instance(obj, "cupy", "ndarray")
    )


def on_host(indices: Any) -> Any:
    """Load any kind of index array into NumPy. Other indices are returned unchanged."""
    if is_lazy(indices):
        return values.load_copy(to_expr(indices), "turning this array into NumPy", "cpu")
    if not hasattr(indices, "__dlpack_device__"):
        check_untracked(indices)
        return indices
    buffer = to_buffer(indices)
    return buffer if device_of(buffer) == "cpu" else buffer.get()


def as_integers(indices: Any, buffer: Any, what: str) -> Any:
    """Return indices or counts as int64 on the host, unless they and `buffer` are on the GPU."""
    if type(indices) is not np.ndarray:
        if not is_lazy(indices) and hasattr(indices, "__dlpack_device__"):
            indices = to_buffer(indices)
            if device_of(indices) == device_of(buffer) == "cuda" and indices.dtype.kind in "biu":
                return indices
        indices = on_host(indices)
    return ops.integers(indices, what)


def key_on_host(key: Any) -> tuple[Any, ...]:
    return tuple(map(on_host, key if isinstance(key, tuple) else (key,)))


def to_expr(obj: Any) -> Expr:
    """Wrap any array in an expression, without reading it."""
    if isinstance(obj, Handle):
        return obj._expr
    if is_dask(obj):
        from draster.scheduling.graphs.arrays import from_dask

        return from_dask(obj)
    if is_lazy_list(obj):
        exprs = list(map(to_expr, obj))
        check_joinable(exprs)
        return ops.stack(exprs)
    if isinstance(obj, np.memmap) or is_lazy(obj):
        from draster._formats.foreign import wrap_stored

        if (source := wrap_stored(obj)) is not None:
            return build.from_source(source)
    return build.from_array(to_buffer(obj))


def common_device(buffers: Sequence[Any]) -> Any:
    devices = set(map(device_of, buffers)) or {"cpu"}
    if len(devices) > 1:
        raise TypeError("some of the arrays are on the GPU and some on the host; move them first")
    return devices.pop()

"""Share memory with other libraries' arrays through DLPack.

On a GPU the protocol orders the streams: each importer names its current stream, and the exporter
makes that stream wait for its own.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from draster._api.conversion.tracking import check_untracked
from draster._extras import is_instance
from draster._kernels import kernels_for
from draster._storage.memory import device_of

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types
_NARROW_FLOATS = ("bfloat16", "float8")


def import_array(obj: Any) -> Any:
    """Return the memory of an object with `__dlpack__`, as a NumPy or CuPy array."""
    check_untracked(obj)
    return share_memory(obj)


def share_memory(obj: Any) -> Any:
    """Do as `import_array` does, for a caller that itself answers for gradients and traces."""
    if is_instance(obj, "torch", "Tensor"):
        # These two views are flags on the tensor, which DLPack does not carry.
        obj = obj.detach().resolve_conj().resolve_neg()
    device_type, _ = obj.__dlpack_device__()
    if device_type in (CPU, CUDA_PINNED):
        library = np
    elif device_type in (CUDA, CUDA_MANAGED):
        library = importlib.import_module("draster._kernels.cuda").cupy
    else:
        raise TypeError(f"only arrays on the CPU or a CUDA GPU are supported, not on {obj.device}")
    dtype = _narrow_float(getattr(obj, "dtype", None))
    if dtype is None:
        return library.from_dlpack(obj)
    if is_instance(obj, "torch", "Tensor"):
        bits = getattr(sys.modules["torch"], _bits(dtype).name)
    elif library is np:
        return np.asarray(obj)  # JAX shares its buffer this way, whereas its `view` copies
    else:
        bits = _bits(dtype)
    return library.from_dlpack(obj.view(bits)).view(dtype)


def check_writable(obj: Any) -> None:
    """Raise `ValueError` if `obj` is immutable, or would not see writes to its memory."""
    if is_instance(obj, "jax", "Array"):
        raise ValueError("assignment destination is read-only: JAX arrays are immutable")
    if is_instance(obj, "torch", "Tensor") and (obj.is_conj() or obj.is_neg()):
        raise ValueError("cannot write into a conjugated or negated view of a tensor")


def mark_written(obj: Any) -> None:
    """Tell autograd that a tensor's memory has changed, so that it refuses a stale backward."""
    if is_instance(obj, "torch", "Tensor"):
        sys.modules["torch"].autograd.graph.increment_version(obj)


def export_array(array: Any, like: Any) -> Any:
    """Return a NumPy or CuPy array as an array of the library that made `like`."""
    if isinstance(array, np.generic):
        array = np.asarray(array)
    dtype = _narrow_float(array.dtype)
    if is_instance(like, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if not is_shareable(array, strictly=False):
            array = _copy(array)
        if dtype is None:
            return torch.from_dlpack(array)
        return torch.from_dlpack(array.view(_bits(dtype))).view(getattr(torch, dtype.name))
    if not hasattr(like, "__array_namespace__"):
        return array
    if not is_shareable(array, strictly=True):
        array = _copy(array)
    elif device_of(array) == "cuda" and array.data.ptr % 16:
        array = _copy(array)  # and XLA's kernels refuse this
    library = like.__array_namespace__()
    if dtype is None:
        return library.from_dlpack(array, device=like.device)
    return library.from_dlpack(array.view(_bits(dtype)), device=like.device).view(dtype)


def is_shareable(array: Any, *, strictly: bool) -> bool:
    """Return whether no axis is reversed; `strictly`, for JAX, also if dense and writable."""
    if not strictly:
        return min(array.strides, default=0) >= 0
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    dense = array.transpose(order).flags.c_contiguous and min(array.strides, default=0) >= 0
    return dense and getattr(array.flags, "writeable", True)


def capsule(array: Any, **options: Any) -> Any:
    """Call `array.__dlpack__`. Only PyTorch or JAX can export bfloat16 and float8."""
    if _narrow_float(array.dtype) is None:
        return array.__dlpack__(**options)
    if "torch" in sys.modules:
        return export_array(array, sys.modules["torch"].empty(0)).__dlpack__(**options)
    if "jax" in sys.modules:
        bits = sys.modules["jax"].dlpack.from_dlpack(_copy(array).view(_bits(array.dtype)))
        return bits.view(array.dtype).__dlpack__(**options)
    raise BufferError(f"{array.dtype} can be exported to PyTorch and JAX only")


def _narrow_float(dtype: Any) -> np.dtype[Any] | None:
    """Return ml_dtypes' bfloat16 or float8 type for `dtype`, or None for any other."""
    if isinstance(dtype, np.dtype):
        if dtype.type.__module__ != "ml_dtypes":
            return None
        if not dtype.name.startswith(_NARROW_FLOATS):
            raise TypeError(
                f"libraries lay out {dtype} differently, so it cannot pass between them"
            )
        return dtype
    name = str(dtype).rpartition(".")[2]
    if not name.startswith(_NARROW_FLOATS):
        return None
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def _bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"i{dtype.itemsize}")


def _copy(array: Any) -> Any:
    return kernels_for(device_of(array)).contiguous(array)

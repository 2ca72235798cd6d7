"""Make, cast and write tensors: the part of `torch_ops` that knows dtypes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from draster._api.conversion.array_conversion import from_buffer, is_lazy, on_host, to_buffer
from draster._api.conversion.dtypes import as_dtype
from draster._api.conversion.tracking import constant
from draster._api.frameworks import torch_kernels as kernels
from draster._api.frameworks.torch_kernels import has_fixed_shape
from draster._kernels import checked_device

_SCALARS = (bool, int, float, complex)


@constant
def torch_dtype(dtype: Any) -> Any:
    found = getattr(torch, as_dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype {dtype}")
    return found


@constant
def _promoted(*dtypes: Any) -> Any:
    """Return NumPy's common dtype, as for any other array, or PyTorch's where NumPy has none."""
    try:
        return torch_dtype(np.result_type(*map(as_dtype, dtypes)))
    except TypeError:
        return functools.reduce(torch.promote_types, dtypes)


@constant
def _can_cast(old: Any, new: Any, casting: Any) -> bool:
    if casting == "same_kind" and old.is_floating_point and new.is_floating_point:
        return True  # NumPy does not count bfloat16 and float8 as floats
    return np.can_cast(as_dtype(old), as_dtype(new), casting)


def asarray(value: Any, like: Any) -> Any:
    """Return an operand as a tensor, with the dtype that NumPy gives it."""
    if isinstance(value, torch.Tensor):
        return value
    if is_dynamo_compiling():
        return torch.as_tensor(np.asarray(value), device=like.device)
    if is_lazy(value):
        raise TypeError("a lazy array cannot be combined with this tensor: compute() it first")
    buffer = to_buffer(value)
    if isinstance(buffer, np.ndarray) and not (buffer.flags.writeable and buffer.dtype.isnative):
        buffer = buffer.astype(buffer.dtype.newbyteorder("="))
    return from_buffer(buffer, like).to(like.device)


def alike(arrays: Sequence[Any]) -> list[Any] | tuple[Any, ...]:
    """Return the operands as tensors of one dtype."""
    if not isinstance(arrays, (list, tuple)):
        arrays = list(arrays)
    if len({getattr(x, "dtype", None) for x in arrays}) == 1:
        return arrays
    tensors = [asarray(x, arrays[0]) for x in arrays]
    dtype = _promoted(*{x.dtype for x in tensors})
    return [x.to(dtype) for x in tensors]


def integers(values: Any, like: Any) -> Any:
    """Return indices or counts as int64, on the device of `like`."""
    if not isinstance(values, torch.Tensor):
        if isinstance(values, (list, tuple, range, int)):
            values = torch.tensor(values, device="cpu")
            values = values if values.numel() else values.long()
        else:
            values = asarray(values if is_dynamo_compiling() else on_host(values), like)
    if values.dtype is not torch.int64:
        if values.is_floating_point() or values.is_complex():
            raise TypeError(f"indices and counts must be integers, not {values.dtype}")
        values = values.long()
    return values if values.is_cpu and like.is_cpu else values.to(like.device)


def arange(start: Any, stop: Any, like: Any) -> Any:
    return torch.arange(start, stop, device=like.device)


def full(like: Any, shape: Sequence[Any], value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return like.new_full(shape, value)
    return asarray(value, like).to(like.dtype).expand(shape).clone()


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    dtype = x.dtype if dtype is None else torch_dtype(dtype)
    if isinstance(fill_value, int) and fill_value < 0 and "uint" in str(dtype):
        raise OverflowError(f"Python integer {fill_value} out of bounds for {dtype}")
    options = {"device": _device(x, device), "memory_format": torch.contiguous_format}
    return torch.full_like(x, fill_value, dtype=dtype, **options)


def _device(x: Any, device: Any) -> Any:
    if isinstance(device, torch.device):
        return device
    return x.device if checked_device(device) in (None, x.device.type) else device


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    if not isinstance(dtype, torch.dtype):
        dtype = torch_dtype(dtype) if is_dynamo_compiling() else _cached_dtype(dtype)
    if device is not None:
        x = x.to(_device(x, device))
    return kernels.contiguous(x, dtype) if copy or dtype != x.dtype else x


_cached_dtype = functools.lru_cache(maxsize=64)(torch_dtype)
_cached_can_cast = functools.lru_cache(maxsize=256)(_can_cast)


def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    if isinstance(x1, torch.Tensor) and isinstance(x2, torch.Tensor):
        x1, x2 = alike([x1, x2])
    else:
        x1, x2 = _operand(x1, x2, condition), _operand(x2, x1, condition)
        if not isinstance(x1, _SCALARS) and not isinstance(x2, _SCALARS):
            x1, x2 = alike([x1, x2])
    return torch.where(condition if condition.dtype is torch.bool else condition != 0, x1, x2)


def _operand(value: Any, other: Any, like: Any) -> Any:
    """Keep a Python scalar that takes the dtype of `other` in both NumPy and PyTorch."""
    if type(value) in _SCALARS and isinstance(other, torch.Tensor):
        if other.is_complex() or (other.is_floating_point() and not isinstance(value, complex)):
            return value
        if isinstance(value, int):
            return value
        if other.is_floating_point() and other.itemsize < 8:
            return asarray(value, like).to(torch.complex64)
    return asarray(value, like)


def copyto(dst: Any, src: Any, casting: Any = "same_kind") -> None:
    if not isinstance(src, torch.Tensor):
        if type(src) in _SCALARS:
            _check_scalar(src, dst.dtype, casting)
            dst.fill_(src)
            return
        src = asarray(src, dst)
    if src.dtype is not dst.dtype:
        can_cast = _can_cast if is_dynamo_compiling() else _cached_can_cast
        if not can_cast(src.dtype, dst.dtype, casting):
            raise TypeError(f"cannot cast {src.dtype} to {dst.dtype} by the rule {casting!r}")
    while src.ndim > dst.ndim and src.shape[0] == 1:
        src = src[0]
    if not (has_fixed_shape(dst) and type(src) in kernels.PLAIN_TYPES) or _may_overlap(dst, src):
        kernels.copy_into(dst, kernels.contiguous(src))
    elif dst.numel() < kernels.COPY_ITEMS:  # small calls count microseconds
        dst.copy_(src)
    else:
        kernels.copy_into(dst, src)


def _check_scalar(value: Any, dtype: Any, casting: Any) -> None:
    if not dtype.is_complex and (isinstance(value, complex) or not dtype.is_floating_point):
        _try_scalar(value, dtype, casting)


@constant
def _try_scalar(value: Any, dtype: Any, casting: Any) -> None:
    np.copyto(np.empty((), as_dtype(dtype)), value, casting)


def _may_overlap(dst: Any, src: Any) -> bool:
    """PyTorch detects only some overlaps, and copies wrongly in the others."""
    try:
        ours, theirs = dst.untyped_storage(), src.untyped_storage()
        distance = theirs.data_ptr() - ours.data_ptr()
    except RuntimeError:  # as under vmap
        return True
    return -theirs.nbytes() < distance < ours.nbytes()

"""Run draster's kernels on large eager tensors, into memory that PyTorch allocates."""

from __future__ import annotations

import ctypes
import functools
import importlib
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from draster._api.conversion.dlpack import share_memory
from draster._api.conversion.streams import on_callers_stream
from draster._api.conversion.tracking import is_traced, needs_gradient, uncompiled
from draster._api.frameworks import shapes
from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.materialize import evaluator_for
from draster._expr.nodes import Expr
from draster._kernels import kernels_for
from draster._regions.box import Box

# Below these sizes PyTorch is done before our kernels have started: see `benchmarks.frameworks`.
COPY_BYTES = 2**19  # one strided copy
EXPRESSION_BYTES = 2**22  # several regions, which must first be worked out
GPU_COPY_BYTES = 2**26
_HUGE_PAGES_BYTES = 2**22  # NumPy asks for huge pages from this size on

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_CONTIGUOUS = torch.contiguous_format


def is_large(x: Any, nbytes: int, count: int = 1) -> bool:
    """Return whether `count` times `x` is worth a kernel, and nothing would miss its work."""
    return (
        type(x) in PLAIN_TYPES
        and not is_dynamo_compiling()  # first, since asking a symbolic size would fix it
        and x.nbytes * count >= nbytes
        and is_plain(x)
        and (x.is_cpu or (x.nbytes * count >= GPU_COPY_BYTES and _gpu_is_free()))
    )


def suits_copy(x: Any) -> bool:
    return is_large(x, COPY_BYTES)


def is_watched(x: Any) -> bool:
    """Return whether a mode, such as a tracer's or a counter's, sees each operation."""
    return torch.overrides.has_torch_function_unary(x) or torch._C._len_torch_dispatch_stack() > 0


def is_plain(x: Any) -> bool:
    """Return whether the tensor is only memory, and nothing but backward follows it."""
    return not (
        type(x) not in PLAIN_TYPES
        or is_traced(x)
        or is_watched(x)
        or torch._C._are_functorch_transforms_active()
        or not (x.is_cpu or x.is_cuda)
        or x.is_nested
        or x.is_conj()
        or x.is_neg()
        or x._is_zerotensor()
        or x.dtype not in _DTYPES
    )


_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"""
_DTYPES = {getattr(torch, name) for name in _NAMES.split() if hasattr(torch, name)}


def _gpu_is_free() -> bool:
    """Return False while a CUDA graph is captured: a first use compiles, which it forbids."""
    return not torch.cuda.is_current_stream_capturing() and _has_cuda_kernels()


@functools.cache
def _has_cuda_kernels() -> bool:
    try:
        importlib.import_module("draster._kernels.cuda")
    except ImportError:
        return False
    return torch.version.hip is None


class _Rearrangement(torch.autograd.Function):
    """Runs a kernel, and gives gradients to `inverse`, which must be differentiable itself."""

    @staticmethod
    def forward(ctx: Any, run: Any, inverse: Any, *tensors: Any) -> Any:
        ctx.inverse = inverse
        return run(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, None, *ctx.inverse(gradient)


def _differentiable(run: Callable[..., Any], inverse: Any, tensors: Sequence[Any]) -> Any:
    if any(map(needs_gradient, tensors)):
        return _Rearrangement.apply(uncompiled(run), inverse, *tensors)
    return uncompiled(run)(*tensors)


def contiguous(x: Any, dtype: Any = None) -> Any:
    """Return a new C-contiguous tensor with the values of `x`, cast as PyTorch does."""
    if not is_large(x, COPY_BYTES) or (x.is_cuda and x.stride()[-1:] == (1,)):
        if dtype is None:
            return x.clone(memory_format=_CONTIGUOUS)
        return x.to(dtype, memory_format=_CONTIGUOUS, copy=True)
    dtype, old = dtype or x.dtype, x.dtype
    if dtype != old:
        return (x if x.is_contiguous() else contiguous(x)).to(dtype)
    # The gradient is laid out as `x` is, so undoing the views that made `x` moves nothing.
    strides = x.stride()
    order = sorted(range(x.ndim), key=lambda axis: -strides[axis])

    def inverse(gradient: Any) -> tuple[Any]:
        moved = gradient.permute(order)
        if 0 in strides or moved.is_contiguous():
            return (gradient.to(old),)
        return (contiguous(moved, old).permute(shapes.inverse(order)),)

    return _differentiable(lambda src: _copy(empty(src, src.shape, dtype), src), inverse, [x])


def copy_into(dst: Any, src: Any) -> None:
    """Do `dst.copy_(src)` for tensors that share no memory."""
    if (
        is_large(dst, COPY_BYTES)
        and is_plain(src)
        and (dst.dtype, dst.device) == (src.dtype, src.device)
        and not (needs_gradient(dst) or needs_gradient(src) or 0 in dst.stride())
        and (torch.is_inference_mode_enabled() or not dst.is_inference())
    ):
        uncompiled(_copy)(dst, src.expand(dst.shape))
        torch.autograd.graph.increment_version(dst)
    else:
        dst.copy_(src)


def _copy(dst: Any, src: Any) -> Any:
    with on_callers_stream([dst]):
        kernels = kernels_for("cpu" if dst.is_cpu else "cuda")
        kernels.copy(share_memory(dst), share_memory(src), torch.get_num_threads())
    return dst


def suits_expression(tensors: Sequence[Any], *, invertible: bool = True) -> bool:
    """Return whether `evaluate` is quicker than PyTorch. On a GPU only transposes are."""
    return (
        is_large(tensors[0], EXPRESSION_BYTES, len(tensors))
        and tensors[0].nbytes >= COPY_BYTES
        and all(is_plain(x) and x.is_cpu for x in tensors)
        and (invertible or not any(map(needs_gradient, tensors)))
    )


def evaluate(operation: Callable[..., Expr], tensors: Sequence[Any], inverse: Any = None) -> Any:
    """Evaluate `operation` on tensors on the host. `inverse` returns each one's gradient."""

    def run(*sources: Any) -> Any:
        expr = operation(*[build.from_array(share_memory(x)) for x in sources])
        out = empty(sources[0], expr.shape, sources[0].dtype)
        if expr.size:
            evaluator = evaluator_for("cpu", Limits(), torch.get_num_threads())
            evaluator.fill(expr, Box.whole(expr.shape), share_memory(out))
        return out

    return _differentiable(run, inverse, tensors)


def empty(like: Any, shape: Sequence[int], dtype: Any) -> Any:
    out = like.new_empty(shape, dtype=dtype)
    if out.is_cpu and out.nbytes >= _HUGE_PAGES_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting in small pages takes longer than the copy itself.
        skipped = -out.data_ptr() % mmap.PAGESIZE
        _madvise()(out.data_ptr() + skipped, out.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return out


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function

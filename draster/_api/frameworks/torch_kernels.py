"""Run draster's kernels on large eager tensors, into memory that PyTorch allocates."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from draster._api.conversion.dlpack import share_memory
from draster._api.conversion.dtypes import as_dtype
from draster._api.conversion.streams import on_torch_stream
from draster._api.conversion.tracking import is_traced, needs_gradient, uncompiled
from draster._api.frameworks import shapes
from draster._api.frameworks.torch_compiler import keep_constants_static
from draster._expr.nodes import Expr
from draster._expr.replay import replayed
from draster._kernels import kernels_for, taking
from draster._kernels.cores import OpenMP, borrowed_pool
from draster._kernels.reference import view_at

# Below these sizes PyTorch is done before our kernels have started: see `benchmarks.frameworks`.
# PyTorch's time goes by the number of items, and ours by the bytes.
COPY_ITEMS = 2**17  # for what it does an item at a time, such as a transpose
MANY_ITEMS = 2**20  # for what it does only a few times slower, or we must first work out
FRESH_BYTES = 2**25  # for all else: glibc maps so large a result anew, and we fault it in faster
GPU_COPY_BYTES = 2**26  # four times that with a gradient, and twice if the last axis stays
SHORT_RUN_ITEMS = 4  # PyTorch copies a run in the time of about this many items
_HUGE_PAGES_BYTES = 2**22  # NumPy asks for huge pages from this size on

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_CONTIGUOUS = torch.contiguous_format
_is_tracing = torch._C._is_tracing  # `torch.jit.is_tracing` takes as long as a small copy
_count_modes = torch._C._len_torch_dispatch_stack


def is_large(x: Any, *, for_expression: bool = False) -> bool:
    """Return whether `x` may be worth a kernel. This is much quicker than `suits_copy`."""
    return (
        type(x) in PLAIN_TYPES
        and not is_dynamo_compiling()  # first, since asking a symbolic size would fix it
        and x.numel() >= (MANY_ITEMS if for_expression else COPY_ITEMS)
        and is_eager(x)
        and is_strided(x)
    )


def is_strided(x: Any) -> bool:
    return x.layout is torch.strided and not x.is_nested


def suits_copy(x: Any) -> bool:
    """Return whether `x` is worth a kernel, and nothing would miss the kernel's work."""
    return is_large(x) and (x.is_cpu or x.nbytes >= GPU_COPY_BYTES) and _is_reachable(x)


def is_eager(x: Any) -> bool:
    """Return whether operations run at once, unseen by any compiler, tracer or mode."""
    return type(x) in PLAIN_TYPES and not (
        is_dynamo_compiling() or _is_tracing() or has_torch_function_unary(x) or _count_modes()
    )


def has_fixed_shape(x: Any) -> bool:
    """Return whether the extents are integers, and not symbols of a compiler or tracer."""
    return type(x) in PLAIN_TYPES and not is_dynamo_compiling() and not _is_tracing()


def is_plain(x: Any) -> bool:
    """Return whether the tensor is memory that kernels can reach, and only backward follows it."""
    return is_eager(x) and is_strided(x) and _is_reachable(x)


def _is_reachable(x: Any) -> bool:
    """Do as `is_plain` for a tensor that is eager and strided."""
    return not (
        is_traced(x)
        or torch._C._are_functorch_transforms_active()
        or not (x.is_cpu or (x.is_cuda and _gpu_is_free()))
        or x.is_conj()
        or x.is_neg()
        or x._is_zerotensor()
        or x.dtype not in _DTYPES
    )


_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"""
_DTYPES = {getattr(torch, name) for name in _NAMES.split() if hasattr(torch, name)}
# Between these PyTorch rounds once, as NumPy does.
_CAST_TO = {torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}
_CAST_FROM = {*_CAST_TO, torch.uint8, torch.int8}


def _gpu_is_free() -> bool:
    """Return False while a CUDA graph is captured: a first use compiles, which it forbids."""
    return not torch.cuda.is_current_stream_capturing() and _cuda_kernels() is not None


@functools.cache
def _cuda_kernels() -> Any:
    try:
        module = importlib.import_module("draster._kernels.cuda.launching")
    except ImportError:
        return None
    return module if torch.version.hip is None else None


class _Rearrangement(torch.autograd.Function):
    """Runs a kernel, and gives gradients to `inverse`, which must be differentiable itself."""

    @staticmethod
    def forward(ctx: Any, run: Any, inverse: Any, *tensors: Any) -> Any:
        ctx.inverse = inverse
        return _as_pytorch(run, *tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, None, *ctx.inverse(gradient)


def _differentiable(run: Callable[..., Any], inverse: Any, tensors: Sequence[Any]) -> Any:
    if any(map(needs_gradient, tensors)):
        return _Rearrangement.apply(run, inverse, *tensors)
    return _as_pytorch(run, *tensors)


def _as_pytorch(run: Callable[..., Any], *arguments: Any) -> Any:
    """Run kernels on PyTorch's threads, and unseen by its compiler."""
    token = borrowed_pool.set(_openmp(torch.get_num_threads()))
    try:
        return _caller("torch._dynamo" in sys.modules)(run, *arguments)
    finally:
        borrowed_pool.reset(token)


@functools.cache
def _caller(compiler_is_loaded: bool) -> Callable[..., Any]:
    """Hiding a function from the compiler takes longer than a launch, so one serves all."""
    return uncompiled(lambda run, *arguments: run(*arguments))


def contiguous(x: Any, dtype: Any = None) -> Any:
    """Return a new C-contiguous tensor with the values of `x`, cast as PyTorch does."""
    if is_large(x):
        if _beats_pytorch(x, dtype or x.dtype) and _is_reachable(x):
            return _contiguous(x, dtype or x.dtype)
        if dtype not in (None, x.dtype) and _beats_pytorch(x, x.dtype) and _is_reachable(x):
            return _contiguous(x, x.dtype).to(dtype)
    elif is_dynamo_compiling():
        keep_constants_static()
    if dtype is None:
        return x.clone(memory_format=_CONTIGUOUS)
    return x.to(dtype, memory_format=_CONTIGUOUS, copy=True)


def _beats_pytorch(src: Any, dtype: Any) -> bool:
    """Return whether a kernel can copy `src` as `dtype`, to the same values and faster."""
    if dtype != src.dtype and not (src.dtype in _CAST_FROM and dtype in _CAST_TO):
        return False
    if not src.is_cpu:  # whose casts to float8 do not saturate
        doublings = 2 * needs_gradient(src) + (src.stride()[-1:] == (1,))
        large = src.nbytes >= GPU_COPY_BYTES * 2**doublings
        return large and not src.is_contiguous() and (dtype == src.dtype or dtype.itemsize > 1)
    items = src.numel()
    if items * max(src.itemsize, dtype.itemsize) >= FRESH_BYTES:
        return True
    if dtype != src.dtype and 1 in (dtype.itemsize, src.itemsize):
        if src.is_floating_point() and src.itemsize == 1:
            return True
        if items >= MANY_ITEMS and src.itemsize + dtype.itemsize <= 3:
            return True
    return not src.is_contiguous() and items >= _least_items(src)


def _least_items(src: Any) -> float:
    """Return the size from which a kernel copies a tensor with these strides faster."""
    axes = [axis for axis in zip(src.shape, src.stride(), strict=True) if axis[0] > 1]
    (extent, step), run = axes[-1], 1
    if step != 1:
        in_order = step == min([stride for _, stride in axes]) and extent > SHORT_RUN_ITEMS**2
        return MANY_ITEMS * src.itemsize if in_order else COPY_ITEMS * min(src.itemsize, 2)
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return COPY_ITEMS * (run / SHORT_RUN_ITEMS) ** 2


def _contiguous(x: Any, dtype: Any) -> Any:
    # The gradient is laid out as `x` is, so undoing the views that made `x` moves nothing.
    old, strides = x.dtype, x.stride()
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
        is_large(dst)
        and is_eager(src)
        and is_strided(src)
        and dst.device == src.device
        and _beats_pytorch(src if dst.is_contiguous() or dst.dtype != src.dtype else dst, dst.dtype)
        and suits_copy(dst)
        and is_plain(src)
        and not (needs_gradient(dst) or needs_gradient(src) or 0 in dst.stride())
        and (torch.is_inference_mode_enabled() or not dst.is_inference())
    ):
        _as_pytorch(_copy, dst, src.expand(dst.shape))
        torch.autograd.graph.increment_version(dst)
    else:
        dst.copy_(src)


def _copy(dst: Any, src: Any) -> Any:
    if not dst.is_cpu:
        _copy_on_gpu(dst, src)
    elif dst.dtype == src.dtype:
        kernels_for("cpu").copy(_memory(dst), _memory(src))
    else:
        with np.errstate(all="ignore"):
            kernels_for("cpu").convert(_memory(dst), _memory(src), saturate=_saturates())
    return dst


def _copy_on_gpu(dst: Any, src: Any) -> None:
    """Launch by address: to make CuPy arrays of the tensors would take longer than the launch."""
    old, new = _numpy_dtype(src.dtype), _numpy_dtype(dst.dtype)
    src_strides = tuple([stride * old.itemsize for stride in src.stride()])
    dst_strides = tuple([stride * new.itemsize for stride in dst.stride()])
    region = tuple(src.shape), src_strides, dst_strides
    launching = _cuda_kernels()
    with on_torch_stream(dst.get_device()):
        if old == new:
            launching.copy_region(*region, old.itemsize, src.data_ptr(), dst.data_ptr())
        else:
            launching.cast_region(*region, old, new, src.data_ptr(), dst.data_ptr())


def _memory(x: Any) -> np.ndarray:
    """View a plain tensor on the host, sooner than DLPack does. The caller keeps it alive."""
    dtype, start = _numpy_dtype(x.dtype), x.data_ptr()
    if not start:
        return share_memory(x)
    itemsize = dtype.itemsize
    return view_at(start, x.shape, [stride * itemsize for stride in x.stride()], dtype)


_numpy_dtype = functools.cache(as_dtype)


@functools.cache
def _saturates() -> bool:
    """Return whether 500 becomes float8_e4m3fn's largest value. In older releases it is NaN."""
    return torch.tensor(500.0, device="cpu").to(torch.float8_e4m3fn).item() == 448


@functools.lru_cache(maxsize=8)
def _openmp(threads: int) -> OpenMP:
    library, names = ctypes.CDLL(torch._C.__file__), ("GOMP_parallel", "omp_get_thread_num")
    parallel, own_number = [
        ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value for name in names
    ]
    return OpenMP(threads, parallel, own_number) if parallel and own_number else OpenMP(threads)


def suits_expression(tensors: Sequence[Any], *, slow: bool, invertible: bool = True) -> bool:
    """Return whether `evaluate` is quicker than PyTorch, whose own operation may be `slow`."""
    return (
        all(is_eager(x) and is_strided(x) for x in tensors)
        and (
            (slow and sum([x.numel() for x in tensors]) >= MANY_ITEMS)
            or sum([x.nbytes for x in tensors]) >= FRESH_BYTES
        )
        and all(x.is_cpu and is_plain(x) for x in tensors)
        and (invertible or not any(map(needs_gradient, tensors)))
    )


def evaluate(operation: Callable[..., Expr], key: Any, tensors: Sequence[Any], inverse: Any) -> Any:
    """Run `operation`, which `key` names, on the host. `inverse` returns each tensor's gradient."""

    def run(*sources: Any) -> Any:
        made = []

        def allocate(shape: Sequence[int], dtype: Any) -> np.ndarray:
            made.append(empty(sources[0], shape, sources[0].dtype))
            return _memory(made[-1])

        replayed(operation, key, list(map(_memory, sources)), "cpu", allocate)
        return made[-1]

    return _differentiable(run, inverse, tensors)


def gathered(x: Any, indices: Any, axis: int, *, slow: bool) -> Any | None:
    """Do as `torch.gather` does, with indices that may repeat by broadcasting, or return None."""
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    small = math.prod(shape) < (COPY_ITEMS if slow else MANY_ITEMS)
    if small or needs_gradient(x) or not all(t.is_cpu and is_plain(t) for t in (x, indices)):
        return None
    out = empty(x, shape, x.dtype)

    def pick() -> bool:
        return taking.pick_along(_memory(out), _memory(x), _memory(indices), axis, None)

    return out if _as_pytorch(pick) else None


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

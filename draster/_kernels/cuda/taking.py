"""Run `take` and `repeat` on the GPU. Indices are checked on the device that holds them."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import numpy as np

from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.launching import address, contiguous, kernel_of
from draster._kernels.cuda.memory import empty
from draster._kernels.cuda_plans.loops import VECTOR_BYTES
from draster._kernels.cuda_plans.taking import take_launches
from draster._regions.box import Shape

# Fewer indices than this are computed faster on the host than by launches on the GPU.
MANY_INDICES = 2**14


class _Flag(threading.local):
    """Holds an error flag for each thread, in pinned memory so that it needs no download."""

    @functools.cached_property
    def word(self) -> ctypes.c_uint32:
        return ctypes.c_uint32.from_buffer(cupy.cuda.alloc_pinned_memory(4))


_failed = _Flag()


def take(src: Any, indices: Any, axis: int) -> Any | None:
    if isinstance(indices, np.ndarray):
        if indices.min() < -src.shape[axis] or indices.max() >= src.shape[axis]:
            return None
        return _taken(src, indices, axis)
    if indices.data.device_id != src.data.device_id:
        return None
    if indices.dtype.char not in "ilq":
        indices = indices.astype(np.int64)
    if not indices.flags.c_contiguous:
        indices = contiguous(indices)
    failed = _failed.word
    failed.value = 0
    out = _taken(src, indices, axis, ctypes.addressof(failed))
    cupy.cuda.get_current_stream().synchronize()
    return None if failed.value else out


def repeat(src: Any, counts: Any, axis: int) -> Any | None:
    if not isinstance(counts, np.ndarray):
        here = counts.data.device_id == src.data.device_id
        counts = counts if here and len(counts) >= MANY_INDICES else counts.get()
    counts = counts.astype(np.int64, copy=False)
    ends = counts.cumsum()
    lowest, total = int((counts | ends).min()), int(ends[-1])  # an overflow is negative too
    if lowest < 0 or not total:
        return None
    if total < MANY_INDICES and isinstance(counts, np.ndarray):
        return _taken(src, np.arange(len(counts)).repeat(counts), axis)
    return _taken(src, cupy.searchsorted(cupy.asarray(ends), cupy.arange(total), "right"), axis)


def _taken(src: Any, indices: Any, axis: int, failed: int = 0) -> Any | None:
    start, shape = address(src), src.shape
    layout = shape, src.strides, src.itemsize, start % VECTOR_BYTES
    launches = _prepare(*layout, axis, indices.size, indices.itemsize)
    if not launches:
        return None
    out = empty((*shape[:axis], *indices.shape, *shape[axis + 1 :]), src.dtype)
    if isinstance(indices, np.ndarray):
        indices = cupy.asarray(indices, order="C")
    dst, listed = out.data.ptr, indices.data.ptr
    for kernel, grid, block, plan, src_offset, dst_offset, index_offset in launches:
        arguments = start + src_offset, dst + dst_offset, listed + index_offset, failed, plan
        kernel(grid, block, arguments)
    return out


@functools.lru_cache(maxsize=1024)
def _prepare(shape: Shape, *rest: Any) -> list[tuple[Any, ...]]:
    return [
        (kernel_of(variant), (blocks,), (threads,), np.void(plan), src, dst, index_offset)
        for (variant, blocks, threads, _, plan, src, dst), index_offset in take_launches(
            shape, *rest
        )
    ]

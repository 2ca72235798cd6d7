"""Copy between strided views (`copyto`), or by lists of regions (`raster`)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._api.conversion.array_conversion import (
    common_device,
    is_lazy,
    to_buffer,
    to_expr,
)
from draster._api.conversion.dlpack import check_writable, mark_written
from draster._api.conversion.streams import on_callers_stream
from draster._api.frameworks import composed
from draster._api.namespace.dispatch import lazy_result, new_result
from draster._api.namespace.lowering import lowered
from draster._expr import build, ops
from draster._expr.materialize import materialize
from draster._kernels import Kernels, kernels_for
from draster._kernels.casting import cast_into
from draster._regions.region import NormalRegion, Region, covers_output, normalize_regions
from draster._storage.memory import device_of


@lowered(writes=True)
def copyto(dst: Any, src: Any, casting: Any = "same_kind") -> None:
    """Do `dst[...] = src`, with broadcasting. The two may overlap."""
    if is_lazy(dst) or not hasattr(dst, "__dlpack__"):
        raise TypeError(f"copyto writes into an array in memory, not a {type(dst).__name__}")
    check_writable(dst)
    with on_callers_stream([dst, src]):
        target = to_buffer(dst)
        device = device_of(target)
        if device == "cpu" and not target.flags.writeable:
            raise ValueError("assignment destination is read-only")
        if is_lazy(src):
            src = lazy_result(to_expr(src), []).compute(device=device)
        mark_written(dst)
        source: Any = src if isinstance(src, int | float | complex) else to_buffer(src)
        if getattr(source, "dtype", None) != target.dtype:
            cast_into(target, source, casting)
            return
        kernels = kernels_for(common_device([target, source]))
        if np.may_share_memory(target, source):
            source = kernels.contiguous(source)
        if source.shape != target.shape:
            while source.ndim > target.ndim and source.shape[0] == 1:
                source = source[0, ...]
            source = np.broadcast_to(source, target.shape)
        kernels.copy(target, source)


@lowered(composed.raster, lists=True)
def raster(
    sources: Sequence[Any], regions: Sequence[Region], shape: Sequence[int], fill_value: Any = 0
) -> Any:
    """Build an array of `shape` from regions of the sources, which share one dtype.

    Later regions win, and what none covers is `fill_value`. A region that leaves its array, or
    writes an element twice, raises ValueError.
    """
    if not isinstance(sources, list | tuple):
        raise TypeError("`sources` must be a list of arrays")
    if not sources:
        raise ValueError("raster needs at least one source, to know the dtype")
    shape = ops.as_shape(shape)
    with on_callers_stream(sources):
        build.check_shape(shape)
        lazy = any(map(is_lazy, sources))
        arrays: list[Any] = list(map(to_expr if lazy else to_buffer, sources))
        dtype = arrays[0].dtype
        for number, array in enumerate(arrays):
            if array.dtype != dtype:
                raise TypeError(f"source {number} is {array.dtype} and source 0 is {dtype}")
        copies = normalize_regions(regions, [array.size for array in arrays], math.prod(shape))
        # Zero means zero bytes, also for strings, where assigning it would write "0".
        value = None if type(fill_value) is int and not fill_value else fill_value
        fill = build.full((), value, dtype, beside=arrays if lazy else ())
        if lazy:
            return lazy_result(ops.overlay(arrays, copies, shape, fill), sources)

        device = common_device(arrays)
        kernels = kernels_for(device)
        out, result = new_result(sources[0], arrays[0], shape)
        if not covers_output(copies, math.prod(shape)):
            kernels.copy(out, np.broadcast_to(materialize(fill, device), shape))
        if copies:
            flat = [a if a.flags.c_contiguous else kernels.contiguous(a) for a in arrays]
            kernels.run_table(_table(copies, flat, out, kernels), dtype.itemsize, ordered=True)
        return result()


def _table(
    copies: Sequence[NormalRegion], sources: Sequence[Any], out: Any, kernels: Kernels
) -> np.ndarray:
    rank = max(len(copy.axes) for copy in copies)
    offsets = np.array([(copy.src, copy.dst) for copy in copies], np.int64) * out.itemsize
    offsets[:, 0] += np.array(list(map(kernels.address, sources)))[[c.origin for c in copies]]
    offsets[:, 1] += kernels.address(out)
    padded = [((0, 0, 1),) * (rank - len(copy.axes)) + copy.axes for copy in copies]
    dst_strides, src_strides, size = np.array(padded, np.int64).reshape(len(copies), rank, 3).T
    columns = [offsets, size.T, src_strides.T * out.itemsize, dst_strides.T * out.itemsize]
    return np.ascontiguousarray(np.hstack(columns))

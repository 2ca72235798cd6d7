"""Reduce whole windows with vector loops, each compiled once enough work has asked for it."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import jit
from draster._kernels.downsampling.vector_code import Loop, assembly, kind_of
from draster._kernels.reference import address
from draster._regions.box import Shape, contiguous_boxes

COMPILING_ITEMS = 2**21  # NumPy reduces this many in the time that one loop takes to compile
_MOST_ITEMS = {"mean": 64, "mode": 27}  # of a window, whose loops are unrolled
_MOST_CHANNELS = 4
_LISTED_PLANES = 2**10

_asked: collections.Counter[Loop] = collections.Counter()


def reduce(dst: np.ndarray, src: np.ndarray, window: Shape, method: str) -> bool:
    """Do as `reference.reduce`. Return False, having done nothing, if NumPy should do it."""
    dtype = src.dtype
    if dtype.kind == "c" and method == "mean":
        dst, src = (array[..., None].view(src.real.dtype) for array in (dst, src))
        return reduce(dst, src, (*window, 1), method)
    if (kind := kind_of(dtype)) is None or math.prod(window) > _MOST_ITEMS[method]:
        return False

    layout = zip(dst.shape, src.strides, dst.strides, window, strict=True)
    axes = [(n, step, to, f) for n, step, to, f in layout if n * f > 1]
    channels = pixels = factor = 1
    size = dtype.itemsize
    if axes[-1][1:] == (size, size, 1) and axes[-1][0] <= _MOST_CHANNELS:
        channels = axes.pop()[0]
    if axes[-1][1:3] == (channels * size, channels * size):
        pixels, _, _, factor = axes.pop()
    offsets = _offsets([(n, stride) for _, stride, _, n in axes])
    loop = Loop(method, kind, size, len(offsets), factor, channels, 1).fitted(pixels)
    _asked[loop] += src.size
    if _asked[loop] < COMPILING_ITEMS or (kernel := _compiled(loop)) is None:
        return False

    *outer, rows = [(1, 0, 0), *[(n, step * f, to) for n, step, to, f in axes if n > 1]]
    for box in contiguous_boxes(tuple([n for n, _, _ in outer]), _LISTED_PLANES):
        sources, targets = (
            address(array)
            + sum([start * axis[side] for start, axis in zip(box.start, outer, strict=True)])
            + _offsets([(n, axis[side]) for n, axis in zip(box.shape, outer, strict=True)])
            for side, array in ((1, src), (2, dst))
        )
        kernel(address(sources), address(targets), box.size, *rows, pixels, address(offsets))
    return True


def _offsets(axes: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the offset of each element in row-major order, given each axis's length and stride."""
    offsets = np.zeros(1, np.int64)
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return offsets


@functools.cache
def _compiled(loop: Loop) -> Any:
    """Return the loop as a function that releases the GIL, or None if it cannot run here."""
    try:
        import llvmlite.binding as llvm

        from draster._kernels.cpu.native import host

        triple, cpu, features = host()
        has_halves = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        if (loop.kind, loop.itemsize) == ("f", 2) and not has_halves:
            return None  # LLVM would call a library that is not linked
        jit.load()
        target = llvm.Target.from_triple(triple)
        machine = target.create_target_machine(cpu, features, codemodel="jitdefault", jit=True)
        engine = jit.load(object_files=[machine.emit_object(llvm.parse_assembly(assembly(loop)))])
    except Exception as error:  # a broken installation can raise anything
        jit.warn_unavailable(error)
        return None
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)(engine.get_function_address("reduce"))

"""Run the kernels that look at values, on the current stream: conversions, and a digest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.launching import contiguous, kernel_of
from draster._kernels.cuda_plans.conversions import Conversion
from draster._kernels.cuda_plans.loops import VECTOR_BYTES, Variant

_THREADS, _MAX_BLOCKS = 256, 2048


def convert(conversion: Conversion, src: Any, dst: Any) -> None:
    """Fill `dst` from `src`. Both are C-contiguous, and not empty."""
    variant, dropped, kept = conversion
    arguments = src.data.ptr, dst.data.ptr, src.size, np.int32(dropped), np.void(kept)
    kernel_of(variant)(_blocks(src.size), (_THREADS,), arguments)


def digest(arrays: Iterable[Any]) -> bytes:
    """Return 16 bytes that tell these arrays' bytes from others, short of an attack."""
    sums, position = cupy.zeros(2, np.uint64), 0
    for array in arrays:
        if vectors := -(-array.nbytes // VECTOR_BYTES):
            if not array.flags.c_contiguous or array.data.ptr % VECTOR_BYTES:
                array = contiguous(array)
            arguments = array.data.ptr, array.nbytes, position, sums.data.ptr
            kernel_of(Variant("digest", ()))(_blocks(vectors // 8), (_THREADS,), arguments)
            position += vectors
    return sums.get().tobytes()


def _blocks(threads: int) -> tuple[int]:
    return (min(threads // _THREADS + 1, _MAX_BLOCKS),)

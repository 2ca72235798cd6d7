"""Implement the `Kernels` protocol on CuPy arrays. `cuda_plans` plans the launches."""

from draster._kernels.cuda import memory
from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.joining import join
from draster._kernels.cuda.launching import address, contiguous, copy, gather
from draster._kernels.cuda.memory import empty
from draster._kernels.cuda.tables import run_table
from draster._kernels.cuda.taking import repeat, take

__all__ = [
    "address",
    "contiguous",
    "copy",
    "cupy",
    "empty",
    "gather",
    "join",
    "memory",
    "repeat",
    "run_table",
    "take",
]

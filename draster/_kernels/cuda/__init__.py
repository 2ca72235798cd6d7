"""The CUDA back end: the `Kernels` protocol on CuPy arrays. `cuda_plans` plans its launches."""

from .driver import cupy
from .joining import join
from .launching import address, contiguous, copy, gather
from .tables import run_table

__all__ = ["address", "contiguous", "copy", "cupy", "gather", "join", "run_table"]

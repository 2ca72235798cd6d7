"""Loops over system calls that run without the GIL. Importing this imports Numba."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types

_TRANSFER = types.intp(types.intc, types.intp, types.intp, types.int64)
_pread: Any = types.ExternalFunction("pread", _TRANSFER)
_pwrite: Any = types.ExternalFunction("pwrite", _TRANSFER)


@numba.njit(nogil=True, cache=True)
def transfer_runs(
    fd: int, address: int, offset: int, run_bytes: int, loops: np.ndarray, write: bool
) -> int:
    """Move runs until one fails or is short, and return how many were moved.

    `loops` holds the counts and the strides in the file. In memory the runs are packed.
    """
    total = 1
    for axis in range(loops.shape[1]):
        total *= loops[0, axis]
    for number in range(total):
        at, rest = offset, number
        for axis in range(loops.shape[1] - 1, -1, -1):
            at += rest % loops[0, axis] * loops[1, axis]
            rest //= loops[0, axis]
        if write:
            moved = _pwrite(np.int32(fd), address + number * run_bytes, run_bytes, at)
        else:
            moved = _pread(np.int32(fd), address + number * run_bytes, run_bytes, at)
        if moved != run_bytes:
            return number
    return total

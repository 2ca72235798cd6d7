"""The host's back end until compiled code is loaded. Each call goes to `host_kernels`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s, host_kernels
from draster._kernels.reference import address, empty
from draster._kernels.taking import repeat, take

__all__ = [
    "address",
    "compress",
    "contiguous",
    "convert",
    "copy",
    "empty",
    "gather",
    "join",
    "pick",
    "repeat",
    "run_table",
    "take",
    "triangle",
]

# NumPy copies about this much in the time that Python spends on a region, or on an array to join.
_REGION_BYTES, _INPUT_BYTES = 2**13, 2**10
_ADDRESS_BYTES = 32  # likewise for each address of a gather


def copy(dst: np.ndarray, src: np.ndarray, threads: int | None = None) -> None:
    host_kernels(dst.nbytes + _REGION_BYTES).copy(dst, src, threads)


def contiguous(src: np.ndarray, threads: int | None = None) -> np.ndarray:
    return host_kernels(src.nbytes + _REGION_BYTES).contiguous(src, threads)


def join(arrays: Sequence[Any], axis: int, *, stack: bool) -> np.ndarray | None:
    nbytes = sum(array.nbytes + _INPUT_BYTES for array in arrays if type(array) is np.ndarray)
    return host_kernels(nbytes).join(arrays, axis, stack=stack)


def convert(
    dst: np.ndarray, src: np.ndarray, threads: int | None = None, *, saturate: bool = False
) -> None:
    host_kernels(dst.nbytes).convert(dst, src, threads, saturate=saturate)


def pick(dst: np.ndarray, src: np.ndarray, indices: Int64s, threads: int | None = None) -> bool:
    return host_kernels(dst.nbytes).pick(dst, src, indices, threads)


def compress(
    dst: np.ndarray, src: np.ndarray, mask: np.ndarray, threads: int | None = None
) -> None:
    host_kernels(src.nbytes).compress(dst, src, mask, threads)


def triangle(src: np.ndarray, k: int, *, upper: bool) -> np.ndarray:
    return host_kernels(src.nbytes).triangle(src, k, upper=upper)


def run_table(
    table: Int64s, itemsize: int, *, ordered: bool = False, threads: int | None = None
) -> None:
    items = int(table[:, 2 : 2 + (table.shape[1] - 2) // 3].prod(axis=1).sum())
    kernels = host_kernels(items * itemsize + len(table) * _REGION_BYTES)
    kernels.run_table(table, itemsize, ordered=ordered, threads=threads)


def gather(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    src_addresses: Int64s,
    dst_addresses: Int64s,
    itemsize: int,
    threads: int | None = None,
) -> None:
    nbytes = len(src_addresses) * (math.prod(size) * itemsize + _ADDRESS_BYTES)
    kernels = host_kernels(nbytes + _REGION_BYTES)
    kernels.gather(size, src_strides, dst_strides, src_addresses, dst_addresses, itemsize, threads)

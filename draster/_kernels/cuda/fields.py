"""Read the address, shape and strides of thousands of CuPy arrays at once.

Reading attributes in Python takes longer than the copy. So a long list is read from the arrays'
C structs, one field of all at a time. Where the fields lie is found by looking for the known
values of a probe, and is checked on a second one. If that fails, the attributes are read.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.launching import address

MANY_ARRAYS = 128

# The process's memory as 8-byte words. It starts at address 8, since NumPy takes 0 for no memory.
_WORDS = np.asarray(
    SimpleNamespace(
        __array_interface__={"version": 3, "data": (8, True), "shape": (2**54,), "typestr": "<i8"}
    )
)


class _FieldOffsets(NamedTuple):
    """Holds the offset of each field, in 8-byte words from the start of its struct."""

    type: int
    shape: int  # a C++ vector: pointers to its first element, and past its last
    strides: int
    dtype: int
    data: int  # the MemoryPointer, which holds the last two
    ptr: int
    device_id: int


def describe(arrays: Sequence[Any]) -> Int64s | None:
    """Return `address, *shape, *strides` rows, or None if type, dtype or rank is not uniform."""
    if len(arrays) >= MANY_ARRAYS and (layout := _layout()):
        rows = _from_structs(tuple(arrays), layout)
        if rows is not None:
            return rows
    if set(map(type, arrays)) != {cupy.ndarray}:
        return None
    dtype, rank = arrays[0].dtype, arrays[0].ndim
    if any(x.dtype != dtype or x.ndim != rank for x in arrays):
        return None
    return np.array([(address(x), *x.shape, *x.strides) for x in arrays], np.int64)


def _from_structs(arrays: tuple[Any, ...], layout: _FieldOffsets) -> Int64s | None:
    """Read the rows from the structs. Returns None if dtypes, ranks or GPUs differ."""
    items = _index(id(arrays) + tuple.__basicsize__)
    structs = _index(_WORDS[items : items + len(arrays)])
    if (_read(structs, layout.type) != id(cupy.ndarray)).any():
        return None
    rank, pointers = arrays[0].ndim, _index(_read(structs, layout.data))
    shapes, strides = _read(structs, layout.shape), _read(structs, layout.strides)
    gpus = _read(pointers, layout.device_id).astype(np.int32)
    if (
        (_read(structs, layout.dtype) != id(arrays[0].dtype)).any()
        or (_read(structs, layout.shape + 1) - shapes != 8 * rank).any()
        or (gpus != cupy.cuda.runtime.getDevice()).any()
    ):
        return None
    vectors = _index(shapes), _index(strides)
    columns = [_read(vector, axis) for vector in vectors for axis in range(rank)]
    return np.array([_read(pointers, layout.ptr), *columns]).T


def _index(addresses: Any) -> Any:
    return (addresses >> 3) - 1


def _read(indices: Any, word: int) -> Any:
    return _WORDS[word:][indices]


@functools.cache
def _layout() -> _FieldOffsets | None:
    """Return where the fields lie, or None unless reading them gives what CuPy itself reports."""
    if sys.implementation.name != "cpython" or (layout := _find_layout()) is None:
        return None
    memory = cupy.cuda.UnownedMemory(0x1234567000, 2**20, None, cupy.cuda.runtime.getDevice())
    probe = cupy.ndarray((4, 6, 9), "float32", cupy.cuda.MemoryPointer(memory, 512))[1:, ::-2]
    rows = _from_structs((probe,), layout)
    expected = [[address(probe), *probe.shape, *probe.strides]]
    return layout if rows is not None and rows.tolist() == expected else None


def _find_layout() -> _FieldOffsets | None:
    ptr, device_id, shape = 0x7654321000, 1234, (2, 3, 5, 7, 11)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(ptr, 2**20, None, device_id), 0)
    probe = cupy.ndarray(shape, "uint8", pointer)

    def words(obj: Any) -> list[int]:
        return [int(_read(_index(id(obj)), word)) for word in range(type(obj).__basicsize__ // 8)]

    fields, held = words(probe), (probe,)
    if _read(_index(id(held)), tuple.__basicsize__ // 8) != id(probe):
        return None
    vectors = {
        tuple([int(_read(_index(first), axis)) for axis in range(len(shape))]): word
        for word, first in enumerate(fields[:-2])
        if first > 2**16 and fields[word + 1] == first + 8 * len(shape) <= fields[word + 2]
    }
    try:
        return _FieldOffsets(
            fields.index(id(cupy.ndarray)),
            vectors[shape],
            vectors[probe.strides],
            fields.index(id(probe.dtype)),
            fields.index(id(probe.data)),
            words(probe.data).index(ptr),
            [word & 0xFFFFFFFF for word in words(probe.data)].index(device_id),
        )
    except (KeyError, ValueError):
        return None

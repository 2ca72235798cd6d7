"""Define the small compiled entry points. Every argument is an integer or an address."""

from __future__ import annotations

from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import Code, Int, Variable, inline, words
from draster._kernels.cpu.layout import (
    ARGUMENTS,
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_NDIM,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    C_INT,
    FIRST,
    OBJECT_TYPE,
    STOP,
    TUPLE_ITEMS,
)

_PREFETCH_DISTANCE = 16


@inline
def _copy_region(code: Code, *arguments: Int) -> Int:
    return code.call_c("draster_copy_region", *arguments)


def copy_views(dst_array: int, src_array: int, itemsize: int, most: int) -> int:
    """Call `copy_region` on two NumPy arrays of one shape, given as object addresses."""
    dst, src = words(dst_array), words(src_array)
    rank, size = src[ARRAY_NDIM] & C_INT, src[ARRAY_SHAPE]
    src_strides, dst_strides = src[ARRAY_STRIDES], dst[ARRAY_STRIDES]
    return _copy_region(
        src[ARRAY_DATA], dst[ARRAY_DATA], rank, size, src_strides, dst_strides, itemsize, most
    )


def run_rows(call_address: int) -> int:
    """Call `copy_region` on table rows. Arguments: table, rank, item size, `most`, `declined`.

    Each row's result goes in the list `declined`. Without a list, the first row declined stops
    the call. Returns four times the row it stopped at, plus that row's result.
    """
    call = words(call_address)
    rank, itemsize, most = call[ARGUMENTS + 1], call[ARGUMENTS + 2], call[ARGUMENTS + 3]
    for number in range(call[FIRST], call[STOP]):
        row = call[ARGUMENTS] + number * (16 + 24 * rank)
        size, src, dst = row + 16, words(row)[0], words(row)[1]
        declined = _copy_region(
            src, dst, rank, size, size + 8 * rank, size + 16 * rank, itemsize, most
        )
        if call[ARGUMENTS + 4]:
            words(call[ARGUMENTS + 4])[number] = declined
        elif declined:
            return 4 * number + declined
    return 4 * call[STOP]


def move_runs(call_address: int) -> int:
    """Copy one run at each pair of addresses. Arguments: sources, targets, bytes in a run."""
    return _move_runs(call_address)


@inline
def _move_runs(code: Code, call: Int) -> None:
    sources, targets, nbytes = (call + 8 * ARGUMENTS).words(3)
    first, stop = call[FIRST], call[STOP]
    for width in vectors.size_classes(code, nbytes):
        with code.loop(first, stop) as k:
            ahead = code.min(k + _PREFETCH_DISTANCE, stop - 1)
            code.prefetch(sources[ahead])
            code.prefetch(targets[ahead])
            vectors.move_in_class(code, sources[k], targets[k], nbytes, width)


def describe(arrays: int, count: int, table: int) -> int:
    """Fill in `src_address`, `size` and `src_strides` of a region table from a tuple of arrays.

    Returns -1 if an object's type or rank is not the first's. Otherwise bit 0 says that shapes
    or strides differ, and bit 1 that the dtypes are not all the same object.
    """
    return _describe(arrays + 8 * TUPLE_ITEMS, count, table)


@inline
def _describe(code: Code, arrays: Int, count: Int, table: Int) -> Int:
    first = arrays[0]
    rank = first[ARRAY_NDIM] & C_INT
    result = Variable(code, 0)
    with code.loop(0, count) as number:
        array, row = arrays[number], table + number * (rank * 24 + 16)
        same_type = array[OBJECT_TYPE].equals(first[OBJECT_TYPE])
        fits = same_type & (code.select(same_type, array, first)[ARRAY_NDIM] & C_INT).equals(rank)
        result.set(result.get() | code.select(fits, 0, -1))
        with code.when(fits):
            row[0] = array[ARRAY_DATA]
            other_dtype = array[ARRAY_DTYPE].differs(first[ARRAY_DTYPE])
            result.set(result.get() | code.select(other_dtype, 2, 0))
            with code.loop(0, rank) as k:
                size, stride = array[ARRAY_SHAPE][k], array[ARRAY_STRIDES][k]
                row[k + 2], row[k + rank + 2] = size, stride
                unlike = size.differs(table[k + 2]) | stride.differs(table[k + rank + 2])
                result.set(result.get() | code.select(unlike, 1, 0))
    return result.get()

"""Emit the loops that select items: by indices, a mask or a diagonal, or from runs in turn."""

from __future__ import annotations

import functools
import itertools

from llvmlite import ir

from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import I64, Code, Int, Variable, Vector, inline
from draster._kernels.cpu.layout import (
    AHEAD_BYTES,
    ARGUMENTS,
    CHANNELS,
    FIRST,
    LINE_BYTES,
    STOP,
    ZIP_BYTES,
)
from draster._kernels.cpu.nests import rows_of

_WIDTHS = (1, 2, 4, 8)  # of the items that get a loop of their own
_AHEAD = 16  # indices, for prefetching
_INDEX_WIDTHS = (8, 4, 2, 1)
_BATCH = 64  # items
_LANES = 8  # indices that are checked at once
_UNROLL = 8
_MASK_STEP = 8


def pick_rows(call_address: int) -> int:
    """Copy indexed items. Arguments: the axes, source, destination, indices, and a record.

    The record holds a flag that is set if an index is out of bounds, the bytes of an item and of
    an index, the distance to the source's next row, the number of indexed axes, then the size and
    stride of each. An item's indices are adjacent.
    """
    return _pick_rows(call_address)


@inline
def _pick_rows(code: Code, call: Int) -> None:
    record, positions = call[ARGUMENTS + 4], code.stack(_BATCH)
    _, nbytes, index_bytes, next_row, columns, extent, stride = record.words(7)
    lead = code.min((nbytes + (AHEAD_BYTES - 1)) // nbytes, _AHEAD)
    with code.escapable() as stop, rows_of(code, call) as (count, starts, steps):

        def index_at(address: Int) -> Int:
            index = Variable(code, 0)
            for number in code.first_of(map(index_bytes.equals, _INDEX_WIDTHS)):
                loaded = _load_indices(code, address, _INDEX_WIDTHS[number], 1)
                index.set(Int(code, code.builder.bitcast(loaded, I64)))
            return index.get()

        def position_at(address: Int, extent: Int) -> Int:
            position = Variable(code, index := index_at(address))
            with code.when(code.outside(index, extent), likely=False):
                position.set(index + extent)
                with code.when(code.outside(index + extent, extent)):
                    record[0] = 1
                    stop()
            return position.get()

        def places(k: Int) -> list[Int]:
            return [start + k * step for start, step in zip(starts, steps, strict=True)]

        batched = columns.equals(1) & (nbytes <= _WIDTHS[-1]) & (nbytes & (nbytes - 1)).equals(0)
        with code.either(batched) as (in_batches, one_by_one):
            with in_batches, code.loop(0, count, _BATCH) as first:
                # The processor cannot foresee a random walk along a row, so fetch the next row.
                (src, dst, indices), items = places(first), code.min(count - first, _BATCH)
                with code.loop(0, nbytes * items, LINE_BYTES) as line:
                    code.prefetch(starts[0] + next_row + first * stride + line)
                    vectors.prefetch_result(code, dst + AHEAD_BYTES + line)
                packed = items.equals(_BATCH) & steps[2].equals(index_bytes)
                width = code.select(packed, index_bytes, 0)
                checked = _check_batch(code, indices, width, extent, positions)
                with code.loop(checked, items) as k:
                    positions[k] = position_at(indices + k * steps[2], extent)
                _move_batch(code, [src, dst], steps, stride, positions, items, nbytes)
            with one_by_one, code.loop(0, count) as k:
                src, dst, indices = places(k)
                next_src, next_dst, next_indices = places(code.min(k + lead, count - 1))
                source, ahead = Variable(code, src), Variable(code, next_src)
                with code.loop(0, columns) as column:
                    size, step = (record + 40 + column * 16).words(2)
                    within = column * index_bytes
                    source.set(source.get() + position_at(indices + within, size) * step)
                    ahead.set(ahead.get() + index_at(next_indices + within) * step)
                with code.either(nbytes >= LINE_BYTES) as (long, short):
                    with long:
                        vectors.move_lines(code, source.get(), dst, nbytes, ahead.get(), next_dst)
                    with short:
                        code.prefetch(ahead.get())
                        vectors.move_part_of_line(code, source.get(), dst, nbytes)


def _load_indices(code: Code, address: Int, width: int, count: int) -> Vector:
    indices = code.view(code.load(address, width * count), width)
    return code.builder.sext(indices, ir.VectorType(I64, count))


def _check_batch(code: Code, indices: Int, width: Int, extent: Int, positions: Int) -> Int:
    """Widen a batch of adjacent indices, in vectors. Return its length if all are in `extent`.

    Returns 0 if one is negative or too large, or if `width` is 0.
    """
    builder, checked = code.builder, Variable(code, 0)
    for number in code.first_of(map(width.equals, _INDEX_WIDTHS)):
        size, limit, outside = _INDEX_WIDTHS[number], code.splat(extent.value, _LANES), []
        for first in range(0, _BATCH, _LANES):
            if first * size % LINE_BYTES == 0:
                code.prefetch(indices + (first * size + AHEAD_BYTES))
            wide = _load_indices(code, indices + first * size, size, _LANES)
            code.store(positions + 8 * first, wide)
            outside.append(builder.icmp_unsigned(">=", wide, limit))
        lanes = builder.bitcast(functools.reduce(builder.or_, outside), ir.IntType(_LANES))
        checked.set(code.select(Int(code, builder.zext(lanes, I64)).equals(0), _BATCH, 0))
    return checked.get()


def _move_batch(
    code: Code, at: list[Int], steps: list[Int], stride: Int, positions: Int, count: Int, size: Int
) -> None:
    src, dst, whole = Variable(code, at[0]), Variable(code, at[1]), count & -_UNROLL
    in_row = steps[0].equals(0) & steps[1].equals(size) & stride.equals(size)

    def move(width: int, src_step: Int | int, dst_step: Int | int, stride: Int | int) -> None:
        for start, stop, unroll in ((0, whole, _UNROLL), (whole, count, 1)):
            with code.loop(start, stop, unroll) as first:
                for k in range(unroll):
                    item = src.get() + positions[first + k] * stride
                    code.store(dst.get(), code.load(item, width))
                    src.set(src.get() + src_step)
                    dst.set(dst.get() + dst_step)

    for number in code.first_of(map(size.equals, _WIDTHS)):
        width = _WIDTHS[number]
        with code.either(in_row) as (packed, strided):
            with packed:  # constant steps cost no instructions of their own
                move(width, 0, width, width)
            with strided:
                move(width, steps[0], steps[1], stride)


def compress_parts(call_address: int) -> int:
    """Copy the items that a mask selects. Arguments: source, mask, bytes of an item, and edges.

    Each edge is a position in the mask, and the address of the first item selected from there on.
    """
    return _compress_parts(call_address)


@inline
def _compress_parts(code: Code, call: Int) -> None:
    src, mask, nbytes, edges = (call + 8 * ARGUMENTS).words(4)

    def selects(position: Int) -> Int:
        byte = code.builder.bitcast(code.load(mask + position, 1), ir.IntType(8))
        return Int(code, code.builder.zext(byte, I64)).differs(0)

    with code.loop(call[FIRST], call[STOP]) as part:
        first, start, stop, end = (edges + part * 16).words(4)
        position, dst = Variable(code, first), Variable(code, start)
        # Every item is stored, and the next overwrites it unless it is selected: that needs no
        # branch, but must stop short of the next part, which another thread may have written.
        for number in code.first_of(nbytes.equals(width) for width in _WIDTHS):
            width = _WIDTHS[number]
            with code.escapable() as near_end, code.loop(first, stop - _MASK_STEP, _MASK_STEP) as k:
                with code.when(dst.get() + _MASK_STEP * width > end):
                    near_end()
                with code.when(code.load_word(mask + k).differs(0)):
                    for lane in range(_MASK_STEP):
                        code.store(dst.get(), code.load(src + (k + lane) * width, width))
                        dst.set(dst.get() + code.select(selects(k + lane), width, 0))
                position.set(k + _MASK_STEP)
        with code.escapable() as full, code.loop(position.get(), stop) as k:
            with code.when(dst.get() >= end):
                full()
            with code.when(selects(k)):
                vectors.move(code, src + k * nbytes, dst.get(), nbytes)
                dst.set(dst.get() + nbytes)


def triangle_rows(call_address: int) -> int:
    """Copy one side of each row, and clear the other.

    Arguments: the axes, source, destination, the offset where the sides meet, the bytes of a row,
    and 1 to keep the right side.
    """
    return _triangle_rows(call_address)


@inline
def _triangle_rows(code: Code, call: Int) -> None:
    nbytes, right = call[ARGUMENTS + 4], call[ARGUMENTS + 5].equals(1)
    with rows_of(code, call) as (count, starts, steps), code.loop(0, count) as k:
        src, dst, edge = (a + k * step for a, step in zip(starts, steps, strict=True))
        edge = code.select(edge < 0, 0, code.min(edge, nbytes))
        kept_at, kept = code.select(right, edge, 0), code.select(right, nbytes - edge, edge)
        vectors.move(code, src + kept_at, dst + kept_at, kept)
        code.call_c("draster_memset", dst + code.select(right, 0, edge), 0, nbytes - kept)


def zip_runs(call_address: int) -> int:
    """Interleave the items of a few runs, a vector of each at a time.

    Arguments: the list of sources, their number, the destination, the bytes of an item and of a
    run. A run has a vector or more, and the last overlaps its neighbour.
    """
    return _zip_runs(call_address)


@inline
def _zip_runs(code: Code, call: Int) -> None:
    sources, count, dst, itemsize, nbytes = (call + 8 * ARGUMENTS).words(5)
    cases = list(itertools.product(CHANNELS, _WIDTHS))
    for number in code.first_of(count.equals(n) & itemsize.equals(size) for n, size in cases):
        channels, width = cases[number]
        starts, items = sources.words(channels), ZIP_BYTES // width
        picks = [k * items + item for item in range(items) for k in range(channels)]
        with code.loop(call[FIRST] * ZIP_BYTES, call[STOP] * ZIP_BYTES, ZIP_BYTES) as at:
            at = code.min(at, nbytes - ZIP_BYTES)
            loaded = [code.view(code.load(start + at, ZIP_BYTES), width) for start in starts]
            if channels > 2:
                pairs = loaded[:2], (loaded[2], loaded[-1])
                loaded = [code.shuffle(a, b, range(2 * items)) for a, b in pairs]
            code.store(dst + at * channels, code.shuffle(loaded[0], loaded[1], picks))

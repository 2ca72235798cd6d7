"""Emit the loops that select items: by indices, by a mask, and by a matrix's diagonal."""

from __future__ import annotations

from llvmlite import ir

from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import I64, Code, Int, Variable, inline
from draster._kernels.cpu.layout import AHEAD_BYTES, ARGUMENTS, FIRST, LINE_BYTES, STOP
from draster._kernels.cpu.nests import rows_of

_WIDTHS = (1, 2, 4, 8)  # of the items that get a loop of their own
_AHEAD = 16  # indices, for prefetching
_BATCH = 64  # items
_MASK_STEP = 8


def pick_rows(call_address: int) -> int:
    """Copy indexed items. Arguments: the axes, source, destination, indices, and a record.

    The record holds a flag that is set if an index is out of bounds, the bytes of an item, the
    distance to the source's next row, the number of indexed axes, then the size and stride of
    each. An item's indices are adjacent.
    """
    return _pick_rows(call_address)


@inline
def _pick_rows(code: Code, call: Int) -> None:
    record = call[ARGUMENTS + 4]
    _, nbytes, next_row, columns, extent, stride = record.words(6)
    lead = code.min((nbytes + (AHEAD_BYTES - 1)) // nbytes, _AHEAD)
    with code.escapable() as stop, rows_of(code, call) as (count, starts, steps):

        def offset(index: Int, extent: Int, stride: Int) -> Int:
            position = Variable(code, index)
            with code.when(code.outside(index, extent), likely=False):
                position.set(index + extent)
                with code.when(code.outside(index + extent, extent)):
                    record[0] = 1
                    stop()
            return position.get() * stride

        def places(k: Int) -> list[Int]:
            return [start + k * step for start, step in zip(starts, steps, strict=True)]

        own_loops = [columns.equals(1) & nbytes.equals(width) for width in _WIDTHS]
        for number in code.first_of([*own_loops, nbytes > 0]):
            if number < len(_WIDTHS):
                # The processor cannot foresee a random walk along a row, so fetch the next row.
                with code.loop(0, count, _BATCH) as first:
                    with code.loop(0, _BATCH * _WIDTHS[number], LINE_BYTES) as line:
                        code.prefetch(starts[0] + next_row + first * stride + line)
                    with code.loop(first, code.min(first + _BATCH, count)) as k:
                        src, dst, indices = places(k)
                        item = src + offset(indices[0], extent, stride)
                        code.store(dst, code.load(item, _WIDTHS[number]))
                continue
            with code.loop(0, count) as k:
                src, dst, indices = places(k)
                next_src, next_dst, next_indices = places(code.min(k + lead, count - 1))
                source, ahead = Variable(code, src), Variable(code, next_src)
                with code.loop(0, columns) as column:
                    size, step = (record + 32 + column * 16).words(2)
                    source.set(source.get() + offset(indices[column], size, step))
                    ahead.set(ahead.get() + next_indices[column] * step)
                with code.either(nbytes >= LINE_BYTES) as (long, short):
                    with long:
                        vectors.move_lines(code, source.get(), dst, nbytes, ahead.get(), next_dst)
                    with short:
                        code.prefetch(ahead.get())
                        vectors.move_part_of_line(code, source.get(), dst, nbytes)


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

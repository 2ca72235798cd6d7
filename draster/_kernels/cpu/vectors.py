"""Emit SIMD operations, in portable LLVM IR that becomes AVX2, AVX-512 or NEON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llvmlite import ir

from draster._kernels.cpu.emit import I8, Code, Int, Vector
from draster._kernels.cpu.layout import LANE_BYTES, LINE_BYTES

_LIBC_BYTES = 1024  # from here up, the C library's copy is worth its call


def transpose(code: Code, rows: Sequence[Int], itemsize: int) -> list[Vector]:
    """Load a lane at each address in `rows`, and return the columns.

    There are as many rows as a lane has items, or twice that for columns two lanes long.
    """
    side = LANE_BYTES // itemsize
    vectors = load_lanes(code, rows, itemsize)
    if len(rows) > side:
        pairs = zip(vectors[:side], vectors[side:], strict=True)
        vectors = [code.shuffle(a, b, range(2 * side)) for a, b in pairs]
    return interleave(code, vectors, side)


def load_lanes(code: Code, addresses: Sequence[Int], itemsize: int) -> list[Vector]:
    return [code.view(code.load(address, LANE_BYTES), itemsize) for address in addresses]


def transpose_lines(code: Code, rows: Sequence[Int], itemsize: int) -> list[Vector]:
    """Load a cache line's worth at each address in `rows`, and return the columns as bytes."""
    lines = [code.view(code.load(address, LINE_BYTES), itemsize) for address in rows]
    return [code.view(column, 1) for column in interleave(code, lines, len(rows), LINE_BYTES)]


def interleave(
    code: Code, vectors: list[Vector], rows: int, lane_bytes: int = LANE_BYTES
) -> list[Vector]:
    """Take the vectors, lane by lane, as a matrix of `rows` rows, and transpose it.

    Each of log2(rows) rounds interleaves the first half of the items with the second.
    """
    half, count = len(vectors) // 2, vectors[0].type.count
    side = 8 * lane_bytes // vectors[0].type.element.width
    low = [
        lane + item + operand
        for lane in range(0, count, side)
        for item in range(side // 2)
        for operand in (0, count)
    ]
    high = [pick + side // 2 for pick in low]
    for _ in range(rows.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
    return vectors


def look_up(code: Code, lane: Vector, picks: Vector) -> Vector:
    """Return `lane[picks]` for indices known only at run time, and zero where one is 0x80."""
    return code.call("draster_look_up", lane.type, lane, picks)


def splice(code: Code, head: Vector, tail: Vector, head_bytes: Int) -> Vector:
    """Return a cache line with the first `head_bytes` of `head` and the rest of `tail`."""
    builder = code.builder
    positions = ir.Constant(head.type, list(range(LINE_BYTES)))
    edge = code.splat(builder.trunc(head_bytes.value, I8), LINE_BYTES)
    return builder.select(builder.icmp_signed("<", positions, edge), head, tail)


def funnel(code: Code, earlier: Vector, later: Vector, held: Int) -> Vector:
    """Return a cache line with the last `held` bytes of `earlier`, then the start of `later`."""
    positions = ir.Constant(later.type, list(range(LINE_BYTES, 2 * LINE_BYTES)))
    shift = code.splat(code.builder.trunc(held.value, I8), LINE_BYTES)
    picks = code.builder.sub(positions, shift)
    return code.call("draster_pick_line", later.type, earlier, later, picks)


def size_classes(code: Code, nbytes: Int) -> Iterator[int]:
    """Branch on the largest power of two, up to a line, that `nbytes` reaches."""
    widths = (64, 32, 16, 8, 4, 2, 1)
    for number in code.first_of(nbytes >= width for width in widths):
        yield widths[number]


def move_in_class(code: Code, src: Int, dst: Int, nbytes: Int, width: int) -> None:
    """Copy exactly `nbytes` of the size class `width`. The last move overlaps the one before."""
    last = nbytes - width
    if width == LINE_BYTES:
        with code.either(nbytes >= _LIBC_BYTES) as (long, short):
            with long:
                code.call_c("draster_memcpy", dst, src, nbytes)
            with short, code.loop(0, last, width) as at:
                code.store(dst + at, code.load(src + at, width))
    elif width > 1:
        code.store(dst, code.load(src, width))
    code.store(dst + last, code.load(src + last, width))


def move(code: Code, src: Int, dst: Int, nbytes: Int) -> None:
    """Copy any number of bytes, touching no others."""
    for width in size_classes(code, nbytes):
        move_in_class(code, src, dst, nbytes, width)


def move_lines(code: Code, src: Int, dst: Int, nbytes: Int, next_src: Int, next_dst: Int) -> None:
    """Copy a cache line or more, and prefetch as much at two other addresses.

    A core waits for few misses at once, so out of the cache this beats the C library's copy.
    """
    with code.loop(0, nbytes, LINE_BYTES) as at:
        at = code.min(at, nbytes - LINE_BYTES)
        code.prefetch(next_src + at)
        prefetch_result(code, next_dst + at)
        code.store(dst + at, code.load(src + at, LINE_BYTES))


def prefetch_result(code: Code, address: Int) -> None:
    """Prefetch a line of a result that is written in order, unless the processor does better."""
    with code.when(code.call_c("draster_foresees_rows").equals(0)):
        code.prefetch(address)


def move_part_of_line(code: Code, src: Int, dst: Int, nbytes: Int) -> None:
    move(code, src, dst, nbytes & (LINE_BYTES - 1))  # the mask lets LLVM drop the memcpy branch

"""Sort and merge a region's axes, and define the record of one kernel launch."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that the cache reads or writes
# The stride of an axis that steps through a list of addresses; `locate` in common.cuh reads it.
LISTED = 1 << 42
MAX_LISTED = 1 << 20
# Kernels count in 32 bits, so larger regions are cut. Offsets are 64-bit throughout.
MAX_LAUNCH_BYTES = 2**30


class Axis(NamedTuple):
    size: int
    src: int
    dst: int


class Loops(NamedTuple):
    """Holds a region's merged axes, innermost in the destination first, in aligned units."""

    axes: list[Axis]
    unit_bytes: int
    src_offset: int
    dst_offset: int
    src_bits: int  # low bits of the first addresses, after the offsets
    dst_bits: int
    several_sources: bool = False  # an axis may step from one array to another

    @property
    def units(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def total_bytes(self) -> int:
        return self.units * self.unit_bytes

    @property
    def ragged(self) -> bool:
        """Return whether some row of the destination starts in the middle of a vector."""
        return alignment(self.dst_bits, *[axis.dst for axis in self.axes[1:]]) < VECTOR_BYTES


class Variant(NamedTuple):
    """Names a kernel's file, and the constants that it is compiled with."""

    name: str
    constants: tuple[tuple[str, int], ...]


class Launch(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    plan: bytes  # the kernel's `Plan` struct
    src_offset: int
    dst_offset: int


def normalise(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    itemsize: int,
    src_bits: int,
    dst_bits: int,
) -> Loops:
    """Sort and merge the axes, and take the widest unit that every access is aligned to.

    `src_bits` and `dst_bits` are the low bits of the first addresses. An item is itself an axis
    of bytes, so 12-byte items become three units of 4, and rows of 64 bytes four units of 16.
    """
    src_offset = dst_offset = 0
    ordered = []
    for n, src, dst in zip(size, src_strides, dst_strides, strict=True):
        if n == 1:
            continue
        if dst < 0:
            src_offset += (n - 1) * src
            dst_offset += (n - 1) * dst
            src, dst = -src, -dst
        ordered.append((dst, src, n))
    ordered.sort()
    axes = [Axis(itemsize, 1, 1)]
    bits = VECTOR_BYTES | src_bits | dst_bits
    for dst, src, n in ordered:
        inner = axes[-1]
        if src == inner.src * inner.size and dst == inner.dst * inner.size:
            axes[-1] = Axis(inner.size * n, inner.src, inner.dst)
        else:
            axes.append(Axis(n, src, dst))
            bits |= src | dst
    bits |= axes[0].size | src_offset | dst_offset
    unit_bytes = bits & -bits
    if axes[0].size == unit_bytes:
        del axes[0]
    else:
        axes[0] = Axis(axes[0].size // unit_bytes, unit_bytes, unit_bytes)
    src_bits, dst_bits = src_bits | src_offset, dst_bits | dst_offset
    return Loops(axes, unit_bytes, src_offset, dst_offset, src_bits, dst_bits)


def parts_of(loops: Loops) -> Iterator[Loops]:
    """Split `loops` into parts of at most MAX_LAUNCH_BYTES."""
    length, _, stride = loops.axes[-1] if len(loops.axes) > 1 else (0, 0, 0)
    if loops.total_bytes > MAX_LAUNCH_BYTES:
        k = max(range(len(loops.axes)), key=lambda k: loops.axes[k].size)
        size = loops.axes[k].size
        for half in _split(loops, k, size // 2 if size < 512 else size // 512 * 256):
            yield from parts_of(half)
    elif length > 2**16 and stride < 64 and length * stride % VECTOR_BYTES:
        # One odd end of a long interleave would make every tile count as unaligned.
        yield from _split(loops, len(loops.axes) - 1, length - length % VECTOR_BYTES)
    else:
        yield loops


def _split(loops: Loops, k: int, at: int) -> Iterator[Loops]:
    size, src, dst = loops.axes[k]
    for start, count in (0, at), (at, size - at):
        part = [Axis(count, src, dst)] if count > 1 else []
        yield Loops(
            loops.axes[:k] + part + loops.axes[k + 1 :],
            loops.unit_bytes,
            loops.src_offset + start * src,
            loops.dst_offset + start * dst,
            loops.src_bits | start * src,
            loops.dst_bits | start * dst,
            loops.several_sources,
        )


def alignment(*numbers: int) -> int:
    """Return the largest power of two, up to a vector, that divides all the numbers."""
    return math.gcd(VECTOR_BYTES, *numbers)


def divisor(value: int) -> tuple[int, int, int]:
    """Return the fields of a `Divisor` in common.cuh, which divides by multiplying."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


_AXIS = struct.Struct("<3I4x2q")


def pack_axes(axes: Sequence[Axis]) -> bytes:
    """Pack an `Axis[31]` of common.cuh: MAX_LAUNCH_BYTES has no more factors than that."""
    packed = b"".join([_AXIS.pack(*divisor(size), src, dst) for size, src, dst in axes])
    return packed.ljust(31 * _AXIS.size, b"\0")


def round_up(a: int, multiple: int) -> int:
    return a + -a % multiple

"""Emit the loops that cast items, with the bits that NumPy and ml_dtypes give.

Numbers go through float32, in vector registers. The many kinds of float8 go through a table that
ml_dtypes has filled in (see `casting`).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from draster._kernels.cpu import layout as at
from draster._kernels.cpu.emit import I32, I64, Code, Int, Vector, inline
from draster._kernels.cpu.nests import rows_of

_LANES = at.CAST_LANES
_BUFFER_ITEMS = 512  # of a strided row, which is cast on the stack
_WORDS, _HALVES = ir.VectorType(I32, _LANES), ir.VectorType(ir.IntType(16), _LANES)
_FLOATS, _DOUBLES = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.DoubleType(), _LANES)
_INFINITY, _SIGN = 0x7F800000, 0x80000000
_TOO_LARGE_FOR_HALF = 0x477FF000  # 65520, which rounds to infinity


def cast_run(cast: int, src: int, dst: int, count: int) -> int:
    """Cast `count` adjacent items, as the record `cast` says."""
    return _cast_run(cast, src, dst, count)


def cast_rows(call_address: int) -> int:
    """Cast strided items. Arguments: the axes, source, destination, and the cast's record."""
    return _cast_rows(call_address)


@inline
def _cast_rows(code: Code, call: Int) -> None:
    buffers = code.stack(_BUFFER_ITEMS), code.stack(_BUFFER_ITEMS)
    axis = code.stack(3)

    def copy(src: Int, dst: Int, count: Int, src_step: Int, dst_step: Int, itemsize: Int) -> None:
        axis[0], axis[1], axis[2] = count, src_step, dst_step
        arguments = axis, axis + 8, axis + 16, itemsize, at.NO_LIMIT
        code.call_c("draster_copy_region", src, dst, 1, *arguments)

    with rows_of(code, call) as (count, (src, dst, cast), (src_step, dst_step, _)):
        src_bytes, dst_bytes = cast[at.CAST_SRC_BYTES], cast[at.CAST_DST_BYTES]
        gathers, scatters = src_step.differs(src_bytes), dst_step.differs(dst_bytes)
        batch = code.select(gathers | scatters, _BUFFER_ITEMS, count)
        with code.loop(0, count, batch) as first:
            source, target = src + first * src_step, dst + first * dst_step
            items = code.min(batch, count - first)
            images = src_bytes.equals(1) & (items > _LANES)
            cases = [images & src_step.equals(channels) for channels in at.CHANNELS]
            for number in code.first_of([*cases, gathers]):
                if number < len(cases):
                    _one_channel(code, source, buffers[0], items, at.CHANNELS[number])
                else:
                    copy(source, buffers[0], items, src_step, src_bytes, src_bytes)
            read = code.select(gathers, buffers[0], source)
            written = code.select(scatters, buffers[1], target)
            code.call_address(cast[at.CAST_RUN], cast, read, written, items)
            with code.when(scatters):
                copy(buffers[1], target, items, dst_bytes, dst_step, dst_bytes)


def _one_channel(code: Code, src: Int, dst: Int, count: Int, channels: int) -> None:
    """Pack more than a vector of bytes that lie `channels` apart, reading none beyond the ends."""

    def pack(first: Int | int, before: int) -> None:
        pixels = code.load(src + first * channels - before, _LANES * channels)
        code.store(
            dst + first, code.shuffle(pixels, pixels, range(before, _LANES * channels, channels))
        )

    pack(0, 0)
    with code.loop(_LANES, count, _LANES) as first:
        code.prefetch(src + first * channels + at.AHEAD_BYTES)
        pack(code.min(first, count - _LANES), channels - 1)


@inline
def _cast_run(code: Code, cast: Int, src: Int, dst: Int, count: Int) -> None:
    # Less than a vector is cast on the stack. Otherwise the last vector overlaps its neighbour.
    short, padded, spare = count < _LANES, code.stack(_LANES), code.stack(_LANES)
    with code.when(short):
        code.store(padded, ir.Constant(ir.VectorType(I64, _LANES), None))
        code.call_c("draster_memcpy", padded, src, count * cast[at.CAST_SRC_BYTES])
    read, written = code.select(short, padded, src), code.select(short, spare, dst)
    last, loop, detail = (
        code.select(short, 0, count - _LANES),
        cast[at.CAST_LOOP],
        cast[at.CAST_DETAIL],
    )
    for number in code.first_of(loop.equals(number) for number in range(len(at.CASTS))):
        kind, old, new = at.CASTS[number]
        sizes = [at.NUMBER_BYTES.get(item, item) for item in (old, new)]
        ahead = cast[at.CAST_AHEAD]
        with (
            code.loop(0, 2) as tail,  # the last vector is a loop of its own, which shares the code
            code.loop(tail * last, last + tail, _LANES) as first,
        ):
            source, target = read + first * sizes[0], written + first * sizes[1]
            with code.when(ahead > 0):
                for address, size in zip((source, target), sizes, strict=True):
                    for line in range(0, size * _LANES, at.LINE_BYTES):
                        code.prefetch(address + ahead + line)
            if kind == "table":
                _look_up(code, detail, source, target, old, new)
            elif kind == "clamp":
                code.store(target, _clamped(code, code.load(source, _LANES * sizes[0]), new))
            else:
                items = code.load(source, _LANES * sizes[0])
                code.store(target, _Cast(code, cast, detail).between(old, new, items))
    with code.when(short):
        code.call_c("draster_memcpy", dst, spare, count * cast[at.CAST_DST_BYTES])


def _look_up(code: Code, table: Int, src: Int, dst: Int, src_bytes: int, dst_bytes: int) -> None:
    builder = code.builder
    for lane in range(_LANES):
        item = code.load(src + lane * src_bytes, src_bytes)
        key = builder.zext(builder.bitcast(item, ir.IntType(8 * src_bytes)), I64)
        if src_bytes == 4:
            # The low half of a float32 only breaks ties, so one bit stands for all of it.
            sticky = builder.add(builder.and_(key, I64(0xFFFF)), I64(0xFFFF))
            key = builder.lshr(builder.or_(key, sticky), I64(16))
        code.store(dst + lane * dst_bytes, code.load(table + Int(code, key) * dst_bytes, dst_bytes))


def _clamped(code: Code, items: Vector, new: str) -> Vector:
    builder, limits, wide = code.builder, np.iinfo(new), code.view(items, 8)
    for beyond, end in ("<", limits.min), (">", limits.max):
        ends = wide.type([end] * _LANES)
        wide = builder.select(builder.icmp_signed(beyond, wide, ends), ends, wide)
    return builder.trunc(wide, ir.VectorType(ir.IntType(limits.bits), _LANES))


def _all(number: int) -> Vector:
    return ir.Constant(_WORDS, [number] * _LANES)


class _Cast:
    """Emits the cast of one vector. In between, it holds the bits of float32 values."""

    def __init__(self, code: Code, record: Int, quiet_bit: Int) -> None:
        self.code, self.builder, self.record = code, code.builder, record
        self.quiet_bit = code.splat(self.builder.trunc(quiet_bit.value, I32), _LANES)

    def between(self, old: str, new: str, items: Vector) -> Vector:
        builder = self.builder
        bits = self._widened(old, self.code.view(items, at.NUMBER_BYTES[old]))
        if new == "float32":
            return bits
        if new == "float64":
            return builder.fpext(builder.bitcast(bits, _FLOATS), _DOUBLES)
        if new == "float16":
            return self._to_half(bits, old)
        if new not in at.FLOATS:
            return self._to_integer(builder.bitcast(bits, _FLOATS), new)
        odd = builder.and_(builder.lshr(bits, _all(16)), _all(1))
        rounded = builder.add(builder.add(bits, odd), _all(0x7FFF))
        if "float" in old:
            nan = builder.or_(builder.and_(bits, _all(_SIGN)), _all(0x7FC00000))
            rounded = builder.select(self._above(bits, _INFINITY), nan, rounded)
        return builder.trunc(builder.lshr(rounded, _all(16)), _HALVES)

    def _widened(self, old: str, items: Vector) -> Vector:
        builder = self.builder
        if old == "float32":
            return items
        if old == "bfloat16":
            return builder.shl(builder.zext(items, _WORDS), _all(16))
        if old == "float16":
            # The processor makes a signalling NaN quiet, and NumPy may not.
            bits = self.code.call("draster_from_half", _WORDS, items)
            own = builder.or_(builder.shl(builder.zext(items, _WORDS), _all(13)), self.quiet_bit)
            nan = builder.and_(bits, builder.or_(own, _all(0xFFBFFFFF)))
            return builder.select(self._above(bits, _INFINITY), nan, bits)
        if old == "float64":
            bits = builder.bitcast(
                builder.fptrunc(builder.bitcast(items, _DOUBLES), _FLOATS), _WORDS
            )
            infinite = builder.icmp_signed("==", self._size(bits), _all(_INFINITY))
            with self.code.when(self._any(infinite)):
                wide = builder.add(items, items)  # without the sign
                finite = builder.icmp_unsigned("<", wide, wide.type([0x7FF << 53] * _LANES))
                self._note_overflow(builder.and_(infinite, finite))
            return bits
        extend = builder.zext if old.startswith("u") else builder.sext
        return builder.bitcast(builder.sitofp(extend(items, _WORDS), _FLOATS), _WORDS)

    def _to_integer(self, values: Vector, new: str) -> Vector:
        """Truncate. What does not fit is noted, since its result varies with NumPy's build."""
        builder, limits = self.builder, np.iinfo(new)
        low, high = (_FLOATS([float(n)] * _LANES) for n in (limits.min, limits.max + 1))
        below, above = (
            builder.fcmp_unordered("<", values, low),
            builder.fcmp_ordered(">=", values, high),
        )
        self._note_overflow(builder.or_(below, above))
        return builder.trunc(
            builder.fptosi(values, _WORDS), ir.VectorType(ir.IntType(limits.bits), _LANES)
        )

    def _to_half(self, bits: Vector, old: str) -> Vector:
        builder = self.builder
        half = self.code.call("draster_to_half", _HALVES, bits)
        if at.NUMBER_BYTES[old] == 1:
            return half
        too_large = self._above(bits, _TOO_LARGE_FOR_HALF - 1)

        def with_nans() -> Vector:
            finite = builder.icmp_signed("<", self._size(bits), _all(_INFINITY))
            self._note_overflow(builder.and_(too_large, finite))
            payload = _all(0x200)  # ml_dtypes drops it
            if old == "float32":  # NumPy keeps the top of it, or makes that 1
                payload = builder.and_(builder.lshr(bits, _all(13)), _all(0x3FF))
                payload = builder.or_(payload, self.quiet_bit)
                payload = builder.select(
                    builder.icmp_signed("==", payload, _all(0)), _all(1), payload
                )
            nan = builder.or_(builder.and_(builder.zext(half, _WORDS), _all(0xFC00)), payload)
            return builder.select(self._above(bits, _INFINITY), builder.trunc(nan, _HALVES), half)

        return self._unless(self._any(too_large), half, with_nans)

    def _unless(self, rare: Int, usual: Vector, other: Callable[[], Vector]) -> Vector:
        """Return `usual`, or `other()` if the condition holds, which only then is computed."""
        before = self.builder.block
        with self.code.when(rare):
            changed, inside = other(), self.builder.block
        merged = self.builder.phi(usual.type)
        merged.add_incoming(usual, before)
        merged.add_incoming(changed, inside)
        return merged

    def _size(self, bits: Vector) -> Vector:
        return self.builder.and_(bits, _all(_SIGN - 1))

    def _above(self, bits: Vector, limit: int) -> Vector:
        return self.builder.icmp_signed(">", self._size(bits), _all(limit))

    def _any(self, lanes: Any) -> Int:
        packed = self.builder.bitcast(lanes, ir.IntType(_LANES))
        return Int(self.code, self.builder.zext(packed, I64)).differs(0)

    def _note_overflow(self, lanes: Any) -> None:
        # Threads share the record, so it is written only once.
        with self.code.when(self._any(lanes) & self.record[at.CAST_OVERFLOWED].equals(0)):
            self.record[at.CAST_OVERFLOWED] = 1

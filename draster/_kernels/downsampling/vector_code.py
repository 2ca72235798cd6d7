"""Write the LLVM IR of a loop that reduces windows, a vector of results at a time.

The loop is specialised on the item type and the window, and takes milliseconds to compile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

KINDS = "uifb"  # unsigned, signed, floating-point and bfloat16, as `downsample.cu` numbers them
_VECTOR_BYTES = 64  # LLVM splits it where registers are narrower
_FLOATS = {2: "float", 4: "float", 8: "double"}  # that hold sums and comparisons, by item size

# Planes are listed by address. Each has rows of `pixels` results, which are contiguous.
_FUNCTION = """
define void @reduce(ptr %sources, ptr %targets, i64 %planes, i64 %rows, i64 %src_step,
                    i64 %dst_step, i64 %pixels, ptr %offsets) #0 {{
start:
{offsets}
  br label %plane
plane:
  %p = phi i64 [0, %start], [%next_p, %plane_end]
  %src_at = getelementptr ptr, ptr %sources, i64 %p
  %dst_at = getelementptr ptr, ptr %targets, i64 %p
  %src_plane = load ptr, ptr %src_at
  %dst_plane = load ptr, ptr %dst_at
  br label %row
row:
  %r = phi i64 [0, %plane], [%next_r, %row_end]
  %src = phi ptr [%src_plane, %plane], [%next_src, %row_end]
  %dst = phi ptr [%dst_plane, %plane], [%next_dst, %row_end]
  %last = sub i64 %pixels, {width}
  br label %vector
vector:
  %i = phi i64 [0, %row], [%next_i, %vector]
  %inside = icmp slt i64 %i, %last
  %x = select i1 %inside, i64 %i, i64 %last  ; the last vector overlaps the one before
{body}
  %next_i = add i64 %i, {width}
  br i1 %inside, label %vector, label %row_end
row_end:
  %next_src = getelementptr i8, ptr %src, i64 %src_step
  %next_dst = getelementptr i8, ptr %dst, i64 %dst_step
  %next_r = add i64 %r, 1
  %more_rows = icmp slt i64 %next_r, %rows
  br i1 %more_rows, label %row, label %plane_end
plane_end:
  %next_p = add i64 %p, 1
  %more_planes = icmp slt i64 %next_p, %planes
  br i1 %more_planes, label %plane, label %end
end:
  ret void
}}
attributes #0 = {{ nounwind }}
"""


def kind_of(dtype: np.dtype[Any]) -> str | None:
    """Return one of `KINDS`, or None for a dtype that compiled code does not reduce."""
    if not dtype.isnative:
        return None
    if dtype.isbuiltin == 2:  # from another package
        return "b" if dtype.name == "bfloat16" else None
    return "f" if dtype.char in "efd" else {"b": "u", "u": "u", "i": "i"}.get(dtype.kind)


class Loop(NamedTuple):
    """Describes a window as `rows` runs, each of `factor` pixels of `channels` items."""

    method: str
    kind: str  # one of KINDS
    itemsize: int
    rows: int
    factor: int
    channels: int
    width: int  # the pixels of the result in one vector

    def fitted(self, pixels: int) -> Loop:
        """Return the loop with the widest vectors for rows of `pixels` results."""
        most = max(1, min(pixels, _VECTOR_BYTES // (self.itemsize << self.channels // 3)))
        return self._replace(width=1 << most.bit_length() - 1)


class _Value(NamedTuple):
    lanes: int
    item: str
    name: str

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.item}> {self.name}"


def assembly(loop: Loop) -> str:
    offsets = [
        f"%at{n} = getelementptr i64, ptr %offsets, i64 {n}\n%offset{n} = load i64, ptr %at{n}"
        for n in range(loop.rows)
    ]
    body = "\n".join(_Body(loop).lines)
    return _FUNCTION.format(offsets="\n".join(offsets), body=body, width=loop.width)


class _Body:
    """Lists the instructions that load the windows of one vector, and store their results."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.word, self.count = loop, f"i{8 * loop.itemsize}", loop.rows * loop.factor
        pixel_bytes, lanes = loop.channels * loop.itemsize, loop.width * loop.channels
        self.lines = [
            f"%src_x = getelementptr [{pixel_bytes * loop.factor} x i8], ptr %src, i64 %x",
            f"%dst_x = getelementptr [{pixel_bytes} x i8], ptr %dst, i64 %x",
        ]
        rows = []
        for n in range(loop.rows):
            self.lines.append(f"%row{n} = getelementptr i8, ptr %src_x, i64 %offset{n}")
            load = f"load <{lanes * loop.factor} x {self.word}>, ptr %row{n}, align 1"
            rows.append(self.emit(lanes * loop.factor, self.word, load))
        floats = loop.kind in "fb"
        if loop.method == "mean" and not floats:
            result = self.integer_mean(rows)
        else:
            values = [value for row in rows for value in self.columns(row)]
            values = list(map(self.as_float, values)) if floats else values
            result = self.float_mean(values) if loop.method == "mean" else self.mode(values)
            result = self.as_word(result) if floats else result
        self.lines.append(f"store {result}, ptr %dst_x, align 1")

    def emit(self, lanes: int, item: str, instruction: str) -> _Value:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return _Value(lanes, item, f"%v{len(self.lines) - 1}")

    def op(self, name: str, a: _Value, b: _Value | float) -> _Value:
        other = b.name if isinstance(b, _Value) else f"<{', '.join([f'{a.item} {b}'] * a.lanes)}>"
        return self.emit(a.lanes, "i1" if "cmp" in name else a.item, f"{name} {a}, {other}")

    def cast(self, name: str, a: _Value, item: str) -> _Value:
        if a.item == item:
            return a
        return self.emit(a.lanes, item, f"{name} {a} to <{a.lanes} x {item}>")

    def select(self, condition: _Value, a: _Value, b: _Value) -> _Value:
        return self.emit(a.lanes, a.item, f"select {condition}, {a}, {b}")

    def total(self, values: Sequence[_Value], name: str = "add") -> _Value:
        total = values[0]
        for value in values[1:]:
            total = self.op(name, total, value)
        return total

    def columns(self, row: _Value) -> list[_Value]:
        """Split a row into the first pixel of each window, the second, and so on."""
        factor, channels = self.loop.factor, self.loop.channels
        lanes, columns = row.lanes // factor, []
        for column in range(factor):
            picks = [
                (n // channels * factor + column) * channels + n % channels for n in range(lanes)
            ]
            mask = f"<{lanes} x i32> <{', '.join([f'i32 {pick}' for pick in picks])}>"
            columns.append(self.emit(lanes, row.item, f"shufflevector {row}, {row}, {mask}"))
        return columns

    def integer_mean(self, rows: list[_Value]) -> _Value:
        """Add the quotients and the remainders apart, so that no sum needs wider lanes."""
        count, sign = self.count, 1 << 8 * self.loop.itemsize - 1
        if self.loop.kind == "i":  # an even offset makes them unsigned, and leaves ties as they are
            rows = [self.op("xor", row, -sign) for row in rows]
        if count * count > 2 * sign:
            rows = [self.cast("zext", row, "i16") for row in rows]
        mean, rest = (
            self.total(self.columns(self.total([self.op(name, row, count) for row in rows])))
            for name in ("udiv", "urem")
        )
        mean = self.op("add", mean, self.op("udiv", rest, count))
        twice = self.op("shl", self.op("urem", rest, count), 1)
        up = self.op("icmp ugt", self.op("add", twice, self.op("and", mean, 1)), count)
        mean = self.cast("trunc", self.op("add", mean, self.cast("zext", up, mean.item)), self.word)
        return self.op("xor", mean, -sign) if self.loop.kind == "i" else mean

    def float_mean(self, values: list[_Value]) -> _Value:
        return self.op("fdiv", self.total(values, "fadd"), float(self.count))

    def mode(self, values: list[_Value]) -> _Value:
        """Count the later values that equal each, and keep the highest count's smallest value."""
        kind = self.loop.kind
        equal = "fcmp oeq" if kind in "fb" else "icmp eq"
        less = {"u": "icmp ult", "i": "icmp slt"}.get(kind, "fcmp olt")
        word = "i32" if values[0].item == "float" else self.word
        best = most = zero = _Value(values[0].lanes, word, "zeroinitializer")
        for number, value in enumerate(values):
            same = [self.cast("zext", self.op(equal, value, v), word) for v in values[number + 1 :]]
            count = self.total([zero, *same])
            if not number:
                best, most = value, count
                continue
            smaller = self.op(less, value, best)
            if kind in "fb":
                smaller = self.op("or", smaller, self.op("fcmp uno", best, best))
            tied = self.op("and", self.op("icmp eq", count, most), smaller)
            better = self.op("or", self.op("icmp sgt", count, most), tied)
            best, most = self.select(better, value, best), self.select(better, count, most)
        return best

    def as_float(self, word: _Value) -> _Value:
        if self.loop.kind == "b":
            word = self.op("shl", self.cast("zext", word, "i32"), 16)
        elif self.loop.itemsize == 2:
            return self.cast("fpext", self.cast("bitcast", word, "half"), "float")
        return self.cast("bitcast", word, _FLOATS[self.loop.itemsize])

    def as_word(self, value: _Value) -> _Value:
        if self.loop.kind == "b":  # a NaN made from bfloat16 has no low bits that could carry
            bits = self.cast("bitcast", value, "i32")
            half = self.op("add", self.op("and", self.op("lshr", bits, 16), 1), 0x7FFF)
            return self.cast("trunc", self.op("lshr", self.op("add", bits, half), 16), "i16")
        if self.loop.itemsize == 2:
            value = self.cast("fptrunc", value, "half")
        return self.cast("bitcast", value, self.word)

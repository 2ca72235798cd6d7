"""Copy a small region with no precomputed tables: merge its axes, then copy 2-D planes."""

from __future__ import annotations

from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import Code, Int, Variable, inline, words
from draster._kernels.cpu.layout import (
    AHEAD_BYTES,
    CACHE_BYTES,
    COPIED,
    LANE_BYTES,
    LINE_BYTES,
    NEEDS_PROGRAM,
    NEEDS_THREADS,
    TRANSPOSE_ITEMSIZES,
    UNCACHED,
)
from draster._limits import MAX_RANK

_AXIS_BYTES = 32  # size, src stride, dst stride, position
_SHORT_LOOP = 8
_FILL_BYTES = 32
_UNROLL = 4
_SUITED_BYTES = 256
_CROWDED_BYTES = 1024  # rows a multiple of this apart evict each other from the cache
_CROWDED_ROWS = 512
_CACHED_ROWS = 2048  # more rows do not stay in the cache until their lines are used up


def copy_region(
    src: int,
    dst: int,
    rank: int,
    size: int,
    src_strides: int,
    dst_strides: int,
    run: int,
    most: int,
) -> int:
    """Copy a region of `run`-byte items, or return NEEDS_PROGRAM or NEEDS_THREADS if it is large.

    It declines more than `most` moves, or `most * _SUITED_BYTES` bytes if a plain loop is fast.
    """
    axes = _new_axes()
    end = axes
    items = 1
    for k in range(rank):
        items *= words(size)[k]
        end = _insert_axis(axes, end, words(size)[k], words(src_strides)[k], words(dst_strides)[k])
    if items * run == 0:
        return COPIED
    return _copy_planes(src, dst, items * run, axes, _merge_axes(axes, end, run), most)


@inline
def _new_axes(code: Code) -> Int:
    """Allocate stack space for the axes, innermost first, after one for an item's bytes."""
    return code.stack((MAX_RANK + 3) * _AXIS_BYTES // 8) + _AXIS_BYTES


def _set_axis(code: Code, axis: Int, size: Int | int, src: Int | int, dst: Int | int) -> None:
    axis[0], axis[1], axis[2], axis[3] = size, src, dst, 0


def _copy_axis(code: Code, src: Int, dst: Int) -> None:
    code.store(dst, code.load(src, _AXIS_BYTES))


@inline
def _insert_axis(code: Code, axes: Int, end: Int, size: Int, src: Int, dst: Int) -> Int:
    """Keep the axes longer than 1 in order of destination stride. Return their new end."""
    # More axes than MAX_RANK cannot all be longer than 1, unless the region is empty.
    keep = (size > 1) & (end < axes + MAX_RANK * _AXIS_BYTES)
    with code.when(keep):
        place = Variable(code, end)
        with code.loop(axes, end, _AXIS_BYTES):
            before = place.get() - _AXIS_BYTES
            with code.when(code.abs(before[2]) > code.abs(dst)):
                _copy_axis(code, before, place.get())
                place.set(before)
        _set_axis(code, place.get(), size, src, dst)
    return end + code.select(keep, _AXIS_BYTES, 0)


@inline
def _merge_axes(code: Code, axes: Int, end: Int, itemsize: Int) -> Int:
    """Join axes that are contiguous on both sides, and leave at least two beside the item's."""
    last = Variable(code, axes - _AXIS_BYTES)
    _set_axis(code, last.get(), itemsize, 1, 1)
    with code.loop(axes, end, _AXIS_BYTES) as axis:
        size, src, dst = last.get().words(3)
        with code.either(axis[1].equals(size * src) & axis[2].equals(size * dst)) as (join, keep):
            with join:
                last.get()[0] = size * axis[0]
            with keep:
                last.set(last.get() + _AXIS_BYTES)
                _copy_axis(code, axis, last.get())
    for spare in (1, 2):
        _set_axis(code, last.get() + spare * _AXIS_BYTES, 1, 0, 0)
    return last.get() + _AXIS_BYTES


@inline
def _copy_planes(
    code: Code, src: Int, dst: Int, nbytes: Int, axes: Int, end: Int, most: Int
) -> Int:
    run, second, outer = (axes - _AXIS_BYTES)[0], axes + _AXIS_BYTES, axes + 2 * _AXIS_BYTES
    planes = Variable(code, 1)
    with code.loop(outer, end, _AXIS_BYTES) as axis:
        with code.when(axis[1].equals(run)):  # the source's inner axis belongs in the plane
            displaced = code.load(second, _AXIS_BYTES)
            _copy_axis(code, axis, second)
            code.store(axis, displaced)
        planes.set(planes.get() * axis[0])
    plane = _Plane(code, run, axes.words(3), second.words(3))
    reach = Variable(code, 0)
    with code.loop(axes, end, _AXIS_BYTES) as axis:
        steps = code.abs(axis[1]), code.abs(axis[2])
        reach.set(reach.get() + (axis[0] - 1) * (steps[0] + steps[1]))
    # In the cache, a program's tables and prefetches only get in the way of a good plain loop.
    suited = plane.is_quick & (reach.get() + 2 * run < 2 * CACHE_BYTES)
    declined = nbytes > most * code.select(suited, _SUITED_BYTES, plane.move_bytes)
    src_at, dst_at = Variable(code, src), Variable(code, dst)
    with code.loop(0, code.select(declined, 0, planes.get())):
        prefetches = most.equals(UNCACHED) & (run >= LINE_BYTES)
        for case in code.first_of([prefetches, plane.reverses, run > 0]):
            (plane.move_lines, plane.reverse_lines, plane.copy)[case](src_at.get(), dst_at.get())
        with code.escapable() as escape, code.loop(outer, end, _AXIS_BYTES) as axis:
            size, src_stride, dst_stride, position = axis.words(4)
            step = code.select(position + 1 < size, 1, position * -1)
            axis[3] = position + step
            src_at.set(src_at.get() + step * src_stride)
            dst_at.set(dst_at.get() + step * dst_stride)
            with code.when(step > 0):
                escape()
    return code.select(declined, code.select(suited, NEEDS_THREADS, NEEDS_PROGRAM), COPIED)


class _Plane:
    """Emits the copy of a 2-D plane of `run`-byte items. An axis is (size, src step, dst step)."""

    def __init__(self, code: Code, run: Int, inner: list[Int], outer: list[Int]) -> None:
        self.code, self.run, self.inner, self.outer = code, run, inner, outer
        vectorised = (run <= 8) & (run & (run - 1)).equals(0) & inner[2].equals(run)
        self.transposes = vectorised & outer[1].equals(run)
        self.transposes &= code.min(inner[0], outer[0]) * run >= LANE_BYTES
        self.fills = vectorised & inner[1].equals(0) & (inner[0] * run >= _FILL_BYTES)
        self.reverses = vectorised & inner[1].equals(run * -1) & (inner[0] * run >= LINE_BYTES)
        vectorised = self.transposes | self.fills
        self.move_bytes = code.select(vectorised, LANE_BYTES, code.min(run, LINE_BYTES))
        spread = (inner[1] & (_CROWDED_BYTES - 1)).differs(0) | (inner[0] <= _SHORT_LOOP)
        stays = spread & ((inner[0] <= _CACHED_ROWS) | (code.abs(inner[1]) <= LINE_BYTES))
        wide = self.transposes | (run >= 8)
        self.is_quick = self.fills | self.reverses | (run >= LINE_BYTES) | (wide & stays)

    def copy(self, src: Int, dst: Int) -> None:
        code, sizes = self.code, TRANSPOSE_ITEMSIZES
        with code.either(self.transposes | self.fills) as (vectorised, plain):
            with vectorised:
                for number in code.first_of(self.run.equals(size) for size in sizes):
                    with code.either(self.fills) as (fill, transpose):
                        with fill:
                            self._fill(src, dst, sizes[number])
                        with transpose:
                            self._transpose(src, dst, sizes[number])
            with plain:
                self._move(src, dst)

    def move_lines(self, src: Int, dst: Int) -> None:
        code, run = self.code, self.run
        (width, src_step, dst_step), (height, src_pitch, dst_pitch) = self.inner, self.outer
        runs_ahead = (run + (AHEAD_BYTES - 1)) // run
        long = run > 8 * AHEAD_BYTES  # so that it is its own continuation that is prefetched
        leads = [code.select(long, AHEAD_BYTES, runs_ahead * step) for step in (src_step, dst_step)]
        with code.loop(0, height) as y, code.loop(0, width) as x:
            a, b = src + y * src_pitch + x * src_step, dst + y * dst_pitch + x * dst_step
            vectors.move_lines(code, a, b, run, a + leads[0], b + leads[1])

    def reverse_lines(self, src: Int, dst: Int) -> None:
        code, sizes, nbytes = self.code, TRANSPOSE_ITEMSIZES, self.inner[0] * self.run
        for number in code.first_of(self.run.equals(size) for size in sizes):
            with code.loop(0, self.outer[0]) as y, code.loop(0, nbytes, LINE_BYTES) as x:
                x = code.min(x, nbytes - LINE_BYTES)
                source = src + y * self.outer[1] + (sizes[number] - LINE_BYTES) - x
                target = dst + y * self.outer[2] + x
                code.prefetch(source + self.outer[1])
                vectors.prefetch_result(code, target + AHEAD_BYTES)
                items = code.view(code.load(source, LINE_BYTES), sizes[number])
                code.store(target, code.shuffle(items, items, range(items.type.count)[::-1]))

    def _transpose(self, src: Int, dst: Int, itemsize: int) -> None:
        code, side = self.code, LANE_BYTES // itemsize
        (width, src_pitch, _), (height, _, dst_pitch) = self.inner, self.outer
        with code.loop(0, height, side) as y, code.loop(0, width, side) as x:
            y, x = code.min(y, height - side), code.min(x, width - side)  # edge squares overlap
            loads = [src + x * src_pitch + y * itemsize]
            for _ in range(side - 1):
                loads.append(loads[-1] + src_pitch)
            target = dst + y * dst_pitch + x * itemsize
            for column in vectors.transpose(code, loads, itemsize):
                code.store(target, column)
                target += dst_pitch

    def _fill(self, src: Int, dst: Int, itemsize: int) -> None:
        code, nbytes = self.code, self.inner[0] * itemsize
        with code.loop(0, self.outer[0]) as y:
            item = code.view(code.load(src + y * self.outer[1], itemsize), itemsize)
            repeated = code.shuffle(item, item, [0] * (_FILL_BYTES // itemsize))
            with code.loop(0, nbytes, _FILL_BYTES) as x:
                code.store(dst + y * self.outer[2] + code.min(x, nbytes - _FILL_BYTES), repeated)

    def _move(self, src: Int, dst: Int) -> None:
        code, run, sizes = self.code, self.run, (1, 2, 4, 8, 16)
        swap = (self.inner[0] < _SHORT_LOOP) & (self.inner[0] < self.outer[0]) & (run <= 16)
        # Many rows that lie far apart would be fetched again for each column.
        swap &= (self.outer[0] < _CROWDED_ROWS) | (code.abs(self.outer[2]) < _CROWDED_BYTES)
        pairs = list(zip(self.inner, self.outer, strict=True))
        width, src_step, dst_step = (code.select(swap, b, a) for a, b in pairs)
        height, src_pitch, dst_pitch = (code.select(swap, a, b) for a, b in pairs)
        for number in code.first_of([*map(run.equals, sizes), run > 0]):
            with code.loop(0, height) as y:
                item, target = (
                    Variable(code, src + y * src_pitch),
                    Variable(code, dst + y * dst_pitch),
                )
                known = number < len(sizes)
                loops = [(width // _UNROLL, _UNROLL), (width & (_UNROLL - 1), 1)]
                for count, unroll in loops if known else [(width, 1)]:
                    with code.loop(0, count):
                        for k in range(unroll):
                            a, b = item.get() + src_step * k, target.get() + dst_step * k
                            if known:
                                code.store(b, code.load(a, sizes[number]))
                            else:
                                vectors.move(code, a, b, run)
                        item.set(item.get() + src_step * unroll)
                        target.set(target.get() + dst_step * unroll)

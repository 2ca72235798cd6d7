"""Choose a block's microkernel, and write the tables of byte offsets that it follows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cpu.layout import LANE_BYTES, MICROKERNELS, MOVE_WIDTHS, SHUFFLE_LOADS, ZIPS
from draster._kernels.cpu.tiling import Extents, Geometry, contiguous_chain, volume

NO_ROWS = np.empty((0, 1), np.int64)
_UNUSED = 0x80  # a shuffle index that gives zero


class Microkernel(NamedTuple):
    number: int
    outer: Int64s
    inner: Int64s


def starts(size: int, extent: int) -> Int64s:
    """Return the starts of pieces of `extent` that cover `size`. The last may overlap."""
    result = np.arange(0, size, extent)
    result[-1] = size - extent
    return result


def offsets(
    strides: Int64s, box: Extents, axes: Sequence[int], piece: Extents | None = None
) -> Int64s:
    """Return the offsets of each `piece` (or point) of `box` along `axes`, the first fastest.

    `strides` has a row for each axis, and the result has the same columns.
    """
    result = np.zeros((1, strides.shape[1]), np.int64)
    for k in axes:
        extent = piece[k] if piece else 1
        if box[k] > extent:
            steps = starts(box[k], extent)[:, None, None] * strides[k]
            result = (steps + result).reshape(-1, strides.shape[1])
    return result


def choose_microkernel(
    geometry: Geometry, block: Extents, strides: Int64s, *, staged: bool
) -> Microkernel | None:
    """Choose the microkernel for `block`, given the (src, dst) `strides` of its two buffers.

    Returns None if the best one reads beyond the block, and so needs a source in scratch.
    """
    if groups := geometry.transposed_groups(block):
        return _transpose(block, strides, *groups)
    if microkernel := _zip(geometry, block, strides):
        return microkernel
    if groups := geometry.short_groups(block):
        return _transpose(block, strides, *groups) if staged else None
    if block[0] < LANE_BYTES and volume(block, geometry.dst_chain(block)) >= LANE_BYTES:
        return _shuffle(block, strides, staged)
    return _move(block, strides)


def _move(block: Extents, strides: Int64s) -> Microkernel:
    width = max(width for width in MOVE_WIDTHS if width <= block[0])
    piece = [width] + [1] * (len(block) - 1)
    moves = offsets(strides, block, range(len(block)), piece)
    return Microkernel(MICROKERNELS.index(("move", width)), NO_ROWS, moves)


def _transpose(block: Extents, strides: Int64s, across: list[int], down: list[int]) -> Microkernel:
    """Plan a transpose. Outer rows are `dst, *srcs`, and inner rows are `src, *dsts`."""
    itemsize = block[0]
    side = LANE_BYTES // itemsize
    width = volume(block, across)
    narrow, wide = -(-width // side), -(-width // (2 * side))
    is_wide = width >= 2 * side and 1.4 * wide < narrow
    outer = windows(offsets(strides, block, across)[:, ::-1], 2 * side if is_wide else side)
    others = [k for k in range(1, len(block)) if k not in across and k not in down]
    shifts = offsets(strides, block, others)[:, [1] + [0] * (outer.shape[1] - 1)]
    outer = (shifts[:, None] + outer).reshape(-1, outer.shape[1])
    items = offsets(strides, block, down)
    items = items[np.argsort(items[:, 0])]  # a source axis may run backwards
    # Columns beyond a short axis go to the place of its last one, which is stored after them.
    inner = windows(np.pad(items, ((0, max(0, side - len(items))), (0, 0)), mode="edge"), side)
    kind = "wide transpose" if is_wide else "transpose"
    return Microkernel(MICROKERNELS.index((kind, itemsize)), outer, inner)


def windows(items: Int64s, count: int) -> Int64s:
    """Return a row for each `count` adjacent items: column 0 of the first, column 1 of all."""
    first = starts(len(items), count)[:, None]
    return np.concatenate([items[first, 0], items[first + np.arange(count), 1]], axis=1)


def _zip(geometry: Geometry, block: Extents, strides: Int64s) -> Microkernel | None:
    """Plan a conversion between planar and interleaved channels, or return None.

    Outer rows are `src, dst` for each vector of a group of pixels, inner rows for each group.
    """
    itemsize, side = block[0], LANE_BYTES // block[0]
    chains = geometry.src_chain(block), geometry.dst_chain(block)
    for kind, packed in (("unzip", 0), ("zip", 1)):
        if len(chains[packed]) < 3 or chains[1 - packed][1:2] != chains[packed][2:3]:
            continue
        channel, pixel = chains[packed][1:3]
        case = (itemsize, block[channel])
        if case in ZIPS and block[pixel] >= side and min(strides[[channel, pixel], 0]) >= 0:
            lanes = np.arange(block[channel])[:, None] * strides[channel]
            lanes[:, packed] *= side
            period = [1] * len(block)
            period[0], period[channel], period[pixel] = *case, side
            repeats = offsets(strides, block, range(len(block)), period)
            return Microkernel(MICROKERNELS.index((kind, case)), lanes, repeats)
    return None


def _shuffle(block: Extents, strides: Int64s, staged: bool) -> Microkernel | None:
    """Plan to build each vector of the destination from a few of the source, by byte shuffles.

    Outer rows are `dst, *srcs, *picks` for the lanes of one period of the pattern: 16 RGB pixels
    are 3 lanes of 3 loads each. Inner rows are `src, dst` for the period's repeats.
    """
    everything = range(len(block))
    period, run = [1] * len(block), 1
    for k in contiguous_chain(block, strides[:, 1].tolist(), list(everything)):
        if run >= 4 * LANE_BYTES:
            break
        whole_lanes = LANE_BYTES // math.gcd(LANE_BYTES, run)
        period[k] = min(block[k], whole_lanes)
        run *= period[k]
        if run % LANE_BYTES == 0:
            break
    wanted = offsets(strides, period, everything)[:, 0].tolist()
    last_load = max(wanted) + 1 - LANE_BYTES
    if last_load < min(wanted) and not staged:
        return None
    lanes = {
        dst: _cover(wanted[dst : dst + LANE_BYTES], last_load)
        for dst in starts(run, LANE_BYTES).tolist()
    }
    loads = next(count for count in SHUFFLE_LOADS if count >= max(map(len, lanes.values())))
    moves = LANE_BYTES / block[0] * (1 if block[0] in MOVE_WIDTHS else 2)
    if loads > 1.5 * moves:
        return _move(block, strides)
    rows = []
    for dst, cover in lanes.items():
        cover += [(cover[0][0], bytes([_UNUSED] * LANE_BYTES))] * (loads - len(cover))
        picks = np.frombuffer(b"".join(picks for _, picks in cover), np.int64).tolist()
        rows.append([dst, *(src for src, _ in cover), *picks])
    repeats = offsets(strides, block, everything, period)
    return Microkernel(MICROKERNELS.index(("shuffle", loads)), np.array(rows, np.int64), repeats)


def _cover(wanted: list[int], last_load: int) -> list[tuple[int, bytes]]:
    """Return the fewest vector loads that cover the offsets `wanted`, with their shuffle masks."""
    cover: list[tuple[int, bytearray]] = []
    for offset, position in sorted(zip(wanted, range(LANE_BYTES), strict=True)):
        if not cover or offset >= cover[-1][0] + LANE_BYTES:
            cover.append((min(offset, last_load), bytearray([_UNUSED] * LANE_BYTES)))
        cover[-1][1][position] = offset - cover[-1][0]
    return [(start, bytes(picks)) for start, picks in cover]

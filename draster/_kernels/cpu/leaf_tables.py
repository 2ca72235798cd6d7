"""Choose a block's leaf, and write the tables of byte offsets that drive it (see `leaves`)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cpu.layout import LANE_BYTES, LEAVES, MOVE_WIDTHS, SHUFFLE_LOADS, ZIPS
from draster._kernels.cpu.tiling import Box, Geometry, contiguous_chain, volume

NO_ROWS = np.empty((0, 1), np.int64)
_UNUSED = 0x80  # a pick that gives zero


class Leaf(NamedTuple):
    number: int
    outer: Int64s
    inner: Int64s


def starts(size: int, extent: int) -> Int64s:
    """Where pieces of `extent` start, so that they cover `size` and the last ends with it."""
    result = np.arange(0, size, extent)
    result[-1] = size - extent
    return result


def offsets(strides: Int64s, box: Box, axes: Sequence[int], piece: Box | None = None) -> Int64s:
    """One row for each `piece` (or point) of `box` along `axes`, of which the first runs fastest.

    `strides` has a row for each axis, and the result has the same columns.
    """
    result = np.zeros((1, strides.shape[1]), np.int64)
    for k in axes:
        extent = piece[k] if piece else 1
        if box[k] > extent:
            steps = starts(box[k], extent)[:, None, None] * strides[k]
            result = (steps + result).reshape(-1, strides.shape[1])
    return result


def choose_leaf(geometry: Geometry, block: Box, strides: Int64s, *, staged: bool) -> Leaf | None:
    """The leaf for `block`, whose (src, dst) `strides` are those of the buffers it works on.

    None if the best leaf needs the source staged, because it reads beyond the block.
    """
    if groups := geometry.transposed_groups(block):
        return _transpose(block, strides, *groups)
    if leaf := _zip(geometry, block, strides):
        return leaf
    if block[0] < LANE_BYTES and volume(block, geometry.dst_chain(block)) >= LANE_BYTES:
        return _shuffle(block, strides, staged)
    return _move(block, strides)


def _move(block: Box, strides: Int64s) -> Leaf:
    width = max(width for width in MOVE_WIDTHS if width <= block[0])
    piece = [width] + [1] * (len(block) - 1)
    moves = offsets(strides, block, range(len(block)), piece)
    return Leaf(LEAVES.index(("move", width)), NO_ROWS, moves)


def _transpose(block: Box, strides: Int64s, across: list[int], down: list[int]) -> Leaf:
    """Outer rows are `dst, *srcs` for items adjacent in dst; inner rows are `src, *dsts`."""
    itemsize = block[0]
    side = LANE_BYTES // itemsize
    width = volume(block, across)
    narrow, wide = -(-width // side), -(-width // (2 * side))
    is_wide = width >= 2 * side and 1.4 * wide < narrow
    outer = _windows(offsets(strides, block, across)[:, ::-1], 2 * side if is_wide else side)
    others = [k for k in range(1, len(block)) if k not in across and k not in down]
    shifts = offsets(strides, block, others)[:, [1] + [0] * (outer.shape[1] - 1)]
    outer = (shifts[:, None] + outer).reshape(-1, outer.shape[1])
    items = offsets(strides, block, down)
    inner = _windows(items[np.argsort(items[:, 0])], side)  # a source axis may run backwards
    return Leaf(
        LEAVES.index(("wide transpose" if is_wide else "transpose", itemsize)), outer, inner
    )


def _windows(items: Int64s, count: int) -> Int64s:
    """For each `count` adjacent items: column 0 of the first, then column 1 of all."""
    first = starts(len(items), count)[:, None]
    return np.concatenate([items[first, 0], items[first + np.arange(count), 1]], axis=1)


def _zip(geometry: Geometry, block: Box, strides: Int64s) -> Leaf | None:
    """Planes to or from a few interleaved channels.

    Outer rows are `src, dst` for the lanes of a lane's worth of pixels, inner rows for the repeats.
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
            return Leaf(LEAVES.index((kind, case)), lanes, repeats)
    return None


def _shuffle(block: Box, strides: Int64s, staged: bool) -> Leaf | None:
    """Build each lane of the destination from a few lanes of the source, by byte picks.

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
    return Leaf(LEAVES.index(("shuffle", loads)), np.array(rows, np.int64), repeats)


def _cover(wanted: list[int], last_load: int) -> list[tuple[int, bytes]]:
    """The fewest loads that hold the bytes at the offsets `wanted`, each with its picks."""
    cover: list[tuple[int, bytearray]] = []
    for offset, position in sorted(zip(wanted, range(LANE_BYTES), strict=True)):
        if not cover or offset >= cover[-1][0] + LANE_BYTES:
            cover.append((min(offset, last_load), bytearray([_UNUSED] * LANE_BYTES)))
        cover[-1][1][position] = offset - cover[-1][0]
    return [(start, bytes(picks)) for start, picks in cover]

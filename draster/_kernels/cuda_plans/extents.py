"""Choose a tile's shape: long enough runs on both sides, cut at aligned places."""

from __future__ import annotations

import math
from typing import NamedTuple

from draster._kernels.cuda_plans.loops import SECTOR_BYTES, VECTOR_BYTES, Loops, round_up
from draster._regions.box import ceil_div

SRC, DST = 1, 2  # fields of an Axis
_LINE_BYTES = 128
# The share of the speed that is lost if runs are cut at multiples of only this many bytes.
_CUT_COSTS = {128: 0.0, 64: 0.015, 32: 0.03, 16: 0.06}
_UNALIGNED_CUT_COST = 0.15


class TileGoal(NamedTuple):
    """Asks for runs of `run_bytes` on one side, and on the other as long as `tile_bytes` allows."""

    side: int
    run_bytes: int
    tile_bytes: int


def goal_for(loops: Loops) -> TileGoal:
    """Return the tile sizes that were fastest in benchmarks/gpu_kernels.py, on Hopper."""
    unit = loops.unit_bytes
    shares_runs = loops.axes[0].src == unit and loops.axes[0].size * unit >= SECTOR_BYTES
    if shares_runs and unit >= 4 and (loops.axes[0].size * unit >= 128 or not loops.ragged):
        return TileGoal(SRC, 1024, 8192)
    if unit >= 4:
        return TileGoal(SRC, 256, 16384 if unit == 4 else 8192)
    if not loops.ragged and unit == 2:
        return TileGoal(DST, 256, 24576)
    if not loops.ragged:
        # A cut in the middle of a sector is slow, so rows that end there are made longer.
        splits_sectors = loops.axes[0].size > 64 and loops.axes[0].size % SECTOR_BYTES
        return TileGoal(DST, 256, 16384) if splits_sectors else TileGoal(DST, 128, 12288)
    if shares_runs:
        return TileGoal(DST, 512 * unit, 16384)
    return TileGoal(DST, 256, 16384) if unit == 1 else TileGoal(SRC, 128, 16384)


def long_rows_goal(loops: Loops) -> TileGoal:
    """Return a goal for when the usual rows are too short to overlap, and so end in mid-sector."""
    return TileGoal(DST, 512 if loops.unit_bytes < 4 else 1024, 24576)


def extents_for(loops: Loops, goal: TileGoal, flat_axis: int | None = None) -> list[int]:
    """Return a tile's extent on each axis, which is 1 on `flat_axis`."""
    extents = [1] * len(loops.axes)
    for side, total_bytes in (goal.side, goal.run_bytes), (SRC + DST - goal.side, goal.tile_bytes):
        strides = [abs(axis[side]) for axis in loops.axes]
        for k in sorted(range(len(strides)), key=strides.__getitem__):
            if k == flat_axis:
                continue
            size = loops.axes[k].size
            wanted = total_bytes // loops.unit_bytes * extents[k] // math.prod(extents)
            if wanted > extents[k]:
                cut_alignment = math.gcd(_LINE_BYTES, *[s for s in strides if s > strides[k]])
                extents[k] = max(extents[k], _extent_near(wanted, size, strides[k], cut_alignment))
            if extents[k] < size:
                break
    return extents


def _extent_near(wanted: int, size: int, stride: int, cut_alignment: int) -> int:
    """Pick an extent with which the last tile overlaps little, and alignment is kept."""
    if size <= wanted * 1.25:
        return size
    if 1024 <= wanted <= size // 16:  # a row this long is folded, which takes round factors
        return wanted - wanted % 256
    count = ceil_div(size, wanted)
    candidates = {wanted}
    for tiles in range(max(1, count - 1), count + 3):
        even = ceil_div(size, tiles)
        for cut_bytes in 1, 32, _LINE_BYTES:
            candidates.add(min(size, round_up(even, cut_bytes // math.gcd(cut_bytes, stride))))

    def cost(extent: int) -> float:
        aligned_to = math.gcd(cut_alignment, extent * stride if extent < size else 0)
        return (
            0.4 * ceil_div(size, extent) * extent / size
            + 0.03 * abs(math.log2(extent / wanted))
            + 0.01 * (extent * stride % VECTOR_BYTES > 0)
            + _CUT_COSTS.get(aligned_to, _UNALIGNED_CUT_COST)
        )

    return min([extent for extent in candidates if extent <= 1.55 * wanted], key=cost)

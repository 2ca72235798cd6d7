"""The shape of a tile: long enough runs on both sides, cut at aligned places."""

from __future__ import annotations

import math

from .loops import Loops, alignment, ceil_div, round_up

SRC, DST = 1, 2  # fields of an Axis
LINE_BYTES = 128
CUT_COSTS = {128: 0.0, 64: 0.015, 32: 0.03, 16: 0.06, 8: 0.15, 4: 0.15, 2: 0.15, 1: 0.15}


def extents_for(loops: Loops, side: int, run_bytes: int, tile_bytes: int) -> list[int]:
    """Runs of about `run_bytes` on one side, and on the other as long as `tile_bytes` allows."""
    extents = [1] * len(loops.axes)
    _grow(loops, extents, side, run_bytes // loops.unit_bytes, count_all=False)
    _grow(loops, extents, SRC + DST - side, tile_bytes // loops.unit_bytes, count_all=True)
    return extents


def _grow(loops: Loops, extents: list[int], side: int, units: int, *, count_all: bool) -> None:
    axes = loops.axes
    for k in sorted(range(len(axes)), key=lambda k: abs(axes[k][side])):
        size = axes[k].size
        wanted = max(1, units * extents[k] // math.prod(extents))
        if wanted > extents[k]:
            extents[k] = max(extents[k], _extent_near(loops, k, side, wanted))
        if extents[k] < size:
            return


def _extent_near(loops: Loops, k: int, side: int, wanted: int) -> int:
    size, stride = loops.axes[k].size, abs(loops.axes[k][side])
    if size <= wanted * 1.25:
        return size
    bits = LINE_BYTES
    for axis in loops.axes:
        if abs(axis[side]) > stride:
            bits |= axis[side]
    best_alignment = bits & -bits
    count = ceil_div(size, wanted)
    candidates = {wanted}
    for n in range(max(1, count - 1), count + 3):
        even = ceil_div(size, n)
        candidates.add(even)
        for cut in 32, LINE_BYTES:
            candidates.add(min(size, round_up(even, cut // math.gcd(cut, stride))))

    def cost(extent: int) -> float:
        if extent > 1.55 * wanted:
            return math.inf
        bits = best_alignment | (extent * stride if extent < size else 0)
        overlap = ceil_div(size, extent) * extent / size
        return (
            0.4 * overlap
            + 0.03 * abs(math.log2(extent / wanted))
            + CUT_COSTS[bits & -bits]
            - 0.01 * (extent * stride % 16 == 0)
        )

    return min(candidates, key=cost)

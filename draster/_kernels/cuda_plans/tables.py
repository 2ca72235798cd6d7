"""Plan the launch of table.cu, which copies many small regions of different shapes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda_plans.loops import VECTOR_BYTES, Variant

THREADS = 128
UNITS_PER_BLOCK = 4 * THREADS
# The columns of a row, as in table.cu.
FIRST_BLOCK, WAVE_FIRST_BLOCK, UNIT_BYTES, UNITS, ORIGIN, SRC, DST, AXES = range(8)
MAX_BASES = 32


class TableLaunch(NamedTuple):
    variant: Variant
    blocks: int
    rank: int
    words: Int64s


def table_launch(table: Int64s, itemsize: int, *, ordered: bool) -> TableLaunch:
    """Plan the launch for a `Kernels.run_table` table with no region empty or over 2^30 bytes."""
    count, rank = len(table), (table.shape[1] - 2) // 3
    words = np.zeros(1 + count * (AXES + 3 * (1 + rank)), np.int64)
    rows = words[1:].reshape(count, -1)
    rows[:, SRC : DST + 1] = table[:, :2]
    # Size, source stride and destination stride by row and axis. Axis 0 is the bytes of a run.
    axes = rows[:, AXES:].reshape(count, 1 + rank, 3)
    axes[:, 1:] = _innermost_first(table[:, 2:].reshape(count, 3, rank).swapaxes(1, 2))
    run_bytes = np.full(count, itemsize)
    for k in range(1, 1 + rank):
        joins = (axes[:, k, 1] == run_bytes) & (axes[:, k, 2] == run_bytes)
        run_bytes[joins] *= axes[joins, k, 0]
        axes[joins, k] = 1, 0, 0
    bits = np.bitwise_or.reduce(axes[:, :, 1:], axis=(1, 2))
    bits |= run_bytes | table[:, 0] | table[:, 1] | VECTOR_BYTES
    rows[:, UNIT_BYTES] = axes[:, 0, 1] = axes[:, 0, 2] = unit_bytes = bits & -bits
    axes[:, 0, 0] = run_bytes // unit_bytes
    rows[:, UNITS] = axes[:, :, 0].prod(axis=1)
    ends = np.cumsum(-(-rows[:, UNITS] // UNITS_PER_BLOCK))
    rows[1:, FIRST_BLOCK] = ends[:-1]
    if ordered:
        reach = (axes[:, :, 0] - 1) * axes[:, :, 2]
        lows = table[:, 1] + np.minimum(reach, 0).sum(axis=1)
        highs = table[:, 1] + np.maximum(reach, 0).sum(axis=1) + unit_bytes
        rows[:, WAVE_FIRST_BLOCK] = rows[_wave_starts(lows, highs), FIRST_BLOCK]
    waits = int(rows[-1, WAVE_FIRST_BLOCK] > 0)
    return TableLaunch(Variant("table", (("ORDERED", waits),)), int(ends[-1]), 1 + rank, words)


def _innermost_first(axes: Int64s) -> Int64s:
    axes = axes.copy()
    axes[axes[:, :, 0] == 1, 1:] = 0
    if (axes[:, :-1, 2] >= np.abs(axes[:, 1:, 2]))[axes[:, :-1, 0] > 1].all():
        return axes[:, ::-1]  # the usual case, which needs no sorting
    order = np.argsort(np.abs(axes[:, :, 2]), axis=1)
    return np.take_along_axis(axes, order[:, :, None], axis=1)


def _wave_starts(lows: Int64s, highs: Int64s) -> list[int]:
    """Return the first region of each region's wave: a sequence in which none can overlap."""
    order = np.argsort(lows)
    if (highs[order[:-1]] <= lows[order[1:]]).all():
        return [0] * len(lows)
    starts = []
    start, wave_low, wave_high = 0, 0, 2**63
    for row, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
        if low < wave_high and wave_low < high:
            start, wave_low, wave_high = row, low, high
        else:
            wave_low, wave_high = min(wave_low, low), max(wave_high, high)
        starts.append(start)
    return starts

"""Plan launches of the kernels that copy directly, with no shared memory."""

from __future__ import annotations

import struct

from draster._kernels.cuda_plans.loops import (
    VECTOR_BYTES,
    Launch,
    Loops,
    Variant,
    divisor,
    pack_axes,
)
from draster._regions.box import ceil_div

THREADS = 256
UNITS_PER_THREAD = 4  # as in strided.cu, take.cu and joined.cu
SLOTS_PER_THREAD = 2  # as in runs.cu


def strided_launch(loops: Loops) -> Launch:
    units = loops.units
    return Launch(
        Variant("strided", (("UNIT", loops.unit_bytes),)),
        ceil_div(units, THREADS * UNITS_PER_THREAD),
        THREADS,
        0,
        struct.pack("<2I", units, len(loops.axes)) + pack_axes(loops.axes),
        loops.src_offset,
        loops.dst_offset,
    )


def runs_launch(loops: Loops) -> Launch:
    """Plan a copy whose first axis is contiguous in `dst`, and contiguous or constant in `src`."""
    run, *outer = loops.axes
    run_bytes = run.size * loops.unit_bytes
    slots_per_run = ceil_div(run_bytes + VECTOR_BYTES - loops.unit_bytes, VECTOR_BYTES)
    slots = loops.units // run.size * slots_per_run
    return Launch(
        Variant("runs", (("FILL", 0 if run.src else loops.unit_bytes),)),
        ceil_div(slots, THREADS * SLOTS_PER_THREAD),
        THREADS,
        0,
        struct.pack("<6I", slots, len(outer), *divisor(slots_per_run), run_bytes)
        + pack_axes(outer),
        loops.src_offset,
        loops.dst_offset,
    )


def joined_launch(units: int, unit_bytes: int, count: int, row_units: int) -> Launch:
    return Launch(
        Variant("joined", (("UNIT", unit_bytes),)),
        ceil_div(units, THREADS * UNITS_PER_THREAD),
        THREADS,
        0,
        struct.pack("<5I", units, count, *divisor(row_units)),
        0,
        0,
    )

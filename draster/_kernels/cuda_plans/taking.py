"""Plan the launches of take.cu."""

from __future__ import annotations

import struct

from draster._kernels.cuda_plans.direct import THREADS, UNITS_PER_THREAD
from draster._kernels.cuda_plans.loops import (
    LISTED,
    VECTOR_BYTES,
    Launch,
    Variant,
    normalise,
    pack_axes,
    parts_of,
)
from draster._regions.box import Shape, c_strides, ceil_div

# Runs of narrow units move faster in the other kernels, which need a list of addresses from the
# host. Making that takes as long as moving this many units, and this many more for each index.
LIST_UNITS = 2**26
LIST_UNITS_AN_INDEX = 2**12


def take_launches(
    shape: Shape,
    strides: Shape,
    itemsize: int,
    src_bits: int,
    axis: int,
    count: int,
    index_bytes: int,
) -> list[tuple[Launch, int]]:
    """Return each launch into a new array, with the byte offset of its first index.

    There are none if the other kernels would finish sooner.
    """
    size = (*shape[:axis], count, *shape[axis + 1 :])
    listed = (*strides[:axis], LISTED, *strides[axis + 1 :])
    whole = normalise(
        size, listed, c_strides(size, itemsize), itemsize, src_bits | strides[axis], 0
    )
    large = whole.units > LIST_UNITS + LIST_UNITS_AN_INDEX * count
    if large and whole.unit_bytes < VECTOR_BYTES and whole.axes[0].src != LISTED:
        return []
    launches = []
    for loops in parts_of(whole):
        entry = (loops.src_offset + LISTED // 2) // LISTED
        rank = len(loops.axes)
        indexed = next((k for k in range(rank) if loops.axes[k].src == LISTED), rank)
        header = loops.units, rank, indexed, index_bytes, shape[axis], strides[axis]
        launch = Launch(
            Variant("take", (("UNIT", loops.unit_bytes),)),
            ceil_div(loops.units, THREADS * UNITS_PER_THREAD),
            THREADS,
            0,
            struct.pack("<4I2q", *header) + pack_axes(loops.axes),
            loops.src_offset - entry * LISTED,
            loops.dst_offset,
        )
        launches.append((launch, entry * index_bytes))
    return launches

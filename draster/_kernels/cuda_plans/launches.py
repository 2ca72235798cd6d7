"""Pick the kernel for a region."""

from __future__ import annotations

from collections.abc import Sequence

from draster._kernels.cuda_plans.direct import runs_launch, strided_launch
from draster._kernels.cuda_plans.extents import TileGoal, extents_for, goal_for, long_rows_goal
from draster._kernels.cuda_plans.loops import (
    LISTED,
    VECTOR_BYTES,
    Launch,
    Loops,
    normalise,
    parts_of,
)
from draster._kernels.cuda_plans.tiled import OVERLAPPED, RAGGED, tiled_launch

# Below this a launch takes longer than any kernel, so the one that is quickest to plan wins.
SMALL_UNITS = 2**17
# By unit: runs this long, common to both sides, are copied faster directly than in tiles.
_LONG_RUN_BYTES = {1: 200, 2: 400, 4: 768, 8: 768, 16: 2048}
_LONG_FILL_BYTES = 128
_LEAST_TILE_BYTES = 2048


def launches_for(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    itemsize: int,
    src_bits: int,
    dst_bits: int,
    src_list_bits: int | None = None,
) -> list[Launch]:
    """Plan the launches for a region whose first addresses end in `src_bits` and `dst_bits`.

    With lists of addresses, those hold every low bit that is set in some entry, and
    `src_list_bits` the ones in which entries of the source's list differ. It is None if the
    source is one array.
    """
    if not itemsize or 0 in size:
        return []
    loops = normalise(size, src_strides, dst_strides, itemsize, src_bits, dst_bits)
    loops = loops._replace(several_sources=src_list_bits is not None)
    return [_launch(part, src_list_bits or 0) for part in parts_of(loops)]


def _launch(loops: Loops, src_list_bits: int) -> Launch:
    unit = loops.unit_bytes
    if loops.units < SMALL_UNITS or loops.axes[0].dst != unit:
        return strided_launch(loops)
    size, src, _ = loops.axes[0]
    if src in (0, unit) and size * unit >= (_LONG_RUN_BYTES[unit] if src else _LONG_FILL_BYTES):
        return strided_launch(loops) if unit == VECTOR_BYTES else runs_launch(loops)
    # The runs of one tile must be aligned as their strides say, which a list may not be.
    listed = [k for k, axis in enumerate(loops.axes) if abs(axis.src) == LISTED]
    flat_axis = listed[0] if listed and src_list_bits else None
    if flat_axis == 0 or not (launch := _fitted(loops, goal_for(loops), flat_axis)):
        return strided_launch(loops)
    if ("ENDS", RAGGED) in launch.variant.constants and unit > 1:
        longer = _fitted(loops, long_rows_goal(loops), flat_axis)
        if longer and ("ENDS", OVERLAPPED) in longer.variant.constants:
            return longer
    return launch


def _fitted(loops: Loops, goal: TileGoal, flat_axis: int | None) -> Launch | None:
    """Plan the launch with the largest tiles, up to the goal, that fit in a block."""
    while goal.tile_bytes >= _LEAST_TILE_BYTES:
        if launch := tiled_launch(loops, extents_for(loops, goal, flat_axis)):
            return launch
        goal = goal._replace(tile_bytes=goal.tile_bytes * 2 // 3)
    return None

"""Picks the kernel for a region."""

from __future__ import annotations

from collections.abc import Sequence

from .direct import runs_launch, strided_launch
from .extents import DST, SRC, extents_for
from .loops import LISTED, SECTOR_BYTES, VECTOR_BYTES, Launch, Loops, countable_parts, normalise
from .tiled import tiled_launch

# Below this a launch takes longer than any kernel, so the one that is quickest to plan wins.
SMALL_UNITS = 2**17
LONG_RUN_BYTES = 256


def launches_for(
    size: Sequence[int],
    src_strides: Sequence[int],
    dst_strides: Sequence[int],
    itemsize: int,
    src_bits: int,
    dst_bits: int,
    src_list_bits: int = 0,
) -> list[Launch]:
    """The launches that copy a region whose first addresses end in `src_bits` and `dst_bits`.

    With lists of addresses, those hold every low bit that is set in some entry, and
    `src_list_bits` the ones in which entries of the source's list differ.
    """
    if not itemsize or 0 in size:
        return []
    loops = normalise(size, src_strides, dst_strides, itemsize, src_bits, dst_bits)
    return [_launch(part, src_list_bits) for part in countable_parts(loops)]


def _launch(loops: Loops, src_list_bits: int) -> Launch:
    unit = loops.unit_bytes
    if loops.units < SMALL_UNITS or loops.axes[0].dst != unit:
        return strided_launch(loops)
    size, src, _ = loops.axes[0]
    if src in (0, unit) and size * unit >= LONG_RUN_BYTES:
        return strided_launch(loops) if unit == VECTOR_BYTES else runs_launch(loops)
    if src_list_bits:
        return strided_launch(loops)
    return tiled_launch(loops, extents_for(loops, SRC, 256, 16384)) or strided_launch(loops)

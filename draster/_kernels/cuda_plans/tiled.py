"""Plan how a tile lies in shared memory, and its launch. tiled.cu defines the terms."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from draster._kernels.cuda_plans.loops import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Axis,
    Launch,
    Loops,
    Variant,
    alignment,
    divisor,
    round_up,
)
from draster._regions.box import ceil_div

MAX_SHARED_BYTES = 48 * 1024  # what any GPU gives a block unasked
MAX_THREADS = 768
STAGED_VECTORS = 4  # that a thread holds, as in tiled.cu
MAX_COLUMNS = 832  # each costs a table entry, so longer rows are folded
BANKS_BYTES = 128
ALIGNED, RAGGED, OVERLAPPED = range(3)
_MANY_TILES = 256  # about what a GPU runs at once

_HEADER = struct.Struct("<8Ii21Iq")
_GRID_AXIS = struct.Struct("<5I4x2q")
_TILE_AXIS = struct.Struct("<3Iiq")


class TileAxis(NamedTuple):
    size: int
    pitch: int
    stride: int


class GridAxis(NamedTuple):
    size: int
    step: int
    last: int
    src: int
    dst: int


class SourceRuns(NamedTuple):
    """Describes a tile as contiguous runs of the source."""

    axes: list[TileAxis]
    run_bytes: int
    run_start: int
    slots_per_run: int
    pitches: list[int]  # of every axis of the tile
    shared_bytes: int
    alignment: int


class RowStore(NamedTuple):
    """Holds the kernel's compile-time constants, which say how rows are written."""

    unit: int
    width: int
    together: int
    ends: int
    staged: int

    @property
    def variant(self) -> Variant:
        names = "UNIT", "WIDTH", "ROWS", "ENDS", "STAGED"
        return Variant("tiled", tuple(zip(names, self, strict=True)))


def tiled_launch(loops: Loops, extents: Sequence[int]) -> Launch | None:
    """Plan the launch for tiles of `extents`. Returns None if one does not fit in a block."""
    unit = loops.unit_bytes
    tile, grid, overlapped = _cut(loops, extents)
    grid, row_axis = _ordered(grid, overlapped)
    src_bits, dst_bits = loops.src_bits, loops.dst_bits
    for _, step, last, src, dst in grid:
        src_bits |= step * src | last * src
        dst_bits |= step * dst | last * dst
    runs = _source_runs(tile, unit, src_bits)
    column_axes, row_axes = _destination_matrix(tile, runs.pitches, unit, dst_bits)
    columns, rows = _count(column_axes), _count(row_axes)
    row_bytes = columns * unit
    row_alignment = alignment(dst_bits, row_bytes, *[axis.stride for axis in row_axes])

    side_rows = row_axes[0].size if row_axes and row_axes[0].pitch == unit else 1
    pitches = [axis.pitch for axis in row_axes[1:] + column_axes]
    word_alignment = alignment(runs.alignment, side_rows * unit, *pitches)
    store = store_for(unit, row_alignment, side_rows, word_alignment, overlapped=overlapped)
    _, width, together, _, staged = store

    slots_per_row = ceil_div(row_bytes, width)
    if not staged and row_bytes >= SECTOR_BYTES:
        cut_bytes = SECTOR_BYTES if overlapped else width
        slots_per_row = row_bytes // cut_bytes * cut_bytes // width
    near_groups = side_groups = ceil_div(side_rows, together)
    for axis in row_axes[side_rows > 1 :]:
        if abs(axis.pitch) < BANKS_BYTES and axis.pitch % 32:
            near_groups *= axis.size
    steps = rows // side_rows * side_groups * slots_per_row

    run_count = _count(runs.axes)
    # An odd number of vectors, so that neighbouring rows fall in different banks.
    staging_pitch = round_up(row_bytes, VECTOR_BYTES) | VECTOR_BYTES
    staging_bytes = rows * staging_pitch + (1 + rows // together * (together > 1)) * VECTOR_BYTES
    tables_place = round_up(max(runs.shared_bytes, staging_bytes * staged), BANKS_BYTES)
    shared_bytes = tables_place + 2 * round_up(columns, 16) + 10 * (run_count + rows)
    # Enough blocks must fit on a multiprocessor for some to load while others store.
    threads = 128 if shared_bytes <= 11_000 else 256 if shared_bytes <= 24_000 else 384
    if staged:
        threads = max(64, round_up(ceil_div(steps * together, STAGED_VECTORS), 32))
    if shared_bytes > MAX_SHARED_BYTES or threads > MAX_THREADS:
        return None

    column_origin = -sum([min(0, (size - 1) * pitch) for size, pitch, _ in column_axes])
    last_start = runs.run_start + sum([max(0, axis.last * axis.src) for axis in grid])
    axes = runs.axes + row_axes + column_axes
    header = _HEADER.pack(
        len(grid),
        len(runs.axes),
        len(runs.axes) + len(row_axes),
        len(axes),
        run_count,
        rows,
        columns,
        runs.run_bytes,
        runs.run_start,
        -runs.run_start - column_origin,
        column_origin,
        *_swizzle(column_axes, width // unit),
        tables_place,
        staging_pitch,
        steps,
        side_rows,
        *divisor(runs.slots_per_run),
        *divisor(slots_per_row),
        *divisor(near_groups),
        *divisor(side_groups),
        row_axis,
        -(2**63) if loops.several_sources else last_start - VECTOR_BYTES,
    )
    packed_grid = b"".join([_GRID_AXIS.pack(*divisor(n), *rest) for n, *rest in grid])
    packed_axes = b"".join([_TILE_AXIS.pack(*divisor(n), *rest) for n, *rest in axes])
    return Launch(
        store.variant,
        _count(grid),
        threads,
        shared_bytes,
        header
        + packed_grid.ljust(30 * _GRID_AXIS.size, b"\0")
        + packed_axes.ljust(32 * _TILE_AXIS.size, b"\0"),
        loops.src_offset,
        loops.dst_offset,
    )


def _count(axes: Sequence[TileAxis | GridAxis]) -> int:
    return math.prod([axis.size for axis in axes])


def _cut(loops: Loops, extents: Sequence[int]) -> tuple[list[Axis], list[GridAxis], bool]:
    """Return the axes of one tile and of the grid, and whether tiles overlap along rows.

    A store that fills part of a sector makes the cache fetch the rest. So where rows are
    unaligned, each tile reaches a sector into the next, and both store whole sectors only.
    """
    unit = loops.unit_bytes
    ragged = loops.ragged
    tile: list[Axis] = []
    grid: list[GridAxis] = []
    overlapped = False
    row_bytes = unit
    for (size, src, dst), extent in zip(loops.axes, extents, strict=True):
        if extent < size:
            count, step = ceil_div(size, extent), extent
            if ragged and not grid and dst == row_bytes:
                overlap = ceil_div(SECTOR_BYTES - unit, dst)
                even = ceil_div(size - overlap, count)
                if 3 * overlap <= even and (even + overlap) * dst <= MAX_COLUMNS * unit:
                    step, extent, overlapped = even, even + overlap, True
                    count = ceil_div(size - overlap, step)
            grid.append(GridAxis(count, step, size - extent, src, dst))
        if extent > 1:
            tile.append(Axis(extent, src, dst))
        row_bytes = row_bytes * size if dst == row_bytes else 0
    return tile, grid, overlapped


def _ordered(grid: list[GridAxis], overlapped: bool) -> tuple[list[GridAxis], int]:
    """Order the grid so that neighbours run together, and return where its first axis went.

    Neighbours in the destination come first, then those in the source. Tiles that overlap share no
    sector of the destination, so along long rows they stay beside those that share their source.
    """
    if len(grid) < 2:
        return grid, 0
    first, *others = grid
    nearest = min(others, key=lambda axis: abs(axis.src) * axis.step)
    others.remove(nearest)
    closer = abs(nearest.src) * nearest.step < abs(first.src) * first.step
    if overlapped and closer and first.size > max(nearest.size, _MANY_TILES):
        return [nearest, first, *others], 1
    return [first, nearest, *others], 0


def _source_runs(tile: list[Axis], unit: int, bits: int) -> SourceRuns:
    """Merge into one run the axes that leave gaps of under a sector. The others count runs.

    A pitch equals its stride modulo 16, so a vector aligned in one memory is aligned in both.
    """
    run_bytes, run_start = unit, 0
    across = []
    for k in sorted(range(len(tile)), key=lambda k: abs(tile[k].src)):
        size, src, _ = tile[k]
        if abs(src) < run_bytes + SECTOR_BYTES:
            run_bytes += (size - 1) * abs(src)
            run_start += min(0, (size - 1) * src)
        else:
            across.append(k)
            bits |= src
    aligned_to = alignment(bits, run_start)
    slack = VECTOR_BYTES - aligned_to  # keeps two runs out of one vector
    pitches = [axis.src for axis in tile]
    axes = []
    span = run_bytes + slack
    for k in sorted(across):
        size, src, _ = tile[k]
        pitches[k] = span + (src - span) % VECTOR_BYTES
        axes.append(TileAxis(size, pitches[k], src))
        span += (size - 1) * pitches[k]
    slots_per_run = ceil_div(run_bytes + slack, VECTOR_BYTES)
    return SourceRuns(axes, run_bytes, run_start, slots_per_run, pitches, span, aligned_to)


def _destination_matrix(
    tile: list[Axis], pitches: list[int], unit: int, bits: int
) -> tuple[list[TileAxis], list[TileAxis]]:
    """Return the axes of the columns, which are contiguous in the destination, and the rows'."""
    column_axes, row_axes = [], []
    columns = 1
    for (size, _, dst), pitch in zip(tile, pitches, strict=True):
        part = size if dst == columns * unit else 1
        if columns * part > MAX_COLUMNS:
            outer_strides = [axis.dst for axis in tile if axis.dst > dst]
            part = _folded(size, columns, dst, alignment(bits, *outer_strides) == VECTOR_BYTES)
        if part > 1:
            column_axes.append(TileAxis(part, pitch, dst))
            columns *= part
        if part < size:
            row_axes.append(TileAxis(size // part, pitch * part, dst * part))
    row_axes.sort(key=lambda axis: abs(axis.pitch))
    return column_axes, row_axes


def _folded(size: int, columns: int, stride: int, aligned: bool) -> int:
    """Return how much of an axis goes in a row: little if it can end aligned, else what fits."""
    parts = [n for n in range(1, MAX_COLUMNS // columns + 1) if size % n == 0]
    if aligned:
        whole = [n for n in parts if n * stride % VECTOR_BYTES == 0 and n * columns >= 64]
        short = [n for n in whole if n * columns <= 256 and n * stride % SECTOR_BYTES == 0]
        parts = short or whole or parts
    return parts[-1]


def store_for(
    unit: int, row_alignment: int, side_rows: int, word_alignment: int, *, overlapped: bool
) -> RowStore:
    """Choose how rows are written, of which `side_rows` lie side by side in shared memory."""
    if overlapped or row_alignment < 4 or row_alignment == unit == 4:
        # Unaligned words take two loads each, which pays for bytes if few of them go unused.
        together = 4 if unit == 1 and side_rows >= 0.8 * round_up(side_rows, 4) else 1
        ends = OVERLAPPED if overlapped else RAGGED
        return RowStore(unit, VECTOR_BYTES, together, ends, int(unit < 4))
    together = 4 // unit if unit < 4 <= word_alignment else 1
    # Threads that pick narrow items one by one share fewer banks if each takes fewer.
    width = min(row_alignment, 8) if unit < 4 and together == 1 else row_alignment
    return RowStore(unit, width, together, ALIGNED, 0)


def _swizzle(column_axes: list[TileAxis], items: int) -> tuple[int, int]:
    """Return the shift and mask of an XOR swizzle that avoids shared-memory bank conflicts."""
    steps = []  # how many threads follow each other at which distance, if that crowds the banks
    threads_left = 32
    for size, pitch, _ in column_axes:
        threads = min(threads_left, ceil_div(size, items))
        if threads > 1 and pitch and items * pitch % 32 == 0:
            steps.append((threads, items * pitch))
        items, threads_left = ceil_div(items, size), ceil_div(threads_left, threads)
    if not steps:
        return 0, 0
    _, distance = max(steps)
    lowest_bit = min(max((distance & -distance).bit_length() - 1, 7), 13)
    return lowest_bit - 4, 0x00700070

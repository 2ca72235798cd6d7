"""Decide whether a transposition suits `strips.run_strips`, and write the tables that it follows.

The axes that are contiguous in the destination are flattened into *rows*, and those that are
contiguous in the source into *columns*. Many short axes then copy like two long ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cpu import layout as at
from draster._kernels.cpu.layout import LINE_BYTES
from draster._kernels.cpu.microkernel_tables import offsets, windows
from draster._kernels.cpu.program import TileProgram, assemble, cache_sets
from draster._kernels.cpu.tiling import Axis, Geometry, normal_form, volume

# `python -m benchmarks.kernels` set these.
MIN_COLUMNS, _COLUMNS = 96, 768  # of a tile; each is written to a page that the TLB must hold
MIN_RUN_BYTES, _RUN_BYTES = 1792, 8192  # in the destination; both ends of a run are partial lines
_TILES = 64  # the fewest to aim for, so that threads get even shares
_LEAD_SQUARES = 3, 5  # how far prefetching runs ahead, by lanes and by whole lines
_MOST_IN_A_SET = 1 / 2  # of the columns; with more, tiles are faster, except for 4-byte items
_WAYS = 8  # with more of half a strip's rows in one set, they evict each other from the L1 cache


def make_strip_program(
    region: Sequence[Axis], itemsize: int, *, permutes_lines: bool = False
) -> TileProgram | None:
    """Build the program of a region that will not fit in the cache, or None if tiles are faster.

    `permutes_lines` says that the processor has registers of a cache line, and can permute them.
    """
    axes, src_shift, dst_shift = normal_form(region, itemsize)
    geometry, itemsize = Geometry(axes), axes[0].size
    if itemsize not in at.TRANSPOSE_ITEMSIZES or any(axis.source for axis in axes):
        return None
    whole_lines = permutes_lines and itemsize in at.LINE_ITEMSIZES
    if not (chains := _split(geometry, 0.5 if whole_lines else 1)):
        return None
    tile, side = [itemsize] + [1] * (len(axes) - 1), LINE_BYTES // itemsize
    run = min(max(math.prod(geometry.sizes) // (_TILES * _COLUMNS), MIN_RUN_BYTES), _RUN_BYTES)
    for chain, nbytes in zip(chains, (run, _COLUMNS * itemsize), strict=True):
        geometry.grow(tile, chain, nbytes, LINE_BYTES)
    strides = np.array([axis[1:3] for axis in axes])
    rows, columns = (offsets(strides, tile, chain[1:]) for chain in chains)
    rows, columns = rows[:, 0], columns[np.argsort(columns[:, 0])]  # an axis may run backwards
    if len(rows) <= side or len(columns) < side or cache_sets(rows[: side // 2]).max() > _WAYS:
        return None
    adjacent = abs(rows[1]) < len(columns) * itemsize + LINE_BYTES
    crowded = cache_sets(columns[:, 1]).max() > _MOST_IN_A_SET * len(columns)
    if ((crowded and itemsize != 4) or (adjacent and side <= 8)) and not whole_lines:
        return None
    squares = windows(columns, side)
    tables = {
        at.ROWS: np.pad(rows, (0, 2 * side), mode="edge"),  # to fill the last strip, and the next
        at.SQUARES: squares[:, 0],
        at.COLUMNS: squares[:, 1:].ravel(),
        at.SRC_LINES: _lines_ahead(squares[:, 0], side, adjacent, _LEAD_SQUARES[whole_lines]),
    }
    header, pitch = [0] * at.HEADER_WORDS, (len(squares) * side + 2) * LINE_BYTES
    header[at.ORIGIN], header[at.ORIGIN + 1] = src_shift, dst_shift
    header[at.ITEMSIZE], header[at.RUN_BYTES] = itemsize, len(rows) * itemsize
    header[at.PITCH_BYTES] = pitch
    if whole_lines:
        header[at.WHOLE_LINES] = 1
    else:  # scattered lines are written at about half the speed if all are even or all are odd
        header[at.SKEW] = int((columns[1, 1] - columns[0, 1]) % (2 * LINE_BYTES) == 0)
    return assemble("run_strips", geometry, tile, header, tables, 2 * pitch)


def _split(geometry: Geometry, share: float) -> tuple[list[int], list[int]] | None:
    """Return the chains of rows and of columns that give the longest runs and share no axis.

    They must reach `share` of the usual least lengths.
    """
    sizes = geometry.sizes
    dst_chain, src_chain = geometry.dst_chain(sizes), geometry.src_chain(sizes)
    best, most = None, 0
    for count in range(2, len(dst_chain) + 1):
        rows = dst_chain[:count]
        shared = (k for k in range(1, len(src_chain)) if src_chain[k] in rows)
        columns = src_chain[: next(shared, len(src_chain))]
        run, width = volume(sizes, rows), volume(sizes, columns[1:])
        area = min(run, _RUN_BYTES) * min(width, _COLUMNS)
        if run >= share * MIN_RUN_BYTES and width >= share * MIN_COLUMNS and area > most:
            best, most = (rows, columns), area
    return best


def _lines_ahead(squares: Int64s, side: int, adjacent: bool, lead: int) -> Int64s:
    """Return the row and offset of each line to prefetch during a strip, in order."""
    count = len(squares)
    turns = np.arange(count * side)
    if adjacent:  # the next strip is one run of the source
        rows, square = side + turns // count, turns % count
    else:
        strip, square = divmod(turns // side + min(lead, count), count)
        rows = strip * side + turns % side
    return np.stack([rows, squares[square] + LINE_BYTES - 1], axis=1)

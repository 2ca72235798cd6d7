"""Turn a region's shape into a program: the tables that `tiled.run_tiles` follows.

A program is data, not code, and holds no addresses: nothing is compiled for a shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cpu import layout as at
from draster._kernels.cpu.layout import LANE_BYTES, LINE_BYTES
from draster._kernels.cpu.microkernel_tables import NO_ROWS, choose_microkernel, offsets, starts
from draster._kernels.cpu.tiling import Axis, Extents, Geometry, normal_form, volume

# `python -m benchmarks.kernels` set these.
_RUN_BYTES, _LONG_RUN_BYTES = 160, 448  # what a block's runs in the destination aim for
_FAR_RUN_BYTES = 288  # likewise, where _MANY_RUNS or more lie _FAR_BYTES apart
_MANY_RUNS, _FAR_BYTES = 32, 2**18
_STREAMED_RUN_BYTES = 512  # shorter runs have too many partial cache lines
_WAY_BYTES = 4096  # addresses this far apart compete for one set of a first-level cache
_SRC_WAYS, _DST_WAYS = 12, 8  # with more of a block's runs in one set, it goes through scratch
_CAST_PIECE_BYTES = 1024  # a piece that is cast costs a call
_PIECE_BYTES = 960  # the most that is staged at once: whole lines, too few to call `memcpy`
_STEPS_PART = 0.75  # of a block's prefetches, issued during a transpose of narrow items
_RUNS_PART = 0.7  # of the others, issued between the block's runs and not ahead of it


class TileProgram(NamedTuple):
    kernel: str  # the entry point that follows it
    words: Int64s
    address: int
    tiles: int
    scratch_bytes: int


def make_program(
    region: Sequence[Axis], itemsize: int, *, stream: bool, cast_from: int = 0
) -> TileProgram:
    """Build a region's program. `stream` says that the destination will not fit in the cache.

    With `cast_from`, the source's items have that size, and are cast as each tile is staged. The
    region then describes the source as if its items had been cast.
    """
    axes, src_shift, dst_shift = normal_form(region, itemsize)
    geometry = Geometry(axes)
    block, staged = _choose_block(geometry)
    if cast_from:
        block, staged = geometry.block(_LONG_RUN_BYTES), True
    builder = _ProgramBuilder(geometry, block, geometry.tile(block), itemsize, cast_from)
    builder.header[at.ORIGIN], builder.header[at.ORIGIN + 1] = builder.uncast(src_shift), dst_shift
    return builder.write(stream=stream, staged=staged)


def _choose_block(geometry: Geometry) -> tuple[Extents, bool]:
    """Return the block's extents, and whether to stage (copy) its source in scratch first."""
    axes, itemsize = geometry.axes, geometry.sizes[0]
    block = geometry.block(_LONG_RUN_BYTES if itemsize >= LANE_BYTES else _RUN_BYTES)
    src_strides, (src_chain, _) = [axis.src for axis in axes], geometry.src_span(block)
    if any(axis.source for axis in axes) or _crowded(src_strides, block, src_chain, _SRC_WAYS):
        return geometry.block(_LONG_RUN_BYTES), True
    scattered = len(src_chain) > 1 and axes[src_chain[1]].dst >= _FAR_BYTES
    if scattered and 4 <= itemsize < LANE_BYTES and axes[src_chain[1]].size >= _MANY_RUNS:
        block = geometry.block(_FAR_RUN_BYTES)
    return block, False


class _ProgramBuilder:
    def __init__(
        self, geometry: Geometry, block: Extents, tile: Extents, itemsize: int, cast_from: int
    ) -> None:
        self.itemsize, self.cast_from = itemsize, cast_from
        self.geometry, self.block, self.tile = geometry, block, tile
        self.header = [0] * at.HEADER_WORDS
        self.tables: dict[int, Int64s] = {}
        self.scratch_bytes = 0
        self.src, self.dst, self.source = ([axis[k] for axis in geometry.axes] for k in (1, 2, 3))

    def uncast(self, offset: Any) -> Any:
        """Return where an offset in the region's source lies in memory."""
        return offset // self.itemsize * self.cast_from if self.cast_from else offset

    def write(self, *, stream: bool, staged: bool) -> TileProgram:
        geometry, block = self.geometry, self.block
        output = self._choose_output(stream)
        written = self.dst if output == at.DIRECT else self._buffer_block()
        read = self._stage_tile() if staged else self.src
        microkernel = choose_microkernel(geometry, block, _columns(read, written), staged=staged)
        if microkernel is None:
            read = self._stage_tile()
            microkernel = choose_microkernel(geometry, block, _columns(read, written), staged=True)
        assert microkernel is not None
        self.header[at.MICROKERNEL], self.header[at.OUTPUT] = microkernel.number, output
        self.tables |= {at.OUTER: microkernel.outer, at.INNER: microkernel.inner}
        self._list_blocks(read, output)
        self._list_src_lines()
        if stream:
            self._list_dst_lines(output)
        stored = Geometry([axis._replace(src=self.uncast(axis.src)) for axis in geometry.axes])
        return assemble(
            "run_tiles", stored, self.tile, self.header, self.tables, self.scratch_bytes
        )

    def _choose_output(self, stream: bool) -> int:
        geometry, block = self.geometry, self.block
        chain = geometry.dst_chain(block)
        if volume(block, chain) < LINE_BYTES:
            return at.DIRECT
        longest = volume(geometry.sizes, geometry.dst_chain(geometry.sizes))
        if stream and longest >= _STREAMED_RUN_BYTES:
            return at.STREAMED
        return at.BUFFERED if _crowded(self.dst, block, chain, _DST_WAYS) else at.DIRECT

    def _reserve(self, nbytes: int) -> int:
        """Reserve scratch space, and a cache line after it for vectors that read too far."""
        start = self.scratch_bytes
        self.scratch_bytes += nbytes + -nbytes % LINE_BYTES + LINE_BYTES
        return start

    def _buffer_block(self) -> list[int]:
        """Lay a block out at the start of scratch, and return its strides there."""
        chain = self.geometry.dst_chain(self.block)
        run = volume(self.block, chain)
        pitch = run + -run % (2 * LANE_BYTES)
        strides, nbytes = _pack(self.dst, self.block, chain, pitch)
        self._reserve(nbytes)
        self.header[at.RUN_BYTES], self.header[at.PITCH_BYTES] = run, pitch
        return strides

    def _src_span(self, box: Extents) -> tuple[list[int], int, int]:
        """Return the axes of a source run of `box`, its lowest offset and its length."""
        chain, span = self.geometry.src_span(box)
        return chain, sum(min(0, (box[k] - 1) * self.src[k]) for k in chain), span

    def _src_rows(self, chain: list[int]) -> list[int]:
        """Return the axes that step from one source run to another."""
        return [k for k, step in enumerate(self.src) if k not in chain and (step or self.source[k])]

    def _stage_tile(self) -> list[int]:
        """Lay a tile's source out in scratch, and return its strides there."""
        chain, lowest, span = self._src_span(self.tile)
        rows = self._src_rows(chain)
        odd_lines = (-(-span // LINE_BYTES) | 1) * LINE_BYTES  # so that rows use every cache set
        kept = [k for k in range(len(self.tile)) if k not in rows]
        strides, nbytes = _pack(self.src, self.tile, kept, odd_lines if span > LINE_BYTES else span)
        self._reserve(0)
        for turn in (0, 1):
            self.header[at.STAGED_AT + turn] = self._reserve(nbytes) - lowest
        pieces = -(-span // (_CAST_PIECE_BYTES if self.cast_from else _PIECE_BYTES))
        piece = min(span, -(-span // (pieces * LINE_BYTES)) * LINE_BYTES)
        self.header[at.STAGED_BYTES], self.header[at.STAGED_ITEMS] = piece, piece // self.itemsize
        runs = offsets(_columns(self.src, self.source, strides), self.tile, rows)
        within = (lowest + starts(span, piece))[:, None] * np.array([1, 0, 1])
        self.tables[at.STAGED_PIECES] = table = (runs[:, None] + within).reshape(-1, 3)
        table[:, 0] = self.uncast(table[:, 0])
        return strides

    def _list_blocks(self, read: list[int], output: int) -> None:
        geometry, block, tile = self.geometry, self.block, self.tile
        chain = geometry.dst_chain(block)
        # Blocks that continue each other's runs share slots, and come in the destination's order.
        shared = list(chain)
        for k in geometry.dst_chain(tile)[len(chain) :]:
            if block[k] > 1:
                break
            shared.append(k)
        slots, nbytes = _pack([0] * len(tile), tile, shared, at.SLOT_BYTES)
        if output == at.STREAMED:
            self.header[at.SLOTS] = nbytes // at.SLOT_BYTES
            self.header[at.SLOTS_AT] = self._reserve(nbytes)
        apart = [
            k for k in dict.fromkeys(geometry.src_order + geometry.dst_order) if k not in shared
        ]
        self.tables[at.BLOCKS] = offsets(
            _columns(read, self.dst, slots), tile, apart + shared, block
        )
        if output != at.DIRECT:
            rows = geometry.dst_order[len(chain) :]
            self.tables[at.RUNS] = offsets(_columns(self.dst, slots), block, rows)

    def _list_src_lines(self) -> None:
        """List the source cache lines to prefetch, spread over the work on the previous tile."""
        tile, blocks = self.tile, len(self.tables[at.BLOCKS])
        chain, lowest, span = self._src_span(tile)
        runs = offsets(_columns(self.src, self.source), tile, self._src_rows(chain))
        self.tables[at.SRC_LINES] = lines = _lines(
            self.uncast(runs[:, 0] + lowest), self.uncast(span)
        )
        if any(self.source):
            self.tables[at.LINE_SOURCES] = np.repeat(runs[:, 1], len(lines) // len(runs))
            self.header[at.LINES_AT] = self._reserve(lines.nbytes)
        share, block_runs = -(-len(lines) // blocks), len(self.tables.get(at.RUNS, NO_ROWS))
        kind, itemsize = at.MICROKERNELS[self.header[at.MICROKERNEL]]
        if kind.endswith("transpose") and itemsize <= at.NARROW_BYTES:
            steps = len(self.tables[at.OUTER]) * len(self.tables[at.INNER])
            self.header[at.STEP_SHARE] = round(share * _STEPS_PART / steps)
            share = max(0, share - self.header[at.STEP_SHARE] * steps)
        run_share = round(share * _RUNS_PART / block_runs) if block_runs else 0
        self.header[at.RUN_SHARE] = run_share
        self.header[at.MICROKERNEL_SHARE] = max(0, share - run_share * block_runs)

    def _list_dst_lines(self, output: int) -> None:
        geometry, tile, blocks = self.geometry, self.tile, len(self.tables[at.BLOCKS])
        chain = geometry.dst_chain(tile)
        if output == at.STREAMED:
            lines = offsets(_columns(self.dst), tile, geometry.dst_order[len(chain) :])
            self.header[at.TILE_RUN_BYTES] = volume(tile, chain)
        else:
            rows = [k for k in geometry.dst_order[len(chain) :] if self.dst[k] > LINE_BYTES]
            span = 1 + sum((tile[k] - 1) * self.dst[k] for k in geometry.dst_order if k not in rows)
            lines = _lines(offsets(_columns(self.dst), tile, rows)[:, 0], span)
        self.tables[at.DST_LINES] = lines
        self.header[at.DST_SHARE] = -(-len(lines) // blocks)


def assemble(
    kernel: str,
    geometry: Geometry,
    tile: Extents,
    header: list[int],
    tables: dict[int, Int64s],
    scratch_bytes: int,
) -> TileProgram:
    """Add the loops over tiles to a header and its tables, and join them into a program."""
    loops = []
    for k in geometry.loop_order(tile):
        size, *strides = geometry.axes[k]
        loops.append([-(-size // tile[k]), tile[k], size - tile[k], *strides])
    tables[at.LOOPS] = np.array(loops, np.int64)
    header[at.TILES] = math.prod(loop[0] for loop in loops)
    position = 8 * at.HEADER_WORDS
    for field, table in tables.items():
        header[field], header[field + 1] = position, len(table)
        position += table.nbytes
    words = np.concatenate([header, *tables.values()], axis=None, dtype=np.int64)
    return TileProgram(kernel, words, words.ctypes.data, header[at.TILES], scratch_bytes)


def _columns(*strides: list[int]) -> Int64s:
    return np.array(strides, np.int64).T


def _pack(strides: list[int], box: Extents, kept: list[int], pitch: int) -> tuple[list[int], int]:
    """Return strides that space the runs over the axes `kept` by `pitch`, and the bytes used."""
    packed = list(strides)
    for k, extent in enumerate(box):
        if k not in kept:
            packed[k] = pitch
            pitch *= extent
    return packed, pitch


def _lines(run_starts: Int64s, nbytes: int) -> Int64s:
    """Return an offset in each cache line that the runs touch, however they are aligned."""
    within = np.minimum(np.arange(0, nbytes + LINE_BYTES - 1, LINE_BYTES), nbytes - 1)
    return (run_starts[:, None] + within).ravel()


def _crowded(strides: list[int], block: Extents, chain: list[int], ways: int) -> bool:
    """Return whether a block's runs would evict each other from the L1 cache while in use."""
    if block[0] >= LINE_BYTES:
        return False
    rows = [k for k, stride in enumerate(strides) if stride and k not in chain]
    return bool(cache_sets(offsets(_columns(strides), block, rows)[:, 0]).max() > ways)


def cache_sets(byte_offsets: Int64s) -> Int64s:
    """Count the offsets that fall in each set of the L1 cache."""
    return np.bincount(byte_offsets % _WAY_BYTES // LINE_BYTES)

"""Cut a region into tiles, and tiles into blocks. Geometry only.

A *tile* is what is prefetched at once: it has long runs in the source, and fits the second-level
cache. A *block* is what is rearranged and written at once: it has runs of a few lines in the
destination, and fits the first. Both are boxes, so they span as many short axes as they need. All
have one shape: the last along an axis steps back to overlap its neighbour.

`python -m benchmarks.kernels` set the constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from draster._kernels.cpu.layout import LANE_BYTES, LINE_BYTES, NARROW_BYTES, TRANSPOSE_ITEMSIZES

WHOLE_ROW_BYTES = 768  # a destination row up to this long is not cut
BLOCK_BYTES = 1280  # the least that hides the cost of a block
SRC_RUN_BYTES = 2048  # of a tile
MIN_TILE_BYTES = 2**14
MAX_TILE_BYTES = 2**16
SWEEP_BYTES = 1024  # of a destination run, over successive tiles
_NEAR = 1.4  # a size within this factor of its goal is left alone

Extents = list[int]  # an extent for each axis


class Axis(NamedTuple):
    size: int
    src: int
    dst: int
    source: int = 0  # 1 on an axis that steps through a list of sources, whose `src` is 0


def normal_form(axes: Sequence[Axis], itemsize: int) -> tuple[list[Axis], int, int]:
    """Return the copy with its axes merged, and the shifts of its source and destination.

    The axes come innermost in the destination first, and go forwards there. Axis 0 counts the
    bytes that are contiguous on both sides.
    """
    merged = [Axis(itemsize, 1, 1)]
    src_shift = dst_shift = 0
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: abs(a.dst)):
        if axis.dst < 0:
            src_shift += (axis.size - 1) * axis.src
            dst_shift += (axis.size - 1) * axis.dst
            axis = Axis(axis.size, -axis.src, -axis.dst)
        size, src, dst, source = merged[-1]
        if axis[1:] == (size * src, size * dst, 0) and not source:
            merged[-1] = Axis(size * axis.size, src, dst)
        else:
            merged.append(axis)
    return merged, src_shift, dst_shift


class Geometry:
    """Describes a region's merged axes in memory. A *chain* lists axes, innermost first."""

    def __init__(self, axes: list[Axis]) -> None:
        self.axes = axes
        self.sizes = [axis.size for axis in axes]
        self.dst_order = list(range(len(axes)))
        moving = [k for k in self.dst_order if axes[k].src]
        self.src_order = sorted(moving, key=lambda k: (k > 0, abs(axes[k].src)))

    def dst_chain(self, box: Extents) -> list[int]:
        """Return the axes of a contiguous run of `box` in the destination."""
        return contiguous_chain(box, [axis.dst for axis in self.axes], self.dst_order)

    def src_chain(self, box: Extents) -> list[int]:
        return contiguous_chain(box, [axis.src for axis in self.axes], self.src_order)

    def src_span(self, box: Extents) -> tuple[list[int], int]:
        """Return the axes and length of a source run of `box`, bridging gaps under a line."""
        chain, span = [], 1
        for k in self.src_order:
            stride = abs(self.axes[k].src)
            if stride >= span + LINE_BYTES:
                break
            chain.append(k)
            span += (box[k] - 1) * stride
        return chain, span

    def transposed_groups(self, box: Extents) -> tuple[list[int], list[int]] | None:
        """Return disjoint axes that hold a vector of adjacent items in dst and src, or None."""
        if self.sizes[0] not in TRANSPOSE_ITEMSIZES:
            return None
        dst_chain, src_chain = self.dst_chain(box), self.src_chain(box)
        needed = next(
            (
                src_chain[1 : count + 1]
                for count in range(1, len(src_chain))
                if volume(box, src_chain[: count + 1]) >= LANE_BYTES
            ),
            None,
        )
        if needed is None:
            return None
        across = _until(dst_chain[1:], needed)
        if volume(box, [0, *across]) < LANE_BYTES:
            return None
        return across, _until(src_chain[1:], across)

    def short_groups(self, box: Extents) -> tuple[list[int], list[int]] | None:
        """Likewise for narrow items whose inner axis in the source fills only most of a vector."""
        down = self.src_chain(box)[1:2]
        short = LANE_BYTES // 2 < volume(box, [0, *down]) < LANE_BYTES
        if self.sizes[0] > NARROW_BYTES or not short:
            return None
        across = _until(self.dst_chain(box)[1:], down)
        return (across, down) if volume(box, [0, *across]) >= LANE_BYTES else None

    def block(self, dst_run_bytes: int) -> Extents:
        sizes, block = self.sizes, [1] * len(self.axes)
        dst_chain, (src_chain, _) = self.dst_chain(sizes), self.src_span(sizes)
        if sizes[0] > BLOCK_BYTES:
            self.grow(block, [0], BLOCK_BYTES, LINE_BYTES)
            return block
        # Rows that are whole join up along the source's inner axis, into one long run.
        row = _until(dst_chain, self.src_order[1:2])
        whole = len(row) if volume(sizes, row) <= WHOLE_ROW_BYTES and row != dst_chain else 1
        block[:whole] = sizes[:whole]
        self.grow(block, dst_chain, dst_run_bytes, 2 * LANE_BYTES)
        adjacent = self.src_chain(sizes)
        if len(adjacent) > 1:  # a short inner axis of the source is read whole while it is cached
            k = adjacent[1]
            fits = math.prod(block) // block[k] * sizes[k] <= MIN_TILE_BYTES
            if fits and sizes[k] * sizes[0] <= LINE_BYTES:
                block[k] = sizes[k]
        # Narrow items need many source rows, so each is used a line at a time.
        self.grow(
            block, adjacent, LINE_BYTES if sizes[0] <= NARROW_BYTES else LANE_BYTES, LANE_BYTES
        )
        # If destination runs are shorter than a vector, each item costs a row of an offset table.
        goal = BLOCK_BYTES if len(dst_chain) > 1 else min(BLOCK_BYTES, 256 * sizes[0])
        for chain in (src_chain, self.dst_order):
            if 2 * math.prod(block) <= goal:
                others = math.prod(block) // volume(block, chain)
                self.grow(block, chain, goal // others, LANE_BYTES, whole_chain=True)
        return block

    def tile(self, block: Extents) -> Extents:
        tile = list(block)
        span_chain = self.src_span(self.sizes)[0]
        for k in span_chain:
            factor = min(
                SRC_RUN_BYTES / self.src_span(tile)[1], MAX_TILE_BYTES / self._cached(tile)
            )
            if not self._repeat(tile, k, factor):
                break
        for k in self.dst_order:
            if not self._repeat(tile, k, MIN_TILE_BYTES / self._cached(tile)):
                break
        return tile

    def loop_order(self, tile: Extents) -> list[int]:
        """Order the loops, innermost first: along the destination's runs, then the source's."""
        sweep = []
        for k in self.dst_chain(self.sizes):
            if self.axes[k].dst < SWEEP_BYTES:
                sweep.append(k)
        order = dict.fromkeys([*sweep, *self.src_order, *self.dst_order])
        return [k for k in order if tile[k] < self.sizes[k]]

    def _cached(self, box: Extents) -> int:
        """Estimate the cache that `box` takes, which exceeds its size if its runs are short."""
        chain, span = self.src_span(box)
        rows = [
            k for k, axis in enumerate(self.axes) if k not in chain and (axis.src or axis.source)
        ]
        nbytes, dst_run = math.prod(box), volume(box, self.dst_chain(box))
        return max(volume(box, rows) * span, nbytes * max(dst_run, LANE_BYTES) // dst_run)

    def grow(
        self, box: Extents, chain: list[int], nbytes: int, quantum: int, whole_chain: bool = False
    ) -> None:
        """Extend `box` along `chain` until those axes hold about `nbytes`, and a lane at least."""
        inner = 1
        for position, k in enumerate(chain):
            held = inner * (volume(box, chain[position + 1 :]) if whole_chain else 1)
            wanted = nbytes / held
            if inner >= LANE_BYTES and wanted < _NEAR:
                return
            if box[k] < self.sizes[k] and (box[k] < wanted / _NEAR or box[k] * inner < LANE_BYTES):
                least = max(box[k], -(-LANE_BYTES // inner))
                step = quantum // math.gcd(quantum, inner)
                box[k] = _extent(self.sizes[k], wanted, least, step, inner, quantum)
            if box[k] < self.sizes[k]:
                return
            inner *= box[k]

    def _repeat(self, box: Extents, k: int, factor: float) -> bool:
        """Extend `box` by about `factor` along axis `k`. Say whether that took the whole axis."""
        if factor >= _NEAR:
            count = _extent(-(-self.sizes[k] // box[k]), factor, 1, 1, 1, 1)
            box[k] = min(self.sizes[k], box[k] * count)
        return box[k] == self.sizes[k]


def contiguous_chain(box: Extents, strides: list[int], order: list[int]) -> list[int]:
    chain, run = [], 1
    for k in order:
        if abs(strides[k]) != run:
            break
        chain.append(k)
        run *= box[k]
    return chain


def volume(box: Extents, axes: Sequence[int]) -> int:
    return math.prod([box[k] for k in axes])


def _until(chain: list[int], taken: list[int]) -> list[int]:
    return chain[: next((at for at, k in enumerate(chain) if k in taken), len(chain))]


def _extent(size: int, wanted: float, least: int, step: int, inner: int, quantum: int) -> int:
    """Pick an extent near `wanted` that repeats little work: pieces of `size` overlap, as do
    the vectors of `quantum` bytes within a piece. Multiples of `step` hold whole vectors."""
    if size <= max(wanted, least):
        return size
    pieces = int(size / wanted)
    even = [-(-size // count) for count in range(max(1, pieces - 2), pieces + 4)]
    near = [*even, int(wanted), int(wanted) + 1]
    candidates = {min(size, max(least, e)) for n in near for e in (n, n + -n % step, n - n % step)}

    def cost(extent: int) -> float:
        overlap = -(-size // extent) * extent / size
        padding = -(extent * inner) % quantum / (extent * inner)
        return overlap + 0.3 * padding + 0.1 * math.log2(extent / wanted) ** 2

    return min(sorted(candidates), key=cost)

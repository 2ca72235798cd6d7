"""Choose the blocks in which to read a source for a set of pieces, and estimate their cost.

Costs count bytes: the time of anything is given as the bytes that could be read in that time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from draster._regions.box import Box, Grid, Shape, c_strides, ceil_div
from draster._regions.clip import clip
from draster._regions.piece import Loop, Piece, bounds
from draster._storage.chunked import ChunkedSource
from draster._storage.codecs import ZSTD_DECODE_COST
from draster._storage.converted import innermost
from draster._storage.source import Source, Traffic

DECODE_COST = ZSTD_DECODE_COST  # the costs of other codecs are scaled with this one
BLOCK_COST = 256 * 2**10  # Python's overhead for one block
PART_COST = 96 * 2**10  # Python's overhead for one chunk or file of a block
REMOTE_REQUEST_COST = 2**20  # with many requests in flight
_TABLE_BLOCKS = 8  # listing a block's chunks in a table takes as long as this many blocks
_PARTS_IN_ONE = 24  # this many chunks in a batch take as long as one on its own
_SCATTER_COST = 32  # starting a run in the destination
_CACHED_BYTES = 2**20  # a block of this size is still in cache when the kernel reads it
_GAP_BYTES = 64 * 2**10  # a gap that is cheaper to read through than to skip


class Limits(NamedTuple):
    """Limits what evaluating one box may use besides its output."""

    block_bytes: int = 16 * 2**20  # exceeded only by a single chunk that must be read whole
    max_rows: int = 2**18  # of the shift tables waiting to be copied
    request_cost: int = 16 * 2**10  # one read or write of a local file
    cached_bytes: int = _CACHED_BYTES  # larger blocks must pay for themselves

    def price(self, traffic: Traffic, *, remote: bool, byte_cost: float = 1) -> float:
        request = REMOTE_REQUEST_COST if remote else self.request_cost
        return traffic.nbytes * byte_cost + traffic.requests * request


class Reading(NamedTuple):
    cost: float
    nbytes: float


def decode_cost(source: Source) -> float:
    """Return the cost of each byte of a source's traffic: 1, unless it is compressed."""
    if not source.compressed:
        return 1
    chunked = _chunked(source)
    return DECODE_COST * (chunked.codecs.decode_cost / ZSTD_DECODE_COST if chunked else 1)


def _chunked(source: Source) -> ChunkedSource | None:
    """Return the chunked source that `source` converts, or the first of those that it joins."""
    while (source := innermost(source)).members:
        source = source.members[0]
    return source if isinstance(source, ChunkedSource) else None


def largest_block_bytes(source: Source, limits: Limits) -> int:
    least = 1 if source.ranged else math.prod(map(min, source.chunks, source.shape))
    items = max(least, limits.block_bytes // max(1, source.dtype.itemsize))
    return min(items, math.prod(source.shape)) * source.dtype.itemsize


def blocks(
    source: Source, pieces: list[Piece], limits: Limits
) -> Iterator[tuple[Box, list[Piece]]]:
    """Yield boxes to read, each with its pieces. No chunk is read twice, and no unused one."""
    whole = bounds(pieces)
    cell = _block_shape(source, whole, pieces, limits)
    anchor = _anchor(source, whole)
    pending = [pieces]
    while pending:
        pieces = pending.pop()
        box = bounds(pieces)
        cut = _grid_cut(box, anchor, cell) or _sparse_cut(source, box, pieces, limits)
        if cut is None:
            yield box, pieces
            continue
        axis, at = cut
        for start, stop in ((at, box.stop[axis]), (box.start[axis], at)):
            half = [
                p for piece in pieces for p in clip(piece, axis + 1, start, stop, limits.max_rows)
            ]
            pending.append(half)


def reading(source: Source, pieces: Sequence[Piece], limits: Limits) -> Reading:
    """Estimate what `blocks` would cost, without listing them."""
    box = bounds(pieces)
    cost, nbytes = _read_box(source, box, limits)
    cell = _block_shape(source, box, pieces, limits)
    if cell != box.shape:
        cost = max(cost, box.size * _unit_cost(source, _anchor(source, box), cell, limits))
    cost, nbytes = min(Reading(cost, nbytes), _read_fragments(source, pieces, limits))
    return Reading(cost + sum([scatter_cost(p, cell, source) for p in pieces]), nbytes)


def scatter_cost(piece: Piece, cell: Shape, source: Source) -> float:
    """Return the cost of writing the output in short runs, reading a `cell` at a time."""
    run_bytes = source.dtype.itemsize
    for size, (dst, *steps) in sorted(piece.loops, key=lambda loop: abs(loop.step[0])):
        if abs(dst) != run_bytes:
            break
        inside = min([size, *[ceil_div(n, abs(s)) for n, s in zip(cell, steps, strict=True) if s]])
        run_bytes *= inside
        if inside < size:
            break
    return _SCATTER_COST * piece.volume * source.dtype.itemsize / max(1, run_bytes)


def _read_box(source: Source, box: Box, limits: Limits) -> Reading:
    traffic = source.traffic(box)
    cost = limits.price(traffic, remote=source.remote, byte_cost=decode_cost(source))
    if isinstance(stored := innermost(source), ChunkedSource):
        cost += stored.indexes(box) * BLOCK_COST
    if isinstance(stored, ChunkedSource) and stored.batched(box):
        cost += (_TABLE_BLOCKS - 1) * BLOCK_COST + source.parts(box) * PART_COST / _PARTS_IN_ONE
    else:
        cost += source.parts(box) * PART_COST
    return Reading(cost + BLOCK_COST, traffic.nbytes)


def _unit_cost(source: Source, anchor: Shape, cell: Shape, limits: Limits) -> float:
    """Return the cost for each element of reading blocks of this shape."""
    stop = [min(a + n, end) for a, n, end in zip(anchor, cell, source.shape, strict=True)]
    box = Box(anchor, tuple(stop))
    return (_read_box(source, box, limits).cost - BLOCK_COST) / box.size


def _anchor(source: Source, box: Box) -> Shape:
    """Return where the grid of blocks begins: on a chunk's edge, if the box crosses any."""
    edges = zip(box.start, box.stop, source.chunks, strict=True)
    return tuple([a if a // c == (b - 1) // c else a - a % c for a, b, c in edges])


def _block_shape(source: Source, box: Box, pieces: Sequence[Piece], limits: Limits) -> Shape:
    """Halve the box, always along the cheapest axis, until it fits and smaller is no faster."""
    itemsize = source.dtype.itemsize
    # A batch stays in the cache by itself, however large its block is.
    any_size = source.remote or (isinstance(source, ChunkedSource) and source.batched(box))
    wanted_bytes = min(limits.block_bytes, math.inf if any_size else limits.cached_bytes)
    anchor = _anchor(source, box)
    extents, cell = box.shape, Box(anchor, box.stop).shape
    if box.size * itemsize <= wanted_bytes:
        return cell
    largest = max(pieces, key=lambda piece: piece.volume)

    def cost(cell: Shape) -> float:
        scatter = scatter_cost(largest, cell, source) / largest.volume
        return _unit_cost(source, anchor, cell, limits) + scatter + BLOCK_COST / math.prod(cell)

    while (nbytes := math.prod(map(min, cell, extents)) * itemsize) > wanted_bytes:
        halves = []
        for axis, (extent, chunk) in enumerate(zip(cell, source.chunks, strict=True)):
            unit = chunk if extent > chunk or not source.ranged else 1
            if extent > unit:
                half = ceil_div(ceil_div(extent, unit), 2) * unit
                halves.append((*cell[:axis], half, *cell[axis + 1 :]))
        if not halves:
            break
        best = min(halves, key=cost)
        if nbytes <= limits.block_bytes and cost(best) > 1.03 * cost(cell):
            break
        cell = best
    return cell


def _grid_cut(box: Box, anchor: Shape, cell: Shape) -> tuple[int, int] | None:
    """Return the middle grid line, on the outermost axis where one crosses the box."""
    for axis, span in enumerate(Grid((), cell).spans(box.relative_to(anchor))):
        if len(span) > 1:
            return axis, anchor[axis] + span[len(span) // 2] * cell[axis]
    return None


def _sparse_cut(
    source: Source, box: Box, pieces: Sequence[Piece], limits: Limits
) -> tuple[int, int] | None:
    """Return where to cut a box if the pieces may need only scattered parts of it."""
    grid = Grid(source.shape, source.chunks)
    spans = grid.spans(box)
    if not source.ranged and all(len(span) == 1 for span in spans):
        return None
    fragments = [_fragment(source, piece)[0] for piece in pieces]
    if box in fragments:
        return None
    if not source.ranged and any(grid.spans(part) == spans for part in fragments):
        return None
    if cut := _grid_cut(box, (0,) * len(spans), source.chunks):
        return cut
    if _read_fragments(source, pieces, limits).cost >= _read_box(source, box, limits).cost:
        return None
    for axis, (start, stop) in enumerate(zip(*box, strict=True)):
        if any(part.shape[axis] < stop - start for part in fragments):
            return axis, (start + stop) // 2
    return None


def _fragment(source: Source, piece: Piece) -> tuple[Box, int]:
    """Return a box that the piece reads densely, and how many such boxes it reads."""
    slack = list(source.chunks)
    if source.ranged:
        strides = c_strides(source.chunks, max(1, source.dtype.itemsize))
        slack = [max(1, min(c, _GAP_BYTES // s)) for c, s in zip(slack, strides, strict=True)]
    dense: list[Loop] = []
    count = piece.rows
    for loop in sorted(piece.loops, key=lambda loop: max(map(abs, loop.step[1:]), default=0)):
        moves = [(axis, abs(step)) for axis, step in enumerate(loop.step[1:]) if step]
        if len(moves) == 1 and moves[0][1] <= slack[moves[0][0]]:
            slack[moves[0][0]] += (loop.size - 1) * moves[0][1]
            dense.append(loop)
        elif moves:
            count *= loop.size
    first = None if piece.shifts is None else piece.shifts[:1]
    return bounds([Piece(piece.origin, tuple(dense), first)]), count


def _read_fragments(source: Source, pieces: Sequence[Piece], limits: Limits) -> Reading:
    cost = nbytes = 0.0
    for piece in pieces:
        box, count = _fragment(source, piece)
        one = _read_box(source, box, limits)
        cost, nbytes = cost + count * one.cost, nbytes + count * one.nbytes
    return Reading(cost, nbytes)

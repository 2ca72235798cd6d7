"""Find the chunks of a result that a source holds already, encoded just as the sink would."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from draster._expr.nodes import Concat, Expr, Leaf
from draster._expr.tree import lower, rewrite, sources
from draster._regions.box import Box, Grid, Shape, c_strides
from draster._regions.piece import Piece, bounds
from draster._storage.chunked import ChunkedSource
from draster._storage.frames import alike, check_whole
from draster._storage.joined import JoinedSource
from draster._storage.sink import ChunkEncoding
from draster._storage.source import Source

_SAMPLED_CHUNKS = 8
_PIECES_IN_A_CHUNK = 4  # on average, where most chunks are copied


def copies_chunks(expr: Expr, encoding: ChunkEncoding | None) -> bool:
    """Tell whether most chunks can be copied untouched, and the rest made cheaply one by one."""
    if encoding is None or not expr.size:
        return False
    # Single values, such as what an array is padded with, cost nothing to read.
    stored = [member for s in sources(expr) if s.shape for member in s.members or [s]]
    if not stored or not all(_is_alike(source, encoding) for source in stored):
        return False
    grid = Grid(expr.shape, encoding.chunks)
    numbers = {int(i * 0.6180339887 % 1 * grid.size) for i in range(_SAMPLED_CHUNKS)}
    found = [any(_aligned(expr, grid.box(grid.position(n)), grid)) for n in numbers]
    return 2 * sum(found) >= len(found)


def chunks_of(
    expr: Expr, box: Box, encoding: ChunkEncoding, evaluate: Callable[[Box], np.ndarray]
) -> Iterator[tuple[Shape, Any]]:
    """Yield the position of each chunk of a box that is to be stored, in no set order.

    It comes with its encoded bytes where a source has them, and else with its values.
    """
    grid = Grid(expr.shape, encoding.chunks)
    left = dict.fromkeys(grid.touching(box))
    for source, src, position_of in _aligned(expr, box, grid):
        absent = source.parts(src)
        for chunk, data in source.encoded_chunks(src):
            absent -= 1
            if chunk.codecs is source.codecs:
                try:
                    check_whole(chunk.codecs, data, source.chunks, source.dtype)
                except Exception as error:  # each codec has errors of its own
                    raise source.corrupt(chunk, error) from error
                del left[position := position_of(chunk.cell.position)]
                yield position, data
        if absent:
            source.probe()  # chunks are also absent if the whole array has been deleted
            for cell, span, codecs, fill in source.locate(src):
                unstored = codecs is source.codecs and (span is None or span.stop is None)
                if unstored and fill is not None and fill.tobytes() == encoding.unstored:
                    left.pop(position_of(cell.position), None)
    yield from ((position, evaluate(grid.box(position))) for position in left)


def _is_alike(source: Source, encoding: ChunkEncoding) -> bool:
    return (
        isinstance(source, ChunkedSource)
        and source.order is None
        and source.dtype == encoding.dtype
        and [n for n in source.chunks if n > 1] == [n for n in encoding.chunks if n > 1]
        and alike(source.codecs, encoding.codecs, source.dtype.itemsize)
    )


@functools.lru_cache(maxsize=1)
def _unjoined(expr: Expr) -> Expr:
    def split(node: Expr) -> Expr | None:
        if isinstance(node, Leaf) and isinstance(joined := node.source, JoinedSource):
            members = [Leaf(member, node.metadata) for member in joined.members]
            return Concat(members, 0, joined.stacked, node.metadata)
        return None

    return rewrite(expr, split)


def _aligned(
    expr: Expr, box: Box, grid: Grid
) -> Iterator[tuple[ChunkedSource, Box, Callable[[Shape], Shape]]]:
    """Yield boxes of whole source chunks, each with a map from their positions to the result's."""
    strides = c_strides(box.shape)
    found = []
    most = _PIECES_IN_A_CHUNK * Grid(box.shape, grid.cell).size
    pieces = lower(_unjoined(expr), Piece.covering(box, strides), 2**10)
    for count, lowered in enumerate(pieces):
        if lowered is None:  # what follows overwrites what has been found
            return
        if count == most:  # a tangle of reshapes has millions, and moves no chunk whole
            return
        source, piece = lowered
        if isinstance(source, ChunkedSource) and piece.shifts is None:
            start = tuple(map(operator.add, box.start, _unravel(piece.origin[0], strides)))
            axes = {stride: a for a, stride in enumerate(strides) if box.shape[a] > 1}
            found.append(_whole_chunks(source, piece, start, axes, grid))
    yield from filter(None, found)


def _whole_chunks(
    source: ChunkedSource, piece: Piece, start: Shape, axes: dict[int, int], grid: Grid
) -> tuple[ChunkedSource, Box, Callable[[Shape], Shape]] | None:
    """Return the source chunks that a piece moves whole and unturned, if it moves any."""
    wide = [[a for a, n in enumerate(cell) if n > 1] for cell in (source.chunks, grid.cell)]
    pairs = dict(zip(*wide, strict=True))  # from an axis of the source to that of the result
    for _, (dst_step, *steps) in piece.loops:
        if dst_step not in axes or sum(map(abs, steps)) != 1 or 1 not in steps:
            return None
        axis, own = steps.index(1), axes[dst_step]
        if pairs.setdefault(axis, own) != own or len(set(pairs.values())) < len(pairs):
            return None
    low, high = map(list, bounds([piece]))
    for axis, own in pairs.items():
        extent = source.chunks[axis]
        if (low[axis] - start[own]) % extent:
            return None
        ends_both = high[axis] == source.shape[axis]
        ends_both &= start[own] + high[axis] - low[axis] == grid.shape[own]
        # A chunk that is cut short would keep values that the result leaves out.
        high[axis] -= 0 if ends_both else high[axis] % extent
        low[axis] += -low[axis] % extent
        if low[axis] >= high[axis]:
            return None

    def position_of(place: Shape) -> Shape:
        index = list(start)
        for axis, own in pairs.items():
            index[own] += place[axis] * source.chunks[axis] - piece.origin[axis + 1]
        return tuple(map(operator.floordiv, index, grid.cell))

    return source, Box(tuple(low), tuple(high)), position_of


def _unravel(offset: int, strides: Shape) -> Iterator[int]:
    for stride in strides:
        index, offset = divmod(offset, stride)
        yield index

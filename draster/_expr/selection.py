"""Convert only the values of a block that a result holds, since others might raise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from draster._expr.blocks import Limits, blocks
from draster._expr.nodes import Expr
from draster._expr.tree import lower
from draster._regions.box import Box, c_strides
from draster._regions.piece import Piece
from draster._storage.converted import ConvertedSource
from draster._storage.joined import JoinedSource
from draster._storage.source import Source

_SURVEY_LIMITS = Limits(block_bytes=2**20, max_rows=2**16)


def converts(source: Source) -> bool:
    return isinstance(source, ConvertedSource) or any(map(converts, source.members))


class SelectedSource(ConvertedSource):
    """Reads `inner` at the points of `pieces`, and leaves arbitrary values elsewhere."""

    def __init__(self, inner: Source, pieces: Sequence[Piece]) -> None:
        super().__init__(inner, inner.dtype)
        self.pieces = pieces

    def read(self, box: Box, out: np.ndarray) -> None:
        _read_where(self.inner, box, _visited(box, self.pieces), out)


def held_values(expr: Expr) -> Iterator[np.ndarray]:
    """Yield the values of `expr` in flat batches, in the sources' order, whatever its own is."""
    if not expr.size:
        return
    whole = Piece.covering(Box.whole(expr.shape), c_strides(expr.shape))
    for source, piece in filter(None, lower(expr, whole, _SURVEY_LIMITS.max_rows)):
        for box, pieces in blocks(source, [piece], _SURVEY_LIMITS):
            mask, block = _visited(box, pieces), np.empty(box.shape, source.dtype)
            _read_where(source, box, mask, block)
            yield block[mask]


def _visited(box: Box, pieces: Sequence[Piece]) -> np.ndarray:
    mask = np.zeros(box.size, bool)
    strides = np.array(c_strides(box.shape), np.int64)
    for origin, loops, shifts in pieces:
        starts = np.array([np.subtract(origin[1:], box.start) @ strides], np.int64)
        if shifts is not None:
            starts = starts + shifts[:, 1:] @ strides
        moving = [loop for loop in loops if any(loop.step[1:])]
        sizes, steps = [n for n, _ in moving], [int(step[1:] @ strides) for _, step in moving]
        for start in np.unique(starts).tolist():
            np.ndarray(sizes, bool, mask, start, steps)[...] = True
    return mask.reshape(box.shape)


def _read_where(source: Source, box: Box, mask: np.ndarray, out: np.ndarray) -> None:
    if not converts(source) or mask.all():
        source.read(box, out)
    elif isinstance(source, ConvertedSource):
        values = np.empty(box.shape, source.inner.dtype)
        _read_where(source.inner, box, mask, values)
        chosen = values[mask]
        source.convert(chosen, converted := np.empty(chosen.shape, source.dtype))
        out[mask] = converted
    elif isinstance(source, JoinedSource):
        for member, part, rows in source.split(box):
            _read_where(member, part, mask[rows, ...], out[rows, ...])

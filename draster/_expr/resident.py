"""Cast and gather arrays in the host's memory where they lie, with no block or table between."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from draster._expr.blocks import Limits
from draster._expr.index_tables import ArraysTable, IndexTable
from draster._expr.nodes import Affine, Expr, Leaf, Take
from draster._kernels import HostKernels, Int64s
from draster._kernels.casting import is_real
from draster._kernels.reference import view_at
from draster._kernels.taking import is_index
from draster._limits import MAX_RANK
from draster._regions.box import Box, Shape, c_strides, contiguous_boxes
from draster._regions.piece import Piece
from draster._storage.converted import ConvertedSource, is_cast
from draster._storage.memory import MemorySource
from draster._storage.source import Source

_FEW_ITEMS = 64  # cost little as a table of addresses
_INDEX_BYTES = 32  # for each index of a table that is worked out as it is needed


def uncast(source: Source) -> np.ndarray | None:
    """Return the NumPy array that `source` is, or that it casts from one real type to another."""
    if type(source) is ConvertedSource and is_cast(source):
        if not (is_real(source.dtype) and is_real(source.inner.dtype)):
            return None
        source = source.inner
    return source.array if isinstance(source, MemorySource) and source.device == "cpu" else None


def viewed_array(node: Expr) -> np.ndarray | None:
    """Return the NumPy array of which `node` is a view, before any cast."""
    leaf = node.children[0] if isinstance(node, Affine) else node
    return uncast(leaf.source) if isinstance(leaf, Leaf) else None


def dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(map(operator.mul, a, b))


@dataclasses.dataclass
class Resident:
    """Writes pieces of `dtype` into the buffer at address `start`."""

    kernels: HostKernels
    start: int
    dtype: np.dtype[Any]
    limits: Limits
    threads: int | None

    def cast(self, array: np.ndarray, piece: Piece) -> None:
        """Cast a piece that has no shifts."""
        src = self._along(piece, self.kernels.address(array), (0, *array.strides), array.dtype)
        self._convert(self._along(piece, self.start, (1,), self.dtype), src)

    def take(self, node: Take, piece: Piece) -> bool:
        """Gather a piece of `node`. Return False if that is better done by its regions."""
        table, array = node.indices, self._strided(node.children[0])
        if array is None or not array.itemsize or piece.shifts is not None:
            return False
        if piece.volume < _FEW_ITEMS or len(piece.loops) + table.shape[1] > MAX_RANK:
            return False
        if isinstance(table, np.ndarray):
            return self._pick(array, table, piece)
        plain = table.plain if isinstance(table, ArraysTable) else None
        if plain is not None and is_index(plain.dtype):
            return self._pick(array, plain, piece)
        piece, held = piece.coalesced(), [held.array for held in table.held]
        if [part.dtype for part in held] == [bool] and self._is_whole(node, piece):
            dst = view_at(
                self.start + piece.origin[0], (node.size,), (self.dtype.itemsize,), self.dtype
            )
            self._compress(dst.reshape(node.shape), array, held[0])
            return True
        whole = isinstance(table, ArraysTable) and self._is_whole(node, piece)
        if whole and self._pick_along(array, table, self.start + piece.origin[0]):
            return True
        along = [number for number, loop in enumerate(piece.loops) if loop.step[1]]
        if [piece.loops[number].step[1] for number in along] != [1]:
            return False
        first, count, done = piece.origin[1], piece.loops[along[0]].size, 0
        most = min(self.limits.max_rows, self.limits.block_bytes // (_INDEX_BYTES * table.shape[1]))
        for rows in _batches(table, first, first + count, max(1, most)):
            part = piece.narrowed(along[0], done, done + len(rows))
            if not self._pick(array, rows, part.moved(1, -first - done)):
                return False
            done += len(rows)
        return True

    def _is_whole(self, node: Take, piece: Piece) -> bool:
        """Tell whether a coalesced piece writes all of `node`, contiguously and in order."""
        whole = Piece.covering(Box.whole(node.shape), c_strides(node.shape, self.dtype.itemsize))
        return piece.loops == whole.coalesced().loops and not any(piece.origin[1:])

    def _pick_along(self, array: np.ndarray, table: Any, start: int) -> bool:
        """Follow the indices of one axis only, and walk the other axes by their strides."""
        shape, axis = table.leading, table.along
        if axis is None or array.dtype != self.dtype or array.ndim != len(shape):
            return False
        dst = view_at(start, shape, c_strides(shape, self.dtype.itemsize), self.dtype)
        lines = np.broadcast_to(array[..., None].swapaxes(axis, -1), (*shape, array.shape[axis]))
        indices = np.broadcast_to(table.held[axis].array, shape)
        if is_index(indices.dtype):
            return self.kernels.pick(dst, lines, indices[..., None], self.threads)
        for box in contiguous_boxes(shape, max(1, self.limits.block_bytes // _INDEX_BYTES)):
            places = box.of(indices).astype(np.int64)[..., None]
            if not self.kernels.pick(box.of(dst), _leading(lines, box), places, self.threads):
                return False
        return True

    def _compress(self, dst: np.ndarray, array: np.ndarray, mask: np.ndarray) -> None:
        as_is = array.flags.c_contiguous and mask.flags.c_contiguous and array.dtype == self.dtype
        rows = mask.size if as_is else self.limits.block_bytes * mask.size // (2 * array.nbytes)
        done = 0
        for box in contiguous_boxes(mask.shape, max(1, rows)):
            values, chosen = _leading(array, box), box.of(mask).ravel()
            if not values.flags.c_contiguous:
                values = self.kernels.contiguous(values, self.threads)
            part = dst[done : (done := done + int(np.count_nonzero(chosen)))]
            kept = part if array.dtype == self.dtype else np.empty(part.shape, array.dtype)
            self.kernels.compress(kept, values.reshape(-1, *dst.shape[1:]), chosen, self.threads)
            if kept is not part:
                self._convert(part, kept)

    def _pick(self, array: np.ndarray, table: Int64s, piece: Piece) -> bool:
        columns, address = table.shape[1], self.kernels.address
        dst = self._along(piece, self.start, (1,), self.dtype)
        indexed = view_at(
            address(array), array.shape[:columns], array.strides[:columns], array.dtype
        )
        weights = (0, 0, *array.strides[columns:])
        src = self._along(piece, address(array), weights, array.dtype, indexed)
        indices = self._along(piece, address(table), (0, table.strides[0]), table.dtype, table[0])
        if array.dtype == self.dtype:
            return self.kernels.pick(dst, src, indices, self.threads)
        for box in contiguous_boxes(dst.shape, max(1, self.limits.block_bytes // array.itemsize)):
            values = np.empty(box.shape, array.dtype)
            if not self.kernels.pick(
                values, _leading(src, box), _leading(indices, box), self.threads
            ):
                return False
            self._convert(_leading(dst, box), values)
        return True

    def _convert(self, dst: np.ndarray, src: np.ndarray) -> None:
        with np.errstate(all="ignore"):  # as for a block that is read
            self.kernels.convert(dst, src, self.threads)

    def _strided(self, node: Expr) -> np.ndarray | None:
        """Return the values of `node` before any cast, if they are a view of a NumPy array."""
        array = viewed_array(node)
        if array is None or not isinstance(node, Affine) or not array.itemsize:
            return array
        start = self.kernels.address(array) + dot(node.origin, array.strides)
        strides = [step and step * array.strides[axis] for axis, step in node.moves]
        return view_at(start, node.shape, strides, array.dtype)

    @staticmethod
    def _along(
        piece: Piece, start: int, weights: Shape, dtype: Any, more: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a view with an axis for each loop of `piece`, and then the axes of `more`.

        Each coordinate of the piece moves it by its weight in bytes.
        """
        shape = [loop.size for loop in piece.loops]
        strides = [dot(loop.step, weights) for loop in piece.loops]
        if more is not None:
            shape, strides = [*shape, *more.shape], [*strides, *more.strides]
        return view_at(start + dot(piece.origin, weights), shape, strides, dtype)


def _leading(array: np.ndarray, box: Box) -> np.ndarray:
    """Return the view of a box of the first axes."""
    key: Any = (*map(slice, *box), ...)
    return array[key]


def _batches(table: IndexTable, start: int, stop: int, rows: int) -> Iterator[Int64s]:
    """Yield a range of the table, about `rows` at a time. An index may be left negative."""
    held = [held.array for held in table.held]
    integers = all(part.dtype != bool for part in held)
    if not (isinstance(table, ArraysTable) and integers and stop - start == len(table)):
        for first in range(start, stop, rows):
            yield np.ascontiguousarray(table[first : min(first + rows, stop)])
        return
    for box in contiguous_boxes(table.leading, rows):
        batch = np.empty((*box.shape, len(held)), np.int64)
        for column, part in enumerate(held):
            batch[..., column] = box.of(np.broadcast_to(part, table.leading))
        yield batch.reshape(-1, len(held))

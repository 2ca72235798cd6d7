"""Cast and gather arrays in the host's memory where they lie, with no block or table between."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from draster._expr.nodes import Affine, Expr, Leaf, Take
from draster._kernels import HostKernels
from draster._kernels.casting import is_real
from draster._limits import MAX_RANK
from draster._regions.box import Shape, contiguous_boxes
from draster._regions.piece import Piece
from draster._storage.converted import ConvertedSource, is_cast
from draster._storage.memory import MemorySource
from draster._storage.source import Source

_FEW_ENTRIES = 64  # cost little as a table of addresses
_ENTRY_BYTES = 32  # for each index of a table that is worked out as it is needed


def uncast(source: Source) -> np.ndarray | None:
    """Return the NumPy array that `source` is, or that it casts from one real type to another."""
    if type(source) is ConvertedSource and is_cast(source):
        if not (is_real(source.dtype) and is_real(source.inner.dtype)):
            return None
        source = source.inner
    return source.array if isinstance(source, MemorySource) and source.device == "cpu" else None


def view_at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> np.ndarray:
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{dtype.itemsize}"}
    interface = {**layout, "data": (address, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(map(operator.mul, a, b))


def _halves(piece: Piece) -> list[Piece]:
    """Cut the loop that crosses the most entries of a `Take`."""
    spans = [(size - 1) * abs(step[1]) for size, step in piece.loops]
    size = piece.loops[index := spans.index(max(spans))].size
    return [piece.narrowed(index, 0, size // 2), piece.narrowed(index, size // 2, size)]


class Resident:
    """Writes pieces of `dtype` into the buffer at address `start`."""

    def __init__(
        self, kernels: HostKernels, start: int, dtype: np.dtype[Any], threads: int | None
    ) -> None:
        self.kernels, self.start, self.dtype, self.threads = kernels, start, dtype, threads

    def cast(self, array: np.ndarray, piece: Piece) -> None:
        """Cast a piece that has no shifts."""
        src = self._along(piece, self.kernels.address(array), (0, *array.strides), array.dtype)
        self._convert(self._along(piece, self.start, (1,), self.dtype), src)

    def take(self, node: Take, piece: Piece, spare_bytes: int) -> bool:
        """Gather a piece of `node`. Return False if that is better done by its regions."""
        table, array = node.indices, self._strided(node.children[0])
        if array is None or piece.shifts is not None:
            return False
        low, high = piece.min_max(1)
        columns = table.shape[1]
        if high - low < _FEW_ENTRIES and piece.volume < 2**12:
            return False
        if len(piece.loops) + columns > MAX_RANK or not array.itemsize:
            return False
        if high - low > 4 * piece.volume and not isinstance(table, np.ndarray):
            return False
        if (high - low) * columns * _ENTRY_BYTES > spare_bytes and not isinstance(
            table, np.ndarray
        ):
            return all(self.take(node, half, spare_bytes) for half in _halves(piece))
        table = table[low : high + 1]
        dst = self._along(piece, self.start, (1,), self.dtype)
        strides, indexed = (
            (0, 0, *array.strides[columns:]),
            array[(..., *[0] * (array.ndim - columns))],
        )
        src = self._along(piece, self.kernels.address(array), strides, array.dtype, indexed)
        first = self.kernels.address(table) - low * table.strides[0]
        indices = self._along(piece, first, (0, table.strides[0]), table.dtype, table[0])
        if array.dtype == self.dtype:
            return self.kernels.pick(dst, src, indices, self.threads)
        for box in contiguous_boxes(dst.shape, max(1, spare_bytes // array.itemsize)):
            part, values = (*map(slice, *box), ...), np.empty(box.shape, array.dtype)
            if not self.kernels.pick(values, src[part], indices[part], self.threads):
                return False
            self._convert(dst[part], values)
        return True

    def _convert(self, dst: np.ndarray, src: np.ndarray) -> None:
        with np.errstate(all="ignore"):  # as for a block that is read
            self.kernels.convert(dst, src, self.threads)

    def _strided(self, node: Expr) -> np.ndarray | None:
        """Return the values of `node` before any cast, if they are a view of a NumPy array."""
        leaf = node.children[0] if isinstance(node, Affine) else node
        array = uncast(leaf.source) if isinstance(leaf, Leaf) else None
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

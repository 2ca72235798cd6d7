"""Sources whose blocks are handed to a task by dask, and copying out of those blocks."""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator, HeldSource
from draster._expr.materialize import evaluator_for, materialize
from draster._io import buffers
from draster._kernels import Device, Int64s, kernels_for
from draster._regions.box import Box, Shape, c_strides
from draster._regions.clip import clip
from draster._regions.piece import Piece
from draster._storage.memory import device_of
from draster._storage.source import Source
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.edges import Edges

MAX_ROWS = 2**16  # of a table of shifts


class BlockSource(Source):
    """An array cut along `edges`. Its blocks are numbered in row-major order."""

    label = "a dask array"
    compressed = True  # as dear to use twice: a block is kept, or sent, for each task that needs it

    def __init__(self, edges: Edges, dtype: np.dtype[Any], device: Device) -> None:
        self.edges, self.dtype, self.device = edges, dtype, device
        self.shape = tuple([along[-1] for along in edges])
        self.chunks = tuple(map(grids.widest, edges))
        self.cuts = [np.array(along, np.int64) for along in edges]
        self._narrowest = [int(np.diff(along).min()) for along in self.cuts]
        self.strides = c_strides(grids.counts(edges))  # from one block's number to the next

    def overhead_bytes(self, box_bytes: int) -> int:
        return 0

    def positions(self, numbers: Sequence[int] | Int64s) -> Int64s:
        """One row for each block."""
        column = np.array(numbers, np.int64)[:, None]
        counts = np.array(grids.counts(self.edges), np.int64)
        return column // np.array(self.strides, np.int64) % counts

    def shapes(self, positions: Int64s) -> Int64s:
        return self.starts(positions + 1) - self.starts(positions)

    def starts(self, positions: Int64s) -> Int64s:
        starts = np.empty_like(positions)
        for axis, along in enumerate(self.cuts):
            starts[:, axis] = along[positions[:, axis]]
        return starts

    def numbers_at(self, points: Int64s) -> Int64s:
        """The block that holds each point."""
        numbers = np.zeros(len(points), np.int64)
        for along, stride, column in zip(self.cuts, self.strides, points.T, strict=True):
            numbers += stride * (along.searchsorted(column, "right") - 1)
        return numbers

    def touched(self, piece: Piece) -> set[int]:
        """The blocks in which the piece has points; for a diagonal, others too."""
        if piece.shifts is None or not self.edges:
            return self._product([self._along(piece, axis) for axis in range(len(self.edges))])
        lows, highs = np.zeros((2, piece.rows), np.int64)
        for axis, (along, stride) in enumerate(zip(self.cuts, self.strides, strict=True)):
            for corners, end in zip((lows, highs), piece.min_max_of_loops(axis + 1), strict=True):
                corners += stride * (
                    along.searchsorted(piece.shifts[:, axis + 1] + end, "right") - 1
                )
        found = set(np.unique(lows).tolist())
        wide = np.unique(np.stack([lows, highs], axis=1)[lows != highs], axis=0)
        for low, high in zip(self.positions(wide[:, 0]), self.positions(wide[:, 1]), strict=True):
            found |= self._product(list(map(range, low, high + 1)))
        return found

    def _product(self, cells: Sequence[Sequence[int]]) -> set[int]:
        numbers = [0]
        for along, stride in zip(cells, self.strides, strict=True):
            numbers = [number + cell * stride for number in numbers for cell in along]
        return set(numbers)

    def _along(self, piece: Piece, axis: int) -> Sequence[int]:
        """The cells of one axis that the piece visits. Long steps skip some."""
        low, high = piece.min_max_of_loops(axis + 1)
        spanned = grids.spanned(self.edges[axis], low, high)
        if len(spanned) <= 2:
            return spanned
        dense, sparse = 0, []
        for step, size in sorted((abs(step[axis + 1]), size) for size, step in piece.loops):
            if step <= dense + self._narrowest[axis]:
                dense += (size - 1) * step
            else:
                sparse.append((step, size))
        if not sparse or math.prod([size for _, size in sparse]) > MAX_ROWS:
            return spanned
        starts = np.array([low])
        for step, size in sparse:
            starts = np.add.outer(starts, np.arange(size) * step).ravel()
        starts.sort()
        along = self.cuts[axis][spanned.start : spanned.stop + 1]
        # A cell is visited if a run starts before its end, and that run ends after its start.
        visited = starts.searchsorted(along[1:]) > starts.searchsorted(along[:-1] - dense)
        return (spanned.start + np.flatnonzero(visited)).tolist()


class StandIn(BlockSource, HeldSource):
    """What a task has in place of a dask array. `holding` gives it values."""

    def copy(self, piece: Piece, out: Any, evaluator: Evaluator) -> None:
        _held.get()(self, evaluator.device).copy(piece, out)

    def read(self, box: Box, out: np.ndarray) -> None:
        self.copy(Piece.covering(box, out.strides), out, Evaluator(Limits()))

    def fingerprint(self) -> str:
        raise TypeError("a stand-in holds no values")


@dataclass
class Forwarded:
    """A parcel that has not been cut out of its blocks, which is needless within one process."""

    source: StandIn
    blocks: dict[int, Any]  # by number
    box: Box

    def packed(self) -> Any:
        evaluator = evaluator_for(self.source.device, Limits())
        out = evaluator.empty(self.box.shape, self.source.dtype)
        blocks = _HeldBlocks(self.source, self.blocks, evaluator.device)
        blocks.copy(Piece.covering(self.box, out.strides), out)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.packed()], 0)


@dataclass
class Bundle:
    """Parcels by number. They are views of their blocks until they are sent, or spilled."""

    parcels: dict[int, np.ndarray]

    def __sizeof__(self) -> int:
        return sum([parcel.nbytes for parcel in self.parcels.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        shapes = {number: parcel.shape for number, parcel in self.parcels.items()}
        dtype = next(iter(self.parcels.values())).dtype
        packed = np.empty(self.__sizeof__(), np.uint8)
        for number, place in _unpacked(shapes, dtype, packed).parcels.items():
            buffers.copy(place, self.parcels[number])
        return _unpacked, (shapes, dtype, packed)


def _unpacked(shapes: dict[int, Shape], dtype: np.dtype[Any], packed: np.ndarray) -> Bundle:
    parcels, offset = {}, 0
    for number, shape in shapes.items():
        parcels[number] = np.ndarray(shape, dtype, packed, offset)
        offset += parcels[number].nbytes
    return Bundle(parcels)


Wanted = Sequence[tuple[int, Sequence[int]]]  # numbers of stand-ins, each with those of its blocks


_held: contextvars.ContextVar[Callable[[StandIn, Device], _HeldBlocks]]
_held = contextvars.ContextVar("held")


@contextlib.contextmanager
def holding(stand_ins: Sequence[StandIn], wanted: Wanted, blocks: Sequence[Any]) -> Iterator[None]:
    """Within this, the calling thread can evaluate what is made from these blocks."""
    remaining = iter(blocks)
    given = {stand_ins[n]: dict(zip(numbers, remaining, strict=False)) for n, numbers in wanted}
    ready: dict[tuple[StandIn, Device], _HeldBlocks] = {}

    def on_device(source: StandIn, device: Device) -> _HeldBlocks:
        if (source, device) not in ready:
            ready[source, device] = _HeldBlocks(*_unforwarded(source, given[source]), device)
        return ready[source, device]

    token = _held.set(on_device)
    try:
        yield
    finally:
        _held.reset(token)


def _unforwarded(source: StandIn, blocks: dict[int, Any]) -> tuple[StandIn, dict[int, Any]]:
    """Arrays that hold the same values as the blocks, and the source whose blocks they are."""
    parcels = [block for block in blocks.values() if isinstance(block, Forwarded)]
    if len(parcels) == len(blocks):
        return parcels[0].source, {n: b for parcel in parcels for n, b in parcel.blocks.items()}
    return source, {n: b.packed() if isinstance(b, Forwarded) else b for n, b in blocks.items()}


class _HeldBlocks:
    """Some blocks of a source, on one device. A piece that crosses many is one kernel call."""

    def __init__(self, source: BlockSource, blocks: dict[int, Any], device: Device) -> None:
        self._source, self._kernels = source, kernels_for(device)
        numbers = sorted(blocks)
        positions = source.positions(numbers)
        shapes = source.shapes(positions).tolist()
        arrays = [b.parcels[n] if isinstance(b := blocks[n], Bundle) else b for n in numbers]
        self._blocks = [
            checked_block(array, tuple(shape), source.dtype, device)
            for array, shape in zip(arrays, shapes, strict=True)
        ]
        self._numbers = np.array(numbers, np.int64)
        self._strides = np.array([block.strides for block in self._blocks], np.int64)
        # Where each block's element at index 0 of the whole array would lie.
        self._bases = np.array(list(map(self._kernels.address, self._blocks)), np.int64)
        self._bases -= (source.starts(positions) * self._strides).sum(axis=1)

    def copy(self, piece: Piece, out: Any) -> None:
        pending = [piece]
        while pending:
            piece = pending.pop()
            spans = [
                grids.spanned(along, *piece.min_max(axis + 1))
                for axis, along in enumerate(self._source.edges)
            ]
            awkward = [a for a, span in enumerate(spans) if len(span) > 1 and _awkward(piece, a)]
            if awkward:
                axis = awkward[0]
                along, span = self._source.edges[axis], spans[axis]
                middle = along[span[len(span) // 2]]
                for start, stop in ((0, middle), (middle, along[-1])):
                    pending += clip(piece, axis + 1, start, stop, MAX_ROWS)
            elif piece.shifts is None:
                table = self._table(piece, spans, self._kernels.address(out))
                self._kernels.run_table(table, out.itemsize, threads=1)
            else:
                self._gather(piece, out)

    def _find(self, numbers: Int64s) -> Int64s:
        found = self._numbers.searchsorted(numbers)
        if not np.array_equal(self._numbers.take(found, mode="clip"), numbers):
            raise RuntimeError("a task was not given a block that it needs; please report this")
        return found

    def _table(self, piece: Piece, spans: Sequence[range], dst: int) -> Int64s:
        """A row for each block: the piece, with each loop narrowed to the block."""
        sizes = np.array([[loop.size for loop in piece.loops]], np.int64)
        steps = np.array([loop.step for loop in piece.loops], np.int64).reshape(-1, 1 + len(spans))
        firsts = np.zeros_like(sizes)
        numbers = np.array([sum(map(int.__mul__, self._source.strides, [s[0] for s in spans]))])
        for axis, span in enumerate(spans):
            if len(span) == 1:
                continue
            (loop,) = np.flatnonzero(steps[:, axis + 1])
            along = self._source.cuts[axis][span.start : span.stop + 1]
            beyond = grids.first_beyond(along, piece.origin[axis + 1], steps[loop, axis + 1])
            beyond = beyond.clip(0, piece.loops[loop].size)
            lengths = np.abs(np.diff(beyond))
            (cells,) = lengths.nonzero()
            rows = len(numbers)
            numbers = np.add.outer(numbers, cells * self._source.strides[axis]).ravel()
            firsts, sizes = firsts.repeat(len(cells), axis=0), sizes.repeat(len(cells), axis=0)
            firsts[:, loop] = np.tile(np.minimum(beyond[:-1], beyond[1:])[cells], rows)
            sizes[:, loop] = np.tile(lengths[cells], rows)
        found = self._find(numbers)
        strides, points = self._strides[found], firsts @ steps + piece.origin
        src = self._bases[found] + (points[:, 1:] * strides).sum(axis=1)
        dst_strides = np.broadcast_to(steps[:, 0], sizes.shape)
        columns = [src, dst + points[:, 0], sizes, strides @ steps[:, 1:].T, dst_strides]
        return np.column_stack(columns)

    def _gather(self, piece: Piece, out: Any) -> None:
        """For a piece with shifts, each of whose rows lies in one block."""
        assert piece.shifts is not None
        kernels, points = self._kernels, piece.shifts + piece.origin
        found = self._find(self._source.numbers_at(points[:, 1:]))
        src = self._bases[found] + (points[:, 1:] * self._strides[found]).sum(axis=1)
        dst = kernels.address(out) + points[:, 0]
        steps = np.array([loop.step for loop in piece.loops], np.int64).reshape(-1, points.shape[1])
        kinds, kind_of = np.unique(self._strides @ steps[:, 1:].T, axis=0, return_inverse=True)
        size, dst_strides = [loop.size for loop in piece.loops], steps[:, 0].tolist()
        for kind, strides in enumerate(kinds.tolist()):
            if (rows := kind_of.ravel()[found] == kind).any():
                kernels.gather(size, strides, dst_strides, src[rows], dst[rows], out.itemsize, 1)


def _awkward(piece: Piece, axis: int) -> bool:
    """Whether cutting the piece along an axis takes more than narrowing one of its loops."""
    moving = [step[1:] for _, step in piece.loops if step[axis + 1]]
    if piece.shifts is not None:
        return bool(moving)
    return len(moving) > 1 or sum(map(bool, moving[0])) > 1


def checked_block(block: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Any:
    """Kernels trust addresses, and dask does not check what an array's tasks return."""
    if isinstance(block, np.ma.MaskedArray) or not (
        isinstance(block, np.ndarray)
        or np.isscalar(block)
        or hasattr(block, "__cuda_array_interface__")
    ):
        raise TypeError(f"dask chunks must be NumPy or CuPy arrays, not {type(block).__name__}")
    if not hasattr(block, "__cuda_array_interface__"):
        block = np.asarray(block)
    if block.shape != shape:
        raise ValueError(
            f"a chunk of the dask array has shape {block.shape}, where its `chunks` say {shape}"
        )
    if block.dtype != dtype:
        if not np.can_cast(block.dtype, dtype):
            raise TypeError(
                f"a chunk of the dask array holds {block.dtype}, where its `dtype` says {dtype}"
            )
        block = block.astype(dtype)
    return block if device_of(block) == device else materialize(build.from_array(block), device)

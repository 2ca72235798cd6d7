"""Copy values out of the blocks that dask passes to a task."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator, HeldSource
from draster._expr.materialize import empty_on, materialize
from draster._extras import is_instance
from draster._io import buffers
from draster._kernels import Device, Int64s, kernels_for, on_gpu_holding
from draster._regions.box import Box, Shape, c_strides
from draster._regions.clip import clip
from draster._regions.piece import Piece
from draster._storage.source import Source
from draster.scheduling.graphs import grids

MAX_ROWS = 2**16  # of a table of shifts


class BlockSource(Source):
    """Describes an array cut along `bounds`, with its blocks numbered in row-major order."""

    label = "a dask array"
    compressed = True  # so that plans avoid needing a block twice, which keeps or resends it

    def __init__(self, bounds: grids.Bounds, dtype: np.dtype[Any], device: Device) -> None:
        self.bounds, self.dtype, self.device = bounds, dtype, device
        self.shape = tuple([along[-1] for along in bounds])
        self.chunks = tuple(map(grids.widest, bounds))
        self.strides = c_strides(grids.counts(bounds))  # from one block's number to the next

    @functools.cached_property
    def cuts(self) -> list[Int64s]:
        return [np.array(along, np.int64) for along in self.bounds]

    @functools.cached_property
    def _narrowest(self) -> list[int]:
        return [int(np.diff(along).min()) for along in self.cuts]

    def overhead_bytes(self, box_bytes: int) -> int:
        return 0

    def positions(self, numbers: Sequence[int] | Int64s) -> Int64s:
        """Return each block's index in the grid, one row for each."""
        column = np.array(numbers, np.int64)[:, None]
        counts = np.array(grids.counts(self.bounds), np.int64)
        return column // np.array(self.strides, np.int64) % counts

    def shapes(self, positions: Int64s) -> Int64s:
        return self.starts(positions + 1) - self.starts(positions)

    def sizes(self, numbers: Sequence[int]) -> list[int]:
        return self.shapes(self.positions(numbers)).prod(axis=1).tolist()

    def starts(self, positions: Int64s) -> Int64s:
        starts = np.empty_like(positions)
        for axis, along in enumerate(self.cuts):
            starts[:, axis] = along[positions[:, axis]]
        return starts

    def numbers_at(self, points: Int64s) -> Int64s:
        """Return the number of the block that holds each point."""
        numbers = np.zeros(len(points), np.int64)
        for along, stride, column in zip(self.cuts, self.strides, points.T, strict=True):
            numbers += stride * (along.searchsorted(column, "right") - 1)
        return numbers

    def touched(self, piece: Piece) -> set[int]:
        """Return the blocks in which the piece has points. For a diagonal, this adds others."""
        if piece.shifts is None or not self.bounds:
            return self._product([self._along(piece, axis) for axis in range(len(self.bounds))])
        lows, highs = np.zeros((2, piece.rows), np.int64)
        for axis, (along, stride) in enumerate(zip(self.cuts, self.strides, strict=True)):
            for corners, end in zip((lows, highs), piece.min_max_of_loops(axis + 1), strict=True):
                corners += stride * (
                    along.searchsorted(piece.shifts[:, axis + 1] + end, "right") - 1
                )
        found = set(lows.tolist())
        if np.array_equal(lows, highs):
            return found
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
        """Return the cells of one axis that the piece visits. Long steps skip some."""
        low, high = piece.min_max_of_loops(axis + 1)
        spanned = grids.spanned(self.bounds[axis], low, high)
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


class Placeholder(BlockSource, HeldSource):
    """Replaces a dask array in a task. It has values only inside `using_blocks`."""

    def copy(self, piece: Piece, out: Any, evaluator: Evaluator) -> None:
        _current.get()(self, evaluator.device).copy(piece, out)

    def read(self, box: Box, out: np.ndarray) -> None:
        self.copy(Piece.covering(box, out.strides), out, Evaluator(Limits()))

    def fingerprint(self) -> str:
        raise TypeError("a placeholder holds no values")


@dataclass
class FragmentView:
    """Refers to a fragment inside its blocks. It is copied out only to leave the process."""

    source: Placeholder
    blocks: dict[int, Any]  # by number
    box: Box

    def packed(self) -> Any:
        with on_gpu_holding(self.blocks.values()):
            out = empty_on(self.source.device, self.box.shape, self.source.dtype)
            blocks = _TaskBlocks(self.source, self.blocks, self.source.device)
            blocks.copy(Piece.covering(self.box, out.strides), out)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.packed()], 0)


@dataclass
class Bundle:
    """Holds fragments by number. They are views of their blocks until they are sent, or spilled."""

    fragments: dict[int, Any]

    def fragment(self, number: int) -> Any:
        """Return a fragment. One that is bundled alone need not know its number."""
        return self.fragments[number if len(self.fragments) > 1 else next(iter(self.fragments))]

    def __sizeof__(self) -> int:
        return sum([fragment.nbytes for fragment in self.fragments.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        shapes = {number: fragment.shape for number, fragment in self.fragments.items()}
        dtype = next(iter(self.fragments.values())).dtype
        packed = np.empty(self.__sizeof__(), np.uint8)
        for number, place in _unpacked(shapes, dtype, packed).fragments.items():
            buffers.copy(place, self.fragments[number])
        return _unpacked, (shapes, dtype, packed)


def arrays_in(blocks: Iterable[Any]) -> Iterator[Any]:
    """Yield the arrays that blocks, bundles and fragment views hold."""
    for block in blocks:
        if isinstance(block, FragmentView):
            yield from block.blocks.values()
        else:
            yield from block.fragments.values() if isinstance(block, Bundle) else [block]


def _unpacked(shapes: dict[int, Shape], dtype: np.dtype[Any], packed: np.ndarray) -> Bundle:
    fragments, offset = {}, 0
    for number, shape in shapes.items():
        fragments[number] = np.ndarray(shape, dtype, packed, offset)
        offset += fragments[number].nbytes
    return Bundle(fragments)


_current: contextvars.ContextVar[Callable[[Placeholder, Device], _TaskBlocks]]
_current = contextvars.ContextVar("blocks")


@contextlib.contextmanager
def using_blocks(placeholders: Sequence[Placeholder], wanted: Any, blocks: Any) -> Iterator[None]:
    """Give the placeholders these blocks in this thread; see `DaskInputs.arguments`."""
    remaining = iter(blocks)
    given = {placeholders[n]: dict(zip(numbers, remaining, strict=False)) for n, numbers in wanted}

    @functools.cache
    def on_device(source: Placeholder, device: Device) -> _TaskBlocks:
        return _TaskBlocks(*_as_arrays(source, given[source]), device)

    token = _current.set(on_device)
    try:
        yield
    finally:
        _current.reset(token)


def _as_arrays(source: Placeholder, blocks: dict[int, Any]) -> tuple[Placeholder, dict[int, Any]]:
    """Replace fragment views by arrays, and return those with the source that they belong to."""
    views = [block for block in blocks.values() if isinstance(block, FragmentView)]
    if len(views) == len(blocks):
        return views[0].source, {n: block for view in views for n, block in view.blocks.items()}
    return source, {n: b.packed() if isinstance(b, FragmentView) else b for n, b in blocks.items()}


class _TaskBlocks:
    """Copies from some blocks on one device, in one kernel call however many a piece crosses."""

    def __init__(self, source: BlockSource, blocks: dict[int, Any], device: Device) -> None:
        self._source, self._kernels = source, kernels_for(device)
        numbers = sorted(blocks)
        positions = source.positions(numbers)
        shapes = source.shapes(positions).tolist()
        arrays = [b.fragment(n) if isinstance(b := blocks[n], Bundle) else b for n in numbers]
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
                for axis, along in enumerate(self._source.bounds)
            ]
            crossed = [axis for axis, span in enumerate(spans) if len(span) > 1]
            if to_clip := [axis for axis in crossed if _needs_clipping(piece, axis)]:
                axis = to_clip[0]
                along, span = self._source.bounds[axis], spans[axis]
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
        """Return a row for each block: the piece, with each loop narrowed to the block."""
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
        """Copy a piece with shifts, each of whose rows lies in one block."""
        assert piece.shifts is not None
        kernels, points = self._kernels, piece.shifts + piece.origin
        found = self._find(self._source.numbers_at(points[:, 1:]))
        src = self._bases[found] + (points[:, 1:] * self._strides[found]).sum(axis=1)
        dst = kernels.address(out) + points[:, 0]
        steps = np.array([loop.step for loop in piece.loops], np.int64).reshape(-1, points.shape[1])
        each = self._strides @ steps[:, 1:].T
        size, dst_strides = [loop.size for loop in piece.loops], steps[:, 0].tolist()
        for strides in set(map(tuple, each.tolist())):
            if (rows := (each == strides).all(axis=1)[found]).any():
                kernels.gather(size, strides, dst_strides, src[rows], dst[rows], out.itemsize, 1)


def _needs_clipping(piece: Piece, axis: int) -> bool:
    """Tell whether cutting the piece along an axis takes more than narrowing one of its loops."""
    moving = [step[1:] for _, step in piece.loops if step[axis + 1]]
    if piece.shifts is not None:
        return bool(moving)
    return len(moving) > 1 or sum(map(bool, moving[0])) > 1


def block_device(block: Any) -> Device:
    """Return where a chunk is. Raise `TypeError` unless it is a plain NumPy or CuPy array."""
    if is_instance(block, "cupy", "ndarray"):
        return "cuda"
    if np.ma.isMaskedArray(block) or not (isinstance(block, np.ndarray) or np.isscalar(block)):
        raise TypeError(f"dask chunks must be NumPy or CuPy arrays, not {type(block).__name__}")
    return "cpu"


def checked_block(block: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Any:
    """Check a block before a kernel trusts its address, raising `ValueError` or `TypeError`."""
    if block_device(block) == "cpu":
        block = np.asarray(block)
    if block.shape != shape:
        raise ValueError(
            f"a chunk of the dask array has shape {block.shape}, where its `chunks` say {shape}"
        )
    if block.dtype != dtype:
        # xarray's `interp` of float32 makes float64, and leaves the rounding to whoever stores it.
        if not np.can_cast(block.dtype, dtype, "same_kind" if block.dtype.kind in "fc" else "safe"):
            raise TypeError(
                f"a chunk of the dask array holds {block.dtype}, where its `dtype` says {dtype}"
            )
        block = block.astype(dtype)
    return block if block_device(block) == device else materialize(build.from_array(block), device)

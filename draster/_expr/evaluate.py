"""Filling a buffer with one box of an expression, in bounded memory."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, cast

import numpy as np

from draster._expr.blocks import Limits, blocks
from draster._expr.nodes import Expr, Take
from draster._expr.resident import Resident, dot, uncast
from draster._expr.selection import SelectedSource, converts
from draster._expr.tree import lower
from draster._io.buffers import as_bytes
from draster._kernels import Device, HostKernels, kernels_for
from draster._kernels.reference import view_at
from draster._regions.box import Box, Shape, c_strides
from draster._regions.piece import Piece
from draster._storage.chunked import ChunkedSource
from draster._storage.memory import MemorySource
from draster._storage.source import Source

_ROWS_LIKE_A_PIECE = 8  # a waiting piece holds about as much memory as this many rows


class Buffer:
    """Memory that is used again and again: fresh pages cost more than the copy into them.

    It is mapped directly, so that dropping it gives the pages back, which `malloc` may not.
    """

    def __init__(self) -> None:
        self._pages: mmap.mmap | None = None

    def array(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
        """An array with arbitrary contents, valid until the next call."""
        nbytes = math.prod(shape) * dtype.itemsize
        if self._pages is None or len(self._pages) < nbytes:
            self._pages = None  # first, so that the two never count together
            self._pages = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
            if nbytes >= 2**22 and sys.platform == "linux":
                with contextlib.suppress(OSError):  # a kernel without huge pages
                    self._pages.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray(shape, dtype, self._pages)

    def trim(self, nbytes: int) -> None:
        """Hold no more than `nbytes`."""
        if self._pages is not None and len(self._pages) > nbytes:
            self._pages = None


class HeldSource(Source):
    """A source whose values the running task has been handed, so that there is nothing to read."""

    def copy(self, piece: Piece, out: Any, evaluator: Evaluator) -> None:
        raise NotImplementedError


class Evaluator:
    """Streams source blocks through one buffer. For one thread at a time."""

    device: Device = "cpu"

    def __init__(self, limits: Limits, threads: int | None = 1) -> None:
        self.limits, self.threads = limits, threads
        self.kernels = kernels_for(self.device)
        self.stop = threading.Event()  # set by another thread to abandon the work
        self._block = Buffer()

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """A new array on this evaluator's device."""
        return np.empty(shape, dtype)

    def fill(self, expr: Expr, box: Box, out: Any) -> None:
        """`out[...] = expr[box]`, where `out` is any strided view on this device."""
        if out.nbytes:
            self._fill([(expr, Piece.covering(box, out.strides))], out)

    def fill_each(self, parts: Sequence[tuple[Expr, Box, Any]]) -> None:
        for part in parts:
            self.fill(*part)

    def fill_all(self, boxes: Sequence[tuple[Expr, Box]], out: Any) -> None:
        """Fill the flat `out` with one box after another. What they share is read once."""
        pieces, offset = [], 0
        for expr, box in boxes if out.nbytes else ():
            piece = Piece.covering(box, c_strides(box.shape, out.itemsize))
            pieces.append((expr, piece._replace(origin=(offset, *piece.origin[1:]))))
            offset += box.size * out.itemsize
        self._fill(pieces, out)

    def _fill(self, pieces: Sequence[tuple[Expr, Piece]], out: Any) -> None:
        waiting: dict[int, tuple[Source, list[Piece]]] = {}
        rows = 0
        table_rows = max(1, min(self.limits.max_rows // 4, 2**16))
        taken = functools.partial(self.copy_taken, out=out)
        for lowered in (item for each in pieces for item in lower(*each, table_rows, taken)):
            if lowered is not None:
                source, piece = lowered
                if isinstance(source, HeldSource):
                    source.copy(piece, out, self)
                    continue
                waiting.setdefault(id(source), (source, []))[1].append(piece)
                rows += piece.rows + _ROWS_LIKE_A_PIECE
            if lowered is None or rows > self.limits.max_rows:
                self._flush(waiting, out)
                rows = 0
        self._flush(waiting, out)

    def _flush(self, waiting: dict[int, tuple[Source, list[Piece]]], out: Any) -> None:
        resident = []
        while waiting:
            source, pieces = waiting.pop(next(iter(waiting)))
            if isinstance(source, MemorySource) and source.device == self.device:
                resident.append((source.array, (0,) * len(source.shape), pieces))
                continue
            if self.device == "cpu" and (array := uncast(source)) is not None:
                for piece in pieces:
                    if piece.shifts is None:
                        self._resident(source.dtype, out).cast(array, piece)
                if not (pieces := [piece for piece in pieces if piece.shifts is not None]):
                    continue
            for box, inside in self.blocks(source, pieces):
                if self.stop.is_set():
                    raise CancelledError
                try:
                    self.copy_block(source, box, inside, out)
                    continue
                except (ValueError, ArithmeticError):
                    if not converts(source):
                        raise
                # The function may have failed on a value that the result leaves out.
                self.copy_block(SelectedSource(source, inside), box, inside, out)
        self.copy_pieces(resident, out)

    def copy_taken(self, node: Take, piece: Piece, out: Any) -> bool:
        """Gather a piece straight from an array in memory, or return False."""
        if self.device != "cpu":
            return False
        return self._resident(node.dtype, out).take(node, piece)

    def _resident(self, dtype: np.dtype[Any], out: Any) -> Resident:
        return Resident(
            cast(HostKernels, self.kernels),
            self.kernels.address(out),
            dtype,
            self.limits,
            self.threads,
        )

    def blocks(self, source: Source, pieces: list[Piece]) -> Iterator[tuple[Box, list[Piece]]]:
        return blocks(source, pieces, self.limits)

    def copy_block(self, source: Source, box: Box, pieces: list[Piece], out: Any) -> None:
        """Read `box`, which holds the pieces, and copy them into `out`."""
        if out.flags.c_contiguous and _is_one_run(pieces, box, out.itemsize):
            flat = as_bytes(out)
            source.read(box, np.ndarray(box.shape, source.dtype, flat, pieces[0].origin[0]))
            return
        batched = isinstance(source, ChunkedSource) and source.batched(box)
        if batched and (strides := _strides_in_out(pieces, box, out.itemsize)):
            start = self.kernels.address(out) + pieces[0].origin[0]
            source.read(box, view_at(start, box.shape, strides, source.dtype))
            return
        block = self._block.array(box.shape, source.dtype)
        source.read(box, block)
        self.copy_pieces([(block, box.start, pieces)], out)

    def copy_pieces(self, jobs: Sequence[tuple[Any, Shape, list[Piece]]], out: Any) -> None:
        """Copy disjoint pieces out of arrays on this device, each given with its first index."""
        dst_base = self.kernels.address(out)
        rank = max([len(piece.loops) for _, _, pieces in jobs for piece in pieces], default=0)
        table = []
        for array, start, pieces in jobs:
            strides = array.strides
            src_base = self.kernels.address(array) - dot(start, strides)
            for origin, loops, shifts in pieces:
                src, dst = src_base + dot(origin[1:], strides), dst_base + origin[0]
                size = [loop.size for loop in loops]
                src_strides = [dot(loop.step[1:], strides) for loop in loops]
                dst_strides = [loop.step[0] for loop in loops]
                if shifts is None:
                    ones, zeros = [1] * (rank - len(loops)), [0] * (rank - len(loops))
                    table.append(
                        [src, dst, *ones, *size, *zeros, *src_strides, *zeros, *dst_strides]
                    )
                    continue
                addresses = np.full(len(shifts), src, np.int64)
                for column, stride in zip(shifts.T[1:], strides, strict=True):
                    addresses += column * stride
                self.kernels.gather(
                    size,
                    src_strides,
                    dst_strides,
                    addresses,
                    shifts[:, 0] + dst,
                    out.itemsize,
                    self.threads,
                )
        if table:
            self.kernels.run_table(np.array(table, np.int64), out.itemsize, threads=self.threads)


def _is_one_run(pieces: list[Piece], box: Box, itemsize: int) -> bool:
    """Whether the block lands unchanged in one stretch of the destination."""
    if len(pieces) > 1 or pieces[0].shifts is not None or pieces[0].volume != box.size:
        return False
    strides = c_strides(box.shape, itemsize)
    return all(min(step) >= 0 and step[0] == dot(step[1:], strides) for _, step in pieces[0].loops)


def _strides_in_out(pieces: list[Piece], box: Box, itemsize: int) -> Shape | None:
    """Return the block's strides in the destination, if it lands there whole, row by row."""
    if len(pieces) > 1 or pieces[0].shifts is not None or pieces[0].volume != box.size:
        return None
    strides = [itemsize] * len(box.shape)
    for size, (stride, *steps) in pieces[0].loops:
        if size > 1:
            if sum(map(abs, steps)) != 1 or 1 not in steps or box.shape[steps.index(1)] != size:
                return None
            strides[steps.index(1)] = stride
    return tuple(strides) if strides[-1] == itemsize else None

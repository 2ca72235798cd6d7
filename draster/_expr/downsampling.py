"""Downsample an expression.

The result is a source, not a node: casts move down to the sources, and must stop above a mean.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from draster._expr import axis_metadata, build, tree
from draster._expr.blocks import Limits, largest_block_bytes
from draster._expr.dask_source import without_round_trips
from draster._expr.estimate import estimate
from draster._expr.evaluate import Evaluator
from draster._expr.materialize import device_of
from draster._expr.nodes import Expr, Leaf, Move
from draster._expr.reference import through_libraries
from draster._kernels import downsampling as kernels
from draster._regions.box import Box, Grid, Shape, ceil_div, contiguous_cell
from draster._storage.converted import fingerprints, innermost
from draster._storage.marks import Marks, marking_attrs
from draster._storage.metadata import Metadata
from draster._storage.parallel_checks import stored_fingerprints
from draster._storage.source import Source, Traffic, digest

METHODS = ("mean", "mode", "nearest")
_MAX_WINDOW_ITEMS = 2**30  # sums of 32-bit halves must fit 64 bits
_MOST_GROWTH = 16  # a read holds at most this many times its size of the finer array,
_HELD_BYTES = 2**22  # and no more than this, unless a compressed chunk is larger
_BLOCK_BYTES = 2**20
_ROW_BYTES = 1024  # a row of the shift tables, in all the copies that clipping makes
_UNLIMITED = Limits(2**62, cached_bytes=2**62)


class Reduction(NamedTuple):
    """Turns one level of a pyramid into the next."""

    factors: Shape
    method: str

    def coarser_box(self, box: Box) -> Box:
        """Return the result for a box that starts at the corner of a window."""
        return Box(coarser(box.start, self.factors), coarser(box.stop, self.factors))


def downsample(
    expr: Expr, factors: SupportsIndex | Sequence[SupportsIndex], method: str = "mean"
) -> Expr:
    """Return one value for each window of `factors`, which is one number or one for each axis."""
    factors = checked_factors(expr.shape, expr.dtype, factors, method)
    if all(factor == 1 for factor in factors):
        return expr
    if method == "mean" and (fills := Marks.stated(marking_attrs(expr.metadata), expr.dtype).fills):
        warnings.warn(
            f"the means count the fill value {fills[0]} as a number; "
            'the methods "nearest" and "mode" make no new values',
            stacklevel=2,
        )
    shape = coarser(expr.shape, factors)
    metadata = _metadata(expr.metadata, tuple([n or 1 for n in shape]), factors, method)
    if not expr.size:
        return build.full(shape, None, expr.dtype, metadata, beside=[expr])
    return Leaf(DownsampledSource(without_round_trips(expr), factors, method), metadata)


def checked_factors(shape: Shape, dtype: np.dtype[Any], factors: Any, method: str) -> Shape:
    """Return a factor for each axis. Raise if the arguments of `downsample` make no sense."""
    if method not in METHODS:
        raise ValueError(f"method must be 'mean', 'mode' or 'nearest', not {method!r}")
    if method != "nearest" and not (dtype.kind in "biufc" or "float" in dtype.name):
        raise TypeError(f"cannot take the {method} of {dtype}; use method='nearest'")
    try:
        each = [factors] * len(shape) if np.ndim(factors) == 0 else factors
        checked = tuple(map(operator.index, each))
    except (TypeError, ValueError):
        raise TypeError(f"factors must be an integer, or one for each axis: {factors!r}") from None
    if len(checked) != len(shape):
        raise ValueError(f"expected {len(shape)} factors, one for each axis, not {len(checked)}")
    if min(checked, default=1) < 1:
        raise ValueError(f"factors must be at least 1, not {factors!r}")
    if method != "nearest" and math.prod(map(min, checked, shape)) > _MAX_WINDOW_ITEMS:
        raise ValueError(f"factors {checked} make windows of over {_MAX_WINDOW_ITEMS:,} values")
    return checked


def coarser(shape: Shape, factors: Shape) -> Shape:
    return tuple(map(ceil_div, shape, factors))


def _metadata(metadata: Metadata, shape: Shape, factors: Shape, method: str) -> Metadata:
    """Rescale the axes, and keep the size of chunks."""
    chunks, shards = (c and tuple(map(min, c, shape)) for c in (metadata.chunks, metadata.shards))
    metadata = dataclasses.replace(metadata, chunks=chunks, shards=shards)
    return axis_metadata.downsampled(metadata, factors, method)


class DownsampledSource(Source):
    """Evaluates a box of the `finer` expression, and reduces its windows."""

    ranged = True

    def __init__(self, finer: Expr, factors: Shape, method: str) -> None:
        self._nodes = tree.walk(finer)  # flat, so that it pickles at any depth
        self.factors, self.method = tuple(map(min, factors, finer.shape)), method
        self.shape, self.dtype = coarser(finer.shape, factors), finer.dtype
        self.chunks = coarser(_grain(finer), factors)
        self._read = read = tree.sources(finer)
        self.inputs = tuple([one for s in map(innermost, read) for one in (*s.inputs, s)])
        self.label = next((source for source in read if source.shape), read[0]).label
        kinds = {source.kind for source in read if source.shape or source.kind == "dask"}
        self.kind = "dask" if "dask" in kinds else "stored" if kinds == {"stored"} else "memory"
        self.device = device_of(finer)
        self.compressed = any(source.compressed for source in read)
        self.remote = any(source.remote for source in read)
        self.locations = tuple(dict.fromkeys(path for s in read for path in s.locations))

    @property
    def finer(self) -> Expr:
        return self._nodes[-1]

    @property
    def reduction(self) -> Reduction:
        return Reduction(self.factors, self.method)

    def finer_box(self, box: Box) -> Box:
        """Return the windows of a box."""
        stop = map(min, map(operator.mul, box.stop, self.factors), self.finer.shape)
        return Box(tuple(map(operator.mul, box.start, self.factors)), tuple(stop))

    def read(self, box: Box, out: np.ndarray) -> None:
        evaluator = Evaluator(_limits(out.nbytes))
        if self.method == "nearest":
            moves = [Move(*pair) for pair in enumerate(self.factors)]
            evaluator.fill(build.view(self.finer, self.shape, (0,) * out.ndim, moves), box, out)
            return
        items = self._held_items(out.nbytes) // math.prod(self.factors)
        cell = contiguous_cell(tuple(map(min, self.chunks, box.shape)), items)
        counts = contiguous_cell(Grid(box.shape, cell).counts, items // math.prod(cell))
        for part in Grid(box.shape, tuple(map(operator.mul, cell, counts))).boxes():
            windows = self.finer_box(part.relative_to(tuple([-start for start in box.start])))
            evaluator.fill(self.finer, windows, values := np.empty(windows.shape, self.dtype))
            kernels.downsample(part.of(out), values, self.factors, self.method)
            del values

    def _held_items(self, box_bytes: int) -> int:
        """Return how many elements of the finer array a read holds at once."""
        window, itemsize = math.prod(self.factors), self.dtype.itemsize
        most = max(_HELD_BYTES // itemsize, self.compressed * math.prod(self.chunks) * window)
        return max(window, min(most, ceil_div(box_bytes, itemsize) * min(window, _MOST_GROWTH)))

    def overhead_bytes(self, box_bytes: int) -> int:
        limits = _limits(box_bytes)
        blocks = [(source, largest_block_bytes(source, limits)) for source in self._read]
        block_bytes = max([nbytes for _, nbytes in blocks]) + limits.max_rows * _ROW_BYTES
        reading = max([source.overhead_bytes(nbytes) for source, nbytes in blocks])
        if self.method == "nearest":
            return block_bytes + reading
        items = min(self._held_items(box_bytes), self.finer.size)
        reducing = kernels.overhead_bytes(math.prod(self.factors), items)
        # Only one level of a chain reduces at a time.
        return items * self.dtype.itemsize + block_bytes + max(reading, reducing)

    def traffic(self, box: Box) -> Traffic:
        finer, box = self.finer, self.finer_box(box)
        if isinstance(finer, Leaf):
            return finer.source.traffic(box)
        return Traffic(round(estimate(finer, box, _UNLIMITED).read_bytes), self.parts(box))

    def fingerprint(self) -> str:
        return stored_fingerprints([self])[self]

    def fingerprint_given(self, known: dict[Source, str]) -> str:
        states = fingerprints(self._read, known)
        return digest(tree.fingerprint(self.finer), states, self.factors, self.method)

    def check_current(self) -> None:
        for source in self._read:
            source.check_current()

    def probe(self) -> None:
        for source in self._read:
            source.probe()

    def reached(self) -> tuple[str, ...]:
        return tuple(path for source in self._read for path in source.reached())

    def reference(self) -> Source:
        return DownsampledSource(through_libraries(self.finer), self.factors, self.method)


def _limits(box_bytes: int) -> Limits:
    block_bytes = min(box_bytes, _BLOCK_BYTES)
    return Limits(block_bytes, max(32, block_bytes // _ROW_BYTES))


def _grain(expr: Expr) -> Shape:
    """Return the shape of the boxes that are cheapest to read."""
    return expr.source.chunks if isinstance(expr, Leaf) else expr.metadata.chunks or expr.shape

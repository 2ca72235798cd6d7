"""Shuffle blocks to the tasks that need them, with a graph that grows about like the chunks.

A dependency moves a whole block. Where tasks need small parts of many blocks, one task first makes
a group of neighbouring chunks. If that is not enough, blocks are split into fragments, each of
which one task needs whole. A task makes or takes about `_RADIX` fragments at most, so `n` groups
need `log(n)` rounds of `n * _RADIX` fragments, and never `n * n`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.estimate import estimate
from draster._expr.gathers import with_own_indices
from draster._expr.materialize import untangled
from draster._expr.nodes import Affine, Concat, Expr, Leaf, Reshape, Take
from draster._expr.tree import sources
from draster._kernels import Device
from draster._regions.box import Shape, ceil_div, contiguous_cell
from draster._storage.source import Source
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.bundles import Bundled, owners_of
from draster.scheduling.graphs.dependencies import DaskSource, MemoryBlocks, blocks_for
from draster.scheduling.graphs.grids import Bounds
from draster.scheduling.graphs.rounds import build_round

_RADIX = 32
_WASTE = 4  # how many times its share of the input a task may take in; a shuffle costs as much
_GROUP_BYTES = (2**22, 2**26)  # the range of what one task makes; set by benchmarks/cluster.py
# On GPUs copies cost little beside tasks and transfers, so groups are larger. Those that split are
# kept smaller, since their chunks must first be brought together. Set by benchmarks/gpu.py.
_GPU_SPLIT_BYTES, _GPU_GATHER_BYTES = 2**27, 2**29
_LEAST_GROUPS = 8  # with under five, dask takes their chunks for roots, and sends whole groups away
_VIEW_BYTES = 1024
_MAX_DEPTH = 64  # below this many nodes, blocks go straight to their tasks


@dataclass
class Shuffle:
    device: Device
    # A stored array up to this size is read once and shuffled, which keeps all of it in memory.
    spare_bytes: float = 0
    views: bool = False  # whether fragments may be views of their blocks; see `FragmentView`

    def to_source(self, expr: Expr, chunks: tuple[Shape, ...]) -> DaskSource:
        """Build the dask array that holds the expression in these chunks."""

        def evaluated(node: Expr, path: tuple[int, ...]) -> Expr:
            own = self._inherited(node)
            return build.from_source(self._last_round(node, grids.to_chunks(own), "untangle"))

        bounds = grids.from_chunks(chunks)
        if not expr.size:
            return build_round(expr, chunks, bounds, self.device, "rearrange")
        expr = with_own_indices(expr)  # the graph may run long after this
        expr = untangled(expr, evaluated, items=grids.largest_cell(bounds))
        # Views pay only if chunks take large parts of blocks: copying joins small ones.
        box = grids.sample_boxes(bounds)[0]
        blocks = sum(map(len, blocks_for(expr, box).values()))
        self.views = box.size * expr.dtype.itemsize >= blocks * _VIEW_BYTES
        return self._last_round(expr, chunks, "rearrange")

    def _last_round(self, expr: Expr, chunks: tuple[Shape, ...], action: str) -> DaskSource:
        """Build the round that makes `chunks`, with neighbours in one task if that moves less."""
        groups = grids.from_chunks(chunks)
        if not self._cheap(expr, groups):
            most_bytes = _GPU_GATHER_BYTES if self.device == "cuda" else _GROUP_BYTES[1]
            items, enough = _group_items(expr, most_bytes), 1.5 * self._minimum(expr)
            groups = grids.coarsened(groups, items, lambda e: self._moved(expr, e)[0], enough)
        return build_round(self.prepared(expr, groups), chunks, groups, self.device, action)

    def prepared(self, node: Expr, bounds: Bounds, depth: int = 0) -> Expr:
        """Return the same values, from blocks that suit one task for each cell of `bounds`."""
        if self._cheap(node, bounds) or depth > _MAX_DEPTH:
            return node
        if isinstance(node, Leaf) and isinstance(source := node.source, MemoryBlocks):
            return build.from_source(MemoryBlocks(source.whole, source.token, bounds))
        shrinks = isinstance(node, Affine) and 2 * node.size <= node.children[0].size
        if not shrinks and (result := self._prepared_below(node, bounds, depth + 1)):
            return result
        if _reads_storage(node) and node.nbytes > self.spare_bytes:
            return node
        return self._bundled(node, bounds) or self._rechunked(node, bounds, depth + 1)

    def _prepared_below(self, node: Expr, bounds: Bounds, depth: int) -> Expr | None:
        if isinstance(node, Affine | Reshape) and (below := grids.footprint(node, bounds)):
            return node.with_children([self.prepared(node.children[0], below, depth)])
        if isinstance(node, Take) and not (_reads_storage(node) and node.nbytes > self.spare_bytes):
            return self._shuffled_rows(node, bounds, depth)
        if not isinstance(node, Concat):
            return None
        axis, children = node.axis, []
        if len(node.children) > _RADIX * len(bounds[axis]) / 4:  # fragments should span children
            return None
        for child, start in zip(node.children, node.edges, strict=False):
            along = [at - start for at in bounds[axis]]
            own = () if node.stacked else (grids.cuts(along, child.shape[axis]),)
            grid = (*bounds[:axis], *own, *bounds[axis + 1 :])
            children.append(self.prepared(child, grid, depth))
        return node.with_children(children)

    def _bundled(self, node: Expr, last: Bounds) -> Expr | None:
        """Shuffle a persisted array in one round, or return None if it needs more."""
        if not (isinstance(node, Leaf) and isinstance(source := node.source, DaskSource)):
            return None
        fragments = grids.count(grids.union(source.bounds, last))
        if _rounds(fragments / max(grids.count(source.bounds), grids.count(last))) > 1:
            return None
        if not (owners := owners_of(source)) or max(owners) >= _RADIX:
            return None
        return build.from_source(Bundled(source, owners, last))

    def _rechunked(self, node: Expr, last: Bounds, depth: int) -> Expr:
        """Compute the node in its sources' chunks, then shuffle it to the grid `last`."""
        items = _group_items(node, _GPU_SPLIT_BYTES if self.device == "cuda" else _GROUP_BYTES[1])
        own = self._inherited(node)
        first = grids.coarsened(own, items, lambda e: grids.count(grids.union(e, last)))
        if not isinstance(node, Concat) and not self._cheap(node, first):
            node = self._prepared_below(node, first, depth) or node
        fan = grids.count(grids.union(first, last)) / max(grids.count(first), grids.count(last))
        rounds = _rounds(fan)
        steps = [first, *[_between(first, last, i / rounds) for i in range(1, rounds)], last]
        for groups, following in itertools.pairwise(steps):
            fragments = grids.to_chunks(grids.union(groups, following))
            made = build_round(node, fragments, groups, self.device, "split", views=self.views)
            node = build.from_source(made)
        return node

    def _shuffled_rows(self, node: Take, bounds: Bounds, depth: int) -> Expr:
        """Run `take` as a radix sort: each round brings rows one digit nearer to their group."""
        child, indexed = node.children[0], node.indices.shape[1]
        rest = bounds[1:]
        rows = max(1, _group_items(child) // grids.largest_cell(rest))
        own = self._inherited(child)[:indexed]
        if grids.largest_cell(own) > 2 * rows:
            own = grids.regular(child.shape[:indexed], contiguous_cell(child.shape[:indexed], rows))
        own = grids.coarsened(own, rows, grids.count)
        child = self.prepared(child, (*own, *rest), depth)

        src = np.zeros(node.shape[0], np.int64)  # the group in which each row starts, and ends
        where = np.asarray(node.indices)
        for along, column in zip(own, where.T, strict=True):
            src = src * (len(along) - 1) + np.searchsorted(along, column, "right") - 1
        dst = np.repeat(np.arange(len(bounds[0]) - 1), np.diff(bounds[0]))
        sources_count, targets = grids.count(own), len(bounds[0]) - 1
        rounds = _rounds(min(sources_count, targets))
        src_radix, dst_radix = [math.ceil(n ** (1 / rounds)) for n in (sources_count, targets)]
        for done in range(rounds):
            fragment = dst // dst_radix ** (rounds - 1 - done)
            task = fragment // dst_radix * sources_count + src // src_radix**done
            order = np.lexsort((fragment, task))
            new_task, new_fragment = np.diff(task[order]) != 0, np.diff(fragment[order]) != 0
            groups, fragments = [
                grids.cuts((np.flatnonzero(changes) + 1).tolist(), len(order))
                for changes in (new_task, new_task | new_fragment)
            ]
            taken = Take(child, where[order], build.NO_METADATA)
            chunks = grids.to_chunks((fragments, *rest))
            made = build_round(taken, chunks, (groups, *rest), self.device, "split")
            child = build.from_source(made)
            where = np.empty((len(order), 1), np.int64)
            where[order, 0] = np.arange(len(order))
        return Take(child, where, node.metadata)

    def _inherited(self, node: Expr) -> Bounds:
        items = _group_items(node)

        def of_source(source: Source) -> Bounds | None:
            if isinstance(source, DaskSource):
                return source.bounds
            if source.ranged and math.prod(source.chunks) > items:
                return grids.regular(source.shape, contiguous_cell(source.chunks, items))
            return grids.regular(source.shape, source.chunks)

        return grids.inherited(node, of_source, items)

    def _cheap(self, expr: Expr, bounds: Bounds) -> bool:
        moved, excess = self._moved(expr, bounds)
        return not excess and (moved <= _WASTE * expr.size or moved <= _WASTE * self._minimum(expr))

    def _minimum(self, expr: Expr) -> float:
        return max(expr.size, self._moved(expr, tuple([(0, n) for n in expr.shape]))[0])

    def _moved(self, expr: Expr, bounds: Bounds) -> tuple[float, bool]:
        """Estimate the items that all tasks take in, and whether one takes in far too many."""
        boxes = grids.sample_boxes(bounds)
        stored, moved, excess = _reads_storage(expr), 0.0, False
        for box in boxes:
            sizes = [n for s, found in blocks_for(expr, box).items() for n in s.sizes(list(found))]
            taken, largest = sum(sizes), max(sizes, default=0)
            excess |= taken > max(_WASTE * box.size, 8 * largest, _group_items(expr))
            moved += taken
            if stored:
                moved += estimate(expr, box, Limits()).read_bytes / max(1, expr.dtype.itemsize)
        return moved * grids.count(bounds) / len(boxes), excess


def _reads_storage(expr: Expr) -> bool:
    return any(source.kind == "stored" for source in sources(expr))


def _group_items(expr: Expr, most_bytes: int = _GROUP_BYTES[1]) -> int:
    nbytes = min(max(expr.nbytes // _LEAST_GROUPS, _GROUP_BYTES[0]), most_bytes)
    return max(1, nbytes // max(1, expr.dtype.itemsize))


def _rounds(fan: float) -> int:
    """Count the rounds for a fan-out. Each copies the array, so allow 1.5 times the radix."""
    return max(1, math.ceil(math.log(max(1, fan / 1.5), _RADIX)))


def _between(first: Bounds, last: Bounds, share: float) -> Bounds:
    """Interpolate geometrically between two grids, with bounds from the finer on each axis."""
    result = []
    for a, b in zip(first, last, strict=True):
        cells = (len(a) - 1) ** (1 - share) * (len(b) - 1) ** share
        finer = max(a, b, key=len)
        result.append(grids.thinned(finer, ceil_div(len(finer) - 1, max(1, round(cells)))))
    return tuple(result)

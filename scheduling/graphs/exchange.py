"""Bringing blocks to the tasks that need them, with a graph that grows about like the chunks.

A dependency moves a whole block. Where tasks need small parts of many blocks, neighbouring
chunks are first made by one task. If that is not enough, the array is cut into parcels, each of
which one task needs whole. A task makes or takes about `_RADIX` parcels at most, so that `n`
groups trade in `log(n)` rounds of `n * _RADIX` parcels, and never in `n * n`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.estimate import estimate
from draster._expr.materialize import untangled
from draster._expr.nodes import Affine, Concat, Expr, Leaf, Reshape, Take
from draster._expr.tree import sources
from draster._kernels import Device
from draster._regions.box import Box, ceil_div, contiguous_cell
from draster._storage.source import Source
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.bundles import Bundled, holders_of
from draster.scheduling.graphs.dependencies import DaskSource, MemoryBlocks, leaf_of, needs
from draster.scheduling.graphs.edges import Edges
from draster.scheduling.graphs.rounds import stage

_RADIX = 32
_WASTE = 4  # how many times its share of the input a task may take in; an exchange costs as much
_GROUP_BYTES = (2**22, 2**26)  # the range of what one task makes; set by benchmarks/cluster.py
# On GPUs the copies cost nothing beside the tasks and the transfers, so groups are larger: most
# of all those that take parcels, since makers must first be brought their chunks. Set by
# benchmarks/gpu.py.
_GPU_MAKER_BYTES, _GPU_TAKER_BYTES = 2**27, 2**29
_LEAST_GROUPS = 8
_FORWARDED_BYTES = 1024
_MAX_DEPTH = 64  # below this many nodes, blocks go straight to their tasks


@dataclass
class Exchange:
    device: Device
    # Whether stored arrays may be read once and exchanged, which holds them whole in memory.
    spare_bytes: float = 0
    forward: bool = False  # whether parcels may be left in their blocks; see `held.Forwarded`

    def allow_forwarding(self, expr: Expr, edges: Edges) -> None:
        """Only if the cells of `edges` take large parts of blocks: parcels join small ones."""
        box = grids.sample_boxes(edges)[0]
        blocks = sum(map(len, needs(expr, box).values()))
        self.forward = box.size * expr.dtype.itemsize >= blocks * _FORWARDED_BYTES

    def untangled(self, expr: Expr, items: int) -> Expr:
        def settle(node: Expr, path: tuple[int, ...]) -> Expr:
            return self._evaluated(node, self._natural(node), "untangle")

        return untangled(expr, settle, items=items)

    def grouped(self, expr: Expr, edges: Edges) -> Edges:
        """Which cells of `edges` one task should make together."""
        if self._cheap(expr, edges):
            return edges
        enough = 1.5 * self._least(expr)
        items = _group_items(expr, _GPU_TAKER_BYTES if self.device == "cuda" else _GROUP_BYTES[1])
        return grids.coarsened(edges, items, lambda e: self._moved(expr, e)[0], enough)

    def prepared(self, node: Expr, edges: Edges, depth: int = 0) -> Expr:
        """The same values, from blocks that suit one task for each cell of `edges`."""
        if self._cheap(node, edges) or depth > _MAX_DEPTH:
            return node
        if isinstance(node, Leaf) and isinstance(source := node.source, MemoryBlocks):
            return build.from_source(MemoryBlocks(source.whole, source.token, edges))
        shrinks = isinstance(node, Affine) and 2 * node.size <= node.children[0].size
        if not shrinks and (result := self._prepared_below(node, edges, depth + 1)):
            return result
        if _reads_storage(node) and node.nbytes > self.spare_bytes:
            return node
        return self._bundled(node, edges) or self._retiled(node, edges, depth + 1)

    def _prepared_below(self, node: Expr, edges: Edges, depth: int) -> Expr | None:
        if isinstance(node, Affine | Reshape) and (below := grids.footprint(node, edges)):
            return node.with_children([self.prepared(node.children[0], below, depth)])
        if isinstance(node, Take) and not (_reads_storage(node) and node.nbytes > self.spare_bytes):
            return self._shuffled(node, edges, depth)
        if not isinstance(node, Concat):
            return None
        axis, children = node.axis, []
        if len(node.children) > _RADIX * len(edges[axis]) / 4:  # parcels should span children
            return None
        for child, start in zip(node.children, node.edges, strict=False):
            along = [at - start for at in edges[axis]]
            own = () if node.stacked else (grids.cuts(along, child.shape[axis]),)
            children.append(self.prepared(child, (*edges[:axis], *own, *edges[axis + 1 :]), depth))
        return node.with_children(children)

    def _bundled(self, node: Expr, last: Edges) -> Expr | None:
        """One round of bundles, where there are few enough, and few enough parcels in them."""
        if not (isinstance(node, Leaf) and isinstance(source := node.source, DaskSource)):
            return None
        parcels = grids.count(grids.union(source.edges, last))
        if _rounds(parcels / max(grids.count(source.edges), grids.count(last))) > 1:
            return None
        if not (holders := holders_of(source)) or max(holders) >= _RADIX:
            return None
        return build.from_source(Bundled(source, holders, last))

    def _retiled(self, node: Expr, last: Edges, depth: int) -> Expr:
        """Evaluate the node along its own grain, and trade parcels until they suit `last`."""
        items = _group_items(node, _GPU_MAKER_BYTES if self.device == "cuda" else _GROUP_BYTES[1])
        first = grids.coarsened(
            self._natural(node), items, lambda e: grids.count(grids.union(e, last))
        )
        if not isinstance(node, Concat) and not self._cheap(node, first):
            node = self._prepared_below(node, first, depth) or node
        fan = grids.count(grids.union(first, last)) / max(grids.count(first), grids.count(last))
        rounds = _rounds(fan)
        steps = [first, *[_between(first, last, i / rounds) for i in range(1, rounds)], last]
        for groups, following in itertools.pairwise(steps):
            parcels = grids.to_chunks(grids.union(groups, following))
            node = leaf_of(stage(node, parcels, groups, self.device, "split", forward=self.forward))
        return node

    def _shuffled(self, node: Take, edges: Edges, depth: int) -> Expr:
        """A gather as a radix sort: each round brings the rows one digit nearer to their group."""
        child, indexed = node.children[0], node.indices.shape[1]
        rest = edges[1:]
        rows = max(1, _group_items(child) // grids.largest_cell(rest))
        own = self._natural(child)[:indexed]
        if grids.largest_cell(own) > 2 * rows:
            own = grids.regular(child.shape[:indexed], contiguous_cell(child.shape[:indexed], rows))
        own = grids.coarsened(own, rows, grids.count)
        child = self.prepared(child, (*own, *rest), depth)

        src = np.zeros(node.shape[0], np.int64)  # the group in which each row starts, and ends
        for along, column in zip(own, node.indices.T, strict=True):
            src = src * (len(along) - 1) + np.searchsorted(along, column, "right") - 1
        dst = np.repeat(np.arange(len(edges[0]) - 1), np.diff(edges[0]))
        sources_count, targets = grids.count(own), len(edges[0]) - 1
        rounds = _rounds(min(sources_count, targets))
        src_radix, dst_radix = [math.ceil(n ** (1 / rounds)) for n in (sources_count, targets)]
        where = node.indices
        for done in range(rounds):
            parcel = dst // dst_radix ** (rounds - 1 - done)
            task = parcel // dst_radix * sources_count + src // src_radix**done
            order = np.lexsort((parcel, task))
            new_task, new_parcel = np.diff(task[order]) != 0, np.diff(parcel[order]) != 0
            groups, parcels = [
                grids.cuts((np.flatnonzero(changes) + 1).tolist(), len(order))
                for changes in (new_task, new_task | new_parcel)
            ]
            taken = Take(child, where[order], build.NO_METADATA)
            chunks = grids.to_chunks((parcels, *rest))
            child = leaf_of(stage(taken, chunks, (groups, *rest), self.device, "split"))
            where = np.empty((len(order), 1), np.int64)
            where[order, 0] = np.arange(len(order))
        return Take(child, where, node.metadata)

    def _evaluated(self, node: Expr, edges: Edges, action: str) -> Expr:
        groups = self.grouped(node, edges)
        ready = self.prepared(node, groups)
        return leaf_of(stage(ready, grids.to_chunks(edges), groups, self.device, action))

    def _natural(self, node: Expr) -> Edges:
        items = _group_items(node)

        def of_source(source: Source) -> Edges | None:
            if isinstance(source, DaskSource):
                return source.edges
            if source.ranged and math.prod(source.chunks) > items:
                return grids.regular(source.shape, contiguous_cell(source.chunks, items))
            return grids.regular(source.shape, source.chunks)

        return grids.natural(node, of_source, items)

    def _cheap(self, expr: Expr, edges: Edges) -> bool:
        moved, greedy = self._moved(expr, edges)
        return not greedy and (moved <= _WASTE * expr.size or moved <= _WASTE * self._least(expr))

    def _least(self, expr: Expr) -> float:
        return max(expr.size, self._moved(expr, tuple([(0, n) for n in expr.shape]))[0])

    def _moved(self, expr: Expr, edges: Edges) -> tuple[float, bool]:
        """About how many items all tasks take in, and whether one holds far more than it makes."""
        boxes = grids.sample_boxes(edges)
        stored, moved, greedy = _reads_storage(expr), 0.0, False
        for box in boxes:
            held, largest = _held_items(expr, box)
            greedy |= held > max(_WASTE * box.size, 8 * largest, _group_items(expr))
            moved += held
            if stored:
                moved += estimate(expr, box, Limits()).read_bytes / max(1, expr.dtype.itemsize)
        return moved * grids.count(edges) / len(boxes), greedy


def _held_items(expr: Expr, box: Box) -> tuple[int, int]:
    """In all the blocks that a box needs, and in the largest."""
    sizes = [
        source.shapes(source.positions(list(numbers))).prod(axis=1)
        for source, numbers in needs(expr, box).items()
    ]
    return sum([int(s.sum()) for s in sizes]), max([int(s.max()) for s in sizes], default=0)


def _reads_storage(expr: Expr) -> bool:
    return any(source.kind == "stored" for source in sources(expr))


def _group_items(expr: Expr, most_bytes: int = _GROUP_BYTES[1]) -> int:
    nbytes = min(max(expr.nbytes // _LEAST_GROUPS, _GROUP_BYTES[0]), most_bytes)
    return max(1, nbytes // max(1, expr.dtype.itemsize))


def _rounds(fan: float) -> int:
    """A round more costs a copy of the array, so a fan may pass the radix by half."""
    return max(1, math.ceil(math.log(max(1, fan / 1.5), _RADIX)))


def _between(first: Edges, last: Edges, share: float) -> Edges:
    """Geometrically between two grids, with edges from the finer on each axis."""
    result = []
    for a, b in zip(first, last, strict=True):
        cells = (len(a) - 1) ** (1 - share) * (len(b) - 1) ** share
        finer = max(a, b, key=len)
        result.append(grids.thinned(finer, ceil_div(len(finer) - 1, max(1, round(cells)))))
    return tuple(result)

"""Choosing a route for one array: its slabs, and the intermediates on the way, if any.

One pass reads a source chunk once for every slab that needs a part of it. Where that is too
often, a node of the expression is first written to scratch in slabs that suit the source, and
read back in slabs that suit the target. With slabs of M bytes, a corner turn of N bytes then
moves in parcels of M * M / N; where even those are too small, further intermediates go between.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from draster._expr import blocks
from draster._expr.blocks import Limits
from draster._expr.dask_source import reads_dask
from draster._expr.estimate import estimate
from draster._expr.materialize import untangled
from draster._expr.nodes import Affine, Expr, Leaf, Reshape
from draster._expr.tree import node_at, path_to, replace, sources
from draster._io.folder import Folder
from draster._kernels import Device
from draster._regions.box import Box, Grid, Shape, ceil_div, contiguous_cell
from draster._storage.scratch import Intermediate
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic
from draster.scheduling.planning.budget import TaskMemory
from draster.scheduling.planning.sharing import Family
from draster.scheduling.planning.slabs import WRITE_COST, SlabSearch, samples

_LEAST_PASS_COST = 1 + WRITE_COST + 1  # for each byte: a read, a write and overheads
_STAGING_GAIN = 0.8  # an intermediate takes disk space, so it must win clearly
_DISK_COST = 6  # for each byte that goes to or from a disk; set by benchmarks/out_of_core.py
_MAX_CANDIDATES = 3
_MAX_INTERMEDIATES = 6


class Spill(NamedTuple):
    """The node at `path` is written to scratch in slabs of `slab`."""

    path: tuple[int, ...]
    slab: Shape
    tile: Shape | None = None  # what a slab of the reading pass takes, once that is known


class Route(NamedTuple):
    """Plain data. The stops are in the order in which they run; each sees the earlier ones."""

    stops: tuple[Spill, ...]
    slab: Shape


class _Priced(NamedTuple):
    cost: float
    route: Route


@dataclasses.dataclass
class Router:
    scratch: Folder
    task_bytes: int
    workers: int
    request_cost: int
    verify: bool
    device: Device = "cpu"
    cache_bytes: int = 0  # of page cache that consecutive slabs share

    def route(self, expr: Expr, sink: Sink) -> Route:
        if expr.size and not self._can_stage(expr, sink):
            return Route((), self._search(expr, sink).best().slab)
        stops: list[Spill] = []

        def settle(node: Expr, path: tuple[int, ...]) -> Expr:
            inner = self._cheapest(node, None).route
            stops.extend(Spill(path + stop.path, stop.slab) for stop in inner.stops)
            stops.append(Spill(path, inner.slab))
            return self._stand_in(node, inner.slab)

        items = self.task_bytes // 2 // max(1, expr.dtype.itemsize)
        last = self._cheapest(untangled(expr, settle, items=items), sink).route
        return Route((*stops, *last.stops), last.slab)

    def shared(self, family: Family, sinks: Sequence[Sink], routes: Sequence[Route]) -> list[Route]:
        """Return the routes with first passes that share their reads, if that costs less."""
        apart, searches = 0.0, []
        for number, (expr, sink, route) in enumerate(zip(family.exprs, sinks, routes, strict=True)):
            path, slab, _ = route.stops[0] if route.stops else Spill((), route.slab)
            into, tile = (None, route.slab) if route.stops else (sink, None)
            node = node_at(expr, path)
            apart += self._search(node, into, tile if node is expr else None).cost(slab)
            searches.append(self._search(expr, into, tile, copies=family.copies(number)))

        def write_cost(box: Box) -> float:
            return sum([s.write_cost(family.box_of(n, box)) for n, s in enumerate(searches)])

        hull, unit = family.hull, family.common_multiple([search.unit for search in searches])
        most = min([search.max_items * hull.size // search.expr.size for search in searches])
        if most < math.prod(unit):
            return list(routes)
        limits = min([search.limits for search in searches])
        cost, slab = SlabSearch(hull, unit, most, limits, self.workers, write_cost).best()
        if cost >= apart:
            return list(routes)
        return [
            Route((Spill((), own),), route.slab) if route.stops else Route((), own)
            for route, own in zip(routes, family.slabs_in(slab), strict=True)
        ]

    def _can_stage(self, expr: Expr, sink: Sink) -> bool:
        """Whether the budget has room for the buffers that scratch files are streamed through."""
        staged = self._stand_in(expr, expr.shape)
        ends = [
            (expr, self._scratch_sink(expr)),
            (staged, self._scratch_sink(expr)),
            (staged, sink),
        ]
        needs = [
            TaskMemory(*end, verify=self.verify, device=self.device).least_bytes() for end in ends
        ]
        return max(needs) <= self.task_bytes

    def _scratch_sink(self, expr: Expr) -> Sink:
        ones = (1,) * expr.ndim
        return Intermediate(self.scratch, expr.shape, expr.dtype, ones, ones).sink

    def _cheapest(self, expr: Expr, sink: Sink | None) -> _Priced:
        """Into `sink`, or else into an intermediate."""
        cost, slab = self._search(expr, sink).best()
        best = direct = _Priced(cost, Route((), slab))
        nodes = _candidates(expr) if math.prod(slab) < expr.size else []
        for count in range(1, _MAX_INTERMEDIATES + 1):
            bar = best.cost * _STAGING_GAIN
            routes = [
                self._staged(expr, node, sink, count)
                for node in nodes
                if bar > _LEAST_PASS_COST * (expr.nbytes + count * node.nbytes)
            ]
            if routes and min(routes).cost < bar:
                best = min(routes)
            elif count > 1:
                break
        if best is not direct and 0 < self.cache_bytes <= expr.nbytes:
            staged_bytes = len(best.route.stops) * expr.nbytes
            if self._through_cache(expr, sink, direct) < best.cost + 2 * _DISK_COST * staged_bytes:
                return direct
        return best

    def _through_cache(self, expr: Expr, sink: Sink | None, direct: _Priced) -> float:
        """The cost of one pass over more than the page cache holds, but for the first read.

        An intermediate would go to the disk and back. Reading again what the last slab has just
        read costs far less, so only the reads that miss the cache are priced as the disk's.
        """
        if reads_dask(expr) or any(source.remote for source in sources(expr)):
            return math.inf
        warm = dataclasses.replace(self, request_cost=Limits().request_cost)._search(expr, sink)
        slab = direct.route.slab
        grid = Grid(expr.shape, slab)

        def read_bytes(cell: Shape) -> float:
            box = samples(Grid(expr.shape, cell))[0]
            return max(1, estimate(expr, box, warm.limits).read_bytes) * expr.size / box.size

        read = read_bytes(slab)
        row = contiguous_cell(grid.counts, int(self.cache_bytes / 2 * grid.size / read))
        cold = min(read, read_bytes(tuple(map(operator.mul, row, slab))))
        again = max(0, cold - read_bytes(expr.shape))
        return warm.cost(slab) + (direct.cost - warm.cost(slab)) * cold / read + _DISK_COST * again

    def _staged(self, expr: Expr, node: Expr, sink: Sink | None, count: int) -> _Priced:
        """The best route with `count` intermediates at `node`. Each end is fitted to the other."""

        def reader(written: Shape, count: int) -> tuple[SlabSearch, Callable[[Shape], Shape]]:
            leaf = self._stand_in(node, written, count)
            upper = replace(expr, node, leaf)
            return self._search(upper, sink), lambda slab: footprint(upper, slab, leaf.source)

        search, tile_of = reader(node.shape, 1)
        first: Shape = ()
        tile = tile_of(search.unit)
        for _ in range(2):  # the second round knows how large the reader's slabs can be
            first, before = self._search(node, None, tile, count).best().slab, first
            if first != before:
                search, tile_of = reader(first, count)
                last = search.best().slab
                tile = tile_of(last)

        most = self._search(self._stand_in(node, first), None).max_items
        slabs = [first, *(_between(first, tile, step / count, most) for step in range(1, count))]
        cost, source = 0.0, node
        for slab, next_slab in zip(slabs, [*slabs[1:], tile], strict=True):
            cost += self._search(source, None, next_slab).cost(slab)
            source = self._stand_in(node, slab)
        cost += reader(slabs[-1], 1)[0].cost(last)
        path = path_to(expr, node)
        return _Priced(cost, Route(tuple(Spill(path, slab) for slab in slabs), last))

    def _search(
        self,
        expr: Expr,
        sink: Sink | None,
        tile: Shape | None = None,
        count: int = 1,
        *,
        copies: float = 1,
    ) -> SlabSearch:
        """For a pass into `sink`, or else into scratch that is read in tiles `count` passes on."""
        into = sink or self._scratch_sink(expr)
        memory = TaskMemory(expr, into, verify=self.verify, device=self.device, copies=copies)
        limits = memory.limits(self.task_bytes, self.request_cost)

        def write_cost(box: Box) -> float:
            parcels = 0
            if sink is not None:
                traffic = sink.traffic(box)
            else:  # each parcel is a request of the next pass, so the slab should grow
                parcels = _fan(math.prod(map(ceil_div, box.shape, tile or box.shape)), count)
                traffic = Traffic(box.size * expr.dtype.itemsize, parcels)
            price = limits.price(traffic, remote=into.remote)
            return price + (WRITE_COST - 1) * traffic.nbytes + parcels * blocks.PART_COST

        max_items = memory.max_items(self.task_bytes, limits)
        return SlabSearch(expr, memory.unit, max_items, limits, self.workers, write_cost)

    def _stand_in(self, node: Expr, slab: Shape, count: int = 1) -> Leaf:
        return Leaf(UntiledIntermediate(self.scratch, node, slab, count), node.metadata)


class UntiledIntermediate(Source):
    """An intermediate whose tiles are yet to be cut to fit its reader. Only for planning."""

    ranged = True

    def __init__(self, scratch: Folder, node: Expr, slab: Shape, count: int = 1) -> None:
        self._count = count  # of the intermediates that it stands for
        self.shape, self.dtype, self.chunks = node.shape, node.dtype, slab
        self.remote = scratch.remote
        self._real = Intermediate(scratch, node.shape, node.dtype, slab, node.shape).source

    def overhead_bytes(self, box_bytes: int) -> int:
        return self._real.overhead_bytes(box_bytes)

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, self.parts(box))

    def parts(self, box: Box) -> int:
        return _fan(super().parts(box), self._count)

    def read(self, box: Box, out: np.ndarray) -> None:
        raise TypeError("a stand-in holds no values")

    def fingerprint(self) -> str:
        raise TypeError("a stand-in holds no values")


def footprint(expr: Expr, slab: Shape, source: Source) -> Shape:
    """The shape of the part of `source` that a typical slab of `expr` reads."""
    for box in samples(Grid(expr.shape, slab)):
        if found := estimate(expr, box, Limits()).footprints.get(id(source)):
            return found.shape
    return source.shape


def _candidates(expr: Expr) -> list[Expr]:
    """Nodes worth staging: where the chain of views from the root ends, and around reshapes.

    The root's tiles fit the target's slabs exactly; further down, source chunks are still boxes.
    """
    chain = [expr]
    while len(chain[-1].children) == 1:
        chain.append(chain[-1].children[0])
    below_reshapes = [node.children[0] for node in chain if isinstance(node, Reshape)]
    views = [node for node in chain if isinstance(node, Affine)]
    nodes = {id(node): node for node in (chain[-1], expr, *views[-1:], *below_reshapes[::-1])}
    return [node for node in nodes.values() if 1 < node.size <= 4 * expr.size][:_MAX_CANDIDATES]


def _fan(parcels: int, count: int) -> int:
    """The parcels in each of `count` exchanges that do the work of one: 900 in one, 30 in two."""
    return math.ceil(parcels ** (1 / count))


def _between(first: Shape, last: Shape, share: float, max_items: int) -> Shape:
    """Geometrically between two shapes: from (4, 900) to (400, 9), half way is (40, 90)."""
    slab = [max(1, int(a * (b / a) ** share)) for a, b in zip(first, last, strict=True)]
    while (items := math.prod(slab)) > max_items:
        longest = slab.index(max(slab))
        slab[longest] = max(1, slab[longest] * max_items // items)
    return tuple(slab)

"""Choose a route for one array: its slabs, and what it spills to scratch on the way.

One pass reads a source chunk once for every slab that needs a part of it. Where that is too
often, a node of the expression is first spilled to scratch in slabs that suit the source, and
read back in slabs that suit the target. With slabs of M bytes, a corner turn of N bytes then
moves in parts of M * M / N; where even those are too small, further spills go between.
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
from draster._expr.gathers import Window
from draster._expr.materialize import untangled
from draster._expr.nodes import Affine, Expr, Leaf, Reshape
from draster._expr.tree import node_at, path_to, replace, sources
from draster._io.folder import Folder
from draster._kernels import Device
from draster._regions.box import Box, Grid, Shape, ceil_div, contiguous_cell
from draster._storage.scratch import Intermediate, codecs_for
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic
from draster.scheduling.planning.budget import TaskMemory
from draster.scheduling.planning.sharing import Family
from draster.scheduling.planning.slabs import WRITE_COST, SlabSearch, samples

_LEAST_PASS_COST = 1 + WRITE_COST + 1  # for each byte: a read, a write and overheads
SPILL_GAIN = 0.8  # a spill takes disk space, so it must win clearly
DISK_COST = 6  # for each byte that goes to or from a disk; set by benchmarks/out_of_core.py
_NETWORK_COST = 40  # likewise for an object store, at about 150 MB/s for each core
_COMPRESSED_SHARE = 0.6  # what is left of measurements in float32; most other data shrinks more
_MAX_CANDIDATES = 3
_MAX_SPILLS = 6


class Spill(NamedTuple):
    """Says that the node at `path` is written to scratch in slabs of `slab`."""

    path: tuple[int, ...]
    slab: Shape
    tile: Shape | None = None  # what a slab of the reading pass takes, once that is known
    compressed: bool = False
    # Set if the node is a gather, and this part of it goes to buckets. `slab` is then of the
    # gather's source, and each level after the first merges the files of the one before.
    window: Window | None = None
    level: int = 0


class Loan(NamedTuple):
    """Says that the gather at `path` is read from the buckets of an earlier array."""

    owner: str
    path: tuple[int, ...]


class Route(NamedTuple):
    """Lists the spills in the order in which they run; each sees the earlier ones."""

    spills: tuple[Spill, ...]
    slab: Shape
    loan: Loan | None = None  # which the spills see

    @property
    def has_buckets(self) -> bool:
        return bool(self.loan or any(spill.window for spill in self.spills))


class Priced(NamedTuple):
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
    compress: bool = False  # whether the routes that it prices compress their spills

    def route(self, expr: Expr, sink: Sink) -> Route:
        compressing = dataclasses.replace(self, compress=True)
        if self._compressing_pays(expr) and compressing._can_spill(expr, sink):
            return compressing._route(expr, sink)
        if expr.size and not self._can_spill(expr, sink):
            return Route((), self._search(expr, sink).best().slab)
        return self._route(expr, sink)

    @property
    def beyond_cache(self) -> bool:
        return self.request_cost > Limits().request_cost

    @property
    def _spill_surcharge(self) -> float:
        """What the codec and the network add to the cost of writing each byte to scratch."""
        encode_cost = codecs_for(self.scratch).encode_cost if self.compress else 0
        return encode_cost + network_cost(self.scratch.remote, self.compress)

    def _compressing_pays(self, expr: Expr) -> bool:
        """Tell whether smaller scratch files would save more time than their codec takes."""
        transfer_cost = _NETWORK_COST
        if not self.scratch.remote:
            # The gain is slight, so the data must be known to shrink, and to reach the disk.
            shrinks = self.beyond_cache and all(source.compressed for source in sources(expr))
            transfer_cost = DISK_COST if shrinks else 0
        codecs = codecs_for(self.scratch)
        saved = 2 * transfer_cost * (1 - _COMPRESSED_SHARE)
        return expr.nbytes > 0 and saved > codecs.encode_cost + codecs.decode_cost - 1

    def _route(self, expr: Expr, sink: Sink) -> Route:
        spills: list[Spill] = []

        def spill_node(node: Expr, path: tuple[int, ...]) -> Expr:
            inner = self._cheapest(node, None).route
            spills.extend(spill._replace(path=path + spill.path) for spill in inner.spills)
            spills.append(Spill(path, inner.slab, None, self.compress))
            return self._stand_in(node, inner.slab)

        items = self.task_bytes // 2 // max(1, expr.dtype.itemsize)
        last = self._cheapest(untangled(expr, spill_node, items=items), sink).route
        return Route((*spills, *last.spills), last.slab)

    def shared(self, family: Family, sinks: Sequence[Sink], routes: Sequence[Route]) -> list[Route]:
        """Return the routes with first passes that share their reads, if that costs less."""
        apart, searches = 0.0, []
        for number, (expr, sink, route) in enumerate(zip(family.exprs, sinks, routes, strict=True)):
            path, slab, *_ = route.spills[0] if route.spills else Spill((), route.slab)
            into, tile = (None, route.slab) if route.spills else (sink, None)
            node = node_at(expr, path)
            own = dataclasses.replace(self, compress=any(s.compressed for s in route.spills))
            apart += own._search(node, into, tile if node is expr else None).cost(slab)
            searches.append(own._search(expr, into, tile, copies=family.copies(number)))

        def write_cost(box: Box) -> float:
            return sum([s.write_cost(family.box_of(n, box)) for n, s in enumerate(searches)])

        hull, unit = family.hull, family.common_multiple([search.unit for search in searches])
        most = min([search.max_items * hull.size // search.expr.size for search in searches])
        if most < math.prod(unit):
            return list(routes)
        limits = min([search.limits for search in searches])
        transfer = searches[0].transfer_cost
        cost, slab = SlabSearch(hull, unit, most, limits, self.workers, write_cost, transfer).best()
        if cost >= apart:
            return list(routes)
        return [
            Route((route.spills[0]._replace(path=(), slab=cut),), route.slab)
            if route.spills
            else Route((), cut)
            for route, cut in zip(routes, family.slabs_in(slab), strict=True)
        ]

    def _can_spill(self, expr: Expr, sink: Sink) -> bool:
        """Tell whether a task has room for the buffers that scratch files pass through."""
        spilled = self._stand_in(expr, expr.shape)
        ends = [self._memory(expr, None), self._memory(spilled, None), self._memory(spilled, sink)]
        if self.compress:  # its buffers are larger, and must not crowd out the slabs
            return max([end.need().roomy_bytes for end in ends]) <= self.task_bytes
        return max([end.least_bytes() for end in ends]) <= self.task_bytes

    def _memory(self, expr: Expr, sink: Sink | None, copies: float = 1) -> TaskMemory:
        ones = (1,) * expr.ndim
        layout = expr.shape, expr.dtype, ones, ones
        into = sink or Intermediate(self.scratch, *layout, compressed=self.compress).sink
        return TaskMemory(
            expr, into, verify=self.verify, device=self.device, copies=copies, spills=sink is None
        )

    def _cheapest(self, expr: Expr, sink: Sink | None) -> Priced:
        """Return the cheapest route into `sink`, or else into scratch."""
        return self._with_spills(expr, sink, self._direct(expr, sink))

    def _direct(self, expr: Expr, sink: Sink | None) -> Priced:
        search = self._search(expr, sink)
        cost, slab = search.best()
        if sink is not None and search.max_items < min(2 * math.prod(slab) + 1, expr.size):
            # Memory stopped the slab, so it may make better use of the block buffer's share.
            cost, slab = min((cost, slab), self._search(expr, sink, lean=True).best())
        return Priced(cost, Route((), slab))

    def _with_spills(self, expr: Expr, sink: Sink | None, direct: Priced) -> Priced:
        """Return the best route with tiled spills, or else `direct`."""
        best = direct
        nodes = _candidates(expr) if math.prod(direct.route.slab) < expr.size else []
        least = _LEAST_PASS_COST + self._spill_surcharge
        for count in range(1, _MAX_SPILLS + 1):
            bar = best.cost * SPILL_GAIN
            routes = [
                self._spilling(expr, node, sink, count)
                for node in nodes
                if bar > _LEAST_PASS_COST * expr.nbytes + least * count * node.nbytes
            ]
            if routes and min(routes).cost < bar:
                best = min(routes)
            elif count > 1:
                break
        if best is not direct and 0 < self.cache_bytes <= expr.nbytes:
            spilled_bytes = len(best.route.spills) * expr.nbytes * _stored_share(self.compress)
            if self._through_cache(expr, sink, direct) < best.cost + 2 * DISK_COST * spilled_bytes:
                return direct
        return best

    def _through_cache(self, expr: Expr, sink: Sink | None, direct: Priced) -> float:
        """Price one pass over more than the page cache holds, but for the first read.

        A spill would go to the disk and back. Reading again what the last slab has just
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
        return warm.cost(slab) + (direct.cost - warm.cost(slab)) * cold / read + DISK_COST * again

    def _spilling(self, expr: Expr, node: Expr, sink: Sink | None, count: int) -> Priced:
        """Return the best route with `count` spills at `node`, each end fitted to the other."""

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
        spills = [Spill(path, slab, None, self.compress) for slab in slabs]
        return Priced(cost, Route(tuple(spills), last))

    def _search(
        self,
        expr: Expr,
        sink: Sink | None,
        tile: Shape | None = None,
        count: int = 1,
        *,
        copies: float = 1,
        lean: bool = False,
    ) -> SlabSearch:
        """Search for a pass into `sink`, or else into scratch that is tiled `count` passes on."""
        memory, remote = self._memory(expr, sink, copies), (sink or self.scratch).remote
        byte_cost = WRITE_COST - 1 + (self._spill_surcharge if sink is None else 0)
        room_bytes = (self.task_bytes + 3 * memory.least_bytes()) // 4 if lean else self.task_bytes
        limits = memory.limits(room_bytes, self.request_cost)

        def write_cost(box: Box) -> float:
            parts = 0
            if sink is not None:
                traffic = sink.traffic(box)
            else:  # each part is a request of the next pass, so the slab should grow
                parts = _fan(math.prod(map(ceil_div, box.shape, tile or box.shape)), count)
                traffic = Traffic(box.size * expr.dtype.itemsize, parts)
            price = limits.price(traffic, remote=remote)
            return price + byte_cost * traffic.nbytes + parts * blocks.PART_COST

        max_items = memory.max_items(self.task_bytes, limits)
        transfer = max([network_cost(s.remote, s.compressed) for s in sources(expr)], default=0)
        fits = memory.chunk and memory.least_bytes(memory.chunk) <= self.task_bytes
        chunk = memory.chunk if fits else None
        return SlabSearch(
            expr, memory.unit, max_items, limits, self.workers, write_cost, transfer, chunk
        )

    def _stand_in(self, node: Expr, slab: Shape, count: int = 1) -> Leaf:
        source = UntiledIntermediate(self.scratch, node, slab, count, compressed=self.compress)
        return Leaf(source, node.metadata)


class UntiledIntermediate(Source):
    """Stands in, while planning, for a spill whose tiles are yet to be cut to fit its reader."""

    ranged = True

    def __init__(
        self, scratch: Folder, node: Expr, slab: Shape, count: int = 1, *, compressed: bool = False
    ) -> None:
        self._count = count  # of the spills that it stands for
        self.shape, self.dtype, self.chunks = node.shape, node.dtype, slab
        self.remote, self.compressed = scratch.remote, compressed
        layout = node.shape, node.dtype, slab, node.shape
        self._real = Intermediate(scratch, *layout, compressed=compressed).source

    def overhead_bytes(self, box_bytes: int) -> int:
        return self._real.overhead_bytes(box_bytes)

    def traffic(self, box: Box) -> Traffic:
        requests = self.parts(box) * (2 if self.compressed else 1)  # an index comes first
        return Traffic(box.size * self.dtype.itemsize, requests)

    def parts(self, box: Box) -> int:
        return _fan(super().parts(box), self._count)

    def read(self, box: Box, out: np.ndarray) -> None:
        raise TypeError("a stand-in holds no values")

    def fingerprint(self) -> str:
        raise TypeError("a stand-in holds no values")


def _stored_share(compressed: bool) -> float:
    return _COMPRESSED_SHARE if compressed else 1


def network_cost(remote: bool, compressed: bool) -> float:
    """Return what the network adds to the cost of each uncompressed byte."""
    return _NETWORK_COST * _stored_share(compressed) if remote else 0


def footprint(expr: Expr, slab: Shape, source: Source) -> Shape:
    """Return the shape of the part of `source` that a typical slab of `expr` reads."""
    for box in samples(Grid(expr.shape, slab)):
        if found := estimate(expr, box, Limits()).footprints.get(id(source)):
            return found.shape
    return source.shape


def _candidates(expr: Expr) -> list[Expr]:
    """Return the nodes worth spilling: the ends of the chain of views, and around reshapes.

    The root's tiles fit the target's slabs exactly; further down, source chunks are still boxes.
    """
    chain = [expr]
    while len(chain[-1].children) == 1:
        chain.append(chain[-1].children[0])
    below_reshapes = [node.children[0] for node in chain if isinstance(node, Reshape)]
    views = [node for node in chain if isinstance(node, Affine)]
    nodes = {id(node): node for node in (chain[-1], expr, *views[-1:], *below_reshapes[::-1])}
    return [node for node in nodes.values() if 1 < node.size <= 4 * expr.size][:_MAX_CANDIDATES]


def _fan(parts: int, count: int) -> int:
    """Return the parts in each of `count` spills that do the work of one: 30 in two for 900."""
    return math.ceil(parts ** (1 / count))


def _between(first: Shape, last: Shape, share: float, max_items: int) -> Shape:
    """Interpolate geometrically: from (4, 900) to (400, 9), half way is (40, 90)."""
    slab = [max(1, int(a * (b / a) ** share)) for a, b in zip(first, last, strict=True)]
    while (items := math.prod(slab)) > max_items:
        longest = slab.index(max(slab))
        slab[longest] = max(1, slab[longest] * max_items // items)
    return tuple(slab)

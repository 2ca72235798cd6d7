"""Route a large gather or shuffle through buckets, where that costs less than reading its rows.

With slabs of M bytes, N bytes move in runs of M * M / N, as in a corner turn. Views of one gather,
such as a train and a validation split, share its buckets.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from draster._expr.blocks import REMOTE_REQUEST_COST
from draster._expr.gathers import Gather, gather_nodes, is_gather, take_of, window_of
from draster._expr.nodes import Expr
from draster._expr.tree import fingerprint, node_at, path_to, replace, sources
from draster._regions.box import Shape, ceil_div, contiguous_cell
from draster._storage.buckets import Buckets
from draster._storage.picks import most_sorted_rows
from draster._storage.sink import Sink
from draster.scheduling.planning.budget import TaskMemory, unit_of
from draster.scheduling.planning.route import (
    DISK_COST,
    SPILL_GAIN,
    Loan,
    Priced,
    Route,
    Router,
    Spill,
    footprint,
    network_cost,
)

_ROW_COST = 160  # of sorting a row into a file, and of placing it; set by benchmarks/shuffle.py
_POOR_COST = 20  # for each byte: twice that of two plain passes
_RUN_REQUESTS = 64  # slabs stop growing once a run takes as long as this many requests
_LEAST_SLAB_BYTES = 2**22
_LEAST_ROWS = 64  # wider rows are cut, so that a slab holds this many
_MAX_GATHERS = 16  # of one expression; the others are read directly
_MAX_LEVELS = 5


class _Reader(NamedTuple):
    """Says that `node` of `expr` is to be read from buckets, on the way to `sink`."""

    expr: Expr
    node: Expr
    sink: Sink | None
    share: float = 1  # of a task's memory that it may count on

    @property
    def kind(self) -> tuple[object, ...]:
        """Return what shards of one size have in common, so that one is priced for all."""
        return self.expr.shape, self.expr.height, type(self.sink), self.sink and self.sink.unit

    def upper(self, gather: Gather, files: Buckets) -> Expr:
        return replace(self.expr, self.node, gather.reading(self.node, files.source))


class _Option(NamedTuple):
    cost: float  # of writing the buckets, and of the readers' routes
    spills: tuple[Spill, ...]
    readers: list[Priced]
    files: Buckets


class GatherRouter(Router):
    def _cheapest(self, expr: Expr, sink: Sink | None) -> Priced:
        best = direct = self._direct(expr, sink)
        nodes = _worth_trying(expr)
        if nodes and (found := self._through_buckets(expr, sink, nodes, direct.cost)):
            best = found
        # Tiles spare no gather its work for each row, so they can beat only poor buckets.
        rows_cost = 2 * _ROW_COST * sum([len(range(*window_of([node])[0])) for node in nodes])
        gain = best.cost * (1 - SPILL_GAIN) if best is direct else _POOR_COST * expr.nbytes
        if best.cost - rows_cost > gain:
            tiled = self._with_spills(expr, sink, direct)
            best = tiled if best is direct or tiled.cost < best.cost else best
        return best

    def _through_buckets(
        self, expr: Expr, sink: Sink | None, nodes: Sequence[Expr], bar: float
    ) -> Priced | None:
        """Return the route with buckets for each gather that gains by them, if the whole does."""
        spent = 0.0
        spills: tuple[Spill, ...] = ()
        paths = [path_to(expr, node) for node in nodes]
        for path in paths:
            if not is_gather(node := node_at(expr, path)):
                continue
            # An inner gather is priced on its own, and leaves room for whatever reads it.
            outermost = path is paths[-1]
            reader = _Reader(expr, node, sink) if outermost else _Reader(node, node, None, 0.5)
            direct = (
                bar if outermost and not spills else self._direct(reader.expr, reader.sink).cost
            )
            gather = Gather(node, window_of([node]))
            if option := self._best_option(gather, [reader], direct * SPILL_GAIN):
                spills += tuple([spill._replace(path=path) for spill in option.spills])
                spent += option.cost - option.readers[0].cost
                expr = replace(expr, node, gather.reading(node, option.files.source))
        if not spills:
            return None
        cost, rest = option.readers[0] if option and outermost else super()._cheapest(expr, sink)
        route = Route(spills + rest.spills, rest.slab)
        return Priced(spent + cost, route) if spent + cost < bar * SPILL_GAIN else None

    def sharing_buckets(self, outputs: Mapping[int, tuple[str, Expr, Sink]]) -> dict[int, Route]:
        """Return routes, by number, for the arrays that had better read the same buckets."""
        by_sources = collections.defaultdict(list)
        for number, (_, expr, sink) in outputs.items() if len(outputs) > 1 else ():
            if len(nodes := _worth_trying(expr)) == 1 and self._can_spill(expr, sink):
                by_sources[tuple(sources(nodes[0]))].append((number, _Reader(expr, nodes[0], sink)))
        groups: dict[object, dict[int, _Reader]] = collections.defaultdict(dict)
        for read, members in by_sources.items():
            for number, reader in members if len(members) > 1 else ():
                key = read, fingerprint(take_of(reader.node))
                groups[key][number] = reader
        routes = {}
        for readers in [readers for readers in groups.values() if len(readers) > 1]:
            nodes = [reader.node for reader in readers.values()]
            kinds = {reader.kind: reader for reader in readers.values()}
            costs = {kind: self._cheapest(r.expr, r.sink).cost for kind, r in kinds.items()}
            apart = sum([costs[reader.kind] for reader in readers.values()])
            gather = Gather(nodes[0], window_of(nodes))
            if option := self._best_option(gather, list(readers.values()), apart):
                owner = min(readers)
                for (number, reader), (_, rest) in zip(
                    readers.items(), option.readers, strict=True
                ):
                    path = path_to(reader.expr, reader.node)
                    own = tuple([spill._replace(path=path) for spill in option.spills])
                    routes[number] = (
                        Route(own + rest.spills, rest.slab)
                        if number == owner
                        else rest._replace(loan=Loan(outputs[owner][0], path))
                    )
        return routes

    def _best_option(self, gather: Gather, readers: list[_Reader], bar: float) -> _Option | None:
        """Return the cheapest way through buckets, if it costs less than `bar`."""
        best = None
        least = gather.child.nbytes + 4 * math.prod(gather.shape) * gather.child.dtype.itemsize
        for columns in self._columns(gather, readers) if least < bar else ():
            own = None
            for levels in range(1, _MAX_LEVELS + 1 if gather.picks.is_random else 2):
                option = self._option(gather, readers, columns, levels)
                if own and not (option and option.cost < own.cost * SPILL_GAIN):
                    break
                own = option
            if own and own.cost < bar:
                best, bar = own, own.cost
        return best

    def _files(
        self, gather: Gather, rows: int, tile: Shape, wider: Buckets | None = None
    ) -> Buckets:
        return gather.buckets(self.scratch, (rows, *tile[1:]), tile, wider)

    def _unit(self, gather: Gather, reader: _Reader) -> Shape:
        """Return the part of the gather that the reader's smallest slab takes."""
        files = self._files(gather, gather.picks.rows, gather.shape)
        upper = reader.upper(gather, files)
        return footprint(upper, unit_of(upper, reader.sink), files.source)

    def _columns(self, gather: Gather, readers: list[_Reader]) -> list[Shape]:
        """Return the ways to cut a row that are worth pricing."""
        whole = gather.shape[1:]
        stored = (gather.child.metadata.chunks or gather.shape)[1:]
        written = self._unit(gather, readers[0])[1:]
        both = tuple(map(min, map(math.lcm, stored, written), whole))
        items = max(1, self.task_bytes // (2 * _LEAST_ROWS * gather.child.dtype.itemsize))
        cells = [whole, both, tuple(map(min, stored, whole)), contiguous_cell(whole, items)]
        if math.prod(written) > 1:
            cells.append(written)
        return list(dict.fromkeys(cells))

    def _option(
        self, gather: Gather, readers: list[_Reader], columns: Shape, levels: int
    ) -> _Option | None:
        """Price buckets of so many levels, with the largest slabs and tiles that fit."""
        length = gather.shape[0]
        most = self._enough_rows(gather, columns)
        kinds = {reader.kind: reader for reader in readers}.values()
        if not (rows := min([self._tile_rows(gather, r, columns, most) for r in kinds])):
            return None
        fan = math.ceil(ceil_div(length, rows) ** (1 / levels))
        if levels > 1 and rows * fan ** (levels - 1) >= length:
            return None
        cost, spills, files = 0.0, [], None
        for level in range(levels):
            tile = (rows * fan ** (levels - 1 - level), *columns)
            files = self._merging(gather, tile, files) if files else self._first(gather, tile, most)
            if files is None:
                return None
            cost += self._search(gather.input_of(files), files.sink).cost(files.sink.unit)
            cost += files.nbytes * self._spill_cost() + length * files.columns.size * _ROW_COST
            if not level:
                cost += gather.picks.scan_cost * files.counts[0] * files.columns.size
            spills.append(Spill((), files.slab, tile, window=gather.window, level=level))
        assert files is not None
        priced = [self._reading(r.upper(gather, files), r.sink, files) for r in readers]
        return _Option(cost + sum([each.cost for each in priced]), tuple(spills), priced, files)

    def _spill_cost(self) -> float:
        """Return what each byte of scratch costs beyond a copy to the page cache and back."""
        return network_cost(self.scratch.remote, False) or 2 * DISK_COST * self.beyond_cache

    def _enough_rows(self, gather: Gather, columns: Shape) -> int:
        """Return the rows of a slab beyond which runs gain little, and caches and workers lose."""
        request = REMOTE_REQUEST_COST if self.scratch.remote else self.request_cost
        row_bytes = math.prod(columns) * gather.child.dtype.itemsize
        nbytes = max(gather.picks.rows, gather.shape[0]) * row_bytes
        wanted = math.isqrt(nbytes * request * _RUN_REQUESTS + gather.picks.scan_cost * nbytes)
        wanted = max(_LEAST_SLAB_BYTES, min(wanted, gather.child.nbytes // (2 * self.workers)))
        return max(1, min(wanted // row_bytes, most_sorted_rows(gather.shape[0]) // 2))

    def _tile_rows(self, gather: Gather, reader: _Reader, columns: Shape, most: int) -> int:
        unit = self._unit(gather, reader)[0]

        def fits(rows: int) -> bool:
            files = self._files(gather, rows, (rows, *columns))
            upper = reader.upper(gather, files)
            memory = self._memory(upper, reader.sink)
            if reader.share == 1 and _is_slab(files.tile, upper, memory):
                return memory.least_bytes(files.tile) <= self.task_bytes
            # The tile is a block then. An eighth is left for tables.
            items = max(math.prod(files.tile), math.prod(memory.unit))
            room = self.task_bytes * reader.share * 7 / 8
            return memory.task_bytes(items, memory.limits(0, self.request_cost)) <= room

        return _largest(gather.shape[0], unit, most, fits)

    def _first(self, gather: Gather, tile: Shape, most: int) -> Buckets | None:
        child = gather.child
        reading = TaskMemory(child, None, device=self.device)
        limits = reading.limits(self.task_bytes // 2, self.request_cost, reading.unit)

        def fits(rows: int) -> bool:
            files = self._files(gather, rows, tile)
            return self._writing(child, files).bytes_for(files.slab, limits) <= self.task_bytes

        unit = min((child.metadata.chunks or (1,))[0], child.shape[0])
        rows = _largest(child.shape[0], unit if unit < child.shape[0] else 1, most, fits)
        return self._files(gather, rows, tile) if rows else None

    def _merging(self, gather: Gather, tile: Shape, wider: Buckets) -> Buckets | None:
        def fits(count: int) -> bool:
            files = self._files(gather, count * wider.slab[0], tile, wider)
            assert files.merged is not None
            memory = self._writing(gather.input_of(files), files)
            sortable = files.merged.rows <= most_sorted_rows(gather.shape[0])
            return sortable and memory.least_bytes(files.sink.unit) <= self.task_bytes

        even = ceil_div(gather.shape[0], wider.tile[0]) * ceil_div(
            gather.picks.rows, gather.shape[0]
        )
        count = _largest(wider.counts[0], 1, even // wider.counts[1] + 1, fits)
        return self._files(gather, count * wider.slab[0], tile, wider) if count > 1 else None

    def _writing(self, expr: Expr, files: Buckets) -> TaskMemory:
        return TaskMemory(expr, files.sink, verify=self.verify, device=self.device, spills=True)

    def _reading(self, upper: Expr, sink: Sink | None, files: Buckets) -> Priced:
        if _is_slab(files.tile, upper, memory := self._memory(upper, sink)):
            return Priced(self._search(upper, sink).cost(files.tile), Route((), files.tile))
        if memory.least_bytes() > self.task_bytes:  # the tile was cut for another reader
            return Priced(math.inf, Route((), memory.unit))
        return super()._cheapest(upper, sink)


def _worth_trying(expr: Expr) -> list[Expr]:
    """Return the largest gathers from storage or dask, inner ones first."""
    nodes = [n for n in gather_nodes(expr) if any(s.kind != "memory" for s in sources(n))]
    largest = sorted(nodes, key=lambda node: -node.nbytes)[:_MAX_GATHERS]
    return [node for node in nodes if node.nbytes and node in largest]


def _is_slab(tile: Shape, expr: Expr, memory: TaskMemory) -> bool:
    """Tell whether a task can fill a tile in place, and write it as it is."""
    axes = zip(tile, memory.unit, expr.shape, strict=False)
    return memory.chunk == tile and all(t % u == 0 or t == n for t, u, n in axes)


def _largest(length: int, unit: int, most: int, fits: Callable[[int], bool]) -> int:
    """Return about the longest cut of an axis that fits, in whole units if one does; else 0."""
    if not fits(unit):
        unit, most = 1, min(most, unit)
    options = range(unit, max(unit, min(most, length + unit - 1)) + 1, unit)
    count = bisect.bisect(options, False, key=lambda n: not fits(min(n, length)))
    if not count:
        return 0
    even = ceil_div(length, ceil_div(length, options[count - 1]))
    return min(length, ceil_div(even, unit) * unit)

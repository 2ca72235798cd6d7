"""Plan the levels of a pyramid so that its source is read once.

A task downsamples its slab again and again, and writes each level of which the slab makes whole
chunks. The first level of which it does not is spilled to scratch. The pass that reads that spill
goes on down in the same way. Such a sweep is a *descent*.

The routes alone say where descents run, so the journal needs nothing more. Each level keeps its own
expression, by which a slab can be made alone if its files are lost after the level above is done.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._expr import tree
from draster._expr.downsampling import DownsampledSource, coarser
from draster._expr.estimate import estimate
from draster._expr.nodes import Expr, Leaf
from draster._io.folder import Folder
from draster._kernels import downsampling as kernels
from draster._regions.box import Box, Grid, Shape, ceil_div
from draster._storage.converted import ConvertedSource
from draster._storage.scratch import Intermediate
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic
from draster.scheduling.planning.budget import Budget, Need, TaskMemory, unit_of
from draster.scheduling.planning.route import Route, Router, Spill, UntiledIntermediate
from draster.scheduling.planning.slabs import samples

_SPILL_COST = 4  # for each byte, as in `slabs.py`: a write, a read, and the pages for them
_READ_AGAIN = 1.02  # the most that a slab may add to the reads, to spare a spill

Descent = tuple[int, ...]  # the numbers of its passes


class Pyramids:
    """Finds the chains of outputs in which each is the one before, downsampled."""

    def __init__(self, outputs: Sequence[tuple[Expr, Sink]]) -> None:
        self._outputs, exprs = outputs, [expr for expr, _ in outputs]
        self._levels = {
            number: expr.source
            for number, expr in enumerate(exprs)
            if isinstance(expr, Leaf) and isinstance(expr.source, DownsampledSource)
        }
        shapes = {source.finer.shape for source in self._levels.values()}
        unused: dict[Hashable, list[int]] = {}
        for number, expr in enumerate(exprs if shapes else ()):
            if expr.shape in shapes:
                unused.setdefault(_identity(expr), []).append(number)
        below = {}
        for number, source in self._levels.items():
            if above := unused.get(_identity(source.finer)):
                below[above.pop(0)] = number
        self._chains = [[number] for number in sorted(below.keys() - below.values())]
        for chain in self._chains:
            while chain[-1] in below:
                chain.append(below[chain[-1]])
        self.members = set(itertools.chain(*self._chains))

    def needs(self, scratch: Folder, budget: Budget, verify: bool) -> Iterator[Need]:
        """Yield what a task needs to make the next level too, where the budget allows that."""
        room_bytes = min(budget.memory, budget.device_memory or math.inf)
        for chain in self._chains:
            for depth, (above, below) in enumerate(itertools.pairwise(map(self._level, chain))):
                spills = [Spill((), above.expr.shape, None, scratch.remote)] if depth else []
                expr = _after(spills, above.expr, scratch)
                into = _Levels([above, _spilled(below, scratch)])
                need = TaskMemory(expr, into, verify=verify, device=budget.device).need()
                if need.least_bytes <= room_bytes:
                    yield need

    def routes(self, router: Router) -> dict[int, Route]:
        """Return the route of each output that is a level."""
        found: dict[int, Route] = {}
        for chain in self._chains:
            levels = list(map(self._level, chain))
            found.update(zip(chain, _routes(router, levels), strict=True))
        return found

    def descents(self, routes: Sequence[Route], passes: Sequence[Any]) -> list[Descent]:
        """Return the passes that share a sweep, and tell each how its slabs are made."""
        firsts = _first_passes(routes) if self._chains else []
        found: dict[int, tuple[int, ...]] = {}
        for chain in self._chains:
            start = firsts[chain[0] + 1] - 1
            for above, number in itertools.pairwise(chain):
                last, first = firsts[above + 1] - 1, firsts[number]
                source, slab = self._levels[number], passes[last].slab
                whole = all(spill.path == () for spill in routes[number].spills[:1])
                fed = whole and slab == _rounded_up(slab, source.factors, source.finer.shape)
                if fed := fed and passes[first].slab == coarser(slab, source.factors):
                    passes[first].reductions = (*passes[last].reductions, source.reduction)
                    found[start] = (*found.get(start, (start,)), first)
                if routes[number].spills or not fed:
                    start = firsts[number + 1] - 1
        return list(found.values())

    def sink(self, descent: Descent, passes: Sequence[Any]) -> Sink:
        """Return a stand-in for all that a task of this descent writes."""
        return _Levels(
            [
                _Level(p.expr, p.sink, p.reductions[-1].factors if p.reductions else ())
                for p in map(passes.__getitem__, descent)
            ]
        )

    def in_order(self, numbers: Collection[int], routes: Sequence[Route]) -> list[int]:
        """Sort the numbers of passes, with each level after the one above it."""
        firsts = _first_passes(routes) if self._chains else []
        places = {
            number: (firsts[chain[0]], depth, number)
            for chain in self._chains
            for depth, output in enumerate(chain)
            for number in range(firsts[output], firsts[output + 1])
        }
        return sorted(numbers, key=lambda number: places.get(number, (number, 0, 0)))

    def _level(self, number: int) -> _Level:
        factors = self._levels[number].factors if number in self._levels else ()
        return _Level(*self._outputs[number], factors)


def _first_passes(routes: Sequence[Route]) -> list[int]:
    return [0, *itertools.accumulate(len(route.spills) + 1 for route in routes)]


def _identity(expr: Expr) -> Hashable:
    """Return a key that is equal for expressions that do the same to the same sources."""

    def of_source(source: Source) -> Hashable:
        if isinstance(source, DownsampledSource):
            return _identity(source.finer), source.reduction
        if isinstance(source, ConvertedSource):
            return of_source(source.inner), source.dtype, repr(source.signature())
        return source

    return tree.fingerprint(expr), *map(of_source, tree.sources(expr))


class _Level(NamedTuple):
    expr: Expr
    sink: Sink
    factors: Shape  # that make it from the level above


class _Levels(Sink):
    """Stands in, while planning, for the sinks that one slab of the first level is written to."""

    def __init__(self, levels: Sequence[_Level]) -> None:
        self._levels, (first, *_) = levels, levels
        self.shape, self.dtype, self.remote = first.expr.shape, first.expr.dtype, first.sink.remote
        self.copies = sum([level.expr.size for level in levels]) / first.expr.size
        self.unit = unit_of(levels[-1].expr, levels[-1].sink)
        for below, (expr, sink, _) in itertools.pairwise(reversed(levels)):
            windows = map(operator.mul, self.unit, below.factors)
            # An extent that spans its axis is whole in the chunks of every level.
            units = map(math.lcm, windows, unit_of(expr, sink))
            self.unit = tuple(map(min, units, expr.shape))

    def write(self, box: Box, data: np.ndarray) -> None:
        raise TypeError("a stand-in takes no values")

    def overhead_bytes(self, box_bytes: int) -> int:
        size, items = self._levels[0].expr.size, box_bytes // max(1, self.dtype.itemsize)
        window = max([math.prod(level.factors) for level in self._levels[1:]])
        writing = [
            sink.overhead_bytes(ceil_div(box_bytes * expr.size, size))
            for expr, sink, _ in self._levels
        ]
        return max(kernels.overhead_bytes(window, items), *writing)

    def traffic(self, box: Box) -> Traffic:
        return self._levels[0].sink.traffic(box)


def _routes(router: Router, levels: Sequence[_Level]) -> Iterator[Route]:
    """Yield a route for each level, descent by descent."""
    spills: tuple[Spill, ...] = ()
    while levels:
        route, count = _descent(router, levels)
        yield route._replace(spills=(*spills, *route.spills))
        slab, spills = route.slab, ()
        for level in levels[1:count]:
            yield Route((), slab := coarser(slab, level.factors))
        if (levels := levels[max(count, 1) :]) and count:
            level, *lower = levels
            spills = (Spill((), coarser(slab, level.factors), None, router.scratch.remote),)
            levels = [level._replace(expr=_after(spills, level.expr, router.scratch)), *lower]


def _descent(router: Router, levels: Sequence[_Level]) -> tuple[Route, int]:
    """Return the first level's route, and how many levels its last pass writes to their sinks.

    That is 0 if a task has no room to downsample, so that the next level must be read anew.
    """
    expr, sink, _ = levels[0]
    if len(levels) == 1:
        return router.route(expr, sink), 1

    def writing(count: int) -> Sink:
        spilled = [_spilled(level, router.scratch) for level in levels[count:][:1]]
        return _Levels([*levels[:count], *spilled])

    def fits(into: Sink) -> bool:
        memory = TaskMemory(expr, into, verify=router.verify, device=router.device)
        return memory.least_bytes() <= router.task_bytes

    counts = [count for count in range(1, len(levels) + 1) if fits(writing(count))]
    if not counts:
        return router.route(expr, sink), 0
    route = router.route(expr, writing(counts[0]))
    expr = _after(route.spills, expr, router.scratch)
    search = router._search(expr, writing(counts[0]))

    def read_share(slab: Shape) -> float:
        box = samples(Grid(expr.shape, slab))[-1]
        return estimate(expr, box, search.limits).read_bytes / box.size

    # Slabs of another shape reach further down, but may be too few to keep the workers busy.
    most_read, choices = _READ_AGAIN * read_share(route.slab), []
    encode_cost = sink.encoding.codecs.encode_cost * expr.dtype.itemsize if sink.encoding else 0
    for count in counts:
        into = writing(count)
        spill_cost = sum([_SPILL_COST * level.expr.nbytes for level in levels[count:][:1]])
        most = router._search(expr, into, lean=True).max_items  # blocks may shrink for it
        for slab in _halved(_rounded_up(route.slab, into.unit, expr.shape), into.unit):
            given = (slab, count) == (route.slab, counts[0])
            if given or (math.prod(slab) <= most and read_share(slab) <= most_read):
                # The search leaves out the codec, which keeps workers waiting for the last slab.
                waiting = encode_cost * math.prod(slab) * (router.workers - 1) / 2
                choices.append((search.cost(slab) + spill_cost + waiting, -count, slab))
    _, count, slab = min(choices)
    return route._replace(slab=slab), -count


def _halved(slab: Shape, unit: Shape) -> Iterator[Shape]:
    """Yield `slab`, and smaller ones down to `unit`. The outer axes shrink first."""
    yield slab
    for axis, least in enumerate(unit):
        while slab[axis] > least:
            half = ceil_div(slab[axis], 2 * least) * least
            yield (slab := (*slab[:axis], half, *slab[axis + 1 :]))


def _after(spills: Sequence[Spill], expr: Expr, scratch: Folder) -> Expr:
    """Return what is left to evaluate of `expr` once these spills are written."""
    for spill in spills:
        node = tree.node_at(expr, spill.path)
        slab = node.shape if spill.window else spill.slab  # buckets have slabs of another array
        spilled = UntiledIntermediate(scratch, node, slab, compressed=spill.compressed)
        expr = tree.replace(expr, node, Leaf(spilled, node.metadata))
    return expr


def _spilled(level: _Level, scratch: Folder) -> _Level:
    expr, ones = level.expr, (1,) * level.expr.ndim
    files = Intermediate(scratch, expr.shape, expr.dtype, ones, ones, compressed=scratch.remote)
    return level._replace(sink=files.sink)


def _rounded_up(slab: Shape, unit: Shape, shape: Shape) -> Shape:
    return tuple(map(min, map(operator.mul, map(ceil_div, slab, unit), unit), shape))

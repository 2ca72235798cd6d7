"""Turn routes into passes, with their scratch files in place and their memory counted."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from draster._expr.blocks import Limits
from draster._expr.downsampling import Reduction
from draster._expr.encoded import copies_chunks
from draster._expr.estimate import estimate
from draster._expr.gathers import Gather, check_indices, tables_of
from draster._expr.index_tables import copied_bytes
from draster._expr.nodes import Expr, Leaf
from draster._expr.reference import through_libraries
from draster._expr.tree import map_sources, node_at, replace, sources, walk
from draster._io.folder import Folder
from draster._regions.box import Box, Grid, Shape, c_strides
from draster._storage.buckets import Buckets
from draster._storage.raw import RawSink, Run
from draster._storage.scratch import Intermediate
from draster._storage.sink import Sink
from draster._storage.source import Source
from draster.scheduling.planning.budget import (
    Budget,
    Need,
    TaskMemory,
    library_bytes,
    page_cache_bytes,
    request_cost,
)
from draster.scheduling.planning.gathers import GatherRouter
from draster.scheduling.planning.pyramids import Pyramids
from draster.scheduling.planning.route import Route, UntiledIntermediate, footprint
from draster.scheduling.planning.sharing import Family, families, with_shared_sources

_SAMPLED_SLABS = 16
_LEAST_COMPRESSED_BYTES = 2**14  # of a part: smaller ones shrink little, and swell the index
# This many tasks at once saturate storage: smaller slabs for more would only add requests.
_MAX_WORKERS = 1024
_whole = functools.lru_cache(256)(Box.whole)


class Output(NamedTuple):
    """Describes one array of a job."""

    name: str
    expr: Expr
    sink: Sink
    box: Box  # where the sink lies in the stored array
    passes_left_out: int = 0  # that come before it in the job, and are planned elsewhere


@dataclasses.dataclass
class Pass:
    """Each slab of `expr` is evaluated by one task, and written to `sink`."""

    name: str  # of the output that it works towards
    nodes: list[Expr]  # the expression, flat so that it pickles at any depth
    sink: Sink
    slab: Shape
    intermediate: Intermediate | None = None  # what `sink` belongs to, if not to the target
    reader: int = 0  # then, how many passes later it is last read
    borrows: bool = False  # its array reads the buckets of an earlier one
    limits: Limits = Limits()  # noqa: RUF009
    task_bytes: int = 0
    buffer_bytes: int = 0  # of those, for the slabs of its sweep
    early: int = 0  # how many passes before its turn it runs, to share a sweep
    written: Expr | None = None  # what `sink` holds, if it is to be verified
    reductions: tuple[Reduction, ...] = ()  # that make its slab from the first of its sweep
    raw_copy: tuple[list[Run], RawSink] | None = None  # the ends, if it copies bytes as they are

    @property
    def expr(self) -> Expr:
        return self.nodes[-1]

    @functools.cached_property
    def reference(self) -> Expr:
        """Return the same expression, with each source read by its format's own library."""
        return through_libraries(self.expr)

    @functools.cached_property
    def copies_chunks(self) -> bool:
        return copies_chunks(self.expr, self.sink.encoding)

    @property
    def grid(self) -> Grid:
        return Grid(self.expr.shape, self.slab)

    @property
    def slab_count(self) -> int:
        return self.grid.size

    @property
    def slab_bytes(self) -> int:
        return math.prod(self.slab) * self.expr.dtype.itemsize

    @property
    def written_bytes(self) -> int:
        return self.intermediate.nbytes if self.intermediate else self.expr.nbytes

    def box(self, number: int) -> Box:
        if self.slab == self.expr.shape:
            return _whole(self.slab)
        return self.grid.box(self.grid.position(number))

    def bytes_in(self, slabs: Iterable[int]) -> int:
        return sum([self.box(slab).size for slab in slabs]) * self.expr.dtype.itemsize

    def read_bytes(self) -> int:
        """Return the uncompressed bytes read, judged by a sample if there are many slabs."""
        count = self.grid.size
        numbers: Any = range(count)
        if count > _SAMPLED_SLABS:  # multiples of the golden ratio spread over every axis
            numbers = {int(i * 0.6180339887 % 1 * count) for i in range(_SAMPLED_SLABS)}
        boxes = [self.box(number) for number in numbers]
        read = sum([estimate(self.expr, box, self.limits).read_bytes for box in boxes])
        return round(read * self.expr.size / max(1, sum([box.size for box in boxes])))


class Sweep(NamedTuple):
    """Reads the data once, for one pass, or for several: views of one array, or its levels."""

    numbers: tuple[int, ...]  # of the passes
    reading: Pass  # what is read: the one pass, or the hull of the family
    family: Family | None = None

    def tasks(self, passes: Sequence[Pass]) -> Iterator[list[tuple[int, int]]]:
        """Yield for each task the numbers of its passes, each with that of its slab."""
        if self.family is None:
            yield from ([(n, slab) for n in self.numbers] for slab in range(self.reading.grid.size))
            return
        grids = [passes[number].grid for number in self.numbers]
        for box in self.reading.grid.boxes():
            starts = [self.family.box_of(n, box).start for n in range(len(grids))]
            yield [(n, _number(g, s)) for n, g, s in zip(self.numbers, grids, starts, strict=True)]


def _number(grid: Grid, start: Shape) -> int:
    axes = zip(start, grid.cell, c_strides(grid.counts), strict=True)
    return sum([index // extent * stride for index, extent, stride in axes])


class Schedule(NamedTuple):
    routes: list[Route]  # one for each output
    passes: list[Pass]  # in order
    sweeps: list[Sweep]
    slots: int  # tasks at once in each process


def schedule(
    outputs: Sequence[Output],
    scratch: Folder,
    budget: Budget,
    *,
    verify: bool,
    routes: list[Route] | None = None,
) -> Schedule:
    """Plan every output. Given the `routes` of an unfinished job, fit those to the budget."""
    cost = request_cost(sum([output.expr.nbytes for output in outputs]))
    pyramids = Pyramids([(output.expr, output.sink) for output in outputs])
    device, exprs = budget.device, with_shared_sources([output.expr for output in outputs])
    outputs = [output._replace(expr=expr) for output, expr in zip(outputs, exprs, strict=True)]
    check_indices(exprs)
    cause = "for the slabs that this job was begun with"
    extra_bytes = library_bytes(exprs, budget) if verify else 0
    extra_bytes += min(sum(map(copied_bytes, tables_of(exprs))), budget.memory // 8)
    slots = task_bytes = 0
    if routes is None:
        cause = "to hold a source chunk and a target chunk or shard"
        needs = [TaskMemory(o.expr, o.sink, verify=verify, device=device).need() for o in outputs]
        needs += pyramids.needs(scratch, budget, verify)
        slots, task_bytes = budget.share(Need.of_all(needs), cause, extra_bytes)
        workers = min(slots * budget.processes, _MAX_WORKERS)
        cache_bytes = page_cache_bytes() if budget.local else 0
        router = GatherRouter(scratch, task_bytes, workers, cost, verify, device, cache_bytes)
        levels = pyramids.routes(router)
        others = {n: (o.name, o.expr, o.sink) for n, o in enumerate(outputs) if n not in levels}
        joint = levels | router.sharing_buckets(others)
        routes = [joint.get(n) or router.route(o.expr, o.sink) for n, o in enumerate(outputs)]
        for numbers, count in itertools.product(families(exprs), (0, 1)):
            numbers = [n for n in numbers if n not in levels and not routes[n].has_buckets]
            if len(numbers := [n for n in numbers if len(routes[n].spills) == count]) > 1:
                family, sinks = (
                    Family([exprs[n] for n in numbers]),
                    [outputs[n].sink for n in numbers],
                )
                shared = router.shared(family, sinks, [routes[n] for n in numbers])
                for number, route in zip(numbers, shared, strict=True):
                    routes[number] = route

    passes: list[Pass] = []
    tiled = []
    lent: dict[str, _Lent] = {}
    for output, route in zip(outputs, routes, strict=True):
        own = _passes(output, route, scratch, len(passes), lent)
        files = [p.intermediate for p in own if p.intermediate]
        spills = [
            spill._replace(tile=made.tile, compressed=made.compressed)
            for spill, made in zip(route.spills, files, strict=True)
        ]
        tiled.append(route._replace(spills=tuple(spills)))
        passes += own

    def memory(pass_: Pass, copies: float = 1) -> TaskMemory:
        spills = pass_.intermediate is not None
        return TaskMemory(
            pass_.expr, pass_.sink, verify=verify, device=device, copies=copies, spills=spills
        )

    memories = list(map(memory, passes))
    descents = pyramids.descents(routes, passes)
    for descent in descents:
        sink = pyramids.sink(descent, passes)
        memories[descent[0]] = memory(dataclasses.replace(passes[descent[0]], sink=sink))
    # A lower level is made from its descent's first slab, and so reads nothing.
    reading = [(m, p.slab) for m, p in zip(memories, passes, strict=True) if not p.reductions]
    if not slots or any(each.least_bytes(slab) > task_bytes for each, slab in reading):
        needs = [each.need(slab) for each, slab in reading]
        slots, task_bytes = budget.share(Need.of_all(needs), cause, extra_bytes)
    sweeps = {number: Sweep((number,), pass_) for number, pass_ in enumerate(passes)}
    descending = set(itertools.chain(*descents))
    for sweep in _shared_sweeps(passes):
        assert sweep.family is not None
        if not descending.isdisjoint(sweep.numbers):
            continue
        together = {
            n: memory(passes[n], sweep.family.copies(i)) for i, n in enumerate(sweep.numbers)
        }
        if all(each.least_bytes(passes[n].slab) <= task_bytes for n, each in together.items()):
            for number, each in together.items():
                memories[number], passes[number].early = each, number - sweep.numbers[0]
                del sweeps[number]
            sweeps[sweep.numbers[0]] = sweep
    for sweep in sweeps.values():
        limits = min([memories[n].limits(task_bytes, cost, passes[n].slab) for n in sweep.numbers])
        buffer_bytes = sum([passes[number].slab_bytes for number in sweep.numbers])
        for number in sweep.numbers:
            pass_ = passes[number]
            pass_.limits, pass_.buffer_bytes = limits, buffer_bytes
            pass_.task_bytes = memories[number].bytes_for(pass_.slab, limits) + extra_bytes
    for first, *later in descents:
        sweeps[first] = Sweep((first, *later), passes[first])
        for number in later:
            passes[number].early = number - first
            passes[number].task_bytes = passes[first].task_bytes
            del sweeps[number]
    return Schedule(tiled, passes, [sweeps[n] for n in pyramids.in_order(sweeps, routes)], slots)


def _shared_sweeps(passes: Sequence[Pass]) -> Iterator[Sweep]:
    """Yield the groups of first passes whose slabs are cut at the same places of one array."""
    counts = collections.Counter(pass_.name for pass_ in passes)
    for numbers, count in itertools.product(families([p.expr for p in passes]), (1, 2)):
        numbers = [n for n in numbers if counts[passes[n].name] == count]
        numbers = [n for n in numbers if count == 1 or passes[n].intermediate]
        numbers = [n for n in numbers if not passes[n].borrows]
        if len(numbers) > 1:
            family, slabs = (
                Family([passes[n].expr for n in numbers]),
                [passes[n].slab for n in numbers],
            )
            if family.slabs_in(slab := family.common_multiple(slabs)) == slabs:
                hull = dataclasses.replace(passes[numbers[0]], nodes=walk(family.hull), slab=slab)
                yield Sweep(tuple(numbers), hull, family)


class _Lent(NamedTuple):
    """The buckets that an array has filled, which later ones may read too."""

    gather: Gather
    source: Source
    writer: Pass
    number: int  # of that pass


def _passes(
    output: Output, route: Route, scratch: Folder, count: int, lent: dict[str, _Lent]
) -> list[Pass]:
    """Return the passes of one array, which come after `count` others."""
    expr, spills = output.expr, route.spills
    folders = [scratch.child(str(count + output.passes_left_out + n)) for n in range(len(spills))]
    if route.loan:
        loan, node = lent[route.loan.owner], node_at(expr, route.loan.path)
        expr = replace(expr, node, loan.gather.reading(node, loan.source))
    # A tile is what one slab of the reading pass needs, so every pass is laid out before any tile.
    exprs: list[Expr] = []
    slabs = [*(spill.slab for spill in spills), route.slab]
    stand_ins: list[Source] = []
    buckets: dict[int, tuple[Gather, Buckets]] = {}
    for number, spill in enumerate(spills):
        node = node_at(expr, spill.path)
        if not spill.window:
            exprs.append(node)
            stand_ins.append(UntiledIntermediate(scratch, node, spill.slab))
            expr = replace(expr, node, Leaf(stand_ins[-1], node.metadata))
            continue
        gather, wider = buckets[number - 1] if spill.level else (Gather(node, spill.window), None)
        assert spill.tile is not None
        level = gather.buckets(folders[number], spill.slab, spill.tile, wider)
        buckets[number], slabs[number] = (gather, level), level.sink.unit
        exprs.append(gather.input_of(level))
        stand_ins.append(level.source)
        if level.merged:
            stand_ins[number - 1] = level.merged
        if not any(later.level for later in spills[number + 1 :][:1]):
            expr = replace(expr, node, gather.reading(node, level.source))
    exprs.append(expr)
    readers = {id(s): n for n, expr in enumerate(exprs) for s in sources(expr)} if exprs[1:] else {}

    passes = []
    real: dict[Source, Source] = {}
    for number, (expr, slab) in enumerate(zip(exprs, slabs, strict=True)):
        nodes = walk(map_sources(expr, real.get) if real else expr)
        if number == len(stand_ins):
            passes.append(Pass(output.name, nodes, output.sink, slab))
            break
        stand_in = stand_ins[number]
        reader = readers[id(stand_in)]
        if number in buckets:
            gather, level = buckets[number]
            passes.append(Pass(output.name, nodes, level.sink, slab, level, reader - number))
            lent[output.name] = _Lent(gather, level.source, passes[-1], count + number)
            continue
        spill = spills[number]
        tile = spill.tile or footprint(exprs[reader], slabs[reader], stand_in)
        part_bytes = math.prod(map(min, slab, tile)) * expr.dtype.itemsize
        compressed = spill.compressed and bool(spill.tile or part_bytes >= _LEAST_COMPRESSED_BYTES)
        layout = expr.shape, expr.dtype, slab, tile
        files = Intermediate(folders[number], *layout, compressed=compressed)
        real[stand_in] = files.source
        passes.append(Pass(output.name, nodes, files.sink, slab, files, reader - number))
    if route.loan:
        loan.writer.reader = count + readers.get(id(loan.source), 0) - loan.number
        for pass_ in passes:
            pass_.borrows = True
    return passes

"""Plan the small arrays of a large group without a search: each is one slab of one pass."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from draster._collector import collector_paused
from draster._expr.blocks import Limits
from draster._expr.nodes import Affine, Concat, Expr, Leaf
from draster._expr.tree import sources, walk
from draster._io.folder import Folder
from draster._storage.joined import JoinedSource
from draster._storage.raw import RawSink, RawSource, Run
from draster._storage.source import Source
from draster.scheduling.planning.budget import Budget, Need, TaskMemory, library_bytes
from draster.scheduling.planning.passes import Output, Pass, Schedule, Sweep, schedule
from draster.scheduling.planning.pyramids import Pyramids
from draster.scheduling.planning.route import Route

_MANY = 32  # with fewer arrays, a search and a task for each take no time to speak of
_SMALL_BYTES = 2**20  # of the array, and of its sources together; a batch's if they are raw
_LOW = 4  # the height of an expression that is too simple to need an intermediate
_LIMITS = Limits(_SMALL_BYTES, 2**10)
BATCH_BYTES = 2**22  # of the small arrays that share a task


@dataclasses.dataclass
class SmallPass(Pass):
    """A whole array, which shares its task with others."""

    slab_count = 1
    group: int | None = None  # the same for arrays that are filled together, from one read

    def bytes_in(self, slabs: Iterable[int]) -> int:
        return self.slab_bytes if list(slabs) else 0

    def read_bytes(self) -> int:
        return self.slab_bytes if self._reads_itself() else super().read_bytes()

    def _reads_itself(self) -> bool:
        return len(self.nodes) == 1 or self.group is not None or bool(self.raw_copy)


def group_of(pass_: Pass, default: int) -> int:
    return pass_.group if isinstance(pass_, SmallPass) and pass_.group is not None else default


def _runs(expr: Expr) -> list[Run] | None:
    """Return the runs of raw files that make an array, if it is joined from ranges of rows."""
    if type(expr) is Leaf:
        if type(expr.source) is RawSource:
            return [Run(expr.source, expr.source.offset, expr.nbytes)]
        joined = expr.source.members if type(expr.source) is JoinedSource else ()
        parts: Sequence[Expr] = [Leaf(member, expr.metadata) for member in joined]
    elif type(expr) is Affine and type(leaf := expr.children[0]) is Leaf:
        source, rows = leaf.source, enumerate(zip(expr.shape, expr.moves, strict=True))
        if type(source) is not RawSource or not expr.ndim == leaf.ndim > 0:
            return None
        if expr.shape[1:] != leaf.shape[1:] or any(n > 1 and m != (a, 1) for a, (n, m) in rows):
            return None
        return [Run(source, source.offset + expr.origin[0] * source.strides[0], expr.nbytes)]
    else:
        parts = expr.children if type(expr) is Concat and expr.axis == 0 else ()
    found = list(map(_runs, parts))
    return [run for runs in found for run in runs or ()] if found and all(found) else None


def schedule_group(
    outputs: Sequence[Output],
    scratch: Folder,
    budget: Budget,
    *,
    verify: bool,
    routes: list[Route] | None = None,
) -> Schedule:
    """Do as `schedule`, which is left with the arrays that are not small."""
    small = _small_passes(outputs, budget, verify, routes)
    if len(small) < _MANY:
        return schedule(outputs, scratch, budget, verify=verify, routes=routes)

    others = [index for index in range(len(outputs)) if index not in small]
    rest = schedule(
        [outputs[index]._replace(passes_left_out=index - n) for n, index in enumerate(others)],
        scratch,
        budget,
        verify=verify,
        routes=routes and [routes[index] for index in others],
    )
    return _merged(small, rest)


@collector_paused()
def _small_passes(
    outputs: Sequence[Output], budget: Budget, verify: bool, routes: list[Route] | None
) -> dict[int, SmallPass]:
    small = {}
    if len(outputs) >= _MANY and budget.device == "cpu" and budget.memory > BATCH_BYTES:
        _, task_bytes = budget.share(Need(1, 1), "")
        levels = Pyramids([(output.expr, output.sink) for output in outputs]).members
        for index, output in enumerate(outputs):
            whole = routes is None or routes[index] == Route((), output.expr.shape)
            if (
                whole
                and index not in levels
                and (found := _small(output, budget, verify))
                and found.task_bytes <= task_bytes
            ):
                small[index] = found
        small = {n: p for n, p in _grouped(small).items() if p.task_bytes <= task_bytes}
    return small


def _grouped(small: dict[int, SmallPass]) -> dict[int, SmallPass]:
    """Mark the arrays that share their sources. Leave out those that no batch can hold together."""
    users = collections.defaultdict(list)
    for index, pass_ in small.items():
        users[tuple(sources(pass_.expr))].append(index)
    for read, indexes in users.items():
        if len(indexes) == 1 or any(source.kind != "stored" for source in read):
            continue
        copies = [small[index].raw_copy for index in indexes]
        places = sorted([(id(r.source), *r[1:]) for ends in copies if ends for r in ends[0]])
        pairs = itertools.pairwise(places)
        if all(copies) and all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairs):
            continue  # each reads its own bytes
        fit = sum([small[index].slab_bytes for index in indexes]) <= BATCH_BYTES
        for index in indexes:
            if fit and _stored_bytes(read) <= BATCH_BYTES:
                small[index].group, small[index].raw_copy = indexes[0], None
                small[index].task_bytes += _evaluating_bytes(small[index]) if any(copies) else 0
            elif not fit:
                del small[index]
    return small


def _stored_bytes(read: Iterable[Source]) -> int:
    return sum([math.prod(source.shape) * source.dtype.itemsize for source in read])


def _evaluating_bytes(pass_: Pass, *, verify: bool = False) -> int:
    return TaskMemory(pass_.expr, pass_.sink, verify=verify).task_bytes(pass_.expr.size, _LIMITS)


@collector_paused()
def _merged(small: Mapping[int, SmallPass], rest: Schedule) -> Schedule:
    """Put the passes in the order of the arrays, which is how the journal numbers them."""
    whole = {slab: Route((), slab) for slab in {pass_.slab for pass_ in small.values()}}
    merged, places, rest_routes = Schedule([], [], [], rest.slots), [], iter(rest.routes)
    for index in range(len(small) + len(rest.routes)):
        if pass_ := small.get(index):
            merged.routes.append(whole[pass_.slab])
            merged.sweeps.append(Sweep((len(merged.passes),), pass_))
            merged.passes.append(pass_)
            continue
        merged.routes.append(route := next(rest_routes))
        for _ in range(len(route.spills) + 1):
            places.append(len(merged.passes))
            merged.passes.append(rest.passes[len(places) - 1])
    for number, moved in enumerate(rest.passes):
        moved.reader = places[number + moved.reader] - places[number]
    for sweep in rest.sweeps:
        numbers = tuple([places[number] for number in sweep.numbers])
        merged.sweeps.append(sweep._replace(numbers=numbers))
        for number in numbers:
            merged.passes[number].early = number - numbers[0]
    return merged


def _small(output: Output, budget: Budget, verify: bool) -> SmallPass | None:
    expr = output.expr
    if not 0 < expr.nbytes <= BATCH_BYTES or expr.height > _LOW:
        return None
    pass_ = SmallPass(output.name, walk(expr), output.sink, expr.shape, limits=_LIMITS)
    pass_.buffer_bytes = pass_.task_bytes = BATCH_BYTES
    if type(output.sink) is RawSink and (runs := _runs(expr)):
        pass_.raw_copy = runs, output.sink
        pass_.task_bytes += max([run.source.overhead_bytes(BATCH_BYTES) for run in runs])
        if not verify:
            return pass_
    read = sources(expr)
    if any(source.kind == "dask" or source.device != "cpu" for source in read):
        return None
    raw = type(output.sink) is RawSink and all(s.ranged and not s.compressed for s in read)
    if max(expr.nbytes, _stored_bytes(read)) > (BATCH_BYTES if raw else _SMALL_BYTES):
        return None
    pass_.task_bytes += _evaluating_bytes(pass_, verify=verify)
    pass_.task_bytes += library_bytes([expr], budget) if verify else 0
    return pass_

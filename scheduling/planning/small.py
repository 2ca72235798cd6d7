"""Plan the small arrays of a large group without a search: each is one slab of one pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from draster._collector import collector_paused
from draster._expr.blocks import Limits
from draster._expr.nodes import Leaf
from draster._expr.tree import sources, walk
from draster._io.folder import Folder
from draster._regions.box import Box
from draster._storage.raw import RawSink, RawSource
from draster.scheduling.planning.budget import Budget, Need, TaskMemory, library_bytes
from draster.scheduling.planning.passes import Output, Pass, Schedule, Sweep, schedule
from draster.scheduling.planning.pyramids import Pyramids
from draster.scheduling.planning.route import Route

_MANY = 32  # with fewer arrays, a search and a task for each take no time to speak of
_SMALL_BYTES = 2**20  # of the array, and of its sources together
_LOW = 4  # the height of an expression that is too simple to need an intermediate
_LIMITS = Limits(_SMALL_BYTES, 2**10)
BATCH_BYTES = 2**22  # of the small arrays that share a task


class SmallPass(Pass):
    """A whole array, which shares its task with others."""

    slab_count = 1

    def box(self, number: int) -> Box:
        return Box.whole(self.slab)

    def bytes_in(self, slabs: Iterable[int]) -> int:
        return self.slab_bytes if list(slabs) else 0

    def read_bytes(self) -> int:
        return self.slab_bytes if len(self.nodes) == 1 else super().read_bytes()


def raw_copy(pass_: Pass) -> tuple[RawSource, RawSink] | None:
    """Return the two ends of a pass that only copies one run of bytes."""
    expr, sink = pass_.expr, pass_.sink
    if type(expr) is Leaf and type(expr.source) is RawSource and type(sink) is RawSink:
        return expr.source, sink
    return None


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
    return small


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
    for sweep in rest.sweeps:
        numbers = tuple([places[number] for number in sweep.numbers])
        merged.sweeps.append(sweep._replace(numbers=numbers))
        for number in numbers:
            merged.passes[number].early = number - numbers[0]
    return merged


def _small(output: Output, budget: Budget, verify: bool) -> SmallPass | None:
    expr = output.expr
    if not 0 < expr.nbytes <= _SMALL_BYTES or expr.height > _LOW:
        return None
    pass_ = SmallPass(output.name, walk(expr), output.sink, expr.shape, limits=_LIMITS)
    pass_.buffer_bytes = BATCH_BYTES
    if not verify and (ends := raw_copy(pass_)):
        pass_.task_bytes = BATCH_BYTES + ends[0].overhead_bytes(BATCH_BYTES)
        return pass_
    read = sources(expr)
    if any(source.kind == "dask" or source.device != "cpu" for source in read):
        return None
    if sum([math.prod(source.shape) * source.dtype.itemsize for source in read]) > _SMALL_BYTES:
        return None
    memory = TaskMemory(expr, output.sink, verify=verify)
    overhead_bytes = read[0].overhead_bytes(BATCH_BYTES) if raw_copy(pass_) else 0
    overhead_bytes += library_bytes([expr], budget) if verify else 0
    pass_.task_bytes = BATCH_BYTES + overhead_bytes + memory.task_bytes(expr.size, _LIMITS)
    return pass_

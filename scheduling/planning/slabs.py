"""Choose the shape of one pass's slabs. Costs count bytes, as in `_expr/blocks.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from draster._expr.blocks import Limits
from draster._expr.estimate import estimate
from draster._expr.nodes import Expr
from draster._regions.box import Box, Grid, Shape, ceil_div, contiguous_cell

# Relative to reading a byte from the page cache; set by benchmarks/out_of_core.py.
WRITE_COST = 2.0
_UNCACHED_COST = 0.5  # for each byte of a slab that outgrows the processor's cache
_CACHE_BYTES = 8 * 2**20
_TASK_COST = 4 * 2**20
_TASKS_FOR_A_WORKER = 16  # enough for all to finish at nearly the same time
_MANY_TASKS_BYTES = 2**37  # beyond this, slabs grow with the array, to keep the graph small


class Choice(NamedTuple):
    cost: float
    slab: Shape


@dataclass
class SlabSearch:
    """Grows a slab from one write unit, always along the axis that lowers the cost most."""

    expr: Expr
    unit: Shape
    max_items: int
    limits: Limits
    workers: int  # tasks that run at once, in all processes
    write_cost: Callable[[Box], float]
    transfer_cost: float = 0  # for each byte read, besides what `estimate` counts
    in_place: Shape | None = None  # a slab that fits, even if it is larger than `max_items`
    buffered: bool = True  # slabs pass through a buffer, and are not filled in the result itself

    def __post_init__(self) -> None:
        self._costs: dict[Shape, float] = {}
        # Enough to make slabs grow, but never so much that it outweighs reading the data again.
        least = max(_TASK_COST, 4 * self.limits.cached_bytes)  # more on a GPU
        # A GPU runs the kernels of about half of them at once, so fewer idle at the end.
        self._ending = ceil_div(self.workers, 2) if least > _TASK_COST else self.workers
        self._task_cost = min(
            max(least, _TASK_COST * self.expr.nbytes / _MANY_TASKS_BYTES),
            self.max_items * self.expr.dtype.itemsize / 4,
        )

    def best(self) -> Choice:
        shape = self.expr.shape
        if self.expr.size <= self.max_items and self.expr.nbytes <= _TASK_COST:
            whole = tuple([extent or 1 for extent in shape])
            return Choice(self.cost(whole), whole)
        # Growing by steps can miss the shapes that only pay once they are complete.
        choices = list(map(self._grown, self._starts()))
        for cell in (self._contiguous(_CACHE_BYTES), self._contiguous(math.inf)):
            if math.prod(cell) <= self.max_items:
                choices.append(Choice(self.cost(cell), cell))
        best = self._grown(min(choices).slab)
        if self.in_place and math.prod(self.in_place) > self.max_items:
            return min(best, Choice(self.cost(self.in_place), self.in_place))
        return best

    def cost(self, slab: Shape) -> float:
        """Return the cost of the whole pass, judged by sample slabs."""
        if slab not in self._costs:
            grid = Grid(self.expr.shape, slab)
            boxes = samples(grid)
            each = 0.0
            for box in boxes:
                found = estimate(self.expr, box, self.limits)
                each += found.cost + self.transfer_cost * found.read_bytes + self.write_cost(box)
            work = grid.size * each / max(1, len(boxes))
            cache_bytes = max(_CACHE_BYTES, 8 * self.limits.cached_bytes)  # more on a GPU
            if self.buffered and math.prod(slab) * self.expr.dtype.itemsize > cache_bytes:
                work += _UNCACHED_COST * self.expr.nbytes
            # Workers idle while the last slabs finish.
            tasks = max(1, grid.size)
            idle = max(1 + (self._ending - 1) / 2 / tasks, self.workers / tasks)
            self._costs[slab] = work * idle + grid.size * self._task_cost
        return self._costs[slab]

    def _starts(self) -> list[Shape]:
        """Return the slabs to grow from."""
        metadata = self.expr.metadata
        for cell in filter(None, (metadata.shards, metadata.chunks)):
            # A slab that is small already, and reads nothing twice, gains nothing by a cut.
            items = math.prod(slab := self._whole_in(cell))
            small = items * self.expr.dtype.itemsize <= self._task_cost
            if small and items * _TASKS_FOR_A_WORKER * self.workers <= self.expr.size:
                return [slab]
        fits = math.prod(self._aligned) <= self.max_items
        return [self.unit, self._aligned if fits else self._balanced()]

    @functools.cached_property
    def _aligned(self) -> Shape:
        return self._whole_in(self.expr.metadata.chunks or self.unit)

    def _whole_in(self, cell: Shape) -> Shape:
        """Return the smallest slab that is whole in both the target's chunks and these cells."""
        return tuple(map(min, map(math.lcm, self.unit, cell), self.expr.shape))

    def _balanced(self) -> Shape:
        """Return a large slab that takes a like share of `_aligned` along each axis.

        Growing can spend all the room on one axis, where a chunk has blocks along another.
        """
        slab = list(self.unit)
        while slab and 2 * math.prod(slab) <= self.max_items:
            axis = min(reversed(range(len(slab))), key=lambda a: slab[a] / self._aligned[a])
            if 2 * slab[axis] > self._aligned[axis]:
                break
            slab[axis] *= 2
        return tuple(slab)

    def _contiguous(self, nbytes: float) -> Shape:
        items = int(min(self.max_items, nbytes / max(1, self.expr.dtype.itemsize)))
        cell = contiguous_cell(self.expr.shape, items)
        triples = zip(cell, self.unit, self.expr.shape, strict=True)
        return tuple([c if c == n else max(u, c - c % u) for c, u, n in triples])

    def _grown(self, slab: Shape) -> Choice:
        best = Choice(self.cost(slab), slab)
        setbacks = 0
        while setbacks < 2 and (larger := list(self._larger(slab))):
            slab = min(larger, key=functools.partial(self._slope, slab))
            setbacks = 0 if self.cost(slab) < 0.99 * best.cost else setbacks + 1
            best = min(best, Choice(self.cost(slab), slab))
        return best

    def _slope(self, slab: Shape, larger: Shape) -> float:
        growth = math.prod(larger) / math.prod(slab)
        return math.log(self.cost(larger) / self.cost(slab)) / math.log(growth)

    def _larger(self, slab: Shape) -> Iterator[Shape]:
        """Yield for each axis a next extent that cuts it evenly, and one that follows chunks."""
        items = math.prod(slab)
        room = self.max_items / items
        factor = 16 if room > 2**14 else 4 if room > 2**6 else 2
        for axis in reversed(range(len(slab))):
            extent, unit, length = slab[axis], self.unit[axis], self.expr.shape[axis]
            most = self.max_items // (items // extent)
            reach = min(extent * factor, most)
            if reach >= length:
                extents = {length}
            else:
                even = ceil_div(length, ceil_div(length, reach - reach % unit))
                aligned = self._aligned[axis]
                extents = {ceil_div(even, unit) * unit, max(aligned, reach - reach % aligned)}
            for new in sorted(extents):
                if extent < new <= most:
                    yield (*slab[:axis], min(new, length), *slab[axis + 1 :])


def samples(grid: Grid) -> list[Box]:
    """Return one or two slabs from inside the grid, away from its ragged edges."""
    if not grid.size:
        return []
    middle = tuple([(count - 1) // 2 for count in grid.counts])
    other = tuple([max(0, (count - 2) * 4 // 5) for count in grid.counts])
    return [grid.box(position) for position in dict.fromkeys([middle, other])]

"""Find views of one stored array whose slabs can be filled together, from one read.

Four column ranges of a (rows, columns) array have the same rows. If their slabs are cut along the
rows alone, and at the same places, one task can decode each source chunk once for all four.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from draster._expr import build, tree
from draster._expr.gathers import as_view
from draster._expr.nodes import Expr, Move
from draster._regions.box import Box, Shape
from draster._storage.converted import fingerprints, innermost
from draster._storage.source import Source


def with_shared_sources(exprs: Sequence[Expr]) -> list[Expr]:
    """Return the expressions with one source for each array that was opened or cast repeatedly."""
    alike: dict[object, dict[Source, None]] = collections.defaultdict(dict)
    for expr in exprs if len(exprs) > 1 else ():
        for source in tree.sources(expr):
            if source.kind == "stored" and source.locations:
                alike[source.label, source.opened_as, source.shape, source.dtype][source] = None
    twins = [source for group in alike.values() if len(group) > 1 for source in group]
    # Several conversions of one source need no look at its files.
    stored = {innermost(source) for source in twins}
    names = fingerprints(twins, dict.fromkeys(stored, "") if len(stored) == 1 else None)
    first: dict[str, Source] = {}
    shared = {s: first.setdefault(d, s) for s, d in zip(twins, names, strict=True)}
    return [tree.map_sources(expr, shared.get) if twins else expr for expr in exprs]


def families(exprs: Sequence[Expr]) -> list[list[int]]:
    """Return the numbers of the expressions, for each stored array that several are views of."""
    by_sources = collections.defaultdict(list)
    for number, expr in enumerate(exprs if len(exprs) > 1 else ()):
        if expr.size and all(source.kind == "stored" for source in tree.sources(expr)):
            by_sources[tuple(tree.sources(expr))].append(number)
    found = collections.defaultdict(list)
    for sources, numbers in by_sources.items():
        for number in numbers if len(numbers) > 1 else ():
            found[sources, tree.fingerprint(as_view(exprs[number]).children[0])].append(number)
    return [numbers for numbers in found.values() if len(numbers) > 1]


class Family:
    """Views of one array. `hull` is the part of the array that holds them all.

    An axis of the hull is shared if every view has it too, with the same start, step and length.
    """

    def __init__(self, exprs: Sequence[Expr]) -> None:
        self.exprs, views = exprs, list(map(as_view, exprs))
        base = views[0].children[0]
        # For each view: from each shared axis of the hull to its own axis.
        self.axes: list[dict[int, int]] = [{} for _ in views]
        ranges = []
        for axis in range(base.ndim):
            moving = [
                [k for k, m in enumerate(v.moves) if m.step and m.axis == axis] for v in views
            ]
            walks = [
                (view.origin[axis], tuple([(view.moves[k].step, view.shape[k]) for k in own]))
                for view, own in zip(views, moving, strict=True)
            ]
            if len(set(walks)) == 1 and len(moving[0]) == 1:
                start, ((step, length),) = walks[0]
                ranges.append(range(start, start + step * length, step))
                for axes, (own_axis,) in zip(self.axes, moving, strict=True):
                    axes[axis] = own_axis
                continue
            ends = [
                start + sum([end(0, step * (length - 1)) for step, length in steps])
                for start, steps in walks
                for end in (min, max)
            ]
            ranges.append(range(min(ends), max(ends) + 1))
        moves = [Move(axis, positions.step) for axis, positions in enumerate(ranges)]
        origin = tuple([positions.start for positions in ranges])
        self.hull = build.view(base, tuple(map(len, ranges)), origin, moves)

    def copies(self, number: int) -> float:
        """Return the size of all the slabs of a task, over that of this view's."""
        return sum([expr.size for expr in self.exprs]) / self.exprs[number].size

    def box_of(self, number: int, box: Box) -> Box:
        """Return the box of a view that lies in a box of the hull."""
        start, stop = [0] * self.exprs[number].ndim, list(self.exprs[number].shape)
        for axis, own in self.axes[number].items():
            start[own], stop[own] = box.start[axis], box.stop[axis]
        return Box(tuple(start), tuple(stop))

    def common_multiple(self, cells: Sequence[Shape]) -> Shape:
        """Return the smallest slab of the hull that holds whole cells of every view."""
        slab = list(self.hull.shape)
        for axis in self.axes[0]:
            extents = [cell[axes[axis]] for cell, axes in zip(cells, self.axes, strict=True)]
            slab[axis] = min(math.lcm(*extents), slab[axis])
        return tuple(slab)

    def slabs_in(self, slab: Shape) -> list[Shape]:
        return [self.box_of(number, Box.whole(slab)).shape for number in range(len(self.exprs))]

"""Work with irregular chunk grids, and carry them through an expression.

A grid is given by its bounds: dask's chunks (3, 3, 1) along an axis have the bounds (0, 3, 6, 7).
A cell is one box of a grid.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from draster._expr.nodes import Affine, Concat, Expr, Leaf, Reshape, Take, axis_groups
from draster._expr.tree import walk
from draster._regions.box import Box, Shape, c_strides, contiguous_cell
from draster._storage.source import Source

Cuts = tuple[int, ...]
Bounds = tuple[Cuts, ...]
Partial = list[Cuts | None]  # None where any cuts do equally well

_SAMPLES = 4
_FEW_CELLS = 8


def cuts(positions: Iterable[int], length: int) -> Cuts:
    return (0, *sorted({at for at in positions if 0 < at < length}), length)


def every(extent: int, length: int) -> Cuts:
    return (*range(0, length, max(1, extent)), length)


def regular(shape: Shape, cell: Shape) -> Bounds:
    return tuple(map(every, cell, shape))


def from_chunks(chunks: Sequence[Sequence[int]]) -> Bounds:
    """Return the bounds of dask's chunks, leaving out those of length zero."""
    return tuple([cuts(itertools.accumulate(map(int, along)), sum(along)) for along in chunks])


def to_chunks(bounds: Bounds) -> tuple[Shape, ...]:
    return tuple([tuple(map(operator.sub, along[1:], along)) for along in bounds])


def widest(along: Cuts) -> int:
    return max(1, *map(operator.sub, along[1:], along))


def largest_cell(bounds: Bounds) -> int:
    return math.prod(map(widest, bounds))


def counts(bounds: Bounds) -> Shape:
    return tuple([len(along) - 1 for along in bounds])


def count(bounds: Bounds) -> int:
    return math.prod(counts(bounds))


def union(a: Bounds, b: Bounds) -> Bounds:
    return tuple([cuts(x + y, x[-1]) for x, y in zip(a, b, strict=True)])


def thinned(along: Cuts, factor: int) -> Cuts:
    """Merge each `factor` cells into one."""
    return (*along[:-1:factor], along[-1])


def spanned(along: Cuts, low: int, high: int) -> range:
    """Return the cells that hold the positions `low` to `high`, both included."""
    return range(bisect.bisect(along, low) - 1, bisect.bisect(along, high))


def first_beyond(bound: Any, start: int, step: int) -> Any:
    """Return the first `i` for which `start + i * step` has crossed each bound."""
    return -((start - bound) // step) if step > 0 else (start - bound) // -step + 1


def box_at(bounds: Bounds, position: Sequence[int]) -> Box:
    pairs = list(zip(bounds, position, strict=True))
    return Box(tuple([e[i] for e, i in pairs]), tuple([e[i + 1] for e, i in pairs]))


def positions(bounds: Bounds) -> Iterator[Shape]:
    return itertools.product(*map(range, counts(bounds)))


def sample_boxes(bounds: Bounds) -> list[Box]:
    """Pick a few cells, spread over every axis by multiples of the golden ratio."""
    chosen = {
        tuple([int((0.5 + 0.618034 * i * (a + 1)) % 1 * n) for a, n in enumerate(counts(bounds))])
        for i in range(_SAMPLES)
    }
    return [box_at(bounds, position) for position in sorted(chosen)]


def coarsened(
    bounds: Bounds, items: int, cost: Callable[[Bounds], float], enough: float = 0
) -> Bounds:
    """Merge cells in pairs, along the best axis, while they fit in `items` and the cost falls."""
    current = cost(bounds)
    while current > enough:
        options = [
            (*bounds[:axis], thinned(along, 2), *bounds[axis + 1 :])
            for axis, along in reversed(list(enumerate(bounds)))
            if len(along) > 2
        ]
        costs = [(cost(option), option) for option in options if largest_cell(option) <= items]
        lowest, best = min(costs, key=operator.itemgetter(0), default=(current, bounds))
        if lowest > 0.9 * current:
            break
        current, bounds = lowest, best
    return bounds


def inherited(expr: Expr, of_source: Callable[[Source], Bounds | None], items: int) -> Bounds:
    """Return the grid in which each cell comes from as few of the sources' cells as can be.

    Where no source decides, as along a broadcast axis, cells grow to `items`.
    """
    known: dict[int, Partial] = {}
    for node in walk(expr):
        below = [known[id(child)] for child in node.children]
        partial: Partial = [None] * node.ndim
        if isinstance(node, Leaf):
            partial = list(of_source(node.source) or partial)
        elif isinstance(node, Affine):
            partial = _viewed(node, below[0])
        elif isinstance(node, Reshape):
            old, tiled = node.children[0].shape, tiles(node)
            partial = [every(1, old[a]) if a in tiled else c for a, c in enumerate(below[0])]
            partial = _reshaped(partial, old, node.shape)
        elif isinstance(node, Concat):
            partial = _joined(node, below)
        elif isinstance(node, Take):
            indexed = node.indices.shape[1]
            rows = math.prod([widest(along) for along in below[0][:indexed] if along])
            first = every(rows, node.shape[0]) if any(below[0][:indexed]) else None
            partial = [first, *below[0][indexed:]]
        known[id(node)] = partial
    partial = known[id(expr)]
    room = items // math.prod([widest(along) for along in partial if along])
    free = contiguous_cell([1 if e else n for e, n in zip(partial, expr.shape, strict=True)], room)
    return tuple([e or every(c, n) for e, c, n in zip(partial, free, expr.shape, strict=True)])


def tiles(node: Reshape) -> list[int]:
    """Return the child's axes that repeat another axis whole, whose chunks can be repeated too."""
    if not isinstance(child := node.children[0], Affine):
        return []
    merged = [old for old, _ in axis_groups(child.shape, node.shape) if len(old) > 1]
    return [old[0] for old in merged if not child.moves[old[0]].step and child.moves[old[1]].step]


def axes_along(node: Affine, axis: int) -> list[int]:
    """Return the axes of a view that move along one axis of its child, the longest step first."""
    found = [a for a, move in enumerate(node.moves) if move.step and move.axis == axis]
    return sorted(found, key=lambda a: (-abs(node.moves[a].step), -node.shape[a]))


def _viewed(node: Affine, below: Partial) -> Partial:
    partial: Partial = [None] * node.ndim
    for axis, along in enumerate(below):
        if along is None or not (axes := axes_along(node, axis)):
            continue
        extent, start = widest(along), node.origin[axis]
        first, *others = axes
        step = node.moves[first].step
        inner = sum([(node.shape[a] - 1) * abs(node.moves[a].step) for a in others])
        partial[first] = cuts([first_beyond(at, start, step) for at in along], node.shape[first])
        for a in others:  # the parts of a split axis are cut, and windows are not
            cell = extent // abs(node.moves[a].step) if inner < abs(step) else node.shape[a]
            partial[a] = every(cell, node.shape[a])
    return partial


def _reshaped(partial: Sequence[Cuts | None], old_shape: Shape, shape: Shape) -> Partial:
    """Treat a reshape as merging each group of axes, then splitting it."""
    result: Partial = [None] * len(shape)
    for old, new in axis_groups(old_shape, shape):
        if not new or not any(partial[old.start : old.stop]):
            continue
        outer, *inner = [partial[a] or (0, old_shape[a]) for a in old]
        old_row = math.prod([along[-1] for along in inner])
        first, *rest = shape[new.start : new.stop]
        flat, row = [at * old_row for at in outer], math.prod(rest)
        if all(len(along) == 2 for along in inner) and not any(at % row for at in flat):
            grid = (tuple([at // row for at in flat]), *[(0, n) for n in rest])
        elif not rest and _is_one_run((outer, *inner)):
            grid = (tuple(_flat_cuts((outer, *inner))),)
        else:
            items = largest_cell((outer, *inner))
            grid = regular((first, *rest), contiguous_cell((first, *rest), items))
        result[new.start : new.stop] = grid
    return result


def _joined(node: Concat, below: list[Partial]) -> Partial:
    axis, length = node.axis, node.shape[node.axis]
    partial: Partial = [next(filter(None, options), None) for options in zip(*below, strict=True)]
    if node.stacked:
        partial.insert(axis, tuple(node.edges))
    elif partial[axis] is not None:
        extent = max([widest(along) for child in below if (along := child[axis])])
        found: list[int] = []
        slivers: set[int] = set()
        for start, stop, child in zip(node.edges, node.edges[1:], below, strict=False):
            found += [start + at for at in child[axis] or every(extent, stop - start)]
            if child[axis] is None and stop - start < extent // 2:
                slivers.add(start or stop)
        # A thin pad joins a neighbour, unless chunks of its own add little to their number.
        few = length < _FEW_CELLS * extent
        partial[axis] = cuts(set(found) - slivers if few else found, length)
    return partial


def footprint(node: Affine | Reshape, bounds: Bounds) -> Bounds | None:
    """Return the child's grid that matches `bounds`, or None if a cell's input is not a box."""
    child = node.children[0]
    if isinstance(node, Reshape):
        groups = [bounds[new.start : new.stop] for _, new in axis_groups(child.shape, node.shape)]
        if not all(map(_is_one_run, groups)):
            return None
        partial = _reshaped(bounds, node.shape, child.shape)
        return tuple([along or (0, n) for along, n in zip(partial, child.shape, strict=True)])
    grid = []
    for axis, length in enumerate(child.shape):
        axes, start = axes_along(node, axis), node.origin[axis]
        steps = [node.moves[a].step for a in axes]
        spans = [(widest(bounds[a]) - 1) * abs(s) for a, s in zip(axes, steps, strict=True)]
        used = math.prod([widest(bounds[a]) for a in axes])
        if sum(spans) > 2 * used:
            return None
        if len(axes) == 1 or (axes and all(len(bounds[a]) == 2 for a in axes[1:])):
            reach = [start + (steps[0] < 0) + at * steps[0] for at in bounds[axes[0]]]
            grid.append(cuts(reach, length))
        else:
            grid.append(every(sum(spans) + 1, length))
    return tuple(grid)


def reshaped_cell_by_cell(bounds: Bounds, shape: Shape) -> Bounds | None:
    """Return the grid of `shape` whose cells hold the same elements, in turn, if there is one."""
    result: list[Cuts] = []
    for old, new in axis_groups(tuple([along[-1] for along in bounds]), shape):
        if not _is_one_run(group := bounds[old.start : old.stop]):
            return None
        flat, extents = _flat_cuts(group), shape[new.start : new.stop]
        common, grid = math.gcd(*flat), []
        for extent, row in zip(extents, c_strides(extents), strict=True):
            if common % row:
                grid.append(every(1, extent))
            else:
                grid.append(cuts([at // row for at in flat], extent))
                grid += [(0, n) for n in extents[len(grid) :]]
                break
        if _flat_cuts(tuple(grid)) != flat:
            return None
        result += grid
    return tuple(result)


def _flat_cuts(bounds: Bounds) -> list[int]:
    """Return the flat index at which each cell starts, and the size."""
    starts, size = [0], 1
    for along in bounds:
        starts, size = [s * along[-1] + at for s in starts for at in along[:-1]], size * along[-1]
    return [*starts, size]


def _is_one_run(bounds: Bounds) -> bool:
    """Tell whether each cell is one run of a row-major array."""
    wide = [axis for axis, along in enumerate(bounds) if widest(along) > 1]
    return not wide or all(len(along) == 2 for along in bounds[wide[0] + 1 :])

"""Irregular grids, and how they follow an expression upwards and downwards.

A grid is, for each axis, the rising positions at which it is cut, from 0 to its length: dask's
chunks (3, 3, 1) are the edges (0, 3, 6, 7). Nothing here affects values, only speed.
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
from draster._regions.box import Box, Shape, contiguous_cell
from draster._storage.source import Source

Cuts = tuple[int, ...]
Edges = tuple[Cuts, ...]
Loose = list[Cuts | None]  # None where any cuts do equally well

_SAMPLES = 4


def cuts(positions: Iterable[int], length: int) -> Cuts:
    return (0, *sorted({at for at in positions if 0 < at < length}), length)


def every(extent: int, length: int) -> Cuts:
    return (*range(0, length, max(1, extent)), length)


def regular(shape: Shape, cell: Shape) -> Edges:
    return tuple(map(every, cell, shape))


def from_chunks(chunks: Sequence[Sequence[int]]) -> Edges:
    """Chunks of length zero leave no trace."""
    return tuple([cuts(itertools.accumulate(map(int, along)), sum(along)) for along in chunks])


def to_chunks(edges: Edges) -> tuple[Shape, ...]:
    return tuple([tuple(map(operator.sub, along[1:], along)) for along in edges])


def widest(along: Cuts) -> int:
    return max(1, *map(operator.sub, along[1:], along))


def largest_cell(edges: Edges) -> int:
    return math.prod(map(widest, edges))


def counts(edges: Edges) -> Shape:
    return tuple([len(along) - 1 for along in edges])


def count(edges: Edges) -> int:
    return math.prod(counts(edges))


def union(a: Edges, b: Edges) -> Edges:
    return tuple([cuts(x + y, x[-1]) for x, y in zip(a, b, strict=True)])


def thinned(along: Cuts, factor: int) -> Cuts:
    """With each `factor` cells merged into one."""
    return (*along[:-1:factor], along[-1])


def spanned(along: Cuts, low: int, high: int) -> range:
    """The cells that hold the positions `low` to `high`, both included."""
    return range(bisect.bisect(along, low) - 1, bisect.bisect(along, high))


def first_beyond(edge: Any, start: int, step: int) -> Any:
    """The first `i` for which `start + i * step` has crossed an edge, or each of an array."""
    return -((start - edge) // step) if step > 0 else (start - edge) // -step + 1


def box_at(edges: Edges, position: Sequence[int]) -> Box:
    pairs = list(zip(edges, position, strict=True))
    return Box(tuple([e[i] for e, i in pairs]), tuple([e[i + 1] for e, i in pairs]))


def positions(edges: Edges) -> Iterator[Shape]:
    return itertools.product(*map(range, counts(edges)))


def sample_boxes(edges: Edges) -> list[Box]:
    """A few cells, spread over every axis by multiples of the golden ratio."""
    chosen = {
        tuple([int((0.5 + 0.618034 * i * (a + 1)) % 1 * n) for a, n in enumerate(counts(edges))])
        for i in range(_SAMPLES)
    }
    return [box_at(edges, position) for position in sorted(chosen)]


def coarsened(
    edges: Edges, items: int, price: Callable[[Edges], float], enough: float = 0
) -> Edges:
    """Merge cells in pairs, along the best axis, while they fit in `items` and the price falls."""
    current = price(edges)
    while current > enough:
        options = [
            (*edges[:axis], thinned(along, 2), *edges[axis + 1 :])
            for axis, along in reversed(list(enumerate(edges)))
            if len(along) > 2
        ]
        priced = [(price(option), option) for option in options if largest_cell(option) <= items]
        lowest, best = min(priced, key=operator.itemgetter(0), default=(current, edges))
        if lowest > 0.9 * current:
            break
        current, edges = lowest, best
    return edges


def natural(expr: Expr, of_source: Callable[[Source], Edges | None], items: int) -> Edges:
    """The grid in which each cell comes from as few of the sources' cells as can be.

    Where the sources have no say, as along a broadcast axis, cells grow to `items`.
    """
    known: dict[int, Loose] = {}
    for node in walk(expr):
        below = [known[id(child)] for child in node.children]
        loose: Loose = [None] * node.ndim
        if isinstance(node, Leaf):
            loose = list(of_source(node.source) or loose)
        elif isinstance(node, Affine):
            loose = _viewed(node, below[0])
        elif isinstance(node, Reshape):
            loose = _reshaped(below[0], node.children[0].shape, node.shape)
        elif isinstance(node, Concat):
            loose = _joined(node, below)
        elif isinstance(node, Take):
            indexed = node.indices.shape[1]
            rows = math.prod([widest(along) for along in below[0][:indexed] if along])
            first = every(rows, node.shape[0]) if any(below[0][:indexed]) else None
            loose = [first, *below[0][indexed:]]
        known[id(node)] = loose
    loose = known[id(expr)]
    room = items // math.prod([widest(along) for along in loose if along])
    free = contiguous_cell([1 if e else n for e, n in zip(loose, expr.shape, strict=True)], room)
    return tuple([e or every(c, n) for e, c, n in zip(loose, free, expr.shape, strict=True)])


def _movers(node: Affine, axis: int) -> list[int]:
    """The axes of a view that move along one axis of its child, the longest step first."""
    found = [a for a, move in enumerate(node.moves) if move.step and move.axis == axis]
    return sorted(found, key=lambda a: (-abs(node.moves[a].step), -node.shape[a]))


def _viewed(node: Affine, below: Loose) -> Loose:
    loose: Loose = [None] * node.ndim
    for axis, along in enumerate(below):
        if along is None or not (movers := _movers(node, axis)):
            continue
        extent, start = widest(along), node.origin[axis]
        first, *others = movers
        step = node.moves[first].step
        inner = sum([(node.shape[a] - 1) * abs(node.moves[a].step) for a in others])
        loose[first] = cuts([first_beyond(at, start, step) for at in along], node.shape[first])
        for a in others:  # the parts of a split axis are cut, and windows are not
            cell = extent // abs(node.moves[a].step) if inner < abs(step) else node.shape[a]
            loose[a] = every(cell, node.shape[a])
    return loose


def _reshaped(loose: Sequence[Cuts | None], old_shape: Shape, shape: Shape) -> Loose:
    """Treat a reshape as merging each group of axes, then splitting it."""
    result: Loose = [None] * len(shape)
    for old, new in axis_groups(old_shape, shape):
        if not new or not any(loose[old.start : old.stop]):
            continue
        outer, *inner = [loose[a] or (0, old_shape[a]) for a in old]
        old_row = math.prod([along[-1] for along in inner])
        first, *rest = shape[new.start : new.stop]
        flat, row = [at * old_row for at in outer], math.prod(rest)
        if all(len(along) == 2 for along in inner) and not any(at % row for at in flat):
            grid = (tuple([at // row for at in flat]), *[(0, n) for n in rest])
        else:
            items = largest_cell((outer, *inner))
            grid = regular((first, *rest), contiguous_cell((first, *rest), items))
        result[new.start : new.stop] = grid
    return result


def _joined(node: Concat, below: list[Loose]) -> Loose:
    axis, length = node.axis, node.shape[node.axis]
    loose: Loose = [next(filter(None, options), None) for options in zip(*below, strict=True)]
    if node.stacked:
        loose.insert(axis, tuple(node.edges))
    elif loose[axis] is not None:
        extent = max([widest(along) for child in below if (along := child[axis])])
        found: list[int] = []
        slivers: set[int] = set()
        for start, stop, child in zip(node.edges, node.edges[1:], below, strict=False):
            found += [start + at for at in child[axis] or every(extent, stop - start)]
            if child[axis] is None and stop - start < extent // 2:  # a border joins a neighbour
                slivers.add(start or stop)
        loose[axis] = cuts(set(found) - slivers, length)
    return loose


def footprint(node: Affine | Reshape, edges: Edges) -> Edges | None:
    """The grid of the child whose cells those of `edges` are made from, if they are boxes."""
    child = node.children[0]
    if isinstance(node, Reshape):
        groups = [edges[new.start : new.stop] for _, new in axis_groups(child.shape, node.shape)]
        if not all(map(_is_one_run, groups)):
            return None
        loose = _reshaped(edges, node.shape, child.shape)
        return tuple([along or (0, n) for along, n in zip(loose, child.shape, strict=True)])
    grid = []
    for axis, length in enumerate(child.shape):
        movers, start = _movers(node, axis), node.origin[axis]
        steps = [node.moves[a].step for a in movers]
        spans = [(widest(edges[a]) - 1) * abs(s) for a, s in zip(movers, steps, strict=True)]
        used = math.prod([widest(edges[a]) for a in movers])
        if sum(spans) > 2 * used:
            return None
        if len(movers) == 1 or (movers and all(len(edges[a]) == 2 for a in movers[1:])):
            reach = [start + (steps[0] < 0) + at * steps[0] for at in edges[movers[0]]]
            grid.append(cuts(reach, length))
        else:
            grid.append(every(sum(spans) + 1, length))
    return tuple(grid)


def _is_one_run(edges: Edges) -> bool:
    """Whether each cell is one run of a row-major array."""
    wide = [axis for axis, along in enumerate(edges) if widest(along) > 1]
    return not wide or all(len(along) == 2 for along in edges[wide[0] + 1 :])

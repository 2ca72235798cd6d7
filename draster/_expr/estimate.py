"""What evaluating one box would cost, found in bounded time however complex the expression."""

from __future__ import annotations

import heapq
import itertools
import math
import weakref
from dataclasses import dataclass, field

import numpy as np

from draster._expr.blocks import Limits, reading, scatter_cost
from draster._expr.index_tables import IndexTable, sample_of
from draster._expr.nodes import Concat, Expr, Leaf, Overlay, Reshape, Take
from draster._regions.box import Box, Grid, c_strides, contiguous_cell
from draster._regions.piece import Piece, bounds
from draster._storage.memory import MemorySource

_PIECE_COST = 64 * 2**10  # pulling one piece through one node, in bytes as in `blocks`
_ROW_COST = 128  # likewise for one row of a shift table
_TANGLE_COST = 64  # for each element that passes through a tangled reshape
_MAX_PIECES = 24  # followed exactly; more are stood in for by their bounding box
_SAMPLES = 3  # of the children of a wide concatenation
_SMALL_TANGLE = 2**16  # elements that take less time to gather than a pass takes to plan


@dataclass
class Estimate:
    cost: float = 0.0
    read_bytes: float = 0.0
    # Reshapes that break the box into many tiny pieces, outermost first.
    tangles: list[Expr] = field(default_factory=list)
    footprints: dict[int, Box] = field(default_factory=dict)  # by the id of a source


# The slabs of a random gather all read the same box, and the planner tries hundreds.
_priced: weakref.WeakKeyDictionary[Take, dict[tuple[Box, Limits], Estimate]]
_priced = weakref.WeakKeyDictionary()
_MAX_KEPT = 256


def estimate(expr: Expr, box: Box, limits: Limits) -> Estimate:
    return _estimate(expr, [_covering(box, expr)], limits)


def tangle_to_cut(expr: Expr, items: int, limits: Limits) -> Expr | None:
    """A node that is cheaper to evaluate on its own first, for boxes of `items` elements.

    Transposing 1009 x 613, reshaping back and transposing again fuses exactly, but into over a
    thousand regions that each cross the whole source. Cut at the reshape, it is two regions.
    """
    if expr.size < _SMALL_TANGLE:
        return None
    grid = Grid(expr.shape, contiguous_cell(expr.shape, items))
    probe = grid.box(grid.position((grid.size - 1) // 2))
    for node in _estimate(expr, [_covering(probe, expr)], limits, first_tangle=True).tangles:
        if node is not expr and expr.size * _TANGLE_COST > 4 * node.nbytes:
            return node
    return None


def _covering(box: Box, node: Expr) -> Piece:
    return Piece.covering(box, c_strides(box.shape, node.dtype.itemsize))


def _estimate(
    expr: Expr, pieces: list[Piece], limits: Limits, first_tangle: bool = False
) -> Estimate:
    total = Estimate()
    # Highest node first, so that each is visited once, with all the pieces that reach it.
    queue: list[tuple[int, int, Expr]] = []
    arrived: dict[int, list[Piece]] = {}
    weights: dict[int, float] = {}  # how many nodes each sampled one stands for
    order = itertools.count()

    def send(node: Expr, piece: Piece, weight: float) -> None:
        if id(node) not in arrived:
            heapq.heappush(queue, (-node.height, next(order), node))
        arrived.setdefault(id(node), []).append(piece)
        weights[id(node)] = max(weight, weights.get(id(node), 0))

    for piece in pieces:
        send(expr, piece, 1)
    while queue:
        node = heapq.heappop(queue)[2]
        pieces, weight = arrived.pop(id(node)), weights[id(node)]
        total.cost += weight * len(pieces) * _PIECE_COST
        if len(pieces) > _MAX_PIECES:
            pieces = [_covering(bounds(pieces), node)]
        if isinstance(node, Leaf | Take):
            part = (
                _leaf(node, pieces, limits)
                if isinstance(node, Leaf)
                else _take(node, pieces, limits)
            )
            total.cost += weight * part.cost
            total.read_bytes += weight * part.read_bytes
            total.tangles += part.tangles
            total.footprints |= part.footprints
        elif isinstance(node, Concat):
            for piece in pieces:
                numbers = node.spanned(*piece.min_max(node.axis + 1))
                inner = numbers[1:-1]
                sampled = inner[:: max(1, len(inner) // _SAMPLES)]
                shares = dict.fromkeys([numbers[0], numbers[-1]], 1.0)
                shares |= {number: len(inner) / len(sampled) for number in sampled}
                for number, share in shares.items():
                    pulled = node.pull_child(piece, number, 1)
                    for child, inside in itertools.islice(pulled, 2 * _MAX_PIECES):
                        send(child, inside, weight * share)
        else:
            exact = _pull_few(node, pieces)
            if exact is None:
                total.cost += weight * _TANGLE_COST * sum([piece.volume for piece in pieces])
                if isinstance(node, Reshape) and weight == 1:
                    total.tangles.append(node)
                    if first_tangle and node is not expr:
                        break
            for child, piece in _pull_roughly(node, pieces) if exact is None else exact:
                send(child, piece, weight)
    return total


def _pull_few(node: Expr, pieces: list[Piece]) -> list[tuple[Expr, Piece]] | None:
    """The pulled pieces, or None if they are many or irregular."""
    pulled = []
    for piece in pieces:
        for item in node.pull(piece, 1):
            if item is not None:
                pulled.append(item)
                if item[1].shifts is not None or len(pulled) > _MAX_PIECES + 3 * len(pieces):
                    return None
    return pulled


def _pull_roughly(node: Expr, pieces: list[Piece]) -> list[tuple[Expr, Piece]]:
    """Boxes of the children that stand in for a great many pieces."""
    if isinstance(node, Overlay):  # assume that each source contributes in proportion
        low, high = (int(edge[0]) for edge in bounds(pieces))
        boxes = [
            (child, Box((low * child.size // node.size,), (-(-high * child.size // node.size),)))
            for child in node.children
        ]
        return [(child, _covering(box, child)) for child, box in boxes if box.size]
    assert isinstance(node, Reshape)
    flat = bounds([piece.mapped(node.flatten) for piece in pieces])
    start, stop = [], []
    for low, high, shape in zip(flat.start, flat.stop, node.old_shapes, strict=True):
        for extent, stride in zip(shape, c_strides(shape), strict=True):
            first, last = low // stride, (high - 1) // stride
            wraps = first // extent != last // extent
            start.append(0 if wraps else first % extent)
            stop.append(extent if wraps else last % extent + 1)
    return [(node.children[0], _covering(Box(tuple(start), tuple(stop)), node))]


def _leaf(node: Leaf, pieces: list[Piece], limits: Limits) -> Estimate:
    source = node.source
    if isinstance(source, MemorySource):
        nbytes: float = sum([piece.volume for piece in pieces]) * source.dtype.itemsize
        cost = nbytes + sum([scatter_cost(piece, source.shape, source) for piece in pieces])
    else:
        cost, nbytes = reading(source, pieces, limits)
    return Estimate(cost, nbytes, footprints={id(source): bounds(pieces)})


def _take(node: Take, pieces: list[Piece], limits: Limits) -> Estimate:
    """Price one table of entries from the middle, and count the tables: each is read on its own."""
    (low, *start), (high, *stop) = bounds(pieces)
    child, entries = node.children[0], high - low
    known = _priced.setdefault(node, {})
    if len(known) > _MAX_KEPT:
        known.clear()

    def around(sample: np.ndarray) -> tuple[int, Estimate]:
        """Return how many entries the sample's bounding box holds, and the price of reading it."""
        first, last = sample.min(axis=0).tolist(), (sample.max(axis=0) + 1).tolist()
        box = Box((*first, *start), (*last, *stop))
        if (found := known.get((box, limits))) is None:
            found = known[box, limits] = _estimate(child, [_covering(box, child)], limits)
        return Box(first, last).size, found

    spanned, whole = around(sample := sample_of(node.indices, low, high))
    best = whole
    if (count := min(entries, limits.max_rows)) < entries:
        middle = low + (entries - count) // 2
        spanned, best = around(sample := sample_of(node.indices, middle, middle + count))
    if spanned > 2 * count:  # entries may be read one by one, or in runs that share a row
        run = min(count, node.indices.run if isinstance(node.indices, IndexTable) else 1)
        sample = np.array(sample if run > 1 else sample[:1])
        sample[:, 0] = sample[0, 0]
        if (one := around(sample)[1]).cost * (runs := count / run) < best.cost:
            best = Estimate(one.cost * runs, one.read_bytes * runs)
    # The table is halved until each part lies in one block.
    halvings = math.log2(2 + min(count, best.read_bytes / limits.cached_bytes))
    cost = best.cost * entries / count + entries * _ROW_COST * halvings
    return Estimate(cost, best.read_bytes * entries / count, whole.tangles, whole.footprints)

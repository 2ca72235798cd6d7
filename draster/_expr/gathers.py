"""Turn a gather around: ask where each row of its source goes, so that the source is read once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from draster._expr import build, ops
from draster._expr.index_tables import ArraysTable, IndexTable, Indices, ShuffleTable, is_borrowed
from draster._expr.nodes import Affine, Expr, Leaf, Move, Take
from draster._expr.tree import replace, summary, walk
from draster._io.folder import Folder
from draster._kernels import Int64s
from draster._regions.box import Shape, c_strides, ceil_div
from draster._storage.buckets import Buckets
from draster._storage.metadata import Metadata
from draster._storage.picks import KEY_BYTES, Moves, batch_rows, in_order
from draster._storage.source import Source

# The start, stop and step of the part of a `Take` that is used, on each axis. Steps are positive.
Window = tuple[tuple[int, int, int], ...]

# Of looking at one entry, in bytes as in `blocks`: in an array, and worked out from several.
_SCAN_COST, _LOOKUP_COST = 6, 160


def is_gather(node: Expr) -> bool:
    """Tell whether a node is a `Take`, or a view of one."""
    return isinstance(node.children[0] if isinstance(node, Affine) else node, Take)


def take_of(node: Expr) -> Take:
    return node if isinstance(node, Take) else take_of(node.children[0])


def gather_nodes(expr: Expr) -> list[Expr]:
    """Return each view of a `Take`, and each `Take` that is used as it is, inner ones first."""
    if not summary(expr).gathers:
        return []
    nodes = walk(expr)
    whole = {id(c) for node in nodes if not isinstance(node, Affine) for c in node.children}
    whole.add(id(expr))
    return [n for n in nodes if is_gather(n) and (isinstance(n, Affine) or id(n) in whole)]


def tables_of(exprs: Iterable[Expr]) -> list[Indices]:
    """Return the indices of every `Take`, each once."""
    nodes = (node for expr in exprs if expr.height and summary(expr).gathers for node in walk(expr))
    return list({id(n.indices): n.indices for n in nodes if isinstance(n, Take)}.values())


def check_indices(exprs: Iterable[Expr]) -> None:
    """Go back to the saved values of each large index array that the caller has changed."""
    for table in tables_of(exprs):
        if isinstance(table, IndexTable):
            table.check()


def with_own_indices(expr: Expr) -> Expr:
    """Return the expression with a whole table in place of each index array of the caller's."""
    while borrowed := [n for n in walk(expr) if isinstance(n, Take) and is_borrowed(n.indices)]:
        node = borrowed[0]
        expr = replace(expr, node, Take(node.children[0], np.asarray(node.indices), node.metadata))
    return expr


def window_of(nodes: Sequence[Expr]) -> Window:
    """Return the smallest window that holds these views of one `Take`."""
    window = []
    for axis in range(len(as_view(nodes[0]).origin)):
        ends, steps = [], []
        for view in map(as_view, nodes):
            moves = zip(view.shape, view.moves, strict=True)
            own = [(n, move.step) for n, move in moves if move.step and move.axis == axis]
            for end in (min, max):
                ends.append(view.origin[axis] + sum([end(0, (n - 1) * s) for n, s in own]))
            steps += [step for _, step in own]
        step = int(np.gcd.reduce([*steps, *[end - min(ends) for end in ends]])) or 1
        window.append((min(ends), max(ends) + 1, step))
    return tuple(window)


def as_view(node: Expr) -> Affine:
    """Return a node as it is if it is a view, and else the view of all of it."""
    if isinstance(node, Affine):
        return node
    moves = [Move(axis, int(extent > 1)) for axis, extent in enumerate(node.shape)]
    return Affine(node, node.shape, (0,) * node.ndim, moves, node.metadata)


class Gather:
    """A window of a `Take`, as rows of `child` that `picks` sends to a result of `shape`."""

    def __init__(self, node: Expr, window: Window) -> None:
        take = take_of(node)
        table, child = take.indices, take.children[0]
        entries, *columns = (range(*axis) for axis in window)
        if isinstance(table, ArraysTable) and (run := table.run) > 1:
            # Outer indexing moves whole rows, once the other axes have been taken.
            table, inner = table.factors()
            child = ops.moveaxis(ops.take_table(child, range(1, 1 + inner.shape[1]), inner), 0, 1)
            entries = range(entries.start // run, ceil_div(entries.stop, run))
            window = (entries.start * run, entries.stop * run, 1), *window[1:]
            columns.insert(0, range(run))
        self.window, self.shape = window, (len(entries), *map(len, columns))
        indexed, rest = child.shape[: table.shape[1]], child.shape[table.shape[1] :]
        child = build.reshape(child, (math.prod(indexed), *rest))
        self.picks: _Inverted | _Scanned = (
            _Inverted(table, entries)
            if isinstance(table, ShuffleTable)
            else _Scanned(table, entries, indexed)
        )
        first = self.picks.first
        for axis, positions in enumerate([range(first, first + self.picks.rows), *columns]):
            child = build.narrow(child, axis, positions)
        self.child = child

    def buckets(self, folder: Folder, slab: Shape, tile: Shape, wider: Buckets | None) -> Buckets:
        return Buckets(folder, self.shape, self.child.dtype, self.picks, slab, tile, wider)

    def input_of(self, level: Buckets) -> Expr:
        """Return what the pass that fills a level of buckets evaluates."""
        return build.from_source(level.merged) if level.merged else self.child

    def reading(self, node: Expr, source: Source) -> Expr:
        """Return the values of `node`, given a source that holds the window."""
        view = as_view(node)
        starts = zip(view.origin, self.window, strict=True)
        origin = tuple([(at - start) // step for at, (start, _, step) in starts])
        moves = [Move(axis, step // self.window[axis][2]) for axis, step in view.moves]
        shape = tuple([len(range(*axis)) for axis in self.window])
        held = build.reshape(Leaf(source, Metadata(chunks=source.chunks)), shape)
        return build.view(held, view.shape, origin, moves)


class _Inverted:
    """Finds where rows go by the inverse of a shuffle."""

    first, scan_cost, is_random = 0, 0, True

    def __init__(self, table: ShuffleTable, entries: range) -> None:
        self._permutation, self._entries = table.permutation, entries
        self.rows = self.extent = len(table)

    def moves(self, start: int, stop: int, work_bytes: int) -> Moves:
        return in_order(self._moves(start, stop, batch_rows(work_bytes)), stop - start, work_bytes)

    def _moves(self, start: int, stop: int, batch: int) -> Moves:
        entries = self._entries
        for at in range(start, stop, batch):
            rows = np.arange(at, min(at + batch, stop))
            positions = self._permutation.apply(rows, inverse=True)
            rows -= start
            if len(entries) < self.extent:
                kept = (positions >= entries.start) & (positions < entries.stop)
                positions -= entries.start
                if entries.step > 1:
                    positions, rest = np.divmod(positions, entries.step)
                    kept &= rest == 0
                positions, rows = positions[kept], rows[kept]
            yield positions, rows

    def most(self, rows: int) -> int:
        return rows

    def overhead_bytes(self, rows: int, work_bytes: int) -> int:
        return KEY_BYTES * rows


class _Scanned:
    """Finds where rows go by looking through all the indices, once for each slab."""

    is_random = False

    def __init__(self, table: Indices, entries: range, indexed: Shape) -> None:
        self._table, self._entries, self._strides = table, entries, c_strides(indexed)
        self.first, self.rows = 0, math.prod(indexed)
        self.scan_cost = _LOOKUP_COST * len(entries) * len(indexed)
        if (plain := self._plain()) is not None:
            self.first = int(plain.min())
            self.rows = int(plain.max()) + 1 - self.first
            self.scan_cost = _SCAN_COST * len(entries)
        self.extent = self.rows

    def _plain(self) -> np.ndarray | None:
        """Return the indices, if an array holds them as they are."""
        table, entries = self._table, self._entries
        whole = table.plain if isinstance(table, ArraysTable) else table
        if not isinstance(whole, np.ndarray) or whole.shape[1] > 1:
            return None
        return whole[entries.start : entries.stop : entries.step, 0]

    def moves(self, start: int, stop: int, work_bytes: int) -> Moves:
        batch, found, count = batch_rows(work_bytes), [], 0
        for hits in self._hits(start + self.first, stop + self.first, batch):
            found.append(hits)
            if (count := count + hits.shape[1]) >= batch // 2 or len(found) > batch // 8:
                yield tuple(np.concatenate(found, axis=1))
                found, count = [], 0
        if found:
            yield tuple(np.concatenate(found, axis=1))

    def _hits(self, start: int, stop: int, batch: int) -> Iterator[Int64s]:
        plain = self._plain()
        step = 4 * batch if plain is not None else max(1, batch // len(self._strides))
        for at in range(0, len(self._entries), step):
            if plain is not None:
                rows = plain[at : at + step]
            else:
                some = self._entries[at : at + step]
                rows = self._table[some.start : some.stop : some.step] @ self._strides
            places = np.flatnonzero((rows >= start) & (rows < stop))
            for first in range(0, len(places), batch // 2):
                hits = np.empty((2, len(part := places[first : first + batch // 2])), np.int64)
                hits[0], hits[1] = part + at, rows[part]
                hits[1] -= start
                yield hits

    def most(self, rows: int) -> int:
        return len(self._entries)

    def overhead_bytes(self, rows: int, work_bytes: int) -> int:
        return 2 * work_bytes

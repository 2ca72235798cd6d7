"""Telling the sources that tasks are handed from those that they read. Loads nothing of dask."""

from __future__ import annotations

from draster._expr import build
from draster._expr.nodes import Affine, Expr, Leaf, Reshape
from draster._expr.tree import sources, walk
from draster._storage.converted import innermost
from draster._storage.memory import MemorySource
from draster._storage.source import Source


class ComputedSource(Source):
    """Values that dask tasks make."""

    origin: Expr | None = None  # the same values, if draster made the dask array


def reads_dask(expr: Expr) -> bool:
    return any(isinstance(innermost(source), ComputedSource) for source in sources(expr))


def is_handed_over(source: Source) -> bool:
    """Whether a worker must be given the values, having nowhere to read them from."""
    return isinstance(innermost(source), ComputedSource | MemorySource)


def without_round_trips(expr: Expr) -> Expr:
    """With each dask array that draster made replaced by what it was made from."""
    if not reads_dask(expr):
        return expr
    new: dict[int, Expr] = {}
    for node in walk(expr):
        children = [new[id(child)] for child in node.children]
        made = node
        if isinstance(node, Leaf) and isinstance(node.source, ComputedSource):
            made = node.source.origin or node
        elif tuple(children) == node.children:
            pass
        elif isinstance(node, Affine):
            made = build.view(children[0], node.shape, node.origin, node.moves)
        elif isinstance(node, Reshape):
            made = build.reshape(children[0], node.shape)
        else:
            made = node.with_children(children)
        new[id(node)] = made
    result = new[id(expr)]
    return result if result is expr else result.with_metadata(expr.metadata)

"""Find the dask arrays in an expression, without importing dask."""

from __future__ import annotations

from draster._expr import build
from draster._expr.nodes import Affine, Expr, Leaf, Reshape
from draster._expr.tree import sources, walk


def reads_dask(expr: Expr) -> bool:
    return "dask" in [source.kind for source in sources(expr)]


def without_round_trips(expr: Expr) -> Expr:
    """Replace each dask array that draster made by the expression that it was made from."""
    if not reads_dask(expr):
        return expr
    new: dict[int, Expr] = {}
    for node in walk(expr):
        children = [new[id(child)] for child in node.children]
        made = node
        if isinstance(node, Leaf):
            made = getattr(node.source, "origin", None) or node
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

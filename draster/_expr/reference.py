"""Restate an expression so that each format's own library reads its sources, for `verify`."""

from __future__ import annotations

from draster._expr import build
from draster._expr.nodes import Expr, Leaf
from draster._expr.tree import map_sources, rewrite
from draster._storage.converted import ConvertedSource
from draster._storage.joined import JoinedSource
from draster._storage.source import Source


def through_libraries(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: _read(node.source) if isinstance(node, Leaf) else None)


def _read(source: Source) -> Expr:
    if isinstance(source, JoinedSource):
        return build.join(list(map(_read, source.members)), 0, stacked=source.stacked)
    if isinstance(source, ConvertedSource):
        return map_sources(_read(source.inner), source.with_inner)
    return build.reshape(Leaf(source.reference(), build.NO_METADATA), source.shape)

"""Walk and rewrite whole expressions, without recursion: a chain can be very deep."""

from __future__ import annotations

import hashlib
import json
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from draster._expr.nodes import Expr, Leaf, Pulled, Take
from draster._regions.piece import Piece
from draster._storage.source import Source


class Summary(NamedTuple):
    sources: tuple[Source, ...]
    rank: int  # the highest of any node
    gathers: bool


# The planner asks again and again, and a concatenation may have 100,000 children.
_summaries: weakref.WeakKeyDictionary[Expr, Summary] = weakref.WeakKeyDictionary()


def walk(expr: Expr, lowest: int = 0) -> list[Expr]:
    """List each node once, children first. Pickle this list to pickle a deep expression.

    It does not look into nodes whose height is `lowest` or less.
    """
    if expr.height <= lowest:
        return [expr]
    nodes = {id(expr): expr}
    pending = [expr]
    while pending:
        if (node := pending.pop()).height > lowest:
            for child in node.children:
                if id(child) not in nodes:
                    nodes[id(child)] = child
                    pending.append(child)
    return sorted(nodes.values(), key=operator.attrgetter("height"))


def summary(expr: Expr) -> Summary:
    if (known := _summaries.get(expr)) is None:
        nodes = walk(expr)
        found = {id(node.source): node.source for node in nodes if isinstance(node, Leaf)}
        rank = max([len(node.shape) for node in nodes])
        known = _summaries[expr] = Summary(tuple(found.values()), rank, Take in map(type, nodes))
    return known


def sources(expr: Expr) -> list[Source]:
    return [expr.source] if type(expr) is Leaf else list(summary(expr).sources)


def rewrite(expr: Expr, substitute: Callable[[Expr], Expr | None], lowest: int = 0) -> Expr:
    """Replace each node of `walk` by `substitute(node)`, unless that is None."""
    new: dict[int, Expr] = {}
    for node in walk(expr, lowest):
        replacement = substitute(node)
        if replacement is None:
            children = tuple([new.get(id(child), child) for child in node.children])
            replacement = node if children == node.children else node.with_children(children)
        new[id(node)] = replacement
    return new[id(expr)]


def map_sources(expr: Expr, substitute: Callable[[Source], Source | None]) -> Expr:
    """Replace each source by `substitute(source)`, unless that is None."""
    new = {id(source): substitute(source) for source in sources(expr)}

    def leaf(node: Expr) -> Expr | None:
        source = new[id(node.source)] if isinstance(node, Leaf) else None
        return None if source is None else Leaf(source, node.metadata)

    return rewrite(expr, leaf) if any(new.values()) else expr


def replace(expr: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(expr, lambda node: new if node is old else None, old.height)


def path_to(expr: Expr, node: Expr) -> tuple[int, ...]:
    """Return which child to take at each step from `expr` down to `node`."""
    steps = {
        id(child): (parent, number)
        for parent in walk(expr, node.height)
        if parent.height > node.height
        for number, child in enumerate(parent.children)
    }
    path = []
    while node is not expr:
        node, number = steps[id(node)]
        path.append(number)
    return tuple(reversed(path))


def node_at(expr: Expr, path: Sequence[int]) -> Expr:
    for number in path:
        expr = expr.children[number]
    return expr


def fingerprint(expr: Expr) -> str:
    """Return a digest of what is done to `sources(expr)`, the same in any process."""
    numbers = {id(source): number for number, source in enumerate(sources(expr))}
    digests: dict[int, str] = {}
    for node in walk(expr):
        own = numbers[id(node.source)] if isinstance(node, Leaf) else node.signature()
        children = [digests[id(child)] for child in node.children]
        facts = (type(node).__name__, node.shape, str(node.dtype), own, children)
        digests[id(node)] = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    return digests[id(expr)]


def fingerprints(exprs: Sequence[Expr]) -> list[str]:
    """Return the `fingerprint` of each. Plain reads of one shape and dtype have the same."""
    # Equal dtypes may be spelled differently, so they are told apart by identity.
    kinds = [(x.shape, id(x.dtype)) if type(x) is Leaf else id(x) for x in exprs]
    found = {kind: fingerprint(x) for kind, x in dict(zip(kinds, exprs, strict=True)).items()}
    return [found[kind] for kind in kinds]


def lower(
    expr: Expr, piece: Piece, max_rows: int, taken: Callable[[Take, Piece], bool] | None = None
) -> Iterator[tuple[Source, Piece] | None]:
    """Trace `piece` down to the sources. What follows a None overwrites what precedes it.

    A piece that reaches a `Take` goes no further if `taken` says that it has copied it.
    """
    stack: list[Iterator[Pulled | None]] = [iter([(expr, piece)])]
    while stack:
        for pulled in stack[-1]:
            if pulled is None:
                yield None
            elif isinstance(pulled[0], Leaf):
                yield pulled[0].source, pulled[1]
            elif not (taken and isinstance(pulled[0], Take) and taken(pulled[0], pulled[1])):
                stack.append(pulled[0].pull(pulled[1], max_rows))
                break
        else:
            stack.pop()

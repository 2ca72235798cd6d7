"""Copy the arrays that lie end to end, in their source and in the target, as one run of bytes.

A journal relies on this rule: it has one route for each output that is left.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from draster._expr.build import from_source
from draster._expr.nodes import Expr, Leaf
from draster._regions.box import Box
from draster._storage.raw import RawSink, RawSource
from draster._storage.sink import Sink
from draster.scheduling.planning.passes import Output

_BYTE = np.dtype(np.uint8)


def raw_ends(expr: Expr, sink: Sink) -> tuple[RawSource, RawSink] | None:
    """Return the two ends, if an array goes whole and unchanged from one raw file to another."""
    if type(expr) is Leaf and type(expr.source) is RawSource and type(sink) is RawSink:
        return expr.source, sink
    return None


def with_neighbours_joined(outputs: Sequence[Output]) -> list[Output]:
    """Return the outputs, with each row of neighbours as one, under the name of its first."""
    firsts, follows = [], None
    for number, output in enumerate(outputs):
        if not (ends := raw_ends(output.expr, output.sink)) or ends[0].check:
            firsts.append(number)
            follows = None
            continue
        source, sink = ends
        if (source.label, source.offset, sink.path, sink.offset) != follows:
            firsts.append(number)
        follows = source.label, source.offset + sink.nbytes, sink.path, sink.offset + sink.nbytes
    rows = (outputs[a:b] for a, b in itertools.pairwise([*firsts, len(outputs)]))
    return [_joined(row[0], row[-1]) if len(row) > 1 else row[0] for row in rows]


def _joined(first: Output, last: Output) -> Output:
    ends = raw_ends(first.expr, first.sink)
    assert ends and isinstance(last.sink, RawSink)
    source, sink = ends
    shape = (last.sink.offset + last.sink.nbytes - sink.offset,)
    size_bytes = source.offset + shape[0]
    whole = RawSource(source.folder, source.key, source.offset, shape, _BYTE, size_bytes=size_bytes)
    whole.opened = source.opened
    sink = RawSink(sink.folder, sink.key, sink.offset, shape, _BYTE)
    return Output(first.name, from_source(whole), sink, Box.whole(shape))

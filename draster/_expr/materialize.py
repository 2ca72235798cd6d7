"""Evaluating a whole expression in this process, past dask and the planner."""

from __future__ import annotations

from typing import Any

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.estimate import tangle_to_cut
from draster._expr.evaluate import Evaluator
from draster._expr.nodes import Expr
from draster._expr.tree import replace, sources
from draster._kernels import Device
from draster._regions.box import Box
from draster._storage.memory import MemorySource


def device_of(expr: Expr) -> Device:
    """Where the data is: on the GPU if any source is."""
    on_gpu = any(isinstance(s, MemorySource) and s.device == "cuda" for s in sources(expr))
    return "cuda" if on_gpu else "cpu"


def evaluator_for(device: Device, limits: Limits, threads: int | None = 1) -> Evaluator:
    if device == "cuda":
        raise NotImplementedError
    return Evaluator(limits, threads)


def materialize(expr: Expr, device: Device) -> Any:
    """A new C-contiguous array with the value of `expr`, made by every core."""
    evaluator = evaluator_for(device, Limits(), threads=None)
    # Each entry is a node of the one before it: as it stands there, and as simplified so far.
    waiting = [(expr, expr)]
    while True:
        original, node = waiting[-1]
        if node.height > 1 and (cut := tangle_to_cut(node, node.size, evaluator.limits)):
            waiting.append((cut, cut))
            continue
        out = evaluator.empty(node.shape, node.dtype)
        evaluator.fill(node, Box.whole(node.shape), out)
        waiting.pop()
        if not waiting:
            return out
        outer_original, outer = waiting.pop()
        waiting.append((outer_original, replace(outer, original, build.from_array(out))))

"""Evaluating a whole expression in this process, past dask and the planner."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.estimate import tangle_to_cut
from draster._expr.evaluate import Evaluator
from draster._expr.nodes import Expr, Reshape
from draster._expr.resident import uncast
from draster._expr.tree import node_at, path_to, replace, sources, walk
from draster._kernels import Device, kernels_for, on_gpu_holding
from draster._limits import MAX_ELEMENTS
from draster._regions.box import Box, Shape
from draster._storage.converted import innermost
from draster._storage.memory import MemorySource


def device_of(expr: Expr) -> Device:
    """Where the data is: on the GPU if any source is."""
    return "cuda" if "cuda" in [source.device for source in sources(expr)] else "cpu"


def is_resident(expr: Expr) -> bool:
    """Tell whether the host's kernels can read every source where it lies, on all cores."""
    return all(uncast(source) is not None for source in sources(expr))


def held_bytes_of(expr: Expr) -> int:
    """Return the most that `materialize` holds besides the result: the reshapes that it cuts."""
    return sum([node.nbytes for node in walk(expr)[:-1] if isinstance(node, Reshape)])


def on_gpu_of(exprs: Iterable[Expr]) -> contextlib.AbstractContextManager[Any]:
    """Return a context that selects the GPU of the expressions' first CuPy array, if any."""
    found = (innermost(source) for expr in exprs for source in sources(expr))
    return on_gpu_holding(source.array for source in found if isinstance(source, MemorySource))


def evaluator_for(device: Device, limits: Limits, threads: int | None = 1) -> Evaluator:
    if device == "cuda":
        from draster._expr.evaluate_cuda import CudaEvaluator

        return CudaEvaluator(limits)
    return Evaluator(limits, threads)


def empty_on(device: Device, shape: Shape, dtype: np.dtype[Any]) -> Any:
    return kernels_for(device).empty(shape, dtype)


def held_by(device: Device, expr: Expr) -> Expr:
    """`expr` as it should arrive on `device`: CuPy computes only in the machine's byte order."""
    if device == "cpu" or expr.dtype.isnative or device_of(expr) == device:
        return expr
    return build.astype(expr, expr.dtype.newbyteorder("="))


def materialize(expr: Expr, device: Device) -> Any:
    """A new C-contiguous array with the value of `expr`, made by every core."""
    with on_gpu_of([expr]):
        evaluator = evaluator_for(device, Limits(), threads=None)
        return materialize_with(evaluator, held_by(device, expr))


def materialize_with(evaluator: Evaluator, expr: Expr) -> Any:
    def evaluate(node: Expr) -> Any:
        out = evaluator.empty(node.shape, node.dtype)
        evaluator.fill(node, Box.whole(node.shape), out)
        return out

    if not held_bytes_of(expr):  # looking for tangles takes as long as copying megabytes
        return evaluate(expr)
    return evaluate(untangled(expr, lambda node, _: build.from_array(evaluate(node))))


def untangled(
    expr: Expr,
    settle: Callable[[Expr, tuple[int, ...]], Expr],
    *,
    items: int = MAX_ELEMENTS,
    max_bytes: float = math.inf,
) -> Expr:
    """`expr` with each tangled node of up to `max_bytes` replaced by `settle(node, path)`.

    Inner nodes are settled first. `items` is the size of the boxes that will be evaluated.
    """
    waiting: list[tuple[Expr, tuple[int, ...]]] = [(expr, ())]
    while True:
        node, path = waiting[-1]
        cut = tangle_to_cut(node, items, Limits()) if node.height > 1 else None
        if cut is not None and cut.nbytes <= max_bytes:
            waiting.append((cut, path + path_to(node, cut)))
            continue
        waiting.pop()
        if not waiting:
            return node
        outer, outer_path = waiting.pop()
        original = node_at(outer, path[len(outer_path) :])
        waiting.append((replace(outer, original, settle(node, path)), outer_path))

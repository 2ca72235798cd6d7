"""Tell a change in place that is quicker to do than to cut into slabs, or to journal."""

from __future__ import annotations

from collections.abc import Sequence

from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.passes import Output
from draster.scheduling.planning.route import Route

_SLIGHT_BYTES = 2**21  # of an array; set by benchmarks/archives.py


def is_slight(outputs: Sequence[Output], budget: Budget) -> bool:
    most_bytes = min(_SLIGHT_BYTES, budget.memory // 64)
    sizes = [output.expr.nbytes for output in outputs]
    return all(0 < size <= most_bytes for size in sizes) and sum(sizes) <= 8 * most_bytes


def whole_routes(outputs: Sequence[Output]) -> list[Route]:
    """Return the routes that make each array one slab."""
    return [Route((), output.expr.shape) for output in outputs]

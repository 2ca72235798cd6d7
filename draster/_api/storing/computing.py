"""`compute`: the values of several arrays, from one job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from draster._api.conversion.array_conversion import to_expr
from draster._expr.materialize import on_gpu_of


def compute(
    arrays: Any,
    /,
    *,
    memory: int | str | None = None,
    scheduler: Any = None,
    device: str | None = None,
) -> Any:
    """Return the values of a list or a mapping of arrays, as a list or a dict of new arrays.

    One job makes them all, which is quicker than calling `compute` on each. The arguments are
    those of `Array.compute`, and `memory` includes every result on the host. Raises `TypeError`
    for a lone array.
    """
    from draster.scheduling.running.compute import compute_all

    if not isinstance(arrays, Mapping | list | tuple):
        raise TypeError(
            f"draster.compute takes a list or a mapping of arrays, not {type(arrays).__name__}; "
            "for one array, use draster.asarray(x).compute()"
        )
    given = arrays.values() if isinstance(arrays, Mapping) else arrays
    exprs = [to_expr(array) for array in given]
    with on_gpu_of(exprs):
        results = compute_all(exprs, memory=memory, scheduler=scheduler, device=device)
    return dict(zip(arrays, results, strict=True)) if isinstance(arrays, Mapping) else results

"""`downsample`: reduce the resolution of an array."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Literal

from draster._api.conversion.array_conversion import is_lazy, to_buffer, to_expr
from draster._api.conversion.streams import on_callers_stream
from draster._api.frameworks import composed
from draster._api.namespace.dispatch import lazy_result, new_result
from draster._api.namespace.lowering import lowered
from draster._expr import downsampling
from draster._kernels import downsampling as kernels
from draster._storage.marks import Marks, marking_attrs
from draster._storage.memory import check_dtype


@lowered(composed.downsample)
def downsample(
    x: Any, /, factors: int | Sequence[int], method: Literal["mean", "mode", "nearest"] = "mean"
) -> Any:
    """Reduce each block of shape `factors` to one value, as `tensorstore.downsample` does.

    `factors` is one integer for each axis, or one for all. A partial block at the edge is kept.
    A "mean" of integers rounds half to even, a tied "mode" is the smallest value, and "nearest"
    takes the first. The dtype stays the same.
    """
    if is_lazy(x):
        expr = to_expr(x)
        result = downsampling.downsample(expr, factors, method)
        if method == "mean" and expr.dtype.kind in "iuf" and result is not expr:
            for fill in Marks.stated(marking_attrs(expr.metadata), expr.dtype).fills[:1]:
                warnings.warn(
                    f"the mean counts {fill}, which marks missing values, as a number; "
                    "use method='nearest', or replace it with NaN first",
                    stacklevel=2,
                )
        return lazy_result(result, [x])
    with on_callers_stream([x]):
        src = to_buffer(x)
        check_dtype(src.dtype)
        checked = downsampling.checked_factors(src.shape, src.dtype, factors, method)
        dst, finished = new_result(x, src, downsampling.coarser(src.shape, checked))
        if dst.size:
            kernels.downsample(dst, src, tuple(map(min, checked, src.shape)), method, threads=None)
        return finished()

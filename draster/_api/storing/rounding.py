"""Apply `keepbits`: round away the low bits of floats, so that they compress better."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._api.storing.by_name import by_name, data_arrays
from draster._expr.nodes import Expr
from draster._expr.tree import map_sources
from draster._kernels.cuda_plans.conversions import rounding
from draster._storage.converted import ConvertedSource
from draster._storage.marks import Marks, is_float, numbers_in

_RUN_ITEMS = 2**16  # so that the steps work in the cache


def with_kept_bits(
    exprs: Mapping[str, Expr], group_attrs: Mapping[str, Any], keepbits: Any
) -> dict[str, Expr]:
    """Round the floating-point data. Raise `ValueError` for a setting that can round nothing."""
    if keepbits is None:
        return dict(exprs)
    data = data_arrays(exprs, group_attrs)
    widths = {name: bits for name in data if (bits := _mantissa_bits(exprs[name].dtype))}
    option = keepbits if isinstance(keepbits, Mapping) else {None: keepbits}
    for key, bits in option.items():
        if bits is not None:
            meant = by_name({key: bits}, list(exprs), data, "keepbits")
            _check(bits, key, max([widths.get(name, 0) for name in meant], default=0))
    kept = by_name(option, list(exprs), data, "keepbits")
    return dict(exprs) | {
        name: _rounded(exprs[name], int(bits))
        for name, bits in kept.items()
        if bits < widths.get(name, 0)
    }


def _check(bits: Any, key: str | None, widest: int) -> None:
    if isinstance(bits, bool) or not hasattr(bits, "__index__"):
        raise TypeError(f"keepbits must be a whole number, not {bits!r}")
    what = "the result" if key is None else repr(key)
    if not widest:
        raise ValueError(
            f"keepbits rounds floating-point data, but not coordinates, and {what} has none"
        )
    if not 0 <= operator.index(bits) <= widest:
        raise ValueError(f"keepbits must be from 0 to {widest} for {what}, not {bits}")


def _mantissa_bits(dtype: np.dtype[Any]) -> int:
    """Return 0 for a dtype that is not rounded."""
    fits = is_float(dtype) and dtype.itemsize in (2, 4, 8)
    import ml_dtypes

    return int(ml_dtypes.finfo(dtype.type).nmant) if fits else 0


def _rounded(expr: Expr, bits: int) -> Expr:
    metadata, dtype = expr.metadata, expr.dtype
    marks = Marks.of(metadata, dtype)
    own = [fill for fill in numbers_in(metadata.fill_value) if fill == fill]
    marks = marks._replace(fills=tuple(sorted({*marks.fills, *own})))
    convert = functools.partial(
        ConvertedSource,
        dtype=dtype,
        function=_round_bits,
        args=(_mantissa_bits(dtype) - bits, marks),
        signature=("keepbits", bits, tuple(marks)),
        work_bytes=3 * dtype.itemsize + 4,
        work_items=_RUN_ITEMS,
        kernel=rounding(dtype, _mantissa_bits(dtype) - bits, marks.fills, marks.low, marks.high),
    )
    return map_sources(expr, convert).with_metadata(metadata)


def _round_bits(values: np.ndarray, out: np.ndarray, dropped: int, marks: Marks) -> None:
    """Round half to even. A value stays if it is, or would become, missing or not finite."""
    native = values.dtype if values.dtype.isnative else values.dtype.newbyteorder()
    unsigned = np.dtype(f"u{values.itemsize}")
    src, dst = values.reshape(-1), out.reshape(-1)
    for start in range(0, src.size, _RUN_ITEMS):
        old = src[start : start + _RUN_ITEMS].astype(native, copy=False)
        bits = old.view(unsigned) >> dropped
        bits &= 1
        bits += (1 << (dropped - 1)) - 1
        bits += old.view(unsigned)
        bits &= ~unsigned.type((1 << dropped) - 1)
        new = bits.view(native)
        with np.errstate(invalid="ignore"):
            stays = ~(np.isfinite(old) & np.isfinite(new))
            if marks != Marks():
                stays |= marks.missing(old) | marks.missing(new)
        np.copyto(new, old, where=stays)
        dst[start : start + _RUN_ITEMS] = new

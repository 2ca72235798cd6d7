"""Convert new values to the numbers that an existing array stores for them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import time_units
from draster._api.datasets.attribute_checks import unlike_quantity
from draster._api.storing.missing import for_new_target, stated_fill
from draster._expr import build
from draster._expr.nodes import Expr
from draster._expr.selection import held_values
from draster._expr.tree import map_sources
from draster._storage.converted import ConvertedSource
from draster._storage.marks import Marks, is_float, is_real, marking_attrs
from draster._storage.metadata import Metadata
from draster._storage.recoded import Packing, unpack

_SCALING = ("scale_factor", "add_offset")
_ROUNDING_FILTERS = ("astype", "bitround", "fixedscaleoffset", "quantize")
_RUN_ITEMS = 2**15  # so that the steps work in the cache


class Coding(NamedTuple):
    """What an array's stored numbers mean."""

    packing: Packing
    marks: Marks

    @classmethod
    def of(cls, metadata: Metadata, dtype: np.dtype[Any], *, ranges: bool) -> Coding:
        marks = Marks.of(metadata, dtype)
        packing = Packing.of(metadata.attrs, dtype)._replace(missing=(), kind="")
        return cls(packing, marks if ranges else marks._replace(low=None, high=None))

    @property
    def scales(self) -> bool:
        return self.packing[:2] != (1, 0)


def as_stored(label: str, expr: Expr, dtype: np.dtype[Any], target: Metadata) -> Expr:
    """Return `expr` in the dtype and packing of an existing array.

    Raises `ValueError` if a value does not fit, which may take a read of them all to find out.
    """
    check_units(label, expr.metadata, target)
    if is_real(expr.dtype) and is_real(dtype):
        return _numbers_as_stored(label, for_new_target(expr), dtype, target)
    if dtype.hasobject:  # strings of any length
        dtype = np.result_type(expr.dtype, "U1") if expr.dtype.kind in "SU" else np.dtype("U1")
    kinds = {expr.dtype.kind, dtype.kind}
    if len(kinds) > 1 and kinds != {"S", "U"} and not np.can_cast(expr.dtype, dtype, "equiv"):
        raise TypeError(f"{label} holds {expr.dtype}, and the target's holds {dtype}")
    if expr.dtype == dtype or (kinds in ({"U"}, {"S"}) and np.can_cast(expr.dtype, dtype)):
        return build.astype(expr, dtype).with_metadata(target)
    return _checked(expr, target, dtype=dtype, function=_cast_exactly, args=(label,), work_bytes=64)


def through_filters(label: str, expr: Expr) -> Expr:
    """Return stored values as they will be read back, if the target has filters that round them.

    Raises `ValueError` for a value that a filter's own dtype does not hold.
    """
    chain = expr.metadata.compressor.configs if expr.metadata.compressor else ()
    filters = tuple(itertools.takewhile(lambda config: config["id"] in _ROUNDING_FILTERS, chain))
    if not filters or not is_real(expr.dtype):
        return expr
    conversion = {"function": _filter, "args": (filters, label), "work_bytes": 40}
    return _checked(expr, expr.metadata, dtype=expr.dtype, **conversion)


def _filter(values: np.ndarray, out: np.ndarray, filters: tuple[Any, ...], label: str) -> None:
    import numcodecs

    own = {} if filters[0]["id"] in ("bitround", "astype") else {"dtype": values.dtype.str}
    codec = numcodecs.get_codec({**own, **filters[0]})
    with np.errstate(all="ignore"):
        coded = np.array(codec.encode(values.flatten()))
        if filters[1:]:
            _filter(coded.copy(), coded, filters[1:], label)
        out[...] = np.reshape(codec.decode(coded), out.shape)
    if coded.dtype.kind in "iu" and filters[0]["id"] != "bitround":
        step = 1 / abs(filters[0].get("scale", 1))
        if (wrong := ~np.isclose(out, values, rtol=2**-22, atol=step)).any():
            raise _misfit(label, values[wrong][0], f"{filters[0]['id']} filter to {coded.dtype}")


def check_units(label: str, own: Metadata, target: Metadata) -> None:
    key = unlike_quantity(own.attrs, target.attrs)
    if time_units.is_date(own.attrs.get("units")) and "units" not in target.attrs:
        key = "units"
    if key:
        raise ValueError(
            f"{label} has the {key} {own.attrs[key]!r:.80}, and the target's has "
            f"{target.attrs.get(key)!r:.80}: convert it first"
        )


def _numbers_as_stored(label: str, expr: Expr, dtype: np.dtype[Any], target: Metadata) -> Expr:
    own = expr.metadata
    # xarray ignores valid ranges, and keeps them in packed units when it unpacks.
    ranges = not own.encoding.get("encoded")
    theirs = Coding.of(target, dtype, ranges=ranges)
    if not marking_attrs(target):  # it takes NetCDF's default fills as they are, as a copy does
        own = dataclasses.replace(own, encoding={})
    ours = Coding.of(own, expr.dtype, ranges=ranges)
    if ranges and not own.attrs and expr.dtype.kind in "iu" and dtype.kind in "iu":
        # Integers that come with no attributes are taken to be stored ones.
        ours = theirs = Coding(theirs.packing, Marks())
    rounds = expr.dtype.kind in "iu" and expr.dtype.itemsize == 8 and is_float(dtype)
    widens = np.can_cast(expr.dtype, dtype) and not rounds and not ours.marks.kind
    if ours == theirs and (expr.dtype == dtype or widens):
        return build.astype(expr, dtype).with_metadata(target)

    # Unpack as precisely as xarray does, so that floats equal those that it would have stored.
    scaling = [np.asarray(own.attrs[key]).dtype for key in _SCALING if key in own.attrs]
    single = dtype == np.float32 and all(np.can_cast(d, dtype) for d in [expr.dtype, *scaling])
    work = np.dtype(np.float32 if single and not theirs.scales else np.float64)
    fill = stated_fill(target, dtype)
    args = ours, theirs, np.nan if fill is None and is_float(dtype) else fill, work, label
    return _checked(
        expr, target, dtype=dtype, function=_recode, args=args, work_bytes=48, work_items=_RUN_ITEMS
    )


def _checked(expr: Expr, target: Metadata, **conversion: Any) -> Expr:
    expr = map_sources(expr, functools.partial(ConvertedSource, **conversion))
    for _ in held_values(expr):
        pass
    return expr.with_metadata(target)


def _cast_exactly(values: np.ndarray, out: np.ndarray, label: str) -> None:
    np.copyto(out, values, casting="unsafe")
    if (wrong := (out.astype(values.dtype) != values) & (values == values)).any():
        raise _misfit(label, values[wrong][0], out.dtype)


def _recode(values: np.ndarray, out: np.ndarray, *how: Any) -> None:
    src, dst = values.reshape(-1), out.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, src.size, _RUN_ITEMS):
            _recode_run(src[start : start + _RUN_ITEMS], dst[start : start + _RUN_ITEMS], *how)


def _recode_run(
    values: np.ndarray,
    out: np.ndarray,
    ours: Coding,
    theirs: Coding,
    fill: Any,
    work: np.dtype[Any],
    label: str,
) -> None:
    missing, numbers = ours.marks.missing(values), ours.marks.numbers(values)
    if rescales := ours.packing != theirs.packing:
        unpack(values, numbers := np.empty(values.shape, work), ours.packing, ours.marks)
        numbers -= theirs.packing.offset
        numbers /= theirs.packing.scale
    if theirs.scales and not is_float(out.dtype) and is_float(numbers.dtype):
        numbers = np.rint(numbers)
    stored = theirs.marks.numbers(out)
    np.copyto(stored, numbers, casting="unsafe")
    if is_float(out.dtype) and (rescales or is_float(numbers.dtype)):
        wrong = np.isinf(stored) & ~np.isinf(numbers)
    else:
        wrong = (stored != numbers) | (stored.astype(numbers.dtype) != numbers)
    wrong = (wrong | theirs.marks.missing(out)) & ~missing
    if wrong.any():
        value = ours.marks.numbers(values)[wrong][0].item()
        if ours.scales:
            value = value * ours.packing.scale + ours.packing.offset
        packed = f" with scale_factor {theirs.packing.scale} and add_offset {theirs.packing.offset}"
        masked = ", where it would count as missing" * bool(theirs.marks.missing(out)[wrong][0])
        raise _misfit(label, value, f"{out.dtype}{packed * theirs.scales}{masked}")
    if missing.any():
        if fill is None:
            raise ValueError(
                f"{label} has missing values, and the target has no _FillValue to mark them with"
            )
        out[missing] = fill


def _misfit(label: str, value: Any, coding: Any) -> ValueError:
    return ValueError(
        f"{label} holds {value}, which does not fit the target's {coding}; "
        "copy the target to a new one with a wider dtype, or correct the data"
    )

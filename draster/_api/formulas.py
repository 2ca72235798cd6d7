"""Fuse elementwise functions of one stored array into the pass that reads it.

Such a function commutes with moving values, so it is applied to each block as it is read, like a
cast. An array remembers the formula that made it, so that `where(isnan(x), 0, x)` is still seen to
be a function of `x` alone.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from draster._expr.nodes import Expr
from draster._expr.tree import map_sources
from draster._storage.converted import ConvertedSource
from draster._storage.memory import check_dtype
from draster._storage.metadata import Metadata

MAX_TERMS = 32  # shared terms are evaluated again, so a loop could double the work each round
_RUN_ITEMS = 2**15  # a run's temporaries stay in cache
_WIDEST_ITEM_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Term:
    """Applies `function` to terms or scalars. With no function, it stands for the input."""

    function: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, values: np.ndarray) -> Any:
        if self.function is None:
            return values
        operands = [item(values) if isinstance(item, Term) else item for item in self.operands]
        return self.function(*operands, **self.options)

    def count(self) -> int:
        return 1 + sum([item.count() for item in self.operands if isinstance(item, Term)])


class Formula(NamedTuple):
    base: Expr
    term: Term = Term()


def mapped(formula: Formula, dtype: np.dtype[Any] | None = None) -> Expr:
    """Return the formula as an expression. By default `dtype` is found on an empty array."""
    base, term = formula
    if dtype is None:
        dtype = term(np.empty(0, base.dtype)).dtype
    check_dtype(dtype)
    convert = functools.partial(
        ConvertedSource,
        dtype=dtype,
        function=_evaluate,
        args=(term,),
        signature=functools.partial(_signature, dtype, term),
        work_bytes=term.count() * max(_WIDEST_ITEM_BYTES, dtype.itemsize, base.dtype.itemsize),
        work_items=_RUN_ITEMS,
    )
    return map_sources(base, convert).with_metadata(layout_of(base))


def layout_of(expr: Expr) -> Metadata:
    """Return the metadata without units, packing and fill value, which new values invalidate."""
    return dataclasses.replace(expr.metadata, attrs={}, fill_value=None, encoding={})


def _evaluate(values: np.ndarray, out: np.ndarray, term: Term) -> None:
    src, dst = values.reshape(-1), out.reshape(-1)
    with np.errstate(all="ignore"):  # a block may hold values that the result leaves out
        for start in range(0, src.size, _RUN_ITEMS):
            dst[start : start + _RUN_ITEMS] = term(src[start : start + _RUN_ITEMS])


def _signature(dtype: np.dtype[Any], term: Term) -> Any:
    from dask.base import tokenize

    return dtype, tokenize(term)

"""Cast a lazy array. The cast is done to each block as it is read."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from draster._api.conversion import values
from draster._api.conversion.array_conversion import to_expr
from draster._api.conversion.dtypes import as_dtype
from draster._api.formulas import MAX_TERMS, Formula, Term
from draster._api.handle import Handle
from draster._expr import build
from draster._expr.dask_source import reads_dask
from draster._expr.materialize import device_of
from draster._expr.nodes import Affine, Concat, Expr, Leaf, Reshape
from draster._expr.tree import walk
from draster._kernels.casting import cast_array

H = TypeVar("H", bound=Handle)


def astype(array_type: type[H], x: Any, dtype: Any, *, copy: bool = True) -> H:
    """Return the values of `x`, a lazy array of any kind, as `dtype`."""
    expr, dtype = to_expr(x), as_dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds references; compute() the array first")
    if dtype.kind in "SUVmM":  # NumPy completes a dtype such as `str` from the one that it casts
        dtype = np.empty(0, expr.dtype).astype(dtype).dtype
    if dtype == expr.dtype and isinstance(x, array_type):
        return array_type(expr)._with_formula(x._formula) if copy else x
    if device_of(expr) == "cuda" and values.in_memory(expr):
        return array_type(build.from_array(cast_array(_on_gpu(expr), dtype, copy=True)))
    base, term = getattr(x, "_formula", None) or Formula(expr)
    formula = Formula(base, Term(np.astype, (term, dtype))) if term.count() < MAX_TERMS else None
    return array_type(cast(expr, dtype))._with_formula(formula)


def cast(expr: Expr, dtype: np.dtype[Any]) -> Expr:
    """Cast without raising on a value that `expr` leaves out, such as text that is no number."""
    parses = expr.dtype.kind in "SU" and dtype.kind != expr.dtype.kind
    if parses and expr.size and reads_dask(expr) and not all(map(_keeps_all, walk(expr))):
        # Dask would cast its blocks whole, so the selection goes first.
        expr = to_expr(values.to_dask(expr)).with_metadata(expr.metadata)
    return build.astype(expr, dtype)


def _on_gpu(expr: Expr) -> Any:
    """Return the values for reading, if possible as a view: they then move as they are cast."""
    if isinstance(expr, Affine) and (array := values.view_of(expr.children[0])) is not None:
        first = array[(*[slice(i, i + 1) for i in expr.origin], ...)]
        strides = [step and step * array.strides[axis] for axis, step in expr.moves]
        return type(array)(expr.shape, array.dtype, first.data, strides)
    return values.load(expr, "a cast")


def _keeps_all(node: Expr) -> bool:
    """Tell whether the node is sure to hold every value of its children."""
    if not isinstance(node, Affine):
        return isinstance(node, Leaf | Reshape | Concat)
    moved = {axis: n for n, (axis, step) in zip(node.shape, node.moves, strict=True) if step}
    return all(moved.get(axis, 1) == n for axis, n in enumerate(node.children[0].shape))

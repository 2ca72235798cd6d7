"""Implement `x[key] = value` by giving `x` a new expression. No source is ever written to."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._api.conversion import values
from draster._api.conversion.array_conversion import is_lazy, key_on_host, to_buffer, to_expr
from draster._api.datasets.attribute_checks import check_readable_as
from draster._api.delegation import call_by_name
from draster._api.handle import Handle
from draster._api.lazy import casting
from draster._expr import build, indexing, ops
from draster._expr.materialize import device_of
from draster._expr.nodes import Expr
from draster._extras import is_instance


def assign(array_type: type[Handle], x: Handle, key: Any, value: Any) -> None:
    if is_lazy(value):
        check_readable_as(to_expr(value), "the value", x._node, "the array")
    stored = not values.fits_in_memory(x._node) or (
        is_lazy(value) and not values.fits_in_memory(to_expr(value))
    )
    if stored and (expr := _lazily(array_type, x, key, value)) is not None:
        x._node, x._formula, x._unshared = expr, None, None
        return
    # Assignments in a row, with no read between them, share one copy.
    key, target = key_on_host(key), x._unshared
    if target is None:
        target = values.load_copy(x._expr, "this assignment")
    if is_lazy(value):
        value = values.load(to_expr(value), "this assignment", device_of(x._node))
    value = to_buffer(value) if hasattr(value, "__dlpack_device__") else value
    if isinstance(target, np.ndarray):
        target[key] = value
    else:
        from draster._kernels.cuda.casting import set_items

        set_items(target, key, value)
    x._node = build.from_array(target).with_metadata(x._node.metadata)
    x._formula, x._unshared = None, target


def _lazily(array_type: type[Handle], x: Handle, key: Any, value: Any) -> Expr | None:
    old = x._expr
    if not is_lazy(value) and not hasattr(value, "__dlpack_device__"):
        value = np.array(value, old.dtype)
    patch = casting.astype(Handle, Handle(to_expr(value)), old.dtype, copy=False)._expr
    if not is_lazy(value):  # it would otherwise be read only when the result is evaluated
        patch = values.snapshot(patch)
    if getattr(key, "shape", None) == old.shape and key.dtype == bool and not patch.ndim:
        key = key.data if is_instance(key, "xarray", "DataArray") else key
        mask = key if is_lazy(key) else array_type(values.snapshot(to_expr(key)))
        masked = call_by_name(array_type, "where", (mask, array_type(patch), x), {})
        return masked._expr.with_metadata(old.metadata)
    return _fused(old, key_on_host(key), patch)


def _fused(x: Expr, key: Any, value: Expr) -> Expr | None:
    """Assign lazily. Returns None if the key has several arrays, or an array and an integer."""
    selected = indexing.index(x, key).shape
    while value.ndim > len(selected) and value.shape[0] == 1:
        value = ops.squeeze(value, 0)
    value = ops.broadcast_to(value, selected)
    if not value.size:
        return x
    positions = _outer_positions(x, key)
    if positions is None:
        return None
    patch = build.reshape(value, tuple(map(len, positions)))
    return _replaced(x, positions, patch, 0).with_metadata(x.metadata)


def _outer_positions(x: Expr, key: Any) -> list[Any] | None:
    """Return a range or a 1-d array for each axis, given a key that is known to be valid."""
    entries = [entry for entry in key if entry is not None]
    listed = [np.asarray(e) for e in entries if e is not ... and not isinstance(e, slice)]
    arrays = [array for array in listed if array.ndim or array.dtype == bool]
    if arrays and (len(listed) > 1 or arrays[0].ndim != 1):
        return None
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    before, after = entries[:at], entries[at + 1 :]
    entries = [*before, *[slice(None)] * (x.ndim - len(before) - len(after)), *after]
    positions: list[Any] = []
    for entry, extent in zip(entries, x.shape, strict=True):
        if isinstance(entry, slice):
            positions.append(range(extent)[entry])
        elif arrays:
            positions.append(np.arange(extent)[arrays[0]])
        else:
            start = operator.index(entry) % extent
            positions.append(range(start, start + 1))
    return positions


def _replaced(x: Expr, positions: Sequence[Any], patch: Expr, axis: int) -> Expr:
    """Replace along `axis` and the axes after it. On those before, `x` is already narrowed."""
    if axis == x.ndim:
        return patch
    chosen, extent = positions[axis], x.shape[axis]
    if isinstance(chosen, range) and (chosen.step == 1 or len(chosen) == 1):
        start, stop = chosen[0], chosen[-1] + 1
        middle = _replaced(build.narrow(x, axis, range(start, stop)), positions, patch, axis + 1)
        before, after = (build.narrow(x, axis, r) for r in (range(start), range(stop, extent)))
        return build.join([before, middle, after], axis)
    middle = _replaced(ops.take(x, np.asarray(chosen), axis), positions, patch, axis + 1)
    order = np.arange(extent)
    order[np.asarray(chosen)] = extent + np.arange(len(chosen))
    return ops.take(build.join([x, middle], axis), order, axis)

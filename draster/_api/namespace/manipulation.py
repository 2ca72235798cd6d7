"""Rearrange arrays. Each function returns the kind of array that it is given."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from draster._api.conversion.array_conversion import (
    as_integers,
    from_buffer,
    is_lazy,
    on_host,
    to_buffer,
    to_expr,
)
from draster._api.conversion.streams import on_callers_stream
from draster._api.datasets.attribute_checks import check_joinable
from draster._api.frameworks import composed
from draster._api.namespace.dispatch import apply, lazy_result
from draster._api.namespace.lowering import lowered
from draster._expr import ops, padding, patterns
from draster._expr.nodes import Expr
from draster._expr.ops import Axes
from draster._kernels import kernels_for, reference, taking
from draster._storage.memory import device_of

_SMALL_BYTES = 2**18  # copied sooner than regions are worked out
# NumPy joins so few arrays sooner than the kernels start, if they are tiny or have long runs.
_FEW_ARRAYS, _TINY_BYTES, _JOINED_BYTES, _LONG_RUN_ITEMS = 16, 2**13, 2**21, 128


def _viewed(x: Any, view: Callable[[Any], Any], operation: Callable[[Expr], Expr]) -> Any:
    """Apply `operation` to a lazy array's expression, or `view` to an eager array's memory."""
    if is_lazy(x):
        return apply(operation, x)
    with on_callers_stream([x]):
        return from_buffer(view(to_buffer(x)), x)


def _copied(x: Any, view: Callable[[Any], Any], operation: Callable[[Expr], Expr]) -> Any:
    """Do as `_viewed` does, but make an eager result a contiguous copy."""
    return _viewed(x, lambda a: kernels_for(device_of(a)).contiguous(view(a)), operation)


def _numpy_if_small(function: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Any:
    """Call NumPy on a small NumPy array. Returns None for other arrays, or if NumPy raises."""
    if type(x) is np.ndarray and 0 < x.nbytes <= _SMALL_BYTES and x.ndim and not x.dtype.hasobject:
        with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):
            return function(np.ascontiguousarray(x), *args, **options)
    return None


@lowered()
def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    """Reorder the axes: axis `i` of the result is axis `axes[i]` of `x`."""
    if type(x) is np.ndarray and not x.dtype.hasobject:  # small calls count microseconds
        return kernels_for("cpu").contiguous(x.transpose(axes))
    return _copied(x, lambda a: a.transpose(axes), lambda e: ops.permute_dims(e, axes))


@lowered()
def matrix_transpose(x: Any, /) -> Any:
    """Swap the last two axes."""
    return _copied(x, lambda a: a.mT, ops.matrix_transpose)


@lowered()
def moveaxis(x: Any, source: Axes, destination: Axes, /) -> Any:
    """Move axes to new places, keeping the others in order."""
    return _copied(
        x,
        lambda a: np.moveaxis(a, source, destination),
        lambda e: ops.moveaxis(e, source, destination),
    )


@lowered()
def flip(x: Any, /, *, axis: Axes | None = None) -> Any:
    """Reverse the given axes, or all of them."""

    def view(array: Any) -> Any:
        flipped = np.flip(array, axis)  # type: ignore[arg-type]
        return flipped if array.ndim else array  # NumPy's is then a scalar

    return _copied(x, view, lambda e: ops.flip(e, axis))


@lowered()
def reshape(x: Any, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Any:
    """Return the same elements, in row-major order, under another shape. One extent may be -1.

    An eager result is a view where one exists, unless `copy` is true.
    """

    def eager(array: Any) -> Any:
        if not copy and array.flags.c_contiguous:
            return array.reshape(shape)
        if not copy:
            # A host array with the same strides tells, without a copy, whether a view exists.
            twin = np.lib.stride_tricks.as_strided(
                np.empty(1, array.dtype), array.shape, array.strides
            )
            try:
                twin.reshape(shape, copy=False)
            except ValueError:
                if copy is False:
                    raise
            else:
                return array.reshape(shape)
        return kernels_for(device_of(array)).contiguous(array).reshape(shape)

    return _viewed(x, eager, lambda e: ops.reshape(e, shape))


@lowered()
def squeeze(x: Any, /, axis: Axes | None = None) -> Any:
    """Remove axes of length 1. An eager result is a view."""
    return _viewed(x, lambda a: a.squeeze(axis), lambda e: ops.squeeze(e, axis))


@lowered()
def expand_dims(x: Any, /, axis: Axes = 0) -> Any:
    """Insert axes of length 1. An eager result is a view."""
    axes = ops.as_shape(axis)
    return _viewed(x, lambda a: np.expand_dims(a, axes), lambda e: ops.expand_dims(e, axes))


@lowered()
def broadcast_to(x: Any, /, shape: int | Sequence[int]) -> Any:
    """Repeat `x` to fill `shape`. An eager result is a view."""
    return _viewed(x, lambda a: np.broadcast_to(a, shape), lambda e: ops.broadcast_to(e, shape))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that arrays of these shapes broadcast to."""
    return np.broadcast_shapes(*shapes)


@lowered()
def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    """Broadcast the arrays to their common shape. Eager results are views."""
    shape = np.broadcast_shapes(*[x.shape if hasattr(x, "shape") else np.shape(x) for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)


@lowered()
def sliding_window_view(x: Any, window_shape: Axes, axis: Axes | None = None) -> Any:
    """Return every window of `window_shape`, on new last axes.

    An eager result is a read-only view.
    """
    return _viewed(
        x,
        lambda a: np.lib.stride_tricks.sliding_window_view(a, window_shape, axis),  # type: ignore[call-overload, arg-type]
        lambda e: ops.sliding_window_view(e, window_shape, axis),
    )


def _suits_numpy_join(arrays: Sequence[Any], axis: int, stack: bool) -> bool:
    """Tell whether these are a few small NumPy arrays: tiny, or copied in long runs."""
    if not 0 < len(arrays) <= _FEW_ARRAYS or set(map(type, arrays)) != {np.ndarray}:
        return False
    nbytes = sum([x.nbytes for x in arrays])
    if not _TINY_BYTES < nbytes <= _JOINED_BYTES:
        return nbytes <= _TINY_BYTES
    first = axis if axis >= 0 else axis + arrays[0].ndim + stack
    runs = [math.prod(x.shape[first:]) * x.flags.c_contiguous for x in arrays]
    return min(runs) >= _LONG_RUN_ITEMS


def _joined(arrays: Sequence[Any], axis: int | None, *, stack: bool) -> Any:
    if not isinstance(arrays, list | tuple):
        arrays = [arrays[i] for i in range(len(arrays))]
    if axis is not None and _suits_numpy_join(arrays, axis, stack):
        joined = reference.join(arrays, axis, stack=stack)
        if joined is not None:
            return joined
    if arrays and axis is not None and not is_lazy(arrays[0]):
        with on_callers_stream(arrays):
            first = to_buffer(arrays[0])
            # Another library's arrays are joined as quickly, once each has been imported.
            alike = type(first) is not type(arrays[0]) and len(set(map(type, arrays))) == 1
            buffers = list(map(to_buffer, arrays)) if alike else arrays
            joined = kernels_for(device_of(first)).join(buffers, axis, stack=stack)
            if joined is not None:
                return from_buffer(joined, arrays[0])
    join: Callable[[Sequence[Expr], Any], Expr] = ops.stack if stack else ops.concat
    return _apply_join(lambda exprs: join(exprs, axis), arrays, ("join", axis, stack))


def _apply_join(join: Callable[[Sequence[Expr]], Expr], arrays: Sequence[Any], key: Any) -> Any:
    def operation(*exprs: Expr) -> Expr:
        check_joinable(exprs)
        return join(exprs)

    return apply(operation, *arrays, key=key)


@lowered(lists=True)
def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    """Join arrays along an axis they have; with `axis=None`, flatten them first."""
    return _joined(arrays, axis, stack=False)


@lowered(lists=True)
def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return _joined(arrays, axis, stack=True)


@lowered()
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    """Split an array into its slices along an axis."""
    if is_lazy(x):
        return tuple(lazy_result(part, [x]) for part in ops.unstack(to_expr(x), axis))
    with on_callers_stream([x]):
        buffer = to_buffer(x)
        if buffer.ndim == 0:
            raise ValueError("cannot unstack an array of 0 dimensions")
        moved = kernels_for(device_of(buffer)).contiguous(np.moveaxis(buffer, axis, 0))
        return tuple(from_buffer(moved[i, ...], x) for i in range(len(moved)))


@lowered(composed.block, lists=True)
def block(arrays: Any) -> Any:
    """Assemble an array from nested lists of blocks, as `numpy.block` does."""
    key = "block", _nested(itertools.count(), arrays)
    return _apply_join(lambda es: ops.block(_nested(iter(es), arrays)), ops.flattened(arrays), key)


def _nested(items: Iterator[Any], like: Any) -> Any:
    return [_nested(items, part) for part in like] if isinstance(like, list) else next(items)


@lowered()
def roll(x: Any, /, shift: Axes, *, axis: Axes | None = None) -> Any:
    """Shift elements along axes, wrapping around; with `axis=None`, along the flattened array."""
    if (rolled := _numpy_if_small(np.roll, x, shift, axis)) is not None:
        return rolled
    return apply(lambda e: ops.roll(e, shift, axis), x, key=("roll", shift, axis))


@lowered(composed.fftshift)
def fftshift(x: Any, axes: Axes | None, sign: int) -> Any:
    """Roll each axis by half its length. A `sign` of -1 gives the inverse."""

    def operation(e: Expr) -> Expr:
        chosen = range(e.ndim) if axes is None else ops.as_shape(axes)
        return ops.roll(e, [sign * (e.shape[axis] // 2) for axis in chosen], chosen)

    return apply(operation, x, key=("half roll", axes, sign))


@lowered(composed.tile)
def tile(x: Any, repetitions: Axes, /) -> Any:
    """Repeat the whole array along each axis."""
    return apply(lambda e: ops.tile(e, repetitions), x, key=("tile", repetitions))


@lowered()
def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    """Repeat each element, by one count or by a count for each."""
    if type(repeats) is not int and not is_lazy(x):
        with on_callers_stream([x]):
            src, along = _along(buffer := to_buffer(x), axis)
            repeats = as_integers(repeats, buffer, "repeats")
            if repeats.shape in ((), (1,)):
                repeats = int(repeats.item())
            elif src is not None and repeats.shape == (src.shape[along],):
                repeated = kernels_for(device_of(src)).repeat(src, repeats, along)
                if repeated is not None:
                    return from_buffer(repeated, x)
    key = "repeat", repeats, axis
    return apply(lambda e: ops.repeat(e, on_host(repeats), axis), x, key=key)


@lowered()
def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    """Return the elements at `indices` along an axis. The indices are read at once."""
    if not is_lazy(x):
        with on_callers_stream([x]):
            src, along = _along(to_buffer(x), axis)
            if src is not None and (indices := as_integers(indices, src, "indices")).size:
                taken = kernels_for(device_of(src)).take(src, indices, along)
                if taken is not None:
                    return from_buffer(taken, x)
    return apply(lambda e: ops.take(e, on_host(indices), axis), x)


def _along(buffer: Any, axis: int | None) -> tuple[Any, int]:
    """Return the array and axis that a kernel's `take` or `repeat` works on; None if it cannot."""
    if not buffer.nbytes or not buffer.ndim:
        return None, 0
    if axis is not None:
        return buffer, normalize_axis_index(axis, buffer.ndim)
    if buffer.ndim > 1 and not buffer.flags.c_contiguous:
        if buffer.nbytes > _SMALL_BYTES:
            return None, 0
        buffer = kernels_for(device_of(buffer)).contiguous(buffer)
    return buffer.reshape(-1), 0


@lowered()
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    """Take the elements at `indices` along one axis, separately for each position on the others."""
    if type(x) is np.ndarray and not x.dtype.hasobject:
        if not (type(indices) is np.ndarray and taking.is_index(indices.dtype)):
            indices = as_integers(indices, x, "indices")
        if (taken := taking.take_along_axis(x, indices, axis)) is not None:
            return taken
    return apply(lambda e: ops.take_along_axis(e, on_host(indices), axis), x)


@lowered(composed.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Any:
    """Pad as `numpy.pad` does, in the modes constant, edge, reflect, symmetric and wrap."""
    padding.check_mode(mode, kwargs)
    if (padded := _numpy_if_small(np.pad, array, pad_width, mode, **kwargs)) is not None:
        return padded
    key = "pad", pad_width, mode, kwargs
    return apply(lambda e: padding.pad(e, pad_width, mode, kwargs), array, key=key)


@lowered(composed.rearrange, lists=True)
def rearrange(x: Any, pattern: str, /, **sizes: int) -> Any:
    """Split, reorder, merge and repeat axes by an einops pattern, such as "t y x -> (y x) t".

    `sizes` gives the lengths that the shape does not determine. A list of arrays is stacked first.
    """
    if isinstance(x, list | tuple) and x and all(hasattr(item, "shape") for item in x):
        key = "stack and rearrange", pattern, sizes
        return _apply_join(lambda es: patterns.rearrange(ops.stack(es), pattern, sizes), x, key)
    key = "rearrange", pattern, sizes
    return apply(lambda e: patterns.rearrange(e, pattern, sizes), x, key=key)

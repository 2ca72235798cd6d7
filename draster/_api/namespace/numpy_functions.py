"""Implement NumPy's rearranging functions with NumPy's signatures, so that they stay lazy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from draster._api import numpy_protocols
from draster._api.lazy.array import Array
from draster._api.namespace import creation, dtypes, manipulation
from draster._api.namespace.copying import copyto
from draster._expr import ops

lazy = creation.asarray


def _joined(
    join: Callable[..., Any],
    arrays: Any,
    axis: Any = 0,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    arrays = list(map(lazy, arrays))
    if dtype is not None:
        arrays = [x.astype(dtype, casting=casting) for x in arrays]
    return join(arrays, axis=axis)


concatenate = functools.partial(_joined, manipulation.concat)


def _at_least(rank: int, x: Any) -> Array:
    x = lazy(x)
    while x.ndim < rank:
        x = x[..., None] if x.ndim == 2 else x[None]
    return x


def at_least(rank: int, *arrays: Any) -> Any:
    results = tuple(_at_least(rank, x) for x in arrays)
    return results[0] if len(results) == 1 else results


def hstack(tup: Any, **options: Any) -> Any:
    arrays = [_at_least(1, x) for x in tup]
    return concatenate(arrays, int(arrays[0].ndim > 1), **options)


def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lazy, tup)], 1)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    ary = lazy(ary)
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        cuts = np.asarray(indices_or_sections).tolist()
    elif (count := int(indices_or_sections)) > 0:
        each, extra = divmod(ary.shape[axis], count)
        cuts = [i * each + min(i, extra) for i in range(1, count)]
    else:
        raise ValueError("number sections must be larger than 0")
    parts = map(slice, [None, *cuts], [*cuts, None])
    return [ary[(*[slice(None)] * axis, part)] for part in parts]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if not np.ndim(indices_or_sections) and ary.shape[axis] % int(indices_or_sections):
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


def rot90(m: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = manipulation.flip(m, axis=second).swapaxes(first, second)
    return m.copy()


def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    axis, start = normalize_axis_index(axis, a.ndim), start + a.ndim * (start < 0)
    return manipulation.moveaxis(a, axis, start - (axis < start))


def take(a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Any:
    a = lazy(a)
    extent = a.size if axis is None else a.shape[axis]
    if mode == "wrap":
        indices = np.asarray(indices) % extent
    elif mode == "clip":
        indices = np.clip(np.asarray(indices), 0, extent - 1)
    elif mode != "raise":
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return manipulation.take(a, indices, axis=axis)


def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr = lazy(arr)
    positions = np.arange(arr.size if axis is None else arr.shape[axis])
    kept = np.delete(positions, obj if isinstance(obj, slice) else np.asarray(obj))
    return manipulation.take(arr, kept, axis=axis)


def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    moves = mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    if moves and options.get("reflect_type", "even") == "even":
        return manipulation.pad(array, pad_width, mode, **options)
    # dask has these modes too, but gets some of them wrong.
    return lazy(np.pad(np.asarray(array), pad_width, mode, **options))


def full_like(
    a: Array,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> Any:
    dtype = a.dtype if dtype is None else dtype
    if np.ndim(fill_value):
        return manipulation.broadcast_to(lazy(fill_value, dtype=dtype), shape or a.shape)
    if shape is None:
        return creation.full_like(a, fill_value, dtype=dtype, device=device)
    return creation.full(shape, fill_value, dtype=dtype, device=device or a.device)


def _filled_like(value: Any) -> Callable[..., Any]:
    return lambda a, *args, **options: full_like(a, value, *args, **options)


def numpy_copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    if isinstance(dst, Array):
        raise TypeError("copyto cannot change a lazy array; use x[...] = value")
    if where is True:
        return copyto(dst, src, casting)
    return np.copyto(dst, np.asarray(src), casting, np.asarray(where))


MOVES: dict[Any, Callable[..., Any]] = {
    np.append: lambda arr, values, axis=None: concatenate([arr, values], axis),
    np.array_split: array_split,
    np.astype: creation.astype,
    np.atleast_1d: functools.partial(at_least, 1),
    np.atleast_2d: functools.partial(at_least, 2),
    np.atleast_3d: functools.partial(at_least, 3),
    np.block: manipulation.block,
    np.broadcast_arrays: lambda *args, subok=False: manipulation.broadcast_arrays(*args),
    np.broadcast_to: lambda array, shape, subok=False: manipulation.broadcast_to(array, shape),
    np.can_cast: lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting),
    np.column_stack: column_stack,
    np.concatenate: concatenate,
    np.copy: lambda a, *layout, **options: a.copy(),
    np.copyto: numpy_copyto,
    np.delete: delete,
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: Array(
        ops.diagonal(a._expr, offset, axis1, axis2)
    ),
    np.dsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, 2),
    np.dstack: lambda tup: concatenate([_at_least(3, x) for x in tup], 2),
    np.empty_like: _filled_like(None),
    np.expand_dims: lambda a, axis: manipulation.expand_dims(a, axis),
    np.fft.fftshift: lambda x, axes=None: manipulation.fftshift(x, axes, 1),
    np.fft.ifftshift: lambda x, axes=None: manipulation.fftshift(x, axes, -1),
    np.flip: lambda m, axis=None: manipulation.flip(m, axis=axis),
    np.fliplr: lambda m: manipulation.flip(m, axis=1),
    np.flipud: lambda m: manipulation.flip(m, axis=0),
    np.full_like: full_like,
    np.hsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)),
    np.hstack: hstack,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    sliding_window_view: lambda x, window_shape, axis=None, subok=False, writeable=False: (
        manipulation.sliding_window_view(x, window_shape, axis)
    ),
    np.linalg.matrix_transpose: manipulation.matrix_transpose,
    np.matrix_transpose: manipulation.matrix_transpose,
    np.moveaxis: lambda a, source, destination: manipulation.moveaxis(a, source, destination),
    np.ndim: lambda a: a.ndim,
    np.ones_like: _filled_like(1),
    np.pad: pad,
    np.ravel: lambda a, order="C": a.ravel(order),
    np.repeat: lambda a, repeats, axis=None: manipulation.repeat(a, repeats, axis=axis),
    np.reshape: lambda a, shape, order="C", copy=None: a.reshape(shape, order=order),
    np.result_type: dtypes.result_type,
    np.roll: lambda a, shift, axis=None: manipulation.roll(a, shift, axis=axis),
    np.rollaxis: rollaxis,
    np.rot90: rot90,
    np.shape: lambda a: a.shape,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.split: split,
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.stack: functools.partial(_joined, manipulation.stack),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.take: take,
    np.take_along_axis: lambda arr, indices, axis=-1: manipulation.take_along_axis(
        lazy(arr).ravel() if axis is None else lazy(arr), indices, axis=axis or 0
    ),
    np.tile: lambda A, reps: manipulation.tile(A, reps),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.unstack: manipulation.unstack,
    np.vsplit: lambda ary, indices_or_sections: split(ary, indices_or_sections, 0),
    np.vstack: lambda tup, **options: concatenate([_at_least(2, x) for x in tup], **options),
    np.zeros_like: _filled_like(None),
}
numpy_protocols.MOVES.update(MOVES)

"""Lower draster's functions to JAX's. Each has the signature of the function of its name."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from draster._api.conversion.array_conversion import is_lazy, on_host, to_buffer
from draster._api.conversion.dtypes import as_dtype, optional_dtype
from draster._api.frameworks import shapes
from draster._expr import ops
from draster._kernels import kernels_for

LARGE_BYTES = 2**20  # `python -m benchmarks.frameworks` set this
_ALIGNMENT_BYTES = 64  # XLA adopts memory that is aligned so, and copies any other
_SHORT_ITEMS = ("int2", "int4", "uint2", "uint4", "float4", "float6_")

broadcast_to, flip, squeeze = jnp.broadcast_to, jnp.flip, jnp.squeeze
imag, real, tril, triu = jnp.imag, jnp.real, jnp.tril, jnp.triu
unstack = jnp.unstack


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def is_tracked(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_concrete(x: Any) -> bool:
    return is_array(x) and not is_tracked(x)


def has_fixed_shape(x: Any) -> bool:
    return True


def finished(result: Any, x: Any) -> Any:
    """Return what a call on `x` gave. An eager result has a firm dtype, as a NumPy array has."""
    if x.dtype.type.__name__.startswith(_SHORT_ITEMS):
        raise TypeError(f"draster does not move {x.dtype}, whose items are smaller than a byte")
    if isinstance(result, tuple):
        return tuple([finished(part, x) for part in result])
    weak = is_concrete(result) and getattr(result, "weak_type", False)
    return result.astype(result.dtype) if weak else result


def _new(result: Any, x: Any) -> Any:
    """JAX returns its input if nothing moves, and donating either would then delete both."""
    return result.copy() if result is x and is_concrete(x) else result


def is_final(error: Exception) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError)


def asarray(value: Any, like: Any) -> Any:
    if is_lazy(value):
        raise TypeError("a lazy array cannot be combined with a traced one: compute() it first")
    return jnp.asarray(value)


def arange(start: Any, stop: Any, like: Any) -> Any:
    return jnp.arange(start, stop)


def full(like: Any, shape: Sequence[Any], value: Any) -> Any:
    return jnp.full_like(like, value, shape=shape)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    _check_no_device(device)
    dtype = optional_dtype(dtype)
    if isinstance(fill_value, int):
        np.asarray(fill_value, x.dtype if dtype is None else dtype)  # raises where JAX would wrap
    return jnp.full_like(x, fill_value, dtype)


def adopted(result: Any, x: Any) -> Any:
    return result


def put(x: Any, indices: Any, values: Any) -> Any:
    return x.at[indices].set(values)


def moved(x: Any, moves: shapes.Moves) -> Any:
    ours = not is_tracked(x) and x.nbytes >= LARGE_BYTES and _is_on_one_cpu(x)
    library: Any = np if ours else jnp
    y = to_buffer(x) if ours else x
    y = y if moves.split is None else y.reshape(moves.split)
    y = y if moves.order is None else y.transpose(moves.order)
    y = y if moves.spread is None else library.broadcast_to(y, moves.spread)
    y = _aligned_copy(y) if ours else y
    y = y if moves.merged is None else y.reshape(moves.merged)
    if ours:
        return jax.device_put(y, x.device if x.committed else None, may_alias=True)
    return _new(y, x)


def _is_on_one_cpu(x: Any) -> bool:
    plain = isinstance(x.dtype, np.dtype) and not x.weak_type  # so not a random key
    return plain and getattr(x.device, "platform", None) == "cpu"


def _aligned_copy(view: np.ndarray) -> np.ndarray:
    memory = np.empty(view.nbytes + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    out = memory[start : start + view.nbytes].view(view.dtype).reshape(view.shape)
    kernels_for("cpu").copy(out, view)
    return out


def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    order = range(x.ndim)[::-1] if axes is None else axes
    return moved(x, shapes.Moves(None, shapes.as_tuple(order), None, None))


def matrix_transpose(x: Any, /) -> Any:
    return moveaxis(x, -1, -2)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Any:
    numbered = np.broadcast_to(0, range(x.ndim))  # each axis's extent is its number
    return permute_dims(x, np.moveaxis(numbered, source, destination).shape)


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Any:
    reshaped = jnp.reshape(x, shapes.as_tuple(shape))
    return _new(reshaped, x) if copy else reshaped


def expand_dims(x: Any, /, axis: Any = 0) -> Any:
    return jnp.expand_dims(x, axis)


def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    if not all(map(is_array, arrays)):
        raise TypeError("a traced array can be broadcast only with other JAX arrays")
    return tuple(jnp.broadcast_arrays(*arrays))


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = shapes.as_tuple(range(x.ndim) if axis is None else axis)
    axes = tuple([shapes.axis_index(a, x.ndim) for a in axes])
    for a, window in zip(axes, shapes.as_tuple(window_shape), strict=True):
        if not 0 <= window <= x.shape[a]:
            raise ValueError(f"a window of {window} does not fit an axis of {x.shape[a]}")
        places = jnp.arange(x.shape[a] - window + 1)[:, None] + jnp.arange(window)
        x = jnp.moveaxis(jnp.take(x, places, a), a + 1, -1)
    return x


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return jnp.diagonal(x, offset, -2, -1)


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    return _new(jnp.concatenate(_alike(arrays), axis), arrays[0])


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    return jnp.stack(_alike(arrays), axis)


def _alike(arrays: Sequence[Any]) -> list[Any]:
    """Promote as NumPy does, where it can: JAX would make int32 and float16 a float16."""
    arrays = [x if is_array(x) else asarray(x, None) for x in arrays]
    if len(dtypes := {x.dtype for x in arrays if not x.weak_type}) > 1:
        with contextlib.suppress(TypeError):
            dtype = jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))
            return [x.astype(dtype) for x in arrays]
    return arrays


def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    return jnp.where(condition, *_alike([x1, x2]))


def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Any:
    return jnp.roll(x, shift, axis)


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    if axis is None or not x.ndim:
        x, axis = x.reshape(-1), axis or 0
    counts = ops.integers(on_host(repeats), "repeats")
    if (counts < 0).any():
        raise ValueError("repeats may not contain negative values")
    return jnp.repeat(x, counts.item() if counts.shape in ((), (1,)) else counts, axis)


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    if axis is None or not x.ndim:
        x, axis = x.reshape(-1), axis or 0
    return jnp.take(x, _checked(indices, x.shape[axis]), axis)


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    return jnp.take_along_axis(x, _checked(indices, x.shape[axis]), axis)


def _checked(indices: Any, extent: Any) -> Any:
    """Raise `IndexError` for an index that JAX would answer with NaN, if its value is known."""
    if any(map(is_tracked, jax.tree.leaves(indices))):
        return jnp.asarray(indices)
    places = ops.integers(indices if is_array(indices) else on_host(indices), "indices")
    known = places.size and isinstance(extent, int)
    if known and not -extent <= places.min() <= places.max() < extent:
        raise IndexError(f"an index is out of bounds for an axis of size {extent}")
    return indices if is_array(indices) and indices.dtype.kind == "i" else places


def pad(x: Any, widths: Sequence[Any], mode: str, options: Mapping[str, Any]) -> Any:
    if not x.ndim:
        return _new(x, x)
    if "constant_values" in options:
        values = shapes.pairs(options["constant_values"], x.ndim)
        options = {"constant_values": tuple(values)}
    return jnp.pad(x, widths, mode, **options)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    _check_no_device(device)
    return jnp.astype(x, as_dtype(dtype), copy=copy)


def _check_no_device(device: Any) -> None:
    if device is not None:
        raise TypeError("a traced array cannot be given a `device`: use jax.device_put")


def copyto(dst: Any, src: Any, casting: Any = "same_kind") -> None:
    raise ValueError("assignment destination is read-only: JAX arrays are immutable")

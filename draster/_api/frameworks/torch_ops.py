"""Lower draster's functions to PyTorch's. Each has the signature of the function of its name.

Views are always PyTorch's own, so autograd knows of them. Only the copy that ends a call may go to
`torch_kernels`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from draster._api.conversion.tracking import is_traced, needs_gradient
from draster._api.frameworks import composed, shapes
from draster._api.frameworks.shapes import as_tuple, axis_index
from draster._api.frameworks.torch_kernels import (
    SHORT_RUN_ITEMS,
    contiguous,
    evaluate,
    gathered,
    has_fixed_shape as has_fixed_shape,
    is_eager,
    is_large,
    is_plain,
    suits_copy,
    suits_expression,
)

# ruff: noqa: I001 (it would give each name a statement of its own)
from draster._api.frameworks.torch_values import (
    alike,
    arange as arange,
    asarray as asarray,
    astype as astype,
    copyto as copyto,
    full as full,
    full_like as full_like,
    integers,
    where as where,
)
from draster._expr import ops, padding

_PAD_MODES = {"edge": "replicate", "reflect": "reflect"}
_CACHED_ROW_BYTES = 2**13  # in a shorter row, PyTorch gathers faster than the kernel
_FEW_INDICES = 2**13  # which reach the host sooner than a GPU finds their range
_PADDED_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor)


def finished(result: Any, x: Any) -> Any:
    return result


def is_final(error: Exception) -> bool:
    """Return whether an error must reach the caller as it is."""
    return (
        is_dynamo_compiling()
        or isinstance(error, torch.cuda.OutOfMemoryError)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def is_concrete(x: Any) -> bool:
    """Return whether code that works on memory may read `x`."""
    return is_array(x) and is_eager(x) and is_plain(x) and not needs_gradient(x)


def adopted(result: Any, x: Any) -> Any:
    """Copy a new result that NumPy or CuPy allocated into PyTorch's memory. `x` is its input."""
    foreign = is_array(result) and not result.untyped_storage().resizable()
    return result.clone() if foreign and result.data_ptr() != x.data_ptr() else result


def put(x: Any, indices: Any, values: Any) -> Any:
    return x.index_put_((indices,), values)


def moved(x: Any, moves: shapes.Moves) -> Any:
    split, order, spread, merged = moves
    x = x if split is None else x.reshape(split)
    x = x if order is None else x.permute(order)
    x = contiguous(x if spread is None else x.expand(spread))
    return x if merged is None else x.view(merged)


def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    if type(axes) is not tuple:
        axes = as_tuple(range(x.ndim)[::-1] if axes is None else axes)
    return contiguous(x.permute(axes))


def matrix_transpose(x: Any, /) -> Any:
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs at least 2 dimensions, not {x.ndim}")
    return contiguous(x.mT)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Any:
    return contiguous(x.movedim(_axes(source, x), _axes(destination, x)))


def _axes(axis: Any, x: Any) -> tuple[Any, ...]:
    """Return the axes as a tuple. PyTorch checks them, but lets a scalar have an axis 0."""
    axes = as_tuple(axis)
    if not x.ndim and axes:
        axis_index(axes[0], 0)
    return axes


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Any:
    if type(shape) is not tuple:
        shape = as_tuple(shape)
    if copy:
        return contiguous(x).view(shape)
    if copy is None and (is_dynamo_compiling() or x.is_contiguous() or not suits_copy(x)):
        return x.reshape(shape)
    try:
        return x.view(shape)
    except RuntimeError:
        if copy is False:
            raise ValueError(f"cannot reshape to {shape} without a copy") from None
    return contiguous(x).view(shape)


def squeeze(x: Any, /, axis: Any = None) -> Any:
    if axis is None:
        return x.squeeze()
    axes = (axis,) if type(axis) is int else _axes(axis, x)
    squeezed = x.squeeze(axes)
    if squeezed.ndim + len(axes) != x.ndim and x.ndim:
        raise ValueError(f"cannot squeeze axes {axes}: their size is not 1")
    return squeezed


def expand_dims(x: Any, /, axis: Any = 0) -> Any:
    if type(axis) is int:
        return x.unsqueeze(axis)
    axes = as_tuple(axis)
    places = sorted({axis_index(a, x.ndim + len(axes)) for a in axes})
    if len(places) < len(axes):
        raise ValueError("repeated axis")
    for place in places:
        x = x.unsqueeze(place)
    return x


def broadcast_to(x: Any, /, shape: Any) -> Any:
    shape = shape if type(shape) is tuple else as_tuple(shape)
    if has_fixed_shape(x) and -1 in shape:
        raise ValueError("all elements of broadcast shape must be non-negative")
    return x.expand(shape)


def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    return tuple(torch.broadcast_tensors(*arrays))


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    ndim = x.ndim
    axes = range(ndim) if axis is None else as_tuple(axis)
    for a, window in zip(axes, as_tuple(window_shape), strict=True):
        x = x.unfold(axis_index(a, ndim), window, 1)
    return x


def real(x: Any, /) -> Any:
    return x.real


def imag(x: Any, /) -> Any:
    return x.imag if x.is_complex() else torch.zeros_like(x)


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return contiguous(x.diagonal(offset, -2, -1))


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    return contiguous(x.movedim(axis, 0)).unbind()


def tril(x: Any, /, *, k: int = 0) -> Any:
    return (x.expand(x.shape * 2) if x.ndim == 1 else x).tril(k)


def triu(x: Any, /, *, k: int = 0) -> Any:
    return (x.expand(x.shape * 2) if x.ndim == 1 else x).triu(k)


def flip(x: Any, /, *, axis: Any = None) -> Any:
    axes = _axes(range(x.ndim) if axis is None else axis, x)
    if is_large(x, for_expression=True) and suits_expression([x], slow=_flips_slowly(x, axes)):
        key = "flip", axes
        return evaluate(lambda e: ops.flip(e, axes), key, [x], lambda g: [flip(g, axis=axes)])
    return x.flip(axes).contiguous()


def _flips_slowly(x: Any, axes: Sequence[int]) -> bool:
    """PyTorch reverses long rows in vectors, except those of 16-bit floats."""
    last = max([axis_index(axis, x.ndim) for axis in axes], default=0)
    run, row = math.prod(x.shape[last + 1 :]), math.prod(x.shape[last:])
    if run == 1 and x.is_floating_point() and x.itemsize == 2:
        return True
    return (row if run == 1 else run) <= SHORT_RUN_ITEMS or _is_turned(x)


def _is_turned(x: Any) -> bool:
    return not x.is_contiguous() and x.stride(-1) > 1


def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Any:
    shifts, axes = shapes.shifts_and_axes(shift, 0 if axis is None else axis)
    if axis is None:
        return roll(reshape(x, (-1,)), shifts, axis=axes).view(x.shape)
    if not axes:
        return contiguous(x)
    if is_large(x, for_expression=True) and suits_expression(
        [x], slow=len(axes) > 1 or _is_turned(x)
    ):
        key, back = ("roll", shifts, axes), [-distance for distance in shifts]
        return evaluate(
            lambda e: ops.roll(e, shifts, axes), key, [x], lambda g: [roll(g, back, axis=axes)]
        )
    return x.roll(shifts, axes).contiguous()


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    tensors = alike(arrays)
    if axis is None:
        tensors, axis = [reshape(x, (-1,)) for x in tensors], 0
    elif len({x.ndim for x in tensors}) > 1:  # PyTorch would pass over an empty vector
        raise ValueError("all the input arrays must have the same number of dimensions")
    if is_large(tensors[0]) and _suits_join(tensors, axis, tensors[0].ndim):
        key, lengths = ("join", axis, False), [x.shape[axis] for x in tensors]
        return evaluate(
            lambda *es: ops.concat(es, axis), key, tensors, lambda g: g.split(lengths, axis)
        )
    return torch.cat(tensors, axis).contiguous()


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    tensors = alike(arrays)
    if is_large(tensors[0]) and _suits_join(tensors, axis, tensors[0].ndim + 1):
        key = "join", axis, True
        return evaluate(lambda *es: ops.stack(es, axis), key, tensors, lambda g: g.unbind(axis))
    return torch.stack(tensors, axis).contiguous()


def _suits_join(tensors: Sequence[Any], axis: int, ndim: int) -> bool:
    run_items = math.prod(tensors[0].shape[axis_index(axis, ndim) :])
    slow = run_items <= SHORT_RUN_ITEMS or _is_turned(tensors[0])
    return suits_expression(tensors, slow=slow)


def _along(x: Any, axis: int | None) -> tuple[Any, int]:
    if axis is None or not x.ndim:
        x = x.flatten()
    return x, axis_index(axis or 0, x.ndim)


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    x, axis = _along(x, axis)
    if isinstance(repeats, (list, tuple)) and len(repeats) == 1:
        repeats = repeats[0]
    if isinstance(repeats, (int, torch.SymInt)):
        if repeats < 0:
            raise ValueError("negative dimensions are not allowed")
        shape = list(x.shape)
        spread = [*shape[: axis + 1], repeats, *shape[axis + 1 :]]
        return contiguous(x.unsqueeze(axis + 1).expand(spread)).flatten(axis, axis + 1)
    listed = isinstance(repeats, (list, tuple))
    if listed and min(repeats, default=0) < 0:
        raise ValueError("repeats may not contain negative values")
    total = sum(repeats) if listed else None  # a compiler then knows the result's shape
    return x.repeat_interleave(integers(repeats, x), axis, output_size=total)


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    if axis is None or not x.ndim:
        x, axis = _along(x, axis)
    places, usable = _indices(indices, x, axis)
    if places.ndim != 1:
        axis = axis_index(axis, x.ndim)
        shape = (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
        return take(x, places.reshape(-1), axis=axis).view(shape)
    if usable:
        return x.index_select(axis, places)
    if is_eager(x) and x.is_cpu:  # where a bad index raises at once, and leaves no trace
        if not x.numel():  # PyTorch would not look at the indices
            _check_bounds(places, x.shape[axis])
        # PyTorch is as fast as the kernel on longer runs.
        if axis in (-1, x.ndim - 1) and x.ndim > 1 and is_large(x):
            along = places.view([1] * (x.ndim - 1) + [len(places)])
            slow = x.dtype is not torch.float32  # for which alone it has a loop of its own
            if (taken := gathered(x, along, x.ndim - 1, slow=slow)) is not None:
                return taken
        try:
            return x.index_select(axis, places)
        except (IndexError, RuntimeError):
            pass  # it takes no negative indices, which are too rare to look for first
    return x[(slice(None),) * axis_index(axis, x.ndim) + (places,)].contiguous()


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    axis = axis_index(axis, x.ndim)
    places, usable = _indices(indices, x, axis)
    if places.ndim != x.ndim:
        raise ValueError("`indices` and the array must have the same number of dimensions")
    ours, theirs = list(x.shape), list(places.shape)
    extent, count = ours.pop(axis), theirs.pop(axis)
    if ours != theirs:
        common = [b if a == 1 else a for a, b in zip(ours, theirs, strict=True)]
        x = x.expand([*common[:axis], extent, *common[axis:]])
        places = places.expand([*common[:axis], count, *common[axis:]])
    if usable:
        return x.gather(axis, places)
    far_apart = is_large(x) and extent * x.stride(axis) * x.itemsize >= _CACHED_ROW_BYTES
    if far_apart and (taken := gathered(x, places, axis, slow=False)) is not None:
        return taken
    if is_eager(x) and x.is_cpu:
        try:
            return x.gather(axis, places)
        except RuntimeError:
            pass  # as in `take`
    return x.gather(axis, places.add(places < 0, alpha=extent))


def _indices(indices: Any, x: Any, axis: int) -> tuple[Any, bool]:
    """Return int64 indices beside `x`, and whether they were found to count from the start.

    Those for a GPU are checked first, since a bad one would end the process's work there.
    """
    if x.is_cuda and has_fixed_shape(x):
        if not getattr(indices, "is_cuda", False):
            indices = integers(indices, x.new_empty(0, device="cpu"))
        elif indices.dtype is not torch.int64:
            indices = integers(indices, indices)
        usable = _check_bounds(indices, x.shape[axis])
        return indices if indices.device == x.device else indices.to(x.device), usable
    if x.is_cpu and type(indices) is torch.Tensor and indices.dtype is torch.int64:
        return indices if indices.is_cpu else indices.cpu(), False
    return integers(indices, x), False


def _check_bounds(places: Any, extent: int) -> bool:
    """Raise `IndexError` if the values can be read now. Return True if none is then negative.

    This waits for a GPU that holds them.
    """
    if is_traced(places) or (places.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    if not (count := places.numel()):
        return False
    if count <= _FEW_INDICES:
        values = places.cpu().numpy().view(np.uint64)  # so that negative ones are huge
        if values.item(values.argmax()) < extent:
            return True
    least, most = torch.stack(places.aminmax()).tolist()
    if least < -extent or most >= extent:
        raise IndexError(f"an index is out of bounds for an axis of size {extent}")
    return least >= 0


def pad(x: Any, widths: Sequence[Any], mode: str, options: Mapping[str, Any]) -> Any:
    value = options.get("constant_values", 0)
    if isinstance(value, (int, float)) and widths:
        ends = [n for pair in widths[::-1] for n in pair]
        constant, rank = mode == "constant", _image_rank(x, ends) if mode in _PAD_MODES else 0
        if is_large(x, for_expression=True) and suits_expression(
            [x], slow=not (constant or rank) or _is_turned(x), invertible=constant
        ):
            inner = tuple([slice(w[0], w[0] + n) for w, n in zip(widths, x.shape, strict=True)])
            key = "pad", widths, mode, options
            return evaluate(
                lambda e: padding.pad(e, widths, mode, options), key, [x], lambda g: [g[inner]]
            )
        if constant:
            return torch.constant_pad_nd(x, ends, value).contiguous()
        if rank:
            images = x.reshape(-1, *x.shape[-rank:])
            padded = torch.nn.functional.pad(images, ends[: 2 * rank], _PAD_MODES[mode])
            return padded.view(x.shape[:-rank] + padded.shape[1:])
    return composed.pad_each_axis(sys.modules[__name__], x, widths, mode, options)


def _image_rank(x: Any, ends: list[int]) -> int:
    """Count the last axes that are padded, if PyTorch can pad them: three at most, by a little."""
    while ends[-2:] == [0, 0]:
        ends = ends[:-2]
    rank = len(ends) // 2
    if not (0 < rank <= 3 and has_fixed_shape(x) and x.numel()):
        return 0
    if not (x.itemsize > 1 if x.is_floating_point() else x.is_cpu and x.dtype in _PADDED_INTEGERS):
        return 0
    shape = x.shape
    fits = all(width < shape[-1 - k // 2] for k, width in enumerate(ends))
    return rank if fits and not torch.is_autocast_enabled("cpu") else 0

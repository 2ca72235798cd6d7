"""Lower the functions that are made of others. `xp` is `torch_ops` or `jax_ops`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from draster._api.frameworks import shapes
from draster._expr import ops, padding
from draster._regions.region import Region, normalize_regions


def rearrange(xp: Any, x: Any, pattern: str, /, **sizes: Any) -> Any:
    if isinstance(x, (list, tuple)):
        x = xp.stack(x)
    find = shapes.cached_pattern_moves if xp.has_fixed_shape(x) else shapes.pattern_moves
    return xp.moved(x, find(pattern, x.shape, tuple(sizes.items())))


def tile(xp: Any, x: Any, repetitions: Any, /) -> Any:
    counts = shapes.as_tuple(repetitions)
    shape = (1,) * (len(counts) - x.ndim) + tuple(x.shape)
    counts = (1,) * (len(shape) - len(counts)) + counts
    return xp.moved(x, shapes.repeating(shape, counts, each=False))


def block(xp: Any, arrays: Any) -> Any:
    depth, first = 0, arrays
    while isinstance(first, list):
        depth, first = depth + 1, first[0]
    rank = max([depth, *[getattr(item, "ndim", 0) for item in ops.flattened(arrays)]])

    def assemble(item: Any, level: int) -> Any:
        if isinstance(item, list) != (level > 0):
            raise ValueError("list depths are mismatched: all blocks must be nested equally deep")
        if level:
            return xp.concat([assemble(part, level - 1) for part in item], axis=-level)
        item = xp.asarray(item, first)
        return item if item.ndim == rank else item.reshape((1,) * (rank - item.ndim) + item.shape)

    return assemble(arrays, depth) if depth else xp.reshape(arrays, arrays.shape, copy=True)


def fftshift(xp: Any, x: Any, axes: Any, sign: int) -> Any:
    axes = shapes.as_tuple(range(x.ndim) if axes is None else axes)
    return xp.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axis=axes)


def meshgrid(xp: Any, *arrays: Any, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij") or not all(xp.is_array(x) for x in arrays):
        raise ValueError("meshgrid needs arrays of one kind, and indexing 'xy' or 'ij'")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes = axes[:2][::-1] + axes[2:]
    shape = [math.prod(arrays[number].shape) for number in axes]
    upright = [[n if a == axis else 1 for a, n in enumerate(shape)] for axis in axes]
    steps = [shapes.Moves(split, None, shape, None) for split in upright]
    return tuple([xp.moved(x, moves) for x, moves in zip(arrays, steps, strict=True)])


def pad(xp: Any, x: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    padding.check_mode(mode, options)
    widths = shapes.pairs(pad_width, x.ndim)
    if any(n < 0 or isinstance(n, float) for pair in widths for n in pair):
        raise ValueError("`pad_width` must be integers that are not negative")
    return xp.pad(x, widths, mode, options)


def pad_each_axis(
    xp: Any, x: Any, widths: Sequence[Any], mode: str, options: Mapping[str, Any]
) -> Any:
    """Pad in any mode, by any width."""
    padded, values = x, shapes.pairs(options.get("constant_values", 0), x.ndim)
    for axis, (before, after) in enumerate(widths):
        if not before and not after:
            continue
        if mode == "constant":
            head, tail = padded.shape[:axis], padded.shape[axis + 1 :]
            first = xp.full(x, (*head, before, *tail), values[axis][0])
            last = xp.full(x, (*head, after, *tail), values[axis][1])
            padded = xp.concat([first, padded, last], axis=axis)
        else:
            places = xp.arange(-before, x.shape[axis] + after, x)
            padded = xp.take(padded, _folded(places, x.shape[axis], mode), axis=axis)
    return xp.reshape(x, x.shape, copy=True) if padded is x else padded


def _folded(places: Any, extent: Any, mode: str) -> Any:
    """Map positions beyond the ends of an axis to those whose values they repeat."""
    if extent == 0:
        raise ValueError(f"can't extend an empty axis using mode {mode!r}")
    if mode == "wrap" or extent == 1:
        return places % extent
    if mode == "edge":
        return places.clip(0, extent - 1)
    if mode == "reflect":
        return extent - 1 - abs(places % (2 * extent - 2) - (extent - 1))
    return (2 * extent - 1 - abs(2 * (places % (2 * extent)) - (2 * extent - 1))) // 2


def downsample(xp: Any, x: Any, /, factors: Any, method: str = "mean") -> Any:
    if xp.is_concrete(x):
        raise NotImplementedError("downsample runs on this array's memory")
    each = (factors,) * x.ndim if isinstance(factors, int) else shapes.as_tuple(factors)
    if len(each) != x.ndim or min(each, default=1) < 1:
        raise ValueError(f"expected {x.ndim} factors of at least 1, not {factors}")
    if method == "nearest":
        picked = x[tuple([slice(None, None, factor) for factor in each])]
        return xp.reshape(picked, picked.shape, copy=True)
    if method != "mean" or "float" not in str(x.dtype):
        raise TypeError("a traced array is downsampled only by 'nearest', or a 'mean' of floats")
    mean = xp.astype(x, x.dtype if x.dtype.itemsize >= 4 else "float32")
    for axis, factor in enumerate(each):
        head, extent, tail = mean.shape[:axis], mean.shape[axis], mean.shape[axis + 1 :]
        count = (extent + factor - 1) // factor
        zeros = xp.full(mean, (*head, count * factor - extent, *tail), 0)
        sums = xp.concat([mean, zeros], axis=axis).reshape((*head, count, factor, *tail))
        sizes = (extent - factor * xp.arange(0, count, x)).clip(max=factor)
        mean = sums.sum(axis + 1) / sizes.reshape((count, *[1] * len(tail)))
    return xp.astype(mean, x.dtype, copy=False)


def raster(
    xp: Any, sources: Sequence[Any], regions: Sequence[Region], shape: Any, fill_value: Any = 0
) -> Any:
    """Number the sources' elements, copy the numbers by the regions, and then gather once."""
    first, shape = sources[0], shapes.as_tuple(shape)
    if not isinstance(sources, (list, tuple)) or all(xp.is_concrete(x) for x in sources):
        raise NotImplementedError("raster runs on these arrays' memory")
    flat = [xp.asarray(x, first).reshape(-1) for x in sources]
    if any(x.dtype != first.dtype for x in flat):
        raise TypeError("the sources must share one dtype")
    sizes, size = [x.shape[0] for x in flat], math.prod(shape)
    places = xp.arange(0, size, first) * 0 + sum(sizes)  # the number of the fill value
    for copy in normalize_regions(regions, sizes, size):
        start = sum(sizes[: copy.origin]) + copy.src
        src, dst = xp.arange(start, start + 1, first), xp.arange(copy.dst, copy.dst + 1, first)
        for axis in copy.axes:
            steps = xp.arange(0, axis.size, first)
            src = (src[:, None] + steps * axis.src_stride).reshape(-1)
            dst = (dst[:, None] + steps * axis.dst_stride).reshape(-1)
        places = xp.put(places, dst, src)
    values = xp.concat([*flat, xp.full(first, (1,), fill_value)])
    return xp.take(values, places, axis=0).reshape(shape)

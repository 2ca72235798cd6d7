"""The regions, packed layouts (NC4HW4) and reshape of the MNN inference engine."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from draster._api.conversion.array_conversion import from_buffer, is_lazy, to_buffer, to_expr
from draster._api.conversion.streams import on_callers_stream
from draster._api.frameworks.lookup import framework_of
from draster._api.frameworks.shapes import Moves, as_tuple, inverse
from draster._api.namespace import manipulation
from draster._api.namespace.dispatch import apply, lazy_result
from draster._api.namespace.lowering import lowered
from draster._expr import build, ops
from draster._expr.nodes import Expr
from draster._kernels import kernels_for
from draster._regions.region import Region, View
from draster._storage.memory import device_of

__all__ = ["pack", "region", "reshape", "unpack"]

_Order = Literal["block", "batch"]


def __dir__() -> list[str]:
    return __all__


def region(ints: Sequence[int], origin: int = 0) -> Region:
    """Return a Region from MNN's `src_offset, *src_strides, dst_offset, *dst_strides, *size`."""
    if len(ints) != 11:
        raise ValueError(f"an MNN region is 11 integers, not {len(ints)}")
    return Region(ints[8:], View(ints[0], ints[1:4]), View(ints[4], ints[5:8]), origin)


def _lowered_pack(xp: Any, x: Any, lanes: int = 4, order: _Order = "block") -> Any:
    batch, channels, *space = x.shape
    if spare := -channels % lanes:
        x = xp.concat([x, xp.full(x, (batch, spare, *space), 0)], axis=1)
    split = (batch, (channels + spare) // lanes, lanes, *space)
    return xp.moved(x, Moves(split, _packed_axes(len(split), order), None, None))


def _lowered_unpack(xp: Any, packed: Any, channels: int, order: _Order = "block") -> Any:
    back = inverse(_packed_axes(packed.ndim, order))
    batch, blocks, lanes, *space = [packed.shape[axis] for axis in back]
    if channels < 0 or blocks != -(-channels // lanes):
        raise ValueError(f"{channels} channels do not make {blocks} blocks of {lanes} lanes")
    plain = xp.moved(packed, Moves(None, back, None, (batch, blocks * lanes, *space)))
    if channels == blocks * lanes:
        return plain
    return xp.reshape(plain[:, :channels], (batch, channels, *space), copy=True)


@lowered(_lowered_pack)
def pack(x: Any, lanes: int = 4, order: _Order = "block") -> Any:
    """Pack `(N, C, ...)` as `(ceil(C / lanes), N, ..., lanes)`, with zeros in the spare lanes.

    Channel `c` goes to lane `c % lanes` of block `c // lanes`. `order="batch"` puts `N` first.
    """
    lanes = operator.index(lanes)
    if lanes < 1:
        raise ValueError(f"lanes must be at least 1, not {lanes}")
    with on_callers_stream([x]):
        source = to_expr(x) if is_lazy(x) else to_buffer(x)
        if source.ndim < 2:
            raise ValueError(f"pack needs an array of shape (N, C, ...), not {source.shape}")
        batch, channels, *space = source.shape
        split = (batch, -(-channels // lanes), lanes, *space)
        axes = _packed_axes(len(split), order)
        if isinstance(source, Expr):
            zeros = build.full(
                (batch, -channels % lanes, *space), None, source.dtype, beside=[source]
            )
            padded = ops.concat([source, zeros], 1)
            return lazy_result(ops.permute_dims(ops.reshape(padded, split), axes), [x])

        packed = np.empty_like(source, shape=[split[axis] for axis in axes], order="C")
        for blocks, planes in _paired_views(packed, source, axes):
            _copy_padded(blocks, planes)
        return from_buffer(packed, x)


@lowered(_lowered_unpack)
def unpack(packed: Any, channels: int, order: _Order = "block") -> Any:
    """Undo `pack`, and return the first `channels` channels as `(N, channels, ...)`."""
    channels = operator.index(channels)
    with on_callers_stream([packed]):
        source = to_expr(packed) if is_lazy(packed) else to_buffer(packed)
        if source.ndim < 3 or source.shape[-1] < 1:
            raise ValueError(
                f"a packed array has blocks, a batch and lanes; {source.shape} does not"
            )
        axes = _packed_axes(source.ndim, order)
        back = np.argsort(axes).tolist()
        batch, blocks, lanes, *space = (source.shape[axis] for axis in back)
        if channels < 0 or blocks != -(-channels // lanes):
            raise ValueError(
                f"{channels} channels do not make {blocks} blocks of {lanes} lanes "
                f"(shape {source.shape}, order {order!r})"
            )
        if isinstance(source, Expr):
            padded = ops.reshape(ops.permute_dims(source, back), (batch, blocks * lanes, *space))
            return lazy_result(build.narrow(padded, 1, range(channels)), [packed])

        plain = np.empty_like(source, shape=(batch, channels, *space), order="C")
        for blocks, planes in _paired_views(source, plain, axes):
            kernels_for(device_of(source)).copy(planes, blocks[..., : planes.shape[-1]])
        return from_buffer(plain, packed)


def reshape(x: Any, shape: Sequence[int], dim_type: Literal["NCHW", "NHWC"] = "NCHW") -> Any:
    """Reshape a tensor in logical `(N, C, ...)` order to a `shape` written in that order.

    An extent of 0 keeps the input's, and one of -1 is inferred. With `"NHWC"`, elements keep the
    order that they have with channels last.
    """
    if dim_type not in ("NCHW", "NHWC"):
        raise ValueError(f"dim_type must be 'NCHW' or 'NHWC', not {dim_type!r}")
    xp = framework_of(x)
    old, new = (x.shape, as_tuple(shape)) if xp else (np.shape(x), ops.as_shape(shape))
    if 0 in new[len(old) :]:
        raise ValueError(f"a 0 in {new} keeps an extent that the shape {tuple(old)} does not have")
    new = tuple(extent or old[axis] for axis, extent in enumerate(new))
    if dim_type == "NCHW":
        return manipulation.reshape(x, new)
    if xp:
        axes = _channels_last(len(new))
        moved = manipulation.permute_dims(x, _channels_last(x.ndim))
        moved = manipulation.reshape(moved, [new[axis] for axis in axes])
        return manipulation.permute_dims(moved, inverse(axes))

    def through_channels_last(expr: Expr) -> Expr:
        resolved, axes = ops.reshape(expr, new).shape, _channels_last(len(new))
        moved = ops.permute_dims(expr, _channels_last(expr.ndim))
        return ops.permute_dims(
            ops.reshape(moved, [resolved[a] for a in axes]), np.argsort(axes).tolist()
        )

    return apply(through_channels_last, x)


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1] if rank > 2 else list(range(rank))


def _packed_axes(rank: int, order: str) -> list[int]:
    """Return the permutation from `(N, blocks, lanes, ...)` to the packed layout."""
    if order not in ("block", "batch"):
        raise ValueError(f"order must be 'block' or 'batch', not {order!r}")
    return [*((1, 0) if order == "block" else (0, 1)), *range(3, rank), 2]


def _paired_views(packed: Any, plain: Any, axes: list[int]) -> list[tuple[Any, Any]]:
    """Return matching views, in packed order, of the full blocks and of a partial last one."""
    lanes, (batch, channels, *space) = packed.shape[-1], plain.shape
    full, rest = divmod(channels, lanes)
    pairs = []
    for first, count, used in ((0, full, lanes), (full, 1, rest)):
        if count and used and plain.size:
            blocks = packed[(slice(None),) * axes.index(1) + (slice(first, first + count),)]
            planes = plain[:, first * lanes : first * lanes + count * used]
            pairs.append((blocks, planes.reshape(batch, count, used, *space).transpose(axes)))
    return pairs


def _copy_padded(blocks: Any, planes: Any) -> None:
    device, used = device_of(blocks), planes.shape[-1]
    if used < blocks.shape[-1]:
        if device == "cpu":
            from draster._kernels import cpu

            cpu.copy_padded(blocks, planes)
            return
        spare = blocks[..., used:]
        zeros = np.broadcast_to(np.zeros_like(spare, shape=()), spare.shape)
        kernels_for(device).copy(spare, zeros)
    kernels_for(device).copy(blocks[..., :used], planes)

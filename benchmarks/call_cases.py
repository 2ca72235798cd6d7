"""Ordinary calls on arrays in memory, as draster, NumPy and PyTorch spell them.

Each makes a new contiguous result, or fills `out`. Where a library has two ways, both are timed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import draster as dr

BFLOAT16, FLOAT8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
C_ORDER = torch.contiguous_format


class Inputs:
    """The arguments of the calls, made from a float32 matrix of `side` by `side` items."""

    def __init__(self, side, convert=lambda x: x):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((side, side), np.float32)
        arrays = {
            "x": x,
            "half": x.astype(BFLOAT16),
            "eighth": x.astype(FLOAT8),
            "double": x[: side // 2].astype(np.float64),
            "out": np.zeros((side, side), np.float16),
            "heads": x.reshape(2, side // 2, 16, side // 16),
            "maps": x.reshape(2, 16, side // 4, side // 8),
            "image": rng.integers(256, size=(side * 375 // 512, side * 25 // 32, 3), dtype="u1"),
            "order": rng.permutation(side),
            "orders": rng.integers(side, size=(side, side)),
            "places": rng.integers(x.size, size=x.size // 4),
            "mask": x > 0,
        }
        vars(self).update({name: convert(array) for name, array in arrays.items()})
        self.halves = [convert(part.copy()) for part in np.split(x, 2)]
        self.rows = [convert(row.copy()) for row in x]


class Call(NamedTuple):
    name: str
    draster: Callable
    numpy: Callable | tuple[Callable, ...]
    torch: Callable | tuple[Callable, ...]
    fused: bool = False  # a transpose and a cast
    lazy: bool = False  # through `dr.asarray`, so that a tensor gives a NumPy array too


def torch_cast(x, dtype):
    return x.to(dtype, memory_format=C_ORDER)


def cast(name, view, dtype, *, fused=False):
    """A call that casts a view. A peer may do better by moving before it casts, or after."""
    theirs = getattr(torch, np.dtype(dtype).name)
    numpy = [lambda a: view(a).astype(dtype, order="C")]
    pytorch = [lambda a: torch_cast(view(a), theirs)]
    if fused:
        numpy.append(lambda a: np.ascontiguousarray(view(a).astype(dtype)))
        pytorch.append(lambda a: view(a).to(theirs).contiguous())
        pytorch.append(lambda a: view(a).contiguous().to(theirs))
    return Call(name, lambda a: dr.astype(view(a), dtype), tuple(numpy), tuple(pytorch), fused)


def permuted(name, field, axes):
    return Call(
        name,
        lambda a: dr.permute_dims(getattr(a, field), axes),
        lambda a: getattr(a, field).transpose(axes).copy(),
        lambda a: getattr(a, field).permute(axes).contiguous(),
    )


def channels_first(a):
    return a.image.swapaxes(0, 2).swapaxes(1, 2)


def fill(copy, a):
    copy(a.out, a.x.T)
    return a.out


CALLS = [
    permuted("transpose", "x", (1, 0)),
    permuted("transpose bfloat16", "half", (1, 0)),
    permuted("swap heads and tokens", "heads", (0, 2, 1, 3)),
    permuted("NCHW to NHWC", "maps", (0, 2, 3, 1)),
    permuted("bytes, HWC to CHW", "image", (2, 0, 1)),
    Call(
        "rearrange into patches",
        lambda a: dr.rearrange(a.x, "(h p) (w q) -> h w (p q)", p=16, q=16),
        lambda a: a.x.reshape(n := len(a.x) // 16, 16, n, 16).swapaxes(1, 2).reshape(n, n, 256),
        lambda a: a.x.view(n := a.x.shape[0] // 16, 16, n, 16).swapaxes(1, 2).reshape(n, n, 256),
    ),
    Call(
        "flip", lambda a: dr.flip(a.x, axis=1), lambda a: a.x[:, ::-1].copy(), lambda a: a.x.flip(1)
    ),
    Call(
        "roll",
        lambda a: dr.roll(a.x, (3, 5), axis=(0, 1)),
        lambda a: np.roll(a.x, (3, 5), (0, 1)),
        lambda a: a.x.roll((3, 5), (0, 1)),
    ),
    Call("pad", lambda a: dr.pad(a.x, 2), lambda a: np.pad(a.x, 2), lambda a: F.pad(a.x, (2,) * 4)),
    Call(
        "pad by reflection",
        lambda a: dr.pad(a.x, 2, mode="reflect"),
        lambda a: np.pad(a.x, 2, mode="reflect"),
        lambda a: F.pad(a.x[None], (2,) * 4, mode="reflect")[0],
    ),
    Call(
        "tile",
        lambda a: dr.tile(a.halves[0], (1, 2)),
        lambda a: np.tile(a.halves[0], (1, 2)),
        lambda a: a.halves[0].tile((1, 2)),
    ),
    Call(
        "repeat",
        lambda a: dr.repeat(a.halves[0], 2, axis=1),
        lambda a: a.halves[0].repeat(2, 1),
        lambda a: a.halves[0].repeat_interleave(2, 1),
    ),
    Call(
        "concat of columns",
        lambda a: dr.concat(a.halves, axis=1),
        lambda a: np.concat(a.halves, axis=1),
        lambda a: torch.cat(a.halves, 1),
    ),
    Call(
        "stack on the last axis",
        lambda a: dr.stack(a.halves, axis=-1),
        lambda a: np.stack(a.halves, -1),
        lambda a: torch.stack(a.halves, -1),
    ),
    Call(
        "stack of all rows",
        lambda a: dr.stack(a.rows),
        (lambda a: np.stack(a.rows), lambda a: np.array(a.rows)),
        lambda a: torch.stack(a.rows),
    ),
    Call("tril", lambda a: dr.tril(a.x), lambda a: np.tril(a.x), lambda a: a.x.tril()),
    Call(
        "triu of a batch",
        lambda a: dr.triu(a.maps),
        lambda a: np.triu(a.maps),
        lambda a: a.maps.triu(),
    ),
    Call(
        "take of rows",
        lambda a: dr.take(a.x, a.order, axis=0),
        lambda a: a.x.take(a.order, 0),
        lambda a: a.x.index_select(0, a.order),
    ),
    Call(
        "take of columns",
        lambda a: dr.take(a.x, a.order, axis=1),
        lambda a: a.x.take(a.order, 1),
        (lambda a: a.x.index_select(1, a.order), lambda a: a.x[:, a.order]),
    ),
    Call(
        "take of single items",
        lambda a: dr.take(a.x, a.places),
        lambda a: a.x.take(a.places),
        lambda a: a.x.take(a.places),
    ),
    *[
        Call(
            f"take_along_axis {axis}",
            functools.partial(lambda n, a: dr.take_along_axis(a.x, a.orders, axis=n), axis),
            functools.partial(lambda n, a: np.take_along_axis(a.x, a.orders, n), axis),
            functools.partial(lambda n, a: a.x.gather(n, a.orders), axis),
        )
        for axis in (0, 1)
    ],
    cast("float32 to float16", lambda a: a.x, np.float16),
    cast("float32 to bfloat16", lambda a: a.x, BFLOAT16),
    cast("float32 to float8", lambda a: a.x, FLOAT8),
    cast("float32 to int32", lambda a: a.x, np.int32),
    cast("float64 to float32", lambda a: a.double, np.float32),
    cast("bfloat16 to float32", lambda a: a.half, np.float32),
    cast("float8 to bfloat16", lambda a: a.eighth, BFLOAT16),
    cast("bytes to float32", lambda a: a.image, np.float32),
    cast("transpose, to float16", lambda a: a.x.T, np.float16, fused=True),
    cast("transpose, bfloat16 to float8", lambda a: a.half.T, FLOAT8, fused=True),
    cast("bytes HWC to float32 CHW", channels_first, np.float32, fused=True),
    Call(
        "copyto, transposed, to float16",
        functools.partial(fill, dr.copyto),
        functools.partial(fill, np.copyto),
        (
            functools.partial(fill, torch.Tensor.copy_),
            lambda a: a.out.copy_(a.x.to(torch.float16).T),
        ),
        fused=True,
    ),
    cast("lazy: transpose, to bfloat16", lambda a: a.x.T, BFLOAT16, fused=True)._replace(
        draster=lambda a: dr.asarray(a.x).T.astype(BFLOAT16).compute(), lazy=True
    ),
    Call(
        "lazy: x[:, order]",
        lambda a: dr.asarray(a.x)[:, a.order].compute(),
        lambda a: a.x.take(a.order, 1),
        (lambda a: a.x.index_select(1, a.order), lambda a: a.x[:, a.order]),
        lazy=True,
    ),
    Call(
        "lazy: take_along_axis",
        lambda a: dr.take_along_axis(dr.asarray(a.x), a.orders, axis=1).compute(),
        lambda a: np.take_along_axis(a.x, a.orders, 1),
        lambda a: a.x.gather(1, a.orders),
        lazy=True,
    ),
    Call(
        "lazy: x[mask]",
        lambda a: dr.asarray(a.x)[a.mask].compute(),
        (lambda a: a.x[a.mask], lambda a: a.x.compress(a.mask.ravel())),
        (lambda a: a.x[a.mask], lambda a: a.x.masked_select(a.mask)),
        lazy=True,
    ),
]

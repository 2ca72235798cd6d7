"""Rearrange arrays of any size at the speed of a plain copy."""

from draster._api.array import Array
from draster._api.copying import copyto, raster
from draster._api.creation import asarray
from draster._api.manipulation import (
    block,
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    pad,
    permute_dims,
    rearrange,
    repeat,
    reshape,
    roll,
    sliding_window_view,
    squeeze,
    stack,
    take,
    tile,
    unstack,
)
from draster._errors import MemoryBudgetError
from draster._regions.region import Region, View

__version__ = "0.1.0"

__all__ = [
    "Array",
    "MemoryBudgetError",
    "Region",
    "View",
    "asarray",
    "block",
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "copyto",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "pad",
    "permute_dims",
    "raster",
    "rearrange",
    "repeat",
    "reshape",
    "roll",
    "sliding_window_view",
    "squeeze",
    "stack",
    "take",
    "tile",
    "unstack",
]

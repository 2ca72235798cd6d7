"""Making lazy arrays."""

from __future__ import annotations

from typing import Any

from draster._api.array import Array
from draster._api.kinds import to_expr


def asarray(obj: Any, /) -> Array:
    """Wrap an in-memory, memory-mapped, Zarr, h5py, TensorStore or dask array. Reads nothing."""
    return Array(to_expr(obj))

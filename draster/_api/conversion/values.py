"""Get a lazy array's values, without a copy if they are already in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._errors import MemoryBudgetError
from draster._expr import build
from draster._expr.gathers import check_indices
from draster._expr.materialize import device_of, materialize
from draster._expr.nodes import Affine, Expr, Leaf
from draster._expr.tree import sources
from draster._kernels import Device
from draster._sizes import format_size
from draster._storage.memory import MemorySource

_ALWAYS_FITS_BYTES = 16 * 2**20  # below this, asking the machine takes longer than the work


def in_memory(expr: Expr) -> bool:
    return all(source.kind == "memory" for source in sources(expr))


def fits(nbytes: int) -> bool:
    if nbytes <= _ALWAYS_FITS_BYTES:
        return True
    from draster.scheduling.planning.budget import default_memory

    return nbytes <= default_memory()


def fits_in_memory(expr: Expr) -> bool:
    """Return whether the values are in memory, or can be.

    A broadcast may be larger than the machine.
    """
    if isinstance(expr, Leaf) and isinstance(expr.source, MemorySource):
        return True
    return in_memory(expr) and fits(expr.nbytes)


def check_fits(nbytes: int, purpose: str) -> None:
    if not fits(nbytes):
        raise MemoryBudgetError(
            f"{purpose} would load {format_size(nbytes)}, more than this machine can spare. "
            "Write the array with draster.store(x, path), take a smaller part of it, or insist "
            "with x.compute(memory=...)"
        )


def view_of(expr: Expr) -> Any | None:
    """Return a NumPy or CuPy view with the value of `expr`, if its source's memory holds one."""
    leaf = expr.children[0] if isinstance(expr, Affine) else expr
    if not isinstance(leaf, Leaf) or not isinstance(leaf.source, MemorySource):
        return None
    array = leaf.source.array
    if not isinstance(expr, Affine):
        return array
    first = array[(*[slice(i, i + 1) for i in expr.origin], ...)]
    if expr.size == 1:
        return first.reshape(expr.shape)
    if not isinstance(array, np.ndarray):
        return None
    strides = [step and step * array.strides[axis] for axis, step in expr.moves]
    moving = {axis for axis, step in expr.moves if step}
    distinct = len(moving) == sum([extent > 1 for extent in expr.shape])
    # as_strided goes through the array interface, which cannot name every dtype.
    items = first.view(f"V{array.itemsize}")
    view = np.lib.stride_tricks.as_strided(items, expr.shape, strides, writeable=distinct)
    return view.view(array.dtype)


def load(expr: Expr, purpose: str, device: Device | None = None) -> Any:
    """Return the values for reading only, since they may be the source's own memory."""
    view = view_of(expr)
    if view is not None and device in (None, "cpu" if isinstance(view, np.ndarray) else "cuda"):
        if expr.nbytes > _ALWAYS_FITS_BYTES and 0 in view.strides:
            check_fits(expr.nbytes, purpose)
        return view
    return load_copy(expr, purpose, device)


def load_copy(expr: Expr, purpose: str, device: Device | None = None) -> Any:
    """Return the values in a new array. Raises `MemoryBudgetError` if they do not fit."""
    home = device_of(expr)
    device = device or home
    if device == "cpu":
        check_fits(expr.nbytes, purpose)
    if device == home and in_memory(expr):
        check_indices([expr])
        return materialize(expr, device)
    from draster.scheduling.running.compute import compute

    return compute(expr, memory=None, scheduler=None, device=device)


def snapshot(expr: Expr) -> Expr:
    """Copy values that are in memory, so that later changes to their source do not show."""
    if not (in_memory(expr) and fits(expr.nbytes)):
        return expr
    return build.from_array(load_copy(expr, "copying")).with_metadata(expr.metadata)


def to_dask(expr: Expr, chunks: Any = "auto", device: str | None = None) -> Any:
    from draster.scheduling.graphs import arrays

    return arrays.to_dask(expr, chunks, device=device)

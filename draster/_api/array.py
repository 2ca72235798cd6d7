"""The lazy array: a handle on an immutable expression."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from draster._expr import indexing, ops
from draster._expr.nodes import Expr
from draster._expr.tree import walk

if TYPE_CHECKING:
    import dask.array


class Array:
    """A lazy array. Rearranging it reads nothing; `compute` and `draster.store` do the work.

    Make one with `draster.asarray` or `draster.open`.
    """

    __module__ = "draster"

    def __init__(self, expr: Expr, /) -> None:
        self._expr = expr

    @property
    def shape(self) -> tuple[int, ...]:
        return self._expr.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._expr.dtype

    @property
    def ndim(self) -> int:
        return self._expr.ndim

    @property
    def size(self) -> int:
        return self._expr.size

    @property
    def nbytes(self) -> int:
        return self._expr.nbytes

    @property
    def T(self) -> Array:
        return Array(ops.permute_dims(self._expr, range(self.ndim)[::-1]))

    @property
    def mT(self) -> Array:
        return Array(ops.matrix_transpose(self._expr))

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        """For each axis the lengths of its chunks, as dask gives them. They follow the source's."""
        cell = self._expr.metadata.chunks or self.shape
        return tuple(
            (c,) * (n // c) + (n % c,) * bool(n % c) if n else (0,)
            for n, c in zip(self.shape, cell, strict=True)
        )

    def __getitem__(self, key: Any) -> Array:
        return Array(indexing.index(self._expr, key))

    def compute(
        self, *, memory: int | str | None = None, scheduler: Any = None, device: str | None = None
    ) -> Any:
        """The values, as a new NumPy array, or a CuPy array on the GPU.

        `memory` includes the result. The arguments are those of `draster.store`.
        """
        from draster.scheduling.compute import compute

        return compute(self._expr, memory=memory, scheduler=scheduler, device=device)

    def to_dask(self, chunks: Any = "auto", *, device: str | None = None) -> dask.array.Array:
        """The same values as a lazy dask array, with one fused task for each chunk."""
        from draster.scheduling.arrays import to_dask

        return to_dask(self._expr, chunks, device=device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a lazy array cannot become a NumPy array without a copy")
        return np.asarray(self.compute(device="cpu"), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_nodes, (walk(self._expr),)

    def __repr__(self) -> str:
        return f"draster.Array(shape={self.shape}, dtype={self.dtype})"


def _from_nodes(nodes: list[Expr]) -> Array:
    return Array(nodes[-1])

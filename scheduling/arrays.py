"""Dask arrays in and out."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr
from draster._regions.box import Box
from draster._storage.memory import check_dtype
from draster._storage.metadata import Metadata
from draster._storage.source import Source


class DaskSource(Source):
    label = "a dask array"

    def __init__(self, array: da.Array) -> None:
        check_dtype(array.dtype)
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks = tuple([extent or 1 for extent in array.chunksize])
        self.metadata = Metadata(chunks=self.chunks)

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.array[box.slices].compute(scheduler="synchronous")

    def fingerprint(self) -> str:
        return self.array.name


def from_dask(array: da.Array) -> Expr:
    return build.from_source(DaskSource(array))


def to_dask(expr: Expr, chunks: Any, *, device: str | None) -> da.Array:
    chunks = da.core.normalize_chunks(chunks, expr.shape, dtype=expr.dtype)

    def block(block_info: Any = None) -> np.ndarray:
        where = block_info[None]["array-location"]
        box = Box(tuple([a for a, _ in where]), tuple([b for _, b in where]))
        return materialize(build.crop(expr, box), "cpu")

    return da.map_blocks(block, chunks=chunks, meta=np.empty((0,) * expr.ndim, expr.dtype))

"""Convert the arrays that xarray has opened, but not read, to expressions.

Such an array is a stack of wrappers: selections and CF decoding over a backend's array. If every
layer is understood, draster reads the file itself. The layers are private to xarray, so they are
recognised by name, and xarray does the reading if one is unknown or has changed.
"""

from __future__ import annotations

import math
import uuid
from typing import Any

import numpy as np
from xarray.core import indexing

from draster._api.conversion.array_conversion import to_expr
from draster._api.formulas import Formula, Term, layout_of, mapped
from draster._expr import build, ops
from draster._expr.indexing import index
from draster._expr.nodes import Expr
from draster._formats.foreign import ForeignSource
from draster._regions.box import Box, Shape
from draster._storage.metadata import Metadata
from draster._storage.source import Source, Traffic

_TRANSPARENT = {"ImplicitToExplicitIndexingAdapter", "CopyOnWriteArray", "MemoryCachedArray"}
_CASTS = {"NativeEndiannessArray", "BoolTypeArray", "BooleanTypeArray"}
_DECODING_COPIES = 3  # of a block: as stored, masked and scaled


def unwrapped(array: Any, chunks: Shape) -> Expr:
    """Return the array as an expression. If xarray reads it, `chunks` stands for the file's."""
    try:
        expr = _layers_as_expr(array)
    except AttributeError:  # a known layer whose private fields have changed
        expr = None
    if expr is None or expr.shape != array.shape:
        expr = build.from_source(_BackendSource(array, chunks))
    return expr.with_metadata(layout_of(expr))  # xarray keeps the attributes itself


def _layers_as_expr(array: Any) -> Expr | None:
    layer = type(array).__name__
    if array.dtype.hasobject:
        return None
    if layer == "ZarrArrayWrapper":
        return to_expr(array.get_array())
    if layer == "NumpyIndexingAdapter":
        return to_expr(array.array)
    known = layer in (*_TRANSPARENT, *_CASTS, "LazilyIndexedArray", "_ElementwiseFunctionArray")
    inner = _layers_as_expr(array.array) if known else None
    if inner is None or layer in _TRANSPARENT:
        return inner
    if layer in _CASTS:
        return build.astype(inner, array.dtype)
    if layer == "_ElementwiseFunctionArray":
        return mapped(Formula(inner, Term(array.func, (Term(),))), array.dtype)
    for axis, entry in reversed(list(enumerate(array.key.tuple))):
        if isinstance(entry, np.ndarray):
            inner = ops.take(inner, entry, axis)
        else:
            inner = index(inner, (*[slice(None)] * axis, entry))
    return inner


class _BackendSource(ForeignSource):
    def __init__(self, array: Any, chunks: Shape) -> None:
        # With no chunks in its metadata, no budget has to hold a whole one of the user's choosing.
        super().__init__(array, "a variable that xarray opened", array.dtype, Metadata())
        self.chunks = chunks
        # xarray does not tell when its file changes, so no later run may resume this one.
        self._token = uuid.uuid4().hex

    def read(self, box: Box, out: np.ndarray) -> None:
        explicit = isinstance(self.array, indexing.ExplicitlyIndexed)
        key = indexing.BasicIndexer(box.slices) if explicit else box.slices
        out[...] = np.asarray(self.array[key])

    def fingerprint(self) -> str:
        return self._token

    def overhead_bytes(self, box_bytes: int) -> int:
        return _DECODING_COPIES * box_bytes

    def traffic(self, box: Box) -> Traffic:
        if self.chunks != self.shape:
            return Source.traffic(self, box)
        cut = [axis for axis, n in enumerate(box.shape) if n < self.shape[axis]]
        return Traffic(box.size * self.dtype.itemsize, math.prod(box.shape[: max(cut, default=0)]))

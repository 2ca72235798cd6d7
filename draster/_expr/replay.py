"""Repeating an eager GPU call without working out its regions, which costs ten launches' time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.evaluate_cuda import CudaEvaluator
from draster._expr.materialize import materialize_with
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._kernels import Int64s, Kernels, cuda
from draster._kernels.cuda.tables import MovableTable
from draster._regions.box import Shape
from draster._storage.memory import MemorySource

_MAX_CALLS = 256
_MAX_ROWS = 256
_OTHER = object()


class _Call(NamedTuple):
    shape: Shape
    table: MovableTable
    src: int  # where the input and the result lay when the table was made
    dst: int
    constants: list[Any]  # which it reads too


_calls: dict[Hashable, _Call] = {}


def replayed(operation: Callable[[Expr], Expr], arguments: Any, array: Any) -> Any:
    """`operation` on a CuPy array. `arguments` must determine what the operation does."""
    src, dtype = cuda.address(array), array.dtype
    place = src % 16, array.data.device_id, cuda.cupy.cuda.get_current_stream().ptr
    key = _frozen(arguments), array.shape, array.strides, dtype, place
    if (call := _calls.get(key)) is not None:
        out = cuda.memory.empty(call.shape, dtype)
        call.table.run(src - call.src, out.data.ptr - call.dst)
        return out

    expr, recorder = operation(build.from_array(array)), _Recorder()
    out = materialize_with(recorder, expr)
    table = recorder.only_table()
    if table is not None and array.size > 1 and _is_plain(key[0]):
        arrays = [cast(MemorySource, source).array for source in sources(expr)]
        constants = [item for item in arrays if not item.shape]
        moves = ~np.isin(table[:, 0], [*map(cuda.address, constants)])
        if len(_calls) >= _MAX_CALLS:
            _calls.clear()
        movable = MovableTable(table, dtype.itemsize, moves)
        _calls[key] = _Call(out.shape, movable, src, out.data.ptr, constants)
    return out


class _Recorder(CudaEvaluator):
    """Notes whether the whole evaluation was one table between arrays on the GPU."""

    def __init__(self) -> None:
        super().__init__(Limits())
        self._steps: list[Int64s | None] = []
        kernels = SimpleNamespace(address=cuda.address, run_table=self._table, gather=self._gather)
        self.kernels = cast(Kernels, kernels)

    def _table(self, table: Int64s, *args: Any, **options: Any) -> None:
        self._steps.append(table)
        cuda.run_table(table, *args, **options)

    def _gather(self, *args: Any) -> None:
        self._steps.append(None)
        cuda.gather(*args)

    def copy_block(self, *args: Any) -> None:
        self._steps.append(None)
        super().copy_block(*args)

    def only_table(self) -> Int64s | None:
        table = self._steps[0] if len(self._steps) == 1 else None
        return table if table is not None and len(table) <= _MAX_ROWS else None


def _frozen(value: Any) -> Hashable:
    """A key that tells 1 from 1.0 and True. Other than built-in values are `_OTHER`."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list:
        return kind, *map(_frozen, value)
    if kind is dict:
        return kind, *map(_frozen, value.items())
    return (kind, repr(value)) if kind is float or kind is bool else _OTHER


def _is_plain(key: Hashable) -> bool:
    return all(map(_is_plain, key)) if isinstance(key, tuple) else key is not _OTHER

"""Cache the regions of eager calls, since finding them takes longer than a small copy."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from draster._expr import build
from draster._expr.blocks import Limits
from draster._expr.evaluate import Evaluator
from draster._expr.materialize import materialize, materialize_with
from draster._expr.nodes import Expr, Take
from draster._expr.tree import sources
from draster._kernels import Device, Int64s, Kernels, kernels_for
from draster._kernels.movable import MovableTable
from draster._regions.box import Shape
from draster._regions.piece import Piece
from draster._storage.memory import MemorySource

_MAX_CALLS = 256
_MAX_ROWS = 1024
_OTHER = object()


class _Call(NamedTuple):
    shape: Shape
    table: MovableTable
    constants: list[Any]  # which it reads too


_calls: dict[Hashable, _Call] = {}


def replayed(
    operation: Callable[..., Expr],
    arguments: Any,
    arrays: Sequence[Any],
    device: Device,
    empty: Callable[[Shape, Any], Any] | None = None,
) -> Any:
    """Run `operation` on NumPy or CuPy arrays. `arguments` must determine what it does.

    If the host's `empty` is given, its last call makes the result.
    """
    kernels, movable = kernels_for(device), _movable_on(device)
    addresses = list(map(kernels.address, arrays))
    layouts = tuple([(x.shape, x.strides, x.dtype) for x in arrays])
    # Regions are traced to inputs by address, so it matters which inputs share one.
    numbers = {address: number for number, address in enumerate(addresses, 1)}
    sharing = tuple(map(numbers.get, addresses))
    key = _frozen(arguments), layouts, sharing, movable.cache_key(addresses)
    if (call := _calls.get(key)) is not None:
        out = (empty or kernels.empty)(call.shape, arrays[0].dtype)
        call.table.run((kernels.address(out), *addresses, 0))
        return out

    expr = operation(*map(build.from_array, arrays))
    resident = all(type(s) is MemorySource and s.device == device for s in sources(expr))
    recordable = resident and _is_plain(key[0])
    if not (recordable or empty):
        return materialize(expr, device)
    out = materialize_with(recorder := _Recorder(device, empty or kernels.empty), expr)
    table, read = recorder.table, recorder.read
    if recordable and recorder.steps == 1 and len(table) == len(read) <= _MAX_ROWS:
        bases = kernels.address(out), *addresses, 0
        origins = [numbers.get(kernels.address(array), len(bases) - 1) for array in read]
        constants = [array for array in read if kernels.address(array) not in numbers]
        if out.dtype == arrays[0].dtype and not any(array.shape for array in constants):
            if len(_calls) >= _MAX_CALLS:
                _calls.clear()
            _calls[key] = _Call(out.shape, movable(table, out.itemsize, origins, bases), constants)
    return out


@functools.cache
def _movable_on(device: Device) -> type[MovableTable]:
    if device == "cpu":
        return MovableTable
    from draster._kernels.cuda.tables import UploadedTable

    return UploadedTable


class _Recorder(Evaluator):
    """Evaluates arrays on its own device, and keeps the last table and each row's array."""

    def __init__(self, device: Device, empty: Callable[[Shape, Any], Any]) -> None:
        self.device, self._empty = device, empty
        super().__init__(Limits(), threads=None)
        self.steps = 0
        self.table: Int64s = np.empty((0, 2), np.int64)
        self.read: list[Any] = []
        self._real = real = self.kernels
        spy = SimpleNamespace(address=real.address, run_table=self._run_table, gather=real.gather)
        self.kernels = cast(Kernels, spy)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return self._empty(shape, dtype)

    def copy_taken(self, node: Take, piece: Piece, out: Any) -> bool:
        return False  # the table must hold all that is written

    def copy_pieces(self, jobs: Sequence[tuple[Any, Shape, list[Piece]]], out: Any) -> None:
        self.steps += 1
        self.read = [array for array, _, pieces in jobs for _ in pieces]
        super().copy_pieces(jobs, out)

    def _run_table(self, table: Int64s, *args: Any, **options: Any) -> None:
        self.table = table
        self._real.run_table(table, *args, **options)


def _frozen(value: Any) -> Hashable:
    """Return a cache key that tells 1 from 1.0 and True, or `_OTHER` for an unknown type."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list:
        return kind, *map(_frozen, value)
    if kind is dict:
        return kind, *map(_frozen, value.items())
    if kind is float or kind is bool:
        return kind.__name__, struct.pack("d", value)
    return (kind, value.dtype.str, value.tobytes()) if isinstance(value, np.number) else _OTHER


def _is_plain(key: Hashable) -> bool:
    return all(map(_is_plain, key)) if isinstance(key, tuple) else key is not _OTHER

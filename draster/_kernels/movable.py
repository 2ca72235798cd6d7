"""Reuse a table of regions for other arrays that have the same shapes and strides."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from draster._kernels import Device, Int64s, kernels_for

_SMALL_BYTES = 2**18  # too little to be worth grouping rows, or sharing them between threads


class MovableTable:
    """Holds disjoint, non-empty regions, with their addresses relative to `bases`.

    `bases` are the addresses of the result, of each input, and last a 0 for constants, whose
    addresses stay absolute. Row `k` reads from `bases[origins[k]]`.
    """

    device: Device = "cpu"

    def __init__(
        self, table: Int64s, itemsize: int, origins: Sequence[int], bases: Sequence[int]
    ) -> None:
        self._itemsize = itemsize
        self._ends = np.zeros((len(table), 2), np.intp)
        self._ends[:, 0] = origins
        self._table = table.copy()
        self._table[:, :2] -= np.array(bases)[self._ends]
        sizes = table[:, 2 : 2 + (table.shape[1] - 2) // 3]
        self.nbytes = int(sizes.prod(axis=1).sum()) * itemsize

    @staticmethod
    def cache_key(addresses: Sequence[int]) -> Hashable:
        """Return what else must match, besides shapes and strides, to reuse a table."""
        return None

    def run(self, bases: Sequence[int]) -> None:
        table = self._table.copy()
        addresses = table[:, :2]
        addresses += np.array(bases).take(self._ends)
        in_order = self.device == "cpu" and self.nbytes < _SMALL_BYTES
        kernels_for(self.device).run_table(table, self._itemsize, ordered=in_order)

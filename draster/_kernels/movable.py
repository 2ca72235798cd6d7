"""A table of regions that is run again and again, on arrays that lie elsewhere each time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from draster._kernels import Device, Int64s, kernels_for

_SMALL_BYTES = 2**18  # too little to be worth grouping rows, or sharing them between threads


class MovableTable:
    """Disjoint regions, none empty.

    `bases` are the addresses of the result, of each input, and last a 0, from which constants
    are reached. Row `k` reads from `bases[origins[k]]`.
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
    def place(addresses: Sequence[int]) -> Hashable:
        """What must be the same, beside their layouts, for a table to run on these inputs."""
        return None

    def run(self, bases: Sequence[int]) -> None:
        table = self._table.copy()
        addresses = table[:, :2]
        addresses += np.array(bases).take(self._ends)
        in_order = self.device == "cpu" and self.nbytes < _SMALL_BYTES
        kernels_for(self.device).run_table(table, self._itemsize, ordered=in_order)

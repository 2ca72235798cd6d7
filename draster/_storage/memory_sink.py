"""The sink of `compute`: an array in memory, on the host or on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._regions.box import Box
from draster._storage.sink import Sink


class MemorySink(Sink):
    """Is filled in place. In another process it lacks the array, and hands the values back."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.unit = (1,) * array.ndim

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_array": None}

    def view(self, box: Box) -> Any:
        whole = self._array is None or box.shape == self.shape
        return self._array if whole else box.of(self._array)

    def write(self, box: Box, data: np.ndarray) -> Any:
        return data.copy()

"""Reading a tensor through the safetensors library."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._regions.box import Box
from draster._storage.reference import LibrarySource
from draster._storage.source import Source


def through_safetensors(ours: Source, name: str) -> Source:
    """Return `ours` itself if the library is absent, or cannot give the tensor to NumPy."""
    source = _LibraryTensor(ours, name)
    try:
        source.values(Box.whole((1,) * len(ours.shape)))
    except Exception:  # the library's own errors have no narrower base
        return ours
    return source


class _LibraryTensor(LibrarySource):
    def __init__(self, ours: Source, name: str) -> None:
        super().__init__(ours)
        self.name = name

    def values(self, box: Box) -> Any:
        import safetensors

        with safetensors.safe_open(self.label, "numpy") as file:
            return (
                file.get_slice(self.name)[box.slices] if box.shape else file.get_tensor(self.name)
            )

    def read_part(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.values(box)

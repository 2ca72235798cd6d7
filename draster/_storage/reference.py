"""The base of sources that read an array a second way: through its format's own library."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from draster._regions.box import Box, Grid, Shape, contiguous_cell
from draster._storage.source import Source, Traffic

BLOCK_BYTES = 2**22


class LibrarySource(Source):
    """Holds the values of `ours`, and asks the library for one `block` of them at a time."""

    def __init__(self, ours: Source, block: Shape | None = None) -> None:
        self.ours, self.label, self.locations = ours, ours.label, ours.locations
        self.shape, self.dtype, self.chunks = ours.shape, ours.dtype, ours.chunks
        self.metadata, self.axes = ours.metadata, ours.axes
        self.ranged, self.compressed, self.remote = ours.ranged, ours.compressed, ours.remote
        if block is None:  # the pages of a mapped file count as memory
            block = contiguous_cell(self.shape, BLOCK_BYTES // max(self.dtype.itemsize, 1))
        self.block = block

    @abstractmethod
    def read_part(self, box: Box, out: np.ndarray) -> None:
        """Fill the view `out` with a box that lies in one block."""

    def read(self, box: Box, out: np.ndarray) -> None:
        grid = Grid(self.shape, self.block)
        for position in grid.touching(box):
            part = grid.box(position).intersect(box)
            try:
                self.read_part(part, part.relative_to(box.start).of(out))
            except (OSError, MemoryError):
                raise
            except Exception as error:
                raise ValueError(
                    f"the format's own library cannot read {self.label}: {error}"
                ) from error

    def fingerprint(self) -> str:
        return self.ours.fingerprint()

    def check_current(self) -> None:
        self.ours.check_current()

    def probe(self) -> None:
        self.ours.probe()

    def overhead_bytes(self, box_bytes: int) -> int:
        return self.ours.overhead_bytes(box_bytes) + 2 * BLOCK_BYTES

    def traffic(self, box: Box) -> Traffic:
        return self.ours.traffic(box)

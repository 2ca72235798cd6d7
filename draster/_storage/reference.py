"""Read an array a second way, for `verify`: through its format's own library."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from draster._regions.box import Box, Grid, Shape, contiguous_cell
from draster._storage.converted import WrappingSource
from draster._storage.source import Source

BLOCK_BYTES = 2**22


class LibrarySource(WrappingSource):
    """The values of `ours`, as `read_part(box, view)` gets them from a library.

    The library is asked for one `block` at a time, or with `whole_boxes` for all that a read wants.
    It takes `library_bytes` of memory, and makes `copies` of what it is asked for.
    """

    def __init__(
        self,
        ours: Source,
        read_part: Callable[[Box, np.ndarray], None],
        block: Shape | None = None,
        *,
        whole_boxes: bool = False,
        library_bytes: int = 2 * BLOCK_BYTES,
        copies: int = 0,
    ) -> None:
        self._wrap(ours)
        self.dtype, self.metadata, self.axes = ours.dtype, ours.metadata, ours.axes
        self.read_part, self.library_bytes, self.copies = read_part, library_bytes, copies
        # Blocks are small by default because the pages of a mapped file count as memory.
        items = math.prod(self.shape) if whole_boxes else BLOCK_BYTES // max(self.dtype.itemsize, 1)
        self.block = block or contiguous_cell(self.shape, items)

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
        return self.inner.fingerprint()

    def overhead_bytes(self, box_bytes: int) -> int:
        part_bytes = min(box_bytes, math.prod(self.block) * self.dtype.itemsize)
        return self.inner.overhead_bytes(box_bytes) + self.library_bytes + self.copies * part_bytes

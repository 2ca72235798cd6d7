"""Make the lower resolutions of a slab while it is in memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from draster._expr.evaluate import Buffer
from draster._kernels.downsampling import downsample
from draster._regions.box import Box
from draster._storage.sink import Sink
from draster.scheduling.planning.passes import Pass


def lower_levels(
    parts: Sequence[tuple[Pass, Box]], values: np.ndarray, buffer: Buffer
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and values of each part, given those of the first. Levels may be left out."""
    (first, box), (last, _) = parts[0], parts[-1]
    indices = {len(pass_.reductions): index for index, (pass_, _) in enumerate(parts)}
    depths = range(len(first.reductions), len(last.reductions))
    boxes = [box := last.reductions[depth].coarser_box(box) for depth in depths]
    yield 0, values
    free = buffer.array((sum([box.size for box in boxes]),), values.dtype)
    for depth, box in zip(depths, boxes, strict=True):
        finer, values, free = values, free[: box.size].reshape(box.shape), free[box.size :]
        downsample(values, finer, *last.reductions[depth])
        if depth + 1 in indices:
            yield indices[depth + 1], values


class LevelWriter(Sink):
    """Takes the first part's slab, and writes each of the parts that are `needed`."""

    def __init__(
        self, parts: Sequence[tuple[Pass, Box]], needed: Collection[int], buffer: Buffer
    ) -> None:
        self._parts, self._needed, self._buffer = parts[: max(needed) + 1], needed, buffer
        self.results: list[Any] = []

    def write(self, box: Box, data: np.ndarray) -> None:
        # All levels first: compressing the slab would push it out of the cache.
        for index, values in list(lower_levels(self._parts, data, self._buffer)):
            if index in self._needed:
                pass_, own_box = self._parts[index]
                self.results.append(pass_.sink.write(own_box, values))

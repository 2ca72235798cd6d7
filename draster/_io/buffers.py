"""View host arrays as bytes, and pass them to or from a file through small buffers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from draster._kernels import kernels_for
from draster._regions.box import Box, contiguous_boxes

_BUFFER_BYTES = 2**19  # stays in a core's own cache between the read and the copy
MIN_BUFFER_BYTES = 2**10


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return the bytes of a C-contiguous array of any dtype."""
    return array.reshape(-1).view(np.uint8)


def copy(dst: np.ndarray, src: np.ndarray) -> None:
    kernels_for("cpu").copy(dst, src, threads=1)


def buffer_bytes(box_bytes: int, itemsize: int) -> int:
    """Return the size of the buffer that a box is streamed through."""
    return max(min(box_bytes, _BUFFER_BYTES), MIN_BUFFER_BYTES, itemsize)


def packed(views: Iterable[np.ndarray], buffer: np.ndarray) -> Iterator[memoryview]:
    """Yield the row-major bytes of each view, copied into `buffer` if it is small or strided."""
    used = 0
    for view in views:
        if view.flags.c_contiguous and 2 * view.nbytes >= buffer.nbytes:
            if used:
                yield buffer[:used].data
            used = 0
            yield as_bytes(view).data
            continue
        blocks: Iterable[np.ndarray] = [view]
        if view.nbytes > buffer.nbytes:
            boxes = contiguous_boxes(view.shape, buffer.nbytes // view.itemsize)
            blocks = map(Box.of, boxes, itertools.repeat(view))
        for block in blocks:
            if used + block.nbytes > buffer.nbytes:
                yield buffer[:used].data
                used = 0
            copy(np.ndarray(block.shape, block.dtype, buffer, used), block)
            used += block.nbytes
    if used:
        yield buffer[:used].data

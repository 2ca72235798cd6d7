"""HDF5's text, which is bytes. Those that are not UTF-8 become Python's surrogate escapes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import h5py
import numpy as np

from draster._formats.json_values import is_utf8
from draster._regions.box import Box, Grid

_FIRST_BATCH_ITEMS = 16
_MAX_BATCH_ITEMS = 2**15
_BATCH_BYTES = 2**20


def decoded(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="surrogateescape")


def encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def read_text(dataset: h5py.Dataset, box: Box) -> np.ndarray:
    """Read variable-length strings as `str` objects, each only as long as its own text."""
    try:
        values = dataset[box.slices]
    except OSError as error:
        # To fill a chunk that was never written, HDF5 tries to add the string to the file.
        if "no write intent" not in str(error) or not dataset.chunks:
            raise
        grid = Grid(dataset.shape, dataset.chunks)
        parts = [grid.box(position).intersect(box) for position in grid.touching(box)]
        values = np.empty(box.shape, object)
        values.fill(dataset.fillvalue)
        for part in parts if len(parts) > 1 else ():
            part.relative_to(box.start).of(values)[...] = read_text(dataset, part)
    return np.asarray(np.frompyfunc(decoded, 1, 1)(np.asarray(values, object)), object)


def encoded_items(values: np.ndarray) -> np.ndarray:
    """Return variable-length strings as h5py takes them."""
    items = np.frompyfunc(encoded, 1, 1)(values.astype(object))
    return np.asarray(items, object).view(h5py.string_dtype())


def measure_text(dataset: h5py.Dataset, boxes: Iterable[Box]) -> tuple[int, bool]:
    """Return the length of the longest string, and whether all are UTF-8.

    It reads in batches that are sized by the strings seen so far.
    """
    longest, utf8, batch_items = 0, True, _FIRST_BATCH_ITEMS
    for whole in boxes:
        pending = [whole]
        while pending:
            box = pending.pop()
            if box.size > batch_items:
                pending += reversed(_halves(box))
                continue
            strings = read_text(dataset, box)
            lengths = list(map(len, strings.flat))
            longest, utf8 = max(longest, *lengths), utf8 and is_utf8("".join(strings.flat))
            fitting = math.ceil(_BATCH_BYTES * box.size / (sum(lengths) + 1))
            batch_items = min(2 * batch_items, fitting, _MAX_BATCH_ITEMS)
    return longest, utf8


def _halves(box: Box) -> tuple[Box, Box]:
    axis = next(axis for axis, extent in enumerate(box.shape) if extent > 1)
    middle = box.start[axis] + box.shape[axis] // 2
    stop, start = ((*corner[:axis], middle, *corner[axis + 1 :]) for corner in box[::-1])
    return Box(box.start, stop), Box(start, box.stop)

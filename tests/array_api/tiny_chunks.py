"""A stored array without the files: draster reads it box by box, and it records the boxes."""

import numpy as np

import draster
from draster._expr import build
from draster._storage.metadata import Metadata
from draster._storage.source import Source, digest


class TinyChunks(Source):
    label = "tiny chunks"

    def __init__(self, array, chunks):
        self._values, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks, self.metadata = chunks, Metadata(chunks=chunks)
        self.boxes_read = []

    def read(self, box, out):
        self.boxes_read.append(box)
        out[...] = self._values[box.slices]

    def fingerprint(self):
        return digest(self._values.tobytes(), self.shape, self.dtype)


def stored(array, chunks=None):
    """By default each of the first three axes is cut in two or three, mostly unevenly."""
    array = np.array(array)
    if chunks is None:
        chunks = [n * 2 // 5 + 1 if axis < 3 else max(n, 1) for axis, n in enumerate(array.shape)]
    return draster.Array(build.from_source(TinyChunks(array, tuple(chunks))))

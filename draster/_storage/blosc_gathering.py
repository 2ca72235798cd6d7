"""Shuffle bytes for Blosc as chunks are gathered, which spares Blosc its own pass over them.

Blosc then compresses without a shuffle, and one flag in the header makes that the same frame.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from draster._kernels import Int64s, kernels_for
from draster._regions.box import Shape, c_strides
from draster._storage.batch_codecs import BatchCodecs

_FLAGS, _BLOCK_SIZE = 2, slice(8, 12)  # in a frame's header
_SHUFFLED, _UNCOMPRESSED = 1, 2
_LEAST_ROW_ITEMS = 32


class Shuffling(NamedTuple):
    codecs: BatchCodecs  # with no shuffle
    size: Shape
    src_strides: Shape
    dst_strides: Shape

    def gather(self, src: Int64s, dst: Int64s) -> None:
        kernels_for("cpu").gather(self.size, self.src_strides, self.dst_strides, src, dst, 1, 1)

    def mark(self, frames: np.ndarray) -> bool:
        """Flag each row as shuffled. Return False if a decoder would not undo our shuffle."""
        sizes = frames[:, _BLOCK_SIZE].copy().view("<u4")
        if (sizes != self.codecs.block_bytes).any() or (frames[:, _FLAGS] & _UNCOMPRESSED).any():
            return False
        frames[:, _FLAGS] |= _SHUFFLED
        return True


def shuffling(codecs: BatchCodecs, chunks: Shape, strides: Shape) -> Shuffling | None:
    """Return how to gather row-major chunks from an array, if Blosc's blocks are boxes of them."""
    itemsize, block = codecs.itemsize, codecs.block_bytes // codecs.itemsize
    if not (block and codecs.compressor) or itemsize not in (2, 4) or strides[-1] != itemsize:
        return None
    config = codecs.compressor.config
    if config["shuffle"] != 1 or config["typesize"] not in (None, itemsize):
        return None
    axis = next(a for a in range(len(chunks)) if math.prod(chunks[a + 1 :]) <= block)
    rows, rest = divmod(codecs.block_bytes, math.prod(chunks[axis + 1 :]) * itemsize)
    if not rows or rest or chunks[axis] % rows or chunks[-1] < _LEAST_ROW_ITEMS:
        return None
    size = (*chunks[:axis], chunks[axis] // rows, itemsize, rows, *chunks[axis + 1 :])
    settings = tuple([(k, 0 if k == "shuffle" else v) for k, v in codecs.compressor.settings])
    plain = dataclasses.replace(codecs, compressor=codecs.compressor._replace(settings=settings))
    src_strides = (*strides[:axis], strides[axis] * rows, 1, *strides[axis:])
    return Shuffling(plain, size, src_strides, c_strides(size))

"""Read part of a Blosc chunk: its blocks are compressed apart, so some make a frame of their own.

A frame has a header of four little-endian words: flags, the decoded size, the size of a block, and
its own size. Then come the offset of each block and the blocks, in any order, or else plain bytes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from draster._kernels import Int64s
from draster._regions.box import Box, Shape, c_strides, ceil_div
from draster._storage.batch_codecs import BLOSC_HEADER_BYTES, slots

_WORDS = BLOSC_HEADER_BYTES // 4
_PLAIN = 2 << 16  # the flag of a frame that is not compressed
_LEAST_BLOCK_BYTES = 2**12  # which bounds the size of the offsets


class Band(NamedTuple):
    """The same blocks of several chunks. Each header, then each run of its file, is a frame."""

    skipped_bytes: int  # of a decoded chunk, before the band
    nbytes: int
    sound: np.ndarray  # which of the chunks have a row in the following
    headers: np.ndarray
    header_bytes: Int64s  # how much of each header counts
    starts: Int64s
    lengths: Int64s


def share(box: Box, chunks: Shape, itemsize: int, block_bytes: int) -> float:
    """Estimate the share of the chunks that `box` touches that must be decoded for it."""
    low, nbytes = 0, math.prod(chunks) * itemsize
    for start, stop, extent, stride in zip(*box, chunks, c_strides(chunks, itemsize), strict=True):
        if stop - start > 1 and extent > 1:
            count = (stop - 1) // extent - start // extent + 1
            low, high = low + start % extent * stride, low + ((stop - 1) % extent + 1) * stride
            break
        low += start % extent * stride
    else:
        count, high = 1, low + itemsize
    left_out = low - low % block_bytes + max(nbytes - ceil_div(high, block_bytes) * block_bytes, 0)
    return 1 - left_out / (count * nbytes)


def find(
    paths: Int64s, starts: Int64s, lengths: Int64s, nbytes: int, low: int, high: int
) -> Band | None:
    """Return the band that holds bytes `low` to `high` of local frames of up to `lengths` bytes.

    Returns None if it is no less than the whole, or if no frame decodes to `nbytes`.
    """
    words, sound = _read_words(paths, starts, _WORDS)
    sound &= words[:, 1] == nbytes
    if not sound.any() or (size := int(words[sound.argmax(), 2])) < _LEAST_BLOCK_BYTES:
        return None
    blocks = ceil_div(nbytes, size)
    first, stop = min(low // size, nbytes // size - 1), ceil_div(high, size)  # a whole one at least
    if first < 0 or stop - first == blocks:
        return None
    skipped_bytes, band_bytes = first * size, min(stop * size, nbytes) - first * size

    words, sound = _read_words(paths, starts, _WORDS + blocks)
    plain, frame_bytes, offsets = words[:, 0] & _PLAIN != 0, words[:, 3], words[:, _WORDS:]
    wanted = offsets[:, first:stop]
    later = np.where(offsets > wanted.max(axis=1, keepdims=True), offsets, frame_bytes[:, None])
    begin = np.where(plain, BLOSC_HEADER_BYTES + skipped_bytes, wanted.min(axis=1))
    end = np.where(plain, begin + band_bytes, later.min(axis=1))
    sound &= (words[:, 1] == nbytes) & (words[:, 2] == size) & (frame_bytes <= lengths)
    sound &= np.where(
        plain, frame_bytes == BLOSC_HEADER_BYTES + nbytes, begin >= 4 * words.shape[1]
    )
    sound &= (begin < end) & (end <= frame_bytes)

    header_bytes = BLOSC_HEADER_BYTES + 4 * (stop - first) * ~plain
    headers = np.hstack([words[:, :_WORDS], wanted + (header_bytes - begin)[:, None]])
    headers[:, 1], headers[:, 3] = band_bytes, header_bytes + end - begin
    rows = headers.astype("<u4").view(np.uint8), header_bytes, starts + begin, end - begin
    return Band(skipped_bytes, band_bytes, sound, *[column[sound] for column in rows])


def _read_words(paths: Int64s, starts: Int64s, count: int) -> tuple[Int64s, np.ndarray]:
    """Return the first words of each frame, and whether they could be read."""
    from draster._io import syscalls

    memory, addresses = slots(len(paths), 4 * count)
    sound = syscalls.read_runs(paths, starts, 4 * count, addresses) == 4 * count
    return memory.view("<u4").astype(np.int64), sound

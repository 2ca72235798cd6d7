"""Add chunks to a shard that may be being read, without decoding or moving those that it has.

A reader fetches a shard's index and then its chunks, and the file may be replaced in between. So
every byte that the old index points to stays where it is, and new chunks go in the gaps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from draster._formats.zarr.layout import NO_CHUNK, ZarrLayout
from draster._formats.zarr.sink import ZarrSink
from draster._io import ranges
from draster._io.folder import Folder, Parts
from draster._regions.box import Box, Grid, Shape
from draster._storage.chunked import Cell, cells, encode_chunks

_BLOCK_BYTES = 2**20  # of old chunks, copied at a time
_MOST_WASTE = 1 / 8  # of a full shard; with more, its gaps are closed

Extent = tuple[int, int]  # an offset and a length


class ShardPatcher(ZarrSink):
    """Writes boxes of whole chunks in an array that grows along `axis` from `old_shape`."""

    def __init__(self, folder: Folder, layout: ZarrLayout, old_shape: Shape, axis: int) -> None:
        super().__init__(folder, layout, new=False)
        assert layout.sharding
        self._sharding, self._old_shape, self._axis = layout.sharding, old_shape, axis
        self.smallest = layout.chunks

    def _files(self, box: Box, data: np.ndarray) -> Iterator[tuple[Cell, Parts | None]]:
        for cell in cells(box, self.unit):
            shard, src = Grid(self.shape, self.unit).box(cell.position), data[cell.in_box]
            if shard.start[self._axis] >= self._old_shape[self._axis]:
                yield from super()._files(shard, src)
                continue
            inside = Box(cell.start, tuple(map(int.__add__, cell.start, src.shape)))
            new = {
                int(np.ravel_multi_index(chunk.position, self._sharding.counts)): b"".join(
                    map(bytes, parts or ())
                )
                for chunk, parts in encode_chunks(inside, src, *self._encoding)
            }
            yield cell, self._patched(self.layout.key(cell.position), shard, new)

    def _patched(self, key: str, shard: Box, new: Mapping[int, bytes]) -> Parts:
        sharding, stat = self._sharding, self.folder.stat(key)
        old = self._old_extents(key, shard) if stat else {}
        first = sharding.index_bytes * sharding.index_first
        lengths = {n: length for n, (_, length) in old.items()} | {n: len(new[n]) for n in new}
        offsets = _around(old, {n: len(data) for n, data in new.items()}, first)
        full = shard.shape[self._axis] == self.unit[self._axis] and not self.layout.codecs.raw
        end = max(offsets[n] + lengths[n] for n in offsets)
        kept = [(a, length, a) for n, (a, length) in old.items() if offsets[n] != a or n not in new]
        if full and end - first > (1 + _MOST_WASTE) * sum(lengths.values()):
            offsets = _packed(old, lengths, first)
            kept = [(offsets[n], length, a) for n, (a, length) in old.items() if n not in new]

        index = np.full((math.prod(sharding.counts), 2), NO_CHUNK, "<u8")
        for number, length in lengths.items():
            if length:
                index[number] = offsets[number], length
        encoded = bytes(sharding.index_codecs.encode(index.reshape(*sharding.counts, 2)) or b"")
        if sharding.index_first:
            yield encoded
        pieces: list[Any] = [
            *_merged(kept),
            *[(offsets[n], len(data), data) for n, data in new.items()],
        ]
        at = first
        for offset, length, origin in sorted(pieces, key=lambda piece: piece[:2]):
            for start in range(at, offset, _BLOCK_BYTES):
                yield bytes(min(_BLOCK_BYTES, offset - start))
            yield from [origin] if isinstance(origin, bytes) else self._copied(key, origin, length)
            at = offset + length
        if not sharding.index_first:
            yield encoded
        if self.folder.stat(key) != stat:
            raise OSError(f"{self.folder.locate(key)} changed while chunks were added to it")

    def _old_extents(self, key: str, shard: Box) -> dict[int, Extent]:
        """Return where the chunks lie, less any that a killed job left beyond the array's end."""
        sharding, size = self._sharding, self._sharding.index_bytes
        data = self.folder.read(key, *((0, size) if sharding.index_first else (-size, None)))
        try:
            index = sharding.index_codecs.decode(
                data or b"", np.empty((*sharding.counts, 2), "<u8")
            )
        except Exception as error:  # each codec has errors of its own
            raise ranges.corrupt(self.folder.locate(key), error) from error
        held = Grid(shard.intersect(Box.whole(self._old_shape)).shape, self.layout.chunks)
        inside = Box.whole(held.counts)
        numbers = inside.of(np.arange(math.prod(sharding.counts)).reshape(sharding.counts))
        rows = zip(numbers.ravel().tolist(), inside.of(index).reshape(-1, 2).tolist(), strict=True)
        return {number: (start, length) for number, (start, length) in rows if start != NO_CHUNK}

    def _copied(self, key: str, start: int, length: int) -> Iterator[bytes]:
        for low in range(start, start + length, _BLOCK_BYTES):
            high = min(low + _BLOCK_BYTES, start + length)
            if len(data := self.folder.read(key, low, high) or b"") != high - low:
                raise ranges.corrupt(self.folder.locate(key), "it ends before its data does")
            yield data

    def overhead_bytes(self, box_bytes: int) -> int:
        held_bytes = min(box_bytes, self._file_bytes) + self.layout.chunk_bytes
        lists_bytes = 32 * self._sharding.index_bytes
        block_bytes = min(_BLOCK_BYTES, self._file_bytes)
        return super().overhead_bytes(box_bytes) + held_bytes + lists_bytes + 3 * block_bytes


def _around(old: Mapping[int, Extent], new: Mapping[int, int], first: int) -> dict[int, int]:
    """Place each new chunk over its old self if it is as long, or else where no old chunk lies."""
    offsets = {number: start for number, (start, _) in old.items()}
    shared = len(set(offsets.values())) < len(offsets)  # a writer may store equal chunks once
    taken, passed, at = sorted(old.values()), 0, first
    for number, length in new.items():
        if number in old and old[number][1] == length and not shared:
            continue
        while passed < len(taken) and taken[passed][0] < at + length:
            at, passed = max(at, sum(taken[passed])), passed + 1
        offsets[number], at = at, at + length
    return offsets


def _packed(old: Mapping[int, Extent], lengths: Mapping[int, int], first: int) -> dict[int, int]:
    """Place the chunks end to end, but none where another began: the old index may only fail."""
    owners = {start: number for number, (start, _) in old.items()}
    offsets, at = {}, first
    for number in sorted(lengths):
        while owners.get(at, number) != number:
            at += 1
        offsets[number], at = at, at + lengths[number]
    return offsets


def _merged(copies: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Join those (offset, length, old offset) that touch or overlap in both files."""
    runs: list[tuple[int, int, int]] = []
    for offset, length, origin in sorted(copies):
        start, count, source = runs[-1] if runs else (0, -1, 0)
        if offset <= start + count and origin - offset == source - start:
            runs[-1] = start, max(count, offset + length - start), source
        else:
            runs.append((offset, length, origin))
    return runs

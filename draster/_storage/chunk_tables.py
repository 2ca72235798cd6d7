"""List many chunks in NumPy arrays: where each is stored, and where it lies in a box."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from draster._kernels import Int64s, kernels_for
from draster._regions.box import Box, Shape, c_strides, contiguous_boxes

NOT_STORED = -1  # as both the start and the length of a chunk

_BATCH_BYTES = 2**21  # the most that is coded in one call, and then placed from the cache
_ROWS = (32, 2048)


class ChunkTable(NamedTuple):
    """Has a row for each chunk. One whose start or length makes no sense is read on its own."""

    positions: Int64s  # in the grid of chunks
    keys: list[str]
    files: Int64s  # indexes into `keys`
    starts: Int64s
    lengths: Int64s | None  # None if each chunk is a whole file, which may be absent
    fill: np.ndarray | None  # what a chunk holds if it is not stored, at rank 0

    @classmethod
    def of_files(cls, part: Box, keys: list[str], fill: np.ndarray) -> ChunkTable:
        """List a box of the grid, whose chunks are the files `keys` in row-major order."""
        files = np.arange(len(keys))
        return cls(positions_in(part), keys, files, np.zeros_like(files), None, fill)

    @classmethod
    def in_file(
        cls, part: Box, key: str, starts: Int64s, lengths: Int64s, fill: np.ndarray | None
    ) -> ChunkTable:
        """List a box of the grid, whose chunks all lie in one file."""
        files = np.zeros(len(starts), np.int64)
        return cls(positions_in(part), [key], files, starts.copy(), lengths.copy(), fill)


def batch_count(chunk_bytes: int, box_bytes: int) -> int:
    """Return how many chunks to code at once for a box."""
    nbytes = min(box_bytes // 4, _BATCH_BYTES)
    return min(max(nbytes // chunk_bytes, 1), table_rows(box_bytes))


def table_rows(box_bytes: int) -> int:
    """Return how many chunks to list at once for a box."""
    return min(max(box_bytes // 2**13, _ROWS[0]), _ROWS[1])


def table_bytes(box_bytes: int, rank: int) -> int:
    """Return the most that a table takes, with its keys and all that is derived from it."""
    return table_rows(box_bytes) * (512 + 96 * rank)


def grid_parts(box: Box, chunks: Shape, rows: int) -> Iterator[Box]:
    """Cut the chunks that `box` touches into boxes of the grid, each of up to `rows` chunks."""
    first = tuple(map(int.__floordiv__, map(int, box.start), chunks))
    whole = Box(first, tuple([-(-stop // n) for stop, n in zip(box.stop, chunks, strict=True)]))
    if whole.size <= rows:
        return iter([whole])
    back = tuple([-start for start in first])
    return (part.relative_to(back) for part in contiguous_boxes(whole.shape, rows))


def positions_in(part: Box) -> Int64s:
    """Return the positions in a box of the grid, in row-major order."""
    return np.array(np.unravel_index(np.arange(part.size), part.shape)).T + part.start


def joined(tables: Iterable[ChunkTable], rows: int) -> Iterator[ChunkTable]:
    """Join neighbouring tables into ones of up to `rows` chunks."""
    held: list[ChunkTable] = []
    count = 0
    for table in tables:
        if held and count + len(table.files) > rows:
            yield _join(held)
            held, count = [], 0
        held.append(table)
        count += len(table.files)
    yield _join(held)


def _join(tables: list[ChunkTable]) -> ChunkTable:
    if len(tables) == 1:
        return tables[0]
    positions, keys, files, starts, lengths, fills = zip(*tables, strict=True)
    firsts = itertools.accumulate(map(len, keys), initial=0)
    return ChunkTable(
        np.concatenate(positions),
        list(itertools.chain.from_iterable(keys)),
        np.concatenate(list(map(np.add, files, firsts))),
        np.concatenate(starts),
        None if lengths[0] is None else np.concatenate(lengths),
        fills[0],
    )


def chunk_strides(chunks: Shape, order: Shape | None, itemsize: int) -> Shape:
    """Return the strides of the array's axes in a chunk that is stored transposed by `order`."""
    order = order or tuple(range(len(chunks)))
    stored = c_strides([chunks[axis] for axis in order], itemsize)
    return tuple([stored[order.index(axis)] for axis in range(len(chunks))])


class Regions(NamedTuple):
    """The part of each chunk that lies in a box, whose values an array holds."""

    offsets: Int64s  # of the part, in the chunk's bytes
    addresses: Int64s  # of the part, in the array
    sizes: Int64s
    whole: np.ndarray  # the part is all of the chunk
    in_place: np.ndarray  # and it lies in the array just as in the chunk


def regions(
    positions: Int64s, chunks: Shape, strides: Shape, box: Box, array: np.ndarray
) -> Regions:
    """Return where the chunks at `positions` lie in `array`, which holds `box`."""
    extents, start, stop, steps, array_steps = np.array([chunks, *box, strides, array.strides])
    corners = positions * extents
    first = np.maximum(corners, start)
    sizes = np.minimum(corners + extents, stop) - first
    addresses = (first - start) @ array_steps + kernels_for("cpu").address(array)
    whole = sizes.prod(axis=1) == extents.prod()
    alike = all(n == 1 or a == b for n, a, b in zip(chunks, strides, array.strides, strict=True))
    return Regions((first - corners) @ steps, addresses, sizes, whole, whole & alike)


def copy_regions(
    src: Int64s | int, dst: Int64s, sizes: Int64s, strides: Shape, itemsize: int
) -> None:
    """Copy a region for each row of `sizes`. `strides` are the source's, then the target's."""
    rank = sizes.shape[1]
    table = np.empty((len(sizes), 2 + 3 * rank), np.int64)
    table[:, 0], table[:, 1], table[:, 2 : 2 + rank], table[:, 2 + rank :] = (
        src,
        dst,
        sizes,
        strides,
    )
    kernels_for("cpu").run_table(table, itemsize, threads=1)

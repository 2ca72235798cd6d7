"""Spill the rows of a gather to scratch, sorted by where they go: an external distribution sort.

Each slab of the source becomes one file of records: a row's position in the result, then the row.
They lie in the order of those positions, so any range of the result is one run of each file. An
index beside the file says where each tile of the result starts, and each eighth of a tile.

Where such runs would be too short, the first files get wider tiles. A further level then merges
one tile of a group of files into a new file, whose own tiles are narrower.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from draster._io import ranges
from draster._io.folder import Folder, Parts
from draster._io.run_reading import read_runs, read_runs_overhead_bytes
from draster._io.runs import byte_offset
from draster._kernels import kernels_for, reference_kernels
from draster._regions.box import Box, Grid, Shape, c_strides, ceil_div
from draster._storage.picks import KEY_BYTES, TEMPORARY_BYTES, Moves, Picks, batch_rows, in_order
from draster._storage.scratch import Intermediate
from draster._storage.sink import Sink
from draster._storage.source import Source, Traffic, digest

_CELLS = 8  # of the index, for each tile
_OFFSET = np.dtype("<i8")
_INDEX = ".0"  # added to the name of a file of records: names in scratch are all numbers
_WORK_BYTES = 2**21  # of the buffer that records pass through; set by benchmarks/shuffle.py
_LEAST_WORK_BYTES = 2**13
_FILE_BYTES = 512  # of names and offsets, for each file that is being read
_LOG_ODDS = 70  # a merged file overflows with a chance below exp(-70)


class Buckets(Intermediate):
    """The files of one level, for a result of `shape`.

    Each holds what a `slab` of the source gives to one tile of the `wider` level, or to all.
    """

    compressed = False

    def __init__(
        self,
        folder: Folder,
        shape: Shape,
        dtype: np.dtype[Any],
        picks: Picks,
        slab: Shape,
        tile: Shape,
        wider: Buckets | None = None,
    ) -> None:
        self.folder, self.shape, self.dtype, self.picks = folder, shape, dtype, picks
        self.slab, self.tile, self.wider = slab, tile, wider
        self.columns = Grid(shape[1:], tile[1:])
        self.span = wider.tile[0] if wider else shape[0]  # the positions that one file covers
        self.counts = ceil_div(picks.rows, slab[0]), ceil_div(shape[0], self.span)
        self.tag = np.dtype("<u4" if shape[0] < 2**32 else "<u8")
        self.row_bytes = math.prod(tile[1:]) * dtype.itemsize
        self.record_bytes = self.tag.itemsize + self.row_bytes
        self.cells = ceil_div(self.span, tile[0]) * _CELLS
        self.index_bytes = (self.cells + 1) * _OFFSET.itemsize
        files = math.prod(self.counts) * self.columns.size
        self.nbytes = math.prod(shape) * dtype.itemsize + files * self.index_bytes
        self.nbytes += shape[0] * self.columns.size * self.tag.itemsize
        self.source = _Scattered(self)
        self.merged = _Merged(self, wider) if wider else None  # what this level's pass reads
        self.sink: _RecordSink = (_MergeSink if wider else _RowSink)(self)

    def holds(self, box: Box, data: np.ndarray) -> bool:
        """Tell whether a slab's files are what NumPy makes of its values."""
        work_bytes = _work_bytes(data.nbytes)
        with reference_kernels():
            for key, parts in self.sink.files(box, data):
                expected, found, size = hashlib.sha256(), hashlib.sha256(), 0
                for part in parts:
                    expected.update(part)
                    size += len(part)
                for start in range(0, size, work_bytes):
                    found.update(self.folder.read(key, start, start + work_bytes) or b"")
                if found.digest() != expected.digest():
                    return False
        return True

    def key(self, group: int, span: int, column: int) -> str:
        """Return the name of a file, which is also the number of the slab that writes it."""
        return str((group * self.counts[1] + span) * self.columns.size + column)

    def column_box(self, column: int) -> Box:
        return self.columns.box(self.columns.position(column))

    def column_at(self, position: Iterable[int]) -> int:
        return sum([i * s for i, s in zip(position, c_strides(self.columns.counts), strict=True)])

    def record_of(self, column: int) -> int:
        return self.tag.itemsize + self.column_box(column).size * self.dtype.itemsize

    def tags(self, records: np.ndarray, record_bytes: int) -> np.ndarray:
        return np.ndarray(len(records) // record_bytes, self.tag, records, 0, record_bytes)

    def cell(self, offset: int) -> int:
        """Return the cell of the index that holds a position, counted from the file's first."""
        tile, rest = divmod(offset, self.tile[0])
        return tile * _CELLS + rest // ceil_div(self.tile[0], _CELLS)

    def edge(self, cell: Any) -> Any:
        rows = self.tile[0]
        return cell // _CELLS * rows + np.minimum(cell % _CELLS * ceil_div(rows, _CELLS), rows)

    def records(
        self, groups: range, start: int, stop: int, column: int, box_bytes: int
    ) -> Iterator[np.ndarray]:
        """Yield in batches the records of `start:stop`, within one span, and some beside them."""
        span, record_bytes = start // self.span, self.record_of(column)
        first, last = (self.cell(at - span * self.span) for at in (start, stop - 1))
        work_bytes = self._read_bytes(box_bytes)
        batch = max(1, work_bytes // (record_bytes + TEMPORARY_BYTES))
        buffer = np.empty(batch * record_bytes, np.uint8)
        width = last + 2 - first
        step = max(1, work_bytes // 4 // (_FILE_BYTES + width * _OFFSET.itemsize))
        for at in range(0, len(groups), step):
            keys = [self.key(group, span, column) for group in groups[at : at + step]]
            offsets = np.empty((len(keys), width), _OFFSET)
            starts = np.full(len(keys), first * _OFFSET.itemsize)
            names, into = [key + _INDEX for key in keys], offsets.reshape(-1).view(np.uint8)
            list(read_runs(self.folder, names, starts, starts + offsets[0].nbytes, into))
            starts, stops = offsets[:, 0], offsets[:, -1]
            for bad in np.flatnonzero((starts < 0) | (stops < starts) | (stops > self.span)):
                raise ranges.corrupt(self.folder.locate(names[bad]), "its offsets are impossible")
            yield from read_runs(
                self.folder, keys, starts * record_bytes, stops * record_bytes, buffer
            )

    def _read_bytes(self, box_bytes: int) -> int:
        """Return how much to read at once: more where requests must run side by side."""
        return _work_bytes(box_bytes, ranges.IN_FLIGHT_BYTES if self.folder.remote else _WORK_BYTES)

    def read_overhead_bytes(self, box_bytes: int) -> int:
        work_bytes = self._read_bytes(box_bytes) + self.record_bytes
        return work_bytes * 5 // 4 + read_runs_overhead_bytes(self.folder, work_bytes)


def _work_bytes(box_bytes: int, most: int = _WORK_BYTES) -> int:
    return max(_LEAST_WORK_BYTES, min(box_bytes // 8, most))


class _RecordSink(Sink):
    def __init__(self, level: Buckets) -> None:
        self.level, self.remote = level, level.folder.remote

    def files(self, box: Box, data: np.ndarray) -> Iterator[tuple[str, Parts]]:
        """Yield the files of one whole slab. Each must be consumed before the next is asked for."""
        raise NotImplementedError

    def _most_bytes(self) -> int:
        """Return the most that a file's records can take."""
        raise NotImplementedError

    def write(self, box: Box, data: np.ndarray) -> int:
        stored_bytes = 0

        def counted(parts: Parts) -> Parts:
            nonlocal stored_bytes
            for part in parts:
                stored_bytes += len(part)
                yield part

        for key, parts in self.files(box, data):
            self.level.folder.write_many([(key, counted(parts))], file_bytes=self._most_bytes())
        return stored_bytes

    def _files(
        self, place: Shape, moves: Moves, address: int, stride: int, work_bytes: int
    ) -> Iterator[tuple[str, Parts]]:
        """Yield the records and the index of rows that lie `stride` bytes apart."""
        level, kernels = self.level, kernels_for("cpu")
        origin, record_bytes = place[1] * level.span, level.record_of(place[2])
        index = np.zeros(level.cells + 1, _OFFSET)

        def records() -> Parts:
            batch = max(1, work_bytes // (record_bytes + TEMPORARY_BYTES))
            buffer, total = np.empty(batch * record_bytes, np.uint8), 0
            tags, row_bytes = level.tags(buffer, record_bytes), record_bytes - level.tag.itemsize
            targets = np.arange(batch) * record_bytes + kernels.address(buffer) + level.tag.itemsize
            for positions, rows in moves:
                first, last = (level.cell(int(at) - origin) for at in positions[[0, -1]])
                edges = level.edge(np.arange(first + 1, last + 2)) + origin
                index[first + 1 : last + 2] = total + np.searchsorted(positions, edges)
                total += len(positions)
                for start in range(0, len(rows), batch):
                    sources = rows[start : start + batch] * stride + address
                    count = len(sources)
                    tags[:count] = positions[start : start + batch]
                    kernels.gather((), (), (), sources, targets[:count], row_bytes, 1)
                    yield buffer[: count * record_bytes].data

        yield level.key(*place), records()
        yield level.key(*place) + _INDEX, [np.maximum.accumulate(index).astype(_OFFSET).tobytes()]

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        sizes = {key: stat.size_bytes for key, stat in self.level.folder.scan()}
        found = {n: sizes.get(str(n), 0) + sizes.get(f"{n}{_INDEX}", 0) for n in written}
        return {n for n in written if found[n] != written[n]}

    def overhead_bytes(self, box_bytes: int) -> int:
        level = self.level
        work_bytes = 2 * _work_bytes(box_bytes) + level.record_bytes + 5 * level.index_bytes
        return work_bytes + level.folder.write_overhead_bytes(
            self._most_bytes() + level.index_bytes
        )

    def traffic(self, box: Box) -> Traffic:
        return Traffic(self.level.nbytes // math.prod(Grid(self.shape, self.unit).counts), 2)


class _RowSink(_RecordSink):
    """Takes slabs of the gather's source."""

    def __init__(self, level: Buckets) -> None:
        super().__init__(level)
        self.shape, self.dtype = (level.picks.rows, *level.shape[1:]), level.dtype
        self.unit = level.slab

    def files(self, box: Box, data: np.ndarray) -> Iterator[tuple[str, Parts]]:
        group, *position = map(int.__floordiv__, box.start, self.unit)
        place, work_bytes = (group, 0, self.level.column_at(position)), _work_bytes(data.nbytes)
        moves = self.level.picks.moves(box.start[0], box.stop[0], work_bytes)
        address = kernels_for("cpu").address(data)
        return self._files(place, moves, address, data.nbytes // len(data), work_bytes)

    def _most_bytes(self) -> int:
        return self.level.picks.most(self.unit[0]) * self.level.record_bytes

    def overhead_bytes(self, box_bytes: int) -> int:
        own = self.level.picks.overhead_bytes(self.unit[0], _work_bytes(box_bytes))
        return own + super().overhead_bytes(box_bytes)


class _MergeSink(_RecordSink):
    """Takes the chunks of a `_Merged`."""

    def __init__(self, level: Buckets) -> None:
        super().__init__(level)
        assert level.merged is not None
        self.shape, self.dtype = level.merged.shape, level.merged.dtype
        self.unit = level.merged.chunks

    def files(self, box: Box, data: np.ndarray) -> Iterator[tuple[str, Parts]]:
        level, work_bytes = self.level, _work_bytes(data.nbytes)
        record_bytes = level.record_of(box.start[2])
        tags = level.tags(data.reshape(-1), record_bytes)[: data.nbytes // level.record_bytes]

        def moves() -> Moves:
            for start in range(0, len(tags), batch := batch_rows(work_bytes)):
                some = tags[start : start + batch]
                used = np.flatnonzero(some < level.shape[0])
                yield some[used].astype(np.int64), used + start

        ordered = in_order(moves(), len(tags), work_bytes)
        address = kernels_for("cpu").address(data) + level.tag.itemsize
        return self._files(box.start[:3], ordered, address, record_bytes, work_bytes)

    def _most_bytes(self) -> int:
        return self.unit[-1]

    def overhead_bytes(self, box_bytes: int) -> int:
        keys_bytes = KEY_BYTES * self.unit[-1] // self.level.record_bytes
        return keys_bytes + super().overhead_bytes(box_bytes)


class _RecordSource(Source):
    fills_in_place = True

    def __init__(self, level: Buckets) -> None:
        self.level, self.remote, self.label = level, level.folder.remote, level.folder.location

    def fingerprint(self) -> str:
        return digest(self.label, self.dtype, self.shape, self.chunks)

    def overhead_bytes(self, box_bytes: int) -> int:
        return self.level.read_overhead_bytes(box_bytes)


class _Scattered(_RecordSource):
    """The result of the gather."""

    def __init__(self, level: Buckets) -> None:
        super().__init__(level)
        self.shape, self.dtype, self.chunks = level.shape, level.dtype, level.tile

    def read(self, box: Box, out: np.ndarray) -> None:
        level, columns = self.level, Box(box.start[1:], box.stop[1:])
        for position in level.columns.touching(columns):
            taken = level.columns.box(position).intersect(columns)
            for at in range(box.start[0] // level.span * level.span, box.stop[0], level.span):
                start, stop = max(at, box.start[0]), min(at + level.span, box.stop[0])
                part = Box((start, *taken.start), (stop, *taken.stop))
                dst = part.relative_to(box.start).of(out)
                self._place(part, level.column_at(position), dst, out.nbytes)

    def _place(self, part: Box, column: int, dst: np.ndarray, box_bytes: int) -> None:
        level, kernels, placed = self.level, kernels_for("cpu"), 0
        stored, record_bytes = level.column_box(column), level.record_of(column)
        strides = c_strides(stored.shape, dst.itemsize)
        taken = Box(part.start[1:], part.stop[1:]).relative_to(stored.start)
        skipped = level.tag.itemsize + byte_offset(taken, strides)
        start, stop = part.start[0], part.stop[0]
        for records in level.records(range(level.counts[0]), start, stop, column, box_bytes):
            rows = level.tags(records, record_bytes).astype(np.int64)
            rows -= start
            first = kernels.address(records) + skipped
            sources = np.arange(first, first + len(records), record_bytes)
            if not (inside := rows.view(np.uint64) < len(dst)).all():
                rows, sources = rows[inside], sources[inside]
            targets = rows * dst.strides[0] + kernels.address(dst)
            kernels.gather(
                dst.shape[1:], strides, dst.strides[1:], sources, targets, dst.itemsize, 1
            )
            placed += len(rows)
        if placed != len(dst):
            raise ranges.corrupt(self.label, f"it has {placed:,} rows for {start:,} to {stop:,}")

    def traffic(self, box: Box) -> Traffic:
        level = self.level
        columns = math.prod(map(len, level.columns.spans(Box(box.start[1:], box.stop[1:]))))
        first, last = level.cell(box.start[0]), level.cell(box.stop[0] - 1)
        rows = int(min(level.edge(last + 1), self.shape[0]) - level.edge(first))
        files = level.counts[0]
        nbytes = rows * level.record_bytes + files * (last + 2 - first) * _OFFSET.itemsize
        return Traffic(columns * nbytes, columns * (files + min(files, rows)))


class _Merged(_RecordSource):
    """For each file of a level, the wider level's records for it, and then bytes of 255.

    Their number varies, so this is for random orders only, where Bernstein's inequality bounds it.
    """

    def __init__(self, level: Buckets, wider: Buckets) -> None:
        super().__init__(wider)
        self._fan = level.slab[0] // wider.slab[0]
        self._mean = min(level.slab[0], level.picks.rows) * level.span / level.picks.extent
        self.rows = math.ceil(self._mean + math.sqrt(2 * self._mean * _LOG_ODDS) + _LOG_ODDS)
        self.chunks = 1, 1, 1, self.rows * level.record_bytes
        self.shape = *level.counts, level.columns.size, self.chunks[-1]
        self.dtype = np.dtype(np.uint8)

    def read(self, box: Box, out: np.ndarray) -> None:
        assert box.shape[-1] == self.chunks[-1]
        wider = self.level
        for group, span, column in Grid(self.shape[:3], (1, 1, 1)).touching(
            Box(box.start[:3], box.stop[:3])
        ):
            dst = out[group - box.start[0], span - box.start[1], column - box.start[2]]
            groups = range(wider.counts[0])[group * self._fan :][: self._fan]
            start, used = span * wider.tile[0], 0
            stop = min(start + wider.tile[0], wider.shape[0])
            for records in wider.records(groups, start, stop, column, out.nbytes):
                if used + len(records) > self.rows * wider.record_of(column):
                    raise ranges.corrupt(self.label, "it has too many rows")
                dst[used : used + len(records)] = records
                used += len(records)
            dst[used:] = 255

    def traffic(self, box: Box) -> Traffic:
        files, chunks = min(self._fan, self.level.counts[0]), self.parts(box)
        return Traffic(round(chunks * self._mean * self.level.record_bytes), chunks * 2 * files)

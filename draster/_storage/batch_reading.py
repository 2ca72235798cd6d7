"""Fetch, decode and place a table of chunks, a batch at a time, with no Python for each chunk."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from draster._io.folder import Folder, Span
from draster._kernels import Int64s, kernels_for
from draster._regions.box import Box, Shape
from draster._storage import bands, chunk_tables
from draster._storage.batch_codecs import BatchCodecs, slots
from draster._storage.chunk_tables import NOT_STORED, ChunkTable, copy_regions

_ABSENT = -errno.ENOENT  # in place of a length
_GAP_BYTES = 2**12  # a remote request reads through a gap of this size
_MAX_OFFSET = 2**62
_BAND_BYTES = 2**21  # decoded at once, so that they are placed from the cache

# Rows of the table, where their stored bytes are until the next batch, and how many were read.
_Batch = tuple[Int64s, Int64s, Int64s]


class Reader:
    """Fills `out` with `box`. `requests` are as `ChunkedSource.requests` returns them."""

    def __init__(
        self,
        folder: Folder,
        codecs: BatchCodecs,
        chunks: Shape,
        order: Shape | None,
        requests: tuple[int, int],
        box: Box,
        out: np.ndarray,
    ) -> None:
        self.folder, self.codecs, self.chunks, self.requests = folder, codecs, chunks, requests
        self.box, self.out = box, out
        self.strides = chunk_tables.chunk_strides(chunks, order, out.itemsize)
        self.count = chunk_tables.batch_count(codecs.nbytes, out.nbytes)

    def read(self, table: ChunkTable) -> tuple[bool, Int64s]:
        """Return whether any chunk was not stored, and the positions of those that are left."""
        self.table, slot_bytes = table, self.codecs.slot_bytes
        starts, out = table.starts, self.out
        self.lengths = np.full_like(starts, slot_bytes) if table.lengths is None else table.lengths
        self.parts = chunk_tables.regions(table.positions, self.chunks, self.strides, self.box, out)
        self.absent = (starts == NOT_STORED) & (self.lengths == NOT_STORED)
        self.done = np.zeros(len(starts), bool)

        usable = (self.lengths > 0) & (self.lengths <= slot_bytes)
        rows = np.flatnonzero(usable & (starts >= 0) & (starts < _MAX_OFFSET))
        if table.lengths is not None:
            rows = rows[np.lexsort((starts[rows], table.files[rows]))]
        if not self.folder.remote:
            self._names, self.paths = c_paths(self.folder, table)
            rows = self._read_bands(rows) if self.codecs.block_bytes else rows
        if len(rows):
            count = min(self.count, len(rows))
            fetch = self._fetch_remote if self.folder.remote else self._fetch_local
            self._decode(self._checked(fetch(rows, count)), self.codecs, count)

        if any_absent := bool(self.absent.any()):
            assert table.fill is not None
            fill, strides = kernels_for("cpu").address(table.fill), (0,) * out.ndim + out.strides
            dst, sizes = self.parts.addresses[self.absent], self.parts.sizes[self.absent]
            copy_regions(fill, dst, sizes, strides, out.itemsize)
        return any_absent, table.positions[~(self.done | self.absent)]

    def _decode(
        self, batches: Iterator[_Batch], codecs: BatchCodecs, count: int, skipped_bytes: int = 0
    ) -> None:
        """Decode and place batches of up to `count` chunks, or of bands from `skipped_bytes` on."""
        parts, strides = self.parts, self.strides + self.out.strides
        _memory, scratch = slots(0 if parts.in_place.all() else count, codecs.nbytes)
        with codecs.decoder(count) as decode:
            for rows, stored, lengths in batches:
                dst, apart = parts.addresses[rows], ~parts.in_place[rows]
                decoded = np.where(apart, scratch[: len(rows)], dst) if len(scratch) else dst
                self.done[rows] = sound = decode(stored, lengths, decoded)
                if len(placed := rows[apart := apart & sound]):
                    src = decoded[apart] + (parts.offsets[placed] - skipped_bytes)
                    copy_regions(src, dst[apart], parts.sizes[placed], strides, self.out.itemsize)

    def _checked(self, batches: Iterator[_Batch]) -> Iterator[_Batch]:
        """Leave out chunks that are absent, cut short or, as whole files, too long."""
        for rows, stored, lengths in batches:
            if self.table.lengths is None:
                self.absent[rows] = lengths == _ABSENT
                sound = (lengths > 0) & (lengths < self.codecs.slot_bytes)
            else:
                sound = lengths == self.lengths[rows]
            yield rows[sound], stored[sound], lengths[sound]

    def _runs(
        self, rows: Int64s, gap_bytes: int, groups: Int64s
    ) -> tuple[Int64s, Int64s, Int64s, Int64s]:
        """Join chunks that follow each other in a file, and are in one group, into runs.

        Returns the first chunk and the size of each run, and each chunk's run and offset in it.
        """
        files, starts = self.table.files[rows], self.table.starts[rows]
        ends = starts + self.lengths[rows]
        gaps, begins = starts[1:] - ends[:-1], np.ones(len(rows) + 1, bool)
        begins[1:-1] = (gaps < 0) | (gaps > gap_bytes) | (files[1:] != files[:-1])
        begins[1:-1] |= groups[1:] != groups[:-1]
        edges, runs = np.flatnonzero(begins), begins[:-1].cumsum() - 1
        run_starts = starts[edges[:-1]]
        return edges[:-1], ends[edges[1:] - 1] - run_starts, runs, starts - run_starts[runs]

    def _fetch_local(self, rows: Int64s, count: int) -> Iterator[_Batch]:
        from draster._io import syscalls

        batches, lengths = np.arange(len(rows)) // count, self.lengths[rows]
        firsts, sizes, runs, offsets = self._runs(rows, 0, batches)
        packed = lengths.cumsum() - lengths
        packed -= packed[::count][batches]
        buffer = np.empty((packed + lengths).max(), np.uint8)
        addresses = packed + kernels_for("cpu").address(buffer)
        leaders = rows[firsts]
        reads = self.paths[leaders], self.table.starts[leaders], sizes, addresses[firsts]
        for start in range(0, len(rows), count):
            batch = slice(start, start + count)
            first, last = runs[start], runs[batch][-1]
            got = syscalls.read_runs(*[column[first : last + 1] for column in reads])
            got = np.minimum(got[runs[batch] - first] - offsets[batch], lengths[batch])
            yield rows[batch], addresses[batch], got

    def _fetch_remote(self, rows: Int64s, count: int) -> Iterator[_Batch]:
        table, (request_bytes, ahead), lengths = self.table, self.requests, self.lengths[rows]
        offsets = self._runs(rows, _GAP_BYTES, np.zeros_like(rows))[3]
        firsts, sizes, runs, offsets = self._runs(
            rows, _GAP_BYTES, (offsets + lengths - 1) // max(request_bytes, 1)
        )
        places = np.array([table.files[rows[firsts]], table.starts[rows[firsts]], sizes]).T.tolist()
        spans = (Span(table.keys[file], start, start + size) for file, start, size in places)
        answers = self.folder.read_many(spans, ahead)
        addresses, got, edges = np.zeros_like(sizes), np.zeros_like(sizes), [*firsts, len(rows)]
        held: list[np.ndarray] = []
        start = held_bytes = 0
        for run, stop in enumerate(edges[1:]):
            data = next(answers)
            held.append(np.frombuffer(data or b"", np.uint8))
            addresses[run] = kernels_for("cpu").address(held[-1])
            got[run] = _ABSENT if data is None else len(data)
            held_bytes += held[-1].nbytes
            del data
            full = stop - start >= count or held_bytes >= count * self.codecs.nbytes
            if full or stop == len(rows):
                for at in range(start, stop, count):
                    batch = slice(at, min(at + count, stop))
                    read = np.minimum(got[runs[batch]] - offsets[batch], lengths[batch])
                    yield rows[batch], addresses[runs[batch]] + offsets[batch], read
                held, start, held_bytes = [], stop, 0

    def _read_bands(self, rows: Int64s) -> Int64s:
        """Read the chunks of which only some of Blosc's blocks are needed. Return the others."""
        lows, nbytes = self.parts.offsets[rows], self.codecs.nbytes
        highs = lows + (self.parts.sizes[rows] - 1) @ self.strides + self.out.itemsize
        kinds = np.where(highs - lows <= nbytes - self.codecs.block_bytes, lows << 32 | highs, 0)
        for kind in set(kinds.tolist()) - {0}:
            alike = rows[kinds == kind]
            frames = self.paths[alike], self.table.starts[alike], self.lengths[alike]
            band = bands.find(*frames, nbytes, *divmod(kind, 2**32))
            if band is not None and band.sound.any():
                slot_bytes = band.headers.shape[1] + int(band.lengths.max())
                count = max(self.count * nbytes // max(slot_bytes, band.nbytes), 1)
                count = min(count, len(band.starts), max(_BAND_BYTES // band.nbytes, 1))
                batches = self._fetch_bands(alike[band.sound], band, count, slot_bytes)
                codecs = replace(self.codecs, nbytes=band.nbytes)
                self._decode(batches, codecs, count, band.skipped_bytes)
        return rows[~self.done[rows]]

    def _fetch_bands(
        self, rows: Int64s, band: bands.Band, count: int, slot_bytes: int
    ) -> Iterator[_Batch]:
        from draster._io import syscalls

        memory, frames = slots(count, slot_bytes)
        for start in range(0, len(rows), count):
            part = slice(start, start + count)
            batch, lengths, header_bytes = rows[part], band.lengths[part], band.header_bytes[part]
            memory[: len(batch), : band.headers.shape[1]] = band.headers[part]
            bodies = frames[: len(batch)] + header_bytes
            got = syscalls.read_runs(self.paths[batch], band.starts[part], lengths, bodies)
            yield batch, frames[: len(batch)], (header_bytes + lengths) * (got == lengths)


def c_paths(folder: Folder, table: ChunkTable) -> tuple[np.ndarray, Int64s]:
    """Return the paths as C strings, which the caller keeps, and the address of each chunk's."""
    names = np.frombuffer(os.fsencode("\0".join(["", *map(folder.locate, table.keys), ""])), "u1")
    starts = np.flatnonzero(names == 0) + (kernels_for("cpu").address(names) + 1)
    return names, starts[table.files]

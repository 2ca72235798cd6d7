"""Boxes of uncompressed arrays in files: read by byte range, and packed for writing."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from draster._kernels import kernels_for
from draster._regions.box import Box, Grid, Shape, c_strides, contiguous_boxes
from draster._storage.folder import Folder, Span, not_found
from draster._storage.local import ABSENT, naming
from draster._storage.runs import FEW_RUNS, Runs, as_bytes, byte_offset, find_runs, transfer
from draster._storage.source import Traffic

# Reading through a gap this long costs about as much as another request.
_LOCAL_GAP_BYTES = 2**12
_REMOTE_GAP_BYTES = 2**20
_BUFFER_BYTES = 2**19  # stays in a core's own cache between the read and the copy
_MIN_BUFFER_BYTES = 2**10
_BATCH_FILES = 64
_REQUEST_BYTES = 2**22  # longer remote reads are cut up, to run side by side
MAX_IN_FLIGHT = 32  # requests of one task
IN_FLIGHT_BYTES = 2**24  # 500 MB/s for each task, where a request takes 30 ms
REMOTE_COPIES = 3  # of bytes in flight: the network's buffers, the joined body, and slack


class Piece(NamedTuple):
    """A box of a row-major array in a file, and the view that it is read into."""

    key: str
    offset: int  # of the box's first item
    strides: Shape  # of the array in the file, in bytes
    out: np.ndarray
    file_bytes: int | None = None  # the size that the file must have, if known


def copy(dst: np.ndarray, src: np.ndarray) -> None:
    kernels_for("cpu").copy(dst, src, threads=1)


def buffer_bytes(box_bytes: int, itemsize: int) -> int:
    """The size of the buffer that a box is streamed through."""
    return max(min(box_bytes, _BUFFER_BYTES), _MIN_BUFFER_BYTES, itemsize)


def requests_ahead(box_bytes: int, request_bytes: int) -> int:
    """How many requests of one size to keep in flight for a box."""
    return min(max(min(box_bytes, IN_FLIGHT_BYTES) // max(request_bytes, 1), 1), MAX_IN_FLIGHT)


def read_overhead_bytes(folder: Folder, box_bytes: int, itemsize: int) -> int:
    """The most that `read_pieces` allocates for pieces of `box_bytes` in all."""
    if folder.remote:
        return REMOTE_COPIES * max(min(box_bytes, IN_FLIGHT_BYTES), _MIN_BUFFER_BYTES, itemsize)
    return buffer_bytes(box_bytes, itemsize)


def read_traffic(folder: Folder, extents: Shape, strides: Shape, itemsize: int) -> Traffic:
    """What reading one piece costs."""
    gap_bytes = _REMOTE_GAP_BYTES if folder.remote else _LOCAL_GAP_BYTES
    runs = find_runs(extents, strides, itemsize, 0, gap_bytes)
    number = runs.number
    return Traffic(number * runs.run_bytes, number)


def read_pieces(folder: Folder, pieces: Iterable[Piece], box_bytes: int) -> list[Piece]:
    """Fill each piece's `out`. Returns the pieces whose file does not exist."""
    if folder.remote:
        return _read_remote(folder, pieces, box_bytes)
    missing = []
    pieces = iter(pieces)
    while batch := list(itertools.islice(pieces, _BATCH_FILES)):
        rest = _read_together(folder, batch, box_bytes) if len(batch) > FEW_RUNS else batch
        missing += [piece for piece in rest if not _read_local(folder, piece, box_bytes)]
    return missing


def read_all_pieces(folder: Folder, pieces: Iterable[Piece], box_bytes: int) -> None:
    """Like `read_pieces`, for files that must exist."""
    for piece in read_pieces(folder, pieces, box_bytes):
        raise not_found(folder.locate(piece.key))


def _read_together(folder: Folder, pieces: list[Piece], box_bytes: int) -> list[Piece]:
    """Read the pieces that are one run of a file each, many at a time. Returns the others."""
    others: list[Piece] = []
    direct: list[tuple[Piece, np.ndarray]] = []
    buffered: list[tuple[Piece, np.ndarray]] = []
    buffer, used = np.empty(buffer_bytes(box_bytes, 1), np.uint8), 0

    def drain() -> None:
        failed = _read_runs(folder, buffered)
        for number, (piece, run) in enumerate(buffered):
            if number in failed:
                others.append(piece)
            else:
                copy(piece.out, np.ndarray(piece.out.shape, piece.out.dtype, run, 0, piece.strides))
        buffered.clear()

    for piece in pieces:
        out = piece.out
        run_bytes = piece.file_bytes and _one_run_bytes(out.shape, piece.strides, out.itemsize)
        if run_bytes == out.nbytes and out.flags.c_contiguous:
            direct.append((piece, out))
        elif run_bytes and run_bytes <= buffer.nbytes:
            if used + run_bytes > buffer.nbytes:
                drain()
                used = 0
            buffered.append((piece, buffer[used : used + run_bytes]))
            used += run_bytes
        else:
            others.append(piece)
    drain()
    return others + [direct[number][0] for number in _read_runs(folder, direct)]


@functools.lru_cache(maxsize=64)
def _one_run_bytes(extents: Shape, strides: Shape, itemsize: int) -> int | None:
    runs = find_runs(extents, strides, itemsize, 0, _LOCAL_GAP_BYTES)
    return None if runs.counts else runs.run_bytes


def _read_runs(folder: Folder, wanted: list[tuple[Piece, np.ndarray]]) -> list[int]:
    """Fill each array from where its piece starts, without the GIL. Returns which ones failed."""
    if not wanted:
        return []
    from draster._storage import native

    address = kernels_for("cpu").address
    paths = [os.fsencode(folder.locate(piece.key)) + b"\0" for piece, _ in wanted]
    names = np.frombuffer(b"".join(paths), np.uint8)
    starts = itertools.accumulate(map(len, paths), initial=address(names))
    rows = [(next(starts), p.file_bytes, p.offset, run.nbytes, address(run)) for p, run in wanted]
    table, flags = np.array(rows, np.int64), os.O_RDONLY | os.O_CLOEXEC
    failed, done = [], 0
    while done < len(table):
        done += native.read_files(address(table[done]), len(table) - done, flags)
        if done < len(table):
            failed.append(done)
            done += 1
    return failed


def _read_local(folder: Folder, piece: Piece, box_bytes: int) -> bool:
    path = folder.locate(piece.key)
    try:
        fd = os.open(path, os.O_RDONLY)
    except ABSENT:
        return False
    try:
        with naming(path):
            if piece.file_bytes is not None:
                check_size(path, os.fstat(fd).st_size, piece.file_bytes)
            if not _read_open_file(fd, piece, box_bytes):
                raise _truncated(path)
    finally:
        os.close(fd)
    return True


def _read_open_file(fd: int, piece: Piece, box_bytes: int) -> bool:
    out = piece.out
    runs = find_runs(out.shape, piece.strides, out.itemsize, piece.offset, _LOCAL_GAP_BYTES)
    if out.flags.c_contiguous and runs.total_bytes == out.nbytes:
        return transfer(fd, runs, as_bytes(out), write=False)
    limit_bytes = buffer_bytes(box_bytes, out.itemsize)
    buffer = np.empty(min(limit_bytes, runs.total_bytes), np.uint8)
    for part, dst in _cut(piece, _LOCAL_GAP_BYTES, limit_bytes):
        if not transfer(fd, part, buffer, write=False):
            return False
        strides = c_strides(part.counts, part.run_bytes) + piece.strides[len(part.counts) :]
        copy(dst, np.ndarray(dst.shape, dst.dtype, buffer, 0, strides))
    return True


def _cut(piece: Piece, gap_bytes: int, limit_bytes: int) -> Iterator[tuple[Runs, np.ndarray]]:
    """Cut a piece into parts whose runs take up to `limit_bytes` together."""
    out, strides = piece.out, piece.strides
    cell = list(out.shape)
    for axis in range(out.ndim):
        whole = find_runs(tuple(cell), strides, out.itemsize, 0, gap_bytes)
        if whole.total_bytes <= limit_bytes:
            break
        cell[axis] = 1
        one_bytes = find_runs(tuple(cell), strides, out.itemsize, 0, gap_bytes).total_bytes
        if one_bytes <= limit_bytes:
            step_bytes = one_bytes if axis < len(whole.counts) else strides[axis]
            cell[axis] += (limit_bytes - one_bytes) // step_bytes
            break
    if tuple(cell) == out.shape:
        yield find_runs(out.shape, strides, out.itemsize, piece.offset, gap_bytes), out
        return
    for box in Grid(out.shape, tuple(cell)).boxes():
        dst = box.of(out)
        offset = piece.offset + byte_offset(box, strides)
        yield find_runs(dst.shape, strides, out.itemsize, offset, gap_bytes), dst


def _read_remote(folder: Folder, pieces: Iterable[Piece], box_bytes: int) -> list[Piece]:
    def requests() -> Iterator[tuple[Span, Piece, np.ndarray]]:
        for piece in pieces:
            limit_bytes = max(min(box_bytes, _REQUEST_BYTES), _MIN_BUFFER_BYTES, piece.out.itemsize)
            for runs, dst in _cut(piece, _REMOTE_GAP_BYTES, limit_bytes):
                for index, start in zip(np.ndindex(runs.counts), runs.offsets(), strict=True):
                    yield Span(piece.key, start, start + runs.run_bytes), piece, dst[(*index, ...)]

    wanted, sent = itertools.tee(requests())
    spans = (span for span, _, _ in sent)
    answers = folder.read_many(spans, MAX_IN_FLIGHT, min(box_bytes, IN_FLIGHT_BYTES))
    missing = {}
    for (span, piece, dst), data in zip(wanted, answers, strict=True):
        if data is None:
            missing[id(piece)] = piece
        elif span.start + len(data) != span.stop:
            raise _truncated(folder.locate(span.key))
        else:
            strides = piece.strides[len(piece.strides) - dst.ndim :]
            copy(dst, np.ndarray(dst.shape, dst.dtype, data, 0, strides))
    return list(missing.values())


def check_size(path: str, size_bytes: int, expected_bytes: int) -> None:
    if size_bytes != expected_bytes:
        raise ValueError(
            f"{path} is truncated or corrupt: it has {size_bytes:,} bytes, not {expected_bytes:,}"
        )


def _truncated(path: str) -> ValueError:
    return ValueError(f"{path} is truncated: it ends before its data does")


def packed(views: Iterable[np.ndarray], buffer: np.ndarray) -> Iterator[memoryview]:
    """The row-major bytes of one view after another, gathered in `buffer` where they must be."""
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


def grid_traffic(folder: Folder, box: Box, cell: Shape, itemsize: int) -> Traffic:
    """What reading `box` costs from whole row-major cells, each in a place of its own."""
    strides = c_strides(cell, itemsize)
    nbytes = requests = 0
    # Along an axis, the box takes at most three different extents of the cells it touches.
    for kinds in itertools.product(*map(_extents_taken, box.start, box.stop, cell)):
        count = math.prod([count for _, count in kinds])
        one = read_traffic(folder, tuple([extent for extent, _ in kinds]), strides, itemsize)
        nbytes += count * one.nbytes
        requests += count * one.requests
    return Traffic(nbytes, requests)


def _extents_taken(start: int, stop: int, cell: int) -> list[tuple[int, int]]:
    head = min(-start % cell, stop - start)
    whole, tail = divmod(stop - start - head, cell)
    return [(n, count) for n, count in ((head, 1), (cell, whole), (tail, 1)) if n and count]

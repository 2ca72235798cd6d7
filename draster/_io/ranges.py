"""Read byte ranges of files: spans of encoded bytes, and boxes of uncompressed arrays."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from draster._io.buffers import MIN_BUFFER_BYTES, as_bytes, buffer_bytes, copy
from draster._io.folder import Folder, Span, Traffic, naming, not_found
from draster._io.local import ABSENT
from draster._io.runs import FEW_RUNS, Runs, byte_offset, find_runs, transfer
from draster._kernels import kernels_for
from draster._regions.box import Box, Grid, Shape, c_strides

# Reading through a gap this long costs about as much as another request.
_LOCAL_GAP_BYTES = 2**12
_REMOTE_GAP_BYTES = 2**20
MERGED_READ_BYTES = 2**19  # neighbouring spans are read together up to this size
_BATCH_FILES = 64
_REQUEST_BYTES = 2**22  # longer remote reads are cut up, to run side by side
MAX_IN_FLIGHT = 32  # requests of one task
IN_FLIGHT_BYTES = 2**24  # 500 MB/s for each task, where a request takes 30 ms
REMOTE_COPIES = 3  # of bytes in flight: the network's buffers, the joined body, and slack


class RangeRead(NamedTuple):
    """A box of a row-major array in a file, and the view that it is read into."""

    key: str
    offset: int  # of the box's first item
    strides: Shape  # of the array in the file, in bytes
    out: np.ndarray
    file_bytes: int | None = None  # the size that the file must have, if known


def requests_ahead(box_bytes: int, request_bytes: int) -> int:
    """Return how many requests of one size to keep in flight for a box."""
    return min(max(min(box_bytes, IN_FLIGHT_BYTES) // max(request_bytes, 1), 1), MAX_IN_FLIGHT)


def read_overhead_bytes(folder: Folder, box_bytes: int, itemsize: int) -> int:
    """Return the most that `read_ranges` allocates to read `box_bytes` in all."""
    if folder.remote:
        return REMOTE_COPIES * max(min(box_bytes, IN_FLIGHT_BYTES), MIN_BUFFER_BYTES, itemsize)
    return buffer_bytes(box_bytes, itemsize)


def read_traffic(folder: Folder, extents: Shape, strides: Shape, itemsize: int) -> Traffic:
    """Return what one `RangeRead` costs."""
    gap_bytes = _REMOTE_GAP_BYTES if folder.remote else _LOCAL_GAP_BYTES
    runs = find_runs(extents, strides, itemsize, 0, gap_bytes)
    number = runs.number
    return Traffic(number * runs.run_bytes, number)


def read_spans(
    folder: Folder, spans: Iterable[Span], merged_bytes: int = MERGED_READ_BYTES, ahead: int = 1
) -> Iterator[memoryview | None]:
    """Do as `Folder.read_many`, with one request for neighbours of up to `merged_bytes` in all."""
    wanted, sent = itertools.tee(_neighbours(spans, merged_bytes))
    merged = (Span(group[0].key, group[0].start, group[-1].stop) for group in sent)
    answers = folder.read_many(merged, ahead)
    for group in wanted:
        data, first = next(answers), group[0].start
        for _, start, stop in group:
            yield None if data is None else memoryview(data)[start - first : stop and stop - first]
        del data  # before the next request is read


def _neighbours(spans: Iterable[Span], merged_bytes: int) -> Iterator[list[Span]]:
    group: list[Span] = []
    for span in spans:
        if group and not (
            span.key == group[-1].key
            and span.stop is not None
            and group[-1].stop is not None
            and 0 <= span.start - group[-1].stop <= _LOCAL_GAP_BYTES
            and span.stop - group[0].start <= merged_bytes
        ):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def read_ranges(folder: Folder, reads: Iterable[RangeRead], box_bytes: int) -> list[RangeRead]:
    """Fill the `out` of each read. Return the reads whose file does not exist."""
    if folder.remote:
        return _read_remote(folder, reads, box_bytes)
    missing = []
    reads = iter(reads)
    while batch := list(itertools.islice(reads, _BATCH_FILES)):
        rest = _read_together(folder, batch, box_bytes) if len(batch) > FEW_RUNS else batch
        missing += [read for read in rest if not _read_local(folder, read, box_bytes)]
    return missing


def read_all_ranges(folder: Folder, reads: Iterable[RangeRead], box_bytes: int) -> None:
    """Do as `read_ranges`, but raise `FileNotFoundError` if a file does not exist."""
    for read in read_ranges(folder, reads, box_bytes):
        raise not_found(folder.locate(read.key))


def _read_together(folder: Folder, reads: list[RangeRead], box_bytes: int) -> list[RangeRead]:
    """Do the reads that take one run of a file each, many at a time. Return the others."""
    others: list[RangeRead] = []
    direct: list[tuple[RangeRead, np.ndarray]] = []
    buffered: list[tuple[RangeRead, np.ndarray]] = []
    buffer, used = np.empty(buffer_bytes(box_bytes, 1), np.uint8), 0

    def drain() -> None:
        failed = _read_runs(folder, buffered)
        for number, (read, run) in enumerate(buffered):
            if number in failed:
                others.append(read)
            else:
                copy(
                    read.out,
                    np.ndarray(read.out.shape, read.out.dtype, run, 0, read.strides),
                )
        buffered.clear()

    for read in reads:
        out = read.out
        run_bytes = read.file_bytes and _one_run_bytes(out.shape, read.strides, out.itemsize)
        if run_bytes == out.nbytes and out.flags.c_contiguous:
            direct.append((read, out))
        elif run_bytes and run_bytes <= buffer.nbytes:
            if used + run_bytes > buffer.nbytes:
                drain()
                used = 0
            buffered.append((read, buffer[used : used + run_bytes]))
            used += run_bytes
        else:
            others.append(read)
    drain()
    return others + [direct[number][0] for number in _read_runs(folder, direct)]


@functools.lru_cache(maxsize=64)
def _one_run_bytes(extents: Shape, strides: Shape, itemsize: int) -> int | None:
    runs = find_runs(extents, strides, itemsize, 0, _LOCAL_GAP_BYTES)
    return None if runs.counts else runs.run_bytes


def _read_runs(folder: Folder, wanted: list[tuple[RangeRead, np.ndarray]]) -> list[int]:
    """Fill each array from where its read starts, without the GIL. Return which ones failed."""
    if not wanted:
        return []
    from draster._io import syscalls

    address = kernels_for("cpu").address
    paths = [os.fsencode(folder.locate(read.key)) + b"\0" for read, _ in wanted]
    names = np.frombuffer(b"".join(paths), np.uint8)
    starts = itertools.accumulate(map(len, paths), initial=address(names))
    rows = [(next(starts), p.file_bytes, p.offset, run.nbytes, address(run)) for p, run in wanted]
    table, flags = np.array(rows, np.int64), os.O_RDONLY | os.O_CLOEXEC
    failed, done = [], 0
    while done < len(table):
        done += syscalls.read_files(address(table[done]), len(table) - done, flags)
        if done < len(table):
            failed.append(done)
            done += 1
    return failed


def _read_local(folder: Folder, read: RangeRead, box_bytes: int) -> bool:
    path = folder.locate(read.key)
    try:
        fd = os.open(path, os.O_RDONLY)
    except ABSENT:
        return False
    try:
        with naming(path):
            if read.file_bytes is not None:
                check_size(path, os.fstat(fd).st_size, read.file_bytes)
            if not _read_open_file(fd, read, box_bytes):
                raise _truncated(path)
    finally:
        os.close(fd)
    return True


def _read_open_file(fd: int, read: RangeRead, box_bytes: int) -> bool:
    out = read.out
    runs = find_runs(out.shape, read.strides, out.itemsize, read.offset, _LOCAL_GAP_BYTES)
    if out.flags.c_contiguous and runs.total_bytes == out.nbytes:
        return transfer(fd, runs, as_bytes(out), write=False)
    limit_bytes = buffer_bytes(box_bytes, out.itemsize)
    buffer = np.empty(min(limit_bytes, runs.total_bytes), np.uint8)
    for part, dst in _cut(read, _LOCAL_GAP_BYTES, limit_bytes):
        if not transfer(fd, part, buffer, write=False):
            return False
        strides = c_strides(part.counts, part.run_bytes) + read.strides[len(part.counts) :]
        copy(dst, np.ndarray(dst.shape, dst.dtype, buffer, 0, strides))
    return True


def _cut(read: RangeRead, gap_bytes: int, limit_bytes: int) -> Iterator[tuple[Runs, np.ndarray]]:
    """Cut a read into parts whose runs take up to `limit_bytes` together."""
    out, strides = read.out, read.strides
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
        yield find_runs(out.shape, strides, out.itemsize, read.offset, gap_bytes), out
        return
    for box in Grid(out.shape, tuple(cell)).boxes():
        dst = box.of(out)
        offset = read.offset + byte_offset(box, strides)
        yield find_runs(dst.shape, strides, out.itemsize, offset, gap_bytes), dst


def _read_remote(folder: Folder, reads: Iterable[RangeRead], box_bytes: int) -> list[RangeRead]:
    def requests() -> Iterator[tuple[Span, RangeRead, np.ndarray]]:
        for read in reads:
            limit_bytes = max(min(box_bytes, _REQUEST_BYTES), MIN_BUFFER_BYTES, read.out.itemsize)
            for runs, dst in _cut(read, _REMOTE_GAP_BYTES, limit_bytes):
                for index, start in zip(np.ndindex(runs.counts), runs.offsets(), strict=True):
                    yield (
                        Span(read.key, start, start + runs.run_bytes),
                        read,
                        dst[(*index, ...)],
                    )

    wanted, sent = itertools.tee(requests())
    spans = (span for span, _, _ in sent)
    sizes: dict[str, int] = {}
    answers = folder.read_many(spans, MAX_IN_FLIGHT, min(box_bytes, IN_FLIGHT_BYTES), sizes)
    missing = {}
    for (span, read, dst), data in zip(wanted, answers, strict=True):
        if data is None:
            missing[id(read)] = read
        elif span.start + len(data) != span.stop:
            raise _truncated(folder.locate(span.key))
        else:
            if read.file_bytes is not None:
                check_size(folder.locate(span.key), sizes[span.key], read.file_bytes)
            strides = read.strides[len(read.strides) - dst.ndim :]
            copy(dst, np.ndarray(dst.shape, dst.dtype, data, 0, strides))
    return list(missing.values())


def check_size(path: str, size_bytes: int, expected_bytes: int) -> None:
    if size_bytes != expected_bytes:
        raise corrupt(path, f"it has {size_bytes:,} bytes, not {expected_bytes:,}")


def corrupt(path: str, cause: object) -> ValueError:
    return ValueError(f"{path} is truncated or corrupt: {cause}")


def _truncated(path: str) -> ValueError:
    return ValueError(f"{path} is truncated: it ends before its data does")


def grid_traffic(folder: Folder, box: Box, cell: Shape, itemsize: int) -> Traffic:
    """Return what reading `box` costs from whole row-major cells, each in a place of its own."""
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

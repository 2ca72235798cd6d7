"""Choose the kernel and the threads for a copy, and keep the programs of recent shapes."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import Int64s
from ..cores import usable_cores
from .layout import ARGUMENTS, JOB_WORDS, LANE_BYTES, LINE_BYTES, NO_LIMIT
from .native import library
from .program import Program, make_program
from .tiling import Axis

# `python -m benchmarks.kernels` set these.
DIRECT_MOVES = 8192  # a region of more is worth a program
THREAD_BYTES = 2**20  # the least work that pays for starting a thread
STREAM_BYTES = 2**24  # a destination that spans this much does not stay in the cache
PLANNING_MOVES = 2**17  # as slow as making a program
_PAGE_BYTES = 4096  # a shorter run is copied as it is
_ADJACENT_BYTES = 256  # regions this close in the destination are written together

Region = tuple[Sequence[int], Sequence[int], Sequence[int]]  # size, src and dst strides


def thread_count(nbytes: int, threads: int | None) -> int:
    if nbytes < 2 * THREAD_BYTES:
        return 1
    return max(1, min(nbytes // THREAD_BYTES, threads or usable_cores()))


def run_jobs(
    kernel: Any, count: int, arguments: Sequence[int], threads: int, scratch_bytes: int = 0
) -> int:
    """Split `count` pieces of work between threads. With one, return the kernel's result."""
    threads = min(threads, count)
    share, extra = divmod(count, threads)
    room = scratch_bytes + 2 * LINE_BYTES  # for alignment, and a line of slack before it
    memory = np.empty(threads * (JOB_WORDS + room // 8), np.int64)
    jobs = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    layout = f"{ARGUMENTS + len(arguments)}q"
    for thread in range(threads):
        first = thread * share + min(thread, extra)
        scratch = (jobs + 8 * JOB_WORDS * threads + thread * room + 2 * LINE_BYTES) & -LINE_BYTES
        stop = first + share + (thread < extra)
        struct.pack_into(
            layout, memory, 8 * JOB_WORDS * thread, first, stop, scratch, 0, *arguments
        )
    return kernel(jobs) if threads == 1 else library().launch(kernel, jobs, threads)


@functools.lru_cache(maxsize=128)
def _program(region: Region, itemsize: int, listed: Axis | None, stream: bool) -> Program:
    axes = [*map(Axis, *region), *([listed] if listed else [])]
    return make_program(axes, itemsize, stream=stream)


@functools.lru_cache(maxsize=1024)
def _sightings(region: Region, itemsize: int) -> list[int]:
    return [0]


def worth_planning(region: Region, itemsize: int, count: int) -> bool:
    """Whether the items moved in this shape, now and lately, pay for making its program."""
    moved = _sightings(region, itemsize)
    moved[0] += count * math.prod(region[0]) * -(-itemsize // LANE_BYTES)
    return moved[0] >= PLANNING_MOVES


def _dst_span(region: Region) -> int:
    return sum(
        [(size - 1) * abs(stride) for size, stride in zip(region[0], region[2], strict=True)]
    )


def copy_tiled(region: Region, itemsize: int, src: int, dst: int, threads: int | None) -> None:
    program = _program(region, itemsize, None, _dst_span(region) >= STREAM_BYTES)
    pair = (ctypes.c_int64 * 2)(src, dst)
    lists = ctypes.addressof(pair)
    threads = thread_count(math.prod(region[0]) * itemsize, threads)
    _run(program, 1, lists, lists + 8, threads)


def copy_interleaved(
    region: Region, itemsize: int, sources: Int64s, dst: int, step: int, threads: int | None
) -> None:
    """Copy a region from each source, `step` bytes apart, as one. A source of 0 gives zeros."""
    listed = Axis(len(sources), 0, step, source=1)
    stream = _dst_span(region) + len(sources) * step >= STREAM_BYTES
    program = _program(region, itemsize, listed, stream)
    target = ctypes.c_int64(dst)
    threads = thread_count(len(sources) * math.prod(region[0]) * itemsize, threads)
    _run(program, 1, sources.ctypes.data, ctypes.addressof(target), threads)


def _run(program: Program, regions: int, sources: int, targets: int, threads: int) -> None:
    arguments = (program.address, sources, targets)
    run_jobs(
        library().run_tiles, regions * program.tiles, arguments, threads, program.scratch_bytes
    )


def copy_many(
    region: Region, itemsize: int, sources: Int64s, targets: Int64s, threads: int | None
) -> None:
    """One region, not empty, at each pair of addresses in two contiguous lists."""
    count, size = len(sources), region[0]
    nbytes = math.prod(size) * itemsize
    workers = thread_count(count * nbytes, threads)
    if nbytes < _PAGE_BYTES and _is_one_run(region, itemsize):
        arguments = (sources.ctypes.data, targets.ctypes.data, nbytes)
        run_jobs(library().move_runs, count, arguments, workers)
    elif not worth_planning(region, itemsize, count):
        table = np.empty((count, 2 + 3 * len(size)), np.int64)
        table[:, 0], table[:, 1], table[:, 2:] = sources, targets, [*size, *region[1], *region[2]]
        copy_rows(table, itemsize, workers, NO_LIMIT)
    elif step := _close_step(targets):
        if step < 0:
            sources, targets = sources[::-1].copy(), targets[::-1]
        copy_interleaved(region, itemsize, sources, int(targets[0]), abs(step), threads)
    else:
        span = _dst_span(region) + int(targets.max() - targets.min())
        program = _program(region, itemsize, None, span >= STREAM_BYTES)
        _run(program, count, sources.ctypes.data, targets.ctypes.data, workers)


def _is_one_run(region: Region, itemsize: int) -> bool:
    run = itemsize
    for dst, src, size in sorted(zip(region[2], region[1], region[0], strict=True)):
        if size > 1 and not src == dst == run:
            return False
        run *= size
    return True


def _close_step(targets: Int64s) -> int:
    """The step between `targets` if it is even and so short that they share lines, else 0."""
    step = int(targets[1] - targets[0]) if len(targets) > 1 else 0
    close = 0 < abs(step) < _ADJACENT_BYTES
    return step if close and (targets[1:] - targets[:-1] == step).all() else 0


def copy_rows(table: Int64s, itemsize: int, threads: int, most: int, declined: Any = None) -> int:
    """Run the rows of a contiguous table directly; see `entries.run_rows`."""
    flags = 0 if declined is None else declined.ctypes.data
    arguments = (table.ctypes.data, (table.shape[1] - 2) // 3, itemsize, most, flags)
    return run_jobs(library().run_rows, len(table), arguments, threads)


def region_of(row: Int64s) -> Region:
    rank, words = (len(row) - 2) // 3, tuple(row[2:].tolist())
    return words[:rank], words[rank : 2 * rank], words[2 * rank :]


def copy_disjoint(table: Int64s, itemsize: int, threads: int | None) -> None:
    """Small regions in one call, then the large ones a shape at a time."""
    rank = (table.shape[1] - 2) // 3
    if not (table[:, 2:] == table[0, 2:]).all():
        nbytes = int(table[:, 2 : 2 + rank].prod(axis=1).sum()) * itemsize
        declined = np.empty(len(table), np.int64)
        copy_rows(table, itemsize, thread_count(nbytes, threads), DIRECT_MOVES, declined)
        shapes: dict[bytes, list[int]] = {}
        for number in declined.nonzero()[0].tolist():
            shapes.setdefault(table[number, 2:].tobytes(), []).append(number)
        groups = [table[numbers] for numbers in shapes.values()]
    else:
        groups = [table] if table[0, 2 : 2 + rank].all() else []
    for rows in groups:
        copy_many(region_of(rows[0]), itemsize, rows[:, 0].copy(), rows[:, 1].copy(), threads)


def copy_in_order(table: Int64s, itemsize: int, threads: int | None) -> None:
    while len(table):
        stop = copy_rows(table, itemsize, 1, DIRECT_MOVES)
        if stop < len(table):
            row = table[stop]
            copy_many(region_of(row), itemsize, row[0:1], row[1:2], threads)
        table = table[stop + 1 :]

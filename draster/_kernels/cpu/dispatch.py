"""Choose the kernel for a region or a table, and keep the programs of recent shapes."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cpu.layout import (
    AHEAD_BYTES,
    CACHE_BYTES,
    CHANNELS,
    LANE_BYTES,
    LINE_BYTES,
    NEEDS_THREADS,
    NO_LIMIT,
    TRANSPOSE_ITEMSIZES,
    UNCACHED,
    ZIP_BYTES,
)
from draster._kernels.cpu.native import library
from draster._kernels.cpu.parallel import address, run_parallel, thread_count
from draster._kernels.cpu.program import TileProgram, make_program
from draster._kernels.cpu.strip_program import make_strip_program
from draster._kernels.cpu.tiling import Axis, normal_form

# `python -m benchmarks.kernels` set these.
DIRECT_MOVES = 2**15  # loads and stores; a region that needs more is worth a program
PLANNING_MOVES = 2**18  # these take about as long as making a program
_SHORT_RUN_BYTES = 1024  # a shorter run is copied with no program, even out of the cache
_OWN_CACHE_BYTES = 2**22  # more is not in the caches of one core (`benchmarks.calls`)
_KEPT_RUNS = 64  # stay in the cache until a plain loop comes back for their neighbours
_FEW_REGIONS = 32  # are each split between threads
_PARTS_A_THREAD = 8
_FEW_BYTES = 2**17  # are copied sooner than their regions are looked at
_ADJACENT_BYTES = 256  # regions this close in the destination are written together

_Pair = ctypes.c_int64 * 2


class RegionSpec:
    """Holds the sizes and strides of a non-empty region, without its addresses."""

    def __init__(
        self, size: Sequence[int], src: Sequence[int], dst: Sequence[int], itemsize: int
    ) -> None:
        self.axes, self.itemsize = list(map(Axis, size, src, dst)), itemsize
        self.nbytes = math.prod(size) * itemsize
        self.dst_span = itemsize + sum(
            (n - 1) * abs(step) for n, step in zip(size, dst, strict=True)
        )
        self._moves = 0

    def worth_planning(self, count: int) -> bool:
        """Count `count` more copies, and return whether all so far justify making a program."""
        self._moves += count * self.nbytes // min(self.itemsize, LANE_BYTES)
        return self._moves >= PLANNING_MOVES

    @functools.cached_property
    def is_one_run(self) -> bool:
        axes, *shifts = normal_form(self.axes, self.itemsize)
        return len(axes) == 1 and not any(shifts)

    @functools.cached_property
    def _inner_axes(self) -> list[Axis]:
        return [*normal_form(self.axes, self.itemsize)[0], Axis(1, 0, 0)][:2]

    @property
    def run_bytes(self) -> int:
        """Return the length of what is contiguous on both sides."""
        return self._inner_axes[0].size

    def suits_parts(self, more_bytes: int = 0) -> bool:
        """Tell whether to copy it in turns with its neighbours: for long runs, in the cache."""
        return self.run_bytes >= _ADJACENT_BYTES and self.dst_span + more_bytes < 2 * CACHE_BYTES

    def streams(self, more_bytes: int = 0) -> bool:
        """Tell whether to write past the cache. A transpose, which writes all over, gains first."""
        transposes = self.run_bytes < LINE_BYTES <= abs(self._inner_axes[1].src)
        return self.dst_span + more_bytes >= CACHE_BYTES * (1 if transposes else 2)

    def suits_lines(self) -> bool:
        """Tell whether a plain loop that prefetches is fastest: for long runs, in shared cache."""
        large = self.nbytes >= _OWN_CACHE_BYTES
        run, (size, src, dst, _) = self.run_bytes, self._inner_axes[1]
        reverses = run in TRANSPOSE_ITEMSIZES and -src == dst == run and size * run >= AHEAD_BYTES
        return large and (run >= LINE_BYTES or reverses) and not self.streams()

    def splits_lines(self) -> bool:
        """Tell whether a plain loop would read most lines twice, as it transposes short runs."""
        run, size = self.run_bytes, self._inner_axes[1].size
        short = LINE_BYTES <= run < _ADJACENT_BYTES and self.nbytes >= _OWN_CACHE_BYTES
        return short and size > _KEPT_RUNS and any(a.src == run < abs(a.dst) for a in self.axes)

    def zips(self, count: int, step: int) -> bool:
        """Tell whether `count` of these, `step` bytes apart, are runs that fill their target."""
        size, src, dst, _ = self._inner_axes[1]
        fits = count in CHANNELS and step in TRANSPOSE_ITEMSIZES and self.nbytes >= ZIP_BYTES
        whole = size * step == self.nbytes
        forwards = all(axis.dst >= 0 for axis in self.axes)  # `normal_form` turns others round
        return (
            fits and whole and forwards and (self.run_bytes, src, dst) == (step, step, count * step)
        )

    def table(self, sources: Int64s | int, targets: Int64s | int, count: int) -> Int64s:
        table = np.empty((count, 2 + 3 * len(self.axes)), np.int64)
        table[:, 0], table[:, 1] = sources, targets
        table[:, 2:] = [axis[field] for field in range(3) for axis in self.axes]
        return table


spec_of = functools.lru_cache(maxsize=512)(RegionSpec)


@functools.lru_cache(maxsize=64)  # a program takes 10 to 100 KiB
def _program(
    spec: RegionSpec, listed: Axis | None, stream: bool, cast_from: int = 0
) -> TileProgram:
    axes = [*spec.axes, listed] if listed else spec.axes
    strips = None
    if stream and not cast_from:
        strips = make_strip_program(axes, spec.itemsize, permutes_lines=library().permutes_lines)
    return strips or make_program(axes, spec.itemsize, stream=stream, cast_from=cast_from)


def _run(
    program: TileProgram, regions: int, sources: int, targets: int, threads: int, cast: int = 0
) -> None:
    arguments, tiles = (program.address, sources, targets, cast), regions * program.tiles
    kernel = getattr(library(), program.kernel)
    run_parallel(kernel, tiles, arguments, threads, program.scratch_bytes)


def copy_declined(spec: RegionSpec, src: int, dst: int, need: int, threads: int | None) -> None:
    """Copy a region that was too large for `direct.copy_region`, which returned `need`."""
    threads = thread_count(spec.nbytes, threads)
    plain = not spec.splits_lines()
    if plain and spec.suits_lines():
        _copy_split((spec,), [(src, dst)], threads, UNCACHED)
    elif plain and (need == NEEDS_THREADS or not spec.worth_planning(1)):
        _copy_split((spec,), [(src, dst)], threads, NO_LIMIT)
    else:
        pair = _Pair(src, dst)
        lists = ctypes.addressof(pair)
        _run(_program(spec, None, spec.streams()), 1, lists, lists + 8, threads)


def cast_tiles(spec: RegionSpec, src: int, dst: int, cast: int, old: int, threads: int) -> None:
    """Cast a region of `old`-byte items by the record `cast`; see `program.make_program`."""
    pair = _Pair(src, dst)
    lists = ctypes.addressof(pair)
    _run(_program(spec, None, spec.streams(), old), 1, lists, lists + 8, threads, cast)


def _copy_split(specs: tuple[RegionSpec, ...], ends: Any, threads: int, most: int) -> None:
    """Copy a few regions with no program. `ends` has the two addresses of each."""
    parts = _split(specs, threads).copy()
    parts[..., :2] += ends
    _copy_rows(parts.reshape(-1, parts.shape[-1]), specs[0].itemsize, threads, most)


@functools.lru_cache(maxsize=64)
def _split(specs: tuple[RegionSpec, ...], threads: int) -> Int64s:
    """Cut each region along its outermost long axis. Row `[i, j]` is part `i` of region `j`."""
    count, tables = 1 if threads == 1 else _PARTS_A_THREAD * threads, []
    for spec in specs:
        axes = spec.axes
        tables.append(table := spec.table(0, 0, count))
        if axes:
            k = _axis_to_cut(axes, count, threads)
            edges = np.arange(count + 1) * axes[k].size // count
            table[:, :2] = np.outer(edges[:-1], (axes[k].src, axes[k].dst))
            table[:, 2 + k] = np.diff(edges)
    return np.stack(tables if specs[0].axes else [table[:1] for table in tables], axis=1)


def _axis_to_cut(axes: Sequence[Axis], parts: int, threads: int) -> int:
    """Prefer an axis that is outermost on both sides, even a short one: its parts lie apart."""
    _, _, k = max((min(a.size, parts), abs(a.dst), k) for k, a in enumerate(axes))
    if all(abs(a.src) <= abs(axes[k].src) for a in axes if a.size >= parts):
        return k
    return max((min(a.size, 32 * threads), abs(a.dst), k) for k, a in enumerate(axes))[2]


def _copy_few(specs: tuple[RegionSpec, ...], ends: Any, nbytes: int, threads: int) -> None:
    _copy_split(specs, ends, threads, UNCACHED if nbytes >= _OWN_CACHE_BYTES else NO_LIMIT)


def copy_interleaved(
    spec: RegionSpec, sources: Int64s, dst: int, step: int, threads: int | None
) -> None:
    """Copy a region from each source, `step` bytes apart, as one. A source of 0 gives zeros."""
    row_bytes = len(sources) * step
    stream = spec.dst_span + row_bytes >= CACHE_BYTES * (1 if row_bytes >= LINE_BYTES else 2)
    threads = thread_count(len(sources) * spec.nbytes, threads)
    if not stream and spec.zips(len(sources), step) and sources.all():
        arguments = address(sources), len(sources), dst, step, spec.nbytes
        run_parallel(library().zip_runs, -(-spec.nbytes // ZIP_BYTES), arguments, threads)
        return
    program = _program(spec, Axis(len(sources), 0, step, source=1), stream)
    target = ctypes.c_int64(dst)
    _run(program, 1, address(sources), ctypes.addressof(target), threads)


def copy_many(spec: RegionSpec, sources: Int64s, targets: Int64s, threads: int | None) -> None:
    """Copy the region at each pair of addresses in two contiguous lists."""
    count = len(sources)
    nbytes = count * spec.nbytes
    threads = thread_count(nbytes, threads)
    few = count <= _FEW_REGIONS and nbytes >= _FEW_BYTES
    if few and spec.suits_parts(_spread(targets)):
        _copy_few((spec,) * count, np.array([sources, targets]).T, nbytes, threads)
    elif spec.is_one_run and (spec.nbytes < _SHORT_RUN_BYTES or nbytes < CACHE_BYTES):
        arguments = (address(sources), address(targets), spec.nbytes)
        run_parallel(library().move_runs, count, arguments, threads)
    elif not spec.worth_planning(count):
        _copy_rows(spec.table(sources, targets, count), spec.itemsize, threads, NO_LIMIT)
    elif step := _close_step(targets):
        if step < 0:
            sources, targets = sources[::-1].copy(), targets[::-1]
        copy_interleaved(spec, sources, int(targets[0]), abs(step), threads)
    else:
        program = _program(spec, None, spec.streams(_spread(targets)))
        _run(program, count, address(sources), address(targets), threads)


def _spread(targets: Int64s) -> int:
    listed = targets.tolist() if len(targets) <= _FEW_REGIONS else (targets.min(), targets.max())
    return int(max(listed) - min(listed))


def _close_step(targets: Int64s) -> int:
    """Return the step between `targets` if it is constant and they share cache lines, else 0."""
    step = int(targets[1] - targets[0]) if len(targets) > 1 else 0
    close = 0 < abs(step) < _ADJACENT_BYTES
    return step if close and (targets[1:] - targets[:-1] == step).all() else 0


def _copy_rows(table: Int64s, itemsize: int, threads: int, most: int, needs: int = 0) -> int:
    """Run the rows of a contiguous table directly; see `entries.run_rows`."""
    arguments = (address(table), (table.shape[1] - 2) // 3, itemsize, most, needs)
    return run_parallel(library().run_rows, len(table), arguments, threads)


def _spec_of_row(row: Int64s, itemsize: int) -> RegionSpec:
    rank, words = (len(row) - 2) // 3, tuple(row[2:].tolist())
    return spec_of(words[:rank], words[rank : 2 * rank], words[2 * rank :], itemsize)


@functools.lru_cache(maxsize=64)
def _mostly_runs(axes: bytes, count: int, itemsize: int) -> tuple[tuple[RegionSpec, ...], int]:
    """Return a table's regions and their bytes, if all but thin borders have long runs."""
    rows = np.frombuffer(axes, np.int64).reshape(count, 3, -1).tolist()
    specs = tuple([spec_of(tuple(n), tuple(src), tuple(dst), itemsize) for n, src, dst in rows])
    nbytes = sum([spec.nbytes for spec in specs])
    if not _FEW_BYTES <= nbytes < 2 * CACHE_BYTES:
        return (), 0
    plain = [spec.nbytes for spec in specs if spec.nbytes and spec.suits_parts()]
    return (specs, nbytes) if 16 * sum(plain) >= 15 * nbytes else ((), 0)


def copy_disjoint(table: Int64s, itemsize: int, threads: int | None) -> None:
    """Copy the small regions in one call, then the large ones in groups of equal strides."""
    if len(table) <= _FEW_REGIONS and table.shape[1] > 2:
        specs, nbytes = _mostly_runs(table[:, 2:].tobytes(), len(table), itemsize)
        if specs:
            _copy_few(specs, table[:, :2], nbytes, thread_count(nbytes, threads))
            return
    sizes = table[:, 2 : 2 + (table.shape[1] - 2) // 3]
    if (table[:, 2:] == table[0, 2:]).all():
        groups = [table] if sizes[0].all() else []
    else:
        nbytes, needs = int(sizes.prod(axis=1).sum()) * itemsize, np.empty(len(table), np.int64)
        _copy_rows(table, itemsize, thread_count(nbytes, threads), DIRECT_MOVES, address(needs))
        groups_by_spec: dict[bytes, list[int]] = {}
        for number in needs.nonzero()[0].tolist():
            groups_by_spec.setdefault(table[number, 2:].tobytes(), []).append(number)
        groups = [table[numbers] for numbers in groups_by_spec.values()]
    for rows in groups:
        if len(rows) == 1:
            copy_in_order(rows, itemsize, threads)
        else:
            spec = _spec_of_row(rows[0], itemsize)
            copy_many(spec, rows[:, 0].copy(), rows[:, 1].copy(), threads)


def copy_in_order(table: Int64s, itemsize: int, threads: int | None) -> None:
    while len(table):
        stop, need = divmod(_copy_rows(table, itemsize, 1, DIRECT_MOVES), 4)
        if need:
            src, dst = table[stop, :2].tolist()
            copy_declined(_spec_of_row(table[stop], itemsize), src, dst, need, threads)
        table = table[stop + 1 :]

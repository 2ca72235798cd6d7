"""Count the memory that a job may use, and the memory that one task needs.

A task holds one slab and streams source blocks through one capped buffer, so its memory is
bounded by construction, and a poor estimate elsewhere in the planner costs only time.
"""

from __future__ import annotations

import bisect
import functools
import math
import resource
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from draster._errors import MemoryBudgetError
from draster._expr.blocks import Limits, largest_block_bytes
from draster._expr.encoded import copies_chunks
from draster._expr.materialize import device_of
from draster._expr.nodes import Expr, Leaf
from draster._expr.tree import sources, summary
from draster._kernels import Device, checked_device
from draster._kernels.cgroups import memory_limits
from draster._regions.box import Shape, ceil_div
from draster._sizes import format_size
from draster._storage.converted import innermost, is_cast
from draster._storage.memory import MemorySource
from draster._storage.raw import RawSource
from draster._storage.sink import Sink
from draster._storage.source import Source

MiB = 2**20
# Left to the interpreter, the allocator and the libraries that a first job loads.
_RESERVE_BYTES, _RESERVE_SHARE = 160 * MiB, 0.4
_LOADED_RESERVE_BYTES = 64 * MiB  # the most, once this process has loaded these:
_LIBRARIES = ("dask", "llvmlite.binding", "numcodecs", "tqdm.auto")
_THREAD_BYTES = 32 * MiB  # with less for each, more threads only make the requests smaller
_BLOCK_BYTES = (4096, 32 * MiB)  # the range of a task's block buffer
_PINNED_BLOCK_BYTES = 16 * MiB  # larger ones cost more to pin than they save
_ROWS = (32, 2**21)  # the range of its shift tables
_LEAST_LIMITS = Limits(_BLOCK_BYTES[0], _ROWS[0])
_ROW_BYTES = 48  # for each coordinate of a row, in all the copies that clipping makes
# Slabs of M bytes turn N bytes in parts of M * M / N. A task wants room for parts of this size,
_ROOMY_PART_BYTES = 16 * 2**10
_ROOMY_SLAB_BYTES = 16 * MiB  # up to slabs of this size,
_ROOMY_SLABS = 16  # and need not cut an array into fewer slabs than this.
_COLD_REQUEST_COST = 256 * 2**10  # a read that misses the page cache


def default_memory() -> int:
    """Return half of what the machine, or the cgroup, has left."""
    import psutil

    allowed = _memory_limit() - psutil.Process().memory_info().rss
    return max(0, min(allowed, psutil.virtual_memory().available) // 2)


def _memory_limit() -> int:
    import psutil

    rlimit = resource.getrlimit(resource.RLIMIT_RSS)[1]
    return min([n for n in (psutil.virtual_memory().total, rlimit, *memory_limits()) if n > 0])


def choose_device(device: str | None, exprs: Iterable[Expr]) -> Device:
    """Return the device that the user names, or else the one where the data is."""
    return checked_device(device) or ("cuda" if "cuda" in map(device_of, exprs) else "cpu")


@functools.cache
def page_cache_bytes() -> int:
    """Return how much of what a job reads stays in the page cache, beside what it writes."""
    return _memory_limit() // 2


def request_cost(nbytes: int) -> int:
    """Return the price of a local request, which is low if the page cache holds the job."""
    return Limits().request_cost if nbytes < page_cache_bytes() else _COLD_REQUEST_COST


class Need(NamedTuple):
    """Says how much memory a task needs to run at all, and to run at a reasonable speed."""

    least_bytes: int
    roomy_bytes: int

    @classmethod
    def of_all(cls, needs: Iterable[Need]) -> Need:
        return cls(*map(max, zip((0, 0), *needs, strict=True)))


@dataclass(frozen=True)
class Budget:
    memory: int  # for each process
    threads: int  # in each process
    processes: int = 1
    device: Device = "cpu"
    device_memory: int | None = None  # for each process, on its GPU
    device_sharers: int = 1  # the most processes that share a GPU
    gpu: int | None = None  # its number, unless each worker uses its own
    held_bytes: int = 0  # of `memory`, taken by a result that is kept there
    origin: str = ""  # for messages: where `memory` comes from, if not from the user
    local: bool = False  # whether slabs run in this process, and so in order
    libraries_loaded: bool = field(default_factory=lambda: all(map(sys.modules.get, _LIBRARIES)))

    @property
    def reserve_bytes(self) -> int:
        most = _LOADED_RESERVE_BYTES if self.local and self.libraries_loaded else _RESERVE_BYTES
        return min(most, int((self.memory - self.held_bytes) * _RESERVE_SHARE))

    def share(self, need: Need, cause: str, library_bytes: int = 0) -> tuple[int, int]:
        """Return how many tasks a process runs at once, and the bytes for each.

        Each task takes `library_bytes` besides. Raises `MemoryBudgetError` if not one task fits.
        """
        least, roomy = need
        free = self.memory - self.held_bytes
        if free < least:
            advised = self.held_bytes + library_bytes + least + 2 * (roomy - least)
            raise _too_small(
                f"memory budget of {format_size(self.memory)}{self.origin}", cause, advised
            )
        usable = free - self.reserve_bytes
        # A lone task that is short of room takes from the reserve, up to half of what is spare.
        lone = max(least, min(roomy, (least + free - library_bytes) // 2))
        if self.device_memory is not None:  # a task holds no more on the GPU than on the host
            if self.device_memory < least:
                total = format_size(self.device_memory * self.device_sharers)
                raise _too_small(f"device_memory of {total}", cause, roomy * self.device_sharers)
            usable, lone = min(usable, self.device_memory), min(lone, self.device_memory)
        wanted = max(1, roomy + library_bytes, min(_THREAD_BYTES, usable // 2))
        slots = max(1, min(self.threads, usable // wanted))
        return slots, max(lone, usable // slots - library_bytes)


def _too_small(budget: str, cause: str, advised_bytes: int) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"a {budget} is too small {cause}; at a reasonable speed, the smallest that works is "
        f"{_rounded_up(advised_bytes)}"
    )


def _rounded_up(nbytes: int) -> str:
    unit, name = (MiB, "MiB") if nbytes > 4 * MiB else (2**10, "KiB")
    return f"{ceil_div(nbytes, unit)}{name}"


class TaskMemory:
    """Counts what a task of one pass needs. Without a sink, it fills the result in place.

    It holds `copies` times the bytes of its slab, if it fills other passes' slabs too.
    """

    def __init__(
        self,
        expr: Expr,
        sink: Sink | None,
        *,
        verify: bool = False,
        device: Device = "cpu",
        copies: float = 1,
        spills: bool = False,
    ) -> None:
        found, rank, gathers = summary(expr)
        copies *= sink.copies if sink else 1
        self._sources = [
            source
            for source in found
            if not (isinstance(source, MemorySource) and source.device == device)
        ]
        self._sink, self._verify, self._copies = sink, verify, copies
        self._device = device
        self._most_block_bytes = _PINNED_BLOCK_BYTES if device == "cuda" else _BLOCK_BYTES[1]
        self._itemsize = expr.dtype.itemsize
        self._row_bytes = _ROW_BYTES * (1 + rank)
        self._table_share = 4 if gathers else 32
        self._size = expr.size
        self._read_side: dict[int, tuple[int, int]] = {}
        self.unit = unit_of(expr, None if spills else sink)
        self._spills = spills
        # A slab that is one chunk of its source is decoded in place, with no block buffer.
        self.chunk: Shape | None = None
        whole = isinstance(expr, Leaf) and (spills or expr.source.fills_in_place)
        if isinstance(expr, Leaf) and whole and device == "cpu" and copies == 1 and expr.size:
            decoded = expr.source.kind == "stored" and not expr.source.ranged
            self.chunk = tuple(map(min, expr.source.chunks, expr.shape)) if decoded else None
        self._held_items = expr.size
        encoding = (
            sink.encoding if sink and device == "cpu" and copies == 1 and not verify else None
        )
        if encoding and copies_chunks(expr, encoding):  # it then holds one chunk, and no slab
            self._held_items = math.prod(encoding.chunks)

    def least_bytes(self, slab: Shape | None = None) -> int:
        return self.bytes_for(slab or self.unit, _LEAST_LIMITS)

    def need(self, slab: Shape | None = None) -> Need:
        """Return what a task needs for `slab`, or for slabs that are yet to be chosen."""
        nbytes = self._size * self._itemsize
        chunk_bytes = max([largest_block_bytes(s, _LEAST_LIMITS) for s in self._sources], default=0)
        slab_bytes = min(math.isqrt(nbytes * _ROOMY_PART_BYTES), _ROOMY_SLAB_BYTES)
        slab_bytes = min(max(slab_bytes, chunk_bytes // 4), nbytes // _ROOMY_SLABS)
        rows = slab_bytes // self._table_share // self._row_bytes
        limits = Limits(max(slab_bytes // 4, _BLOCK_BYTES[0]), max(rows, _ROWS[0]))
        if slab:
            return Need(self.least_bytes(slab), self.bytes_for(slab, limits))
        items = max(math.prod(self.unit), slab_bytes // max(1, self._itemsize))
        return Need(self.least_bytes(), self.task_bytes(items, limits))

    def bytes_for(self, slab: Shape, limits: Limits) -> int:
        return self.task_bytes(math.prod(slab), limits, in_place=slab == self.chunk)

    def task_bytes(self, items: int, limits: Limits, *, in_place: bool = False) -> int:
        if limits.block_bytes not in self._read_side:
            sizes = [(source, largest_block_bytes(source, limits)) for source in self._sources]
            self._read_side[limits.block_bytes] = (
                max([nbytes for _, nbytes in sizes], default=0),
                max([source.overhead_bytes(nbytes) for source, nbytes in sizes], default=0),
            )
        block_bytes, overhead_bytes = self._read_side[limits.block_bytes]
        block_bytes = 0 if in_place else block_bytes
        slab_bytes = writing = 0
        if self._sink is not None:
            slab_bytes = items * self._itemsize
            writing = self._sink.overhead_bytes(slab_bytes)
            if self._verify:  # reading back takes a block, and besides no more than writing twice
                unit_bytes = 0 if self._spills else math.prod(self._sink.unit) * self._itemsize
                writing = 2 * writing + max(limits.block_bytes, min(unit_bytes, slab_bytes))
        slab_bytes = math.ceil(min(slab_bytes, self._held_items * self._itemsize) * self._copies)
        table_bytes = limits.max_rows * self._row_bytes
        total = slab_bytes + block_bytes + table_bytes + max(overhead_bytes, writing)
        return total + total // 32  # rounding up to pages, huge ones too

    def limits(self, allowed_bytes: int, request_cost: int, slab: Shape | None = None) -> Limits:
        """Return the largest limits that fit beside `slab`, or that leave half for it to grow."""
        least = self.least_bytes(slab)
        room = allowed_bytes if slab else (allowed_bytes + least) // 2
        share = allowed_bytes
        while True:
            block_bytes = min(max(share // 8, _BLOCK_BYTES[0]), self._most_block_bytes)
            rows = min(share // self._table_share // self._row_bytes, 4 * self._size, _ROWS[1])
            limits = Limits(block_bytes, max(rows, _ROWS[0]), request_cost)
            if self._device == "cuda":
                limits = limits._replace(cached_bytes=block_bytes)
            if not share or self.bytes_for(slab or self.unit, limits) <= room:
                return limits
            share //= 2

    def max_items(self, allowed_bytes: int, limits: Limits) -> int:
        """Return the size of the largest slab that fits."""
        sizes = range(1, self._size + 1)
        fitting = bisect.bisect(sizes, allowed_bytes, key=lambda n: self.task_bytes(n, limits))
        return max(fitting, math.prod(self.unit))


def memories_in_place(exprs: Iterable[Expr], device: Device) -> list[TaskMemory]:
    """Return what filling each array in place takes. Those that need the same share one object."""
    found: dict[Hashable, TaskMemory] = {}
    memories = []
    for expr in exprs:
        read, *rest = summary(expr)
        key = isinstance(expr, Leaf), expr.shape, expr.dtype, *rest, *map(_likeness, read)
        if key not in found:
            found[key] = TaskMemory(expr, None, device=device)
        memories.append(found[key])
    return memories


def _likeness(source: Source) -> Hashable:
    """Return a key that is equal for sources that take the same memory to read."""
    if type(source) is RawSource:
        return source.shape, source.dtype, source.remote
    return (source.dtype, _likeness(source.inner)) if is_cast(source) else source


def library_bytes(exprs: Iterable[Expr], budget: Budget) -> int:
    """Return how much more memory the formats' own libraries take than we do, for `verify`."""
    limits = Limits(min(max(budget.memory // 8, MiB), _BLOCK_BYTES[1]))
    most = 0
    for source in {innermost(source) for expr in exprs for source in sources(expr)}:
        while source.members:  # they are all alike
            source = innermost(source.members[0])
        if source.kind == "stored":
            nbytes = largest_block_bytes(source, limits)
            theirs = source.reference().overhead_bytes(nbytes)
            most = max(most, theirs - source.overhead_bytes(nbytes))
    return most


def unit_of(expr: Expr, sink: Sink | None) -> Shape:
    """Return the smallest slab."""
    unit = (1,) * expr.ndim if sink is None else sink.unit
    return tuple([max(1, min(u, n)) for u, n in zip(unit, expr.shape, strict=True)])

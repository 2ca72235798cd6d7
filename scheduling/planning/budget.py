"""Memory: what a job may use, and what one task needs.

A task holds one slab and streams source blocks through one capped buffer, so its memory is
bounded by construction, and a poor estimate elsewhere in the planner costs only time.
"""

from __future__ import annotations

import bisect
import functools
import math
import resource
from collections.abc import Iterable
from dataclasses import dataclass

from draster._errors import MemoryBudgetError
from draster._expr.blocks import Limits, largest_block_bytes
from draster._expr.materialize import device_of
from draster._expr.nodes import Expr
from draster._expr.tree import summary
from draster._kernels import Device, checked_device
from draster._kernels.cgroups import memory_limits
from draster._regions.box import Shape, ceil_div
from draster._sizes import format_size
from draster._storage.memory import MemorySource
from draster._storage.sink import Sink

MiB = 2**20
# Left to the interpreter, the allocator and the libraries that a first job loads.
_RESERVE_BYTES, _RESERVE_SHARE = 160 * MiB, 0.4
_THREAD_BYTES = 32 * MiB  # with less for each, more threads only make the requests smaller
_BLOCK_BYTES = (4096, 32 * MiB)  # the range of a task's block buffer
_PINNED_BLOCK_BYTES = 8 * MiB  # larger ones cost more to pin than they save
_ROWS = (32, 2**21)  # the range of its shift tables
_ROW_BYTES = 48  # for each coordinate of a row, in all the copies that clipping makes
_COLD_REQUEST_COST = 256 * 2**10  # a read that misses the page cache


def default_memory() -> int:
    """Half of what the machine, or the cgroup, has left."""
    import psutil

    allowed = _memory_limit() - psutil.Process().memory_info().rss
    return max(0, min(allowed, psutil.virtual_memory().available) // 2)


def _memory_limit() -> int:
    import psutil

    rlimit = resource.getrlimit(resource.RLIMIT_RSS)[1]
    return min([n for n in (psutil.virtual_memory().total, rlimit, *memory_limits()) if n > 0])


def choose_device(device: str | None, exprs: Iterable[Expr]) -> Device:
    """The device that the user names, else where the data is."""
    return checked_device(device) or ("cuda" if "cuda" in map(device_of, exprs) else "cpu")


@functools.cache
def page_cache_bytes() -> int:
    """How much of what a job reads stays in the page cache, beside what it writes."""
    return _memory_limit() // 2


def request_cost(nbytes: int) -> int:
    """The price of a local request in a job of this size: low if the page cache can hold it."""
    return Limits().request_cost if nbytes < page_cache_bytes() else _COLD_REQUEST_COST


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

    @property
    def reserve_bytes(self) -> int:
        return min(_RESERVE_BYTES, int((self.memory - self.held_bytes) * _RESERVE_SHARE))

    def share(self, least_bytes: int, cause: str) -> tuple[int, int]:
        """How many tasks a process runs at once, and the bytes for each."""
        smallest = self.held_bytes + least_bytes
        if self.memory < smallest:
            raise MemoryBudgetError(
                f"a memory budget of {format_size(self.memory)}{self.origin} is too small {cause}; "
                f"the smallest that works is {_rounded_up(smallest)}"
            )
        usable = self.memory - self.held_bytes - self.reserve_bytes
        if self.device_memory is not None:  # a task holds no more on the GPU than on the host
            if self.device_memory < least_bytes:
                raise MemoryBudgetError(
                    f"a device_memory of {format_size(self.device_memory * self.device_sharers)} "
                    f"is too small {cause}; the smallest that works is "
                    f"{_rounded_up(least_bytes * self.device_sharers)}"
                )
            usable = min(usable, self.device_memory)
        wanted = max(1, least_bytes, min(_THREAD_BYTES, usable // 2))
        slots = max(1, min(self.threads, usable // wanted))
        return slots, max(least_bytes, usable // slots)


def _rounded_up(nbytes: int) -> str:
    unit, name = (MiB, "MiB") if nbytes > 4 * MiB else (2**10, "KiB")
    return f"{ceil_div(nbytes, unit)}{name}"


class TaskMemory:
    """What a task of one pass needs. Without a sink, it fills a view of the result in place.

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
    ) -> None:
        sources, rank, gathers = summary(expr)
        self._sources = [
            source
            for source in sources
            if not (isinstance(source, MemorySource) and source.device == device)
        ]
        self._sink, self._verify, self._copies = sink, verify, copies
        self._device = device
        self._blocks = 2 if device == "cuda" else 1  # one is read while the other is uploaded
        self._most_block_bytes = _PINNED_BLOCK_BYTES if device == "cuda" else _BLOCK_BYTES[1]
        self._itemsize = expr.dtype.itemsize
        self._row_bytes = _ROW_BYTES * (1 + rank)
        self._table_share = 4 if gathers else 32
        self._size = expr.size
        self._read_side: dict[int, tuple[int, int]] = {}
        self.unit = unit_of(expr, sink)

    def least_bytes(self, slab: Shape | None = None) -> int:
        return self.task_bytes(math.prod(slab or self.unit), Limits(_BLOCK_BYTES[0], _ROWS[0]))

    def task_bytes(self, items: int, limits: Limits) -> int:
        if limits.block_bytes not in self._read_side:
            sizes = [(source, largest_block_bytes(source, limits)) for source in self._sources]
            self._read_side[limits.block_bytes] = (
                max([nbytes for _, nbytes in sizes], default=0),
                max([source.overhead_bytes(nbytes) for source, nbytes in sizes], default=0),
            )
        block_bytes, overhead_bytes = self._read_side[limits.block_bytes]
        slab_bytes = writing = 0
        if self._sink is not None:
            slab_bytes = items * self._itemsize
            writing = self._sink.overhead_bytes(slab_bytes)
            if self._verify:  # reading back takes a block, and besides no more than writing twice
                unit_bytes = math.prod(self._sink.unit) * self._itemsize
                writing = 2 * writing + max(limits.block_bytes, min(unit_bytes, slab_bytes))
        slab_bytes = math.ceil(slab_bytes * self._copies)
        table_bytes = limits.max_rows * self._row_bytes
        total = slab_bytes + self._blocks * block_bytes + table_bytes + max(overhead_bytes, writing)
        return total + total // 32  # rounding up to pages, huge ones too

    def limits(self, allowed_bytes: int, request_cost: int, slab: Shape | None = None) -> Limits:
        """The roomiest limits that fit beside `slab`, or else leave half for a slab to grow."""
        least = self.least_bytes(slab)
        room = allowed_bytes if slab else (allowed_bytes + least) // 2
        share = allowed_bytes
        while True:
            block_bytes = min(max(share // 8, _BLOCK_BYTES[0]), self._most_block_bytes)
            rows = min(share // self._table_share // self._row_bytes, 4 * self._size, _ROWS[1])
            limits = Limits(block_bytes, max(rows, _ROWS[0]), request_cost)
            if self._device == "cuda":
                limits = limits._replace(cached_bytes=block_bytes)
            if not share or self.task_bytes(math.prod(slab or self.unit), limits) <= room:
                return limits
            share //= 2

    def max_items(self, allowed_bytes: int, limits: Limits) -> int:
        """The size of the largest slab that fits."""
        sizes = range(1, self._size + 1)
        fitting = bisect.bisect(sizes, allowed_bytes, key=lambda n: self.task_bytes(n, limits))
        return max(fitting, math.prod(self.unit))


def unit_of(expr: Expr, sink: Sink | None) -> Shape:
    """The smallest slab."""
    unit = (1,) * expr.ndim if sink is None else sink.unit
    return tuple([max(1, min(u, n)) for u, n in zip(unit, expr.shape, strict=True)])

"""Join similar sources into one, so that a block can span them and a plan need not visit each."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from draster._regions.box import Box
from draster._storage.converted import ConvertedSource
from draster._storage.memory import MemorySource
from draster._storage.parallel_checks import ask_each
from draster._storage.source import Source, Traffic


class JoinedSource(Source):
    """Sources of one shape and chunking, stacked on a new first axis or joined along theirs."""

    def __init__(self, members: Sequence[Source], *, stacked: bool) -> None:
        first = members[0]
        self.members = tuple(members)
        self.stacked = stacked
        self.length = 1 if stacked else first.shape[0]  # of each member, on the first axis
        self.label = f"{first.label} and {len(members) - 1} more"
        self.shape = (self.length * len(members), *first.shape[0 if stacked else 1 :])
        self.chunks = (1, *first.chunks) if stacked else first.chunks
        self.dtype, self.ranged = first.dtype, first.ranged
        self.compressed = any(member.compressed for member in members)
        self.remote = any(member.remote for member in members)
        self.locations = tuple(place for member in members for place in member.locations)

    @staticmethod
    def accepts(members: Sequence[Source], *, stacked: bool) -> bool:
        first = members[0]
        if isinstance(first, MemorySource) or not all(member.locations for member in members):
            return False
        if not stacked and first.shape[0] % first.chunks[0]:
            return False
        # Resume journals hash the tree, so what is joined must not change between releases.
        kinds = [m.function if isinstance(m, ConvertedSource) else type(m) for m in members]
        layouts = [(m.shape, m.chunks, m.ranged) for m in members]
        return len(set(kinds)) == 1 and layouts.count(layouts[0]) == len(layouts)

    def read(self, box: Box, out: np.ndarray) -> None:
        for member, part, rows in self.split(box):
            member.read(part, out[rows, ...])

    def split(self, box: Box) -> Iterator[tuple[Source, Box, int | slice]]:
        """Yield each member that `box` touches, the box in it, and the rows of `box` it fills."""
        for number in self._numbers(box):
            part = self._part(box, number)
            row = max(0, number * self.length - box.start[0])
            rows = row if self.stacked else slice(row, row + part.shape[0])
            yield self.members[number], part, rows

    def fingerprint(self) -> str:
        states = ask_each(self.members, lambda member: member.fingerprint())
        return hashlib.sha256("".join(states).encode()).hexdigest()

    def check_current(self) -> None:
        ask_each(self.members, lambda member: member.check_current())

    def reached(self) -> tuple[str, ...]:
        return tuple(path for member in self.members for path in member.reached())

    def probe(self) -> None:
        ask_each(self.members, lambda member: member.probe())

    def members_under(self, rows: range) -> Sequence[Source]:
        """Return the members that hold these ascending, non-empty positions on the first axis."""
        return self.members[rows[0] // self.length : rows[-1] // self.length + 1]

    def overhead_bytes(self, box_bytes: int) -> int:
        box_bytes = min(box_bytes, math.prod(self.members[0].shape) * self.dtype.itemsize)
        return max(member.overhead_bytes(box_bytes) for member in self.members)

    def traffic(self, box: Box) -> Traffic:
        numbers = self._numbers(box)
        weights = {numbers[0]: 1, numbers[-1]: 1}
        if len(numbers) > 2:
            weights[numbers[1]] = len(numbers) - 2
        parts = [(self.members[n].traffic(self._part(box, n)), w) for n, w in weights.items()]
        return Traffic(
            sum(traffic.nbytes * weight for traffic, weight in parts),
            sum(traffic.requests * weight for traffic, weight in parts),
        )

    def _numbers(self, box: Box) -> range:
        return range(box.start[0] // self.length, (box.stop[0] - 1) // self.length + 1)

    def _part(self, box: Box, number: int) -> Box:
        if self.stacked:
            return Box(box.start[1:], box.stop[1:])
        base = number * self.length
        start, stop = max(0, box.start[0] - base), min(self.length, box.stop[0] - base)
        return Box((start, *box.start[1:]), (stop, *box.stop[1:]))

"""The plan that users see: a job's figures, before it runs."""

from __future__ import annotations

import collections
import functools

from draster._sizes import format_size
from draster._storage.chains import spelled
from draster.scheduling.planning.disk import scratch_bytes
from draster.scheduling.planning.neighbours import raw_ends
from draster.scheduling.running.gpu import GpuRoom
from draster.scheduling.running.job import Job, Report

_MOST_SHOWN = 3  # of the values in a row, and of the arrays that have each


class Plan:
    """How `draster.store` would do a job. Make one with `draster.plan`.

    `passes` is the most that any array takes. `memory_bytes` is for each process. The other
    sizes count uncompressed bytes, intermediates included; `read_bytes` is an estimate.
    """

    def __init__(self, job: Job, /) -> None:
        job.check_apart()
        self._job = job
        self._schedule = job.schedule()

    # `store` asks for none of the figures, and each takes a look at every array.
    @functools.cached_property
    def passes(self) -> int:
        return max(collections.Counter(p.name for p in self._schedule.passes).values(), default=0)

    @functools.cached_property
    def tasks(self) -> int:
        return sum([p.grid.size for p in self._schedule.passes])

    @functools.cached_property
    def memory_bytes(self) -> int:
        task_bytes = max([p.task_bytes for p in self._schedule.passes], default=0)
        busy, budget = min(self._schedule.slots, self.tasks) * task_bytes, self._job.budget
        return min(budget.memory, busy + budget.reserve_bytes)

    @functools.cached_property
    def read_bytes(self) -> int:
        return sum([sweep.reading.read_bytes() for sweep in self._schedule.sweeps])

    @functools.cached_property
    def written_bytes(self) -> int:
        return sum([p.written_bytes for p in self._schedule.passes])

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return scratch_bytes(self._schedule.passes)

    def run(self) -> Report:
        """Do the job, or finish it if an earlier run was stopped."""
        return self._job.run(self._schedule)

    def _copies_bytes(self) -> bool:
        passes = self._schedule.passes
        return not self._job.verify and all(p.raw_copy or raw_ends(p.expr, p.sink) for p in passes)

    def _rows(self) -> list[tuple[str, str]]:
        budget, passes = self._job.budget, self._schedule.passes
        tasks = f"{self.tasks:,}, {self._schedule.slots} at a time"
        if budget.processes > 1:
            tasks += f" in each of {budget.processes} processes"
        rows = [
            ("passes", str(self.passes)),
            ("tasks", tasks),
            ("memory", f"{format_size(self.memory_bytes)} of {format_size(budget.memory)}"),
            ("read", format_size(self.read_bytes)),
            ("written", format_size(self.written_bytes)),
            ("scratch", format_size(self.scratch_bytes)),
        ]
        if budget.device_memory is not None:
            each_gpu = format_size(budget.device_memory * budget.device_sharers)
            rows.insert(3, ("device", f"cuda, within {each_gpu} of each GPU"))
            if codecs := GpuRoom(passes, budget, self._schedule.slots).codec_choices(passes):
                rows.insert(4, ("coding", codecs))
        rows += self._encoding_rows()
        if len(self._job.outputs) != 1:
            return [("arrays", str(len(self._job.outputs))), *rows]
        return [*rows, ("slabs", ", then ".join(str(p.slab) for p in passes))]

    def _encoding_rows(self) -> list[tuple[str, str]]:
        if not (encodings := self._job.writer.encodings()):
            return []
        largest_first = sorted(self._job.outputs, key=lambda output: -output.expr.nbytes)
        found = {output.name: encodings[output.name] for output in largest_first}
        return [
            ("chunks", _summary({name: str(e.chunks or "none") for name, e in found.items()})),
            ("shards", _summary({name: str(e.shards or "none") for name, e in found.items()})),
            ("codecs", _summary({name: spelled(e.codecs) for name, e in found.items()})),
        ]

    def __repr__(self) -> str:
        return "\n".join(f"{name:<9}{value}" for name, value in self._rows())

    def _repr_html_(self) -> str:
        from draster.scheduling.planning.drawing import plan_html

        return plan_html(self._schedule.passes, self._rows())


def _summary(values: dict[str, str]) -> str:
    """Return the value that all arrays have, or else the first few with the arrays' names."""
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for name, value in values.items():
        groups[value].append(name if name.isprintable() else repr(name))
    if len(groups) == 1:
        return next(iter(groups))
    parts = [f"{value} for {_first_few(names, ', ')}" for value, names in groups.items()]
    return _first_few(parts, "; ")


def _first_few(words: list[str], separator: str) -> str:
    more = [f"{len(words) - _MOST_SHOWN:,} more"] if len(words) > _MOST_SHOWN else []
    return separator.join([*words[:_MOST_SHOWN], *more])

"""One job from start to finish: lock, resume, run the passes, seal, publish."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draster._errors import ChecksumError, MemoryBudgetError
from draster._expr import build
from draster._expr.nodes import Expr
from draster._io.folder import Folder
from draster._io.publishing.ownership import check_scratch_folder
from draster._io.publishing.shared import TargetChangedError
from draster._io.publishing.staging import Staging
from draster._limits import MANY_ARRAYS
from draster._storage.sink import Writer
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.disk import check_outside, check_space
from draster.scheduling.planning.neighbours import with_neighbours_joined
from draster.scheduling.planning.passes import Output, Pass, Schedule
from draster.scheduling.planning.slight import is_slight, whole_routes
from draster.scheduling.planning.small import schedule_group
from draster.scheduling.running import resume
from draster.scheduling.running.checkpoints import Checkpoints
from draster.scheduling.running.journal import Journal, Markers
from draster.scheduling.running.runners import Runner
from draster.scheduling.running.schedulers import runner_for
from draster.scheduling.running.scratch import (
    remove_earlier_scratch,
    remove_scratch,
    scratch_folder,
)
from draster.scheduling.running.sources import JobSources, SourceState
from draster.scheduling.running.sweeps import run_sweeps
from draster.scheduling.running.task import TaskContext


@dataclass
class Report:
    """What a finished job did."""

    seconds: float = 0.0
    tasks_run: int = 0
    tasks_skipped: int = 0  # finished by an earlier run


@dataclass
class Job:
    inputs: Sequence[Expr]  # as the user gave them: what identifies the job
    outputs: Sequence[Output]
    writer: Writer
    staging: Staging
    scratch: Folder  # the job's own, which it removes
    budget: Budget
    scheduler: Any
    overwrite: bool
    verify: bool
    progress: bool | None
    again: Callable[[], Report] | None = None  # plans and runs anew, once the target has changed
    merges: bool = False  # its outputs hold values of the target, which other jobs may change

    def schedule(self, journal: Journal | None = None) -> Schedule:
        outputs = self.outputs
        if self._joins_neighbours(journal):
            outputs = with_neighbours_joined(outputs)
        plan = functools.partial(
            schedule_group, outputs, self.scratch, self.budget, verify=self.verify
        )
        if journal is None and self._is_slight():
            with contextlib.suppress(MemoryBudgetError):
                return plan(routes=whole_routes(outputs))
        return plan(routes=journal.routes if journal else None)

    def _joins_neighbours(self, journal: Journal | None) -> bool:
        if journal is not None:
            return len(journal.routes) < len(self.outputs)
        return len(self.outputs) >= MANY_ARRAYS and not self.verify

    def _is_slight(self) -> bool:
        return not self.writer.entries and not self.verify and is_slight(self.outputs, self.budget)

    def check_apart(self) -> None:
        """Refuse a target or scratch that overlaps a source: no later run could do that job."""
        locations = self.protected()
        self.staging.check_apart(self.writer.entries or [self.staging.name], locations)
        if self.scratch.location != scratch_folder(self.staging.work, None).location:
            check_outside(self.scratch, {self.staging.target, *locations})
        for sink in (
            self.writer.sinks.values() if self.writer.entries and self.staging.work.remote else ()
        ):
            if sink.takes_full_size:
                self.staging.check_file_size(math.prod(sink.unit) * sink.dtype.itemsize)

    def run(self, planned: Schedule) -> Report:
        try:
            return self._run(planned)
        except TargetChangedError:
            if self.again is None:
                raise
        return self.again()

    def _run(self, planned: Schedule) -> Report:
        started = time.perf_counter()
        work = self.staging.work
        if not work.exists():  # refuse what we can before making so much as a lock
            self.check_target()
            self._check_space(planned.passes, {})
        check_scratch_folder(self.scratch)
        state = SourceState(self.sources)
        with runner_for(self.scheduler) as runner, self.staging.lock():
            journal, planned = self._begin(planned, state)
            if resumable := not self._is_slight() or Journal.load(work) is not None:
                changed = self.places() if journal.sealed or not self.writer.entries else []
                resume.start_journal(
                    journal, self.staging, self.scratch, changed, cluster=runner.remote
                )
            report = Report(tasks_skipped=sum([p.slab_count for p in planned.passes]))
            if not journal.sealed:
                try:
                    self._write(runner, journal, planned, report, resumable=resumable)
                    self._check_unchanged(state)
                except BaseException as error:
                    self._abandon(error)
                    raise
                self.staging.check_lock()  # on an object store, sealing publishes
                self.writer.seal()
                if resumable:
                    self.staging.record_sealed(self.writer.entries)
                    journal.sealed = True
                    journal.save(work)
            if self.writer.entries:
                self.staging.publish(self.writer.entries, self.protected())
            remove_scratch(self.scratch)
            self.staging.finish()
        report.seconds = time.perf_counter() - started
        return report

    @functools.cached_property
    def sources(self) -> JobSources:
        return JobSources(self.inputs)

    def protected(self) -> set[str]:
        """Return the paths and URLs that the job must leave as they are."""
        return self.sources.locations(self.staging.target if self.writer.entries else None)

    def check_target(self) -> None:
        """Raise if the target overlaps a source, or exists and may not be replaced."""
        self.check_apart()
        self.staging.check(self.writer.entries or [self.staging.name])

    def _check_space(self, passes: Sequence[Pass], done: Mapping[int, Collection[int]]) -> None:
        check_space(passes, done, self.staging.folder, self.scratch)

    def places(self) -> list[str]:
        """Return the paths that the target takes once it is published."""
        parent = os.path.dirname(self.staging.target)
        return [f"{parent}/{entry}" for entry in self.writer.entries or [self.staging.name]]

    def _begin(self, planned: Schedule, state: SourceState) -> tuple[Journal, Schedule]:
        """Take up the unfinished job in the work folder if it is this one, or else start anew."""
        work = self.staging.work
        identity = resume.job_digest(self.writer, [o.name for o in self.outputs], self.inputs)
        journal = Journal(identity, state.digest, planned.routes, self.scratch.location)
        earlier, anew = None, (journal, planned)
        try:
            earlier = Journal.load(work)
            if earlier is not None and (earlier.sealed or Markers(work).done()):
                resume.check_same_job(earlier, identity, state, self.staging.target)
                earlier.sources = state.digest
                if earlier.flushed is not None or not earlier.cache_is_lost():
                    planned, journal = self.schedule(earlier), earlier
        except (FileExistsError, MemoryBudgetError, ValueError) as error:
            if not self.overwrite:
                error.add_note(
                    "To drop that job and start again, use overwrite=True (--overwrite)."
                )
                raise
        if journal is earlier:
            journal.sealed = resume.only_publishing_remains(
                journal, self.staging, self.writer, planned.passes
            )
        if not journal.sealed:
            if self.verify and self._joins_neighbours(journal):
                journal, planned = anew  # each array is checked by itself
            self.check_target()
        moved = earlier is not None and earlier.scratch != self.scratch.location
        if earlier is not None and moved:
            remove_earlier_scratch(earlier.scratch, work)
        if moved or journal is not earlier:
            self.scratch.remove()  # no journal vouches for what may lie there
        if journal is not earlier:
            self.staging.discard()
            if earlier is not None:  # that may have put a target in place
                self.check_target()
        journal.scratch = self.scratch.location
        return journal, planned

    def _write(
        self,
        runner: Runner,
        journal: Journal,
        planned: Schedule,
        report: Report,
        *,
        resumable: bool,
    ) -> None:
        passes, markers = planned.passes, Markers(self.staging.work)
        done = resume.still_done(passes, markers, verify=self.verify, keep_scratch=not self.merges)
        checkpoints = None
        if journal.flushed is not None:
            checkpoints = Checkpoints(self.staging, self.scratch, journal, markers)
            flushed = {n: set(slabs) for n, slabs in done.items() if not passes[n].intermediate}
            if flushed != journal.flushed:  # before a forgotten slab can be marked again
                journal.flushed = flushed
                journal.save(self.staging.work)
        self._check_space(passes, done)
        scratch = (
            {"the scratch folder": self.scratch} if any(p.intermediate for p in passes) else {}
        )
        others = {f"the work folder of {p.target}": p.work for p in self.staging.parts[1:]}
        folders = {"the target's work folder": self.staging.work, **others, **scratch}
        runner.probe(self.sources.stored, folders)
        self.writer.create()
        if not resumable and not runner.remote:
            self.writer.hold_writes()
        if self.verify:
            self._note_written(passes)
        skipped = {} if self.verify else done

        with _bar_type()(
            total=sum([pass_.expr.nbytes for pass_ in passes]),
            initial=sum([passes[n].bytes_in(slabs) for n, slabs in skipped.items()]),
            disable=None if self.progress is None else not self.progress,
            delay=0 if self.progress else 0.5,
            unit="B",
            unit_scale=True,
            unit_divisor=1024,
        ) as bar:

            def finished(number: int, slab: int, result: Any) -> None:
                # A task is run again, and finds its marker, if its worker is lost just after it.
                ran = result is not False or slab not in done.get(number, ())
                report.tasks_run += ran
                report.tasks_skipped -= ran
                if not bar.disable:
                    bar.update(passes[number].bytes_in([slab]))

            marks = markers if resumable else None
            context = TaskContext(passes, marks, self.budget, planned.slots, (), checkpoints)
            with checkpoints.running() if checkpoints else contextlib.nullcontext():
                run_sweeps(runner, context, planned.sweeps, finished, skipped)
        if self.writer.entries:
            if runner.remote:
                markers.done()  # to learn of the markers that the workers' small arrays share
            resume.check_nothing_lost(passes, markers, self.staging.folder)

    def _note_written(self, passes: Sequence[Pass]) -> None:
        """Tell each pass where to read its result back, for `verify`."""
        written = self.writer.written()
        ends = {o.name: build.crop(build.from_source(written[o.name]), o.box) for o in self.outputs}
        for pass_ in passes:
            staged_in = pass_.intermediate and build.from_source(pass_.intermediate.source)
            pass_.written = staged_in or ends[pass_.name]

    def _check_unchanged(self, state: SourceState) -> None:
        if changed := state.first_changed():
            Markers(self.staging.work).clear()
            in_place = "what was written from it may be wrong, so run the job again"
            outcome = "nothing was published" if self.writer.entries else in_place
            raise OSError(f"{changed} changed while it was read; {outcome}")

    def _abandon(self, error: BaseException) -> None:
        """Keep what a second run can use, and nothing else."""
        if isinstance(error, ChecksumError):
            Markers(self.staging.work).clear()
        if self.staging.work.remote or Markers(self.staging.work).done():
            error.add_note(
                f"The job is unfinished. Run it again to go on from where it stopped, "
                f"or delete {self.staging.work.location} to drop it."
            )
        else:
            remove_scratch(self.scratch)
            self.staging.discard()  # which puts back a target that an earlier run set aside
            self.staging.finish()


@functools.cache
def _bar_type() -> Any:
    from tqdm.auto import tqdm
    from tqdm.std import TqdmDefaultWriteLock

    # tqdm's own lock spans processes, and from Python 3.14 starts one to look after it.
    bar: Any = type("Bar", (tqdm,), {})
    bar.set_lock(TqdmDefaultWriteLock.th_lock)
    return bar

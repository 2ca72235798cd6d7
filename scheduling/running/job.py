"""One job from start to finish: lock, resume, run the passes, seal, publish."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draster._errors import ChecksumError, MemoryBudgetError
from draster._expr import build, tree
from draster._expr.nodes import Expr
from draster._formats.reached import protected, stamp
from draster._io.flushing import flush_tree
from draster._io.folder import Folder
from draster._io.opening import open_folder
from draster._io.ownership import check_scratch_folder
from draster._io.publishing import Staging
from draster._io.sharing import TargetChangedError
from draster._storage.converted import fingerprints, innermost
from draster._storage.parallel_checks import one_for_each_file
from draster._storage.raw import intact
from draster._storage.sink import Writer
from draster._storage.source import Source, StaleSourceError, digest
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.disk import check_outside, check_space
from draster.scheduling.planning.passes import Output, Pass, Schedule
from draster.scheduling.planning.slight import is_slight, whole_routes
from draster.scheduling.planning.small import schedule_group
from draster.scheduling.running.checkpoints import Checkpoints
from draster.scheduling.running.journal import Journal, Markers, Slab
from draster.scheduling.running.runners import Runner
from draster.scheduling.running.schedulers import runner_for
from draster.scheduling.running.sweeps import run_sweeps
from draster.scheduling.running.task import TaskContext

_SCRATCH = "scratch"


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
        plan = functools.partial(
            schedule_group, self.outputs, self.scratch, self.budget, verify=self.verify
        )
        if journal is None and self._is_slight():
            with contextlib.suppress(MemoryBudgetError):
                return plan(routes=whole_routes(self.outputs))
        return plan(routes=journal.routes if journal else None)

    def _is_slight(self) -> bool:
        return not self.writer.entries and not self.verify and is_slight(self.outputs, self.budget)

    def check_apart(self) -> None:
        """Refuse a target or scratch that overlaps a source: no later run could do that job."""
        locations = self._locations()
        self.staging.check_apart(self.writer.entries or [self.staging.name], locations)
        if self.scratch.location != self.staging.work.locate(_SCRATCH):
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
        sources, work = self._sources, self.staging.work
        if not work.exists():  # refuse what we can before making so much as a lock
            self._check()
            self._check_space(planned.passes, {})
        check_scratch_folder(self.scratch)
        states, stamps = fingerprints(sources), _stamps(self._stored)
        with runner_for(self.scheduler) as runner, self.staging.lock():
            journal, planned = self._begin(planned, states, stamps)
            if resumable := not self._is_slight() or Journal.load(work) is not None:
                self._settle(journal, runner)
            report = Report(tasks_skipped=sum([p.slab_count for p in planned.passes]))
            if not journal.sealed:
                try:
                    self._write(runner, journal, planned, report, resumable=resumable)
                    self._check_unchanged(sources, states, stamps)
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
                self.staging.publish(self.writer.entries, self._locations())
            self._remove_scratch()
            self.staging.finish()
        report.seconds = time.perf_counter() - started
        return report

    @functools.cached_property
    def _sources(self) -> list[Source]:
        return [source for expr in self.inputs for source in tree.sources(expr)]

    @functools.cached_property
    def _stored(self) -> list[Source]:
        return list(dict.fromkeys(map(innermost, self._sources)))

    @functools.cached_property
    def _opened(self) -> set[str]:
        opened = {node.metadata.opened_files for expr in self.inputs for node in tree.walk(expr)}
        return set().union(*opened, *{source.locations for source in self._stored})

    def _locations(self) -> set[str]:
        replaced = self.staging.target if self.writer.entries else None
        return self._opened.union(*[protected(s, replaced) for s in self._stored if s.reached()])

    def _check(self) -> None:
        self.check_apart()
        self.staging.check(self.writer.entries or [self.staging.name])

    def _check_space(self, passes: Sequence[Pass], done: Mapping[int, Collection[int]]) -> None:
        check_space(passes, done, self.staging.folder, self.scratch)

    def _places(self) -> list[str]:
        """Return the paths that the target takes once it is published."""
        parent = os.path.dirname(self.staging.target)
        return [f"{parent}/{entry}" for entry in self.writer.entries or [self.staging.name]]

    def _begin(
        self, planned: Schedule, states: list[str], stamps: dict[str, str]
    ) -> tuple[Journal, Schedule]:
        """Take up the unfinished job in the work folder if it is this one, or else start anew."""
        work, markers = self.staging.work, Markers(self.staging.work)
        layout = json.dumps(self.writer.signature(), sort_keys=True)
        identity = digest(layout, [o.name for o in self.outputs], tree.fingerprints(self.inputs))
        state = digest(states, stamps) if stamps else digest(states)
        journal = Journal(identity, state, planned.routes, self.scratch.location)
        earlier = None
        try:
            earlier = Journal.load(work)
            if earlier is not None and (earlier.sealed or markers.done()):
                if earlier.sources == digest(states):  # written by a release that took no stamps
                    earlier.sources = state
                if earlier.sources != state and earlier.sources == self._first_state():
                    earlier.sources = state
                self._check_same(earlier, journal)
                if earlier.flushed is not None or not earlier.cache_is_lost():
                    planned, journal = self.schedule(earlier), earlier
        except (FileExistsError, MemoryBudgetError, ValueError) as error:
            if not self.overwrite:
                error.add_note(
                    "To drop that job and start again, use overwrite=True (--overwrite)."
                )
                raise
        if journal is earlier and not journal.sealed and work.remote and self.writer.is_sealed():
            # In an object store, sealing publishes, and a kill may come before the journal's word.
            done = markers.done()
            slabs = [len(done.get(number, ())) for number in range(len(planned.passes))]
            journal.sealed = slabs == [pass_.grid.size for pass_ in planned.passes]
        if journal.sealed and self.writer.entries:
            # Until then, what was sealed may lose files, so it is checked and sealed again.
            journal.sealed = self.staging.publishing_began(self.writer.entries)
        if not journal.sealed:
            self._check()
        moved = earlier is not None and earlier.scratch != self.scratch.location
        if earlier is not None and moved:
            self._remove_scratch_of(earlier)
        if moved or journal is not earlier:
            self.scratch.remove()  # no journal vouches for what may lie there
        if journal is not earlier:
            self.staging.discard()
        journal.scratch = self.scratch.location
        return journal, planned

    def _settle(self, journal: Journal, runner: Runner) -> None:
        """Deal with what an earlier run left unflushed, and record how this one will flush."""
        work, markers = self.staging.work, Markers(self.staging.work)
        # Only this process's page cache is sure to live as long as the job, and be ours to flush.
        postpones = not work.remote and not (work.sync and runner.remote)
        if journal.cache_is_lost():
            markers.keep_only(journal.flushed or {})
        elif work.sync and journal.unsynced_since_boot:
            paths = [*(p.folder.location for p in self.staging.parts), markers.folder.location]
            if not postpones and not self.scratch.remote:
                paths.append(self.scratch.location)
            if journal.flushed is None and (journal.sealed or not self.writer.entries):
                paths += self._places()  # some of it may be in place
            try:
                for path in paths:
                    flush_tree(path)
            except OSError:
                markers.keep_only(journal.flushed or {})
                journal.sealed = False
                journal.save(work)
                raise
        if postpones:
            journal.rely_on_cache(sync=work.sync)
        else:
            journal.unsynced_since_boot = journal.flushed = journal.host = None
        journal.save(work)

    def _first_state(self) -> str | None:
        """Return the sources' state as release 0.1 took it, if that differs."""
        first = {source: source.first_fingerprint() for source in self._stored}
        if not any(first.values()):
            return None
        return digest(fingerprints(self._sources, {s: first[s] or s.fingerprint() for s in first}))

    def _check_same(self, earlier: Journal, journal: Journal) -> None:
        if earlier.job != journal.job:
            change = "the job has changed: it rearranges differently, or has other options"
        elif earlier.sources != journal.sources:
            change = "its sources have changed since"
        else:
            return
        raise FileExistsError(f"{self.staging.target} was left unfinished, and {change}")

    def _remove_scratch_of(self, earlier: Journal) -> None:
        # The journal is only a file: remove nothing but a folder named as we name ours.
        if os.path.isabs(earlier.scratch) and earlier.scratch.endswith(_scratch_name(self.staging)):
            self._remove_scratch(open_folder(earlier.scratch))

    def _remove_scratch(self, folder: Folder | None = None) -> None:
        with contextlib.suppress(FileExistsError):  # someone has put a file there meanwhile
            check_scratch_folder(folder or self.scratch)
            (folder or self.scratch).remove()

    def _write(
        self,
        runner: Runner,
        journal: Journal,
        planned: Schedule,
        report: Report,
        *,
        resumable: bool,
    ) -> None:
        from tqdm.auto import tqdm

        passes, markers = planned.passes, Markers(self.staging.work)
        done = self._still_done(passes, markers)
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
        runner.probe(self._stored, folders)
        self.writer.create()
        if self.verify:
            written = self.writer.written()
            ends = {
                o.name: build.crop(build.from_source(written[o.name]), o.box) for o in self.outputs
            }
            for pass_ in passes:
                staged_in = pass_.intermediate and build.from_source(pass_.intermediate.source)
                pass_.written = staged_in or ends[pass_.name]
        skipped = {} if self.verify else done

        with tqdm(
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
        if runner.remote:
            markers.done()
        # A long job can outlast a file system's purge of old files.
        whole = intact([pass_.sink for pass_ in passes])
        lost = [
            slab
            for number, pass_ in enumerate(passes)
            if self.writer.entries and not pass_.intermediate and pass_.sink not in whole
            for slab in _lost(pass_, number, range(pass_.grid.size), markers)
        ]
        if lost:
            markers.forget(lost)
            raise OSError(
                f"files in {self.staging.folder.location} were deleted or cut short while the "
                "job ran; nothing was published"
            )

    def _still_done(self, passes: Sequence[Pass], markers: Markers) -> dict[int, set[int]]:
        """The finished slabs, less those whose files are needed and are gone or cut short."""
        done = markers.done()
        if self.merges:
            done = {n: slabs for n, slabs in done.items() if not passes[n].intermediate}
        needless: dict[int, set[int]] = {}
        for number in reversed(range(len(passes) if done else 0)):
            pass_ = passes[number]
            later = range(number + 1, number + pass_.reader + 1)  # any of these may read it
            read = all(n in needless or len(done.get(n, ())) == passes[n].grid.size for n in later)
            if pass_.intermediate and read and not self.verify:
                needless[number] = set(range(pass_.grid.size))  # a restart takes its markers
            elif number in done and (lost := _lost(pass_, number, done[number], markers)):
                done[number].difference_update(slab for _, slab in lost)
                markers.forget(lost)
        markers.keep_only(done)
        return markers.done() | needless

    def _check_unchanged(
        self, sources: Sequence[Source], states: Sequence[str], stamps: dict[str, str]
    ) -> None:
        before = dict(zip(sources, states, strict=True))
        stored = {s: before[s] for s in one_for_each_file(before) if s.locations}
        try:
            now = dict(zip(stored, fingerprints(list(stored)), strict=True))
            changed = [source.label for source in stored if now[source] != stored[source]]
            changed += [path for path, now in _stamps(self._stored).items() if now != stamps[path]]
        except StaleSourceError as error:
            changed = [error.location]
        if changed:
            Markers(self.staging.work).clear()
            raise OSError(f"{changed[0]} changed while it was read; nothing was published")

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
            self._remove_scratch()
            self.staging.finish()


def _lost(pass_: Pass, number: int, slabs: Collection[int], markers: Markers) -> list[Slab]:
    return [(number, slab) for slab in pass_.sink.lost(pass_.grid, markers.sizes(number, slabs))]


def _stamps(stored: Sequence[Source]) -> dict[str, str]:
    """Return the state of each file that another library reads for a source."""
    return {path: stamp(path) for path in sorted({p for s in stored for p in s.reached()})}


def scratch_folder(staging: Staging, shared: Folder | None) -> Folder:
    """The job's own: in its work folder, or in a folder that other jobs may share."""
    return staging.work.child(_SCRATCH) if shared is None else shared.child(_scratch_name(staging))


def _scratch_name(staging: Staging) -> str:
    return f"draster-scratch-{digest(staging.target)[:16]}"

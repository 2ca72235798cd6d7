"""One job that writes several targets.

Each target is locked and staged in its own work folder. One of them, the main target, holds the
journal and the markers. It is published last, so while its work folder is there the job resumes.
The others hold a stub of a journal, which says whose files lie there and whether they are sealed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from draster._io.publishing.staging import Staging
from draster._storage.sink import Encoding, Writer
from draster._storage.source import Source, digest
from draster.scheduling.planning.disk import check_space
from draster.scheduling.planning.passes import Pass, Schedule
from draster.scheduling.running.job import Job
from draster.scheduling.running.journal import Journal, Markers
from draster.scheduling.running.resume import lost_slabs
from draster.scheduling.running.sources import SourceState

T = TypeVar("T")


def _named(member: Job, items: Mapping[str, T]) -> dict[str, T]:
    """Return the items under names that no other target's arrays have."""
    return {_name(member, name): item for name, item in items.items()}


def _name(member: Job, name: str) -> str:
    return f"{name} in {member.staging.target}" if name else member.staging.target


def _sealing_publishes(member: Job) -> bool:
    return member.staging.work.remote and not member.staging.overwrite


class JointWriter(Writer):
    def __init__(self, members: Sequence[Job]) -> None:
        self._members = members
        self.entries = tuple([place for member in members for place in member.places()])
        self.sinks = {n: s for m in members for n, s in _named(m, m.writer.sinks).items()}

    def signature(self) -> Any:
        return [[member.staging.target, member.writer.signature()] for member in self._members]

    def encodings(self) -> Mapping[str, Encoding]:
        found = {n: e for m in self._members for n, e in _named(m, m.writer.encodings()).items()}
        plain = dict.fromkeys(self.sinks, Encoding(None, None, ()))
        return plain | found if found else {}

    def create(self) -> None:
        for member in self._members:
            member.writer.create()

    def written(self) -> Mapping[str, Source]:
        return {n: s for m in self._members for n, s in _named(m, m.writer.written()).items()}

    def seal(self) -> None:
        for member in self._members:
            if not _sealing_publishes(member):  # those wait until the journal says "sealed"
                member.writer.seal()


class JointStaging(Staging):
    """Does for each member what its own staging does, with its own entries. The first is main."""

    def __init__(self, members: Sequence[Job]) -> None:
        self.members = members
        self.main, *self.others = members
        self._tag = digest([member.staging.target for member in members])
        main = self.main.staging
        self.target, self.work, self.folder = main.target, main.work, main.folder
        self.name, self.overwrite, self.rules = main.name, main.overwrite, main.rules

    @property
    def parts(self) -> Sequence[Staging]:
        return [member.staging for member in self.members]

    def check_apart(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        """Raise `ValueError` if two targets overlap. Each member checks its own with sources."""
        places = [p for m in self.members for p in [*m.places(), m.staging.work.location]]
        known: set[str] = set()
        for place in sorted(places, key=len):
            if place in known:
                raise ValueError(f"two of the targets would both write {place}")
            for outer in known.intersection(place[:n] for n, c in enumerate(place) if c == "/"):
                raise ValueError(f"the target {place} lies inside the target {outer}")
            known.add(place)

    def check(self, entries: Sequence[str]) -> None:
        for member in self.members:
            member.staging.check(member.writer.entries)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.lock())
            yield

    def check_lock(self) -> None:
        for part in self.parts:
            part.check_lock()

    def stub(self, member: Job) -> Journal | None:
        """Return this job's stub. Raise `FileExistsError` for another job's unfinished work."""
        work = member.staging.work
        try:
            found = Journal.load(work)
            if found is None or found.job == self._tag:
                return found
            if found.sealed or Markers(work).done():
                raise FileExistsError(f"{member.staging.target} was left unfinished by another job")
        except (FileExistsError, ValueError) as error:
            if not member.overwrite:
                error.add_note("To drop that job, use overwrite=True.")
                raise
        return None

    def write_stub(self, member: Job, *, sealed: bool) -> None:
        Journal(self._tag, "", [], "", sealed=sealed).save(member.staging.work)
        if not (markers := Markers(member.staging.work)).has(0, 0):
            markers.add(0, 0, None)  # so that other jobs see work in progress

    def record_sealed(self, entries: Sequence[str]) -> None:
        for member in self.members:
            self.record_one(member)

    def record_one(self, member: Job) -> None:
        member.staging.record_sealed(member.writer.entries)
        if member is not self.main:
            self.write_stub(member, sealed=True)

    def waiting(self) -> list[Job]:
        """Return the members of a sealed job whose publishing has not begun."""

        def began(member: Job) -> bool:
            sealed = member is self.main or ((stub := self.stub(member)) and stub.sealed)
            return bool(sealed) and member.staging.publishing_began(member.writer.entries)

        return [] if began(self.main) else [m for m in self.members if not began(m)]

    def publishing_began(self, entries: Sequence[str]) -> bool:
        return len(self.waiting()) < len(self.members)

    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        kept = [*source_locations, *entries]  # an old index may list another of the targets
        for member in [*self.others, self.main]:
            own = member.writer.entries
            if _sealing_publishes(member) and not member.staging.publishing_began(own):
                member.staging.check_lock()
                member.writer.seal()
            member.staging.publish(own, kept)

    def discard(self) -> None:
        for part in self.parts:  # the journal first
            part.discard()

    def finish(self) -> None:
        for part in reversed(self.parts):  # the journal last
            part.finish()


@dataclasses.dataclass
class JointJob(Job):
    staging: JointStaging

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> JointJob:
        """Join jobs that have the same options, and each a new target."""
        # Only a local journal can tell which local files a power cut has lost.
        members = sorted(jobs, key=lambda job: job.staging.work.remote)
        needed = [f.name for f in dataclasses.fields(Job) if f.default is dataclasses.MISSING]
        fields = {name: getattr(members[0], name) for name in needed}
        fields |= {
            "inputs": [expr for job in members for expr in job.inputs],
            "outputs": [o._replace(name=_name(j, o.name)) for j in members for o in j.outputs],
            "writer": JointWriter(members),
            "staging": JointStaging(members),
            "budget": next((j for j in jobs if j.budget.device != "cpu"), jobs[0]).budget,
        }
        joint = cls(**fields)
        for member in members:  # its checks must protect the others' sources too
            member.scratch, member.sources = joint.scratch, joint.sources
        return joint

    def check_apart(self) -> None:
        self.staging.check_apart(self.writer.entries, ())
        for member in self.staging.members:
            member.check_apart()

    def protected(self) -> set[str]:
        return set().union(*[member.protected() for member in self.staging.members])

    def places(self) -> list[str]:
        return list(self.writer.entries)

    @functools.cached_property
    def _owners(self) -> dict[str, Job]:
        return {_name(m, output.name): m for m in self.staging.members for output in m.outputs}

    def _check_space(self, passes: Sequence[Pass], done: Mapping[int, Collection[int]]) -> None:
        disks = {id(m): m.staging.folder.file_system() for m in self.staging.members}
        for disk, folder in {disks[id(m)]: m.staging.folder for m in self.staging.members}.items():
            elsewhere = {
                number: range(pass_.grid.size)
                for number, pass_ in enumerate(passes)
                if not pass_.intermediate and disks[id(self._owners[pass_.name])] != disk
            }
            check_space(passes, {**done, **elsewhere}, folder, self.scratch)

    def _begin(self, planned: Schedule, state: SourceState) -> tuple[Journal, Schedule]:
        staging = self.staging
        for member in staging.others:
            staging.stub(member)
        journal, schedule = super()._begin(planned, state)
        waiting = staging.waiting() if journal.sealed else []
        if damaged := [member for member in waiting if self._has_lost_files(member, schedule)]:
            if not self.overwrite:
                raise FileExistsError(
                    f"files of {damaged[0].staging.target} were lost after another of the job's "
                    "targets was published; overwrite=True writes them all again"
                )
            staging.discard()
            return self._begin(planned, state)
        for member in waiting:
            member.check_target()
            if not _sealing_publishes(member):
                member.writer.create()
                member.writer.seal()  # its metadata may be what was lost
            staging.record_one(member)
        for member in staging.others:
            if not staging.stub(member):  # the slabs that it had will be found missing
                member.staging.discard()
                if not journal.sealed:
                    staging.write_stub(member, sealed=False)
        return journal, schedule

    def _has_lost_files(self, member: Job, planned: Schedule) -> bool:
        if member is not self.staging.main and not self.staging.stub(member):
            return True
        markers = Markers(self.staging.work)
        markers.done()
        return any(
            lost_slabs(pass_, number, range(pass_.grid.size), markers)
            for number, pass_ in enumerate(planned.passes)
            if not pass_.intermediate and self._owners[pass_.name] is member
        )

    def _abandon(self, error: BaseException) -> None:
        super()._abandon(error)
        if self.staging.work.remote or self.staging.work.exists():
            error.add_note("Each of the other targets has a work folder too.")

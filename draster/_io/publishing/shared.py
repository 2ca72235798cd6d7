"""Stage jobs that change part of a store which others may be reading or writing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from draster._io.folder import Folder
from draster._io.publishing.claims import METADATA, Claim, Parts
from draster._io.publishing.staging import Staging

JOBS_SUFFIX = ".draster-jobs"
_CLAIMS = "claims"

Turn = Callable[
    [], AbstractContextManager[object]
]  # gives the store's metadata to one job at a time


class TargetChangedError(OSError):
    """The target is no longer as the job's plan found it, so the job must be planned again."""


def jobs_folder(root: Folder) -> Folder:
    """Return the folder, beside a store, in which its jobs find each other."""
    parent, name = root.split()
    return parent.child(name + JOBS_SUFFIX)


class SharedStaging(Staging):
    """Does as `inner`, while holding a claim on `parts` of the store that `jobs` lies beside.

    `changing` is a context for the time in which the claim is held, and `publishing` for that in
    which the target is put in place. A job that does not `wait` for its turn is refused.
    """

    def __init__(
        self,
        inner: Staging,
        jobs: Folder,
        parts: Parts,
        *,
        wait: bool = True,
        changing: Callable[[Turn], AbstractContextManager[object]] = contextlib.nullcontext,
        publishing: Callable[[Turn], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._inner, self._jobs, self._parts, self._wait = inner, jobs, parts, wait
        self._changing, self._publishing = changing, publishing
        self.target, self.work, self.folder = inner.target, inner.work, inner.folder
        self.name, self.overwrite, self.rules = inner.name, inner.overwrite, inner.rules
        self._claim: Claim | None = None

    def _new_claim(self, parts: Parts) -> Claim:
        # An object store lists all that lies below a folder, and a disk is slow to remove one.
        return Claim(self._jobs.child(_CLAIMS * self._jobs.remote), parts, self.work)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        try:
            with self._inner.lock():
                self._claim = claim = self._new_claim(self._parts)
                with claim.held(wait=self._wait) as holder:
                    if holder is not None:
                        raise self._busy_error(holder)
                    with self._changing(self._metadata_turn):
                        yield
        finally:
            self._claim = None
            if not self._jobs.remote:
                with contextlib.suppress(OSError):  # unless it is empty, other jobs need it
                    os.rmdir(self._jobs.location)

    @contextlib.contextmanager
    def _metadata_turn(self) -> Iterator[None]:
        with self._new_claim(METADATA).held(inside=self._claim):
            yield

    def check_lock(self) -> None:
        self._inner.check_lock()
        if self._claim is not None and not self._claim.is_held():
            raise self._busy_error("")

    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        self.check_lock()
        with self._publishing(self._metadata_turn):
            self._inner.publish(entries, source_locations)

    def check_apart(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        self._inner.check_apart(entries, source_locations)

    def check(self, entries: Sequence[str]) -> None:
        self._inner.check(entries)

    def check_file_size(self, file_bytes: int) -> None:
        self._inner.check_file_size(file_bytes)

    def record_sealed(self, entries: Sequence[str]) -> None:
        if entries:
            self._inner.record_sealed(entries)

    def publishing_began(self, entries: Sequence[str]) -> bool:
        return self._inner.publishing_began(entries)

    def discard(self) -> None:
        self._inner.discard()

    def finish(self) -> None:
        if self._claim is not None:
            self._claim.fall_silent()
        self._inner.finish()

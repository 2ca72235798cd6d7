"""Flush a running job's files every so often, and record which slabs would survive a power cut."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator

from draster._io import flushing
from draster._io.folder import Folder
from draster._io.publishing.staging import Staging
from draster.scheduling.running.journal import Journal, Markers

INTERVAL_SECONDS = 10.0
_DRAIN_SECONDS = 0.05


class Checkpoints:
    """Lets the tasks of this process go on without waiting for the disk.

    They mark their slabs at once, which holds against a kill. A slab enters the journal's
    `flushed`, which holds against a restart, only after its files are on disk.
    """

    def __init__(
        self, staging: Staging, scratch: Folder, journal: Journal, markers: Markers
    ) -> None:
        self._staging, self._scratch = staging, scratch
        self._journal, self._markers = journal, markers
        self._lock = threading.Lock()
        self._paths: set[str] = set()
        self._newest: set[str] = set()  # one of the paths, at most
        self._slabs: list[tuple[int, int]] = []
        self._error: OSError | None = None

    @contextlib.contextmanager
    def task(self, slabs: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Take over the flushing for a task that writes and marks these slabs of the target."""
        if self._error is not None:
            raise self._error
        never = [self._scratch, self._markers.folder]
        with flushing.postponed([part.folder for part in self._staging.parts], never) as paths:
            yield
        with self._lock:
            self._slabs += slabs
            self._newest = set(itertools.islice(paths - self._paths, 1)) or self._newest
            self._paths.update(paths)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Take checkpoints meanwhile, and flush the rest at the end. Raise `OSError` on failure."""
        ended = threading.Event()

        def repeat() -> None:
            try:
                taken = time.monotonic()
                while not ended.wait(min(_DRAIN_SECONDS, INTERVAL_SECONDS)):
                    if time.monotonic() - taken < INTERVAL_SECONDS:
                        self._drain()
                    else:
                        self.take()
                        taken = time.monotonic()
            except OSError as error:
                self._error = error

        thread = threading.Thread(target=repeat, name="draster-checkpoints")
        thread.start()
        try:
            try:
                yield
            finally:
                ended.set()
                thread.join()
            if self._error is not None:
                raise self._error
            self._flush(markers=False)  # they are about to be deleted
        finally:
            if self._error is not None:
                # A failure is reported once, and the page cache may still show what was lost.
                self._markers.keep_only(self._journal.flushed or {})

    def take(self) -> None:
        """Flush the slabs that are finished, and record them in the journal."""
        if self._flush(markers=True):
            self._journal.save(self._staging.work)

    def _drain(self) -> None:
        """Flush one file, which empties the disk's own cache and so shortens the last flush."""
        with self._lock:
            paths, self._newest = self._newest, set()
        flushing.flush(filter(os.path.exists, paths))

    def _flush(self, *, markers: bool) -> bool:
        """Flush what the finished tasks wrote. Return whether there was anything."""
        with self._lock:
            paths, self._paths = self._paths, set()
            slabs, self._slabs = self._slabs, []
        paths.update(self._markers.paths(slabs) if markers else ())
        try:
            # The job looks for lost files itself, and says more than "not found".
            present = list(filter(os.path.exists, paths))
            flushing.flush(
                path
                for top in [part.work.location for part in self._staging.parts]
                for path in flushing.with_folders([p for p in present if p.startswith(top)], top)
            )
        except OSError as error:
            self._error = error
            raise
        assert self._journal.flushed is not None
        for number, slab in slabs:
            self._journal.flushed.setdefault(number, set()).add(slab)
        return bool(slabs)

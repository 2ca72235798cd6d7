"""Staging in an object store, which cannot rename. Only formats that are folders go there.

A new target's chunks go straight to their place, and its metadata last. With `overwrite` it is
built in the work folder and copied over once it is whole, again with its metadata last.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from draster._errors import UnreachableError
from draster._io.folder import Folder
from draster._io.object_folder import ObjectFolder
from draster._io.publishing.lease import Lease
from draster._io.publishing.ownership import check_work_folder
from draster._io.publishing.staging import LOCK, NEW, WORK_SUFFIX, FolderRules, Staging
from draster._io.store_identity import real_location
from draster._sizes import format_size

_CLAIMED = "claimed"  # says that files at the target with no metadata are a job's own
_SUBFOLDERS = ("new/", "done/", "scratch/", "probe/")
_S3_COPY_BYTES = 5 * 2**30  # the most that one CopyObject request takes


class RemoteStaging(Staging):
    work: ObjectFolder
    _replaces = True

    def __init__(self, target: ObjectFolder, overwrite: bool, rules: FolderRules) -> None:
        self.overwrite, self.rules = overwrite, rules
        self.final = target
        self.final.check_writable()
        parent, self.name = self.final.split()
        if not self.name:
            raise ValueError(f"{parent.location} is a whole bucket: name a target in it")
        self.target = self.final.location
        self.work = parent.child(self.name + WORK_SUFFIX)
        self.staged = self.work.child(NEW).child(self.name)
        self.folder = self.work.child(NEW) if overwrite else parent
        self._lease: Lease | None = None

    def in_place(self, work: Folder, written: Callable[[], Iterable[str]]) -> RemoteStaging:
        assert isinstance(work, ObjectFolder)
        twin = copy.copy(self)
        twin.work, twin.folder, twin._replaces = work, work.child(NEW), False
        twin.staged = twin.work.child(NEW).child(self.name)
        return twin

    def check_apart(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        target = _canonical(self.target)
        for source in set(source_locations):
            place = _canonical(source)
            if place == target:
                raise self._overlap_error(self.target, "is", source)
            if target.startswith(place):
                raise self._overlap_error(self.target, "lies inside", source)
            if place.startswith((target, _canonical(self.work.location))):
                raise self._overlap_error(self.target, "contains", source)

    def check(self, entries: Sequence[str]) -> None:
        if not self._replaces or not self.final.exists():
            return
        unfinished = not self._opens(self.final) and self.work.stat(_CLAIMED) is not None
        if not unfinished:
            self._check_replaceable(*self.final.split(), is_folder=True)

    def check_file_size(self, file_bytes: int) -> None:
        if self.overwrite and self.target.startswith("s3") and file_bytes > _S3_COPY_BYTES:
            raise ValueError(
                f"overwrite copies each chunk or shard into place, and S3 copies at most "
                f"{format_size(_S3_COPY_BYTES)} at once, not {format_size(file_bytes)}: "
                "choose smaller ones, or write to a new target without overwrite"
            )

    def publishing_began(self, entries: Sequence[str]) -> bool:
        if not self._opens(self.final) or self._opens(self.staged):
            return False
        # A target that opens may still be the old one. The claim is written before that is touched.
        ending = self.work.stat(_CLAIMED) or not self.work.child("done").exists()
        return not self.overwrite or bool(ending)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        check_work_folder(self.work, self.name)
        self._lease = lease = Lease(self.work, LOCK)
        if (holder := lease.acquire()) is not None:
            raise self._busy_error(holder)
        try:
            if not self.overwrite and not self.final.exists():
                self.work.write(_CLAIMED, [b"1"])
            yield
        except BaseException as error:
            if isinstance(error, UnreachableError):
                lease.abandon()  # more requests would only delay the message
            else:
                with contextlib.suppress(OSError):
                    self._unlock(lease)
            raise
        self._unlock(lease)

    def _unlock(self, lease: Lease) -> None:
        try:
            idle = all(key in (LOCK, _CLAIMED) for key, _ in self.work.scan())
            if idle and self._replaces and not self.final.exists() and lease.renew():
                self.work.delete([_CLAIMED])
        finally:
            lease.release()

    def check_lock(self) -> None:
        if self._lease is not None and not self._lease.renew():
            raise self._busy_error("")

    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        self.check_lock()
        if self._opens(self.staged):
            if not self.overwrite and self._opens(self.final):
                raise self._exists_error(*self.final.split())
            self._replace()
        elif not self._opens(self.final):
            raise FileNotFoundError(
                f"{self.target} was removed before its job had finished: "
                f"remove {self.work.location} too, and run the job again"
            )

    def _replace(self) -> None:
        sizes = {key: stat.size_bytes for key, stat in self.staged.scan()}
        self._check_folder(self.final, unfinished=not self._opens(self.final))
        # Stores differ in how much they copy at once. Find out while the old target is whole.
        self.staged.copy_to(
            self.work.child(NEW).child(f"{self.name}.trial"), [max(sizes, key=sizes.__getitem__)]
        )
        self.check_lock()
        self.work.write(_CLAIMED, [b"1"])
        self._clear()
        for rank in sorted(set(map(self.rules.rank, sizes))):
            self.check_lock()
            self.staged.copy_to(self.final, (key for key in sizes if self.rules.rank(key) == rank))
        # From here on the copy is the only one that counts.
        self.staged.delete(self.rules.openers)

    def discard(self) -> None:
        if self.work.stat(_CLAIMED) and not self._opens(self.final):
            if self._opens(self.staged):
                self._replace()  # the old target is gone, so the new one must not go too
            else:
                self._check_folder(self.final, unfinished=True)
                self.work.delete(["journal.json"])
                self._clear()
        self.work.delete(["journal.json"])
        self._delete_subfolders()

    def finish(self) -> None:
        self._delete_subfolders()
        self.work.delete([_CLAIMED])
        self.work.delete(["journal.json"])

    def _opens(self, folder: Folder) -> bool:
        return any(map(folder.stat, self.rules.markers))

    def _clear(self) -> None:
        """Delete the target in such an order that no part of it opens while it lacks chunks."""
        self.final.delete(self.rules.openers)
        self.final.delete(key for key, _ in self.final.scan() if self.rules.rank(key))
        self.final.remove()

    def _delete_subfolders(self) -> None:
        self.staged.delete(self.rules.openers)
        self.work.delete(key for key, _ in self.work.scan() if key.startswith(_SUBFOLDERS))


def _canonical(location: str) -> str:
    location = real_location(location)
    location = os.path.realpath(location) if os.path.isabs(location) else location
    return location.replace("s3a://", "s3://", 1).replace("gcs://", "gs://", 1) + "/"

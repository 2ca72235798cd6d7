"""Staging on a file system: the target is built in the work folder, and renamed into place.

The work folder holds `new/NAME` while it is built, `swap/NAME/INODE` while it is exchanged with
an old target, and `old/NAME` where the old one has to be moved aside first.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import fcntl
import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence

from draster._io.flushing import flush, libc_function, with_folders
from draster._io.folder import Folder, checked_key
from draster._io.local import (
    LocalFolder,
    make_folders,
    nearest_existing,
    remove_path,
)
from draster._io.publishing.links import hops, links_below
from draster._io.publishing.ownership import check_work_folder
from draster._io.publishing.staging import LOCK, NEW, WORK_SUFFIX, FindShards, FolderRules, Staging

_SWAP, _OLD, _TEMP = "swap", "old", "temp"
_SEALED = "sealed.json"
_OURS = (NEW, _SWAP, _OLD, _TEMP, _SEALED, "done", "scratch", "probe", "journal.json", ".DS_Store")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's; macOS gives RENAME_SWAP the same number


class LocalStaging(Staging):
    work: LocalFolder
    _lock_fd: int | None = None
    _written: Callable[[], Iterable[str]] | None = None  # set if the target is changed in place

    def __init__(
        self, path: str, overwrite: bool, sync: bool, rules: FolderRules, shards: FindShards | None
    ) -> None:
        self.target, self.overwrite, self.rules, self._find_shards = path, overwrite, rules, shards
        parent, self.name = os.path.split(self.target)
        self.parent = LocalFolder(parent, sync)
        work = self.target + WORK_SUFFIX
        self.work = LocalFolder(work, sync, temp=f"{work}/{_TEMP}")
        self.folder = self.work.child(NEW)

    def in_place(self, work: Folder, written: Callable[[], Iterable[str]]) -> LocalStaging:
        twin = copy.copy(self)
        twin.work = LocalFolder(work.location, work.sync, temp=work.location)
        twin.folder, twin._written = twin.work.child(NEW), written
        return twin

    def check(self, entries: Sequence[str]) -> None:
        self.parent.check_writable()
        if self._written:
            return
        existing = [entry for entry in entries if os.path.lexists(self.parent.locate(entry))]
        for entry in existing:
            self._check_entry(entry)
        if existing and (shared := self._shards(self.target)[1] & set(existing)):
            raise FileExistsError(
                f"{self.parent.locate(min(shared))} belongs to another checkpoint's index too, "
                "so it is not overwritten: choose another target"
            )

    def _check_entry(self, entry: str) -> None:
        self._check_replaceable(self.parent, entry, os.path.isdir(self.parent.locate(entry)))

    def _shards(self, index: str) -> tuple[set[str], set[str]]:
        return (
            self._find_shards(index, self.parent.location) if self._find_shards else (set(), set())
        )

    def check_apart(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        """Files are compared by identity, which sees through links of both kinds."""
        paths = [self.parent.locate(checked_key(entry)) for entry in entries]
        paths = list(filter(os.path.exists, [*paths, self.work.location]))
        # A region is written through the links to folders that its array holds.
        if self._written:  # a listing would take longer with each append
            found = filter(os.path.islink, with_folders(self._written(), self.target))
            links = list(filter(os.path.isdir, found))
        else:
            links = [link for p in paths[:1] for link in links_below(p) if os.path.isdir(link)]
        same = {_identity(path): path for path in paths + links}
        places = [nearest_existing(self.parent.location), *map(os.path.realpath, links)]
        above = {_identity(folder) for place in places for folder in _ancestors(place)}
        folders = {key: path for key, path in same.items() if os.path.isdir(path)}
        sources = _existing(source_locations)
        if paths:  # else nothing is deleted or changed, and no store need be listed
            sources += _existing(link for source in sources for link in links_below(source))
        cleared: set[str] = set()
        for source in sources:
            identity = _identity(source)
            if identity in same:
                raise self._overlap_error(same[identity], "is", source)
            if identity in above:
                raise self._overlap_error(self.target, "lies inside", source)
            for path in hops(source) if folders else ():
                for folder in _ancestors(os.path.dirname(path)):
                    if folder in cleared:
                        break
                    if (identity := _identity(folder)) in folders:
                        raise self._overlap_error(folders[identity], "contains", source)
                    cleared.add(folder)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        self.parent.check_writable()
        check_work_folder(self.work, self.name)
        fd = self._lock_fd = self._acquire()
        try:
            yield
        finally:
            self._lock_fd = None
            try:
                held = _is_at(fd, self.work.locate(LOCK))
                if held and all(key == LOCK for key, _ in self.work.scan()):
                    self.finish()
            finally:
                # A forked child shares the lock, so closing alone might not release it.
                with contextlib.suppress(OSError):
                    fcntl.flock(fd, fcntl.LOCK_UN)
                os.close(fd)

    def check_lock(self) -> None:
        fd, path = self._lock_fd, self.work.locate(LOCK)
        if fd is not None and os.path.exists(path) and not _is_at(fd, path):
            raise self._busy_error("")

    def record_sealed(self, entries: Sequence[str]) -> None:
        marks = {entry: _mark(self.folder.locate(entry)) for entry in entries}
        self.work.write(_SEALED, [json.dumps(marks).encode()])

    def publishing_began(self, entries: Sequence[str]) -> bool:
        for entry in entries:  # one that still waits for its exchange is checked like the rest
            swap = self.work.locate(f"{_SWAP}/{entry}")
            for name in os.listdir(swap) if os.path.isdir(swap) else ():
                if name == str(os.lstat(f"{swap}/{name}").st_ino):
                    self._move(f"{swap}/{name}", self.folder.locate(entry))
        moved = [entry for entry in entries if not os.path.lexists(self.folder.locate(entry))]
        marks = json.loads(self.work.read(_SEALED) or b"{}")
        places = {e: (self.parent if e in moved else self.folder).locate(e) for e in marks}
        return bool(moved) and marks == {entry: _mark(path) for entry, path in places.items()}

    def _acquire(self) -> int:
        path = self.work.locate(LOCK)
        while True:
            try:
                self.work.make()  # a job that ends removes the folder above it, if that is empty
                fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            except FileNotFoundError:
                if any(map(_dangles, _ancestors(self.work.location))):
                    raise
                continue
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.read(fd, 200).decode(errors="replace").strip()
                os.close(fd)
                raise self._busy_error(holder) from None
            except OSError as error:
                # Some cluster file systems are mounted without locks.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    os.close(fd)
                    raise
            if _is_at(fd, path):
                holder = f"process {os.getpid()} on {socket.gethostname()}"
                with contextlib.suppress(OSError):  # a full disk must not bar a rerun
                    os.write(fd, holder.ljust(200).encode())
                return fd
            os.close(fd)  # its holder finished and removed it just now

    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        self.check_lock()
        index = entries[-1]
        reshards = self.overwrite and self._find_shards
        if reshards and os.path.lexists(self.folder.locate(index)):
            # The old index must not lead to a mixture of old and new files.
            self._set_aside(index)
        for entry in entries:
            self._publish_entry(entry)
        if reshards:
            self._remove_old_shards(entries, source_locations)

    def _remove_old_shards(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        """The old index stays aside until the job ends, so a rerun finds the same names."""
        needed = [*source_locations, *map(self.parent.locate, entries)]
        kept = set(map(_identity, _existing(needed)))
        own, shared = self._shards(self.work.locate(f"{_OLD}/{entries[-1]}"))
        for name in own - shared:
            path = self.parent.locate(name)
            if os.path.isfile(path) and _identity(path) not in kept:
                remove_path(path)

    def _publish_entry(self, entry: str) -> None:
        staged, path = self.folder.locate(entry), self.parent.locate(entry)
        swap = self.work.locate(f"{_SWAP}/{entry}")
        if os.path.lexists(staged):
            if exists := os.path.lexists(path):
                self._check_entry(entry)  # it may have appeared since the job began
            if exists and (os.path.isdir(staged) or os.path.isdir(path)):
                # Named by its inode, so that a rerun can tell whether the exchange took place.
                self._move(staged, f"{swap}/{os.lstat(staged).st_ino}")
            else:
                self._move(staged, path)
        for name in os.listdir(swap) if os.path.isdir(swap) else ():
            waiting = f"{swap}/{name}"
            if name == str(os.lstat(waiting).st_ino) and not _exchange(waiting, path):
                self._move(waiting, staged)  # file systems that cannot exchange may renumber
                self._set_aside(entry)
                self._move(staged, path)
        if not os.path.lexists(path):
            raise FileNotFoundError(
                f"{path} was removed before its job had finished: "
                f"remove {self.work.location} too, and run the job again"
            )
        if self.work.sync:
            flush([self.parent.location])

    def _set_aside(self, entry: str) -> None:
        if os.path.lexists(path := self.parent.locate(entry)):
            remove_path(old := self.work.locate(f"{_OLD}/{entry}"))
            self._move(path, old)

    def _move(self, src: str, dst: str) -> None:
        changed = [] if os.path.isdir(folder := os.path.dirname(dst)) else make_folders(folder)
        os.replace(src, dst)
        if self.work.sync:
            flush([*changed, folder, os.path.dirname(src)])

    def discard(self) -> None:
        # A job that was killed between two renames has left the old target aside.
        old = self.work.locate(f"{_OLD}/{self.name}")
        if os.path.isdir(old) and not os.path.lexists(self.target):
            self._move(old, self.target)
        # The job's own records go first: none may outlive the data that it describes.
        names = self._names()
        for name in sorted(names, key=lambda name: os.path.isdir(self.work.locate(name))):
            remove_path(self.work.locate(name))
        if self.work.sync and names:
            flush([self.work.location])

    def finish(self) -> None:
        for name in sorted(self._names(), key=lambda name: os.path.isfile(self.work.locate(name))):
            remove_path(self.work.locate(name))
        self.work.delete([LOCK])
        with contextlib.suppress(OSError):  # the next job may have moved in already
            os.rmdir(self.work.location)

    def _names(self) -> list[str]:
        names = os.listdir(self.work.location) if self.work.exists() else []
        return [name for name in names if name in _OURS or name.endswith(".draster-temp")]


def _existing(locations: Iterable[str]) -> list[str]:
    return [path for path in set(locations) if os.path.isabs(path) and os.path.exists(path)]


def _dangles(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _mark(path: str) -> list[int] | None:
    """Return what tells a file or folder from the one that it replaces. A rename keeps it."""
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(path)
        return [status.st_ino, 0 if os.path.isdir(path) else status.st_size]
    return None


def _is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _ancestors(path: str) -> Iterator[str]:
    """Yield `path` and each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False where the system cannot."""
    a, b = os.fsencode(first), os.fsencode(second)
    if rename := libc_function("renameat2"):
        return rename(_AT_FDCWD, a, _AT_FDCWD, b, _RENAME_EXCHANGE) == 0
    rename = libc_function("renamex_np")
    return rename is not None and rename(a, b, _RENAME_EXCHANGE) == 0

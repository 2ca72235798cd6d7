"""Folders on a file system."""

from __future__ import annotations

import contextlib
import copy
import errno
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from draster._io import flushing
from draster._io.flushing import flush
from draster._io.folder import Folder, Parts, Span, Stat, checked_key, naming

ABSENT = (FileNotFoundError, NotADirectoryError)
_BATCH_FILES = 1024  # files that are flushed together, then renamed together


class _Move(NamedTuple):
    temp: str
    path: str
    due: bool  # whether it must reach the disk


class Pending:
    """Files that have been written, and take their places later, in steps.

    The disk is then waited for once for all their data, and once for the names of each step.
    """

    def __init__(self) -> None:
        self._steps: list[list[_Move]] = [[]]
        self.new_folders: set[str] = set()  # that were made without waiting for the disk

    def holding(self, folder: Folder) -> Folder:
        """Return a folder whose writes wait here. Those to an object store cannot wait."""
        if isinstance(folder, LocalFolder):
            folder = copy.copy(folder)
            folder.pending = self
        return folder

    def add(self, moves: Iterable[_Move]) -> None:
        self._steps[-1].extend(moves)

    def next_step(self) -> None:
        """Put what is written from now on in place only when the rest is on disk."""
        self._steps.append([])

    def place(self) -> None:
        steps, self._steps = self._steps, [[]]
        flush(move.temp for step in steps for move in step if move.due)
        for step in filter(None, steps):
            paths = (move.path for move in step if move.due or len(steps) > 1)
            with flushing.replacing(paths) as changed:
                for temp, path, due in step:
                    parents = [os.path.dirname(path)]
                    if parents[0] in self.new_folders:
                        parents.append(os.path.dirname(parents[0]))
                    try:
                        os.replace(temp, path)
                    except FileNotFoundError:
                        parents += make_folders(parents[0])
                        os.replace(temp, path)
                    changed.update(parents if due else ())


class LocalFolder(Folder):
    """Files are written under a temporary name, in `temp` or else beside their place.

    `temp` is on the same file system. It keeps what a killed writer leaves out of the folder.
    """

    remote = False
    pending: Pending | None = None

    def __init__(self, location: str, sync: bool = True, temp: str | None = None) -> None:
        self.location = location
        self.sync = sync
        self.temp = temp

    def child(self, name: str) -> LocalFolder:
        if not name:
            return self
        return LocalFolder(self.locate(checked_key(name)), self.sync, self.temp)

    def split(self) -> tuple[LocalFolder, str]:
        parent, name = os.path.split(self.location)
        return LocalFolder(parent, self.sync), name

    def stat(self, key: str) -> Stat | None:
        try:
            status = os.stat(self.locate(key))
        except ABSENT:
            return None
        return None if stat.S_ISDIR(status.st_mode) else _stat(status)

    def read_many(
        self,
        spans: Iterable[Span],
        ahead: int = 1,
        ahead_bytes: int | None = None,
        sizes: dict[str, int] | None = None,
    ) -> Iterator[bytes | None]:
        for key, start, stop in spans:
            yield _read(self.locate(key), start, stop)

    def write_many(
        self, files: Iterable[tuple[str, Parts]], ahead: int = 1, file_bytes: int = 0
    ) -> None:
        files = iter(files)
        token = os.urandom(8).hex()
        while self._write_batch(itertools.islice(files, _BATCH_FILES), token) == _BATCH_FILES:
            pass

    def _write_batch(self, files: Iterable[tuple[str, Parts]], token: str) -> int:
        moves: list[_Move] = []
        try:
            for number, (key, parts) in enumerate(files):
                path = self.locate(key)
                temp = f"{self.temp or os.path.dirname(path)}/.{token}-{number}.draster-temp"
                moves.append(_Move(temp, path, self.sync and flushing.is_due(path)))
                self._write_file(temp, parts, path)
            (pending := self.pending or Pending()).add(moves)
            if self.pending is None:
                pending.place()
        except BaseException:
            for move in moves:
                with contextlib.suppress(OSError):
                    os.unlink(move.temp)
            raise
        return len(moves)

    def _write_file(self, temp: str, parts: Parts, path: str) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with naming(path):
            try:
                fd = os.open(temp, flags, 0o666)
            except FileNotFoundError:
                self.make(os.path.dirname(temp))
                fd = os.open(temp, flags, 0o666)
            try:
                for part in parts:
                    rest = memoryview(part).cast("B")
                    while rest:
                        rest = rest[os.write(fd, rest) :]
                if self.sync and flushing.is_needed(path):
                    flushing.start_writing(fd)
            finally:
                os.close(fd)

    def make(self, path: str | None = None) -> None:
        """Make this folder, or the one at `path`, and those above it."""
        changed = make_folders(path or self.location)
        if self.sync:
            flush(changed)

    def scan(self) -> Iterator[tuple[str, Stat]]:
        followed = set()

        def walk(path: str, prefix: str) -> Iterator[tuple[str, Stat]]:
            with contextlib.suppress(*ABSENT), os.scandir(path) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        with contextlib.suppress(*ABSENT):
                            yield prefix + entry.name, _stat(entry.stat())
                        continue
                    if entry.is_symlink():
                        if (real := os.path.realpath(entry.path)) in followed:
                            continue
                        followed.add(real)
                    yield from walk(entry.path, f"{prefix}{entry.name}/")

        return walk(self.location, "")

    def exists(self) -> bool:
        return os.path.exists(self.location)

    def subfolders(self) -> list[str]:
        with contextlib.suppress(*ABSENT), os.scandir(self.location) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())
        return []

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with contextlib.suppress(*ABSENT):
                os.unlink(self.locate(key))

    def remove(self) -> None:
        remove_path(self.location)

    def check_writable(self) -> None:
        path = nearest_existing(self.location)
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "Cannot write in this folder", path)

    def free_bytes(self) -> int:
        import shutil

        return shutil.disk_usage(nearest_existing(self.location)).free

    def file_system(self) -> int:
        return os.stat(nearest_existing(self.location)).st_dev


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, str(status.st_mtime_ns))


def _read(path: str, start: int, stop: int | None) -> bytes | None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except ABSENT:
        return None
    try:
        with naming(path):
            start, stop, _ = slice(start, stop).indices(os.fstat(fd).st_size)
            data = os.pread(fd, max(stop - start, 0), start)
            while (at := start + len(data)) < stop and (more := os.pread(fd, stop - at, at)):
                data += more
            return data
    finally:
        os.close(fd)


def nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def make_folders(path: str) -> list[str]:
    """Make a folder and those above it. Returns the folders that may have gained an entry."""
    changed = [parent := os.path.dirname(path)]
    with contextlib.suppress(FileExistsError):
        try:
            os.mkdir(path)
        except FileNotFoundError:
            changed += make_folders(parent)
            os.mkdir(path)
    return changed


def remove_path(path: str) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    with contextlib.suppress(*ABSENT):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            import shutil

            shutil.rmtree(path)
        else:
            os.unlink(path)

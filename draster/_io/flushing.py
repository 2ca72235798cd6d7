"""Put files on disk: at once, or by starting now and leaving the wait to the caller's job."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from draster._io.folder import Folder, naming

_THREADS = 16  # a disk, and a file system's journal, serve flushes that wait together as one
_LEAST_THREADS = 3  # set by benchmarks/archives.py, where a day is a few files and folders
_SYNC_FILE_RANGE_WRITE = 2


class _Postponed(NamedTuple):
    later: tuple[str, ...]
    never: tuple[str, ...]
    paths: set[str]


_postponed: contextvars.ContextVar[_Postponed] = contextvars.ContextVar("postponed")


@contextlib.contextmanager
def postponed(later: Iterable[Folder], never: Iterable[Folder]) -> Iterator[set[str]]:
    """Stop this thread's writes to these folders from waiting for the disk.

    Yields a set that gains the files written below `later`, which the caller must flush.
    """
    late, needless = (tuple([f"{f.location}/" for f in folders]) for folders in (later, never))
    state = _Postponed(late, needless, set())
    token = _postponed.set(state)
    try:
        yield state.paths
    finally:
        _postponed.reset(token)


def is_needed(path: str) -> bool:
    """Tell whether a file of a folder that syncs has to reach the disk at all."""
    state = _postponed.get(None)
    return state is None or not path.startswith(state.never)


def is_due(path: str) -> bool:
    """Tell whether the writer of a file must flush it. If it is for later, note it down."""
    state = _postponed.get(None)
    if state is not None and path.startswith(state.later):
        state.paths.add(path)
        return False
    return is_needed(path)


@functools.cache
def libc_function(name: str) -> Callable[..., int] | None:
    """Return a system call that `os` does not offer; None where the system has none."""
    return getattr(ctypes.CDLL(None, use_errno=True), name, None)


def start_writing(fd: int, offset: int = 0, nbytes: int = 0) -> None:
    """Set the disk to work on a range, by default the whole file. `flush` reports any error."""
    if start := libc_function("sync_file_range"):
        start(fd, ctypes.c_int64(offset), ctypes.c_int64(nbytes), _SYNC_FILE_RANGE_WRITE)


def flush(paths: Iterable[str]) -> None:
    """Put files or folders on disk, in any order."""
    paths = list(paths)
    threads = min(len(paths), _THREADS)
    if threads < _LEAST_THREADS:
        return _flush_in_turn(paths)
    shares = [paths[first::threads] for first in range(threads)]
    list(_pool(os.getpid()).map(_flush_in_turn, shares))


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Threads take longer to start than a small file to flush. A forked child needs its own."""
    return ThreadPoolExecutor(4 * _THREADS, "draster-flushing")


@contextlib.contextmanager
def replacing(paths: Iterable[str]) -> Iterator[set[str]]:
    """Yield a set for the folders in which these files are replaced, and flush them at the end.

    A rename that frees a file may wait for the disk. So the first few are kept open, which lets
    their renames follow each other closely, and are freed during the flush.
    """
    fds: list[int] = []
    folders: set[str] = set()
    try:
        for path in itertools.islice(paths, _THREADS):
            with contextlib.suppress(OSError):
                fds.append(os.open(path, os.O_RDONLY))
        yield folders
    finally:
        closing = [_pool(os.getpid()).submit(os.close, fd) for fd in fds]
    flush(folders)
    wait(closing)


def _flush_in_turn(paths: list[str]) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            with naming(path):
                os.fsync(fd)
        finally:
            os.close(fd)


def with_folders(paths: Iterable[str], top: str) -> list[str]:
    """Return the paths, and the folders that lead to them from the folder `top`."""
    found = set()
    for path in paths:
        while path not in found and len(path) >= len(top):
            found.add(path)
            path = os.path.dirname(path)
    return sorted(found)


def flush_tree(path: str) -> None:
    """Flush a file, or a folder with all that it holds, if it exists."""
    if os.path.exists(path):
        below = (
            f"{folder}/{name}"
            for folder, folders, files in os.walk(path)
            for name in folders + files
        )
        flush([path, os.path.dirname(path), *filter(os.path.exists, below)])

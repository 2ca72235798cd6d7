"""Let jobs that change one store take turns wherever their parts of it overlap.

A job writes its claim, and then reads the others'. Of two that overlap, at least one therefore sees
the other. This needs neither locks nor conditional writes, so it works between hosts anywhere.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from draster._errors import UnreachableError
from draster._io.folder import Folder
from draster._io.local import LocalFolder
from draster._io.publishing import lease
from draster._io.publishing.staging import LOCK
from draster._regions.box import Box

# By path in the store: a box of that array, or None for all that lies at or below the path.
Parts = Mapping[str, Box | None]
METADATA: Parts = {"/metadata": None}  # no path begins with "/", so this overlaps only itself

_BEAT = ".beat"  # of a file beside the claim, which is never rewritten lest a listing miss it
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
_ATTEMPTS = 20
_given_up: set[str] = set()  # claims of this process, which an outage may have left in place


class Claim:
    """Holds parts of a store. Its job has the lock in `work`, so no other run of it is alive."""

    def __init__(self, folder: Folder, parts: Parts, work: Folder) -> None:
        lock = work.locate(LOCK)
        self._folder = folder
        if isinstance(work, LocalFolder):  # a claim means nothing after a power cut
            self._folder = LocalFolder(folder.location, sync=False, temp=work.temp)
        self._parts = parts
        self._job = hashlib.sha256(os.fsencode(lock)).hexdigest()[:16]
        self._name = f"{self._job}-{os.urandom(8).hex()}"
        self._holder = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "user": os.getuid(),
            "pid_space": lease.pid_space(),
            "started": _started(os.getpid()),
            "lock": lock,
        }
        self._others: dict[str, Any] = {}
        self._beats: dict[str, tuple[object, float]] = {}  # the last, and when it was seen
        self._announced, self._ended = False, threading.Event()
        self._writing = threading.Lock()

    @contextlib.contextmanager
    def held(self, *, wait: bool = True, inside: Claim | None = None) -> Iterator[str | None]:
        """Yield None once the parts are ours. Without `wait`, yield who holds them instead."""
        threading.Thread(target=self._beat, name="draster-claim", daemon=True).start()
        try:
            yield self._take(wait, (self._name, inside._name) if inside else (self._name,))
        except UnreachableError:
            self._announced = False  # more requests would only delay the message
            raise
        finally:
            self.fall_silent()
            with contextlib.suppress(OSError):
                self._withdraw()
            if self._folder.remote:
                _given_up.add(self._name)

    def fall_silent(self) -> None:
        """Stop the heartbeat, which writes by way of the work folder."""
        with self._writing:
            self._ended.set()

    def is_held(self) -> bool:
        """Tell whether the claim still stands. Another run of the same job deletes it."""
        return self._folder.stat(self._name) is not None

    def _take(self, wait: bool, ours: tuple[str, ...]) -> str | None:
        pause = _FIRST_PAUSE_SECONDS
        self._announce()
        while (rivals := self._rivals(ours)) or not self._announced:
            if not wait and (alive := [name for name in rivals if self._seen_alive(name)]):
                return _holder(self._others[alive[0]])
            # The lowest name goes first, and the others step back so that it can.
            if rivals and min(rivals) < self._name:
                self._withdraw()
            elif not self._announced:
                self._announce()
                continue
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        return None

    def _announce(self) -> None:
        # The content differs each time, so that one who steps back and returns is seen to be alive.
        fields = {**self._holder, "parts": self._parts, "beat": os.urandom(8).hex()}
        data = json.dumps(fields).encode()
        with self._writing:
            self._announced = True
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    return self._folder.write(self._name, [data])
                except FileNotFoundError:  # a job that ended has removed the empty folders
                    if self._folder.remote or not attempts_left:
                        raise

    def _withdraw(self) -> None:
        with self._writing:
            if self._announced:
                self._announced = False
                self._remove(self._name)

    def _remove(self, name: str) -> None:
        self._folder.delete([name + _BEAT, name])

    def _beat(self) -> None:
        while not self._ended.wait(lease.RENEW_SECONDS):
            with self._writing, contextlib.suppress(OSError):  # the job reports an outage itself
                if self._announced and not self._ended.is_set() and self.is_held():
                    self._folder.write(self._name + _BEAT, [os.urandom(8)])

    def _rivals(self, ours: tuple[str, ...]) -> list[str]:
        """Return the claims that overlap ours, and delete those of jobs that have died."""
        folder, found = self._folder, []
        for name in folder.keys() if folder.remote else _names_in(folder.location):
            if name in ours or not _NAME.fullmatch(name):
                continue
            if name.startswith(self._job) or name in _given_up:  # we hold that job's lock
                self._remove(name)
            elif (other := self._read(name)) is None:
                continue
            elif self._is_here(other) and _started(other["pid"]) != other["started"]:
                self._remove(name)
            elif _overlap(self._parts, other["parts"]):
                elsewhere = not self._is_here(other)
                if not (elsewhere and self._is_silent(name)) or _is_locked(other["lock"]):
                    found.append(name)
                elif other["parts"] == METADATA:
                    self._remove(name)
                else:
                    # If it is only suspended, it will write old values over ours when it wakes.
                    raise BlockingIOError(
                        f"a job that shares chunks with this one ({_holder(other)}) has stopped "
                        "without ending: run that job again or, once you know that it is dead, "
                        f"delete {folder.locate(name)}"
                    )
        return found

    def _read(self, name: str) -> Any:
        if name not in self._others:
            with contextlib.suppress(ValueError):  # a power cut can leave it empty
                self._others[name] = json.loads(self._folder.read(name) or b"")
        return self._others.get(name)

    def _is_here(self, other: Mapping[str, Any]) -> bool:
        """Tell whether we can see the holder's process. Those of other users may be hidden."""
        same = all(other[key] == self._holder[key] for key in ("pid_space", "user"))
        return same and None not in (other["pid_space"], other["started"])

    def _is_silent(self, name: str) -> bool:
        """No clocks are compared: a claim is watched until it has not changed for long enough."""
        beat = self._folder.read(name), self._folder.read(name + _BEAT)
        now = time.monotonic()
        if self._beats.setdefault(name, (beat, now))[0] != beat:
            self._beats[name] = beat, now
            self._others[name]["beating"] = True
        return now - self._beats[name][1] > lease.EXPIRY_SECONDS

    def _seen_alive(self, name: str) -> bool:
        return self._is_here(self._others[name]) or "beating" in self._others[name]


def _holder(claim: Mapping[str, Any]) -> str:
    return "process {pid} on {host}".format_map(claim)


def _started(pid: int) -> str | None:
    """Return when a process began, which tells it from a later one, or None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *fields = file.read().rpartition(b")")[2].decode().split()
    except (OSError, ValueError):
        return None
    return None if state == "Z" else fields[18]


def _names_in(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def _overlap(ours: Parts, theirs: Mapping[str, Any]) -> bool:
    def covers(parts: Mapping[str, Any], path: str) -> bool:
        while path not in parts or parts[path] is not None:
            if not path or path.startswith("/"):
                return False
            path = path.rpartition("/")[0]
        return True

    if any(covers(ours, path) for path in theirs) or any(covers(theirs, path) for path in ours):
        return True
    pairs = [(box, Box(*theirs[path])) for path, box in ours.items() if box and path in theirs]
    return any(len(a.start) != len(b.start) or a.intersect(b).size for a, b in pairs)


def _is_locked(path: str) -> bool:
    """Tell whether a job holds its lock on a file system, as one that is suspended does."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

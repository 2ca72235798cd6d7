"""A lock in an object store: a file that its holder keeps renewing by conditional writes."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from draster._io.object_folder import ObjectFolder

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 20.0  # a file that stays unchanged this long has lost its holder


class Lease:
    """No clocks are compared: a rival watches the file, and takes it if it stops changing."""

    def __init__(self, folder: ObjectFolder, key: str) -> None:
        self.folder, self.key = folder, key
        self._holder = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pid_space": pid_space(),
            "job": uuid.uuid4().hex,
        }
        self._version: str | None = None
        self._writing = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> str | None:
        """Take the lock and return None, or return who holds it."""
        while not self._write(None):
            seen = self.folder.read_versioned(self.key)
            if seen is None:
                continue
            holder = _parse(seen[0])
            alive = self._is_alive(holder, seen[1])
            if not alive and self._write(seen[1]):
                break
            if self.folder.stat(self.key) is not None:
                return f"process {holder.get('pid')} on {holder.get('host')}"
        threading.Thread(target=self._keep, name="draster-lease", daemon=True).start()
        return None

    def _is_alive(self, holder: dict[str, Any], version: str) -> bool:
        if holder.get("job") in _abandoned:
            return False
        space = self._holder["pid_space"]
        if space and holder.get("pid_space") == space and not _is_running(holder["pid"]):
            return False
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            seen = self.folder.read_versioned(self.key)
            if seen is None or seen[1] != version:
                return True
        return False

    def _write(self, version: str | None) -> bool:
        # The content differs each time, since S3's version of a file is a hash of it.
        data = json.dumps({**self._holder, "beat": uuid.uuid4().hex}).encode()
        written = self.folder.write_if(self.key, data, version)
        if written is None:
            # A write whose answer was lost has changed the version, but not the holder.
            seen = self.folder.read_versioned(self.key)
            if seen and _parse(seen[0]).get("job") == self._holder["job"]:
                written = seen[1]
        self._version = written
        return written is not None

    def renew(self) -> bool:
        """Extend the lease. Return False if it has been released or taken over."""
        with self._writing:
            held = self._version is not None and not self._released.is_set()
            return held and self._write(self._version)

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # the job's own requests report an outage
                self.renew()

    def abandon(self) -> None:
        """Stop renewing. A later job in this process may take over at once."""
        self._released.set()
        _abandoned.add(self._holder["job"])

    def release(self) -> None:
        try:
            if self.renew():
                self._released.set()
                with self._writing:
                    self.folder.delete([self.key])
        finally:
            self.abandon()


_abandoned: set[Any] = set()


def _parse(data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {}


def pid_space() -> str | None:
    """Return a name that is equal for processes that share their process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return psutil.pid_exists(pid)

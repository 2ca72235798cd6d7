"""Put into a worker, this logs each slab as it is written, and can slow, hold or fail it."""

import os
import time

from draster.scheduling.running import task

_write = task.Workspace.write


def watch(log, seconds=0.0, fail_at=None):
    def write(workspace, parts):
        ((sweep, box),) = parts
        if box.start == fail_at:
            raise OSError("the disk is on fire")
        written = _write(workspace, parts)
        time.sleep(seconds)
        wait_until(lambda: not os.path.exists(f"{log}.hold-{os.getpid()}"))
        with open(log, "a") as file:
            print(os.getpid(), bool(sweep.intermediate), *box.start, file=file)
        return written

    task.Workspace.write = write


def unwatch():
    task.Workspace.write = _write


def logged(log):
    """For each write: the process, and which slab of which pass."""
    lines = log.read_text().splitlines() if log.exists() else []
    return [(int(pid), tuple(slab)) for pid, *slab in map(str.split, lines)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


def dask_setup(worker):
    """For `dask worker --preload`."""
    watch(os.environ["WATCH_LOG"], float(os.environ["WATCH_SECONDS"]))

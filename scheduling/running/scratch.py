"""Name a job's scratch folder, and remove it."""

from __future__ import annotations

import contextlib
import os
import posixpath
import socket

from draster._io.folder import Folder
from draster._io.local import nearest_existing
from draster._io.opening import open_folder
from draster._io.publishing.ownership import check_scratch_folder
from draster._io.publishing.staging import WORK_SUFFIX
from draster._storage.source import digest
from draster.scheduling.running.journal import Journal


def scratch_folder(work: Folder, shared: Folder | None) -> Folder:
    """Return the job's own: in its work folder, or in a folder that other jobs may share."""
    if shared is None:
        return work.child("scratch")
    if work.remote:
        return shared.child(_prefix(work))
    with contextlib.suppress(OSError, ValueError):  # the job reports these when it runs
        if (earlier := Journal.load(work)) and _is_ours(earlier.scratch, work):
            return shared.child(posixpath.basename(earlier.scratch))
    # On another machine, or in another container, the same path may be another target.
    where = socket.gethostname(), os.stat(nearest_existing(work.split()[0].location)).st_ino
    return shared.child(f"{_prefix(work)}-{digest(where)[:8]}")


def remove_scratch(folder: Folder) -> None:
    with contextlib.suppress(FileExistsError):  # someone has put a file there meanwhile
        check_scratch_folder(folder)
        folder.remove()


def remove_earlier_scratch(location: str, work: Folder) -> None:
    """Remove the local folder that a journal names, if it is named as this job's would be."""
    if os.path.isabs(location) and _is_ours(location, work):
        remove_scratch(open_folder(location))


def _is_ours(location: str, work: Folder) -> bool:
    return posixpath.basename(location).startswith(_prefix(work))


def _prefix(work: Folder) -> str:
    """The regions of one target each have a work folder, so that tells them apart."""
    return f"draster-scratch-{digest(work.location.removesuffix(WORK_SUFFIX))[:16]}"

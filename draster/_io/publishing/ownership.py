"""Tell the folders that a job made from folders of the same name that hold a user's files."""

from __future__ import annotations

import os
import re

from draster._io.folder import Folder

# What file managers, NFS and interrupted writers leave behind. Nobody misses these.
LITTER = (
    r"(.*/)?(\.DS_Store|Thumbs\.db|\._[^/]*|\.nfs[0-9a-f]+"
    r"|[^/]*\.(draster-temp|__lock|[0-9a-f]{32}\.partial))"
)
_SCRATCH = r"(\d+/[\d.]+|probe/[0-9a-f]+)"
_RECORDS = r"lock|claimed|(journal|sealed)\.json|done/\d+\.\d+(\.shared)?|probe/[0-9a-f]+"


def check_work_folder(work: Folder, name: str) -> None:
    """Raise `FileExistsError` unless `work` is absent, empty, or left by a job on `name`."""
    stem = re.escape(name.partition(".")[0])  # a checkpoint's shards are named after it
    ours = f"{_RECORDS}|scratch/{_SCRATCH}|(new|swap|old)/{stem}.*"
    # A job's first file is its lock. An object store's lease goes when the job stops.
    begun = work.remote or work.stat("lock") or work.read("journal.json", 0, 10) == b'{"version"'
    _check(work, ours if begun else "lock", "work folder")


def check_scratch_folder(scratch: Folder) -> None:
    """Raise `FileExistsError` unless `scratch` is absent or holds only intermediates."""
    _check(scratch, _SCRATCH, "scratch folder")


def _check(folder: Folder, ours: str, what: str) -> None:
    path, pattern = folder.location, re.compile(f"{ours}|{LITTER}", re.DOTALL)
    problem = None
    if not folder.remote and os.path.lexists(path):
        if os.path.islink(path) or not os.path.isdir(path):
            problem = "is a link" if os.path.islink(path) else "is a file"
        elif links := [n for n in folder.subfolders() if os.path.islink(folder.locate(n))]:
            problem = f"holds the link {links[0]!r}"
    foreign = (f"holds {key!r}" for key, _ in folder.scan() if not pattern.fullmatch(key))
    if problem := problem or next(foreign, None):
        raise FileExistsError(
            f"{path} would be this job's {what}, but it {problem}, which draster did not make: "
            "move that away, or choose another target"
        )

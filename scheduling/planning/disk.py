"""Check that a job has enough room for its files, and in the right place."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection, Mapping, Sequence

from draster._io.folder import Folder
from draster._sizes import format_size
from draster.scheduling.planning.passes import Pass


def scratch_bytes(passes: Sequence[Pass], *, raw_only: bool = False) -> int:
    """Return the most that is spilled at once. A spill lives until its last reader ends."""
    held = [0] * len(passes)
    for number, pass_ in enumerate(passes):
        if pass_.intermediate and not (raw_only and pass_.intermediate.compressed):
            for during in range(number - pass_.early, number + pass_.reader + 1):
                held[during] += pass_.written_bytes
    return max(held, default=0)


def check_outside(scratch: Folder, locations: Collection[str]) -> None:
    """Raise `ValueError` if scratch files would become part of a source or of the target."""
    real = str if scratch.remote else os.path.realpath
    inner = real(scratch.location)
    for location in locations:
        if inner.startswith(f"{real(location)}/"):
            raise ValueError(
                f"the scratch folder {os.path.dirname(scratch.location)} lies inside {location}: "
                "choose one outside the sources and the target"
            )


def check_space(
    passes: Sequence[Pass], done: Mapping[int, Collection[int]], target: Folder, scratch: Folder
) -> None:
    """Raise `OSError` if a job is sure to fill a disk. How well data compresses is not known."""
    for_target, for_scratch = 0, scratch_bytes(passes, raw_only=True)
    for number, pass_ in enumerate(passes):
        written = pass_.bytes_in(done[number]) if number in done else 0
        if pass_.intermediate:
            for_scratch = max(0, for_scratch - written)
        elif pass_.sink.takes_full_size:
            for_target += pass_.expr.nbytes - written
    needs = [(target, for_target, "the target"), (scratch, for_scratch, "scratch files")]
    if for_scratch and for_target and target.file_system() == scratch.file_system():
        needs = [(target, for_target + for_scratch, "the target and scratch files")]
    for folder, nbytes, what in needs:
        free = folder.free_bytes() if nbytes else None
        if free is not None and free < nbytes:
            raise OSError(
                errno.ENOSPC,
                f"too little disk space at {folder.location}: {format_size(nbytes)} is needed "
                f"for {what}, and {format_size(free)} is free",
            )

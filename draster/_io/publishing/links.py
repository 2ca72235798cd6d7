"""Find where symbolic links lead, so that no job changes what a source needs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_MAX_HOPS = 40  # Linux gives up here too


def links_below(folder: str) -> Iterator[str]:
    """Yield each symbolic link in or below a folder, and in the folders that those lead to."""
    pending, followed = [folder], set()
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path
                    if (real := os.path.realpath(entry.path)) not in followed:
                        followed.add(real)
                        pending.append(real)
                elif entry.is_dir():
                    pending.append(entry.path)


def hops(path: str) -> list[str]:
    """List the links that opening an absolute path goes through, and last the real path."""
    found: list[str] = []
    reached, parts = "/", path.split("/")[::-1]
    while parts:
        step = os.path.normpath(os.path.join(reached, parts.pop()))
        if len(found) < _MAX_HOPS and os.path.islink(step):
            found.append(step)
            parts += (destination := os.readlink(step)).split("/")[::-1]
            step = "/" if os.path.isabs(destination) else reached
        reached = step
    return [*found, reached]

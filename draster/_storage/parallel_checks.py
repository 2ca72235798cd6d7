"""Check many sources at once, so that remote requests overlap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from draster._storage.source import Source

T = TypeVar("T")

_IN_FLIGHT = 16


def ask_each(sources: Sequence[Source], question: Callable[[Source], T]) -> list[T]:
    """Return `question(source)` for each source, in order."""
    # A joined source asks its members together itself, and one without files reads its values.
    remote = [source for source in sources if source.remote and source.locations]
    remote = [source for source in remote if not source.members]
    answers: dict[Source, T] = {}
    if len(remote) > 1:
        with ThreadPoolExecutor(_IN_FLIGHT, "draster-asking") as pool:
            answers = dict(zip(remote, pool.map(question, remote), strict=True))
    return [answers[source] if source in answers else question(source) for source in sources]

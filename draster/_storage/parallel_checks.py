"""Check many sources at once, so that remote requests overlap."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from draster._storage.raw import RawSource
from draster._storage.source import Source

T = TypeVar("T")
S = TypeVar("S")

_IN_FLIGHT = 16


def overlapped(function: Callable[[S], T], items: Sequence[S], *, remote: bool) -> list[T]:
    """Return `function(item)` for each item, in order: many at once if they wait for a network."""
    if not remote or len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_IN_FLIGHT, "draster-asking") as pool:
        return list(pool.map(function, items))


def ask_each(sources: Sequence[Source], question: Callable[[Source], T]) -> list[T]:
    """Return `question(source)` for each source, in order."""
    # A joined source asks its members together itself, and one without files reads its values.
    remote = [source for source in sources if source.remote and source.locations]
    remote = [source for source in remote if not source.members]
    answers = dict(zip(remote, overlapped(question, remote, remote=True), strict=True))
    return [answers[source] if source in answers else question(source) for source in sources]


def one_for_each_file(sources: Iterable[Source]) -> list[Source]:
    """Return the sources, less those that cannot change without one of the others noticing."""
    return list({_watched(source): source for source in sources}.values())


def _watched(source: Source) -> object:
    return (source.label, source.opened) if type(source) is RawSource and source.opened else source


def stored_fingerprints(sources: Sequence[Source]) -> dict[Source, str]:
    """Return each source's fingerprint, with one look at a file that holds many of them."""
    sources = list(dict.fromkeys([one for source in sources for one in (*source.inputs, source)]))
    asked = one_for_each_file([source for source in sources if not source.inputs])
    found = dict(zip(asked, ask_each(asked, lambda source: source.fingerprint()), strict=True))
    for source in sources:
        if source.inputs:
            found[source] = source.fingerprint_given(found)
        elif source not in found:
            assert isinstance(source, RawSource) and source.opened
            found[source] = source.fingerprint_at(source.opened)
    return found

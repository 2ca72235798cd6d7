"""What a job reads: the files that it must not touch, and whether they have changed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from draster._expr import tree
from draster._expr.nodes import Expr
from draster._formats.reached import protected, stamp
from draster._io.store_identity import real_location
from draster._io.stores import StoreLocation
from draster._storage.converted import fingerprints, innermost
from draster._storage.parallel_checks import one_for_each_file
from draster._storage.source import Source, StaleSourceError, digest


class JobSources:
    def __init__(self, exprs: Sequence[Expr]) -> None:
        self._exprs = exprs
        self.all = [source for expr in exprs for source in tree.sources(expr)]
        self.stored: list[Source] = list(dict.fromkeys(map(innermost, self.all)))  # without casts

    @functools.cached_property
    def _opened(self) -> set[str]:
        opened = {node.metadata.opened_files for expr in self._exprs for node in tree.walk(expr)}
        return set().union(*opened, *{source.locations for source in self.stored})

    def locations(self, replaced: str | None) -> set[str]:
        """Return the paths and URLs to protect from a job that replaces the given target."""
        found = self._opened.union(*[protected(s, replaced) for s in self.stored if s.reached()])
        return found.union([real_location(location) for location in found if "://" in location])


class SourceState:
    """The sources as they are when this is made. Raises if one cannot be reached."""

    def __init__(self, sources: JobSources) -> None:
        self._sources = sources
        self._fingerprints, self._stamps = fingerprints(sources.all), self._read_stamps()
        stamps = [self._stamps] if self._stamps else []
        self.digest = digest(self._fingerprints, *stamps)

    def _read_stamps(self) -> dict[str, str]:
        """Return the state of each file that another library reads for a source."""
        paths = {path for source in self._sources.stored for path in source.reached()}
        # A store object has another name in each process, so a rerun could not compare it.
        return {path: stamp(path) for path in sorted(paths) if not isinstance(path, StoreLocation)}

    def matches(self, recorded: str) -> bool:
        """Tell whether a journal's digest is of this state, as this release or 0.1 takes it."""
        if recorded in (self.digest, digest(self._fingerprints)):
            return True
        first = {source: source.first_fingerprint() for source in self._sources.stored}
        if not any(first.values()):
            return False
        known = {source: found or source.fingerprint() for source, found in first.items()}
        return recorded == digest(fingerprints(self._sources.all, known))

    def has_own_dask_arrays(self) -> bool:
        """Tell whether a source is computed from a dask array that draster made."""
        read: list[Any] = [source for source in self._sources.stored if source.kind == "dask"]
        return any(str(name).startswith("draster-") for s in read for name in s.array.dask.layers)

    def first_changed(self) -> str | None:
        """Return the name of a source that has changed since, if there is one."""
        before = dict(zip(self._sources.all, self._fingerprints, strict=True))
        stored = [source for source in one_for_each_file(before) if source.locations]
        try:
            pairs = zip(stored, fingerprints(stored), strict=True)
            changed = [source.label for source, now in pairs if now != before[source]]
            changed += [p for p, now in self._read_stamps().items() if now != self._stamps[p]]
        except StaleSourceError as error:
            return error.location
        return changed[0] if changed else None

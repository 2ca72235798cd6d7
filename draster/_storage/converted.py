"""A source whose values change dtype as they are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._regions.box import Box, ceil_div
from draster._storage.parallel_checks import ask_each
from draster._storage.source import Source, Traffic, digest


class ConvertedSource(Source):
    """`inner`, cast as by `astype`. Subclasses override `convert` for other elementwise maps."""

    def __init__(self, inner: Source, dtype: np.dtype[Any]) -> None:
        self.inner = inner
        self.dtype = dtype
        self.label, self.shape, self.chunks = inner.label, inner.shape, inner.chunks
        self.ranged, self.compressed, self.remote = inner.ranged, inner.compressed, inner.remote
        self.locations, self.device, self.kind = inner.locations, inner.device, inner.kind

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        # A block may hold values that the result leaves out, so their NaNs must not warn.
        with np.errstate(all="ignore"):
            np.copyto(out, values, casting="unsafe")

    def read(self, box: Box, out: np.ndarray) -> None:
        values = np.empty(box.shape, self.inner.dtype)
        self.inner.read(box, values)
        self.convert(values, out)

    def fingerprint(self) -> str:
        return fingerprints([self])[0]

    def signature(self) -> Any:
        """What sets this conversion apart from others, with the same `repr` in every process."""
        return self.dtype

    def check_current(self) -> None:
        self.inner.check_current()

    def probe(self) -> None:
        self.inner.probe()

    def overhead_bytes(self, box_bytes: int) -> int:
        inner_bytes = ceil_div(box_bytes, max(1, self.dtype.itemsize)) * self.inner.dtype.itemsize
        return inner_bytes + self.inner.overhead_bytes(inner_bytes)

    def traffic(self, box: Box) -> Traffic:
        return self.inner.traffic(box)


def innermost(source: Source) -> Source:
    """The source under any casts and elementwise maps."""
    while isinstance(source, ConvertedSource):
        source = source.inner
    return source


def fingerprints(sources: Sequence[Source]) -> list[str]:
    """One for each. What several of them read is listed or hashed only once."""
    distinct = list(dict.fromkeys(map(innermost, sources)))
    stored = dict(zip(distinct, ask_each(distinct, lambda s: s.fingerprint()), strict=True))
    found = []
    for source in sources:
        conversions = []
        while isinstance(source, ConvertedSource):
            conversions.append(source.signature())
            source = source.inner
        found.append(digest(stored[source], conversions))
    return found

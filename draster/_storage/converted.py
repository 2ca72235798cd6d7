"""Apply an elementwise function, such as a cast, to a source's values as they are read."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from draster._kernels import kernels_for
from draster._kernels.cuda_plans.conversions import Conversion
from draster._regions.box import Box, ceil_div
from draster._storage.parallel_checks import stored_fingerprints
from draster._storage.source import Source, Traffic, digest


def cast(values: np.ndarray, out: np.ndarray) -> None:
    # A block may hold values that the result leaves out, so their NaNs must not warn.
    with np.errstate(all="ignore"):
        kernels_for("cpu").convert(out, values, threads=1)


class WrappingSource(Source):
    """Lies where `inner` does, in the same chunks, and costs the same to read."""

    def _wrap(self, inner: Source) -> None:
        self.inner = inner
        self.label, self.shape, self.chunks = inner.label, inner.shape, inner.chunks
        self.ranged, self.compressed, self.remote = inner.ranged, inner.compressed, inner.remote
        self.locations, self.device, self.kind = inner.locations, inner.device, inner.kind

    def check_current(self) -> None:
        self.inner.check_current()

    def probe(self) -> None:
        self.inner.probe()

    def traffic(self, box: Box) -> Traffic:
        return self.inner.traffic(box)


class ConvertedSource(WrappingSource):
    """Reads a block of `inner`, and converts it with `function(values, out, *args)`.

    `signature` identifies the conversion in a resume journal, so its `repr` must be the same in
    every process and release; a costly one can be given as a function. `function` may allocate
    `work_bytes` for each item, for up to `work_items` at a time. `kernel` does the same on a GPU.
    """

    def __init__(
        self,
        inner: Source,
        dtype: np.dtype[Any],
        function: Callable[..., None] = cast,
        args: tuple[Any, ...] = (),
        *,
        signature: Any = None,
        work_bytes: int = 0,
        work_items: int = sys.maxsize,
        kernel: Conversion | None = None,
    ) -> None:
        self.kernel = kernel
        self.dtype, self.function, self.args = dtype, function, args
        self._signature = dtype if signature is None else signature
        self._work_bytes, self._work_items = work_bytes, work_items
        self._wrap(inner)

    def with_inner(self, inner: Source) -> ConvertedSource:
        """Return the same conversion of another source."""
        twin = copy.copy(self)
        twin._wrap(inner)
        return twin

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        self.function(values, out, *self.args)

    def read(self, box: Box, out: np.ndarray) -> None:
        values = np.empty(box.shape, self.inner.dtype)
        self.inner.read(box, values)
        self.convert(values, out)

    def fingerprint(self) -> str:
        return fingerprints([self])[0]

    def signature(self) -> Any:
        return self._signature() if callable(self._signature) else self._signature

    def reached(self) -> tuple[str, ...]:
        # In a dask graph, it is only the conversion, and the graph holds what is read.
        return self.inner.reached() if hasattr(self, "inner") else ()

    def reference(self) -> Source:
        return self.with_inner(self.inner.reference())

    def overhead_bytes(self, box_bytes: int) -> int:
        items = ceil_div(box_bytes, max(1, self.dtype.itemsize))
        inner_bytes = items * self.inner.dtype.itemsize
        work_bytes = min(items, self._work_items) * self._work_bytes
        return inner_bytes + self.inner.overhead_bytes(inner_bytes) + work_bytes


def is_cast(source: Source) -> TypeGuard[ConvertedSource]:
    return isinstance(source, ConvertedSource) and source.function is cast


def innermost(source: Source) -> Source:
    """Return the source under any conversions."""
    while isinstance(source, ConvertedSource):
        source = source.inner
    return source


def fingerprints(sources: Sequence[Source], stored: dict[Source, str] | None = None) -> list[str]:
    """Return each source's fingerprint, listing or hashing what several share only once."""
    stored = stored or stored_fingerprints(list(map(innermost, sources)))
    found = []
    for source in sources:
        conversions = []
        while isinstance(source, ConvertedSource):
            conversions.append(source.signature())
            source = source.inner
        found.append(digest(stored[source], conversions))
    return found

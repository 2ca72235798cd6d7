"""Writing into a box of an existing Zarr array."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from draster._formats.zarr.reader import open_array, read_node
from draster._formats.zarr.sink import ZarrSink
from draster._formats.zarr.source import ZarrSource
from draster._io.folder import Folder, not_found
from draster._io.local import LocalFolder
from draster._regions.box import Box, Grid, ceil_div
from draster._storage.sink import Encoding, Sink, Writer
from draster._storage.source import Source, Traffic


def open_region(folder: Folder, work: Folder | None = None) -> tuple[ZarrSource, ZarrSink]:
    """Open an existing array, to read it and to replace whole chunks of it.

    With `work`, a folder on the same file system, temporary files are kept out of the array.
    """
    folder.check_writable()
    if isinstance(folder, LocalFolder) and work is not None:
        folder.temp = work.locate("temp")
    node = read_node(folder)
    if node is None and not folder.exists():
        raise not_found(folder.location)
    if node is None or not node.is_array:
        raise ValueError(f"a region needs an existing Zarr array, and {folder.location} is not one")
    source = open_array(folder, node)
    if source.metadata.encoding.get("text"):
        raise TypeError(f"cannot write a region of {folder.location}: its strings vary in length")
    return source, ZarrSink(folder, source.layout, new=False)


def region_writers(folder: Folder, work: Folder) -> tuple[Source, Callable[[Box], Writer]]:
    """Return an existing array, and a function that makes the writer for a box of it."""
    source, sink = open_region(folder, work)
    return source, functools.partial(RegionWriter, source, sink)


class RegionWriter(Writer):
    """Its one sink is `outer`: the region widened to whole chunks. There is nothing to publish."""

    entries = ()

    def __init__(self, source: ZarrSource, sink: ZarrSink, region: Box) -> None:
        self.region = region
        self.outer = Box(
            tuple([a - a % unit for a, unit in zip(region.start, sink.unit, strict=True)]),
            tuple(
                min(ceil_div(b, unit) * unit, extent)
                for b, unit, extent in zip(region.stop, sink.unit, sink.shape, strict=True)
            ),
        )
        self._source = source
        self.sinks = {"": _BoxSink(sink, self.outer)}

    def signature(self) -> Any:
        source = self._source
        # An array that was made anew lacks the slabs that an earlier run wrote.
        made = source.marker and source.folder.require(source.marker)
        return {"region": self.region, "shape": source.shape, "chunks": source.chunks, "made": made}

    def encodings(self) -> Mapping[str, Encoding]:
        return {"": self._source.layout.encoding}

    def written(self) -> Mapping[str, Source]:
        return {"": self._source}


class _BoxSink(Sink):
    def __init__(self, sink: ZarrSink, box: Box) -> None:
        self._box = box
        self._sink, self._origin = sink, tuple(map(operator.neg, box.start))
        self.shape, self.dtype = box.shape, sink.dtype
        self.unit, self.remote = sink.unit, sink.remote
        self.takes_full_size = False  # its chunks may replace others

    def write(self, box: Box, data: np.ndarray) -> int:
        return self._sink.write(box.relative_to(self._origin), data)

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        return self._sink.lost_in(self._box, slabs, written)

    def overhead_bytes(self, box_bytes: int) -> int:
        return self._sink.overhead_bytes(box_bytes)

    def traffic(self, box: Box) -> Traffic:
        return self._sink.traffic(box.relative_to(self._origin))

"""Write into boxes of Zarr arrays that exist, which may grow to take them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import operator
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from draster._formats.in_place import InPlaceWriter
from draster._formats.zarr.commit import commit, finish_commit, is_committing, parsed
from draster._formats.zarr.enclosing import encoded, files_of, update_group_attrs
from draster._formats.zarr.existing import Existing
from draster._formats.zarr.nodes import Node
from draster._formats.zarr.patching import ShardPatcher
from draster._formats.zarr.rewriting import rewritten
from draster._formats.zarr.sink import ZarrSink
from draster._formats.zarr.source import ZarrSource
from draster._io.folder import Folder
from draster._io.local import Pending
from draster._io.publishing.shared import TargetChangedError, Turn
from draster._regions.box import Box, Grid, Shape, ceil_div
from draster._storage.metadata import Metadata
from draster._storage.sink import Encoding, Sink
from draster._storage.source import Source, Traffic, digest

_ENDLESS = 2**62


class Changeable(Existing):
    def writer(self, work: Folder) -> RegionWriter:
        return RegionWriter(self, work)


class RegionWriter(InPlaceWriter):
    """Replaces whole chunks where they are."""

    def __init__(self, store: Existing, work: Folder) -> None:
        self._store, self._work = store, work
        self.sinks: dict[str, _BoxSink] = {}
        self.parts = {}
        self._regions: dict[str, tuple[str, Box]] = {}  # for each sink, its array and what is new
        self._nodes: dict[str, Node] = {}  # as they are to be
        self._chunks: dict[str, bytes] = {}  # of the arrays that are rewritten whole
        self._copied: dict[str, str] = {}  # their fingerprints, as the plan read their values
        self._axes: dict[str, int] = {}  # along which the arrays grow
        self._pending = Pending()
        self._turn: Turn = contextlib.nullcontext
        self._record = f"append-{digest(store.path)[:16]}.json"

    def grow(self, name: str, axis: int, length: int, changes: Mapping[str, Any]) -> None:
        node, shape = self._store.nodes[name], list(self._store.arrays[name].shape)
        start = [0] * len(shape)
        start[axis], shape[axis] = shape[axis], length
        document = {**node.document, "shape": shape}
        attrs = {key: value for key, value in node.attrs.items() if key not in changes}
        attrs |= {key: value for key, value in changes.items() if value is not None}
        if "attributes" in document:
            document["attributes"] = attrs
        self._nodes[name], self._axes[name] = Node(node.marker, document, attrs), axis
        self._claim(name, Box(tuple(start), (_ENDLESS,) * len(shape)))

    def rewrite(
        self, name: str, axis: int, read: Callable[[], np.ndarray], metadata: Metadata
    ) -> None:
        source, key = self._store.arrays[name], self._store.key(name)
        # Noted before the values are read, or a region written in between would be lost.
        self.parts[key], self._copied[name] = None, source.fingerprint()
        # Where the caller commits, no reader sees the new chunk under the old metadata.
        self._nodes[name], chunks = rewritten(
            key, source.layout, axis, read(), metadata, rename=not source.folder.transactional
        )
        self._chunks |= {posixpath.join(key, chunk): data for chunk, data in chunks.items()}

    def add(self, name: str, region: Box, width: int) -> list[tuple[str, Source, Box]]:
        old, axis = self._store.arrays[name], self._axes.get(name)
        shape = tuple(self._nodes[name].document["shape"]) if axis is not None else old.shape
        patches = axis is not None and old.layout.sharding is not None
        outer = _widened(region, old.chunks if patches else old.layout.file_shape, shape)
        source = self._store.source(name, outer.intersect(Box.whole(old.shape)), width)
        layout = dataclasses.replace(source.layout, shape=shape)
        folder, boxes = self._store.writing(source.folder, self._work), [outer]
        sink = ZarrSink(folder, layout, new=False, name=name)
        if patches and axis is not None:
            sink = ShardPatcher(folder, layout, old.shape, axis)
            boxes = _cut_at_first_edge(outer, axis, sink.unit[axis])
        self._claim(name, outer)
        found: list[tuple[str, Source, Box]] = []
        for box in boxes:
            label = f"{name}//rest" if found else name
            self.sinks[label] = _BoxSink(sink, box, grows=axis is not None)
            self._regions[label] = name, region
            found.append((label, source, box))
        return found

    def _claim(self, name: str, box: Box) -> None:
        key, unit = self._store.key(name), self._store.arrays[name].layout.file_shape
        if known := self.parts.get(key):
            box = Box(
                tuple(map(min, known.start, box.start)), tuple(map(max, known.stop, box.stop))
            )
        self.parts[key] = _widened(box, unit, (_ENDLESS,) * len(unit))

    def folders(self) -> Iterator[str]:
        yield from (self._store.folder.locate(name) for name in self._nodes)
        for part in self.sinks.values():
            layout, folder = part.sink.layout, part.sink.folder
            spans = Grid(layout.shape, layout.file_shape).spans(part.box)
            rows = itertools.product(*spans[:-1], [0]) if layout.separator == "/" else [()]
            yield from (posixpath.dirname(folder.locate(layout.key(row))) for row in rows)

    def signature(self) -> Any:
        found: dict[str, Any] = {}
        for label, (name, region) in self._regions.items():
            old = self._store.arrays[name]
            # An array that was made anew lacks the slabs that an earlier run wrote.
            made = old.marker and old.folder.require(old.marker)
            found[label] = {
                "region": region,
                "shape": old.shape,
                "chunks": old.chunks,
                "made": made,
            }
        if list(found) == [""] and not self._nodes and self.options is None:
            return found[""]
        return [found, repr(self.options), {n: x.document["shape"] for n, x in self._nodes.items()}]

    def encodings(self) -> Mapping[str, Encoding]:
        return {label: part.sink.layout.encoding for label, part in self.sinks.items()}

    def written(self) -> Mapping[str, Source]:
        found = {}
        for label, (name, _) in self._regions.items():
            sink, old = self.sinks[label].sink, self._store.arrays[name]
            marker = old.marker if sink.shape == old.shape else None
            found[label] = ZarrSource(sink.folder, sink.layout, old.metadata, marker)
        return found

    def unfinished_append(self) -> dict[str, tuple[Shape, Shape]]:
        shapes = parsed(self._store.jobs.read(self._record))
        return {name: (tuple(old), tuple(new)) for name, (old, new) in shapes.items()}

    @contextlib.contextmanager
    def changing(self, turn: Turn, is_placed: Callable[[], bool]) -> Iterator[None]:
        store, self._turn = self._store, turn
        jobs = store.writing(store.jobs, self._work)
        if is_committing(jobs):
            with turn():
                finish_commit(store.writing(store.top, self._work), jobs)
        names = {*self._nodes, *[name for name, _ in self._regions.values()]}
        if not (store.is_current(names) and self._values_are_current() and is_placed()):
            raise TargetChangedError(store.folder.location)
        if self._nodes:
            self._remove_leftovers()
            shapes = {
                n: (store.arrays[n].shape, x.document["shape"]) for n, x in self._nodes.items()
            }
            if any(tuple(new) != old for old, new in shapes.values()):
                jobs.sync = self._work.sync
                jobs.write(self._record, [json.dumps(shapes).encode()])
        folders = {part.sink: part.sink.folder for part in self.sinks.values()}
        try:
            yield
        finally:  # a plan may be run again
            self._pending = Pending()
            for sink, folder in folders.items():
                sink.folder = folder
        if self._nodes:
            jobs.delete([self._record])

    def _values_are_current(self) -> bool:
        """Tell whether what the plan read still holds: rewritten arrays, and widths of strings."""
        store = self._store
        if any(store.arrays[name].fingerprint() != was for name, was in self._copied.items()):
            return False
        for label, (name, _) in self._regions.items():
            part = self.sinks[label]
            held = part.box.intersect(Box.whole(store.arrays[name].shape))
            if store.source(name, held).dtype.itemsize > part.dtype.itemsize:
                return False
        return True

    def _remove_leftovers(self) -> None:
        """Delete the files that a killed append wrote beyond where this one will end."""
        for name, (_, shape) in self.unfinished_append().items():
            if name not in self._axes or len(shape) != len(self._store.arrays[name].shape):
                continue
            source, axis = self._store.arrays[name], self._axes[name]
            unit = source.layout.file_shape
            spans = list(map(range, Grid(shape, unit).counts))
            spans[axis] = spans[axis][
                ceil_div(self._nodes[name].document["shape"][axis], unit[axis]) :
            ]
            source.folder.delete(map(source.layout.key, itertools.product(*spans)))

    def hold_writes(self) -> None:
        for part in self.sinks.values():
            part.sink.folder = self._pending.holding(part.sink.folder)

    def seal(self) -> None:
        if not self._nodes:
            return self._pending.place()
        store = self._store
        attrs: dict[str, bytes] = {}
        documents: dict[str, bytes] = {}
        for name, node in self._nodes.items():
            old = files_of(store.key(name), store.nodes[name])
            for key, document in files_of(store.key(name), node).items():
                if (data := encoded(document)) != encoded(old[key]):
                    (attrs if key.endswith(".zattrs") else documents)[key] = data
        nodes = {store.key(name): node for name, node in self._nodes.items()}
        top, jobs = (store.writing(folder, self._work) for folder in (store.top, store.jobs))
        # What was once a scalar has left its chunk, "c", where a folder is needed.
        top.delete(filter(top.stat, set(map(posixpath.dirname, self._chunks)) - {""}))
        with self._turn():
            commit(top, jobs, [self._chunks, attrs, documents], nodes, self._pending)
            if self.attrs:
                update_group_attrs(top, store.path, self.attrs)


def _widened(box: Box, unit: Shape, shape: Shape) -> Box:
    return Box(
        tuple([a - a % u for a, u in zip(box.start, unit, strict=True)]),
        tuple([min(ceil_div(b, u) * u, n) for b, u, n in zip(box.stop, unit, shape, strict=True)]),
    )


def _cut_at_first_edge(box: Box, axis: int, unit: int) -> list[Box]:
    """Slabs count from their sink's corner, so a sink that starts inside a shard ends with it."""
    edge = ceil_div(box.start[axis], unit) * unit
    if not box.start[axis] < edge < box.stop[axis]:
        return [box]
    start, stop = ((*corner[:axis], edge, *corner[axis + 1 :]) for corner in box)
    return [Box(box.start, stop), Box(start, box.stop)]


class _BoxSink(Sink):
    """Writes one box of an array, as if it were an array of its own."""

    def __init__(self, sink: ZarrSink, box: Box, *, grows: bool) -> None:
        self.sink, self.box = sink, box
        self._origin = tuple(map(operator.neg, box.start))
        self.shape, self.dtype = box.shape, sink.dtype
        self.unit, self.remote = sink.unit, sink.remote
        if grows:  # else a task would be planned for a whole shard's worth of memory
            self.unit = tuple(map(min, sink.unit, box.shape))
        self.takes_full_size = False  # its chunks may replace others

    def write(self, box: Box, data: np.ndarray) -> int:
        return self.sink.write(box.relative_to(self._origin), data)

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        return self.sink.lost_in(self.box, slabs, written)

    def overhead_bytes(self, box_bytes: int) -> int:
        return self.sink.overhead_bytes(box_bytes)

    def traffic(self, box: Box) -> Traffic:
        return self.sink.traffic(box.relative_to(self._origin))

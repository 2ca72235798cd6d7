"""A row-major array that lies uncompressed at some offset of one file."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._io import flushing, ranges
from draster._io.buffers import as_bytes
from draster._io.folder import Folder, Stat, naming
from draster._io.local import ABSENT, make_folders
from draster._io.runs import Runs, byte_offset, find_runs, transfer
from draster._limits import MAX_ELEMENTS, MAX_RANK
from draster._regions.box import Box, Grid, Shape, c_strides
from draster._storage.metadata import Metadata
from draster._storage.sink import Sink
from draster._storage.source import Source, StaleSourceError, Traffic, digest_of_repr

# A short run gets small pages in the page cache, which costs as much as writing this many more
# bytes. Set by W2 of benchmarks/out_of_core.py.
_RUN_COST_BYTES = 48 * 2**10
_LONG_RUN_BYTES = 2**20
_LONG_LONE_RUN_BYTES = 2**17  # a slab that is one run shares only its two ends


def checked_shape(shape: Any, label: str) -> Shape:
    """Return the shape that a header states. Raises `ValueError` if it is invalid or too large."""
    if not isinstance(shape, (list, tuple)) or not all(
        (type(n) is int or isinstance(n, np.integer)) and n >= 0 for n in shape
    ):
        raise ValueError(f"{label} is corrupt: {shape!r:.80} is not a shape")
    if len(shape) > MAX_RANK:
        raise ValueError(f"{label} has {len(shape)} axes; the limit is {MAX_RANK}")
    shape = tuple(map(int, shape))
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"{label} has the shape {shape!r:.200}; the limit is 2**62 items")
    return shape


def check_byte_writes(folder: Folder, name: str) -> None:
    """Raise `ValueError` for a single-file target in an object store."""
    if folder.remote:
        raise ValueError(
            f"cannot write {name} to an object store, which takes only whole files: "
            "store it as .zarr, or write it locally and upload it"
        )


@functools.lru_cache(256)
def _spelled(
    label: str, stat: Stat, shape: Shape, axes: Shape | None, dtype: np.dtype[Any], identity: int
) -> tuple[str, str]:
    """Return a fingerprint's text before and after the offset, which many arrays share.

    Equal dtypes can be spelled differently, so their `identity` tells them apart.
    """
    return f"({label!r}, {stat!r}, ", f", {shape!r}, {dtype!r}, {axes!r})"


class RawSource(Source):
    """An array in one file. Give the file's `size_bytes`, if known, to save a request."""

    ranged = True
    opened: Stat | None = None  # the file's, if its header gave the offset, shape and dtype
    library: Callable[[], Source] | None = None  # opens the same array through the format's library
    check: Callable[[int, np.ndarray], None] | None = None  # sees each run read, with its offset
    _whole: RawSource | None = None  # the array as it was opened, if this is a reshape of it

    def __init__(
        self,
        folder: Folder,
        key: str,
        offset: int,
        shape: Shape,
        dtype: np.dtype[Any],
        *,
        axes: Shape | None = None,
        size_bytes: int | None = None,
    ) -> None:
        self.folder, self.key, self.offset = folder, key, int(offset)
        self.label = folder.locate(key)
        self.locations = (self.label,)
        self.remote = folder.remote
        self.dtype = np.dtype(dtype)
        self.axes = axes
        self._set_shape(checked_shape(shape, self.label))
        self._check_size(folder.require(key).size_bytes if size_bytes is None else size_bytes)

    def _set_shape(self, shape: Shape) -> None:
        self.shape = shape
        self.chunks = tuple([max(n, 1) for n in shape])
        self.strides = c_strides(shape, self.dtype.itemsize)

    def _check_size(self, size_bytes: int) -> None:
        needed_bytes = self.offset + math.prod(self.shape) * self.dtype.itemsize
        if self.offset < 0 or size_bytes < needed_bytes:
            raise ValueError(
                f"{self.label} is truncated: it has {size_bytes:,} bytes, "
                f"and {self.dtype} of shape {self.shape} needs {needed_bytes:,}"
            )

    def read(self, box: Box, out: np.ndarray) -> None:
        if out.nbytes:
            offset = self.offset + byte_offset(box, self.strides)
            read = ranges.RangeRead(self.key, offset, self.strides, out)
            ranges.read_all_ranges(self.folder, [read], out.nbytes)
            if self.check and self._is_one_run(box):
                self.check(offset, as_bytes(out))

    def _is_one_run(self, box: Box) -> bool:
        return not find_runs(box.shape, self.strides, self.dtype.itemsize, 0, 0).counts

    def runs(self, box: Box) -> list[tuple[str, int, Box]] | None:
        if self.remote or self.check or not self._is_one_run(box):
            return None
        return [(self.folder.locate(self.key), self.offset + byte_offset(box, self.strides), box)]

    def _current_stat(self) -> Stat:
        stat = self.folder.require(self.key)
        if self.opened not in (None, stat):
            raise StaleSourceError(self.label)
        return stat

    def check_current(self) -> None:
        self._current_stat()

    def layout_token(self) -> object:
        whole = self._whole or self
        return whole.offset, whole.shape, whole.dtype, whole.axes

    def reference(self) -> Source:
        """Return the library's reader. It has the shape that the file states, even if reshaped."""
        return self.library() if self.library else self

    def fingerprint(self) -> str:
        return self.fingerprint_at(self._current_stat())

    def fingerprint_at(self, stat: Stat) -> str:
        """Return the fingerprint that it has while its file is in this state."""
        before, after = _spelled(
            self.label, stat, self.shape, self.axes, self.dtype, id(self.dtype)
        )
        return digest_of_repr(f"{before}{self.offset!r}{after}")

    def probe(self) -> None:
        self._check_size(self.folder.require(self.key).size_bytes)

    def overhead_bytes(self, box_bytes: int) -> int:
        return ranges.read_overhead_bytes(self.folder, box_bytes, self.dtype.itemsize)

    def traffic(self, box: Box) -> Traffic:
        return ranges.read_traffic(self.folder, box.shape, self.strides, self.dtype.itemsize)

    def at(self, offset: int, size_bytes: int) -> RawSource:
        """Return an array like this one elsewhere in its file. Raise `ValueError` past the end."""
        source = object.__new__(type(self))
        source.__dict__ = vars(self).copy()  # as `copy.copy` does, in a fifth of the time
        source.offset = offset
        source._check_size(size_bytes)
        return source

    def reshaped(self, shape: Shape) -> Source:
        source = copy.copy(self)
        source._set_shape(tuple(shape))
        source.metadata, source.axes, source._whole = Metadata(), None, self._whole or self
        return source


class RawSink(Sink):
    """Writes into a file that `allocate` has made."""

    def __init__(
        self, folder: Folder, key: str, offset: int, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        check_byte_writes(folder, key)
        self.folder, self.key = folder, key
        self.path, self.sync, self.offset = folder.locate(key), folder.sync, offset
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.unit = (1,) * len(shape)
        self.nbytes = math.prod(shape) * self.dtype.itemsize

    @functools.cached_property
    def strides(self) -> Shape:
        return c_strides(self.shape, self.dtype.itemsize)

    def _runs(self, box: Box) -> Runs:
        offset = self.offset + byte_offset(box, self.strides)
        return find_runs(box.shape, self.strides, self.dtype.itemsize, offset, 0)

    def write(self, box: Box, data: np.ndarray) -> None:
        if data.nbytes:
            _write_runs(self.path, self._runs(box), as_bytes(data), self.sync)

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        return set() if intact([self]) else set(written)

    def overhead_bytes(self, box_bytes: int) -> int:
        return 0

    def traffic(self, box: Box) -> Traffic:
        runs = self._runs(box)
        return Traffic(runs.total_bytes + runs.number * _RUN_COST_BYTES, runs.number)


def intact(sinks: Iterable[Sink]) -> set[Sink]:
    """Return the raw sinks whose files are there and long enough, with one look at each file."""
    raw = [sink for sink in sinks if isinstance(sink, RawSink)]
    sizes = dict.fromkeys([sink.path for sink in raw], -1)
    for path in sizes:
        with contextlib.suppress(*ABSENT):
            sizes[path] = os.stat(path).st_size
    return {sink for sink in raw if sink.offset + sink.nbytes <= sizes[sink.path]}


class Run(NamedTuple):
    """Adjacent bytes of a source's file."""

    source: RawSource
    offset: int
    nbytes: int


def copy_whole(arrays: Sequence[tuple[Sequence[Run], RawSink]], buffer: np.ndarray) -> None:
    """Copy whole arrays through bytes that hold them all. Neighbours in a file move together."""
    runs = [run for own, _ in arrays for run in own]
    places, sizes = [(r.source.label, r.offset) for r in runs], [r.nbytes for r in runs]
    for first, offset, part in _joined(places, sizes, buffer):
        source = runs[first].source
        read = ranges.RangeRead(source.key, offset, (1,), part)
        ranges.read_all_ranges(source.folder, [read], part.nbytes)
    for run, stop in zip(runs, itertools.accumulate(sizes), strict=True):
        if run.source.check:
            run.source.check(run.offset, buffer[stop - run.nbytes : stop])
    sizes = [sink.nbytes for _, sink in arrays]
    for first, offset, part in _joined([(s.path, s.offset) for _, s in arrays], sizes, buffer):
        sink = arrays[first][1]
        _write_runs(sink.path, Runs(offset, part.nbytes, (), ()), part, sink.sync)


def _joined(
    places: Sequence[tuple[str, int]], sizes: Sequence[int], buffer: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield for each run of adjacent arrays its first one's number, its offset and its bytes."""
    ends = [(path, offset + size) for (path, offset), size in zip(places, sizes, strict=True)]
    firsts = [0, *itertools.compress(itertools.count(1), map(operator.ne, ends, places[1:]))]
    edges = [0, *itertools.accumulate(sizes)]
    for first, after in itertools.pairwise([*firsts, len(sizes)]):
        yield first, places[first][1], buffer[edges[first] : edges[after]]


def allocate(folder: Folder, key: str, size_bytes: int) -> None:
    """Make a local file of `size_bytes` for raw sinks, keeping what it already holds."""
    path = folder.locate(key)
    changed = make_folders(os.path.dirname(path))
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        with naming(path):
            os.ftruncate(fd, size_bytes)
    finally:
        os.close(fd)
    if folder.sync:
        flushing.flush([path, os.path.dirname(path), *changed])


def write_at(folder: Folder, key: str, offset: int, data: bytes) -> None:
    """Write a header into a file that `allocate` has made."""
    runs = Runs(offset, len(data), (), ())
    _write_runs(folder.locate(key), runs, np.frombuffer(data, np.uint8), folder.sync)


def _reserve(fd: int, runs: Runs) -> None:
    """Give runs their blocks at once, which is faster than page by page. A write reports errors."""
    # Not `os.posix_fallocate`, which writes to every block where the file system lacks the call.
    if fallocate := flushing.libc_function("fallocate"):
        for offset in runs.offsets():
            fallocate(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(runs.run_bytes))


def _write_runs(path: str, runs: Runs, data: np.ndarray, sync: bool) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        with naming(path):
            if runs.run_bytes >= _LONG_RUN_BYTES:
                _reserve(fd, runs)
            if not transfer(fd, runs, data, write=True):
                raise OSError(f"{path} takes no more data")
            # Short runs share their pages with other slabs, which would write them again.
            if sync and runs.run_bytes >= (
                _LONG_RUN_BYTES if runs.counts else _LONG_LONE_RUN_BYTES
            ):
                for offset in runs.offsets():
                    flushing.start_writing(fd, offset, runs.run_bytes)
            if sync and flushing.is_due(path):
                os.fsync(fd)
    finally:
        os.close(fd)

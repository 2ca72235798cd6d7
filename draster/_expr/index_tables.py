"""Give the indices of a large `Take` a few at a time, in place of a table of the result's size."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import tempfile
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s, kernels_for
from draster._kernels.permutation import Permutation
from draster._regions.box import Shape, contiguous_boxes
from draster._regions.piece import table_of

TABLE_BYTES = 2**22  # a smaller table is built whole
_IN_MEMORY_BYTES = 2**17  # likewise where kernels can follow a mask or indices as they are
COPIED_BYTES = 2**23  # a larger index array or mask stays the caller's, and is not copied
_BATCH = 2**15  # entries that are looked at together
_SEGMENT = 2**14  # elements of a mask that share a count
_SAMPLES = 256


class IndexTable(ABC):
    """Stands for an int64 array with a row for each entry and a column for each indexed axis."""

    shape: tuple[int, int]
    held: Sequence[Held] = ()
    run = 1

    @abstractmethod
    def lookup(self, entries: Int64s) -> Int64s:
        """Return the rows of a non-empty vector of entries."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, entries: int | slice | Int64s) -> Int64s:
        if isinstance(entries, slice):
            return self.lookup(np.arange(*entries.indices(len(self))))
        found = self.lookup(np.atleast_1d(entries))
        return found if np.ndim(entries) else found[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Int64s:
        self.check()
        table = np.empty(self.shape, np.int64)
        for start in range(0, len(self), _BATCH):
            table[start : start + _BATCH] = self[start : start + _BATCH]
        return table

    def sample(self, start: int, stop: int) -> Int64s:
        return self[start : stop : (stop - start) // _SAMPLES | 1]  # odd, to meet many columns

    def signature(self) -> Any:
        self.check()
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        return _digest(self)

    def check(self) -> None:
        """Go back to the saved values of each array that the caller has changed."""
        for held in self.held:
            held.check()


Indices = Int64s | IndexTable


class ShuffleTable(IndexTable):
    def __init__(self, seed: int, length: int) -> None:
        self.permutation, self.shape = Permutation(seed, length), (length, 1)

    def lookup(self, entries: Int64s) -> Int64s:
        return self.permutation.apply(entries)[:, None]

    def sample(self, start: int, stop: int) -> Int64s:
        """Return typical rows, which are the same each time, so that their price can be kept."""
        few = stop - start < 4
        return self[start:stop] if few else np.array([[len(self) // 2], [0], [len(self) - 1]])

    def signature(self) -> Any:
        return "shuffle", f"{self.permutation.seed:x}"


class Held:
    """The values that the caller's array has now.

    A large one is not copied in memory. It is saved to a temporary file, and loaded from there only
    if its checksum shows that the caller has changed it. With `copy_as` it is always copied, and
    values that do not fit that type become the nearest that do.
    """

    def __init__(self, array: np.ndarray, copy_as: np.dtype[Any] | None = None) -> None:
        self.array, self.copied = array.view(), False
        if copy_as is None and array.nbytes > COPIED_BYTES:
            with contextlib.suppress(OSError):  # no room there
                self._saved = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._saved.close)
                self._checksum = self._crc(save=True)
                return
        self.array, self.copied = np.empty(array.shape, copy_as or array.dtype), True
        if copy_as is None:
            self.array[...] = array
        else:
            kernels_for("cpu").convert(self.array, array, saturate=True)

    def __getstate__(self) -> dict[str, Any]:
        self.check()
        return {"array": self.array, "copied": True}

    def at(self, places: Int64s | slice) -> np.ndarray:
        """Return the values at these places in row-major order."""
        array = self.array
        flat = array.ndim == 1 or array.flags.c_contiguous
        return array.reshape(-1)[places] if flat else array.flat[places]

    def check(self) -> None:
        if not self.copied and self._crc() != self._checksum:
            saved = np.memmap(self._saved, self.array.dtype, "r", shape=self.array.shape)
            self.array, self.copied = np.array(saved), True

    def _crc(self, *, save: bool = False) -> int:
        crc = 0
        for box in contiguous_boxes(self.array.shape, _BATCH):
            part = np.ascontiguousarray(box.of(self.array))
            crc = zlib.crc32(part.data, crc)
            if save:
                part.tofile(self._saved)
        return crc


class _Integers:
    """An index array for one axis. Its values may be negative; out of bounds, they raise."""

    def __init__(self, array: np.ndarray, axis: int, extent: int) -> None:
        once = tuple([slice(None if stride else 1) for stride in array.strides])
        array = array[(*once, ...)]  # a broadcast array is as small as its base
        narrow = np.min_scalar_type(-extent - 1)  # both its ends are out of bounds
        if array.size * narrow.itemsize <= COPIED_BYTES < array.nbytes:
            self.held = Held(array, narrow)  # much sooner copied than saved and checked
        else:
            self.held = Held(array)
        self.shape, self._extent = self.held.array.shape, extent
        self.negative = not _all_below(self.held.array, extent)
        if self.negative and not -extent <= self.held.array.min() <= self.held.array.max() < extent:
            _check_bounds(array, axis, extent)

    def columns(self, places: Int64s) -> list[Int64s]:
        values = self.held.at(places).astype(np.int64, copy=False)
        if self.negative:
            values[values < 0] += self._extent
        if not self.held.copied and not 0 <= values.min() <= values.max() < self._extent:
            self.held.check()  # the kernels check no address
            return self.columns(places)
        return [values]


class _Mask:
    """Stands for `mask.nonzero()`, by counting the true values of each segment."""

    def __init__(self, mask: np.ndarray) -> None:
        self.held = Held(mask)
        counts = [np.count_nonzero(self._segment(n)) for n in range(-(-mask.size // _SEGMENT))]
        self._before = np.cumsum([0, *counts])
        self.shape = (int(self._before[-1]),)

    def _segment(self, number: int) -> np.ndarray:
        return self.held.at(slice(number * _SEGMENT, (number + 1) * _SEGMENT))

    def columns(self, places: Int64s) -> list[Int64s]:
        order = np.argsort(places, kind="stable")
        rising, flat = places[order], np.empty(len(places), np.int64)
        start = 0
        while start < len(rising):
            number = int(np.searchsorted(self._before, rising[start], "right")) - 1
            first, last = self._before[number : number + 2]
            stop = int(np.searchsorted(rising, last))
            if len(found := np.flatnonzero(self._segment(number))) != last - first:
                self.held.check()
                return self.columns(places)
            flat[order[start:stop]] = found[rising[start:stop] - first] + number * _SEGMENT
            start = stop
        shape = self.held.array.shape
        return list(np.unravel_index(flat, shape)) if len(shape) > 1 else [flat]


class ArraysTable(IndexTable):
    """Index arrays and masks, broadcast to the shape `leading`, whose elements are the entries."""

    def __init__(
        self, indices: Sequence[np.ndarray], axes: Sequence[int], extents: Shape, leading: Shape
    ) -> None:
        self.leading, self.shape = leading, (math.prod(leading), len(extents))
        self._parts = [
            _Mask(index) if index.dtype == bool else _Integers(index, axes[column], extents[column])
            for column, index in _with_columns(indices)
        ]
        self.held, self._extents = [part.held for part in self._parts], extents
        # In outer indexing, this many entries in a row share their index on the first axis.
        shapes = [(1,) * (len(leading) - len(part.shape)) + part.shape for part in self._parts]
        apart = math.prod(shapes[0]) == shapes[0][0] == leading[0] > 1
        if apart and len(self._parts) == len(extents) > 1 and all(s[0] == 1 for s in shapes[1:]):
            self.run = len(self) // leading[0] if _Mask not in map(type, self._parts) else 1

    def factors(self) -> tuple[Indices, Indices]:
        """Return the tables of the first axis and of the others, if entries come in runs."""
        first, *others = (held.array for held in self.held)
        others = [np.broadcast_to(other, self.leading)[0] for other in others]
        axes, extents = range(len(self._extents)), self._extents
        rows = index_table([first.reshape(-1)], axes[:1], extents)[1]
        return rows, index_table(others, axes[1:], extents)[1]

    @property
    def plain(self) -> np.ndarray | None:
        """Return the table as a view of the index array, if that holds it as it is."""
        part, *others = self._parts
        if others or isinstance(part, _Mask) or part.negative or part.shape != self.leading:
            return None
        array = part.held.array
        return array.reshape(-1, 1) if array.ndim == 1 or array.flags.c_contiguous else None

    @functools.cached_property
    def along(self) -> int | None:
        """Return the only axis whose index is not each entry's own, as in `take_along_axis`."""
        if not len(self._parts) == len(self._extents) == len(self.leading) > 1:
            return None
        if _Mask in map(type, self._parts):
            return None

        def is_own(axis: int, array: np.ndarray) -> bool:
            shape = tuple([n if a == axis else 1 for a, n in enumerate(self.leading)])
            fits = array.shape == shape and array.size == self._extents[axis]
            return fits and np.array_equal(array.ravel(), np.arange(array.size))

        others = [axis for axis, held in enumerate(self.held) if not is_own(axis, held.array)]
        return others[0] if len(others) == 1 else None

    def lookup(self, entries: Int64s) -> Int64s:
        index: Any = None
        columns = []
        for part in self._parts:
            places = entries
            if math.prod(part.shape) != len(self):
                index = index or np.unravel_index(entries, self.leading)
                # Clipping turns the index of each broadcast axis into 0.
                shape = part.shape or (1,)
                places = np.ravel_multi_index(index[-len(shape) :], shape, mode="clip")
            columns += part.columns(places)
        return columns[0][:, None] if len(columns) == 1 else table_of(columns, len(entries))

    def sample(self, start: int, stop: int) -> Int64s:
        if any(isinstance(part, _Mask) for part in self._parts):  # each costs a whole segment
            return self.lookup(start + (stop - 1 - start) * np.arange(8) // 7)
        return super().sample(start, stop)


def _with_columns(indices: Sequence[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    column = 0
    for index in indices:
        yield column, index
        column += index.ndim if index.dtype == bool else 1


def index_table(
    indices: Sequence[np.ndarray], axes: Sequence[int], shape: Shape, *, in_memory: bool = False
) -> tuple[Shape, Indices]:
    """Return the common shape of the indices for these axes of `shape`, and their table.

    A mask indexes as many axes as it has. Raises `IndexError` as NumPy does. `in_memory` says that
    a view of a NumPy array is indexed.
    """
    shapes = [(int(np.count_nonzero(i)),) if i.dtype == bool else i.shape for i in indices]
    try:
        leading = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(f"indexing arrays could not be broadcast together: {listed}") from None
    extents, count = tuple([shape[axis] for axis in axes]), math.prod(leading)
    nbytes = 8 * count * len(axes)
    direct = in_memory and len(axes) > 1 and any(index.size >= count for index in indices)
    own_bytes = sum([index.nbytes for index in indices])  # a sparse mask's table is the smaller
    if nbytes > TABLE_BYTES or (direct and nbytes > max(_IN_MEMORY_BYTES, own_bytes)):
        return leading, ArraysTable(indices, axes, extents, leading)
    for column, index in _with_columns(indices):
        if count and index.dtype != bool:
            _check_bounds(index, axes[column], extents[column])
    table = np.empty((*leading, len(axes)), np.int64)
    columns = [
        c for index in indices for c in (_nonzero(index) if index.dtype == bool else [index])
    ]
    for column, (index, extent) in enumerate(zip(columns, extents, strict=True)):
        table[..., column] = index
        if count and index.min() < 0:
            table[..., column] %= extent
    return leading, table.reshape(-1, len(axes))


def _all_below(index: np.ndarray, extent: int) -> bool:
    """Tell whether all lie in `range(extent)`, in one pass: unsigned, a negative one is huge."""
    unsigned = index.view(index.dtype.str.replace("i", "u"))
    return int(unsigned.max()) < min(extent, np.iinfo(index.dtype).max + 1)


def _check_bounds(index: np.ndarray, axis: int, extent: int) -> None:
    if _all_below(index, extent):
        return
    for end in int(index.min()), int(index.max()):
        if not -extent <= end < extent:
            raise IndexError(f"index {end} is out of bounds for axis {axis} with size {extent}")


def _nonzero(mask: np.ndarray) -> tuple[Int64s, ...]:
    """Return `mask.nonzero()`, which is several times slower for more than one axis."""
    return np.unravel_index(np.flatnonzero(mask), mask.shape) if mask.size else mask.nonzero()


def as_range(table: Indices) -> range | None:
    """Return the indices of a non-empty table as a range, if they are one."""
    if table.shape[1] > 1:
        return None
    first = int(table[0][0])
    if not (step := int(table[1][0]) - first if len(table) > 1 else 1):
        return None
    for start in range(0, len(table), _BATCH):
        if (np.diff(table[start : start + _BATCH + 1][:, 0]) != step).any():
            return None
    return range(first, first + len(table) * step, step)


def sample_of(table: Indices, start: int, stop: int) -> Int64s:
    """Return a few rows from all over `table[start:stop]`."""
    if isinstance(table, IndexTable):
        return table.sample(start, stop)
    return table[start : stop : max(1, (stop - start) // _SAMPLES)]


def signature_of(table: Indices) -> Any:
    return table.signature() if isinstance(table, IndexTable) else _digest(table)


def is_borrowed(table: Indices) -> bool:
    return isinstance(table, IndexTable) and not all(held.copied for held in table.held)


def copied_bytes(table: Indices) -> int:
    """Return the memory that a table takes beyond the caller's own arrays."""
    if isinstance(table, IndexTable):
        return sum([held.array.nbytes for held in table.held if held.copied])
    return table.nbytes


def _digest(table: Indices) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(table), _BATCH):
        digest.update(np.ascontiguousarray(table[start : start + _BATCH]).data)
    return digest.hexdigest()

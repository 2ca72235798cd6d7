"""HDF5's common filters, run outside h5py's global lock and without the GIL."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import h5py
import imagecodecs
import numcodecs.blosc
import numpy as np

from draster._formats.hdf5.handles import has_unfiltered_edges
from draster._io.buffers import as_bytes
from draster._kernels import kernels_for
from draster._storage.metadata import Compressor

DEFLATE, SHUFFLE, FLETCHER32, LZF, BLOSC, ZSTD = 1, 2, 3, 32000, 32001, 32015
TEXT_ITEM_BYTES = 16  # a chunk holds only where in the file's heap each string lies
_CHECKSUM_BYTES = 4


class Filter(NamedTuple):
    code: int
    settings: tuple[int, ...]


def _transposed(data: Any, rows: int) -> np.ndarray:
    matrix = np.frombuffer(data, np.uint8).reshape(rows, -1)
    return kernels_for("cpu").contiguous(matrix.T, threads=1).reshape(-1)


def _unshuffled(data: Any, itemsize: int) -> Any:
    """NetCDF adds the checksum first, and bytes short of a whole item are not shuffled."""
    whole = len(data) - len(data) % itemsize
    if itemsize == 1 or not whole:
        return data
    view = memoryview(data)
    items = _transposed(view[:whole], itemsize)
    return items if whole == len(data) else b"".join([items.data, view[whole:]])


def _checked(data: Any) -> memoryview:
    view: Any = memoryview(data)
    body, stored = view[:-_CHECKSUM_BYTES], bytes(view[-_CHECKSUM_BYTES:])
    old = stored[1::-1] + stored[:1:-1]  # as HDF5 wrote it before 1.6.3
    if imagecodecs.h5checksum_fletcher32(body).to_bytes(4, "little") not in (stored, old):
        raise ValueError("its checksum is wrong")
    return body


def _unblosc(data: Any, limit: int) -> bytes:
    """Blosc believes its header, both when it allocates and when it reads."""
    stated_bytes, frame_bytes = (int.from_bytes(data[at : at + 4], "little") for at in (4, 12))
    if stated_bytes > limit or max(frame_bytes, 16) > len(data):
        raise ValueError(f"it claims {stated_bytes:,} bytes from a frame of {frame_bytes:,}")
    return numcodecs.blosc.decompress(data)


# Each takes the data, and the most bytes that may come out.
_INFLATERS: dict[int, Callable[[Any, int], Any]] = {
    DEFLATE: lambda data, limit: imagecodecs.deflate_decode(data, out=limit),
    LZF: lambda data, limit: imagecodecs.lzf_decode(data, out=limit),
    BLOSC: _unblosc,
    ZSTD: lambda data, limit: imagecodecs.zstd_decode(data, out=limit),
}


def pipeline_of(dataset: h5py.Dataset) -> tuple[Filter, ...]:
    creation = dataset.id.get_create_plist()
    return tuple(
        Filter(f[0], f[2]) for f in map(creation.get_filter, range(creation.get_nfilters()))
    )


def lacking(codes: Iterable[int]) -> set[int]:
    """Return the filters that h5py cannot run, even with hdf5plugin if that is installed."""
    absent = {code for code in codes if not h5py.h5z.filter_avail(code)}
    if absent:
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401  (registers more filters)
    return {code for code in absent if not h5py.h5z.filter_avail(code)}


def require_in_h5py(dataset: h5py.Dataset) -> set[int]:
    """Return the filters that h5py needs for the dataset. Raise OSError if it lacks one."""
    codes = [f.code for f in pipeline_of(dataset)]
    absent = lacking(codes)
    if absent and _any_applied(dataset, sum(1 << i for i, c in enumerate(codes) if c in absent)):
        raise OSError(f"it needs filter {min(absent)}, which h5py lacks: pip install hdf5plugin")
    return set(codes) - absent


def _any_applied(dataset: h5py.Dataset, bits: int) -> bool:
    """A writer that lacks an optional filter skips it, and says so in each chunk's mask."""
    edge_bytes = has_unfiltered_edges(dataset) and chunk_bytes(dataset)
    return bool(
        dataset.id.chunk_iter(lambda c: (bits & ~c.filter_mask and c.size != edge_bytes) or None)
    )


def chunk_bytes(dataset: h5py.Dataset) -> int:
    """Return the size of a chunk before its filters."""
    itemsize = TEXT_ITEM_BYTES if dataset.dtype.hasobject else dataset.id.get_type().get_size()
    items = math.prod(dataset.dtype.shape) if dataset.dtype.hasobject else 1
    return math.prod(dataset.chunks) * items * itemsize


def can_decode(filters: Sequence[Filter], itemsize: int) -> bool:
    return all(f.code in (*_INFLATERS, FLETCHER32) or f == (SHUFFLE, (itemsize,)) for f in filters)


def inflates(filters: Sequence[Filter]) -> bool:
    return any(f.code in _INFLATERS for f in filters)


def stored_limit(nbytes: int) -> int:
    """Return more bytes than any sound filter makes of `nbytes`."""
    return 2 * nbytes + 2**12


def decode(data: Any, filters: Sequence[Filter], skipped: int, nbytes: int, itemsize: int) -> Any:
    """Return a stored chunk's `nbytes`. Bit `i` of `skipped` says filter `i` was not applied."""
    for i in reversed(range(len(filters))):
        if not skipped >> i & 1:
            limit = stored_limit(nbytes) if inflates(filters[:i]) else nbytes + i * _CHECKSUM_BYTES
            data = _undone(data, filters[i].code, limit, itemsize)
    if len(data) != nbytes:
        raise ValueError(f"it holds {len(data)} bytes, not {nbytes}")
    return data


def check_inflation(data: Any, filters: Sequence[Filter], skipped: int, nbytes: int) -> None:
    """Raise ValueError or RuntimeError for a chunk that h5py would inflate far past `nbytes`."""
    applied = [f for i, f in enumerate(filters) if not skipped >> i & 1]
    while inflates(applied):
        code, settings = applied.pop()
        if code not in (*_INFLATERS, FLETCHER32, SHUFFLE):
            return
        data = _undone(data, code, stored_limit(nbytes), max(settings, default=1))


def _undone(data: Any, code: int, limit: int, itemsize: int) -> Any:
    if code == SHUFFLE:
        return _unshuffled(data, itemsize)
    return _checked(data) if code == FLETCHER32 else _INFLATERS[code](data, limit)


def encode(chunk: np.ndarray, level: int) -> bytes:
    """A C-contiguous chunk, shuffled and then deflated."""
    data: Any = as_bytes(chunk)
    if chunk.itemsize > 1:
        data = _transposed(data, chunk.size)
    return bytes(imagecodecs.deflate_encode(data, level))


def compressor_of(filters: Sequence[Filter]) -> Compressor | None:
    for code, settings in filters:
        if code == DEFLATE:
            return Compressor("gzip", {"level": settings[0]} if settings else {})
        if code in (BLOSC, ZSTD):
            return Compressor("blosc" if code == BLOSC else "zstd")
    return None

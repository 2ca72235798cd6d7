"""Translate HDF5's filters into codecs, and find the filters that h5py lacks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import h5py

from draster._formats.hdf5.handles import has_unfiltered_edges
from draster._storage import decompress
from draster._storage.codecs import Codecs

DEFLATE, SHUFFLE, FLETCHER32, LZF, BLOSC, ZSTD = 1, 2, 3, 32000, 32001, 32015
TEXT_ITEM_BYTES = 16  # a chunk holds only where in the file's heap each string lies
_COMPRESSORS = {DEFLATE: "zlib", LZF: decompress.LZF, BLOSC: "blosc", ZSTD: "zstd"}
_INSIDE_BLOSC = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}


class Filter(NamedTuple):
    code: int
    settings: tuple[int, ...]


def pipeline_of(dataset: h5py.Dataset) -> tuple[Filter, ...]:
    if dataset.chunks is None:  # only chunks are filtered
        return ()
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
    return all(
        f.code in (*_COMPRESSORS, FLETCHER32) or f == (SHUFFLE, (itemsize,)) for f in filters
    )


def compressors_in(filters: Sequence[Filter]) -> list[int]:
    return [f.code for f in filters if f.code in _COMPRESSORS]


def codecs_of(filters: Sequence[Filter], skipped: int = 0) -> Codecs:
    """Translate filters that we can decode. Bit `i` of `skipped` leaves filter `i` out."""
    return Codecs(tuple(_config(*f) for i, f in enumerate(filters) if not skipped >> i & 1))


def _config(code: int, settings: tuple[int, ...]) -> decompress.Config:
    if code == SHUFFLE:
        return {"id": "shuffle", "elementsize": max(settings, default=1)}
    if code == DEFLATE and settings:
        return {"id": "zlib", "level": settings[0]}
    if code == ZSTD:
        level = settings[0] if settings else 0
        return {"id": "zstd", "level": level - 2**32 * (level >= 2**31), "checksum": False}
    if code == BLOSC and len(settings) >= 7:
        level, shuffle, inner = settings[4:7]
        name = _INSIDE_BLOSC.get(inner, "zstd")
        return {"id": "blosc", "cname": name, "clevel": level, "shuffle": shuffle, "blocksize": 0}
    return {"id": "fletcher32" if code == FLETCHER32 else _COMPRESSORS[code]}


def stored_limit(nbytes: int) -> int:
    """Return more bytes than any filter makes of `nbytes`."""
    return 2 * nbytes + 2**12


def check_inflation(data: Any, filters: Sequence[Filter], skipped: int, nbytes: int) -> None:
    """Raise the codec's error for a chunk that h5py would decompress far past `nbytes`."""
    applied = [f for i, f in enumerate(filters) if not skipped >> i & 1]
    while compressors_in(applied) and applied[-1].code in (*_COMPRESSORS, FLETCHER32, SHUFFLE):
        data = codecs_of([applied.pop()]).undo(0, data, stored_limit(nbytes))


def chain_of(filters: Sequence[Filter]) -> Codecs | None:
    """Translate every filter, for a target to carry over. None stands for no filters."""
    known = (*_COMPRESSORS, FLETCHER32, SHUFFLE)
    configs = [_config(*f) if f.code in known else {"id": f"filter {f.code}"} for f in filters]
    return Codecs(tuple(configs)) if configs else None

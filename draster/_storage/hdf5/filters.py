"""HDF5's common filters, run outside h5py's global lock and without the GIL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import h5py
import imagecodecs
import numcodecs.blosc
import numpy as np

from draster._kernels import kernels_for
from draster._storage.buffers import as_bytes
from draster._storage.metadata import Compressor

DEFLATE, SHUFFLE, FLETCHER32, LZF, BLOSC, ZSTD = 1, 2, 3, 32000, 32001, 32015
_CHECKSUM_BYTES = 4


class Filter(NamedTuple):
    code: int
    settings: tuple[int, ...]


def _transposed(data: Any, rows: int) -> np.ndarray:
    matrix = np.frombuffer(data, np.uint8).reshape(rows, -1)
    return kernels_for("cpu").contiguous(matrix.T, threads=1).reshape(-1)


def _checked(data: Any) -> memoryview:
    view: Any = memoryview(data)
    body, stored = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:]
    if imagecodecs.h5checksum_fletcher32(body) != int.from_bytes(stored, "little"):
        raise ValueError("its checksum is wrong")
    return body


# Each takes the data, the most bytes that may come out, and the item size.
_DECODERS: dict[int, Callable[[Any, int, int], Any]] = {
    DEFLATE: lambda data, limit, _: imagecodecs.deflate_decode(data, out=limit),
    SHUFFLE: lambda data, _, itemsize: data if itemsize == 1 else _transposed(data, itemsize),
    FLETCHER32: lambda data, *_: _checked(data),
    LZF: lambda data, limit, _: imagecodecs.lzf_decode(data, out=limit),
    BLOSC: lambda data, *_: numcodecs.blosc.decompress(data),
    ZSTD: lambda data, limit, _: imagecodecs.zstd_decode(data, out=limit),
}


def in_h5py(filters: Sequence[Filter]) -> bool:
    return all(h5py.h5z.filter_avail(f.code) for f in filters)


def can_decode(filters: Sequence[Filter], itemsize: int) -> bool:
    return all(
        f.code in _DECODERS and (f.code != SHUFFLE or f.settings == (itemsize,)) for f in filters
    )


def decode(data: Any, filters: Sequence[Filter], skipped: int, nbytes: int, itemsize: int) -> Any:
    """A stored chunk's `nbytes`. Bit `i` of `skipped` says that filter `i` was not applied."""
    for i in reversed(range(len(filters))):
        if skipped >> i & 1:
            continue
        spare = len(data) % itemsize
        if filters[i].code == SHUFFLE and spare:
            # NetCDF adds the checksum first. Bytes short of a whole item are not shuffled.
            view = memoryview(data)
            data = b"".join([_transposed(view[:-spare], itemsize).data, view[-spare:]])
        else:
            data = _DECODERS[filters[i].code](data, nbytes + _CHECKSUM_BYTES, itemsize)
    if len(data) != nbytes:
        raise ValueError(f"it holds {len(data)} bytes, not {nbytes}")
    return data


def encode(chunk: np.ndarray, level: int) -> bytes:
    """A C-contiguous chunk, shuffled and then deflated."""
    data: Any = as_bytes(chunk)
    if chunk.itemsize > 1:
        data = _transposed(data, chunk.size)
    return bytes(imagecodecs.deflate_encode(data, level))


def compressor_of(filters: Sequence[Filter]) -> Compressor | None:
    for code, settings in filters:
        if code == DEFLATE:
            return Compressor("gzip", {"level": settings[0]})
        if code in (BLOSC, ZSTD):
            return Compressor("blosc" if code == BLOSC else "zstd")
    return None

"""Read a Zarr array through zarr-python, from the files that our own reader sees."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer.cpu import NDBuffer

from draster._formats.zarr.layout import ZarrLayout
from draster._formats.zarr.quiet import quietly
from draster._io.folder import Folder
from draster._regions.box import Box, Grid, contiguous_cell
from draster._storage.reference import BLOCK_BYTES, LibrarySource
from draster._storage.source import Source

_BLOCK_CHUNKS = 256  # each takes a few KiB of Python objects


def through_zarr_python(ours: Source, folder: Folder, layout: ZarrLayout) -> Source:
    """Return `ours` itself where zarr-python cannot read the array, or not in the same memory."""
    if layout.codecs.raw and layout.chunk_bytes > 2 * BLOCK_BYTES:
        return ours  # zarr-python would load whole chunks, where we read ranges
    try:
        with quietly():  # of codecs outside the specification
            store, version = _FolderStore(folder), layout.zarr_format
            array = zarr.open_array(store, mode="r", zarr_format=version)  # type: ignore[arg-type]
        if array.shards:
            hash(array.fill_value)  # zarr-python needs this to read shards, and records may fail it
    except (ValueError, TypeError, LookupError):
        return ours
    counts = tuple(map(len, Grid(layout.shape, layout.chunks).spans(Box.whole(layout.shape))))
    chunks = min(BLOCK_BYTES // 4 // max(layout.chunk_bytes, 1), _BLOCK_CHUNKS)
    block = tuple(map(int.__mul__, contiguous_cell(counts, chunks), layout.chunks))
    return LibrarySource(ours, functools.partial(_read, array, layout.text), block, copies=1)


def _read(array: Any, text: bool, box: Box, out: np.ndarray) -> None:
    if text or not out.ndim:
        values = array[(*box.slices, ...)]
        out[...] = np.asarray(values, object) if text else values
    else:  # saves a copy of the chunk
        array.get_basic_selection(box.slices, out=NDBuffer.from_numpy_array(out))


class _FolderStore(Store):
    supports_writes = supports_deletes = supports_listing = False  # type: ignore[assignment]

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self.folder = folder

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        bounds: tuple[int, ...] = ()
        match byte_range:
            case RangeByteRequest(start, stop):
                bounds = start, stop
            case OffsetByteRequest(start):
                bounds = (start,)
            case SuffixByteRequest(length):
                bounds = (-length,)
        if self.folder.remote:
            data = await asyncio.to_thread(self.folder.read, key, *bounds)
        else:
            data = self.folder.read(key, *bounds)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("this store only gets one key at a time")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _refuse

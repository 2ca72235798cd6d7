"""Reading a Zarr array through zarr-python, from the files that our own reader sees."""

from __future__ import annotations

import asyncio
import math
import warnings
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer.cpu import NDBuffer

from draster._formats.zarr.layout import Layout
from draster._io.folder import Folder
from draster._regions.box import Box, Grid, contiguous_cell
from draster._storage.reference import BLOCK_BYTES, LibrarySource
from draster._storage.source import Source

_BLOCK_CHUNKS = 256  # each takes a few KiB of Python objects


def through_zarr_python(ours: Source, folder: Folder, layout: Layout) -> Source:
    """Return `ours` itself where zarr-python cannot read the array, or not in the same memory."""
    if layout.chain.raw and layout.chunk_bytes > 2 * BLOCK_BYTES:
        return ours  # zarr-python would load whole chunks, where we read ranges
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a codec or a type is not in the specification
            store, version = _FolderStore(folder), layout.zarr_format
            array = zarr.open_array(store, mode="r", zarr_format=version)  # type: ignore[arg-type]
        if array.shards:
            hash(array.fill_value)  # zarr-python needs this to read shards, and records may fail it
    except (ValueError, TypeError, LookupError):
        return ours
    counts = tuple(map(len, Grid(layout.shape, layout.chunks).spans(Box.whole(layout.shape))))
    chunks = min(BLOCK_BYTES // 4 // max(layout.chunk_bytes, 1), _BLOCK_CHUNKS)
    block = tuple(map(int.__mul__, contiguous_cell(counts, chunks), layout.chunks))
    return _ZarrPythonSource(ours, block, array, layout.text)


class _ZarrPythonSource(LibrarySource):
    def __init__(self, ours: Source, block: tuple[int, ...], array: Any, text: bool) -> None:
        super().__init__(ours, block)
        self.array, self.text = array, text

    def read_part(self, box: Box, out: np.ndarray) -> None:
        if self.text or not out.ndim:
            values = self.array[(*box.slices, ...)]
            out[...] = np.asarray(values, object) if self.text else values
        else:  # saves a copy of the chunk
            self.array.get_basic_selection(box.slices, out=NDBuffer.from_numpy_array(out))

    def overhead_bytes(self, box_bytes: int) -> int:
        result_bytes = min(box_bytes, math.prod(self.block) * self.dtype.itemsize)
        return super().overhead_bytes(box_bytes) + result_bytes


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

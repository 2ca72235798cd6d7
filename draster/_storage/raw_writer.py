"""Write files that are a header followed by uncompressed arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._regions.box import Box
from draster._storage.converted import ConvertedSource
from draster._storage.raw import RawSink, RawSource, allocate, write_at
from draster._storage.sink import Writer, WriteRequest
from draster._storage.source import Source


def little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype


class _LittleEndianSink(RawSink):
    def write(self, box: Box, data: np.ndarray) -> None:
        super().write(box, data.astype(little_endian(self.dtype), copy=False))

    def overhead_bytes(self, box_bytes: int) -> int:
        return box_bytes


class RawWriter(Writer):
    """Headers go in last: until then each file starts with zeros, and no reader opens it.

    `files` gives each file's header, the offset of each array in it, and its size.
    """

    def __init__(
        self,
        request: WriteRequest,
        files: Mapping[str, tuple[bytes, Mapping[str, int], int]],
        signature: Any,
        *,
        swap: bool = False,  # store big-endian arrays as little-endian
    ) -> None:
        self.folder, self.files, self._signature = request.folder, files, signature
        self.entries, specs = tuple(files), request.arrays
        self._swap = swap
        self.sinks = {}
        for key, (_, offsets, _) in files.items():
            for name, offset in offsets.items():
                shape, dtype = specs[name].shape, specs[name].dtype
                sink = _LittleEndianSink if swap and dtype.byteorder == ">" else RawSink
                self.sinks[name] = sink(self.folder, key, offset, shape, dtype)

    def signature(self) -> Any:
        return self._signature

    def create(self) -> None:
        for key, (_, _, size_bytes) in self.files.items():
            allocate(self.folder, key, size_bytes)

    def written(self) -> Mapping[str, Source]:
        sources: dict[str, Source] = {}
        for key, (_, offsets, size_bytes) in self.files.items():
            for name, offset in offsets.items():
                shape, dtype = self.sinks[name].shape, self.sinks[name].dtype
                stored = little_endian(dtype) if self._swap else dtype
                raw = RawSource(self.folder, key, offset, shape, stored, size_bytes=size_bytes)
                sources[name] = raw if stored == dtype else ConvertedSource(raw, dtype)
        return sources

    def seal(self) -> None:
        for key, (header, _, _) in self.files.items():
            write_at(self.folder, key, 0, header)

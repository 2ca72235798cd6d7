"""Turning one chunk into its stored bytes and back."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from draster._storage.buffers import as_bytes
from draster._storage.zarr.dtypes import TEXT

Config = Mapping[str, Any]  # a codec as numcodecs spells it, with its "id"

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
_STRING_BYTES = 64  # of a Python string and the pointer to it, besides its characters


@dataclass(frozen=True)
class Chain:
    """numcodecs' codecs, in the order that they encode."""

    configs: tuple[Config, ...]
    stored: np.dtype[Any] | None = None  # set where items are converted on the way

    @property
    def raw(self) -> bool:
        return not self.configs and self.stored is None

    @functools.cached_property
    def _codecs(self) -> list[Any]:
        if not self.configs:
            return []
        import numcodecs

        return [numcodecs.get_codec(dict(config)) for config in self.configs]

    def check(self) -> None:
        """Raise if a codec is unknown or has a bad setting."""
        if any(config["id"] == "pickle" for config in self.configs):
            raise ValueError("the pickle codec would run code from the file")
        self._codecs  # noqa: B018

    def encode(self, chunk: np.ndarray) -> memoryview:
        data: Any = (chunk if self.stored is None else chunk.astype(self.stored)).reshape(-1)
        if data.dtype.kind not in "biufcO" or data.dtype.isbuiltin == 2:
            data = data.view(f"V{data.itemsize}")  # has a buffer, and tells Blosc the item size
        for codec in self._codecs:
            data = _encoder(codec)(data)
        return _memory(data)

    def decode(self, data: Any, out: np.ndarray) -> None:
        """Fill the C-contiguous `out`, which has a whole chunk's shape."""
        for number in reversed(range(len(self._codecs))):
            codec = self._codecs[number]
            stated_bytes = _stated_bytes(codec.codec_id, data)
            if number == 0 and self.stored is None and stated_bytes is not None:
                _check_length(stated_bytes, out.nbytes)
                codec.decode(data, as_bytes(out))
                return
            data = codec.decode(data)
        if self.stored is not None and self.stored == TEXT:
            out[...] = data.reshape(out.shape)
            return
        data, stored = _memory(data), out.dtype if self.stored is None else self.stored
        _check_length(data.nbytes, out.size * stored.itemsize)
        if self.stored is None:
            as_bytes(out)[:] = np.frombuffer(data, np.uint8)
        else:
            out[...] = np.ndarray(out.shape, stored, data)

    def overhead_bytes(self, chunk_bytes: int, items: int, *, encoding: bool) -> int:
        """The memory that coding one chunk takes, its stored bytes included.

        Each buffer counts twice: malloc keeps the last one while the next, a little longer, lives.
        """
        total = 0 if self.stored is None else 2 * chunk_bytes + _STRING_BYTES * items
        for config in self.configs:
            in_place = config is self.configs[0] and config["id"] in ("zstd", "blosc")
            total += (2 if in_place else 4) * chunk_bytes
            total += _context_bytes(config, chunk_bytes, encoding)
        return total


def _encoder(codec: Any) -> Any:
    if codec.codec_id != "gzip":
        return codec.encode
    level = 6 if codec.level == -1 else codec.level  # zlib's way to ask for its default
    # libdeflate is several times faster than zlib.
    return lambda data: memoryview(deflate.gzip_compress(_memory(data), level))


def _context_bytes(config: Config, chunk_bytes: int, encoding: bool) -> int:
    """A compressor's tables, which it sizes by its input up to a cap that its level sets."""
    name, level = config["id"], config.get("level", config.get("clevel", 0))
    if name == "lzma":
        return min(16 * chunk_bytes + 2**20, 2**26 * (11 if encoding else 1))
    if name == "bz2":
        return min(8 * chunk_bytes, 2**23)
    if name == "blosc":
        return min(2 * chunk_bytes, 2**25 if encoding and level > 5 else 2**23)
    if name != "zstd" or not encoding:
        return min(chunk_bytes, 2**19)
    if level <= 3:
        return min(2 * chunk_bytes, 3 * 2**19)
    return min(20 * chunk_bytes, 2**20 * (20 if level <= 9 else 96 if level <= 19 else 720))


def _memory(data: Any) -> memoryview:
    return as_bytes(data).data if isinstance(data, np.ndarray) else memoryview(data)


def _check_length(length_bytes: int, chunk_bytes: int) -> None:
    if length_bytes != chunk_bytes:
        raise ValueError(f"it holds {length_bytes:,} bytes of data, not {chunk_bytes:,}")


def _stated_bytes(name: str, data: Any) -> int | None:
    """The decoded length that a frame's header states.

    Given a buffer to fill, numcodecs accepts a frame that is too short for it, and Blosc reads
    past the end of a truncated one.
    """
    if name == "blosc":
        length_bytes, _, frame_bytes = struct.unpack_from("<3I", data, 4)
        if frame_bytes > len(data):
            raise ValueError("it is truncated")
        return int(length_bytes)
    if name == "zstd" and bytes(data[:4]) == b"\x28\xb5\x2f\xfd":  # RFC 8878, 3.1.1.1
        flags = int(data[4])
        one_segment = flags >> 5 & 1
        start = 6 - one_segment + (0, 1, 2, 4)[flags & 3]
        if width := (one_segment, 2, 4, 8)[flags >> 6]:
            return int.from_bytes(data[start : start + width], "little") + 256 * (width == 2)
    return None


@dataclass(frozen=True)
class ForeignChain:
    """Any other Zarr 3 chain: zarr-python runs it, on an array of one chunk in memory."""

    document: Mapping[str, Any]  # of that array
    raw = False

    def _open(self, files: dict[str, Any]) -> Any:
        import zarr
        from zarr.buffer.cpu import Buffer

        files["zarr.json"] = json.dumps(self.document).encode()
        files.update({key: Buffer.from_bytes(data) for key, data in files.items()})
        config: Any = {"write_empty_chunks": True}
        return zarr.open_array(zarr.storage.MemoryStore(files), zarr_format=3, config=config)

    @property
    def _key(self) -> str:
        return "c" + "/0" * len(self.document["shape"])

    def check(self) -> None:
        self._open({})

    def encode(self, chunk: np.ndarray) -> memoryview | None:
        """None for a chunk that zarr-python leaves out, as it holds only the fill value."""
        files: dict[str, Any] = {}
        self._open(files)[...] = chunk
        return memoryview(files[self._key].to_bytes()) if self._key in files else None

    def decode(self, data: Any, out: np.ndarray) -> None:
        out[...] = self._open({self._key: bytes(data)})[...]

    def overhead_bytes(self, chunk_bytes: int, items: int, *, encoding: bool) -> int:
        return 8 * chunk_bytes

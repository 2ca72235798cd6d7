"""Turning one chunk into its stored bytes and back."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from draster._formats.zarr.dtypes import TEXT
from draster._formats.zarr.inflating import SLACK_BYTES, inflate, most_encoded_bytes
from draster._io.buffers import as_bytes

Config = Mapping[str, Any]  # a codec as numcodecs spells it, with its "id"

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

    def _most_bytes(self, items: int, itemsize: int) -> list[int | None]:
        """Return the most that a chunk takes before each codec, and after the last."""
        if self.stored is not None and self.stored == TEXT:
            return [None] * (len(self.configs) + 1)
        nbytes = items * (itemsize if self.stored is None else self.stored.itemsize)
        sizes: list[int | None] = [nbytes]
        for config in self.configs:
            nbytes = most_encoded_bytes(config, nbytes)
            sizes.append(nbytes + SLACK_BYTES)
        return sizes

    def most_stored_bytes(self, items: int, itemsize: int) -> int | None:
        """Return the most that a sound chunk takes in its file; None if its strings vary."""
        return self._most_bytes(items, itemsize)[-1]

    def decode(self, data: Any, out: np.ndarray) -> None:
        """Fill the C-contiguous `out`, which has a whole chunk's shape."""
        limits = self._most_bytes(out.size, out.itemsize)
        in_place = as_bytes(out) if self.stored is None else None
        for number, codec in reversed(list(enumerate(self._codecs))):
            if codec.codec_id == "vlen-utf8":  # it would allocate as many as the header states
                count = int.from_bytes(_memory(data)[:4], "little")
                if count != out.size:
                    raise ValueError(f"it holds {count:,} strings, not {out.size:,}")
            data = inflate(codec, data, limits[number], None if number else in_place)
        if data is in_place:
            return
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

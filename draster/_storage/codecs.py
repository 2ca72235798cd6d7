"""Describe how a chunk is encoded, in the same terms for every format, and encode or decode it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from draster._io.buffers import as_bytes, copy
from draster._regions.box import ceil_div
from draster._storage.decompress import COMPRESSORS, LZF, Config, decompress

CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
SLACK_BYTES = 2**18  # for what a stream may hold besides data, such as skippable frames
ZSTD_DECODE_COST = 6  # decompressing a byte, against reading it from the page cache

# The costs of decoding a byte, and of encoding it at level 1. Other codecs cost a copy or so.
_COSTS: dict[str, tuple[float, float]] = {
    "lz4": (2, 3),
    "blosclz": (3, 5),
    "snappy": (3, 5),
    "lz4hc": (2, 40),
    LZF: (6, 15),
    "zstd": (ZSTD_DECODE_COST, 15),
    "zlib": (6, 35),
    "gzip": (6, 35),
    "bz2": (150, 400),
    "lzma": (100, 1000),
}
_SAME_SIZE = ("shuffle", "bitround", "packbits", "transpose", "bytes")
_CONVERTERS = ("astype", "categorize", "delta", "fixedscaleoffset", "quantize")
_UNKNOWN_GROWTH = 32  # enough for numbers written out as JSON
_STRING_BYTES = 64  # of a Python string and the pointer to it, besides its characters


@dataclass(frozen=True)
class Codecs:
    """A chunk's filters, compressor and checksum, as numcodecs spells them, in encoding order.

    Chunks with equal codecs can be decoded alike, whichever format holds them.
    """

    configs: tuple[Config, ...] = ()
    stored: np.dtype[Any] | None = None  # the dtype that is encoded, if it is not the array's

    def __hash__(self) -> int:
        return hash(tuple([config["id"] for config in self.configs]))

    @property
    def raw(self) -> bool:
        """Tell whether a chunk is stored just as it lies in memory."""
        return not self.configs and self.stored is None

    @property
    def text(self) -> bool:
        """Tell whether the items are strings of varying length, decoded as Python objects."""
        return self.stored is not None and self.stored.hasobject

    @functools.cached_property
    def decode_cost(self) -> float:
        """Return the time to read and decode a byte, where reading a raw one takes 1."""
        return max(1, sum([_costs(config)[0] for config in self.configs]))

    @functools.cached_property
    def encode_cost(self) -> float:
        """Return the time to encode a byte, without writing it, in the unit of `decode_cost`."""
        return sum([_costs(config)[1] for config in self.configs])

    @functools.cached_property
    def _numcodecs(self) -> list[Any]:
        return [None if config["id"] == LZF else _get_codec(config) for config in self.configs]

    def check(self) -> None:
        """Raise `ValueError` or `TypeError` if a codec is unknown, unsafe or wrongly set."""
        for config in self.configs:
            most_encoded_bytes(config, 1)
            _get_codec(config)

    def encode(self, chunk: np.ndarray) -> memoryview | None:
        """Return the bytes to store for a C-contiguous chunk, or None to leave it out."""
        data: Any = (chunk if self.stored is None else chunk.astype(self.stored)).reshape(-1)
        if data.dtype.kind not in "biufcO" or data.dtype.isbuiltin == 2:
            data = data.view(f"V{data.itemsize}")  # has a buffer, and tells Blosc the item size
        for codec in self._numcodecs:
            if codec.codec_id in ("gzip", "zlib"):  # libdeflate is several times faster than zlib
                level = 6 if codec.level == -1 else codec.level  # -1 asks zlib for its default
                data = getattr(deflate, f"{codec.codec_id}_compress")(_memory(data), level)
            elif codec.codec_id == "shuffle":
                data = _shuffle(data, codec.elementsize, undo=False)
            else:
                data = codec.encode(data)
        return _memory(data)

    def decode(self, data: Any, out: np.ndarray) -> np.ndarray:
        """Decode a chunk into the C-contiguous `out`, which has its whole shape, and return that.

        A codec that cannot work in place leaves `out` alone, and its own array is returned, which
        saves a copy. Raises `ValueError`, or the codec's own error, if the bytes are damaged.
        """
        if self.text:
            return self._decode_text(data, out)
        stored = out.dtype if self.stored is None else self.stored
        limits = self._limits(out.size * stored.itemsize)
        if len(data) > limits[-1]:
            raise ValueError(f"it is too long for a chunk of {limits[0]:,} bytes")
        in_place = as_bytes(out) if self.stored is None else None
        for step in reversed(range(len(self.configs))):
            data = self.undo(step, data, limits[step], None if step else in_place)
        if data is in_place:
            return out
        if (data := _memory(data)).nbytes != limits[0]:
            raise ValueError(f"it holds {data.nbytes:,} bytes of data, not {limits[0]:,}")
        return np.ndarray(out.shape, stored, data).astype(out.dtype, copy=False)

    def _decode_text(self, data: Any, out: np.ndarray) -> np.ndarray:
        """Decode strings. No metadata states their size, so the limit on it is generous."""
        limit_bytes = 2**26 + 2**10 * out.size + 64 * len(data)
        for step, codec in reversed(list(enumerate(self._numcodecs))):
            if codec.codec_id == "vlen-utf8":  # it would allocate as many as the header states
                count = int.from_bytes(_memory(data)[:4], "little")
                if count != out.size:
                    raise ValueError(f"it holds {count:,} strings, not {out.size:,}")
            data = self.undo(step, data, limit_bytes)
        return np.reshape(data, out.shape)

    def undo(self, step: int, data: Any, limit_bytes: int, out: np.ndarray | None = None) -> Any:
        """Undo one codec. Return its bytes, which are `out` if it could be filled in place."""
        config = self.configs[step]
        if config["id"] in COMPRESSORS or config["id"] == LZF:
            return decompress(config, _memory(data), limit_bytes, out)
        codec = self._numcodecs[step]
        if config["id"] == "shuffle":
            return _shuffle(data, codec.elementsize, undo=True, out=out)
        return (
            _check_fletcher32(codec, data) if config["id"] == "fletcher32" else codec.decode(data)
        )

    def _limits(self, nbytes: int) -> list[int]:
        """Return the most that a chunk of `nbytes` takes before each codec, and after the last."""
        limits = [nbytes]
        for config in self.configs:
            nbytes = most_encoded_bytes(config, nbytes)
            limits.append(nbytes + SLACK_BYTES)
        return limits

    def most_stored_bytes(self, items: int, itemsize: int) -> int | None:
        """Return the most that an undamaged chunk takes in its file, or None if it has no bound."""
        itemsize = itemsize if self.stored is None else self.stored.itemsize
        return None if self.text else self._limits(items * itemsize)[-1]

    def overhead_bytes(self, chunk_bytes: int, items: int, *, encoding: bool) -> int:
        """Return the memory that coding one chunk takes, its stored bytes included.

        Each buffer counts twice: malloc keeps the last one while the next, a little longer, lives.
        """
        total = 0 if self.stored is None else 2 * chunk_bytes + _STRING_BYTES * items
        for config in self.configs:
            in_place = config is self.configs[0] and config["id"] in ("zstd", "blosc")
            total += (2 if in_place else 4) * chunk_bytes
            total += context_bytes(config, chunk_bytes, encoding)
        return total


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryCodecs(Codecs):
    """Codecs that only a format's own library can run. `configs` serves to compare them."""

    decoder: Callable[[Any, np.ndarray], np.ndarray]
    encoder: Callable[[np.ndarray], memoryview | None] | None = None
    limit_bytes: int | None = None  # of a stored chunk

    decode_cost = ZSTD_DECODE_COST
    encode_cost = _COSTS["zstd"][1]

    def encode(self, chunk: np.ndarray) -> memoryview | None:
        assert self.encoder is not None, "the format is only read"
        return self.encoder(chunk)

    def decode(self, data: Any, out: np.ndarray) -> np.ndarray:
        if self.limit_bytes is not None and len(data) > self.limit_bytes:
            raise ValueError(f"it is too long for a chunk of {out.nbytes:,} bytes")
        return self.decoder(data, out)

    def most_stored_bytes(self, items: int, itemsize: int) -> int | None:
        return self.limit_bytes

    def overhead_bytes(self, chunk_bytes: int, items: int, *, encoding: bool) -> int:
        return 8 * chunk_bytes


def _get_codec(config: Config) -> Any:
    import numcodecs

    if config["id"] == "pickle":
        raise ValueError("the pickle codec would run code from the file")
    return numcodecs.get_codec(dict(config))


def _costs(config: Config) -> tuple[float, float]:
    name = config.get("cname", "lz4") if config["id"] == "blosc" else config["id"]
    decode, encode = _COSTS.get(name, (0.5, 0.5))
    level = config.get("level", config.get("clevel"))
    if name in ("zstd", "zlib", "gzip", "lz4hc") and isinstance(level, int):
        encode *= 1.25 ** (min(max(level or 3, 1), 22) - 1)
    return decode, encode


def most_encoded_bytes(config: Config, nbytes: int) -> int:
    """Return the most that a codec makes of `nbytes`."""
    name = config["id"]
    if name in _SAME_SIZE:
        return nbytes + 1
    if name in COMPRESSORS or name in CHECKSUMS or name == LZF:
        return nbytes + nbytes // 4 + 2**10
    if name in _CONVERTERS:
        decoded = np.dtype(config.get("decode_dtype") or config.get("dtype") or "u1")
        encoded = np.dtype(config.get("encode_dtype") or config.get("astype") or decoded)
        return nbytes * max(ceil_div(encoded.itemsize, max(decoded.itemsize, 1)), 1)
    return nbytes * _UNKNOWN_GROWTH + 2**10


def _shuffle(data: Any, itemsize: int, *, undo: bool, out: np.ndarray | None = None) -> Any:
    """Group the items' first bytes, then their second bytes and so on, or undo that."""
    if itemsize <= 1:
        return data
    src = np.frombuffer(_memory(data), np.uint8)
    dst = out if out is not None and out.size == src.size else np.empty_like(src)
    items, rest = divmod(src.size, itemsize)
    whole, shape = src.size - rest, (itemsize, items) if undo else (items, itemsize)
    copy(dst[:whole].reshape(shape[::-1]), src[:whole].reshape(shape).T)
    dst[whole:] = src[whole:]  # NetCDF adds the checksum first, which may leave part of an item
    return dst


def _check_fletcher32(codec: Any, data: Any) -> Any:
    """Return the bytes before the checksum. Raises `RuntimeError` if it does not match them."""
    if len(data := _memory(data)) <= 4:  # numcodecs would read outside them
        raise ValueError("it is too short to hold a checksum")
    try:
        return codec.decode(data)
    except RuntimeError:  # HDF5 before 1.6.3 swapped the checksum's bytes in pairs
        checksum = bytes(data[-4:])
        return codec.decode(b"".join([data[:-4], checksum[1::-1], checksum[:1:-1]]))


def context_bytes(config: Config, chunk_bytes: int, encoding: bool) -> int:
    """Return the size of a compressor's tables, which grow with its input up to a cap."""
    name, level = config["id"], config.get("level", config.get("clevel", 0))
    if name == "lzma":
        return min(16 * chunk_bytes + 2**20, 2**26 * (11 if encoding else 1))
    if name == "bz2":
        return min(8 * chunk_bytes, 2**23)
    if name == "blosc" and not encoding:  # it holds a few blocks, of 1 MiB unless it is told
        return min(2 * chunk_bytes, 3 * max(config.get("blocksize") or 0, 2**20))
    if name == "blosc":
        return min(2 * chunk_bytes, 2**25 if level > 5 else 2**23)
    if name != "zstd" or not encoding:
        return min(chunk_bytes, 2**19)
    if level <= 3:
        return min(2 * chunk_bytes, 3 * 2**19)
    return min(20 * chunk_bytes, 2**20 * (20 if level <= 9 else 96 if level <= 19 else 720))


def _memory(data: Any) -> memoryview:
    return as_bytes(data).data if isinstance(data, np.ndarray) else memoryview(data).cast("B")

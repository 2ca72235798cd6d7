"""Decoding bytes without letting a damaged chunk grow far past the size that it should have."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._regions.box import ceil_div

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
SLACK_BYTES = 2**18  # for what a stream may hold besides data, such as skippable frames

_SAME_SIZE = ("shuffle", "bitround", "packbits", "transpose", "bytes")
_CONVERTERS = ("astype", "categorize", "delta", "fixedscaleoffset", "quantize")
_UNKNOWN_GROWTH = 32  # enough for numbers written out as JSON
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UNSIZED_EMPTY_FRAME = _ZSTD_MAGIC + b"\0\0\1\0\0"


def most_encoded_bytes(config: Mapping[str, Any], nbytes: int) -> int:
    """Return the most that a codec, as numcodecs spells it, makes of `nbytes`."""
    name = config["id"]
    if name in _SAME_SIZE:
        return nbytes + 1
    if name in COMPRESSORS or name in CHECKSUMS:
        return nbytes + nbytes // 4 + 2**10
    if name in _CONVERTERS:
        decoded = np.dtype(config.get("decode_dtype") or config.get("dtype") or "u1")
        encoded = np.dtype(config.get("encode_dtype") or config.get("astype") or decoded)
        return nbytes * max(ceil_div(encoded.itemsize, max(decoded.itemsize, 1)), 1)
    return nbytes * _UNKNOWN_GROWTH + 2**10


def inflate(codec: Any, data: Any, limit_bytes: int | None, out: np.ndarray | None = None) -> Any:
    """Decode `data`, or raise `ValueError` as soon as it passes `limit_bytes`.

    The result is the bytes `out` if they could be filled in place.
    """
    name = codec.codec_id
    stated_bytes = _stated_bytes(name, data)
    if limit_bytes is None or name not in COMPRESSORS:
        return codec.decode(data)
    if stated_bytes is not None and stated_bytes > limit_bytes:
        raise ValueError(f"it holds {stated_bytes:,} bytes of data, more than it should")
    if out is not None and out.nbytes != stated_bytes:
        out = None  # numcodecs would leave the rest of it unfilled
    if name == "zstd":
        return _inflate_zstd(codec, data, stated_bytes, limit_bytes, out)
    if stated_bytes is not None:
        decoded = codec.decode(data, out)
        return decoded if out is None else out
    if name == "zlib":
        stream = zlib.decompressobj()
        decoded = stream.decompress(data, limit_bytes + 1)
        if len(decoded) <= limit_bytes and not stream.eof:
            raise ValueError("it is truncated")
    else:
        with _opened(codec, io.BytesIO(data)) as file:
            decoded = file.read(limit_bytes + 1)
    if len(decoded) > limit_bytes:
        raise ValueError("it holds more data than it should")
    return decoded


def _opened(codec: Any, file: io.BytesIO) -> Any:
    if codec.codec_id == "lzma":
        return lzma.open(file, format=codec.format, filters=codec.filters)
    return gzip.open(file) if codec.codec_id == "gzip" else bz2.open(file)


def _inflate_zstd(
    codec: Any, data: Any, stated_bytes: int | None, limit_bytes: int, out: np.ndarray | None
) -> np.ndarray:
    if stated_bytes:
        out = np.empty(stated_bytes, np.uint8) if out is None else out
        try:
            codec.decode(data, out)
            return out
        except (ValueError, RuntimeError):
            pass  # more frames may follow the first
    # numcodecs tells how much of a buffer it filled only if a frame states no size, and only in
    # an error.
    out = np.empty(limit_bytes, np.uint8)
    try:
        codec.decode(b"".join([data, _UNSIZED_EMPTY_FRAME]), out)
    except RuntimeError as error:
        if filled := re.search(r"expected to decompress \d+, got (\d+)", str(error)):
            return out[: int(filled[1])]
        raise
    return out


def _stated_bytes(name: str, data: Any) -> int | None:
    """Return the decoded length that the header of the first frame states."""
    if name == "blosc":
        length_bytes, _, frame_bytes = struct.unpack_from("<3I", data, 4)
        if frame_bytes > len(data):  # Blosc would read past the end
            raise ValueError("it is truncated")
        return int(length_bytes)
    if name == "lz4":
        return int(struct.unpack_from("<I", data)[0])
    if name == "zstd" and bytes(data[:4]) == _ZSTD_MAGIC:  # RFC 8878, 3.1.1.1
        flags = int(data[4])
        one_segment = flags >> 5 & 1
        start = 6 - one_segment + (0, 1, 2, 4)[flags & 3]
        if width := (one_segment, 2, 4, 8)[flags >> 6]:
            return int.from_bytes(data[start : start + width], "little") + 256 * (width == 2)
    return None

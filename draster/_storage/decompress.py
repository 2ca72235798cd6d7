"""Decompress bytes without letting a damaged chunk grow far past the size that it should have."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Mapping
from typing import Any

import deflate
import numpy as np

Config = Mapping[str, Any]  # a codec as numcodecs spells it, with its "id"

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")  # those that numcodecs has
LZF = "imagecodecs_lzf"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UNSIZED_EMPTY_FRAME = ZSTD_MAGIC + b"\0\0\1\0\0"


def decompress(config: Config, data: Any, limit_bytes: int, out: np.ndarray | None = None) -> Any:
    """Return the decompressed bytes, which are `out` if it could be filled in place.

    Raises the codec's own error, or `ValueError`, if they are damaged or pass `limit_bytes`.
    """
    import numcodecs

    name = config["id"]
    if name == "zlib":
        return deflate.zlib_decompress(data, limit_bytes)
    if name == LZF:
        import imagecodecs

        return imagecodecs.lzf_decode(data, out=limit_bytes)
    if name in ("gzip", "bz2", "lzma"):
        with _open_stream(config, io.BytesIO(data)) as file:
            if len(decoded := file.read(limit_bytes + 1)) > limit_bytes:
                raise ValueError("it holds more data than it should")
        return decoded
    stated_bytes = stated_size(name, data)
    if stated_bytes > limit_bytes:
        raise ValueError(f"it claims that it holds {stated_bytes:,} bytes, more than it should")
    if out is None or out.nbytes != stated_bytes:
        out = np.empty(stated_bytes, np.uint8)
    if stated_bytes or name != "zstd":
        try:
            getattr(numcodecs, name).decompress(data, out)
            return out
        except (ValueError, RuntimeError):
            if name != "zstd":  # in zstd, more frames may follow the first
                raise
    # numcodecs tells how much of a buffer it filled only if a frame states no size, and only in
    # an error.
    out = np.empty(limit_bytes, np.uint8)
    try:
        numcodecs.zstd.decompress(b"".join([data, _UNSIZED_EMPTY_FRAME]), out)
    except RuntimeError as error:
        if filled := re.search(r"expected to decompress \d+, got (\d+)", str(error)):
            return out[: int(filled[1])]
        raise
    return out


def _open_stream(config: Config, file: io.BytesIO) -> Any:
    if config["id"] == "lzma":
        container = config.get("format", lzma.FORMAT_XZ)
        return lzma.open(file, format=container, filters=config.get("filters"))
    return gzip.open(file) if config["id"] == "gzip" else bz2.open(file)


def check_blosc_frame(data: Any) -> None:
    """Raise `ValueError` if a frame is cut short, since Blosc would read past its end."""
    frame_bytes = max(int.from_bytes(data[12:16], "little"), 16)
    if frame_bytes > len(data):
        raise ValueError(f"it claims to take {frame_bytes:,} bytes, and has {len(data):,}")


def stated_size(name: str, data: Any) -> int:
    """Return the decoded length that the header of the first frame states, or else 0."""
    if name == "blosc":
        check_blosc_frame(data)
        return int.from_bytes(data[4:8], "little")
    if name == "lz4":
        return int.from_bytes(data[:4], "little")
    if bytes(data[:4]) != ZSTD_MAGIC:
        return 0
    flags = int(data[4])  # RFC 8878, 3.1.1.1
    one_segment = flags >> 5 & 1
    start = 6 - one_segment + (0, 1, 2, 4)[flags & 3]
    width = (one_segment, 2, 4, 8)[flags >> 6]
    return int.from_bytes(data[start : start + width], "little") + 256 * (width == 2)

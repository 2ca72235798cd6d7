"""Judge encoded chunks without decoding them, so that they can be copied as they are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draster._regions.box import Shape
from draster._storage.codecs import CHECKSUMS, Codecs
from draster._storage.decompress import ZSTD_MAGIC, stated_size


def alike(first: Codecs, second: Codecs, itemsize: int) -> bool:
    """Tell whether two chains are the same but for how their formats spell them."""

    def settings(codecs: Codecs) -> list[dict[str, Any]]:
        # A Blosc frame states its own item size.
        found = [{k: v for k, v in c.items() if v and k != "typesize"} for c in codecs.configs]
        for config in found:
            if config["id"] == "blosc" and config.get("shuffle") == -1:
                config["shuffle"] = 2 if itemsize == 1 else 1
        return found

    plain = all(type(codecs) is Codecs and codecs.stored is None for codecs in (first, second))
    return plain and not first.raw and settings(first) == settings(second)


def check_whole(codecs: Codecs, data: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Raise the codec's error if a chunk is cut short or fails its checksum.

    A zstd or Blosc frame shows that in its headers. Any other chunk is decoded, which still
    costs far less than encoding it.
    """
    names, frame = [config["id"] for config in codecs.configs], data
    while names and names[-1] in CHECKSUMS:
        names.pop()
        frame = memoryview(codecs.undo(len(names), frame, len(frame))).cast("B")
    if names and set(names[:-1]) <= {"shuffle"} and names[-1] in ("zstd", "blosc"):
        length = _zstd_length(frame) if names[-1] == "zstd" else _blosc_length(frame)
        if (
            length == len(frame)
            and stated_size(names[-1], frame) == math.prod(shape) * dtype.itemsize
        ):
            return
    codecs.decode(data, np.empty(shape, dtype))


def _blosc_length(frame: Any) -> int:
    return int.from_bytes(frame[12:16], "little")


def _zstd_length(frame: Any) -> int | None:
    """Return where the first frame ends, by the lengths of its blocks (RFC 8878, 3.1.1)."""
    if len(frame) < 9 or bytes(frame[:4]) != ZSTD_MAGIC:
        return None
    flags = frame[4]
    one_segment = flags >> 5 & 1
    at = 6 - one_segment + (0, 1, 2, 4)[flags & 3] + (one_segment, 2, 4, 8)[flags >> 6]
    while at + 3 <= len(frame):
        header = int.from_bytes(frame[at : at + 3], "little")
        at += 3 + (1 if header >> 1 & 3 == 1 else header >> 3)  # a run of one byte takes one
        if header & 1:
            return at + (flags & 4)  # its checksum, if it has one
    return None

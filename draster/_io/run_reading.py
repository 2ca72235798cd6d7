"""Read one run from each of many files, end to end, through one buffer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np

from draster._io import ranges
from draster._io.folder import Folder, Span, not_found
from draster._kernels import Int64s, kernels_for


def read_runs(
    folder: Folder, keys: Sequence[str], starts: Int64s, stops: Int64s, buffer: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the start of `buffer` each time that it is full, and at the end.

    Raises `FileNotFoundError` if a file is missing, and `ValueError` if one is short.
    """
    ends = np.cumsum(stops - starts)
    total = int(ends[-1])
    for low in range(0, total, len(buffer)):
        high = min(low + len(buffer), total)
        first, last = np.searchsorted(ends, [low + 1, high]).tolist()
        edges = np.concatenate([[low], ends[first:last], [high]])
        sizes = np.diff(edges)
        used = np.flatnonzero(sizes)
        files = used + first
        offsets = stops[files] - (ends[files] - edges[used])
        runs = [keys[n] for n in files.tolist()], offsets, sizes[used], edges[used] - low
        if folder.remote or not _read_together(folder, *runs, buffer):
            _read_each(folder, *runs, buffer)
        yield buffer[: high - low]


def read_runs_overhead_bytes(folder: Folder, buffer_bytes: int) -> int:
    return ranges.REMOTE_COPIES * buffer_bytes if folder.remote else 0


def _read_together(
    folder: Folder, keys: list[str], offsets: Int64s, sizes: Int64s, places: Int64s, out: np.ndarray
) -> bool:
    """Read local files without the GIL. Return False if anything fails."""
    from draster._io import syscalls

    prefix, address = os.path.join(folder.location, ""), kernels_for("cpu").address
    names = np.frombuffer(os.fsencode(prefix + f"\0{prefix}".join(keys) + "\0"), np.uint8)
    paths = np.concatenate([[0], np.flatnonzero(names == 0)[:-1] + 1]) + address(names)
    with contextlib.suppress(OSError):
        return np.array_equal(
            syscalls.read_runs(paths, offsets, sizes, places + address(out)), sizes
        )
    return False


def _read_each(
    folder: Folder, keys: list[str], offsets: Int64s, sizes: Int64s, places: Int64s, out: np.ndarray
) -> None:
    spans = list(map(Span, keys, offsets.tolist(), (offsets + sizes).tolist()))
    answers = folder.read_many(spans, ranges.MAX_IN_FLIGHT)
    for key, size, place, data in zip(keys, sizes.tolist(), places.tolist(), answers, strict=True):
        if data is None:
            raise not_found(folder.locate(key))
        if len(data) != size:
            raise ranges.corrupt(folder.locate(key), "it ends before its data does")
        out[place : place + size] = np.frombuffer(data, np.uint8)

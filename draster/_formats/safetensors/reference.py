"""Read a tensor through the safetensors library."""

from __future__ import annotations

import functools

import numpy as np

from draster._regions.box import Box
from draster._storage.reference import LibrarySource
from draster._storage.source import Source


def through_safetensors(ours: Source, name: str) -> Source:
    """Return `ours` itself if the library is absent, or cannot give the tensor to NumPy."""
    read, corner = functools.partial(_read, ours.label, name), Box.whole((1,) * len(ours.shape))
    try:
        read(corner, np.empty(corner.shape, ours.dtype))
    except Exception:  # the library's own errors have no narrower base
        return ours
    return LibrarySource(ours, read)


def _read(path: str, name: str, box: Box, out: np.ndarray) -> None:
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        out[...] = file.get_slice(name)[box.slices] if box.shape else file.get_tensor(name)

"""Read a tensor through the safetensors library."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from draster._regions.box import Box
from draster._storage.reference import LibrarySource
from draster._storage.source import Source


def through_safetensors(ours: Source, name: str) -> Source:
    """Return `ours` itself if the library is absent, or cannot give the tensor to NumPy."""
    try:
        _values(ours.label, name, Box.whole((1,) * len(ours.shape)))
    except Exception:  # the library's own errors have no narrower base
        return ours
    return LibrarySource(ours, functools.partial(_read, ours.label, name))


def _values(path: str, name: str, box: Box) -> Any:
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        return file.get_slice(name)[box.slices] if box.shape else file.get_tensor(name)


def _read(path: str, name: str, box: Box, out: np.ndarray) -> None:
    out[...] = _values(path, name, box)

"""Report the namespace's capabilities, devices and dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._api.namespace import dtypes
from draster._kernels import checked_device
from draster._limits import MAX_RANK


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return "cpu"

    def default_dtypes(self, *, device: str | None = None) -> dict[str, np.dtype[Any]]:
        checked_device(device)
        return {
            "real floating": np.dtype("float64"),
            "complex floating": np.dtype("complex128"),
            "integral": np.dtype("int64"),
            "indexing": np.dtype("int64"),
        }

    def devices(self) -> tuple[str, ...]:
        try:
            import cupy
        except ImportError:
            return ("cpu",)
        return ("cpu", "cuda") if cupy.is_available() else ("cpu",)

    def dtypes(
        self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, np.dtype[Any]]:
        checked_device(device)
        return {d.name: d for d in dtypes.STANDARD if kind is None or np.isdtype(d, kind)}


def __array_namespace_info__() -> Info:
    """Return the namespace's capabilities, devices and dtypes."""
    return Info()

"""Translate between a map's affine transform and its two axes.

Each axis's `frame` is its direction on the map and then the CRS, as in "1.0 0.0 EPSG:32633". Its
scale and offset count along that direction, so a rotated grid follows the data like any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draster._storage.axes import Axis

_X_NAMES, _Y_NAMES = ("x", "lon", "longitude", "rlon"), ("y", "lat", "latitude", "rlat")


class Place(NamedTuple):
    crs: str  # "" if it is not known
    # As in GDAL: the corner's x, its step by column and by row, and then the same for y.
    transform: tuple[float, ...]

    @property
    def is_rotated(self) -> bool:
        return bool(self.transform[2] or self.transform[4])

    def axes(self, unit: str | None = None) -> tuple[Axis, Axis] | None:
        """Return the axes of rows and columns, or None if the transform is not one of a grid."""
        x, a, b, y, d, e = self.transform
        if not all(map(math.isfinite, self.transform)) or a * e == b * d:
            return None
        scales = (math.hypot(b, e), math.hypot(a, d)) if self.is_rotated else (e, a)
        directions = np.array([[b, a], [e, d]]) / scales + 0.0
        offsets = np.linalg.solve(directions, [x + (a + b) / 2, y + (d + e) / 2]).tolist()
        frames = [f"{dx!r} {dy!r} {self.crs}" for dx, dy in directions.T.tolist()]
        rows, columns = (
            Axis(None, unit, scale, offset, frame=frame)
            for scale, offset, frame in zip(scales, offsets, frames, strict=True)
        )
        return rows, columns


def place_of(rows: Axis, columns: Axis) -> Place | None:
    """Return where a plane lies, or None unless both of its axes are placed on one map."""
    steps, corner, systems = [], np.zeros(2), set()
    for axis in (columns, rows):
        if not axis.frame or not axis.scale:
            return None
        *direction, crs = axis.frame.split(" ", 2)
        steps.append(np.array(direction, float) * axis.scale + 0.0)
        corner += np.array(direction, float) * ((axis.offset or 0) - axis.scale / 2)
        systems.add(crs)
    transform = tuple(np.column_stack([corner, *steps]).ravel().tolist())
    return Place(crs, transform) if len(systems) == 1 else None


def map_axes(dims: Sequence[str | None]) -> tuple[int, int]:
    """Return the axes that a `GeoTransform` counts as rows and columns: by name, or the last."""
    names = [(dim or "").lower() for dim in dims]
    y, x = ([n for n, name in enumerate(names) if name in known] for known in (_Y_NAMES, _X_NAMES))
    return (y[0], x[0]) if y and x else (len(dims) - 2, len(dims) - 1)

"""Place a variable's axes on the map that its CF grid mapping and coordinates describe."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from draster._api.datasets.conventions import resolve
from draster._storage.georeference import Place, map_axes
from draster._storage.metadata import Metadata

_CRS_ATTRS = ("crs_wkt", "spatial_ref", "geotiff_keys")


def mapping_name(names: Container[str], user: str, metadata: Metadata) -> str | None:
    text = metadata.attrs.get("grid_mapping")
    if not isinstance(text, str) or not text.split() or len(metadata.dims or ()) < 2:
        return None
    return resolve(names, user, text.split()[0].removesuffix(":"))


def stated_transform(mapping: Mapping[str, Any]) -> tuple[float, ...] | None:
    value = mapping.get("GeoTransform", ())
    with contextlib.suppress(ValueError, TypeError):
        numbers = tuple(map(float, value.split() if isinstance(value, str) else value))
        return numbers if len(numbers) == 6 else None
    return None


def with_map_axes(
    metadata: Metadata,
    mapping: Mapping[str, Any],
    transform: tuple[float, ...] | None,
    line: Callable[[str], np.ndarray | None],
) -> Metadata | None:
    """Place the axes by `transform`, or by the coordinates where these say otherwise.

    `line` reads a dimension's coordinate. Return None if the grid is not regular.
    """
    crs = next((str(mapping[key]) for key in _CRS_ATTRS if key in mapping), "")
    if not crs and not transform:
        return None
    dims = metadata.dims or ()
    numbers = map_axes(dims)
    x, a, b, y, d, e = transform or (np.nan, np.nan, 0, np.nan, 0, np.nan)
    if not (b or d):
        y, e = _fitted(y, e, line(dims[numbers[0]] or ""))
        x, a = _fitted(x, a, line(dims[numbers[1]] or ""))
    if not (placed := Place(crs, (x, a, b, y, d, e)).axes()):
        return None
    axes = list(metadata.named_axes(len(dims)))
    for number, axis in zip(numbers, placed, strict=True):
        axes[number] = replace(axis, name=dims[number])
    return metadata.with_axes(axes)


def _fitted(edge: float, step: float, centres: np.ndarray | None) -> tuple[float, float]:
    """Return the first edge and the step of these centres, or NaN if they are uneven."""
    if centres is None or not centres.size or centres.dtype.kind not in "iuf":
        return edge, step
    values, counts = centres.astype(float), np.arange(centres.size) + 0.5
    rounding = 2 * float(np.spacing(abs(centres).max())) if centres.dtype.kind == "f" else 0
    own = (values[-1] - values[0]) / (values.size - 1) if values.size > 1 else step
    for start, size in [(edge, step), (values[0] - own / 2, own)]:
        if abs(start + size * counts - values).max() <= abs(size) / 1000 + rounding:
            return float(start), float(size)
    return np.nan, np.nan

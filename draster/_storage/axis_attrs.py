"""Spell axes as attributes, for the formats that have no place of their own for them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from draster._storage.axes import Axis
from draster._storage.metadata import Metadata

# Each attribute is a dict by dimension name.
_FIELDS = {
    "pixel_size": "scale",
    "pixel_unit": "unit",
    "pixel_offset": "offset",
    "axis_labels": "labels",
}


def with_axes_from_attrs(metadata: Metadata, shape: tuple[int, ...]) -> Metadata:
    """Move what the attributes say of the axes to `axes`, where it follows the data."""
    attrs, dims = metadata.attrs, metadata.dims
    if metadata.axes or not dims or ("pixel_size" not in attrs and "axis_labels" not in attrs):
        return metadata
    left = {key: dict(attrs[key]) for key in _FIELDS if isinstance(attrs.get(key), Mapping)}
    sizes, units, offsets, labels = (left.get(key, {}) for key in _FIELDS)
    axes = []
    for dim, length in zip(dims, shape, strict=True):
        axis = Axis(dim)
        if _is_number(sizes.get(dim)) and _is_number(offsets.get(dim, 0)):
            axis = Axis(dim, units.pop(dim, None), sizes.pop(dim), offsets.pop(dim, None))
        elif isinstance(labels.get(dim), list) and len(labels[dim]) == length:
            axis = Axis(dim, labels=tuple(labels.pop(dim)))
        axes.append(axis)
    return dataclasses.replace(metadata, attrs={**attrs, **left}).with_axes(axes)


def with_axes_of(own: Metadata, common: Metadata, shape: tuple[int, ...]) -> Metadata:
    """Return the metadata that several files have in common, with one file's own axes."""
    common, axes = with_axes_from_attrs(common, shape), with_axes_from_attrs(own, shape).axes
    return common if axes is common.axes else dataclasses.replace(common, axes=axes)


def attrs_with_axes(metadata: Metadata, axes: Sequence[Axis] = ()) -> Mapping[str, Any]:
    """Return the attributes, with what is true of the named axes now, or with `axes` instead."""
    attrs = metadata.attrs
    if metadata.axes is None and not any(attrs.get(key) == {} for key in _FIELDS):
        return attrs
    own = metadata.named_axes(len(metadata.dims or ()))
    attrs, stale = dict(attrs), {*unfollowed(metadata), *[a.name for a in own if a.scale]}
    axes = [axis for axis in axes or own if axis.name]
    for key, name in _FIELDS.items():
        values = {axis.name: value for axis in axes if (value := getattr(axis, name))}
        if name == "labels":
            values = {dim: list(v) for dim, v in values.items() if set(v) != {None}}
        if isinstance(others := attrs.get(key, {}), Mapping):
            attrs[key] = {**{k: v for k, v in others.items() if k not in stale}, **values}
            if not attrs[key] and not (key == "pixel_unit" and attrs.get("pixel_size")):
                del attrs[key]
    return attrs


def unfollowed(metadata: Metadata) -> list[str]:
    """Return the dimensions whose size a file stated before any axis had their name."""
    sizes = metadata.attrs.get("pixel_size")
    if metadata.axes is None or not isinstance(sizes, Mapping):
        return []
    axes = metadata.named_axes(len(metadata.axes))
    return [a.name for a in axes if a.name and not a.scale and _is_number(sizes.get(a.name))]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

"""Spell axes as attributes, for the formats that have no place of their own for them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from draster._storage.axes import Axis
from draster._storage.metadata import Metadata

# Each attribute is a dict by dimension name.
_FIELDS = {
    "pixel_size": "scale",
    "pixel_unit": "unit",
    "pixel_offset": "offset",
    "axis_labels": "labels",
    "pixel_frame": "frame",
}
AXIS_ATTRS = tuple(_FIELDS)


def with_axes_from_attrs(metadata: Metadata, shape: tuple[int, ...]) -> Metadata:
    """Move what the attributes say of the axes to `axes`, where it follows the data."""
    attrs, dims = metadata.attrs, metadata.dims
    if metadata.axes or not dims or ("pixel_size" not in attrs and "axis_labels" not in attrs):
        return metadata
    left = {key: found for key in _FIELDS if (found := as_dict(attrs.get(key))) is not None}
    sizes, units, offsets, labels, frames = (left.get(key, {}) for key in _FIELDS)
    axes = []
    for dim, length in zip(dims, shape, strict=True):
        axis = Axis(dim)
        if _is_number(sizes.get(dim)) and _is_number(offsets.get(dim, 0)):
            axis = Axis(dim, units.pop(dim, None), sizes.pop(dim), offsets.pop(dim, None))
            if re.match(r"(-?\d[\d.]*(e[-+]\d+)? ){2}", str(frames.get(dim))):
                axis = dataclasses.replace(axis, frame=frames.pop(dim))
        elif isinstance(labels.get(dim), list) and len(labels[dim]) == length:
            details = metadata.encoding.get("label_details", {}).get(dim)
            axis = Axis(dim, labels=tuple(labels.pop(dim)), details=details)
        axes.append(axis)
    return dataclasses.replace(metadata, attrs={**attrs, **left}).with_axes(axes)


def with_axes_of(own: Metadata, common: Metadata, shape: tuple[int, ...]) -> Metadata:
    """Return the metadata that several files have in common, with one file's own axes."""
    common, axes = with_axes_from_attrs(common, shape), with_axes_from_attrs(own, shape).axes
    return common if axes is common.axes else dataclasses.replace(common, axes=axes)


def attrs_with_axes(metadata: Metadata, *, spelled: bool = True) -> Mapping[str, Any]:
    """Return the attributes, with what is true of the named axes now if that is to be `spelled`."""
    attrs = metadata.attrs
    if metadata.axes is None and not (attrs and any(attrs.get(key) == {} for key in _FIELDS)):
        return attrs
    own = metadata.named_axes(len(metadata.dims or ()))
    attrs, stale = dict(attrs), {*unfollowed(metadata), *[a.name for a in own if a.scale]}
    axes = [axis for axis in own if axis.name and spelled]
    for key, name in _FIELDS.items():
        values = {axis.name: value for axis in axes if (value := getattr(axis, name))}
        if name == "labels":
            values = {dim: list(v) for dim, v in values.items() if set(v) != {None}}
        if isinstance(others := attrs.get(key, {}), Mapping):
            attrs[key] = {**{k: v for k, v in others.items() if k not in stale}, **values}
            if not attrs[key] and not (key == "pixel_unit" and attrs.get("pixel_size")):
                del attrs[key]
    return attrs


def without_axis_attrs(metadata: Metadata) -> Metadata:
    """Leave out what the attributes say of axes that have no names, and so cannot be followed."""
    stale = [key for key in _FIELDS if as_dict(metadata.attrs.get(key))]
    attrs = {key: value for key, value in metadata.attrs.items() if key not in stale}
    notes = [f"the attribute {key}" for key in stale]
    return dataclasses.replace(metadata, attrs=attrs, dropped=(*metadata.dropped, *notes))


def unfollowed(metadata: Metadata) -> list[str]:
    """Return the dimensions whose size a file stated before any axis had their name."""
    sizes = metadata.attrs.get("pixel_size")
    if metadata.axes is None or not isinstance(sizes, Mapping):
        return []
    axes = metadata.named_axes(len(metadata.axes))
    return [a.name for a in axes if a.name and not a.scale and _is_number(sizes.get(a.name))]


def as_dict(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, str):  # as HDF5 holds a dict
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return dict(value) if isinstance(value, Mapping) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

"""Translate an image's `multiscales` and `omero` to axes, and back."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from draster._formats.ome.versions import Attrs
from draster._regions.box import Shape
from draster._storage.axes import Axis
from draster._storage.pyramid import kinds_of
from draster._storage.units import find_unit

Axes = tuple[Axis, ...]

ORIGIN = "origin"  # in a channel's details: its image's location, and its number there
_TRANSFORMS = "coordinateTransformations"
_COLORS = ("0000FF", "00FF00", "FF0000", "FF00FF", "00FFFF", "FFFF00")
_DEFAULT_PLANES = ("defaultT", "defaultZ")


def level_paths(ome: Attrs) -> list[str]:
    """Return the paths of an image's levels, or none if the group is not an image."""
    match ome:
        case {"multiscales": [{"datasets": list(datasets)}, *_]}:
            paths = [one.get("path") if isinstance(one, Mapping) else None for one in datasets]
            return [path.strip("/") for path in paths if isinstance(path, str)]
    return []


def read_axes(ome: Attrs, shapes: Mapping[str, Shape], location: str = "") -> dict[str, Axes]:
    """Return the axes of the levels in `shapes`. Raise `ValueError` if the metadata is invalid."""
    try:
        entry, full = ome["multiscales"][0], next(iter(shapes.values()))
        datasets = dict(zip(level_paths(ome), entry["datasets"], strict=True))
        levels = {p: _axes(entry, datasets[p], shape, full) for p, shape in shapes.items()}
    except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(
            f"its OME metadata is invalid or does not fit its arrays: {error!r}"
        ) from None
    factors = [
        [_factor(*both) for both in zip(levels[a], levels[b], shapes[a], shapes[b], strict=True)]
        for a, b in itertools.pairwise(levels)
    ]
    return {
        path: tuple(
            _channels(axis, ome, length, location)
            if axis.kind == "channel" and length == full[a] and not axis.unit
            else dataclasses.replace(axis, factors=tuple([f[a] for f in factors[number:]]))
            for a, (axis, length) in enumerate(zip(axes, shapes[path], strict=True))
        )
        for number, (path, axes) in enumerate(levels.items())
    }


def _axes(entry: Attrs, dataset: Attrs, shape: Shape, full: Shape) -> list[Axis]:
    # Versions before 0.4 have bare names or none, and no scales.
    stated = [{"name": a} if isinstance(a, str) else a for a in entry.get("axes", "tczyx")]
    stated_scale = _TRANSFORMS in dataset
    scales = [1.0 if stated_scale else round(m / n) for m, n in zip(full, shape, strict=True)]
    offsets = [0.0] * len(shape)
    for step in [*dataset.get(_TRANSFORMS, ()), *(entry.get(_TRANSFORMS) or ())]:
        if step["type"] == "scale":
            scales = [s * float(f) for s, f in zip(scales, step["scale"], strict=True)]
            offsets = [o * float(f) for o, f in zip(offsets, step["scale"], strict=True)]
        elif step["type"] != "identity":
            offsets = [o + float(t) for o, t in zip(offsets, step["translation"], strict=True)]
    if not all(map(math.isfinite, [*scales, *offsets])):
        raise ValueError("a scale or a translation is not finite")
    axes = [
        Axis(str(a["name"]), a.get("unit"), float(scale) or 1.0, offset or None, kind=a.get("type"))
        for a, scale, offset in zip(stated, scales, offsets, strict=True)
    ]
    return [dataclasses.replace(a, kind=kind) for a, kind in zip(axes, kinds_of(axes), strict=True)]


def _factor(fine: Axis, coarse: Axis, fine_length: int, coarse_length: int) -> int:
    ratio = round((coarse.scale or 1) / (fine.scale or 1))
    return ratio if ratio > 1 else max(1, round(fine_length / max(coarse_length, 1)))


def _channels(axis: Axis, ome: Attrs, length: int, location: str) -> Axis:
    stated: list[Any] = [{}] * length
    match ome:
        case {"omero": {"channels": list(found)}} if len(found) == length:
            stated = [one if isinstance(one, Mapping) else {} for one in found]
    details = tuple([{**one, ORIGIN: (location, i)} for i, one in enumerate(stated)])
    labels = tuple([one.get("label") for one in stated])
    return Axis(axis.name, labels=labels, details=details, kind="channel")


def why_no_image(axes: Sequence[Axis]) -> str | None:
    """Return why OME-Zarr cannot have these axes in any order, or None if it can."""
    names, kinds = [axis.name for axis in axes], kinds_of(axes)
    others = [kind for kind in kinds if kind not in ("space", "time", "channel")]
    if not 2 <= len(axes) <= 5:
        return f"an image has 2 to 5 axes, not {len(axes)}"
    if None in names or len(set(names)) < len(names):
        return "each axis needs a name of its own: give them as dims (--dims), such as c,z,y,x"
    if kinds.count("space") not in (2, 3) or len(others) > 1:
        return (
            "an image has two or three axes of space, and at most one each of time, channels and "
            f"another kind, but these are {', '.join(map(str, names))}: rename them with dims "
            "(--dims), such as t,c,z,y,x"
        )
    return None


def image_order(axes: Sequence[Axis]) -> list[int]:
    """Return the axes' numbers in the order that OME-Zarr demands: time first and space last."""
    ranks = [{"time": 0, "space": 2}.get(kind or "", 1) for kind in kinds_of(axes)]
    return sorted(range(len(axes)), key=ranks.__getitem__)


def multiscales(old: Attrs, levels: Mapping[str, Axes], method: str | None) -> dict[str, Any]:
    """Describe levels by path. `method` is None unless some were built anew."""
    full = next(iter(levels.values()))
    entry = {key: value for key, value in old.items() if key != _TRANSFORMS}
    entry["axes"] = [_spelled(*pair) for pair in zip(full, kinds_of(full), strict=True)]
    # Scales must grow from level to level, so several levels state a flip once, for all of them.
    signs = [math.copysign(1, axis.scale or 1) if len(levels) > 1 else 1.0 for axis in full]
    if flipped := [repr(axis.name) for axis, sign in zip(full, signs, strict=True) if sign < 0]:
        warnings.warn(
            f"positions fall along {' and '.join(flipped)}, which a pyramid can state only as a "
            "scale of -1 for all its levels; readers that ignore it give them the wrong sign",
            stacklevel=2,
        )
        entry[_TRANSFORMS] = [{"type": "scale", "scale": signs}]
    entry["datasets"] = []
    for path, axes in levels.items():
        scale = [sign * (axis.scale or 1) for sign, axis in zip(signs, axes, strict=True)]
        shift = [sign * (axis.offset or 0) + 0.0 for sign, axis in zip(signs, axes, strict=True)]
        steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
        entry["datasets"].append({"path": path, _TRANSFORMS: steps})
    if method:
        entry |= {"type": method, "metadata": {"method": "draster.downsample"}}
    return entry


def _spelled(axis: Axis, kind: str | None) -> dict[str, Any]:
    unit = known.name if (known := find_unit(axis.unit)) else axis.unit
    return {k: v for k, v in {"name": axis.name, "type": kind, "unit": unit}.items() if v}


def omero(old: Any, axes: Axes, dtype: np.dtype[Any]) -> dict[str, Any] | None:
    """Describe the channels, if anything is known of them."""
    kinds = kinds_of(axes)
    if "channel" not in kinds or not (axis := axes[kinds.index("channel")]).labels:
        return None
    details = [
        {key: value for key, value in (one or {}).items() if key not in (ORIGIN, "label")}
        for one in axis.details or [None] * len(axis.labels)
    ]
    if not any(details) and all(label is None for label in axis.labels):
        return None
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    window = {"min": low, "max": high, "start": low, "end": high}
    channels = []
    for number, (label, own) in enumerate(zip(axis.labels, details, strict=True)):
        color = _COLORS[number % len(_COLORS)] if len(details) > 1 else "FFFFFF"
        named = {} if label is None else {"label": str(label)}
        channels.append({**named, "active": True, "color": color, **own})
        channels[-1]["window"] = window | (own.get("window") or {})
    return {**without_default_planes(old), "channels": channels}


def without_default_planes(old: Any) -> dict[str, Any]:
    """Leave out of `omero` the planes to show first, which are given by position."""
    new = dict(old) if isinstance(old, Mapping) else {}
    if isinstance(shown := new.get("rdefs"), Mapping):
        new["rdefs"] = {k: 0 if k in _DEFAULT_PLANES else v for k, v in shown.items()}
    return new

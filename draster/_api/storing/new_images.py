"""Name, order and place arrays that are to become images."""

from __future__ import annotations

import itertools
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from draster._api.conversion.values import load
from draster._api.datasets.conventions import data_variables
from draster._api.storing.axes import Arrays, axes_of, with_axes
from draster._expr import build
from draster._expr.levels import coarser_names
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._formats.ome.collections import Groups, new_collection, new_labels
from draster._formats.ome.multiscales import image_order, why_no_image
from draster._formats.ome.reader import annotated_image
from draster._formats.ome.versions import ome_of, with_ome, without_ome
from draster._storage.axes import Axis
from draster._storage.axis_attrs import attrs_with_axes
from draster._storage.pyramid import kinds_of, pyramid_of
from draster._storage.units import find_unit


def with_usual_names(x: Expr, *, has_channels: bool = False) -> Expr:
    """Name the unnamed axes where there is little doubt: as in yx, zyx and tczyx."""
    names = list(x.metadata.dims or [None] * x.ndim)
    if not any(names) and x.ndim == 5:
        names = list("tczyx")
    elif names[-2:] == [None, None] and not {"y", "x"} & {*names}:
        # The last axis may be a colour's.
        names[-2:] = [None, None] if x.ndim > 2 and x.shape[-1] <= 4 < x.shape[-2] else ["y", "x"]
    missing = [name for name in ("c" * has_channels + "z") if name not in names]
    unnamed = [number for number, name in enumerate(names) if name is None]
    if (
        len(unnamed) <= len(missing)
        and "y" in names[max(unnamed, default=0) :][1 : 2 + has_channels]
    ):
        for number, name in zip(unnamed, missing, strict=False):
            names[number] = name
    pairs = zip(axes_of(x), names, strict=True)
    return with_axes(x, [replace(axis, name=name) for axis, name in pairs])


def as_image(x: Expr) -> Expr:
    """Give each axis its kind, and each of space a scale. Only channels keep their labels."""
    axes = list(axes_of(x))
    for number, (axis, kind) in enumerate(zip(axes, kinds_of(axes), strict=True)):
        labels = axis.labels if kind == "channel" else None
        if any(axis.labels or ()) and not labels and not _only_counts(axis.labels or ()):
            what = f"the labels of axis {axis.name!r}: an image has them only for channels"
            warnings.warn(f"leaving out {what}", stacklevel=2)
        scale = axis.scale or (1.0 if kind == "space" else None)
        unit = None if axis.scale == 0 else axis.unit  # some tools put 0 for a step not known
        axes[number] = replace(axis, kind=kind, scale=scale, unit=unit, labels=labels)
    # The group states the scales, so the attributes do not repeat them.
    attrs = attrs_with_axes(x.metadata, spelled=False)
    metadata = replace(x.metadata, attrs=attrs, encoding={**x.metadata.encoding, "image": True})
    return x.with_metadata(metadata.with_axes(axes))


def _only_counts(labels: Sequence[Any]) -> bool:
    """Tell whether labels are evenly spaced whole numbers, as those in the names of planes are."""
    whole = all(isinstance(label, int) for label in labels)
    return whole and len({b - a for a, b in itertools.pairwise(labels)}) <= 1


def in_image_order(x: Expr, label: str) -> Expr:
    """Move time and channels to the front. Raise `ValueError` if no order makes an image."""
    if problem := why_no_image(axes := axes_of(x)):
        raise ValueError(f"{label}, of shape {x.shape}, cannot be OME-Zarr: {problem}")
    if (order := image_order(axes)) == list(range(x.ndim)):
        return x
    names = ", ".join(str(axes[number].name) for number in order)
    warnings.warn(f"storing the axes in the order {names}, as OME-Zarr demands", stacklevel=2)
    return build.permute(x, order)


def by_dimension(option: Any, x: Expr) -> Any:
    """Spell `chunks` or `shards` by name, so that they hold once the axes of `x` have moved."""
    dims = x.metadata.dims or ()
    if isinstance(option, Mapping):
        return {dims[k] if k in range(-x.ndim, x.ndim) else k: v for k, v in option.items()}
    if isinstance(option, tuple | list) and len(option) == len(dims):
        return dict(zip(dims, option, strict=True))
    return option


def _from_coordinate(axis: Axis, kind: str | None, line: Expr) -> Axis | None:
    """Return the axis that a coordinate describes, unless it is stated already, or None."""
    if axis.scale or axis.labels:
        return axis
    attrs = line.metadata.attrs
    values = load(line, "reading a coordinate", "cpu")
    if kind == "channel":
        return replace(axis, labels=tuple(values.astype(str).tolist()))
    if (
        values.dtype.kind not in "iuf"
        or not values.size
        or {"scale_factor", "add_offset"} & {*attrs}
    ):
        return None
    first, last = float(values[0]), float(values[-1])
    scale = (last - first) / (values.size - 1) if values.size > 1 else 1.0
    even = np.abs(np.linspace(first, last, values.size) - values).max() <= abs(scale) / 1000
    unit = attrs.get("units")
    if not (scale and even) or (unit and not find_unit(unit)):
        return None
    return replace(axis, unit=unit or None, scale=scale, offset=first)


def _levels_apart(exprs: Arrays) -> set[str]:
    """Return the lower levels that are arrays like any other, as in N5, if their image is here."""
    held = {place for x in exprs.values() for source in sources(x) for place in source.locations}
    return {name for name, x in exprs.items() if x.metadata.encoding.get("full_resolution") in held}


def as_images(exprs: Arrays, groups: Groups) -> tuple[Arrays, Groups]:
    """Make each array the one level of an image. Those under "labels/" are its labels."""
    data = data_variables({name: x.metadata for name, x in exprs.items()})
    exprs, others = dict(exprs), {name: x for name, x in exprs.items() if name not in data}
    lines = {
        posixpath.basename(n): n
        for n, x in others.items()
        if x.metadata.dims == (posixpath.basename(n),)
    }
    for name in data if lines else ():
        axes = list(axes_of(exprs[name]))
        for number, (axis, kind) in enumerate(zip(axes, kinds_of(axes), strict=True)):
            line = lines.get(axis.name or "")
            if line and (found := _from_coordinate(axis, kind, exprs[line])):
                axes[number] = found
                others.pop(line, None)
        exprs[name] = with_axes(exprs[name], axes)
    if others:
        what = ", ".join(map(repr, others))
        warnings.warn(f"leaving out {what}: OME-Zarr has only evenly spaced axes", stacklevel=2)
    following = coarser_names(exprs) | _levels_apart(exprs)
    data = [name for name in data if name not in following]
    pictures = [name for name in data if annotated_image(name) is None] or data
    if not pictures:
        raise ValueError("there is no array to store as OME-Zarr")
    paths, new = new_collection(pictures)
    places = dict(zip(pictures, paths, strict=True))
    for name in [name for name in data if name not in places]:
        image = annotated_image(name) or (pictures[0] if len(pictures) == 1 else "")
        if image not in pictures:
            raise ValueError(f"{name!r} holds labels, so call it IMAGE/labels/NAME after its image")
        if exprs[name].dtype.kind not in "iu":
            raise TypeError(
                f"{name!r} holds labels, which must be integers, not {exprs[name].dtype}"
            )
        holder, own = posixpath.join(places[image], "labels"), name.rpartition("labels/")[2]
        new[holder] = new_labels([*ome_of(new.get(holder, {})).get("labels", ()), own])
        places[name] = f"{holder}/{own}"

    arrays = {}
    for name, path in places.items():
        x = exprs[name]
        attrs = pyramid.attrs if (pyramid := pyramid_of(x.metadata)) else {}
        ome = ome_of(attrs)
        entry = {**ome.get("multiscales", [{}])[0], "datasets": [{"path": "0"}]}
        ome["multiscales"] = [{"name": name or "image", **entry}]
        if name not in pictures:
            ome.setdefault("image-label", {"source": {"image": "../../"}})
        elif isinstance(ome.get("image-label"), Mapping):
            ome["image-label"] = {k: v for k, v in ome["image-label"].items() if k != "source"}
        new[path] = with_ome(without_ome(attrs), path, ome)
        encoding = {**x.metadata.encoding, "new_image": True}
        arrays[posixpath.join(path, "0")] = x.with_metadata(replace(x.metadata, encoding=encoding))
    new[""] = {**without_ome(groups.get("", {})), **new[""]}
    return arrays, new

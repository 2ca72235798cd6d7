"""Store where arrays lie on a map as rioxarray reads it: coordinates, and a grid mapping."""

from __future__ import annotations

import posixpath
import warnings
from dataclasses import replace

import numpy as np

from draster._api.conversion.values import load
from draster._api.datasets.conventions import resolve
from draster._api.datasets.grid_mappings import mapping_name, stated_transform, with_map_axes
from draster._api.storing.axes import Arrays, axes_of, with_axes
from draster._expr import build
from draster._expr.nodes import Expr
from draster._formats.crs import crs_attrs
from draster._storage.axes import Axis, shared
from draster._storage.axis_attrs import with_axes_from_attrs
from draster._storage.georeference import Place, map_axes, place_of
from draster._storage.metadata import Metadata
from draster._storage.sink import LONE_NAME

_MAPPING = "spatial_ref"


def _place(metadata: Metadata) -> Place | None:
    if metadata.axes is None or len(metadata.axes) < 2:
        return None
    axes = metadata.named_axes(len(metadata.axes))
    return place_of(*(axes[number] for number in map_axes([axis.name for axis in axes])))


def _unplaced(x: Expr) -> Expr:
    """Leave it to the coordinates and the grid mapping to say where `x` lies."""
    if not any(axis.frame for axis in x.metadata.axes or ()):
        return x
    return with_axes(x, [Axis(axis.name) if axis.frame else axis for axis in axes_of(x)])


def with_current_places(exprs: Arrays) -> Arrays:
    """Place each array that has a grid mapping, and bring that one's `GeoTransform` up to date."""
    users: dict[str, list[str]] = {}
    for name, x in exprs.items():
        if mapping := mapping_name(exprs, name, x.metadata):
            users.setdefault(mapping, []).append(name)
    exprs = dict(exprs)
    for mapping, names in users.items():
        old = exprs[mapping].metadata
        exprs |= {name: _placed(exprs, name, old) for name in names}
        if not (stated := stated_transform(old.attrs)):
            continue
        place, *others = {_place(exprs[name].metadata) for name in names}
        attrs = dict(old.attrs)
        if place is None or others:
            del attrs["GeoTransform"]
            what = f"the GeoTransform of {mapping!r}"
            warnings.warn(f"leaving out {what}, which would no longer be true", stacklevel=2)
        elif not np.allclose(place.transform, stated, rtol=1e-13, atol=1e-13):
            attrs["GeoTransform"] = " ".join(map(repr, place.transform))
        exprs[mapping] = exprs[mapping].with_metadata(replace(old, attrs=attrs))
    # These lie on no grid any more: a transect, say.
    for name, x in exprs.items():
        if "GeoTransform" in x.metadata.attrs and name not in users and _is_orphan(exprs, name):
            attrs = {k: v for k, v in x.metadata.attrs.items() if k != "GeoTransform"}
            what = f"the GeoTransform of {name!r}"
            warnings.warn(f"leaving out {what}, which would no longer be true", stacklevel=2)
            exprs[name] = x.with_metadata(replace(x.metadata, attrs=attrs))
    return exprs


def _is_orphan(exprs: Arrays, name: str) -> bool:
    return bool(stated_transform(exprs[name].metadata.attrs)) and any(
        resolve(exprs, user, str(x.metadata.attrs.get("grid_mapping"))) == name
        for user, x in exprs.items()
    )


def _placed(exprs: Arrays, name: str, mapping: Metadata) -> Expr:
    x = exprs[name]

    def line(dim: str) -> np.ndarray | None:
        found = exprs.get(resolve(exprs, name, dim) or name, x)
        if found.metadata.dims != (dim,) or "scale_factor" in found.metadata.attrs:
            return None
        return load(found, "reading a coordinate", "cpu")

    # Another library's array has no axes, so only its coordinates can tell of a change.
    place, followed = _place(x.metadata), x.metadata.encoding.get("on_map")
    transform = place.transform if place else None if followed else stated_transform(mapping.attrs)
    metadata = with_map_axes(x.metadata, mapping.attrs, transform, line) or _unplaced(x).metadata
    dims = x.metadata.dims or ()
    kept = [repr(dims[n]) for n in map_axes(dims) if resolve(exprs, name, dims[n] or "?")]
    notes = [note for note in metadata.dropped if not note.endswith(tuple(kept))]
    return x.with_metadata(replace(metadata, dropped=tuple(notes)))


def with_grid_mappings(exprs: Arrays, *, may_add: bool) -> Arrays:
    """Give the placed arrays a grid mapping and coordinates, if they lack these and share a grid.

    Any other keeps its place in the attributes of its axes.
    """
    exprs = {name: _described_once(exprs, name, may_add) for name in exprs}
    places = {name: place for name, x in exprs.items() if (place := _place(x.metadata))}
    if not places:
        return exprs
    grids = {(posixpath.dirname(n), place, _grid(exprs[n])) for n, place in places.items()}
    (folder, place, grid), *others = grids
    added = _coordinates(place, grid, folder) if may_add and not others and all(dict(grid)) else {}
    # An array that was picked out of a group stays alone, unless a GeoTIFF became that group.
    picked = any(exprs[n].metadata.encoding.get("on_map", LONE_NAME) != LONE_NAME for n in places)
    if not added or picked or added.keys() & exprs.keys():
        return _with_crs(exprs)
    for name in places:
        x, own = _unplaced(exprs.pop(name)), posixpath.basename(name or LONE_NAME)
        axes = [replace(a, name=a.name or f"{own}_dim_{n}") for n, a in enumerate(axes_of(x))]
        x = _with_attrs(with_axes(x, axes), grid_mapping=_MAPPING, coordinates=_MAPPING)
        exprs[name or LONE_NAME] = x
    return exprs | added


def _described_once(exprs: Arrays, name: str, may_add: bool) -> Expr:
    """Unplace an array if its grid mapping is stored too, or may be in the target already."""
    x = exprs[name]
    if "grid_mapping" not in (old := x.metadata).attrs:
        return x
    if not may_add or mapping_name(exprs, name, old):
        return _unplaced(x)
    return x.with_metadata(replace(old, encoding={"before_encoding": old, **old.encoding}))


def as_upright_images(exprs: Arrays) -> Arrays:
    """State the CRS of arrays that become images, which have no place for a rotation."""
    places = {name: _place(x.metadata) for name, x in exprs.items()}
    rotated = [name for name, place in places.items() if place and place.is_rotated]
    if rotated:
        warnings.warn("leaving out the georeferencing: an image cannot be rotated", stacklevel=2)
    return _with_crs(exprs | {name: _unplaced(exprs[name]) for name in rotated})


def check_same_place(x: Expr, target: Metadata, along: int | str) -> None:
    """Raise `ValueError` if `x`, which is to be appended, lies elsewhere than the target."""
    theirs = with_axes_from_attrs(target, x.shape).named_axes(x.ndim)
    for number, (own, old) in enumerate(zip(axes_of(x), theirs, strict=False)):
        placed = own.frame and old.frame and along not in (number, number - x.ndim, own.name)
        if placed and not shared([replace(own, name=old.name), old]).frame:
            raise ValueError(
                f"the scene to append is of another place than the target: it has {own}, not {old}"
            )


def _with_crs(exprs: Arrays) -> Arrays:
    """State each placed array's CRS in an attribute."""
    places = {name: place for name, x in exprs.items() if (place := _place(x.metadata))}
    return exprs | {name: _with_attrs(exprs[name], crs=place.crs) for name, place in places.items()}


def _grid(x: Expr) -> tuple[tuple[str, tuple[int, str | None]], ...]:
    """Return the name, length and unit of the rows, and of the columns."""
    axes = axes_of(x)
    numbers = map_axes([axis.name for axis in axes])
    return tuple([(axes[n].name or "", (x.shape[n], axes[n].unit)) for n in numbers])


def _coordinates(
    place: Place, grid: tuple[tuple[str, tuple[int, str | None]], ...], folder: str
) -> Arrays:
    attrs = {**crs_attrs(place.crs), "GeoTransform": " ".join(map(repr, place.transform))}
    arrays = {_MAPPING: (np.zeros((), "i4"), Metadata(dims=(), attrs=attrs))}
    x, a, _, y, _, e = place.transform
    lines = [] if place.is_rotated else [("y", "latitude", y, e), ("x", "longitude", x, a)]
    for (dim, (length, unit)), (letter, angle, edge, step) in zip(grid, lines, strict=False):
        attrs = {"axis": letter.upper(), "standard_name": f"projection_{letter}_coordinate"}
        if unit == "degree":
            attrs["standard_name"] = angle
            unit = "degrees_north" if letter == "y" else "degrees_east"
        attrs |= {"units": unit} if unit else {}
        arrays[dim] = edge + step * (np.arange(length) + 0.5), Metadata(dims=(dim,), attrs=attrs)
    return {
        posixpath.join(folder, name): build.from_array(values).with_metadata(metadata)
        for name, (values, metadata) in arrays.items()
    }


def _with_attrs(x: Expr, **attrs: str) -> Expr:
    stated = {key: value for key, value in attrs.items() if value}
    return x.with_metadata(replace(x.metadata, attrs={**x.metadata.attrs, **stated}))

"""Turn an array's axes and attributes into the tags of a new TIFF file."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from draster._formats.json_values import json_attrs
from draster._formats.ome import image_xml
from draster._formats.tiff import geo
from draster._formats.tiff.attributes import DIMS_KEY, SHAPE_KEYS, TEXT_TAGS
from draster._regions.box import Shape
from draster._storage.axes import BLANK, Axis
from draster._storage.axis_attrs import AXIS_ATTRS, attrs_with_axes
from draster._storage.georeference import place_of
from draster._storage.marks import numbers_in
from draster._storage.pages import PageAxes
from draster._storage.sink import ArraySpec
from draster._storage.units import find_unit

_ORIENTATION, _MAX_VALUE = 274, 281
_COLOURS = {"minisblack": 1, "miniswhite": 1, "rgb": 3, "cielab": 3, "separated": 4}
# The attributes that have tags of their own.
_TAGGED = (
    *("_FillValue", "scale_factor", "add_offset", "scales", "offsets", "gdal_metadata"),
    *("colormap", "Orientation", "ExtraSamples", "grid_mapping", "coordinates"),
    *("ModelPixelScale", "ModelTiepoint", "RPCCoefficient", *TEXT_TAGS),
)


def pixel_options(spec: ArraySpec, page: PageAxes) -> dict[str, Any]:
    """Return the arguments for tifffile that say what the samples of a pixel mean."""
    attrs, dtype = spec.metadata.attrs, spec.dtype
    count = 1 if page.samples is None else spec.shape[page.samples]
    name = None if page.samples is None else spec.metadata.named_axes(len(spec.shape))[page.samples]
    is_colour = count in (3, 4) and dtype.kind == "u" and dtype.itemsize <= 2
    is_colour &= name is not None and (name.name == "s" or page.samples == len(spec.shape) - 1)
    photometric = str(attrs.get("photometric", "rgb" if is_colour else "minisblack"))
    if _COLOURS.get(photometric, count + 1) > count:
        warnings.warn(f"storing the {photometric} image as grey values", stacklevel=2)
        photometric = "minisblack"
    options: dict[str, Any] = {"photometric": photometric}
    if count > 1:
        options["planarconfig"] = "contig" if page.samples == len(spec.shape) - 1 else "separate"
    if extra := count - _COLOURS[photometric]:
        stated = numbers_in(attrs.get("ExtraSamples"))
        options["extrasamples"] = stated if len(stated) == extra else [0] * extra
    if colours := numbers_in(attrs.get("colormap")):
        size = 2 ** (8 * dtype.itemsize)
        if dtype.kind == "u" and size <= 2**16 and count == 1 and not len(colours) % 3:
            table = np.array(colours, "u2").reshape(3, -1)[:, :size]
            table = np.pad(table, [(0, 0), (0, size - table.shape[1])])
            options |= {"photometric": "palette", "colormap": table}
        else:
            warnings.warn("leaving out the colormap: it needs one uint8 or uint16", stacklevel=2)
    return options


def first_level_options(
    spec: ArraySpec, page: PageAxes, *, ome: bool, alone: bool
) -> dict[str, Any]:
    """Return the description, the resolution and the other tags of the full resolution.

    It is `alone` if no lower levels follow.
    """
    attrs, axes = spec.metadata.attrs, list(spec.metadata.named_axes(len(spec.shape)))
    rows, columns = axes[page.rows], axes[page.columns]
    bands = BLANK if page.samples is None else axes[page.samples]
    count = 1 if page.samples is None else spec.shape[page.samples]
    tags = geo.band_tags(attrs, bands, count, spec.dtype)
    options: dict[str, Any] = {}
    if place := place_of(rows, columns):
        tags += geo.place_tags(place, columns.unit)
        axes[page.rows], axes[page.columns] = Axis(rows.name), Axis(columns.name)
    else:
        tags += geo.point_tags(attrs)
        options = _resolution(rows, columns)
        if any(axis.frame for axis in axes):
            warnings.warn("storing no GeoTIFF: the last axes are not those of a map", stacklevel=2)
    for name in TEXT_TAGS:
        if isinstance(text := attrs.get(name), str):
            tags.append((name, "s", 0, text.encode("utf-8", "surrogateescape"), True))
    for value in numbers_in(attrs.get("Orientation"))[:1]:
        tags += [(_ORIENTATION, "H", 1, int(value), False)] * (value in range(1, 9))
    for bits in numbers_in(attrs.get("BitsPerSample"))[:1] if spec.dtype.kind == "u" else ():
        tags += [(_MAX_VALUE, "H", count, [2**bits - 1] * count, False)] * (bits in range(1, 17))
    text = _ome_description(spec, page) if ome else _description(spec, axes, page, alone)
    return options | {"description": text, "extratags": tags}


def level_description(shape: Shape, first: Mapping[str, Any]) -> str:
    """Return the JSON by which tifffile finds a lower level of a plain file."""
    return json.dumps({"shape": shape, "axes": json.loads(first["description"])["axes"]})


def _resolution(rows: Axis, columns: Axis) -> dict[str, Any]:
    sizes = [
        abs(axis.scale) * unit.size * 100
        for axis in (columns, rows)
        if axis.scale and (unit := find_unit(axis.unit)) and unit.kind == "space"
    ]
    if len(sizes) < 2 or not all(2**-31 < size < 2**31 for size in sizes):
        return {}
    return {"resolution": (1 / sizes[0], 1 / sizes[1]), "resolutionunit": "centimeter"}


def _description(spec: ArraySpec, axes: list[Axis], page: PageAxes, alone: bool) -> str:
    """Return the JSON in which tifffile keeps an array's shape, and any attributes."""
    # A scale of 1 with no unit only stands in for one that is not known.
    axes = [
        replace(a, scale=None) if (a.scale, a.unit, a.offset) == (1, None, None) else a
        for a in axes
    ]
    untagged = _without(spec.metadata.attrs, (*_TAGGED, *SHAPE_KEYS, DIMS_KEY))
    attrs = attrs_with_axes(replace(spec.metadata, attrs=untagged).with_axes(axes))
    dims = [axis.name for axis in axes]
    known = ("t", "c", "z") if alone else ("t", "c")  # tifffile expects levels to shrink a Z
    letters = [str(dim).upper() if dim in known else "Q" for dim in dims]
    for number, letter in zip(page, "YXS", strict=True):
        if number is not None:
            letters[number] = letter
    stated: dict[str, Any] = {"shape": list(spec.shape), "axes": "".join(letters)}
    if any(dim and dim != letter.lower() for dim, letter in zip(dims, letters, strict=True)):
        stated[DIMS_KEY] = dims
    return json.dumps(stated | json_attrs(attrs, "the image"))


def _ome_description(spec: ArraySpec, page: PageAxes) -> str:
    metadata, axes = spec.metadata, spec.metadata.named_axes(len(spec.shape))
    image = metadata.encoding, axes, spec.shape, spec.dtype
    text, lost = image_xml.restated(None, *image, in_tiff=True)
    if isinstance(old := metadata.attrs.get("ome_xml"), str):
        try:
            text, lost = image_xml.restated(old, *image, in_tiff=True)
        except ValueError:
            lost = ["elements"]
    lost = [f"the source's OME {name}" for name in lost]
    kept = (*_TAGGED, *AXIS_ATTRS, "ome_xml", "imagej", "photometric", "units", "long_name", "crs")
    lost += [f"the attribute {key}" for key in _without(metadata.attrs, (*kept, "BitsPerSample"))]
    for axis in (axes[page.rows], axes[page.columns]):
        if (axis.scale or 1) < 0 and not axis.frame:
            lost.append(f"the direction and offset of axis {axis.name!r}")
    for axis in axes:
        if axis.scale not in (None, 1) and not find_unit(axis.unit) and not axis.frame:
            lost.append(f"the scale of axis {axis.name!r}, which has no unit")
    if lost:
        warnings.warn(f"leaving out of the OME-TIFF {', '.join(lost)}", stacklevel=2)
    return text


def _without(attrs: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key not in keys}

"""Read channels and positions from OME-XML, and restate it for an image that has changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from draster._formats.ome.multiscales import ORIGIN
from draster._formats.ome.xml import Image, updated_xml
from draster._regions.box import Shape
from draster._storage.axes import Axis
from draster._storage.pages import page_axes
from draster._storage.pyramid import kinds_of
from draster._storage.units import find_unit

_EMPTY = (
    '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
    '<Image ID="Image:0"><Pixels ID="Pixels:0"/></Image></OME>'
)
_TYPES = {"complex64": "complex", "complex128": "double-complex"}
_PLACES = {"t": "DeltaT", "z": "PositionZ", "y": "PositionY", "x": "PositionX"}  # of a plane
_STORAGE = ("TiffData", "BinData", "MetadataOnly")
_OF_SEVERAL = ("Image", "Plate", "Screen", "Dataset", "Folder", "Project")


def channels(pixels: Element, location: str) -> tuple[list[str | None], tuple[Any, ...]]:
    """Return each channel's name, and its details as OME-Zarr has them."""
    found = pixels.findall("{*}Channel")
    details = [
        {ORIGIN: (location, number)}
        | ({"color": f"{int(rgba) >> 8 & 0xFFFFFF:06X}"} if (rgba := one.get("Color")) else {})
        for number, one in enumerate(found)
    ]
    return [one.get("Name") for one in found], tuple(details)


def offsets(pixels: Element, spacing: Mapping[str, tuple[float, str | None]]) -> dict[str, float]:
    """Return where each axis starts, if all the planes' positions agree on that."""
    found = {}
    for dim, (step, unit) in spacing.items():
        key, ours, usual = _PLACES[dim], find_unit(unit), "s" if dim == "t" else None
        starts = [
            float(plane.attrib[key]) * (theirs.size / ours.size)
            - step * int(plane.get(f"The{dim.upper()}", 0))
            for plane in pixels.findall("{*}Plane")
            if key in plane.attrib
            and ours
            and (theirs := find_unit(plane.get(f"{key}Unit", usual)))
        ]
        if starts and starts[0] and np.ptp(starts) <= abs(step) / 2:
            found[dim] = float(f"{starts[0]:.14g}")  # less the noise of a change of unit
    return found


def _named(axes: Sequence[Axis], shape: Shape) -> dict[str, int]:
    """Return the number of each axis by OME's name for it. Raise `ValueError` if one has none."""
    page, kinds = page_axes(axes, shape), kinds_of(axes)
    rest = [number for number in range(len(axes)) if number not in page]
    if len(rest) > 3 or {"time", "channel"} & {kinds[page.rows], kinds[page.columns]}:
        raise ValueError(
            "OME-TIFF has planes of y and x, after at most three axes of time, channels and z, but "
            f"the axes are {', '.join(axis.name or '?' for axis in axes)}: rearrange them with "
            "--pattern, or store a plain .tif"
        )
    names: dict[str, int] = {}
    for number in reversed(rest):
        if name := {"time": "t", "channel": "c", "space": "z"}.get(kinds[number] or ""):
            names.setdefault(name, number)
    for number in reversed([number for number in rest if number not in names.values()]):
        names[next(name for name in "ztc" if name not in names)] = number
    return {**dict(sorted(names.items(), key=lambda p: p[1])), "y": page.rows, "x": page.columns}


def restated(
    old: str | None,
    known: Mapping[str, Any],
    axes: Sequence[Axis],
    shape: Shape,
    dtype: np.dtype[Any],
    *,
    in_tiff: bool = False,
) -> tuple[str, list[str]]:
    """Return the XML of one image, in ASCII, and the elements of `old` that were left out.

    `known` may hold its number in `old` ("ome_image"), that of the one channel that is left
    ("ome_channel"), and whether its planes and regions hold ("ome_planes_hold"). Raise `ValueError`
    if OME has no place for it.
    """
    names, samples = _named(axes, shape), page_axes(axes, shape).samples
    root, lost = _one_image(old or _EMPTY, known.get("ome_image"))
    own = {name: replace(axes[number], name=name, kind=None) for name, number in names.items()}
    lengths = [shape[number] for number in names.values()]
    if "c" not in own and (found := root.findall("{*}Image/{*}Pixels/{*}Channel")):
        if (left := 0 if len(found) == 1 else known.get("ome_channel")) is None:
            lost.append("Channel")
        else:
            own, lengths = {"c": Axis("c", details=({ORIGIN: ("", left)},)), **own}, [1, *lengths]
    image = Image(tuple(own.values()), tuple(lengths), dtype, changed=True)
    moved = not known.get("ome_planes_hold")
    text, removed = updated_xml(ElementTree.tostring(root, "unicode"), [image], moved=moved)

    # Without its namespace, the tree is written with no prefixes.
    namespace = root.tag[1 : root.tag.find("}")]
    root = ElementTree.fromstring(text.replace(f' xmlns="{namespace}"', "", 1).encode())
    root.set("xmlns", namespace)
    (pixels,) = root.findall("Image/Pixels")
    pixels.set("Type", _TYPES.get(dtype.name, pixels.attrib["Type"]))
    if samples is not None:
        pixels.set("SizeC", str(int(pixels.attrib["SizeC"]) * shape[samples]))
        pixels.set("Interleaved", str(samples == len(shape) - 1).lower())
        for channel in pixels.findall("Channel"):
            channel.set("SamplesPerPixel", str(shape[samples]))
    planes = dict(zip(own, lengths[:-2], strict=False))
    count = str(int(np.prod(lengths[:-2])))
    storage = Element("TiffData", PlaneCount=count) if in_tiff else Element("MetadataOnly")
    pixels.insert(len(pixels.findall("Channel")), storage)
    if in_tiff and pixels.find("Plane") is None:
        pixels.extend(_planes(own, planes))
    declaration = '<?xml version="1.0" encoding="UTF-8"?>'
    return declaration + ElementTree.tostring(root).decode(), [*lost, *removed]


def _one_image(text: str, index: int | None) -> tuple[Element, list[str]]:
    try:
        root = ElementTree.fromstring(text.encode("utf-8", "surrogateescape"))
    except ElementTree.ParseError as error:
        raise ValueError(f"it cannot be parsed: {error}") from None
    images = root.findall("{*}Image")
    index = 0 if len(images) == 1 else index
    if index is None or index >= len(images) or not root.tag.startswith("{"):
        raise ValueError("it is not known which of its images this is")
    lost = []
    for child in list(root) if len(images) > 1 else ():
        if (name := child.tag.rpartition("}")[2]) in _OF_SEVERAL and child is not images[index]:
            root.remove(child)
            lost += [name] * (name != "Image")
    # These describe how planes are folded into further axes.
    for notes in root.findall("{*}StructuredAnnotations"):
        for note in [note for note in notes if note.get("Namespace", "").endswith("/modulo")]:
            notes.remove(note)
            for ref in images[index].findall("{*}AnnotationRef"):
                if ref.get("ID") == note.get("ID"):
                    images[index].remove(ref)
    root.attrib.pop("UUID", None)
    for pixels in images[index].findall("{*}Pixels"):
        for key in ("BigEndian", "Interleaved"):
            pixels.attrib.pop(key, None)
        for child in [child for child in pixels if child.tag.rpartition("}")[2] in _STORAGE]:
            pixels.remove(child)
    return root, lost


def _planes(axes: Mapping[str, Axis], lengths: Mapping[str, int]) -> list[Element]:
    """State each plane's position. OME's sizes are positive, so a flipped y or x has none."""
    placed = {
        name: (axis.offset, axis.scale, unit.symbol)
        for name, axis in axes.items()
        if name in _PLACES and axis.offset and axis.scale and (unit := find_unit(axis.unit))
        if name in "tz" or axis.scale > 0
    }
    planes = []
    for position in np.ndindex(*lengths.values()) if placed else ():
        at = dict(zip(lengths, position, strict=True))
        plane = Element("Plane", {f"The{name.upper()}": str(at.get(name, 0)) for name in "zct"})
        for name, (offset, scale, symbol) in placed.items():
            key = _PLACES[name]
            plane.attrib |= {key: repr(offset + scale * at.get(name, 0)), f"{key}Unit": symbol}
        planes.append(plane)
    return planes

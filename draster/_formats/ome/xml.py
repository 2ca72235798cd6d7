"""Keep the OME-XML of a bioformats2raw store true to its images."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from draster._formats.ome.multiscales import ORIGIN, Axes
from draster._regions.box import Shape
from draster._storage.axes import Axis
from draster._storage.pyramid import kinds_of
from draster._storage.units import find_unit

_TYPES = {"float32": "float", "float64": "double", "bool": "bit"}
_SCALES = {"T": "TimeIncrement", **{letter: f"PhysicalSize{letter}" for letter in "XYZ"}}
_PLACED = ("Plane", "StageLabel", "ROI", "ROIRef")  # these hold positions in the old image


class Image(NamedTuple):
    axes: Axes
    shape: Shape
    dtype: np.dtype[Any]
    changed: bool


def updated_xml(text: str, images: Sequence[Image], *, moved: bool = True) -> tuple[str, list[str]]:
    """Return the XML, and the elements that were left out. Raise `ValueError` if none fits."""
    if not any(image.changed for image in images):
        return text, []
    try:
        root = ElementTree.fromstring(text.encode("utf-8", "surrogateescape"))
    except ElementTree.ParseError as error:
        raise ValueError(f"it cannot be parsed: {error}") from None
    namespace = root.tag[: root.tag.find("}") + 1]
    found = root.findall("{*}Image/{*}Pixels")
    if len(found) != len(images):
        raise ValueError(f"it describes {len(found)} images, not {len(images)}")
    for pixels, image in zip(found, images, strict=True):
        if image.changed:
            _update(pixels, image, namespace)
    removed = set()
    for parent in list(root.iter()) if moved else ():
        for child in [child for child in parent if child.tag.removeprefix(namespace) in _PLACED]:
            removed.add(child.tag.removeprefix(namespace))
            parent.remove(child)
    if namespace:  # some readers expect no prefixes
        for element in root.iter():
            element.tag = element.tag.removeprefix(namespace)
        root.set("xmlns", namespace[1:-1])
    declaration = '<?xml version="1.0" encoding="UTF-8"?>'
    return declaration + ElementTree.tostring(root, "unicode"), sorted(removed)


def _update(pixels: Element, image: Image, namespace: str) -> None:
    letters = [
        {"time": "T", "channel": "C"}.get(kind or "") or str(axis.name)[-1].upper()
        for axis, kind in zip(image.axes, kinds_of(image.axes), strict=True)
    ]
    order = "".join(dict.fromkeys([*reversed(letters), *"XYZCT"]))
    if len(order) != 5 or len(set(letters)) < len(letters) or not order.startswith("XY"):
        raise ValueError("it has no place for the new axes, or their order")
    if (name := _TYPES.get(image.dtype.name, image.dtype.name)) != pixels.get("Type"):
        pixels.attrib.pop("SignificantBits", None)
    pixels.attrib |= {"Type": name, "DimensionOrder": order}
    axes = dict(zip(letters, image.axes, strict=True))
    lengths = dict(zip(letters, image.shape, strict=True))
    for letter in order:
        pixels.set(f"Size{letter}", str(lengths.get(letter, 1)))
    for letter, key in _SCALES.items():
        axis = axes.get(letter, Axis())
        pixels.attrib.pop(key, None)
        pixels.attrib.pop(f"{key}Unit", None)
        if axis.scale and (unit := find_unit(axis.unit)):
            pixels.attrib |= {key: repr(abs(axis.scale)), f"{key}Unit": unit.symbol}
    _update_channels(pixels, axes.get("C", Axis()), lengths.get("C", 1), namespace)


def _update_channels(pixels: Element, axis: Axis, length: int, namespace: str) -> None:
    old = pixels.findall("{*}Channel")
    details = [one or {} for one in axis.details or [None] * length]
    origins = [one.get(ORIGIN) for one in details]
    # An element is kept where it is known to be that channel's, and no other's.
    traced = all(origins) and len({origin[0] for origin in origins if origin}) == 1
    traced &= all(channel.get("SamplesPerPixel", "1") == "1" for channel in old)
    for channel in old:
        pixels.remove(channel)
    for number, origin in enumerate(origins):
        channel = Element(f"{namespace}Channel", SamplesPerPixel="1")
        if traced and origin and origin[1] < len(old):
            channel = copy.deepcopy(old[origin[1]])
        elif re.fullmatch(r"[0-9A-Fa-f]{6}", colour := str(details[number].get("color"))):
            channel.set("Color", str(int.from_bytes(bytes.fromhex(f"{colour}FF"), signed=True)))
        channel.set("ID", f"Channel:{pixels.get('ID', '').rpartition(':')[2]}:{number}")
        if axis.labels and axis.labels[number] is not None:
            channel.set("Name", "".join(filter(str.isprintable, str(axis.labels[number]))))
        pixels.insert(number, channel)

"""Pixel sizes and descriptions, from OME-XML, ImageJ's text or TIFF's own tags."""

from __future__ import annotations

import contextlib
import json
import math
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile.tifffile import imagej_description_metadata

Spacing = dict[str, tuple[float, str | None]]  # an axis's step and its unit

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
_TEXT_TAGS = ("Artist", "Copyright", "DateTime", "DocumentName", "Make", "Model")
# XML has no place for the surrogates that stand for bytes, so private characters stand in.
_HIDE_BYTES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_SHOW_BYTES = {hidden: surrogate for surrogate, hidden in _HIDE_BYTES.items()}


def image_attrs(
    tiff: tifffile.TiffFile, page: tifffile.TiffPage, kind: str, index: int, label: str
) -> dict[str, Any]:
    """Return the attributes of the `index`th image, whose first page is `page`.

    Those that cannot be understood are left out with a warning.
    """

    @contextlib.contextmanager
    def optional(what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, SyntaxError) as error:
            warnings.warn(f"{label}: leaving out its {what}: {error!r:.100}", stacklevel=2)

    attrs: dict[str, Any] = {}
    spacing: Spacing = {}
    with optional("resolution"):
        spacing = _resolution(page)
    with optional("pixel size or description"):
        if kind in ("ome", "mmstack") and tiff.ome_metadata:
            attrs["ome_xml"] = xml = _description(tiff.pages.first)
            spacing = _ome_spacing(xml, index) or spacing
        elif imagej := _imagej_metadata(tiff):
            attrs["imagej"] = imagej
            spacing = _imagej_spacing(imagej, page) or spacing
        elif kind == "shaped" and (shaped := page.shaped_description):
            if shaped.startswith("{"):
                stated = json.loads(_description(page, shaped))
                attrs |= {
                    k: v for k, v in stated.items() if k not in ("shape", "axes", "truncated")
                }
        elif "ImageDescription" in page.tags and (description := _description(page)):
            attrs["description"] = description
    for name in _TEXT_TAGS:
        if name in page.tags:
            with optional(f"{name} tag"):
                attrs[name] = _value(page.tags[name])
    with optional("colormap"):
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            attrs["colormap"] = page.colormap.tolist()
    with optional("pixel size"):
        if not all(math.isfinite(step) for step, _ in spacing.values()):
            raise ValueError("it is not finite")
        if spacing:
            attrs["pixel_size"] = {axis: step for axis, (step, _) in spacing.items()}
            attrs["pixel_unit"] = {axis: unit for axis, (_, unit) in spacing.items() if unit}
    return attrs


def _value(tag: tifffile.TiffTag) -> Any:
    """Return a tag's value. Text keeps its bytes, where tifffile would guess an encoding."""
    value = tag.value
    if isinstance(value, str) and not value.isascii():
        tag.parent.filehandle.seek(tag.valueoffset)
        value = tag.parent.filehandle.read(tag.count)
    if isinstance(value, bytes):
        return value.rstrip(b"\0").decode("utf-8", "surrogateescape").strip()
    return value.tolist() if isinstance(value, np.ndarray) else value


def _description(page: tifffile.TiffPage, as_read: str | None = None) -> Any:
    """Return the first description, or of several the one that tifffile read as `as_read`."""
    tags = page.tags.getall("ImageDescription") or []
    return _value(next((tag for tag in tags if tag.value == as_read), tags[0]))


def _imagej_metadata(tiff: tifffile.TiffFile) -> dict[str, Any]:
    if not (imagej := tiff.imagej_metadata):
        return {}
    first = tiff.pages.first
    text = _description(first, first.imagej_description)
    if text != first.imagej_description:
        guessed = imagej_description_metadata(first.imagej_description or "")
        binary = {key: value for key, value in imagej.items() if key not in guessed}
        imagej = imagej_description_metadata(text) | binary
    return {k: v for k, v in imagej.items() if k not in ("LUTs", "ROI", "Overlays", "Plot")}


def _steps(page: tifffile.TiffPage) -> dict[str, float]:
    tags = {"y": page.tags.valueof("YResolution"), "x": page.tags.valueof("XResolution")}
    return {
        axis: ratio[1] / ratio[0]
        for axis, ratio in tags.items()
        if isinstance(ratio, tuple) and len(ratio) == 2 and all(ratio)
    }


def _resolution(page: tifffile.TiffPage) -> Spacing:
    steps, unit = _steps(page), _RESOLUTION_UNITS.get(page.resolutionunit)
    if unit is None and set(steps.values()) <= {1}:  # what writers put when they know no size
        return {}
    return {axis: (step, unit) for axis, step in steps.items()}


def _imagej_spacing(imagej: dict[str, Any], page: tifffile.TiffPage) -> Spacing:
    def unit(key: str) -> str | None:
        name = imagej.get(key, imagej.get("unit"))
        return name and str(name).replace("\\u00B5", "µ")  # as ImageJ escapes it

    spacing: Spacing = {}
    if "finterval" in imagej:
        spacing["t"] = imagej["finterval"], imagej.get("tunit", "s")
    if "spacing" in imagej:
        spacing["z"] = imagej["spacing"], unit("zunit")
    if "unit" in imagej:
        return spacing | {axis: (step, unit(f"{axis}unit")) for axis, step in _steps(page).items()}
    return spacing | _resolution(page)


def _ome_spacing(xml: str, index: int) -> Spacing:
    images = ElementTree.fromstring(xml.translate(_HIDE_BYTES)).findall("{*}Image/{*}Pixels")
    stated = images[index].attrib if index < len(images) else {}
    pixels = {key: value.translate(_SHOW_BYTES) for key, value in stated.items()}
    fields = {"t": ("TimeIncrement", "s")} | {a: (f"PhysicalSize{a.upper()}", "µm") for a in "zyx"}
    return {
        axis: (float(pixels[field]), pixels.get(f"{field}Unit", default_unit))
        for axis, (field, default_unit) in fields.items()
        if field in pixels
    }

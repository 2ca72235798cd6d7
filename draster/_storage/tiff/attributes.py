"""Pixel sizes and descriptions, from OME-XML, ImageJ's text or TIFF's own tags."""

from __future__ import annotations

from typing import Any
from xml.etree import ElementTree

import tifffile

Spacing = dict[str, tuple[float, str | None]]  # an axis's step and its unit

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
_TEXT_TAGS = ("Artist", "Copyright", "DateTime", "DocumentName", "Make", "Model")


def image_attrs(tiff: tifffile.TiffFile, page: tifffile.TiffPage, kind: str, index: int) -> Any:
    """The attributes of the `index`th image, whose first page is `page`."""
    attrs: dict[str, Any] = {}
    spacing = _resolution(page)
    if kind in ("ome", "mmstack") and (xml := tiff.ome_metadata):
        attrs["ome_xml"] = xml
        spacing = _ome_spacing(xml, index) or spacing
    elif imagej := tiff.imagej_metadata:
        attrs["imagej"] = {k: v for k, v in imagej.items() if k not in ("LUTs", "ROI", "Overlays")}
        spacing = _imagej_spacing(imagej, page) or spacing
    elif kind == "shaped" and (shaped := tiff.shaped_metadata):
        attrs |= {k: v for k, v in shaped[index].items() if k not in ("shape", "axes", "truncated")}
    elif page.description:
        attrs["description"] = page.description
    attrs |= {name: page.tags[name].value for name in _TEXT_TAGS if name in page.tags}
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        attrs["colormap"] = page.colormap.tolist()
    if spacing:
        attrs["pixel_size"] = {axis: step for axis, (step, _) in spacing.items()}
        attrs["pixel_unit"] = {axis: unit for axis, (_, unit) in spacing.items() if unit}
    return attrs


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
    images = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")
    pixels = images[index].attrib if index < len(images) else {}
    fields = {"t": ("TimeIncrement", "s")} | {a: (f"PhysicalSize{a.upper()}", "µm") for a in "zyx"}
    return {
        axis: (float(pixels[field]), pixels.get(f"{field}Unit", default_unit))
        for axis, (field, default_unit) in fields.items()
        if field in pixels
    }

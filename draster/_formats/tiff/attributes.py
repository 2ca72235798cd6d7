"""Pixel sizes, channels and descriptions, from OME-XML, ImageJ's text or TIFF's own tags."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile.tifffile import imagej_description_metadata

from draster._formats.ome import image_xml
from draster._formats.tiff import geo
from draster._formats.tiff.images import Image
from draster._storage.axes import Axis
from draster._storage.axis_attrs import AXIS_ATTRS, with_axes_from_attrs
from draster._storage.metadata import Metadata

Spacing = dict[str, tuple[float, str | None]]  # an axis's step and its unit

_UNNAMED_AXES = "IQ"  # tifffile's "sequence" and "other"
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
_RGB = ({"color": "FF0000"}, {"color": "00FF00"}, {"color": "0000FF"})
SHAPE_KEYS = ("shape", "axes", "truncated")  # in tifffile's JSON
DIMS_KEY = "dimension_names"  # there too, where its letters cannot tell them
TEXT_TAGS = ("Artist", "Copyright", "DateTime", "DocumentName", "Make", "Model")
# XML has no place for the surrogates that stand for bytes, so private characters stand in.
_HIDE_BYTES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_SHOW_BYTES = {hidden: surrogate for surrogate, hidden in _HIDE_BYTES.items()}


@dataclasses.dataclass
class _Stated:
    """What a file has said so far of an image."""

    dims: tuple[str | None, ...]
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    spacing: Spacing = dataclasses.field(default_factory=dict)
    offsets: dict[str, float] = dataclasses.field(default_factory=dict)
    details: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)  # of channels
    encoding: dict[str, Any] = dataclasses.field(default_factory=dict)


def image_metadata(tiff: tifffile.TiffFile, image: Image, label: str) -> Metadata:
    """Return an image's axes and attributes. What is not understood is left out with a warning."""
    page = image.pages[0].keyframe
    names = [None if a in _UNNAMED_AXES or image.axes.count(a) > 1 else a for a in image.axes]
    stated = _Stated(tuple([name and name.lower() for name in names]))
    attrs = stated.attrs

    @contextlib.contextmanager
    def optional(what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, SyntaxError) as error:
            warnings.warn(f"{label}: leaving out its {what}: {error!r:.100}", stacklevel=2)

    with optional("resolution"):
        stated.spacing = _resolution(page)
    with optional("pixel size or description"):
        _read_description(stated, tiff, image, label)
    for name in TEXT_TAGS:
        if name in page.tags:
            with optional(f"{name} tag"):
                attrs[name] = _value(page.tags[name])
    with optional("colormap"):
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            attrs["colormap"] = page.colormap.tolist()
    first_keys = attrs.keys() - ({"axis_labels"} if image.kind != "shaped" else set())
    for what, read in _READERS.items():
        with optional(what):
            attrs = stated.attrs = read(page) | attrs
    if "S" in names and page.samplesperpixel >= 3 and "photometric" not in attrs:
        stated.details["s"] = (*_RGB, *[None] * (page.samplesperpixel - 3))
    with optional("pixel size"):
        _spell_axes(stated)
    if added := attrs.keys() - first_keys - {"pixel_size", "pixel_unit"}:
        stated.encoding["added_attrs"] = tuple(sorted(added))  # since release 0.1
    metadata = Metadata(
        dims=stated.dims if any(stated.dims) else None,
        attrs=attrs,
        fill_value=attrs.get("_FillValue") if "GDAL_NODATA" in page.tags else None,
        encoding=stated.encoding,
    )
    with optional("georeferencing"):
        if "YX" in image.axes and (placed := geo.read_map_axes(page)):
            return _on_map(metadata, image, placed)
    return metadata


def _read_description(stated: _Stated, tiff: tifffile.TiffFile, image: Image, label: str) -> None:
    page, attrs = image.pages[0].keyframe, stated.attrs
    channels = dict(zip(stated.dims, image.shape, strict=True)).get("c")
    if image.kind in ("ome", "mmstack") and tiff.ome_metadata:
        attrs["ome_xml"] = xml = _description(tiff.pages.first)
        found = ElementTree.fromstring(xml.translate(_HIDE_BYTES)).findall("{*}Image/{*}Pixels")
        for pixels in found[image.number : image.number + 1]:
            stated.spacing = _ome_spacing(pixels.attrib) or stated.spacing
            stated.offsets = image_xml.offsets(pixels, stated.spacing)
            stated.encoding["ome_image"] = image.number
            names, details = image_xml.channels(pixels, label)
            if len(names) == channels:
                attrs["axis_labels"] = {"c": [n and n.translate(_SHOW_BYTES) for n in names]}
                stated.details["c"] = details
    elif imagej := _imagej_metadata(tiff):
        attrs["imagej"] = imagej
        stated.spacing = spacing = _imagej_spacing(imagej, page) or stated.spacing
        origins = {dim: imagej.get(f"{dim}origin") for dim in spacing}
        stated.offsets = {dim: -at * spacing[dim][0] for dim, at in origins.items() if at}
        if channels:
            attrs |= _imagej_names(imagej, channels)
            stated.details["c"] = _imagej_displays(tiff.imagej_metadata, channels)
    elif image.kind == "shaped" and (shaped := page.shaped_description):
        if shaped.startswith("{"):
            own = json.loads(_description(page, shaped))
            attrs |= {key: value for key, value in own.items() if key not in SHAPE_KEYS}
            if page.software == "draster":  # its tags only repeat a part of this
                stated.spacing, dims = {}, attrs.pop(DIMS_KEY, stated.dims)
                stated.dims = tuple(dims) if len(dims) == len(stated.dims) else stated.dims
    elif "ImageDescription" in page.tags and (description := _description(page)):
        attrs["description"] = description
        if image.kind == "svs" and (size := re.search(r"\|MPP = ([\d.]+)", description)):
            stated.spacing = dict.fromkeys("yx", (float(size[1]), "µm"))


def _spell_axes(stated: _Stated) -> None:
    """Put what is known of the axes where `with_axes_from_attrs` looks for it."""
    attrs, spacing = stated.attrs, stated.spacing
    if details := {d: one for d, one in stated.details.items() if d in stated.dims and any(one)}:
        unnamed = {dim: [None] * len(one) for dim, one in details.items()}
        attrs["axis_labels"] = unnamed | attrs.get("axis_labels", {})
        stated.encoding["label_details"] = details
    if not all(math.isfinite(step) for step, _ in spacing.values()):
        raise ValueError("it is not finite")
    if spacing:
        attrs["pixel_size"] = {axis: step for axis, (step, _) in spacing.items()}
        attrs["pixel_unit"] = {axis: unit for axis, (_, unit) in spacing.items() if unit}
    if offsets := {dim: at for dim, at in stated.offsets.items() if dim in stated.dims}:
        attrs["pixel_offset"] = offsets


def _on_map(metadata: Metadata, image: Image, placed: tuple[Axis, Axis]) -> Metadata:
    """Place the rows and columns. Their resolution tags are meant for printers."""
    metadata, rows = with_axes_from_attrs(metadata, image.shape), image.axes.index("YX")
    axes = list(metadata.named_axes(len(image.shape)))
    for number, axis in enumerate(placed, rows):
        axes[number] = dataclasses.replace(axis, name=axes[number].name)
    attrs = {key: value for key, value in metadata.attrs.items() if key not in AXIS_ATTRS}
    return dataclasses.replace(metadata, attrs=attrs).with_axes(axes)


def _pixel_attrs(page: tifffile.TiffPage) -> dict[str, Any]:
    """Return the tags that change what the values mean, where they say something unusual."""
    attrs: dict[str, Any] = {}
    name = getattr(page.photometric, "name", str(page.photometric)).lower()
    usual = ["palette", "minisblack"] if page.samplesperpixel == 1 else ["rgb"]
    if page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        usual.append("ycbcr")  # it is decoded to RGB
    if name not in usual and "PhotometricInterpretation" in page.tags:
        attrs["photometric"] = name
    if (orientation := int(page.tags.valueof("Orientation", 1))) != 1:
        attrs["Orientation"] = orientation
    if any(page.extrasamples):
        attrs["ExtraSamples"] = list(map(int, page.extrasamples))
    bits = page.bitspersample
    if page.dtype is not None and page.dtype.kind in "iu" and bits != 8 * page.dtype.itemsize:
        attrs["BitsPerSample"] = list(bits) if isinstance(bits, tuple) else bits
    return attrs


_READERS = {
    "tags of colour and orientation": _pixel_attrs,
    "nodata": geo.read_nodata,
    "GDAL metadata": geo.read_bands,
    "control points": geo.read_points,
}


def _imagej_names(imagej: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the planes' labels as the channels', if each channel has just one."""
    labels = imagej.get("Labels")
    if labels and isinstance(labels, list) and labels == labels[:count] * (len(labels) // count):
        return {"axis_labels": {"c": labels[:count]}}
    return {}


def _imagej_displays(imagej: Any, count: int) -> tuple[dict[str, Any], ...]:
    """Return each channel's colour and range of brightness, as OME-Zarr has them."""
    displays: list[dict[str, Any]] = [{} for _ in range(count)]
    tables, ranges = np.asarray(imagej.get("LUTs", ())), np.asarray(imagej.get("Ranges", ()))
    if tables.shape == (count, 3, 256):
        for display, table in zip(displays, tables, strict=True):
            if not table[:, 0].any():  # it rises from black
                display["color"] = table[:, -1].tobytes().hex().upper()
    if ranges.shape == (2 * count,) and np.isfinite(ranges).all():
        for display, (start, end) in zip(displays, ranges.reshape(-1, 2).tolist(), strict=True):
            display["window"] = {"start": start, "end": end}
    return tuple(displays)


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


def _ome_spacing(stated: dict[str, str]) -> Spacing:
    pixels = {key: value.translate(_SHOW_BYTES) for key, value in stated.items()}
    fields = {"t": ("TimeIncrement", "s")} | {a: (f"PhysicalSize{a.upper()}", "µm") for a in "zyx"}
    return {
        axis: (float(pixels[field]), pixels.get(f"{field}Unit", default_unit))
        for axis, (field, default_unit) in fields.items()
        if field in pixels
    }

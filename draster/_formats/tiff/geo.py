"""GeoTIFF's transform and GDAL's tags, read and written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

import numpy as np
import tifffile

from draster._formats.crs import PIXEL_IS_POINT, RASTER_TYPE, Keys, crs_of, keys_of
from draster._storage.axes import Axis
from draster._storage.georeference import Place
from draster._storage.marks import FILL_ATTRS, fitting_fill, numbers_in
from draster._storage.pages import PACKING, packing_attrs

_SCALE, _TIEPOINTS, _MATRIX, _METADATA, _NODATA, _RPC = 33550, 33922, 34264, 42112, 42113, 50844
Tag = tuple[Any, ...]


def _numbers(page: tifffile.TiffPage, code: int) -> list[float]:
    return numbers_in(page.tags.valueof(code))


def read_map_axes(page: tifffile.TiffPage) -> tuple[Axis, Axis] | None:
    """Return the axes of rows and columns, if a transform places the page."""
    scale, tie, matrix = (_numbers(page, code) for code in (_SCALE, _TIEPOINTS, _MATRIX))
    if scale and tie:
        a, b, d, e = scale[0], 0.0, 0.0, -abs(scale[1])  # GDAL too takes any sign for north up
        x, y = tie[3] - tie[0] * a, tie[4] - tie[1] * e
    elif matrix:
        a, b, _, x, d, e, _, y = matrix[:8]
    else:
        return None
    keys = Keys.of(page)
    if keys.get(RASTER_TYPE) == PIXEL_IS_POINT:
        x, y = x - (a + b) / 2, y - (d + e) / 2
    return Place(crs_of(keys), (x, a, b, y, d, e)).axes(keys.unit)


def read_points(page: tifffile.TiffPage) -> dict[str, Any]:
    """Return the tags that place a page by other means than a transform."""
    attrs: dict[str, Any] = {"RPCCoefficient": _numbers(page, _RPC)}
    scale, tie = _numbers(page, _SCALE), _numbers(page, _TIEPOINTS)
    if bool(scale) != bool(tie):
        attrs |= {"ModelPixelScale": scale, "ModelTiepoint": tie, "crs": crs_of(Keys.of(page))}
    return {key: value for key, value in attrs.items() if value}


def read_nodata(page: tifffile.TiffPage) -> dict[str, Any]:
    if (text := page.tags.valueof(_NODATA)) is None or page.dtype is None:
        return {}
    text = text.strip().replace(",", ".")
    fill = fitting_fill(int(text) if text.lstrip("-").isdigit() else float(text), page.dtype)
    return {} if fill is None else {"_FillValue": fill}


def read_bands(page: tifffile.TiffPage) -> dict[str, Any]:
    """Return the bands' scales, offsets, units and names, and the file's own items."""
    if not (text := page.tags.valueof(_METADATA)):
        return {}
    roles: dict[str | None, dict[int, str]] = {}
    items = {}
    for item in ElementTree.fromstring(text).findall("Item"):
        value = _unescaped(item.text or "")
        if "sample" in item.attrib:
            roles.setdefault(item.get("role"), {})[int(item.attrib["sample"])] = value
        elif "domain" not in item.attrib:
            items[item.get("name", "")] = value
    attrs: dict[str, Any] = {"gdal_metadata": items} if items else {}
    bands = range(page.samplesperpixel)
    each = {r: [float(roles.get(r, {}).get(n, PACKING[r][2])) for n in bands] for r in PACKING}
    attrs |= packing_attrs(each)
    units = {roles.get("unittype", {}).get(n) for n in bands}
    if len(units) == 1 and None not in units:
        attrs["units"] = units.pop()
    if names := roles.get("description"):
        labels = [names.get(n) for n in bands]
        attrs |= {"axis_labels": {"s": labels}} if len(bands) > 1 else {"long_name": labels[0]}
    return attrs


def _unescaped(text: str) -> str:
    """GDAL escapes a value once more than XML needs."""
    return unescape(text, {"&quot;": '"'})


def place_tags(place: Place, unit: str | None) -> list[Tag]:
    x, a, b, y, d, e = place.transform
    values: dict[int, tuple[float, ...]] = {_SCALE: (a, -e, 0), _TIEPOINTS: (0, 0, 0, x, y, 0)}
    if place.is_rotated or a < 0 or e > 0:
        values = {_MATRIX: (a, b, 0, x, d, e, 0, y, 0, 0, 0, 0, 0, 0, 0, 1)}
    tags = [(code, "d", len(numbers), numbers, False) for code, numbers in values.items()]
    return [*tags, *keys_of(place.crs, unit).tags()]


def point_tags(attrs: Mapping[str, Any]) -> list[Tag]:
    codes = {"ModelPixelScale": _SCALE, "ModelTiepoint": _TIEPOINTS, "RPCCoefficient": _RPC}
    values = {code: numbers_in(attrs.get(name)) for name, code in codes.items()}
    tags = [
        (code, "d", len(numbers), numbers, False) for code, numbers in values.items() if numbers
    ]
    return tags + (keys_of(str(attrs.get("crs", "")), None).tags() if values[_TIEPOINTS] else [])


def band_tags(attrs: Mapping[str, Any], bands: Axis, count: int, dtype: np.dtype[Any]) -> list[Tag]:
    root = ElementTree.Element("GDALMetadata")

    def add(name: str, value: Any, **where: str) -> None:
        item = ElementTree.SubElement(root, "Item", {"name": printable(name), **where})
        item.text = escape(printable(value))

    roles: dict[str, Any] = {
        role: numbers_in(attrs.get(each)) or numbers_in(attrs.get(common)) * count
        for role, (common, each, _) in PACKING.items()
    }
    roles["unittype"] = [attrs.get("units")] * count
    roles["description"] = bands.labels or [attrs.get("long_name") if count == 1 else None]
    for role, values in roles.items():
        for number, value in enumerate(values[:count]):
            if value is not None:
                add(role.upper(), value, sample=str(number), role=role)
    for name, value in (
        items.items() if isinstance(items := attrs.get("gdal_metadata"), dict) else ()
    ):
        add(name, value)
    tags = [(_METADATA, "s", 0, ElementTree.tostring(root), False)] if len(root) else []
    fills = [fitting_fill(v, dtype) for key in FILL_ATTRS for v in numbers_in(attrs.get(key))]
    return tags + [(_NODATA, "s", 0, repr(v.item()), False) for v in fills[:1] if v is not None]


def printable(value: Any) -> str:
    """Leave out the characters that XML cannot hold."""
    return "".join(filter(str.isprintable, str(value)))

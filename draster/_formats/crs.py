"""Translate GeoTIFF's keys to a CRS, and back. All but a plain EPSG code needs rasterio."""

from __future__ import annotations

import functools
import io
import json
import re
import warnings
from importlib.util import find_spec
from typing import Any, NamedTuple

from draster._extras import require

DIRECTORY, DOUBLES, TEXT = 34735, 34736, 34737
RASTER_TYPE, PIXEL_IS_POINT = 1025, 2
_MODEL, _GEOGRAPHIC, _PROJECTED, _LINEAR_UNIT, _VERTICAL = 1024, 2048, 3072, 3076, 4096
_METRE, _USER_DEFINED = 9001, 32767
_UNTRANSLATED = "GeoKeys "


class Keys(NamedTuple):
    directory: tuple[int, ...] = ()
    doubles: tuple[float, ...] = ()
    text: str = ""

    @classmethod
    def of(cls, page: Any) -> Keys:
        doubles = page.tags.valueof(DOUBLES, ())
        doubles = (doubles,) if isinstance(doubles, float) else tuple(doubles)
        text = page.tags.valueof(TEXT, "").encode("ascii", "replace").decode()
        return cls(tuple(page.tags.valueof(DIRECTORY, ())), doubles, text)

    def get(self, key: int) -> int | None:
        entries = (self.directory[i : i + 4] for i in range(4, len(self.directory) - 3, 4))
        return next((entry[3] for entry in entries if entry[:2] == (key, 0)), None)

    @property
    def unit(self) -> str | None:
        metres = self.get(_LINEAR_UNIT) == _METRE
        return "degree" if self.get(_MODEL) == 2 else "m" if metres else None

    def tags(self) -> list[tuple[Any, ...]]:
        """Return tifffile's `extratags`, for a transform that gives the pixels' corners."""
        directory = list(self.directory)
        for i in range(4, len(directory) - 3, 4):
            directory[i + 3] = 1 if directory[i] == RASTER_TYPE else directory[i + 3]
        values = {DIRECTORY: ("H", directory), DOUBLES: ("d", self.doubles), TEXT: ("s", self.text)}
        return [(code, kind, len(v), v, False) for code, (kind, v) in values.items() if v]


@functools.lru_cache(maxsize=16)
def crs_of(keys: Keys) -> str:
    """Return an EPSG code or WKT. Without rasterio, other keys are kept as they are."""
    import tifffile

    code = keys.get(_GEOGRAPHIC if keys.get(_MODEL) == 2 else _PROJECTED)
    plain = keys.get(_LINEAR_UNIT) in (None, _METRE) and not keys.get(_VERTICAL)
    if code and code < _USER_DEFINED and plain:
        return f"EPSG:{code}"
    if not code and not keys.get(_MODEL):
        return ""
    if not find_spec("rasterio"):
        return _UNTRANSLATED + json.dumps(keys)
    tifffile.imwrite(buffer := io.BytesIO(), shape=(1, 1), dtype="u1", extratags=keys.tags())
    with warnings.catch_warnings(action="ignore"), _rasterio().open(_rewound(buffer)) as file:
        return file.crs.to_wkt() if file.crs else ""


def keys_of(crs: str, unit: str | None) -> Keys:
    import tifffile

    if not crs:
        return Keys()
    if crs.startswith(_UNTRANSLATED):
        directory, doubles, text = json.loads(crs.removeprefix(_UNTRANSLATED))
        return Keys(tuple(directory), tuple(doubles), text)
    if (code := re.fullmatch(r"EPSG:(\d+)", crs)) and not find_spec("rasterio"):
        model, key = (2, _GEOGRAPHIC) if unit == "degree" else (1, _PROJECTED)
        return Keys(
            (1, 1, 0, 3, _MODEL, 0, 1, model, RASTER_TYPE, 0, 1, 1, key, 0, 1, int(code[1]))
        )
    layout = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "crs": crs}
    with warnings.catch_warnings(action="ignore"):
        _rasterio().open(buffer := io.BytesIO(), "w", "GTiff", **layout).close()
    with tifffile.TiffFile(_rewound(buffer)) as tiff:
        keys = Keys.of(tiff.pages.first)
    if not keys.directory:
        warnings.warn(f"leaving out the CRS, which GeoTIFF cannot state: {crs:.60}", stacklevel=2)
    return keys


def crs_attrs(crs: str) -> dict[str, str]:
    """Return the attributes of a grid mapping, as rioxarray reads them."""
    if crs.startswith(_UNTRANSLATED):
        problem = "the CRS has no EPSG code, so it is stored as GeoTIFF's keys"
        warnings.warn(f'{problem}; install the extra "geo" to store it as WKT', stacklevel=2)
        return {"geotiff_keys": crs}
    if crs.startswith("EPSG:") and find_spec("rasterio"):
        crs = _rasterio().crs.CRS.from_string(crs).to_wkt()
    names = ["spatial_ref"] if crs.startswith("EPSG:") else ["spatial_ref", "crs_wkt"]
    return dict.fromkeys(names, crs) if crs else {}


def _rasterio() -> Any:
    return require("rasterio", "geo", "a GeoTIFF whose CRS is given as WKT")


def _rewound(buffer: io.BytesIO) -> io.BytesIO:
    buffer.seek(0)
    return buffer

"""Version 0.4 puts its keys among a group's attributes, and 0.5 puts them under "ome"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

LAYOUT = "bioformats2raw.layout"
# The file OME/METADATA.ome.xml travels as an attribute of the group that holds it.
XML_GROUP, XML = "OME", "METADATA.ome.xml"
_VERSIONED = ("multiscales", "omero", "image-label", "plate", "well")
_KEYS = (*_VERSIONED, "labels", "series", LAYOUT)

Attrs = Mapping[str, Any]


def ome_of(attrs: Attrs, path: str = "") -> dict[str, Any]:
    """Return a group's OME metadata. Common words count only in the form that OME gives them."""
    if isinstance(nested := attrs.get("ome"), Mapping) and "version" in nested:
        return {key: value for key, value in nested.items() if key != "version"}
    name = path.rpartition("/")[2]
    match attrs:
        case (
            {"multiscales": [{"datasets": [{"path": str()}, *_]}, *_]}
            | {"plate": {"wells": list()}}
            | {"well": {"images": list()}}
            | {"bioformats2raw.layout": _}
        ):
            return {key: attrs[key] for key in _KEYS if key in attrs}
        case {"labels": list(names)} if name == "labels":
            return {"labels": names}
        case {"series": list(names)} if name == XML_GROUP:
            return {"series": names}
    return {}


def without_ome(attrs: Attrs, path: str = "") -> dict[str, Any]:
    keys = ["ome"] if _is_nested(attrs) else ome_of(attrs, path)
    return {key: value for key, value in attrs.items() if key not in keys}


def with_ome(attrs: Attrs, path: str, ome: Attrs, zarr_format: int | None = None) -> dict[str, Any]:
    """Replace the OME metadata, in the version that goes with `zarr_format`, or as it was."""
    old = ome_of(attrs, path)
    was = 2 if old and not _is_nested(attrs) else 3
    zarr_format = zarr_format or was
    if ome == old and zarr_format == was:
        return dict(attrs)

    def versioned(key: str, value: Any) -> Any:
        if key == "multiscales" and isinstance(value, list):
            return [versioned(key, entry) for entry in value]
        if key not in _VERSIONED or not isinstance(value, Mapping):
            return value
        if zarr_format == 2 or key in ("plate", "image-label"):  # 0.5 asks these to repeat it
            return {**value, "version": "0.4" if zarr_format == 2 else "0.5"}
        return {name: entry for name, entry in value.items() if name != "version"}

    ome = {key: versioned(key, value) for key, value in ome.items()}
    new = {"ome": {"version": "0.5", **ome}} if ome and zarr_format == 3 else ome
    return {**without_ome(attrs, path), **new}


def is_known(attrs: Attrs) -> bool:
    """Tell whether the group is in no later version than 0.5."""
    return not _is_nested(attrs) or attrs["ome"]["version"] in ("0.4", "0.5")


def _is_nested(attrs: Attrs) -> bool:
    return isinstance(attrs.get("ome"), Mapping) and "version" in attrs["ome"]


def with_dims(attrs: Attrs, dims: Sequence[str | None]) -> dict[str, Any]:
    """Update a level's dimensions where a writer has repeated them on the group that holds it."""
    return {**attrs, **{key: list(dims) for key in attrs if key == "_ARRAY_DIMENSIONS"}}

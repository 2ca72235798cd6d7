"""Zarr 3's extension points. What a reader does not know, it must refuse unless told otherwise."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from draster._storage.chains import BLOSC_SHUFFLES

_NODE_FIELDS = ("zarr_format", "node_type", "attributes")
_FIELDS = {
    "group": _NODE_FIELDS,
    "array": (
        *_NODE_FIELDS,
        *("shape", "data_type", "fill_value", "dimension_names"),
        *("chunk_grid", "chunk_key_encoding", "codecs", "storage_transformers"),
    ),
}
# Of the extensions that we interpret ourselves. The libraries check those of the others.
_SETTINGS = {
    "regular": ("chunk_shape",),
    "default": ("separator",),
    "v2": ("separator",),
    "bytes": ("endian",),
    "vlen-utf8": (),
    "transpose": ("order",),
    "sharding_indexed": ("chunk_shape", "codecs", "index_codecs", "index_location"),
}
_CHOICES = {"endian": ("little", "big", None), "index_location": ("start", "end")}


def check_node(document: Mapping[str, Any]) -> None:
    """Raise `ValueError` unless all that matters in a `zarr.json` is known."""
    if (version := document.get("zarr_format")) != 3:
        raise ValueError(f"the Zarr version {version!r:.40} is unknown")
    if (kind := document.get("node_type")) not in ("array", "group"):
        raise ValueError(f"the node type {kind!r:.40} is unknown")
    known = _FIELDS[kind]
    match document.get("consolidated_metadata"):
        case None | {"kind": "inline"}:
            known += ("consolidated_metadata",)
    _check_fields(document, known, "the field")


def _check_fields(fields: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for key, value in fields.items():
        optional = isinstance(value, Mapping) and value.get("must_understand") is False
        if key not in known and not optional:
            raise ValueError(f"{what} {key!r:.60} is unknown, and a reader must understand it")


def named(entry: Any) -> tuple[str, Any]:
    """Return the name and settings of a codec, grid or key encoding, or raise `ValueError`."""
    if isinstance(entry, str):
        return entry, {}
    name, settings = entry["name"], entry.get("configuration") or {}
    _check_fields(entry, ("name", "configuration", "must_understand"), f"{name}'s field")
    if name in _SETTINGS:
        _check_fields(settings, _SETTINGS[name], f"{name}'s setting")
        for key in settings.keys() & _CHOICES:
            if settings[key] not in _CHOICES[key]:
                raise ValueError(f"the {key} {settings[key]!r:.40} is unknown")
    return name, settings


def numcodecs_config(name: str, settings: Any) -> dict[str, Any]:
    """Spell a codec as numcodecs does."""
    config = {**settings, "id": name.removeprefix("numcodecs.")}
    if name == "blosc":
        config["shuffle"] = BLOSC_SHUFFLES.index(config.get("shuffle", "noshuffle"))
        config["typesize"] = config.get("typesize") or None
    return config

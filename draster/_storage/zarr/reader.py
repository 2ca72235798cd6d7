"""Opening Zarr arrays and groups."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from draster._limits import MAX_GROUP_DEPTH, MAX_HEADER_BYTES
from draster._storage.folder import (
    Folder,
    Span,
    checked_key,
)
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.zarr import MARKERS
from draster._storage.zarr.dtypes import TEXT
from draster._storage.zarr.layout import Document, Layout, parse_layout
from draster._storage.zarr.masks import MASK, decode_mask
from draster._storage.zarr.source import ZarrSource, longest_string

DIMS_ATTRIBUTE = "_ARRAY_DIMENSIONS"


class Node(NamedTuple):
    marker: str
    document: Document
    attrs: Mapping[str, Any]

    @property
    def is_array(self) -> bool:
        return self.marker == ".zarray" or self.document.get("node_type") == "array"


def _load(folder: Folder, key: str) -> dict[str, Any] | None:
    stat = folder.stat(key)
    if stat is None:
        return None
    if stat.size_bytes > MAX_HEADER_BYTES:
        raise ValueError(
            f"{folder.locate(key)} has {stat.size_bytes:,} bytes; "
            f"the limit for metadata is {MAX_HEADER_BYTES:,}"
        )
    (data,) = folder.read_many([Span(key)])
    try:
        return _mapping(json.loads(data or b""))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{folder.locate(key)} is truncated or corrupt: {error}") from None


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.40} is not a JSON object")
    return value


def read_node(folder: Folder) -> Node | None:
    for marker in MARKERS:
        if (document := _load(folder, marker)) is not None:
            attrs = (
                document.get("attributes") if marker == "zarr.json" else _load(folder, ".zattrs")
            )
            return Node(marker, document, attrs if isinstance(attrs, dict) else {})
    return None


def _consolidated(folder: Folder, root: Node) -> dict[str, Node] | None:
    if root.marker == "zarr.json":
        documents = (root.document.get("consolidated_metadata") or {}).get("metadata")
        return documents and {
            path: Node("zarr.json", document, document.get("attributes") or {})
            for path, document in documents.items()
        }
    documents = (_load(folder, ".zmetadata") or {}).get("metadata")
    return documents and {
        path: Node(marker, document, documents.get(f"{path}/.zattrs") or {})
        for key, document in documents.items()
        for path, _, marker in [key.rpartition("/")]
        if path and marker in MARKERS
    }


def _members(folder: Folder, prefix: str = "") -> Iterator[tuple[str, Node]]:
    if prefix.count("/") > MAX_GROUP_DEPTH:
        raise ValueError(f"{folder.location} is nested over {MAX_GROUP_DEPTH} groups deep")
    for name in folder.subfolders():
        if node := read_node(child := folder.child(name)):
            yield prefix + name, node
            if not node.is_array:
                yield from _members(child, f"{prefix}{name}/")


def open_zarr(folder: Folder) -> Contents | None:
    """None if the folder is not Zarr."""
    root = read_node(folder)
    if root is None:
        return None
    if root.is_array:
        return Contents("zarr", {"": open_array(folder, root)})
    # Consolidated metadata can be stale, so it serves only where listing is dear or impossible.
    nodes = (folder.remote and _consolidated(folder, root)) or dict(_members(folder))
    arrays = {checked_key(path): node for path, node in nodes.items() if node.is_array}
    groups = {checked_key(path): node.attrs for path, node in nodes.items() if not node.is_array}
    return Contents("zarr", _Arrays(folder, arrays), {"": root.attrs, **groups})


class _Arrays(Mapping[str, Source]):
    """Opens each array on first use, so that one we cannot read does not block the others."""

    def __init__(self, folder: Folder, nodes: Mapping[str, Node]) -> None:
        self.folder, self.nodes = folder, nodes
        self.opened: dict[str, Source] = {}

    def __getitem__(self, name: str) -> Source:
        if name not in self.opened:
            node = self.nodes[name]
            source = open_array(self.folder.child(name), node, in_group=True)
            source.locations = (self.folder.location,)
            self.opened[name] = source
        return self.opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)


def open_array(folder: Folder, node: Node, *, in_group: bool = False) -> ZarrSource:
    layout = parse_layout(node.document, folder.location)
    metadata = describe(layout, node, in_group=in_group)
    if layout.dtype == TEXT:
        width = longest_string(ZarrSource(folder, layout, metadata, node.marker))
        layout = layout.seen_as(np.dtype(f"<U{width}"))
    return ZarrSource(folder, layout, metadata, node.marker)


def describe(layout: Layout, node: Node, *, in_group: bool = False) -> Metadata:
    attrs = dict(node.attrs)
    encoding = {"text": True} if layout.dtype == TEXT else {}
    dims = node.document.get("dimension_names")
    if layout.zarr_format == 2 and _fits(dims := attrs.get(DIMS_ATTRIBUTE), layout):
        del attrs[DIMS_ATTRIBUTE]
        if in_group and layout.fill_value is not None:
            attrs[MASK] = layout.fill_value
    elif layout.zarr_format == 3 and MASK in attrs:
        if (mask := decode_mask(attrs[MASK], layout.dtype)) is None:
            encoding["plain_mask"] = True
        else:
            attrs[MASK] = mask
    if dims is None and in_group and layout.zarr_format == 3 and not layout.shape:
        dims = []
    return Metadata(
        dims=tuple(dims or ()) if _fits(dims, layout) else None,
        chunks=layout.chunks,
        shards=layout.file_shape if layout.sharding else None,
        attrs=attrs,
        fill_value=layout.fill_value,
        compressor=layout.compressor,
        zarr_format=layout.zarr_format,
        encoding=encoding,
    )


def _fits(dims: Any, layout: Layout) -> bool:
    return isinstance(dims, list | tuple) and len(dims) == len(layout.shape)

"""Finding the arrays and groups of a Zarr store, and loading their metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from draster._formats.zarr import MARKERS
from draster._formats.zarr.extensions import check_node
from draster._formats.zarr.layout import Document
from draster._io.folder import Folder, checked_key
from draster._limits import MAX_GROUP_DEPTH, MAX_HEADER_BYTES

_IN_FLIGHT = 16


class Node(NamedTuple):
    marker: str
    document: Document
    attrs: Mapping[str, Any]

    @property
    def is_array(self) -> bool:
        return self.marker == ".zarray" or self.document.get("node_type") == "array"


def load_document(folder: Folder, key: str) -> dict[str, Any] | None:
    stat = folder.stat(key)
    if stat is None:
        return None
    if stat.size_bytes > MAX_HEADER_BYTES:
        raise ValueError(
            f"{folder.locate(key)} has {stat.size_bytes:,} bytes; "
            f"the limit for metadata is {MAX_HEADER_BYTES:,}"
        )
    data = folder.read(key) or b""
    try:
        document = json.loads(data.decode(json.detect_encoding(data), "surrogateescape"))
        if not isinstance(document, dict):
            raise ValueError(f"{document!r:.40} is not a JSON object")
        return document
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{folder.locate(key)} is truncated or corrupt: {error}") from None


def read_node(folder: Folder) -> Node | None:
    for marker in MARKERS:
        if (document := load_document(folder, marker)) is not None:
            attrs = (
                document.get("attributes")
                if marker == "zarr.json"
                else load_document(folder, ".zattrs")
            )
            node = Node(marker, document, attrs if isinstance(attrs, dict) else {})
            if marker == "zarr.json" and not node.is_array:
                try:
                    check_node(document)
                except ValueError as error:
                    raise ValueError(
                        f"cannot read the Zarr metadata of {folder.location}: {error}"
                    ) from None
            return node
    return None


def members(folder: Folder, root: Node) -> Iterator[tuple[str, Node | str]]:
    """Yield the path of everything below a group, with its node or why that cannot be read.

    Consolidated metadata can be stale, so it gives only names, and only where listing may fail.
    """
    listed = _consolidated_names(folder, root) if folder.remote else {}

    def load(path: str) -> Node | str | None:
        try:
            return read_node(folder.child(path))
        except ValueError as error:
            return str(error)

    def walk(group: str) -> Iterator[tuple[str, Node | str]]:
        prefix = group and f"{group}/"
        if prefix.count("/") > MAX_GROUP_DEPTH:
            raise ValueError(f"{folder.locate(group)} is nested over {MAX_GROUP_DEPTH} groups deep")
        names = listed.get(group, [])
        try:
            names = list(dict.fromkeys([*names, *folder.child(group).subfolders()]))
        except (ValueError, PermissionError):
            if not listed:
                raise
        paths = [checked_key(prefix + name) for name in names]
        for path, node in zip(paths, each(load, paths), strict=True):
            if node is not None:
                yield path, node
            if isinstance(node, Node) and not node.is_array:
                yield from walk(path)

    with ThreadPoolExecutor(_IN_FLIGHT, "draster-opening") as pool:
        each: Any = pool.map if folder.remote else map
        yield from walk("")


def _consolidated_names(folder: Folder, root: Node) -> dict[str, list[str]]:
    """Return the names in each group, by its path."""
    version_3 = root.marker == "zarr.json"
    inline = root.document.get("consolidated_metadata")
    paths: list[str] = []
    match inline if version_3 else load_document(folder, ".zmetadata"):
        case {"metadata": dict(documents)}:
            paths = [key if version_3 else key.rpartition("/")[0] for key in documents]
    names: dict[str, dict[str, None]] = {}
    for path in filter(None, paths):
        parts = checked_key(path).split("/")
        for depth, name in enumerate(parts):
            names.setdefault("/".join(parts[:depth]), {})[name] = None
    return {group: list(found) for group, found in names.items()}

"""Opening Zarr arrays and groups."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from draster._formats.ome.multiscales import level_paths
from draster._formats.ome.reader import describe_level, named_members, with_images
from draster._formats.ome.versions import is_known, ome_of
from draster._formats.zarr.attribute_types import typed_attrs
from draster._formats.zarr.layout import ZarrLayout, parse_layout
from draster._formats.zarr.masks import MASK, decode_mask
from draster._formats.zarr.nodes import Node, members, read_node
from draster._formats.zarr.source import ZarrSource, measure_text
from draster._io.folder import Folder, checked_key
from draster._storage.metadata import Metadata
from draster._storage.parallel_checks import overlapped
from draster._storage.source import Contents, Source

DIMS_ATTRIBUTE = "_ARRAY_DIMENSIONS"


def open_zarr(folder: Folder) -> Contents | None:
    """Open an array or a group, or return None if the folder is not Zarr."""
    root = read_node(folder)
    if root is None:
        return None
    if root.is_array:
        return Contents("zarr", {"": _open_alone(folder, root)})
    arrays, groups, unreadable = {}, {"": typed_attrs(root, root)}, {}
    parents = {"": root}
    for path, node in _members(folder, root):
        if isinstance(node, str):
            unreadable[path] = node
        elif not node.is_array:
            groups[path], parents[path] = typed_attrs(node, node), node
        else:
            try:
                parse_layout(node.document, folder.locate(path))
                group, _, name = path.rpartition("/")
                arrays[path] = node._replace(attrs=typed_attrs(node, parents[group], name))
            except (ValueError, TypeError) as error:
                unreadable[path] = str(error)
    contents = Contents("zarr", _Arrays(folder, arrays), groups, unreadable, lazy=True)
    return with_images(contents, folder)


def _members(folder: Folder, root: Node) -> Iterable[tuple[str, Node | str]]:
    """List a group. Where that cannot be done, as on a web server, OME metadata gives the names."""
    try:
        return list(members(folder, root))
    except (ValueError, PermissionError):
        if not folder.remote or not ome_of(root.attrs):
            raise

    def load(path: str) -> Node | None:
        with contextlib.suppress(PermissionError):  # how some servers say that there is no such key
            return read_node(folder.child(path))
        return None

    found, groups = {"": root}, {"": root}
    while groups:
        named = [name for p, node in groups.items() for name in named_members(p, node.attrs)]
        paths = [checked_key(path) for path in dict.fromkeys(named) if path not in found]
        loaded = zip(paths, overlapped(load, paths, remote=True), strict=True)
        new = {path: node for path, node in loaded if node}
        found, groups = found | new, {path: node for path, node in new.items() if not node.is_array}
    return sorted(found.items())[1:]


def _open_alone(folder: Folder, node: Node) -> Source:
    """Open an array. One that is named like a level gets the axes that its image states."""
    source = open_array(folder, node._replace(attrs=_typed_alone(folder, node)))
    with contextlib.suppress(OSError, ValueError):
        parent, name = folder.split()
        image = read_node(parent) if re.fullmatch(r"s?\d+", name) else None
        if image and is_known(image.attrs) and name in level_paths(ome_of(image.attrs)):
            describe_level(parent, image.attrs, name, source)
    return source


def _typed_alone(folder: Folder, node: Node) -> dict[str, Any]:
    """Return an array's attributes with the dtypes that it records, or that its group does."""
    node = node._replace(attrs=typed_attrs(node, node))
    if any(isinstance(value, int | float | list) for value in node.attrs.values()):
        with contextlib.suppress(OSError, ValueError):
            parent, name = folder.split()
            if name and (group := read_node(parent)):
                return typed_attrs(node, group, name)
    return dict(node.attrs)


class _Arrays(UserDict[str, Any]):
    """Opens each array on first use, since one of strings takes a pass over its values."""

    def __init__(self, folder: Folder, nodes: Mapping[str, Node]) -> None:
        self.folder, self.data = folder, dict(nodes)

    def __getitem__(self, name: str) -> Source:
        if isinstance(node := self.data[name], Node):
            source = open_array(self.folder.child(name), node, in_group=True)
            source.locations = (self.folder.location,)
            self.data[name] = source
        return self.data[name]


def open_array(folder: Folder, node: Node, *, in_group: bool = False) -> ZarrSource:
    layout = parse_layout(node.document, folder.location)
    metadata = describe(layout, node, in_group=in_group)
    source = ZarrSource(folder, layout, metadata, node.marker)
    if layout.text:
        width, text_bytes = measure_text(source)
        layout = layout.seen_as(np.dtype(f"<U{width}"))
        source = ZarrSource(folder, layout, metadata, node.marker, text_bytes)
    source.open_sibling = functools.partial(_open_sibling, folder)
    return source


def _open_sibling(folder: Folder, name: str) -> Source | None:
    parent, own = folder.split()
    if own == name or read_node(parent) is None:
        return None
    node = read_node(child := parent.child(name))
    return open_array(child, node, in_group=True) if node and node.is_array else None


def describe(layout: ZarrLayout, node: Node, *, in_group: bool = False) -> Metadata:
    attrs = dict(node.attrs)
    encoding = {"text": True} if layout.text else {}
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


def _fits(dims: Any, layout: ZarrLayout) -> bool:
    return isinstance(dims, list | tuple) and len(dims) == len(layout.shape)

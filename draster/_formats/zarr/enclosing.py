"""Find the groups that an array or group lies in, and keep their consolidated metadata true."""

from __future__ import annotations

import contextlib
import json
import posixpath
from collections.abc import Collection, Mapping
from typing import Any

from draster._formats.zarr import FORMAT, METADATA_NAMES
from draster._formats.zarr.nodes import Node, load_document, members, read_node
from draster._io.folder import Folder


def enclosing_groups(folder: Folder) -> list[tuple[Folder, Node | None]]:
    """Return the groups above a path, the innermost first. Those yet to be made have no node."""
    found: list[tuple[Folder, Node | None]] = []
    while (split := folder.split())[1]:
        folder, node = split[0], None
        with contextlib.suppress(PermissionError, ValueError):  # keys may reach no further
            node = read_node(folder)
        in_store = any(name.endswith(FORMAT.suffixes) for name in folder.location.split("/")[:-1])
        if node.is_array if node else not in_store:
            break
        found.append((folder, node))
    while found and found[-1][1] is None:
        found.pop()
    return found


def encoded(document: Any) -> bytes:
    """Spell a document that another library may have written, with NaN if that is in it."""
    # With `indent`, the standard library takes ten times as long, which each append would pay.
    return json.dumps(document).encode()


def files_of(path: str, node: Node) -> dict[str, Any]:
    """Return a node's documents by key. Its attributes come first, as it may be misread without."""
    prefix = path and f"{path}/"
    attrs = {} if node.marker == "zarr.json" else {f"{prefix}.zattrs": node.attrs}
    return {**attrs, prefix + node.marker: node.document}


def nodes_below(top: Folder, path: str) -> dict[str, Node]:
    """Return the node at a path and all below it, as they are stored."""
    node = read_node(folder := top.child(path))
    if node is None:
        return {}
    below = () if node.is_array else members(folder, node)
    return {path: node} | {posixpath.join(path, k): n for k, n in below if isinstance(n, Node)}


def consolidated(
    top: Folder, nodes: Mapping[str, Node], replaced: Collection[str] = ()
) -> dict[str, bytes]:
    """Return the consolidated metadata above `nodes` that is out of date, with them restated.

    What a group lists at or below the `replaced` paths is dropped first.
    """
    groups = {group for path in [*nodes, *replaced] for group in _above(path)}
    version_3 = any(node.marker == "zarr.json" for node in nodes.values())
    key = "zarr.json" if version_3 else ".zmetadata"
    files = {}
    for group in sorted(groups, key=len, reverse=True):
        folder, prefix = top.child(group), group and f"{group}/"
        document = load_document(folder, key) or {}
        holder = document.get("consolidated_metadata") if version_3 else document
        if not isinstance(holder, dict) or not isinstance(old := holder.get("metadata"), dict):
            continue
        gone = tuple([f"{path}/" for path in replaced])
        listed = {k: v for k, v in old.items() if not f"{prefix}{k}/".startswith(gone)}
        for path, node in nodes.items():
            if path.startswith(prefix) and (own := path.removeprefix(prefix)):
                entries = {own: inlined(node.document, {})} if version_3 else files_of(own, node)
                parent = posixpath.dirname(own)
                # zarr-python cannot open a listing that has a member without its group.
                is_placed = not parent or prefix + parent in nodes
                known = [*entries, parent if version_3 else f"{parent}/.zgroup"]
                if is_placed or any(name in listed for name in known):
                    listed |= entries
        # zarr-python nests consolidated metadata rightly only if siblings are listed together.
        listed = dict(sorted(listed.items(), key=lambda item: (item[0].count("/"), item[0])))
        if listed != old:
            holder["metadata"] = listed
            files[prefix + key] = encoded(document)
    return files


def inlined(document: Mapping[str, Any], listed: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a version 3 document, with these members as its consolidated metadata if a group's."""
    if document["node_type"] != "group":
        return document
    inline = {"kind": "inline", "must_understand": False, "metadata": listed}
    return {**document, "consolidated_metadata": inline}


def group_node(attrs: Mapping[str, Any], zarr_format: int) -> Node:
    if zarr_format == 2:
        return Node(".zgroup", {"zarr_format": 2}, attrs)
    return Node("zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attrs}, attrs)


def add_member(top: Folder, path: str, zarr_format: int) -> None:
    """Make what has been stored at `path` a member of the groups above, making any that lack."""
    nodes = nodes_below(top, path)
    for group in filter(None, reversed(_above(path))):
        if (node := read_node(top.child(group))) is None:
            node = group_node({}, zarr_format)
            for key, document in files_of(group, node).items():
                top.write(key, [encoded(document)])
        nodes[group] = node
    top.write_many((key, [data]) for key, data in consolidated(top, nodes, [path]).items())


def unlist_member(top: Folder, path: str, zarr_format: int) -> bool:
    """Drop `path` from the consolidated metadata above it. Tell whether any listed it."""
    files = consolidated(top, {"": group_node({}, zarr_format)}, [path])  # no group lists the top
    top.write_many((key, [data]) for key, data in files.items())
    return bool(files)


def update_group_attrs(top: Folder, path: str, changes: Mapping[str, Any]) -> None:
    """The group's own file goes last, so that a rerun after a kill still finds the old values."""
    folder, prefix = top.child(path), path and f"{path}/"
    if (node := read_node(folder)) is None:
        return
    attrs = {**node.attrs, **changes}
    if node.marker == "zarr.json":
        node = node._replace(document={**node.document, "attributes": attrs})
        own = {node.marker: {**(load_document(folder, node.marker) or {}), "attributes": attrs}}
    elif listed := load_document(folder, ".zmetadata"):
        listed["metadata"][".zattrs"] = attrs
        own = {".zmetadata": listed, ".zattrs": attrs}
    else:
        own = {".zattrs": attrs}
    files = consolidated(top, {path: node._replace(attrs=attrs)})
    for key, data in (files | {prefix + key: encoded(own[key]) for key in own}).items():
        top.write(key, [data])


def check_member_path(path: str) -> None:
    if any(name in METADATA_NAMES or "\\" in name for name in path.split("/")):
        raise ValueError(f"the name {path!r} cannot be used in a Zarr group")


def _above(path: str) -> list[str]:
    names = path.split("/") if path else []
    return ["/".join(names[:depth]) for depth in range(len(names))]

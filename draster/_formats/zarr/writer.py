"""Laying out a new Zarr array or group."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from draster._formats.json_values import is_utf8, json_attrs
from draster._formats.zarr.attribute_types import with_records
from draster._formats.zarr.documents import array_node
from draster._formats.zarr.enclosing import check_member_path, files_of, group_node, inlined
from draster._formats.zarr.layout import parse_layout
from draster._formats.zarr.nodes import Node
from draster._formats.zarr.sink import ZarrSink
from draster._formats.zarr.source import ZarrSource
from draster._io.folder import checked_key
from draster._io.ranges import MAX_IN_FLIGHT
from draster._storage.chains import among
from draster._storage.metadata import Metadata
from draster._storage.sink import ArraySpec, Encoding, Writer, WriteRequest
from draster._storage.source import Source, digest

_MAX_BLOSC_BYTES = 0x7E000000  # LZ4's limit, which is a little below Blosc's


class ZarrWriter(Writer):
    """No metadata exists before `seal`, which writes the root's last."""

    sinks: dict[str, ZarrSink]

    def __init__(self, request: WriteRequest) -> None:
        name, arrays, group_attrs = request.name, request.arrays, request.group_attrs
        self.root, self.entries = request.folder.child(name), (name,)
        self.zarr_format = choose_version(arrays, request)
        self.nodes: dict[str, Node] = {}
        self.sinks = {}
        if list(arrays) != [""]:
            for path in _group_paths(arrays, group_attrs):
                attrs = json_attrs(group_attrs.get(path, {}), f"the group {path or '/'}")
                self.nodes[path] = group_node(attrs, self.zarr_format)
        for path, spec in arrays.items():
            if self.zarr_format == 2 and not request.shards_given:
                spec = replace(spec, shards=None)
            self.nodes[path] = node = array_node(path, spec, self.zarr_format)
            layout = parse_layout(node.document, path or name).seen_as(spec.dtype)
            limited = among(layout.compressor.configs, ("blosc", "lz4"))
            if limited and layout.chunk_bytes > _MAX_BLOSC_BYTES:
                raise ValueError(f"chunks of {spec.chunks} are too large for {limited[0]['id']}")
            self.sinks[path] = ZarrSink(self.root.child(path), layout, new=True, name=path or name)
        self._given_attrs = dict(group_attrs) | {
            path: spec.metadata.attrs
            for path, spec in arrays.items()
            if path or not spec.metadata.encoding.get("in_group")  # xarray would show its record
        }

    def signature(self) -> Any:
        metadata = digest(json.dumps(self.nodes, sort_keys=True))
        # On an object store, `overwrite` decides where the chunks go.
        place = self.root.location if self.root.remote else None
        return {"format": "zarr", "metadata": metadata, "place": place}

    def encodings(self) -> Mapping[str, Encoding]:
        return {path: sink.layout.encoding for path, sink in self.sinks.items()}

    def written(self) -> Mapping[str, Source]:
        return {
            path: ZarrSource(sink.folder, sink.layout, Metadata(), marker=None)
            for path, sink in self.sinks.items()
        }

    def create(self) -> None:
        if self.root.transactional:  # it takes chunks only for arrays that it knows
            self.seal()

    def seal(self) -> None:
        for documents in self._documents():
            files = ((key, [_encoded(document)]) for key, document in documents.items())
            self.root.write_many(files, MAX_IN_FLIGHT)

    def is_sealed(self) -> bool:
        ((key, document),) = self._documents()[-1].items()
        return self.root.read(key) == _encoded(document)

    def _documents(self) -> list[dict[str, Any]]:
        """Return the metadata files, in batches that must be written in turn."""
        files: dict[str, Any] = {}
        nodes = with_records(self.nodes, self._given_attrs)
        # zarr-python nests consolidated metadata rightly only if siblings are listed together.
        for path in sorted(self.nodes, key=lambda path: (path.count("/"), path)):
            files |= files_of(path, nodes[path])
        root = nodes[""]
        last = {root.marker: root.document}
        if not root.is_array and self.zarr_format == 2:
            last = {".zmetadata": {"zarr_consolidated_format": 1, "metadata": dict(files)}, **last}
        elif not root.is_array:
            members = {
                key.removesuffix("/zarr.json"): inlined(document, {})
                for key, document in files.items()
                if key != root.marker
            }
            last = {root.marker: inlined(root.document, members)}
        del files[root.marker]
        # Attributes go first: an array that opened without them could be misread.
        attrs = {key: files.pop(key) for key in list(files) if key.endswith(".zattrs")}
        return [attrs, files, *[{key: document} for key, document in last.items()]]


def _encoded(document: Any) -> bytes:
    return json.dumps(document, indent=2, allow_nan=False).encode()


def choose_version(arrays: Mapping[str, ArraySpec], request: WriteRequest) -> int:
    """Return the version asked for, else the sources', unless the request needs version 3."""
    if request.zarr_format is not None:
        if request.zarr_format not in (2, 3):
            raise ValueError(f"zarr_format must be 2 or 3, not {request.zarr_format!r}")
        return int(request.zarr_format)
    specs = arrays.values()
    needs_3 = request.shards_given or any(spec.dtype.isbuiltin == 2 for spec in specs)
    carried = {spec.metadata.zarr_format for spec in specs} - {None}
    return 2 if carried == {2} and not needs_3 else 3


def _group_paths(arrays: Iterable[str], groups: Iterable[str]) -> set[str]:
    """Return the path of every group. Raise `ValueError` for a name that Zarr cannot hold."""
    arrays, paths = list(arrays), {"", *groups}
    for path in [*arrays, *filter(None, groups)]:
        if not is_utf8(path):
            raise ValueError(f"the name {path!r} is not UTF-8, as Zarr needs it to be: rename it")
        parts = checked_key(path).split("/")
        check_member_path(path)
        paths.update("/".join(parts[:depth]) for depth in range(len(parts)))
    for path in paths.intersection(arrays):
        raise ValueError(f"{path!r} cannot name both an array and a group")
    return paths

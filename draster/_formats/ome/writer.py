"""Write every Zarr target, with any OME metadata in the version that goes with its format."""

from __future__ import annotations

import dataclasses
import posixpath
import warnings
from typing import Any

from draster._formats.ome.multiscales import level_paths
from draster._formats.ome.versions import XML, XML_GROUP, is_known, ome_of, with_ome
from draster._formats.zarr.writer import ZarrWriter, choose_version
from draster._storage.pyramid import pyramid_of
from draster._storage.sink import ArraySpec, WriteRequest
from draster._storage.source import digest


class OmeWriter(ZarrWriter):
    def __init__(self, request: WriteRequest) -> None:
        self.files: dict[str, str] = {}
        groups, arrays = dict(request.group_attrs), dict(request.arrays)
        found = {path: ome for path, attrs in groups.items() if (ome := ome_of(attrs, path))}
        if not found:
            super().__init__(request)
            return
        names = [posixpath.join(p, level) for p, ome in found.items() for level in level_paths(ome)]
        levels = {name: arrays[name] for name in names if name in arrays}
        version = choose_version(arrays, request)
        if request.zarr_format is None and any(map(_is_new, levels.values())):
            version = 3
        for path, attrs in groups.items():
            if not is_known(attrs) and version == 2:
                warnings.warn("leaving out OME metadata that Zarr 2 has no place for", stacklevel=2)
                attrs = with_ome(attrs, path, {})
            elif is_known(attrs):
                attrs = with_ome(attrs, path, found.get(path, {}), version)
            if posixpath.basename(path) == XML_GROUP and isinstance(attrs.get(XML), str):
                attrs = dict(attrs)
                self.files[f"{path}/{XML}"] = attrs.pop(XML)
            groups[path] = attrs
        if version == 2:
            arrays |= {name: _in_zarr_2(spec) for name, spec in levels.items()}
        changes: dict[str, Any] = {"arrays": arrays, "group_attrs": groups, "zarr_format": version}
        super().__init__(dataclasses.replace(request, **changes))

    def signature(self) -> Any:
        files = {"files": digest(ascii(self.files))} if self.files else {}
        return super().signature() | files

    def seal(self) -> None:
        for key, text in self.files.items():
            self.root.write(key, [text.encode("utf-8", "surrogateescape")])
        super().seal()


def _is_new(spec: ArraySpec) -> bool:
    return bool(spec.metadata.encoding.get("new_image")) and not pyramid_of(spec.metadata)


def _in_zarr_2(spec: ArraySpec) -> ArraySpec:
    """Nest the chunks in folders. Add no names for xarray, which would then mask the fill value."""
    old = spec.metadata
    nested = not old.encoding.get("first_defaults")
    named = old.zarr_format == 2 and old.encoding.get("inferred_dims") is False
    dims = old.dims if named or "_FillValue" in old.attrs else None
    new = dataclasses.replace(old, dims=dims, encoding={**old.encoding, "nested_chunks": nested})
    return dataclasses.replace(spec, metadata=new)

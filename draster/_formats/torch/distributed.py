"""A folder of `torch.distributed.checkpoint`.

Its `.metadata` lists each tensor's chunks. Each chunk is what `torch.save` writes for one tensor,
at an offset of one rank's file.
"""

from __future__ import annotations

import io
from typing import Any

from draster._formats import zips
from draster._formats.torch import METADATA, files, is_distributed, pickles
from draster._formats.torch.entries import UnreadableEntry, dtype_of
from draster._io.folder import Folder, checked_key
from draster._regions.box import Box, Shape
from draster._storage.parallel_checks import overlapped
from draster._storage.raw import checked_shape
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile
from draster._storage.strided import TiledSource


def open_distributed(folder: Folder) -> Contents | None:
    if not is_distributed(folder, "", b""):
        return None
    if not (stat := folder.stat(METADATA)):
        raise ValueError(
            f"{folder.location} is an unfinished torch.distributed checkpoint: it has no {METADATA}"
        )
    with files.naming_damage(folder.location):
        return _Checkpoint(StoredFile(folder, METADATA, *stat)).contents()


class _Checkpoint:
    def __init__(self, index: StoredFile) -> None:
        self.index = index
        (data,) = index.read_ranges([(0, index.size_bytes)])
        metadata = pickles.load(io.BytesIO(data), index.location).state
        self.entries = metadata["state_dict_metadata"]
        # Where each chunk lies, by its tensor's name and its first index.
        self.places = {
            (key.state["fqn"], self._shape(key.state.get("offset"))): place.state
            for key, place in metadata["storage_data"].items()
        }
        keys = list({checked_key(place["relative_path"]): None for place in self.places.values()})
        folder = index.folder
        found = overlapped(lambda key: StoredFile.of(folder, key), keys, remote=folder.remote)
        self.files = dict(zip(keys, found, strict=True))

    def _shape(self, size: Any) -> Shape:
        return () if size is None else checked_shape(size.args[0], self.index.location)

    def contents(self) -> Contents:
        arrays: dict[str, Source] = {}
        attrs: dict[str, dict[str, Any]] = {"": {}}
        unreadable: dict[str, str] = {}
        dropped: list[str] = []
        names = list(self.entries)
        opened = overlapped(self._open, names, remote=self.index.folder.remote)
        for name, found in zip(names, opened, strict=True):
            if isinstance(found, str):
                unreadable[name] = found
            elif isinstance(found, Source):
                arrays[name] = found
            else:
                arrays |= {inner: found.source(inner) for inner in found.entries.tensors}
                for path, values in found.entries.group_attrs.items():
                    attrs.setdefault(path, {}).update(values)
                unreadable |= found.entries.unreadable
                dropped += found.entries.dropped
        for name, source in arrays.items():
            source.opened_as = name  # so that a changed file is never taken for a raw one
        files.warn_of_dropped(dropped, self.index.folder.location)
        linked = tuple([file.location for file in (self.index, *self.files.values())])
        return Contents("torch.distributed.checkpoint", arrays, attrs, unreadable, linked)

    def _saved(self, name: str, start: Shape) -> files.Saved:
        place = self.places[name, start]
        if place.get("transform_descriptors"):
            raise UnreadableEntry("it was saved through a stream transform, such as compression")
        file = self.files[place["relative_path"]]
        return files.open_archive(zips.Archive(file, place["offset"], place["length"]), name)

    def _open(self, name: str) -> Source | files.Saved | str:
        """Return a tensor, or another saved object, or why the entry cannot be read."""
        entry = self.entries[name]
        try:
            if entry.name.endswith(".BytesStorageMetadata"):
                return self._saved(name, ())
            return self._tensor(name, entry.state)
        except UnreadableEntry as error:
            return str(error)

    def _tensor(self, name: str, entry: dict[str, Any]) -> Source:
        shape, properties = self._shape(entry["size"]), entry["properties"].state
        dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
        tiles, held = [], {}
        for chunk in entry["chunks"]:
            start, sizes = (self._shape(chunk.state[key]) for key in ("offsets", "sizes"))
            if 0 in sizes:
                continue
            saved = self._saved(name, start)
            if name in saved.entries.unreadable:
                raise UnreadableEntry(saved.entries.unreadable[name])
            tile = saved.source(name, permute=len(entry["chunks"]) == 1 and sizes == shape)
            if (saved.entries.tensors[name].shape, tile.dtype) != (sizes, dtype):
                raise ValueError(f"a part of {name!r} is not as {METADATA} describes it")
            if len(entry["chunks"]) == 1 and sizes == shape and not any(start):
                return tile
            stop = tuple([a + n for a, n in zip(start, sizes, strict=True)])
            tiles.append((Box(start, stop), tile))
            held[saved.file.key] = saved.file
        try:
            source = TiledSource(self.index, shape, dtype, tiles, files.METADATA)
        except ValueError as error:
            raise ValueError(f"cannot assemble {name!r}: {error}") from None
        source.add_files(held.values())
        return source

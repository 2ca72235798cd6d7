"""The files of `torch.save`: a zip archive of a pickle and its storages, or the older layout."""

from __future__ import annotations

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._collector import collector_paused
from draster._formats import zips
from draster._formats.safetensors.contents import open_shards
from draster._formats.torch import PICKLE, is_old_layout, pickles
from draster._formats.torch.entries import Entries, Storage
from draster._io.folder import Span
from draster._io.ranges import MAX_IN_FLIGHT, corrupt
from draster._regions.box import Shape
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile
from draster._storage.strided import span, strided

METADATA = Metadata(encoding={"framework": "pt"})
_COUNT_BYTES = 8  # before each storage of the older layout


class Saved(NamedTuple):
    """What one call of `torch.save` wrote."""

    file: StoredFile
    entries: Entries
    # Returns the row-major array at a byte offset of a storage.
    array: Callable[..., Source]  # takes a storage, an offset, a shape and a dtype
    big_endian: bool = False

    def source(self, name: str, *, permute: bool = True) -> Source:
        storage, offset, shape, strides, dtype = self.entries.tensors[name]
        items = span(shape, strides)
        if items and (offset + items) * dtype.itemsize > storage.size * storage.dtype.itemsize:
            raise corrupt(self.file.location, f"{name or 'a tensor'!r} reaches beyond its storage")
        if self.big_endian and dtype.itemsize > 1:
            if dtype.isbuiltin == 2:
                raise ValueError(
                    f"{self.file.location} holds big-endian {dtype}, which NumPy lacks"
                )
            dtype = dtype.newbyteorder(">")
        start = offset * dtype.itemsize if items else 0
        run = functools.partial(self.array, storage, start, dtype=dtype)
        return strided(self.file, run, shape, strides, permute=permute)


@contextlib.contextmanager
def naming_damage(label: str) -> Iterator[None]:
    """Raise `ValueError` for whatever a pickle of the wrong structure causes."""
    try:
        with collector_paused():
            yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        if isinstance(error, ValueError) and label in str(error):
            raise
        cause = error if type(error) is ValueError else f"{error!r:.200}"
        raise ValueError(f"{label} is corrupt, or no PyTorch checkpoint: {cause}") from None


def warn_of_dropped(names: Sequence[str], label: str) -> None:
    if names:
        shown = ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
        warnings.warn(
            f"{label}: left out {shown}, which are neither tensors nor plain values", stacklevel=2
        )


def open_torch(file: StoredFile) -> Contents:
    with naming_damage(file.location):
        old = is_old_layout(file.folder.read(file.key, 0, 32) or b"")
        saved = _open_old(file) if old else open_archive(zips.Archive(file))
        entries = saved.entries
        arrays = {name: saved.source(name) for name in entries.tensors}
    if "" in entries.unreadable:
        raise ValueError(f"cannot read {file.location}: {entries.unreadable['']}")
    if "" in entries.dropped or "" in entries.group_attrs[""]:
        raise ValueError(f"{file.location} holds neither a tensor, nor a dict or list of them")
    warn_of_dropped(entries.dropped, file.location)
    attrs = {} if "" in arrays else entries.group_attrs
    return Contents("PyTorch", arrays, attrs, entries.unreadable, may_be_shard="" not in arrays)


def open_index(file: StoredFile) -> Contents:
    return open_shards(file, open_torch, "sharded PyTorch")


def open_archive(archive: zips.Archive, path: str = "") -> Saved:
    """Read the pickle. `path` is the name of the object that it holds."""
    file, members = archive.file, archive.members
    if archive.has_prefix:
        raise ValueError(
            f"{file.location} holds several archives, as a part of a torch.distributed checkpoint "
            "does: open the folder that holds it"
        )
    (name,) = filter(PICKLE.fullmatch, members)
    root, data = name.partition("/")[0], archive.read(name)
    entries = Entries(pickles.load(io.BytesIO(data), file.location), file.location, len(data), path)
    storages = {f"{root}/data/{t.storage.key}": t.storage for t in entries.tensors.values()}
    for member, storage in storages.items():
        if member not in members:
            raise corrupt(file.location, f"it lacks the storage {member!r}")
        if members[member].file_size != storage.size * storage.dtype.itemsize:
            raise corrupt(file.location, f"the storage {member!r} has the wrong size")
    archive.locate(list(storages))
    order = archive.read(f"{root}/byteorder") if f"{root}/byteorder" in members else b"little"

    def array(storage: Storage, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Source:
        member = f"{root}/data/{storage.key}"
        return archive.array(member, offset, shape, dtype, METADATA, checked=not offset)

    return Saved(file, entries, array, {b"little": False, b"big": True}[order])


def _open_old(file: StoredFile) -> Saved:
    """Five pickles, then each storage's number of items and its little-endian bytes."""
    label = file.location
    found: list[pickles.Persistent] = []
    with file.stream() as stream:
        *_, root, keys = [pickles.load(stream, label, found) for _ in range(5)]
        start = stream.tell()
    entries = Entries(root, label, start)
    # Those in entries that cannot be read take room too.
    storages = {s.key: s for s in map(Storage.of, found)}
    offsets = {}
    for key in keys:
        offsets[key] = start = start + _COUNT_BYTES
        start += storages[key].size * storages[key].dtype.itemsize
    file.require_bytes(start)
    spans = [Span(file.key, offset - _COUNT_BYTES, offset) for offset in offsets.values()]
    for key, count in zip(offsets, file.folder.read_many(spans, MAX_IN_FLIGHT), strict=True):
        if int.from_bytes(count or b"", "little") != storages[key].size:
            raise corrupt(label, f"the storage {key!r} has the wrong size")

    def array(storage: Storage, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Source:
        if storage != storages[storage.key]:
            raise corrupt(label, f"the storage {storage.key!r} is described in two ways")
        return file.raw(offsets[storage.key] + offset, shape, dtype, METADATA)

    return Saved(file, entries, array)

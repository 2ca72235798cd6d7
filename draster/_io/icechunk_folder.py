"""Folders in an Icechunk session, which takes only Zarr 3's keys.

It refuses a chunk that its array does not have yet, and we write metadata last. Such a chunk waits
in the temporary folder until the metadata comes.
"""

from __future__ import annotations

import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from draster._io.folder import Stat
from draster._io.store_folder import StoreFolder

_MARKER = "zarr.json"
_CHUNK = re.compile(r"(?:(.*)/)?c((?:/\d+)*)")
_WAITING = "waiting"


class IcechunkFolder(StoreFolder):
    zarr_format = 3

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        if store.session.read_only:  # a snapshot never changes, so a later job can resume
            self._host = self._version = store.session.snapshot_id

    @property
    def transactional(self) -> bool:  # type: ignore[override]
        return self._place("")[0] is self.store

    async def _lacks(self, store: Any, key: str) -> bool:
        """Return whether the key is neither metadata nor a chunk that its array has room for."""
        if store is not self.store or posixpath.basename(key) == _MARKER:
            return False
        if not (chunk := _CHUNK.fullmatch(key)):
            return True
        if self.store.read_only:
            return False
        marker = posixpath.join(chunk[1] or "", _MARKER)
        document = json.loads(await super()._get(store, marker) or b"{}")
        index = list(map(int, chunk[2].split("/")[1:]))
        if document.get("node_type") != "array" or len(index) != len(document["shape"]):
            return True
        cell = document["chunk_grid"]["configuration"]["chunk_shape"]
        return any(i * c >= n for i, c, n in zip(index, cell, document["shape"], strict=True))

    async def _where(self, store: Any, key: str) -> tuple[Any, str]:
        return (
            (self._beside, f"{_WAITING}/{key}") if await self._lacks(store, key) else (store, key)
        )

    async def _stat(self, store: Any, key: str) -> Stat | None:
        return await super()._stat(*await self._where(store, key))

    async def _get(self, store: Any, key: str, start: int = 0, stop: int | None = None) -> Any:
        return await super()._get(*await self._where(store, key), start, stop)

    async def _delete(self, store: Any, key: str) -> None:
        await super()._delete(*await self._where(store, key))

    async def _set(self, store: Any, key: str, data: Any) -> None:
        path, name = posixpath.split(key)
        if store is not self.store or name != _MARKER:
            if store is self.store and not _CHUNK.fullmatch(key):
                raise ValueError("Icechunk holds only the chunks and metadata of Zarr 3")
            return await super()._set(*await self._where(store, key), data)
        document = json.loads(data)
        document.pop("consolidated_metadata", None)  # other writers would leave it stale
        await super()._set(store, key, json.dumps(document).encode())
        if document.get("node_type") == "array":
            prefix = posixpath.join(_WAITING, path)
            for waiting in [key async for key in self._beside.list_prefix(prefix)]:
                if not await self._lacks(store, chunk := waiting.removeprefix(f"{_WAITING}/")):
                    await super()._set(store, chunk, await super()._get(self._beside, waiting))
                    await self._beside.delete(waiting)
        return None

    def _files(self, store: Any, path: str) -> Iterator[str]:
        if store is not self.store:
            return super()._files(store, path)
        waiting = super()._files(self._beside, posixpath.join(_WAITING, path).rstrip("/"))
        # Icechunk lists only below an array or a group.
        node = path
        while node and not self._send("", self._stat(store, f"{node}/{_MARKER}")).result():
            node = posixpath.dirname(node)
        below = path[len(node) :].strip("/")
        if below and not _CHUNK.fullmatch(path):
            return waiting
        prefix = below and f"{below}/"
        held = (key[len(prefix) :] for key in super()._files(store, node) if key.startswith(prefix))
        return itertools.chain(held, waiting)

    def subfolders(self) -> list[str]:
        return super().subfolders() if not self.transactional or self.stat(_MARKER) else []

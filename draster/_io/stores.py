"""Folders in stores that the caller has made with zarr-python, Icechunk or obstore."""

from __future__ import annotations

import copy
import itertools
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from draster._extras import is_instance
from draster._io.folder import Folder, Parts, Span, Stat, checked_key
from draster._io.requests import finish, in_turn

_KEYS_AT_ONCE = 1000
ROOT_NAME = "store.zarr"  # a store's root has no name, and a target needs one
_tokens: dict[int, str] = {}


class StoreLocation(str):
    """Stands for a store where a URL is expected."""

    folder: Folder

    @classmethod
    def of(cls, folder: Folder) -> StoreLocation:
        location = cls(folder.location)
        location.folder = folder
        return location


def as_location(given: Any) -> Any:
    """Return the path or `StoreLocation` of a store, or of an array or group in one.

    Anything else is returned as it is.
    """
    store, path = given, ""
    if is_instance(node := getattr(given, "store_path", given), "zarr.storage", "StorePath"):
        store, path = node.store, node.path
    if is_instance(store, "zarr.storage", "LocalStore"):
        return os.path.join(store.root, path)
    inner = store.store if is_instance(store, "zarr.storage", "ObjectStore") else store
    if is_instance(inner, "obstore.store", "LocalStore"):
        return os.path.join(inner.prefix or "/", path)
    if type(inner).__module__.startswith("obstore"):
        from zarr.storage import ObjectStore

        from draster._io.connection import connection_of
        from draster._io.remote import RemoteFolder

        if found := connection_of(inner):
            return StoreLocation.of(RemoteFolder(*found).child(path))
        store = store if inner is not store else ObjectStore(inner)
    if is_instance(store, "zarr.abc.store", "Store"):
        return StoreLocation.of(StoreFolder(store, ROOT_NAME).child(path))
    return given


class StoreFolder(Folder):
    """A folder in a zarr-python store. `path` starts with `ROOT_NAME`, or is "" above that."""

    remote = True
    sync = True

    def __init__(self, store: Any, path: str) -> None:
        self.store, self.path = store, path
        session = getattr(store, "session", None)
        # Icechunk shows nothing before a commit, and takes no chunk before its array's metadata.
        self.transactional = hasattr(session, "snapshot_id")
        frozen = self.transactional and getattr(session, "read_only", False)
        self._host = f"snapshot-{getattr(session, 'snapshot_id', '')}" if frozen else _token(store)
        # What tells that a file is as it was. Without one, no later job can resume this one.
        self._version = self._host if frozen else uuid.uuid4().hex

    @property
    def location(self) -> str:  # type: ignore[override]
        return f"{type(self.store).__name__.lower()}://{self._host}/{self.path}".removesuffix("/")

    def _at(self, path: str) -> StoreFolder:
        other = copy.copy(self)
        other.path = path
        return other

    def child(self, name: str) -> StoreFolder:
        return self._at(f"{self.path}/{checked_key(name)}".lstrip("/")) if name else self

    def split(self) -> tuple[StoreFolder, str]:
        path, _, name = self.path.rpartition("/")
        return self._at(path), name

    def _key(self, key: str) -> str | None:
        """Return the store's own key, or None for a place outside it."""
        root, _, rest = f"{self.path}/{key}".strip("/").partition("/")
        return rest if root == ROOT_NAME else None

    def _send(self, key: str, request: Any) -> Future[Any]:
        import asyncio

        from zarr.core.sync import _get_loop  # a store may be tied to zarr-python's own loop

        async def run() -> Any:
            try:
                if not getattr(self.store, "_is_open", True):
                    await self.store._ensure_open()
                return await request
            except OSError:
                raise
            except Exception as error:
                raise OSError(f"cannot reach {self.locate(key)}: {error}") from error

        return asyncio.run_coroutine_threadsafe(run(), _get_loop())

    async def _stat(self, key: str | None) -> Stat | None:
        if not key or not await self.store.exists(key):
            return None
        if (held := getattr(self.store, "_store_dict", None)) is not None:
            import xxhash

            return Stat(len(held[key]), xxhash.xxh3_128_hexdigest(held[key].as_numpy_array()))
        return Stat(await self.store.getsize(key), self._version)

    def stat(self, key: str) -> Stat | None:
        return self._send(key, self._stat(self._key(key))).result()

    async def _get(self, span: Span) -> bytes | None:
        from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
        from zarr.buffer import default_buffer_prototype

        key, start, stop = self._key(span.key), span.start, span.stop
        if not key:
            return None
        part: Any = None
        if stop is not None and stop <= start:
            return b""
        if stop is not None:
            part = RangeByteRequest(start, stop)
        elif start:
            part = OffsetByteRequest(start) if start > 0 else SuffixByteRequest(-start)
        try:
            data = await self.store.get(key, default_buffer_prototype(), part)
        except Exception:
            # Some stores refuse a range that ends past the file, or a key that is not Zarr's.
            if (stat := await self._stat(key)) is None:
                return None
            if part is None or max(stop or 0, abs(start)) < stat.size_bytes:
                raise
            return (await self.store.get(key, default_buffer_prototype())).to_bytes()[start:stop]
        return None if data is None else data.to_bytes()

    def read_many(
        self,
        spans: Iterable[Span],
        ahead: int = 1,
        ahead_bytes: int | None = None,
        sizes: dict[str, int] | None = None,
    ) -> Iterator[bytes | None]:
        async def read(span: Span) -> bytes | None:
            unknown = sizes is not None and span.key not in sizes
            if unknown and sizes is not None and (stat := await self._stat(self._key(span.key))):
                sizes[span.key] = stat.size_bytes
            return await self._get(span)

        return in_turn(spans, lambda span: self._send(span.key, read(span)), ahead, ahead_bytes)

    def write_many(
        self, files: Iterable[tuple[str, Parts]], ahead: int = 1, file_bytes: int = 0
    ) -> None:
        from zarr.buffer.cpu import Buffer

        def write(key: str, parts: Parts) -> Future[Any]:
            data = bytearray()
            for part in parts:
                data += part
            return self._send(key, self.store.set(self._key(key), Buffer.from_bytes(data)))

        self.check_writable()
        finish(itertools.starmap(write, files), ahead)

    def write_overhead_bytes(self, file_bytes: int) -> int:
        return 3 * file_bytes

    def _listed(self, method: Any, prefix: str) -> Iterator[str]:
        async def page() -> list[str]:
            keys = []
            async for key in listing:
                keys.append(key)
                if len(keys) == _KEYS_AT_ONCE:
                    break
            return keys

        listing = aiter(method(prefix))
        while keys := self._send("", page()).result():
            yield from keys

    def _files(self) -> Iterator[str]:
        """List without sizes, for which many stores read each file."""
        path = self._key("")
        # Icechunk refuses to list what is no array or group.
        if path is None or (path and self.transactional and not self.stat("zarr.json")):
            return
        prefix = path and f"{path}/"
        keys = self._listed(self.store.list_prefix, prefix)
        yield from (key[len(prefix) :] for key in keys if key.startswith(prefix))

    def scan(self) -> Iterator[tuple[str, Stat]]:
        import asyncio

        async def stats(keys: list[str]) -> list[Stat | None]:
            return await asyncio.gather(*[self._stat(self._key(key)) for key in keys])

        files = self._files()
        while keys := list(itertools.islice(files, _KEYS_AT_ONCE)):
            found = zip(keys, self._send("", stats(keys)).result(), strict=True)
            yield from ((key, stat) for key, stat in found if stat)

    def versions(self) -> Iterable[tuple[str, Any]]:
        return self.scan() if hasattr(self.store, "_store_dict") else [("", self._version)]

    def exists(self) -> bool:
        return any(self._files())

    def subfolders(self) -> list[str]:
        if (path := self._key("")) is None:
            return []
        names = {name.strip("/") for name in self._listed(self.store.list_dir, path)}
        return sorted(name for name in names if name and not self.stat(name))

    def delete(self, keys: Iterable[str]) -> None:
        async def delete(key: str | None) -> None:
            if key and await self.store.exists(key):
                await self.store.delete(key)

        finish((self._send(key, delete(self._key(key))) for key in keys), 16)

    def remove(self) -> None:
        if self.exists():
            self._send("", self.store.delete_dir(self._key(""))).result()

    def check_writable(self) -> None:
        if self.store.read_only or not self.store.supports_writes:
            raise PermissionError(f"this {type(self.store).__name__} is read-only")


def _token(store: Any) -> str:
    """Return a name for a store that no other has, even later."""
    if id(store) not in _tokens:
        _tokens[id(store)] = uuid.uuid4().hex[:12]
        weakref.finalize(store, _tokens.pop, id(store), None)
    return _tokens[id(store)]

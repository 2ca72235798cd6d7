"""Folders in a zarr-python store.

Nothing lies beside a store's root, where a job keeps its work folder. A temporary folder stands in
for that place, for as long as any object for that store lives.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import re
import threading
import uuid
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import xxhash
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import cpu, default_buffer_prototype
from zarr.core.sync import _get_loop  # a store may be tied to the loop that opened it
from zarr.storage import LocalStore

from draster._io.folder import Parts, Span, Stat, checked_key, not_found
from draster._io.object_folder import ObjectFolder
from draster._io.publishing.staging import WORK_SUFFIX
from draster._io.requests import finish, in_turn
from draster._io.store_identity import ROOT, identity_of

T = TypeVar("T")

_JOB_FOLDER = re.compile(rf"{re.escape(WORK_SUFFIX)}(/|$)")  # beside a member of a group
_METADATA = re.compile(r"\.json$|(^|/)\.\w+$")  # JSON, which may be in a hidden file
_KEYS_AT_ONCE = 1000
_IN_FLIGHT = 16
_conditional = threading.Lock()


class StoreFolder(ObjectFolder):
    in_this_process = True

    def __init__(self, store: Any) -> None:
        self.store, self.path = store, ROOT
        identity = identity_of(store)
        self._beside = LocalStore(identity.temporary)
        self._scheme, self._host = identity.scheme, identity.host
        # Few stores tell whether a file has changed, so each opening counts as a change.
        self._version = uuid.uuid4().hex

    @property
    def location(self) -> str:  # type: ignore[override]
        return f"{self._scheme}://{self._host}/{self.path}".removesuffix("/")

    def _at(self, path: str) -> Self:
        other = copy.copy(self)
        other.path = path
        return other

    def child(self, name: str) -> Self:
        return self._at(f"{self.path}/{checked_key(name)}".lstrip("/")) if name else self

    def split(self) -> tuple[Self, str]:
        path, _, name = self.path.rpartition("/")
        return self._at(path), name

    def _place(self, key: str) -> tuple[Any, str]:
        """Return the store that holds a file, and its key there."""
        first, _, rest = (path := f"{self.path}/{key}".strip("/")).partition("/")
        inside = first == ROOT and not _JOB_FOLDER.search(rest)
        return (self.store, rest) if inside else (self._beside, path)

    def _send(self, key: str, request: Awaitable[T]) -> Future[T]:
        async def run() -> T:
            try:
                if not getattr(self.store, "_is_open", True):
                    await self.store._ensure_open()
                return await request
            except OSError:
                raise
            except Exception as error:
                raise OSError(f"cannot reach {self.locate(key)}: {error}") from error

        return asyncio.run_coroutine_threadsafe(run(), _get_loop())

    async def _stat(self, store: Any, key: str) -> Stat | None:
        if not key or not await store.exists(key):
            return None
        if (held := getattr(store, "_store_dict", None)) is not None:
            return Stat(len(held[key]), xxhash.xxh3_128_hexdigest(held[key].as_numpy_array()))
        if _METADATA.search(key):  # a job must notice that an array has changed
            data = await self._get(store, key) or b""
            return Stat(len(data), xxhash.xxh3_128_hexdigest(data))
        return Stat(await store.getsize(key), self._version)

    async def _get(self, store: Any, key: str, start: int = 0, stop: int | None = None) -> Any:
        if not key or (store is self._beside and not await store.exists(key)):
            return None
        part: Any = None
        if stop is not None and stop <= start:
            return b""
        if stop is not None:
            part = RangeByteRequest(start, stop)
        elif start:
            part = OffsetByteRequest(start) if start > 0 else SuffixByteRequest(-start)
        try:
            data = await store.get(key, default_buffer_prototype(), part)
        except Exception:
            # Some stores refuse a range that ends past the file.
            if part is None or max(stop or 0, abs(start)) < await store.getsize(key):
                raise
            return (await self._get(store, key))[start:stop]
        return None if data is None else data.to_bytes()

    async def _set(self, store: Any, key: str, data: Any) -> None:
        await store.set(key, cpu.Buffer.from_bytes(data))

    async def _delete(self, store: Any, key: str) -> None:
        if key and await store.exists(key):
            await store.delete(key)

    def stat(self, key: str) -> Stat | None:
        return self._send(key, self._stat(*self._place(key))).result()

    def read_many(
        self,
        spans: Iterable[Span],
        ahead: int = 1,
        ahead_bytes: int | None = None,
        sizes: dict[str, int] | None = None,
    ) -> Iterator[bytes | None]:
        async def read(key: str, start: int, stop: int | None) -> bytes | None:
            place = self._place(key)
            if sizes is not None and key not in sizes and (stat := await self._stat(*place)):
                sizes[key] = stat.size_bytes
            return await self._get(*place, start, stop)

        return in_turn(spans, lambda span: self._send(span.key, read(*span)), ahead, ahead_bytes)

    def write_many(
        self, files: Iterable[tuple[str, Parts]], ahead: int = 1, file_bytes: int = 0
    ) -> None:
        def write(key: str, parts: Parts) -> Future[Any]:
            data = bytearray()
            for part in parts:
                data += part
            return self._send(key, self._set(*self._place(key), data))

        self.check_writable()
        finish(itertools.starmap(write, files), ahead)

    def write_overhead_bytes(self, file_bytes: int) -> int:
        return 3 * file_bytes

    def read_versioned(self, key: str) -> tuple[bytes, str] | None:
        data = self.read(key)
        return None if data is None else (data, xxhash.xxh3_128_hexdigest(data))

    def write_if(self, key: str, data: bytes, version: str | None) -> str | None:
        with _conditional:
            if (self.read_versioned(key) or (b"", None))[1] != version:
                return None
            self.write(key, [data])
        return xxhash.xxh3_128_hexdigest(data)

    def copy_to(self, other: Self, keys: Iterable[str]) -> None:
        for key in keys:
            if (data := self.read(key)) is None:
                raise not_found(self.locate(key))
            other.write(key, [data])

    def _listed(self, method: Any, prefix: str) -> Iterator[str]:
        listing = None

        async def page() -> list[str]:
            nonlocal listing
            keys, listing = [], listing or aiter(method(prefix))
            async for key in listing:
                keys.append(key)
                if len(keys) == _KEYS_AT_ONCE:
                    break
            return keys

        while keys := self._send("", page()).result():
            yield from keys

    def _files(self, store: Any, path: str) -> Iterator[str]:
        """List without sizes, for which many stores read each file."""
        prefix = path and f"{path}/"
        keys = list(self._listed(store.list_prefix, prefix))  # callers delete as they go
        return (key[len(prefix) :] for key in keys if key.startswith(prefix))

    def scan(self) -> Iterator[tuple[str, Stat]]:
        async def stats(keys: list[str]) -> list[Stat | None]:
            return await asyncio.gather(*[self._stat(*self._place(key)) for key in keys])

        files = self._files(*self._place(""))
        while keys := list(itertools.islice(files, _KEYS_AT_ONCE)):
            found = zip(keys, self._send("", stats(keys)).result(), strict=True)
            yield from ((key, stat) for key, stat in found if stat)

    def versions(self) -> Iterable[tuple[str, Any]]:
        return self.scan() if hasattr(self.store, "_store_dict") else [("", self._version)]

    def exists(self) -> bool:
        return any(self._files(*self._place("")))

    def subfolders(self) -> list[str]:
        store, path = self._place("")
        names = {name.strip("/") for name in self._listed(store.list_dir, path)}
        return sorted(name for name in names if name and not self.stat(name))

    def delete(self, keys: Iterable[str]) -> None:
        finish((self._send(key, self._delete(*self._place(key))) for key in keys), _IN_FLIGHT)

    def remove(self) -> None:
        self.delete(self._files(*self._place("")))

    def check_writable(self) -> None:
        if self.store.read_only or not self.store.supports_writes:
            raise PermissionError(f"this {type(self.store).__name__} is read-only")

"""Folders in object stores and on web servers, through obstore.

Requests run on one event loop in the background. A thread for each would take a malloc arena each.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from obstore import exceptions

from draster._errors import UnreachableError
from draster._io.connection import Connection, parse_url
from draster._io.folder import Parts, Span, Stat, StorageOptions, checked_key
from draster._io.object_folder import ObjectFolder
from draster._io.requests import finish, in_turn
from draster._regions.box import ceil_div

T = TypeVar("T")

_PART_BYTES = 2**23  # a longer file is streamed as a multipart upload
_PARTS_IN_FLIGHT = 2
_MAX_PARTS = 10_000  # S3's limit for one upload
_KEYS_AT_ONCE = 1000  # S3's limit for one listing or deletion
_IN_FLIGHT = 16  # of requests that carry no data
_EXIT_SECONDS = 2  # the longest wait for obstore's threads, which a forked child no longer has
_loop_lock = threading.Lock()


class _Loop(asyncio.SelectorEventLoop):
    """Knows which of obstore's threads are still handing over a result.

    A result can be used before its thread has returned. If Python exits then, the process aborts.
    """

    def __init__(self) -> None:
        super().__init__()
        self._callers: set[object] = set()

    def call_soon_threadsafe(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        self._callers.add(caller := object())
        try:
            return super().call_soon_threadsafe(*args, **options)
        finally:
            self._callers.remove(caller)

    def wait_for_callers(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._callers and time.monotonic() < deadline:
            time.sleep(0.001)


@functools.cache
def _start_loop() -> tuple[asyncio.AbstractEventLoop, int]:
    """Return the loop, and the process that it runs in."""
    loop = _Loop()
    atexit.register(loop.wait_for_callers)
    threading.Thread(target=loop.run_forever, name="draster-requests", daemon=True).start()
    return loop, os.getpid()


class RemoteFolder(ObjectFolder):
    def __init__(self, connection: Connection, path: str) -> None:
        self.connection, self.path = connection, path
        self.location = f"{connection.scheme}://{connection.host}/{path}".removesuffix("/")
        self.listable = connection.kind != "http"

    @classmethod
    def at(cls, url: str, storage_options: StorageOptions) -> RemoteFolder:
        return cls(*parse_url(url, storage_options))

    def split(self) -> tuple[Self, str]:
        path, _, name = self.path.rpartition("/")
        return type(self)(self.connection, path), name

    def child(self, name: str) -> Self:
        return type(self)(self.connection, self._path(checked_key(name))) if name else self

    def _path(self, key: str) -> str:
        return f"{self.path}/{key}".strip("/")

    def _send(self, key: str, request: Callable[[Any], Awaitable[T]]) -> Future[T]:
        """Start `request(store)`. Its errors name `key`, and carry no secret, even as a cause."""

        async def run() -> T:
            try:
                return await request(self.connection.store)
            except Exception as error:
                failure = self._explain(key, error)
            raise failure

        with _loop_lock:
            loop, pid = _start_loop()
        if pid != os.getpid():  # obstore's threads are gone too, so a request would hang
            raise RuntimeError(
                "a forked process cannot use URLs once its parent has: start it with 'spawn'"
            )
        return asyncio.run_coroutine_threadsafe(run(), loop)

    def _explain(self, key: str, error: Exception) -> OSError:
        text = str(error).partition("\n\nDebug source")[0]
        if answer := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", text, re.DOTALL):
            text = f"{answer[1]}: {answer[2]}"
        text = self.connection.scrubbed(" ".join(text.split()))[:500]
        if "redirect without LOCATION" in text:
            text = "the bucket is in another region: name it in storage_options or AWS_REGION"
        kind: type[OSError] = UnreachableError
        denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        if isinstance(error, denied | PermissionError) or "403 Forbidden" in str(error):
            kind, text = PermissionError, f"access was refused; check the credentials ({text})"
        elif text.startswith("NoSuchBucket"):
            bucket = RemoteFolder(self.connection, "")
            return FileNotFoundError(f"cannot reach {bucket.location}: {text}")
        elif isinstance(error, FileNotFoundError):
            kind = FileNotFoundError
        return kind(f"cannot reach {self.locate(key)}: {text}")

    def stat(self, key: str) -> Stat | None:
        return self.stat_many([key])[0]

    def stat_many(self, keys: Sequence[str]) -> list[Stat | None]:
        async def head(key: str, store: Any) -> None:
            with contextlib.suppress(FileNotFoundError):
                found[key] = _stat(await _describe(store, self._path(key), self.listable))

        found: dict[str, Stat] = {}
        finish((self._send(key, functools.partial(head, key)) for key in keys), _IN_FLIGHT)
        return list(map(found.get, keys))

    def read_many(
        self,
        spans: Iterable[Span],
        ahead: int = 1,
        ahead_bytes: int | None = None,
        sizes: dict[str, int] | None = None,
    ) -> Iterator[bytes | None]:
        def send(span: Span) -> Future[Any]:
            return self._send(span.key, functools.partial(_get, span, self._path(span.key), sizes))

        return in_turn(spans, send, ahead, ahead_bytes)

    def write_many(
        self, files: Iterable[tuple[str, Parts]], ahead: int = 1, file_bytes: int = 0
    ) -> None:
        """`file_bytes`, about the most that a file holds, sets the size of an upload's parts."""
        self.check_writable()
        upload = functools.partial(self._upload, _part_bytes(file_bytes))
        finish(itertools.starmap(upload, files), ahead)

    def _upload(self, part_bytes: int, key: str, parts: Parts) -> Future[Any]:
        path, blocks = self._path(key), _blocks(parts)
        first = next(blocks)
        if len(first) < _PART_BYTES:
            return self._send(key, lambda store: store.put_async(path, first, use_multipart=False))
        blocks, first = itertools.chain(iter([first]), blocks), bytearray()  # lets it be freed
        # The parts are made in this thread, as they are needed, so this call blocks.
        try:
            self.connection.store.put(
                path,
                blocks,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_IN_FLIGHT,
            )
        except (exceptions.BaseError, OSError) as error:
            failure = self._explain(key, error)
        else:
            done: Future[None] = Future()
            done.set_result(None)
            return done
        raise failure

    def write_overhead_bytes(self, file_bytes: int) -> int:
        return min(2 * file_bytes, (_PARTS_IN_FLIGHT + 3) * _part_bytes(file_bytes))

    def write_if(self, key: str, data: bytes, version: str | None) -> str | None:
        async def put(store: Any) -> str | None:
            mode = "create" if version is None else _update_mode(version)
            try:
                return _version(await store.put_async(self._path(key), data, mode=mode))
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return None

        self.check_writable()
        return self._send(key, put).result()

    def read_versioned(self, key: str) -> tuple[bytes, str] | None:
        async def get(store: Any) -> tuple[bytes, str] | None:
            try:
                answer = await store.get_async(self._path(key))
            except FileNotFoundError:
                return None
            version = _version(answer.meta)
            return bytes(await answer.bytes_async()), version

        return self._send(key, get).result()

    def copy_to(self, other: Self, keys: Iterable[str]) -> None:
        """Copy files inside the bucket, without fetching them."""

        def copy(key: str) -> Future[Any]:
            return other._send(key, lambda s: s.copy_async(self._path(key), other._path(key)))

        finish(map(copy, keys), _IN_FLIGHT)

    def scan(self) -> Iterator[tuple[str, Stat]]:
        """A web server cannot be listed: it shows no files."""
        listing = None

        async def page(store: Any) -> list[Any]:
            nonlocal listing
            listing = listing or store.list(self.path or None, chunk_size=_KEYS_AT_ONCE)
            return await anext(listing, [])

        start = len(self.path) + bool(self.path)
        while self.listable and (files := self._send("", page).result()):
            yield from (
                (file["path"][start:], _stat(file)) for file in files if file["path"][start:]
            )

    def subfolders(self) -> list[str]:
        if not self.listable:
            raise ValueError(
                f"{self.location} has no consolidated metadata, and a web server cannot list "
                "a group: give the URL of one of its arrays"
            )
        listing = self._send("", lambda store: store.list_with_delimiter_async(self.path or None))
        return sorted(path.rpartition("/")[2] for path in listing.result()["common_prefixes"])

    def delete(self, keys: Iterable[str]) -> None:
        async def delete(paths: list[str], store: Any) -> None:
            try:
                await store.delete_async(paths)
            except FileNotFoundError:  # only where files are deleted one by one
                for path in paths if len(paths) > 1 else ():
                    await delete([path], store)

        paths = map(self._path, keys)
        while batch := list(itertools.islice(paths, _KEYS_AT_ONCE)):
            self.check_writable()
            self._send("", functools.partial(delete, batch)).result()

    def remove(self) -> None:
        self.delete(key for key, _ in self.scan())

    def check_writable(self) -> None:
        if not self.listable:
            raise PermissionError(f"cannot write to {self.location}: web servers are read-only")


async def _describe(store: Any, path: str, bucket: bool) -> Any:
    try:
        return await store.head_async(path)
    except (exceptions.BaseError, PermissionError) as error:
        # A presigned URL is signed for GET alone, and some servers know no other method.
        if bucket or not re.search(r"\b(400 Bad|401 Un|403 Forb|405 Meth|501 Not)", str(error)):
            raise
    try:
        return (await store.get_async(path, options={"range": (0, 1)})).meta
    except exceptions.BaseError as error:
        if not re.search("RangeNotSupported|NotPartial|416 Range Not Satisfiable", str(error)):
            raise
    return (await store.get_async(path)).meta  # the body is not fetched until it is asked for


def _part_bytes(file_bytes: int) -> int:
    """Leave room for data that grows when it is compressed, and for an index."""
    return max(_PART_BYTES, ceil_div(file_bytes + file_bytes // 4, _MAX_PARTS))


def _stat(meta: Any) -> Stat:
    return Stat(meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))


def _version(meta: Any) -> str:
    # S3 compares the ETag, and Google Cloud Storage the generation.
    return f"{meta['e_tag']} {meta.get('version') or ''}"


def _update_mode(version: str) -> dict[str, str]:
    e_tag, _, generation = version.partition(" ")
    return {"e_tag": e_tag, "version": generation} if generation else {"e_tag": e_tag}


async def _get(span: Span, path: str, sizes: dict[str, int] | None, store: Any) -> Any:
    async def get(**options: Any) -> Any:
        answer = await store.get_async(path, options=options)
        if sizes is not None:
            sizes[key] = answer.meta["size"]
        return answer

    key, start, stop = span
    if stop is not None and stop <= start:
        return b""
    options: dict[str, Any] = {}
    if stop is not None:
        options["range"] = start, stop
    elif start:
        options["range"] = {"offset": start} if start > 0 else {"suffix": -start}
    try:
        return await (await get(**options)).bytes_async()
    except FileNotFoundError:
        return None
    except exceptions.BaseError as error:
        if "416 Range Not Satisfiable" in str(error):
            return b""
        if not re.search("RangeNotSupported|NotPartial", str(error)):
            raise
    # A simple web server sends whole files only.
    answer = await get()
    start, stop, _ = slice(start, stop).indices(answer.meta["size"])
    data, at = bytearray(), 0
    async for block in answer.stream(2**16):
        data += memoryview(block)[max(start - at, 0) : stop - at]
        if (at := at + len(block)) >= stop:
            break
    return data


def _blocks(parts: Parts) -> Iterator[bytearray]:
    """Yield copies of the parts, in blocks of `_PART_BYTES` and a last, shorter one."""
    block = bytearray()
    for part in parts:
        rest = memoryview(part).cast("B")
        while len(rest) >= (room := _PART_BYTES - len(block)):
            block += rest[:room]
            yield block
            block, rest = bytearray(), rest[room:]
        block += rest
    yield block

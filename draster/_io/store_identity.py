"""Tell which zarr-python store objects hold the same files.

A wrapper, a read-only copy and each `session.store` of Icechunk are new objects for old files. Jobs
must know that, or they would not see each other, nor that a target is their source.
"""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from typing import Any

from draster._extras import is_instance
from draster._io.folder import is_url, public_location

ROOT = "store.zarr"  # a store's root has no name, and a target needs one
_EQUAL_BY_PLACE = [
    ("icechunk", "IcechunkStore"),
    ("zarr.storage", "FsspecStore"),
    ("zarr.storage", "LocalStore"),
]


class Identity:
    """What all objects for one store share. It lasts as long as any of them."""

    def __init__(self, store: Any) -> None:
        self.scheme = type(_unwrapped(store)).__name__.lower()
        self.host = f"draster-{uuid.uuid4().hex[:16]}"
        self.temporary = os.path.join(tempfile.gettempdir(), self.host)  # made when first needed
        self.root = next(iter(roots_of(_unwrapped(store))), None)
        weakref.finalize(self, _remove, self.temporary, os.getpid())


_known: dict[int, tuple[weakref.ref[Any], Identity]] = {}  # by the store's `id`: none is hashable
_lock = threading.Lock()


def identity_of(store: Any) -> Identity:
    with _lock:
        if (key := id(store)) not in _known:
            same = (found for other, found in _known.copy().values() if _is_same(store, other()))
            reference = weakref.ref(store, functools.partial(_known.pop, key))
            _known[key] = reference, next(same, None) or Identity(store)
        return _known[key][1]


def real_location(location: str) -> str:
    """Return the path or URL behind a location in a store object, or else the location itself."""
    for _, found in _known.copy().values():
        name = f"{found.scheme}://{found.host}/{ROOT}"
        if found.root and f"{location}/".startswith(f"{name}/"):
            return found.root + location.removeprefix(name)
    return location


def roots_of(store: Any) -> list[str]:
    """Return the paths or URLs at which a store keeps its files: none if they are in memory."""
    if is_instance(store, "zarr.storage", "WrapperStore"):
        return [root for inner in _wrapped(store) for root in roots_of(inner)]
    if is_instance(store, "zarr.storage", "FsspecStore"):
        return [public_location(store.fs.unstrip_protocol(store.path))]
    if is_instance(store, "zarr.storage", "LocalStore"):  # it need not exist yet
        return [public_location(store.root)]
    place = getattr(store, "root", None) or getattr(store, "path", None)
    if is_instance(store, "zarr.storage", "ObjectStore"):
        place, config = getattr(store.store, "prefix", "") or "", getattr(store.store, "config", {})
        if scheme := {"S3Store": "s3", "GCSStore": "gs"}.get(type(store.store).__name__):
            return [f"{scheme}://{config.get('bucket')}/{place}".rstrip("/")]
    found = isinstance(place, str | os.PathLike) and (is_url(place) or os.path.exists(place))
    return [public_location(place)] if found and place else []


def _wrapped(store: Any) -> list[Any]:
    return [held for held in vars(store).values() if is_instance(held, "zarr.abc.store", "Store")]


def _unwrapped(store: Any) -> Any:
    while is_instance(store, "zarr.storage", "WrapperStore") and (inner := _wrapped(store)):
        store = inner[0]
    return store


def _is_same(first: Any, second: Any) -> bool:
    first, second = _unwrapped(first), _unwrapped(second)
    if first is second or type(first) is not type(second):
        return first is second
    if is_instance(first, "zarr.storage", "MemoryStore"):  # its `==` compares the contents
        return getattr(first, "_store_dict", first) is getattr(second, "_store_dict", second)
    if is_instance(first, "zarr.storage", "ObjectStore"):
        return first.store is second.store
    return any(is_instance(first, *kind) for kind in _EQUAL_BY_PLACE) and bool(first == second)


def _remove(path: str, pid: int) -> None:
    if pid == os.getpid():
        shutil.rmtree(path, ignore_errors=True)

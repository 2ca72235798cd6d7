"""A place that holds files by key: a local folder, or a prefix in an object store."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
Parts = Iterable[bytes | memoryview]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_ONE_SLASH = re.compile(r"(s3a?|gc?s|https?):/(?!/)", re.IGNORECASE)


class Stat(NamedTuple):
    size_bytes: int
    version: str  # changes when the file is rewritten


class Span(NamedTuple):
    """The bytes `[start:stop]` of a file. A negative `start` counts from its end."""

    key: str
    start: int = 0
    stop: int | None = None


class Traffic(NamedTuple):
    """What moving one box costs: uncompressed bytes, and separate reads or writes."""

    nbytes: int
    requests: int


class Folder(ABC):
    """Holds files by relative keys, which use "/". Making one does no I/O, and it pickles."""

    location: str  # an absolute path or a URL, with no secret in it
    remote: bool
    in_this_process: bool = False  # what other processes write here would be lost
    transactional: bool = False  # readers see nothing until the caller commits
    zarr_format: int | None = None  # set in a store that holds nothing but this version of Zarr
    sync: bool  # writes are on disk when they return, unless `flushing.postponed` says otherwise

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def split(self) -> tuple[Folder, str]:
        """Return the parent, and this folder's name in it: "" for a root or a bucket."""

    @abstractmethod
    def stat(self, key: str) -> Stat | None:
        """Return the size and version of a file, or None if there is no such file."""

    @abstractmethod
    def read_many(
        self,
        spans: Iterable[Span],
        ahead: int = 1,
        ahead_bytes: int | None = None,
        sizes: dict[str, int] | None = None,
    ) -> Iterator[bytes | None]:
        """Yield the bytes of each span: fewer if its file is short, None if there is no file.

        An object store keeps up to `ahead` requests in flight, for up to `ahead_bytes` together.
        It also puts the size of each file in `sizes`, which would otherwise take another request.
        """

    @abstractmethod
    def write_many(
        self, files: Iterable[tuple[str, Parts]], ahead: int = 1, file_bytes: int = 0
    ) -> None:
        """Make or replace each file, all or nothing. A part's memory may be reused for the next.

        `file_bytes` is about the most that a file holds. An object store needs it past 80 GB.
        """

    @abstractmethod
    def scan(self) -> Iterator[tuple[str, Stat]]:
        """Yield every file in and below this folder, in any order; none if it is absent."""

    def stat_many(self, keys: Sequence[str]) -> Iterable[Stat | None]:
        return map(self.stat, keys)

    def versions(self) -> Iterable[tuple[str, Any]]:
        """Return, by key, facts that change when the files do."""
        return self.scan()

    def exists(self) -> bool:
        return any(self.scan())

    @abstractmethod
    def subfolders(self) -> list[str]:
        """Return the names of the folders directly in this one, sorted."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete those of the files that exist."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the folder and all it holds, if it exists."""

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Return the file or a span of it, or None if there is no file."""
        (data,) = self.read_many([Span(key, start, stop)])
        return data

    def write(self, key: str, parts: Parts) -> None:
        """Make or replace a file, all or nothing."""
        self.write_many([(key, parts)])

    def keys(self) -> list[str]:
        """Return the sorted keys of all files in and below this folder."""
        return sorted(key for key, _ in self.scan())

    def locate(self, key: str) -> str:
        """Return the absolute path or URL of a file."""
        return f"{self.location.removesuffix('/')}/{key}" if key else self.location

    def require(self, key: str) -> Stat:
        """Return the `stat` of a file that must exist."""
        stat = self.stat(key)
        if stat is None:
            raise not_found(self.locate(key))
        return stat

    @abstractmethod
    def check_writable(self) -> None:
        """Raise `OSError` if files cannot be made here. Write nothing to find out."""

    def write_overhead_bytes(self, file_bytes: int) -> int:
        """Return the memory that writing one file of `file_bytes` takes besides its parts."""
        return 0

    def free_bytes(self) -> int | None:
        """Return the room left for new files; None where there is no telling."""
        return None

    def file_system(self) -> int | None:
        """Return a number that is equal for folders that draw on the same free space."""
        return None

    def __repr__(self) -> str:
        return f"<folder {self.location}>"


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, such as one from `read` or `write`."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = path
        raise


def not_found(location: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)


def checked_key(key: str) -> str:
    """Return `key`. Raise `ValueError` if it could lead out of its folder."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise ValueError(f"the name {key!r} cannot be used: it is no path inside the target")
    return key


def is_url(location: Location) -> bool:
    """Return whether `location` is on another machine. `file://` is not."""
    match = _URL.match(os.fsdecode(location))
    return match is not None and match[1].lower() != "file"


def local_path(location: Location) -> str:
    """Return the absolute path that a path as users type it, or a `file://` URL, stands for."""
    path = os.fsdecode(location)
    if not path:
        raise ValueError("the path is empty")
    if (match := _ONE_SLASH.match(path)) and not os.path.isdir(match[0]):
        raise ValueError(
            f"a URL starts with {match[0]}/, not {match[0]}; give it as text, since "
            "pathlib.Path drops a slash"
        )
    if match := _URL.match(path):
        path = urllib.parse.unquote(match[2].removeprefix("localhost"))
    path = os.path.expanduser(path)
    # After a symbolic link, ".." is the parent of where the link leads.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def public_location(location: Location) -> str:
    """The absolute path, or the URL without its password and query: safe to show and record."""
    if not is_url(location):
        return local_path(location)
    scheme, _, rest = os.fsdecode(location).partition("://")
    scheme = scheme.lower()
    if scheme in ("http", "https"):
        rest = re.split("[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")

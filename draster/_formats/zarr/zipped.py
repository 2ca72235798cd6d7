"""A Zarr store in a zip archive, as zarr-python's `ZipStore` or `zip -r` makes it."""

from __future__ import annotations

import dataclasses
import functools
import posixpath
from collections.abc import Iterable, Iterator

from draster._formats.zarr import MARKERS
from draster._formats.zarr.reader import open_zarr
from draster._formats.zips import Archive, names_in
from draster._io.folder import Folder, Parts, Span, Stat
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile

_archive = functools.lru_cache(maxsize=8)(Archive)


def _root(names: Iterable[str]) -> str | None:
    """Return the folder of the one store that the archive holds."""
    nodes = {posixpath.dirname(name) for name in names if posixpath.basename(name) in MARKERS}
    top = posixpath.commonpath(list(nodes)) if nodes else None
    return top if top in nodes else None


def recognises(folder: Folder, name: str, head: bytes) -> bool:
    return _root(names_in(StoredFile.of(folder, name)) or ()) is not None


def open_zipped(file: StoredFile) -> Contents | None:
    contents = open_zarr(_ZipFolder(file, _root(_archive(file).members) or ""))
    return contents and dataclasses.replace(contents, format=f"zipped {contents.format}")


class _ZipFolder(Folder):
    remote = True  # its files have no paths of their own
    sync = True

    def __init__(self, file: StoredFile, path: str) -> None:
        self.file, self.path = file, path

    @property
    def location(self) -> str:  # type: ignore[override]
        return f"{self.file.location}/{self.path}".removesuffix("/")

    def _name(self, key: str) -> str:
        return f"{self.path}/{key}".strip("/")

    def child(self, name: str) -> Folder:
        return _ZipFolder(self.file, self._name(name))

    def split(self) -> tuple[Folder, str]:
        path, name = posixpath.split(self.path)
        return _ZipFolder(self.file, path), name

    def stat(self, key: str) -> Stat | None:
        self.file.check_unchanged()
        info = _archive(self.file).members.get(self._name(key))
        return Stat(info.file_size, str(info.CRC)) if info else None

    def read_many(
        self,
        spans: Iterable[Span],
        ahead: int = 1,
        ahead_bytes: int | None = None,
        sizes: dict[str, int] | None = None,
    ) -> Iterator[bytes | None]:
        archive = _archive(self.file)
        for key, start, stop in spans:
            if (info := archive.members.get(self._name(key))) is None:
                yield None
                continue
            if sizes is not None:
                sizes[key] = info.file_size
            yield archive.read_range(info.filename, *slice(start, stop).indices(info.file_size)[:2])

    def scan(self) -> Iterator[tuple[str, Stat]]:
        prefix = self.path and f"{self.path}/"
        for name, info in _archive(self.file).members.items():
            if name.startswith(prefix):
                yield name[len(prefix) :], Stat(info.file_size, str(info.CRC))

    def subfolders(self) -> list[str]:
        return sorted({key.partition("/")[0] for key, _ in self.scan() if "/" in key})

    def check_writable(self) -> None:
        raise PermissionError(f"cannot write inside the zip archive {self.file.location}")

    def write_many(
        self, files: Iterable[tuple[str, Parts]], ahead: int = 1, file_bytes: int = 0
    ) -> None:
        self.check_writable()

    def delete(self, keys: Iterable[str]) -> None:
        self.check_writable()

    def remove(self) -> None:
        self.check_writable()

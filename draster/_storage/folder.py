"""A place that holds files by key: a local folder, or a prefix in an object store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable


class Folder(ABC):
    """Keys are relative and use "/". Making a folder object touches nothing; it pickles small."""

    location: str  # an absolute path or a URL, with no secret in it
    remote: bool
    sync: bool  # writes are on disk when they return

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """The whole file, or None if there is none."""

    @abstractmethod
    def write(self, key: str, parts: Iterable[bytes | memoryview]) -> None:
        """Make or replace a file, all or nothing."""

    @abstractmethod
    def keys(self) -> list[str]:
        """Every file in and below this folder; none if it does not exist."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the folder and all it holds, if it exists."""

"""What publishing needs of a folder that cannot rename or lock files."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import Self

from draster._io.folder import Folder


class ObjectFolder(Folder):
    """A prefix in an object store, or in a zarr-python store."""

    remote = True
    sync = True

    @abstractmethod
    def child(self, name: str) -> Self: ...

    @abstractmethod
    def split(self) -> tuple[Self, str]: ...

    @abstractmethod
    def read_versioned(self, key: str) -> tuple[bytes, str] | None:
        """Return a file and its version for `write_if`."""

    @abstractmethod
    def write_if(self, key: str, data: bytes, version: str | None) -> str | None:
        """Write only over that `version`, or over no file. Return the new one; None if beaten."""

    @abstractmethod
    def copy_to(self, other: Self, keys: Iterable[str]) -> None:
        """Copy files to another folder of the same store."""

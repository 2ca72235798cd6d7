"""Where a target is built, and how it then appears, whole or not at all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from draster._storage.folder import Folder, Location, StorageOptions, is_url

WORK_SUFFIX = ".draster-work"
# Names in the work folder that are ours. The rest belong to the job.
LOCK, NEW = "lock", "new"


class Staging(ABC):
    """Making one touches nothing.

    A job takes the `lock`, calls both checks, writes and seals its target as `name` in `folder`,
    records that it has, and calls `publish` and `finish`. Those two may be repeated after a kill.
    """

    target: str  # its absolute path or URL, with no secret in it
    work: Folder  # beside the target
    folder: Folder
    name: str
    overwrite: bool

    @abstractmethod
    def check_apart(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        """Refuse a target that is, lies inside or contains a source."""

    @abstractmethod
    def check(self, entries: Sequence[str]) -> None:
        """Refuse a target that exists, or that cannot be written."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Refuses a second live job. A work folder that is left empty is removed on exit."""

    @abstractmethod
    def holds_data(self) -> bool:
        """Whether any file of the unfinished target exists."""

    @abstractmethod
    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        """Put the entries in their place, in this order. What they replace goes, but no source."""

    @abstractmethod
    def discard(self) -> None:
        """Drop all that an earlier job left, but for the lock."""

    @abstractmethod
    def finish(self) -> None:
        """Remove the work folder: its subfolders first, and its own files, the journal, last."""

    def _exists_error(self, location: str) -> FileExistsError:
        return FileExistsError(
            f"{location} exists already; to replace it, use overwrite=True (--overwrite)"
        )

    def _foreign_error(self, location: str) -> FileExistsError:
        return FileExistsError(
            f"{location} is a folder that holds no Zarr array or group, "
            "so it is not overwritten: remove it, or choose another target"
        )

    def _overlap_error(self, target: str, relation: str, source: str) -> ValueError:
        return ValueError(
            f"the target {target} {relation} the source {source}, "
            "and sources are never changed: choose another target"
        )

    def _busy_error(self, holder: str) -> BlockingIOError:
        return BlockingIOError(f"another job{holder and f' ({holder})'} is writing {self.target}")


def open_staging(
    target: Location,
    *,
    overwrite: bool = False,
    sync: bool = True,
    storage_options: StorageOptions = None,
) -> Staging:
    """The kind that suits a path or URL."""
    if is_url(target):
        from draster._storage.staging_remote import RemoteStaging

        return RemoteStaging(target, overwrite, storage_options)
    from draster._storage.staging_local import LocalStaging

    return LocalStaging(target, overwrite, sync)

"""Where a target is built, and how it then appears, whole or not at all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from draster._formats.zarr import MARKERS
from draster._io.folder import Folder, Location, StorageOptions, is_url
from draster._sizes import format_size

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

    def check_file_size(self, file_bytes: int) -> None:  # noqa: B027
        """Raise `ValueError` if a file of this size could be written but not published."""

    @abstractmethod
    def check_lock(self) -> None:
        """Raise `BlockingIOError` if the lock has passed to another job."""

    @abstractmethod
    def record_sealed(self, entries: Sequence[str]) -> None:
        """Note what was sealed, so that `publishing_began` can tell it from what it replaces."""

    @abstractmethod
    def publishing_began(self, entries: Sequence[str]) -> bool:
        """Whether a sealed target has left `folder`, in part or whole, and nothing is lost."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Refuses a second live job. A work folder that is left empty is removed on exit."""

    @abstractmethod
    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        """Put the entries in their place, in this order. What they replace goes, but no source."""

    @abstractmethod
    def discard(self) -> None:
        """Drop all that an earlier job left, but for the lock."""

    @abstractmethod
    def finish(self) -> None:
        """Remove the work folder: its subfolders first, and its own files, the journal, last."""

    def _exists_error(self, parent: Folder, name: str) -> FileExistsError:
        stat = parent.stat(name)
        lost = f"the {format_size(stat.size_bytes)} in it" if stat else "every array in it"
        return FileExistsError(
            f"{parent.locate(name)} exists already; overwrite=True (--overwrite) would replace "
            f"it, and {lost} would be lost"
        )

    def _check_only_zarr(self, store: Folder, *, unfinished: bool = False) -> None:
        from draster._formats.zarr.stray import foreign_file

        if not unfinished and not any(map(store.stat, MARKERS)):
            found = next((key for key, _ in store.scan()), None)
            problem = found and "is a folder that holds no Zarr array or group"
        else:
            found = foreign_file(store, unfinished=unfinished)
            problem = found and f"holds {found!r}, which is no part of a Zarr store"
        if problem:
            raise FileExistsError(
                f"{store.location} {problem}, so it is not overwritten: "
                "move that away, or choose another target"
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
        from draster._io.publishing_remote import RemoteStaging

        return RemoteStaging(target, overwrite, storage_options)
    from draster._io.publishing_local import LocalStaging

    return LocalStaging(target, overwrite, sync)

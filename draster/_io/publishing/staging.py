"""Stage a target where no reader looks yet, then publish it atomically."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from draster._io.folder import Folder
from draster._sizes import format_size

WORK_SUFFIX = ".draster-work"
# Names in the work folder that are ours. The rest belong to the job.
LOCK, NEW = "lock", "new"
# Takes the path of an index, and the folder of its shards. Returns the names of the shards that
# go when the index is replaced, and of those that other indexes in the folder need.
FindShards = Callable[[str, str], tuple[set[str], set[str]]]


class FolderRules(NamedTuple):
    """How to publish and replace a target in a format that is a folder."""

    markers: tuple[str, ...]  # the folder is a finished target if it has any of these files
    openers: tuple[str, ...]  # those, and any other file that lets a reader open it
    rank: Callable[[str], int]  # files are published in rising order of this; data has rank 0
    why_not_replaceable: Callable[[Folder, bool], str | None]  # told if it may lack its metadata


class Staging(ABC):
    """The place where one target is built. Making one touches nothing.

    A job takes the `lock`, calls both checks, writes and seals its target as `name` in `folder`,
    records that it has, and calls `publish` and `finish`. Those two may be repeated after a kill.
    """

    target: str  # its absolute path or URL, with no secret in it
    work: Folder  # beside the target
    folder: Folder
    name: str
    overwrite: bool
    rules: FolderRules

    @property
    def parts(self) -> Sequence[Staging]:
        """The staging of each target, where a job has several."""
        return [self]

    def in_place(self, work: Folder, written: Callable[[], Iterable[str]]) -> Staging:
        """Return the staging of a job that changes the target where it is, and replaces nothing.

        That job keeps its state in `work`. `written` yields the folders that it writes files in.
        """
        return self

    @abstractmethod
    def check_apart(self, entries: Sequence[str], source_locations: Iterable[str]) -> None:
        """Raise `ValueError` for a target that is, lies inside or contains a source."""

    @abstractmethod
    def check(self, entries: Sequence[str]) -> None:
        """Raise `FileExistsError` if the target may not be replaced, or another `OSError`."""

    def check_file_size(self, file_bytes: int) -> None:  # noqa: B027
        """Raise `ValueError` if a file of this size could be written but not published."""

    @abstractmethod
    def check_lock(self) -> None:
        """Raise `BlockingIOError` if the lock has passed to another job."""

    def record_sealed(self, entries: Sequence[str]) -> None:  # noqa: B027
        """Note what was sealed, so that `publishing_began` can tell it from what it replaces."""

    @abstractmethod
    def publishing_began(self, entries: Sequence[str]) -> bool:
        """Return whether publishing has moved any entry out of `folder`, and none is lost."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Raise `BlockingIOError` if another job runs. On exit, remove an empty work folder."""

    @abstractmethod
    def publish(self, entries: Sequence[str], source_locations: Iterable[str] = ()) -> None:
        """Move the entries into place in order. Delete what they replace, unless it is a source."""

    @abstractmethod
    def discard(self) -> None:
        """Delete everything that an earlier job left, except the lock."""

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

    def _check_replaceable(self, parent: Folder, name: str, is_folder: bool) -> None:
        if not self.overwrite:
            raise self._exists_error(parent, name)
        if is_folder:
            self._check_folder(parent.child(name))

    def _check_folder(self, store: Folder, *, unfinished: bool = False) -> None:
        if problem := self.rules.why_not_replaceable(store, unfinished):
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
        named = f" ({holder})" if holder and holder.isprintable() else ""
        return BlockingIOError(f"another job{named} is writing {self.target}")

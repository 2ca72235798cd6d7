"""What a format offers if its stores can be changed in place, by appends and regions."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from draster._io.folder import Folder
from draster._io.publishing.shared import Turn
from draster._regions.box import Box, Shape
from draster._storage.metadata import Metadata
from draster._storage.sink import Writer
from draster._storage.source import Source

# The attribute in which an archive with no coordinate knows the files that were appended last.
# xarray hides a group's attributes whose names start like this, and so do we.
LAST_APPEND = "_nc_last_append"


class InPlaceWriter(Writer):
    """Changes the arrays of an `ExistingStore`. `seal` shows readers those that have grown."""

    entries = ()
    parts: dict[str, Box | None]  # what no other job may change meanwhile
    attrs: Mapping[str, Any] = {}  # of the group, which change once its arrays have grown
    options: Any = None  # whatever else decides the values that are written

    @abstractmethod
    def grow(self, name: str, axis: int, length: int, changes: Mapping[str, Any]) -> None:
        """Give an array a new length. Call this before `add`, even if the length stays.

        `changes` holds the new values of attributes, with None for those to drop.
        """

    @abstractmethod
    def rewrite(
        self, name: str, axis: int, read: Callable[[], np.ndarray], metadata: Metadata
    ) -> None:
        """Replace a small array whole, in the same step in which the others grow.

        `read` returns its new values, which hold the old ones.
        """

    @abstractmethod
    def add(self, name: str, region: Box, width: int) -> list[tuple[str, Source, Box]]:
        """Make the sinks for a box, widened to whole chunks. `width` is that of its strings.

        Returns the name and box of each, with the array as it is, from which to fill its margins.
        """

    @abstractmethod
    def folders(self) -> Iterator[str]:
        """Yield the folders in which files are written."""

    @abstractmethod
    def unfinished_append(self) -> dict[str, tuple[Shape, Shape]]:
        """Return the old and new shape of each array, if an append was stopped here."""

    @abstractmethod
    def changing(self, turn: Turn, is_placed: Callable[[], bool]) -> AbstractContextManager[None]:
        """Clear up after killed jobs. Raise `TargetChangedError` if the plan is out of date.

        `is_placed` tells whether the labels that the plan went by still hold.
        """


class ExistingStore(Protocol):
    """An array, a group, or a new path in one. Arrays are named from `folder`."""

    folder: Folder
    path: str  # in the outermost group
    in_group: bool
    jobs: Folder  # where the jobs of that group meet
    is_group: bool
    attrs: Mapping[str, Any]
    arrays: Mapping[str, Source]
    unreadable: Mapping[str, str]  # why each other array cannot be read

    def __init__(self, folder: Folder) -> None: ...
    def exists(self) -> bool: ...
    def has_levels(self) -> bool: ...
    def channel_axis(self) -> int | None: ...
    def dims(self, name: str) -> Collection[str | None]: ...
    def source(self, name: str, box: Box) -> Source: ...
    def siblings(self) -> Mapping[str, Source]: ...
    def is_current(self, names: Collection[str]) -> bool: ...
    def is_committing(self) -> bool: ...
    def writer(self, work: Folder) -> InPlaceWriter: ...
    def version_of_new(self, asked: int | None) -> int | None: ...
    def publishing(self, work: Folder, turn: Turn) -> AbstractContextManager[None]: ...

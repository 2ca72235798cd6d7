"""Open a place in a Zarr store that a job is to change: an array, a group, or a new path."""

from __future__ import annotations

import contextlib
import copy
import functools
import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from draster._errors import UnreachableError
from draster._formats.ome.reader import channel_axis, has_levels
from draster._formats.zarr import MARKERS
from draster._formats.zarr.commit import finish_commit, is_committing
from draster._formats.zarr.enclosing import (
    add_member,
    check_member_path,
    enclosing_groups,
    unlist_member,
)
from draster._formats.zarr.layout import parse_layout
from draster._formats.zarr.nodes import Node, members, read_node
from draster._formats.zarr.reader import DIMS_ATTRIBUTE, describe, open_array
from draster._formats.zarr.source import ZarrSource
from draster._io.folder import Folder, not_found
from draster._io.local import LocalFolder
from draster._io.publishing.shared import Turn, jobs_folder
from draster._regions.box import Box


class Existing:
    """Arrays are named from `folder`, where a lone one is "". Making one writes nothing."""

    def __init__(self, folder: Folder) -> None:
        self.folder, groups = folder, enclosing_groups(folder)
        self.top, top_node = groups[-1] if groups else (folder, None)
        self.path = folder.location[len(self.top.location) :].strip("/")
        self.in_group = bool(groups)
        self.zarr_format = top_node and (3 if top_node.marker == "zarr.json" else 2)
        # Jobs meet beside the outermost group, whichever of its members they name.
        places = [group for group, _ in reversed(groups) if _has_room_beside(group, folder)]
        self.jobs = jobs_folder(places[0] if places else folder)
        self.unreadable: dict[str, str] = {}

    def exists(self) -> bool:
        return any(map(self.folder.stat, MARKERS))

    @functools.cached_property
    def _own(self) -> Node:
        self.folder.check_writable()
        if node := read_node(self.folder):
            return node
        if not self.folder.exists():
            raise not_found(self.folder.location)
        raise ValueError(
            f"a region needs an existing Zarr array or group, and {self.folder.location} is not one"
        )

    @property
    def is_group(self) -> bool:
        return not self._own.is_array

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._own.attrs

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        if not self.is_group:
            return {"": self._own}
        found = dict(members(self.folder, self._own))
        self.unreadable |= {name: why for name, why in found.items() if isinstance(why, str)}
        return {name: n for name, n in found.items() if isinstance(n, Node) and n.is_array}

    @functools.cached_property
    def arrays(self) -> dict[str, ZarrSource]:
        """Return each array that can be read. One of strings is read only through `source`."""
        found = {}
        for name, node in self.nodes.items():
            folder = self.folder.child(name)
            try:
                layout = parse_layout(node.document, folder.location)
            except (ValueError, TypeError) as error:
                if not name:
                    raise
                self.unreadable[name] = str(error)
                continue
            if name or layout.text:
                metadata = describe(layout, node, in_group=bool(name))
                found[name] = ZarrSource(folder, layout, metadata, node.marker)
            else:
                found[name] = open_array(folder, node)
        return found

    @functools.cached_property
    def _image_attrs(self) -> Mapping[str, Any]:
        holder = self._own if self.is_group else self.in_group and read_node(self.folder.split()[0])
        return holder.attrs if holder else {}

    def has_levels(self) -> bool:
        """Tell whether this is a pyramid, or one of its levels."""
        return has_levels(self._image_attrs)

    def channel_axis(self) -> int | None:
        """Return the axis whose channels the group lists, if this is an image or its level."""
        return channel_axis(self._image_attrs)

    def dims(self, name: str) -> Collection[str | None]:
        """Return the dimensions of an array, even if it cannot be read."""
        node = self.nodes.get(name) or Node("", {}, {})
        return node.document.get("dimension_names") or node.attrs.get(DIMS_ATTRIBUTE) or ()

    def source(self, name: str, box: Box, width: int = 1) -> ZarrSource:
        """Return an array, to read `box` of it. Its strings are seen at least `width` long."""
        source = self.arrays[name]
        if not source.layout.text:
            return source
        for position in source.layout.grid.touching(box) if box.size else ():
            chunk = source.layout.grid.box(position)
            source.read(chunk, strings := np.empty(chunk.shape, object))
            width = max(width, max(map(len, strings.flat)))
        layout = source.layout.seen_as(np.dtype(f"<U{max(width, 1)}"))
        return ZarrSource(source.folder, layout, source.metadata, source.marker)

    def siblings(self) -> dict[str, ZarrSource]:
        """Return the other arrays of the group that holds this place."""
        parent, own = self.folder.split()
        if not self.in_group or not (group := Existing(parent)).exists():
            return {}
        return {name: x for name, x in group.arrays.items() if name != own and "/" not in name}

    def is_current(self, names: Collection[str]) -> bool:
        """Tell whether the metadata of these arrays is still as it was read."""
        return all(repr(read_node(self.folder.child(n))) == repr(self.nodes[n]) for n in names)

    def is_committing(self) -> bool:
        """Tell whether a job is changing the store's metadata, or was killed as it did."""
        return is_committing(self.jobs)

    def key(self, name: str) -> str:
        """Return an array's path in the outermost group."""
        return posixpath.join(self.path, name).rstrip("/")

    def writing(self, folder: Folder, work: Folder) -> Folder:
        """Return `folder` with its temporary files in `work`, where no reader finds them."""
        if isinstance(folder, LocalFolder):
            folder = copy.copy(folder)
            folder.temp = work.location
        return folder

    def version_of_new(self, asked: int | None) -> int | None:
        """Return the Zarr version of a new array or group here, or None if it is free.

        Raises `ValueError` if the store or the enclosing group cannot hold what was asked for.
        """
        if self.in_group:
            check_member_path(self.path)
        needed = self.zarr_format or self.folder.zarr_format
        if needed is None or asked in (None, needed):
            return needed or asked
        raise ValueError(
            f"the group {self.top.location} is in Zarr {needed}, "
            f"so it cannot hold a member in Zarr {asked}"
            if self.in_group
            else f"this store holds only Zarr {needed}, not zarr_format={asked}"
        )

    @contextlib.contextmanager
    def publishing(self, work: Folder, turn: Turn) -> Iterator[None]:
        """Keep this place out of the groups' listings while it changes, and then list what is new.

        The old listing would misread the new files, and the new one the old.
        """
        if not self.zarr_format:  # no group lies above
            yield
            return
        top = self.writing(self.top, work)
        with turn():
            finish_commit(top, self.writing(self.jobs, work))  # later, it would list the old again
            was_listed = unlist_member(top, self.path, self.zarr_format)
        try:
            yield
        except OSError as error:
            # The old member may be whole. If another job has taken over, the listing is its own.
            if was_listed and not isinstance(error, BlockingIOError | UnreachableError):
                with contextlib.suppress(OSError), turn():
                    add_member(top, self.path, self.zarr_format)
            raise
        with turn():
            add_member(top, self.path, self.zarr_format)


def _has_room_beside(group: Folder, target: Folder) -> bool:
    parent, name = group.split()
    with contextlib.suppress(OSError):
        parent.check_writable()
        if group.remote:  # raises if the keys reach no further than the group
            jobs_folder(group).stat("claims")
        return bool(name) and parent.file_system() == target.file_system()
    return False

"""The other files that a link or a dataset leads to.

HDF5 reads a lost part of a dataset as fill, and says nothing. So each part is found here first,
by the library's own rules.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py

from draster._formats.hdf5 import filters
from draster._formats.hdf5.handles import LIBRARY_ERRORS
from draster._formats.hdf5.text import decoded
from draster._regions.box import Box

_MAX_LINKS = 16  # HDF5's own limit for one path
_MAX_NESTING = 32
_LINK, _PART, _RAW = "HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX"


class DanglingError(OSError):
    """A path leads to nothing, without leaving its file."""


class Search(NamedTuple):
    """A file as another one names it."""

    variable: str  # the environment variable that lists more folders for this kind of file
    holder: str
    name: str

    def places(self) -> list[str]:
        """List the paths that HDF5 tries, in order."""
        folder, name = os.path.dirname(self.holder), self.name
        prefix = os.environ.get(self.variable, "")
        expanded = prefix if self.variable == _LINK else prefix.replace("${ORIGIN}", folder)
        if self.variable == _RAW:
            return [os.path.join(os.getcwd(), expanded, name)]
        first, name = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
        real_folder = os.path.dirname(os.path.realpath(self.holder))
        folders = [*filter(None, [*prefix.split(":"), expanded]), folder, "", real_folder]
        return first + [os.path.join(os.getcwd(), folder, name) for folder in folders]

    def find(self) -> str | None:
        return next(filter(os.path.isfile, self.places()), None)


def _member(group: h5py.Group, name: bytes) -> Any:
    """Return `group[name]`. For a dataset, h5py would first make a `File` to ask for its mode."""
    found = h5py.h5o.open(group.id, name)
    return (
        h5py.Dataset(found, readonly=True) if isinstance(found, h5py.h5d.DatasetID) else group[name]
    )


class Reach:
    """What has been followed from one link or dataset, and what was wrong with it."""

    def __init__(self, remote: bool, found: dict[Search, str] | None = None) -> None:
        self.remote, self.found = remote, dict(found or {})
        self.lost: set[str] = set()  # where a file that is not there was expected
        self.filters: set[int] = set()  # those that the parts of a virtual dataset need
        self._extents: dict[tuple[str, bytes, bytes], Any] = {}

    def _locate(self, variable: str, holder: Any, name: bytes) -> str:
        if self.remote:
            raise OSError(
                f"it lies in another file, {decoded(name)!r}, which HDF5 cannot reach from a URL; "
                "download both"
            )
        search = _search(variable, holder, name)
        path = search.find()
        if path is None:
            self.lost.add(os.path.join(os.path.dirname(search.holder), search.name))
            raise FileNotFoundError(f"it needs the file {search.name!r}, which is missing")
        self.found[search] = path
        return path

    def _root(self, variable: str, holder: Any, name: bytes) -> h5py.Group:
        """Open another file. It closes when the last object in it is dropped."""
        path = self._locate(variable, holder, name)
        try:
            return h5py.File(path, "r")["/"]
        except OSError as error:
            raise OSError(f"it needs the file {path!r}, which does not open: {error}") from None

    def follow(self, group: Any, path: bytes) -> Any:
        """Return the object at `path`, and note each file on the way. Raise OSError if lost."""
        node, steps, links = group, _steps(path), 0
        error: type[OSError] = DanglingError
        while steps:
            step = steps.pop(0)
            if not isinstance(node, h5py.Group) or not (step == b"/" or node.id.links.exists(step)):
                where = "its file" if self.remote else repr(_file_name(node))
                raise error(f"it needs {decoded(path)!r}, which is missing from {where}")
            kind = h5py.h5l.TYPE_HARD if step == b"/" else node.id.links.get_info(step).type
            if kind == h5py.h5l.TYPE_HARD:
                node = _member(node, step)
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise OSError("its links lead in a circle")
            path = link = node.id.links.get_val(step)
            if kind == h5py.h5l.TYPE_EXTERNAL:
                node, path, error = self._root(_LINK, node, link[0]), link[1], OSError
            steps[:0] = _steps(path)
        return node

    def check_storage(self, dataset: h5py.Dataset, within: tuple[Any, ...] = ()) -> None:
        """Note the files that hold the values. Raise for the first fault, once all are noted."""
        if dataset.id in within or len(within) > _MAX_NESTING:
            raise OSError("it is a virtual dataset that is a part of itself")
        creation = dataset.id.get_create_plist()
        faults: list[str] = []
        if creation.get_layout() == h5py.h5d.VIRTUAL:
            for number in range(creation.get_virtual_count()):
                try:
                    self._check_mapping(dataset, creation, number, (*within, dataset.id))
                except LIBRARY_ERRORS as error:
                    faults.append(str(error))
        elif count := creation.get_external_count():
            left_bytes = (dataset.size or 0) * dataset.id.get_type().get_size()
            for name, offset, room_bytes in map(creation.get_external, range(count)):
                used_bytes = min(left_bytes, room_bytes)
                left_bytes -= used_bytes
                try:
                    path = self._locate(_RAW, dataset, name)
                    if os.path.getsize(path) < offset + used_bytes:
                        raise OSError(f"its values lie in {path!r}, which is truncated")
                except OSError as error:
                    faults += [str(error)] if used_bytes else []
        elif within:
            self.filters |= filters.require_in_h5py(dataset)
        if faults:
            raise OSError(faults[0])

    def _check_mapping(
        self, dataset: h5py.Dataset, creation: Any, number: int, within: tuple[Any, ...]
    ) -> None:
        here = creation.get_virtual_vspace(number)
        if here.get_select_type() == h5py.h5s.SEL_NONE:
            return
        getters = creation.get_virtual_filename, creation.get_virtual_dsetname
        names = [_stored_name(get, number) for get in getters]
        if _numbered(names, 0) != _numbered(names, 1):
            self._check_series(dataset, names, here, within)
            return
        file, path = _numbered(names, 0)
        shape = self._extent(dataset, file, path, within)
        there = creation.get_virtual_srcspace(number)
        if _unlimited_axis(here) is not None:
            return  # the dataset is as long as its parts are
        if there.get_select_type() == h5py.h5s.SEL_ALL:
            whole = h5py.h5s.create_simple(shape).get_select_npoints() >= here.get_select_npoints()
        else:
            last = there.get_select_bounds()[1]
            whole = len(last) == len(shape) and all(map(int.__lt__, last, shape))
        if not whole:
            raise OSError(f"its part {decoded(path)!r} in {decoded(file)!r} is cut short")

    def parts(self, dataset: h5py.Dataset, box: Box) -> Iterator[tuple[h5py.Dataset, Box]]:
        """Yield each part that `box` of a virtual dataset reads, and a box around what it reads."""
        creation = dataset.id.get_create_plist()
        getters = creation.get_virtual_filename, creation.get_virtual_dsetname
        root = functools.lru_cache(1)(functools.partial(self._part_root, dataset))
        for number in range(creation.get_virtual_count()):
            here = creation.get_virtual_vspace(number)
            if here.get_select_type() == h5py.h5s.SEL_NONE:
                continue
            limited = _unlimited_axis(here) is None
            outer = _bounds(here) if limited else box
            if not (wanted := outer.intersect(box)).size:
                continue
            names = [_stored_name(get, number) for get in getters]
            series = _numbered(names, 0) != _numbered(names, 1)
            for block in itertools.count() if series else [0]:
                file, path = _numbered(names, block)
                if series and not self._exists(dataset, file, path):
                    break
                part = root(file)[path]
                inner, there = Box.whole(part.shape or ()), creation.get_virtual_srcspace(number)
                if limited and there.get_select_type() != h5py.h5s.SEL_ALL:
                    inner = _bounds(there)
                dense = limited and outer.size == here.get_select_npoints()
                yield part, _corresponding(wanted, outer, inner) if dense else inner

    def _check_series(
        self, dataset: h5py.Dataset, names: list[bytes], here: Any, within: tuple[Any, ...]
    ) -> None:
        """Check parts that are numbered by "%b". HDF5 stops at the first that is missing."""
        for block in itertools.count():
            if not self._exists(dataset, *_numbered(names, block)):
                break
            self._extent(dataset, *_numbered(names, block), within)
        axis, (start, stride, *_) = _unlimited_axis(here), here.get_regular_hyperslab()
        last = block and not self._exists(dataset, *_numbered(names, block + 1))
        if not last or start[axis] + block * stride[axis] < dataset.shape[axis]:
            self._extent(dataset, *_numbered(names, block), within)

    def _exists(self, dataset: h5py.Dataset, file: bytes, path: bytes) -> bool:
        if file != b"." and (self.remote or not _search(_PART, dataset, file).find()):
            return False
        root = self._part_root(dataset, file)
        try:
            self.follow(root, path)
        except OSError:
            return False
        return True

    def _part_root(self, dataset: h5py.Dataset, file: bytes) -> h5py.Group:
        if file == b".":
            return h5py.Group(h5py.h5g.open(dataset.id, b"/"))
        return self._root(_PART, dataset, file)

    def _extent(
        self, dataset: h5py.Dataset, file: bytes, path: bytes, within: tuple[Any, ...]
    ) -> tuple[int, ...]:
        """Check one part, once, and return its shape."""
        key = _file_name(dataset), file, path
        if key not in self._extents:
            part = self.follow(self._part_root(dataset, file), path)
            if not isinstance(part, h5py.Dataset):
                raise OSError(f"its part {decoded(path)!r} in {decoded(file)!r} is no dataset")
            self.check_storage(part, within)
            self._extents[key] = (0,) if part.shape is None else part.shape
        return self._extents[key]


def _bounds(space: Any) -> Box:
    if not space.shape:
        return Box.whole(())
    first, last = space.get_select_bounds()
    return Box(tuple(first), tuple(index + 1 for index in last))


def _corresponding(box: Box, outer: Box, inner: Box) -> Box:
    """Return what lies in `inner` as `box` does in `outer`, or all of it if their shapes differ."""
    ours, theirs = ([a for a, n in enumerate(b.shape) if n != 1] for b in (outer, inner))
    if [outer.shape[a] for a in ours] != [inner.shape[a] for a in theirs]:
        return inner
    start, stop = list(inner.start), list(inner.stop)
    for here, there in zip(ours, theirs, strict=True):
        start[there] += box.start[here] - outer.start[here]
        stop[there] = start[there] + box.shape[here]
    return Box(tuple(start), tuple(stop))


def _file_name(node: Any) -> str:
    return os.fsdecode(h5py.h5f.get_name(node.id))


def _search(variable: str, holder: Any, name: bytes) -> Search:
    return Search(variable, os.path.join(os.getcwd(), _file_name(holder)), os.fsdecode(name))


def _steps(path: bytes) -> list[bytes]:
    steps = [step for step in path.split(b"/") if step not in (b"", b".")]
    return [b"/", *steps] if path.startswith(b"/") else steps


def _stored_name(get: Any, number: int) -> bytes:
    try:
        return get(number).encode(errors="surrogateescape")
    except UnicodeDecodeError as error:  # h5py insists on UTF-8 here
        return error.object


def _numbered(names: list[bytes], block: int) -> tuple[bytes, bytes]:
    """Return the names of a part's file and dataset, with "%b" and "%%" filled in."""
    meanings = {b"%b": b"%d" % block, b"%%": b"%"}
    file, path = (re.sub(b"%[b%]", lambda match: meanings[match[0]], name) for name in names)
    return file, path


def _unlimited_axis(space: Any) -> int | None:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    pairs = zip(*space.get_regular_hyperslab()[2:], strict=True)
    return next((axis for axis, pair in enumerate(pairs) if h5py.h5s.UNLIMITED in pair), None)

"""Tell the target of `draster copy` from one more source that a shell glob put last."""

from __future__ import annotations

import contextlib
import math
import os
import re
import string
from collections.abc import Sequence
from itertools import accumulate
from operator import ne
from typing import Any

import numpy as np

from draster._api.datasets.files import Opened
from draster._api.datasets.group import Group
from draster._api.datasets.order import natural_order, template
from draster._api.lazy.array import Array
from draster._cli.sources import in_shell_order
from draster._expr.nodes import Leaf
from draster._formats.registry import open_contents, target_format
from draster._io.folder import StorageOptions, is_url
from draster._storage.source import Contents, Source

Arrays = dict[str, Any]
_UNREADABLE = (OSError, ValueError, TypeError, IndexError, ImportError)
_COMPARED_ITEMS = 2**12


def check_suffix(paths: Sequence[str]) -> None:
    """Raise `ValueError` unless the last path names a format that can be written."""
    target = paths[-1]
    try:
        target_format(target)
    except ValueError as error:
        if len(paths) > 2 and not is_url(target) and not re.search(r"/|\.[A-Za-z]", target):
            raise ValueError(
                f"{error}. If {target!r} belongs to an option, put that option's value in quotes"
            ) from None
        raise


def check_not_a_source(
    paths: Sequence[str],
    storage_options: StorageOptions,
    opened: Opened | None = None,
    result: Array | Group | None = None,
) -> None:
    """Raise `FileExistsError` if the last of several paths looks like one more source.

    It judges by names alone, unless it is given the `opened` sources and the `result` that is to
    replace the last path. A job that writes into its target has no such result.
    """
    *sources, last = paths = [path.rstrip("/") for path in paths]
    if len(sources) < 2 or not _exists(last, storage_options):
        return
    alike = _unnumbered(last) in map(_unnumbered, sources)
    if opened:
        alike = _holds_a_source(paths, opened, result, storage_options, named_alike=alike)
    if alike:
        raise _source_error(last)


def check_not_a_part(paths: Sequence[str]) -> None:
    """Do as `check_not_a_source` for an append, whose target is meant to look like its sources."""
    *sources, last = paths = [path.rstrip("/") for path in paths]
    several, globbed = len(sources) > 1, _are_sorted(paths)
    if _unnumbered(last) in map(_unnumbered, sources) and (several or globbed):
        raise _source_error(last)
    if several and globbed and _could_match_too(sources, last):
        raise _source_error(last)


def _exists(path: str, storage_options: StorageOptions) -> bool:
    if not is_url(path):
        return os.path.exists(path)
    with contextlib.suppress(*_UNREADABLE):  # braces in a shell make several URLs
        return bool(open_contents(path, storage_options=storage_options))
    return False


def _are_sorted(paths: list[str]) -> bool:
    return in_shell_order(paths) or paths == natural_order(paths)[0]


def _source_error(last: str) -> FileExistsError:
    return FileExistsError(
        f"the target {last} exists already, and looks like one of the sources. If a glob put "
        f"it there, add a target after it; to write to it, name it with --target {last}"
    )


def _holds_a_source(
    paths: list[str],
    opened: Opened,
    result: Array | Group | None,
    storage_options: StorageOptions,
    *,
    named_alike: bool,
) -> bool:
    *sources, last = paths
    # Braces, as in {jan,feb,mar}.nc, and several globs give names in any order.
    globbed = named_alike or _are_sorted(paths)
    if not globbed and not _could_match_too(sources, last):
        return False
    held: Arrays = {}
    with contextlib.suppress(*_UNREADABLE):
        held = _arrays(open_contents(last, storage_options=storage_options))
    parts = [_arrays(file.contents) for file in opened.files]
    like_one = bool(held) and _shapes(held) in map(_shapes, parts)
    numbered = len(set(map(_unnumbered, sources))) == 1
    # A result of the first source alone has a source's shapes, so only its name can tell.
    if result is not None and not (like_one and (named_alike or (globbed and not numbered))):
        with contextlib.suppress(*_UNREADABLE):
            if _begins(_arrays(result), held, parts):
                return False
    if like_one or named_alike:
        return True
    if result is None:
        return False
    new = _arrays(result)
    if not globbed:
        return _shapes(held) != _shapes(new) and any(_is_part_like(held, part) for part in parts)
    with contextlib.suppress(*_UNREADABLE):
        if _shapes(held) == _shapes(new) and _is_earlier_result(paths, new, held, parts):
            return False
    return _could_match_too(sources, last)


def _is_part_like(held: Arrays, part: Arrays) -> bool:
    """Tell whether the same arrays differ at most in one length each, as months do."""
    return held.keys() == part.keys() and all(
        len(x.shape) == len(part[name].shape) and sum(map(ne, x.shape, part[name].shape)) <= 1
        for name, x in held.items()
    )


def _is_earlier_result(paths: list[str], result: Arrays, held: Arrays, parts: list[Arrays]) -> bool:
    """Tell whether `held`, with the result's shapes and other values, came of changed sources.

    A source as long as all the others together has those shapes too, but coordinates of its own.
    Without any, a result is known by a name of another length, or by a source that is newer.
    """
    if not any(_is_part_like(held, part) for part in parts):
        return True
    joined = [
        name
        for name, x in held.items()
        if x.metadata.dims == (name,) and any(x.shape != p[name].shape for p in parts if name in p)
    ]
    if joined:
        return all(_agree(result[name], held[name]) for name in joined)
    *lengths, length = [len(os.path.basename(path)) for path in paths]
    if len(set(lengths)) == 1 and length not in lengths:
        return True
    return os.path.getmtime(paths[-1]) < max(map(os.path.getmtime, paths))


def _could_match_too(sources: list[str], last: str) -> bool:
    numbered = len(set(map(_unnumbered, sources))) == 1
    # After day1.nc and day2.nc, out.nc is no glob's next match. After apr.nc and aug.nc, it may be.
    stem = os.path.commonprefix(list(map(os.path.basename, sources)))  # noqa: RUF071
    stem = (stem if numbered else stem.rstrip(string.ascii_letters)).rstrip(string.digits)
    name = os.path.basename(last)
    named_apart = not name.startswith(stem) or (numbered and not stem and not name[0].isdigit())
    return not named_apart and _suffix(last) in map(_suffix, sources)


def _begins(result: Arrays, held: Arrays, parts: list[Arrays]) -> bool:
    """Tell whether `held` is the result of the first few `parts`, by its sizes and some values."""
    if not held or held.keys() != result.keys():
        return False
    for name, old in held.items():
        new, size = result[name], math.prod(old.shape)
        if old.shape != new.shape:
            ends = list(accumulate(math.prod(part[name].shape) for part in parts if name in part))
            if not any(size * ends[-1] == end * new.size for end in ends):
                return False
        if not _agree(new, old):
            return False
    return True


def _agree(new: Array, old: Source) -> bool:
    """Compare the middle of `old` as well as its last corner, which may be all padding."""
    side = int(_COMPARED_ITEMS ** (1 / max(len(old.shape), 1)))
    for stops in (old.shape, [min(extent, (extent + side) // 2) for extent in old.shape]):
        box = tuple(slice(max(stop - side, 0), stop) for stop in stops)
        ours, theirs = np.asarray(new[box]), np.asarray(Array(Leaf(old, old.metadata))[box])
        if not np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fcmM"):
            return False
    return True


def _arrays(held: Contents | Array | Group) -> Arrays:
    """Return the arrays by name. A lone one has none, since formats differ in what they call it."""
    arrays: Any = held.arrays if isinstance(held, Contents) else held
    found = {"": held} if isinstance(held, Array) else arrays
    return {name if len(found) > 1 else "": array for name, array in found.items()}


def _shapes(arrays: Arrays) -> dict[str, Any]:
    return {name: array.shape for name, array in arrays.items()}


def _unnumbered(path: str) -> object:
    return template(os.path.abspath(path))


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()

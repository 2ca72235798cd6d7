"""Tell the target of `draster copy` from one more source that a shell glob put last."""

from __future__ import annotations

import contextlib
import math
import os
import re
import string
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from draster._api.datasets.files import Opened
from draster._api.datasets.group import Group
from draster._api.datasets.order import natural_order, template
from draster._api.lazy.array import Array
from draster._cli.sources import in_shell_order
from draster._expr.nodes import Leaf
from draster._formats.registry import open_contents, target_format
from draster._io.folder import is_url
from draster._storage.source import Contents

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
    paths: Sequence[str], opened: Opened | None = None, result: Array | Group | None = None
) -> None:
    """Raise `FileExistsError` if the last of several paths looks like one more source.

    It judges by names alone, unless it is given the `opened` sources and the `result` that is to
    replace the last path. A job that writes into its target has no such result.
    """
    *sources, last = paths = [path.rstrip("/") for path in paths]
    if len(sources) < 2 or not os.path.exists(last):
        return
    alike = _unnumbered(last) in map(_unnumbered, sources)
    if opened and (alike or in_shell_order(paths) or paths == natural_order(paths)[0]):
        alike = _holds_a_source(sources, last, opened, result, named_alike=alike)
    if alike:
        raise _source_error(last)


def check_not_a_part(paths: Sequence[str]) -> None:
    """Do as `check_not_a_source` for an append, whose target is meant to look like its sources."""
    *sources, last = paths = [path.rstrip("/") for path in paths]
    several, globbed = len(sources) > 1, in_shell_order(paths) or paths == natural_order(paths)[0]
    if _unnumbered(last) in map(_unnumbered, sources) and (several or globbed):
        raise _source_error(last)
    if several and globbed and _could_match_too(sources, last):
        raise _source_error(last)


def _source_error(last: str) -> FileExistsError:
    return FileExistsError(
        f"the target {last} exists already, and looks like one of the sources. If a glob put "
        f"it there, add a target after it; to write to it, name it with --target {last}"
    )


def _holds_a_source(
    sources: list[str],
    last: str,
    opened: Opened,
    result: Array | Group | None,
    *,
    named_alike: bool,
) -> bool:
    held: Arrays = {}
    with contextlib.suppress(*_UNREADABLE):
        held = _arrays(open_contents(last))
    parts = [_arrays(file.contents) for file in opened.files]
    like_one = bool(held) and _shapes(held) in map(_shapes, parts)
    numbered = len(set(map(_unnumbered, sources))) == 1
    # A result of the first source alone has a source's shapes, so only its name can tell.
    if result is not None and (not like_one or (numbered and not named_alike)):
        with contextlib.suppress(*_UNREADABLE):
            if _begins(_arrays(result), held, parts):
                return False
    if like_one or named_alike:
        return True
    if result is None or _shapes(held) == _shapes(_arrays(result)):  # an earlier run made it
        return False
    return _could_match_too(sources, last)


def _could_match_too(sources: list[str], last: str) -> bool:
    numbered = len(set(map(_unnumbered, sources))) == 1
    # After day1.nc and day2.nc, out.nc is no glob's next match. After apr.nc and aug.nc, it may be.
    stem = os.path.commonprefix(list(map(os.path.basename, sources)))  # noqa: RUF071
    stem = (stem if numbered else stem.rstrip(string.ascii_letters)).rstrip(string.digits)
    name = os.path.basename(last)
    named_apart = not name.startswith(stem) or (numbered and not stem and not name[0].isdigit())
    return not named_apart and _suffix(last) in map(_suffix, sources)


def _begins(result: Arrays, held: Arrays, parts: list[Arrays]) -> bool:
    """Tell whether `held` is the result of the first few `parts`, by its sizes and last values."""
    if not held or held.keys() != result.keys():
        return False
    for name, old in held.items():
        new, size = result[name], math.prod(old.shape)
        if old.shape != new.shape:
            ends = list(accumulate(math.prod(part[name].shape) for part in parts if name in part))
            if not any(size * ends[-1] == end * new.size for end in ends):
                return False
        side = int(_COMPARED_ITEMS ** (1 / max(len(old.shape), 1)))
        corner = tuple(slice(max(extent - side, 0), extent) for extent in old.shape)
        ours, theirs = np.asarray(new[corner]), np.asarray(Array(Leaf(old, old.metadata))[corner])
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

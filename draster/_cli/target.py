"""Tell the target of `draster copy` from one more source that a shell glob put last."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

from draster._api.datasets.files import Opened
from draster._api.datasets.group import Group
from draster._api.datasets.order import natural_order, template
from draster._api.lazy.array import Array
from draster._cli.sources import in_shell_order
from draster._formats.registry import open_contents, target_format
from draster._io.folder import is_url
from draster._storage.source import Contents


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

    Names alone may settle it. Else the `opened` sources do, and the `result` that is to replace
    the last path: a job that writes into its target has none.
    """
    *sources, last = paths = [path.rstrip("/") for path in paths]
    if len(sources) < 2 or not os.path.exists(last):
        return
    alike = _unnumbered(last) in map(_unnumbered, sources)
    if not alike and opened and (in_shell_order(paths) or paths == natural_order(paths)[0]):
        alike = _holds_a_source(sources, last, opened, result)
    if alike:
        raise FileExistsError(
            f"the target {last} exists already, and looks like one of the sources. If a glob put "
            f"it there, add a target after it; to write to it, name it with --target {last}"
        )


def _holds_a_source(
    sources: list[str], last: str, opened: Opened, result: Array | Group | None
) -> bool:
    shapes = None
    with contextlib.suppress(OSError, ValueError, TypeError, ImportError):
        shapes = _shapes(open_contents(last))
    if shapes and shapes in [_shapes(file.contents) for file in opened.files]:
        return True
    if result is None or shapes == _shapes(result):  # an earlier run made it
        return False
    # After day1.nc and day2.nc, out.nc is no glob's next match. After a.nc and b.nc, it may be.
    stem = os.path.commonprefix(list(map(os.path.basename, sources)))  # noqa: RUF071
    stem = stem.rstrip("0123456789")
    numbered = len(set(map(_unnumbered, sources))) == 1
    name = os.path.basename(last)
    named_apart = not name.startswith(stem) or (numbered and not stem and not name[0].isdigit())
    return not named_apart and _suffix(last) in map(_suffix, sources)


def _shapes(held: Contents | Array | Group) -> dict[str, Any]:
    arrays: Any = held.arrays if isinstance(held, Contents) else held
    found = {"": held} if isinstance(held, Array) else arrays
    return {name if len(found) > 1 else "": array.shape for name, array in found.items()}


def _unnumbered(path: str) -> object:
    return template(os.path.abspath(path))


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()

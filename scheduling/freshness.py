"""Keeping a read into memory from taking a new file's bytes by an old file's header."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from draster._errors import UnreachableError
from draster._expr.nodes import Affine, Expr, Leaf
from draster._expr.tree import walk
from draster._storage.asking import ask_each
from draster._storage.converted import innermost
from draster._storage.formats import open_file
from draster._storage.joined import JoinedSource
from draster._storage.raw import RawSource
from draster._storage.source import Source, StaleSourceError
from draster._storage.stored_file import FileSource, StoredFile


@contextlib.contextmanager
def checking_sources(expr: Expr) -> Iterator[None]:
    """Checks once, at the end: that also finds a change during the read, or explains its error."""
    try:
        yield
    except UnreachableError:
        raise  # more requests would only delay the message
    except (OSError, ValueError):
        ask_each(_files_read(expr), lambda source: source.check_current())
        raise
    ask_each(_files_read(expr), _check_header)


def _check_header(source: Source) -> None:
    """A file may have been touched, or have had values written in place, since it was opened."""
    try:
        source.check_current()
    except StaleSourceError:
        if not isinstance(source, RawSource | FileSource):
            raise
        file = source.file if isinstance(source, FileSource) else source
        now = open_file(StoredFile.of(file.folder, file.key))  # None if it has no header
        if now and _described(source) not in map(_described, now.arrays.values()):
            raise


def _described(source: Source) -> tuple[object, ...]:
    source = innermost(source)
    if isinstance(source, RawSource):
        return (source.layout_token(),)
    return type(source), source.shape, source.chunks, source.dtype


def _files_read(expr: Expr) -> list[Source]:
    """Of a stack, only the files under a slice, so that a loop over its planes stays linear."""
    uses = [(node, child) for node in walk(expr) for child in node.children]
    found: list[Source] = []
    for user, leaf in [(expr, expr), *uses]:
        if not isinstance(leaf, Leaf) or not user.size:
            continue
        source = innermost(leaf.source)
        if isinstance(source, JoinedSource) and isinstance(user, Affine):
            found += source.members_under(_rows(user))
        elif source.locations:
            found += source.members or [source]
    return list(dict.fromkeys(map(innermost, found)))


def _rows(view: Affine) -> range:
    """From the first to the last position that a view takes on its child's first axis."""
    moves = zip(view.moves, view.shape, strict=True)
    reaches = [step * (extent - 1) for (axis, step), extent in moves if axis == 0]
    first = view.origin[0] + sum([reach for reach in reaches if reach < 0])
    return range(first, first + sum(map(abs, reaches)) + 1)

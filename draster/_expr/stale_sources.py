"""Detect files that changed after `open()`, so that none is read through its old header."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from draster._errors import UnreachableError
from draster._expr.nodes import Affine, Expr, Leaf
from draster._expr.tree import lower, sources, walk
from draster._formats.registry import open_file
from draster._regions.box import Box, c_strides
from draster._regions.piece import Piece
from draster._storage.converted import innermost
from draster._storage.joined import JoinedSource
from draster._storage.parallel_checks import ask_each, one_for_each_file
from draster._storage.raw import RawSource
from draster._storage.source import Source, StaleSourceError
from draster._storage.stored_file import FileSource, StoredFile


@contextlib.contextmanager
def checking_sources(exprs: Sequence[Expr], boxes: Sequence[Box] | None = None) -> Iterator[None]:
    """Raise `StaleSourceError` if a file under `exprs`, or under these boxes of them, has changed.

    The check comes last, so that it also finds a change during the read, or explains its error.
    """
    try:
        yield
    except UnreachableError:
        raise  # more requests would only delay the message
    except Exception:  # a library may raise anything on a file that has changed under it
        _check(_files_read(exprs, boxes))
        raise
    _check(_files_read(exprs, boxes))


def _check(read: Sequence[Source]) -> None:
    """Look once at a file that holds many arrays, unless it has been touched."""
    if len(files := one_for_each_file(read)) < len(read):
        with contextlib.suppress(StaleSourceError):
            ask_each(files, lambda source: source.check_current())
            return
    ask_each(read, _check_header)


def _check_header(source: Source) -> None:
    """Raise `StaleSourceError` if the layout changed. A touched file with the same one passes."""
    try:
        source.check_current()
    except StaleSourceError as stale:
        if not isinstance(source, RawSource | FileSource) or source.layout_token() is None:
            raise
        file = source.file if isinstance(source, FileSource) else source
        try:
            now = open_file(StoredFile.of(file.folder, file.key))
        except (ValueError, TypeError):
            raise stale from None
        if now is None and source.opened_as is None:
            return  # raw binary has no header
        arrays = now.arrays if now else {}
        named = [innermost(a) for name, a in arrays.items() if source.opened_as in (None, name)]
        if source.layout_token() not in [array.layout_token() for array in named]:
            raise


def _files_read(exprs: Sequence[Expr], boxes: Sequence[Box] | None) -> list[Source]:
    """List the files to check: of a stack only those read, so that a loop over it is linear."""
    found: list[Source] = []
    uses = [_uses(expr) if boxes is None else _uses_in(expr, boxes) for expr in exprs]
    for source, rows in itertools.chain.from_iterable(uses):
        source = innermost(source)
        if isinstance(source, JoinedSource) and rows is not None:
            found += source.members_under(rows)
        elif source.locations:
            found += source.members or [source]
    return list(dict.fromkeys(map(innermost, found)))


def _uses(expr: Expr) -> Iterator[tuple[Source, range | None]]:
    """Yield each source, with the part of its first axis that is read if that is known."""
    for user, leaf in [(expr, expr), *[(n, child) for n in walk(expr) for child in n.children]]:
        if isinstance(leaf, Leaf) and user.size:
            yield leaf.source, _rows(user) if isinstance(user, Affine) and leaf.ndim else None


def _uses_in(expr: Expr, boxes: Sequence[Box]) -> Iterator[tuple[Source, range | None]]:
    stored = any(source.locations for source in sources(expr))
    for box in [box for box in boxes if box.size] if stored else ():
        piece = Piece.covering(box, c_strides(box.shape))
        for source, pulled in filter(None, lower(expr, piece, 2**16)):
            first, last = pulled.min_max(1) if source.shape else (0, 0)
            yield source, range(first, last + 1)


def _rows(view: Affine) -> range:
    """Return the range of positions that a view spans on its child's first axis."""
    moves = zip(view.moves, view.shape, strict=True)
    spans = [step * (extent - 1) for (axis, step), extent in moves if axis == 0]
    first = view.origin[0] + sum([span for span in spans if span < 0])
    return range(first, first + sum(map(abs, spans)) + 1)

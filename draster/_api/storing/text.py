"""Find text that a target cannot hold, before the job writes anything."""

from __future__ import annotations

from collections.abc import Mapping

from draster._expr.nodes import Expr
from draster._expr.selection import held_values
from draster._expr.tree import sources
from draster._formats.json_values import is_utf8
from draster._formats.protocol import Format
from draster._storage.converted import innermost
from draster._storage.source import Source


def check_text(exprs: Mapping[str, Expr], kind: Format) -> None:
    """Raise `ValueError` for a variable-length string that is not UTF-8, if `kind` needs that."""
    for name, expr in exprs.items() if kind.utf8_only else ():
        text = expr.dtype.kind == "U" and expr.metadata.encoding.get("text")
        if not text or not any(map(_has_other_bytes, sources(expr))):
            continue
        # The result may leave those strings out.
        strings = (string for batch in held_values(expr) for string in batch.tolist())
        if found := next((string for string in strings if not is_utf8(string)), None):
            raise ValueError(
                f"{name or 'the array'} holds text that is not UTF-8, such as {found!r:.60}, and "
                f"{kind.name}'s strings must be: store it as .h5, which keeps its bytes"
            )


def _has_other_bytes(source: Source) -> bool:
    source = innermost(source)
    return any(map(_has_other_bytes, source.members)) or "not_utf8" in source.metadata.encoding

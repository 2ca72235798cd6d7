"""Text from users' files, made safe to print."""

from __future__ import annotations


def printable(line: str) -> str:
    """Escape the control codes in `line`, so that a terminal shows and never obeys them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)

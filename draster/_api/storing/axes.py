"""Bring what is known of the axes into a new target."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping

from draster._expr.nodes import Expr
from draster._storage.axis_attrs import attrs_with_axes


def warn_of_dropped(exprs: Mapping[str, Expr]) -> None:
    if notes := dict.fromkeys(note for x in exprs.values() for note in x.metadata.dropped):
        warnings.warn(
            f"leaving out {', '.join(notes)}, which would no longer be true", stacklevel=4
        )


def with_axes_as_attrs(x: Expr) -> Expr:
    """Spell the axes as attributes, for a format that has no place of its own for them."""
    attrs = attrs_with_axes(x.metadata)
    if attrs is x.metadata.attrs:
        return x
    return x.with_metadata(dataclasses.replace(x.metadata, attrs=attrs))

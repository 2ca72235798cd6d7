"""Hold the scales, offsets and labels of an existing array against those of new data."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from draster._expr.nodes import Expr
from draster._regions.box import Box
from draster._storage import axes
from draster._storage.axes import BLANK, Axis
from draster._storage.axis_attrs import attrs_with_axes, with_axes_from_attrs
from draster._storage.source import Source


def appended_attrs(label: str, target: Source, new: Expr, along: int, at: Any) -> dict[str, Any]:
    """Return the attributes that change, or None for each that goes. The steps of `new` go `at`."""
    old, length = with_axes_from_attrs(target.metadata, target.shape), target.shape[along]
    added = np.flatnonzero(at >= length)
    if old.axes is None or not added.size:
        return {}
    own, steps = list(new.metadata.axes or [BLANK] * new.ndim), added[np.argsort(at[added])]
    if (np.diff(steps) == 1).all():
        own[along] = axes.sliced(own[along], int(steps[0]), 1, len(steps))
    else:
        own[along] = axes.picked(own[along], steps.tolist())
    joined = []
    for number, pair in enumerate(zip(old.axes, map(_comparable, own, old.axes), strict=True)):
        found = (
            axes.concatenated(pair, [length, len(steps)]) if number == along else axes.shared(pair)
        )
        joined.append(found)
        if what := axes.loss(pair[0], found):
            warnings.warn(
                f"dropping the {what} of axis {old.name_of(number)} of {label}, which has "
                f"{pair[0]} where the new data has {pair[1]}",
                stacklevel=2,
            )
    before, after = attrs_with_axes(old), attrs_with_axes(old.with_changed_axes(joined, ()))
    changed = [key for key in {*before, *after} if before.get(key) is not after.get(key)]
    return {key: after.get(key) for key in changed if before.get(key) != after.get(key)}


def warn_if_elsewhere(label: str, target: Source, new: Expr, box: Box) -> None:
    """Warn if `new` says that it is not what the target says `box` is."""
    old = with_axes_from_attrs(target.metadata, target.shape)
    for number, pair in enumerate(zip(old.axes or (), new.metadata.axes or (), strict=False)):
        there = axes.sliced(pair[0], box.start[number], 1, box.shape[number])
        own = _comparable(pair[1], there)
        if own.scale and own.offset is None:  # a tile need not know its place
            there = axes.unplaced(there)
        common = axes.shared([there, own])
        if what := axes.loss(there, common) or axes.loss(own, common):
            warnings.warn(
                f"{label} differs in the {what} of axis {old.name_of(number)} from its region of "
                f"the target, which goes on stating {there} and not {own}",
                stacklevel=2,
            )


def _comparable(own: Axis, theirs: Axis) -> Axis:
    """Return a blank axis unless both state a scale, or both labels."""
    labelled = theirs.labels and any(label is not None for label in own.labels or ())
    return own if labelled or (own.scale and theirs.scale) else BLANK

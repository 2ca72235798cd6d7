"""What the positions along an axis mean, and how that changes when the data moves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, repr=False)
class Axis:
    """The centre of element `i` lies at `offset + i * scale`, or else it is called `labels[i]`.

    None stands for "the source does not say". With no offset, positions count from the first
    element.
    """

    name: str | None = None
    unit: str | None = None
    scale: float | None = None
    offset: float | None = None
    labels: tuple[Any, ...] | None = None
    kind: str | None = None  # "space", "time", "channel", or a format's own word
    # The coordinate system that the offset is in, such as a CRS. It is lost with the offset.
    frame: str | None = None
    # By how much each of the source's lower resolutions is coarser than the one before it.
    factors: tuple[int, ...] | None = None
    # What a format knows of each label, such as a channel's colour.
    details: tuple[Mapping[str, Any] | None, ...] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        shown = {key: getattr(self, key) for key in ("name", "unit", "scale", "offset", "labels")}
        return f"Axis({', '.join(f'{k}={v!r}' for k, v in shown.items() if v is not None)})"


BLANK = Axis()


def sliced(axis: Axis, start: int, step: int, length: int) -> Axis:
    if axis.labels is not None:
        return picked(axis, range(start, start + step * length, step))
    if axis.scale is None:
        return axis
    return moved(axis, start, step)


def picked(axis: Axis, positions: Sequence[int | None]) -> Axis:
    """Return the axis at any `positions`, which no scale describes. None is a new element."""

    def at(values: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return values and tuple([None if i is None else values[i] for i in positions])

    return Axis(labels=at(axis.labels), details=at(axis.details), kind=axis.kind)


def downsampled(axis: Axis, factor: float, *, centred: bool = True) -> Axis:
    """Return the axis whose elements each stand for `factor` old ones: all, or else the first."""
    if factor == 1:
        return axis
    if axis.labels is not None and not centred:
        return picked(axis, range(0, len(axis.labels), int(factor)))
    if axis.scale is None:
        return Axis(kind=axis.kind)
    return moved(axis, (factor - 1) / 2 if centred else 0, factor)


def padded(axis: Axis, before: int, after: int) -> Axis:
    if axis.labels is not None:
        return picked(axis, [*[None] * before, *range(len(axis.labels)), *[None] * after])
    return axis if axis.scale is None else moved(axis, -before, 1)


def unplaced(axis: Axis) -> Axis:
    """Return the axis with its scale alone."""
    return replace(axis, offset=None, frame=None, labels=None, details=None)


def merged(parts: Sequence[Axis], lengths: Sequence[int]) -> Axis:
    """Merge axes. The last one's scale holds if the others lay out tiles, as in a mosaic."""
    if len(parts) <= 1:
        return parts[0] if parts else BLANK
    if (step := parts[-1].scale) is None:
        return BLANK
    for part, length in zip(parts[-2::-1], lengths[::-1], strict=False):
        step *= length
        if part.scale is not None and not (part.unit == parts[-1].unit and close(part.scale, step)):
            return BLANK
    return unplaced(parts[-1])


def shared(parts: Sequence[Axis]) -> Axis:
    """Return what is true of all `parts`, which lie side by side. A blank one agrees with any."""
    first, *others = [part for part in parts if part is not BLANK] or [BLANK]
    for other in others:
        if other == first:
            continue
        if not _same_scale(first, other):
            return Axis(kind=first.kind)
        if not _at(other, first.offset or 0, first.frame) or first.labels != other.labels:
            first = unplaced(first)
    return first


def concatenated(parts: Sequence[Axis], lengths: Sequence[int]) -> Axis:
    """Return the axis along which `parts` follow one another."""
    pairs = [(part, n) for part, n in zip(parts, lengths, strict=True) if n]
    starts = itertools.accumulate([n for _, n in pairs], initial=0)
    known = [
        (part, start) for (part, _), start in zip(pairs, starts, strict=False) if part != BLANK
    ]
    if not known:
        return BLANK
    first, start = known[0]
    if any(part.labels for part, _ in known):
        labels = tuple([label for part, n in pairs for label in part.labels or [None] * n])
        details = tuple([detail for part, n in pairs for detail in part.details or [None] * n])
        return Axis(labels=labels, details=details if any(details) else None, kind=first.kind)
    if first.scale is None or not all(_same_scale(first, part) for part, _ in known):
        return Axis(kind=first.kind)
    if len(known) > 1 and all(part.offset is None for part, _ in known):
        return first
    planes = len(known) == sum(lengths) > 1
    if planes and (step := (known[1][0].offset or 0) - (first.offset or 0)):
        spaced = replace(first, scale=step)
        even = all(_at(part, (first.offset or 0) + i * step, first.frame) for part, i in known)
        return spaced if even else Axis(kind=first.kind)
    whole = moved(first, -start, 1)
    places = [(part, (whole.offset or 0) + i * first.scale) for part, i in known]
    return whole if all(_at(part, at, first.frame) for part, at in places) else unplaced(first)


def loss(old: Axis, new: Axis) -> str | None:
    """Name what `old` says and `new` no longer does."""
    if old.scale is not None and new.scale is None:
        return "scale" if old.unit or old.scale != 1 or old.offset else None
    if (old.offset or old.frame) and new.offset is None:
        return "offset"
    return "labels" if old.labels and any(old.labels) and new.labels is None else None


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)  # files hold scales as float32, or as ratios


def _same_scale(a: Axis, b: Axis) -> bool:
    if a.scale is None or b.scale is None:
        return a.scale is b.scale
    return a.unit == b.unit and close(a.scale, b.scale)


def _at(axis: Axis, offset: float, frame: str | None) -> bool:
    """Tell whether the axis starts within a thousandth of an element of `offset`."""
    return axis.frame == frame and abs((axis.offset or 0) - offset) <= abs(axis.scale or 0) / 1000


def moved(axis: Axis, start: float, step: float) -> Axis:
    assert axis.scale is not None
    offset = (axis.offset or 0) + start * axis.scale if start else axis.offset
    return replace(axis, scale=axis.scale * step if step != 1 else axis.scale, offset=offset)

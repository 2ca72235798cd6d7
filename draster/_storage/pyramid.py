"""What a stored image knows of its other resolutions, and what its axes are for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from draster._storage.axes import Axis
from draster._storage.metadata import Metadata
from draster._storage.source import Source
from draster._storage.units import find_unit

_KINDS = {
    **dict.fromkeys(("x", "y", "z"), "space"),
    **dict.fromkeys(("t", "time"), "time"),
    **dict.fromkeys(("c", "ch", "channel", "channels", "s", "band"), "channel"),
}


class Step(NamedTuple):
    """Element `i` of a coarser level's axis lies at `shift + i * ratio` on the finer one's."""

    ratio: float = 1
    shift: float = 0


class Level(NamedTuple):
    name: str  # in its file
    source: Source
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Pyramid:
    """One level's place in its pyramid. It is kept in `Metadata.encoding["pyramid"]`."""

    index: int  # 0 is the full resolution
    coarser: tuple[Level, ...]
    method: str | None = None  # that of `downsample`, where the file names one or holds labels
    # For labels, by dimension: the length of their image, and their scale over that image's.
    annotated: Mapping[str, tuple[int, float]] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the image as a whole


def pyramid_of(metadata: Metadata) -> Pyramid | None:
    return metadata.encoding.get("pyramid")


def named_kind(axis: Axis) -> str | None:
    """Return the kind that an axis states, or that its name does. A mosaic's is as in "row_y"."""
    return axis.kind or _KINDS.get((axis.name or "").lower().rpartition("_")[2])


def kinds_of(axes: Sequence[Axis]) -> list[str | None]:
    """Tell whether each axis of an image is one of "space", "time" or "channel"."""
    kinds: list[str | None] = []
    for axis in axes:
        kind = named_kind(axis) or ((unit := find_unit(axis.unit)) and unit.kind) or None
        kinds.append(None if kind != "space" and kind in kinds else kind)
    for number in reversed(range(len(kinds))):
        if kinds[number] is None and kinds.count("space") < 2:
            kinds[number] = "space"
    return kinds

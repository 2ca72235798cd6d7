"""Which axes of an image make one page of a file, and how its bands are scaled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from draster._regions.box import Shape
from draster._storage.axes import Axis
from draster._storage.pyramid import kinds_of

TILE_LENGTH = 512
SAMPLE_DIMS = ("s", "band")
# GDAL's roles: the attribute if all bands agree, the one that lists each band's, and the default.
PACKING = {"scale": ("scale_factor", "scales", 1.0), "offset": ("add_offset", "offsets", 0.0)}


class PageAxes(NamedTuple):
    rows: int
    columns: int
    samples: int | None  # after the columns if they are interleaved, or else before the rows


def page_axes(axes: Sequence[Axis], shape: Shape) -> PageAxes:
    """Raise `ValueError` if TIFF cannot hold the shape."""
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"a TIFF file holds planes of pixels, not an array of shape {shape}")
    last = len(shape) - 1
    if last > 1:
        on_map = [bool(axis.frame) for axis in axes[-3:]]
        is_colour = not axes[-1].name and shape[-1] in (3, 4) and shape[-2] > 4 and not on_map[2]
        is_named = axes[-1].name in SAMPLE_DIMS or kinds_of(axes)[-1] == "channel"
        if is_colour or is_named or on_map == [True, True, False]:
            return PageAxes(last - 2, last - 1, last)
        # GDAL takes samples for bands, and pages for separate images.
        if axes[-3].name in SAMPLE_DIMS or (last == 2 and on_map == [False, True, True]):
            return PageAxes(last - 1, last, last - 2)
    return PageAxes(last - 1, last, None)


def packing_attrs(each: Mapping[str, list[float]]) -> dict[str, Any]:
    """Spell each band's scale and offset as rioxarray does."""
    if any(len(set(values)) > 1 for values in each.values()):
        return {PACKING[role][1]: values for role, values in each.items()}
    return {PACKING[r][0]: values[0] for r, values in each.items() if values[0] != PACKING[r][2]}

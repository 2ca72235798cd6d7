"""Writing into a part of a Zarr array that exists."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._api.datasets.attribute_checks import check_readable_as
from draster._api.storing import placing
from draster._api.storing.missing import for_existing_target
from draster._expr import build
from draster._expr.nodes import Expr
from draster._extras import is_instance
from draster._io.folder import Folder
from draster._regions.box import Box, Shape

if TYPE_CHECKING:
    from draster._storage.sink import Writer
    from draster.scheduling.planning.passes import Output


def region_array(given: Any, exprs: Mapping[str, Expr]) -> Expr:
    """Return the one array among `exprs`, leaving coordinates aside, or raise ValueError."""
    if is_instance(given, "xarray", "DataArray"):
        return next(expr for name, expr in exprs.items() if name not in given.coords)
    if list(exprs) != [""]:
        raise ValueError("region is for one array, not for a group")
    return exprs[""]


def region_target(
    given: Any, expr: Expr, region: Any, target: Folder, work: Folder
) -> tuple[Writer, list[Output]]:
    """Plan the write. A chunk that the region covers in part is read, merged and rewritten."""
    from draster._formats.registry import store_format
    from draster.scheduling.planning.passes import Output

    kind = store_format(target.location)
    if kind.open_region is None:
        raise ValueError(f"the {kind.name} format cannot be written by region")
    source, writer_of = kind.open_region(target, work)
    old = build.from_source(source)
    box = _region_box(region, old.shape, old.metadata.dims)
    expr = placing.aligned(expr, old.metadata.dims)
    if box.shape != expr.shape:
        raise ValueError(f"the region has shape {box.shape}, and the array to store {expr.shape}")
    if not np.can_cast(expr.dtype, old.dtype):
        raise TypeError(
            f"storing {expr.dtype} in an array of {old.dtype} could lose values; use astype first"
        )
    check_readable_as(expr, "the array to store", old, "the target")
    labelled = given if is_instance(given, "xarray", "DataArray") else None
    placing.check_coordinates(expr, labelled, source, box)
    expr = for_existing_target(build.astype(expr, old.dtype), old.metadata)
    writer = writer_of(box)
    start = box.relative_to(writer.outer.start).start
    widened = build.paste(build.crop(old, writer.outer), start, expr)
    return writer, [Output("", widened, writer.sinks[""], writer.outer)]


def _region_box(region: Any, shape: Shape, dims: tuple[str | None, ...] | None) -> Box:
    slices = [slice(None)] * len(shape)
    if not isinstance(region, Mapping):
        region = dict(enumerate(region if isinstance(region, tuple | list) else [region]))
    for key, part in region.items():
        axes = [a for a in range(len(shape)) if key in (a, a - len(shape), dims[a] if dims else a)]
        if not axes:
            raise ValueError(f"region names the axis {key!r}, which the target of {shape} lacks")
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise ValueError(f"region must be made of slices with step 1, not {part!r}")
        slices[axes[0]] = part
    ranges = [range(extent)[part] for extent, part in zip(shape, slices, strict=True)]
    return Box(tuple([r.start for r in ranges]), tuple([r.start + len(r) for r in ranges]))

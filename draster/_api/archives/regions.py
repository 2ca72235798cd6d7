"""Plan a write into part of a Zarr array or group that exists."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._api.archives import matching
from draster._api.archives.incoming import Incoming, outputs_for
from draster._api.datasets import conventions
from draster._api.datasets.attribute_checks import check_readable_as
from draster._api.storing import placing
from draster._api.storing.missing import for_existing_target
from draster._expr import build
from draster._expr.nodes import Expr
from draster._regions.box import Box, Shape

if TYPE_CHECKING:
    from draster._formats.in_place import InPlaceWriter
    from draster.scheduling.planning.passes import Output

AUTO = "auto"


def array_box(new: Incoming, region: Any, labelled: Any) -> Box:
    """Return where a lone array goes. `labelled` is the DataArray that it came from, if any."""
    source, expr = new.store.arrays[""], new.exprs[""]
    dims = source.metadata.dims

    def find(dim: str) -> slice | None:
        found = placing.coordinate(source, dim)
        lines, places = placing.own_lines(expr, labelled, dim)
        if found is None or not lines:
            return None
        whole, values = placing.read_line(found), None
        for number, line in enumerate(lines):
            own, chosen = matching.in_units_of(dim, line, whole), places[:, 0] == number
            if values is None:
                values = np.zeros(
                    len(places), object if own.values.dtype.kind == "U" else own.values.dtype
                )
            values[chosen] = own.values[places[chosen, 1]]
        assert values is not None
        if (places[:, 0] < 0).any():
            return None
        own = own._replace(values=np.array(values.tolist()))
        return _run_of(dim, placing.turned(dim, own, whole), whole)

    box = _box(_resolved(region, dims or (), find), source.shape, dims, strict=True)
    _check_shape("the array to store", box, expr, region)
    placing.check_coordinates(expr, labelled, source, box)
    return box


def array_outputs(new: Incoming, box: Box, converts: bool, writer: InPlaceWriter) -> list[Output]:
    """Unless it `converts`, the array must be in the target's encoding already."""
    expr, source = new.exprs[""], new.store.arrays[""]
    if converts or source.dtype.hasobject:
        return outputs_for(writer, "", box, _stored(new, ""))
    old = build.from_source(source)
    if not np.can_cast(expr.dtype, old.dtype):
        raise TypeError(
            f"storing {expr.dtype} in an array of {old.dtype} could lose values; use astype first"
        )
    check_readable_as(expr, "the array to store", old, "the target")
    expr = for_existing_target(build.astype(expr, old.dtype), old.metadata)
    return outputs_for(writer, "", box, expr)


def group_boxes(new: Incoming, region: Any) -> dict[str, Box]:
    """Return where each array of a group goes."""
    targets = {name: new.targets[name] for name in new.exprs}
    dims = list(dict.fromkeys(d for m in targets.values() for d in m.dims or () if d))
    shapes = {name: new.store.arrays[name].shape for name in targets}

    def find(dim: str) -> slice | None:
        index = new.index(dim)
        return _run_of(dim, *new.lines(index)) if index in new.exprs and index else None

    parts = _resolved(region, dims, find)
    if any(not isinstance(key, str) for key in parts):
        main = (
            conventions.main_dims(targets, {n: len(s) for n, s in shapes.items()}, "region") or ()
        )
        parts = {main[k] if k in range(-len(main), len(main)) else k: v for k, v in parts.items()}
    for key in parts.keys() - dims:
        if isinstance(key, str) or all(key not in range(-len(s), len(s)) for s in shapes.values()):
            raise ValueError(f"region names the axis {key!r}, which the data to store lacks")
    boxes = {name: _box(parts, shapes[name], targets[name].dims) for name in targets}
    for name, box in boxes.items():
        _check_shape(repr(name), box, new.exprs[name], region)
    return boxes


def group_outputs(new: Incoming, boxes: Mapping[str, Box], writer: InPlaceWriter) -> list[Output]:
    """Write the data. What all regions share, such as coordinates, is left alone if it is there."""
    whole = {name for name, box in boxes.items() if box.shape == new.store.arrays[name].shape}
    indexes = {name for name in boxes if name == new.index((new.targets[name].dims or [None])[0])}
    for name in indexes:
        new.check_labels(name, boxes[name], "correct the region, or use 'auto'")
    outputs = []
    for name, box in boxes.items():
        if (
            name in indexes
            and (labels := new.lines(name, box)[1].values).tolist() == labels.tolist()
        ):
            continue  # no label is NaN, which stands for one that has yet to be written
        expr = _stored(new, name)
        shared = name in new.coordinates or (name in whole and len(whole) < len(boxes))
        if shared and name not in indexes and not new.differs(name, expr, box):
            continue
        if (
            name in new.coordinates
            and name in whole
            and name not in indexes
            and len(whole) < len(boxes)
        ):
            raise ValueError(
                f"the coordinate {name!r} differs from the target's: correct it, or leave it out"
            )
        outputs += outputs_for(writer, name, box, expr) if box.size else []
    return outputs


def _stored(new: Incoming, name: str) -> Expr:
    if (expr := new.stored(name)) is None:
        raise ValueError(f"the times of {new.label(name)} do not fit the target's unit and type")
    return expr


def _resolved(region: Any, dims: Any, find: Callable[[str], slice | None]) -> dict[Any, Any]:
    """Return the slices by axis or dimension, with those that are "auto" found by their labels."""
    if isinstance(region, str):
        if region != AUTO:
            raise ValueError(f"region must be slices or {AUTO!r}, not {region!r}")
        found = {dim: part for dim in dims if dim and (part := find(dim))}
        if not found:
            raise ValueError(
                "region='auto' needs a coordinate that both the data and the target have: "
                "give slices instead"
            )
        return found
    if not isinstance(region, Mapping):
        return dict(enumerate(region if isinstance(region, tuple | list) else [region]))
    found = dict(region)
    for key in [key for key, part in region.items() if isinstance(part, str) and part == AUTO]:
        if key not in dims or (part := find(key)) is None:
            raise ValueError(
                f"region cannot be 'auto' for {key!r}: one side has no such coordinate"
            )
        found[key] = part
    return found


def _run_of(dim: str, own: placing.Line, whole: placing.Line) -> slice:
    found = matching.positions(own, whole)
    for at in np.flatnonzero(found < 0)[:1]:
        raise ValueError(
            f"the target has no {dim} = {own.shown(at)}; a region cannot add steps, but append can"
        )
    for at in np.flatnonzero(np.diff(found) != 1)[:1]:
        raise ValueError(
            f"{dim} = {own.shown(at + 1)} does not follow {own.shown(at)} in "
            "the target, and a region is one run of it, in its order"
        )
    return slice(int(found[0]), int(found[-1]) + 1) if found.size else slice(0, 0)


def _box(parts: Mapping[Any, Any], shape: Shape, dims: Any, *, strict: bool = False) -> Box:
    slices = [slice(None)] * len(shape)
    for key, part in parts.items():
        axes = [a for a in range(len(shape)) if key in (a, a - len(shape), dims[a] if dims else a)]
        if not axes and strict:
            raise ValueError(f"region names the axis {key!r}, which the target of {shape} lacks")
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise ValueError(f"region must be made of slices with step 1, not {part!r}")
        for axis in axes[:1]:
            slices[axis] = part
    ranges = [range(extent)[part] for extent, part in zip(shape, slices, strict=True)]
    return Box(tuple([r.start for r in ranges]), tuple([r.start + len(r) for r in ranges]))


def _check_shape(label: str, box: Box, expr: Expr, region: Any) -> None:
    if box.shape != expr.shape:
        whole = "; an axis with no coordinate is taken whole" * isinstance(region, str)
        raise ValueError(f"the region has shape {box.shape}, and {label} {expr.shape}{whole}")

"""Bring what is known of the axes into a new target: `dims`, `pixel_size` and `channels`."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from draster._api.datasets.conventions import data_variables
from draster._expr.levels import coarser_names
from draster._expr.nodes import Expr
from draster._storage.axes import Axis
from draster._storage.axis_attrs import attrs_with_axes, unfollowed
from draster._storage.pyramid import kinds_of, named_kind, pyramid_of
from draster._storage.units import find_unit

Arrays = dict[str, Expr]


def with_stated_axes(exprs: Arrays, dims: Any, pixel_size: Any, channels: Any) -> Arrays:
    """Apply the options to each array that they fit. Raise `ValueError` if they fit none."""
    if dims is not None:
        exprs = _renamed(exprs, _words(dims, "dims"))
    if pixel_size is not None:
        exprs = _rescaled(exprs, pixel_size)
    if channels is not None:
        exprs = _labelled(exprs, _words(channels, "channels"))
    return exprs


def warn_of_dropped(exprs: Mapping[str, Expr]) -> None:
    if not any(x.metadata.dropped or x.metadata.axes for x in exprs.values()):
        return
    following = coarser_names(exprs)  # these are made anew from their full resolution
    notes = [
        note for name, x in exprs.items() if name not in following for note in x.metadata.dropped
    ]
    for dim in dict.fromkeys(dim for x in exprs.values() for dim in unfollowed(x.metadata)):
        warnings.warn(
            f"leaving out the pixel size of {dim!r}, which the source states for an axis that it "
            "lacks; give it as pixel_size (--pixel-size)",
            stacklevel=2,
        )
    if notes:
        what = ", ".join(dict.fromkeys(notes))
        warnings.warn(f"leaving out {what}, which would no longer be true", stacklevel=2)


def with_axes_as_attrs(x: Expr) -> Expr:
    """Spell the axes as attributes, for a format that has no place of its own for them."""
    old = x.metadata
    if (attrs := attrs_with_axes(old)) is old.attrs:
        return x
    encoding = old.encoding
    if pyramid_of(old):  # release 0.1 knew nothing of these axes, and its jobs end as they began
        first = replace(old, dims=None) if encoding.get("inferred_dims") else old
        encoding = {"before_encoding": first, **encoding}
    return x.with_metadata(replace(old, attrs=attrs, encoding=encoding))


def axes_of(x: Expr) -> tuple[Axis, ...]:
    return x.metadata.named_axes(x.ndim)


def with_axes(x: Expr, axes: Sequence[Axis]) -> Expr:
    return x.with_metadata(x.metadata.with_axes(axes))


def _words(value: Any, option: str) -> list[str]:
    words = [word.strip() for word in value.split(",")] if isinstance(value, str) else value
    if not isinstance(words, list | tuple) or not all(isinstance(w, str) and w for w in words):
        raise TypeError(f"{option} must be a list of names, not {value!r}")
    return list(words)


def _renamed(exprs: Arrays, dims: list[str]) -> Arrays:
    """Name the data's axes. Arrays of another rank follow the names that they share with it."""
    data = data_variables({name: x.metadata for name, x in exprs.items()}) or list(exprs)
    ranks = {exprs[name].ndim for name in data}
    if len(dims) == 1 and 1 not in ranks and dims[0].isalpha():  # such as "zyx"
        dims = list(dims[0]) if len(dims[0]) in ranks else dims
    if len(set(dims)) < len(dims):
        raise ValueError(f"dims names an axis twice: {', '.join(dims)}")
    if not (fitting := [name for name in data if exprs[name].ndim == len(dims)]):
        shapes = ", ".join(dict.fromkeys([str(exprs[name].shape) for name in data[:5]]))
        raise ValueError(f"dims {', '.join(dims)} needs one name for each axis of shape {shapes}")
    olds = {own for name in fitting if (own := exprs[name].metadata.dims)}
    if len(olds) > 1:
        raise ValueError("dims cannot rename arrays whose dimensions differ; pick one with --name")
    new = {old: dim for old, dim in zip(olds.pop() if olds else (), dims, strict=False) if old}
    if clash := [old for old, dim in new.items() if old != dim and old in exprs]:
        raise ValueError(f"dims would part the dimension {clash[0]!r} from its coordinate")

    def renamed(name: str, x: Expr) -> Expr:
        old = axes_of(x)
        names = dims if name in fitting else [new.get(a.name or "", a.name) for a in old]
        # An axis that is called something else may be of another kind.
        pairs = zip(old, names, strict=True)
        return with_axes(x, [a if a.name == n else replace(a, name=n, kind=None) for a, n in pairs])

    return {name: renamed(name, x) for name, x in exprs.items()}


def _rescaled(exprs: Arrays, option: Any) -> Arrays:
    if not isinstance(option, Mapping) or not all(isinstance(key, str) for key in option):
        raise TypeError("pixel_size must name each axis: y=0.4um,x=0.4um, or a dict of these")
    sizes = {dim: _size(dim, value) for key, value in option.items() for dim in key.split(",")}
    known = dict.fromkeys(dim for x in exprs.values() for dim in x.metadata.dims or () if dim)
    if unknown := [dim for dim in sizes if dim not in known]:
        has = f"the dimensions are {', '.join(known)}" if known else "name them with dims (--dims)"
        raise ValueError(f"pixel_size names the axis {unknown[0]!r}, which the result lacks; {has}")

    def rescaled(x: Expr) -> Expr:
        annotated = pyramid.annotated if (pyramid := pyramid_of(x.metadata)) else {}
        axes = list(axes_of(x))
        if placed := [axis.name for axis in axes if axis.frame and axis.name in sizes]:
            what = f"the coordinate system of {', '.join(map(repr, placed))}"
            warnings.warn(f"leaving out {what}: pixel_size replaces its scale", stacklevel=2)
        for number, axis in enumerate(axes):
            if axis.name in sizes:
                size, unit = sizes[axis.name]
                # Labels may be coarser than their image.
                size *= annotated.get(str(axis.name), (0, 1))[1]
                scale = math.copysign(size, axis.scale or 1)
                offset = axis.offset and axis.offset * scale / (axis.scale or 1)
                unit = _unit_for(axes_of(x), number, unit)
                axes[number] = replace(
                    axis,
                    unit=unit,
                    scale=scale,
                    offset=offset,
                    labels=None,
                    details=None,
                    frame=None,
                )
        stated = [f"the scale of axis {dim!r}" for dim in sizes]
        dropped = tuple([note for note in x.metadata.dropped if note not in stated])
        return x.with_metadata(replace(x.metadata, dropped=dropped).with_axes(axes))

    fitting = [name for name, x in exprs.items() if sizes.keys() & set(x.metadata.dims or ())]
    return exprs | {name: rescaled(exprs[name]) for name in fitting}


def _unit_for(axes: Sequence[Axis], number: int, given: str | None) -> str | None:
    """Return the unit of an axis's new size: as given, its own, or that of the others in space."""
    axis, kinds = axes[number], kinds_of(axes)
    if unit := find_unit(given):
        if (kind := named_kind(axis)) not in (None, unit.kind):
            raise ValueError(f"{axis.name!r} is an axis of {kind}, so its size is not in {given}")
        return given
    shared = {a.unit for a, kind in zip(axes, kinds, strict=True) if a.unit and kind == "space"}
    own = axis.unit or (shared.pop() if len(shared) == 1 and kinds[number] == "space" else None)
    if own in ("inch", "cm"):  # TIFF's resolution, which often only says how to print it
        what = f"the pixel_size of {axis.name!r} has no unit, so it keeps the source's {own}"
        warnings.warn(f"{what}; give one, as in 0.4um", stacklevel=2)
    return own


def _size(dim: str, value: Any) -> tuple[float, str | None]:
    """Read 2, "2um" or (2, "um")."""
    text = " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    found = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*", text)
    if found and 0 < (size := float(found[1])) < math.inf:
        unit = find_unit(found[2])
        if unit or not found[2]:
            return size, unit.symbol if unit else None
    raise ValueError(
        f"the pixel_size of {dim!r} must be a positive number and a unit of length or time, "
        f"such as 0.4um, 8nm or 30s, not {value!r}"
    )


def _labelled(exprs: Arrays, channels: list[str]) -> Arrays:
    changed, lengths = {}, set()
    for name, x in exprs.items():
        axes = list(axes_of(x))
        if "channel" not in (kinds := kinds_of(axes)):
            continue
        number = kinds.index("channel")
        lengths.add(x.shape[number])
        if x.shape[number] == len(channels) and "/labels/" not in f"/{name}":
            old = axes[number]
            axes[number] = Axis(
                old.name, labels=tuple(channels), details=old.details, kind="channel"
            )
            changed[name] = with_axes(x, axes)
    if not lengths:
        raise ValueError("channels needs an axis of channels; call one c with dims (--dims)")
    if not changed:
        raise ValueError(
            f"channels has {len(channels)} names, and the image has {max(lengths)} along its axis "
            "of channels; if that is another kind of axis, name it with dims (--dims)"
        )
    return exprs | changed

"""Restate the attributes in which a TIFF describes its own layout, or drop them with a warning."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draster._api.storing.axes import axes_of
from draster._expr import build
from draster._expr.nodes import Affine, Concat, Expr, Leaf
from draster._formats.ome.image_xml import restated
from draster._storage.axis_attrs import as_dict
from draster._storage.marks import numbers_in
from draster._storage.metadata import Metadata
from draster._storage.pages import PACKING, SAMPLE_DIMS, packing_attrs

_OF_PLANE = ("ModelPixelScale", "ModelTiepoint", "RPCCoefficient")
_OF_SAMPLES = ("ExtraSamples", "photometric", "scales", "offsets")
_KEYS = frozenset(
    [*_OF_PLANE, *_OF_SAMPLES, "ome_xml", "imagej", "description", "Orientation", "BitsPerSample"]
)
# The axes say what these said.
_IMAGEJ_LAYOUT = (
    *("images", "channels", "slices", "frames", "hyperstack", "spacing", "finterval", "fps"),
    *("xorigin", "yorigin", "zorigin", "unit", "yunit", "zunit", "tunit"),
)


def with_true_descriptions(x: Expr, *, keep_xml: bool = False) -> Expr:
    """With `keep_xml`, leave OME-XML for the writer to restate."""
    old = x.metadata
    if keep_xml and "ome_xml" in old.attrs:
        x = x.with_metadata(old := replace(old, encoding=_with_ome_facts(x)))
    attrs, stale = true_attrs(x, keep_xml=keep_xml)
    added = old.encoding.get("added_attrs", ())
    if attrs is old.attrs and not added:
        return x
    if stale:
        what = ", ".join(stale)
        warnings.warn(f"leaving out {what}, which would no longer be true", stacklevel=2)
    # The jobs of release 0.1 end as they began.
    first = replace(old, attrs={k: v for k, v in old.attrs.items() if k not in added})
    first = replace(first, fill_value=None) if "_FillValue" in added else first
    encoding = {"before_encoding": first, **old.encoding}
    return x.with_metadata(replace(old, attrs=attrs, encoding=encoding))


def true_attrs(x: Expr, *, keep_xml: bool = False) -> tuple[Mapping[str, Any], list[str]]:
    """Return the attributes that are true of `x`, and the names of what had to be left out."""
    old = x.metadata
    if _KEYS.isdisjoint(old.attrs) or _is_intact(x):
        return old.attrs, []
    attrs, taken = dict(old.attrs), _taken(x)
    stale = []
    if isinstance(xml := attrs.get("ome_xml"), str) and not keep_xml:
        try:
            image = _with_ome_facts(x), axes_of(x), x.shape, x.dtype
            attrs["ome_xml"], removed = restated(xml, *image)
            stale += [f"OME-XML's {name}" for name in removed]
        except ValueError:
            stale.append("ome_xml")
    if imagej := as_dict(attrs.get("imagej")):
        lists = [key for key in ("Labels", "Ranges") if key in imagej]
        attrs["imagej"] = {k: v for k, v in imagej.items() if k not in (*_IMAGEJ_LAYOUT, *lists)}
        stale += [f"ImageJ's {key}" for key in lists]
    if str(attrs.get("description")).startswith("Aperio"):  # it holds the shape and pixel size
        stale.append("description")
    if "uncast" in old.encoding:
        attrs.pop("BitsPerSample", None)

    plane = [taken.get(dim) for dim in old.dims or () if dim in ("y", "x")]
    upright = [dim for dim in old.dims or () if dim in ("y", "x")] == ["y", "x"]
    if not (upright and all(one and one[0].step > 0 for one in plane)):
        stale.append("Orientation")
    if not (upright and all(one and one[0] == range(one[1]) for one in plane)):
        stale += _OF_PLANE
    stale += _restate_samples(attrs, x, next(filter(None, map(taken.get, SAMPLE_DIMS)), None))

    stale = [name for name in stale if name in attrs or " " in name]
    return {key: value for key, value in attrs.items() if key not in stale}, stale


def _with_ome_facts(x: Expr) -> Mapping[str, Any]:
    """Return the encoding, with what `restated` needs to know of the image that `x` comes from."""
    known = x.metadata.encoding
    # Further axes are folded into OME's five, so that its numbers are not theirs.
    if "ome_image" not in known or not {*(_stored(x).dims or "?")} <= {*"tczyxs"}:
        return known
    channels, _ = _taken(x).get("c", (range(0), 0))
    left = channels[0] if len(channels) == 1 else None
    return {**known, "ome_planes_hold": _is_intact(x), "ome_channel": left}


def _restate_samples(attrs: dict[str, Any], x: Expr, taken: tuple[range, int] | None) -> list[str]:
    """Keep each band's scale and offset with it. Return the attributes that are no longer true."""
    if taken is None:
        had_samples = any(dim in SAMPLE_DIMS for dim in _stored(x).dims or ())
        is_grey = str(attrs.get("photometric")).startswith("minis")
        own = [key for key in _OF_SAMPLES if key != "photometric" or not is_grey]
        return own if had_samples else []
    positions, count = taken
    if positions == range(count):
        return []
    each = {role: numbers_in(attrs.get(name)) for role, (_, name, _) in PACKING.items()}
    if all(len(values) == count for values in each.values()) and positions:
        del attrs["scales"], attrs["offsets"]
        attrs |= packing_attrs({role: [v[i] for i in positions] for role, v in each.items()})
    extra = numbers_in(attrs.get("ExtraSamples"))
    if extra and max(positions, default=0) < count - len(extra):
        del attrs["ExtraSamples"]
    is_grey = str(attrs.get("photometric")).startswith("minis")
    return ["ExtraSamples", *["photometric"] * (not is_grey)]


def _stored(x: Expr) -> Metadata:
    """Return the metadata of the first file that `x` reads."""
    while x.children:
        x = x.children[0]
    assert isinstance(x, Leaf)
    source = x.source
    while source.members:
        source = source.members[0]
    return source.metadata


def _is_intact(x: Expr) -> bool:
    if not isinstance(x, Leaf) or x.source.members or "uncast" in x.metadata.encoding:
        return False
    old, new = axes_of(build.from_source(x.source)), axes_of(x)
    return all(
        (a.name, a.scale or 1, a.unit, a.labels) == (b.name, b.scale or 1, b.unit, b.labels)
        for a, b in zip(old, new, strict=False)
    ) and bool(x.source.metadata.attrs)


def _taken(x: Expr) -> dict[str, tuple[range, int]]:
    """Return by dimension the positions that a view takes of its files, and how many there are."""
    if isinstance(x, Concat):
        first, *others = map(_taken, x.children)
        along = (x.metadata.dims or [None] * x.ndim)[x.axis]
        return {d: p for d, p in first.items() if d != along and all(o.get(d) == p for o in others)}
    leaf = x.children[0] if isinstance(x, Affine) else x
    if not isinstance(leaf, Leaf):
        return {}
    if not isinstance(x, Affine):
        ranges = [range(n) for n in x.shape]
    else:
        ranges = [range(start, start + 1) for start in x.origin]
        used = [axis for axis, step in x.moves if step]
        for length, (axis, step) in zip(x.shape, x.moves, strict=True):
            if step:
                start = x.origin[axis]
                ranges[axis] = range(start, start + step * length * (used.count(axis) == 1), step)
    # A stack of files has its own axis first.
    dims = _stored(x).dims or ()
    found = zip(reversed(dims), reversed(ranges), reversed(leaf.shape), strict=False)
    return {dim: (own, n) for dim, own, n in found if dim and own and len(dims) <= leaf.ndim}

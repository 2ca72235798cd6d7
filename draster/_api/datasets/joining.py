"""The files that were opened, and joining one array of each along an axis."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import conventions
from draster._api.datasets.grid_mappings import mapping_name, stated_transform, with_map_axes
from draster._api.datasets.reconcile import Part, reconcile, require_same, same
from draster._api.datasets.tolerance import first_unequal
from draster._expr import build
from draster._expr.nodes import Expr, Leaf
from draster._regions.box import Box, Shape
from draster._storage.axis_attrs import with_axes_from_attrs, with_axes_of
from draster._storage.converted import ConvertedSource
from draster._storage.marks import marking_attrs
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source


class File(NamedTuple):
    label: str
    contents: Contents

    @property
    def variables(self) -> dict[str, Metadata]:
        found = dict.fromkeys(self.contents.arrays, Metadata())
        # An array that cannot be read fails when it is asked for, and not before.
        unreadable = contextlib.suppress(ValueError, TypeError)
        for name in found:
            with unreadable:
                found[name] = self.contents.arrays[name].metadata
        return found

    @property
    def names(self) -> list[str]:
        """The names of all its arrays, the unreadable ones included."""
        return [*self.contents.arrays, *self.contents.unreadable]

    def described(self, name: str) -> Source:
        """Return the array, with what its file says of it: default fills, and coordinates."""
        arrays, source = self.contents.arrays, self.contents.arrays[name]
        if not source.metadata.dims and not self.contents.encoding:
            return source
        facts: dict[str, Any] = dict(self.contents.encoding)
        if lines := conventions.coordinate_sources(arrays, name):
            facts["coordinates"] = lines
        metadata = source.metadata
        if mapping := mapping_name(arrays, name, metadata):
            shape = Part(self.label, source, metadata).shape
            metadata = with_axes_from_attrs(metadata, shape)
            metadata, facts["on_map"] = _on_map(metadata, arrays[mapping], lines), name
        if facts:
            source = copy.copy(source)
            source.metadata = dataclasses.replace(metadata, encoding={**metadata.encoding, **facts})
        return source

    def only(self, names: Sequence[str]) -> File:
        arrays = {name: self.contents.arrays[name] for name in names}
        groups = {
            path: attrs
            for path, attrs in self.contents.group_attrs.items()
            if not path or any(name.startswith(f"{path}/") for name in names)
        }
        kept = dataclasses.replace(self.contents, arrays=arrays, group_attrs=groups, unreadable={})
        return File(self.label, kept)


def _on_map(metadata: Metadata, mapping: Source, lines: dict[str, Source]) -> Metadata:
    def line(dim: str) -> np.ndarray | None:
        if dim not in lines or "scale_factor" in lines[dim].metadata.attrs:
            return None
        return read_box(lines[dim], Box.whole(lines[dim].shape))

    attrs = mapping.metadata.attrs
    return with_map_axes(metadata, attrs, stated_transform(attrs), line) or metadata


def listed(names: Any, most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more if names else "none"


def parts_of(files: Sequence[File], name: str) -> list[Part]:
    holders = [file for file in files if name in file.contents.arrays]
    parent = name
    if len(holders) > 1:
        parent = conventions.bounded_by(holders[0].variables).get(name, name)
    parts = []
    for file in holders:
        source = file.described(name)
        inherited = file.contents.arrays.get(parent, source).metadata.attrs
        parts.append(Part(file.label, source, source.metadata, inherited))
    return parts


def join_parts(name: str, parts: Sequence[Part], concat: int | str | None) -> Expr:
    """Concatenate along an axis or a dimension, or with None stack on a new first axis."""
    of = f" of {name!r}" if name else ""
    named = [part for part in parts if part.metadata.dims is not None]
    if named:
        require_same(named, f"the dimensions{of}", lambda part: part.metadata.dims)
    axis = None if concat is None else axis_number(parts[0], concat)
    if odd := shape_mismatch([part.shape for part in parts], axis):
        way_out = "they must have one shape" + " on every other axis" * (axis is not None)
        require_same([parts[0], parts[odd]], f"the shape{of}", lambda part: part.shape, way_out)
    joined = build.join(leaves_of(name, parts), axis or 0, stacked=axis is None)
    warn_of_places(parts, joined)
    return joined


def warn_of_places(parts: Sequence[Part], joined: Expr) -> None:
    """Warn if the parts lie on a map, and do not make one grid there."""

    def frames(metadata: Metadata) -> list[Any]:
        return [axis for axis in metadata.axes or () if axis.frame]

    first = next((part for part in parts if frames(part.metadata)), None)
    if first is None or "grid_mapping" in first.metadata.attrs:  # its coordinates are compared
        return
    if len(frames(joined.metadata)) < len(frames(first.metadata)):
        others = (part for part in parts if frames(part.metadata) != frames(first.metadata))
        warnings.warn(
            f"{first.label} and {next(others, parts[-1]).label} are scenes of different places, or "
            "on different grids, so the result has no georeferencing",
            stacklevel=2,
        )


def shape_mismatch(shapes: Sequence[Shape], axis: int | None) -> int:
    """Return the number of the first shape that differs on another axis than `axis`, or else 0."""
    rests = [[n if a != axis else None for a, n in enumerate(shape)] for shape in shapes]
    return next((number for number, rest in enumerate(rests) if rest != rests[0]), 0)


def leaves_of(name: str, parts: Sequence[Part]) -> list[Expr]:
    """Convert the parts to one dtype and one set of attributes. Each keeps its own axes."""
    leaves: list[Expr] = []
    for own, part in zip(parts, reconcile(name, parts), strict=True):
        mine, common = own.metadata, part.metadata
        if len(own.shape) != len(parts[0].shape):
            common = dataclasses.replace(
                common, dims=mine.dims, chunks=mine.chunks, shards=mine.shards, axes=mine.axes
            )
        source, metadata = _sharing(part.source, common), with_axes_of(mine, common, part.shape)
        if source.axes is None:
            leaves.append(Leaf(source, metadata))
        else:
            leaves.append(build.from_source(source).with_metadata(metadata))
    return leaves


def _sharing(source: Source, metadata: Metadata) -> Source:
    """Return `source` with shared attributes, so that a plan pickles only one copy of them."""
    source = copy.copy(source)
    if isinstance(source, ConvertedSource):
        source.metadata, source.inner = metadata, _sharing(source.inner, metadata)
    else:
        # Each file still says which of its own values are missing, and where they lie.
        own = marking_attrs(source.metadata)
        attrs = metadata.attrs if same(own, marking_attrs(metadata)) else own
        source.metadata = dataclasses.replace(source.metadata, attrs=attrs)
    return source


def axis_number(part: Part, concat: int | str) -> int:
    dims, rank = part.metadata.dims or (), len(part.shape)
    if isinstance(concat, str):
        if concat not in dims:
            raise ValueError(
                f"{part.label} has no dimension {concat!r} to join along; "
                f"it has {listed(filter(None, dims))}, or give an axis's number"
            )
        return dims.index(concat)
    if not -rank <= concat < rank:
        raise np.exceptions.AxisError(concat, rank, f"cannot join {part.label}")
    return concat % rank


def merged_group_attrs(files: Sequence[File]) -> dict[str, dict[str, Any]]:
    """Merge the groups' attributes. Where files differ, the first wins, or the widest dates."""
    merged: dict[str, dict[str, Any]] = {}
    for file in files:
        for path, attrs in file.contents.group_attrs.items():
            known = merged.setdefault(path, {})
            known |= {key: value for key, value in attrs.items() if key not in known}
            known |= conventions.wider_coverage(known, attrs)
    return merged


def kept_once(name: str, parts: Sequence[Part], way_out: str, *, rounded: bool = False) -> Expr:
    require_same(parts, f"the shape of {name!r}", lambda part: part.shape, way_out)
    require_same(parts, f"the dimensions of {name!r}", lambda part: part.metadata.dims, way_out)
    single = any(part.source.dtype == "f4" for part in parts)
    if odd := first_unequal(leaves_of(name, parts), rounded=rounded, single=single):
        raise ValueError(
            f"the values of {name!r} differ between {parts[0].label} and {parts[odd].label}; "
            f"{way_out}"
        )
    return build.from_source(parts[0].source)


def read_box(source: Source, box: Box) -> np.ndarray:
    out = np.empty(box.shape, source.dtype)
    if out.size:
        source.read(box, out)
    return out

"""Give each image of a new target its levels, and metadata that is true of them."""

from __future__ import annotations

import contextlib
import itertools
import operator
import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draster._api.storing import new_images, side_arrays
from draster._api.storing.axes import (
    Arrays,
    axes_of,
    warn_of_dropped,
    with_axes,
    with_axes_as_attrs,
    with_stated_axes,
)
from draster._api.storing.chunking import array_specs
from draster._api.storing.descriptions import with_true_descriptions
from draster._api.storing.maps import as_upright_images, with_current_places, with_grid_mappings
from draster._api.storing.pages import names_its_samples, only_image, page_levels
from draster._expr import build
from draster._expr.build import from_source
from draster._expr.downsampling import METHODS
from draster._expr.levels import levels_of, reads_lower_levels, stored_pyramid
from draster._expr.nodes import Expr, Leaf
from draster._expr.tree import sources
from draster._formats.ome import multiscales
from draster._formats.ome.collections import Groups, in_step
from draster._formats.ome.reader import annotated_image
from draster._formats.ome.versions import is_known, ome_of, with_dims, with_ome
from draster._formats.ome.xml import Image
from draster._formats.protocol import Format
from draster._regions.box import Shape
from draster._storage.axes import Axis
from draster._storage.converted import innermost
from draster._storage.pyramid import kinds_of, pyramid_of


@dataclass
class ImageOptions:
    """The arguments of `store` that bear on images. `chunks` and `shards` follow moved axes."""

    levels: Any
    downsample: str | None
    dims: Any
    pixel_size: Any
    channels: Any
    chunks: Any
    shards: Any
    memory: int | None

    def __post_init__(self) -> None:
        if self.levels is not None and self.levels != "auto":
            with contextlib.suppress(TypeError):
                self.levels = operator.index(self.levels)
            if not isinstance(self.levels, int) or self.levels < 1:
                raise ValueError(f"levels must be a number from 1 up, or 'auto': {self.levels!r}")
        if self.downsample not in (None, *METHODS):
            raise ValueError(f"downsample must be one of {', '.join(METHODS)}: {self.downsample!r}")

    @property
    def asks_for_levels(self) -> bool:
        return self.levels is not None or self.downsample is not None


def with_images(
    exprs: Arrays, groups: Mapping[str, Any], kind: Format, options: ImageOptions, *, may_add: bool
) -> tuple[Arrays, Groups]:
    """Return the arrays and groups to write. Raise `ValueError` if the options do not fit.

    With `may_add`, an array that lies on a map gets coordinates beside it.
    """
    groups, exprs = dict(groups), with_current_places(_with_described_axes(exprs, groups))
    if paged := kind.holds_levels and kind.one_array:
        exprs, groups = {"": only_image(exprs, kind.name)}, {}
    held = [path for path, _, present in _images(exprs, groups) if present]
    if options.asks_for_levels and not kind.holds_levels and not held:
        raise ValueError(f"a {kind.name} file has no levels; store the image as .ome.zarr")
    # Labels with no image, or an image deep in a plain group, are nothing that a viewer opens.
    is_whole = ome_of(groups.get("", {})) and any(annotated_image(path) is None for path in held)
    new = not is_whole if kind.only_images else options.asks_for_levels and not held
    if new:
        has_channels = options.channels is not None
        if options.dims is None:
            exprs = {
                n: new_images.with_usual_names(x, has_channels=has_channels and "labels/" not in n)
                for n, x in exprs.items()
            }
    exprs = with_stated_axes(exprs, options.dims, options.pixel_size, options.channels)
    warn_of_dropped(exprs)
    if kind.only_images and list(exprs) == [""]:
        exprs = {"": _in_lower_case(exprs[""], options)}
    if paged:
        x = exprs[""]
        if kind.only_images and names_its_samples(x):  # OME has names only for whole planes
            options.chunks = new_images.by_dimension(options.chunks, x)
            x = build.permute(x, [*range(x.ndim - 3), x.ndim - 1, x.ndim - 3, x.ndim - 2])
            warnings.warn("storing the channels before y and x, to keep their names", stacklevel=2)
        x = with_true_descriptions(x, keep_xml=kind.only_images)
        return page_levels(x, options.levels, options.downsample), groups
    if not new:
        exprs = with_grid_mappings(exprs, may_add=may_add and "chunks" in kind.options)
    else:
        exprs = as_upright_images(exprs)
    if kind.holds_levels and kind.folder_rules and (new or _is_opened_image(exprs)):
        exprs, groups = new_images.as_images(exprs, groups)
    target = _Target(dict(exprs), groups, kind, options, strict=new or kind.only_images)
    for path, paths, present in list(_images(exprs, groups)):
        target.update(path, paths, present)
    plain = {n: with_axes_as_attrs(x) for n, x in target.arrays.items() if n not in target.levels}
    arrays = target.arrays | _without_clashes(plain)
    if "chunks" in kind.options:  # the others hold no attributes of arrays
        arrays = {name: with_true_descriptions(x) for name, x in arrays.items()}
    return arrays, in_step(groups, target.images, target.lost) if any(groups.values()) else groups


def _in_lower_case(x: Expr, options: ImageOptions) -> Expr:
    """Spell tifffile's TCZYX as OME-Zarr's readers expect them, in the options too."""
    dims = x.metadata.dims or ()
    new: dict[Any, str] = {d: d.lower() for d in "TCZYXS" if d in dims and d.lower() not in dims}
    options.chunks, options.shards = (
        {new.get(key, key): n for key, n in one.items()} if isinstance(one, Mapping) else one
        for one in (options.chunks, options.shards)
    )
    axes = [replace(axis, name=new.get(axis.name, axis.name)) for axis in axes_of(x)]
    return with_axes(x, axes) if new else x


def _without_clashes(exprs: Arrays) -> Arrays:
    """Unname the axes that only their image named, if a name would have several lengths."""
    named = {name: x for name, x in exprs.items() if x.metadata.encoding.get("inferred_dims")}
    pairs = {pair for x in named.values() for pair in zip(x.metadata.dims or (), x.shape)}  # noqa: B905
    if len(pairs) == len(dict(pairs)):
        return exprs
    return exprs | {n: x.with_metadata(replace(x.metadata, dims=None)) for n, x in named.items()}


def _images(exprs: Arrays, groups: Mapping[str, Any]) -> Iterator[tuple[str, list[str], Arrays]]:
    """Yield each image's path, those of its levels, and the levels that are there, by path."""
    for path in sorted(groups):  # an image comes before its labels
        if paths := multiscales.level_paths(ome_of(groups[path], path)):
            names = {level: posixpath.join(path, level) for level in paths}
            yield path, paths, {p: exprs[name] for p, name in names.items() if name in exprs}


def _described(attrs: Any, levels: Arrays) -> dict[str, tuple[Axis, ...]] | None:
    """Return the axes that a group states for arrays of these shapes."""
    with contextlib.suppress(ValueError):
        if levels and is_known(attrs):
            return multiscales.read_axes(ome_of(attrs), {p: x.shape for p, x in levels.items()})
    return None


def _with_described_axes(exprs: Arrays, groups: Mapping[str, Any]) -> Arrays:
    """Give another library's arrays the axes that their group states."""
    exprs = dict(exprs)
    for path, _, present in _images(exprs, groups):
        bare = [p for p, x in present.items() if not x.metadata.axes and not pyramid_of(x.metadata)]
        if not bare or not (described := _described(groups[path], present)):
            continue
        (full, *_), (axes, *_) = present.values(), described.values()
        fits = all(
            abs(n * (a.scale or 1) / (b.scale or 1) - m) <= abs((a.scale or 1) / (b.scale or 1))
            for p, x in present.items()
            for a, b, n, m in zip(described[p], axes, x.shape, full.shape, strict=True)
        )
        if not fits:
            warnings.warn(
                f"leaving out the scales of {_title(path)}: its shape is new", stacklevel=2
            )
        for p in bare:
            own = [
                a if fits else Axis(a.name, kind=a.kind, factors=a.factors) for a in described[p]
            ]
            exprs[posixpath.join(path, p)] = with_axes(present[p], own)
    return exprs


def _is_opened_image(exprs: Arrays) -> bool:
    """Tell whether a lone array was opened as an image, and can still be one."""
    if list(exprs) != [""] or not exprs[""].metadata.encoding.get("opened_as_image"):
        return False
    if problem := _why_no_image(exprs[""]):
        warnings.warn(f"storing a plain array and not OME-Zarr: {problem}", stacklevel=2)
    return not problem


def _why_no_image(x: Expr) -> str | None:
    problem = multiscales.why_no_image(axes := axes_of(x))
    if not problem and multiscales.image_order(axes) != list(range(x.ndim)):
        return "time and channels must come before the axes of space"
    return problem


def _title(path: str) -> str:
    return f"the image {path!r}" if path else "the image"


def _levels(x: Expr, options: ImageOptions) -> list[Expr]:
    def chunks() -> Shape:
        return array_specs({"": x}, options.chunks, options.shards, options.memory)[""].chunks

    found = levels_of(x, options.levels, options.downsample, chunks)
    if len(found) > 1 and found[-1].shape == found[-2].shape and stored_pyramid(found[-1]) is None:
        most = len({level.shape for level in found})
        raise ValueError(f"an image of shape {x.shape} has at most {most} levels, not {len(found)}")
    return found


def _label_levels(x: Expr, image: Sequence[Expr], method: str | None) -> list[Expr]:
    """Return as many levels as the image has, each coarser by the same factors."""
    scales = [{axis.name: axis.scale or 1 for axis in axes_of(level)} for level in image]
    factors = {
        dim: tuple([max(1, round(b[dim] / a[dim])) for a, b in itertools.pairwise(scales)])
        for dim in scales[0]
    }
    old = axes_of(x)
    new = [replace(a, factors=factors.get(a.name)) if a.kind == "space" else a for a in old]
    method = None if method == "mean" else method
    pairs = zip(old, new, strict=True)
    agree = all((a.factors or ())[: len(image) - 1] == (b.factors or ()) for a, b in pairs)
    if not method and not (agree and pyramid_of(x.metadata)):
        method = "mode"
    return levels_of(with_axes(x, new), len(image), method, tuple)


class _Target:
    """Updates `arrays` and `groups`, one image after another."""

    def __init__(
        self, arrays: Arrays, groups: Groups, kind: Format, options: ImageOptions, *, strict: bool
    ) -> None:
        self.arrays, self.groups, self.kind, self.options = arrays, groups, kind, options
        self.strict = strict  # each image must be valid
        self.levels: set[str] = set()  # the arrays whose axes a group describes
        self.images: dict[str, Image] = {}
        self.lost: set[str] = set()
        self._counts: dict[str | None, int] = {}  # of the levels, where they are not the source's

    def update(self, path: str, paths: list[str], present: Arrays) -> None:
        if not present:
            self._drop(path, "none of its arrays is stored")
            return
        full = first = next(iter(present.values()))
        if not first.metadata.axes and not first.metadata.encoding.get("new_image"):
            if not all(isinstance(x, Leaf) and not x.source.members for x in present.values()):
                self._drop(path, "it cannot be kept true")
            return
        if self.strict:
            full = new_images.in_image_order(first, _title(path))
            if full is not first:
                self.options.chunks = new_images.by_dimension(self.options.chunks, first)
                self.options.shards = new_images.by_dimension(self.options.shards, first)
        problem, levels = _why_no_image(full), present
        if multiscales.why_no_image(axes_of(full)):
            levels = {next(iter(present)): full}
            problem = (
                f"{problem}; its lower levels are left out too" if present != levels else problem
            )
        elif full is not first or not self._holds(path, present):
            found = self._new_levels(path, new_images.as_image(full))
            self._counts[path] = len(found)
            start = paths.index(next(iter(present)))
            levels = dict(zip(_level_names(paths[start:]), found, strict=False))
        elif annotated_image(path) is None and list(present) != paths:
            self._counts[path] = len(present)
        self._replace(path, present, levels)
        if levels is not present:
            old, new = ({posixpath.join(path, p): x[p] for p in x} for x in (present, levels))
            side_arrays.update_coordinates(self.arrays, old, new)
        if _has_moved(full):
            side_arrays.drop_tables(self.arrays, self.groups, path)
        if problem:
            self._drop(path, problem)
        else:
            self._describe(path, levels, changed=not _is_intact(full))

    def _holds(self, path: str, present: Arrays) -> bool:
        """Tell whether the levels that are there can be stored as they are."""
        full, *lower = present.values()
        if self.options.asks_for_levels or full.metadata.encoding.get("new_image"):
            return False
        if (count := self._counts.get(annotated_image(path))) not in (None, len(present)):
            return False
        if not lower:
            return not self.strict or count is not None
        if any(x.metadata.dims != full.metadata.dims for x in lower):
            return False
        return _is_intact(full) or not any(map(reads_lower_levels, lower))

    def _new_levels(self, path: str, full: Expr) -> list[Expr]:
        image = annotated_image(path)
        if image in self.images:
            paths = multiscales.level_paths(ome_of(self.groups[image]))
            theirs = [self.arrays[posixpath.join(image, level)] for level in paths]
            return _label_levels(full, theirs, self.options.downsample)
        return _levels(full, self.options)

    def _replace(self, path: str, old: Arrays, new: Arrays) -> None:
        for level in old.keys() - new.keys():
            del self.arrays[posixpath.join(path, level)]
        for level, x in new.items():
            if (name := posixpath.join(path, level)) in self.arrays and level not in old:
                raise ValueError(f"a level of {_title(path)} would replace the array {name!r}")
            self.arrays[name] = x

    def _drop(self, path: str, why: str) -> None:
        warnings.warn(f"leaving out the OME metadata of {_title(path)}: {why}", stacklevel=2)
        self.groups[path] = with_ome(self.groups[path], path, {})
        self.lost.add(path)

    def _describe(self, path: str, levels: Arrays, *, changed: bool) -> None:
        ome = ome_of(attrs := self.groups[path], path)
        full, (entry, *others) = next(iter(levels.values())), ome["multiscales"]
        axes = {level: axes_of(x) for level, x in levels.items()}
        methods = [m for x in levels.values() if (m := x.metadata.encoding.get("downsampled"))]
        stated = _described(attrs, levels) if list(levels) == multiscales.level_paths(ome) else None
        current = all("coordinateTransformations" in one for one in entry["datasets"])
        if methods or not current or not stated or _positions(stated) != _positions(axes):
            entry = multiscales.multiscales(entry, axes, next(iter(methods), None))
        if others and (changed or entry is not ome["multiscales"][0]):
            warnings.warn(
                f"leaving out all but the first multiscales of {_title(path)}", stacklevel=2
            )
            others = []
        ome["multiscales"] = [entry, *others]
        if changed:
            _update_channels(ome, full, path)
        self.groups[path] = with_ome(attrs, path, ome)
        self.images[path] = Image(axes_of(full), full.shape, full.dtype, changed)
        if self.kind.folder_rules:
            self.levels.update(posixpath.join(path, level) for level in levels)
        for level in levels if changed else ():
            if (holder := posixpath.dirname(posixpath.join(path, level))) in self.groups:
                self.groups[holder] = with_dims(self.groups[holder], full.metadata.dims or ())


def _update_channels(ome: dict[str, Any], full: Expr, path: str) -> None:
    old, axes = ome.pop("omero", None), axes_of(full)
    if new := multiscales.omero(old, axes, full.dtype):
        ome["omero"] = new
    elif isinstance(old, Mapping):
        if "channel" not in kinds_of(axes) and len(old.get("channels") or ()) == 1:
            ome["omero"] = multiscales.without_default_planes(old)
        else:
            what = f"the names and colours of the channels of {_title(path)}"
            warnings.warn(f"leaving out {what}: no axis holds them now", stacklevel=2)


def _positions(levels: Mapping[str, Sequence[Axis]]) -> list[Any]:
    return [[(a.name, a.unit, a.scale, a.offset or 0) for a in axes] for axes in levels.values()]


def _is_intact(x: Expr) -> bool:
    """Tell whether `x` is a stored level, with the axes that it was stored with."""
    if not isinstance(x, Leaf) or not stored_pyramid(x):
        return False
    return axes_of(x) == x.source.metadata.named_axes(x.ndim)


def _has_moved(x: Expr) -> bool:
    """Tell whether `x` covers other places and times than the images that it comes from."""

    def extent(y: Expr) -> list[Any]:
        pairs = zip(axes_of(y), y.shape, strict=True)
        return [(a.name, a.scale, a.offset or 0, n) for a, n in pairs if a.kind != "channel"]

    stored = [from_source(s) for s in map(innermost, sources(x)) if pyramid_of(s.metadata)]
    return any(extent(image) != extent(x) for image in stored)


def _level_names(known: Sequence[str]) -> Iterator[str]:
    """Yield the source's names, and then more in their style."""
    yield from known
    found = re.fullmatch(r"(.*?)(\d+)(\D*)", known[-1])
    start, number, end = found.groups() if found else ("", len(known) - 1, "")
    more = (f"{start}{later}{end}" for later in itertools.count(int(number) + 1))
    yield from (name for name in more if name not in known)

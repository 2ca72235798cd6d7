"""Give the arrays of a Zarr store the axes and levels that its OME metadata states."""

from __future__ import annotations

import posixpath
import warnings
from collections.abc import Mapping
from dataclasses import replace

from draster._formats.ome.multiscales import Axes, level_paths, read_axes
from draster._formats.ome.versions import LAYOUT, XML, XML_GROUP, Attrs, is_known, ome_of
from draster._io.folder import Folder
from draster._limits import MAX_HEADER_BYTES
from draster._storage.pyramid import Level, Pyramid, Step
from draster._storage.source import Contents, Source

_METHODS = {"mode": "mode", "nearest": "nearest", "stride": "nearest"}


def with_images(contents: Contents, folder: Folder) -> Contents:
    groups = dict(contents.group_attrs)
    images: dict[str, str] = {}
    for path, attrs in sorted(contents.group_attrs.items()):  # images come before their labels
        ome = ome_of(attrs, path)
        if LAYOUT in ome and (xml := _read_xml(folder.child(path))) is not None:
            holder = posixpath.join(path, XML_GROUP)
            groups[holder] = {**groups.get(holder, {}), XML: xml}
        names = {level: posixpath.join(path, level) for level in level_paths(ome)}
        levels = {p: contents.arrays[name] for p, name in names.items() if name in contents.arrays}
        if levels and is_known(attrs):
            image = annotated_image(path)
            parent = contents.arrays[images[image]] if image in images else None
            if _describe_levels(folder, path, attrs, levels, parent):
                images[path] = names[next(iter(levels))]
    if not images:
        return replace(contents, group_attrs=groups)
    if len(pictures := [path for path in images if annotated_image(path) is None]) == 1:
        images.setdefault("", images[pictures[0]])
    return replace(contents, format="OME-Zarr", group_attrs=groups, images=images)


def has_levels(attrs: Attrs) -> bool:
    """Tell whether a group is an image with several levels, or lists images that may have them."""
    ome = ome_of(attrs)
    return len(level_paths(ome)) > 1 or not {"plate", "well", LAYOUT}.isdisjoint(ome)


def channel_axis(attrs: Attrs) -> int | None:
    """Return the number of the axis whose channels an image lists, if it lists any."""
    match ome_of(attrs):
        case {"omero": {"channels": [_, *_]}, "multiscales": [{"axes": list(axes)}, *_]}:
            kinds = [isinstance(axis, Mapping) and axis.get("type") for axis in axes]
            return kinds.index("channel") if "channel" in kinds else None
    return None


def named_members(path: str, attrs: Attrs) -> list[str]:
    """Return the paths of what a group's metadata says lies, or may lie, below or beside it."""
    ome = ome_of(attrs, path)
    parent, name = posixpath.split(path)
    names = [*level_paths(ome), *(ome.get("labels") or ())]
    for key, listed in (("plate", "wells"), ("well", "images")):
        names += [one["path"] for one in ome.get(key, {}).get(listed, ())]
    names += ["labels"] * ("multiscales" in ome) + [XML_GROUP, "0"] * (LAYOUT in ome)
    names += [name.rpartition("/")[0] for name in names if "/" in name]
    beside = list(ome.get("series") or ())
    if "multiscales" in ome and name.isdecimal():  # the images of a series may be only numbered
        beside.append(str(int(name) + 1))
    return [posixpath.join(path, n) for n in names] + [posixpath.join(parent, n) for n in beside]


def annotated_image(path: str) -> str | None:
    """Return the path of the image whose labels are at `path`, or None if they are no labels."""
    image, found, _ = f"/{path}".rpartition("/labels/")
    return image[1:] if found else None


def describe_level(image: Folder, attrs: Attrs, name: str, source: Source) -> None:
    """Set the metadata of a level that is opened without the others."""
    if _describe_levels(image, "", attrs, {name: source}, None):
        axes = source.metadata.named_axes(len(source.shape))
        source.metadata = source.metadata.with_axes([replace(a, factors=None) for a in axes])


def _describe_levels(
    folder: Folder, path: str, attrs: Attrs, levels: Mapping[str, Source], parent: Source | None
) -> bool:
    """Set the metadata of the levels of the image at `path`. Return False if it makes no sense."""
    ome = ome_of(attrs, path)
    shapes = {name: source.shape for name, source in levels.items()}
    shapes |= {n: tuple([s.shape[a] for a in s.axes]) for n, s in levels.items() if s.axes}
    try:
        axes = read_axes(ome, shapes, folder.locate(path))
    except ValueError as error:
        warnings.warn(f"{folder.locate(path)} is read as plain Zarr: {error}", stacklevel=2)
        return False
    method = _METHODS.get(str(ome["multiscales"][0].get("type")))
    if "image-label" in ome or annotated_image(path) is not None:
        method = method or "mode"
    full = next(iter(axes.values()))
    annotated = {}
    if parent is not None:
        own = {axis.name: axis.scale or 1 for axis in full}
        theirs = parent.metadata.named_axes(len(parent.shape))
        for axis, number in zip(theirs, parent.axes or range(len(theirs)), strict=True):
            if axis.name in own:
                annotated[str(axis.name)] = parent.shape[number], own[axis.name] / (axis.scale or 1)
    for index, (name, source) in enumerate(levels.items()):
        coarser = [
            Level(posixpath.join(path, other), levels[other], _steps(axes[name], axes[other]))
            for other in list(levels)[index + 1 :]
        ]
        old = source.metadata
        facts = {
            "pyramid": Pyramid(index, tuple(coarser), method, {} if index else annotated, attrs),
            "inferred_dims": old.dims is None,
        }
        source.metadata = replace(old, encoding={**old.encoding, **facts})
        source.metadata = source.metadata.with_axes(axes[name])
    return True


def _steps(fine: Axes, coarse: Axes) -> tuple[Step, ...]:
    steps = []
    for a, b in zip(fine, coarse, strict=True):
        ratio = (b.scale or 1) / (a.scale or 1)
        shift = ((b.offset or 0) - (a.offset or 0)) / (a.scale or 1)
        steps.append(Step(round(ratio, 12), round(shift, 9)))
    return tuple(steps)


def _read_xml(folder: Folder) -> str | None:
    key = f"{XML_GROUP}/{XML}"
    if (stat := folder.stat(key)) is None:
        return None
    if stat.size_bytes > MAX_HEADER_BYTES:
        warnings.warn(f"leaving out {folder.locate(key)}, which is too large", stacklevel=2)
        return None
    return bytes(folder.read(key) or b"").decode("utf-8", "surrogateescape")

"""Build the lower resolutions of an image: from the stored ones if possible, else anew."""

from __future__ import annotations

import dataclasses
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence

from draster._expr import build
from draster._expr.downsampling import downsample
from draster._expr.nodes import Affine, Concat, Expr, Leaf, Move, Take
from draster._expr.tree import sources
from draster._regions.box import Shape
from draster._storage import axes
from draster._storage.converted import ConvertedSource
from draster._storage.joined import JoinedSource
from draster._storage.marks import MARKING_ATTRS
from draster._storage.pyramid import Pyramid, Step, kinds_of, pyramid_of
from draster._storage.source import Source
from draster._storage.units import find_unit

_MAX_HEIGHT = 16  # of an expression that is searched for stored levels
_VALUE_ATTRS = (*MARKING_ATTRS, "scale_factor", "add_offset", "units")

Stepped = tuple[Expr, tuple[Step, ...]]


def levels_of(
    image: Expr, levels: int | str | None, method: str | None, chunks: Callable[[], Shape]
) -> list[Expr]:
    """Return `image`, whose axes of space have scales, and its lower resolutions.

    `levels` is their number, "auto" to stop at about one of `chunks()`, or None for the source's.
    A `method` has them all built anew.
    """
    stated = [axis.factors for axis in image.metadata.axes or () if axis.factors is not None]
    count = 1 + max(map(len, stated)) if levels is None and stated else levels
    cell = None if isinstance(count, int) else chunks()
    copying, found = method is None and cell is None, [image]
    method = method or usual_method(image)
    while len(found) != count and not (cell and _fits(found[-1], cell)):
        finer, number = found[-1], len(found) - 1
        if copying and (copied := _copied(image, number)):
            found.append(copied)
            continue
        copying = False
        factors = _stated_factors(finer, number) if cell is None else None
        factors = factors or _halving(finer)
        if max(factors) == 1 and not isinstance(levels, int):
            break
        found.append(_rebuilt(finer, factors, method))
    return found


def usual_method(image: Expr, default: str = "mean") -> str:
    """Return the source's method. A palette takes no mean, which would be a third colour."""
    if (pyramid := pyramid_of(image.metadata)) and pyramid.method:
        return pyramid.method
    return "nearest" if "colormap" in image.metadata.attrs else default


def coarser_names(arrays: Mapping[str, Expr]) -> set[str]:
    """Return the arrays that follow others when stored: lower levels, and their coordinates."""
    pyramids = filter(None, [pyramid_of(x.metadata) for x in arrays.values()])
    names = {level.name for pyramid in pyramids for level in pyramid.coarser}
    names = {name for name in names if name in arrays and reads_lower_levels(arrays[name])}
    homes = {posixpath.dirname(n) for n in arrays.keys() - names if pyramid_of(arrays[n].metadata)}
    apart = [name for name in names if posixpath.dirname(name) not in homes]
    return names.union(*[coordinates_beside(arrays, name) for name in apart])


def coordinates_beside(arrays: Mapping[str, Expr], level: str) -> list[str]:
    """Return the single values in a level's group, and the arrays named after their one axis."""
    holder = posixpath.dirname(level)
    return [
        name
        for name, x in arrays.items()
        if x.ndim < 2
        and posixpath.dirname(name) == holder
        and (not x.ndim or x.metadata.dims == (posixpath.basename(name),))
    ]


def stored_pyramid(expr: Expr) -> Pyramid | None:
    """Return its place in a pyramid, if `expr` is a stored level just as it is."""
    if not isinstance(expr, Leaf) or isinstance(expr.source, ConvertedSource | JoinedSource):
        return None
    return pyramid_of(expr.source.metadata)


def reads_lower_levels(expr: Expr) -> bool:
    """Tell whether all the values come from stored levels below the full resolution."""

    def stored(source: Source) -> Iterator[Source]:
        inner = [source.inner] if isinstance(source, ConvertedSource) else source.members
        return (one for member in inner for one in stored(member)) if inner else iter([source])

    found = [pyramid_of(one.metadata) for s in sources(expr) for one in stored(s) if one.shape]
    return bool(found) and all(pyramid and pyramid.index for pyramid in found)


def _space(x: Expr) -> list[int]:
    return [a for a, kind in enumerate(kinds_of(x.metadata.named_axes(x.ndim))) if kind == "space"]


def _fits(x: Expr, chunks: Shape) -> bool:
    """Tell whether a level is about one chunk. Where chunks are planes, one plane counts."""
    pairs = [(x.shape[a], chunks[a]) for a in _space(x) if chunks[a] > 1]
    return all(n <= c for n, c in pairs) or math.prod([n / c for n, c in pairs]) <= 0.5


def _stated_factors(x: Expr, number: int) -> Shape | None:
    stated = [(axis.factors or ())[number:] for axis in x.metadata.named_axes(x.ndim)]
    factors = tuple([f[0] if f and n > 1 else 1 for f, n in zip(stated, x.shape, strict=True)])
    return factors if max(factors) > 1 else None


def _halving(x: Expr) -> Shape:
    """Halve the finest axes of space, and each that would otherwise be left the finer by more."""
    named = x.metadata.named_axes(x.ndim)
    space = {a: named[a] for a in _space(x) if x.shape[a] > 1}
    # Beside axes with a unit, one without is of unknown size, and is halved with the finest.
    known = {a: axis for a, axis in space.items() if axis.unit} or space
    sizes = {
        a: abs(axis.scale or 1) * (unit.size if (unit := find_unit(axis.unit)) else 1)
        for a, axis in known.items()
    }
    limit = math.sqrt(2) * min(sizes.values(), default=1)
    return tuple([2 if a in space and sizes.get(a, 0) < limit else 1 for a in range(x.ndim)])


def _rebuilt(finer: Expr, factors: Shape, method: str) -> Expr:
    level, old = downsample(finer, factors, method), finer.metadata
    metadata = dataclasses.replace(
        level.metadata,
        attrs={key: value for key, value in old.attrs.items() if key in _VALUE_ATTRS},
        encoding={**old.encoding, "downsampled": method},
    )
    pairs = zip(old.named_axes(finer.ndim), factors, strict=True)
    new = [axes.downsampled(axis, f, centred=method != "nearest") for axis, f in pairs]
    return level.with_metadata(metadata.with_axes(new))


def _copied(image: Expr, number: int) -> Expr | None:
    found = _stored(image, number) if image.height <= _MAX_HEIGHT else None
    if found is None or not found[0].size:
        return None
    (level, steps), old = found, image.metadata
    pairs = zip(old.named_axes(image.ndim), steps, strict=True)
    new = [axis if axis.scale is None else axes.moved(axis, s.shift, s.ratio) for axis, s in pairs]
    metadata = dataclasses.replace(
        level.metadata, encoding=old.encoding, opened_files=old.opened_files
    )
    return level.with_metadata(metadata.with_axes(new))


def _stored(node: Expr, number: int) -> Stepped | None:
    """Do to the sources' lower level what `node` does to them, if it cuts none of its elements."""
    if isinstance(node, Leaf) and isinstance(joined := node.source, JoinedSource):
        return _joined([Leaf(s, s.metadata) for s in joined.members], 0, joined.stacked, number)
    if isinstance(node, Concat):
        return _joined(node.children, node.axis, node.stacked, number)
    if (pyramid := stored_pyramid(node)) and number < len(pyramid.coarser):
        _, source, steps = pyramid.coarser[number]
        return build.from_source(source), steps
    if not isinstance(node, Affine | Take) or not (below := _stored(node.children[0], number)):
        return None
    if isinstance(node, Affine):
        return _viewed(node, *below)
    (level, steps), indexed = below, node.indices.shape[1]
    if level.shape[:indexed] != node.children[0].shape[:indexed]:
        return None
    kept = build.viewed(
        level.metadata,
        (node.shape[0], *level.shape[indexed:]),
        [Move(a, 1) for a in (0, *range(indexed, level.ndim))],
    )
    return Take(level, node.indices, kept), (Step(), *steps[indexed:])


def _viewed(node: Affine, level: Expr, steps: tuple[Step, ...]) -> Stepped | None:
    shape, origin = list(node.shape), list(node.origin)
    result = [Step()] * node.ndim
    for axis, (fine, coarse) in enumerate(zip(node.children[0].shape, level.shape, strict=True)):
        if fine == coarse and (fine == 1 or steps[axis] == Step()):
            continue
        users = [a for a, move in enumerate(node.moves) if move.step and move.axis == axis]
        if len(users) != 1 or node.moves[users[0]].step != 1:
            return None
        (own,), ratio = users, steps[axis].ratio
        start, stop = origin[axis], origin[axis] + shape[own]
        if stop - start < fine and (ratio < 2 or ratio % 1 or start % ratio):
            return None
        if stop < fine and (stop % ratio or stop > coarse * ratio):
            return None
        origin[axis] = int(start // ratio)
        shape[own] = max(0, (int(stop // ratio) if stop < fine else coarse) - origin[axis])
        result[own] = steps[axis]
    return build.view(level, tuple(shape), tuple(origin), node.moves), tuple(result)


def _joined(parts: Sequence[Expr], axis: int, stacked: bool, number: int) -> Stepped | None:
    found = [below for part in parts if (below := _stored(part, number))]
    levels = [level for level, _ in found]
    others = {(x.dtype, x.shape[:axis], x.shape[axis + (not stacked) :]) for x in levels}
    if len(found) < len(parts) or len({steps for _, steps in found}) > 1 or len(others) > 1:
        return None
    steps = found[0][1]
    if stacked:
        steps = (*steps[:axis], Step(), *steps[axis:])
    else:
        pairs = zip(parts[:-1], levels, strict=False)
        if any(part.shape[axis] != level.shape[axis] * steps[axis].ratio for part, level in pairs):
            return None
    return build.join(levels, axis, stacked=stacked), steps

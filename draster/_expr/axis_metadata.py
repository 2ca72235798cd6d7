"""Update the scales, offsets and labels of axes as expressions move the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from draster._expr.nodes import AxisGroup, Expr, Move
from draster._regions.box import Shape
from draster._storage import axes
from draster._storage.axes import BLANK, Axis
from draster._storage.metadata import Metadata


def viewed(
    old: Metadata, new: Metadata, shape: Shape, origin: Shape | None, moves: Sequence[Move]
) -> Metadata:
    """Give `new` the axes of a view of `old`. With no origin, the positions are not known."""
    if old.axes is None:
        return new
    used = [axis for axis, step in moves if step]
    result, changes = [], []
    for length, (number, step) in zip(shape, moves, strict=True):
        if not step:
            result.append(BLANK)
            continue
        axis = old.axes[number]
        if origin is None:
            result.append(Axis(kind=axis.kind))
        elif used.count(number) == 1:
            result.append(axes.sliced(axis, origin[number], step, length))
        else:  # a split or a window, whose parts share one position
            result.append(axes.sliced(axes.unplaced(axis), 0, step, length))
        changes.append((old.name_of(number), axis, result[-1]))
    return new.with_changed_axes(result, changes)


def merged(old: Metadata, new: Metadata, shape: Shape, groups: Sequence[AxisGroup]) -> Metadata:
    """Give `new` one axis for each group of the axes of `old`."""
    if old.axes is None:
        return new
    result, changes = [], []
    for group, _ in groups:
        result.append(axes.merged([old.axes[a] for a in group], [shape[a] for a in group]))
        changes += [(old.name_of(a), old.axes[a], result[-1]) for a in group]
    return new.with_changed_axes(result, changes)


def joined(new: Metadata, children: Sequence[Expr], along: int, *, stacked: bool) -> Metadata:
    """Give `new` the axes that are true of all the children."""
    stated = [child.metadata.axes for child in children]
    if not any(stated):
        return new
    result, changes = [], []
    for number in range(children[0].ndim):
        parts = [own[number] if own else BLANK for own in stated]
        if number == along and not stacked:
            result.append(axes.concatenated(parts, [child.shape[along] for child in children]))
        else:
            result.append(axes.shared(parts))
        name = new.name_of(number + (stacked and number >= along))
        changes += [(name, part, result[-1]) for part in {id(p): p for p in parts}.values()]
    if stacked:
        result.insert(along, BLANK)
    earlier = [note for child in children for note in child.metadata.dropped]
    return new.with_changed_axes(result, changes, earlier)


def changed(metadata: Metadata, change: Callable[[int, Axis], Axis]) -> Metadata:
    """Replace each axis by `change(number, axis)`."""
    old = metadata.axes or ()
    new = [change(number, axis) for number, axis in enumerate(old)]
    changes = [(metadata.name_of(number), old[number], axis) for number, axis in enumerate(new)]
    return metadata.with_changed_axes(new, changes) if old else metadata


def downsampled(metadata: Metadata, factors: Sequence[int], method: str) -> Metadata:
    """Rescale the axes. A block lies at its centre, or for "nearest" at its first element."""
    centred = method != "nearest"
    return changed(metadata, lambda a, axis: axes.downsampled(axis, factors[a], centred=centred))


def repeated(metadata: Metadata, counts: dict[int, int], *, each: bool) -> Metadata:
    """Repeat each element in place, or else the whole axis."""

    def change(number: int, axis: Axis) -> Axis:
        if (count := counts.get(number, 1)) == 1:
            return axis
        if axis.labels is not None:
            n = len(axis.labels)
            return axes.picked(axis, [i // count if each else i % n for i in range(n * count)])
        return axes.downsampled(axis, 1 / count) if each and count else axes.unplaced(axis)

    return changed(metadata, change)

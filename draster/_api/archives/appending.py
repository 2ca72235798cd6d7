"""Plan an append: find which steps the archive holds, check those, and add the rest."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._api.archives import matching, times
from draster._api.archives.axes import appended_attrs
from draster._api.archives.incoming import (
    SMALL_BYTES,
    Incoming,
    is_letters,
    outputs_for,
    repeated,
    with_width,
)
from draster._api.archives.steps import Steps, find_steps
from draster._api.datasets import conventions, time_units
from draster._api.datasets.reconcile import same
from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr
from draster._formats.in_place import LAST_APPEND
from draster._regions.box import Box

if TYPE_CHECKING:
    from draster._formats.in_place import InPlaceWriter
    from draster.scheduling.planning.passes import Output

_STALE_ATTRS = ("actual_range",)


def axes_along(
    append: Any, variables: conventions.Variables, ranks: dict[str, int]
) -> dict[str, int]:
    """Return the axis of each array that lies along a dimension, or along an axis by number."""
    if isinstance(append, bool) or not isinstance(append, str | int | np.integer):
        raise TypeError(f"append takes a dimension's name or an axis's number, not {append!r}")
    if not isinstance(append, str):
        dims = conventions.main_dims(variables, ranks, "append") or ()
        if not -len(dims) <= append < len(dims):
            found = {name: int(append) % n for name, n in ranks.items() if -n <= append < n}
            if not found:
                raise ValueError(f"append names the axis {append}, which the target lacks")
            return found
        append = dims[append]
    dim = conventions.dimension_of(variables, append)
    found = {name: m.dims.index(dim) for name, m in variables.items() if m.dims and dim in m.dims}
    if not found:
        named = dict.fromkeys(d for m in variables.values() for d in m.dims or () if d)
        known = (
            f"it has {', '.join(named)}" if named else "its axes have no names, so give a number"
        )
        raise ValueError(f"append names the dimension {append!r}, which the target lacks; {known}")
    return found


class Append:
    """Raises `ValueError` for new data that does not suit the archive. It writes nothing."""

    def __init__(self, new: Incoming, append: Any, overwrite: bool) -> None:
        self.new, self.store, self.overwrite = new, new.store, overwrite
        ranks = {name: len(x.shape) for name, x in self.store.arrays.items()}
        self.axes = axes_along(append, new.targets, ranks)
        name, axis = next(iter(self.axes.items()))
        self.dim = (new.targets[name].dims or [None] * ranks[name])[axis]
        self.along = self.dim or f"axis {axis}"
        if self.store.channel_axis() in self.axes.values():
            raise ValueError(
                "appending would leave the image's list of channels out of date: "
                "join the images into a new one (--concat)"
            )
        self._check_variables()
        self.length = self._one_length({n: self.store.arrays[n].shape for n in self.axes}, "target")
        self.index = new.index(self.dim)
        # As they are to be, but for their length.
        self.shapes = {name: x.shape for name, x in self.store.arrays.items()}
        self._spread_scalars()
        self._check_shapes()

    def outputs(self, writer: InPlaceWriter, origin: Callable[[], str | None]) -> list[Output]:
        """`origin` tells the files that the new data comes from."""
        new, index = self.new, self.index
        count = self._one_length({name: new.exprs[name].shape for name in self.axes}, "new data")
        steps = find_steps(new, index, self.length, count)
        stored, rewritten = self._stored(index)
        files = origin() if index is None else None
        if index is None and self._was_appended(writer, stored, rewritten, count, files):
            steps = Steps(np.arange(self.length - count, self.length), 0, str)
        writer.attrs = conventions.wider_coverage(self.store.attrs, new.group_attrs.get("", {}))
        note = {LAST_APPEND: files} if files and files != self.store.attrs.get(LAST_APPEND) else {}
        if self.store.is_group:
            writer.attrs, note = {**writer.attrs, **note}, {}
        length, outputs = self.length + steps.added, []
        for name in sorted(self.axes, key=lambda name: name == index):
            axis, expr = self.axes[name], stored[name]
            old = rewritten.get(name)
            taken = steps.positions >= self.length
            if name != index:
                taken |= self._replaced(name, expr, steps, old)
            if old is not None:
                patch = self._patch(name, expr, steps.positions, taken, old)
                pieces = (
                    [build.narrow(old, axis, range(patch[0].start[axis])), patch[1]]
                    if patch
                    else [old]
                )
                if patch and patch[0].stop[axis] < self.length:
                    pieces.append(build.narrow(old, axis, range(patch[0].stop[axis], self.length)))
                if patch or steps.added:
                    if not self.store.arrays[name].shape:
                        warnings.warn(
                            f"{name!r} changes, so it now lies along {self.dim}", stacklevel=2
                        )
                    noted = dataclasses.replace(old.metadata, attrs={**old.metadata.attrs, **note})
                    read = functools.partial(materialize, _joined(pieces, axis), "cpu")
                    writer.rewrite(name, axis, read, noted)
                    continue
            target, own = self.store.arrays[name], new.exprs[name]
            if target.shape != self.shapes[name]:  # nothing is added, so it can stay as it is
                continue
            attrs = appended_attrs(new.label(name), target, own, axis, steps.positions)
            attrs |= dict.fromkeys(self._stale_attrs(name) if taken.any() else ())
            writer.grow(name, axis, length, attrs | note)
            if expr.size and (patch := self._patch(name, expr, steps.positions, taken, None)):
                outputs += outputs_for(writer, name, *patch)
        return outputs

    def _check_variables(self) -> None:
        store, where = self.store, self.store.folder.location
        for name, why in store.unreadable.items():
            if self.dim is None or self.dim in store.dims(name):
                raise ValueError(f"cannot append to every array of {where}: {why}")
        if lacking := [name for name in self.axes if name not in self.new.exprs]:
            raise ValueError(
                f"the new data lacks {', '.join(map(repr, lacking))}, which {where} has along "
                f"{self.along}; every array along it must grow together"
            )
        if (
            not store.is_group
            and self.dim != store.folder.split()[1]
            and self.dim in store.siblings()
        ):
            raise ValueError(
                f"{where} shares {self.dim!r} with other arrays, which must grow with it: "
                f"append to their group, {store.folder.split()[0].location}"
            )

    def _one_length(self, shapes: dict[str, tuple[int, ...]], whose: str) -> int:
        lengths = {shape[self.axes[name]]: name for name, shape in shapes.items()}
        if len(lengths) > 1:
            found = ", and ".join(f"{name!r} has {length}" for length, name in lengths.items())
            raise ValueError(
                f"the arrays of the {whose} differ in length along {self.along}: {found}"
            )
        return next(iter(lengths))

    def _spread_scalars(self) -> None:
        """Give each step its own value of a scalar that changes, as ERA5's `expver` does.

        A number, such as a height or a member, says that the data belongs to another archive.
        """
        new = self.new
        for name, expr in list(new.exprs.items()):
            target = new.targets[name]
            if self.shapes[name] or not self.dim or name in conventions.projections(new.targets):
                continue
            if expr.metadata.dims != (self.dim,):
                is_label = expr.dtype.kind in "SU" or time_units.is_date(target.attrs.get("units"))
                if expr.ndim or not is_label or not self._is_another_label(name):
                    continue
                new.replace(name, repeated(expr, self.dim, new.count(self.dim)))
            new.targets[name] = dataclasses.replace(target, dims=(self.dim,), chunks=None)
            self.axes[name], self.shapes[name] = 0, (self.length,)

    def _is_another_label(self, name: str) -> bool:
        new = self.new
        if _has_longer_strings(new.exprs[name], self.store.arrays[name]):
            return bool(new.values(name) != new.old_values(name))
        return new.differs(name, new.stored(name), Box.whole(()))

    def _check_shapes(self) -> None:
        for name, expr in self.new.exprs.items():
            if name in self.axes and is_letters(expr) and is_letters(self.store.arrays[name]):
                self.shapes[name] = (*self.shapes[name][:-1], expr.shape[-1])
            shape = list(self.shapes[name])
            if name in self.axes and expr.ndim == len(shape):
                shape[self.axes[name]] = expr.shape[self.axes[name]]
            if tuple(shape) != expr.shape:
                raise ValueError(
                    f"{self.new.label(name)} has the shape {expr.shape}, which cannot be appended "
                    f"along {self.along} to the target's {self.store.arrays[name].shape}"
                    + f"; leave it out (--drop {name})"
                    * (name not in self.axes)
                )

    def _stored(self, index: str | None) -> tuple[dict[str, Expr], dict[str, Expr]]:
        """Return the new arrays as they are to be stored, and any old ones to rewrite."""
        new, stored, rewritten = self.new, {}, {}
        way_out = f"only what lies along {self.along} may change"
        for name in new.exprs.keys() - self.axes.keys():
            if name == new.index((new.targets[name].dims or [None])[0]):
                new.check_labels(name, Box.whole(new.exprs[name].shape), way_out)
        for name, expr in new.exprs.items():
            old = self.store.arrays[name]
            if name in stored:
                continue
            if name not in self.axes and name == new.index((old.metadata.dims or [None])[0]):
                stored[name] = build.from_source(old)  # its labels are the same
            elif name in self.axes and _has_longer_strings(expr, old):
                rewritten[name] = build.astype(new.old(name), expr.dtype).with_metadata(
                    old.metadata
                )
                stored[name] = expr
            elif (found := new.stored(name)) is not None:
                stored[name] = found
            elif name in self.axes:
                for member, (before, after) in self._widened_times(name).items():
                    rewritten[member], stored[member] = before, after
            else:
                raise self._other_values(name)
        for name in self.axes:
            if self.shapes[name] != self.store.arrays[name].shape:
                held = rewritten[name] if name in rewritten else new.old(name)
                width = self.shapes[name][-1]
                rewritten[name] = (
                    with_width(held, width, f"string{width}")
                    if held.ndim
                    else repeated(held, self.dim, self.length)
                )
        stored = new.rounded(stored)
        for name in stored.keys() - self.axes.keys():
            is_index = name == new.index((new.targets[name].dims or [None])[0])
            if not is_index and new.differs(name, stored[name], Box.whole(stored[name].shape)):
                raise self._other_values(name)
        return stored, rewritten

    def _other_values(self, name: str) -> ValueError:
        return ValueError(
            f"{name!r} differs from the target's, and does not lie along {self.along}: "
            f"correct it, or leave it out (--drop {name})"
        )

    def _widened_times(self, name: str) -> dict[str, tuple[Expr, Expr]]:
        new = self.new
        family = {n: new.times(n) if n in self.axes else None for n in new.family(name)}
        pairs = {n: pair for n, pair in family.items() if pair}
        if len(pairs) < len(family) or any(new.old(n).nbytes > SMALL_BYTES for n in pairs):
            raise ValueError(f"the times of {name!r} do not fit the target's unit and type")
        own = {n: pair[0] for n, pair in pairs.items()}
        targets = {n: pair[1] for n, pair in pairs.items()}
        found = times.widened(own, targets, new.old_values)
        result = {}
        for member, ((before, metadata), after) in found.items():
            stated = new.targets[member].attrs
            attrs = {key: value for key, value in metadata.attrs.items() if key in stated}
            metadata = dataclasses.replace(metadata, attrs=attrs)
            old, added = (build.from_array(x).with_metadata(metadata) for x in (before, after))
            result[member] = old, added
        return result

    def _was_appended(
        self,
        writer: InPlaceWriter,
        stored: dict[str, Expr],
        rewritten: dict[str, Expr],
        count: int,
        files: str | None,
    ) -> bool:
        """Tell whether this append was the last one, where no labels can say so.

        Equal values are not enough, since one dry day may follow another. It must also come from
        the same files, or have been killed just after it showed.
        """
        record, start = writer.unfinished_append(), self.length - count
        was_killed = any(
            shape == self.shapes[name] and old[self.axes[name]] == start
            for name, (old, shape) in record.items()
            if name in self.axes and len(old) == len(shape)
        )
        if start < 0 or not (was_killed or (files and files == self.store.attrs.get(LAST_APPEND))):
            return False
        held = {n: self._held(n, start, self.length, rewritten.get(n)) for n in self.axes}
        return not any(
            matching.differing(stored[name], held[name], None, self.new.memory)[0] for name in held
        )

    def _span(self, name: str, start: int, stop: int) -> Box:
        axis, shape = self.axes[name], self.shapes[name]
        low = tuple([start * (a == axis) for a in range(len(shape))])
        return Box(low, (*shape[:axis], stop, *shape[axis + 1 :]))

    def _held(self, name: str, start: int, stop: int, rewritten: Expr | None) -> Expr:
        box = self._span(name, start, stop)
        return self.new.old(name, box) if rewritten is None else build.crop(rewritten, box)

    def _replaced(self, name: str, expr: Expr, steps: Steps, rewritten: Expr | None) -> np.ndarray:
        """Tell which of the steps that the archive holds have other values now."""
        axis, found = self.axes[name], np.zeros(len(steps.positions), bool)
        for own, at in _runs(steps.positions, steps.positions < self.length):
            held = self._held(name, at, at + len(own), rewritten)
            found[own] = matching.differing(
                build.narrow(expr, axis, own), held, axis, self.new.memory
            )
        if found.any() and not self.overwrite:
            raise ValueError(
                f"{self.store.folder.location} already holds {self.along} = "
                f"{steps.label(int(found.argmax()))} with other values of {self.new.label(name)}; "
                "overwrite=True (--overwrite) would replace the steps that differ, and no others"
            )
        return found

    def _patch(
        self,
        name: str,
        expr: Expr,
        positions: np.ndarray,
        taken: np.ndarray,
        rewritten: Expr | None,
    ) -> tuple[Box, Expr] | None:
        """Return the span from the first step that is taken to the last, and its values."""
        axis, pieces = self.axes[name], []
        runs = sorted(_runs(positions, taken), key=lambda run: run[1])
        if not runs:
            return None
        end = start = runs[0][1]
        for own, at in runs:
            if at > end:
                pieces.append(self._held(name, end, at, rewritten))
            pieces.append(build.narrow(expr, axis, own))
            end = at + len(own)
        return self._span(name, start, end), _joined(pieces, axis)

    def _stale_attrs(self, name: str) -> tuple[str, ...]:
        own, theirs = self.new.exprs[name].metadata.attrs, self.new.targets[name].attrs
        stale = tuple([k for k in _STALE_ATTRS if k in theirs and not same(own.get(k), theirs[k])])
        for key in stale:
            warnings.warn(
                f"{key} of {self.new.label(name)} is dropped: it would no longer be true",
                stacklevel=2,
            )
        return stale


def _joined(pieces: list[Expr], axis: int) -> Expr:
    """Join arrays whose strings may differ in length."""
    dtype = max([piece.dtype for piece in pieces], key=lambda dtype: dtype.itemsize)
    return build.join([build.astype(piece, dtype) for piece in pieces], axis)


def _has_longer_strings(expr: Expr, old: Any) -> bool:
    longer = expr.dtype.kind == old.dtype.kind in "SU" and expr.dtype.itemsize > old.dtype.itemsize
    return longer and int(np.prod(old.shape)) * expr.dtype.itemsize <= SMALL_BYTES


def _runs(positions: np.ndarray, chosen: np.ndarray) -> list[tuple[range, int]]:
    """Return the runs of chosen steps that are neighbours in the archive, and where each starts."""
    (own,) = np.nonzero(chosen)
    breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(positions[own]) != 1)) + 1
    runs = [run.tolist() for run in np.split(own, breaks) if run.size]
    return [(range(run[0], run[-1] + 1), int(positions[run[0]])) for run in runs]

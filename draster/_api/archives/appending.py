"""Plan an append: find which steps the archive holds, check those, and add the rest."""

from __future__ import annotations

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._api.archives import matching, times
from draster._api.archives.axes import appended_attrs
from draster._api.archives.incoming import SMALL_BYTES, Incoming, outputs_for
from draster._api.archives.steps import Steps, find_steps
from draster._api.datasets import conventions
from draster._api.datasets.reconcile import same
from draster._expr import build
from draster._expr.materialize import materialize
from draster._expr.nodes import Expr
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
        self._check_shapes()

    def outputs(self, writer: InPlaceWriter) -> list[Output]:
        new, index = self.new, self.new.index(self.dim)
        count = self._one_length({name: new.exprs[name].shape for name in self.axes}, "new data")
        steps = find_steps(new, index, self.length, count)
        stored, rewritten = self._stored(index)
        if index is None and self._was_appended(writer, stored, count):
            steps = Steps(np.arange(self.length - count, self.length), 0, str)
        writer.attrs = conventions.wider_coverage(self.store.attrs, new.group_attrs.get("", {}))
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
                    writer.rewrite(
                        name, axis, materialize(build.join(pieces, axis), "cpu"), old.metadata
                    )
                    continue
            target, own = self.store.arrays[name], new.exprs[name]
            attrs = appended_attrs(new.label(name), target, own, axis, steps.positions)
            attrs |= dict.fromkeys(self._stale_attrs(name) if taken.any() else ())
            writer.grow(name, axis, length, attrs)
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

    def _check_shapes(self) -> None:
        exprs = self.new.exprs
        counts = [
            x.shape[self.axes[n]]
            for n, x in exprs.items()
            if n in self.axes and x.ndim > self.axes[n]
        ]
        for name, expr in exprs.items():
            shape: list[Any] = list(self.store.arrays[name].shape)
            if name in self.axes and not expr.ndim and len(shape) == 1:  # one value for every step
                steps = build.view(expr, (max(counts, default=1),), (), [build.STILL])
                exprs[name] = expr = steps.with_metadata(
                    dataclasses.replace(steps.metadata, dims=(self.dim,))
                )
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

    def _was_appended(self, writer: InPlaceWriter, stored: dict[str, Expr], count: int) -> bool:
        """Tell whether this append was killed just after it showed. No labels can say so."""
        record, start = writer.unfinished_append(), self.length - count
        for name, axis in self.axes.items():
            old, shape = record.get(name, ((), ()))
            if shape != self.store.arrays[name].shape or old[axis] != start:
                return False
            held = self.new.old(name, self._span(name, start, self.length))
            if matching.differing(stored[name], held, None, self.new.memory)[0]:
                return False
        return True

    def _span(self, name: str, start: int, stop: int) -> Box:
        axis, shape = self.axes[name], self.store.arrays[name].shape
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
        dtype = max([piece.dtype for piece in pieces], key=lambda dtype: dtype.itemsize)
        joined = build.join([build.astype(piece, dtype) for piece in pieces], axis)
        return self._span(name, start, end), joined

    def _stale_attrs(self, name: str) -> tuple[str, ...]:
        own, theirs = self.new.exprs[name].metadata.attrs, self.new.targets[name].attrs
        stale = tuple([k for k in _STALE_ATTRS if k in theirs and not same(own.get(k), theirs[k])])
        for key in stale:
            warnings.warn(
                f"{key} of {self.new.label(name)} is dropped: it would no longer be true",
                stacklevel=2,
            )
        return stale


def _has_longer_strings(expr: Expr, old: Any) -> bool:
    longer = expr.dtype.kind == old.dtype.kind in "SU" and expr.dtype.itemsize > old.dtype.itemsize
    return longer and int(np.prod(old.shape)) * expr.dtype.itemsize <= SMALL_BYTES


def _runs(positions: np.ndarray, chosen: np.ndarray) -> list[tuple[range, int]]:
    """Return the runs of chosen steps that are neighbours in the archive, and where each starts."""
    (own,) = np.nonzero(chosen)
    breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(positions[own]) != 1)) + 1
    runs = [run.tolist() for run in np.split(own, breaks) if run.size]
    return [(range(run[0], run[-1] + 1), int(positions[run[0]])) for run in runs]

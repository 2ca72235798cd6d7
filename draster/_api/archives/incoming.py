"""Pair new arrays with those of an existing target, and turn them into the outputs of a job."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from draster._api.archives import matching, times
from draster._api.archives.encoding import as_stored, through_filters
from draster._api.datasets import conventions, time_units
from draster._api.datasets.reconcile import same
from draster._api.storing import placing
from draster._api.storing.by_name import data_arrays
from draster._api.storing.rounding import with_kept_bits
from draster._expr import build
from draster._expr.nodes import STILL, Expr, Move
from draster._regions.box import Box
from draster._storage.metadata import Metadata

if TYPE_CHECKING:
    from draster._formats.in_place import ExistingStore, InPlaceWriter
    from draster._storage.source import Source
    from draster.scheduling.planning.passes import Output

_CODING = ("units", "calendar", "scale_factor", "add_offset")
SMALL_BYTES = 2**26  # of times or strings that may be converted in memory


class Incoming:
    """`exprs` are the new arrays, with their axes in the target's order. `memory` bounds checks."""

    def __init__(
        self,
        store: ExistingStore,
        exprs: Mapping[str, Expr],
        group_attrs: Mapping[str, Any],
        keepbits: Any,
        memory: int | None,
    ) -> None:
        self.store, self.memory = store, memory
        self.targets = {name: x.metadata for name, x in store.arrays.items()}
        for name in exprs.keys() - self.targets.keys():
            raise ValueError(store.unreadable.get(name) or self._lacks(name))
        self.coordinates = exprs.keys() - data_arrays(exprs, group_attrs)
        self.coordinates |= {n for n in exprs if self.targets[n].dims == (posixpath.basename(n),)}
        self._bounded = conventions.bounded_by(self.targets)
        self.group_attrs, self._keepbits = group_attrs, keepbits
        # A file of one step often has its time as a scalar, and no such axis.
        steps = {posixpath.basename(name) for name, x in exprs.items() if not x.ndim}
        self.exprs = {
            name: placing.aligned(
                with_axes(self._as_wide(name, x), self.targets[name].dims, steps),
                self.targets[name].dims,
            )
            for name, x in exprs.items()
        }
        for name, x in self.exprs.items():
            if not x.ndim and len(store.arrays[name].shape) == 1:  # one value for every step
                dim = (self.targets[name].dims or [None])[0]
                self.exprs[name] = repeated(x, dim, self.count(dim))
        self._values: dict[str, np.ndarray] = {}
        self._seen: dict[tuple[str, Box], np.ndarray] = {}  # of the target's coordinates

    def _as_wide(self, name: str, x: Expr) -> Expr:
        """Give strings that are stored as characters at least the target's width."""
        old = self.store.arrays[name]
        if not (is_letters(x) and is_letters(old)):
            return x
        return with_width(x, max(x.shape[-1], old.shape[-1]), (old.metadata.dims or ())[-1])

    def count(self, dim: str | None) -> int:
        """Return the length of the new data along a dimension, which is 1 if it has none."""
        lengths = [
            length
            for name, x in self.exprs.items()
            for own, length in zip(self.targets[name].dims or [None], x.shape, strict=False)
            if own == dim
        ]
        return max(lengths, default=1)

    def _lacks(self, name: str) -> str:
        where, held = self.store.folder.location, ", ".join(list(self.targets)[:8])
        if not self.targets:
            return f"{where} is a group with no arrays: remove it, or store the first in full"
        if not name:
            return f"{where} is a group, which holds {held}: name the array, or give its path"
        return (
            f"{where} has no array {name!r}: leave it out (--drop {name}), or add it by storing "
            f"it at {self.store.folder.locate(name)}"
        )

    def label(self, name: str) -> str:
        return repr(name) if name else "the array"

    def index(self, dim: str | None) -> str | None:
        """Return the name of the target's coordinate for a dimension, if it has one."""
        return index_of(self.targets, dim)

    def replace(self, name: str, expr: Expr) -> None:
        self.exprs[name] = expr
        self._values.pop(name, None)

    def values(self, name: str) -> np.ndarray:
        if name not in self._values:
            self._values[name] = matching.read(self.exprs[name])
        return self._values[name]

    def old(self, name: str, box: Box | None = None) -> Expr:
        box = box or Box.whole(self.store.arrays[name].shape)
        return build.crop(build.from_source(self.store.source(name, box)), box)

    def old_values(self, name: str, box: Box | None = None) -> np.ndarray:
        box = box or Box.whole(self.store.arrays[name].shape)
        if (name, box) not in self._seen:
            self._seen[name, box] = self._read_old(name, box)
        return self._seen[name, box]

    def _read_old(self, name: str, box: Box) -> np.ndarray:
        return matching.read(build.from_source(self.store.source(name, box)), box)

    def labels_are_current(self) -> bool:
        """Tell whether the target's coordinates are still those that placed the new data."""
        seen = self._seen.items()
        return all(self._read_old(*key).tobytes() == values.tobytes() for key, values in seen)

    def lines(self, name: str, box: Box | None = None) -> tuple[placing.Line, placing.Line]:
        """Return a coordinate's new labels and the target's, in the target's units."""
        whole = placing.line_of(self.old_values(name, box), self.targets[name])
        own = placing.line_of(self.values(name), self.exprs[name].metadata)
        return matching.in_units_of(name, own, whole), whole

    def family(self, name: str) -> list[str]:
        """Return a coordinate and its bounds, which share their units."""
        head = self._bounded.get(name, name)
        return [head, *[n for n, user in self._bounded.items() if user == head and n != head]]

    def times(self, name: str) -> tuple[times.Times, Metadata] | None:
        """Return a small array of times, with the target's metadata, or None for another."""
        expr, head = self.exprs[name], self.family(name)[0]
        target = _with_units(self.targets[name], self.targets[head])
        if not times.is_time(target.attrs):
            return None
        kinds = {expr.dtype.kind, self.store.arrays[name].dtype.kind}
        own = _with_units(expr.metadata, self.exprs.get(head, expr).metadata)
        if "units" in own.attrs and not times.is_time(own.attrs):
            return None
        # Each time that is converted exactly is a Python object for a moment.
        if not kinds <= set("iuf") or (name not in self.coordinates and expr.size > 2**16):
            return None
        return times.Times(self.values(name), own), target

    def stored(self, name: str) -> Expr | None:
        """Return an array in the target's encoding, or None for times that do not fit it."""
        dtype, target = self.store.arrays[name].dtype, self.targets[name]
        if (found := self.times(name)) is None:
            label = self.label(name)
            return through_filters(label, as_stored(label, self.exprs[name], dtype, target))
        values = times.converted(self.label(name), found[0], dtype, found[1])
        return None if values is None else build.from_array(values).with_metadata(target)

    def rounded(self, stored: Mapping[str, Expr]) -> dict[str, Expr]:
        """Apply `keepbits` to the data among arrays that are in the target's encoding."""
        return with_kept_bits(stored, self.group_attrs, self._keepbits)

    def differs(self, name: str, stored: Expr | None, box: Box) -> bool:
        """Tell whether an array differs from a box of the target's. A coordinate may round."""
        if stored is None:
            return True
        rounding = name in self.coordinates and self.times(name) is None
        return bool(
            matching.differing(stored, self.old(name, box), None, self.memory, rounding=rounding)[0]
        )

    def check_labels(self, name: str, box: Box, way_out: str) -> None:
        """Raise `ValueError` unless a coordinate has the labels that the target has in `box`."""
        coding = [
            (m.attrs.get(key) for key in _CODING)
            for m in (self.exprs[name].metadata, self.targets[name])
        ]
        if all(map(same, *coding)) and np.array_equal(
            self.values(name), self.old_values(name, box)
        ):
            return
        own, whole = self.lines(name, box)
        found = matching.positions(own, whole)
        wrong = (found < 0) | (whole.values[found] != whole.values)
        # Those that have yet to be written do not count.
        for at in np.flatnonzero(wrong & (whole.values == whole.values))[:1]:
            raise ValueError(
                f"the data to store has {name} = {own.shown(at)} where the target, at "
                f"position {box.start[0] + at}, has {whole.shown(at)}; {way_out}"
            )


def index_of(variables: conventions.Variables, dim: str | None) -> str | None:
    """Return the variable that tells the steps of a dimension apart, if there is one.

    A dimension of time may have its dates under another name: WRF has them in `XTIME`, and NEMO in
    `time_centered`, beside a counter that starts anew in each file.
    """
    lines = [name for name, metadata in variables.items() if metadata.dims == (dim,)]
    found = [name for name in lines if posixpath.basename(name) == dim]
    has_units = any("units" in variables[name].attrs for name in found)
    if not has_units and dim and re.fullmatch(r"t|time.*", dim, re.IGNORECASE):
        data = conventions.data_variables(variables)
        dated = [n for n in lines if time_units.is_date(variables[n].attrs.get("units"))]
        dated = [name for name in dated if name not in data]
        if found:
            dated = [n for n in dated if str(variables[n].attrs.get("standard_name")) == "time"]
        found = dated if len(dated) == 1 else found  # of several, some may repeat
    return min(found, key=len, default=None)


def repeated(scalar: Expr, dim: str | None, count: int) -> Expr:
    steps = build.view(scalar, (count,), (), [STILL])
    return steps.with_metadata(dataclasses.replace(steps.metadata, dims=(dim,)))


def is_letters(x: Expr | Source) -> bool:
    """Tell whether the last axis holds the characters of strings, as xarray writes NetCDF 3."""
    last = (x.metadata.dims or [None])[-1]
    return x.dtype == "S1" and bool(re.fullmatch(r"string\d+", last or ""))


def with_width(letters: Expr, width: int, dim: str | None) -> Expr:
    metadata = letters.metadata
    if more := width - letters.shape[-1]:
        blank = build.full((*letters.shape[:-1], more), None, letters.dtype, metadata)
        letters = build.join([letters, blank], letters.ndim - 1)
    dims = (*(metadata.dims or ())[:-1], dim)
    return letters.with_metadata(dataclasses.replace(metadata, dims=dims))


def _with_units(metadata: Metadata, coordinate: Metadata) -> Metadata:
    inherited = {k: coordinate.attrs[k] for k in ("units", "calendar") if k in coordinate.attrs}
    return dataclasses.replace(metadata, attrs={**inherited, **metadata.attrs})


def with_axes(expr: Expr, dims: Iterable[str | None] | None, names: set[str]) -> Expr:
    """Give `expr` an axis of length 1 for each of `dims` that it lacks and that is in `names`."""
    own = expr.metadata.dims or ()
    added = [dim for dim in dims or () if dim in names and dim not in own]
    if not added or len(own) != expr.ndim:
        return expr
    moves = [*[STILL] * len(added), *[Move(axis, 1) for axis in range(expr.ndim)]]
    wider = build.view(expr, (*[1] * len(added), *expr.shape), (0,) * expr.ndim, moves)
    return wider.with_metadata(dataclasses.replace(wider.metadata, dims=(*added, *own)))


def outputs_for(writer: InPlaceWriter, name: str, region: Box, expr: Expr) -> list[Output]:
    """Plan to write `expr` at `region`. A chunk that it covers in part is merged and rewritten."""
    from draster.scheduling.planning.passes import Output

    outputs = []
    for label, source, box in writer.add(name, region, expr.dtype.itemsize // 4):
        old, inside = build.from_source(source), box.intersect(region)
        patch = build.astype(expr, old.dtype)
        if inside != region:
            patch = build.crop(patch, inside.relative_to(region.start))
        if inside == box:
            outputs.append(
                Output(label, patch.with_metadata(old.metadata), writer.sinks[label], box)
            )
            continue
        held = box.intersect(Box.whole(old.shape))
        base = build.crop(old, held)
        if held != box:  # the array grows, and the patch covers the difference
            blank = build.full(box.shape, None, old.dtype, old.metadata)
            base = build.paste(blank, (0,) * old.ndim, base) if held.size else blank
        merged = build.paste(base, inside.relative_to(box.start).start, patch)
        outputs.append(Output(label, merged, writer.sinks[label], box))
    return outputs

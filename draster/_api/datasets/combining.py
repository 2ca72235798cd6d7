"""Make one data set of several files, variable by variable."""

from __future__ import annotations

import collections
import dataclasses
import posixpath
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from draster._api.datasets import conventions, time_units
from draster._api.datasets.arranging import (
    Family,
    Places,
    Row,
    arrange,
    files_in,
    leading_coordinate,
    length_along,
)
from draster._api.datasets.joining import File, leaves_of, parts_of, shape_mismatch, warn_of_places
from draster._api.datasets.reconcile import BY_HAND, Part, require_same, same
from draster._api.datasets.tolerance import first_unequal
from draster._collector import collector_paused
from draster._expr import build
from draster._expr.nodes import STILL, Expr, Move
from draster._regions.box import Shape


class _Share(NamedTuple):
    """What some files hold of a variable: their parts along `along`, and one copy otherwise."""

    cell: Row | File
    along: frozenset[str] = frozenset()

    def files(self) -> Iterator[File]:
        if isinstance(self.cell, File):
            yield self.cell
        else:
            for cell in self.cell.cells[: None if self.cell.dim in self.along else 1]:
                yield from _Share(cell, self.along).files()

    @property
    def label(self) -> str:
        first, *others = self.files()
        return f"the files like {first.label}" if others else first.label


def combine(
    files: Sequence[File], dims: Sequence[str], places: Places, *, as_given: bool = False
) -> dict[str, Expr]:
    """Join each array that lies along any of `dims`, and keep one copy of every other.

    With `as_given`, files along one dimension keep their order, unless that is time.
    """
    families = arrange(files, dims, places)
    if as_given and len(dims) == 1:
        families = [_as_given(family, dims[0]) for family in families]
    holders: dict[str, list[Family]] = {n: [] for file in files for n in file.contents.arrays}
    for family in families:
        for name in dict.fromkeys(n for file in family.files for n in file.contents.arrays):
            holders[name].append(family)

    arrays: dict[str, Expr] = {}
    contested: dict[str, _Variable] = {}
    with collector_paused():
        # The dimensions' own coordinates go first, since they show best what is amiss.
        for name in sorted(holders, key=lambda name: name not in dims):
            family, *others = holders[name]
            if not others and isinstance(family.layout, File):
                arrays[name] = build.from_source(family.layout.described(name))
                continue
            variable = _Variable(name, holders[name], dims)
            arrays[name] = variable.joined(0)
            if not variable.is_agreed():
                contested[name] = variable
    arrays = {name: arrays[name] for name in holders}
    return _told_apart(arrays, contested, holders) if contested else arrays


def _as_given(family: Family, dim: str) -> Family:
    """Times are expected to be in order, but levels or members may be listed with a purpose."""
    variables = family.files[0].variables
    name = leading_coordinate(
        variables, [n for n in variables if n in family.along.get(dim, ())], dim
    )
    if name is None or time_units.is_date(variables[name].attrs.get("units")):
        return family
    for given, taken in zip(family.files, files_in(family.layout), strict=True):
        if given is not taken and given.contents.arrays[name].dtype.kind != "M":
            warnings.warn(
                f"the files are joined as listed, although {name!r} puts {taken.label} before "
                f"{given.label}; a glob, or open_group, sorts them",
                stacklevel=2,
            )
            return family._replace(layout=Row(dim, family.files))
    return family


class _Variable:
    """One variable, as each family that has it holds it."""

    def __init__(self, name: str, families: Sequence[Family], dims: Sequence[str]) -> None:
        self.name, self.families, self.dims = name, families, dims
        self.of = f" of {name!r}" if name else ""
        files = [file for f in families for file in f.files if name in file.contents.arrays]
        self.parts = dict(zip(map(id, files), parts_of(files, name), strict=True))
        self.variables = variables = files[0].variables
        self.parent = conventions.bounded_by(variables).get(name, name)
        self.is_data = name in conventions.data_variables(variables)
        units = str(variables[name].attrs.get("units"))
        self.is_grid = not self.is_data or units in ("degrees_north", "degrees_east")
        self.is_projection = name in conventions.projections(variables)
        # Characters along a last axis are one string, and the longest sets the width.
        last = (variables[name].dims or (None,))[-1]
        parts = list(self.parts.values())
        self.is_text = (
            last is not None
            and last not in (*dims, *variables)
            and all(part.source.dtype == "S1" and part.metadata.dims for part in parts)
        )
        self.widest = max(parts, key=lambda part: part.shape[-1]) if self.is_text else parts[0]
        self.is_scalar = len(files[0].contents.arrays[self.parent].shape) == self.is_text
        self.full = self._full_dims()
        self.shares = [self._share_of(family) for family in families]

    def _share_of(self, family: Family) -> _Share:
        along = frozenset(dim for dim, names in family.along.items() if self.name in names)
        holders = [file for file in family.files if id(file) in self.parts]
        if self.is_projection and not along:
            self._check_projection()
            if "GeoTransform" in self.widest.metadata.attrs:  # it says where the grid starts
                holders = [file for file in files_in(family.layout) if id(file) in self.parts]
            return _Share(holders[0])
        if len(holders) < len(family.files):
            self._require_equal(list(map(_Share, holders)))
            return _Share(holders[0])
        # A forecast's valid time is no scalar where a file has several steps.
        is_date = time_units.is_date(self.variables[self.parent].attrs.get("units"))
        is_axis = self.variables[self.parent].dims == (posixpath.basename(self.parent),)
        may_vary = self.is_scalar or (is_date and not is_axis)
        for row in _rows(family.layout):
            if row.dim not in along:
                shares = [_Share(cell, along) for cell in row.cells]
                if not (may_vary or self._is_labelled_by(family, row)):
                    self._require_equal(shares, row.dim)
                elif self._odd_one(shares):
                    along |= {row.dim}
        return _Share(family.layout if along else holders[0], along)

    def _is_labelled_by(self, family: Family, row: Row) -> bool:
        """Tell whether a dimension of length 1, which no data has, only says which file this is."""
        data = conventions.data_variables(self.variables) if self.is_data else []
        unused = bool(data) and family.along[row.dim].isdisjoint(data)
        return unused and all(length_along(cell, row.dim) == 1 for cell in row.cells)

    def _check_projection(self) -> None:
        first, *others = self.parts.values()
        for part in others:
            for key, value in part.metadata.attrs.items():
                if key != "GeoTransform" and not same(value, first.metadata.attrs.get(key, value)):
                    warnings.warn(
                        f"{first.label} and {part.label} differ in the {key}{self.of}, and the "
                        "result claims one projection for both",
                        stacklevel=2,
                    )
                    return

    def is_agreed(self) -> bool:
        """Tell whether the families agree. Raise if they do not, and cannot each keep their own."""
        if len(self.shares) == 1 or self.is_projection:
            return True
        own = self.is_scalar and not self.is_data and self.parent not in self.dims
        if not (own and all(_user(family, self.families, self.parent) for family in self.families)):
            self._require_equal(self.shares)
            return True
        try:
            return not self._odd_one(self.shares)
        except ValueError:  # not even in their units
            return False

    def joined(self, number: int) -> Expr:
        """Return the variable as one of the families holds it."""
        share = self.shares[number]
        first, *others = (self.parts[id(file)] for file in share.files())
        if not share.along:
            return self._widened(build.from_source(first.source))
        for part in others:  # another grid is the likely cause of whatever else differs
            for dim, a, b in zip(part.metadata.dims or (), first.shape, part.shape, strict=False):
                alike = part.metadata.dims == first.metadata.dims and not self.is_text
                if alike and a != b and dim not in self.dims:
                    raise self._unlike_shapes(first.shape, first.label, part.shape, part.label)
        joined = self._assembled([share])[0]
        warn_of_places([first, *others], joined)
        return joined

    def _dims_of(self, part: Part) -> tuple[str | None, ...]:
        dims = part.metadata.dims or ()
        return (*dims[:-1], *(self.widest.metadata.dims or ())[-1:]) if self.is_text else dims

    def _full_dims(self) -> tuple[str | None, ...]:
        """Return the dimensions. A file may lack those that it is joined along, and no others."""
        named = [part for part in self.parts.values() if part.metadata.dims is not None]
        if not named:
            return ()
        longest = max(named, key=lambda part: len(part.shape))
        full = self._dims_of(longest)
        for part in named:
            own = self._dims_of(part)
            if own != tuple([dim for dim in full if dim in own or dim not in self.dims]):
                require_same([longest, part], f"the dimensions{self.of}", self._dims_of)
        return full

    def _assembled(self, shares: Sequence[_Share]) -> list[Expr]:
        """Join each share, after converting all to one dtype, packing and unit."""
        files = [file for share in shares for file in share.files()]
        full = self.full
        converted = leaves_of(self.name, [self.parts[id(file)] for file in files])
        leaves = {id(file): leaf for file, leaf in zip(files, converted, strict=True)}

        def assemble(cell: Row | File, along: frozenset[str]) -> Expr:
            if isinstance(cell, File):
                x = self._widened(leaves[id(cell)])
                for axis, dim in enumerate(full):
                    if dim in along and x.ndim < len(full) and dim not in (x.metadata.dims or ()):
                        x = _broadcast(x, axis, str(dim), length_along(cell, str(dim)))
                return x
            if cell.dim not in along:
                return assemble(cell.cells[0], along)
            return self._join(cell, [assemble(inner, along) for inner in cell.cells])

        return [assemble(*share) for share in shares]

    def _join(self, row: Row, pieces: list[Expr]) -> Expr:
        dims, full = pieces[0].metadata.dims or (None,) * pieces[0].ndim, self.full
        axis = (full if not any(dims) else dims).index(row.dim) if row.dim in full else None
        if odd := shape_mismatch([piece.shape for piece in pieces], axis):
            a, b = ((pieces[n].shape, next(files_in(row.cells[n])).label) for n in (0, odd))
            raise self._unlike_shapes(*a, *b)
        if axis is not None:
            return build.join(pieces, axis)
        lengths = [length_along(cell, row.dim) for cell in row.cells]
        if set(lengths) != {1}:
            pairs = zip(pieces, lengths, strict=True)
            return build.join([_broadcast(piece, 0, row.dim, n) for piece, n in pairs], 0)
        return _with_dims(build.join(pieces, 0, stacked=True), (row.dim, *dims))

    def _unlike_shapes(self, a: Shape, first: str, b: Shape, second: str) -> ValueError:
        return ValueError(
            f"the files disagree on the shape{self.of}: {a} in {first}, but {b} in {second}; they "
            "must have one shape on every axis that they are not joined along, so put them on one "
            "grid, or copy them separately"
        )

    def _widened(self, x: Expr) -> Expr:
        if not self.is_text:
            return x
        dims = (*(x.metadata.dims or ())[:-1], *(self.widest.metadata.dims or ())[-1:])
        if lacking := self.widest.shape[-1] - x.shape[-1]:
            x = build.join([x, build.full((*x.shape[:-1], lacking), None, x.dtype)], x.ndim - 1)
        return _with_dims(x, dims)

    def _odd_one(self, shares: Sequence[_Share]) -> _Share | None:
        """Return the first share that differs from the first of all. Coordinates may be rounded."""
        if len(shares) == 1:
            return None
        odd = first_unequal(
            self._assembled(shares),
            rounded=self.is_grid,
            dated=time_units.is_date(self.widest.attr("units")),
            single=any(part.source.dtype == "f4" for part in self.parts.values()),
        )
        return shares[odd] if odd else None

    def _require_equal(self, shares: Sequence[_Share], dim: str | None = None) -> None:
        first, name = shares[0], self.name
        if not (odd := self._odd_one(shares)):
            return
        if dim is None and (first.along or odd.along):
            raise ValueError(
                f"{name!r} differs between {first.label} and {odd.label}, so their variables "
                "cannot share it; copy them separately"
            )
        way_out = (
            "to join them, give a dimension or an axis as concat (--concat); "
            "to stack one array of each file, give its name (--name)"
        )
        if self.parent in self.dims:
            way_out = f"each {dim} must have the same, so add the files that are missing"
        elif self.dims:
            along = " or ".join(map(repr, [dim] if dim else self.dims))
            bounds = [n for n, of in conventions.bounded_by(self.variables).items() if of == name]
            other = "pick other variables with name (--name)" if self.is_data else BY_HAND
            way_out = (
                f"it does not lie along {along}, so it must be the same in every file: put them "
                f"on one grid, or leave it out with drop (--drop {','.join([name, *bounds])}), "
                f"or {other}"
            )
        a, b = (x.shape for x in self._assembled([first, odd]))
        if a != b:
            raise ValueError(
                f"the files disagree on the shape of {name!r}: {a} in {first.label}, "
                f"but {b} in {odd.label}; {way_out}"
            )
        raise ValueError(
            f"the values of {name!r} differ between {first.label} and {odd.label}; {way_out}"
        )


def _rows(cell: Row | File) -> list[Row]:
    """Return every row, the innermost first."""
    levels = [[cell]]
    while isinstance(levels[0][0], Row):
        levels.insert(
            0, [inner for row in levels[0] if isinstance(row, Row) for inner in row.cells]
        )
    return [row for level in levels for row in level if isinstance(row, Row)]


def _with_dims(x: Expr, dims: tuple[str | None, ...]) -> Expr:
    return x.with_metadata(dataclasses.replace(x.metadata, dims=dims))


def _broadcast(x: Expr, axis: int, dim: str, length: int) -> Expr:
    shape, dims = list(x.shape), list(x.metadata.dims or (None,) * x.ndim)
    moves = [Move(a, 1) for a in range(x.ndim)]
    shape.insert(axis, length)
    dims.insert(axis, dim)
    moves.insert(axis, STILL)
    return _with_dims(build.view(x, tuple(shape), (0,) * x.ndim, moves), tuple(dims))


def _user(family: Family, families: Sequence[Family], coordinate: str) -> str | None:
    """Return a variable that has this coordinate, and that no other of the families holds."""
    variables = family.files[0].variables
    others = {name for other in families if other is not family for name in other.files[0].names}
    own = (name for name in conventions.data_variables(variables) if name not in others)
    return next((n for n in own if coordinate in conventions.coordinates(variables, n)), None)


def _told_apart(
    arrays: dict[str, Expr],
    contested: Mapping[str, _Variable],
    holders: Mapping[str, Sequence[Family]],
) -> dict[str, Expr]:
    """Give each family its own copy of these scalar coordinates: `height_tas` and `height_uas`."""
    variables = dict(contested)
    for variable in contested.values():  # bounds that differ set their coordinate apart too
        if (parent := variable.parent) not in variables:
            variables[parent] = _Variable(parent, holders[parent], variable.dims)
    owners = {name: held[0] if len(held) == 1 else None for name, held in holders.items()}
    renamed: dict[int, dict[str, str | None]] = collections.defaultdict(dict)
    for name, variable in variables.items():
        del arrays[name]
        for number, family in enumerate(variable.families):
            user = _user(family, variable.families, variable.parent)
            new = f"{name}_{posixpath.basename(user or str(number))}"
            while new in arrays:
                new += "_"
            arrays[new], owners[new] = variable.joined(number), family
            renamed[id(family)][name] = new
    for name, x in arrays.items():
        changes = dict.fromkeys(variables) | renamed[id(owners[name])]
        metadata = conventions.with_references(x.metadata, name, holders, changes)
        arrays[name] = x.with_metadata(metadata)
    return arrays

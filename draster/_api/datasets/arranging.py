"""Work out where each file lies along the dimensions of a join, from its coordinates."""

from __future__ import annotations

import itertools
import posixpath
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import conventions, time_units
from draster._api.datasets.joining import File, listed, parts_of, read_box
from draster._api.datasets.reconcile import reconcile
from draster._api.datasets.tolerance import rounding_error
from draster._regions.box import Box

# For each field of the file names, the position that it gives each file, by the file's label.
Places = Mapping[str, Mapping[str, int]]


class Row(NamedTuple):
    """Files, or rows of them along other dimensions, in their order along `dim`."""

    dim: str
    cells: Sequence[Row | File]


class Family(NamedTuple):
    """Files that hold the same variables along the dimensions. Archives often have one a file."""

    files: Sequence[File]
    along: Mapping[str, frozenset[str]]  # for each dimension that they have, those variables
    layout: Row | File


def files_in(cell: Row | File) -> Iterator[File]:
    if isinstance(cell, File):
        yield cell
    else:
        for inner in cell.cells:
            yield from files_in(inner)


def length_along(cell: Row | File, dim: str) -> int:
    """Return the length of the cell's first file. A scalar coordinate counts as 1."""
    file = next(files_in(cell))
    for name, metadata in file.variables.items():
        if metadata.dims and dim in metadata.dims:
            return parts_of([file], name)[0].shape[metadata.dims.index(dim)]
    return 1


def arrange(files: Sequence[File], dims: Sequence[str], places: Places) -> list[Family]:
    """Sort the files into families, and lay each out. A file with none of `dims` is its own."""
    along = {dim: _variables_along(files, dim, dims, dim in places) for dim in dims}
    members: dict[Any, list[int]] = {}
    for number in range(len(files)):
        key = tuple([along[dim][number] for dim in dims])
        members.setdefault(key if any(key) else number, []).append(number)
    for dim in dims:
        _check_apart(
            [files[n] for n, *_ in members.values()],
            [along[dim][n] for n, *_ in members.values()],
            dim,
        )
    families = []
    for numbers in members.values():
        own = {dim: along[dim][numbers[0]] for dim in dims if along[dim][numbers[0]]}
        held = [files[number] for number in numbers]
        lines = [_Line(held, dim, own, places) for dim in own]
        if len(lines) > 1:
            # Members may be cut into different spans of time, which are then joined first.
            lines.sort(key=_Line.is_ragged)
        families.append(Family(held, own, _laid_out(held, range(len(held)), lines)))
    return families


def _variables_along(
    files: Sequence[File], dim: str, dims: Sequence[str], in_names: bool
) -> list[frozenset[str]]:
    """Return each file's variables that lie along `dim`, or will if it holds one value of it."""
    described = [file.variables for file in files]
    real = {name for found in described for name in found if dim in (found[name].dims or ())}
    along = []
    for found in described:
        own = [n for n in found if posixpath.basename(n) == dim and found[n].dims == ()]
        if any(dim in (metadata.dims or ()) for metadata in found.values()):
            names = real.intersection(found)
        elif own or in_names:
            data = {
                n for n in conventions.data_variables(found) if posixpath.basename(n) not in dims
            }
            bounds = [name for name, of in conventions.bounded_by(found).items() if of in own]
            names = real.intersection(found) if data & real else {*own, *bounds, *data}
        else:
            names = set()
        along.append(frozenset(names))
    if not any(along):
        held = (d for metadata in described[0].values() for d in metadata.dims or () if d)
        raise ValueError(
            f"{files[0].label} has no dimension {dim!r} to join along; "
            f"it has {listed(dict.fromkeys(held))}. For a new one, put a field in the files' "
            f"name, as in 'run_{{{dim}}}.nc'"
        )
    return along


def _check_apart(files: Sequence[File], along: Sequence[frozenset[str]], dim: str) -> None:
    """Raise unless these files, one of each family, have different data along `dim`."""
    data = [set(conventions.data_variables(file.variables)) for file in files]
    for a, b in itertools.permutations(range(len(files)), 2):
        lacking = along[a] - along[b]
        shared = along[a] & (along[b] & data[a] & data[b] if along[b] else set(files[b].names))
        if lacking and shared:
            name = min(shared if not along[b] else lacking)
            way_out = "leave that file out"
            if along[b]:
                way_out = f"leave it out with drop (--drop {name})"
                way_out += ", or pick other variables with name (--name)" * (name in data[a])
            raise ValueError(
                f"{files[a].label} has {name!r} along {dim!r}, but {files[b].label} does not; "
                f"{way_out}"
            )


def leading_coordinate(variables: conventions.Variables, names: Sequence[str], dim: str) -> Any:
    """Return the variable that says where a file lies along `dim`: a time if there is one."""
    lines = [name for name in names if variables[name].dims in ((dim,), ())]
    own = [name for name in lines if posixpath.basename(name) == dim]
    others = [name for name in lines if str(variables[name].attrs.get("standard_name")) == "time"]
    dated = [
        name for name in own + others if time_units.is_date(variables[name].attrs.get("units"))
    ]
    return next(iter(dated + own), None)


class _Line:
    """What the files of a family hold of one dimension's coordinate, in common units."""

    def __init__(
        self, files: Sequence[File], dim: str, along: Mapping[str, frozenset[str]], places: Places
    ) -> None:
        self.files, self.dim, self.dims = files, dim, list(along)
        variables = files[0].variables
        names = [name for name in variables if name in along[dim]]
        own = [name for name in names if posixpath.basename(name) == dim]
        alone = len(along) == 1 and dim not in places
        self.name = leading_coordinate(variables, names if alone else own or names, dim)
        self.units, self.dated, self.by_name = None, False, dim in places and not own
        self.values: list[np.ndarray] = []
        if self.by_name:
            self.values = [np.array([places[dim][file.label]]) for file in files]
            if len(set(places[dim].values())) != len({int(v[0]) for v in self.values}):
                raise ValueError(
                    f"not every {dim} has files with the variables of {files[0].label}; "
                    "add those that are missing, or pick other variables with name (--name)"
                )
        elif self.name is not None and len(files) > 1:
            parts = reconcile(self.name, parts_of(files, self.name))
            self.values = [read_box(p.source, Box.whole(p.source.shape)).ravel() for p in parts]
            self.units = parts[0].attr("units")
            self.dated = time_units.is_date(self.units) or parts[0].source.dtype.kind == "M"
        # Files with one key hold the same values. Keys count in the order of the files.
        self.keys = self._keys() if self.values and len(along) > 1 else list(range(len(files)))

    def _keys(self) -> list[int]:
        firsts: dict[bytes, int] = {}
        keys = [firsts.setdefault(found.tobytes(), n) for n, found in enumerate(self.values)]
        if self.values[0].dtype.kind != "f":
            return keys
        alike = {key: key for key in keys}
        rising = sorted(alike, key=lambda key: self.values[key][:1].tolist())
        for key, after in itertools.pairwise(rising):
            a, b = self.values[key], self.values[after]
            if a.shape == b.shape and (abs(a - b) <= rounding_error(a, dated=self.dated)).all():
                alike[after] = alike[key]
        return [alike[key] for key in keys]

    def is_ragged(self) -> bool:
        """Tell whether the files cannot be sorted into groups that each hold one span."""
        if not self.values:
            return len(self.files) > 1
        held = [set(self.values[key].tolist()) for key in set(self.keys)]
        return sum(map(len, held)) != len(set().union(*held))

    def in_order(self, numbers: Sequence[int]) -> list[int]:
        """Sort files by the coordinate, if it has an order. Raise `ValueError` if two overlap."""
        values, numbers = self.values, sorted(numbers, key=self.keys.__getitem__)
        if not values or len(numbers) == 1:
            return numbers
        held = [n for n in numbers if values[n].size]
        if not self.dated:
            owners: dict[Any, int] = {}
            for n in held:
                for value in values[n].tolist():
                    if owners.setdefault(value, n) != n:
                        raise self._overlap(owners[value], n, value)
            if values[0].dtype.kind not in "iufm":
                return numbers
        rising = sorted(held, key=lambda n: values[n].min())
        long = [values[n] for n in held if values[n].size > 1]
        falls = bool(long) and all(found[0] > found[-1] for found in long)
        for a, b in itertools.pairwise(rising):
            end, start = values[a].max(), values[b].min()
            error = max(rounding_error(values[n], dated=self.dated) for n in (a, b))
            if (self.dated and start <= end) or (error and abs(start - end) <= error):
                raise self._overlap(a, b, start)
        if not self.dated and not long:
            falls = held == rising[::-1]
        ordered = rising[::-1] if falls else rising
        if not self.dated and held and not _is_monotonic([values[n] for n in ordered]):
            if values[0].dtype.kind == "f" and all(_is_monotonic([found]) for found in long):
                warnings.warn(
                    f"no order of the files makes {self.name!r} rise or fall throughout, so they "
                    "are joined in the order given",
                    stacklevel=2,
                )
            return numbers
        return ordered + [n for n in numbers if not values[n].size]

    def _overlap(self, first: int, second: int, value: Any) -> ValueError:
        a, b = self.files[first], self.files[second]
        if self.by_name:
            return ValueError(
                f"{a.label} and {b.label} have the same {' and '.join(self.dims)}; put a field in "
                "place of the wildcard, or name the dimension to join them along (--concat)"
            )
        way_out = (
            "leave one of them out, or open them one by one, cut the overlap away, and join "
            "them with dr.concat"
        )
        if other := _other_difference(a, b, self.dims):
            flags = " ".join(f"--concat {dim}" for dim in (other, *self.dims))
            way_out = f"they differ in {other!r}, so join along that too ({flags}), or {way_out}"
        return ValueError(
            f"{a.label} and {b.label} overlap along {self.dim!r}, at {self.name} = "
            f"{value}{f' {self.units}' if self.units else ''}; {way_out}"
        )


def _is_monotonic(parts: Sequence[np.ndarray]) -> bool:
    values = np.concatenate(parts)
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _other_difference(a: File, b: File, dims: Sequence[str]) -> str | None:
    """Name a coordinate of which two files hold different parts, such as a member's number."""
    ours, theirs = a.variables, b.variables
    data = conventions.data_variables(ours)
    names = [n for n, m in ours.items() if m.dims in ((), (n,)) and n not in (*dims, *data)]
    # A date, such as a forecast's valid time, is likely to follow from the others.
    for name in sorted(names, key=lambda n: time_units.is_date(ours[n].attrs.get("units"))):
        if name in theirs and theirs[name].dims == ours[name].dims:
            pair = (file.contents.arrays[name] for file in (a, b))
            x, y = (read_box(source, Box.whole(source.shape)) for source in pair)
            if x.dtype.kind == y.dtype.kind and not np.isin(x, y).any():
                return name
    return None


def _laid_out(files: Sequence[File], numbers: Sequence[int], lines: Sequence[_Line]) -> Row | File:
    if not lines:
        return files[numbers[0]]
    line, *inner = lines
    if inner and not line.values and len(files) > 1:
        raise ValueError(
            f"{files[0].label} has no coordinate for {line.dim!r}, so its place is unknown; if its "
            f"name says, write that part of the name as {{{line.dim}}}"
        )
    groups: dict[int, list[int]] = {}
    for number in numbers:
        groups.setdefault(line.keys[number] if inner else number, []).append(number)
    by_first = {group[0]: group for group in groups.values()}
    cells = [_laid_out(files, by_first[n], inner) for n in line.in_order(list(by_first))]
    return Row(line.dim, cells)

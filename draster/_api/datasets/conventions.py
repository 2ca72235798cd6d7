"""Which variables describe which, by the CF conventions."""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from draster._storage.metadata import Metadata
from draster._storage.source import Source

_BOUNDS = ("bounds", "climatology")
_REFERENCES = (*_BOUNDS, "coordinates", "grid_mapping", "formula_terms", "cell_measures")

Variables = Mapping[str, Metadata]


def resolve(variables: Container[str], user: str, name: str) -> str | None:
    """Find the variable that `user` means by `name`: in its own group, or else in a parent's."""
    group = posixpath.dirname(user)
    while (path := posixpath.normpath(posixpath.join(group, name)).lstrip("/")) not in variables:
        if not group:
            return None
        group = posixpath.dirname(group)
    return path


def _referred(variables: Variables, user: str, keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        text = variables[user].attrs.get(key)
        for word in text.split() if isinstance(text, str) else ():
            if path := resolve(variables, user, word.removesuffix(":")):
                yield path


def dimension_coordinates(variables: Variables, user: str) -> Iterator[str]:
    for dim in filter(None, variables[user].dims or ()):
        path = resolve(variables, user, dim)
        if path and variables[path].dims == (dim,):
            yield path


def coordinate_sources(arrays: Mapping[str, Source], user: str) -> dict[str, Source]:
    """Return the coordinate of each of `user`'s dimensions that has one. No other is opened."""
    found = {}
    for dim in filter(None, arrays[user].metadata.dims or ()):
        path = resolve(arrays, user, dim)
        with contextlib.suppress(ValueError, TypeError):  # it cannot be read
            if path and path != user and arrays[path].metadata.dims == (dim,):
                found[dim] = arrays[path]
    return found


def coordinates(variables: Variables, user: str) -> list[str]:
    """Return the variables that place `user`'s values: its coordinates, bounds and projection."""
    return [*dimension_coordinates(variables, user), *_referred(variables, user, _REFERENCES)]


def dimension_of(variables: Variables, name: str) -> str:
    """Return the dimension called `name`, or else the one with that `standard_name`."""
    if any(name in (metadata.dims or ()) for metadata in variables.values()) or name in variables:
        return name
    lines = (metadata for metadata in variables.values() if len(metadata.dims or ()) == 1)
    found = {m.dims[0] for m in lines if m.dims and str(m.attrs.get("standard_name")) == name}
    return (found.pop() or name) if len(found) == 1 else name


def with_coordinates(variables: Variables, names: Iterable[str]) -> list[str]:
    """Return those of `variables` that are in `names` or describe one that is, in their order."""
    found, waiting = set(), [name for name in names if name in variables]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += coordinates(variables, name)
    return [name for name in variables if name in found]


def data_variables(variables: Variables) -> list[str]:
    described = {name for user in variables for name in coordinates(variables, user)}
    return [name for name in variables if name not in described]


def main_dims(variables: Variables, ranks: Mapping[str, int], option: str) -> list[str] | None:
    """Return the dimensions that an option means by position: those of the highest-rank data.

    `ranks` has the variables that the option can mean. Returns None if one has an unnamed axis.
    """
    data = [name for name in data_variables(variables) if name in ranks]
    rank = max((ranks[name] for name in data), default=0)
    found = [variables[name].dims or (None,) for name in data if ranks[name] == rank]
    choices = list(dict.fromkeys(found))
    if len(variables) == 1 or not rank or not all(map(all, choices)):
        return None
    if len(choices) > 1:
        raise ValueError(
            f"{option} could mean the dimensions {choices[0]} or {choices[1]}; "
            "name the dimensions in it, or pick variables with --name"
        )
    return list(map(str, choices[0]))


def wider_coverage(known: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a group's first and last dates and places that more data moves outward."""
    found: dict[str, Any] = {}
    for key in known.keys() & added.keys():
        ends = known[key], added[key]
        if re.fullmatch(r"geospatial_\w+_(min|max)", key) and all(
            isinstance(n, Real) for n in ends
        ):
            end = min(ends) if key.endswith("min") else max(ends)
            found |= {key: end} if end != known[key] else {}
    for key, outermost in (("time_coverage_start", min), ("time_coverage_end", max)):
        dates = [attrs.get(key) for attrs in (known, added)]
        if all(isinstance(date, str) and re.match(r"\d{4}", date) for date in dates):
            date = outermost(map(str, dates), key=lambda date: re.sub(r"\D", "", date))
            found |= {key: date} if date != known[key] else {}
    return found


def is_longitude(name: str, attrs: Mapping[str, Any]) -> bool:
    units = str(attrs.get("units", "degrees")).lower()
    named = name.lower() in ("lon", "longitude") or str(attrs.get("standard_name")) == "longitude"
    return bool(re.fullmatch(r"degrees?[ _]?e(ast)?", units)) or (named and units.startswith("deg"))


def projections(variables: Variables) -> set[str]:
    """Return the scalars that describe a map projection in their attributes."""
    named = {name for user in variables for name in _referred(variables, user, ["grid_mapping"])}
    return {name for name in named if not variables[name].dims}


def with_references(
    metadata: Metadata, user: str, names: Container[str], changes: Mapping[str, str | None]
) -> Metadata:
    """Rewrite the attributes of `user` that refer to variables now renamed, or gone if None."""
    attrs = dict(metadata.attrs)
    for key in (*_REFERENCES, "ancillary_variables"):
        if not isinstance(text := attrs.get(key), str):
            continue
        # An entry is a name, "term: name" or, in a grid_mapping, "projection: x y".
        entry = r"\S+:(?:\s+[^\s:]+(?!\S))*|\S+"
        old, new = re.findall(entry, text), []
        for words in map(str.split, old):
            named = words if key == "grid_mapping" or len(words) == 1 else words[1:]
            paths = {word: resolve(names, user, word.removesuffix(":")) or "/" for word in named}
            changed = {word: changes[path] for word, path in paths.items() if path in changes}
            if None not in changed.values():
                new.append(" ".join(posixpath.basename(changed.get(w) or "") or w for w in words))
        if not new and old:
            del attrs[key]
        elif " ".join(new).split() != text.split():
            attrs[key] = " ".join(new)
    unchanged = all(attrs.get(key) is value for key, value in metadata.attrs.items())
    return metadata if unchanged else dataclasses.replace(metadata, attrs=attrs)


def bounded_by(variables: Variables) -> dict[str, str]:
    """Map each variable of cell bounds to the coordinate whose units it shares."""
    return {name: user for user in variables for name in _referred(variables, user, _BOUNDS)}

"""Rename the arrays of a group by patterns with `*`."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from draster._api.datasets import conventions
from draster._api.datasets.group import Group
from draster._api.datasets.joining import listed


@functools.lru_cache(256)
def _compiled(old: str, new: str) -> re.Pattern[str]:
    if new.count("*") > old.count("*"):
        raise ValueError(f"{new!r} has more * than {old!r}, whose matches they stand for")
    return re.compile("(.*?)".join(map(re.escape, old.split("*"))), re.DOTALL)


def substituted(name: str, old: str, new: str) -> str | None:
    """Return `new` with what each * of `old` matched, in order; None if `name` does not match."""
    if not (found := _compiled(old, new).fullmatch(name)):
        return None
    first, *rest = new.split("*")
    return first + "".join(map(str.__add__, found.groups(), rest))


def renamed(group: Group, rules: Mapping[str, str]) -> Group:
    """Apply each rule in turn. A name that a rule gives in full is final, so two can be swapped."""
    unused = dict(rules)

    def apply(name: str, unused: dict[str, str]) -> str:
        for old, new in rules.items():
            if "*" not in old and name.startswith(f"{old}/"):  # a whole subgroup
                found: str | None = new + name.removeprefix(old)
            elif (found := substituted(name, old, new)) is None:
                continue
            unused.pop(old, None)
            name = found or ""
            if "*" not in old:
                break
        return name

    names = {name: apply(name, unused) for name in group}
    for old in unused:
        raise ValueError(f"--rename: no array matches {old!r}; there are {listed(group)}")
    taken: dict[str, str] = {}
    for old, new in names.items():
        if "" in new.split("/") and new != old:
            raise ValueError(f"--rename would turn {old!r} into {new!r}, which is no name")
        if taken.setdefault(new, old) != old:
            raise ValueError(f"--rename would name both {taken[new]!r} and {old!r} {new!r}")
    _check_references(group, names)

    attrs: dict[str, dict[str, Any]] = {}
    for path, found in group._group_attrs.items():
        moved = apply(f"{path}/", {}) if path else ""
        kept = attrs.setdefault(moved.rstrip("/") if moved[-1:] in ("/", "") else path, {})
        if clash := [key for key in found if key in kept and repr(kept[key]) != repr(found[key])]:
            raise ValueError(
                f"--rename would merge two groups whose attribute {clash[0]!r} differs"
            )
        kept |= found
    # A group whose arrays have all left, and that says nothing itself, goes too.
    left = _groups(names) - _groups(taken)
    attrs = {path: found for path, found in attrs.items() if found or path not in left}
    return Group({new: group[old] for old, new in names.items()}, attrs)


def _groups(names: Mapping[str, str]) -> set[str]:
    return {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}


def _check_references(group: Group, names: Mapping[str, str]) -> None:
    """Raise `ValueError` if an array would lose a coordinate, which it knows only by name."""
    before = {name: array._expr.metadata for name, array in group.items()}
    after = {names[name]: metadata for name, metadata in before.items()}
    for name in before:
        found = conventions.coordinates(after, names[name])
        for other in conventions.coordinates(before, name):
            if names[other] not in found and other != name:
                raise ValueError(
                    f"--rename would part {name!r} from its coordinate {other!r}; "
                    "rename coordinates and dimensions with xarray"
                )

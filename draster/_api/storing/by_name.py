"""Apply an option to all arrays, or to those that it names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from draster._api.datasets import conventions
from draster._api.datasets.files import matching
from draster._expr.nodes import Expr
from draster._storage.sink import LONE_NAME


def by_name(option: Any, names: Sequence[str], usual: Sequence[str], what: str) -> dict[str, Any]:
    """Return the value for each array that has one. Raise `ValueError` for a name that none has.

    A plain value, or that of the key None, is for the `usual` arrays. Where several keys match an
    array, its own name wins, and then the key that matches the fewest.
    """
    if not isinstance(option, Mapping):
        option = {None: option}
    if bad := [key for key in option if not isinstance(key, str | None)]:
        raise TypeError(f"the keys of {what} must be names of arrays, not {bad[0]!r}")
    shown = {name or LONE_NAME: name for name in names}
    matches = {
        key: matching(list(shown), [key], f"{what}: the result")
        for key in option
        if key is not None
    }
    values = dict.fromkeys(usual, option.get(None))
    for key in sorted(matches, key=lambda key: (key in shown, -len(matches[key]))):
        values |= {shown[name]: option[key] for name in matches[key]}
    return {name: value for name, value in values.items() if value is not None}


def data_arrays(exprs: Mapping[str, Expr], group_attrs: Mapping[str, Any]) -> list[str]:
    """Return the arrays that are no coordinates, of another array or of a group."""
    listed = {
        conventions.resolve(exprs, f"{group}/".lstrip("/"), word)
        for group, attrs in group_attrs.items()
        for word in str(attrs.get("coordinates", "")).split()
    }
    data = conventions.data_variables({name: expr.metadata for name, expr in exprs.items()})
    return [name for name in data if name not in listed]

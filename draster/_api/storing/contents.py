"""Convert whatever `store` is given into expressions by name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from draster._api.conversion.array_conversion import to_expr
from draster._api.datasets.group import Group
from draster._api.handle import Handle
from draster._expr.nodes import Expr
from draster._extras import is_instance
from draster._formats.foreign import wrap_group

GroupAttrs = Mapping[str, Mapping[str, Any]]


def contents_of(x: Any, *, packed: bool = True) -> tuple[dict[str, Expr], GroupAttrs]:
    """The arrays by name, where a lone one is named "", and the attributes of their groups.

    Unless `packed`, xarray's floats stay floats, whatever their encoding says.
    """
    if isinstance(x, Handle):
        return {"": x._expr}, {}
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"{x!r} stands where an array should; to store a file, use draster.open")
    members, found = _as_group(x, packed)
    if members is None:
        return {"": to_expr(x)}, {}
    exprs, group_attrs = {}, dict(found)
    for name, value in members.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"the name of an array must be text that is not empty, not {name!r}")
        if isinstance(value, Handle) and name not in exprs:  # nearly all are
            exprs[name] = value._expr
            continue
        inner, inner_attrs = contents_of(value, packed=packed)
        for path, expr in inner.items():
            if (key := _below(name, path)) in exprs:
                raise ValueError(f"two arrays are named {key!r}")
            exprs[key] = expr
        for path, attrs in inner_attrs.items():
            group_attrs[_below(name, path)] = attrs
    return exprs, group_attrs


def _below(name: str, path: str) -> str:
    return f"{name}/{path}" if path else name


def _as_group(x: Any, packed: bool) -> tuple[Mapping[Any, Any] | None, GroupAttrs]:
    if any(is_instance(x, "xarray", kind) for kind in ("Dataset", "DataArray", "DataTree")):
        from draster._api.storing.xarray_group import group_from_dataset

        x = group_from_dataset(x, packed=packed)
    if isinstance(x, Group):
        return x._own(x._arrays), x._group_attrs
    if group := wrap_group(x):
        return group[0], {"": group[1]}
    return (x if isinstance(x, Mapping) else None), {}

"""Record the dtypes of attributes, which JSON lacks.

A group holds the record for itself and for its arrays, since xarray hides a group's attributes
whose names start with "_nc", but not those of a version 3 array. An array that lies in no group,
which xarray does not open, holds its own.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._formats.in_place import LAST_APPEND
from draster._formats.zarr.masks import MASK
from draster._formats.zarr.nodes import Node

_RECORD = "_nc_attribute_types"
_ITSELF = "."
_NUMBER = re.compile(r"[<|]([iu][1248]|f[248])")
_TEXT = re.compile("string|bytes|utf")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def with_records(
    nodes: Mapping[str, Node], given: Mapping[str, Mapping[str, Any]]
) -> dict[str, Node]:
    """Note in each group the dtypes of the `given` attributes that reading JSON would not give."""
    records: dict[str, dict[str, Any]] = {}
    for path, node in nodes.items():
        group, _, name = path.rpartition("/") if node.is_array else (path, "", _ITSELF)
        if types := _types(given.get(path, {}), node):
            records.setdefault(group, {})[name or _ITSELF] = types
    noted = dict(nodes)
    for path, record in records.items():
        marker, document, attrs = nodes[path]
        attrs = {**attrs, _RECORD: record}
        inline = {"attributes": attrs} if "attributes" in document else {}
        noted[path] = Node(marker, {**document, **inline}, attrs)
    return noted


def _types(given: Mapping[str, Any], node: Node) -> dict[str, str]:
    types = {}
    for key, value in given.items():
        if key == MASK and node.is_array:
            # A mask of text is no attribute, for xarray's sake. The fill value stands for it.
            hidden = isinstance(value, str | bytes) and key not in node.attrs
            if (
                hidden
                and node.marker == "zarr.json"
                and _TEXT.search(str(node.document["data_type"]))
            ):
                types[key] = "text"
        elif isinstance(value, np.ndarray | np.generic) and key in node.attrs:
            name = value.dtype.newbyteorder("<").str
            if _NUMBER.fullmatch(name) and np.asarray(node.attrs[key]).dtype != name:
                types[key] = name
    return types


def typed_attrs(node: Node, group: Node, name: str = _ITSELF) -> dict[str, Any]:
    """Return the attributes of `node`, which is `group` or its member `name`, with their dtypes."""
    attrs = {key: value for key, value in node.attrs.items() if key not in (_RECORD, LAST_APPEND)}
    record = group.attrs.get(_RECORD)
    types = record.get(name) if isinstance(record, dict) else None
    for key, dtype in types.items() if isinstance(types, dict) else ():
        if key == MASK and dtype == "text" and isinstance(node.document.get("fill_value"), str):
            attrs.setdefault(MASK, node.document["fill_value"])
        elif key in attrs and _NUMBER.fullmatch(str(dtype)):
            attrs[key] = _as_type(attrs[key], np.dtype(dtype).newbyteorder("="))
    return attrs


def _as_type(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return `value` as it is if `dtype` cannot hold it, as when another program has changed it."""
    with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
        items = np.asarray(value, object)
        numbers = [float(item) if item in _NOT_FINITE else item for item in items.flat]
        typed = np.array(numbers, dtype)
        if all(a == b or (a != a and b != b) for a, b in zip(typed.tolist(), numbers, strict=True)):
            return typed.reshape(items.shape)[()]
    return value

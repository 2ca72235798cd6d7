"""Attributes as strict JSON, which has no NaN, no bytes and no text but Unicode."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

_SURROGATE = re.compile("[\ud800-\udfff]")  # stands for a byte that is not UTF-8


def is_utf8(text: str) -> bool:
    return not _SURROGATE.search(text)


def json_attrs(attrs: Mapping[Any, Any], owner: str) -> dict[str, Any]:
    """Return `attrs` as JSON data, with a warning for each that is changed or dropped."""
    plain: dict[str, Any] = {}
    for key, value in attrs.items():
        changes: list[str] = []
        try:
            name = _text(key if isinstance(key, bytes) else str(key), changes)
            _add(plain, name, _plain(value, changes))
        except (TypeError, ValueError, RecursionError) as error:
            changes = [f"is left out: {error}"]
        if changes:
            warn_of_attribute(key, owner, " and ".join(dict.fromkeys(changes)))
    return plain


def json_value(value: Any) -> Any:
    """Return `value` as JSON data, silently turning whatever JSON lacks into text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        keys = (k if isinstance(k, str | int | float | None) else str(k) for k in value)
        return dict(zip(keys, map(json_value, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float | None) else str(value)


def warn_of_attribute(key: Any, owner: str, what: str) -> None:
    warnings.warn(f"the attribute {key!r} of {owner} {what}", stacklevel=2)


def _add(members: dict[str, Any], name: str, value: Any) -> None:
    if name in members:
        raise ValueError(f"two keys would both be {name!r}")
    members[name] = value


def _text(value: str | bytes, changes: list[str]) -> str:
    text = (
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str.__str__(value)
    )
    if not is_utf8(text):
        changes.append(r"is not UTF-8, so its other bytes are written as escapes such as \xfc")
    return _SURROGATE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def _plain(value: Any, changes: list[str]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char in "mMgG":
        value = value.astype({"g": float, "G": complex}.get(value.dtype.char, str))
    if hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case str() | bytes():
            return _text(value, changes)
        case float() if not math.isfinite(value):
            text = json.dumps(value)
            changes.append(f"holds {text}, which JSON lacks, so that is written as text")
            return text
        case None | int() | float():
            return json.loads(json.dumps(value))  # the number behind an enumeration's member
        case list() | tuple():
            return [_plain(item, changes) for item in value]
        case set() | frozenset():
            return [_plain(item, changes) for item in sorted(value, key=repr)]
        case Mapping():
            members: dict[str, Any] = {}
            for key, item in value.items():
                name = _plain(key, changes)
                name = name if isinstance(name, str) else json.dumps(name)
                _add(members, name, _plain(item, changes))
            return members
    kind = type(value)
    if kind.__str__ is object.__str__ and not isinstance(value, complex):
        raise TypeError(f"JSON has no {kind.__name__}")
    changes.append(f"holds a {kind.__name__}, which JSON lacks, so that is written as text")
    return _text(str(value), changes)

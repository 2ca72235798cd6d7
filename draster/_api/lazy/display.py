"""Show a lazy array as text or HTML, without reading stored data."""

from __future__ import annotations

import html
import math

import numpy as np

from draster._api.conversion import values
from draster._expr.materialize import device_of
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._sizes import format_size

_SHOWN_ITEMS = 100
_SHOWN_SOURCES = 3


def text(expr: Expr) -> str:
    fields = ", ".join(f"{name}={value}" for name, value in _fields(expr).items())
    if (shown := _small_values(expr)) is not None:
        prefix = "draster.Array("
        return f"{prefix}{np.array2string(shown, separator=', ', prefix=prefix)}, {fields})"
    return f"draster.Array({fields}, size={format_size(expr.nbytes)}, from {_origin(expr)!r})"


def inline(expr: Expr) -> str:
    chunks = expr.metadata.chunks
    return f"draster.Array<chunks={chunks}>" if chunks else "draster.Array"


def table(expr: Expr) -> str:
    rows = _fields(expr) | {"size": format_size(expr.nbytes)}
    if cell := expr.metadata.chunks:
        count = math.prod([-(-n // c) for n, c in zip(expr.shape, cell, strict=True)])
        rows["chunks"] += f": {count:,} of {format_size(math.prod(cell) * expr.dtype.itemsize)}"
    rows["from"] = _origin(expr)
    if (shown := _small_values(expr)) is not None:
        rows["values"] = str(shown)
    style = 'style="text-align: left; white-space: pre-wrap"'
    body = "".join(
        f"<tr><th {style}>{name}</th><td {style}>{html.escape(value)}</td></tr>"
        for name, value in rows.items()
    )
    return f"<table><caption {style}>draster.Array</caption>{body}</table>"


def _fields(expr: Expr) -> dict[str, str]:
    fields = {"shape": str(expr.shape), "dtype": str(expr.dtype)}
    if any(expr.metadata.dims or ()):
        fields["dims"] = str(expr.metadata.dims)
    if expr.metadata.chunks:
        fields["chunks"] = str(expr.metadata.chunks)
    if device_of(expr) != "cpu":
        fields["device"] = repr(device_of(expr))
    return fields


def _small_values(expr: Expr) -> np.ndarray | None:
    if expr.size > _SHOWN_ITEMS or not values.in_memory(expr) or device_of(expr) != "cpu":
        return None
    return values.load(expr, "showing an array")


def _origin(expr: Expr) -> str:
    labels = list(dict.fromkeys(source.label for source in sources(expr)))
    more = f" and {len(labels) - _SHOWN_SOURCES:,} more" if len(labels) > _SHOWN_SOURCES else ""
    return ", ".join(labels[:_SHOWN_SOURCES]) + more

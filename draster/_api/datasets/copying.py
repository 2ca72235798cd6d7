"""Work out what `draster copy` stores, from the opened files and the command's options."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from draster._api.datasets.editing import edited
from draster._api.datasets.files import Opened
from draster._api.datasets.group import Group
from draster._api.datasets.picking import pick
from draster._api.lazy.array import Array
from draster._formats.registry import target_format


def prepare_copy(
    opened: Opened,
    target: str,
    *,
    names: Sequence[str],
    drop: Sequence[str],
    concat: int | str | None,
    apply_to: Sequence[str],
    select: Any,
    pattern: str | None,
    sizes: dict[str, int] | None,
    **options: Any,
) -> tuple[Array | Group, dict[str, Any]]:
    """Pick, join, select and rearrange the arrays. Return them, and the options for `plan`."""
    new = target_format(target) if options["region"] is None else None
    x = pick(opened.without(drop), names, concat, lone=not new or new.one_array)
    if new and new.find_shards and isinstance(options["shards"], tuple):
        shards = options["shards"]
        options["shards"] = shards[0] if len(shards) == 1 else shards  # a number of files
    if isinstance(x, Group) and names and len(x) == 1 and new and not new.needs_names:
        (only,) = x.values()
        # Only xarray needs the group, and it cannot open an array with an unnamed axis.
        if not all(only._expr.metadata.dims or [None]):
            x = only
    asked = [options[key] for key in ("chunks", "shards") if isinstance(options[key], dict)]
    by_name = any(isinstance(axis, str) for option in asked for axis in option)
    if pattern and isinstance(x, Array) and x._expr.metadata.dims is None and by_name:
        # With `dims` set, the pattern names the axes, so that the options can refer to them.
        metadata = dataclasses.replace(x._expr.metadata, dims=(None,) * x.ndim)
        x = Array(x._expr.with_metadata(metadata))
    return edited(x, apply_to, select, pattern, sizes or {}), options

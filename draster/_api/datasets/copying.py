"""Work out what `draster copy` stores, from the opened files and the command's options."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from draster._api.archives.destination import Destination
from draster._api.datasets.editing import edited
from draster._api.datasets.files import Opened
from draster._api.datasets.group import Group
from draster._api.datasets.labels import select_labels
from draster._api.datasets.opening import Concat
from draster._api.datasets.picking import pick
from draster._api.datasets.renaming import renamed
from draster._api.datasets.shuffling import shuffled
from draster._api.lazy.array import Array
from draster._api.storing.by_name import by_name, data_arrays
from draster._storage.marks import is_float, is_real


def prepare_copy(
    opened: Opened,
    place: Destination,
    *,
    names: Sequence[str],
    drop: Sequence[str],
    concat: Concat,
    apply_to: Sequence[str],
    select: Any,
    pattern: str | None,
    sizes: dict[str, int] | None,
    astype: Mapping[str | None, np.dtype[Any]] | None,
    sel: Mapping[str, Sequence[str]] | None = None,
    rename: Mapping[str, str] | None = None,
    shuffle: int | None = None,
    **options: Any,
) -> tuple[Array | Group, dict[str, Any]]:
    """Pick, join, select and rearrange the arrays. Return them, and the options for `plan`."""
    new = None if place.in_place else place.format
    lone = place.holds_one_array() or bool(new and place.is_member and len(names) == 1)
    if concat is None and len(opened.files) > 1:
        concat = place.append
    edit = functools.partial(select_labels, labels=sel) if sel else None
    x = pick(opened.without(drop), names, concat, lone=lone, edit=edit)
    if new and new.find_shards and isinstance(options["shards"], tuple):
        shards = options["shards"]
        options["shards"] = shards[0] if len(shards) == 1 else shards  # a number of files
    if isinstance(x, Group) and names and len(x) == 1 and new and not (new.needs_names or rename):
        (only,) = x.values()
        # Only xarray needs the group, and it cannot open an array with an unnamed axis.
        metadata = only._expr.metadata
        if not all(metadata.dims or [None]) or metadata.encoding.get("inferred_dims"):
            x = only
    asked = [options[key] for key in ("chunks", "shards") if isinstance(options[key], dict)]
    by_dim = any(isinstance(axis, str) for option in asked for axis in option)
    by_dim |= bool(new and new.only_images) or any(
        map(options.get, ("levels", "pixel_size", "channels"))
    )
    if pattern and isinstance(x, Array) and x._expr.metadata.dims is None and by_dim:
        # With `dims` set, the pattern names the axes, so that the options can refer to them.
        metadata = dataclasses.replace(x._expr.metadata, dims=(None,) * x.ndim)
        x = Array(x._expr.with_metadata(metadata))
    unedited = None if select is None and pattern is None else x
    x = edited(x, apply_to, select, pattern, sizes or {})
    if shuffle is not None:
        stacked = opened.stacked and concat is None and not opened.fields
        x = shuffled(x, shuffle, apply_to, unedited, len(opened.files) if stacked else None)
    if isinstance(x, Group):
        x = _cast(x, astype) if astype else x
        return renamed(x, rename) if rename else x, options
    if rename:
        raise ValueError("--rename is for the arrays of a group, and the result is one array")
    # A lone array goes by the name that picked it.
    own = [names[0] if len(names) == 1 else ""]
    for key in ("compressor", "keepbits"):
        options[key] = by_name(options[key], own, own, f"--{key}").get(own[0])
    dtype = by_name(astype, own, own, "--astype").get(own[0])
    return x if dtype is None else x.astype(dtype), options


def _cast(group: Group, astype: Mapping[str | None, np.dtype[Any]]) -> Group:
    """Cast arrays of a group. A coordinate is cast only if it is named in full."""
    exprs = {name: array._expr for name, array in group.items()}
    data = data_arrays(exprs, group._group_attrs)
    usual = []
    if (dtype := astype.get(None)) is not None:
        fits, kind = (is_float, "floating-point") if is_float(dtype) else (is_real, "numeric")
        if not (usual := [name for name in data if fits(exprs[name].dtype)]):
            raise ValueError(
                f"--astype {dtype} is for {kind} data, and there is none; "
                f"name the arrays to cast, as in --astype NAME={dtype}"
            )
    named = {word.strip(" /") for key in astype if key for word in [key, *key.split(",")]}
    allowed = named.union(data)
    dtypes = by_name(astype, list(exprs), usual, "--astype")
    return group | {name: group[name].astype(dtypes[name]) for name in dtypes if name in allowed}

"""Keeping stored numbers from landing under attributes that would make them mean something else."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from draster._expr.build import NO_METADATA
from draster._expr.nodes import Expr
from draster._expr.tree import sources

_WAY_OUT = (
    "open the files together with dr.open([...], concat=...), which converts them, or convert the "
    "values by arithmetic, which drops the attributes"
)


def check_joinable(arrays: Sequence[Expr]) -> None:
    """A join takes the attributes of its first array that is not a bare one from memory."""
    first = next((number for number, x in enumerate(arrays) if x.metadata is not NO_METADATA), None)
    if first is None:
        return
    for number, x in enumerate(arrays):
        check_readable_as(x, f"array {number}", arrays[first], f"array {first}")


def check_readable_as(x: Expr, label: str, host: Expr, host_label: str) -> None:
    """Raise, or warn, unless the values of `x` mean the same under the attributes of `host`."""
    own, theirs = x.metadata.attrs, host.metadata.attrs
    # Numbers of the host's own kind that come with no attributes are taken to be stored ones.
    if own is theirs or not x.size or not (own or (theirs and x.dtype.kind != host.dtype.kind)):
        return

    def difference(key: str) -> str:
        both = f"{_stated(x, key)}, and {_stated(host, key)}"
        return f"{label} and {host_label} differ in {key} ({both})"

    if x.dtype.kind in "iuf" and host.dtype.kind in "iuf" and (key := _unlike_encoding(x, host)):
        raise ValueError(
            f"{difference(key)}, so their stored numbers do not mean the same; {_WAY_OUT}"
        )
    if key := unlike_quantity(own, theirs):  # often meant, as when variables become channels
        warnings.warn(
            f"{difference(key)}, and the result claims the latter for all its values. Convert "
            "them by arithmetic, which drops the attributes; x * 1 only drops them",
            stacklevel=2,
        )


def _stated(x: Expr, key: str) -> str:
    file = next((f" in {source.label}" for source in sources(x) if source.locations), "")
    return f"{x.metadata.attrs.get(key)}{file}"


def unlike_quantity(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """What both state and no conversion of ours can reconcile, such as K and degC."""
    from draster._api.datasets.reconcile import FLAG_ATTRS, same, single_spaced

    stated = (key for key in ("units", *FLAG_ATTRS) if key in own and key in theirs)
    return next((k for k in stated if not same(*map(single_spaced, (own[k], theirs[k])))), None)


def _unlike_encoding(x: Expr, host: Expr) -> str | None:
    from draster._api.datasets import time_units
    from draster._storage.recoded import Packing

    own, theirs = x.metadata.attrs, host.metadata.attrs
    a, b = Packing.of(own, x.dtype), Packing.of(theirs, host.dtype)
    marker = "_FillValue" if "_FillValue" in own else "missing_value"
    agrees = {
        "scale_factor": a.scale == b.scale,
        "add_offset": a.offset == b.offset,
        "_Unsigned": a.kind == b.kind or not own,
        marker: set(a.missing) <= set(b.missing),
    }
    units = [own.get("units"), theirs.get("units")]
    if all(map(time_units.is_date, units)):
        calendars = [time_units.calendar_name(attrs.get("calendar")) for attrs in (own, theirs)]
        agrees["units"] = str(units[0]).split() == str(units[1]).split()
        agrees["calendar"] = time_units.calendars_agree(units, calendars)
    return next((key for key, same in agrees.items() if not same), None)

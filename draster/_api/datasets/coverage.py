"""Keep true the attributes by which a group says which dates and places it covers (ACDD)."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from draster._api.datasets import conventions, time_units
from draster._api.datasets.group import Group
from draster._api.lazy.array import Array
from draster._expr.nodes import Expr


def narrowed(x: Group, arrays: Mapping[str, Expr]) -> Group:
    """Return the group with these selections of its arrays, less the attributes that they belie."""
    result = x | {name: Array(expr) for name, expr in arrays.items()}
    data = conventions.data_variables({name: x[name]._expr.metadata for name in x})
    cut = [name for name in arrays if name not in data and arrays[name].size != x[name].size]
    dates = [time_units.is_date(x[name]._expr.metadata.attrs.get("units")) for name in cut]
    prefixes = ("time_coverage_",) * any(dates) + ("geospatial_",) * (not all(dates))
    stale = [key for key in result.attrs if key.startswith(prefixes) and not key.endswith("units")]
    for key in stale:
        del result.attrs[key]
    if stale:
        warnings.warn(f"dropped what a selection makes untrue: {', '.join(stale)}", stacklevel=2)
    return result

"""Check that an xarray variable's values fit the dtype that its encoding gives them.

xarray keeps an encoding through joins and assignments, and packs by it even if values overflow.
"""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

import dask
import numpy as np
import xarray as xr
from dask.base import is_dask_collection
from xarray import conventions

from draster._api.datasets.reconcile import same
from draster._regions.box import Grid, contiguous_cell
from draster._storage.marks import FILL_ATTRS, VALID_ATTRS

_SCALING = ("scale_factor", "add_offset")
_PACKING = ("dtype", *_SCALING, *FILL_ATTRS, "_Unsigned")
_TIME_UNITS = ("units", "calendar")
_BLOCK_ITEMS = 2**18
_DATA_FIELD = "_data"  # private to xarray; the public `data` loads what is still in its file


def wrapped_array(variable: xr.Variable) -> Any:
    """Return what holds the variable's values, or failing that the variable, which is slower."""
    return getattr(variable, _DATA_FIELD, variable)


def with_fitting_encoding(name: str, variable: xr.Variable) -> xr.Variable:
    """Return the variable, with a warning and without its packing if that would change values."""
    encoding = variable.encoding
    if variable.dtype.kind in "OSUT" and _cuts_text(encoding.get("dtype")):
        variable = variable.copy(deep=False)
        variable.encoding = {key: value for key, value in encoding.items() if key != "dtype"}
        return variable
    is_time = variable.dtype.kind in "mM" or (variable.dtype.kind == "O" and "units" in encoding)
    is_number = is_time or variable.dtype.kind in "iuf"
    if not is_number or not variable.size or encoding.get("dtype") is None:
        return variable
    stored, scaled = np.dtype(encoding["dtype"]), any(key in encoding for key in _SCALING)
    wide = stored == np.int64 if is_time else np.can_cast(variable.dtype, stored)
    rounds = is_time and stored.kind == "f" and stored.itemsize < 8 and "units" in encoding
    if not (stored.kind in "iub" or rounds) or (wide and not scaled):
        return variable
    if _is_as_decoded(variable) or _all_fit(variable.to_base_variable()):
        return variable
    stale = [key for key in VALID_ATTRS if scaled and key in variable.attrs]
    warnings.warn(
        f"the values of {name!r} do not fit the {stored} of its encoding, so they are stored "
        f"unpacked{''.join(f', without {key}' for key in stale)}. To pack them, give its "
        "encoding a dtype, scale_factor, add_offset and _FillValue that fit",
        stacklevel=2,
    )
    variable = variable.copy(deep=False)
    variable.encoding = {key: value for key, value in encoding.items() if key not in _PACKING}
    variable.encoding |= {"dtype": np.dtype(np.float64)} if rounds else {}
    variable.attrs = {key: value for key, value in variable.attrs.items() if key not in stale}
    return variable


def _cuts_text(dtype: Any) -> bool:
    """Tell whether an encoding's dtype is a string of fixed length. "S1" asks for characters."""
    stored = np.dtype(object if dtype is None else dtype)
    return stored.kind in "SU" and stored.itemsize > 1


def _is_as_decoded(variable: xr.Variable) -> bool:
    """Tell whether the values are still in their file, packed just as the encoding says."""
    layer = wrapped_array(variable)
    used: dict[str, Any] = {}
    while type(layer).__module__.startswith("xarray.co") and hasattr(layer, "array"):
        used |= getattr(getattr(layer, "func", None), "keywords", {})
        layer = layer.array
    encoding = variable.encoding
    fills = {v for key in FILL_ATTRS if key in encoding for v in np.ravel(encoding[key]).tolist()}
    return (
        isinstance(layer, xr.backends.BackendArray)
        and layer.dtype == encoding["dtype"]  # type: ignore[attr-defined]
        and "_Unsigned" not in encoding
        and all(same(used.get(key), encoding.get(key)) for key in _SCALING)
        and fills == set(used.get("encoded_fill_values", ()))
    )


def _all_fit(variable: xr.Variable) -> bool:
    keys = (*_PACKING, *(() if variable.dtype.kind in "iuf" else _TIME_UNITS))
    packing = {key: variable.encoding[key] for key in keys if key in variable.encoding}
    fits = functools.partial(_fits, packing=packing)
    with warnings.catch_warnings(action="ignore"):  # xarray's, of the very faults looked for
        if is_dask_collection(variable):
            from draster.scheduling.graphs.query_planning import as_graph_array

            blocks = as_graph_array(variable.data).to_delayed().ravel().tolist()
            return all(dask.compute(*map(dask.delayed(fits), blocks)))
        preferred = variable.encoding.get("preferred_chunks") or {}
        chunk = [int(np.max(preferred.get(dim, 1))) for dim in variable.dims]
        counts = Grid(variable.shape, tuple(chunk)).counts
        cell = contiguous_cell(counts, max(1, _BLOCK_ITEMS // math.prod(chunk)))
        grid = Grid(variable.shape, tuple([n * c for n, c in zip(cell, chunk, strict=True)]))
        return all(fits(variable[box.slices].values) for box in grid.boxes())


def _fits(block: Any, packing: dict[str, Any]) -> bool:
    """Tell whether xarray reads back what it packs, to within a step of the packing."""
    step = abs(float(np.ravel(packing.get("scale_factor", 1))[0]))
    offset = abs(float(np.ravel(packing.get("add_offset", 0))[0]))
    flat = np.ravel(block)
    for start in range(0, flat.size, _BLOCK_ITEMS):
        values = flat[start : start + _BLOCK_ITEMS]
        try:
            back = _round_trip(values, packing)
        except OverflowError:
            return False
        if values.dtype.kind not in "iuf" and np.dtype(packing["dtype"]).kind == "f":
            wide = _round_trip(values, packing | {"dtype": np.float64})
            # Times that were read from such floats are off by no more than their decoding.
            if not np.allclose(back, wide, 1e-12, 1e-6, equal_nan=True):
                return False
            continue
        if values.dtype.kind not in "iuf":
            units = {key: packing[key] for key in _TIME_UNITS if key in packing}
            values = _round_trip(values, units | {"dtype": np.int64})
            values = np.where(values == np.iinfo(np.int64).min, np.nan, values)
        rounding = 4 * float(np.finfo(np.float32).eps)
        if not np.allclose(back, values, rounding, step + rounding * offset, equal_nan=True):
            return False
    return True


def _round_trip(values: np.ndarray, encoding: dict[str, Any]) -> np.ndarray:
    """Return the values as they are read back, with times left as numbers."""
    with np.errstate(all="ignore"):
        packed = conventions.encode_cf_variable(xr.Variable("x", values, encoding=encoding))
        read = conventions.decode_cf_variable(
            "x", packed, decode_times=False, decode_timedelta=False
        )
        return read.values

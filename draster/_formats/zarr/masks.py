"""The CF attributes that mark missing data, as xarray keeps them in a Zarr group.

For `_FillValue`, version 2 uses the array's fill value. Version 3 has an attribute, where floats
and bytes are in base64. In `Metadata.attrs` it is a plain value, as in NetCDF.
"""

from __future__ import annotations

import base64
import struct
from typing import Any

import numpy as np

from draster._formats.json_values import warn_of_attribute

MASK = "_FillValue"


def _numbers(value: Any) -> np.ndarray:
    """Return the floats or complex numbers of an attribute, and none if it is of another kind."""
    try:
        values = np.ravel(value)
    except ValueError:  # ragged
        return np.empty(0)
    if values.dtype.isbuiltin == 2:
        return values.astype(float)
    return values if values.dtype.kind in "fc" else np.empty(0)


def _in_json(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values.dtype.kind != "c")


def json_lacks(value: Any) -> bool:
    """Tell whether an attribute holds NaN, an infinity or a complex number."""
    return not _in_json(_numbers(value)).all()


def restate_masks(attrs: dict[str, Any], dtype: np.dtype[Any], owner: str) -> None:
    """Say what is missing without the numbers that JSON lacks. As text, they would mislead."""
    for key in ("missing_value", "valid_range", "valid_min", "valid_max"):
        if not json_lacks(attrs.get(key)):
            continue
        values = _numbers(attrs.pop(key))
        held, lacked = values[_in_json(values)], values[~_in_json(values)]
        outcome = "is left out"
        if key == "valid_range" and values.size == 2 and held.size:
            bound = "valid_min" if np.isfinite(values[0]) else "valid_max"
            attrs[bound], outcome = held[0], f"is written as {bound}"
        elif key == "missing_value":
            if held.size:
                attrs[key], outcome = held, "keeps only its other values"
            # NaN is missing whether or not an attribute says so, so it gives way.
            marker = min(lacked, key=np.isnan)
            mask = _numbers(attrs.get(MASK, np.nan))
            free = mask.size == 1 and np.isnan(mask[0]) and not (held.size and np.isnan(marker))
            if free and dtype.kind in "fc":
                attrs[MASK], outcome = marker, f"gives that value to {MASK}"
        warn_of_attribute(key, owner, f"holds {lacked[0]}, which JSON lacks, so it {outcome}")


def decode_mask(value: Any, dtype: np.dtype[Any]) -> Any | None:
    """Return the value behind a version 3 attribute, or None if that is plain already."""
    try:
        if dtype.kind == "S":
            return base64.b64decode(value, validate=True)
        if dtype.kind == "f":
            return struct.unpack("<d", base64.b64decode(value, validate=True))[0]
        if dtype.kind == "c":
            return complex(*(struct.unpack("<d", base64.b64decode(part))[0] for part in value))
    except (ValueError, TypeError, struct.error):
        pass
    return None


def encode_mask(fill: Any, dtype: np.dtype[Any]) -> Any:
    """Return the version 3 attribute for a scalar of `dtype`."""
    if dtype.kind == "c":
        return [encode_mask(part, part.dtype) for part in (fill.real, fill.imag)]
    if dtype.kind in "fS":
        data = bytes(fill) if dtype.kind == "S" else struct.pack("<d", fill)
        return base64.b64encode(data).decode()
    return fill

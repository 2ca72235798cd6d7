"""CF's `_FillValue`, the value that marks missing data, as xarray keeps it in a Zarr group.

Version 2 uses the array's fill value for it. Version 3 has an attribute, where floats and bytes
are in base64. In `Metadata.attrs` it is a plain value, as in NetCDF.
"""

from __future__ import annotations

import base64
import struct
from typing import Any

import numpy as np

MASK = "_FillValue"


def decode_mask(value: Any, dtype: np.dtype[Any]) -> Any | None:
    """The value behind a version 3 attribute, or None if that is plain already."""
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
    """The version 3 attribute for a scalar of `dtype`."""
    if dtype.kind == "c":
        return [encode_mask(part, part.dtype) for part in (fill.real, fill.imag)]
    if dtype.kind in "fS":
        data = bytes(fill) if dtype.kind == "S" else struct.pack("<d", fill)
        return base64.b64encode(data).decode()
    return fill

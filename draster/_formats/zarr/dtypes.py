"""Data types and fill values as Zarr's JSON spells them.

Numbers are spelt here, as zarr-python is slow to import and has no `ml_dtypes`. It does the rest.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from draster._formats.json_values import is_utf8
from draster._formats.zarr.quiet import quietly

TEXT = np.dtype(object)  # stands for variable-length strings

_NUMBERS = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
# The `ml_dtypes` that have a registered Zarr 3 name.
_EXTENSIONS = frozenset(
    ["bfloat16", "int2", "int4", "uint2", "uint4", "float4_e2m1fn"]
    + [f"float6_{kind}" for kind in ("e2m3fn", "e3m2fn")]
    + [f"float8_{kind}" for kind in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")]
    + [f"float8_{kind}" for kind in ("e5m2", "e5m2fnuz", "e8m0fnu")]
)


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _NUMBERS or dtype.name in _EXTENSIONS


def _zarr_type(dtype: np.dtype[Any], zarr_format: int) -> Any:
    from zarr.dtype import parse_dtype

    return parse_dtype(dtype, zarr_format=zarr_format)  # type: ignore[arg-type]


def parse_dtype(name: Any, zarr_format: int) -> np.dtype[Any]:
    """Return the dtype. In version 3 it is native, since a codec gives the byte order."""
    if isinstance(name, str) and name in _EXTENSIONS:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    if zarr_format == 2:
        return np.lib.format.descr_to_dtype(name)
    if name == "string":
        return TEXT
    if isinstance(name, str) and name in _NUMBERS:
        return np.dtype(name)
    from zarr.dtype import data_type_registry

    return data_type_registry.match_json(name, zarr_format=3).to_native_dtype()


def stored_dtype(dtype: np.dtype[Any], zarr_format: int) -> np.dtype[Any]:
    """Return the dtype without padding and, in version 3, without big-endian fields."""
    if dtype.names is None:
        return dtype
    dtype = repack_fields(dtype, recurse=True)
    return dtype.newbyteorder("<") if zarr_format == 3 else dtype


def spell_dtype(dtype: np.dtype[Any], zarr_format: int) -> Any:
    if dtype == TEXT:
        return "|O" if zarr_format == 2 else "string"
    if zarr_format == 3 and _is_number(dtype):
        return dtype.name
    if dtype.name in _NUMBERS:
        return dtype.str
    if dtype.name in _EXTENSIONS:
        raise TypeError(f"Zarr 2 has no {dtype} type: use zarr_format=3")
    try:
        with quietly():  # that a specification is not final
            name = _zarr_type(dtype, zarr_format).to_json(zarr_format=zarr_format)
        name = name["name"] if zarr_format == 2 else name
        if parse_dtype(name, zarr_format).newbyteorder("<") == dtype.newbyteorder("<"):
            return name
    except (ValueError, TypeError):
        pass
    raise TypeError(f"Zarr {zarr_format} has no {dtype} type")


def parse_fill(value: Any, dtype: np.dtype[Any], zarr_format: int) -> Any:
    if value is None:
        return None
    if dtype == TEXT:
        return value if isinstance(value, str) else None
    if not _is_number(dtype):
        with quietly():
            return _zarr_type(dtype, zarr_format).from_json_scalar(value, zarr_format=zarr_format)
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.kind == "c" and isinstance(value, list):
        part = np.dtype(f"f{dtype.itemsize // 2}")
        return np.array([parse_fill(v, part, zarr_format) for v in value], part).view(native)[0]
    if isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(native)[()]
    if isinstance(value, str):
        value = int(value) if dtype.kind in "iu" else float(value)
    return np.array(value, native).reshape(())[()]


def unstated_fill(dtype: np.dtype[Any]) -> Any:
    """Return what zarr-python puts for a missing chunk if the fill value is null, such as NaT."""
    if dtype.kind in "mM" or dtype.names:
        with contextlib.suppress(ValueError, TypeError):
            return _zarr_type(dtype, 2).default_scalar()
    return "" if dtype == TEXT else np.zeros((), dtype)


def fit_fill(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return `value` as a scalar of `dtype`, or None if it does not fit, as after a cast."""
    if isinstance(value, str) and not is_utf8(value):
        value = value.encode(errors="surrogateescape") if dtype.kind == "S" else None
    if value is None or dtype == TEXT:
        return value if isinstance(value, str) else None
    try:
        with warnings.catch_warnings(action="error"):
            fill = np.asarray(value).astype(dtype).reshape(())[()]
    except (ValueError, TypeError, OverflowError, Warning):
        return None
    return None if dtype.kind in "iub" and fill != value else fill


def spell_fill(fill: Any, dtype: np.dtype[Any], zarr_format: int) -> Any:
    if fill is None or dtype == TEXT:
        return fill
    if not _is_number(dtype):
        return _zarr_type(dtype, zarr_format).to_json_scalar(fill, zarr_format=zarr_format)
    if dtype.kind == "c":
        return [spell_fill(part, part.dtype, zarr_format) for part in (fill.real, fill.imag)]
    if "float" not in dtype.name:
        return bool(fill) if dtype.kind == "b" else int(fill)
    number = float(fill)
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"

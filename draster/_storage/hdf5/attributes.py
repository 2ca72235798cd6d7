"""HDF5 attributes to plain values and back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

# What the HDF5 and NetCDF libraries keep for themselves.
_BOOKKEEPING = frozenset(
    {
        "DIMENSION_LABELS",
        "DIMENSION_LIST",
        "REFERENCE_LIST",
        "_NCProperties",
        "_Netcdf4Coordinates",
        "_Netcdf4Dimid",
        "_nc3_strict",
    }
)


def read_attrs(node: h5py.HLObject, *, netcdf: bool) -> dict[str, Any]:
    stored = node.attrs
    attrs = {
        name: _plain(stored[name], node, netcdf) for name in stored if name not in _BOOKKEEPING
    }
    if isinstance(attrs.get("CLASS"), str) and attrs["CLASS"] == "DIMENSION_SCALE":
        del attrs["CLASS"]
        attrs.pop("NAME", None)
    fill = attrs.get("_FillValue")
    if isinstance(fill, str) and isinstance(node, h5py.Dataset) and node.dtype.kind == "S":
        attrs["_FillValue"] = fill.encode()
    return attrs


def _plain(value: Any, node: h5py.HLObject, netcdf: bool) -> Any:
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str):  # h5py leaves surrogates for bytes that are not UTF-8
        return value.encode(errors="surrogateescape").decode(errors="replace")
    if isinstance(value, h5py.Reference):
        return node.file[value].name if value else None
    if isinstance(value, np.ndarray):
        if netcdf and value.shape == (1,):  # NetCDF stores a scalar as a list of one
            return _plain(value[0], node, netcdf)
        if value.dtype.kind in "SO" or value.dtype.hasobject:
            return [_plain(item, node, False) for item in value]
    if isinstance(value, np.void) and value.dtype.names:
        return {name: _plain(value[name], node, False) for name in value.dtype.names}
    return value


def write_attrs(node: h5py.HLObject, attrs: Mapping[str, Any], *, netcdf: bool) -> None:
    for name, value in attrs.items():
        node.attrs[str(name)] = _storable(value, netcdf)


def _storable(value: Any, netcdf: bool) -> Any:
    """`value` as HDF5 can hold it; what it cannot, such as a nested mapping, becomes JSON."""
    if isinstance(value, str):
        if "\0" in value or (netcdf and value and value.isascii()):
            return np.bytes_(value.encode())  # classic NetCDF text, which every tool reads
        return str(value)
    if isinstance(value, bytes):
        return np.bytes_(value)
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind == "U" and all(isinstance(v, str) for v in np.asarray(value, object).flat):
        return array.astype(h5py.string_dtype())
    if array.dtype.kind in "biufcS" and not (netcdf and array.ndim > 1):
        if not netcdf:
            return array
        array = array.astype(np.int8) if array.dtype.kind == "b" else array
        return np.atleast_1d(array) if array.size else h5py.Empty(array.dtype)
    return json.dumps(value, default=_json_value)


def _json_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

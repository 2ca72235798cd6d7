"""HDF5 attributes to plain values and back."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from draster._errors import UnreachableError
from draster._formats.hdf5.handles import LIBRARY_ERRORS
from draster._formats.hdf5.text import decoded, encoded, encoded_items
from draster._formats.json_values import is_utf8, json_value
from draster._storage.sink import made_of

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
_CLASSES_WITHOUT_SCALES = ("DIMENSION_SCALE", "IMAGE", "PALETTE", "TABLE")
_NETCDF_STAND_INS = {"?": "i1", "e": "f4", "g": "f8"}


def read_attrs(node: h5py.HLObject, *, netcdf: bool, scale: bool = False) -> dict[str, Any]:
    """Return the attributes as plain values. Warn of any that h5py cannot read.

    It saves time to be told that `node` is a dimension `scale`.
    """
    attrs = {}
    for name in map(decoded, node.attrs):
        if name not in _BOOKKEEPING and not (scale and name in ("CLASS", "NAME")):
            try:
                attrs[name] = _plain(read_attr(node, encoded(name)), node, netcdf)
            except LIBRARY_ERRORS as error:
                warn_dropped(name, node.name, error)
    if isinstance(attrs.get("CLASS"), str) and attrs["CLASS"] == "DIMENSION_SCALE":
        del attrs["CLASS"]
        attrs.pop("NAME", None)
    fill = attrs.get("_FillValue")
    if isinstance(fill, str) and isinstance(node, h5py.Dataset) and node.dtype.kind == "S":
        attrs["_FillValue"] = encoded(fill)
    return attrs


def read_attr(node: h5py.HLObject, name: bytes) -> Any:
    """Do as `node.attrs[name]`, but faster for a C string, which most of NetCDF's are."""
    attr = h5py.h5a.open(node.id, name)
    kind = attr.get_type()
    fixed = isinstance(kind, h5py.h5t.TypeStringID) and not kind.is_variable_str()
    if fixed and kind.get_strpad() == h5py.h5t.STR_NULLTERM and attr.shape == ():
        attr.read(text := np.empty((), f"S{kind.get_size()}"), kind)
        return text.tobytes().partition(b"\0")[0]
    return node.attrs[name]


def warn_dropped(name: str, owner: str | bytes | None, reason: object) -> None:
    """Warn that an attribute is left out, unless the fault lies with the way to the file."""
    if isinstance(reason, UnreachableError | PermissionError):
        raise reason
    warnings.warn(f"dropped the attribute {name!r} of {owner!r}: {reason}", stacklevel=2)


def _plain(value: Any, node: h5py.HLObject, netcdf: bool) -> Any:
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else np.empty(0, value.dtype)
    if isinstance(value, bytes):
        return decoded(value)
    if isinstance(value, h5py.Reference):
        return _plain(node.file[value].name, node, False) if value else None
    if isinstance(value, np.ndarray):
        if netcdf and value.shape == (1,):  # NetCDF stores a scalar as a list of one
            return _plain(value[0], node, netcdf)
        if value.dtype.kind in "SO" or value.dtype.hasobject:
            return [_plain(item, node, False) for item in value]
    if isinstance(value, np.void) and value.dtype.names:
        return {name: _plain(value[name], node, False) for name in value.dtype.names}
    return value


def write_attrs(
    node: h5py.HLObject, attrs: Mapping[str, Any], *, netcdf: bool, scale: bool = False
) -> None:
    """Write the attributes, and warn of any that cannot be kept. `node` may become a `scale`."""
    for key, value in attrs.items():
        name = str(key)
        try:
            if _is_reserved(name, value, netcdf and isinstance(node, h5py.Dataset), scale):
                raise ValueError("HDF5 or NetCDF keeps that name for itself")
            if "\0" in name:
                raise ValueError("its name holds a NUL")
            node.attrs[encoded(name)] = _storable(value, netcdf)
        except LIBRARY_ERRORS as error:
            warn_dropped(name, node.name, error)


def _is_reserved(name: str, value: Any, has_scales: bool, scale: bool) -> bool:
    if name == "CLASS" and has_scales and not scale:
        return not isinstance(value, str) or value.startswith(_CLASSES_WITHOUT_SCALES)
    return name in _BOOKKEEPING or (scale and name in ("CLASS", "NAME"))


def _storable(value: Any, netcdf: bool) -> Any:
    """Convert `value` for HDF5. What it cannot hold, such as a nested mapping, becomes JSON."""
    if isinstance(value, str):
        data = encoded(value)
        if b"\0" in data or (netcdf and data and data.isascii()) or not is_utf8(value):
            return np.bytes_(data)  # classic NetCDF text, which every tool reads
        return str(value)
    if isinstance(value, bytes):
        return np.bytes_(value)
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind == "U" and not (netcdf and array.ndim > 1):
        items = np.asarray(value, object)
        if all(isinstance(item, str) and "\0" not in item for item in items.flat):
            return encoded_items(items)
    if array.dtype.kind in "biufcS" and not netcdf:
        return array
    if array.dtype.kind in "biufS" and array.ndim <= 1:
        array = array.astype(_NETCDF_STAND_INS.get(array.dtype.char, array.dtype))
        return np.atleast_1d(array) if array.size else h5py.Empty(array.dtype)
    if array.dtype.kind == "V" and not netcdf and made_of(array.dtype, "biufcSV"):
        return array
    return json.dumps(json_value(value))

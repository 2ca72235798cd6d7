"""Convert an xarray object to a group of arrays, encoded as xarray would write them."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import posixpath
import types
import uuid
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
from dask.base import is_dask_collection, tokenize
from xarray import conventions

from draster._api.datasets.group import Group
from draster._api.lazy.array import Array
from draster._api.namespace.creation import asarray
from draster._api.storing.xarray_encoding import with_encoding
from draster._api.storing.xarray_packing import with_fitting_encoding, wrapped_array
from draster._expr import build
from draster._extras import is_instance
from draster._formats.foreign import ForeignSource
from draster._regions.box import Box
from draster._storage.codecs import Codecs
from draster._storage.metadata import Metadata
from draster._storage.stored_file import StoredFile

_LONE_NAME = "__xarray_dataarray_variable__"  # what xarray calls a DataArray with no name
_ENCODING_COPIES = 4  # of a block: as stored, decoded, masked and scaled
_STORE_FIELDS = ("_filename", "_group")  # private to xarray
_PROCESS = uuid.uuid4().hex
_CHANGING_KEYS = ("scale_factor", "add_offset", "missing_value", "_Unsigned")
_EPOCH = "seconds since 1970-01-01"
_PACKING_KEYS = ("dtype", "_FillValue", *_CHANGING_KEYS)


def group_from_dataset(data: Any, *, packed: bool = True) -> Group:
    """Convert a Dataset, DataArray or DataTree, reading times, strings and values to pack."""
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=_LONE_NAME if data.name is None else data.name)
    nodes = {"": data}
    if isinstance(data, xr.DataTree):
        subtree = data.subtree_with_keys
        nodes = {posixpath.normpath(f"/{k}")[1:]: n.to_dataset(inherit=False) for k, n in subtree}
    arrays, group_attrs = {}, {}
    for path, dataset in nodes.items():
        variables, group_attrs[path] = conventions.encode_dataset_coordinates(dataset)
        variables = variables if packed else {k: _unpacked(v) for k, v in variables.items()}
        variables = {k: _encodable(with_fitting_encoding(str(k), v)) for k, v in variables.items()}
        # Together, because times share their units with their bounds.
        times = {name: v for name, v in variables.items() if v.dtype.kind in "mMO"}
        encoded, _ = conventions.cf_encoder({k: _loaded(v) for k, v in times.items()}, {})
        for name, variable in variables.items():
            if not isinstance(name, str):
                raise TypeError(f"a variable's name must be a string, not {name!r}")
            plain = not packed and variable.dtype.kind in "iuf" and _is_plain(variable)
            ready = variable if plain else encoded.get(name)
            arrays[posixpath.join(path, name)] = _array(name, variable, ready)
    return Group(arrays, group_attrs)


def _unpacked(variable: xr.Variable) -> xr.Variable:
    """Drop the encoding of values that are to take another's, so that they are rounded once."""
    if isinstance(variable, xr.IndexVariable) and variable.dtype.kind in "iuf":
        return xr.Variable(variable.dims, variable.values, variable.attrs)
    if isinstance(variable, xr.IndexVariable) and isinstance(variable.dtype, np.dtype):
        dates = variable.values
        if dates.dtype.kind == "M" and ((seconds := dates.astype("M8[s]")) == dates).all():
            attrs = {**variable.attrs, "units": _EPOCH, "calendar": "proleptic_gregorian"}
            if not {"bounds", "climatology"} & attrs.keys():  # which would share its units
                return xr.Variable(variable.dims, seconds.view(np.int64), attrs)
    if variable.dtype.kind == "f" and not variable.encoding.keys().isdisjoint(_PACKING_KEYS):
        variable = variable.copy(deep=False)
        variable.encoding = {k: v for k, v in variable.encoding.items() if k not in _PACKING_KEYS}
    return variable


def _is_plain(variable: xr.Variable) -> bool:
    in_memory = isinstance(wrapped_array(variable), np.ndarray)
    return in_memory and variable.encoding.keys().isdisjoint(_PACKING_KEYS)


def _encodable(variable: xr.Variable) -> xr.Variable:
    """Wrap a dask array made with query planning on, which lacks what xarray's encoders call."""
    if not is_dask_collection(variable) or variable.dtype.hasobject:
        return variable
    if is_instance(variable.data, "dask.array.core", "Array"):
        return variable
    return variable.copy(deep=False, data=asarray(variable.data))


def _loaded(variable: xr.Variable) -> xr.Variable:
    """Load the times, unless the encoding states their units, which depend on all values."""
    stated = {"units", "dtype"} <= variable.encoding.keys() and variable.dtype.kind != "O"
    return variable if stated and is_dask_collection(variable) else variable.compute()


def _array(name: str, variable: xr.Variable, encoded: xr.Variable | None) -> Array:
    held = wrapped_array(variable)
    lazy = is_dask_collection(variable) or (
        variable.chunks is not None and isinstance(variable.data, Array)
    )
    if encoded is None and (lazy or not variable.ndim or variable.dtype.kind in "SUT"):
        encoded = conventions.encode_cf_variable(
            variable if lazy else variable.compute(), name=name
        )
    text = False
    if encoded is not None:
        values = encoded.data
        if text := values.dtype.kind in "OT":
            values = np.array(np.asarray(values).tolist(), str).reshape(encoded.shape)
        expr = asarray(values)._expr
    else:
        empty = xr.Variable(
            variable.dims,
            np.empty((0,) * variable.ndim, variable.dtype),
            variable.attrs,
            variable.encoding,
        )
        encoded = conventions.encode_cf_variable(empty, name=name)
        if isinstance(held, np.ndarray) and _unchanged(variable, encoded):
            expr = asarray(held)._expr
        else:
            expr = build.from_source(_VariableSource(name, variable, encoded.dtype))

    attrs = {key: v for key, v in encoded.attrs.items() if not (key == "_FillValue" and v is None)}
    metadata = dataclasses.replace(
        _stored_as(variable, expr.metadata),
        dims=tuple(map(str, variable.dims)),
        attrs=attrs,
        fill_value=attrs.get("_FillValue"),
        encoding={"text": True} if text else {"encoded": True},
    )
    # Release 0.1 went no further, and its jobs are finished as they were begun.
    facts = {**metadata.encoding, "before_encoding": metadata}
    metadata = with_encoding(variable, dataclasses.replace(metadata, encoding=facts))
    return Array(expr.with_metadata(metadata))


def _unchanged(variable: xr.Variable, encoded: xr.Variable) -> bool:
    fill = variable.encoding.get("_FillValue")
    return (
        encoded.dtype == variable.dtype
        and (fill is None or fill != fill)
        and not any(key in variable.encoding for key in _CHANGING_KEYS)
    )


def _stored_as(variable: xr.Variable, metadata: Metadata) -> Metadata:
    encoding = variable.encoding
    if encoding.get("zlib"):
        compressor = Codecs(({"id": "gzip", "level": encoding.get("complevel", 4)},))
        metadata = dataclasses.replace(metadata, compressor=compressor)
    preferred = encoding.get("preferred_chunks")
    if metadata.chunks is None and preferred:
        lengths = variable.sizes.items()
        chunks = tuple(max(1, min(n, int(np.max(preferred.get(d, n))))) for d, n in lengths)
        metadata = dataclasses.replace(metadata, chunks=chunks)
    return metadata


class _VariableSource(ForeignSource):
    """Reads a variable through xarray, and encodes it a block at a time."""

    def __init__(self, name: str, variable: xr.Variable, dtype: np.dtype[Any]) -> None:
        label, metadata = f"the xarray variable {name!r}", _stored_as(variable, Metadata())
        super().__init__(wrapped_array(variable), label, dtype, metadata)
        self.name, self.variable, self.compressed = name, variable, False
        if source := variable.encoding.get("source"):
            self.locations = (source,)

    def read(self, box: Box, out: np.ndarray) -> None:
        block = self.variable.to_base_variable()[box.slices]
        out[...] = conventions.encode_cf_variable(block.as_numpy(), name=self.name).values

    def fingerprint(self) -> str:
        held = self.array
        if self.locations and os.path.isfile(path := self.locations[0]):
            pickler = _Digester()
            pickler.dump(held)
            held = pickler.hashed.hexdigest(), StoredFile.at(path)[2:]
        return tokenize(held, self.variable.attrs, self.variable.encoding)

    def overhead_bytes(self, box_bytes: int) -> int:
        items = box_bytes // self.dtype.itemsize
        chunk_bytes = 0 if self.ranged else 2 * math.prod(self.chunks) * self.dtype.itemsize
        return chunk_bytes + _ENCODING_COPIES * items * self.variable.dtype.itemsize


class _Digester(cloudpickle.Pickler):
    """Hashes an object without its open files, which pickle differently in every process."""

    def __init__(self) -> None:
        self.hashed = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.hashed.update))

    def persistent_id(self, obj: Any) -> str | None:
        if not isinstance(obj, xr.backends.AbstractDataStore):
            return None
        grouped = isinstance(obj, xr.backends.NetCDF4DataStore | xr.backends.H5NetCDFStore)
        if grouped and not all(hasattr(obj, name) for name in _STORE_FIELDS):
            return f"{_PROCESS} {id(obj)}"  # its group is unknown, so no later run may resume
        return repr([getattr(obj, name, None) for name in _STORE_FIELDS])

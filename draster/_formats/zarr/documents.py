"""The metadata documents of a Zarr array that is to be written."""

from __future__ import annotations

import json
import warnings
from typing import Any

import numpy as np

from draster._formats.json_values import is_utf8, json_attrs, warn_of_attribute
from draster._formats.zarr import dtypes
from draster._formats.zarr.chain import choose_chain, named, version_2_fields, version_3_codecs
from draster._formats.zarr.masks import MASK, encode_mask, json_lacks, restate_masks
from draster._formats.zarr.nodes import Node
from draster._formats.zarr.reader import DIMS_ATTRIBUTE
from draster._regions.box import Shape
from draster._storage.sink import ArraySpec

_MOST_PADDED_CHARACTERS = 64
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


def _array_attrs(attrs: dict[str, Any], owner: str) -> dict[str, Any]:
    if json_lacks(attrs.get(MASK)):
        what = f"holds {attrs.pop(MASK)}, which JSON lacks, so it is left out"
        warn_of_attribute(MASK, owner, what)
    return json_attrs(attrs, owner)


def _utf8_dims(dims: Any, owner: str) -> Any:
    if dims is None or all(is_utf8(str(dim)) for dim in dims):
        return dims
    warnings.warn(
        f"the dimension names {dims!r} of {owner} are not UTF-8, so they are left out", stacklevel=2
    )
    return None


def _is_padded(name: str, spec: ArraySpec) -> bool:
    """Tell whether strings of varying length get a fixed width.

    xarray reads NetCDF's so, and refuses to append them to strings of any other dtype.
    """
    encoding = spec.metadata.encoding
    short = spec.dtype.itemsize <= 4 * _MOST_PADDED_CHARACTERS and MASK not in spec.metadata.attrs
    return bool(name and short and encoding.get("netcdf") and not encoding.get("first_defaults"))


def array_node(name: str, spec: ArraySpec, zarr_format: int) -> Node:
    """`name` is empty for a lone array."""
    metadata, owner = spec.metadata, name or "the array"
    in_group = bool(name or metadata.encoding.get("in_group"))
    text = spec.dtype.kind == "U" and metadata.encoding.get("text") and not _is_padded(name, spec)
    dtype = dtypes.TEXT if text else dtypes.stored_dtype(spec.dtype, zarr_format)
    if not dtype.itemsize:
        raise TypeError(f"Zarr has no {dtype} type")
    data_type = dtypes.spell_dtype(dtype, zarr_format)
    if not is_utf8(json.dumps(data_type, ensure_ascii=False)):
        raise ValueError(f"the field names of {owner} are not UTF-8, as Zarr needs them to be")
    attrs, dims = dict(metadata.attrs), _utf8_dims(metadata.dims, owner)
    restate_masks(attrs, dtype, owner)
    fill = dtypes.fit_fill(metadata.fill_value, dtype)
    mask = dtypes.fit_fill(attrs.get(MASK), dtype)
    if fill is None:
        fill = mask
    if dims is None and in_group and not spec.shape:
        dims = ()
    chain = choose_chain(spec, dtype)
    common = {"zarr_format": zarr_format, "shape": list(map(int, spec.shape))}

    if zarr_format == 2:
        if spec.shards is not None:
            raise ValueError("Zarr 2 has no shards: leave them out, or use zarr_format=3")
        if dims is not None and None not in dims:
            attrs[DIMS_ATTRIBUTE] = dims
            if in_group and (MASK in attrs or metadata.zarr_format != 2):
                # xarray would take any other fill value to mark missing data.
                attrs.pop(MASK, None)
                fill = mask if mask is not None or fill == fill else fill
        document = {
            **common,
            "chunks": list(map(int, spec.chunks)),
            "dtype": data_type,
            "fill_value": dtypes.spell_fill(fill, dtype, 2),
            "order": "C",
            "dimension_separator": "/" if metadata.encoding.get("nested_chunks") else ".",
            **version_2_fields(chain, dtype),
        }
        return Node(".zarray", document, _array_attrs(attrs, owner))

    spelled = isinstance(attrs.get(MASK), str | bytes) and (mask is None or dtype.kind in "SUO")
    if name and spelled:  # xarray could not open the group
        if (value := attrs.pop(MASK)) not in ("", "\0", b"", b"\0"):
            what = f"holds {value!r:.80}, which xarray cannot read, so it masks nothing there"
            warn_of_attribute(MASK, owner, what)
        fill = fill if mask is None else mask
    elif mask is not None and (json_lacks(mask) or not metadata.encoding.get("plain_mask")):
        attrs[MASK] = encode_mask(mask, dtype)
    if fill is None:
        fill = "" if text else np.zeros((), dtype)[()]
    document = {
        **common,
        "node_type": "array",
        "data_type": data_type,
        "chunk_grid": named("regular", chunk_shape=list(map(int, spec.shards or spec.chunks))),
        "chunk_key_encoding": named("default", separator="/"),
        "fill_value": dtypes.spell_fill(fill, dtype, 3),
        "codecs": _sharded(version_3_codecs(chain, dtype), spec.chunks, spec.shards),
        "attributes": _array_attrs(attrs, owner),
    }
    if dims and any(dim is not None for dim in dims):
        document["dimension_names"] = [dim if dim is None else str(dim) for dim in dims]
    return Node("zarr.json", document, document["attributes"])


def _sharded(codecs: list[Any], chunks: Shape, shards: Shape | None) -> list[Any]:
    if shards is None:
        return codecs
    if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        raise ValueError(f"the shards {shards} are not whole multiples of the chunks {chunks}")
    sharding = named(
        "sharding_indexed",
        chunk_shape=list(map(int, chunks)),
        codecs=codecs,
        index_codecs=[_LITTLE_ENDIAN, {"name": "crc32c"}],
        index_location="end",
    )
    return [sharding]

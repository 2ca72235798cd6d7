"""Read the chunks, shards and codecs that an xarray variable is to be stored with."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from dask.base import is_dask_collection

from draster._api.lazy.array import Array
from draster._api.storing.compressors import chain_of
from draster._api.storing.xarray_packing import wrapped_array
from draster._regions.box import Shape
from draster._storage import chains
from draster._storage.chains import SHUFFLE, Chain
from draster._storage.codecs import Codecs
from draster._storage.decompress import Config
from draster._storage.metadata import Metadata

_ZARR_KEYS = ("filters", "serializer", "compressors", "compressor")
_NETCDF_NAMES = {"gzip": "zlib", "bzip2": "bz2", "blosc_lz": "blosc_blosclz"}


def with_encoding(variable: xr.Variable, metadata: Metadata) -> Metadata:
    """Return the metadata with what the encoding states. Chunks from `.chunk()` win over its."""
    encoding, facts = variable.encoding, dict(metadata.encoding)
    if (chain := _zarr_chain(encoding)) is not None:
        facts["stated_codecs"] = True
        chain = chain if _filters_hold(variable, chain) else chains.unfiltered(chain)
    else:
        chain = _netcdf_chain(encoding)
    if chain is not None:
        metadata = dataclasses.replace(metadata, compressor=Codecs(chain))

    chunks = _extents(variable, encoding.get("chunks"))
    # As in xarray, NetCDF's chunks hold only for the shape that they were made for.
    if chunks is None and tuple(encoding.get("original_shape", variable.shape)) == variable.shape:
        chunks = _extents(variable, encoding.get("chunksizes"))
    shards = _extents(variable, encoding.get("shards"))
    if variable.chunks and not (isinstance(variable.data, Array) and metadata.chunks is None):
        blocks = tuple([max(*lengths, 1) for lengths in variable.chunks])
        # xarray writes shards from blocks of their size, and since 2026.12 opens them so too.
        if not (chunks and shards and blocks == tuple(map(min, shards, variable.shape))):
            chunks = blocks
    if chunks is not None:
        facts["stated_chunks"] = True
    return dataclasses.replace(
        metadata,
        chunks=chunks or metadata.chunks,
        shards=shards or metadata.shards,
        encoding=facts,
    )


def _filters_hold(variable: xr.Variable, chain: Chain) -> bool:
    """Tell whether filters were set by hand, or else are sure to give back every value.

    xarray keeps those of a source through joins and assignments, after which they may overflow.
    """
    encoding, filters = variable.encoding, chains.among(chain, chains.FILTERS)
    if "preferred_chunks" not in encoding or all(map(chains.is_lossless, filters)):
        return True
    layer = wrapped_array(variable)
    while type(layer).__module__.startswith("xarray.co") and hasattr(layer, "array"):
        layer = layer.array
    as_opened = isinstance(layer, xr.backends.BackendArray) or (
        is_dask_collection(layer) and layer.name.startswith("open_dataset-")
    )
    fills = {0, *[encoding.get(key) or 0 for key in ("fill_value", "_FillValue")]}
    dtype = np.dtype(encoding.get("dtype", variable.dtype))
    return as_opened and chains.can_repeat(filters, fills, dtype)


def _extents(variable: xr.Variable, value: Any) -> Shape | None:
    """Return chunks or shards for the variable's axes, or None if they were meant for others."""
    if value is None or isinstance(value, str):
        return None
    extents = list(value) if np.iterable(value) else [value] * variable.ndim
    extents = [int(np.max(extent)) for extent in extents]
    # A variable that was opened lists its dimensions here, as they were before any transposition.
    preferred = variable.encoding.get("preferred_chunks") or {}
    opened = [variable.encoding.get(key) or () for key in ("chunks", "chunksizes", "shards")]
    listed = any(np.array_equal(list(preferred.values()), each) for each in opened)
    if len(preferred) == len(extents) and listed:
        by_dim = dict(zip(preferred, extents, strict=True))
        if by_dim.keys() >= set(variable.dims):
            extents = [by_dim[dim] for dim in variable.dims]
    if len(extents) != variable.ndim:
        return None
    return tuple([e if e > 0 else n or 1 for e, n in zip(extents, variable.shape, strict=True)])


def _zarr_chain(encoding: Mapping[Any, Any]) -> Chain | None:
    stated = {
        key: chain_of(encoding[key] or ())
        for key in _ZARR_KEYS
        if key in encoding and not isinstance(encoding[key], str)
    }
    chain = (*stated.get("filters", ()), *stated.get("serializer", ()))
    compressors = stated.get("compressors", stated.get("compressor"))
    if compressors is None:
        return (*chain, {"id": "zstd"}) if chain else None
    return (*chain, *compressors)


def _netcdf_chain(encoding: Mapping[Any, Any]) -> Chain | None:
    flags = [key for key in ("zlib", "zstd", "bzip2", "szip") if encoding.get(key)]
    blosc = encoding.get("blosc") or {}  # netCDF4 reports its settings as a dict
    name = encoding.get("compression") or next(iter(flags), None) or blosc.get("compressor")
    chain: list[Config] = []
    levels = encoding.get("compression_opts"), encoding.get("complevel"), 4
    level = next(int(level) for level in levels if isinstance(level, int | np.integer))
    if name and level:  # as in netCDF4, level 0 turns compression off
        name = _NETCDF_NAMES.get(str(name), str(name))
        if name.startswith("blosc_"):
            shuffle = encoding.get("blosc_shuffle", blosc.get("shuffle", 1))
            chain = [{"id": "blosc", "cname": name[6:], "clevel": level, "shuffle": shuffle}]
        else:
            chain = [SHUFFLE] if encoding.get("shuffle", True) else []
            chain.append({"id": name, "level": level})
    if encoding.get("fletcher32"):
        chain.append({"id": "fletcher32"})
    return tuple(chain) or None

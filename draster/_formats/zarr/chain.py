"""Choose the codecs of a new Zarr array, and spell them for either version."""

from __future__ import annotations

from typing import Any

import numpy as np

from draster._formats.json_values import json_attrs
from draster._formats.zarr import dtypes
from draster._storage import chains
from draster._storage.chains import BLOSC_SHUFFLES, DEFAULT_SETTINGS, FILTERS, Chain
from draster._storage.codecs import CHECKSUMS
from draster._storage.decompress import Config
from draster._storage.sink import ArraySpec

_DEFAULT: Chain = ({"id": "zstd"},)
_IN_SPECIFICATION = ("zstd", "blosc", "gzip", "crc32c")
# For each level of deflate, the level at which Blosc's zstd makes shuffled data as small.
_BLOSC_LEVELS = (0, 1, 3, 3, 4, 5, 5, 7, 7, 7)
_BLOSC_BLOCK_BYTES = 2**19


def choose_chain(spec: ArraySpec, dtype: np.dtype[Any]) -> Chain:
    """Return the codecs asked for, else the source's, else zstd, for items stored as `dtype`."""
    metadata, asked = spec.metadata, spec.compressor
    chain = _DEFAULT if metadata.compressor is None else metadata.compressor.configs
    chain = chains.writable(
        chain if spec.shape else chains.without(chain, FILTERS), dtype, _DEFAULT
    )
    from_zarr = metadata.zarr_format or metadata.encoding.get("stated_codecs")
    checksum = spec.checksum
    if asked is not None:
        own = chains.compressor_in(chain if from_zarr else _with_gzip(chain))
        new = (own,) if own and own["id"] == asked.bare_name else asked.configs
        if checksum is None and chains.is_checked(chain) and not chains.is_checked(new):
            checksum = True
        chain = chains.writable(new, dtype, _DEFAULT)
    elif not from_zarr and not spec.same_chunks:
        chain = _in_specification(chain)
    chain = chains.with_checksum(chain, checksum, "crc32c")
    return _fitted(chain, dtype, keep_sizes=spec.same_chunks and asked is None)


def _with_gzip(chain: Chain) -> Chain:
    return tuple([{**c, "id": "gzip"} if c["id"] == "zlib" else c for c in chain])


def _in_specification(chain: Chain) -> Chain:
    """Return the codecs of Zarr's specification, which every reader has, that do the same."""
    checksum = ({"id": "crc32c"},) if chains.among(chain, CHECKSUMS) else ()
    compressor = chains.compressor_in(_with_gzip(chain))
    if compressor is None:
        return checksum
    name = compressor["id"]
    if chains.among(chain, ["shuffle"]) and name in ("gzip", "zstd"):
        level = compressor.get("level", 4)
        level = _BLOSC_LEVELS[min(level, 9)] if name == "gzip" else min(max(level // 2 + 1, 2), 9)
        compressor = {"id": "blosc", "clevel": level, "blocksize": _BLOSC_BLOCK_BYTES}
    return (compressor, *checksum)


def _fitted(chain: Chain, dtype: np.dtype[Any], *, keep_sizes: bool) -> Chain:
    """Fill in default settings, and the size of the items that a shuffle works on."""
    filters, rest = chains.among(chain, FILTERS), chains.without(chain, FILTERS)
    itemsize = _item_bytes(filters, dtype)
    names = [config["id"] for config in rest]
    if "shuffle" in names:
        # numcodecs shuffles only whole items, which a checksum before it may not leave.
        before = rest[: names.index("shuffle")]
        if dtype == dtypes.TEXT or names.count("shuffle") > 1 or chains.compressor_in(before):
            rest = chains.without(rest, ["shuffle"])
        elif before and 4 % itemsize:
            rest = (*rest[len(before) :], *before)

    def fit(config: Config) -> Config:
        config = {**DEFAULT_SETTINGS.get(config["id"], {}), **config}
        if config["id"] == "shuffle":
            own = config.get("elementsize")
            config["elementsize"] = own if keep_sizes and own and not itemsize % own else itemsize
        if not (keep_sizes and config.get("typesize")):
            config.pop("typesize", None)
        return config

    return (*filters, *map(fit, rest))


def _item_bytes(chain: Chain, dtype: np.dtype[Any]) -> int:
    filtered = chains.filtered_dtype(chains.among(chain, FILTERS), dtype)
    return 1 if filtered is None or dtype == dtypes.TEXT else filtered.itemsize


def named(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


def version_2_fields(chain: Chain, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the `filters` and the `compressor`, which is the last codec of a chain with one."""
    configs = [{"id": "vlen-utf8"}] if dtype == dtypes.TEXT else []
    for config in chain:
        configs.append(config := json_attrs(config, "the compressor"))
        config.pop("typesize", None)
        if config.get("checksum") is False:
            del config["checksum"]  # older readers do not know the setting
    compressor = configs.pop() if chains.compressor_in(chain) else None
    return {"filters": configs or None, "compressor": compressor}


def version_3_codecs(chain: Chain, dtype: np.dtype[Any]) -> list[Any]:
    def spell(config: Config) -> Any:
        settings = json_attrs(config, "the compressor")
        name = settings.pop("id")
        if name == "blosc":
            size = settings.setdefault("typesize", min(_item_bytes(chain, dtype), 255))
            automatic = 2 if size == 1 else 1
            shuffle = settings["shuffle"]
            settings["shuffle"] = BLOSC_SHUFFLES[automatic if shuffle < 0 else shuffle]
        elif name == "gzip" and settings["level"] < 0:
            settings["level"] = 6  # what zlib takes -1 for
        elif name == "crc32c":
            at_start = settings.get("location") == "start"
            return named("numcodecs.crc32c", **settings) if at_start else {"name": name}
        return named(name if name in _IN_SPECIFICATION else f"numcodecs.{name}", **settings)

    serializer = named("bytes", endian="big" if dtype.str[0] == ">" else "little")
    return [
        *map(spell, chains.among(chain, FILTERS)),
        named("vlen-utf8") if dtype == dtypes.TEXT else serializer,
        *map(spell, chains.without(chain, FILTERS)),
    ]
